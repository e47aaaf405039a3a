"""A batch of data sets under a batch of models: its arguments, its pieces and its first check."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpustats._runtime import checks, executor, frames, pieces, share, slices
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike, Shape, as_array, as_rows, to_host
from gpustats._runtime.batch import broadcast_batches, positions
from gpustats._runtime.covariates import Covariates, columns_of, length_of, narrow
from gpustats._runtime.device import Device
from gpustats._runtime.executor import Cost
from gpustats._runtime.members import Extent
from gpustats._runtime.progress import Progress
from gpustats._runtime.spreading import Arguments, Work
from gpustats._runtime.tabular import Roles, Translation
from gpustats.infer._backend import BACKENDS, Call
from gpustats.infer._density import Density
from gpustats.infer._outline import Outline
from gpustats.infer._records import Rows, Survey
from gpustats.infer.model import Model

Places = slice | np.ndarray  # of some members, in the flattened batch

_SHORT, _RATIO = 32, 8  # Ragged members go together up to this length, and then within this ratio.
# On a CPU, a step of many members costs little more than one of a few, and a piece takes as many
# steps as its slowest. So one is as large as this many of the usual size.
_CPU_PIECES = 16


def outline_of(model: Any) -> Outline:
    """Of a model, or of a result that holds one."""
    model = getattr(model, "model", model)
    checks.require_type(model, "model", Model, "an infer.Model")
    return model._outline


def work_of(arguments: Arguments) -> Work:
    """How a call is spread over the chunks of its batch."""
    outline = outline_of(arguments["model"])
    covariates = {name: "N" + "V" * len(own) for name, own in outline.covariates.items()}
    return Work({"y": "N" + "E" * len(outline.row_shape), "weights": "N", "covariates": covariates})


def _by_name(call: Translation) -> None:
    outline = outline_of(call.arguments["model"])
    narrow(call.arguments, outline.covariates)
    # The columns of a vector go by name too. Labels keep them as "covariate.column".
    known, given = call.labels.predictors or (), call.arguments["covariates"]
    for name in (name for name, shape in outline.covariates.items() if shape and given):
        wanted = tuple(own.partition(".")[2] for own in known if own.startswith(f"{name}."))
        given[name] = frames.in_order(given[name], wanted or None, f"covariates[{name!r}]")
        if not wanted and not frames.is_series(given[name]):
            known += tuple(f"{name}.{own}" for own in frames.names_of(given[name]) or ())
    call.remember(predictors=known or None)


ROWS = Roles("y", ("covariates", "weights"), after_columns=_by_name)


@dataclass(frozen=True, eq=False)
class Batch:
    """`arrays` are the covariates, the observations and the weights, each (..., N, its entries)."""

    outline: Outline
    arrays: tuple[Array | None, ...]
    values: Array  # (..., K)
    extent: Extent
    shape: Shape

    @classmethod
    def of(
        cls,
        y: ArrayLike | None,
        model: Model,
        weights: ArrayLike | None,
        lengths: ArrayLike | None,
        covariates: Covariates,
        n_rows: int | None = None,
    ) -> "Batch":
        """Without y, the rows are as many as the covariates have, or `lengths`, or `n_rows`."""
        checks.require_type(model, "model", Model, "an infer.Model, such as a fit's .model")
        outline = model._outline
        if y is not None:
            y = _observations(y, outline, lengths is not None)
            n_rows = y.shape[-2]
        elif n_rows is None:
            n_rows = length_of(covariates, outline.covariates)
        if n_rows is None and lengths is None:
            raise ValueError("The model has no covariates, so pass n_rows.")
        n_rows = int(as_array(lengths, "lengths").sum()) if n_rows is None else n_rows
        named = columns_of(covariates, outline.covariates, n_rows, per="row", check=False)
        if weights is not None:
            weights = as_array(weights, "weights")
            checks.require_trailing(weights, "weights", (n_rows,), "to have one for each row")
            weights = weights[..., None]
        arrays = *named.values(), y, weights
        names = *(f"covariates[{name!r}]" for name in named), "y", "weights"
        batches = {
            n: own.shape[:-2] for n, own in zip(names, arrays, strict=True) if own is not None
        }
        extent = Extent.of((*broadcast_batches(**batches), n_rows), 0, lengths, "The data")
        shape = extent.broadcast(data=extent.batch_shape, model=model.batch_shape)
        return cls(outline, arrays, model._values, extent, shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def call(self, device: Device, check: bool = True) -> Call:
        return Call(BACKENDS, device, check, *(own for own in self.arrays if own is not None))

    def pieces(
        self, call: Call, scratch_bytes: Callable[[int], int]
    ) -> Iterator[tuple[Places, Rows]]:
        """`scratch_bytes` are those of a member with so many rows, without its data."""
        row_bytes = sum(
            8 * own.shape[-1]
            for own in self.arrays
            if own is not None and (self.extent.is_ragged or math.prod(own.shape[:-2]) > 1)
        )
        parts = []
        for members, longest, n_peers in self._classes():
            count = self.count if members is None else len(members)
            is_copied = call.result_xp is np or members is not None
            n_bytes = scratch_bytes(longest) + is_copied * row_bytes * longest
            each = Cost(n_bytes if call.on_gpu else n_bytes // _CPU_PIECES)
            for span in executor.cut(call, count, each):
                parts.append((span if members is None else members[span], longest, n_peers))
        located = self.extent.locate(self.shape) if self.extent.is_ragged else None
        return executor.fed(call, parts, lambda part: (part[0], self._rows(call, located, *part)))

    def whole(self, call: Call) -> Rows:
        located = self.extent.locate(self.shape) if self.extent.is_ragged else None
        places = slice(0, self.count) if located is None else np.arange(self.count)
        return self._rows(call, located, places, self.extent.longest, self.count)

    def collect(
        self,
        call: Call,
        scratch_bytes: Callable[[int], int],
        work: Callable[[Places, Rows], tuple[Array, ...]],
        bar: Progress,
    ) -> tuple[Array, ...]:
        """The float64 results of all the members, where the user will get them. Those of the
        pieces that Ctrl-C kept from starting are NaN."""
        results: list[Array] = []
        with bar.until_interrupted():
            for places, rows in self.pieces(call, scratch_bytes):
                found = work(places, rows)
                if rows.count == self.count:
                    results = [call.give_as_it_is(own) for own in found]
                    break
                for own in () if results else found:
                    blank = call.blank if call.result_xp is not np else _blank
                    results.append(blank((self.count, *own.shape[1:])))
                for result, own in zip(results, found, strict=True):
                    executor.store(result, places, own)
                if bar.interrupted:
                    break
        bar.require_a_result(results)
        return tuple(own.reshape(self.shape + own.shape[1:]) for own in results)

    def survey(
        self,
        call: Call,
        density: Density,
        places: Places,
        rows: Rows,
        is_bad: Callable[[np.ndarray], np.ndarray] = lambda own: ~np.isfinite(own),
    ) -> Array:
        """The totals at the model's values. It raises if one of them `is_bad`."""
        totals = call.backend.sum_rows(density.survey, rows, flag=call.flag)[:, 0]
        if call.needs_a_look():
            members = np.arange(self.count)[places][is_bad(call.fetch(totals)).any(axis=1)]
            self._explain(call, density, members, is_bad)
        return totals

    def _explain(self, call: Call, density: Density, members: np.ndarray, is_bad: Any) -> None:
        """Raises for the first of these members, unless its values are those of a failed fit."""
        every = self.outline.parameters
        values = to_host(self.values).reshape(-1, every.size)
        values = values[positions(self.values.shape[:-1], self.shape)[members]]
        if (found := checks.first_index(~np.isnan(values).any(axis=1))) is None:
            return
        member, located = int(members[found]), self.extent.locate(self.shape)
        alone = (np.arange(self.count) == member).reshape(self.shape)
        listed = _listed(every.labels, values[found])
        where = f"At the model's values{checks.for_members(alone)}, {listed}"
        own = np.array([member]) if self.extent.is_ragged else slice(member, member + 1)
        rows = self._rows(call, located, own, int(located[1][member]), 1)
        each = to_host(call.backend.map_rows(density.log_densities, rows, np.uint64(0))).ravel()
        if (index := checks.first_index(is_bad(each))) is None:
            totals = to_host(call.backend.sum_rows(density.survey, rows))[0, 0]
            what = "prior" if np.isfinite(totals[Survey.LIKELIHOOD]) else "likelihood"
            raise ValueError(f"{where}, the log {what} is not finite. Start from other values.")
        labels = [checks.entry(name, i) for name, own in self._shapes() for i in np.ndindex(own)]
        data = [to_host(own[0, index[0]]) for own in rows.arrays if own is not None]
        row = index[0] + self.extent.is_ragged * int(located[0][member])
        raise ValueError(
            f"{where}, the log density of row {checks.entry('y', (row,))[2:-1]} is {each[index]}. "
            f"That row has {_listed(labels, np.concatenate(data))}. Covariates must be finite, "
            "indices counted from 0, weights not negative, and y possible under the model. Set y "
            "to NaN to leave a row out."
        )

    def _shapes(self) -> list[tuple[str, Shape]]:
        shapes = *self.outline.covariates.items(), ("y", self.outline.row_shape), ("weight", ())
        return [pair for pair, own in zip(shapes, self.arrays, strict=True) if own is not None]

    def _classes(self) -> list[tuple[np.ndarray | None, int, int]]:
        """Members of about one length, with the longest such and their number in the batch."""
        if not self.extent.is_ragged or not self.count:
            return [(None, self.extent.longest, share.n_members(self.count))]
        lengths = self.extent.locate(self.shape)[1]
        everyone = share.all_lengths(lengths)
        edges = _SHORT * _RATIO ** np.arange(12)
        own, theirs = edges.searchsorted(lengths), edges.searchsorted(everyone)
        return [
            (np.flatnonzero(own == k), int(everyone[theirs == k].max()), int((theirs == k).sum()))
            for k in np.unique(own)
        ]

    def _rows(self, call: Call, located: Any, places: Places, longest: int, n_peers: int) -> Rows:
        values, first = pieces.operand(self.values, 1, FLOAT64), share.first_member()
        if isinstance(places, slice):
            operands = [
                own if own is None else pieces.operand(own, 2, FLOAT64) for own in self.arrays
            ]
            *arrays, chosen = (
                own and executor.members(call, own, self.shape, places)
                for own in (*operands, values)
            )
            sizes = first + places.start, places.stop - places.start, longest, n_peers
            return Rows(tuple(arrays), None, chosen, None, *sizes)
        starts, lengths = (own[places] for own in located)
        index = slices.index_of(starts, lengths)
        arrays = [
            own if own is None else call.put(own[index], FLOAT64)[None] for own in self.arrays
        ]
        spans = call.send(np.stack([lengths.cumsum() - lengths, lengths], axis=1))
        own = positions(values.batch_shape, self.shape)[places] if values.batch_shape else slice(1)
        chosen, numbers = call.put(values.values[own], FLOAT64), call.send(first + places)
        return Rows(tuple(arrays), spans, chosen, numbers, 0, len(places), longest, n_peers)


def with_free(call: Call, rows: Rows, density: Density, points: Array) -> Array:
    """The members' values, with these in place of the free ones."""
    if len(density.free) == rows.values.shape[1]:
        return points
    values = call.xp.broadcast_to(rows.values, (rows.count, rows.values.shape[1])).copy()
    values[:, call.send(np.array(density.free))] = points
    return values


def _observations(y: ArrayLike, outline: Outline, is_ragged: bool) -> Array:
    """As (..., N, E)."""
    is_frame = frames.names_of(y) is not None and not frames.is_series(y)
    if outline.row_shape:
        y = as_rows(y, "y")
        checks.require_trailing(y, "y", (y.shape[-2], outline.n_channels), "to match the model")
        return y
    y = as_array(y, "y")
    problem = f"y has shape {y.shape}, but the model gives one number for each row."
    if not y.ndim or (is_frame and y.shape[-1] > 1):
        raise ValueError(f"{problem} Pass one column, or an array whose last axis is the rows.")
    if y.ndim > 1 and y.shape[-1] == 1 and (is_frame or is_ragged):
        return y
    if y.ndim > 1 and y.shape[-1] == 1 and y.shape[-2] > 1:
        raise ValueError(
            f"{problem} For one data set, pass y[..., 0]. For members of one row each, add lengths."
        )
    return y[..., None]


def _blank(shape: Shape) -> np.ndarray:
    return np.full(shape, np.nan)


def _listed(labels: Any, values: np.ndarray) -> str:
    return ", ".join(map("{}={:g}".format, labels[:16], values)) + ", ..." * (len(labels) > 16)
