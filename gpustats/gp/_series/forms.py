"""Stationary covariances as states that move over a gap in time.

The first state is the function, with a variance of 1, and the others are its derivatives in the
covariance's own unit of time. What a gap adds to their covariance is never found as a difference of
stationary ones, so it keeps its digits however short the gap is.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from gpustats.gp._oscillation import detuning, polynomial, waves

_SHORT = 0.5  # Below this, an integral over a gap is summed as a series.
_FORGOTTEN = 1e3  # A Matern's time beyond this leaves nothing, and its powers might overflow.
_OVERDAMPED = 2.0


class Form(NamedTuple):
    """Square arrays of objects, which may be traced."""

    transition: np.ndarray
    process: np.ndarray
    stationary: np.ndarray

    @classmethod
    def of(cls, *matrices: Any) -> "Form":
        size = len(matrices[0])
        found = np.empty((len(matrices), size, size), object)
        for k, i, j in np.ndindex(found.shape):
            found[k, i, j] = matrices[k][i][j]
        return cls(*found)

    def times(self, other: "Form") -> "Form":
        carried = self.stationary - self.process
        return Form(
            np.kron(self.transition, other.transition),
            np.kron(self.process, other.stationary) + np.kron(carried, other.process),
            np.kron(self.stationary, other.stationary),
        )


LEVEL = Form.of([[1.0]], [[0.0]], [[1.0]])


def matern(size: int, time: Any) -> Form:
    """That of order `size` - 1/2. Its drift matrix is minus the identity plus a nilpotent one."""
    time = np.where(time < _FORGOTTEN, time, _FORGOTTEN)
    nilpotent = np.eye(size) + np.eye(size, k=1)
    nilpotent[-1] -= [math.comb(size, k) for k in range(size)]
    powers = np.array(
        [np.linalg.matrix_power(nilpotent, k) / math.factorial(k) for k in range(size)]
    )
    decay, places = np.exp(-time), range(size)
    transition = [
        [decay * polynomial(np.trim_zeros(powers[:, i, j], "b").tolist(), time) for j in places]
        for i in places
    ]

    # The last column is the response to a shock. Its products are sums of gamma densities.
    responses, weights = (
        [*map(Polynomial, powers[:, :, -1].T)],
        np.zeros((size, size, 2 * size - 1)),
    )
    for i, j in np.ndindex(size, size):
        for k, coefficient in enumerate((responses[i] * responses[j]).coef.tolist()):
            weights[i, j, k] = coefficient * math.factorial(k) / 2**k
    weights /= weights[0, 0].sum()
    shares = _gamma_shares(2 * size - 1, 2 * time, decay * decay)
    process = [
        [sum(w * share for w, share in zip(own, shares, strict=True) if w) for own in row]
        for row in weights.tolist()
    ]
    return Form.of(transition, process, weights.sum(axis=2).tolist())


def _gamma_shares(count: int, x: Any, decay: Any) -> list[Any]:
    """The gamma distribution functions of shapes 1 to `count` at x. `decay` is exp(-x)."""
    if count == 1:
        return [-np.expm1(-x)]
    terms = [decay]
    for k in range(1, count + 1):
        terms.append(terms[-1] * x * (1 / k))
    ratios = [math.factorial(count) / math.factorial(count + k) for k in range(13)]
    shares = [np.where(x < _SHORT, terms[-1] * polynomial(ratios, x), 1 - sum(terms[:-1]))]
    for term in terms[-2:0:-1]:
        shares.insert(0, shares[0] + term)
    return shares


def oscillator(time: Any, damping: Any) -> Form:
    cosine, sine = waves(time, damping)
    stays, keeps = cosine + damping * sine, cosine - damping * sine
    lost, rate = -np.expm1(-2 * damping * time), detuning(damping)
    fast = damping + rate
    both = np.expm1(-2 * time / fast) * fast + np.expm1(-2 * time * fast) / fast
    overdamped = -(damping * both * 0.5 + lost) / (rate * rate)
    spread = np.where(damping > _OVERDAMPED, overdamped, lost - 2 * damping * sine * stays)
    spread = np.where(time * (1 + 2 * damping) < _SHORT, _first_spread(time, damping), spread)
    mixed = 2 * damping * sine * sine
    process = [[spread, mixed], [mixed, lost + 2 * damping * sine * keeps]]
    return Form.of([[stays, sine], [-sine, keeps]], process, np.eye(2).tolist())


def _first_spread(time: Any, damping: Any) -> Any:
    """4 * damping times the integral of u, the squared response to a shock, by its Taylor series.

    With g for the damping, u''' + 6 g u'' + (8 g**2 + 4) u' + 8 g u = 0. Each derivative is taken
    in units of the fastest rate, so none overflows.
    """
    unit = 1 / (1 + 2 * damping)
    g, square = damping * unit, unit * unit
    slopes: list[Any] = [0.0, 0.0, 2.0]
    for _ in range(15):
        first, second, third = slopes[-3:]
        slopes.append(-(6 * g * third + (8 * g * g + 4 * square) * second + 8 * g * square * first))
    coefficients = [own * (1 / math.factorial(k + 1)) for k, own in enumerate(slopes)][2:]
    return 4 * damping * time * time * time * polynomial(coefficients, time * (1 + 2 * damping))
