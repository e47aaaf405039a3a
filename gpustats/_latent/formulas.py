"""A distribution's log density at one row, traced with its derivatives by the locals."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpustats._compiler import derivatives
from gpustats._compiler.calling import call_traced
from gpustats._compiler.playback import Playback
from gpustats._compiler.tape import Kind, Node, Tape
from gpustats._compiler.values import Traced, apply, as_traced_array
from gpustats._latent.outline import TRIALS, Column, Outline
from gpustats._runtime.arrays import Shape
from gpustats.distributions.regression import INVERSE_LINKS, build, linked_name

MOST_LOCALS = 62  # A term has a bit for each.


@dataclass(frozen=True, eq=False)
class Formula:
    """Its inputs are "unit" and "x" by their places, "trials", and the first local's "rise"."""

    tape: Tape
    value: int
    gradient: tuple[int, ...]
    curvature: tuple[int, ...]  # the lower triangle of minus the second derivatives
    is_possible: int
    entries: tuple[tuple[str, int], ...]  # each parameter's, by flat index, the locals first
    links: tuple[str, ...]  # of the locals
    held: tuple[bool, ...]
    is_discrete: bool
    has_kink: bool

    def evaluate(
        self, results: tuple[int, ...], inputs: Mapping[str, Any], shape: Shape
    ) -> list[Any]:
        """In NumPy. "unit" and "x" have their places along the first axis."""

        def read(node: Node, _: slice | None) -> Any:
            own = inputs[node.operation]
            return own if node.detail is None else own[node.detail]

        playback = Playback(self.tape, read, shape, later=results)
        return [playback[index] for index in results]


def formula_of(outline: Outline, column: Column) -> Formula:
    """The same object for all models that can share its kernels."""
    own = Outline((column,), 1, False, outline.n_predictors, has_offset=outline.has_offset)
    return _traced(replace(own, has_trials=outline.takes_trials(column)))


@functools.lru_cache(maxsize=256)
def _traced(outline: Outline) -> Formula:
    (column,), tape, n_slopes = outline.columns, Tape(), outline.n_predictors or 0
    ranges, linked = outline.ranges(column), outline.linked(column)
    shapes = outline.own_shapes[0] | ({linked: ()} if outline.is_regression else {})
    names = sorted(ranges, key=lambda name: not ranges[name].link)
    entries = tuple((name, i) for name in names for i in range(math.prod(shapes[name])))
    links = tuple(link for name, _ in entries if (link := ranges[name].link))
    if len(links) > MOST_LOCALS:
        raise ValueError(f"{column} has {len(links)} parameters; the most is {MOST_LOCALS}.")

    def given(name: str, place: int | None, varies: bool = True) -> Traced:
        return Traced(tape, tape.add(Node(name, (), place, Kind.REAL, varies)))

    inputs = [given("unit", i and i + n_slopes, False) for i in range(len(entries))]
    numbers: list[Any] = [*inputs]
    if links and (n_slopes or outline.has_offset):
        numbers[0] = numbers[0] + given("rise", None)
    numbers[: len(links)] = (INVERSE_LINKS[link](numbers[i]) for i, link in enumerate(links))
    left = iter(numbers)
    values: dict[str, Any] = {
        name: as_traced_array([*itertools.islice(left, math.prod(shape))]).reshape(shape)[()]
        for name, shape in ((name, shapes[name]) for name in names)
    }
    if outline.is_regression:
        values[linked_name(column.kinds, True)] = values.pop(linked)
    if outline.has_trials:
        values[TRIALS] = given("trials", None)
    x = as_traced_array([given("x", i) for i in range(column.width)])
    x = x if column.size else x[0]

    def density() -> tuple[Any, Any, Any]:
        distribution = build(column.kinds, outline.is_regression, values, True)
        possible = True if column.size else distribution._is_possible(x)
        return (
            distribution,
            possible,
            apply("where", possible, distribution._checked_logpdf(x), -np.inf),
        )

    with np.errstate(all="ignore"):
        distribution, possible, value = call_traced(density, tape)
        held = tuple(name in column.held for name, _ in entries[: len(links)])
        free = [own for own, is_held in zip(inputs, held, strict=False) if not is_held]
        _require_fixed_support(
            column, possible, free, dict(zip((i.index for i in inputs), entries, strict=True))
        )
        gradient, curvature = _derivatives(value, inputs[: len(links)], held)
        has_kink = hasattr(column.kinds[-1], "_bend") and not held[0]
        if has_kink:
            curvature = _with_bend(curvature, distribution, x)
    indices = functools.partial(derivatives.indices_of, tape)
    return Formula(
        tape,
        indices([value])[0],
        indices(gradient),
        indices([entry for row in curvature for entry in row]),
        indices([possible])[0],
        entries,
        links,
        held,
        distribution.is_discrete,
        has_kink,
    )


def _derivatives(
    value: Any, inputs: list[Traced], held: tuple[bool, ...]
) -> tuple[list[Any], list[list[Any]]]:
    """Those by a local that is held are zero, so that no M-step moves it."""
    slopes = derivatives.gradient(value, inputs)
    slopes = [0.0 if is_held else slope for slope, is_held in zip(slopes, held, strict=True)]
    rows = [derivatives.gradient(own, inputs[: i + 1], weight=-1.0) for i, own in enumerate(slopes)]
    return slopes, [[0.0 if held[j] else own for j, own in enumerate(row)] for row in rows]


def _with_bend(curvature: list[list[Any]], distribution: Any, x: Any) -> list[list[Any]]:
    while not hasattr(distribution, "_bend"):
        distribution = distribution.distribution
    return [[0.0 if i else distribution._bend(x), *row[1:]] for i, row in enumerate(curvature)]


def _require_fixed_support(
    column: Column, possible: Any, free: list[Traced], entries: dict[int, tuple[str, int]]
) -> None:
    used = possible.tape.needed_for([possible.index]) if isinstance(possible, Traced) else []
    for own in free:
        if own.index in used:
            name = entries[own.index][0]
            raise TypeError(
                f"The support of {column} depends on {name}, which derivatives cannot fit. Hold "
                f"it, as in {column.kinds[-1].__name__}.given({name}=...)."
            )
