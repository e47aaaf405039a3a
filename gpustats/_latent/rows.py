"""The data of one call: checked, and laid out as rows that a back end can take any part of."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpustats._latent._backend import Call
from gpustats._latent.outline import Outline
from gpustats._latent.records import Table
from gpustats._latent.spans import Arrangement, Spans
from gpustats._runtime import checks, chunks, pieces, slices
from gpustats._runtime.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    Shape,
    as_array,
    as_rows,
    is_on_gpu,
    namespace,
    to_host,
)
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.members import Extent

_ROWS_AT_ONCE = 2**16  # on the host
_GATES = "weight_predictors", "transition_predictors"


class Inputs(NamedTuple):
    """As the user passed them."""

    x: ArrayLike
    lengths: Any = None
    predictors: ArrayLike | None = None
    gate_predictors: ArrayLike | None = None
    trials: ArrayLike | None = None
    offset: ArrayLike | None = None
    weights: ArrayLike | None = None
    noise: ArrayLike | None = None

    @property
    def is_plain(self) -> bool:
        """Whether they have nothing but x, its lengths and its weights."""
        return (
            self.predictors
            is self.gate_predictors
            is self.trials
            is self.offset
            is self.noise
            is None
        )

    def as_options(self, is_chain: bool) -> dict[str, Any]:
        """All but x, by the names that the public functions give them."""
        names = {
            "gate_predictors": _GATES[is_chain],
            "weights": "sample_weight",
            "noise": "point_noise",
        }
        given = [(name, value) for name, value in self._asdict().items() if value is not None]
        return {names.get(name, name): value for name, value in given if name != "x"}


class Arrays(NamedTuple):
    """The parts of a table, each (rows, columns), wherever they are."""

    parts: tuple[Array, ...]
    weights: Array | None
    widths: tuple[int, ...]  # of the trials, the offsets and the noise

    @property
    def n_columns(self) -> int:
        return sum(part.shape[1] for part in self.parts)

    def at(self, rows: Any, weight_rows: Any) -> "Arrays":
        def taken(array: Array, index: Any) -> Array:
            return array[index if type(index) is slice else namespace(array).asarray(index)]

        weights = None if self.weights is None else taken(self.weights, weight_rows)
        return Arrays(tuple(taken(part, rows) for part in self.parts), weights, self.widths)

    def on_host(self, rows: Any) -> np.ndarray:
        """(columns, rows)."""
        parts = self._replace(weights=None).at(rows, None).parts
        return np.concatenate(
            [as_array(chunks.computed(part), "A chunk").T for part in parts], dtype=float
        )

    def table(self, call: Call, outline: Outline) -> Table:
        values, first = call.xp.empty((self.n_columns, len(self.parts[0]))), 0
        for part in self.parts:
            own = call.put(part, FLOAT64) if call.on_gpu and not is_on_gpu(part) else part
            values[first : first + part.shape[1]] = (own if call.on_gpu else to_host(own)).T
            first += part.shape[1]
        is_incomplete = outline.columns[0].is_elliptical and bool(
            self.widths[2] or (values.size and math.isnan(values[: outline.n_dims].max()))
        )
        weights = None if self.weights is None else call.put(self.weights, FLOAT64)
        n_trials, n_offsets, n_noise = self.widths
        return Table(values, weights, n_trials, n_offsets, n_noise, is_incomplete)


class Rows:
    """If they `may_be_lazy`, Dask arrays are left as they are."""

    def __init__(self, inputs: Inputs, is_chain: bool, may_be_lazy: bool = False) -> None:
        self.is_chain, self.is_lazy = is_chain, may_be_lazy and hasattr(inputs.x, "__dask_graph__")
        gate = _GATES[is_chain]
        self.name, self.gate_name = "observations" if is_chain else "x", gate
        self.x = x = self._opened(inputs.x, self.name, as_rows)
        self.n_rows, self.n_dims = x.shape[-2:]
        self.given: dict[str, Array] = {self.name: x}  # each (..., N, columns)
        for name, value in ("predictors", inputs.predictors), (gate, inputs.gate_predictors):
            if value is not None:
                self._add(name, self._opened(value, name, as_rows))
        for name, value in ("trials", inputs.trials), ("offset", inputs.offset):
            if value is not None:
                self._add(name, self._for_entries(self._opened(value, name, as_array), name))
        if inputs.noise is not None:
            self._add(
                "point_noise", self._noise(self._opened(inputs.noise, "point_noise", as_array))
            )
        batch = broadcast_batches(**{name: own.shape[:-2] for name, own in self.given.items()})
        self.extent = Extent.of((*batch, *x.shape[-2:]), 1, inputs.lengths, self.name)
        self.batch_shape, self._data_shape = self.extent.batch_shape, (*batch, self.n_rows)
        self.weights: np.ndarray | None = None
        self._weights_extent = self.extent
        if inputs.weights is not None:
            self._weigh(
                to_host(as_array(inputs.weights, "sample_weight")).astype(float, copy=False)
            )
        widths = (self.width(name) or 0 for name in ("trials", "offset", "point_noise"))
        self.arrays = Arrays(tuple(map(self._flat, self.given.values())), self.weights, (*widths,))

    def width(self, name: str) -> int | None:
        return self.given[name].shape[-1] if name in self.given else None

    def spans(
        self, batch_shape: Shape, model_shape: Shape, pools: np.ndarray | None = None
    ) -> Spans:
        weights = None if self.weights is None else self._weights_extent
        members = None if pools is None else pools.astype(np.int64, copy=False).tobytes()
        return Arrangement(self.extent, weights, batch_shape, model_shape, members).spans()

    def totals(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many of each span's rows have any weight, and the sum of the weights."""
        if self.weights is None:
            return spans["n_rows"], spans["n_rows"]
        edges = np.stack(
            [spans["first_weight"], spans["first_weight"] + spans["n_rows"]], 1
        ).ravel()
        weights = np.append(self.weights, 0)
        sums = (np.add.reduceat(own, edges, dtype=float)[::2] for own in (weights > 0, weights))
        return next(sums) * (spans["n_rows"] > 0), next(sums) * (spans["n_rows"] > 0)

    def on_host(self, spans: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Some of the rows that have weight at a time: their spans, numbers and (columns, rows)."""
        for segment in slices.segments(spans["n_rows"], _ROWS_AT_ONCE):
            rows, owners = segment.among(spans["first_row"]), segment.members.repeat(segment.counts)
            kept: Any = np.s_[:]
            if self.weights is not None:
                kept = self.weights[segment.among(spans["first_weight"])] > 0
            yield owners[kept], np.r_[rows][kept], self.arrays.on_host(rows)[:, kept]

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """A table's columns by the names of the arguments."""
        edges = np.cumsum([own.shape[-1] for own in self.given.values()])[:-1]
        return dict(zip(self.given, np.split(values, edges), strict=True))

    def reject(
        self, name: str, bad: np.ndarray, rows: np.ndarray, values: np.ndarray, remedy: str
    ) -> None:
        """Raises for the first `bad` one among (columns, rows) values, by the user's own index."""
        if found := checks.first_index(np.broadcast_to(bad, values.shape).T):
            shape = self.given[name].shape
            index = np.unravel_index(rows[found[0]], self._data_shape)[1 - len(shape) :]
            index = (*np.minimum(index, np.subtract(shape[:-1], 1)), *found[1:] * (shape[-1] > 1))
            raise ValueError(f"{checks.entry(name, index)} is {values.T[found]:g}; {remedy}")

    def screen(self, spans: np.ndarray, more: Callable[..., None] | None = None) -> None:
        """Refuses values that no model can take. A row that is missing needs nothing beside it."""
        for owners, rows, values in self.on_host(spans):
            named = self.split(values)
            x = named.pop(self.name)
            self.reject(
                self.name, np.isinf(x), rows, x, "it must be finite, or NaN if it is missing."
            )
            for name, own in named.items():
                needed = ~np.isnan(x)
                if name == self.gate_name:  # No transition leads into a first row.
                    needed = (rows != spans["first_row"][owners]) | (not self.is_chain)
                elif name == "point_noise" and len(own) > len(x):
                    needed = (needed[:, None] & needed).reshape(own.shape)
                elif name == "predictors" or len(own) == 1:
                    needed = needed.any(axis=0)
                remedy = f"it must be finite. Drop that row, or make {self.name} missing there too."
                remedy = "it must be finite." if name == self.gate_name else remedy
                self.reject(name, needed & ~np.isfinite(own), rows, own, remedy)
                if name == "trials":
                    self.reject(
                        name, needed & ((own < 0) | (own % 1 > 0)), rows, own, "it must be a count."
                    )
            if more:
                more(owners, rows, x, named)

    @cached_property
    def homes(self) -> list[Array]:
        """What decides where a call runs."""
        return [] if self.is_lazy else [*self.given.values()]

    def _opened(self, value: ArrayLike, name: str, read: Callable[[Any, str], Array]) -> Array:
        lazy = chunks.as_dask(value) if self.is_lazy else None
        self.is_lazy &= lazy is not None or name != self.name
        return (
            read(value, name)
            if lazy is None
            else lazy.reshape(read(chunks.stand_in(lazy), name).shape)
        )

    def _add(self, name: str, array: Array) -> None:
        if array.shape[-2] != self.n_rows:
            raise ValueError(
                f"{name} has {array.shape[-2]} rows of {array.shape[-1]}, but {self.name} has "
                f"{self.n_rows} rows. A batch needs an axis of columns, even for one."
            )
        self.given[name] = array

    def _for_entries(self, array: Array, name: str) -> Array:
        """One number, one for each row, or one for each entry."""
        if not array.ndim:
            return namespace(array).broadcast_to(array, (self.n_rows, 1))
        if array.ndim < self.x.ndim:
            return array[..., None]
        if array.shape[-1] not in (1, self.n_dims):
            checks.require_trailing(array, name, self.x.shape[-2:], f"to match {self.name}")
        return array

    def _noise(self, array: Array) -> Array:
        shape, n = self.x.shape, self.n_dims
        array = array[:, None] if array.ndim == 1 and n == 1 else array
        is_full = array.ndim > len(shape)
        reason = "for variances, or have one more axis than x for covariance matrices"
        checks.require_trailing(array, "point_noise", (*shape[-2:], *[n] * is_full), reason)
        flat = array.reshape(-1, *array.shape[-1 - is_full :])
        for span in pieces.spans(len(flat), _ROWS_AT_ONCE):
            own = np.nan_to_num(chunks.computed(flat[span]).astype(float), posinf=0)
            if found := checks.first_index(
                _is_no_covariance(own) if is_full else (own < 0).any(axis=1)
            ):
                index = np.unravel_index(span.start + found[0], array.shape[: -1 - is_full])
                wanted = (
                    "symmetric and positive semidefinite" if is_full else "variances, not negative"
                )
                raise ValueError(
                    f"{checks.entry('point_noise', (*map(int, index),))} must be {wanted}."
                )
        return array.reshape(*array.shape[:-2], n * n) if is_full else array

    def _weigh(self, weights: np.ndarray) -> None:
        name, extent = "sample_weight", self.extent
        checks.reject(
            ~(weights >= 0) | (weights == np.inf),
            weights,
            name,
            "it must be finite and not negative.",
        )
        if self.is_chain:
            weights = self._for_rows(weights)
        checks.require_trailing(weights, name, (self.n_rows,), f"to match the rows of {self.name}")
        if extent.is_ragged and weights.ndim > 1:
            raise ValueError(f"{name} has shape {weights.shape}; with lengths it has one axis.")
        if not extent.is_ragged:
            self.batch_shape = broadcast_batches(
                **{self.name: self.batch_shape, name: weights.shape[:-1]}
            )
            self._weights_extent = Extent(weights.shape[:-1], self.n_rows)
        self.weights = np.ascontiguousarray(weights).reshape(-1)

    def _for_rows(self, weights: np.ndarray) -> np.ndarray:
        """From a weight for each sequence. Packed rows may repeat their sequence's instead."""
        if not self.extent.is_ragged:
            if weights.ndim > len(self.batch_shape) == 0:
                raise ValueError(
                    f"sample_weight has shape {weights.shape}, but there is one sequence. A weight "
                    "is for a whole sequence; make a step missing to leave it out."
                )
            return np.broadcast_to(weights[..., None], (*weights.shape, self.n_rows))
        lengths = self.extent.lengths
        if weights.shape == lengths.shape:
            return weights.repeat(lengths)
        checks.require_trailing(
            weights, "sample_weight", (self.n_rows,), "or have one for each sequence"
        )
        firsts = weights[..., (lengths.cumsum() - lengths).repeat(lengths)]
        checks.reject(
            weights != firsts, weights, "sample_weight", "its sequence began with another."
        )
        return weights

    def _flat(self, array: Array) -> Array:
        if array.shape[:-1] != self._data_shape:
            array = namespace(array).broadcast_to(array, (*self._data_shape, array.shape[-1]))
        return array.reshape(math.prod(self._data_shape), array.shape[-1])


def _is_no_covariance(matrices: np.ndarray) -> np.ndarray:
    scales = np.sqrt(abs(np.diagonal(matrices, 0, -2, -1))).clip(1e-150)
    own, tolerance = matrices / scales[:, None] / scales[..., None], checks.ROUNDING_TOLERANCE
    is_skew = (abs(own - own.mT) > tolerance).any(axis=(1, 2))
    return is_skew | (np.linalg.eigvalsh(own.clip(-2, 2))[:, 0] < -tolerance)
