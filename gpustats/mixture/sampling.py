"""Drawing rows from a mixture."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import checks, executor, pieces
from gpustats._runtime.arrays import FLOAT64, Array, working_dtype
from gpustats._runtime.batch import pickled_on_host
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.pieces import Piece, operand
from gpustats.mixture._backend import BACKENDS, Call
from gpustats.mixture.model import Model, packed


@pickled_on_host
class Draws(NamedTuple):
    x: Array
    component: Array


def sample(
    model: Model,
    n_samples: int = 1,
    *,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> Draws:
    """Independent draws from a mixture, as NumPy arrays.

    Parameters
    ----------
    model : Model
    n_samples : int
        For each member; at most 2^32.
    rng, dtype, device
        The common options; see `gpustats`. The dtype is float64 by default.

    Returns
    -------
    x : (..., n_samples, D) array
    component : (..., n_samples) int64 array
        -1 for a member whose model has failed.

    Examples
    --------
    >>> x, component = sample(Model([0.5, 0.5], [-9, 9], [1, 1], "spherical"), 100, rng=0)
    >>> x.shape, bool(((x[:, 0] > 0) == component).all())
    ((100, 1), True)
    """
    checks.require_type(model, "model", Model, "a mixture.Model")
    n_samples = checks.as_integer(n_samples, "n_samples", 0, 2**32)
    dtype, key, layout = working_dtype(dtype, model.means), key_from(rng), model._layout
    cumulative = model.weights.cumsum(axis=-1)
    operands = (
        operand(model._derive(packed).parameters, 1, FLOAT64),
        operand(cumulative / cumulative[..., -1:], 1, FLOAT64),
    )
    row_bytes = 8 + layout.n_dims * dtype.itemsize
    with Call(BACKENDS, device, False) as call:
        most_rows = executor.slice_items(call, n_samples * row_bytes, row_bytes)

        def draw(piece: Piece, parameters: Array, weights: Array) -> tuple[Array, Array]:
            def some(rows: slice) -> tuple[slice, tuple[Array, Array]]:
                return rows, call.backend.sample(
                    piece, layout, parameters, weights, rows, dtype, key
                )

            if not most_rows:
                return some(slice(0, n_samples))[1]
            return executor.gather(pieces.spans(n_samples, most_rows), some, n_samples, np, axis=1)

        draws = executor.map_members(
            call,
            draw,
            model.batch_shape,
            operands,
            scratch_bytes=8 * layout.size + 64 * min(n_samples, 256) * layout.n_dims,
            result_bytes=n_samples * row_bytes,
        )
        return Draws._make(call.give(array, model.batch_shape) for array in draws)
