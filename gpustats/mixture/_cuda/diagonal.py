"""The kernels for diagonal and spherical covariances."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import WARP_SIZE, Kernel, KernelFile, ceil_div
from gpustats._runtime.records import by_value
from gpustats.mixture._cuda.launches import Density, Launch, Work
from gpustats.mixture._records import LAYOUT, PrecisionPath

_WEIGH_DIAGONAL = KernelFile("mixture/weigh_diagonal.cu")
_MOMENTS_DIAGONAL = KernelFile("mixture/moments_diagonal.cu")
_MOMENTS_DIAGONAL_WIDE = KernelFile("mixture/moments_diagonal_wide.cu")
_TABULATE_DIAGONAL = KernelFile("mixture/tabulate_diagonal.cu")
_WEIGH_DIAGONAL_SPLIT = KernelFile("mixture/weigh_diagonal_split.cu")
_MOMENTS_DIAGONAL_SPLIT = KernelFile("mixture/moments_diagonal_split.cu")
_TABULATE_EXPANSION = KernelFile("mixture/tabulate_expansion.cu")
_MOMENTS_EXPANSION = KernelFile("mixture/moments_expansion.cu")
_WEIGH_EXPANSION = KernelFile("mixture/weigh_expansion.cu")

_MOST_STAGED = 64  # columns, in mixture/moments_diagonal.cu


class Diagonal(Density):
    def weigher(self) -> Kernel:
        return _WEIGH_DIAGONAL("weigh_diagonal", *self._instance())

    def summer(self) -> Kernel:
        if self.n_dims <= _MOST_STAGED:
            return _MOMENTS_DIAGONAL("moments_diagonal", *self._instance())
        return _MOMENTS_DIAGONAL_WIDE("moments_diagonal_wide", *self._instance())

    def weighing(self) -> list[Launch]:
        return [self._launch(self.weigher(), 128, ceil_div(self.n_components, 32), 128)]

    def summing(self) -> tuple[list[Launch], Array]:
        if self.n_dims > _MOST_STAGED:
            launch, partials = self._with_shared_partials(self._sparse_summing(), None)
            return [launch], partials
        threads, groups = WARP_SIZE * ceil_div(self.n_dims, 8), ceil_div(self.n_components, 32)
        return self._with_partials(self._launch(self.summer(), threads, groups, 256))

    def _sparse_summing(self) -> Launch:
        groups = ceil_div(self.n_components, 8) * ceil_div(self.n_dims, 4 * WARP_SIZE)
        return self._launch(self.summer(), 256, groups, 256)

    def _instance(self) -> tuple[np.dtype, np.dtype, bool]:
        return self.x.dtype, self.work.real, self.work.group.path == PrecisionPath.GAPS


class ExpandedDiagonal(Diagonal):
    """Its densities are products on float64 tensor cores."""

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._groups = ceil_div(self.n_components, 32)
        self._tiles = 1 + (self.n_components > 16)
        shape = work.n_members, self._groups * self._tiles
        self._coefficients = cupy.ndarray((*shape, ceil_div(self.n_dims, 4), WARP_SIZE, 4), float)
        self._reaches = cupy.ndarray((*shape, 16), float)
        self._tabulator = _TABULATE_EXPANSION("tabulate_expansion")

    def weigher(self) -> Kernel:
        return _WEIGH_EXPANSION("weigh_expansion", self.x.dtype, self.work.real, self._tiles)

    def tabulate(self) -> None:
        work, tiles = self.work, self._reaches.shape[1]
        self._tabulator(
            work.n_members * tiles,
            256,
            *(work.group.table, work.parameters, self._coefficients, self._reaches),
            *(by_value(LAYOUT, *work.layout.fields), tiles),
        )

    def weighing(self) -> list[Launch]:
        launch = self._launch(self.weigher(), 128, self._groups, 128)
        return [launch._replace(after=(self._coefficients, self._reaches))]

    def summer(self) -> Kernel:
        if self.n_dims > _MOST_STAGED:
            self._dense = _MOMENTS_EXPANSION("moments_expansion", self.x.dtype, self.work.real)
        return super().summer()

    def summing(self) -> tuple[list[Launch], Array]:
        """Of many columns, each tile of components goes to one of two kernels."""
        if self.n_dims <= _MOST_STAGED:
            return super().summing()
        groups = ceil_div(self.n_components, 64) * ceil_div(self.n_dims, 64)
        both = self._sparse_summing(), self._launch(self._dense, 128, groups, 256)
        most = max(both, key=lambda launch: launch.splits)
        most, partials = self._with_shared_partials(most, self._reaches)
        return [launch.beside(most) for launch in both], partials


class SplitDiagonal(Density):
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

    def weighing(self) -> list[Launch]:
        launch = self._launch(self.weigher(), 128, ceil_div(self.n_components, 128), 128)
        return [launch._replace(after=(self._coefficients, self._constants))]

    def summing(self) -> tuple[list[Launch], Array]:
        groups = ceil_div(self.n_components, 128) * ceil_div(self.n_dims, 64)
        launch = self._launch(self.summer(), 128, groups, 256, self._SHARES_BYTES)
        return self._with_partials(launch)
