"""A pass over the windows of some members' rows, as launches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpustats._runtime import memory
from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import (
    Kernel,
    splits_for,
    wait,
)
from gpustats._runtime.records import by_value
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import (
    LAYOUT,
    WINDOW,
    Group,
    Rows,
)

_PLAN = np.dtype(LAYOUT.descr + WINDOW.descr)

# The blocks of one launch share up to this much memory for their partial sums, and a few times as
# much for their workspaces.
BLOCKS_BYTES = 2**28
MOST_PRODUCTS = 10**12  # of one window, or between two waits: some tenths of a second on an H100


@dataclass(slots=True)
class Work:
    """A group of members, and the table for their windows."""

    rows: Rows
    group: Group
    layout: ParameterLayout
    parameters: Array
    table: Array  # (B, K + 2, width)
    completed: Array  # as in mixture/window_rows.cuh, and empty unless the pass completes rows

    @property
    def n_members(self) -> int:
        return self.table.shape[0]

    @property
    def width(self) -> int:
        return self.table.shape[2]

    @property
    def real(self) -> np.dtype:
        return self.table.dtype

    def run(self, launches: Sequence["Launch"]) -> None:
        products = self.n_members * self.width * math.prod(self.layout.sums_shape)
        between_waits = current_card().scaled(MOST_PRODUCTS, self.real) // products + 1
        for i, first in enumerate(range(0, self.group.longest, self.width), 1):
            for launch in launches:
                launch(first)
            if i % between_waits == 0:
                wait()


class Launch(NamedTuple):
    """A kernel whose arguments are `before`, those of every window, and `after`."""

    work: Work
    kernel: Any
    threads: int
    groups: int
    splits: int
    before: tuple[Any, ...]
    after: tuple[Any, ...] = ()
    shared_bytes: int = 0
    blocks: int = 0  # if fewer than one for each member, group and split

    def __call__(self, first: int) -> None:
        work = self.work
        plan = by_value(_PLAN, *work.layout.fields, first, work.width, self.groups, self.splits)
        self.kernel(
            self.blocks or work.n_members * self.groups * self.splits,
            self.threads,
            *(*self.before, work.group.table, work.parameters, work.table, plan, *self.after),
            shared_bytes=self.shared_bytes,
        )

    def beside(self, other: "Launch", *more: Any) -> "Launch":
        """Adds to the other's partial sums. It takes the other's last arguments, and any `more`."""
        return self._replace(splits=min(self.splits, other.splits), after=(*other.after, *more))


class Density:
    """The two kernels for one kind of pass, each compiling from when it is first named."""

    whitens = True  # the rows, before it takes their moments

    def __init__(self, work: Work) -> None:
        self.work, self.x = work, work.rows.x
        self.n_components, self.n_dims = work.layout[:2]

    def weigher(self) -> Kernel:
        raise NotImplementedError

    def summer(self) -> Kernel:
        raise NotImplementedError

    def tabulate(self) -> None:
        """Lays out the latest parameters, if the kernels need that."""

    def preparing(self) -> list[Launch]:
        """What a window needs before it is weighed or summed."""
        return []

    def weighing(self) -> list[Launch]:
        raise NotImplementedError

    def summing(self) -> tuple[list[Launch], Array]:
        """The launches, and the partial sums (B, splits, K, 1 + M) that they add to."""
        raise NotImplementedError

    def finish(self, sums: Array) -> None:
        """Does whatever is left to do to the sums (B, K, 1 + M) of a pass."""

    def _launch(
        self, kernel: Kernel, threads: int, groups: int, least_rows: int, shared_bytes: int = 0
    ) -> Launch:
        """With whole waves of blocks, each of at least `least_rows`."""
        resident = kernel.resident_blocks(threads, shared_bytes)
        splits = splits_for(resident, self.work.n_members * groups, self.work.width // least_rows)
        return Launch(self.work, kernel, threads, groups, splits, (self.x,), (), shared_bytes)

    def _affordable_splits(self, wanted: int) -> int:
        split_bytes = 8 * self.work.n_members * math.prod(self.work.layout.sums_shape)
        return memory.how_many(wanted, split_bytes, 4, BLOCKS_BYTES)

    def _with_partials(self, launch: Launch) -> tuple[list[Launch], Array]:
        count, shape = self.work.n_members, self.work.layout.sums_shape
        splits = self._affordable_splits(launch.splits)
        partials = cupy.ndarray((count, splits, *shape), np.float64)
        return [launch._replace(splits=splits, after=(partials,))], partials

    def _with_shared_partials(self, launch: Launch, *more: Any) -> tuple[Launch, Array]:
        """For a kernel that is told how many there are, so that another can run `beside` it."""
        [launch], partials = self._with_partials(launch)
        return launch._replace(after=(partials, launch.splits, *more)), partials

    def _taking_turns(self, launch: Launch, size: int, most_missing: int) -> Launch:
        """With a workspace of `size` numbers for each block that runs at once."""
        tasks = self.work.n_members * launch.groups * launch.splits
        resident = launch.kernel.resident_blocks(launch.threads, launch.shared_bytes)
        blocks = memory.how_many(min(tasks, resident), 8 * size, 2, 2 * BLOCKS_BYTES)
        after = *launch.after, cupy.ndarray(blocks * size, np.float64), most_missing, tasks
        return launch._replace(after=after, blocks=blocks)
