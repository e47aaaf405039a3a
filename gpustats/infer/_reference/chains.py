"""The No-U-Turn sampler, as a machine that takes one leapfrog step of every chain at a time.

Each chain is at its own place in its own tree, so none waits for another. Its position z is in
whitened coordinates: the parameters are the bounds' map of ``centre + factor @ z``. A tree always
grows forwards, and to grow it at the other end the chain reverses time. Points are drawn in
proportion to their density, and each merge of two subtrees has Stan's three tests for a U-turn.
kernels/infer/nuts.cu takes the same steps, with the same random numbers.
"""

import time

import numpy as np

from gpustats._fitting import diagnostics
from gpustats._runtime import philox
from gpustats._runtime.philox import Site
from gpustats.infer._bounds import Bounds
from gpustats.infer._records import CHAIN, ChainPhase, Rows, Sampling, Stage, Starts, Tuning
from gpustats.infer._reference.rows import sum_rows

_SECONDS = 0.3  # of one call of `advance`
_FIRST, _LAST, _SUM = range(3)  # the momenta that stand for a subtree


class Chains:
    """The methods take the numbers of the chains that they act on."""

    def __init__(
        self,
        stage: Stage,
        rows: Rows,
        starts: Starts,
        bounds: Bounds,
        sampling: Sampling,
        key: np.uint64,
    ) -> None:
        self._stage, self._rows, self._bounds, self._sampling = stage, rows, bounds, sampling
        n_chains, size = sampling.n_chains, len(stage.free)
        self._key, self._edges, count = key, starts.edges, rows.count * n_chains
        numbers = rows.first + np.arange(rows.count) if rows.numbers is None else rows.numbers
        self._numbers = (numbers[:, None] * n_chains + np.arange(n_chains)).ravel()
        self._centre, self._factor = (own.repeat(n_chains, axis=0) for own in starts[:2])
        self._is_dense = self._factor.ndim == 3
        self._records = np.zeros(count, CHAIN)
        self._c = {name: self._records[name] for name in CHAIN.names or ()}
        # Each is a position and the gradient there.
        self._end, self._other_end, self._offer, self._draw = np.zeros((4, count, 2, size))
        self._momentum, self._mean = np.zeros((2, count, size))
        self._scatter = np.zeros(self._factor.shape)
        self._subtrees = np.zeros((count, sampling.max_depth + 1, 3, size))
        self.draws = np.full((rows.count, n_chains, sampling.n_draws, size + 2), np.nan)
        every = np.arange(count)
        uniforms = philox.uniform(self._words(every[:, None], np.arange(size), Site.START)[0])
        self._end[:, 0] = Tuning.SCATTER * (2 * uniforms - 1)
        self._c["phase"][:], self._c["step"][:] = ChainPhase.STARTING, Tuning.FIRST_STEP

    def advance(self) -> np.ndarray:
        phase, deadline = self._c["phase"], time.monotonic() + _SECONDS
        while len(own := np.flatnonzero(phase < ChainPhase.DONE)) and time.monotonic() < deadline:
            value, is_starting = self._evaluate(own), phase[own] == ChainPhase.STARTING
            if is_starting.any():
                self._start(own[is_starting], value[is_starting])
            if not is_starting.all():
                self._extend(own[~is_starting], value[~is_starting])
            self._leap(own[phase[own] == ChainPhase.LEAPING])
        return self._records

    def _words(self, own: np.ndarray, item: np.ndarray, site: int) -> np.ndarray:
        return philox.planes_at(
            self._key, self._numbers[own], item, self._c["iteration"][own], site
        )

    def _free(self, own: np.ndarray, z: np.ndarray) -> np.ndarray:
        factor = self._factor[own]
        return self._centre[own] + (
            (factor @ z[..., None])[..., 0] if self._is_dense else factor * z
        )

    def _evaluate(self, own: np.ndarray) -> np.ndarray:
        """Sets the gradient at the end, and gives the log density, or -inf if either is bad."""
        points, slopes, bends = self._bounds.constrain(self._free(own, self._end[own, 0]))
        totals = sum_rows(self._stage, self._rows, points, own // self._sampling.n_chains)[:, 0]
        force, factor = totals[:, 1:] * slopes + bends, self._factor[own]
        force = (force[:, None] @ factor)[:, 0] if self._is_dense else force * factor
        value, self._end[own, 1] = totals[:, 0] + np.log(slopes).sum(axis=1), force
        return np.where(np.isfinite(value + force.sum(axis=1)), value, -np.inf)

    def _start(self, own: np.ndarray, value: np.ndarray) -> None:
        c, lost, is_sound = self._c, own[value == -np.inf], value > -np.inf
        self._end[lost, 0] /= 2
        c["n_points"][lost] += 1
        c["phase"][lost[c["n_points"][lost] > Tuning.MOST_RETREATS]] = ChainPhase.FAILED
        own = own[is_sound]
        self._draw[own], c["draw_value"][own] = self._end[own], value[is_sound]
        self._begin_tree(own)

    def _begin_tree(self, own: np.ndarray) -> None:
        c, words = self._c, self._words(own[:, None], np.arange(self._mean.shape[1]), Site.MOMENTUM)
        self._momentum[own] = momentum = philox.normal_of_pair(words[0], words[1], 0)
        self._end[own] = self._other_end[own] = self._draw[own]
        self._subtrees[own, 0] = momentum[:, None]
        c["energy"][own] = (momentum**2).sum(axis=1) / 2 - c["draw_value"][own]
        c["phase"][own], c["n_points"][own] = ChainPhase.LEAPING, 1
        c["weight"][own], c["new_weight"][own], c["accepted"][own] = 1, 0, 0

    def _leap(self, own: np.ndarray) -> None:
        step = self._c["step"][own, None]
        self._momentum[own] += step / 2 * self._end[own, 1]
        self._end[own, 0] += step * self._momentum[own]

    def _extend(self, own: np.ndarray, value: np.ndarray) -> None:
        """Adds the end to the tree, and finishes the iterations that are over."""
        c, leaf = self._c, self._c["n_points"][own]
        self._momentum[own] = momentum = (
            self._momentum[own] + c["step"][own, None] / 2 * self._end[own, 1]
        )
        log_weight = np.fmax(c["energy"][own] + value - (momentum**2).sum(axis=1) / 2, -np.inf)
        weight = np.exp(np.minimum(log_weight, Tuning.MOST_FALL))
        c["accepted"][own] += np.minimum(weight, 1)
        c["n_points"][own] += 1
        words = self._words(own, leaf, Site.TREE)
        c["new_weight"][own] = new_weight = c["new_weight"][own] + weight
        wins = philox.uniform(words[0]) * new_weight < weight
        self._offer[own[wins]], c["offer_value"][own[wins]] = self._end[own[wins]], value[wins]

        diverged = log_weight < -Tuning.DIVERGENT
        turned, level = self._merge(own, leaf, diverged)
        is_doubled = (leaf + 1 == 1 << level) & ~diverged
        wins = own[is_doubled & (philox.uniform(words[1]) * c["weight"][own] < new_weight)]
        self._draw[wins], c["draw_value"][wins] = self._offer[wins], c["offer_value"][wins]
        c["weight"][own[is_doubled]] += new_weight[is_doubled]
        c["new_weight"][own[is_doubled]] = 0
        is_deepest = is_doubled & (level == self._sampling.max_depth) & ~turned
        is_over = diverged | turned | is_deepest
        if (reverses := is_doubled & ~is_over & (words[2] % 2 == 1)).any():
            self._reverse(own[reverses], level[reverses])
        if is_over.any():
            self._finish(own[is_over], diverged[is_over], is_deepest[is_over])

    def _merge(
        self, own: np.ndarray, leaf: np.ndarray, stopped: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Joins the new point to the subtrees that it completes, up to any that makes a U-turn.
        Returns whether one did, and the level that the merged subtree has reached."""
        last = self._momentum[own]
        first, total = last.copy(), last.copy()
        turned, level = np.zeros(len(own), bool), np.zeros(len(own), np.int64)
        while len(i := np.flatnonzero((leaf >> level & 1 == 1) & ~turned & ~stopped)):
            left = self._subtrees[own[i], level[i]].swapaxes(0, 1)
            sums = np.array([left[_SUM] + total[i], left[_SUM] + first[i], left[_LAST] + total[i]])
            ends = [left[_FIRST], left[_FIRST], left[_LAST]], [last[i], first[i], last[i]]
            turned[i] = ((sums * ends).sum(axis=-1) <= 0).any(axis=(0, 1))
            first[i], total[i] = left[_FIRST], sums[0]
            level[i] += 1
        self._subtrees[own, level] = np.stack([first, last, total], axis=1)
        return turned, level

    def _reverse(self, own: np.ndarray, level: np.ndarray) -> None:
        self._subtrees[own, level] = tree = -self._subtrees[own, level][:, [_LAST, _FIRST, _SUM]]
        self._momentum[own] = tree[:, _LAST]
        self._end[own], self._other_end[own] = self._other_end[own], self._end[own]

    def _finish(self, own: np.ndarray, diverged: np.ndarray, is_deepest: np.ndarray) -> None:
        c, (n_chains, n_warmup, n_draws, *_) = self._c, self._sampling
        n_steps, number = c["n_points"][own] - 1, c["iteration"][own] - n_warmup
        acceptance, is_kept = c["accepted"][own] / n_steps, number >= 0
        c["iteration"][own] += 1
        if len(kept := own[is_kept]):
            points, slopes, _ = self._bounds.constrain(self._free(kept, self._draw[kept, 0]))
            value = c["draw_value"][kept] - np.log(slopes).sum(axis=1)
            draws = np.column_stack([points, value, diverged[is_kept]])
            self.draws[kept // n_chains, kept % n_chains, number[is_kept]] = draws
            counts = {"n_steps": n_steps, "n_divergent": diverged, "n_deepest": is_deepest}
            for name, count in (counts | {"acceptance": acceptance}).items():
                c[name][kept] += count[is_kept]
            c["phase"][kept[number[is_kept] + 1 == n_draws]] = ChainPhase.DONE
        if not is_kept.all():
            self._tune_step(own[~is_kept], acceptance[~is_kept])
            self._tune_metric(own[~is_kept])
        self._begin_tree(own[c["phase"][own] == ChainPhase.LEAPING])

    def _tune_step(self, own: np.ndarray, acceptance: np.ndarray) -> None:
        c, n = self._c, self._c["n_tuned"][own] + 1
        miss, mean = c["mean_miss"][own], c["log_mean_step"][own]
        miss += (self._sampling.target_acceptance - acceptance - miss) / (n + Tuning.DELAY)
        log_step = np.log(10 * Tuning.FIRST_STEP) - np.sqrt(n) / Tuning.SHRINKAGE * miss
        mean += (log_step - mean) * n**-Tuning.DECAY
        c["n_tuned"][own], c["mean_miss"][own], c["log_mean_step"][own] = n, miss, mean
        c["step"][own] = np.exp(
            np.where(c["iteration"][own] < self._sampling.n_warmup, log_step, mean)
        )

    def _tune_metric(self, own: np.ndarray) -> None:
        """Adds the draw to its window. At the window's end, its covariance whitens the next."""
        c, window = self._c, self._c["window"][own]
        iteration, edge = c["iteration"][own], self._edges[window]
        c["window"][own] += iteration == edge
        is_inside = (window > 0) & (edge > 0)
        own, n = own[is_inside], (iteration - self._edges[window - 1])[is_inside, None]
        gap = self._draw[own, 0] - self._mean[own]
        self._mean[own] += gap / n
        weighted = gap * (n - 1) / n
        self._scatter[own] += (
            weighted[..., None] * gap[:, None] if self._is_dense else weighted * gap
        )
        is_closed = (iteration == edge)[is_inside]
        if not len(own := own[is_closed]):
            return
        n, scatter, size = n[is_closed], self._scatter[own], self._mean.shape[1]
        variances = (scatter.diagonal(0, 1, 2) if self._is_dense else scatter) / (n - 1)
        variances = np.where(variances > 0, variances, Tuning.STUCK)
        self._centre[own] = self._free(own, self._draw[own, 0])
        if self._is_dense:
            scatter *= (n / (n + size) / (n - 1))[..., None]
            np.einsum("nii->ni", scatter)[...] = variances
            self._factor[own] = self._factor[own] @ np.linalg.cholesky(scatter)
        else:
            self._factor[own] *= np.sqrt(variances)
        self._end[own] = self._mean[own] = self._scatter[own] = 0
        c["n_tuned"][own] = c["mean_miss"][own] = c["n_points"][own] = 0
        c["phase"][own], c["step"][own] = ChainPhase.STARTING, Tuning.FIRST_STEP


def summarise(draws: np.ndarray, size: int) -> np.ndarray:
    """The (members, size, `Summary`) of the first entries of (members, chain, draw, more) draws."""
    each = np.ascontiguousarray(np.moveaxis(draws[..., :size], -1, 1))
    flat = each.reshape(len(draws), size, draws.shape[1] * draws.shape[2])
    found = [flat.mean(axis=-1), flat.std(axis=-1), *np.quantile(flat, [0.025, 0.975], axis=-1)]
    found += [own(each) for own in (diagnostics.r_hat, diagnostics.ess_bulk, diagnostics.ess_tail)]
    return np.stack(found, axis=-1)
