"""The primitives that draw: a sketch of the rows, and rows from a mixture."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import (
    WARP_SIZE,
    KernelFile,
    ceil_div,
    next_power_of_two,
)
from gpustats._runtime.pieces import Piece
from gpustats._runtime.records import by_value
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import LAYOUT, Group, Race, Rows

SKETCH = KernelFile("mixture/sketch.cu")
_SAMPLE = KernelFile("mixture/sample.cu")


def sketch(
    rows: Rows,
    group: Group,
    frames: Array,
    whiteners: Array | None,
    size: int,
    key: np.uint64,
    raw: bool = False,
    leaders: Array | None = None,
) -> tuple[Array, Array]:
    count, n_dims = len(group.members), rows.x.shape[1]
    points = cupy.ndarray((count, size, n_dims), rows.x.dtype)
    weights = cupy.ndarray((count, size), np.float64)
    lanes = min(next_power_of_two(max(group.longest // size, n_dims // 8)), WARP_SIZE)
    SKETCH("sketch", rows.x.dtype)(
        ceil_div(count * size * lanes, 256),
        256,
        *(rows.x, rows.weights, group.table, frames, whiteners, points, weights, leaders),
        *(count, n_dims, size, lanes, rows.first_number, key, int(raw)),
    )
    return points, weights


def race(
    rows: Rows, group: Group, frames: Array, size: int, key: np.uint64, raw: bool = False
) -> Race:
    leaders = cupy.ndarray((len(group.members), size, 2), np.float64)
    points, weights = sketch(rows, group, frames, None, size, key, raw, leaders)
    scores, importances = np.moveaxis(leaders.get(), 2, 0)
    return Race(scores, importances, points.get(), weights.get() * importances)


def sample(
    piece: Piece,
    layout: ParameterLayout,
    parameters: Array,
    cumulative: Array,
    rows: slice,
    dtype: np.dtype,
    key: np.uint64,
) -> tuple[Array, Array]:
    n_rows = rows.stop - rows.start
    x = cupy.ndarray((piece.count, n_rows, layout.n_dims), dtype)
    components = cupy.ndarray((piece.count, n_rows), np.int64)
    _SAMPLE("sample", dtype)(
        ceil_div(piece.count * n_rows, 256),
        256,
        *(parameters, cumulative, x, components, by_value(LAYOUT, *layout.fields)),
        *(piece.count, n_rows, piece.first_member, rows.start, key),
    )
    return x, components
