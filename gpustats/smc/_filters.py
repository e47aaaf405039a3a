"""A batch of filters that is ready to run, in pieces, on either back end."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpustats._core import pieces, transfers
from gpustats._core.arrays import Array, Shape
from gpustats._core.batch import positions
from gpustats._core.call import Call
from gpustats._core.pieces import ABSENT, Operand, Piece, operand
from gpustats.smc._arguments import AnyModel, Series
from gpustats.smc._records import BUSY, PER_MEMBER, SURELY_SHORT, Run, Settings

# (piece, settings, model, data, clocks, particles, log weights, *further) -> a named tuple, or a
# pair of them. `_reference.advance` is one.
Primitive = Callable[..., Any]

_PARTICLES_CARRIED = 2**24  # by one piece, from each stretch of steps to the next
_STEPS_AT_LEAST = 16  # of history that a piece has room for, when it finds quantiles
# A ragged piece is padded to at most four times its rows, plus this many. A GPU skips the padding.
_FREE_ROWS = {False: 2**6, True: 2**22}


class Filters:
    """`cloud` is the particles and log weights to start from, and `first_steps` each member's t."""

    __slots__ = ("_clocks", "_operands", "_starts", "batch", "call", "model", "series", "settings")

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
        self.batch, self._clocks = batch, None
        form, dtype = settings.form, settings.dtype
        self._operands = (
            call.derive(model, *call.backend.tables(form, dtype)),
            operand(series.data, 2, form.data_dtype(dtype)),
            operand(cloud[0], 2, form.state_dtype(dtype)) if cloud else ABSENT,
            operand(cloud[1], 1, dtype) if cloud else ABSENT,
        )
        if series.lengths is None and type(first_steps) is int:
            settings.first_step = first_steps
            return
        lengths = series.data.shape[-2] if series.lengths is None else series.lengths
        columns = [np.broadcast_to(column, batch).ravel() for column in (first_steps, lengths)]
        self._clocks = np.stack(columns, axis=1, dtype=np.int64)
        if series.lengths is not None:
            starts = series.lengths.cumsum() - series.lengths.ravel()
            self._starts = starts[positions(series.lengths.shape, batch)]

    @property
    def clocks(self) -> np.ndarray:
        """For each member, the number of its first step and how many it takes."""
        common = self.settings.first_step, self.series.data.shape[-2]
        return np.tile(common, (math.prod(self.batch), 1)) if self._clocks is None else self._clocks

    def run(self, levels: np.ndarray | None = None) -> Run:
        call, settings, n_steps = self.call, self.settings, self.series.data.shape[-2]
        large = n_steps * max(settings.n_members * settings.n_particles, 2**16) > SURELY_SHORT
        if levels is None and not large and not settings.keep_history:
            return self.map(call.backend.advance)
        budget = call.slice_bytes(n_steps * self._step_result_bytes())
        room = 0 if levels is None else _STEPS_AT_LEAST * settings.history_bytes
        advance = functools.partial(self.advance, levels=levels, budget=budget)
        return self.map(advance, member_bytes=room)

    def _step_result_bytes(self) -> int:
        settings = self.settings
        moments = 16 * (settings.form.state_size + 1) * settings.keep_steps
        return moments + settings.history_bytes * settings.keep_history

    def map(
        self, primitive: Primitive, *further: Operand, member_bytes: int = 0, step_bytes: int = 0
    ) -> Any:
        """Results for each step are (members, T, ...), or in a ragged batch (rows, ...)."""
        call, settings, clocks = self.call, self.settings, self._clocks
        n_steps, (fixed, per_step) = (
            self.series.data.shape[-2],
            call.backend.scratch_bytes(settings),
        )
        member_bytes, step_bytes, most = member_bytes + fixed, step_bytes + per_step, 2**62
        work = settings.n_members * settings.n_particles * n_steps
        if work > SURELY_SHORT and work > call.backend.most_moves(settings):
            most = _PARTICLES_CARRIED // settings.n_particles

        def on_piece(piece: Piece, model: Any, data: Array, *rest: Any) -> Any:
            own = None if clocks is None else clocks[piece.first : piece.first + piece.count]
            return primitive(piece, settings, model, data, own, *rest)

        if self.series.lengths is None:
            kept = call.streams and n_steps * self._step_result_bytes() + settings.history_bytes
            scratch, operands = member_bytes + step_bytes * n_steps, self._operands + further
            return call.map(
                on_piece, self.batch, operands, scratch_bytes=scratch, result_bytes=kept, most=most
            )
        step_bytes += 16 * (self.series.data.shape[-1] + 2 * settings.form.state_size + 3)
        step_bytes += settings.history_bytes * settings.keep_history
        member_bytes += settings.history_bytes * settings.keep_particles
        spans = list(self._ragged_spans(member_bytes, step_bytes, most))

        def fed(span: slice) -> tuple[slice, list[Any]]:
            return span, self._arrays(span, *further)

        parts = []
        for span, arrays in call.ahead(fed, spans) if len(spans) > 1 else map(fed, spans):
            piece = Piece(span.start, span.stop - span.start, call.flag)
            held = np.flatnonzero(np.arange(arrays[1].shape[1]) < self.clocks[span, 1:])
            found = _unpadded(on_piece(piece, *arrays), held)
            spills = call.streams and len(spans) > 1
            parts.append(pieces.apply(transfers.download, found) if spills else found)
        return pieces.concatenate(parts)

    def replay(self, member: int, i: int) -> tuple[Run, Run]:
        """One member again: its particles before step i, and after it but not resampled."""
        model, data, *cloud = self._arrays(slice(member, member + 1))
        first = int(self.clocks[member, 0])
        settings = dataclasses.replace(
            self.settings, first_step=first, keep_particles=True, keep_history=False
        )
        advance, piece = self.call.backend.advance, Piece(member, 1)
        before = advance(piece, settings, model, self.call.put(data[:, :i]), None, *cloud)
        settings.first_step, settings.resample_below, settings.normalised = first + i, 0.0, True
        data = self.call.put(data[:, i : i + 1])
        return before, advance(piece, settings, model, data, None, *before[5:7])

    def _arrays(self, span: slice, *further: Operand) -> list[Any]:
        """The operands of those members. Ragged data is padded with copies of other rows."""
        call, (model, data, *rest) = self.call, (*self._operands, *further)
        if self.series.lengths is not None:
            steps = np.arange(self.clocks[span, 1].max(initial=0))
            rows = np.minimum(self._starts[span, None] + steps, data.values.shape[1] - 1)
            data = Operand(call.put(data.values[0][rows], data.dtype), ())
        return [call.members(source, self.batch, span) for source in (model, data, *rest)]

    def _ragged_spans(self, member_bytes: int, step_bytes: int, most: int) -> Iterator[slice]:
        lengths, start, call = self.clocks[:, 1], 0, self.call
        budget = pieces.GPU_PIECE_BYTES if call.on_gpu else pieces.CPU_PIECE_BYTES
        if call.streams:
            needed = member_bytes * len(lengths) + step_bytes * int(lengths.sum())
            budget = call.slice_bytes(needed) or budget
        while True:
            window = lengths[start : start + max(min(call.capacity(member_bytes), most), 1)]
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
        clocks: np.ndarray | None,
        *cloud: Array,
        levels: np.ndarray | None = None,
        budget: int = 0,
    ) -> Run:
        """The back end's, a stretch of steps at a time. That keeps launches short, and lets each
        stretch's history go once it has given its quantiles. With a `budget` of bytes for a
        stretch's results, they move to the host."""
        call, stretches, total = self.call, [], None
        most = call.backend.most_moves(settings) // max(piece.count * settings.n_particles, BUSY)
        if levels is not None:
            most = min(most, call.capacity(settings.history_bytes * piece.count))
        if budget:
            most = min(most, budget // max(self._step_result_bytes() * piece.count, 1))
        if levels is None and data.shape[1] <= most:
            return call.backend.advance(piece, settings, model, data, clocks, *cloud)

        keep_history = settings.keep_history or levels is not None
        own = dataclasses.replace(settings, keep_particles=True, keep_history=keep_history)
        for span in pieces.spans(data.shape[1], most):
            own.first_step, size = settings.first_step + span.start, span.stop - span.start
            times = clocks if clocks is None else clocks + np.array([span.start, -span.start])
            if times is not None:
                times[:, 1] = times[:, 1].clip(0, size)
            run = call.backend.advance(piece, own, model, call.put(data[:, span]), times, *cloud)
            cloud = run.particles, run.log_weights
            total = run.log_likelihood if total is None else total + run.log_likelihood
            quantiles = None if levels is None else call.backend.quantiles(run, levels)
            run = run._replace(
                log_likelihood=None, particles=None, log_weights=None, quantiles=quantiles
            )
            run = run if settings.keep_history else run.without_history()
            stretches.append(pieces.apply(transfers.download, run) if budget else run)
            call.pause()
        particles, log_weights = cloud if settings.keep_particles else (None, None)
        joined = pieces.concatenate(stretches, axis=1)
        return joined._replace(log_likelihood=total, particles=particles, log_weights=log_weights)


def _unpadded(result: Any, held: np.ndarray) -> Any:
    if type(result) is tuple:
        return tuple(_unpadded(part, held) for part in result)
    return result._make(
        array
        if array is None or name in PER_MEMBER
        else array.reshape(math.prod(array.shape[:2]), *array.shape[2:])[held]
        for name, array in zip(result._fields, result, strict=True)
    )
