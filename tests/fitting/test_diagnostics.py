"""R-hat and effective sample sizes against ArviZ's."""

import numpy as np
import pytest
from arviz_stats.base import array_stats as arviz
from scipy.signal import lfilter

from gpustats._fitting import diagnostics
from tests.accuracy import assert_close

KINDS = {
    "independent": lambda noise: noise,
    "sticky": lambda noise: lfilter([1], [1, -0.95], noise),
    "alternating": lambda noise: lfilter([1], [1, 0.7], noise),
    "apart": lambda noise: noise + np.arange(noise.shape[1])[:, None],
    "of different widths": lambda noise: noise * (1 + np.arange(noise.shape[1]))[:, None],
    "repeated, as rejections leave them": lambda noise: noise.repeat(3, axis=2),
    "without a mean": lambda noise: 1e8 / noise,
}


@pytest.mark.parametrize("shape", [(4, 500), (2, 101), (16, 30)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_they_are_arvizs(rng, kind, shape):
    draws = KINDS[kind](rng.standard_normal((3, *shape)))
    assert_close(diagnostics.r_hat(draws), arviz.rhat(draws))
    assert_close(diagnostics.ess_bulk(draws), arviz.ess(draws, method="bulk"))
    assert_close(diagnostics.ess_tail(draws), arviz.ess(draws, method="tail", prob=(0.05, 0.95)))


@pytest.mark.parametrize("name", ["r_hat", "ess_bulk", "ess_tail"])
def test_members_are_judged_alone_and_some_cannot_be(rng, small_pieces, name):
    statistic, draws = getattr(diagnostics, name), rng.standard_normal((2, 3, 4, 50))
    draws[0, 1, 2, 7] = np.nan
    small_pieces(4000)
    found = statistic(draws)
    assert np.flatnonzero(np.isnan(found)).tolist() == [1]
    assert found[1, 2] == pytest.approx(statistic(draws[1, 2]), rel=1e-12)
    assert np.isnan(statistic(draws[..., :3])).all() and statistic(draws[:0]).shape == (0, 3)
