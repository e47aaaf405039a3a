"""The hasty rows against the reference, on ordinary numbers and on those that they hand back."""

import numpy as np
import pytest
from scipy.special import expit

from gpustats import distributions as dist
from gpustats import infer
from gpustats.infer._problem import Problem
from gpustats.infer._records import Rows
from gpustats.infer._reference import rows as on_host

SIZES = np.r_[10.0 ** np.linspace(-299, 299, 599), np.linspace(0.5, 2, 601), 1 + 1e-13]
EXTREMES = np.array([0, 1e-305, 1e305, 1.7e308, np.inf, np.nan])
POWERS = np.r_[np.linspace(-760, 760, 1521) + 0.3, np.linspace(-2, 2, 401), 1e-200, 1e200, -1e200]


def totals(function, a, x, y):
    """The value and the slope of one row at each `a`, from the kernel and from the reference."""
    import cupy

    from gpustats.infer._cuda import rows as on_card

    outline = infer.Model(function, {"a": 1.0}, ["x"])._outline
    stage = Problem.of(outline, None, None, (), False).density.slopes
    a, x, y = (own.astype(float).reshape(-1, 1, 1) for own in np.broadcast_arrays(a, x, y))

    def rows(put):
        return Rows((put(x), put(y), None), None, put(a[:, 0]), None, 0, len(a), 1, len(a))

    with np.errstate(all="ignore"):
        return on_card.sum_rows(stage, rows(cupy.asarray)).get(), on_host.sum_rows(
            stage, rows(np.asarray)
        )


@pytest.mark.parametrize(
    ("term", "values"),
    [
        (np.exp, POWERS),
        (expit, POWERS),
        (np.log, np.r_[SIZES, EXTREMES, -1]),
        (lambda a: 3 / a, np.r_[SIZES, -SIZES, EXTREMES]),
    ],
    ids=["exp", "expit", "log", "divide"],
)
def test_each_function_is_right_to_the_last_places(cupy, term, values):
    """This density at 0 is minus twice the size of the term."""
    found, expected = totals(lambda p: dist.Laplace(term(p.a * p.x), 0.5), values, 1, 0)
    np.testing.assert_allclose(found, expected, rtol=2e-15, atol=1e-306)


@pytest.mark.parametrize("y", [0, 1])
def test_a_logit_is_right_far_into_both_tails(cupy, y):
    found, expected = totals(lambda p: dist.Bernoulli(expit(p.a * p.x)), POWERS, 1, y)
    np.testing.assert_allclose(found, expected, rtol=2e-15, atol=1e-306)


@pytest.mark.parametrize("count", [0, 1, 7, 1e9, 1e15, -1, 0.5, np.nan])
def test_a_count_is_right_for_any_mean(cupy, count):
    near = count * np.r_[np.linspace(0.3, 3, 541), 1 + np.linspace(-1e-6, 1e-6, 41)]
    means = np.r_[SIZES[20:], near, EXTREMES, -1]
    found, expected = totals(lambda p: dist.Poisson(p.a * p.x), means, 1, count)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_a_quotient_that_is_rounded_down_is_exact(cupy):
    """49 times its reciprocal is just under 1."""
    days = 49 * np.arange(40)
    found, _ = totals(lambda p: dist.Normal(p.a * np.floor(p.x / 49), 1.0), 1, days, days / 49)
    assert not found[..., 1].any()
