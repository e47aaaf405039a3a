"""Seasonal ARIMA in state-space form.

The state is the series and its forecasts: y[t] to y[t + d - 1], and then those of the differenced
series, where d is the number of lags that the differences span. The first d entries are diffuse and
the others stationary. That takes max(p + d, q + 1) entries, about half as many as keeping d lags.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpustats._runtime.arrays import Shape
from gpustats._statespace.system import OneShock, System
from gpustats.kalman._forms import Form, Start
from gpustats.kalman._ranges import ANY, VARIANCE, Polynomial, Range
from gpustats.kalman._summary import Summary

Terms = dict[int, Any]  # a polynomial in the lag operator: the coefficients that are not zero

_AR, _MA = Polynomial(False), Polynomial(True)
_FREQUENCIES = np.pi * (np.arange(8) + 0.5) / 8  # of the nearly cancelling roots that starts try


@dataclass(frozen=True)
class Arima(Form):
    order: tuple[int, int, int]
    seasonal_order: tuple[int, int, int, int]
    mean: bool

    @property
    def parameters(self) -> Mapping[str, tuple[Shape, Range]]:
        (p, _, q), (seasonal_p, _, seasonal_q, _) = self.order, self.seasonal_order
        return {
            "ar": ((p,), _AR),
            "ma": ((q,), _MA),
            "seasonal_ar": ((seasonal_p,), _AR),
            "seasonal_ma": ((seasonal_q,), _MA),
            **({"mean": ((), ANY)} if self.mean else {}),
            "variance": ((), VARIANCE),
        }

    @property
    def differences(self) -> tuple[int, ...]:
        return (1,) * self.order[1] + (self.seasonal_order[3],) * self.seasonal_order[1]

    @property
    def has_mean(self) -> bool:
        return self.mean

    @property
    def lags(self) -> tuple[int, ...]:
        return 1, self.seasonal_order[3]

    @property
    def n_starts(self) -> int:
        blocks = self.order, self.seasonal_order
        return 1 + sum(len(_other_partials(own[0], own[2], np.zeros(1))) for own in blocks)

    @property
    def size(self) -> int:
        (p, _, q), (seasonal_p, _, seasonal_q, season) = self.order, self.seasonal_order
        return max(p + season * seasonal_p + sum(self.differences), q + season * seasonal_q + 1)

    def system(self, p: Any) -> System:
        season, size, d = self.seasonal_order[3], self.size, sum(self.differences)
        ar = _product(_terms([-a for a in p.ar]), _terms([-a for a in p.seasonal_ar], season))
        ma = _product(_terms(p.ma), _terms(p.seasonal_ma, season))
        differences = _product(*(_terms([-1], lag) for lag in self.differences))
        of_differences = _quotient(ma, ar, size)
        shocks = _quotient(dict(enumerate(of_differences)), differences, d) + of_differences[d:]

        transition = np.eye(size, k=1).astype(object)
        for last, terms in ((d - 1, differences), (size - 1, ar)):
            for lag in terms.keys() - {0}:
                transition[last, last + 1 - lag] = -terms[lag]
        mean = p.mean if self.mean else 0
        return System(
            transition,
            OneShock([np.sqrt(p.variance) * own for own in shocks]),
            np.eye(size)[0],
            0,
            state_intercept=[mean if i == d - 1 else 0 for i in range(size)],
            observation_intercept=0 if d else mean,
            diffuse=range(d),
        )

    def starts(self, summary: Summary, given: Start) -> list[Start]:
        """First from the autocorrelations. The likelihood's other maxima tend to have a moving
        average's root on the unit circle, or one that nearly cancels an autoregressive root."""
        first: Start = {"mean": summary.mean[:, 0]} if self.mean else {}
        share, others = np.ones(len(summary.mean)), []
        for prefix, correlation in zip(
            ("", "seasonal_"), summary.autocorrelations.clip(-0.99, 0.99).T, strict=True
        ):
            names = f"{prefix}ar", f"{prefix}ma"
            p, q = (given[name].shape[1] for name in names)
            if not p + q:
                continue
            own = [[correlation], []] if p else [[], [(1.3 * correlation).clip(-0.8, 0.8)]]
            partials = [own, *_other_partials(p, q, correlation)]
            starts = [
                {names[0]: _from(_AR, ar, p, share), names[1]: _from(_MA, ma, q, share)}
                for ar, ma in partials
            ]
            first, share = first | starts[0], share * (1 - correlation**2)
            others += starts[1:]
        first["variance"] = share * summary.variance[:, 0]
        return [first | own for own in ({}, *others)]


def _other_partials(p: int, q: int, correlation: np.ndarray) -> list[list[list[Any]]]:
    if not q:
        return []
    if not p:
        return [[[], [np.where(correlation > 0.4, 0.95, -0.95)]]]
    found: list[list[list[Any]]] = [[[0.9], [-0.8]], [[-0.9], [0.8]], [[], [correlation / 2]]]
    found.append([[(1 + correlation) / 2], [-0.97]])
    if p > 1:
        found.append([[0.95, correlation], [-0.9]])
    if p > 1 and q > 1:
        found += [[[np.cos(own), -0.9], [-np.cos(own), 0.8]] for own in _FREQUENCIES]
    return found


def _from(kind: Polynomial, partials: list[Any], order: int, like: np.ndarray) -> np.ndarray:
    """(members, order) coefficients, from the first partial autocorrelations."""
    padded = [own + 0 * like for own in [*partials, *[0] * order][:order]]
    return np.reshape(kind.of_partials(padded), (order, len(like))).T


def _terms(coefficients: Any, lag: int = 1) -> Terms:
    return {0: 1} | {lag * power: own for power, own in enumerate(coefficients, 1)}


def _product(*factors: Terms) -> Terms:
    found: Terms = {0: 1}
    for factor in factors:
        pairs, found = itertools.product(found.items(), factor.items()), {}
        for (i, a), (j, b) in pairs:
            found[i + j] = found.get(i + j, 0) + a * b
    return found


def _quotient(above: Terms, below: Terms, count: int) -> list[Any]:
    """The first coefficients of the power series."""
    found: list[Any] = []
    for j in range(count):
        earlier = sum(own * found[j - lag] for lag, own in below.items() if 0 < lag <= j)
        found.append(above.get(j, 0) - earlier)
    return found
