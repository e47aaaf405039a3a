"""The kernels for gaps in any number of correlated columns, and for filling them in."""

from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import Kernel, KernelFile
from gpustats.mixture._cuda.launches import Density, Launch, Work

_WEIGH_GAPS = KernelFile("mixture/weigh_gaps.cu")
_MOMENTS_GAPS = KernelFile("mixture/moments_gaps.cu")
_IMPUTE = KernelFile("mixture/impute.cu")

_GAP_ROWS = 64  # of mixture/gaps.cuh


class GappedFull(Density):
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
        # Past six blocks a multiprocessor, large workspaces only crowd the cache.
        cached = current_card().multiprocessors * max(2**19 // (8 * size), 6)
        return self._taking_turns(launch, size, most_missing, cached)


def imputing(work: Work, filled: Array) -> Launch:
    gapped = GappedFull(work)
    launch = gapped.spread(_IMPUTE("impute", filled.dtype), groups=1)._replace(after=(filled,))
    return gapped.taking_turns(launch, 1 + work.rows.most_missing * (not work.layout.diagonal))
