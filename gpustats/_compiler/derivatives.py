"""Derivatives of what is on a tape, recorded on the same tape, so that they have derivatives too.

Every product of two derivatives is a `chain`, which is zero if either is. So a branch of a `where`
that is not taken adds nothing, even if it is NaN, and nor does an infinite slope that meets a flat
one. The root of a sum of squares counts as flat where it is zero. That is exact for a Matern's
hyperparameters at zero distance; a second derivative by the points themselves is given as zero.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpustats._compiler.partials import partial_of
from gpustats._compiler.tape import Kind, Node, Tape
from gpustats._compiler.values import Traced, apply, index_on, traced


class _Adjoint(NamedTuple):
    """The result's derivative by a node, as a product whose factors are kept apart.

    What is the same all along the axis then stays outside of its loops. None stands for 1.
    """

    coefficient: float = 1.0
    outside: Traced | None = None
    along: Traced | None = None

    def times(self, factor: Any) -> "_Adjoint":
        if isinstance(factor, tuple):
            return self.times(factor[0]).times(factor[1:]) if factor else self
        if isinstance(factor, Traced) and factor.tape.value_of(factor.index) is not None:
            factor = factor.tape.value_of(factor.index)
        if not isinstance(factor, Traced):
            return self._replace(coefficient=self.coefficient * factor)
        if not factor.tape.nodes[factor.index].on_axis:
            return self._replace(outside=_product(self.outside, factor))
        return self._replace(along=_product(self.along, factor))

    def value(self) -> Any:
        outside = self.coefficient if self.outside is None else self.coefficient * self.outside
        if self.along is None or self.outside is None:
            return outside if self.along is None else outside * self.along
        return apply("chain", outside, self.along)

    def summed(self, tape: Tape) -> "_Adjoint":
        if self.along is None:
            return self.times(tape.axis_length)
        outside = self.coefficient if self.outside is None else self.coefficient * self.outside
        return _Adjoint().times((outside, self.along.sum()))


def _product(a: Traced | None, b: Traced) -> Traced:
    if a is None:
        return b
    return a * b if a.index == b.index else apply("chain", a, b)


def gradient(
    result: Any, inputs: Sequence[Traced], *, weight: Any = 1.0, by_logarithm: bool = False
) -> list[Any]:
    """`weight` times the derivatives of one number by some inputs, or by their logarithms.

    That by a vector along the axis is such a vector, or one number that holds at every place.
    """
    if not isinstance(result, Traced):
        return [0.0] * len(inputs)
    tape, wanted = result.tape, {value.index for value in inputs}
    order = _depending_on(tape, tape.needed_for([result.index]), wanted)
    found: dict[int, _Adjoint] = {}

    def pass_to(index: int, adjoint: _Adjoint) -> None:
        earlier = found.get(index)
        found[index] = adjoint if earlier is None else _sum(earlier, adjoint)

    first = _Adjoint().times(weight)
    pass_to(result.index, first.times(result) if by_logarithm and result.index in wanted else first)
    for index in sorted(order - wanted, reverse=True):
        if (adjoint := found.get(index)) is None:
            continue
        node = tape.nodes[index]
        for argument, factor in _partials(tape, index, order):
            if by_logarithm and argument in wanted:
                # The product itself is at hand, and unlike its factors it has no extreme units.
                is_product = node.operation == "multiply" and len({*node.arguments}) == 2
                factor = traced(tape, index) if is_product else (factor, traced(tape, argument))
            share = adjoint.times(factor)
            leaves_axis = node.on_axis and not tape.nodes[argument].on_axis
            pass_to(argument, share.summed(tape) if leaves_axis else share)
    return [found[value.index].value() if value.index in found else 0.0 for value in inputs]


def hessian(result: Any, inputs: Sequence[Traced]) -> list[list[Any]]:
    """The lower triangle of the second derivatives, by inputs that are not on the axis."""
    slopes = gradient(result, inputs)
    return [gradient(slope, inputs[: i + 1]) for i, slope in enumerate(slopes)]


def _sum(a: _Adjoint, b: _Adjoint) -> _Adjoint:
    if a.coefficient == -b.coefficient:
        difference = a._replace(coefficient=1.0).value() - b._replace(coefficient=1.0).value()
        return _Adjoint(a.coefficient).times(difference)
    return _Adjoint().times(a.value() + b.value())


def _depending_on(tape: Tape, order: list[int], inputs: Collection[int]) -> set[int]:
    found = {*inputs}
    for index in order:
        node = tape.nodes[index]
        if node.kind is not Kind.TRUTH and not found.isdisjoint(node.arguments):
            found.add(index)
    return found


def _partials(tape: Tape, index: int, needed: Collection[int]) -> list[tuple[int, Any]]:
    """The node's derivative by each of its arguments that is needed: a number, or its factors."""
    node = tape.nodes[index]
    result, arguments = traced(tape, index), [traced(tape, i) for i in node.arguments]
    match node:
        case Node("sum", (vector,)):
            return [(vector, 1.0)]
        case Node("entry", (vector,), place):
            return [(vector, 1.0 * (traced(tape, tape.place()) == place))]
        case Node("look_up", (table, _)):
            entries = enumerate(tape.nodes[table].arguments)
            return [(entry, 1.0 * (arguments[1] == i)) for i, entry in entries if entry in needed]
        case Node("multiply", (a, b)) if a == b:
            return [(a, (2.0, arguments[0]))]
    with np.errstate(all="ignore"):
        partials = [
            (argument, partial_of(node.operation, i, result, arguments))
            for i, argument in enumerate(node.arguments)
            if argument in needed
        ]
    return [(argument, partial) for argument, partial in partials if partial is not None]


def indices_of(tape: Tape, values: Sequence[Any]) -> tuple[int, ...]:
    """The nodes of some derivatives, of which some may be plain numbers."""
    return tuple(tape.as_number(index_on(tape, value)) for value in values)
