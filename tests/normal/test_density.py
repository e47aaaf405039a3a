import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, logsumexp

from gpustats import normal
from tests.accuracy import assert_log_close


def scipy_logpdf(z, mean, log_var):
    z, mean, log_var = (np.asarray(a, float) for a in (z, mean, log_var))
    return stats.norm.logpdf(z, mean, np.exp(log_var / 2)).sum(axis=-1)


def scipy_mixture_logpdf(z, mean, log_var, logits):
    each = scipy_logpdf(z[..., None, :], mean, log_var)
    return logsumexp(each + log_softmax(np.asarray(logits, float), axis=-1), axis=-1)


@pytest.mark.parametrize("n_dims", [1, 4, 7, 261, 8196])
def test_logpdf_matches_scipy_far_from_zero(device, dtype, rng, n_dims):
    z, mean, log_var = rng.standard_normal((3, 3 if n_dims > 1000 else 133, n_dims)).astype(dtype)
    z, mean = z + 3000, mean + 3000
    found = normal.logpdf(z, mean, log_var, device=device)
    assert found.dtype == dtype
    assert_log_close(found, scipy_logpdf(z, mean, log_var), dtype)


@pytest.mark.parametrize(("n_components", "n_dims"), [(1, 1), (5, 7), (37, 3), (4, 132)])
@pytest.mark.parametrize("shared", [True, False])
def test_mixture_logpdf_matches_scipy(device, dtype, rng, n_components, n_dims, shared):
    rows = () if shared else (35,)
    z = rng.standard_normal((35, n_dims)).astype(dtype)
    mean, log_var = rng.standard_normal((2, *rows, n_components, n_dims)).astype(dtype)
    logits = (500 + rng.standard_normal((*rows, n_components))).astype(dtype)
    found = normal.mixture_logpdf(z, mean, log_var, logits, device=device)
    assert_log_close(found, scipy_mixture_logpdf(z, mean, log_var, logits), dtype)


def test_every_axis_broadcasts(device, rng):
    z, mean = rng.standard_normal((4, 1, 2, 3)), rng.standard_normal((5, 1, 3))
    log_var = rng.standard_normal((2, 1))
    found = normal.logpdf(z, mean, log_var, device=device)
    assert_log_close(found, scipy_logpdf(z, mean, log_var))


def test_missing_entries_are_marginalised(device, rng):
    z, (mean, log_var) = rng.standard_normal(3), rng.standard_normal((2, 2, 3))
    z[1], kept = np.nan, [0, 2]
    found = normal.mixture_logpdf(z, mean, log_var, [0.0, 1.0], device=device)
    assert_log_close(found, scipy_mixture_logpdf(z[kept], mean[:, kept], log_var[:, kept], [0, 1]))
    assert normal.logpdf([np.nan], 0.0, 0.0, device=device) == 0


def test_a_variance_below_the_range_of_float32(device):
    z = np.float32([[0.0], [1.0]])
    found = normal.logpdf(z, np.float32(0), np.float32(-400), device=device)
    assert_log_close(found, [199.0810614667953, -np.inf], np.float32)


def test_float64_parameters_are_not_rounded_for_float32_points(device):
    z, mean, log_var = np.float32([1e4]), [1e4 + 4e-4], [-16.0]
    found = normal.logpdf(z, mean, log_var, device=device)
    assert found.dtype == np.float32
    assert_log_close(found, scipy_logpdf(z, mean, log_var), np.float32)


def test_float64_logits_are_shifted_before_they_are_rounded(device):
    z, mean, logits = np.float32([0.5]), np.float32([[0], [3]]), [1e9, 1e9 + 2]
    found = normal.mixture_logpdf(z, mean, 0.0, logits, device=device)
    assert_log_close(found, scipy_mixture_logpdf(z, mean, 0.0, logits), np.float32)


@pytest.mark.parametrize(
    ("name", "value"),
    [("z", np.inf), ("mean", np.nan), ("mean", -np.inf), ("log_var", np.nan), ("log_var", np.inf)],
)
def test_a_bad_value_is_named_even_where_it_does_not_count(device, name, value):
    given = {"z": np.zeros((3, 2)), "mean": np.zeros((3, 2)), "log_var": np.zeros((3, 2))}
    given["z"][2, 1] = np.nan
    given[name][2, 1] = value
    with pytest.raises(ValueError, match=rf"{name}\[2, 1\] is {value}"):
        normal.logpdf(**given, device=device)
    with pytest.raises(ValueError, match=rf"{name}\[2, 1\] is {value}"):
        normal.mixture_logpdf(**given, logits=[0, 0, -np.inf], device=device)


def test_shapes_that_do_not_match(device):
    with pytest.raises(ValueError, match=r"D .*differs: z has shape \(5, 3\)"):
        normal.logpdf(np.zeros((5, 3)), np.zeros(2), 0.0, device=device)
    with pytest.raises(ValueError, match="D differs"):
        normal.logpdf(np.zeros((5, 1)), np.zeros(5), 0.0, device=device)
    with pytest.raises(ValueError, match="K differs"):
        normal.mixture_logpdf(np.zeros(3), np.zeros((2, 3)), 0.0, [0.0], device=device)
    with pytest.raises(ValueError, match=r"do not broadcast: z \(5,\), mean \(4,\)"):
        normal.logpdf(np.zeros((5, 3)), np.zeros((4, 3)), 0.0, device=device)


def test_an_empty_batch(device):
    z, mean = np.zeros((0, 2, 3)), np.zeros((2, 3))
    assert normal.logpdf(z, mean, 0.0, device=device).shape == (0, 2)
    assert normal.mixture_logpdf(z, mean, 0.0, [0, 0], device=device).shape == (0, 2)
