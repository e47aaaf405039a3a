"""The likeliest periods in each member's data, from a periodogram of its points on a fine grid."""

import numpy as np
import scipy.fft

from gpustats._runtime import pieces
from gpustats.gp._data import Data

N_PERIODS = 6
_CELLS_A_POINT, _PADDING = 16, 4
_MOST_POINTS = 2**15  # Of a longer member, the earliest are taken.
_TREND = 3  # the degree of the polynomial that is taken out for the second periodogram


def periods(data: Data, members: np.ndarray, column: int) -> np.ndarray:
    """(members, N_PERIODS) of the first output, with NaN where there is no peak.

    They are the highest peaks with and without the trend, and twice the highest, since a cycle
    with two dips shows most at half its period. `data` has rows for each member.
    """
    first, counts = (array[members] for array in data.member_rows())
    y, found = (
        data.y.reshape(len(data.x), data.n_outputs)[:, 0],
        np.full((len(members), N_PERIODS), np.nan),
    )
    for i in np.flatnonzero(counts > _MOST_POINTS):
        x = data.x[first[i] :][: counts[i], column]
        rows = first[i] + x.argpartition(_MOST_POINTS)[:_MOST_POINTS]
        found[i] = periods(data.take(rows, np.array([_MOST_POINTS])), np.array([0]), column)
    sizes = np.where(
        (counts > _TREND + 1) & (counts <= _MOST_POINTS), 2 ** np.frexp(counts - 1)[1], 0
    )
    for size in np.unique(sizes[sizes > 0]).tolist():
        chosen, member_bytes = np.flatnonzero(sizes == size), 32 * size * _CELLS_A_POINT * _PADDING
        for span in pieces.spans(len(chosen), pieces.CPU_PIECE_BYTES // member_bytes):
            own = chosen[span]
            rows = first[own, None] + np.minimum(np.arange(size), counts[own, None] - 1)
            seen = (np.arange(size) < counts[own, None]) & ~np.isnan(y[rows])
            found[own] = _periods(
                data.x[rows, column].astype(float), np.where(seen, y[rows], 0.0), seen
            )
    return found


def _periods(x: np.ndarray, y: np.ndarray, seen: np.ndarray) -> np.ndarray:
    spans, n_cells = np.ptp(x, axis=1, keepdims=True), x.shape[1] * _CELLS_A_POINT
    times = (x - x.min(axis=1, keepdims=True)) / np.where(spans > 0, spans, 1)
    # Above half a cycle for each of the closer spacings, peaks are aliases of lower ones.
    gaps = np.diff(np.sort(times, axis=1), axis=1)
    gaps = np.sort(np.where(gaps > 0, gaps, np.inf), axis=1)
    close = np.take_along_axis(gaps, np.isfinite(gaps).sum(axis=1, keepdims=True) // 6, 1)
    cycles = np.arange(n_cells * _PADDING // 4) / _PADDING
    wanted = (cycles >= 1) & (cycles <= 0.5 / close)
    cells = np.rint(times * n_cells).astype(int) + (n_cells + 1) * np.arange(len(x))[:, None]

    def peaks(degree: int, count: int) -> np.ndarray:
        basis = np.polynomial.legendre.legvander(2 * times - 1, degree) * seen[..., None]
        trend = basis @ (np.linalg.pinv(basis.mT @ basis) @ (basis.mT @ y[..., None]))
        grid = np.bincount(cells.ravel(), (y - trend[..., 0]).ravel(), len(x) * (n_cells + 1))
        spectrum = scipy.fft.rfft(grid.reshape(len(x), -1), n_cells * _PADDING)
        heights = abs(spectrum[:, : len(cycles) + 1])
        before, here, after = heights[:, :-2], heights[:, 1:-1], heights[:, 2:]
        scores = np.where((here > before) & (here >= after) & wanted[:, 1:], here, 0)
        top = np.argpartition(-scores, range(count), axis=1)[:, :count]
        a, b, c, score = (np.take_along_axis(h, top, 1) for h in (before, here, after, scores))
        summit = 1 + top + (a - c) / (2 * (a - 2 * b + c))  # of the parabola through the three
        return np.where(score > 0, spans * _PADDING / summit, np.nan)

    plain, detrended = peaks(0, 2), peaks(_TREND, 3)
    return np.column_stack(
        [detrended[:, 0], plain[:, 0], 2 * detrended[:, 0], detrended[:, 1:], plain[:, 1]]
    )
