"""The float64 kernels for few correlated columns. kernels/mixture/narrow.cuh describes them."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import WARP_SIZE, Kernel, KernelFile, ceil_div, round_up
from gpustats._runtime.records import by_value
from gpustats.mixture._cuda.gaps import Precisions
from gpustats.mixture._cuda.launches import Density, Launch, Work
from gpustats.mixture._records import LAYOUT, NARROW_WARPS

_WEIGH = KernelFile("mixture/weigh_narrow.cu")
_MOMENTS = KernelFile("mixture/moments_narrow.cu")
_MOMENTS_WITH_GAPS = KernelFile("mixture/moments_narrow_gaps.cu")
_MARK_GAPS = KernelFile("mixture/mark_gaps.cu")
_TABULATE_TIED = KernelFile("mixture/tabulate_tied.cu")
_WEIGH_TIED = KernelFile("mixture/weigh_tied.cu")
_MOMENTS_TIED = KernelFile("mixture/moments_tied.cu")

_THREADS = NARROW_WARPS * WARP_SIZE
_MOST_OWN = 5, 2, 1, 1  # components whose moments fit in a warp's registers, by sixteens of columns


def tile_bytes(n_dims: int, gaps: bool) -> int:
    """Of one block."""
    return 8 * _THREADS * (round_up(n_dims, 16) + 4 + gaps)


def _room_for_marks(work: Work) -> tuple[Array, int]:
    n_runs = ceil_div(work.group.longest, WARP_SIZE)
    return cupy.ndarray((work.n_members, n_runs), np.uint8), n_runs


class NarrowFull(Density):
    whitens = False

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        most = NARROW_WARPS * _MOST_OWN[(self.n_dims - 1) // 16]
        self._groups = ceil_div(self.n_components, most)
        self._marks: tuple[Array | None, int] = None, 0

    def weigher(self) -> Kernel:
        return _WEIGH("weigh_narrow", self.x.dtype, self.n_dims, False)

    def summer(self) -> Kernel:
        own = ceil_div(self.n_components, self._groups * NARROW_WARPS)
        return _MOMENTS("moments_narrow", self.x.dtype, self.n_dims, own)

    def weighing(self) -> list[Launch]:
        launch = self._weighing(self.weigher(), False)
        tasks = self.work.n_members * launch.groups * launch.splits
        return [launch._replace(after=(*launch.after, None, None, 0, tasks))]

    def summing(self) -> tuple[list[Launch], Array]:
        launch = self._launch(self.summer(), _THREADS, self._groups, 256)
        launch, partials = self._with_shared_partials(launch, *self._marks)
        return [launch], partials

    def _weighing(self, kernel: Kernel, gaps: bool, at_once: int = 1) -> Launch:
        """A block takes all the components, unless there are too few rows to fill the card."""
        runs = self.work.n_members * self.work.width // _THREADS
        most = ceil_div(self.n_components, at_once)
        groups = min(ceil_div(8 * current_card().multiprocessors, runs), most)
        launch = self._launch(kernel, _THREADS, groups, _THREADS, tile_bytes(self.n_dims, gaps))
        return launch._replace(after=self._marks)


class NarrowTied(NarrowFull):
    """Only the members whose means are far apart take the kernels for full covariances."""

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._marks, self._tabulator = _room_for_marks(work), _TABULATE_TIED("tabulate_tied")
        self._table = cupy.ndarray((work.n_members, self.n_components + 1, self.n_dims + 1), float)
        self._tied_groups = ceil_div(self.n_components, 32 if self.n_dims <= 32 else 16)

    def weigher(self) -> Kernel:
        self._tied_weigher = _WEIGH_TIED("weigh_tied", self.x.dtype, self.n_dims)
        return super().weigher()

    def summer(self) -> Kernel:
        own = ceil_div(self.n_components, 8 * self._tied_groups)
        self._tied_summer = _MOMENTS_TIED("moments_tied", self.x.dtype, self.n_dims, own)
        return super().summer()

    def tabulate(self) -> None:
        work, layout = self.work, by_value(LAYOUT, *self.work.layout.fields)
        arguments = work.group.table, work.parameters, self._table, *self._marks, layout
        self._tabulator(work.n_members, WARP_SIZE * min(self.n_components, 32), *arguments)

    def weighing(self) -> list[Launch]:
        others, tied = super().weighing(), self._weighing(self._tied_weigher, False, 8)
        return [*others, tied._replace(after=(*tied.after, self._table))]

    def summing(self) -> tuple[list[Launch], Array]:
        [launch], partials = super().summing()
        tied = self._launch(self._tied_summer, _THREADS, self._tied_groups, 256)
        return [launch, tied.beside(launch, self._table)], partials


class NarrowWithGaps(NarrowFull):
    """Only the runs of rows that have gaps take the slower kernels."""

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._marks, self._is_marked = _room_for_marks(work), False
        self._precisions = Precisions(work)
        self._marker = _MARK_GAPS("mark_gaps", self.x.dtype)

    def weigher(self) -> Kernel:
        self._gapped_weigher = _WEIGH("weigh_narrow", self.x.dtype, self.n_dims, True)
        return super().weigher()

    def summer(self) -> Kernel:
        self._gapped_summer = _MOMENTS_WITH_GAPS("moments_narrow_gaps", self.x.dtype, self.n_dims)
        return super().summer()

    def tabulate(self) -> None:
        work, (marks, n_runs) = self.work, self._marks
        if not self._is_marked:
            arguments = self.x, work.group.table, marks, work.n_members, n_runs, self.n_dims
            self._marker(ceil_div(work.n_members * n_runs, 8), 8 * WARP_SIZE, *arguments)
            self._is_marked = True
        self._precisions.tabulate()

    def weighing(self) -> list[Launch]:
        return [*super().weighing(), self._filling(self._weighing(self._gapped_weigher, True))]

    def summing(self) -> tuple[list[Launch], Array]:
        """Both kernels add to the partial sums, of which there are enough for either."""
        [launch], partials = super().summing()
        groups, n_bytes = ceil_div(self.n_components, NARROW_WARPS), tile_bytes(self.n_dims, True)
        gapped = self._launch(self._gapped_summer, _THREADS, groups, 256, n_bytes)
        return [launch, self._filling(gapped.beside(launch))], partials

    def _filling(self, launch: Launch) -> Launch:
        most_missing = self.work.rows.most_missing
        size = _THREADS * most_missing * (most_missing + 3) // 2
        launch = launch._replace(after=(*launch.after, self._precisions.values))
        return self._taking_turns(launch, size, most_missing)
