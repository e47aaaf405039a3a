"""Which kernels weigh a window's rows and sum their moments, for each kind of pass."""

import math

from gpustats._runtime.device import current_card
from gpustats._runtime.launch import Workspace
from gpustats.mixture._cuda import diagonal, full, gaps, narrow
from gpustats.mixture._cuda.launches import Density, Work
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import PrecisionPath

# Up to so many columns, and so many gaps in a row, a lane completes a row sooner than a warp.
_NARROW_COLUMNS, _NARROW_GAPS = 64, 16
# From so many components, sharing the work on a tied covariance beats float64's other kernels. With
# more of them, and over so many columns, it beats float32's too.
_LEAST_TIED, _LEAST_TIED_FOR_FLOAT32, _MOST_SPLIT_TIED_COLUMNS = 4, 12, 32


def _is_narrow(n_dims: int) -> bool:
    fits = narrow.tile_bytes(n_dims, gaps=True) <= current_card().shared_bytes
    return fits and n_dims <= _NARROW_COLUMNS


def _shares_work(layout: ParameterLayout, least: int) -> bool:
    suits = layout.covariance_type == "tied" and layout.n_components >= least
    return suits and current_card().fast_float64 and _is_narrow(layout.n_dims)


def fastest_for_float32(layout: ParameterLayout) -> int:
    """Below the sizes for split operands most of a tile is padding."""
    card, (n_components, n_dims) = current_card(), layout[:2]
    if layout.diagonal:
        suits = n_components >= 24 and 12 <= n_dims <= 1024
    elif n_dims > 64:  # A component outgrows a warp's registers.
        return PrecisionPath.EXACT if card.fast_float64 else PrecisionPath.PLAIN
    elif n_dims > _MOST_SPLIT_TIED_COLUMNS and _shares_work(layout, _LEAST_TIED_FOR_FLOAT32):
        return PrecisionPath.EXACT
    else:
        suits = n_dims >= 4
    return PrecisionPath.SPLIT if suits and card.tensor_cores else PrecisionPath.PLAIN


def completed_size(layout: ParameterLayout, most_missing: int) -> int:
    """The numbers that a pass with gaps keeps for each row, beside its table."""
    n_components, n_dims = layout[:2]
    is_narrow = _is_narrow(n_dims) and most_missing <= _NARROW_GAPS
    return 0 if layout.diagonal or is_narrow else n_components * (n_dims + 1)


def member_bytes(layout: ParameterLayout) -> int:
    """For its partial sums, its tabulated components, and any tiles that do not fit on chip."""
    n_components, n_dims = layout[:2]
    tiles = 0 if layout.diagonal else Workspace.global_bytes(8 * full.TILE_ROWS * (2 * n_dims + 2))
    return 32 * math.prod(layout.sums_shape) + 16 * (n_components + 32) * (n_dims + 16) + tiles


def choose(work: Work) -> Density:
    path, card, (n_components, n_dims) = work.group.path, current_card(), work.layout[:2]
    if work.layout.diagonal:
        if path == PrecisionPath.SPLIT:
            return diagonal.SplitDiagonal(work)
        suits = card.fast_float64 and path != PrecisionPath.GAPS and min(n_components, n_dims) >= 16
        return diagonal.ExpandedDiagonal(work) if suits else diagonal.Diagonal(work)
    if path == PrecisionPath.GAPS:
        return gaps.CompletedFull(work) if work.completed.size else narrow.NarrowWithGaps(work)
    if path == PrecisionPath.SPLIT:
        return full.SplitFull(work)
    if path == PrecisionPath.EXACT and _shares_work(work.layout, _LEAST_TIED):
        return narrow.NarrowTied(work)
    if path == PrecisionPath.EXACT and card.fast_float64:
        return narrow.NarrowFull(work) if n_dims <= 32 else full.ExactFull(work)
    return full.Full(work)
