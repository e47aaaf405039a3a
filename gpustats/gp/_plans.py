"""The tasks of a call, and the groups in which they run.

A task is one matrix. Broadcasting, ragged batches, outputs and restarts are all entries in the
table of tasks, and copy no data.
"""

import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from gpustats._runtime import executor, memory
from gpustats._runtime.arrays import Shape
from gpustats._runtime.batch import positions
from gpustats._runtime.executor import Cost
from gpustats._runtime.launch import round_up
from gpustats._runtime.members import Extent
from gpustats._runtime.tables import as_table, pick
from gpustats.gp._backend import Call
from gpustats.gp._records import MOST_PRODUCTS, TASK, Group, Problem, products

MOST_KEPT = 2**16  # tasks in a plan that is kept for later calls
_MOST_KEPT_ALONE = 2**20  # Of larger plans, only the latest is.
LINEAR = (
    " Memory is linear in the points under solver='series', which is exact for a Matern in one "
    "column, and under solver='vecchia', which approximates any covariance."
)
_FEW_TASKS = 256  # These do not fill a card, so one kernel for all saves compiling others.


def tasks_for(
    extents: tuple[Extent, ...], priors: Shape, batch: Shape, n_outputs: int, n_targets: int
) -> np.ndarray:
    """In order of their index: by member, and then by output if those do not share a task."""
    (first_point, n_points), (first_target, _), (first_noise, _) = (
        e.locate(batch) for e in extents
    )
    outputs = np.arange(n_outputs // n_targets)
    tasks = np.zeros((len(n_points), len(outputs)), TASK)
    tasks["index"] = np.arange(tasks.size).reshape(tasks.shape)
    tasks["prior"] = positions(priors, batch)[:, None]
    tasks["first_point"], tasks["n_points"] = first_point[:, None], n_points[:, None]
    tasks["first_target"] = n_outputs * first_target[:, None] + outputs
    tasks["first_noise"] = n_outputs * first_noise[:, None] + outputs
    return tasks.reshape(-1)


def new_points(extent: Extent, batch: Shape, n_outputs: int, n_targets: int) -> np.ndarray:
    """The tasks' last three fields, by index."""
    first, counts = extent.locate(batch)
    fields = np.stack([first, counts, n_outputs * (counts.cumsum() - counts)], axis=1)
    fields = fields.repeat(n_outputs // n_targets, axis=0)
    fields[:, 2] += np.arange(len(fields)) % (n_outputs // n_targets)
    return fields


def with_new_points(tasks: np.ndarray, fields: np.ndarray) -> np.ndarray:
    return np.concatenate([as_table(tasks)[:, :-3], fields], axis=1).view(TASK)[:, 0]


def group_of(call: Call, tasks: np.ndarray, size: int | None = None, capacity: int = 0) -> Group:
    longest = int(tasks["n_points"].max())
    size = size or padded(call, longest)
    return Group(
        tasks, call.send(as_table(tasks)), size, longest, int(tasks["n_new"].max()), capacity
    )


def padded(call: Call, n_points: int) -> int:
    return round_up(max(n_points, 1), call.backend.PADDING)


def require_memory(call: Call, n_bytes: float, what: str, remedy: str = "") -> None:
    if n_bytes > memory.TRIFLE and n_bytes > (free := call.backend.free_bytes()):
        where = "the GPU has {:,.2f} GiB free" if call.on_gpu else "the machine has {:,.2f} GiB"
        raise MemoryError(
            f"{what} needs {n_bytes / 2**30:,.2f} GiB, but {where.format(free / 2**30)}. "
            f"Use fewer points{', or float32' * call.on_gpu}.{remedy}"
        )


def _scratch_entries(size: int, n_targets: int) -> int:
    """Of a task whose matrices are in global memory."""
    return size * (3 * size + 4 * n_targets + 16)


class SortedTasks:
    """Tasks in order of size, and their groups."""

    def __init__(self, tasks: np.ndarray) -> None:
        sizes = tasks["n_points"]
        in_order = (sizes[1:] >= sizes[:-1]).all()
        self.tasks = tasks if in_order else pick(tasks, sizes.argsort(kind="stable"))
        self._groups: dict[Hashable, list[Group]] = {}

    def groups(
        self, call: Call, problem: Problem, solver: str, gradient: bool = False
    ) -> list[Group]:
        backend = call.backend
        capacities = backend.capacities(problem, gradient) if solver == "auto" else ()
        entry_bytes = backend.entry_bytes(problem)
        longest = int(self.tasks["n_points"][-1]) if len(self.tasks) else 0
        dense = not capacities or longest > capacities[-1]
        scratch = _scratch_entries(padded(call, longest), problem.n_targets) * entry_bytes * dense
        budget = executor.capacity(call, len(self.tasks) * scratch, Cost(1))
        key = call.place, capacities, entry_bytes, budget
        groups = self._groups.get(key)
        if groups is None:
            groups = self._cut(call, capacities, entry_bytes, problem)
            self._groups = {key: groups}
        if groups and not groups[-1].capacity:
            copies = backend.INVERTING_COPIES if gradient else backend.FACTORING_COPIES
            what = f"A GP of {groups[-1].longest:,} points"
            require_memory(call, copies * groups[-1].size ** 2 * entry_bytes, what, LINEAR)
        elif len(groups) < 2:
            return groups
        backend.prepare(problem, groups, gradient)
        return groups

    def _cut(
        self, call: Call, capacities: tuple[int, ...], entry_bytes: int, problem: Problem
    ) -> list[Group]:
        sizes = np.ascontiguousarray(self.tasks["n_points"])
        fitting = int(sizes.searchsorted(capacities[-1], "right")) if capacities else 0
        if 0 < fitting <= _FEW_TASKS:
            capacities = (min(c for c in capacities if c >= sizes[fitting - 1]),)
        # Padding adds up to a fifth to a matrix's side.
        limits = [*capacities]
        while len(sizes) and (not limits or limits[-1] < sizes[-1]):
            limits.append(padded(call, math.ceil(1.2 * max([*limits, 8]))))
        groups, ends = [], [0, *sizes.searchsorted(limits, "right").tolist()]
        for limit, (first, last) in zip(limits, itertools.pairwise(ends), strict=True):
            if first == last:
                continue
            size, on_chip = padded(call, int(sizes[last - 1])), limit in capacities
            scratch = 0 if on_chip else _scratch_entries(size, problem.n_targets) * entry_bytes
            each = products(size, int(self.tasks["n_new"][first:last].max()))
            cost = Cost(scratch, MOST_PRODUCTS // each, problem.dtype)
            for span in executor.cut(call, last - first, cost):
                groups.append(group_of(call, self.tasks[first:last][span], None, limit * on_chip))
        return groups


def _build(extents: tuple[Extent, ...], new: Extent, priors: Shape, *rest: Any) -> SortedTasks:
    tasks = tasks_for(extents, priors, *rest)
    return SortedTasks(with_new_points(tasks, new_points(new, *rest)))


_kept = memory.kept_plans(16)(_build)
_kept_alone = memory.kept_plans(1)(_build)


def plan_for(
    extents: tuple[Extent, ...],
    new: Extent,
    priors: Shape,
    batch: Shape,
    n_outputs: int,
    n_targets: int,
) -> SortedTasks:
    regular = not extents[0].is_ragged and not new.is_ragged
    n_tasks = math.prod(batch) * n_outputs
    build: Any = _build
    if regular and n_tasks <= _MOST_KEPT_ALONE:
        build = _kept if n_tasks <= MOST_KEPT else _kept_alone
    return build(extents, new, priors, batch, n_outputs, n_targets)
