"""Drawing rows from a mixture."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._latent.rows import Inputs
from gpustats._latent.rowwise import Rowwise, named_in_order
from gpustats._runtime import checks, executor, memory, philox, pieces
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike, working_dtype
from gpustats._runtime.batch import pickled_on_host
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.pieces import Piece, operand
from gpustats.mixture import _general
from gpustats.mixture._backend import BACKENDS, Call
from gpustats.mixture.general import GeneralModel
from gpustats.mixture.model import Model, packed, require_model


@pickled_on_host
class Draws(NamedTuple):
    x: Array
    component: Array


def sample(
    model: Model | GeneralModel,
    n_samples: int = 1,
    *,
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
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
    predictors, weight_predictors, trials, offset
        As in `fit`, for `n_samples` rows. A general model is drawn from on the host.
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
    n_samples = checks.as_integer(n_samples, "n_samples", 0, 2**32)
    beside = Inputs(None, None, predictors, weight_predictors, trials, offset)
    if _general.is_needed(beside, model):
        return _draw_on_host(
            model, n_samples, beside, key_from(rng), working_dtype(dtype, np.zeros(0))
        )
    model = require_model(model)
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


def _draw_on_host(
    given: Any, n_samples: int, beside: Inputs, key: np.uint64, dtype: np.dtype
) -> Draws:
    model = _general.lifted(given)
    memory.require_host(
        math.prod(model.batch_shape) * n_samples * 32 * (model.n_dims + model.n_components),
        f"A sample of {n_samples:,} rows",
    )
    rows, batch = Rowwise.to_draw(
        model, model.batch_shape, n_samples, named_in_order(beside, given)
    )
    words = philox.words_of(
        key, np.arange(math.prod(batch)), np.arange(n_samples), 0, philox.Site.COMPONENT
    )
    ends = np.exp(rows.log_gates()).cumsum(axis=1)
    classes = (ends[:, :-1] <= philox.uniform(words[..., 0]).reshape(-1, 1) * ends[:, -1:]).sum(
        axis=1
    )
    x = rows.draw(classes, key).astype(dtype).reshape(*batch, n_samples, model.n_dims)
    return Draws(x, classes.reshape(*batch, n_samples))
