"""The Kalman filter, a channel at a time. A vector is a column, and a number a 1 x 1 matrix."""

from typing import NamedTuple

import numpy as np

from gpustats._statespace._reference.seams import note
from gpustats._statespace._reference.wide import Wide
from gpustats._statespace.layout import Layout, Matrices
from gpustats._statespace.records import (
    INFINITE_FROM,
    LEAST_VARIANCE,
    Inputs,
    Outputs,
    Total,
    fields_of,
)


class State(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray  # the plain part
    wide: Wide | None

    @property
    def seam(self) -> np.ndarray:
        """The mean over the covariance. A state that is still wide matches no other."""
        seam = np.concatenate([self.mean.mT, self.covariance], axis=1)
        if self.wide is not None:
            seam[self.wide.is_there] = np.nan
        return seam

    @property
    def whole_covariance(self) -> np.ndarray:
        return self.covariance if self.wide is None else self.covariance + self.wide.covariance

    @property
    def rows(self) -> np.ndarray:
        count, size, _ = self.covariance.shape
        wide = self.wide or [np.zeros((count, 2 + size, size))]
        rows = np.concatenate([self.mean.mT, self.covariance, *wide], axis=1)
        return rows.reshape(count, rows.shape[1] * size)


class Innovation(NamedTuple):
    """Of one channel. The error, precision and gains are 0 where it is missing."""

    is_seen: np.ndarray
    expected: np.ndarray
    variance: np.ndarray
    error: np.ndarray
    precision: np.ndarray
    gain: np.ndarray
    seen: np.ndarray | None  # its loading on each wide column
    gains: np.ndarray | None


def as_covariance(values: np.ndarray) -> np.ndarray:
    return np.where(abs(values) >= INFINITE_FROM, np.copysign(np.inf, values), values)


def as_variance(values: np.ndarray) -> np.ndarray:
    return np.where(abs(values) >= INFINITE_FROM, np.inf, np.maximum(values, 0))


class Filter:
    """All the tasks. One that has ended goes on without observations, and is ignored."""

    def __init__(self, layout: Layout, inputs: Inputs) -> None:
        self.layout, self.inputs, self.tasks = layout, inputs, fields_of(inputs.tasks)
        self.count, size = len(inputs.tasks), layout.size
        fixed = inputs.fixed if len(inputs.fixed) == 1 else inputs.fixed[self.tasks.model]
        self._fixed = [None if own.varies else own.filled(fixed) for own in layout.patterns]
        self._trusts_the_past = not layout.pattern("loading").varies
        self._bounds = np.array([self.tasks[name] for name in ("start", "stop", "n_steps")])
        self._firsts = np.array([self.tasks.first_row, self.tasks.first_place])
        self.shocks = np.zeros((1, 1, size))  # the variances of those of the last step
        self.totals = np.zeros((self.count, Total.END))
        self.edges = {*self._bounds[:2].flat}  # the steps at which some task starts or stops
        initial = fixed[:, layout.first_initial :].reshape(len(fixed), 1 + size, size)
        mean, spread = np.split(np.broadcast_to(initial, (self.count, 1 + size, size)), [1], 1)
        self.state = State(mean.mT, np.zeros_like(spread), Wide.factored(spread))
        if inputs.earlier is not None:
            rows, goes_on = self.state.rows, self.tasks.state >= 0
            rows[goes_on] = inputs.earlier[self.tasks.state[goes_on]]
            rows = rows.reshape(self.count, 2 * size + 3, size)
            mean, plain, *wide = np.split(rows, [1, 1 + size, 2 + size, 3 + size], axis=1)
            self.state = State(mean.mT, plain, Wide(*wide))

    def own_steps(self, t: int) -> tuple[np.ndarray, np.ndarray]:
        """Which tasks are responsible for their step t, and its places."""
        counts = (self._bounds[0] <= t) & (t < self._bounds[1])
        return counts, self._firsts[1, counts] + t

    def matrices(self, t: int) -> Matrices:
        if (varying := self.inputs.varying) is None:
            return Matrices._make(self._fixed)
        entries = varying.take(self._firsts[1] + t, axis=0, mode="clip")
        pairs = zip(self.layout.patterns, self._fixed, strict=True)
        return Matrices._make(
            own.filled(entries) if known is None else known for own, known in pairs
        )

    def step(self, t: int) -> list[tuple[Innovation, State]]:
        """Each channel's innovation, and the state after it."""
        matrices, counts = self.matrices(t), self.own_steps(t)[0]
        values = self.inputs.observations.take(self._firsts[0] + t, axis=0, mode="clip")
        self._predict(matrices, t)
        self.shocks = matrices.process.diagonal(0, 1, 2)[:, None]
        if (has_ended := t >= self._bounds[2]).any():
            values[has_ended] = np.nan
        predicted, found = self.state.covariance.diagonal(0, 1, 2)[..., None], []
        for e in range(self.layout.n_channels):
            own = (matrix[:, e, None] for matrix in matrices[3:])
            found.append((self._observe(values[:, e, None, None], predicted, *own), self.state))
            self._add(found[-1][0], counts)
        return found

    def _predict(self, matrices: Matrices, t: int) -> None:
        (mean, covariance, wide), transition = self.state, matrices.transition
        covariance = transition @ covariance @ transition.mT + matrices.process
        covariance = (covariance + covariance.mT) / 2
        if wide is not None:
            wide = wide.predicted(transition)
            trusts = self._trusts_the_past & (t >= self.tasks.patience)
            folds = wide.is_harmless(covariance.diagonal(0, 1, 2), trusts[:, None, None])
            if (folds & wide.is_there).any():
                covariance = covariance + wide.without(~folds).covariance
            wide = None if folds.all() else wide.without(folds)
        self.state = State(transition @ mean + matrices.drift.mT, covariance, wide)

    def _observe(
        self,
        value: np.ndarray,
        predicted: np.ndarray,
        loading: np.ndarray,
        noise: np.ndarray,
        offset: np.ndarray,
    ) -> Innovation:
        (mean, covariance, wide), is_seen = self.state, ~np.isnan(value)
        cross, expected = covariance @ loading.mT, loading @ mean + offset
        variance = loading @ cross + noise
        least = LEAST_VARIANCE * (loading**2 @ predicted) if self.layout.n_channels > 1 else 0
        variance[variance <= least] = 0
        variance[variance >= self.layout.diffuse_from] = np.nan
        precision = np.where(is_seen & (variance != 0), 1 / variance, 0)
        gain, seen, gains = cross * precision, None, None
        covariance = covariance - gain * cross.mT
        if wide is not None:
            seen = wide.look(loading)
            plain, variance = variance, variance + (wide.weights * seen) @ seen.mT
            wide, gain, gains = wide.updated(
                seen := seen * is_seen, plain, cross * (precision != 0)
            )
            precision = np.where(is_seen, 1 / variance, 0)
        error = np.where(is_seen, value - expected, 0)
        self.state = State(mean + gain * error, covariance, wide)
        return Innovation(is_seen, expected, variance, error, precision, gain, seen, gains)

    def _add(self, found: Innovation, counts: np.ndarray) -> None:
        variance = found.variance.ravel()
        counts = (
            counts
            & found.is_seen.ravel()
            & ~((variance >= self.layout.diffuse_from) & (variance < np.inf))
        )
        terms = np.log(2 * np.pi * variance) + found.error.ravel() ** 2 / variance
        terms[variance == np.inf] = np.nan
        self.totals[:, Total.VALUE] -= np.where(counts, terms / 2, 0)
        self.totals[:, Total.COUNT] += counts


def forward(
    layout: Layout, inputs: Inputs, out: Outputs, seams: np.ndarray | None, flag: int | None
) -> np.ndarray:
    """Fills the outputs and each task's two seams, which are its states, and returns its totals."""
    kalman = Filter(layout, inputs)
    tasks = kalman.tasks
    for t in range((last := tasks.stop.max(initial=0)) + 1):
        if t in kalman.edges and seams is not None:
            note(seams, tasks, t, kalman.state.seam, kalman.shocks)
        if t in kalman.edges and out.state is not None:
            ends = (tasks.stop == t) & (tasks.is_last == 1)
            out.state[tasks.series[ends]] = kalman.state.rows[ends]
        if t < last:
            _store(kalman, t, [found for found, _ in kalman.step(t)], out)
    return kalman.totals


def _store(kalman: Filter, t: int, channels: list[Innovation], out: Outputs) -> None:
    if out.mean is out.innovations is out.expected is None:
        return
    (own, places), shown = kalman.own_steps(t), kalman.layout.n_shown
    if out.mean is not None:
        covariance = kalman.state.whole_covariance[own, :shown, :shown]
        out.mean[places] = kalman.state.mean[own, :shown, 0]
        out.variance[places] = variance = as_variance(covariance.diagonal(0, 1, 2))
        if out.covariance is not None:
            covariance = as_covariance((covariance + covariance.mT) / 2)
            covariance[:, range(shown), range(shown)] = variance
            out.covariance[places] = covariance
    for e, found in enumerate(channels):
        if out.innovations is not None:
            is_known = found.is_seen & (found.variance < kalman.layout.diffuse_from)
            standardised = np.where(is_known, found.error / np.sqrt(found.variance), np.nan)
            out.innovations[places, e] = standardised[own, 0, 0]
        if out.expected is not None:
            out.expected[places, e] = found.expected[own, 0, 0]
            out.spread[places, e] = as_variance(found.variance[own, 0, 0])
