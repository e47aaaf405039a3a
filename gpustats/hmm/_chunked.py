"""Expected counts from the chunks of a Dask array, each on whatever device is there.

A sequence that crosses an edge is in *fragments*. A first round finds each one's transfer matrix.
Their products give every fragment its entry and the message from what follows it, with which the
second round counts it like any other sequence.
"""

import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import chunks
from gpustats._runtime.arrays import Array, Shape, to_host
from gpustats._runtime.device import Device
from gpustats.hmm import _reference
from gpustats.hmm._backend import BACKENDS, Call
from gpustats.hmm._counter import Count
from gpustats.hmm._data import Sequences
from gpustats.hmm._opening import passes_for
from gpustats.hmm._passes import Passes
from gpustats.hmm._records import MOST_STATES_CUT, Borders, Counts, PathRule
from gpustats.hmm._update import counted_matrices
from gpustats.hmm.model import Model


def call_for(sequences: Sequences, device: Device, check: bool) -> Call:
    """The workers of a cluster may have GPUs though this machine has none."""
    return Call(
        BACKENDS, device if sequences.lazy is None else "cpu", check, sequences.observations
    )


def chunked(sequences: Sequences, n_states: int, is_one_model: bool) -> "ChunkedRows | None":
    """None unless the observations are Dask's."""
    if sequences.lazy is not None and not is_one_model:
        raise ValueError(
            "The sequences of a Dask array must share one model, or be cut along the same first "
            "axis as the models are."
        )
    return None if sequences.lazy is None else ChunkedRows(sequences, sequences.lazy, n_states)


def expected_counts(
    call: Call,
    sequences: Sequences,
    model: Model,
    dtype: DTypeLike | None,
    device: Device,
    check: bool,
) -> Counts:
    """One E-step, whole or in chunks, with the model's batch axes."""
    n_matrices = counted_matrices(model)
    if in_chunks := chunked(sequences, model.n_states, not model.batch_shape):
        rows = in_chunks.count(model._flat(), dtype, device, check)
    else:
        passes = passes_for(call, sequences, model, dtype, table="scratch")
        rows = passes.count(n_matrices)
        passes.refuse_bad_values()
    return Counts.of(rows.reshape(*model.batch_shape, rows.shape[1]), model, n_matrices)


class _Fragment(NamedTuple):
    first_row: int
    n_steps: int
    step: int  # of its first row, in its sequence
    last: bool


class _Contents(NamedTuple):
    """Of one chunk."""

    first_row: int  # of the whole sequences, which lie between the fragments
    lengths: np.ndarray
    fragments: list[_Fragment]


class _Site(NamedTuple):
    """How a chunk is to be worked on."""

    row_shape: Shape
    rows_each: int  # in each item of the first axis
    model: Model  # a flat batch
    dtype: DTypeLike | None
    device: Device
    check: bool


class ChunkedRows:
    """The observations as one run of rows, which can be gathered from, or counted."""

    def __init__(self, sequences: Sequences, array: Any, n_states: int) -> None:
        row_shape, lengths = sequences.row_shape, sequences.arrangement.tasks()["n_steps"]
        while array.ndim > 1 + len(row_shape) and array.shape[0] == 1:
            array = array[0]
        self.shape = int(lengths.sum()), *row_shape
        self._rows_each = self.shape[0] // max(array.shape[0], 1)
        bounds = np.unique(np.r_[0, lengths.cumsum()])
        self.chunks = chunks.Chunks([array])
        edges = np.array(self.chunks.edges) * self._rows_each
        if n_states > MOST_STATES_CUT and not np.isin(edges, bounds).all():
            edges = np.unique(bounds[np.searchsorted(bounds, edges)])
            self.chunks = chunks.Chunks([array], edges.tolist())
        each = [_contents(bounds, *pair) for pair in itertools.pairwise(edges)]
        self._fragments = [own for contents in each for own in contents.fragments]
        self._with_contents = self.chunks.beside(each)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        rows = np.r_[rows] if isinstance(rows, slice) else rows
        wanted, places = np.unique(rows, return_inverse=True)
        parts = self.chunks.reduce(partial(_gather, self.shape[1:], self._rows_each, wanted))
        return np.concatenate(parts)[places.reshape(rows.shape)]

    def counter(self, dtype: DTypeLike | None, device: Device, check: bool) -> Count:
        """Only its first pass checks the observations."""
        checking = itertools.chain([check], itertools.repeat(False))
        return lambda model, _: self.count(model, dtype, device, next(checking))

    def count(
        self, model: Model, dtype: DTypeLike | None, device: Device, check: bool
    ) -> np.ndarray:
        """A row of `Counts` for each of a flat batch of models."""
        site, borders = _Site(self.shape[1:], self._rows_each, model, dtype, device, check), {}
        if self._fragments:
            matrices = np.stack(self._with_contents.reduce(partial(_transfers, site)), axis=1)
            borders = _borders(model, self._fragments, matrices)
        return self._with_contents.reduce(partial(_count, site, borders))


def _contents(bounds: np.ndarray, first: int, stop: int) -> _Contents:
    """`bounds` are the rows at which sequences start, and the end of the last."""
    low, high = np.searchsorted(bounds, first), np.searchsorted(bounds, stop, "right")
    inside, fragments = bounds[low:high], []
    if first < stop and bounds[low] > first:
        end = min(bounds[low], stop)
        fragments.append(_Fragment(first, end - first, first - bounds[low - 1], end == bounds[low]))
    if len(inside) and inside[-1] < stop:
        fragments.append(_Fragment(inside[-1], stop - inside[-1], 0, False))
    return _Contents(int(bounds[low]), np.diff(inside), fragments)


def _borders(
    model: Model, fragments: list[_Fragment], matrices: np.ndarray
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Each fragment's entries and messages, (models, S), from (models, fragments, S, S)."""
    count, total, n_states = matrices.shape[:3]
    firsts = np.flatnonzero([fragment.step == 0 for fragment in fragments])
    models = np.arange(count).repeat(len(firsts))
    lengths = np.tile(np.diff(firsts, append=total), count)
    runs = np.stack([models * total + np.tile(firsts, count), lengths, models, models], axis=1)
    entries, messages = np.empty((2, count, total, n_states))
    found = Borders(entries.reshape(-1, n_states), messages.reshape(-1, n_states), None)
    flat = matrices.reshape(-1, n_states, n_states)
    with np.errstate(all="ignore"):
        _reference.descend(
            PathRule.SUM, runs, flat, None, model.log_initial, None, None, None, found
        )
    return {own.first_row: (entries[:, i], messages[:, i]) for i, own in enumerate(fragments)}


def _as_rows(chunk: Array, row_shape: Shape) -> Array:
    return chunk.reshape(chunk.size // math.prod(row_shape), *row_shape)


def _gather(
    row_shape: Shape, rows_each: int, wanted: np.ndarray, item: int, chunk: Array
) -> list[np.ndarray]:
    rows, own = _as_rows(chunk, row_shape), wanted - item * rows_each
    return [to_host(rows[own[(own >= 0) & (own < len(rows))]])]


def _under_each(site: _Site, rows: Array, first: int, lengths: np.ndarray) -> tuple[Any, ...]:
    """Some sequences from a chunk's rows, the models and the dtype: what `Passes` takes."""
    model = site.model._reshape((len(site.model), 1))
    own = rows[first : first + lengths.sum()]
    return Sequences.under(own, lengths, model, go_on=True), model, site.dtype


def _transfers(site: _Site, item: int, chunk: Array, contents: _Contents) -> list[np.ndarray]:
    rows, start, found = _as_rows(chunk, site.row_shape), item * site.rows_each, []
    with Call(BACKENDS, site.device, False, chunk) as call:
        for first, n_steps, step, last in contents.fragments:
            passes = Passes(call, *_under_each(site, rows, first - start, np.array([n_steps])))
            found.append(passes.fragment_transfers(step, last))
    return found


def _count(
    site: _Site,
    borders: dict[int, tuple[np.ndarray, np.ndarray]],
    item: int,
    chunk: Array,
    contents: _Contents,
) -> np.ndarray:
    rows, start = _as_rows(chunk, site.row_shape), item * site.rows_each
    (first_row, lengths, fragments), n_matrices = contents, counted_matrices(site.model)
    sums = np.zeros((len(site.model), Counts.width(site.model, n_matrices)))
    with Call(BACKENDS, site.device, site.check, chunk) as call, np.errstate(all="ignore"):
        if len(lengths):
            whole = _under_each(site, rows, first_row - start, lengths)
            sums += passes_for(call, *whole, table="scratch").count(n_matrices)
        for first, n_steps, step, last in fragments:
            passes = Passes(call, *_under_each(site, rows, first - start, np.array([n_steps])))
            sums += passes.count_fragment(n_matrices, step, last, *borders[first])
        if call.needs_a_look():
            site.model.emission._screen(chunk if chunk.ndim > rows.ndim else rows)
    return sums
