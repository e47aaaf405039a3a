"""The kernels that weigh a window's rows and sum their moments, for each kind of pass."""

import math

import cupy
import numpy as np

from gpustats._runtime import memory
from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import (
    WARP_SIZE,
    Kernel,
    KernelFile,
    Workspace,
    ceil_div,
    round_up,
)
from gpustats._runtime.records import by_value
from gpustats.mixture._cuda.launches import BLOCKS_BYTES, Density, Launch, Work
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import (
    LAYOUT,
    NARROW_WARPS,
    PrecisionPath,
)

_TABULATE_FULL = KernelFile("mixture/tabulate_full.cu")
_WEIGH_FULL = KernelFile("mixture/weigh_full.cu")
_MOMENTS_FULL = KernelFile("mixture/moments_full.cu")
_WEIGH_FULL_SPLIT = KernelFile("mixture/weigh_full_split.cu")
_MOMENTS_FULL_SPLIT = KernelFile("mixture/moments_full_split.cu")
_WEIGH_FULL_EXACT = KernelFile("mixture/weigh_full_exact.cu")
_MOMENTS_FULL_EXACT = KernelFile("mixture/moments_full_exact.cu")
_TABULATE_PRECISIONS = KernelFile("mixture/tabulate_precisions.cu")
_WEIGH_NARROW = KernelFile("mixture/weigh_narrow.cu")
_MOMENTS_NARROW = KernelFile("mixture/moments_narrow.cu")
_WEIGH_GAPS = KernelFile("mixture/weigh_gaps.cu")
_MOMENTS_GAPS = KernelFile("mixture/moments_gaps.cu")
_IMPUTE = KernelFile("mixture/impute.cu")
_WEIGH_DIAGONAL = KernelFile("mixture/weigh_diagonal.cu")
_MOMENTS_DIAGONAL = KernelFile("mixture/moments_diagonal.cu")
_MOMENTS_DIAGONAL_WIDE = KernelFile("mixture/moments_diagonal_wide.cu")
_TABULATE_DIAGONAL = KernelFile("mixture/tabulate_diagonal.cu")
_WEIGH_DIAGONAL_SPLIT = KernelFile("mixture/weigh_diagonal_split.cu")
_MOMENTS_DIAGONAL_SPLIT = KernelFile("mixture/moments_diagonal_split.cu")

# The constants of gaussian/tile.cuh and mixture/gaps.cuh.
_TILE_THREADS, _TILE_ROWS, _PANEL, _GAP_ROWS = 128, 256, 8, 64
_MOST_STAGED = 64  # columns, in mixture/moments_diagonal.cu
_NARROW_THREADS = NARROW_WARPS * WARP_SIZE


def fastest_for_float32(layout: ParameterLayout) -> int:
    """Below the sizes for split operands most of a tile is padding."""
    card, (n_components, n_dims) = current_card(), layout[:2]
    if layout.diagonal:
        suits = n_components >= 24 and 12 <= n_dims <= 1024
    elif n_dims > 64:  # A component outgrows a warp's registers.
        return PrecisionPath.EXACT if card.fast_float64 else PrecisionPath.PLAIN
    else:
        suits = n_dims >= 4
    return PrecisionPath.SPLIT if suits and card.tensor_cores else PrecisionPath.PLAIN


def member_bytes(layout: ParameterLayout) -> int:
    """For its partial sums, its tabulated components, and any tiles that do not fit on chip."""
    n_components, n_dims = layout[:2]
    tiles = 0 if layout.diagonal else Workspace.global_bytes(8 * _TILE_ROWS * (2 * n_dims + 2))
    return 32 * math.prod(layout.sums_shape) + 16 * (n_components + 32) * (n_dims + 16) + tiles


class _Full(Density):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        shape = work.n_members, self.n_components, self.n_dims + 2, round_up(self.n_dims, _PANEL)
        self._panels = cupy.ndarray(shape, work.real)
        self._tabulator = _TABULATE_FULL("tabulate_full", work.real)
        self._weighing_bytes = _TILE_ROWS * self.n_dims * work.real.itemsize
        self._summing_bytes = _TILE_ROWS * (2 * self.n_dims + 2) * work.real.itemsize

    def weigher(self) -> Kernel:
        on_chip = not Workspace.global_bytes(self._weighing_bytes)
        return _WEIGH_FULL("weigh_full", self.x.dtype, self.work.real, on_chip)

    def summer(self) -> Kernel:
        on_chip = not Workspace.global_bytes(self._summing_bytes)
        return _MOMENTS_FULL("moments_full", self.x.dtype, self.work.real, on_chip)

    def tabulate(self) -> None:
        work = self.work
        arguments = (
            work.group.table,
            work.parameters,
            self._panels,
            by_value(LAYOUT, *work.layout.fields),
        )
        self._tabulator(work.n_members * self.n_components, 256, *arguments)

    def weighing(self) -> Launch:
        launch = self._tiled(self.weigher(), self._weighing_bytes)
        return self._with_workspace(launch, self._weighing_bytes)

    def summing(self) -> tuple[Launch, Array]:
        launch, partials = self._with_partials(self._tiled(self.summer(), self._summing_bytes))
        return self._with_workspace(launch, self._summing_bytes), partials

    def _tiled(self, kernel: Kernel, tile_bytes: int) -> Launch:
        """A block takes as many components as it can, since loading a tile costs about two."""
        spilled, work = Workspace.global_bytes(tile_bytes), self.work
        resident = kernel.resident_blocks(_TILE_THREADS, 0 if spilled else tile_bytes)
        blocks = max(memory.how_many(resident, spilled, 2, 4 * BLOCKS_BYTES) // work.n_members, 1)
        splits = self._affordable_splits(min(blocks, work.width // _TILE_ROWS))
        groups = min(blocks // splits, self.n_components)
        return Launch(work, kernel, _TILE_THREADS, groups, splits, (self.x,))

    def _with_workspace(self, launch: Launch, tile_bytes: int) -> Launch:
        blocks = self.work.n_members * launch.groups * launch.splits
        workspace = Workspace.allocate(blocks, tile_bytes)
        after = *launch.after, self._panels, *workspace
        return launch._replace(after=after, shared_bytes=workspace.shared_bytes)


class _SplitFull(Density):
    def weigher(self) -> Kernel:
        return _WEIGH_FULL_SPLIT("weigh_full_split", ceil_div(self.n_dims, 16))

    def summer(self) -> Kernel:
        return _MOMENTS_FULL_SPLIT("moments_full_split", ceil_div(self.n_dims, 16))

    def weighing(self) -> Launch:
        return self._by_warps(self.weigher())

    def summing(self) -> tuple[Launch, Array]:
        return self._with_partials(self._by_warps(self.summer()))

    def _by_warps(self, kernel: Kernel) -> Launch:
        groups = ceil_div(self.n_components, 8)
        return self._launch(kernel, WARP_SIZE * ceil_div(self.n_components, groups), groups, 256)


class _ExactFull(Density):
    whitens = False

    def weigher(self) -> Kernel:
        return _WEIGH_FULL_EXACT("weigh_full_exact", self.x.dtype)

    def summer(self) -> Kernel:
        return _MOMENTS_FULL_EXACT("moments_full_exact", self.x.dtype)

    def weighing(self) -> Launch:
        return self._launch(self.weigher(), 128, self.n_components, 128)

    def summing(self) -> tuple[Launch, Array]:
        across = ceil_div(self.n_dims, 32)
        groups = ceil_div(self.n_components * across * (across + 1) // 2, 4)
        return self._with_partials(self._launch(self.summer(), 128, groups, 256))


class _GappedFull(Density):
    def weigher(self) -> Kernel:
        return _WEIGH_GAPS("weigh_gaps", self.x.dtype)

    def summer(self) -> Kernel:
        return _MOMENTS_GAPS("moments_gaps", self.x.dtype)

    def weighing(self) -> Launch:
        return self.taking_turns(self.spread(self.weigher()))

    def summing(self) -> tuple[Launch, Array]:
        launch, partials = self._with_partials(self.spread(self.summer()))
        return self.taking_turns(launch), partials

    def spread(self, kernel: Kernel, groups: int = 0) -> Launch:
        return self._launch(kernel, _GAP_ROWS, groups or self.n_components, _GAP_ROWS)

    def taking_turns(self, launch: Launch, most_missing: int = 0) -> Launch:
        most_missing = most_missing or self.work.rows.most_missing
        size = (most_missing + 1) * (self.n_dims + 1) * _GAP_ROWS
        tasks = self.work.n_members * launch.groups * launch.splits
        # Past six blocks a multiprocessor, large workspaces only crowd the cache.
        cached = current_card().multiprocessors * max(2**19 // (8 * size), 6)
        wanted = min(tasks, launch.kernel.resident_blocks(_GAP_ROWS), cached)
        blocks = memory.how_many(wanted, 8 * size, 2, 2 * BLOCKS_BYTES)
        after = *launch.after, cupy.ndarray(blocks * size, np.float64), most_missing, tasks
        return launch._replace(after=after, blocks=blocks)


def _tile_bytes(n_dims: int, gaps: bool) -> int:
    """Of a block of mixture/narrow.cuh."""
    return 8 * _NARROW_THREADS * (round_up(n_dims, 16) + 4 + gaps)


class _NarrowFull(Density):
    """In float64, with or without gaps."""

    whitens = False

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._gaps = work.group.path == PrecisionPath.GAPS
        shape = work.n_members, self.n_components, self.n_dims, self.n_dims
        self._precisions = cupy.ndarray(shape, np.float64) if self._gaps else None
        self._tabulator = _TABULATE_PRECISIONS("tabulate_precisions") if self._gaps else None
        self._shared_bytes = _tile_bytes(self.n_dims, self._gaps)

    def weigher(self) -> Kernel:
        return _WEIGH_NARROW("weigh_narrow", self.x.dtype, self.n_dims, self._gaps)

    def summer(self) -> Kernel:
        return _MOMENTS_NARROW("moments_narrow", self.x.dtype, self.n_dims, self._gaps)

    def tabulate(self) -> None:
        if self._tabulator:
            work, layout = self.work, by_value(LAYOUT, *self.work.layout.fields)
            arguments = work.group.table, work.parameters, self._precisions, layout
            self._tabulator(work.n_members * self.n_components, 128, *arguments)

    def weighing(self) -> Launch:
        """A block takes all the components, unless there are too few rows to fill the card."""
        runs = self.work.n_members * self.work.width // _NARROW_THREADS
        groups = min(ceil_div(8 * current_card().multiprocessors, runs), self.n_components)
        return self._taking_turns(self._planned(self.weigher(), groups, _NARROW_THREADS))

    def summing(self) -> tuple[Launch, Array]:
        launch = self._planned(self.summer(), ceil_div(self.n_components, NARROW_WARPS), 256)
        launch, partials = self._with_partials(launch)
        return self._taking_turns(launch), partials

    def _planned(self, kernel: Kernel, groups: int, least_rows: int) -> Launch:
        return self._launch(kernel, _NARROW_THREADS, groups, least_rows, self._shared_bytes)

    def _taking_turns(self, launch: Launch) -> Launch:
        blocks = tasks = self.work.n_members * launch.groups * launch.splits
        most_missing, workspaces = self.work.rows.most_missing * self._gaps, None
        if most_missing:
            size = _NARROW_THREADS * most_missing * (most_missing + 3) // 2
            wanted = min(tasks, launch.kernel.resident_blocks(_NARROW_THREADS, self._shared_bytes))
            blocks = memory.how_many(wanted, 8 * size, 2, 2 * BLOCKS_BYTES)
            workspaces = cupy.ndarray(blocks * size, np.float64)
        after = *launch.after, self._precisions, workspaces, most_missing, tasks
        return launch._replace(after=after, blocks=blocks)


def imputing(work: Work, filled: Array) -> Launch:
    gapped = _GappedFull(work)
    launch = gapped.spread(_IMPUTE("impute", filled.dtype), groups=1)._replace(after=(filled,))
    return gapped.taking_turns(launch, 1 + work.rows.most_missing * (not work.layout.diagonal))


class _Diagonal(Density):
    def weigher(self) -> Kernel:
        return _WEIGH_DIAGONAL("weigh_diagonal", *self._instance())

    def summer(self) -> Kernel:
        if self.n_dims <= _MOST_STAGED:
            return _MOMENTS_DIAGONAL("moments_diagonal", *self._instance())
        return _MOMENTS_DIAGONAL_WIDE("moments_diagonal_wide", *self._instance())

    def weighing(self) -> Launch:
        return self._launch(self.weigher(), 128, ceil_div(self.n_components, 32), 128)

    def summing(self) -> tuple[Launch, Array]:
        threads = WARP_SIZE * min(ceil_div(self.n_dims, 8), 8)
        groups = ceil_div(self.n_components, 32)
        if self.n_dims > _MOST_STAGED:
            across = ceil_div(self.n_dims, 4 * WARP_SIZE)
            groups = ceil_div(self.n_components, 8) * across
        return self._with_partials(self._launch(self.summer(), threads, groups, 128))

    def _instance(self) -> tuple[np.dtype, np.dtype, bool]:
        return self.x.dtype, self.work.real, self.work.group.path == PrecisionPath.GAPS


class _SplitDiagonal(Density):
    _SHARES_BYTES = 4 * (4096 + 256)  # of moments_diagonal_split.cu

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        tiles, stages = 2 * ceil_div(self.n_components, 32), ceil_div(self.n_dims, 16)
        shape = work.n_members, tiles, stages, 2, WARP_SIZE, 8
        self._coefficients = cupy.ndarray(shape, np.uint32)
        self._constants = cupy.ndarray((work.n_members, tiles, 16), np.float32)
        self._tabulator = _TABULATE_DIAGONAL("tabulate_diagonal")

    def weigher(self) -> Kernel:
        return _WEIGH_DIAGONAL_SPLIT("weigh_diagonal_split")

    def summer(self) -> Kernel:
        return _MOMENTS_DIAGONAL_SPLIT("moments_diagonal_split")

    def tabulate(self) -> None:
        work, tiles = self.work, self._constants.shape[1]
        self._tabulator(
            work.n_members * tiles,
            WARP_SIZE,
            *(work.group.table, work.parameters, self._coefficients, self._constants),
            *(by_value(LAYOUT, *work.layout.fields), tiles),
        )

    def weighing(self) -> Launch:
        launch = self._launch(self.weigher(), 128, ceil_div(self.n_components, 128), 128)
        return launch._replace(after=(self._coefficients, self._constants))

    def summing(self) -> tuple[Launch, Array]:
        groups = ceil_div(self.n_components, 128) * ceil_div(self.n_dims, 64)
        launch = self._launch(self.summer(), 128, groups, 256, self._SHARES_BYTES)
        return self._with_partials(launch)


def choose(work: Work) -> Density:
    path = work.group.path
    if work.layout.diagonal:
        return _SplitDiagonal(work) if path == PrecisionPath.SPLIT else _Diagonal(work)
    card, n_dims = current_card(), work.layout.n_dims
    if path == PrecisionPath.GAPS:
        # Past 32 columns the narrow kernels spill registers, yet with gaps they are still faster.
        fits = n_dims <= 64 and _tile_bytes(n_dims, gaps=True) <= card.shared_bytes
        return _NarrowFull(work) if fits and card.tensor_cores else _GappedFull(work)
    if path == PrecisionPath.SPLIT:
        return _SplitFull(work)
    if path == PrecisionPath.EXACT and card.fast_float64:
        return _NarrowFull(work) if n_dims <= 32 else _ExactFull(work)
    return _Full(work)
