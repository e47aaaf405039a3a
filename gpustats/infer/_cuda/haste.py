"""A faster form of a stage's row, which is right while nothing unusual happens.

It takes the distributions' arguments to be in range, shares one reciprocal among the divisions by a
number, and lets zero times infinity be NaN. The kernel checks all that afterwards.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gpustats._compiler.operations import OPERATIONS, TypeRule
from gpustats._compiler.rewrites import is_never_finite
from gpustats._compiler.tape import Node, Tape
from gpustats.infer._records import Stage, Term

_FUNCTIONS = "reciprocal", "exp", "log", "expit", "log_expit", "deviance"  # of infer/haste.cuh
_STEPS = {"remainder", "fmod", "floor_divide", "look_up"} | {
    name
    for name, operation in OPERATIONS.items()
    if operation.rule in (TypeRule.COMPARISON, TypeRule.WHOLE) and not name.startswith("is")
}


class Hasty(NamedTuple):
    stage: Stage
    is_sound: int  # the node that says whether the row is as assumed
    calls: frozenset[int]  # the nodes that take the functions of infer/haste.cuh


def hastened(stage: Stage) -> Hasty:
    tape = Tape.after(stage.tape)
    stage = _rewritten(replace(stage, tape=tape), functools.partial(_plainer, tape))
    value = [term.node for term in stage.of_row if term[:2] == (0, None)]
    assumed, checks = {own for node in value for own in _guards(tape, node)}, list[int]()

    def assuming(index: int, node: Node) -> int | None:
        if index not in assumed:
            return None
        checks.append(_applied(tape, node))
        return tape.constant(True)

    stage = _rewritten(stage, assuming)
    is_sound = functools.reduce(
        functools.partial(tape.apply, "logical_and"), checks, tape.constant(True)
    )
    exact = _before_steps(stage)

    def multiplying(index: int, node: Node) -> int | None:
        if node.operation != "divide" or index in exact or not node.varies:
            return None
        numerator, denominator = node.arguments
        return tape.apply("multiply", numerator, tape.apply("reciprocal", denominator))

    moved = _moved(tape, (is_sound, *stage.row_nodes), multiplying)
    stage, is_sound = _on(stage, moved), moved[is_sound]
    inexact = tape.needed_for((is_sound, *stage.row_nodes), _before_steps(stage))
    calls = (i for i in inexact if tape.nodes[i].operation in _FUNCTIONS and tape.nodes[i].varies)
    return Hasty(stage, is_sound, frozenset(calls))


def _plainer(tape: Tape, _: int, node: Node) -> int | None:
    if node.varies and node.operation == "chain":
        return tape.apply("multiply", *node.arguments)
    return node.arguments[0] if node.varies and node.operation == "widen" else None


def _guards(tape: Tape, value: int) -> Iterator[int]:
    """The conditions without any one of which the value is not finite."""
    terms, conditions, seen = [value], [], set()
    while terms:
        if (index := terms.pop()) in seen:
            continue
        seen.add(index)
        name, arguments = tape.nodes[index][:2]
        if name in ("add", "subtract", "negative", "multiply"):
            terms += arguments
        elif name == "where" and is_never_finite(tape, arguments[2]):
            conditions.append(arguments[0])
            terms.append(arguments[1])
    while conditions:
        yield (index := conditions.pop())
        if tape.nodes[index].operation == "logical_and":
            conditions += tape.nodes[index].arguments


def _before_steps(stage: Stage) -> set[int]:
    """The nodes whose last bit may matter, as that of ``day / 7`` does to its floor."""
    tape = stage.tape
    steps = (i for i in tape.needed_for(stage.row_nodes) if tape.nodes[i].operation in _STEPS)
    return {*tape.needed_for(steps)}


def _rewritten(stage: Stage, rule: Callable[[int, Node], int | None]) -> Stage:
    return _on(stage, _moved(stage.tape, stage.row_nodes, rule))


def _moved(
    tape: Tape, results: tuple[int, ...], rule: Callable[[int, Node], int | None]
) -> dict[int, int]:
    """Records the results again, and says where each node has gone.

    The rule is given a node's index, and the node on its new arguments. It may name a stand-in.
    """
    moved: dict[int, int] = {}
    for index in tape.needed_for(results):
        old = tape.nodes[index]
        node = old._replace(arguments=tuple(moved[own] for own in old.arguments))
        found = rule(index, node)
        moved[index] = (
            found if found is not None else index if node == old else _applied(tape, node)
        )
    return moved


def _applied(tape: Tape, node: Node) -> int:
    is_plain = node.operation in OPERATIONS and node.operation not in ("table", "look_up")
    return tape.apply(node.operation, *node.arguments) if is_plain else tape.add(node)


def _on(stage: Stage, moved: dict[int, int]) -> Stage:
    terms = (
        Term(slot, None if shift is None else moved[shift], moved[node])
        for slot, shift, node in stage.of_row
    )
    return replace(stage, seen=moved[stage.seen], of_row=tuple(terms))
