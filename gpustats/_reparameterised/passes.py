"""Running a primitive over all rows and draws, and giving its results their shapes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpustats._reparameterised._backend import BACKENDS, Call
from gpustats._reparameterised.arguments import Arrays, require_valid
from gpustats._reparameterised.layout import ArgumentLayout, Slot, lay_out
from gpustats._reparameterised.records import DrawPiece, Noise, Sizes
from gpustats._runtime import checks, executor, pieces, share
from gpustats._runtime.arrays import FLOAT64, Array, Shape, is_on_gpu, namespace, to_host
from gpustats._runtime.executor import Cost
from gpustats._runtime.probabilities import logits_for

_MOST_PRODUCTS = 10**11  # of one launch, which then takes an H100 up to some tenths of a second


def layout_of(arrays: Arrays, noise: Noise | None = None) -> ArgumentLayout:
    shapes = tuple([array.shape for array in arrays.values()])
    if noise is None:
        return lay_out(tuple(arrays), shapes, None, False)
    return lay_out(tuple(arrays), shapes, noise.n_samples, noise.stratified)


def run(
    call: Call, primitive: str, arrays: Arrays, dtype: np.dtype, unread: str = "", **options: Any
) -> Arrays:
    """The results of a primitive on the named arrays, checked and ready for the user.

    A result with the name of an argument is its gradient, and gets its shape. That is all that is
    used of the argument named by `unread`.
    """
    layout = layout_of(arrays, options.get("noise"))
    if unread:
        arrays = {name: array for name, array in arrays.items() if name != unread}
    streams = call.streams
    streamed = streams and _streamed_items(call, primitive, layout, arrays, dtype)
    results = compute(call, primitive, layout, arrays, dtype, streamed, **options)
    if call.needs_a_look():
        require_valid(arrays, dtype)
        _report_overflow(layout, results, "z" in arrays, primitive, dtype)
    if call.on_gpu and not streams:
        return results
    return {name: call.hand_over(result) for name, result in results.items()}


def _streamed_items(
    call: Call, primitive: str, layout: ArgumentLayout, arrays: Arrays, dtype: np.dtype
) -> int:
    """How many go through the card at a time; 0 if all the arguments and results fit on it."""
    n_items = layout.n_draws * layout.n_rows
    entries = sum(array.size for array in arrays.values()) * (1 + primitive.endswith("backward"))
    entries += n_items * (layout.sizes.n_dims + 3 if primitive == "sample" else 1)
    n_bytes = entries * dtype.itemsize
    return executor.slice_items(call, n_bytes, n_bytes / max(n_items, 1))


def compute(
    call: Call,
    primitive: str,
    layout: ArgumentLayout,
    arrays: Arrays,
    dtype: np.dtype,
    streamed: int = 0,
    **options: Any,
) -> Arrays:
    """`run` without the checks. The results stay on the back end, unless they are `streamed` to
    the host so many items at a time."""
    function = getattr(call.backend, primitive)
    if "logits" in arrays and arrays["logits"].dtype != dtype:
        arrays = arrays | {"logits": logits_for(dtype, arrays["logits"])}
    _, rows, n_draws, n_rows, sizes, slots, copied, summed = layout
    scratch, most = _demands(call.backend.scratch_bytes, primitive, sizes, n_draws, copied, summed)
    n_items, cost = n_draws * n_rows, Cost(scratch, most, FLOAT64 if sizes.full else dtype)
    if n_items > (executor.capacity(call, n_items, cost) or 1) or streamed:
        # A piece's own arguments and results are on the card beside those of the whole.
        scratch += 8 * (sizes.n_dims + sum(a.size for a in arrays.values()) // max(n_items, 1))
        capacity = executor.capacity(call, n_items, cost._replace(scratch_bytes=scratch))
        capacity = min(capacity, streamed or capacity) or 1
        xp = np if streamed else call.xp
        return _in_pieces(call, function, layout, arrays, dtype, capacity, xp, options)

    for name, array in arrays.items():
        options[name] = _feed(call, array, slots[name], FLOAT64 if name == "totals" else dtype)
    results = function(
        DrawPiece(share.first_member(), n_rows, 0, n_draws, sizes, dtype, call.flag), **options
    )
    for name, result in results.items():
        slot, own_dtype = slots[name], result.dtype if name == "component" else dtype
        if result.shape != slot.shape or result.dtype != own_dtype:
            results[name] = _gather(call, result, slot, rows, own_dtype).reshape(slot.shape)
    return results


@functools.lru_cache(maxsize=256)
def _demands(
    scratch_bytes: Callable[..., int],
    primitive: str,
    sizes: Sizes,
    n_draws: int,
    copied: int,
    summed: int,
) -> tuple[int, int]:
    """An item's scratch memory, and the most items of one launch on an H100."""
    scratch = scratch_bytes(primitive, sizes, n_draws) + 8 * copied
    power = 1 + sizes.full * (1 + primitive.startswith("divergence"))
    most = _MOST_PRODUCTS // (sizes.n_components * sizes.n_dims**power)
    return scratch + 8 * summed * primitive.endswith("backward"), most


def _in_pieces(
    call: Call,
    function: Any,
    layout: ArgumentLayout,
    arrays: Arrays,
    dtype: np.dtype,
    capacity: int,
    xp: Any,
    options: dict[str, Any],
) -> Arrays:
    """`xp` is the results' module."""
    slots, split = layout.slots, len(layout.draw_shape)

    def with_arguments(boxed: tuple[DrawPiece, tuple[slice, ...]]) -> tuple[Any, ...]:
        fed = {}
        for name, array in arrays.items():
            part, slot = _part(array, slots[name], boxed[1], split)
            fed[name] = _feed(call, part, slot, FLOAT64 if name == "totals" else dtype)
        return *boxed, fed

    totals: Arrays = {}
    parts = _pieces(layout, capacity, dtype, call.flag)
    for piece, box, fed in executor.fed(call, parts, with_arguments):
        rows = tuple(span.stop - span.start for span in box[split:])
        for name, result in function(piece, **fed, **options).items():
            slot = slots[name]
            is_sum = slot.padded[: len(box)] != layout.draw_shape + layout.row_shape
            if name not in totals:
                own_dtype = result.dtype if name == "component" else FLOAT64 if is_sum else dtype
                totals[name] = xp.zeros(slot.padded, own_dtype)
            part, slot = _part(totals[name], slot, box, split)
            result = _gather(call, result, slot, rows, part.dtype).reshape(part.shape)
            if is_sum:
                result = part + (call.fetch(result) if xp is np else result)
            executor.store(part, slice(None) if part.ndim else Ellipsis, result)
    for name, total in totals.items():
        if name != "component" and total.dtype != dtype:
            total = _rounded(call, total.reshape(1, 1, total.size), dtype)
        totals[name] = total.reshape(slots[name].shape)
    return totals


def _rounded(call: Call, total: Array, dtype: np.dtype) -> Array:
    if is_on_gpu(total):
        return call.backend.sum_axis(total, dtype, call.flag)
    with np.errstate(all="ignore"):
        total = BACKENDS.reference.sum_axis(total, dtype, None)
    if np.isnan(total).any():
        call.raise_flag()
    return total


def _pieces(
    layout: ArgumentLayout, capacity: int, dtype: np.dtype, flag: int | None
) -> Iterator[tuple[DrawPiece, tuple[slice, ...]]]:
    """Each piece, and its slices of the draws' and the rows' axes. Draws are cut last."""
    split, start = len(layout.row_shape), 0
    for box in pieces.boxes(layout.row_shape + layout.draw_shape, capacity):
        extent = [span.stop - span.start for span in box]
        first_row, first_draw = divmod(start, layout.n_draws)
        n_rows, n_draws = math.prod(extent[:split]), math.prod(extent[split:])
        first_row += share.first_member()
        piece = DrawPiece(first_row, n_rows, first_draw, n_draws, layout.sizes, dtype, flag)
        yield piece, box[split:] + box[:split]
        start += n_rows * n_draws


def _part(array: Array, slot: Slot, box: tuple[slice, ...], split: int) -> tuple[Array, Slot]:
    """What a piece has of an array, and its slot in that piece. `split` axes are the draws'."""
    index = tuple(slice(None) if n == 1 else s for s, n in zip(box, slot.padded, strict=False))
    part, extent = array.reshape(slot.padded)[index], tuple(s.stop - s.start for s in box)
    return part, Slot.of(part.shape, slot.own, slot.of_items, extent[:split], extent[split:])


def _feed(call: Call, array: Array, slot: Slot, dtype: np.dtype) -> Array:
    """An argument as a primitive takes it."""
    if slot.broadcast is not None:
        array = namespace(array).broadcast_to(array, slot.broadcast)
    array = call.put(array, dtype)
    return array if array.shape == slot.flat else array.reshape(slot.flat)


def _gather(call: Call, result: Array, slot: Slot, rows: Shape, dtype: np.dtype) -> Array:
    """A primitive's result, summed over its parts and the axes along which `slot` is shared."""
    if result.size == slot.size and result.dtype == dtype:
        return result
    split = len(slot.padded) - len(rows + slot.own)
    wanted = (math.prod(slot.padded[:split]), *slot.padded[split:])
    shape = (len(result) // max(math.prod(rows), 1), *rows, *slot.own)
    runs = [
        (is_summed, math.prod(have for have, _ in group))
        for is_summed, group in itertools.groupby(
            [pair for pair in zip(shape, wanted, strict=True) if pair != (1, 1)],
            lambda pair: pair[0] != pair[1],
        )
    ]
    lengths = [length for _, length in runs]
    sums = [i for i, (is_summed, _) in enumerate(runs) if is_summed]
    if result.size == 0:
        return call.xp.zeros(slot.padded, dtype)
    if not sums:
        return call.backend.sum_axis(result.reshape(1, 1, result.size), dtype, call.flag)
    for i in sums:
        values = result.reshape(math.prod(lengths[:i]), lengths[i], math.prod(lengths[i + 1 :]))
        result = call.backend.sum_axis(values, dtype if i == sums[-1] else FLOAT64, call.flag)
        lengths[i] = 1
    return result


def _report_overflow(
    layout: ArgumentLayout, results: Arrays, of_points: bool, primitive: str, dtype: np.dtype
) -> None:
    """The members of the batch are the points if there are any, and otherwise the rows."""
    items = layout.draw_shape + layout.row_shape
    failed = np.zeros(items, bool)
    for name, result in results.items():
        lost = np.isnan(to_host(result)).reshape(layout.slots[name].padded)
        failed |= lost.any(axis=tuple(range(len(items), lost.ndim)))
    members = failed if of_points else failed.any(axis=tuple(range(len(layout.draw_shape))))
    what = "draw" if primitive == "sample" else "gradient" if "backward" in primitive else "result"
    remedy = "Rescale it." if layout.sizes.full else "Is log_var a logarithm, as it should be?"
    checks.report_failures(np.asarray(members), f"The {what} overflows {dtype}", remedy)
