import numpy as np
import pytest
import scipy.optimize
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from gpustats import ConvergenceWarning, NumericalWarning, gp, unpack
from gpustats._runtime.progress import Progress
from gpustats.gp._surface import Objective
from tests.accuracy import assert_close, assert_log_close
from tests.gp.problems import Oracle, co2, matrix
from tests.interruption import fit_so_far

pytestmark = pytest.mark.filterwarnings("error::gpustats.ConvergenceWarning")


def curves(rng, lengths, covariance=None, noise=0.05, mean=0.0):
    xs = [np.sort(rng.uniform(0, 60, n))[:, None] for n in lengths]
    matrices = [matrix(covariance or gp.Matern(8), x) + noise * np.eye(len(x)) for x in xs]
    ys = [mean + np.linalg.cholesky(k) @ rng.normal(size=len(k)) for k in matrices]
    return np.concatenate(xs), np.concatenate(ys)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_each_member_reaches_scikit_learns_likelihood(where, dtype, rng):
    lengths = [20, 32, 25]
    x, y = (a.astype(dtype) for a in curves(rng, lengths))
    fit = gp.fit(x, y, gp.Matern(), mean=0, lengths=lengths, **where)
    assert fit.converged.all() and fit.batch_shape == (3,) and (fit.mean == 0).all()
    kernel = kernels.ConstantKernel() * kernels.Matern() + kernels.WhiteKernel()
    for own, *rows in zip(fit, unpack(x, lengths), unpack(y, lengths), strict=True):
        theirs = GaussianProcessRegressor(kernel).fit(*(a.astype(float) for a in rows))
        assert own.log_marginal_likelihood > theirs.log_marginal_likelihood_value_ - 1e-3
        oracle = Oracle(*rows, own.covariance, own.noise)
        assert_log_close(own.log_marginal_likelihood, oracle.total, dtype, 20)
        assert_close(own.posterior.predict([5, 9]), oracle.predict([5, 9]), dtype)


def test_the_back_ends_take_the_same_steps_and_pieces_change_nothing(cupy, rng, small_pieces):
    lengths = [12, 20, 15, 9]
    data = *curves(rng, lengths, mean=5), gp.Matern(1e-2, 1e3)
    options = {
        "lengths": lengths,
        "bounds": {"noise": (0.06, 1), "lengthscale": (0, 9)},
        "n_init": 1,
    }
    for max_iter in (0, 2, 14):
        fits = [
            gp.fit(*data, max_iter=max_iter, tol=0, device=d, **options) for d in ("cpu", "cuda")
        ]
        np.testing.assert_allclose(*(f.covariance.lengthscale for f in fits), rtol=1e-5)
        np.testing.assert_allclose(*(f.mean for f in fits), rtol=1e-5)
        assert fits[0].n_iter.max() <= max_iter and (fits[0].n_iter == fits[1].n_iter).all()
    small_pieces()
    again = gp.fit(*data, max_iter=14, tol=0, device="cuda", **options)
    np.testing.assert_array_equal(again.noise, fits[1].noise)


def test_a_light_curve_far_from_zero(device, rng):
    x, y = curves(rng, [32], gp.RBF(10, 0.1), noise=1e-4, mean=18)
    fit = gp.fit(x, y, gp.RBF(), device=device)
    assert 7 < fit.covariance.lengthscale < 14 and abs(fit.mean - 18) < 0.5


def test_starts_come_from_the_data(device):
    x = 100.0 * np.arange(30)
    fit = gp.fit(x, np.sin(x / 400), gp.RBF(), device=device)
    assert fit.posterior.predict_mean([650])[0] == pytest.approx(0.9985, abs=1e-4)


def test_a_line_far_from_zero(device, rng):
    years = 2000 + rng.uniform(0, 5, 12)
    y = 3 * (years - 2000) + 0.1 * rng.normal(size=12)
    fit = gp.fit(years, y, gp.Linear() + gp.Constant(), device=device)
    assert fit.posterior.predict_mean([2010])[0] == pytest.approx(30, abs=0.5)


def test_units_do_not_matter(device, dtype, rng):
    x, y = curves(rng, [30])
    fits = [
        gp.fit((a * x).astype(dtype), (b * y).astype(dtype), gp.Matern(), device=device)
        for a, b in ((1, 1), (1e9, 1e-12))
    ]
    assert fits[1].covariance.lengthscale == pytest.approx(
        1e9 * fits[0].covariance.lengthscale, 0.02
    )
    assert fits[1].noise * 1e24 == pytest.approx(fits[0].noise, 0.02)


def best_by_scipy(total, start, bounds=None):
    return -scipy.optimize.minimize(
        lambda logs: -total(*np.exp(logs)), np.log(start), bounds=bounds
    ).fun


def test_bounds_and_fixed_values_hold_for_each_member(device, rng):
    x, y = curves(rng, [30])
    covariance, high = gp.Matern(1, [0.7, 0.3]), np.array([[3], [100]])
    bounds = {"lengthscale": (0.1, high), "mean": (1, np.inf)}
    fit = gp.fit(x, y, covariance, fixed="variance", bounds=bounds, device=device)
    assert fit.covariance.variance.tolist() == [0.7, 0.3] and fit.mean.tolist() == [1, 1]
    assert fit.covariance.lengthscale[0] == pytest.approx(3)
    for i, variance in enumerate(covariance.variance):
        expected = best_by_scipy(
            lambda scale, noise, v=variance: Oracle(x, y, gp.Matern(scale, v), noise, mean=1).total,
            [2, 0.1],
            [np.log([0.1, high[i, 0]]), (-9, 3)],
        )
        assert fit.log_marginal_likelihood[i] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("noise", ["fit", 0])
def test_error_bars_with_and_without_extra_noise(device, rng, noise):
    (x, y), bars = curves(rng, [30], noise=0.2), rng.uniform(0.01, 0.05, 30)
    fit = gp.fit(x, y, gp.Matern(), noise=noise, point_noise=bars, mean=0, device=device)
    expected = best_by_scipy(
        lambda scale, variance, extra: (
            Oracle(x, y, gp.Matern(scale, variance), extra * bool(noise), bars).total
        ),
        [fit.covariance.lengthscale[0] * 1.5, 1, 0.1],
    )
    assert fit.log_marginal_likelihood == pytest.approx(expected, abs=1e-5)
    assert (fit.noise > 0.05) == (noise == "fit")


def test_one_set_shared_by_members_and_outputs(device, rng):
    x, y = (a.reshape(2, 12, 1) for a in curves(rng, [12, 12], mean=2))
    y = np.concatenate([y, y + 0.3 * rng.normal(size=y.shape)], axis=2)
    y[0, 3, 1] = np.nan
    fit = gp.fit(x, y, gp.Matern(), shared=True, device=device)
    assert fit.batch_shape == () and fit.posterior.predict([1]).mean.shape == (2, 1, 2)

    centres, spreads = np.nanmean(y, axis=(0, 1)), np.nanstd(y, axis=(0, 1))

    def total(scale, variance, noise, mean):
        ratios = spreads / spreads[0]
        means = centres + ratios * (mean - centres[0])
        return sum(
            Oracle(
                x[i],
                y[i, :, j],
                gp.Matern(scale, variance * ratios[j] ** 2),
                noise * ratios[j] ** 2,
                mean=means[j],
            ).total
            for i, j in np.ndindex(2, 2)
        )

    assert fit.log_marginal_likelihood == pytest.approx(
        best_by_scipy(total, [8, 1, 0.1, 2]), abs=1e-5
    )


def test_a_period_is_found_beside_a_trend(rng):
    x = np.sort(rng.uniform(0, 20, 80))
    y = 0.3 * x + np.sin(2 * np.pi * x / 4.3) + 0.1 * rng.normal(size=80)
    covariance = gp.Linear() + gp.Periodic(period=0.37)
    fit = gp.fit(x, y, covariance, device="cpu")
    assert fit.covariance.right.period == pytest.approx([4.3], abs=0.03)
    assert fit.posterior.predict_mean([24]) == pytest.approx(
        7.2 + np.sin(48 * np.pi / 4.3), abs=0.2
    )


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_co2_model(device):
    x, y, covariance, _ = co2()
    fit = gp.fit(x, y, covariance, mean=0, fixed="period", n_init=1, device=device)
    assert fit.log_marginal_likelihood == pytest.approx(-115.0503, abs=1e-3)


def test_a_member_fails_alone_and_stays_failed(device):
    x, y = np.array([[0, 1, 2, 4], [0, 1, 1, 2]])[..., None], np.array([0, 1, 2, 0])
    with pytest.warns(NumericalWarning, match="member 1, whose results are NaN. Rows 1, 2"):
        fit = gp.fit(x, y, gp.RBF(), noise=0, jitter=False, device=device)
    assert fit.stop_reason.tolist() == ["converged", "failed"]
    assert fit.covariance.failed.tolist() == [False, True]
    later = gp.predict(x, y, [3], fit.covariance, noise=fit.noise, mean=fit.mean, device=device)
    for result in (later.mean, fit.posterior.predict_mean([3]), fit.log_marginal_likelihood):
        assert np.isnan(result).ravel().tolist() == [False, True]


def test_members_with_nothing_to_learn_from(device):
    y = [np.nan, 3, 5, 5, 5]
    with pytest.warns(NumericalWarning, match="members 0, 1"):
        fit = gp.fit(np.arange(5), y, gp.RBF(), lengths=[0, 1, 1, 3], device=device)
    assert fit.converged.tolist() == [False, False, False, True]
    means = fit.posterior.predict_mean([1])[:, 0]
    assert means == pytest.approx([np.nan, np.nan, np.nan, 5], abs=1e-4, nan_ok=True)
    assert gp.fit(np.ones((0, 3, 1)), np.ones((0, 3)), gp.RBF(), device=device).noise.shape == (0,)


def test_running_out_of_iterations_and_being_interrupted(device, rng, monkeypatch):
    data = *curves(rng, [30]), gp.Matern()
    with pytest.warns(ConvergenceWarning, match="L-BFGS did not converge in 2 iterations"):
        short = gp.fit(*data, max_iter=2, device=device)
    assert (short.stop_reason, short.n_iter) == ("max_iter", 2)
    rounds = iter(range(6))

    def interrupt(self, steps=1):
        if next(rounds, None) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", interrupt)
    cut = fit_so_far(gp.fit, *data, device=device)
    assert cut.stop_reason == "interrupted"
    assert cut.log_marginal_likelihood > short.log_marginal_likelihood


def test_a_gradient_that_leads_nowhere_is_a_stall(device, rng, monkeypatch):
    honest = Objective.with_gradients

    def reversed_gradients(self, priors):
        rows = honest(self, priors)
        rows[:, 1:] = -rows[:, 1:]
        return rows

    monkeypatch.setattr(Objective, "with_gradients", reversed_gradients)
    with pytest.warns(ConvergenceWarning, match="stalled short of a maximum"):
        assert gp.fit(*curves(rng, [30]), gp.Matern(), device=device).stop_reason == "stalled"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": "auto"}, "noise is 'auto'"),
        ({"fixed": ["scale"]}, "fixed names 'scale'; choose from variance, lengthscale"),
        ({"bounds": {"period": (1, 2)}}, "bounds names 'period'"),
        ({"bounds": {"noise": 1}}, r"pass \(lower, upper\)"),
        ({"bounds": {"noise": (2, 1)}}, "must be in order"),
        ({"bounds": {"noise": (np.nan, 1)}}, "must be in order"),
        ({"bounds": {"noise": (0, [1, 2])}}, r"must broadcast to \(\)"),
        ({"shared": True, "noise": [1, 2, 3]}, "no batch axes"),
        ({"fixed": ["variance", "lengthscale"], "noise": 1, "mean": 0}, "nothing to fit"),
        ({"n_init": 0}, "n_init is 0"),
        ({"by": ["a", "b"]}, "fewer than two values for every member"),
        ({"y": [np.nan, np.nan]}, "y has no values"),
        ({"y": [0, np.inf]}, r"y\[1\] is inf"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        gp.fit(**{"x": [0, 1], "y": [0, 1], "covariance": gp.RBF()} | change)
