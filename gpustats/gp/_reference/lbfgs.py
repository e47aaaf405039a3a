"""One evaluation's worth of L-BFGS for many runs. kernels/gp/lbfgs.cu describes the method."""

import numpy as np

from gpustats.gp._records import MEMORY, SCALE, Rule, Scalars, Search, Stop, Vectors

_LONGEST_STEP = 3.0
_MOST_SETBACKS = 8
_SMALL_PROMISE = 1e-2


def advance(search: Search, found: np.ndarray, rule: Rule) -> None:
    """Takes each running run's value and gradient at its trial point, and names its next."""
    running = np.flatnonzero(search.stops == Stop.RUNNING)
    runs, (places, powers) = _Runs(search, running), search.free.T
    scale = search.priors[running, SCALE, None]
    slope = -found[running][:, places] / np.where(powers == 0, scale, 1)
    search.stops[running] = runs.judge(-found[running, SCALE], slope, rule)
    search.vectors[running], search.scalars[running] = runs.vectors, runs.scalars
    search.priors[running[:, None], places] = decode(runs.trial, powers, scale)


def decode(variables: np.ndarray, powers: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The variables as a row of priors holds them."""
    return np.where(powers == 0, variables / scale, np.exp(powers * variables))


class _Runs:
    def __init__(self, search: Search, running: np.ndarray) -> None:
        self.vectors, self.scalars = search.vectors[running], search.scalars[running]
        self.powers = search.free[:, 1]
        each = self.vectors.swapaxes(0, 1)
        self.trial, self.point, self.lower, self.upper, self.slope, self.direction = each[:6]
        self.steps, self.changes = np.split(each[len(Vectors) :], 2)
        self.loss, self.n_iter, self.n_pairs, self.length = self.scalars.T[: Scalars.SETBACKS]
        self.setbacks, self.promise, self.n_points, self.stretch = self.scalars.T[
            Scalars.SETBACKS :
        ]

    def judge(self, loss: np.ndarray, slope: np.ndarray, rule: Rule) -> np.ndarray:
        step, first = self.trial - self.point, np.isnan(self.loss)
        descent, gain = np.vecdot(self.slope, step), self.loss - loss
        finite = np.isfinite(loss + slope.sum(axis=1))
        taken = finite & (first | (gain >= -1e-4 * np.minimum(descent, 0)))
        moved, resolution = taken & ~first, rule.resolution * np.fmax(abs(self.loss), self.n_points)

        self._remember(moved, step, slope - self.slope)
        steep = moved & (self.setbacks == 0) & (np.vecdot(slope, step) < 0.9 * descent)
        self.stretch[...] = np.where(steep, 4 * self.length, 1)
        self.n_iter += moved
        self.loss[taken], self.point[taken], self.slope[taken] = (
            loss[taken],
            self.trial[taken],
            slope[taken],
        )
        self.setbacks += ~taken
        lost = ~taken & ((self.setbacks >= _MOST_SETBACKS) | (abs(descent) <= resolution))
        afresh = lost & (self.n_pairs > 0) & (self.promise > _SMALL_PROMISE)
        self.n_pairs[afresh] = 0

        self._retreat(finite, descent, gain)
        steepest = self._aim(taken | afresh)
        self.trial[...] = (self.point + self.length[:, None] * self.direction).clip(
            self.lower, self.upper
        )
        settled = (
            moved & (gain <= resolution) & (-np.vecdot(self.slope, self.direction) <= resolution)
        )
        reasons = [
            (first & ~finite, Stop.FAILED),
            (taken & ((steepest <= rule.tol) | settled), Stop.CONVERGED),
            (lost & ~afresh & (self.promise <= _SMALL_PROMISE), Stop.CONVERGED),
            (lost & ~afresh, Stop.STALLED),
            (self.n_iter >= rule.max_iter, Stop.MAX_ITER),
        ]
        return np.select([r[0] for r in reasons], [r[1] for r in reasons], Stop.RUNNING)

    def _remember(self, moved: np.ndarray, step: np.ndarray, change: np.ndarray) -> None:
        sizes = np.sqrt(np.vecdot(step, step) * np.vecdot(change, change))
        curved = np.flatnonzero(moved & (np.vecdot(step, change) > 1e-10 * sizes))
        slots = self.n_pairs[curved].astype(int) % MEMORY
        self.steps[slots, curved], self.changes[slots, curved] = step[curved], change[curved]
        self.n_pairs[curved] += 1

    def _retreat(self, finite: np.ndarray, descent: np.ndarray, gain: np.ndarray) -> None:
        shrink = np.where(finite & (descent < 0), 0.5 * descent / (gain + descent), 0.25)
        room = np.where(self.direction > 0, self.upper, self.lower) - self.point
        reach = np.where(self.direction != 0, room / self.direction, np.inf).min(axis=1)
        shorter = self.length * shrink.clip(0.1, 0.5)
        self.length[...] = np.where(
            reach < 0.999 * self.length, np.minimum(shorter, 1.000001 * reach), shorter
        )

    def _blocked(self, direction: np.ndarray) -> np.ndarray:
        return np.where(direction > 0, self.point >= self.upper, self.point <= self.lower)

    def _aim(self, chosen: np.ndarray) -> np.ndarray:
        """Gives those runs a new direction. Returns the largest slope that no bound blocks."""
        free, n_pairs = ~self._blocked(-self.slope), self.n_pairs.astype(int)
        ages = np.arange(np.clip(n_pairs.max(initial=0), 1, MEMORY))[:, None]
        newest_first = (n_pairs - 1 - ages) % MEMORY, np.arange(len(chosen))
        steps, changes = self.steps[newest_first] * free, self.changes[newest_first] * free
        curvatures = np.vecdot(steps, changes)
        usable = (ages < n_pairs) & (curvatures > 0)
        ratios = np.where(usable, curvatures / np.vecdot(changes, changes), 0)
        ratio = ratios[usable.argmax(axis=0), newest_first[1]]
        inverses = np.where(usable, 1 / curvatures, 0)[..., None]

        direction, amounts = -self.slope * free, []
        steepest = abs(direction).max(axis=1)
        for step, change in zip(inverses * steps, changes, strict=True):
            amounts.append(np.vecdot(step, direction)[:, None])
            direction -= amounts[-1] * change
        direction *= np.where(ratio > 0, ratio, 1 / np.maximum(steepest, 1))[:, None]
        for step, change in zip(steps[::-1], (inverses * changes)[::-1], strict=True):
            direction += (amounts.pop() - np.vecdot(change, direction)[:, None]) * step
        direction[self._blocked(direction)] = 0

        promised = chosen & ((ratio > 0) | (self.n_iter == 0))
        self.promise[promised] = -np.vecdot(self.slope, direction)[promised]
        self.direction[chosen], self.setbacks[chosen] = direction[chosen], 0
        longest = _LONGEST_STEP / abs(direction * self.powers).max(axis=1)
        self.length[chosen] = np.minimum(self.stretch, longest)[chosen]
        return steepest
