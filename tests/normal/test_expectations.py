"""The mean of each estimator is the gradient of an expectation. Each row repeats the problem."""

import numpy as np
import pytest
from scipy.special import softmax

from gpustats import normal
from tests.accuracy import assert_close
from tests.normal.problems import gaussian

pytestmark = pytest.mark.long

ROWS = 3000
# Two modes 20 deviations apart. Implicit reparameterisation gets a third of the logits' gradient.
MODES = {
    "mean": np.array([[0.0], [20.0]]),
    "log_var": np.zeros((2, 1)),
    "logits": np.log([0.3, 0.7]),
}
SQUARES = {"mean": [[0], [28]], "log_var": [[0.3], [0.7]], "logits": [-84, 84]}


def repeated(arrays, dtype=float):
    return {name: np.broadcast_to(a, (ROWS, *a.shape)).astype(dtype) for name, a in arrays.items()}


def assert_unbiased(found, expected, noisy=()):
    for name, exact in expected.items():
        rows = getattr(found, name).astype(float)
        allowed = 4 * rows.std(axis=0) / ROWS**0.5 + 1e-5 * abs(np.array(exact)).max()
        assert (abs(rows.mean(axis=0) - exact) <= allowed).all(), name
        assert name in noisy or allowed.max() < 0.15 * abs(np.array(exact)).max(), "too few rows"


def by_score(arrays, loss_of, offset=0.0, path=False, **draws):
    z, log_q, _ = normal.sample_mixture(**arrays, **draws, rng=1)
    loss, *upstream = (term / draws.get("n_samples", 1) for term in loss_of(z, log_q))
    options = {"loss": loss + offset, "path_derivative": path, "rng": 1}
    return normal.sample_mixture_backward(*upstream, **arrays, **draws, **options)


def by_strata(arrays, loss_of, path=False, **draws):
    z, log_q, weights = normal.sample_stratified(**arrays, **draws, rng=1)
    loss, by_z, by_log_q = (term / draws.get("n_samples", 1) for term in loss_of(z, log_q))
    upstream = weights[..., None] * by_z, weights * by_log_q, loss
    options = {"path_derivative": path, "rng": 1}
    return normal.sample_stratified_backward(*upstream, **arrays, **draws, **options)


def squares(z, _):
    return (z**2).sum(axis=-1), 2 * z, 0


@pytest.mark.parametrize(
    "draws",
    [
        {},
        {"n_samples": 2},
        {"n_samples": 2, "antithetic": True},
        {"n_samples": 4, "antithetic": True},
    ],
    ids=str,
)
def test_the_score_function_is_unbiased(device, dtype, draws):
    found = by_score(repeated(MODES, dtype), squares, **draws, device=device)
    assert_unbiased(found, SQUARES, noisy=[] if "antithetic" in draws else ["log_var"])


def test_strata_are_unbiased_and_quieter(device, dtype):
    arrays = repeated(MODES, dtype)
    found = by_strata(arrays, squares, device=device)
    assert_unbiased(found, SQUARES, noisy=["log_var"])
    noisy = by_score(arrays, squares, n_samples=2, device=device)
    assert found.logits[:, 0].std() < noisy.logits[:, 0].std() / 5


@pytest.mark.parametrize("antithetic", [False, True])
def test_the_baseline_removes_a_constant(device, antithetic):
    options = {"n_samples": 4, "antithetic": antithetic, "device": device}
    plain, raised = (by_score(repeated(MODES), squares, offset, **options) for offset in (0, 1e4))
    assert_close(raised.logits, plain.logits)


@pytest.mark.parametrize("path", [False, True])
@pytest.mark.parametrize("estimator", [by_score, by_strata])
def test_an_overlapping_mixtures_divergence_matches_quadrature(device, estimator, path):
    arrays = {"mean": [[0.5], [2.0]], "log_var": [[-2.0], [1.0]], "logits": [0.3, -0.2]}
    arrays = {name: np.array(value) for name, value in arrays.items()}
    grid = np.linspace(-20, 20, 4001)

    def divergence(mean, log_var, logits):
        each = np.exp(-0.5 * ((grid - mean) ** 2 / np.exp(log_var) + log_var)) / (2 * np.pi) ** 0.5
        q = softmax(logits.real) * np.exp(1j * logits.imag)
        q = q / q.sum() @ each
        return np.trapezoid(q * (np.log(q) + 0.5 * grid**2), grid)

    expected = {name: np.zeros(array.shape) for name, array in arrays.items()}
    for name, array in arrays.items():
        for k in range(2):
            moved = array.astype(complex)
            moved[k] += 1e-20j
            expected[name][k] = divergence(**arrays | {name: moved}).imag * 1e20

    def loss_of(z, log_q):
        return log_q + 0.5 * z[..., 0] ** 2, z, 1

    found = estimator(repeated(arrays), loss_of, path=path, n_samples=12, device=device)
    assert_unbiased(found, expected)


@pytest.mark.parametrize("path", [False, True])
@pytest.mark.parametrize("full", [False, True])
def test_a_sampled_divergence_has_the_gradient_of_the_closed_form(device, rng, full, path):
    arrays, options = gaussian(rng, (7,), full), {"n_samples": 2, "rng": 1, "device": device}
    arrays = {name: 3 * array for name, array in arrays.items()}
    z, _ = normal.sample(**repeated(arrays), **options)
    found = normal.sample_backward(
        z / 2, 1 / 2, **repeated(arrays), path_derivative=path, **options
    )
    exact = normal.kl_divergence_backward(1, **arrays, device="cpu")
    assert_unbiased(found, {name: getattr(exact, name) for name in arrays})


@pytest.mark.parametrize("full", [False, True])
def test_the_path_derivative_has_no_variance_at_the_posterior(device, rng, full):
    arrays, options = gaussian(rng, (7,), full), {"n_samples": 3, "rng": 1, "device": device}
    z, _ = normal.sample(**arrays, **options)
    upstream = normal.logpdf_backward(1, z, **arrays, device=device).z
    for path in (False, True):
        found = normal.sample_backward(upstream, -1, **arrays, path_derivative=path, **options)
        assert all((abs(getattr(found, name)).max() < 1e-12) == path for name in arrays)
