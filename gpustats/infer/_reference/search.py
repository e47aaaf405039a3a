"""Searches for a maximum: steps of scoring and then of Newton's, within a trust region.

Every length is in units of the curvature's diagonal, so the parameters' own units never matter. A
bound that the gradient points to adds to that diagonal (Coleman and Li, 1996), which slows a
parameter as it comes near and holds it there. kernels/infer/climber.cuh takes the same steps.
"""

from typing import NamedTuple

import numpy as np

from gpustats._fitting.errors import Reason
from gpustats._fitting.stopping import Stop
from gpustats.infer._bounds import Bounds
from gpustats.infer._density import Density
from gpustats.infer._records import (
    Phase,
    Rows,
    Rules,
    Run,
    Search,
    Survey,
    run_width,
    triangle_places,
)
from gpustats.infer._reference.rows import sum_rows


def start_runs(
    density: Density,
    rows: Rows,
    survey: np.ndarray,
    bounds: Bounds,
    kicks: np.ndarray,
    search: Search,
) -> "Runs":
    """`kicks` is (starts, F). Each start but the first leaves the model's values by its row."""
    return Runs(density, rows, survey, bounds, kicks, search)


def expand(density: Density, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values (n,), gradients (F, n) and curvatures (F, F, n) from a stage's totals."""
    size, totals = len(density.free), totals.T
    if density.is_narrow:
        matrices = totals[:, 0].take(1 + size + triangle_places(size), axis=0)
    else:
        matrices = totals[1 + size :]
    return totals[0, 0], np.ascontiguousarray(totals[1 : 1 + size, 0]), matrices


class _Step(NamedTuple):
    """In scaled coordinates. All are NaN where the damped matrix is not positive definite."""

    factor: np.ndarray
    move: np.ndarray
    gain: np.ndarray
    length: np.ndarray

    @classmethod
    def of(cls, matrices: np.ndarray, slopes: np.ndarray, damping: np.ndarray) -> "_Step":
        factor = np.zeros(matrices.shape)
        for j in range(len(slopes)):
            column = matrices[j:, j] - np.einsum("ikn,kn->in", factor[j:, :j], factor[j, :j])
            column[0] += damping
            factor[j:, j] = column / np.sqrt(column[0])
        move = _forward(factor[::-1, ::-1].swapaxes(0, 1), _forward(factor, slopes)[::-1])[::-1]
        squared = (move * move).sum(axis=0)
        return cls(
            factor, move, ((slopes * move).sum(axis=0) + damping * squared) / 2, squared**0.5
        )


def _forward(lower: np.ndarray, right: np.ndarray) -> np.ndarray:
    solved = np.empty(right.shape)
    for i in range(len(right)):
        solved[i] = (right[i] - np.einsum("kn,k...n->...n", lower[i, :i], solved[:i])) / lower[i, i]
    return solved


def _within(matrices: np.ndarray, slopes: np.ndarray, step: _Step, radius: np.ndarray) -> _Step:
    """The `step`, damped until it is about inside the radius (Hebden's iteration)."""
    step, damping = _Step._make(own.copy() for own in step), np.full(len(radius), Rules.RIDGE)
    for _ in range(Rules.MOST_DAMPINGS):
        if not len(own := np.flatnonzero(~(step.length <= 1.2 * radius))):
            break
        length, whitened = (
            step.length[own],
            _forward(step.factor.take(own, -1), step.move.take(own, -1)),
        )
        more = (length / radius[own] - 1) * length**2 / (whitened**2).sum(axis=0)
        damping[own] = np.where(more > 0, damping[own] + more, np.maximum(4 * damping[own], 1e-6))
        for array, found in zip(
            step, _Step.of(matrices.take(own, -1), slopes.take(own, -1), damping[own]), strict=True
        ):
            array[..., own] = found
    return step


class Runs:
    """Their table has a column for each."""

    def __init__(
        self,
        density: Density,
        rows: Rows,
        survey: np.ndarray,
        bounds: Bounds,
        kicks: np.ndarray,
        search: Search,
    ) -> None:
        size, self._search, self._kicks = len(density.free), search, kicks
        self._density, self._rows = density, rows
        self._low, self._high = (ends[:, None] for ends in bounds)
        self._point = slice(Run.POINT, Run.POINT + size)
        self._trial = slice(self._point.stop, self._point.stop + size)
        survey, self._count = survey.repeat(search.n_starts, axis=0).T, len(survey)
        self._weight, n_rows = survey[Survey.WEIGHT], survey[Survey.N_ROWS]
        # Light rows shrink every gain, and so what counts as a small one.
        self._unit = np.where(density.has_prior, 1, np.minimum(self._weight / n_rows, 1))
        self._table = table = np.zeros((run_width(size), len(n_rows)))
        starts = np.broadcast_to(rows.values[:, density.free], (self._count, size))
        table[self._point] = table[self._trial] = starts.repeat(search.n_starts, axis=0).T
        table[Run.VALUE] = survey[Survey.LIKELIHOOD] + survey[Survey.PRIOR]
        needed = 0 if density.has_prior else size
        is_short = (n_rows == 0) | (n_rows * density.outline.n_channels < needed)
        table[Run.STOP, is_short | np.isnan(table[Run.VALUE])] = Stop.FAILED

    def advance(self) -> bool:
        stop, phase = self._table[Run.STOP], self._table[Run.PHASE]
        for is_exact in (False, True):
            chosen = (stop == Stop.RUNNING) & ((phase == Phase.NEWTON) == is_exact)
            if len(own := np.flatnonzero(chosen)):
                self._pass(own, is_exact)
        return bool((stop == Stop.RUNNING).any())

    def best(self) -> np.ndarray:
        runs = self._table.T.reshape(self._count, self._search.n_starts, len(self._table))
        scores = np.where(runs[..., Run.STOP] == Stop.FAILED, -np.inf, runs[..., Run.VALUE])
        same = Rules.SAME * self._unit.reshape(scores.shape)
        scores = scores + 2 * same * (runs[..., Run.STOP] == Stop.CONVERGED)
        winners = (scores >= scores.max(axis=1, keepdims=True) - same).argmax(axis=1)
        best = runs[np.arange(self._count), winners]
        best[best[:, Run.STOP] == Stop.FAILED, self._point] = np.nan
        return best

    def _pass(self, own: np.ndarray, is_exact: bool) -> None:
        runs = self._table.take(own, axis=1)
        stage = self._density.newton if is_exact else self._density.scoring
        at = runs[self._trial].T, own // self._search.n_starts
        totals = sum_rows(stage, self._rows, *at, self._density.n_directions)
        value, *derivatives = expand(self._density, totals)
        if not (kept := self._judge(runs, self._unit[own], value, *derivatives)).all():
            self._table[:, own[~kept]] = runs[:, ~kept]
            runs, own, *derivatives = (a.compress(kept, -1) for a in (runs, own, *derivatives))
        self._step(runs, own, derivatives[0], derivatives[1], is_exact)
        for row, found in zip(self._table, runs, strict=True):
            row[own] = found

    def _judge(
        self,
        runs: np.ndarray,
        unit: np.ndarray,
        value: np.ndarray,
        slopes: np.ndarray,
        matrices: np.ndarray,
    ) -> np.ndarray:
        """Moves to each trial that is no worse, and says which. The others are dropped."""
        is_sound = abs(value) + abs(slopes).sum(0) + abs(matrices).sum((0, 1)) < Rules.OVERFLOW
        is_trial, rise = runs[Run.GAIN] > 0, value - runs[Run.VALUE]
        rounding = _rounding(runs, unit)
        kept = is_sound & (~is_trial | (rise >= -rounding))
        ratio = np.where(runs[Run.GAIN] < rounding, 1, rise / runs[Run.GAIN])
        radius, length = runs[Run.RADIUS], runs[Run.LENGTH]
        runs[Run.RADIUS] = np.select(
            [~is_trial, ~kept, ratio < 0.25, ratio > 0.6],
            [radius, length / 4, length / 2, 3 * length],
            length,
        )
        runs[Run.N_SLOW] += is_trial & kept & (ratio > 1.5) & (runs[Run.FULL_GAIN] > 0)
        runs[Run.N_ITER] += is_trial
        runs[Run.FULL_GAIN] *= kept
        runs[Run.VALUE, kept], runs[Run.GAIN] = value[kept], 0
        np.copyto(runs[self._point], runs[self._trial], where=kept)
        runs[self._trial] = runs[self._point]
        is_begun = runs[Run.PHASE] >= Phase.SCORING
        runs[Run.STOP] = np.where(
            is_sound | is_trial, 0, np.where(is_begun, Stop.STALLED, Stop.FAILED)
        )
        return kept

    def _step(
        self,
        runs: np.ndarray,
        numbers: np.ndarray,
        slopes: np.ndarray,
        matrices: np.ndarray,
        is_exact: bool,
    ) -> None:
        """From the point, to a trial or to the end."""
        point, unit, diagonal = (
            runs[self._point],
            self._unit[numbers],
            np.einsum("iin->in", matrices),
        )
        room = np.where(slopes > 0, self._high - point, point - self._low)
        pull = np.where(abs(slopes) * room < Rules.ON_A_BOUND, 1e300, abs(slopes) / room)
        pull[slopes == 0] = 0
        bend = runs[self._trial.stop : self._trial.stop + len(point)]
        bend[...] = np.maximum(
            abs(diagonal), (runs[Run.PHASE] == Phase.SCORING) * Rules.MEMORY * bend
        )
        diagonal += pull
        scale = np.where(bend + pull > 0, bend + pull, slopes**2)
        scale = np.where(scale > 0, scale, 1) ** -0.5
        matrices, slopes = matrices * scale * scale[:, None], slopes * scale

        whole = _Step.of(matrices, slopes, np.full(len(unit), Rules.RIDGE))
        first_radius = Rules.FIRST_RADIUS * np.sqrt((slopes**2).sum(axis=0) + unit)
        radius = np.where(runs[Run.PHASE] < Phase.SCORING, first_radius, runs[Run.RADIUS])
        step = _within(matrices, slopes, whole, radius)
        last = runs[Run.FULL_GAIN].copy()
        runs[Run.GAIN], runs[Run.LENGTH], runs[Run.RADIUS] = step.gain, step.length, radius
        runs[Run.FULL_GAIN] = np.where(step.length == whole.length, whole.gain, 0)
        is_lost = (step.gain < _rounding(runs, unit)) & (step.length > 0.8 * radius)
        is_stuck = is_lost | ~(step.gain > 1e-12 * np.fmin(whole.gain, unit))
        move = step.move * scale
        if is_exact:
            runs[Run.STOP] = self._verdict(runs, whole, last / unit, is_stuck, unit)
        else:
            self._go_on_scoring(runs, numbers, slopes, scale, whole.gain / unit, is_stuck, move)
        move = move.clip(Rules.REACH * (self._low - point), Rules.REACH * (self._high - point))
        runs[self._trial] = point + move
        if (ended := runs[Run.STOP] == Stop.CONVERGED).any():
            found = _errors(*(a.compress(ended, -1) for a in (whole.factor, scale, pull > bend)))
            runs[self._trial.start :, ended] = found

    def _verdict(
        self,
        runs: np.ndarray,
        whole: _Step,
        last: np.ndarray,
        is_stuck: np.ndarray,
        unit: np.ndarray,
    ) -> np.ndarray:
        """Near a maximum, Newton's gains collapse. If they only fade, it lies at infinity."""
        gain, pivot = whole.gain / unit, np.einsum("iin->in", whole.factor).min(axis=0) ** 2
        goal = np.where(pivot > Rules.WELL_CONDITIONED, Rules.CONVERGED, Rules.POLISHED)
        is_fading = (gain < Rules.FADING) & (gain > 0.2 * last) & (last > 0)
        is_rounding = (is_stuck & (gain < Rules.PROMISE)) | (is_fading & (last < Rules.FADING))
        is_spent = runs[Run.N_ITER] >= self._search.max_iter
        cases = [(gain < goal) | is_rounding, is_fading | is_stuck, is_spent]
        return np.select(cases, [Stop.CONVERGED, Stop.STALLED, Stop.MAX_ITER])

    def _go_on_scoring(
        self,
        runs: np.ndarray,
        numbers: np.ndarray,
        slopes: np.ndarray,
        scale: np.ndarray,
        gain: np.ndarray,
        is_stuck: np.ndarray,
        move: np.ndarray,
    ) -> None:
        """Picks the next phase. A new run may replace the `move` by one that is never judged."""
        phase, is_spent = runs[Run.PHASE].copy(), runs[Run.N_ITER] >= self._search.max_iter
        move[:, is_stuck | is_spent] = runs[Run.GAIN, is_stuck | is_spent] = 0
        is_late = (runs[Run.N_SLOW] >= Rules.MOST_SLOW) | is_stuck | is_spent
        hands_over = is_late | (gain < Rules.HAND_OVER)
        runs[Run.PHASE] = np.where(hands_over, Phase.NEWTON, Phase.SCORING)
        runs[Run.FULL_GAIN, hands_over] = 0
        least = np.sqrt(self._unit[numbers])
        runs[Run.RADIUS, hands_over] = np.maximum(runs[Run.RADIUS], least)[hands_over]
        if not (is_new := (phase < Phase.SCORING) & ~is_spent).any():
            return
        point, starts = runs[self._point], numbers % self._search.n_starts
        # While a deviation is far too small, its gains would hide a bad step of the others,
        # and its curvature would misjudge a kick. So it moves first, alone.
        alone, own = np.zeros(move.shape), list(self._density.deviations)
        alone[own] = np.where(slopes * scale > point, slopes * scale, 0)[own]
        settles, kicks = is_new & alone.any(axis=0), self._kicks[starts].T
        is_kicked = is_new & ~settles & (phase == Phase.NEW) & (starts > 0)
        reach = np.sqrt(np.maximum(self._weight[numbers], (slopes**2).sum(axis=0)))
        is_relative = (starts % 2 == 1) & (point != 0)
        kicks = np.where(is_relative, point * np.expm1(kicks), kicks * scale * reach)
        move[:, settles], move[:, is_kicked] = alone[:, settles], kicks[:, is_kicked]
        runs[Run.PHASE, settles], runs[Run.PHASE, is_kicked] = phase[settles], Phase.KICKED
        runs[Run.GAIN, settles | is_kicked] = 0


def _rounding(runs: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """A change in the value that may be no more than that."""
    return 2.0**-46 * (abs(runs[Run.VALUE]) + unit)


def _errors(factor: np.ndarray, scale: np.ndarray, is_bound: np.ndarray) -> np.ndarray:
    """The reasons against each standard error, and then the covariance's lower triangle."""
    size = len(scale)
    inverse = _forward(factor, np.broadcast_to(np.eye(size)[..., None], factor.shape))
    scaled = np.einsum("kin,kjn->ijn", inverse, inverse)
    is_lost = np.einsum("iin->in", scaled) > Rules.MOST_INFLATION
    reasons = np.select([is_bound, is_lost], [Reason.BOUNDARY, Reason.UNIDENTIFIED])
    return np.concatenate([reasons, (scaled * scale * scale[:, None])[np.tril_indices(size)]])
