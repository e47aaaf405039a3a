"""The kernels that weigh a window's rows and sum their moments, for each kind of pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpustats._core.arrays import Array
from gpustats._core.launch import (
    WARP_SIZE,
    Kernel,
    KernelFile,
    Workspace,
    by_value,
    ceil_div,
    round_up,
    splits_for,
)
from gpustats.mixture._layout import Layout
from gpustats.mixture._records import Group, Route, Rows

_TABULATE_FULL = KernelFile("mixture/tabulate_full.cu")
_WEIGH_FULL = KernelFile("mixture/weigh_full.cu")
_MOMENTS_FULL = KernelFile("mixture/moments_full.cu")
_WEIGH_FULL_SPLIT = KernelFile("mixture/weigh_full_split.cu")
_MOMENTS_FULL_SPLIT = KernelFile("mixture/moments_full_split.cu")
_WEIGH_GAPS = KernelFile("mixture/weigh_gaps.cu")
_MOMENTS_GAPS = KernelFile("mixture/moments_gaps.cu")
_IMPUTE = KernelFile("mixture/impute.cu")
_WEIGH_DIAGONAL = KernelFile("mixture/weigh_diagonal.cu")
_MOMENTS_DIAGONAL = KernelFile("mixture/moments_diagonal.cu")
_TABULATE_DIAGONAL = KernelFile("mixture/tabulate_diagonal.cu")
_WEIGH_DIAGONAL_SPLIT = KernelFile("mixture/weigh_diagonal_split.cu")
_MOMENTS_DIAGONAL_SPLIT = KernelFile("mixture/moments_diagonal_split.cu")

# The constants of gaussian/tile.cuh and mixture/gaps.cuh.
_TILE_THREADS, _TILE_ROWS, _PANEL, _GAP_ROWS = 128, 256, 8, 64
# The blocks of one launch share this much memory for their partial sums, and for their workspaces.
_BLOCKS_BYTES = 2**28


def suits_tensor_cores(layout: Layout) -> bool:
    """Below these sizes most of a tile is padding; above, a component outgrows a warp."""
    if layout.diagonal:
        return layout.n_components >= 24 and layout.n_dims >= 12
    return 4 <= layout.n_dims <= 64


def member_bytes(layout: Layout) -> int:
    """For its partial sums and its tabulated components."""
    return 32 * math.prod(layout.sums_shape) + 16 * (layout.n_components + 32) * (
        layout.n_dims + 16
    )


class Work(NamedTuple):
    """A group of members, and the table for their windows."""

    rows: Rows
    group: Group
    layout: Layout
    parameters: Array
    table: Array  # (B, K + 2, width)

    @property
    def count(self) -> int:
        return self.table.shape[0]

    @property
    def width(self) -> int:
        return self.table.shape[2]

    @property
    def real(self) -> np.dtype:
        return self.table.dtype

    def run(self, launches: Sequence["Launch"]) -> None:
        for first in range(0, self.group.longest, self.width):
            for launch in launches:
                launch(first)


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
        plan = by_value(*work.layout.fields, first, work.width, self.groups, self.splits)
        self.kernel(
            self.blocks or work.count * self.groups * self.splits,
            self.threads,
            *(*self.before, work.group.table, work.parameters, work.table, plan, *self.after),
            shared_bytes=self.shared_bytes,
        )


class _Density:
    def __init__(self, work: Work) -> None:
        self.work, self.x = work, work.rows.x
        self.n_components, self.n_dims = work.layout[:2]

    def tabulate(self) -> None:
        """Lays out the latest parameters, if the kernels need that."""

    def weighing(self) -> Launch:
        raise NotImplementedError

    def summing(self) -> tuple[Launch, Array]:
        """The launch, and the partial sums (B, splits, K, 1 + M) that it adds to."""
        raise NotImplementedError

    def _launch(
        self, kernel: Kernel, threads: int, groups: int, least_rows: int, shared_bytes: int = 0
    ) -> Launch:
        """With whole waves of blocks, each of at least `least_rows`."""
        resident = kernel.resident_blocks(threads, shared_bytes)
        splits = splits_for(resident, self.work.count * groups, self.work.width // least_rows)
        return Launch(self.work, kernel, threads, groups, splits, (self.x,), (), shared_bytes)

    def _with_partials(self, launch: Launch) -> tuple[Launch, Array]:
        count, shape = self.work.count, self.work.layout.sums_shape
        splits = max(min(launch.splits, _BLOCKS_BYTES // (8 * count * math.prod(shape))), 1)
        partials = cupy.ndarray((count, splits, *shape), np.float64)
        return launch._replace(splits=splits, after=(partials,)), partials


class _Full(_Density):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        shape = work.count, self.n_components, self.n_dims + 2, round_up(self.n_dims, _PANEL)
        self._panels = cupy.ndarray(shape, work.real)

    def tabulate(self) -> None:
        work = self.work
        _TABULATE_FULL("tabulate_full", work.real)(
            work.count * self.n_components,
            256,
            *(work.group.table, work.parameters, self._panels, by_value(*work.layout.fields)),
        )

    def weighing(self) -> Launch:
        tile_bytes = _TILE_ROWS * self.n_dims * self.work.real.itemsize
        return self._with_workspace(self._tiled(_WEIGH_FULL, "weigh_full", tile_bytes), tile_bytes)

    def summing(self) -> tuple[Launch, Array]:
        tile_bytes = _TILE_ROWS * (2 * self.n_dims + 2) * self.work.real.itemsize
        launch, partials = self._with_partials(
            self._tiled(_MOMENTS_FULL, "moments_full", tile_bytes)
        )
        return self._with_workspace(launch, tile_bytes), partials

    def _tiled(self, file: KernelFile, name: str, tile_bytes: int) -> Launch:
        spilled, work = Workspace.global_bytes(tile_bytes), self.work
        kernel = file(name, self.x.dtype, work.real, not spilled)
        resident = kernel.resident_blocks(_TILE_THREADS, 0 if spilled else tile_bytes)
        blocks = max(min(resident, 2 * _BLOCKS_BYTES // (spilled or 1)) // work.count, 1)
        # Loading a tile costs about as much as whitening it for two components.
        runs, most = (
            work.width // _TILE_ROWS,
            _BLOCKS_BYTES // (8 * math.prod(work.layout.sums_shape)),
        )
        groups = min(ceil_div(blocks, max(min(runs, most), 1)), self.n_components)
        return Launch(
            work, kernel, _TILE_THREADS, groups, max(min(blocks // groups, runs), 1), (self.x,)
        )

    def _with_workspace(self, launch: Launch, tile_bytes: int) -> Launch:
        workspace = Workspace.allocate(self.work.count * launch.groups * launch.splits, tile_bytes)
        after = *launch.after, self._panels, *workspace
        return launch._replace(after=after, shared_bytes=workspace.shared_bytes)


class _SplitFull(_Density):
    def weighing(self) -> Launch:
        return self._by_warps(_WEIGH_FULL_SPLIT("weigh_full_split", ceil_div(self.n_dims, 16)))

    def summing(self) -> tuple[Launch, Array]:
        kernel = _MOMENTS_FULL_SPLIT("moments_full_split", ceil_div(self.n_dims, 16))
        return self._with_partials(self._by_warps(kernel))

    def _by_warps(self, kernel: Kernel) -> Launch:
        groups = ceil_div(self.n_components, 8)
        return self._launch(kernel, WARP_SIZE * ceil_div(self.n_components, groups), groups, 256)


class _GappedFull(_Density):
    def weighing(self) -> Launch:
        return self.taking_turns(self.spread(_WEIGH_GAPS("weigh_gaps", self.x.dtype)))

    def summing(self) -> tuple[Launch, Array]:
        launch, partials = self._with_partials(
            self.spread(_MOMENTS_GAPS("moments_gaps", self.x.dtype))
        )
        return self.taking_turns(launch), partials

    def spread(self, kernel: Kernel, groups: int = 0) -> Launch:
        return self._launch(kernel, _GAP_ROWS, groups or self.n_components, _GAP_ROWS)

    def taking_turns(self, launch: Launch, most_missing: int = 0) -> Launch:
        most_missing = most_missing or self.work.rows.most_missing
        size = (most_missing + 1) * (self.n_dims + 1) * _GAP_ROWS
        tasks = self.work.count * launch.groups * launch.splits
        affordable = max(2 * _BLOCKS_BYTES // (8 * size), 1)
        blocks = min(tasks, launch.kernel.resident_blocks(_GAP_ROWS), affordable)
        after = *launch.after, cupy.ndarray(blocks * size, np.float64), most_missing, tasks
        return launch._replace(after=after, blocks=blocks)


def imputing(work: Work, filled: Array) -> Launch:
    gapped = _GappedFull(work)
    launch = gapped.spread(_IMPUTE("impute", filled.dtype), groups=1)._replace(after=(filled,))
    return gapped.taking_turns(launch, 1 + work.rows.most_missing * (not work.layout.diagonal))


class _Diagonal(_Density):
    def weighing(self) -> Launch:
        kernel = _WEIGH_DIAGONAL("weigh_diagonal", *self._instance())
        return self._launch(kernel, 128, ceil_div(self.n_components, 32), 128)

    def summing(self) -> tuple[Launch, Array]:
        kernel = _MOMENTS_DIAGONAL("moments_diagonal", *self._instance())
        threads = WARP_SIZE * min(ceil_div(self.n_dims, 8), 8)
        groups = ceil_div(self.n_components, 32) * ceil_div(self.n_dims, 64)
        return self._with_partials(self._launch(kernel, threads, groups, 128))

    def _instance(self) -> tuple[np.dtype, np.dtype, bool]:
        return self.x.dtype, self.work.real, self.work.group.route == Route.GAPS


class _SplitDiagonal(_Density):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        tiles, stages = 2 * ceil_div(self.n_components, 32), ceil_div(self.n_dims, 16)
        self._coefficients = cupy.ndarray((work.count, tiles, stages, 2, WARP_SIZE, 8), np.uint32)
        self._constants = cupy.ndarray((work.count, tiles, 16), np.float32)

    def tabulate(self) -> None:
        work, tiles = self.work, self._constants.shape[1]
        _TABULATE_DIAGONAL("tabulate_diagonal")(
            work.count * tiles,
            WARP_SIZE,
            *(work.group.table, work.parameters, self._coefficients, self._constants),
            *(by_value(*work.layout.fields), tiles),
        )

    def weighing(self) -> Launch:
        kernel = _WEIGH_DIAGONAL_SPLIT("weigh_diagonal_split")
        launch = self._launch(kernel, 128, ceil_div(self.n_components, 128), 128)
        return launch._replace(after=(self._coefficients, self._constants))

    def summing(self) -> tuple[Launch, Array]:
        groups = ceil_div(self.n_components, 128) * ceil_div(self.n_dims, 64)
        kernel = _MOMENTS_DIAGONAL_SPLIT("moments_diagonal_split")
        return self._with_partials(self._launch(kernel, 128, groups, 256))


def choose(work: Work) -> _Density:
    route = work.group.route
    if work.layout.diagonal:
        return _SplitDiagonal(work) if route == Route.SPLIT else _Diagonal(work)
    if route == Route.GAPS:
        return _GappedFull(work)
    return _SplitFull(work) if route == Route.SPLIT else _Full(work)
