"""One evaluation's worth of L-BFGS for many runs. kernels/fitting/lbfgs.cu describes the method."""

import numpy as np

from gpustats._fitting.lbfgs._records import (
    LONGEST_STEP,
    MEMORY,
    MOST_SETBACKS,
    SCALE,
    SMALL_PROMISE,
    Search,
    StoppingRule,
)
from gpustats._fitting.stopping import Stop

_AGES, _IDENTITY, _ABOVE = np.arange(MEMORY), np.eye(MEMORY), ~np.tri(MEMORY, dtype=bool)


def advance(search: Search, found: np.ndarray, rule: StoppingRule) -> None:
    """Takes each running run's value and gradient at its trial point, and names its next."""
    running = np.flatnonzero(search.stops == Stop.RUNNING)
    runs, (places, powers) = _Runs(search, running), search.free.T
    scale = search.rows[running, SCALE, None]
    slope = -found[running][:, places] / np.where(powers == 0, scale, 1)
    search.stops[running] = runs.judge(-found[running, SCALE], slope, rule)
    search.vectors[running], search.scalars[running] = runs.vectors, runs.scalars
    search.history[runs.n_iter.astype(int), running] = -runs.loss
    search.rows[running[:, None], places] = decode(runs.trial, powers, scale)


def decode(variables: np.ndarray, powers: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The variables as a row holds them."""
    return np.where(powers == 0, variables / scale, np.exp(powers * variables))


class _Runs:
    def __init__(self, search: Search, running: np.ndarray) -> None:
        self.vectors, self.scalars = search.vectors[running], search.scalars[running]
        self.powers = search.free[:, 1]
        each = self.vectors.swapaxes(0, 1)
        self.trial, self.point, self.lower, self.upper, self.slope, self.direction = each[:6]
        self.steps, self.changes = each[-2 * MEMORY : -MEMORY], each[-MEMORY:]
        self.loss, self.n_iter, self.n_pairs, self.length, *others = self.scalars.T
        self.setbacks, self.promise, self.n_points, self.stretch = others

    def judge(self, loss: np.ndarray, slope: np.ndarray, rule: StoppingRule) -> np.ndarray:
        step, first = self.trial - self.point, np.isnan(self.loss)
        descent, gain = np.vecdot(self.slope, step), self.loss - loss
        finite = np.isfinite(loss + slope.sum(axis=1))
        taken = finite & (first | (gain >= -1e-4 * np.minimum(descent, 0)))
        moved, resolution = taken & ~first, rule.resolution * np.fmax(abs(self.loss), self.n_points)

        self._remember(moved, step, slope - self.slope)
        steep = moved & (self.setbacks == 0) & (np.vecdot(slope, step) < 0.9 * descent)
        self.stretch[...] = np.where(steep, 4 * self.length, 1)
        self.n_iter += moved
        np.copyto(self.loss, loss, where=taken)
        np.copyto(self.point, self.trial, where=taken[:, None])
        np.copyto(self.slope, slope, where=taken[:, None])

        stops, chosen = np.where(self.n_iter >= rule.max_iter, Stop.MAX_ITER, Stop.RUNNING), taken
        if not taken.all():
            self.setbacks += ~taken
            lost = ~taken & ((self.setbacks >= MOST_SETBACKS) | (abs(descent) <= resolution))
            afresh = lost & (self.n_pairs > 0) & (self.promise > SMALL_PROMISE)
            self.n_pairs[afresh], chosen = 0, taken | afresh
            endings = np.where(self.promise <= SMALL_PROMISE, Stop.CONVERGED, Stop.STALLED)
            np.copyto(stops, endings, where=lost & ~afresh)
            stops[first & ~finite] = Stop.FAILED
            self._retreat(finite, descent, gain)
        steepest, promise = self._aim(chosen)
        trial = self.point + self.length[:, None] * self.direction
        np.minimum(np.maximum(trial, self.lower), self.upper, out=self.trial)
        slight = np.maximum(resolution, rule.least_gain)
        settled = moved & (gain <= slight) & (promise <= np.minimum(slight, SMALL_PROMISE))
        stops[taken & ((steepest <= rule.tol) | settled)] = Stop.CONVERGED
        return stops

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

    def _aim(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives those runs a new direction. Returns the largest slope that no bound blocks, and
        the gain that the direction promises."""
        downhill = -self.slope
        free = ~self._blocked(downhill)
        downhill *= free
        steepest = abs(downhill).max(axis=1)
        direction, remembers = self._bend(downhill, free, 1 / np.maximum(steepest, 1))
        direction[self._blocked(direction)] = 0

        promise = -np.vecdot(self.slope, direction)
        longest = LONGEST_STEP / abs(direction * self.powers).max(axis=1)
        np.copyto(self.promise, promise, where=chosen & (remembers | (self.n_iter == 0)))
        np.copyto(self.direction, direction, where=chosen[:, None])
        np.copyto(self.length, np.minimum(self.stretch, longest), where=chosen)
        self.setbacks[chosen] = 0
        return steepest, promise

    def _bend(
        self, downhill: np.ndarray, free: np.ndarray, first_ratio: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The inverse Hessian's estimate times `downhill`, and whether any pair went into it.

        The kernel's two loops over the pairs are substitutions with one triangular matrix.
        """
        n_pairs, runs = self.n_pairs.astype(int)[:, None], np.arange(len(free))
        newest_first, free = ((n_pairs - 1 - _AGES) % MEMORY, runs[:, None]), free[:, None]
        steps, changes = self.steps[newest_first] * free, self.changes[newest_first] * free
        curvatures = np.vecdot(steps, changes)
        usable = (n_pairs > _AGES) & (curvatures > 0)
        ratio = (curvatures / np.vecdot(changes, changes))[runs, usable.argmax(axis=1)]
        remembers = usable.any(axis=1) & (ratio > 0)

        weighted = steps * np.where(usable, 1 / curvatures, 0)[..., None]
        changes *= usable[..., None]
        # LU swaps no rows of an upper triangle, so this is plain back substitution.
        inverse = np.linalg.inv(np.where(_ABOVE, changes @ weighted.mT, _IDENTITY))
        weighted = inverse.mT @ weighted
        amounts = weighted @ downhill[..., None]
        direction = downhill[..., None] - changes.mT @ amounts
        direction *= np.where(remembers, ratio, first_ratio)[:, None, None]
        direction += weighted.mT @ (curvatures[..., None] * amounts - changes @ direction)
        return direction[..., 0], remembers
