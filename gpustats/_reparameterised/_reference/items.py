"""Between the primitives' arrays and the reference's own, which are (rows, K, D, draws) in float64.

Any of those four axes may be 1 where it is shared.
"""

import numpy as np

from gpustats._reparameterised.records import DrawPiece, Sizes
from gpustats._runtime.arrays import FLOAT64


def scratch_bytes(primitive: str, sizes: Sizes, n_draws: int) -> int:
    """The temporary memory for each item."""
    entries = sizes.n_components * sizes.n_dims
    return 96 * (entries + sizes.full * entries * sizes.n_dims // max(n_draws, 1))


def sum_axis(values: np.ndarray, dtype: np.dtype, flag: int | None) -> np.ndarray:
    """The sums over the middle one of three axes."""
    return rounded(values.sum(axis=1, dtype=FLOAT64), dtype)


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NaN stands for what overflows."""
    values = values.astype(dtype, copy=False)
    return np.where(np.isfinite(values), values, np.nan)


def from_means(mean: np.ndarray) -> np.ndarray:
    return (mean if mean.ndim == 3 else mean[:, None]).astype(FLOAT64)[..., None]


def from_items(piece: DrawPiece, values: np.ndarray) -> np.ndarray:
    """From (items or 1, [D])."""
    batch = (1, 1) if len(values) == 1 else (piece.n_draws, piece.n_rows)
    values = values.reshape(*batch, 1, values.shape[1] if values.ndim > 1 else 1)
    return np.ascontiguousarray(np.moveaxis(values, 0, -1), FLOAT64)


def to_items(piece: DrawPiece, values: np.ndarray) -> np.ndarray:
    """To (items, D or 1)."""
    values = np.broadcast_to(values[:, 0], (piece.n_rows, values.shape[2], piece.n_draws))
    return np.moveaxis(values, -1, 0).copy().reshape(piece.n_draws * piece.n_rows, values.shape[1])


def to_rows(piece: DrawPiece, gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Gradients of shape (rows or 1, K, ...), one for each row. A single Gaussian's keep K = 1."""
    return {
        name: rounded(np.broadcast_to(values, (piece.n_rows, *values.shape[1:])), piece.dtype)
        for name, values in gradients.items()
    }
