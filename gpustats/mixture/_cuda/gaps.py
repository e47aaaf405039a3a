"""The kernels for gaps in any number of correlated columns, and for filling them in."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import WARP_SIZE, Kernel, KernelFile
from gpustats._runtime.records import by_value
from gpustats.mixture._cuda import full
from gpustats.mixture._cuda.launches import Density, Launch, Work
from gpustats.mixture._records import LAYOUT

_TABULATE_PRECISIONS = KernelFile("mixture/tabulate_precisions.cu")
_COMPLETE_ROWS = KernelFile("mixture/complete_rows.cu")
_MOMENTS_GAPS = KernelFile("mixture/moments_gaps.cu")
_IMPUTE = KernelFile("mixture/impute.cu")


class Precisions:
    """The inverse of each covariance, from which a row's gaps are worked out."""

    def __init__(self, work: Work) -> None:
        self._work, (n_components, n_dims) = work, work.layout[:2]
        self._kernel = _TABULATE_PRECISIONS("tabulate_precisions")
        self.values = cupy.ndarray((work.n_members, n_components, n_dims, n_dims), np.float64)

    def tabulate(self) -> Array:
        work, layout = self._work, by_value(LAYOUT, *self._work.layout.fields)
        blocks = work.n_members * work.layout.n_components
        self._kernel(blocks, 128, work.group.table, work.parameters, self.values, layout)
        return self.values


class _ByWarps(Density):
    """Launches as kernels/mixture/gaps.cuh describes them."""

    def _by_warps(self, launch: Launch, precisions: Array | None) -> Launch:
        most = 0 if precisions is None else self.work.rows.most_missing
        launch = launch._replace(after=(*launch.after, precisions))
        return self._taking_turns(launch, most * (most + 11) // 2, most)


class CompletedFull(full.ExactFull, _ByWarps):
    """Completes each row under each component, and gives that to the kernels for whole rows."""

    completed = True

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._precisions = Precisions(work)
        self._completer = _COMPLETE_ROWS("complete_rows", work.rows.x.dtype)

    @property
    def _rows(self) -> Array:
        return self.work.completed

    def summer(self) -> Kernel:
        self._gap_summer = _MOMENTS_GAPS("moments_gaps", self.x.dtype)
        return super().summer()

    def tabulate(self) -> None:
        self._precisions.tabulate()

    def preparing(self) -> list[Launch]:
        launch = self._launch(self._completer, WARP_SIZE, self.n_components, 4)
        return [self._by_warps(launch._replace(after=(self._rows,)), self._precisions.values)]

    def summing(self) -> tuple[list[Launch], Array]:
        """Both kernels add to the partial sums, of which the gaps need more to fill the card."""
        gaps = self._launch(self._gap_summer, WARP_SIZE, self.n_components, WARP_SIZE)
        gaps, partials = self._with_shared_partials(gaps)
        rows = self._patches().beside(gaps)
        return [rows, self._by_warps(gaps, self._precisions.values)], partials


class Imputer(_ByWarps):
    def filling(self, filled: Array) -> Launch:
        precisions = None if self.work.layout.diagonal else Precisions(self.work).tabulate()
        launch = self._launch(_IMPUTE("impute", filled.dtype), WARP_SIZE, 1, WARP_SIZE)
        return self._by_warps(launch._replace(after=(filled,)), precisions)
