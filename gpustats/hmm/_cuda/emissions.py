"""The emissions as the structs of kernels/hmm/emissions.cuh read them."""

import functools
from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import FLOAT32, FLOAT64, Array
from gpustats._runtime.launch import instance, round_up
from gpustats.distributions._gaussian import factors
from gpustats.hmm.emissions import Categorical, Emission, Multinomial, Poisson
from gpustats.hmm.emissions.gaussian import Gaussians

# Float32 is not trusted with a whitener that magnifies its rounding by more than this.
MOST_AMPLIFICATION = 64
# Nor with log normalisers this far from their columns' means, or with means this far from 0.
MOST_NORMALISER, MOST_SHIFT = 128, 40


class Form(NamedTuple):
    """What a kernel needs. Only symbols can be listed as probabilities, or padded."""

    stored: np.dtype
    real: np.dtype
    careful: bool = False
    as_logs: bool = True
    width: int = 0


class Listing(NamedTuple):
    struct: str
    table: Array | None
    shifts: Array | None = None


@functools.singledispatch
def listing(emission: Emission, form: Form) -> Listing:
    return Listing(instance("Given", form.stored), None)


@listing.register
def _(emission: Categorical, form: Form) -> Listing:
    logs = emission.log_probabilities.reshape(-1, emission.n_states, emission.n_symbols).mT
    width = form.width or emission.n_states
    table = np.full((len(logs), emission.n_symbols + 1, width), -np.inf)
    shifts = np.zeros(table.shape[:2])
    shifts[:, :-1] = logs.max(axis=2)
    shifts[shifts == -np.inf] = 0
    table[:, :-1, : emission.n_states], table[:, -1, : emission.n_states] = logs, 0
    table -= shifts[..., None]
    table = (table if form.as_logs else np.exp(table)).astype(form.real, copy=False)
    return Listing(instance("Symbols", form.stored, form.real, width), table, shifts)


@listing.register
def _(emission: Poisson, form: Form) -> Listing:
    table = np.stack([np.log(emission.rates), emission.rates], axis=-1)
    return Listing(instance("Tallies", form.stored, emission.n_dims, False), table)


@listing.register
def _(emission: Multinomial, form: Form) -> Listing:
    table = np.stack([emission.log_probabilities, 0 * emission.probabilities], axis=-1)
    return Listing(instance("Tallies", form.stored, emission.n_symbols, True), table)


@listing.register
def _(emission: Gaussians, form: Form) -> Listing:
    (log_weights, means, lower, whiteners), n_dims = emission._components(), emission.n_dims
    diagonal = emission._layout.diagonal
    inverses = whiteners if diagonal else factors.diagonal(whiteners)
    normalisers, shifts = np.log(inverses) - factors.LOG_2PI / 2, None
    high = means.astype(form.real)
    if form.real == FLOAT32:
        shifts = normalisers.mean(axis=1)
        normalisers = normalisers - shifts[:, None]
        # A shift of NaN sends all the model's tasks to the kernels in logs.
        distrusted = abs(normalisers).sum(axis=2) > MOST_NORMALISER
        distrusted |= abs(shifts).max(axis=1)[:, None] > MOST_SHIFT
        if not diagonal:
            distrusted |= factors.amplification(whiteners, lower @ lower.mT) > MOST_AMPLIFICATION
        shifts[distrusted.any(axis=1)] = np.nan
    end = 4 + 4 * n_dims
    table = np.zeros((*log_weights.shape, end + (not diagonal) * round_up(n_dims**2, 4)), form.real)
    table[..., 0] = log_weights
    for place, values in enumerate((high, means - high, inverses, normalisers)):
        table[..., 4 + place : end : 4] = values
    if not diagonal:
        table[..., end : end + n_dims**2] = whiteners.reshape(*log_weights.shape, -1)
    gaps = form.careful and not diagonal and form.real == FLOAT64
    sizes = n_dims, emission._n_mixed, diagonal, gaps
    return Listing(instance("Gaussians", form.stored, form.real, *sizes), table, shifts)
