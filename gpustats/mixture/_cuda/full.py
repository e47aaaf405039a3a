"""The kernels for full and tied covariances, in rows that have no gaps."""

import cupy

from gpustats._runtime import memory
from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import WARP_SIZE, Kernel, KernelFile, Workspace, ceil_div, round_up
from gpustats._runtime.records import by_value
from gpustats.mixture._cuda.launches import BLOCKS_BYTES, Density, Launch, Work
from gpustats.mixture._records import LAYOUT

_TABULATE_FULL = KernelFile("mixture/tabulate_full.cu")
_WEIGH_FULL = KernelFile("mixture/weigh_full.cu")
_MOMENTS_FULL = KernelFile("mixture/moments_full.cu")
_WEIGH_FULL_SPLIT = KernelFile("mixture/weigh_full_split.cu")
_MOMENTS_FULL_SPLIT = KernelFile("mixture/moments_full_split.cu")
_WHITEN_MOMENTS = KernelFile("mixture/whiten_moments.cu")
_WEIGH_FULL_EXACT = KernelFile("mixture/weigh_full_exact.cu")
_MOMENTS_FULL_EXACT = KernelFile("mixture/moments_full_exact.cu")

_TILE_THREADS, TILE_ROWS, _PANEL = 128, 256, 8  # of gaussian/tile.cuh


class Full(Density):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        shape = work.n_members, self.n_components, self.n_dims + 2, round_up(self.n_dims, _PANEL)
        self._panels = cupy.ndarray(shape, work.real)
        self._tabulator = _TABULATE_FULL("tabulate_full", work.real)
        self._weighing_bytes = TILE_ROWS * self.n_dims * work.real.itemsize
        self._summing_bytes = TILE_ROWS * (2 * self.n_dims + 2) * work.real.itemsize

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

    def weighing(self) -> list[Launch]:
        launch = self._tiled(self.weigher(), self._weighing_bytes)
        return [self._with_workspace(launch, self._weighing_bytes)]

    def summing(self) -> tuple[list[Launch], Array]:
        [launch], partials = self._with_partials(self._tiled(self.summer(), self._summing_bytes))
        return [self._with_workspace(launch, self._summing_bytes)], partials

    def _tiled(self, kernel: Kernel, tile_bytes: int) -> Launch:
        """A block takes as many components as it can, since loading a tile costs about two."""
        spilled, work = Workspace.global_bytes(tile_bytes), self.work
        resident = kernel.resident_blocks(_TILE_THREADS, 0 if spilled else tile_bytes)
        blocks = max(memory.how_many(resident, spilled, 2, 4 * BLOCKS_BYTES) // work.n_members, 1)
        splits = self._affordable_splits(min(blocks, work.width // TILE_ROWS))
        groups = min(blocks // splits, self.n_components)
        return Launch(work, kernel, _TILE_THREADS, groups, splits, (self.x,))

    def _with_workspace(self, launch: Launch, tile_bytes: int) -> Launch:
        blocks = self.work.n_members * launch.groups * launch.splits
        workspace = Workspace.allocate(blocks, tile_bytes)
        after = *launch.after, self._panels, *workspace
        return launch._replace(after=after, shared_bytes=workspace.shared_bytes)


class SplitFull(Density):
    def weigher(self) -> Kernel:
        return _WEIGH_FULL_SPLIT("weigh_full_split", ceil_div(self.n_dims, 16))

    def summer(self) -> Kernel:
        _WHITEN_MOMENTS("whiten_moments")
        return _MOMENTS_FULL_SPLIT("moments_full_split", ceil_div(self.n_dims, 16))

    def weighing(self) -> list[Launch]:
        return [self._by_warps(self.weigher())]

    def summing(self) -> tuple[list[Launch], Array]:
        return self._with_partials(self._by_warps(self.summer()))

    def finish(self, sums: Array) -> None:
        work, entries = self.work, self.n_dims * (self.n_dims + 1)
        _WHITEN_MOMENTS("whiten_moments")(
            work.n_members * self.n_components,
            min(round_up(entries, WARP_SIZE), 512),
            *(work.group.table, work.parameters, sums, by_value(LAYOUT, *work.layout.fields)),
            self._warps,
            shared_bytes=8 * entries,
        )

    @property
    def _warps(self) -> int:
        return ceil_div(self.n_components, ceil_div(self.n_components, 8))

    def _by_warps(self, kernel: Kernel) -> Launch:
        return self._launch(kernel, WARP_SIZE * self._warps, ceil_div(self.n_components, 8), 256)


class ExactFull(Density):
    whitens = completed = False

    @property
    def _rows(self) -> Array:
        return self.x

    def weigher(self) -> Kernel:
        return _WEIGH_FULL_EXACT("weigh_full_exact", self._rows.dtype, self.completed)

    def summer(self) -> Kernel:
        return _MOMENTS_FULL_EXACT("moments_full_exact", self._rows.dtype, self.completed)

    def weighing(self) -> list[Launch]:
        launch = self._launch(self.weigher(), 128, self.n_components, 128)
        return [launch._replace(before=(self._rows,))]

    def summing(self) -> tuple[list[Launch], Array]:
        launch, partials = self._with_shared_partials(self._patches())
        return [launch], partials

    def _patches(self) -> Launch:
        across = ceil_div(self.n_dims, 32)
        groups = ceil_div(self.n_components * across * (across + 1) // 2, 4)
        return self._launch(self.summer(), 128, groups, 256)._replace(before=(self._rows,))
