"""Scoring rows under a fitted mixture."""

from numpy.typing import DTypeLike

from gpustats._core import pieces
from gpustats._core.arrays import FLOAT32, FLOAT64, Array, ArrayLike, as_rows, working_dtype
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats._core.pieces import Piece, operand
from gpustats.mixture._arguments import BACKENDS, batch_shape_of, require_valid_rows
from gpustats.mixture._records import (
    TRUSTED_GROWTH,
    Components,
    components_of,
    whitening_growth,
)
from gpustats.mixture.model import Model


def logpdf(
    x: ArrayLike,
    model: Model,
    *,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of each row.

    Parameters
    ----------
    x : (..., N, D) array
    model : Model
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., N) array

    Examples
    --------
    >>> logpdf([0.0], Model([0.5, 0.5], [-1, 1], np.ones((2, 1, 1)))).round(4)
    array([-1.4189])
    """
    return _score("log_density", x, model, dtype, device, check)


def responsibilities(
    x: ArrayLike,
    model: Model,
    *,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The probability that each row came from each component.

    Parameters
    ----------
    x : (..., N, D) array
    model : Model
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., N, K) array

    Examples
    --------
    >>> responsibilities([0.0], Model([0.2, 0.8], [-1, 1], np.ones((2, 1, 1))))
    array([[0.2, 0.8]])
    """
    return _score("responsibilities", x, model, dtype, device, check)


def predict(
    x: ArrayLike,
    model: Model,
    *,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The most probable component of each row.

    Parameters
    ----------
    x : (..., N, D) array
    model : Model
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., N) int64 array
        -1 for the rows of a member whose model has failed.

    Examples
    --------
    >>> predict([-3.0, 0.5], Model([0.5, 0.5], [-1, 1], np.ones((2, 1, 1))))
    array([0, 1])
    """
    return _score("labels", x, model, dtype, device, check)


def _score(
    wanted: str, x: ArrayLike, model: Model, dtype: DTypeLike | None, device: Device, check: bool
) -> Array:
    x = as_rows(x, "x")
    batch = batch_shape_of(x, model)
    dtype = working_dtype(dtype, x)
    arithmetic = FLOAT64 if dtype == FLOAT32 and model._derive(_defeats_float32) else dtype
    with Call(BACKENDS, device, check, x) as call:
        row_bytes, member_bytes = call.backend.scratch_bytes(model.n_components, model.n_dims)

        def over_rows(piece: Piece, x: Array, components: Components) -> Array:
            parts = [
                getattr(call.backend.score(piece, rows, components, wanted), wanted)
                for _, rows in call.row_pieces(x, piece.count * row_bytes, arithmetic)
            ]
            result = pieces.concatenate(parts, axis=1)
            return result if wanted == "labels" else result.astype(dtype, copy=False)

        operands = operand(x, 2, dtype), call.derive(model, components_of)
        scratch_bytes = x.shape[-2] * row_bytes + member_bytes
        result = call.map(over_rows, batch, operands, scratch_bytes=scratch_bytes)
        if call.needs_a_look():
            require_valid_rows(x, dtype)
        return call.give(result, batch)


def _defeats_float32(model: Model) -> bool:
    """Whether some component's columns are so nearly collinear that float32 cannot whiten them."""
    return bool((whitening_growth(model._derive(components_of)) > TRUSTED_GROWTH).any())
