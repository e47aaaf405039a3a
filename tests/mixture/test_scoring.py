import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from gpustats import NumericalWarning, mixture, unpack
from tests.accuracy import assert_close, assert_log_close
from tests.mixture.problems import random_problem, scipy_log_joint, with_gaps


def assert_scores_match_scipy(x, model, device):
    dtype, log_joint = x.dtype.type, scipy_log_joint(x, model)
    log_density = mixture.logpdf(x, model, device=device)
    shares = mixture.responsibilities(x, model, device=device)
    assert log_density.dtype == shares.dtype == dtype
    assert_log_close(log_density, logsumexp(log_joint, axis=1), dtype)
    assert_close(shares, softmax(log_joint, axis=1), dtype)
    labels = mixture.predict(x, model, device=device)
    assert_close(log_joint[np.arange(len(x)), labels], log_joint.max(axis=1), dtype, scale=1)


@pytest.mark.parametrize(
    ("n_rows", "n_dims", "n_components"), [(2, 1, 1), (257, 8, 5), (600, 9, 33), (255, 130, 2)]
)
def test_scores_match_scipy_far_from_zero(device, dtype, rng, kind, n_rows, n_dims, n_components):
    assert_scores_match_scipy(
        *random_problem(rng, n_rows, n_dims, n_components, dtype, 3000, kind), device
    )


@pytest.mark.parametrize("n_dims", [1, 2, 9])
def test_missing_entries_are_marginalised(device, dtype, rng, kind, n_dims):
    x, model = random_problem(rng, 130, n_dims, 3, dtype, 3000, kind)
    x = with_gaps(rng, x)
    assert_scores_match_scipy(x, model, device)
    unchecked = mixture.logpdf(np.ma.masked_invalid(x), model, device=device, check=False)
    assert_log_close(unchecked, logsumexp(scipy_log_joint(x, model), axis=1), dtype)


def test_float32_responsibilities_survive_large_normalisers(device, rng):
    x, model = random_problem(rng, 100, 130, 2, kind="spherical")
    tiny = mixture.Model(model.weights, 1e-20 * model.means, 1e-40 * model.covariances, "spherical")
    assert_scores_match_scipy((1e-20 * x).astype(np.float32), tiny, device)


def test_a_ragged_batch_with_a_model_for_each(device, rng):
    x, model = random_problem(rng, 1200, 3, 2)
    lengths = [70, 0, 1100, 30]
    models = mixture.Model(model.weights, model.means + rng.random((2, 4, 1, 1)), model.covariances)
    found = mixture.logpdf(x, models, lengths=lengths, device=device)
    for rows, own in zip(found, models, strict=True):
        pairs = zip(unpack(x, lengths), own, strict=True)
        assert_log_close(rows, logsumexp(np.vstack([scipy_log_joint(*p) for p in pairs]), axis=1))
    with pytest.raises(ValueError, match="only one length"):
        mixture.logpdf(x, models, lengths=[1200], device=device)


def test_outliers_between_two_components_in_float32(device):
    x = np.float32([[0.3, 1e3], [0.6, 1e4], [0.5, 0]])
    assert_scores_match_scipy(
        x, mixture.Model([0.5, 0.5], [[0, 0], [1, 0]], [np.eye(2)] * 2), device
    )


def test_a_row_whose_distances_overflow_is_reported(device):
    x, model = [[[0.0]], [[1e200]]], mixture.Model([0.6, 0.4], [0, 1], [1, 1], "spherical")
    assert mixture.logpdf(x, model, device=device)[1] == -np.inf
    with pytest.warns(NumericalWarning, match="rows of x for member 1 are so far"):
        assert mixture.predict(x, model, device=device).tolist() == [[0], [-1]]


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_such_a_row_keeps_its_gaps(device, kind):
    covariance = np.eye(2) if kind == "full" else np.ones(2)
    model = mixture.Model([0.5, 0.5], [[1, 2], [3, 4]], [covariance] * 2, kind)
    with pytest.warns(NumericalWarning, match="rows of x are so far"):
        filled = mixture.impute([[1e200, np.nan], [2, np.nan]], model, device=device)
    np.testing.assert_allclose(filled, [[1e200, np.nan], [2, 3]])


def test_nearly_collinear_columns_in_float32(device, rng):
    covariance = [[1, 3], [3, 9 + 1e-7]]
    x = rng.multivariate_normal([0, 0], covariance, 100).astype(np.float32)
    assert_scores_match_scipy(x, mixture.Model([1], [[0, 0]], [covariance]), device)


def test_a_weight_too_small_for_float64_is_not_lost(device):
    model = mixture.Model.from_logits([0, -1000], [0, 100], np.ones((2, 1, 1)))
    assert_log_close(mixture.logpdf([100.0], model, device=device), [-1000.9189385332047])


def test_batches_and_pieces(device, rng, small_pieces):
    x, model = random_problem(rng, 20, 3, 2)
    models = mixture.Model(
        model.weights, model.means + np.arange(4)[:, None, None], model.covariances
    )
    expected = [softmax(scipy_log_joint(x, member), axis=1) for member in models]
    assert_close(mixture.responsibilities(x, models, device=device), expected)
    small_pieces()
    assert_close(mixture.responsibilities(x, models, device=device), expected)


def test_no_rows_and_no_members(device, rng):
    _, model = random_problem(rng, 1, 3, 2)
    assert mixture.responsibilities(np.zeros((0, 3)), model, device=device).shape == (0, 2)
    assert mixture.predict(np.zeros((0, 4, 3)), model, device=device).shape == (0, 4)


def test_the_wrong_number_of_columns(device, rng):
    _, model = random_problem(rng, 1, 3, 2)
    with pytest.raises(ValueError, match=r"x has shape \(4, 2\); it must be \(..., 3\)"):
        mixture.logpdf(np.zeros((4, 2)), model, device=device)
