"""The primitives that draw: a sketch of the rows, and rows from a mixture."""

import numpy as np

from gpustats._runtime import philox, pieces
from gpustats._runtime.philox import Site
from gpustats._runtime.pieces import Piece
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import Group, Race, Rows
from gpustats.mixture._reference.rows import read


def sketch(
    rows: Rows,
    group: Group,
    frames: np.ndarray,
    whiteners: np.ndarray | None,
    size: int,
    key: np.uint64,
    raw: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Standardised or `raw` points (B, size, D) and their weights; see kernels/mixture/sketch.cu.

    A row wins its race with a chance that follows its weight times its importance, and then stands
    for all in the race, discounted by its importance. Standardised, a missing entry is at the mean.
    """
    return race(rows, group, frames, size, key, raw).sketch(whiteners, rows.x.dtype)


def race(
    rows: Rows, group: Group, frames: np.ndarray, size: int, key: np.uint64, raw: bool = False
) -> Race:
    """Row n of a data set runs for place n % size."""
    count, n_dims = len(group.members), rows.x.shape[1]
    points, importances = np.zeros((count, size, n_dims)), np.ones((count, size))
    totals, best = np.zeros((count, size)), np.zeros((count, size))
    # A window has the same number of rows for every place, or else the rows that are left over.
    turns = max(pieces.CPU_PIECE_BYTES // (count * size * (32 * n_dims + 128)), 1)
    whole = group.longest // size * size
    for span in [*pieces.spans(whole, turns * size), slice(whole, group.longest)]:
        window, n = read(rows, group.members, span), min(span.stop - span.start, size)
        if not n:
            continue
        z = (window.x - frames[:, :1]) * frames[:, 1:]
        z[np.isnan(window.x) | ~(window.weights > 0)[..., None]] = 0
        importance = 1 + np.vecdot(z, z) / n_dims
        counter = window.numbers & 0xFFFFFFFF, window.numbers >> 32, Site.SKETCH
        words = philox.words_of(key, group.members["identity"], *counter)
        scores = window.weights * importance / philox.exponential(words[..., 0])
        totals[:, :n] += (window.weights * importance).reshape(count, -1, n).sum(axis=1)
        leaders = scores.reshape(count, -1, n).argmax(axis=1) * n + np.arange(n)
        members, places = np.nonzero(np.take_along_axis(scores, leaders, 1) > best[:, :n])
        for kept, new in (
            (best, scores),
            (importances, importance),
            (points, window.x if raw else z),
        ):
            kept[members, places] = new[members, leaders[members, places]]
    found = best, importances, points, totals
    return Race._make(np.roll(array, rows.first_number % size, axis=1) for array in found)


def sample(
    piece: Piece,
    layout: ParameterLayout,
    parameters: np.ndarray,
    cumulative: np.ndarray,
    rows: slice,
    dtype: np.dtype,
    key: np.uint64,
) -> tuple[np.ndarray, np.ndarray]:
    """Rows (B, N, D) and their components, given each member's cumulative weights."""
    n_rows = rows.stop - rows.start
    parts, n_dims, each = layout.split(parameters), layout.n_dims, np.arange(piece.count)[:, None]
    x, components = (
        np.empty((piece.count, n_rows, n_dims), dtype),
        np.empty((piece.count, n_rows), np.int64),
    )
    row_bytes = layout.n_components + 8 * n_dims * (8 + n_dims * (not layout.diagonal))
    for span in pieces.spans(n_rows, pieces.CPU_PIECE_BYTES // (max(piece.count, 1) * row_bytes)):
        numbers = rows.start + np.arange(span.start, span.stop)
        u = philox.uniform(philox.draw_words(key, piece, numbers, 0, Site.COMPONENT)[..., :1])
        k = (cumulative[:, None] < u).sum(axis=2)
        words = philox.draw_words(
            key, piece, numbers[:, None], np.arange(-(-n_dims // 4)), Site.NORMAL
        )
        noise = philox.normal(words).reshape(*k.shape, 4 * words.shape[2])[..., :n_dims]
        factors = parts.factors[each, k * (parts.factors.shape[1] > 1)]
        away = factors * noise if layout.diagonal else (factors @ noise[..., None])[..., 0]
        x[:, span], components[:, span] = parts.means[each, k] + away, k
    components[np.isnan(cumulative[:, 0])] = -1
    return x, components
