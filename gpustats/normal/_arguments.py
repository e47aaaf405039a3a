"""The arguments that the functions of `normal` share: their shapes and their checks."""

import functools
import math
from typing import NamedTuple

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import Array, Shape, namespace, to_host
from gpustats._core.batch import broadcast_batches
from gpustats._core.call import Backends, Call
from gpustats._core.pieces import Operand
from gpustats._core.probabilities import logits_for

BACKENDS = Backends("gpustats.normal")


class Argument(NamedTuple):
    batch_shape: Shape
    full_shape: Shape | None  # if its own axes have to be broadcast
    flat_shape: Shape | None  # if it does not have exactly one batch axis


class Layout(NamedTuple):
    batch_shape: Shape
    arguments: tuple[Argument, ...]
    row_size: int  # K * D


@functools.lru_cache(maxsize=256)
def _layout(names: tuple[str, ...], shapes: tuple[Shape, ...]) -> Layout:
    """Match up z (..., D), mean and log_var (..., [K,] D) and logits (..., K)."""
    parameter_axes = "KD" if "logits" in names else "D"
    axes = [{"z": "D", "logits": "K"}.get(name, parameter_axes) for name in names]
    sizes = {"K": 1, "D": 1}
    batches = {}
    for name, shape, own in zip(names, shapes, axes, strict=True):
        if name == "logits" and not shape:
            raise ValueError("logits is a single number; pass one logit per component.")
        batches[name] = shape[: -len(own)]
        for axis, size in zip(own[::-1], shape[::-1], strict=False):
            if size == 0 or (size != 1 and sizes[axis] not in (1, size)):
                raise ValueError(f"{axis} is empty or differs: {_describe(names, shapes, axes)}.")
            sizes[axis] = max(size, sizes[axis])
    given = dict(zip(names, shapes, strict=True))
    # Parameters may be shared between dimensions or components. Points and logits may not.
    for name, axis in (("z", "D"), ("logits", "K")):
        if name in given and (given[name] or (1,))[-1] != sizes[axis]:
            raise ValueError(f"{axis} differs: {_describe(names, shapes, axes)}.")
    arguments = []
    for shape, batch, own in zip(shapes, batches.values(), axes, strict=True):
        own_shape = tuple(sizes[axis] for axis in own)
        full, flat = batch + own_shape, (math.prod(batch), *own_shape)
        arguments.append(
            Argument(batch, None if full == shape else full, None if flat == full else flat)
        )
    return Layout(broadcast_batches(**batches), tuple(arguments), sizes["K"] * sizes["D"])


def _describe(names: tuple[str, ...], shapes: tuple[Shape, ...], axes: list[str]) -> str:
    return "; ".join(
        f"{name} has shape {shape}, read as (..., {', '.join(own)})"
        for name, shape, own in zip(names, shapes, axes, strict=True)
    )


def run(
    call: Call, primitive: str, arrays: dict[str, Array], dtype: np.dtype, *options: object
) -> tuple[tuple[Array, ...], Shape]:
    """The results of a primitive on the named arrays, checked, and their batch shape.

    The primitive's first result is a log density, NaN where a row failed.
    """
    layout = _layout(tuple(arrays), tuple([array.shape for array in arrays.values()]))
    operands = []
    for name, (batch, full, flat) in zip(arrays, layout.arguments, strict=True):
        array = logits_for(dtype, arrays[name]) if name == "logits" else arrays[name]
        if full:
            array = namespace(array).broadcast_to(array, full)
        operands.append(Operand(array.reshape(flat) if flat else array, batch, dtype))
    results = call.map(
        getattr(call.backend, primitive),
        layout.batch_shape,
        operands,
        *options,
        scratch_bytes=call.backend.SCRATCH_BYTES_PER_ENTRY * layout.row_size,
    )
    if call.needs_a_look():
        _require_valid(arrays, dtype)
        failed = np.isnan(to_host(results[0])).reshape(layout.batch_shape)
        checks.report_failures(
            failed, f"The draw overflows {dtype}", "Is log_var a logarithm, as it should be?"
        )
    return results, layout.batch_shape


def _require_valid(arrays: dict[str, Array], dtype: np.dtype) -> None:
    for name, array in arrays.items():
        if name == "logits":
            checks.require_logits(array, name)
        else:
            checks.require_finite(array, name, dtype, missing=name == "z")
