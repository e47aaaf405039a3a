"""Cheaper or more accurate ways to the same number, which a tape takes as it records."""

import math
from typing import Any

# The logarithm of each, and 1 less each, which is the same function of the negative.
_SYMMETRIC = {"expit": "log_expit", "ndtr": "log_ndtr"}


def simplify(tape: Any, name: str, *arguments: int) -> int | None:
    """The node that stands for the operation `name` on a `Tape`, or None if it stands as it is."""
    if len(arguments) > 2:
        return None
    for rewrite in (_with_a_constant, _of_a_function) if arguments[1:] else (_of_one,):
        if (found := rewrite(tape, name, *arguments)) is not None:
            return found
    return None


def is_sum_of_squares(tape: Any, index: int) -> bool:
    """If so, it is never negative, and its slope is zero wherever it is zero itself."""
    name, arguments = tape.nodes[index][:2]
    if name == "multiply":
        scaled = [b for a, b in (arguments, arguments[::-1]) if (tape.value_of(a) or 0) > 0]
        return arguments[0] == arguments[1] or any(is_sum_of_squares(tape, b) for b in scaled)
    return name in ("add", "sum", "capped") and all(is_sum_of_squares(tape, a) for a in arguments)


def is_never_finite(tape: Any, index: int) -> bool:
    """Such a node is what a density gives outside its support, or for a bad argument."""
    name, arguments, value = tape.nodes[index][:3]
    if name == "where":
        return all(is_never_finite(tape, own) for own in arguments[1:])
    return name == "constant" and not math.isfinite(value)


def _with_a_constant(tape: Any, name: str, a: int, b: int) -> int | None:
    match name, tape.value_of(a), tape.value_of(b):
        case ("add" | "subtract", _, 0) | ("multiply" | "divide" | "power", _, 1):
            return a
        case ("add", 0, _) | ("multiply", 1, _):
            return b
        case ("multiply", 0, None) | ("multiply", None, 0):
            return tape.constant(0)
        case "divide", None, float(by) if math.frexp(by)[0] == 0.5:
            is_real = tape.nodes[a].kind.name == "REAL"
            return tape.apply("multiply", a, tape.constant(1 / by)) if is_real else None
        case "power", None, 2 | 3 | 4 as exponent:
            return tape.apply("multiply", a, tape.apply(name, a, tape.constant(exponent - 1)))
        case "power", None, 0.5:
            return tape.apply("sqrt", a)
    return None


def _of_a_function(tape: Any, name: str, a: int, b: int) -> int | None:
    first, second = tape.nodes[a], tape.nodes[b]

    def of_negative(function: str, x: int) -> int:
        return tape.apply(function, tape.apply("negative", x))

    match name, tape.value_of(a), tape.value_of(b):
        case "subtract", 1, _ if second.operation == "exp":
            return tape.apply("negative", tape.apply("expm1", *second.arguments))
        case "subtract", 1, _ if second.operation in _SYMMETRIC:
            return of_negative(second.operation, *second.arguments)
        case "subtract", _, 1 if first.operation == "exp":
            return tape.apply("expm1", *first.arguments)
        case "divide", 1, _ if second.operation == "exp":
            return of_negative("exp", *second.arguments)
        case "divide", _, _ if second.operation == "reciprocal":
            return tape.apply("multiply", a, *second.arguments)
        case "divide", numerator, _ if (power := _beside_one(tape, b)) is not None:
            if tape.nodes[power].operation == "exp" and (numerator == 1 or a == power):
                (x,) = tape.nodes[power].arguments
                return tape.apply("expit", x) if a == power else of_negative("expit", x)
        case "multiply", _, _ if a == b and first.operation == "sqrt":
            return first.arguments[0] if is_sum_of_squares(tape, *first.arguments) else None
    return None


def _of_one(tape: Any, name: str, a: int) -> int | None:
    inner, arguments = tape.nodes[a][:2]
    match name, inner:
        case ("negative", "negative") | ("log", "exp") | ("log1p", "expm1"):
            return arguments[0]
        case "log", "expit" | "ndtr":
            return tape.apply(_SYMMETRIC[inner], *arguments)
        case "log1p", "exp":
            return tape.apply("logaddexp", tape.constant(0), *arguments)
        case "log1p", "negative" if tape.nodes[arguments[0]].operation in _SYMMETRIC:
            return tape.apply("log", tape.apply("subtract", tape.constant(1), *arguments))
        case "log", "add" if (other := _beside_one(tape, a)) is not None:
            return tape.apply("log1p", other)
        case "log", "subtract" if tape.value_of(arguments[0]) == 1:
            return tape.apply("log1p", tape.apply("negative", arguments[1]))
    return None


def _beside_one(tape: Any, index: int) -> int | None:
    """x, if the node is 1 + x or x + 1."""
    name, arguments = tape.nodes[index][:2]
    pairs = (arguments, arguments[::-1]) if name == "add" else ()
    return next((other for one, other in pairs if tape.value_of(one) == 1), None)
