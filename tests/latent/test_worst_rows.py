"""The rows that a mixture explains worst, against SciPy's densities."""

import dask.array as da
import numpy as np
import pytest
from scipy import special, stats

from gpustats import distributions as dist
from gpustats import mixture
from gpustats._fitting.spots import MOST_WORST
from gpustats._latent.rows import Inputs
from gpustats._latent.scope import Scope

WEIGHTS, DF, MEANS = np.array([0.7, 0.3]), np.array([4.0, 9.0]), np.array([[0.0, 0], [5, 1]])
MODEL = mixture.GeneralModel(WEIGHTS, dist.MultivariateT(df=DF, loc=MEANS, scale=[np.eye(2)] * 2))


def worst_of(device, **inputs):
    scope = Scope(Inputs(**inputs), MODEL, may_be_lazy=True).separately()
    with scope._pass(True, device, True) as (_, own, points):
        return own.worst(points)


def assert_are_worst(found, member, x, weights):
    each = [stats.multivariate_t(mean, df=df).logpdf(x) for mean, df in zip(MEANS, DF, strict=True)]
    logs = special.logsumexp(each, axis=0, b=WEIGHTS[:, None])
    counted = np.flatnonzero(~np.isnan(x).any(axis=1) & (weights > 0))
    rows = counted[logs[counted].argsort()[:MOST_WORST]]
    n = len(rows)
    np.testing.assert_array_equal(found.values[member, :n], x[rows])
    np.testing.assert_allclose(found.log_densities[member, :n], logs[rows], rtol=1e-12)
    np.testing.assert_array_equal(
        found.weights[member], np.r_[weights[rows], [0] * (MOST_WORST - n)]
    )


@pytest.mark.parametrize("form", ["whole", "in pieces", "chunks"])
def test_only_complete_rows_with_weight_count(device, rng, small_pieces, form):
    x, weights = 4 * rng.standard_normal((900, 2)), rng.integers(5, size=900).astype(float)
    x[rng.random(x.shape) < 0.05] = np.nan
    if form == "in pieces":
        small_pieces(20_000)
    given = da.from_array(x, (400, 2)) if form == "chunks" else x
    assert_are_worst(worst_of(device, x=given, weights=weights), 0, x, weights)


@pytest.mark.parametrize("in_pieces", [False, True])
def test_each_member_has_its_own_however_few(device, rng, small_pieces, in_pieces):
    x, lengths = 4 * rng.standard_normal((750, 2)), [30, 700, 20]
    x[::7, 1] = np.nan
    if in_pieces:
        small_pieces(20_000)
    found = worst_of(device, x=x, lengths=lengths)
    for member, own in enumerate(np.split(x, np.cumsum(lengths)[:-1])):
        assert_are_worst(found, member, own, np.ones(len(own)))
