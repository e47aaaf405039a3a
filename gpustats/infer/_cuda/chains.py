"""Markov chains, and the summaries of their draws."""

import functools

import cupy
import numpy as np
from scipy import special

from gpustats._runtime.arrays import FLOAT64, Array, blank, upload
from gpustats._runtime.launch import KernelFile, Workspace, next_power_of_two
from gpustats._runtime.records import by_value
from gpustats.infer._bounds import Bounds
from gpustats.infer._cuda.rows import THREADS, Members, Plan, summed
from gpustats.infer._cuda.source import stage_source
from gpustats.infer._records import CHAIN, Rows, Sampling, Stage, Starts, Summary, n_slots

NUTS, _SUMMARISE = KernelFile("infer/nuts.cu"), KernelFile("infer/summarise.cu")

_MOST_LAUNCHES = 256  # leapfrog steps that are queued between two looks at the chains
_SUMMARY_THREADS = 256


class Chains:
    def __init__(
        self,
        stage: Stage,
        rows: Rows,
        starts: Starts,
        bounds: Bounds,
        sampling: Sampling,
        key: np.uint64,
    ) -> None:
        size, count, is_dense = (
            len(stage.free),
            rows.count * sampling.n_chains,
            starts.factor.ndim == 3,
        )
        self._stage, self._rows, self._members, self._key = stage, rows, Members.of(rows), key
        self._plan = plan = Plan.of(rows, stage, sampling.n_chains)
        file = NUTS.followed_by(stage_source(stage))
        self._kernel = file("nuts", "Compiled", plan.lanes, is_dense, plan.n_parts == 1)
        self._inputs = by_value(Sampling, *sampling), *map(upload, (np.array(bounds), *starts))
        self._n_slots = n_slots(size, is_dense, sampling.max_depth)
        self._records = cupy.zeros((count, CHAIN.itemsize // 8), np.int64)
        self._vectors = cupy.zeros((count, self._n_slots, size), FLOAT64)
        self._points, self._totals = blank((count, size)), blank((count, 1, 1 + size))
        self._owners = upload(np.arange(rows.count).repeat(sampling.n_chains))
        self.draws = blank((rows.count, sampling.n_chains, sampling.n_draws, size + 2))

    def advance(self) -> np.ndarray:
        budget = self._plan.passes_a_launch(self._rows, self._stage, len(self._records))
        if self._plan.n_parts == 1:
            self._launch(budget)
        else:
            for _ in range(min(budget, _MOST_LAUNCHES)):
                self._launch(1)
                arguments = self._members, self._plan, self._points, self._owners, self._rows.count
                self._totals = summed(self._stage, *arguments)
        return self._records.get().view(CHAIN)[:, 0]

    def _launch(self, budget: int) -> None:
        count = len(self._records)
        self._kernel(
            self._plan.blocks(count),
            THREADS,
            *(self._members.argument, *self._inputs, self._records, self._vectors, self._points),
            *(self._totals, self.draws, self._n_slots, count, budget, self._key),
        )


def summarise(draws: Array, size: int) -> Array:
    count, n_chains, n_draws, width = draws.shape
    n_split = 2 * n_chains * (n_draws // 2)
    n_bytes = 8 * (n_split + 2 * n_chains + next_power_of_two(n_chains * n_draws))
    kernel = _SUMMARISE("summarise_draws", not Workspace.global_bytes(n_bytes))
    blocks = min(count * size, kernel.resident_blocks(_SUMMARY_THREADS))
    workspace, found = Workspace.allocate(blocks, n_bytes), blank((count, size, Summary.COUNT))
    kernel(
        blocks,
        _SUMMARY_THREADS,
        *(draws, upload(_normal_scores(n_split)), found, count * size, size, width, n_chains),
        *(n_draws, *workspace),
        shared_bytes=workspace.shared_bytes,
    )
    return found


@functools.lru_cache(maxsize=4)
def _normal_scores(count: int) -> np.ndarray:
    """By twice a mean rank, less 1."""
    return special.ndtri(((np.arange(2 * count + 1) + 1) / 2 - 3 / 8) / (count + 1 / 4))
