"""Starts that tie go to the earlier, in every family."""

import numpy as np
import pytest
from sklearn.gaussian_process.kernels import RBF

from gpustats import gp, hmm, mixture
from gpustats._runtime import ties
from tests.results import assert_same

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("scores", "winner"),
    [
        ([-100.0, -100 + 1e-9, -100.5], 0),
        ([-100.0, -99.999, -99.999 + 1e-9], 1),
        ([-1e-12, 1e-12], 0),
        ([-1e9, -1e9 + 0.1], 1),
        ([NAN, -INF, -INF], 1),
        ([NAN, NAN], 0),
        ([3.0, INF, INF], 1),
    ],
)
def test_the_first_that_ties_with_the_highest(scores, winner):
    assert ties.first_best(np.array(scores)) == winner


def test_a_flawed_score_wins_only_if_all_are_flawed():
    scores = np.array([[5.0, 1, 2, NAN], [5, 1, 6, NAN]])
    flawed = np.array([[1, 0, 0, 0], [1, 1, 1, 0]], bool)
    assert ties.first_best(scores, flawed).tolist() == [2, 2]
    assert ties.ranking(scores, flawed).tolist() == [[2, 1, 0, 3], [2, 0, 1, 3]]


def two_levels(rng):
    return rng.standard_normal((300, 1)) + 9 * (np.arange(300) // 30 % 2)[:, None]


def test_restarts_that_reach_the_first_ones_maximum_change_nothing(device, rng):
    x, options = two_levels(rng), {"init": "random_from_data", "tol": 1e-9, "rng": 0}
    alone, among_others = (mixture.fit(x, 2, n_init=n, device=device, **options) for n in (1, 8))
    assert_same(among_others, alone)


def test_a_race_ends_where_its_first_start_would_if_that_is_the_best(device, rng):
    x = two_levels(rng)
    alone, raced = (hmm.fit(x, 2, n_init=n, rng=0, device=device).model for n in (1, None))
    assert_same(raced.emission, alone.emission)


def test_later_starts_of_a_gp_that_reach_the_given_ones_maximum_change_nothing(rng):
    x = np.linspace(0, 10, 40)
    y = np.sin(x) + 0.1 * rng.standard_normal(40)
    few, many = (gp.fit(x, y, gp.RBF(2), n_init=n, device="cpu") for n in (2, 5))
    assert_same(many, few)


def test_the_drop_in_keeps_the_first_of_its_optima_that_tie():
    losses = iter([1.0, 1 - 1e-12, 1 - 2e-12])

    def optimiser(loss, theta, bounds):
        return theta, next(losses)

    options = {"optimizer": optimiser, "n_restarts_optimizer": 2, "random_state": 0}
    fitted = gp.GaussianProcessRegressor(RBF(), alpha=0.1, device="cpu", **options).fit(
        [[0], [1]], [0, 1]
    )
    assert fitted.kernel_.theta.tolist() == [0]


def test_candidates_that_are_one_model_keep_their_order(device, rng):
    """In one dimension, these three types are the same."""
    types = ["spherical", "full", "diag"]
    x = np.stack([two_levels(rng) for _ in range(4)])
    found = mixture.select(x, [2], covariance_type=types, tol=1e-9, rng=0, device=device)
    assert (found.ranking == [0, 1, 2]).all()


def test_tiny_weights_do_not_make_all_starts_tie(rng):
    x = rng.standard_normal((400, 2)) + 6 * rng.integers(3, size=(400, 2))
    options = {"init": "random_from_data", "n_init": 8, "rng": 0, "device": "cpu"}
    plain, first = mixture.fit(x, 6, **options), mixture.fit(x, 6, **options | {"n_init": 1})
    assert plain.log_likelihood > first.log_likelihood + 1
    weighted = mixture.fit(x, 6, sample_weight=np.full(400, 1e-12), **options)
    assert_same(weighted.model, plain.model)
