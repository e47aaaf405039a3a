import pickle

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, logsumexp

from gpustats import ConvergenceWarning, NumericalError, NumericalWarning, _reparameterised, normal
from gpustats._fitting.pareto import pareto_k
from gpustats._reparameterised.records import Ascent, Memory
from tests.accuracy import assert_close
from tests.interruption import fit_so_far

QUICK = {"n_samples": 8, "n_draws": 100, "rng": 0}
DIAGONAL = QUICK | {"covariance_type": "diag"}


def gaussian(mean, deviation=1.0):
    def log_density(z):
        standard = (z - mean) / deviation
        return stats.norm.logpdf(z, mean, deviation).sum(axis=-1), -standard / deviation

    return log_density


def two_modes(z):
    """Weights 0.3 and 0.7, 20 deviations apart in the first dimension."""
    away = z[..., None, :] - np.outer([-10, 10], np.eye(z.shape[-1])[0])
    terms = np.log([0.3, 0.7]) + stats.norm.logpdf(away).sum(axis=-1)
    value = logsumexp(terms, axis=-1)
    return value, -(np.exp(terms - value[..., None])[..., None] * away).sum(axis=-2)


def log_gamma(z):
    """The best Gaussian for a shape of 5 has a mean of log 5 - 0.1, and a variance of 0.2."""
    return (5 * z - np.exp(z)).sum(axis=-1), 5 - np.exp(z)


@pytest.mark.long
def test_conjugate_regressions_are_recovered_exactly(device, rng):
    x = (rng.standard_normal((2, 30, 3)) + 2) * [1e-2, 1, 1e3]
    y = x @ [20, -3, 0.5] + rng.standard_normal((2, 30))

    def log_density(w):
        residuals = y - np.einsum("bnd,sbd->sbn", x, w)
        value = stats.norm.logpdf(residuals).sum(-1) + stats.norm.logpdf(w, 0, 10).sum(-1)
        return value, np.einsum("bnd,sbn->sbd", x, residuals) - w / 100

    start = np.zeros((2, 3))
    fit = normal.fit_variational(log_density, start, covariance_type="full", **QUICK, device=device)
    assert fit.converged.all() and fit.log_var is fit.logits is None
    for own, rows, targets in zip(fit, x, y, strict=True):
        precision = rows.T @ rows + np.eye(3) / 100
        root = np.linalg.cholesky(np.linalg.inv(precision))
        mean = np.linalg.solve(precision, rows.T @ targets)
        assert abs(np.linalg.solve(root, own.mean - mean)).max() < 1e-6
        assert abs(np.linalg.solve(root, own.cholesky) - np.eye(3)).max() < 1e-6
        at_mean = (
            stats.norm.logpdf(targets, rows @ mean).sum() + stats.norm.logpdf(mean, 0, 10).sum()
        )
        evidence = at_mean - stats.norm.logpdf(0, 0, np.diag(root)).sum()
        assert abs(own.elbo - evidence) < 1e-6 and own.pareto_k == -np.inf
        assert (
            abs(own.history[own.n_iter - 1] - evidence) < 1e-6 and own.history[0] < evidence - 100
        )


@pytest.mark.long
def test_units_and_a_distant_start_do_not_matter(device):
    mean, deviation = np.array([1e3, -5e6, 0.0]), np.array([1e-4, 1e5, 1.0])
    fit = normal.fit_variational(gaussian(mean, deviation), np.zeros(3), **DIAGONAL, device=device)
    assert fit.stop_reason == "converged" and fit.n_iter < 2000
    assert abs((fit.mean - mean) / deviation).max() < 1e-6
    assert abs(fit.log_var - 2 * np.log(deviation)).max() < 1e-6


@pytest.mark.long
@pytest.mark.parametrize("kind", ["diag", "full"])
def test_two_modes_get_their_weights(device, dtype, kind):
    options = {"n_components": 2, "covariance_type": kind, "scale": 3.0, "device": device}
    fit = normal.fit_variational(two_modes, np.zeros(2, dtype), **options, **QUICK)
    order = fit.mean[:, 0].argsort()
    assert fit.converged and fit.draws.dtype == dtype and abs(fit.elbo) < 1e-4
    assert abs(np.exp(fit.logits[order]) - [0.3, 0.7]).max() < 1e-4
    assert abs(fit.mean[order] - [[-10, 0], [10, 0]]).max() < 1e-4
    assert abs((fit.draws[:, 0] > 0).mean() - 0.7) < 0.15


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_an_inexact_family_ends_within_the_tolerance_of_its_optimum():
    starts = np.linspace(-300, 8, 100)[:, None]
    fit = normal.fit_variational(
        log_gamma, starts, covariance_type="diag", tol=0.01, rng=0, device="cpu"
    )
    errors = np.hstack([(fit.mean - np.log(5) + 0.1) / 0.2**0.5, (fit.log_var - np.log(0.2)) / 2])
    assert fit.converged.all() and (np.sqrt((errors**2).mean(axis=0)) < 0.01).all()
    assert len(set(fit.n_iter)) > 1 and fit.history.shape == (100, fit.n_iter.max())
    assert (np.isfinite(fit.history).sum(axis=1) == fit.n_iter).all()


@pytest.mark.filterwarnings("ignore:Pareto k")
@pytest.mark.parametrize("n_components", [None, 3])
@pytest.mark.parametrize(("kind", "n_dims"), [("diag", 7), ("full", 3), ("full", 17)])
def test_the_kernel_follows_the_reference(cupy, rng, monkeypatch, kind, n_dims, n_components):
    monkeypatch.setattr("gpustats._reparameterised.schedule._FIRST_WINDOW", 4)
    reports, advance = [], _reparameterised.schedule.Schedule.advance
    monkeypatch.setattr(
        _reparameterised.schedule.Schedule,
        "advance",
        lambda *a: reports.append(a[1].copy()) or advance(*a),
    )
    options = {"covariance_type": kind, "n_components": n_components, "max_iter": 10, "tol": 0.1}
    options |= {"n_samples": 2, "n_draws": 25, "rng": 0, "scale": [[1.0], [0.3]]}
    start = rng.standard_normal((2, n_dims))
    with pytest.warns(ConvergenceWarning, match="Adam did not converge in 10 iterations"):
        fits = [
            normal.fit_variational(log_gamma, start, **options, device=d) for d in ("cuda", "cpu")
        ]
    for column in range(3):
        assert_close(*np.reshape(reports, (2, 10, 2, 3))[..., column])
    for name, array in vars(fits[1]).items():
        if array is not None and name != "stop_reason":
            assert_close(getattr(fits[0], name), array)


def test_one_step_with_faint_components_and_members_that_must_not_move(cupy, rng):
    count, n_components, n_dims = 40, 3, 2
    state = Ascent(
        *rng.standard_normal((2, count, n_components, n_dims)),
        log_softmax(4 * rng.standard_normal((count, n_components)), axis=1),
        1 + rng.random((count, Memory.MEMORIES, n_components, 2 * n_dims + 1)),
    )
    controls = np.column_stack([[0, *[0.1] * (count - 1)], np.arange(count) % 3])
    arrays = [
        *rng.standard_normal((2, 4, n_components, count)),
        *rng.standard_normal((2, *state.mean.shape)),
    ]
    arrays[2][1, 0, 0] = np.nan
    on_gpu, before = Ascent._make(map(cupy.asarray, state)), state.mean.copy()
    found = _reparameterised._cuda.ascend(
        on_gpu, cupy.asarray(controls), 7, 0.3, *map(cupy.asarray, arrays)
    ).get()
    expected = _reparameterised._reference.ascend(state, controls, 7, 0.3, *arrays)
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    for ours, theirs in zip(on_gpu[:3], state, strict=False):
        assert_close(ours.get(), theirs)
    assert (state.mean != before).any(axis=(1, 2)).tolist() == [False] * 2 + [True] * (count - 2)


def test_a_start_on_the_gpu_keeps_everything_there(cupy, device):
    def log_density(z):
        assert isinstance(z, cupy.ndarray) and z.dtype == np.float32 and z.shape[1:] == (2, 1)
        return -0.5 * z[..., 0] * z[..., 0], -z

    start = cupy.zeros((2, 1), np.float32)
    fit = normal.fit_variational(log_density, start, **DIAGONAL, device=device)
    assert fit.converged.get().all() and fit[1].draws.get().shape == (100, 1)
    assert abs(fit.log_var.get()).max() < 1e-5


def test_a_member_that_has_stopped_stays_as_it_was(device):
    def run(max_iter):
        start, options = [[0.0], [50.0]], {"max_iter": max_iter, "device": device}
        with pytest.warns(ConvergenceWarning, match="for member 1"):
            return normal.fit_variational(log_density, start, tol=0.5, **DIAGONAL, **options)

    def log_density(z):
        return log_gamma(z / [[1], [1e9]])[0], log_gamma(z / [[1], [1e9]])[1] / [[1], [1e9]]

    short, long = run(151), run(160)
    assert short.converged.tolist() == [True, False]
    assert short.mean[0] == long.mean[0] and short.log_var[1] != long.log_var[1]


def spoilt(at_call, change):
    """A standard normal that goes wrong in one call, for its third point and last member."""
    calls = []

    def log_density(z):
        values, gradients = gaussian(0.0)(z)
        calls.append(z.copy())
        if len(calls) == at_call:
            change(values.reshape(len(z), -1)[2, -1:], gradients.reshape(len(z), -1)[2, -1:])
        return values, gradients

    return log_density, calls


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda value, _: value.fill(np.nan), "log_density is nan"),
        (lambda value, _: value.fill(-np.inf), "log_density is -inf. .* transform"),
        (lambda _, gradient: gradient.fill(np.nan), r"the gradient of log_density is \[.*nan\]"),
    ],
)
def test_nan_stops_the_fit_with_the_step_and_the_point(device, change, message):
    log_density, calls = spoilt(5, change)
    with pytest.raises(NumericalError, match=rf"In step 5, at z = \[.*\], {message}") as caught:
        normal.fit_variational(log_density, np.ones(2), **QUICK, device=device)
    shown = str(caught.value).split("[")[1].split("]")[0]
    assert len(calls) == 5 + 4  # The last four check the gradient.
    np.testing.assert_allclose(np.array(shown.split(","), float), calls[4][2], atol=1e-7)


@pytest.mark.parametrize(("at_call", "when"), [(5, "In step 5"), (52, "After step 50")])
def test_in_a_batch_only_that_member_stops(device, at_call, when):
    log_density, _ = spoilt(at_call, lambda value, _: value.fill(np.nan))
    with pytest.warns(
        NumericalWarning, match=f"stopped for member 2, .* {when} for member 2, at z"
    ):
        fit = normal.fit_variational(log_density, np.zeros((3, 2)), **QUICK, device=device)
    assert fit.stop_reason.tolist() == ["converged", "converged", "failed"]
    for array in (fit.mean, fit.cholesky, fit.draws, fit.elbo, fit.log_weights):
        assert np.isnan(array[2]).all() and np.isfinite(array[:2]).all()


def test_an_improper_density_is_named():
    with pytest.raises(NumericalError, match="Is the density proper"):
        normal.fit_variational(lambda z: (z[..., 0], 1 + 0 * z), np.float32([0]), device="cpu")


def test_an_interrupted_fit_is_kept(device):
    def interrupt(*_):
        raise KeyboardInterrupt

    log_density, calls = spoilt(21, interrupt)
    fit = fit_so_far(normal.fit_variational, log_density, [3.0], **QUICK, device=device)
    assert (fit.stop_reason, fit.n_iter, len(calls)) == ("interrupted", 20, 21)
    assert abs(fit.mean) < 2 and np.isfinite(fit.draws).all() and np.isnan(fit.pareto_k)


@pytest.mark.parametrize(
    ("starts", "reasons"), [([0, 1e9], ["converged", "interrupted"]), ([0, 0], ["interrupted"] * 2)]
)
def test_an_interruption_after_a_member_has_converged(starts, reasons):
    def interrupt(*_):
        raise KeyboardInterrupt

    fit = fit_so_far(
        normal.fit_variational, spoilt(52, interrupt)[0], np.c_[starts], **QUICK, device="cpu"
    )
    assert fit.stop_reason.tolist() == reasons


@pytest.mark.parametrize("shape", [-0.3, 0.0, 0.5, 1.0])
def test_pareto_k_recovers_the_shape(rng, shape):
    weights = stats.genpareto(shape).rvs((40, 20_000), random_state=rng)
    found = pareto_k(np.log(weights) - 800)
    assert abs(found.mean() - shape) < 0.04 and found.std() < 0.12
    tail = np.sort(weights[0])[-426:]
    assert abs(found[0] - stats.genpareto.fit(tail[1:] - tail[0], floc=0)[0]) < 0.04


def test_pareto_k_of_tied_and_of_very_uneven_weights(rng):
    noise = rng.standard_normal(1000)
    tied = np.where(np.arange(1000) < 30, abs(noise), 0)
    found = pareto_k(np.array([0 * noise, 1e-3 * noise**4, tied, 3000 * noise, np.nan * noise]))
    assert (found[:2] == -np.inf).all() and np.isfinite(found[2])
    assert found[3] > 1 and np.isnan(found[4])


def test_a_diagonal_fit_of_a_ridge_is_not_trusted():
    precision = np.linalg.inv(0.99 + 0.01 * np.eye(4))

    def log_density(z):
        return -0.5 * np.vecdot(z, z @ precision), -z @ precision

    with pytest.warns(NumericalWarning, match="Pareto k is above 0.7, reaching"):
        fit = normal.fit_variational(
            log_density, np.ones(4), covariance_type="diag", n_draws=20_000, rng=0, device="cpu"
        )
    assert abs(fit.log_var + np.log(np.diag(precision))).max() < 0.1


def test_close_fits_get_no_warning_for_the_shape_of_their_errors(recwarn):
    def log_density(z):
        return (200 * z - np.exp(z))[..., 0], 200 - np.exp(z)

    fit = normal.fit_variational(log_density, np.zeros((40, 1)), rng=0, device="cpu")
    assert fit.pareto_k.max() > 0.7 and not recwarn


def test_starts_broadcast_and_a_fit_feeds_the_samplers():
    means = np.array([[-7.0], [12.0]])
    fit = normal.fit_variational(
        two_modes, np.zeros((2, 3, 1)), means_init=means, **QUICK, device="cpu"
    )
    fit = pickle.loads(pickle.dumps(fit))
    assert fit.batch_shape == (2, 3) and fit[1, 2].mean.shape == (2, 1)
    z = np.moveaxis(fit.draws, 2, 0)
    log_q = normal.mixture_logpdf(
        z, fit.mean, fit.log_var, fit.logits, cholesky=fit.cholesky, device="cpu"
    )
    assert_close(np.moveaxis(two_modes(z)[0] - log_q, 0, 2), fit.log_weights, scale=1)


def test_no_steps_and_no_members(device):
    fit = normal.fit_variational(gaussian(2.0, 3.0), [2.0], scale=3, max_iter=0, device=device)
    assert fit.mean == 2 and fit.history.shape == (0,) and abs(fit.elbo) < 1e-12
    fit = normal.fit_variational(gaussian(0.0), np.zeros((0, 2)), n_components=2, device=device)
    assert fit.mean.shape == (0, 2, 2) and fit.draws.shape == (0, 1000, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"log_density": 3}, TypeError, "pass a function"),
        ({"log_density": lambda z: z[..., 0]}, TypeError, "must return a pair"),
        ({"log_density": lambda z: (z, z)}, ValueError, r"must be \(32,\) and \(32, 2\)"),
        ({"log_density": lambda z: (z[..., 0], None)}, TypeError, "second result .* is None"),
        ({"init": 0.0}, ValueError, r"init has shape \(\)"),
        ({"init": [0, np.nan]}, ValueError, r"init\[1\] is nan"),
        ({"scale": [1, 0]}, ValueError, r"scale\[1\] is 0.0"),
        ({"scale": [1, 1, 1]}, ValueError, r"scale has shape \(3,\)"),
        ({"means_init": np.zeros((2, 2)), "n_components": 3}, ValueError, r"\(..., 3, 2\)"),
        ({"covariance_type": "tied"}, ValueError, "'diag' or 'full'"),
        ({"n_components": 0}, ValueError, "n_components is 0"),
        ({"n_samples": 7}, ValueError, "even number"),
        ({"learning_rate": 0}, ValueError, "learning_rate is 0"),
        ({"n_draws": 3}, ValueError, "n_draws is 3"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        normal.fit_variational(
            **{"log_density": gaussian(0.0), "init": [0, 0]} | options, device="cpu"
        )


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_a_regression_on_a_calendar_year_is_exact_by_default(rng, unit):
    x = np.c_[np.ones(50), unit * (1970 + np.arange(50))]
    y = 0.02 * np.arange(50) + rng.standard_normal(50)

    def log_density(w):
        residuals = y - w @ x.T
        return -0.5 * np.vecdot(residuals, residuals), residuals @ x

    fit = normal.fit_variational(log_density, np.zeros(2), rng=0, device="cpu")
    units, plain = np.array([1, unit]), x / [1, unit]
    deviations = np.sqrt(np.diag(np.linalg.inv(plain.T @ plain)))
    assert fit.converged
    assert np.linalg.norm(fit.cholesky, axis=1) * units == pytest.approx(deviations, rel=1e-4)
    assert (abs(fit.mean * units - np.linalg.lstsq(plain, y)[0]) < 1e-4 * deviations).all()


@pytest.mark.parametrize(("shape", "full"), [((100,), True), ((101,), False), ((2000, 100), False)])
def test_the_default_is_full_where_that_is_affordable(shape, full):
    options = {"max_iter": 0, "n_draws": 25, "device": "cpu"}
    fit = normal.fit_variational(lambda z: (-np.vecdot(z, z) / 2, -z), np.zeros(shape), **options)
    assert (fit.cholesky is not None, fit.log_var is None) == (full, full)


MISTAKES = {
    "a missing term": lambda slope, deviation: slope + 4 / deviation,
    "a small missing term": lambda slope, deviation: slope + 0.2 / deviation,
    "a factor": lambda slope, deviation: 2 * slope,
    "a sign": lambda slope, deviation: -slope,
}


@pytest.mark.parametrize(("n_dims", "unit"), [(3, 1e-6), (3, 1e6), (120, 1)])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_gradient_is_an_error_that_names_its_entry(mistake, n_dims, unit):
    def log_density(z):
        values, gradients = gaussian(3 * unit, unit)(z)
        gradients[:, 1, -2] = MISTAKES[mistake](gradients[:, 1, -2], unit)
        return values, gradients

    options = QUICK | {"scale": unit, "max_iter": 300, "device": "cpu"}
    with pytest.raises(ValueError, match=f"Entry {n_dims - 2} of the gradient .* for member 1:"):
        normal.fit_variational(log_density, np.zeros((2, n_dims)), **options)


def test_a_wrong_gradient_on_the_gpu(cupy, dtype):
    with pytest.raises(ValueError, match="Entry 0 of the gradient"):
        normal.fit_variational(
            lambda z: (-0.5 * z[..., 0] * z[..., 0], 4 - z), cupy.zeros(1, dtype), **QUICK
        )


def _minibatch(z, rng=np.random.default_rng(1)):  # noqa: B008
    return gaussian(0.3 * rng.standard_normal())(z)


AWKWARD = {
    "kinks": lambda z: (-abs(z).sum(axis=-1), -np.sign(z)),
    "ripples": lambda z: ((np.cos(40 * z) / 9 - z * z).sum(-1), -np.sin(40 * z) * 40 / 9 - 2 * z),
    "a huge constant": lambda z: (1e15 - 0.5 * np.vecdot(z, z), -z),
    "float32 inside": lambda z: (np.float32(3e6 - 0.5 * np.vecdot(z, z)), -z),
    "a random minibatch": _minibatch,
}


@pytest.mark.filterwarnings("ignore:Pareto k", "ignore:Adam did not converge")
@pytest.mark.parametrize("kind", AWKWARD)
def test_a_right_gradient_of_an_awkward_density_passes(kind):
    for seed in range(5):
        options = QUICK | {"rng": seed, "max_iter": 100, "device": "cpu"}
        fit = normal.fit_variational(AWKWARD[kind], np.zeros((40, 4)), **options)
        assert abs(fit.mean).mean() < 0.5
