import numpy as np
import pytest
from scipy import integrate, stats

from gpustats import NumericalWarning, normal
from tests.accuracy import assert_close, assert_log_close
from tests.normal.problems import (
    Problem,
    assert_all_close,
    assert_matches_the_reference,
    gaussian,
)

KINDS = [(False, False), (True, False), (False, True), (True, True)]


def scipy_gaussian(arrays, prefix=""):
    root = arrays.get(f"{prefix}cholesky")
    covariance = np.diag(np.exp(arrays[f"{prefix}log_var"])) if root is None else root @ root.T
    return stats.multivariate_normal(arrays[f"{prefix}mean"], covariance)


def divergence(rng, kinds, *shape):
    arrays = gaussian(rng, shape, kinds[0]) | gaussian(rng, shape, kinds[1], "prior_")
    return Problem("kl_divergence", arrays, {}).fed(rng)


def entropy(rng, full, *shape):
    arrays = gaussian(rng, shape, full)
    del arrays["mean"]
    return Problem("entropy", arrays, {}).fed(rng)


@pytest.mark.parametrize("full", [False, True])
def test_entropy_matches_scipy(device, rng, full):
    problem = entropy(rng, full, 7)
    expected = scipy_gaussian(problem.arrays | {"mean": np.zeros(7)}).entropy()
    assert_log_close(problem.forward(device=device)[0], expected)


@pytest.mark.parametrize("kinds", KINDS, ids=str)
def test_the_divergence_matches_quadrature(rng, kinds):
    problem, grid = divergence(rng, kinds, 2), np.linspace(-20, 20, 401)
    q, p = (scipy_gaussian(problem.arrays, prefix) for prefix in ("", "prior_"))
    points = np.stack(np.meshgrid(grid, grid), axis=-1)
    integrand = q.pdf(points) * (q.logpdf(points) - p.logpdf(points))
    expected = integrate.trapezoid(integrate.trapezoid(integrand, grid), grid)
    assert_log_close(problem.forward(device="cpu")[0], expected)


@pytest.mark.parametrize("kinds", KINDS, ids=str)
def test_the_reference_matches_finite_differences(rng, kinds):
    for problem in (divergence(rng, kinds, 2, 3), entropy(rng, kinds[0], 2, 3)):
        assert_all_close(problem.backward(device="cpu"), problem.differences())


@pytest.mark.parametrize("shape", [(133, 7), (2, 36)], ids=str)
@pytest.mark.parametrize("kinds", KINDS, ids=str)
def test_kernels_match_the_reference_far_from_zero(cupy, dtype, rng, kinds, shape):
    problem = divergence(rng, kinds, *shape)
    moved = {name: problem.arrays[name] + 3000 for name in ("mean", "prior_mean")}
    assert_matches_the_reference(problem.given(**moved), dtype, "cuda")
    assert_matches_the_reference(entropy(rng, kinds[0], *shape), dtype, "cuda")


@pytest.mark.parametrize("kinds", KINDS, ids=str)
def test_a_shared_prior_gets_summed_gradients_in_pieces_too(device, rng, kinds, small_pieces):
    problem = divergence(rng, kinds, 5, 7)
    prior = {name: array[0] for name, array in problem.arrays.items() if "prior" in name}
    copies = {name: np.broadcast_to(a, (5, *a.shape)) for name, a in prior.items()}
    expected = problem.given(**copies).backward(device="cpu")
    expected |= {name: expected[name].sum(axis=0) for name in prior}
    assert_all_close(problem.given(**prior).backward(device=device), expected)
    small_pieces()
    assert_all_close(problem.given(**prior).backward(device=device), expected)
    value = problem.given(**copies).forward(device="cpu")[0]
    assert_log_close(problem.given(**prior).forward(device=device)[0], value)


@pytest.mark.parametrize("full", [False, True])
def test_the_default_prior_is_standard_and_gets_no_gradient(device, rng, full):
    problem = Problem("kl_divergence", gaussian(rng, (3, 7), full), {}).fed(rng)
    spelled = problem.given(prior_mean=0.0, prior_log_var=0.0)
    assert_close(problem.forward(device=device)[0], spelled.forward(device="cpu")[0])
    expected = spelled.backward(device="cpu")
    assert_all_close(problem.backward(device=device), {k: expected[k] for k in problem.arrays})


@pytest.mark.parametrize("full", [False, True])
def test_a_gaussian_is_no_distance_from_itself(device, dtype, rng, full):
    arrays = {name: a.astype(dtype) for name, a in gaussian(rng, (40, 7), full).items()}
    prior = {f"prior_{name}": array for name, array in arrays.items()}
    found = normal.kl_divergence(**arrays, **prior, device=device)
    assert (found >= 0).all() and found.max() < 1e-14


def test_variances_beyond_float32_with_a_moderate_ratio(device):
    found = normal.kl_divergence(np.float32([0]), -400, np.float32([0]), -401, device=device)
    assert_log_close(found, (np.e - 2) / 2, np.float32)


def test_a_float64_prior_mean_is_not_rounded(device):
    found = normal.kl_divergence(np.float32([1e4]), -16, [1e4 + 4e-4], -16, device=device)
    assert found.dtype == np.float32
    assert_log_close(found, 0.5 * 4e-4**2 * np.exp(16), np.float32)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("kinds", KINDS, ids=str)
def test_every_bad_value_is_named(device, rng, kinds, value):
    for problem in (divergence(rng, kinds, 2, 7), entropy(rng, kinds[0], 2, 7)):
        for name, array in (problem.arrays | {"grad": problem.upstream[0]}).items():
            kept, array.flat[-1] = array.flat[-1], value
            for function in (problem.backward, problem.forward)[: 1 + (name != "grad")]:
                with pytest.raises(ValueError, match=rf"^{name}\[.*\] is {value}"):
                    function(device=device)
            array.flat[-1] = kept


def test_a_divergence_that_overflows_fails_alone(device):
    with pytest.warns(NumericalWarning, match="overflows float32 for member 1,"):
        found = normal.kl_divergence(np.zeros((2, 1), np.float32), [[0], [400]], device=device)
    assert found[0] == 0 and np.isnan(found[1])


def test_an_empty_batch(device, rng):
    for problem in (divergence(rng, (True, True), 0, 7), entropy(rng, False, 0, 7)):
        assert problem.forward(device=device)[0].shape == (0,)
        found = problem.backward(device=device)
        assert all(found[name].shape == array.shape for name, array in problem.arrays.items())
