import numpy as np
import pytest
import scipy.linalg
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from gpustats import NumericalError, NumericalWarning, gp, unpack
from gpustats._runtime.device import current_card
from gpustats.gp import _dense, _plans
from tests.accuracy import assert_close, assert_log_close
from tests.gp.problems import Oracle, random_data


def scipy_gp(x, y, x_new, lengthscale=1.0, variance=1.0, noise=0.01, mean=0.0):
    x, x_new = (np.asarray(a, float).reshape(len(a), -1) for a in (x, x_new))
    x, x_new, y = (
        (x - x[0]) / lengthscale,
        (x_new - x[0]) / lengthscale,
        np.asarray(y, float) - mean,
    )
    matrix, cross = (variance * np.exp(-0.5 * cdist(x, b, "sqeuclidean")) for b in (x, x_new))
    factor = scipy.linalg.cholesky(matrix + noise * np.eye(len(x)), lower=True)
    solved = scipy.linalg.cho_solve((factor, True), cross)
    total = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(factor)).logpdf(y)
    return mean + y @ solved, variance - (cross * solved).sum(axis=0), total


def solve(x, y, x_new, covariance, **options):
    total = gp.log_marginal_likelihood(x, y, covariance, **options)
    return *gp.predict(x, y, x_new, covariance, **options), total


def assert_same(found, expected, dtype=np.float64, variance=1.0, rows=1):
    assert_close(found[0], expected[0], dtype)
    assert_close(found[1], expected[1], dtype, scale=variance)
    assert_log_close(found[2], expected[2], dtype, rows)


@pytest.mark.parametrize(
    ("n_points", "n_new", "n_dims"),
    [
        (1, 1, 1),
        (9, 70, 2),
        (32, 3, 17),
        (33, 65, 3),
        (64, 64, 4),
        (90, 5, 3),
        (128, 129, 3),
        (129, 4, 3),
    ],
)
def test_each_member_matches_scipy(where, dtype, rng, n_points, n_new, n_dims):
    data = random_data(rng, (2,), n_points, n_new, n_dims, dtype)
    lengthscale, variance = rng.uniform(1, 2, (2, n_dims)), np.array([0.7, 3.0])
    noise, mean = np.array([0.1, 0.2]), np.array([0.5, -1.0])
    found = solve(*data, gp.RBF(lengthscale, variance), noise=noise, mean=mean, **where)
    assert [a.dtype for a in found] == [dtype, dtype, np.float64]
    for i in range(2):
        expected = scipy_gp(*(a[i] for a in (*data, lengthscale, variance, noise, mean)))
        assert_same([a[i] for a in found], expected, dtype, variance[i], n_points)


@pytest.mark.parametrize(("n_points", "n_dims"), [(1030, 4), (20, 900)])
def test_one_gp_too_large_for_the_chip(where, dtype, rng, n_points, n_dims):
    data, scale = random_data(rng, (), n_points, 7, n_dims, dtype), n_dims**0.5 / 2
    found = solve(*data, gp.RBF(scale * (1 + n_dims / 300)), noise=0.1, **where)
    assert_same(found, scipy_gp(*data, scale * (1 + n_dims / 300), noise=0.1), dtype, rows=n_points)


@pytest.mark.parametrize("noise", [1e-2, 1e-4])
@pytest.mark.parametrize("n_points", [64, 150])
def test_an_ill_conditioned_gp_is_within_four_times_lapacks_float32_error(
    where, rng, noise, n_points
):
    x, y, x_new = random_data(rng, (20,), n_points, 64, 1, np.float32)
    found = gp.predict(x, y, x_new, gp.RBF(), noise=noise, **where).mean
    ours, lapacks = [], []
    for i in range(20):
        exact = scipy_gp(x[i], y[i], x_new[i], noise=noise)[0]
        matrix, cross = (np.exp(-0.5 * (x[i] - b.T) ** 2) for b in (x[i], x_new[i]))
        factor = scipy.linalg.cho_factor(
            matrix + np.float32(noise) * np.eye(n_points, dtype=np.float32)
        )
        lapack = scipy.linalg.cho_solve(factor, y[i]) @ cross
        ours.append(abs(found[i] - exact).max() / abs(exact).max())
        lapacks.append(abs(lapack - exact).max() / abs(exact).max())
    assert np.max(ours) <= max(1e-4, 4 * max(lapacks))


@pytest.mark.parametrize(("n_points", "size"), [(64, 64), (170, 192)])
def test_the_two_solvers_agree_and_are_different_paths(
    cupy, dtype, rng, monkeypatch, n_points, size
):
    if n_points > 128 and not current_card().fast_float64:
        pytest.skip("needs float64 tensor cores")
    calls, cholesky = [], cupy.linalg.cholesky
    monkeypatch.setattr(cupy.linalg, "cholesky", lambda a: calls.append(a.shape) or cholesky(a))
    data = random_data(rng, (5,), n_points, 64, 4, dtype)
    fused = solve(*data, gp.RBF(), device="cuda")
    assert not calls
    assert_same(
        fused, solve(*data, gp.RBF(), device="cuda", solver="cusolver"), dtype, rows=n_points
    )
    assert calls == [(5, size, size)] * 2


def test_scikit_learn(where, rng):
    x, y, x_new = random_data(rng, (), 30, 10, 2)
    point_noise = rng.uniform(0, 0.3, 30)
    oracle = GaussianProcessRegressor(
        2 * kernels.RBF([1, 3]), alpha=0.1 + point_noise, optimizer=None
    )
    mean, deviation = oracle.fit(x, y).predict(x_new, return_std=True)
    found = solve(x, y, x_new, gp.RBF([1, 3], 2), noise=0.1, point_noise=point_noise, **where)
    assert_same(found, (mean, deviation**2, oracle.log_marginal_likelihood_value_))


def test_batches_broadcast_and_pieces_change_nothing(where, rng, small_pieces):
    x, y, x_new = random_data(rng, (2, 1), 9, 40, 2)
    scales = np.array([[1.0], [2.0], [3.0]])
    for _ in range(2):
        found = solve(x, y, x_new[0, 0], gp.RBF(scales), **where)
        for i, j in np.ndindex(2, 3):
            expected = scipy_gp(x[i, 0], y[i, 0], x_new[0, 0], scales[j])
            assert_same([a[i, j] for a in found], expected)
        small_pieces()


def test_a_ragged_batch_across_every_path(where, rng, monkeypatch, small_pieces):
    monkeypatch.setattr(_plans, "_FEW_TASKS", 0)
    lengths, lengths_new = [40, 3, 0, 140, 17, 131, 3], [2, 70, 1, 33, 0, 5, 1]
    x, y, x_new = (a.ravel() for a in random_data(rng, (), sum(lengths), sum(lengths_new), 1))
    x[40:43], y[40:43], point_noise = [0, 1, 2], [0, 1, 0], rng.uniform(0, 0.1, len(y))
    point_noise[40:43], covariance = 0, gp.RBF(np.linspace(0.5, 3.5, 7)[:, None])
    options = {"noise": 0.1, "point_noise": point_noise, "lengths": lengths, **where}
    rows = zip(*(unpack(a, lengths) for a in (x, y, point_noise)), covariance, strict=True)
    oracles = [Oracle(a, b, own, 0.1, noise) for a, b, noise, own in rows]
    expected = [o.predict(new) for o, new in zip(oracles, unpack(x_new, lengths_new), strict=True)]
    for _ in range(2):
        total = gp.log_marginal_likelihood(x, y, covariance, **options)
        assert total[1] == pytest.approx(-3.493578, abs=1e-6)
        found = gp.predict(x, y, x_new, covariance, lengths_new=lengths_new, **options)
        assert_same((*found, total), (*np.hstack(expected), [o.total for o in oracles]))
        shared = gp.predict(x, y, x_new[:3], covariance, **options)
        assert_close(shared.mean, [o.predict(x_new[:3])[0] for o in oracles])
        small_pieces()


@pytest.mark.parametrize("differ", [None, "gaps", "noise"])
def test_outputs_are_independent_gps(where, rng, differ):
    x, _, x_new = random_data(rng, (2,), 12, 5, 2)
    y, point_noise = rng.normal(size=(2, 12, 3)), np.tile(rng.uniform(size=(12, 1)), 3)
    y[0, 4, 1 if differ == "gaps" else slice(None)] = np.nan
    point_noise[2, 0] += differ == "noise"
    found = solve(x, y, x_new, gp.RBF(), point_noise=point_noise, **where)
    each = [
        solve(x, y[..., i], x_new, gp.RBF(), point_noise=point_noise[:, i], device="cpu")
        for i in range(3)
    ]
    means, variances, totals = (np.stack(a, axis=-1) for a in zip(*each, strict=True))
    assert_same(found, (means, variances, totals.sum(axis=-1)))


def test_batch_axes_of_the_new_points_alone_share_a_factor(where, rng, monkeypatch):
    x, y, _ = random_data(rng, (3, 1), 9, 0, 2)
    x_new, counts, original = random_data(rng, (2, 1, 4), 0, 5, 2)[2], [], _dense.evaluate
    monkeypatch.setattr(_dense, "evaluate", lambda *a: counts.append(len(a[3])) or original(*a))
    found = gp.predict(x, y, x_new, gp.RBF(), **where)
    assert counts == [3]
    for i, j, k in np.ndindex(2, 3, 4):
        assert_close([a[i, j, k] for a in found], scipy_gp(x[j, 0], y[j, 0], x_new[i, 0, k])[:2])


def test_a_problem_that_cannot_fit_is_refused_with_its_size(where):
    x = np.arange(1e6)
    for function in (gp.condition, gp.log_marginal_likelihood_and_gradient, gp.fit):
        with pytest.raises(MemoryError, match=r"1,000,000 points needs \d+,\d+\.\d\d GiB"):
            function(x, x, gp.RBF(), **where)


def test_data_on_the_gpu_gives_results_there(cupy, device, rng):
    data = random_data(rng, (2,), 9, 5, 2)
    found = solve(*map(cupy.asarray, data), gp.RBF(), device=device)
    assert_same([a.get() for a in found], solve(*data, gp.RBF(), device="cpu"))


def test_nan_drops_a_point(where, dtype):
    x, y = np.array([[7, 0, 1, 1, 2], [np.nan, 0, np.nan, 1, 0]], dtype)
    found = solve(x, y, x, gp.RBF(), noise=0.1, **where)
    assert found[2] == pytest.approx(-3.493578, abs=2e-6)
    assert_same(found, scipy_gp([0, 1, 2], [0, 1, 0], x, noise=0.1), dtype)


@pytest.mark.parametrize("y", [[], [np.nan]])
def test_no_observations_give_the_prior(where, y):
    found = solve(np.zeros(len(y)), y, [0.0], gp.RBF(1, 3), mean=2, **where)
    assert [a.tolist() for a in found] == [[2], [3], 0]


def test_two_runs_of_points_far_apart_in_float32(where):
    x = np.r_[0.25 * np.arange(20), 3650 + 0.25 * np.arange(20)].astype(np.float32)
    y, x_new = np.sin(x), x + np.float32(0.125)
    assert_same(
        solve(x, y, x_new, gp.RBF(), noise=0.1, **where),
        scipy_gp(x, y, x_new, noise=0.1),
        np.float32,
    )
    # Given one observation of 1 and no noise, the mean is the covariance itself.
    covariances = gp.predict(x[:, None, None], np.float32([1]), x, gp.RBF(), noise=0, **where).mean
    assert abs(covariances - np.exp(-0.5 * np.subtract.outer(x, x).astype(float) ** 2)).max() < 1e-7


def test_time_stamps_are_subtracted_before_the_cast_to_float32(where):
    x = 1.7e9 + 60 * np.arange(30)
    y, options = 1e6 + np.sin(x / 200), {"noise": 0.1, "mean": 1e6}
    found = solve(x, y, x + 30, gp.RBF(150), dtype=np.float32, **options, **where)
    assert found[0].dtype == np.float32
    assert_same(found, scipy_gp(x, y, x + 30, 150, **options), np.float32)


def test_padding_and_a_second_epoch_do_not_blur_time_stamps_in_float32(where):
    times = np.r_[1e8 + 60 * np.arange(15), 1.7e9 + 60 * np.arange(14)]
    x, y = np.r_[0, times], np.r_[np.nan, np.sin(times / 200)]
    found = solve(x, y, times + 30, gp.RBF(150), noise=0.1, dtype=np.float32, **where)
    expected = Oracle(times, y[1:], gp.RBF(150), noise=0.1)
    assert_same(found, (*expected.predict(times + 30), expected.total), np.float32)


def test_tiny_values_interpolate_and_no_variance_is_negative(where, dtype):
    x = np.arange(9, dtype=dtype)
    y = (1e-5 * np.sin(x)).astype(dtype)
    mean, variance = gp.predict(x, y, x, gp.RBF(1, 1e-10), noise=0, **where)
    assert_close(mean, y, dtype)
    assert (variance >= 0).all() and variance.max() < 1e-15


def test_repeated_rows_without_noise(where, dtype):
    x, y = np.array([[0, 1, 2, 3], [0, 1, 1, 2]], dtype)[..., None], np.array([0, 1, 2, 0], dtype)
    options = {"covariance": gp.RBF(), "noise": 0, **where}
    with pytest.warns(NumericalWarning, match="member 1, so jitter .* Rows 1, 2 of x .* noise"):
        mean, _ = gp.predict(x, y, x, **options)
    assert_close(mean[0], y, dtype)
    assert mean[1, 1] == pytest.approx(1.5, abs=0.02)
    np.testing.assert_array_equal(gp.predict(x, y, x, check=False, **options).mean, mean)

    with pytest.warns(NumericalWarning, match="member 1, whose results are NaN. Rows 1, 2"):
        found = solve(x, y, x, jitter=False, **options)
    assert all(np.isnan(a[1]).all() and np.isfinite(a[0]).all() for a in found)
    with pytest.raises(NumericalError, match="Rows 1, 2 of x are repeated"):
        gp.log_marginal_likelihood(x[1], y, jitter=False, **options)


@pytest.mark.parametrize("n_points", [40, 300])
def test_a_matrix_that_rounding_makes_indefinite_fails_alone(where, dtype, n_points):
    x = np.linspace(0, 1, n_points, dtype=dtype)
    with pytest.warns(NumericalWarning, match="cannot be factored .* for member 1,"):
        found = gp.log_marginal_likelihood(x, x, gp.RBF(), noise=[1, 0, 1], jitter=False, **where)
    assert np.isnan(found).tolist() == [False, True, False]


def test_a_pivot_must_outgrow_the_rounding_of_all_the_points(where):
    x = np.float32([0, 0, *range(9, 630, 10)])
    options = {"covariance": gp.RBF(), "noise": 1.5e-6, "jitter": False, **where}
    for function in (gp.log_marginal_likelihood, gp.log_marginal_likelihood_and_gradient):
        function(x[:8], 0 * x[:8], **options)
        with pytest.raises(NumericalError, match="cannot be factored in float32"):
            function(x[:64], 0 * x[:64], **options)


@pytest.mark.gpu
def test_the_callers_errstate_does_not_fail_the_batch():
    import cupyx

    with cupyx.errstate(linalg="raise"), pytest.warns(NumericalWarning, match="jitter"):
        found = gp.log_marginal_likelihood(
            [0, 0, 1], [1, 1, 0], gp.RBF(), noise=[1, 0], solver="cusolver"
        )
    assert np.isfinite(found).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("x", np.nan), ("x", np.inf), ("y", np.inf), ("x_new", np.nan), ("x_new", -np.inf)],
        *[("point_noise", np.nan), ("point_noise", np.inf), ("point_noise", -0.001)],
    ],
)
def test_a_bad_value_is_named(where, name, value):
    given = {name: np.arange(3.0) for name in ("x", "y", "x_new", "point_noise")}
    given[name][2] = value
    with pytest.raises(ValueError, match=rf"{name}\[2(, 0)?\] is {value}"):
        gp.predict(**given, covariance=gp.RBF(), **where)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.zeros(4)}, r"y has shape \(4,\)"),
        ({"y": np.zeros((5, 3))}, "give x a leading axis of 1"),
        ({"point_noise": np.zeros(2)}, "point_noise has shape"),
        ({"lengths": [1, 1]}, "lengths sums to 2"),
        ({"lengths": [1, 2], "lengths_new": [2]}, "lengths_new has 1 entries"),
        ({"lengths": [3], "x": np.zeros((1, 3, 2))}, "no batch axes"),
        ({"lengths": [1, 2], "noise": [1, 2, 3, 4]}, "do not broadcast"),
        ({"covariance": gp.RBF(columns=[0, 2])}, "x has only 2 columns"),
        ({"x_new": np.zeros((3, 1))}, "x_new has shape"),
        ({"covariance": gp.RBF([1, 2, 3])}, "x has 2 columns"),
        ({"noise": -1}, "noise is -1"),
        ({"mean": np.nan}, "mean is nan"),
        ({"solver": "fast"}, "solver is 'fast'"),
    ],
)
def test_bad_arguments(change, message):
    given = {"x": np.eye(3, 2), "y": np.zeros(3), "x_new": np.eye(2), "covariance": gp.RBF()}
    with pytest.raises(ValueError, match=message):
        gp.predict(**given | change)


def test_no_members_and_no_new_points(where):
    found = solve(np.zeros((0, 3, 2)), np.zeros((0, 3)), np.zeros((4, 2)), gp.RBF(), **where)
    assert [a.shape for a in found] == [(0, 4), (0, 4), (0,)]
    assert gp.predict([0, 1], [0, 1], [], gp.RBF(), **where).mean.shape == (0,)


@pytest.mark.parametrize("unit", [1e-8, 1e-3, 1e8])
def test_the_default_noise_follows_the_prior_variance(where, unit):
    t = np.linspace(0, 10, 50)
    expected = gp.predict(t, np.sin(t), [5.0], gp.RBF(1.5), noise=0.01, **where).mean
    covariance = gp.RBF(1.5, unit**2)
    assert_close(gp.predict(t, unit * np.sin(t), [5.0], covariance, **where).mean, unit * expected)
    assert expected == pytest.approx(-0.96, abs=0.005)
    posterior = gp.condition(t, np.sin(t), gp.RBF(variance=[1, unit]) + gp.White(2), **where)
    assert_close(posterior.noise, [0.03, 0.01 * (unit + 2)])


def test_error_bars_are_all_the_noise_by_default(where):
    given = np.arange(4.0), [1, 2, 0, 1], gp.RBF()
    found, expected = (
        gp.log_marginal_likelihood(*given, point_noise=np.full(4, 1e-3), **noise, **where)
        for noise in ({}, {"noise": 0})
    )
    assert found == expected
