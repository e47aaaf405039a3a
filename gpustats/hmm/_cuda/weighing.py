"""Costly emissions are worked out for all rows at once, before the recursions that take turns."""

import functools

import cupy

from gpustats._runtime import memory
from gpustats._runtime.arrays import FLOAT64, Array, upload
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div
from gpustats._runtime.tables import as_table, pick
from gpustats.hmm._cuda.emissions import Listing
from gpustats.hmm._cuda.tables import tables_of
from gpustats.hmm._records import Job, PiecePlan
from gpustats.hmm.emissions import Categorical

_WEIGH = KernelFile("hmm/weigh.cu")

_THREADS = 128
_MOST_CHEAP = 9  # statistics of a state, which is four channels with no correlations


def is_costly(job: Job) -> bool:
    """The work is in float64, which a float32 job on some cards could not afford."""
    emission = job.model.emission
    is_large = not isinstance(emission, Categorical) and emission._n_entries > _MOST_CHEAP
    return is_large and (job.dtype == FLOAT64 or current_card().fast_float64)


def weighed(job: Job, plan: PiecePlan) -> Job:
    """The job for one pass over the plan, and over any plan that has some of its rows."""
    n_bytes = 8 * (1 + job.model.n_states) * plan.table_rows if is_costly(job) else 0
    if not n_bytes or (n_bytes > memory.TRIFLE and n_bytes > memory.room() // 8):
        return job
    return job._replace(reader=_Weighed(job, plan))


class Reader:
    """Where the recursions of a job find their emissions: in the observations themselves."""

    def __init__(self, job: Job) -> None:
        self.tables, self._observations = tables_of(job), job.observations

    @property
    def rows(self) -> Array:
        return self._observations

    @property
    def careful(self) -> Listing:
        return self.tables.careful_emission

    def fast(self, as_logs: bool, width: int) -> Listing:
        return self.tables.fast_emission(as_logs, width)

    def tasks(self, plan: PiecePlan) -> Array:
        return plan.table


def reader_of(job: Job) -> Reader:
    return job.reader or Reader(job)


class _Weighed(Reader):
    """In a table of log densities, which is filled when it is first read."""

    def __init__(self, job: Job, plan: PiecePlan) -> None:
        super().__init__(job)
        self._plan, self._kernel = plan, _WEIGH("weigh", self.tables.careful_emission.struct)

    @property
    def rows(self) -> Array:
        return self._densities

    @property
    def careful(self) -> Listing:
        return Listing("Weighed", None)

    def fast(self, as_logs: bool, width: int) -> Listing:
        return self.careful

    def tasks(self, plan: PiecePlan) -> Array:
        if "weighed" not in plan.kept:
            tasks = pick(plan.tasks)
            tasks["first_row"] = tasks["table_row"]
            plan.kept["weighed"] = upload(as_table(tasks))
        return plan.kept["weighed"]

    @functools.cached_property
    def _densities(self) -> Array:
        plan, count = self._plan, len(self._plan.tasks)
        densities = cupy.ndarray((plan.table_rows, 1 + self.tables.n_states), FLOAT64)
        filling = ceil_div(256 * current_card().multiprocessors, count)
        n_warps = min(filling, ceil_div(plan.longest, WARP_SIZE))
        self._kernel(
            ceil_div(count * n_warps * WARP_SIZE, _THREADS),
            _THREADS,
            *(plan.table, count, n_warps, self.tables.sizes, self._observations),
            *(*self.tables.careful_emission[1:], densities),
        )
        return densities
