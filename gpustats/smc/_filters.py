"""A batch of filters that is ready to run, in pieces, on either back end."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpustats._runtime import executor, pieces, transfers
from gpustats._runtime.arrays import Array, Shape
from gpustats._runtime.executor import Cost
from gpustats._runtime.members import Extent
from gpustats._runtime.pieces import ABSENT, Operand, Piece, operand
from gpustats.smc import _angles
from gpustats.smc._arguments import AnyModel, Series
from gpustats.smc._backend import Call
from gpustats.smc._records import BUSY, PER_MEMBER, SURELY_SHORT, Run, Settings

# (piece, settings, model, data, step ranges, particles, log weights, *further) -> a named tuple,
# or a pair of them. `_reference.advance` is one.
Primitive = Callable[..., Any]

_PARTICLES_CARRIED = 2**24  # by one piece, from each segment of steps to the next
_STEPS_AT_LEAST = 16  # of history that a piece has room for, when it finds quantiles
# A ragged piece is padded to at most four times its rows, plus this many. A GPU skips the padding.
_FREE_ROWS = {False: 2**6, True: 2**22}


class Filters:
    """`cloud` is the particles and log weights to start from, and `first_steps` each member's t."""

    __slots__ = (
        "_operands",
        "_starts",
        "_step_ranges",
        "batch",
        "call",
        "model",
        "series",
        "settings",
    )

    def __init__(
        self,
        call: Call,
        model: AnyModel,
        series: Series,
        settings: Settings,
        batch: Shape,
        cloud: tuple[Array, Array] | None = None,
        first_steps: Any = 0,
    ) -> None:
        self.call, self.model, self.series, self.settings = call, model, series, settings
        self.batch, self._step_ranges = batch, None
        structure, dtype = settings.structure, settings.dtype
        self._operands = (
            call.derive(model, *call.backend.tables(structure, dtype)),
            operand(series.data, 2, structure.data_dtype(dtype)),
            operand(cloud[0], 2, structure.state_dtype(dtype)) if cloud else ABSENT,
            operand(cloud[1], 1, dtype) if cloud else ABSENT,
        )
        if series.lengths is None and type(first_steps) is int:
            settings.first_step = first_steps
            return
        lengths = series.data.shape[-2] if series.lengths is None else series.lengths
        columns = [np.broadcast_to(column, batch).ravel() for column in (first_steps, lengths)]
        self._step_ranges = np.stack(columns, axis=1, dtype=np.int64)
        if series.lengths is not None:
            self._starts = Extent.ragged(series.lengths).locate(batch)[0]

    @property
    def step_ranges(self) -> np.ndarray:
        """For each member, the number of its first step and how many it takes."""
        common = self.settings.first_step, self.series.data.shape[-2]
        return (
            np.tile(common, (math.prod(self.batch), 1))
            if self._step_ranges is None
            else self._step_ranges
        )

    def run(self, levels: np.ndarray | None = None) -> Run:
        call, settings, (n_steps, width) = self.call, self.settings, self.series.data.shape[-2:]
        large = n_steps * max(settings.n_members * settings.n_particles, 2**12) > SURELY_SHORT
        if levels is None and not large and not settings.keep_history:
            return self.map(call.backend.advance)
        n_steps = (
            n_steps if self.series.lengths is None else int(self.step_ranges[:, 1].max(initial=0))
        )
        budget = executor.slice_bytes(call, 2 * n_steps * (self._step_result_bytes() + 8 * width))
        room = 0 if levels is None else _STEPS_AT_LEAST * settings.history_bytes
        advance = functools.partial(self.advance, levels=levels, budget=budget)
        return self.map(advance, member_bytes=room, upload=not budget)

    def _step_result_bytes(self) -> int:
        settings = self.settings
        moments = 16 * (settings.structure.state_size + 1) * settings.keep_steps
        return moments + settings.history_bytes * settings.keep_history

    def map(
        self,
        primitive: Primitive,
        *further: Operand,
        member_bytes: int = 0,
        step_bytes: int = 0,
        upload: bool = True,
    ) -> Any:
        """Results for each step are (members, T, ...), or in a ragged batch (rows, ...).

        Without `upload`, the primitive gets its data on the host.
        """
        call, settings, step_ranges = self.call, self.settings, self._step_ranges
        n_steps, (fixed, per_step) = (
            self.series.data.shape[-2],
            call.backend.scratch_bytes(settings),
        )
        member_bytes, step_bytes, most = member_bytes + fixed, step_bytes + per_step, 2**62
        work = settings.n_members * settings.n_particles * n_steps
        if work > SURELY_SHORT and work > call.backend.most_moves(settings):
            most = _PARTICLES_CARRIED // settings.n_particles

        def on_piece(piece: Piece, model: Any, data: Array, *rest: Any) -> Any:
            own = (
                None
                if step_ranges is None
                else step_ranges[piece.first : piece.first + piece.count]
            )
            if data is None:
                data = self._data(slice(piece.first, piece.first + piece.count))
            return primitive(piece, settings, model, data, own, *rest)

        model, data, *cloud = self._operands
        operands = model, data if upload else ABSENT, *cloud, *further

        if self.series.lengths is None:
            kept = call.streams and n_steps * self._step_result_bytes() + settings.history_bytes
            scratch = member_bytes + step_bytes * n_steps
            kept += 0 if upload else 8 * n_steps * self.series.data.shape[-1]
            return executor.map_members(
                call,
                on_piece,
                self.batch,
                operands,
                scratch_bytes=scratch,
                result_bytes=kept,
                most=most,
            )
        step_bytes += 16 * (self.series.data.shape[-1] + 2 * settings.structure.state_size + 3)
        step_bytes += settings.history_bytes * settings.keep_history
        member_bytes += settings.history_bytes * settings.keep_particles
        spans = list(self._ragged_spans(member_bytes, step_bytes, most))

        def feed(span: slice) -> tuple[slice, list[Any]]:
            return span, self._arrays(span, operands)

        parts = []
        for span, arrays in executor.fed(call, spans, feed):
            piece = Piece(span.start, span.stop - span.start, call.flag)
            lengths = self.step_ranges[span, 1:]
            held = np.flatnonzero(np.arange(lengths.max(initial=0)) < lengths)
            found = _unpadded(on_piece(piece, *arrays), held)
            spills = call.streams and len(spans) > 1
            parts.append(pieces.apply(transfers.download, found) if spills else found)
            del found  # It would stay on the card beside the next piece's.
        return pieces.concatenate(parts)

    def replay(self, member: int, i: int) -> tuple[Run, Run]:
        """One member again: its particles before step i, and after it but not resampled."""
        model, data, *cloud = self._arrays(slice(member, member + 1), self._operands)
        first = int(self.step_ranges[member, 0])
        settings = dataclasses.replace(
            self.settings, first_step=first, keep_particles=True, keep_history=False
        )
        advance, piece = self.call.backend.advance, Piece(member, 1)
        before = advance(piece, settings, model, self.call.put(data[:, :i]), None, *cloud)
        settings.first_step, settings.resample_below, settings.normalised = first + i, 0.0, True
        data = self.call.put(data[:, i : i + 1])
        return before, advance(piece, settings, model, data, None, *before[5:7])

    def _arrays(self, span: slice, operands: Sequence[Operand]) -> list[Any]:
        """What those members get of the operands, the second of which is the data."""
        call, (model, data, *rest) = self.call, operands
        own = None if data is ABSENT else call.put(self._data(span), data.dtype)
        first, *others = (
            executor.members(call, source, self.batch, span) for source in (model, *rest)
        )
        return [first, own, *others]

    def _data(self, span: slice) -> Array:
        """Those members' data, where it is. Ragged data is padded with copies of other rows."""
        data = self._operands[1]
        if self.series.lengths is None:
            return pieces.members(data, self.batch, span)
        steps = np.arange(self.step_ranges[span, 1].max(initial=0))
        return data.values[0][
            np.minimum(self._starts[span, None] + steps, data.values.shape[1] - 1)
        ]

    def _ragged_spans(self, member_bytes: int, step_bytes: int, most: int) -> Iterator[slice]:
        lengths, start, call = self.step_ranges[:, 1], 0, self.call
        needed = member_bytes * len(lengths) + step_bytes * int(lengths.sum())
        padded_bytes = needed + step_bytes * int(lengths.max(initial=0) * len(lengths))
        budget = executor.slice_bytes(call, needed) or executor.piece_bytes(call, padded_bytes)
        most = max(min(executor.capacity(call, len(lengths), Cost(member_bytes)), most), 1)
        while True:
            window = lengths[start : start + most]
            counts = np.arange(1.0, len(window) + 1)
            padded = counts * np.maximum.accumulate(window)
            fits = padded <= 4 * window.cumsum() + _FREE_ROWS[self.call.on_gpu]
            fits &= counts * member_bytes + padded * step_bytes <= budget
            stop = start + int(np.flatnonzero(fits).max(initial=0)) + (len(window) > 0)
            yield slice(start, stop)
            if (start := stop) == len(lengths):
                return

    def advance(
        self,
        piece: Piece,
        settings: Settings,
        model: Any,
        data: Array,
        step_ranges: np.ndarray | None,
        *cloud: Array,
        levels: np.ndarray | None = None,
        budget: int = 0,
    ) -> Run:
        """The back end's, a segment of steps at a time. That keeps launches short, and lets each
        segment's history go once it has given its quantiles. With a `budget` of bytes for a
        segment's results, they move to the host."""
        call, dtype, n_steps = self.call, self._operands[1].dtype, data.shape[1]
        most = call.backend.most_moves(settings) // max(piece.count * settings.n_particles, BUSY)
        if levels is None and not budget and n_steps <= most:
            return call.backend.advance(piece, settings, model, data, step_ranges, *cloud)

        keep_history = settings.keep_history or levels is not None
        own = dataclasses.replace(settings, keep_particles=True, keep_history=keep_history)
        step_bytes = max(self._step_result_bytes(), settings.history_bytes * keep_history)
        step_bytes = (step_bytes + 8 * data.shape[2]) * max(piece.count, 1)
        room = (
            budget // step_bytes if budget else executor.capacity(call, n_steps, Cost(step_bytes))
        )
        total = None

        def segment(span: slice) -> tuple[slice, Run]:
            nonlocal cloud, total
            own.first_step, size = settings.first_step + span.start, span.stop - span.start
            times = (
                step_ranges
                if step_ranges is None
                else step_ranges + np.array([span.start, -span.start])
            )
            if times is not None:
                times[:, 1] = times[:, 1].clip(0, size)
            rows = call.put(data[:, span], dtype)
            run = call.backend.advance(piece, own, model, rows, times, *cloud)
            cloud = run.particles, run.log_weights
            total = run.log_likelihood if total is None else total + run.log_likelihood
            quantiles = None if levels is None else self._quantiles(run, levels)
            run = run._replace(
                log_likelihood=None, particles=None, log_weights=None, quantiles=quantiles
            )
            return span, run if settings.keep_history else run.without_history()

        spans = executor.paced(call, pieces.spans(n_steps, min(most, room)))
        whole = executor.gather(spans, segment, n_steps, np if budget else call.xp, axis=1)
        particles, log_weights = cloud if settings.keep_particles else (None, None)
        return whole._replace(log_likelihood=total, particles=particles, log_weights=log_weights)

    def _quantiles(self, run: Run, levels: np.ndarray) -> Array:
        if angles := self.settings.structure.angles:
            run = run._replace(
                past_particles=_angles.about_means(run.past_particles, run.mean, angles)
            )
        return self.call.backend.quantiles(run, levels)


def _unpadded(result: Any, held: np.ndarray) -> Any:
    if type(result) is tuple:
        return tuple(_unpadded(part, held) for part in result)
    return result._make(
        array
        if array is None or name in PER_MEMBER
        else array.reshape(math.prod(array.shape[:2]), *array.shape[2:])[held]
        for name, array in zip(result._fields, result, strict=True)
    )
