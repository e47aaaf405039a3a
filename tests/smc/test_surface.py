"""The search on a noisy surface, against functions whose top and curvature are known."""

import numpy as np
import pytest

from gpustats.smc import _surface

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in")

# Each is 0 at its top. With which coordinates are logarithms, and guesses of the standard errors.
SURFACES = {
    "a ridge": (lambda a, b: -1250 * (a + b) ** 2 - (a - b) ** 2 / 2, False, [1e-5, 1e5]),
    "a top on a bound": (lambda a, b: -3 * np.exp(2 * a - 4) - 50 * b**2, True, [0.1, 0.1]),
    "a cliff": (lambda a, b: np.where(a < 2, -(a**2) - 50 * b**2, np.nan), False, [9, 9]),
}


def noisy(function, noise, rng):
    return lambda p: function(*np.moveaxis(p, -1, 0)) + noise * rng.standard_normal(p.shape[:-1])


@pytest.mark.parametrize("noise", [0, 0.5])
@pytest.mark.parametrize("name", SURFACES)
def test_what_has_reached_the_top_is_within_a_nat_of_it(rng, name, noise):
    function, bounded, guesses = SURFACES[name]
    starts = 0.15 * rng.standard_normal((200, 2))
    guesses, bounded = np.tile(guesses, (200, 1)).astype(float), np.full(2, bounded)
    tops, reached = _surface.climb(noisy(function, noise, rng), starts, guesses, bounded, rng)
    assert reached.mean() > 0.9 and (function(*tops[reached].T) > -1).all()
    assert (function(*starts.T) < -1).mean() > 0.2


def test_a_slope_with_no_top_is_never_taken_for_one(rng):
    start, slope = np.zeros((20, 1)), noisy(lambda a: a, 0.5, rng)
    assert not _surface.climb(slope, start, start + 1, np.array([False]), rng)[1].any()


@pytest.mark.parametrize("noise", [0, 3])
def test_standard_errors_of_any_size_are_found(rng, noise):
    errors, point = 10.0 ** np.arange(-12, 13, 4), np.zeros((7, 2))
    evaluate = noisy(lambda a, b: -((a / errors[:, None] - 5) ** 2) / 2, noise, rng)
    level = _surface.Level.at(evaluate, point)
    found = _surface.standard_errors(evaluate, point, level, point + 1, np.array([True, True]))
    assert found[:, 0] == pytest.approx(errors, rel=0.35, abs=0)
    assert (found[:, 1] == 1).all()
