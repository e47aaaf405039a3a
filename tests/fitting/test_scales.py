import numpy as np

from gpustats._fitting import scales
from gpustats.distributions._gaussian import factors


def test_only_a_variance_that_dwarfs_the_usual_spans_is_replaced(rng):
    sample = rng.normal(size=(4, 64, 2))
    sample[1, 20:], sample[2, :, 1], sample[3, 1:] = np.nan, 5, np.nan
    expected = np.array([[1, 1e9], [1e9, 1], [1e9, 1e9], [1e9, 1e9]])
    found = scales.robust_variances(expected.copy(), sample)
    for member, column, lag in [(0, 1, 8), (1, 0, 2), (2, 0, 8)]:
        values = np.sort(sample[member, :, column])
        values = values[~np.isnan(values)]
        span = np.quantile(values[lag:] - values[:-lag], 0.5, method="lower")
        expected[member, column] = (span / 0.4) ** 2
    np.testing.assert_allclose(found, expected)


def test_a_crowd_of_factors_is_inverted_as_each_alone(rng):
    lower = np.tril(rng.normal(size=(40, 3, 5, 5))) + 3 * np.eye(5)
    lower[7, 1] = np.nan
    found = factors.whitener(lower)
    np.testing.assert_allclose(found, [factors.whitener(own) for own in lower], atol=1e-9)
    assert np.isnan(found[7, 1]).all() and not np.triu(found[0], 1).any()
