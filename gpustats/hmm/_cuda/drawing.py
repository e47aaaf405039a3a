"""Sequences drawn from their models."""

from typing import Any

import cupy
import numpy as np

from gpustats._runtime.arrays import Array, upload
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div
from gpustats._runtime.records import by_value
from gpustats._runtime.transfers import download
from gpustats.hmm._records import DRAWING
from gpustats.hmm._reference import drawing as on_host
from gpustats.hmm.emissions import Categorical, Poisson
from gpustats.hmm.emissions.gaussian import Gaussians
from gpustats.hmm.model import Model

_SIMULATE = KernelFile("hmm/simulate.cu")

_THREADS = 128
_MOST_RATE = 1e6  # A quantile takes about the root of its rate in steps.


def draw(
    model: Model,
    members: slice,
    steps: slice,
    before: np.ndarray | None,
    trials: np.ndarray | None,
    key: np.uint64,
) -> tuple[Array, Array]:
    shape = members.stop - members.start, steps.stop - steps.start
    fields = members.start, shape[0], steps.start, shape[1], model.n_states
    batch = by_value(DRAWING, *fields, model.batch_shape != (1,))
    taken = np.s_[max(steps.start - 1, 0) : steps.stop - 1] if model._varies else np.s_[:]
    transitions, states = np.exp(model._log_matrices[:, taken]), cupy.ndarray(shape, np.int64)
    _SIMULATE("walk")(
        ceil_div(shape[0] * WARP_SIZE, _THREADS),
        _THREADS,
        *(batch, _cumulative(model.initial), _cumulative(transitions), transitions.shape[1]),
        *(None if before is None else upload(before), states, key),
    )

    def emitted(kernel: str, own_shape: tuple[int, ...], dtype: type, *tables: Any) -> Array:
        rows = cupy.ndarray((*shape, *own_shape), dtype)
        blocks = ceil_div(states.size, _THREADS)
        _SIMULATE(kernel)(blocks, _THREADS, batch, states, *tables, rows, key)
        return rows

    match own := model.emission:
        case Categorical():
            rows = emitted(
                "draw_symbols", (), np.int64, _cumulative(own.probabilities), own.n_symbols
            )
        case Poisson() if own.rates.max() <= _MOST_RATE:
            rows = emitted("draw_counts", (own.n_dims,), np.int64, upload(own.rates), own.n_dims)
        case Gaussians():
            log_weights, means, lower, _ = own._components()
            weights = np.exp(log_weights).reshape(-1, own._n_mixed)
            tables = _cumulative(weights), upload(means), upload(lower)
            sizes = own._n_mixed, own.n_dims, int(own._layout.diagonal)
            rows = emitted("draw_gaussians", (own.n_dims,), np.float64, *tables, *sizes)
        case _:
            states = download(states)
            rows = on_host.emit(model, members, steps, states, trials, key)
    return rows, states


def _cumulative(rows: np.ndarray) -> Array:
    return upload(rows.cumsum(axis=-1))
