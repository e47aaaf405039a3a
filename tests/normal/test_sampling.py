import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from gpustats import NumericalError, NumericalWarning, normal
from tests.accuracy import assert_close, assert_log_close
from tests.normal.test_density import scipy_logpdf, scipy_mixture_logpdf


@pytest.mark.parametrize("n_dims", [1, 4, 7, 260, 261, 8195])
def test_sample_matches_scipy_and_the_reference(device, dtype, rng, n_dims):
    mean, log_var = rng.standard_normal((2, 3 if n_dims > 1000 else 133, n_dims)).astype(dtype)
    z, log_q = normal.sample(mean, log_var, rng=3, device=device)
    assert z.dtype == log_q.dtype == dtype
    assert_log_close(log_q, scipy_logpdf(z, mean, log_var), dtype)
    assert_close(z, normal.sample(mean, log_var, rng=3, dtype=float, device="cpu").z, dtype)


@pytest.mark.parametrize(("n_components", "n_dims"), [(1, 1), (5, 7), (37, 3), (10, 132)])
@pytest.mark.parametrize("shared", [True, False])
def test_sample_mixture_matches_scipy_and_the_reference(
    device, dtype, rng, n_components, n_dims, shared
):
    mean, log_var = (0.3 * rng.standard_normal((2, 35, n_components, n_dims))).astype(dtype)
    logits = (500 + rng.standard_normal(n_components if shared else mean.shape[:2])).astype(dtype)
    found = normal.sample_mixture(mean, log_var, logits, rng=3, device=device)
    expected = normal.sample_mixture(mean, log_var, logits, rng=3, dtype=float, device="cpu")
    assert_log_close(found.log_q, scipy_mixture_logpdf(found.z, mean, log_var, logits), dtype)
    assert_close(found.z, expected.z, dtype)
    np.testing.assert_array_equal(found.component, expected.component)


@pytest.mark.parametrize("n_dims", [9, 17, 36])
def test_large_calls_match_the_reference(cupy, rng, n_dims):
    """They give a row fewer threads."""
    mean = rng.standard_normal((2**18 // n_dims + 1, 2, n_dims), np.float32)
    for function, arguments in [
        (normal.sample, (mean[:, 0], 0.5)),
        (normal.sample_mixture, (mean, 0.5, [0, 1])),
    ]:
        found, expected = (function(*arguments, rng=3, device=on) for on in ("cuda", "cpu"))
        assert_close(found.z, expected.z, np.float32)
        assert_log_close(found.log_q, expected.log_q, np.float32)


@pytest.mark.parametrize("n_dims", [7, 8])
@pytest.mark.long
def test_draws_are_normal_and_independent_across_rows_and_dimensions(device, dtype, n_dims):
    z = normal.sample(np.zeros((20_001, n_dims), dtype), 0.0, rng=1, device=device).z
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-3
    neighbours = np.hstack([z[:-1], z[1:]])
    # Squares show a radius that two draws share, which the draws' own correlation does not.
    correlation = np.corrcoef(np.hstack([neighbours, neighbours**2]).T)
    assert abs(correlation - np.eye(4 * n_dims)).max() < 0.045


def test_components_follow_the_softmax_and_minus_infinity_is_never_drawn(device, dtype):
    logits = np.array([-np.inf, 0.0, 1.0, -np.inf, -2.0, 0.5], dtype)
    mean = np.zeros((20_000, 6, 1), dtype) + 100 * np.arange(6, dtype=dtype)[:, None]
    z, log_q, component = normal.sample_mixture(mean, 0.0, logits, rng=2, device=device)
    counts, live = np.bincount(component, minlength=6), np.isfinite(logits)
    assert not counts[~live].any() and np.isfinite(log_q).all()
    assert stats.chisquare(counts[live], 20_000 * softmax(logits[live].astype(float))).pvalue > 1e-3
    for k in np.flatnonzero(live):
        assert stats.kstest(z[component == k, 0] - 100 * k, "norm").pvalue > 1e-3


@pytest.mark.parametrize("log_var", [-20.0, -300.0])
def test_log_q_is_that_of_the_exact_draw(device, log_var):
    mean = np.full((50, 4), 1e4, np.float32)
    noise = normal.sample(np.zeros((50, 4)), 0.0, rng=5, device="cpu").z
    expected = scipy_logpdf(noise, 0, 0) - 2 * log_var
    assert_log_close(normal.sample(mean, log_var, rng=5, device=device).log_q, expected, np.float32)
    both = np.stack([mean, mean + 1], axis=1)
    found = normal.sample_mixture(both, log_var, [0, 0], rng=5, device=device).log_q
    assert_log_close(found, expected - np.log(2), np.float32)


def test_draws_do_not_depend_on_the_pieces(device, rng, small_pieces):
    arguments = rng.standard_normal((4, 1, 3, 7)), rng.standard_normal((5, 3, 7)), np.zeros(3)
    whole = normal.sample_mixture(*arguments, rng=7, device=device)
    small_pieces()
    for a, b in zip(whole, normal.sample_mixture(*arguments, rng=7, device=device), strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_seed_repeats_and_a_generator_advances(device):
    def draw(rng):
        return tuple(normal.sample(np.zeros(4), 0.0, rng=rng, device=device).z)

    generator = np.random.default_rng(0)
    assert draw(1) == draw(np.int32(1))
    assert draw(generator) == draw(np.random.default_rng(0))
    seeds = [1, 2**32 + 1, 2**63 + 1, 2**64 + 1, None, None, generator, generator]
    assert len({draw(seed) for seed in seeds}) == len(seeds)


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([0, np.nan], r"logits\[1\] is nan"),
        ([0, np.inf], r"logits\[1\] is inf"),
        ([[0, 0], [-np.inf, -np.inf]], r"logits\[1\] is -inf throughout"),
    ],
)
def test_bad_logits(device, dtype, logits, message):
    mean = np.zeros((2, 3), dtype)
    with pytest.raises(ValueError, match=message):
        normal.sample_mixture(mean, 0.0, logits, device=device)
    unchecked = normal.sample_mixture(mean, 0.0, logits, device=device, check=False)
    assert np.isnan(unchecked.log_q).any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["mean", "log_var"])
def test_bad_parameters(device, name, value):
    given = {"mean": np.zeros((2, 3)), "log_var": np.zeros((2, 3))}
    given[name][1, 2] = value
    with pytest.raises(ValueError, match=rf"{name}\[1, 2\] is {value}"):
        normal.sample(**given, device=device)
    with pytest.raises(ValueError, match=rf"{name}\[1, 2\] is {value}"):
        normal.sample_mixture(**given, logits=[0, -np.inf], device=device)


def test_an_overflowing_row_fails_alone(device):
    mean, log_var = np.zeros((3, 1), np.float32), np.float32([[0], [400], [0]])
    with pytest.warns(NumericalWarning, match="overflows float32 for member 1,"):
        log_q = normal.sample(mean, log_var, rng=0, device=device).log_q
    assert np.isnan(log_q).tolist() == [False, True, False]
    with pytest.raises(NumericalError, match="overflows"):
        normal.sample_mixture(mean, 400.0, [0, 0, 0], rng=0, device=device)


def test_an_empty_batch(device):
    assert normal.sample(np.zeros((0, 3)), 0.0, device=device).z.shape == (0, 3)
    found = normal.sample_mixture(np.zeros((0, 2, 3)), 0.0, [0, 0], device=device)
    assert [a.shape for a in found] == [(0, 3), (0,), (0,)]
