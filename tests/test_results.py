"""The comparison that most tests rest on must tell different results apart."""

import numpy as np
import pytest

from gpustats import gp, mixture
from tests.results import assert_same

X, Y = np.arange(5.0), np.array([0.3, -1, 0.5, 2, 1])


def posterior(x=X, y=Y, covariance=None):
    return gp.condition(x, y, covariance or gp.RBF(), device="cpu")


def tight(variance):
    return mixture.Model([1], [[1e3]], [variance], "spherical")


DIFFERENT = {
    "small numbers": lambda: (np.float32([1e-5, 2e-5]), np.float32([-7e-5, 0])),
    "a small field beside a large one": lambda: (tight(1e-12), tight(2e-12)),
    "the posteriors of y and -y": lambda: (posterior(), posterior(y=-Y)),
    "the posteriors of x and -x": lambda: (posterior(), posterior(x=-X)),
    "classes with the same fields": lambda: (gp.White(2.0), gp.Constant(2.0)),
    "NaN and a number": lambda: (np.array([np.nan]), np.array([0.0])),
}


@pytest.mark.parametrize("pair", DIFFERENT.values(), ids=DIFFERENT)
def test_different_results_are_told_apart(pair):
    first, second = pair()
    assert_same(first, pair()[0], np.float32)
    with pytest.raises(AssertionError):
        assert_same(first, second, np.float32)
