"""How the shapes of the arguments of `normal` fit together."""

import functools
import math
from typing import NamedTuple

import numpy as np

from gpustats._reparameterised.records import Sizes
from gpustats._runtime.arrays import Shape
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.spreading import Arguments, Work

# The own axes of each argument and result. There is a K only if there are logits.
PARAMETERS = {
    "mean": "KD",
    "log_var": "KD",
    "cholesky": "KDD",
    "logits": "K",
    "prior_mean": "D",
    "prior_log_var": "D",
    "prior_cholesky": "DD",
}
_UPSTREAM = {"grad_z": "D", "grad_log_q": "", "grad_weights": "", "loss": "", "grad": ""}
_OF_ROWS = PARAMETERS | {"totals": "", "value": ""}
_OF_ITEMS = _UPSTREAM | {"z": "D", "log_q": "", "component": "", "weights": ""}
_AXES = _OF_ROWS | _OF_ITEMS
_MOST_DRAWS = 2**32  # of one row; they are counted in one word


class Slot(NamedTuple):
    """An argument or a result."""

    shape: Shape
    padded: Shape  # with an axis, if only of 1, for each of the draws', the rows' and its own
    own: Shape  # its own axes, in full
    of_items: bool
    size: int
    broadcast: Shape | None  # what an argument must be copied out to for a primitive, if anything
    flat: Shape  # and its shape after that, with a single batch axis

    @classmethod
    def of(cls, shape: Shape, own: Shape, of_items: bool, draws: Shape, rows: Shape) -> "Slot":
        padded = (1,) * (len(draws + rows + own) - len(shape)) + shape
        batch = padded[: len(draws + rows)]
        if math.prod(batch) != 1:
            batch = (draws if of_items else (1,) * len(draws)) + rows
        broadcast = None if batch + own == padded else batch + own
        return cls(
            shape, padded, own, of_items, math.prod(shape), broadcast, (math.prod(batch), *own)
        )


class ArgumentLayout(NamedTuple):
    draw_shape: Shape
    row_shape: Shape
    n_draws: int
    n_rows: int
    sizes: Sizes
    slots: dict[str, Slot]
    copied: int  # entries per item that broadcasting has to copy
    summed: int  # entries per item of gradients that are still to be summed


@functools.lru_cache(maxsize=256)
def lay_out(
    names: tuple[str, ...], shapes: tuple[Shape, ...], n_samples: int | None, stratified: bool
) -> ArgumentLayout:
    given = dict(zip(names, shapes, strict=True))
    axes = {name: own if "logits" in given else own.strip("K") for name, own in _AXES.items()}
    defining = {name: shape for name, shape in given.items() if name in PARAMETERS or name == "z"}
    lengths = _own_lengths(defining, axes)
    batches = {name: shape[: -len(axes[name])] for name, shape in defining.items()}
    items = broadcast_batches(**batches)
    if "z" in given:  # Its leading axes are draws, as far as they share all the parameters.
        rows = np.broadcast_shapes(*(batch for name, batch in batches.items() if name != "z"))
        while rows[:1] == (1,):
            rows = rows[1:]
        rows, draws = items[len(items) - len(rows) :], items[: len(items) - len(rows)]
    else:
        rows, draws = items, (n_samples,) if n_samples else ()
        draws += (lengths["K"],) * stratified
        if math.prod(draws) > _MOST_DRAWS:
            raise ValueError(f"n_samples is {n_samples}; a row can have {_MOST_DRAWS:,} draws.")

    slots, copied, summed = {}, 0, 0
    for name, own_axes in axes.items():
        own, of_items = tuple(lengths[axis] for axis in own_axes), name in _OF_ITEMS
        whole = (draws if of_items else ()) + rows + own
        shape = given.get(name, whole)
        if name in _UPSTREAM:
            _require_like_result(name, shape, whole)
        slot = slots[name] = Slot.of(shape, own, of_items, draws, rows)
        if name in given and slot.broadcast and slot.flat[0] != 1:
            copied += math.prod(own)
        if name in defining and slot.size != math.prod(draws + rows + own):
            summed += math.prod(own)
    sizes = Sizes(lengths["K"], lengths["D"], "cholesky" in given or "prior_cholesky" in given)
    return ArgumentLayout(
        draws, rows, math.prod(draws), math.prod(rows), sizes, slots, copied, summed
    )


def _own_lengths(shapes: dict[str, Shape], axes: dict[str, str]) -> dict[str, int]:
    """K and D. Means and variances may be shared between dimensions or components."""

    def complain(problem: str) -> ValueError:
        readings = (
            f"{name} has shape {shape}, read as (..., {', '.join(axes[name])})"
            for name, shape in shapes.items()
        )
        return ValueError(f"{problem}: {'; '.join(readings)}.")

    lengths = {"K": 1, "D": 1}
    for name, shape in shapes.items():
        if name == "logits" and not shape:
            raise ValueError("logits is a single number; pass one logit per component.")
        for axis, size in zip(axes[name][::-1], shape[::-1], strict=False):
            if size == 0 or (size != 1 and lengths[axis] not in (1, size)):
                raise complain(f"{axis} is empty or differs")
            lengths[axis] = max(size, lengths[axis])
    for name, shape in shapes.items():
        axis = axes[name][-1]
        if name in ("z", "logits") and (shape or (1,))[-1] != lengths[axis]:
            raise complain(f"{axis} differs")
        if name.endswith("cholesky") and shape[-2:] != (lengths["D"],) * 2:
            raise complain(f"{name} is not D x D")
    return lengths


def _require_like_result(name: str, shape: Shape, result: Shape) -> None:
    if name == "loss" and shape != result:
        raise ValueError(
            f"loss has shape {shape}; pass each draw's own term of the loss, of shape {result}."
        )
    pairs = zip(shape[::-1], result[::-1], strict=False)
    if len(shape) > len(result) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name} has shape {shape}, but the forward call's result has shape {result}. Pass "
            "that call's arguments and options again."
        )


def work_of(arguments: Arguments, *, stratified: bool = False, backward: bool = False) -> Work:
    """How a call is spread over the chunks of its batch."""
    axes = {name: own for name, own in PARAMETERS.items() if name in arguments}
    axes |= {"z": "D"} | {name: f"+{own}" for name, own in _UPSTREAM.items()}
    if "logits" not in arguments:
        axes = {name: own.replace("K", "") for name, own in axes.items()}
    n_draw_axes = (arguments.get("n_samples") is not None) + stratified
    return Work(axes, n_draw_axes, is_backward=backward)


work_of_backward = functools.partial(work_of, backward=True)
