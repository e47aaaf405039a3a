"""Several draws a row, antithetic pairs, strata and full covariances."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, logsumexp, softmax

from gpustats import NumericalWarning, normal
from tests.accuracy import assert_close, assert_log_close
from tests.normal.problems import SAMPLERS, Problem, factors


def scipy_logpdf(z, mean, cholesky, logits=None):
    """For z (draws, rows, D)."""
    if logits is not None:
        each = [scipy_logpdf(z, mean[:, k], cholesky[:, k]) for k in range(logits.shape[1])]
        return logsumexp(np.stack(each, axis=-1) + log_softmax(logits.astype(float), -1), axis=-1)
    rows = zip(z.swapaxes(0, 1), mean, cholesky.astype(float), strict=True)
    each = [stats.multivariate_normal(m, root @ root.T).logpdf(x) for x, m, root in rows]
    return np.stack(each, axis=1)


def as_factors(arrays):
    arrays = dict(arrays)
    if "log_var" in arrays:
        deviations = np.exp(arrays.pop("log_var").astype(float) / 2)
        arrays["cholesky"] = deviations[..., None] * np.eye(deviations.shape[-1])
    return arrays


@pytest.mark.parametrize("n_dims", [7, 36])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_log_densities_match_scipy(device, dtype, rng, name, full, n_dims):
    problem = Problem.of(name, rng, full, (9,), 3, n_dims, n_samples=5)
    problem = problem.converted(lambda array: array.astype(dtype))
    z, log_q, *_ = problem.forward(device=device)
    assert z.shape == (5, *[3] * (name == "sample_stratified"), 9, n_dims)
    expected = scipy_logpdf(z.reshape(-1, 9, n_dims), **as_factors(problem.arrays))
    assert_log_close(log_q, expected.reshape(z.shape[:-1]), dtype)
    density = normal.logpdf if name == "sample" else normal.mixture_logpdf
    assert_log_close(density(z, **problem.arrays, device=device), log_q, dtype)


@pytest.mark.parametrize("n_dims", [7, 8])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_diagonal_factor_gives_the_draws_of_its_log_var(device, rng, name, n_dims):
    problem = Problem.of(name, rng, False, n_dims=n_dims, n_samples=4, antithetic=True)
    twin = Problem(name, as_factors(problem.arrays), problem.options)
    for a, b in zip(problem.forward(device=device), twin.forward(device=device), strict=True):
        assert_close(a, b)


@pytest.mark.long
def test_draws_have_the_covariance_and_are_independent_of_each_other(device, rng):
    root = factors(rng, 3) * [1, 5, 0.2]
    z = normal.sample([1, 2, 3], cholesky=root, n_samples=20_000, rng=1, device=device).z
    noise = np.linalg.solve(root, (z - [1, 2, 3]).T).T
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    neighbours = np.hstack([noise[:-1], noise[1:]])
    assert abs(np.corrcoef(np.hstack([neighbours, neighbours**2]).T) - np.eye(12)).max() < 0.03


@pytest.mark.parametrize("name", SAMPLERS)
def test_more_draws_leave_the_first_unchanged(device, rng, name):
    arrays, function = Problem.of(name, rng, False, (70,), n_dims=7).arrays, getattr(normal, name)
    one, few, many = (function(**arrays, n_samples=n, rng=3, device=device) for n in (None, 2, 5))
    assert_close(few.z[0], one.z)
    np.testing.assert_array_equal(many.z[:2], few.z)
    assert len(np.unique(many.z)) == many.z.size


def test_antithetic_pairs_mirror_each_other_within_one_component(device, rng):
    mean = rng.standard_normal((3, 7))
    options = {"n_samples": 40, "antithetic": True, "rng": 0, "device": device}
    z, _, component = normal.sample_mixture(mean, 0.0, [0, 0, 0], **options)
    assert (component[::2] == component[1::2]).all() and set(component) == {0, 1, 2}
    assert_close(z[::2] + z[1::2], 2 * mean[component[::2]])
    z = normal.sample_stratified(mean, 0.0, [0, 0, 0], **options).z
    assert_close(z[::2] + z[1::2], np.broadcast_to(2 * mean, (20, 3, 7)))
    assert len(np.unique(abs(z - mean).round(9))) == z.size // 2


@pytest.mark.parametrize("full", [False, True])
def test_strata_come_from_their_components_with_their_weights(device, dtype, rng, full):
    mean = (100 * np.arange(3)[:, None] + rng.standard_normal((5, 3, 7))).astype(dtype)
    logits = rng.standard_normal((5, 3)).astype(dtype)
    logits[:, 1] = -np.inf
    scale = {"cholesky": np.eye(7)} if full else {"log_var": 0.0}
    z, log_q, weights = normal.sample_stratified(mean, logits=logits, **scale, rng=0, device=device)
    assert abs(z - mean.swapaxes(0, 1)).max() < 6 and np.isfinite(log_q).all()
    assert_close(weights, softmax(logits, axis=1).T, dtype)


def test_log_q_under_a_tiny_factor_is_that_of_the_exact_draw(device, rng):
    root, options = factors(rng, 4), {"n_samples": 9, "rng": 5}
    expected = normal.sample(0.0, cholesky=root, **options, device="cpu").log_q - 4 * np.log(1e-9)
    found = normal.sample(np.float32(1e4), cholesky=1e-9 * root, **options, device=device)
    assert_log_close(found.log_q, expected, np.float32)


@pytest.mark.parametrize("name", SAMPLERS)
def test_results_do_not_depend_on_how_rows_and_draws_are_cut(device, rng, name, small_pieces):
    problem = Problem.of(name, rng, False, (2, 2), n_dims=7, n_samples=4, antithetic=True)
    whole = getattr(normal, name)(**problem.arrays, **problem.options, device=device)
    for members in (1, 3, 9):
        small_pieces(10**6, members)
        cut = getattr(normal, name)(**problem.arrays, **problem.options, device=device)
        for a, b in zip(cut, whole, strict=True):
            assert a.dtype == b.dtype
            assert_close(a, b)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((1, 0, 2), 0.5, r"cholesky\[1, 0, 2\] is 0.5; it must be lower triangular"),
        ((1, 2, 2), -1.0, r"cholesky\[1, 2, 2\] is -1.0; the diagonal must be positive"),
        ((1, 1, 1), 0.0, r"cholesky\[1, 1, 1\] is 0.0; the diagonal must be positive"),
        ((1, 2, 0), np.nan, r"cholesky\[1, 2, 0\] is nan"),
        ((1, 2, 2), np.inf, r"cholesky\[1, 2, 2\] is inf"),
    ],
)
def test_a_bad_factor_is_named_by_every_function(device, rng, place, value, message):
    root, z = factors(rng, 2, 3), np.zeros(3)
    root[place] = value
    given = {"cholesky": root, "device": device}
    for call in [
        lambda: normal.sample(z, **given, n_samples=2),
        lambda: normal.sample_mixture(z, logits=[0, -np.inf], **given),
        lambda: normal.sample_backward(0, 0, z, **given, rng=0),
        lambda: normal.logpdf(z, z, **given),
        lambda: normal.logpdf_backward(0, z, z, **given),
        lambda: normal.entropy(**given),
        lambda: normal.entropy_backward(0, **given),
        lambda: normal.kl_divergence(z, **given),
        lambda: normal.kl_divergence_backward(0, z, 0.0, prior_cholesky=root, device=device),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_missing_entries_under_a_factor_are_refused(device):
    with pytest.raises(ValueError, match=r"z\[1\] is nan; .*gpustats.mixture.logpdf"):
        normal.logpdf([0, np.nan], 0.0, cholesky=np.eye(2), device=device)


def test_a_row_whose_factor_overflows_fails_alone(device):
    root = np.float32([1, 3e38, 1])[:, None, None]
    with pytest.warns(NumericalWarning, match="overflows float32 for member 1,"):
        found = normal.sample(np.float32(0), cholesky=root, n_samples=50, rng=0, device=device)
    assert np.isnan(found.log_q).any(axis=0).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "Pass one of log_var and cholesky"),
        ({"log_var": 0, "cholesky": np.eye(3)}, TypeError, "Pass one of log_var and cholesky"),
        ({"cholesky": np.eye(2)}, ValueError, "D is empty or differs"),
        ({"cholesky": np.ones(3)}, ValueError, "cholesky is not D x D"),
        ({"cholesky": [[1.0]]}, ValueError, "cholesky is not D x D"),
        ({"log_var": 0, "n_samples": 0}, ValueError, "n_samples is 0"),
        ({"log_var": 0, "n_samples": 2.0}, TypeError, "n_samples is 2.0"),
        ({"log_var": 0, "n_samples": 2**32 + 1}, ValueError, "a row can have 4,294,967,296 draws"),
        ({"log_var": 0, "antithetic": True}, ValueError, "need an even number"),
        ({"log_var": 0, "n_samples": 3, "antithetic": True}, ValueError, "need an even number"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        normal.sample(np.zeros(3), **options, device="cpu")
