"""Cutting work to fit the memory and a launch's time, and taking it through the back end.

A family says what one item costs, where an item is a member, a row, a step or a draw. The executor
cuts the items into parts, uploads each part while the one before it runs, pauses between parts so
that Ctrl-C is heard, carries any state through cuts in time, and puts the results together.
`spreading` does the same across Dask's chunks.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpustats._runtime import memory, pieces, slices, transfers
from gpustats._runtime.arrays import FLOAT64, GPU_ARRAY, Array, Shape
from gpustats._runtime.call import Call
from gpustats._runtime.device import cupy, current_card
from gpustats._runtime.launch import wait
from gpustats._runtime.pieces import Operand, Piece
from gpustats._runtime.slices import Segment

_Part = TypeVar("_Part")
_Fed = TypeVar("_Fed")
_Found = TypeVar("_Found")


class Cost(NamedTuple):
    """What one item takes."""

    scratch_bytes: int = 0  # on the back end, while its piece runs
    per_launch: int | None = None  # how many an H100 gets through in a few tenths of a second
    dtype: np.dtype = FLOAT64  # of that arithmetic


def piece_bytes(call: Call, wanted: float) -> int:
    """The scratch memory of one piece of a job that would take `wanted` bytes whole."""
    return memory.scratch_bytes(wanted) if call.on_gpu else pieces.CPU_PIECE_BYTES


def capacity(call: Call, total: int, cost: Cost) -> int:
    """How many of a job's items one piece may have. It is 0 if even one is too much."""
    n_bytes, per_launch, dtype = cost
    budget = memory.scratch_bytes(total * n_bytes) if call.on_gpu else pieces.CPU_PIECE_BYTES
    most = min(budget // (n_bytes or 1), pieces.MAX_PIECE_MEMBERS)
    if per_launch is None:
        return most
    return min(most, current_card().scaled(per_launch, dtype) if call.on_gpu else per_launch)


def cut(call: Call, total: int, cost: Cost, least: int = 1) -> list[slice]:
    """The pieces of a job. There is always one, if only an empty one."""
    return list(pieces.spans(total, max(capacity(call, total, cost), least)))


def cut_members(call: Call, n_rows: np.ndarray, cost: Cost, most_rows: int = 0) -> list[slice]:
    """The pieces of a batch whose members have those rows. If the rows are streamed, a piece has
    `most_rows` of them at most, or else one member."""
    if not most_rows or not len(n_rows):
        return cut(call, len(n_rows), cost)
    least = most_rows / max(capacity(call, len(n_rows), cost), 1)
    return slices.spans_within(n_rows.clip(min=least), most_rows)


def slice_bytes(call: Call, n_bytes: int) -> int:
    """0 if that much data and results may stay on the back end. Otherwise they are streamed from
    and to the host, in slices of this size."""
    return memory.slice_bytes(n_bytes) if call.streams else 0


def slice_items(call: Call, n_bytes: int, item_bytes: float) -> int:
    """`slice_bytes`, as a number of items."""
    budget = slice_bytes(call, n_bytes)
    return budget and max(int(budget // item_bytes), 1)


def paced(call: Call, parts: Iterable[_Part]) -> Iterator[_Part]:
    """The parts, each once the work on those before it is done. Ctrl-C cannot end a wait for the
    GPU, so a long job must wait often."""
    for number, part in enumerate(parts):
        if number and call.on_gpu:
            wait()
        yield part


def fed(call: Call, parts: Iterable[_Part], feed: Callable[[_Part], _Fed]) -> Iterator[_Fed]:
    """`paced` for parts that `feed` uploads. It runs ahead, on threads that end with the call."""
    if not call.on_gpu or (isinstance(parts, Sized) and len(parts) == 1):
        return map(feed, parts)
    return call.closing(transfers.ahead(feed, parts))


class Recursion(NamedTuple, Generic[_Fed, _Found]):
    """Work whose members carry a row of state from each segment to the next."""

    feed: Callable[[Segment], _Fed]  # uploads a segment
    opening: Callable[[Segment], np.ndarray]  # the state with which its members begin
    # From a state to any results and the next state. That may be None if no member goes on.
    advance: Callable[[Segment, _Fed, np.ndarray], tuple[_Found, Array]]


def onwards(
    call: Call, segments: list[Segment], recursion: Recursion[_Fed, _Found]
) -> Iterator[tuple[Segment, _Found, np.ndarray]]:
    """Each segment, its results, and the state of the members that go on from it."""
    state = np.empty(0)
    for segment, own in zip(segments, fed(call, segments, recursion.feed), strict=True):
        entry = state if segment.start else recursion.opening(segment)
        found, ends = recursion.advance(segment, own, entry)
        state = np.empty(0) if segment.last.all() else call.fetch(ends)[~segment.last]
        yield segment, found, state


def backwards(
    call: Call, segments: list[Segment], recursion: Recursion[_Fed, Any]
) -> Iterator[tuple[Segment, _Fed, np.ndarray, np.ndarray | None]]:
    """The segments in reverse, each uploaded, with the state at its start and that at the start of
    any segment which goes on from it. A pass `onwards` finds those, and keeps nothing else."""
    leading = [segment for segment in segments if not segment.last.all()]
    borders = [state for *_, state in onwards(call, leading, recursion)]
    following, segments = None, segments[::-1]
    for segment, own in zip(segments, fed(call, segments, recursion.feed), strict=True):
        state = borders.pop() if segment.start else recursion.opening(segment)
        yield segment, own, state, following
        following = state if segment.start else None


def put_runs(
    call: Call, rows: Array, firsts: np.ndarray, counts: np.ndarray, dtype: np.dtype
) -> tuple[Array, np.ndarray]:
    """Those runs of the rows on the back end, and where each starts there."""
    index, firsts = slices.covering(firsts, counts)
    return call.put(rows[index], dtype), firsts


def merged(merge: Callable[[_Found, _Found], _Found], results: Iterable[_Found]) -> _Found:
    """The results of one or more parts, merged in order."""
    return functools.reduce(np.errstate(all="ignore")(merge), results)


def store(result: Array, index: Any, part: Array) -> None:
    """``result[index] = part``, wherever each of them is."""
    if type(result) is GPU_ARRAY:
        result[index] = cupy.asarray(part)
    elif all(type(i) is slice for i in (index if type(index) is tuple else (index,))):
        transfers.download(part, result[index])
    else:
        result[index] = transfers.download(part)


def gather(
    parts: Iterable[_Part],
    work: Callable[[_Part], tuple[Any, Any]],
    total: int,
    xp: Any,
    axis: int = 0,
) -> Any:
    """The results of all the parts, in arrays of the module `xp` with `total` items along `axis`.

    `work` gives the places of a part's items, and its arrays: one, or any tuples of them.
    """

    def room_for(array: Array) -> Array:
        return xp.empty((*array.shape[:axis], total, *array.shape[axis + 1 :]), array.dtype)

    results = None
    for part in parts:
        places, found = work(part)
        results = pieces.apply(room_for, found) if results is None else results
        for result, array in zip(*map(pieces.arrays_of, (results, found)), strict=True):
            store(result, (*[slice(None)] * axis, places), array)
        found = array = None  # They would stay on the card beside the next part's.
    return results


def members(call: Call, source: Operand, batch_shape: Shape, span: slice) -> Any:
    """What the members in `span` get of `source`, on the back end."""
    values = pieces.members(source, batch_shape, span)
    return pieces.apply(lambda array: call.put(array, source.dtype), values)


def map_members(
    call: Call,
    primitive: Callable[..., Any],
    batch_shape: Shape,
    operands: Sequence[Operand],
    *options: Any,
    scratch_bytes: int = 0,
    result_bytes: int = 0,
    most: int = 2**62,
) -> Any:
    """`primitive(piece, *arrays, *options)` over a batch whose members are all of one size.

    The bytes are the primitive's for each member, and a piece has at `most` so many members.
    If there are several pieces, the results are where the user will get them.
    """
    total, flag = math.prod(batch_shape), call.flag
    whole = total <= capacity(call, total, Cost(scratch_bytes)) and total <= most
    for source in operands:
        if (own := source.batch_shape) and own != batch_shape and math.prod(own) != 1:
            whole = False  # Partly broadcast: each piece gathers a copy.
            scratch_bytes += pieces.member_bytes(source.values) + 32
    if call.streams:
        moved = result_bytes + sum(
            s.dtype.itemsize * s.values[:1].size
            for s in operands
            if s.dtype is not None and math.prod(s.batch_shape) != 1
        )
        if streamed := slice_items(call, total * moved, moved):
            whole, most = False, min(most, streamed)
    if whole:
        arrays = [s.values if s.dtype is None else call.put(s.values, s.dtype) for s in operands]
        return primitive(Piece(0, total, flag), *arrays, *options)

    def feed(span: slice) -> tuple[slice, list[Any]]:
        return span, [members(call, source, batch_shape, span) for source in operands]

    def work(part: tuple[slice, list[Any]]) -> tuple[slice, Any]:
        span, arrays = part
        return span, primitive(Piece(span.start, span.stop - span.start, flag), *arrays, *options)

    most = min(most, capacity(call, total, Cost(scratch_bytes + result_bytes)))
    spans = list(pieces.spans(total, most))
    if len(spans) == 1:
        return work(feed(spans[0]))[1]
    return gather(fed(call, spans, feed), work, total, call.result_xp)
