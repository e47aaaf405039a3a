"""What is to be found: the free parameters, their bounds and their prior."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpustats._compiler.calling import call_traced
from gpustats._compiler.tape import Kind, Node, Tape
from gpustats._compiler.values import Traced, as_traced_array, index_on, is_traced
from gpustats._compiler.variables import Variables
from gpustats._fitting.priors import shape_under
from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, as_parameter, to_host
from gpustats.distributions import Distribution
from gpustats.infer._bounds import Bounds
from gpustats.infer._density import Density
from gpustats.infer._outline import Argument, Namespace, Outline, Sketch
from gpustats.infer._records import MOST_NARROW

# By a parameter's name, or by a tuple of names.
Priors = Mapping[Any, Distribution | Callable[[Any], Distribution]]
Intervals = Mapping[str, tuple[ArrayLike, ArrayLike]]

_OF_LINKS = {"log": (0, np.inf), "logit": (0, 1)}


class Problem(NamedTuple):
    density: Density
    variables: Variables  # the free ones
    bounds: Bounds

    @classmethod
    def of(
        cls,
        outline: Outline,
        prior: Priors | None,
        bounds: Intervals | None,
        fixed: str | Iterable[str],
        weighted: bool,
        is_bayesian: bool = False,
    ) -> "Problem":
        every, tape = outline.parameters, Tape.after(outline.tape)
        every.require(held := checks.as_list(fixed), "fixed")
        variables = Variables({n: own for n, own in every.shapes.items() if n not in held})
        if not variables.size:
            raise ValueError("fixed holds every parameter; to score them, use log_likelihood.")
        ends = np.tile([[-np.inf], [np.inf]], every.size)
        is_wide = variables.size > MOST_NARROW
        with np.errstate(all="ignore"):
            terms = list(
                _traced_priors(outline, tape, {} if prior is None else prior, ends, is_wide)
            )
        _require_priors(variables, [name for own in terms for name in own.names], is_bayesian)
        _narrow_to_ranges(
            tape, outline.arguments + [a for own in terms for a in own.arguments], ends
        )
        _narrow_to_bounds(every, bounds, ends)
        free = tuple(k for name in variables.names for k in range(every.size)[every.places[name]])
        low, high = ends[:, free]
        if (index := checks.first_index(~(low < high))) is not None:
            raise ValueError(
                f"{variables.labels[index[0]]} is left no room by its bounds, its prior's support "
                "and the range that a distribution allows it."
            )
        density = Density.of(outline, tape, _by_count(tape, terms), free, weighted)
        return cls(density, variables, Bounds(low, high))

    def require_slopes(self) -> None:
        """For a method that has nothing else to go by."""
        for i in self.density.stepwise:
            raise ValueError(
                f"The model changes with {self.variables.labels[i]} only in jumps, which no "
                "gradient can follow. Smooth them, as by expit((x - edge) / width); or name it in "
                "fixed, and compare a batch of its values."
            )

    def require_inside(self, values: Array, strictly: bool) -> None:
        """Of a model's (..., K) values. NaN is left to the search, which fails that member."""
        values, (low, high) = to_host(values)[..., self.density.free], self.bounds
        outside = (
            (values <= low) | (values >= high) if strictly else (values < low) | (values > high)
        )
        if (index := checks.first_index(outside)) is not None:
            i, member = index[-1], checks.for_members(outside.any(axis=-1))
            raise ValueError(
                f"{self.variables.labels[i]} starts at {values[index]:g}{member}, but must lie "
                f"{'strictly ' * strictly}between {low[i]:g} and {high[i]:g}. Replace its value."
            )


class _Prior(NamedTuple):
    names: tuple[str, ...]
    value: Any  # the log density, which is summed over `n_entries` values of the input "element"
    n_entries: int
    arguments: list[Argument]


def _traced_priors(
    outline: Outline, tape: Tape, priors: Priors, ends: np.ndarray, is_wide: bool
) -> Iterator[_Prior]:
    """It narrows `ends` to their supports. In a wide model, one distribution for all the entries
    of a vector is traced once, and takes them in turn as if they were rows."""
    checks.require_type(priors, "prior", Mapping, "a dict of distributions by parameter")
    every, entries = outline.parameters, outline.traced_parameters(tape)
    for key, given in priors.items():
        names, label = key if isinstance(key, tuple) else (key,), f"prior[{key!r}]"
        every.require(names, "prior")
        if callable(given) and not isinstance(given, type):
            given = call_traced(given, tape, Namespace(**every.traced(entries)))
        kinds = "one such as Normal(0, 1), or a function of p that returns one"
        checks.require_type(given, label, Distribution, kinds)
        assert isinstance(given, Distribution)
        if given.is_discrete:
            raise ValueError(f"{label} is discrete, but a parameter here needs a gradient.")
        shape = shape_under(given, [every.shapes[name] for name in names], label)
        places = [k for name in names for k in range(every.size)[every.places[name]]]
        for row, end, tighter in zip(ends, given.support, (np.maximum, np.minimum), strict=True):
            if not is_traced(end):
                row[places] = tighter(row[places], np.broadcast_to(end, shape).ravel())
        own = as_traced_array([entries[k] for k in places]).reshape(shape)[()]
        count = len(places) if is_wide and not given.batch_shape + given.event_shape else 1
        if count > 1:
            element = Traced(tape, tape.add(Node("element", (), None, Kind.COUNT, False)))
            own = own.ravel()[element]
        value = np.sum(call_traced(given._checked_logpdf, tape, own))
        yield _Prior(names, value, count, Sketch.of(given, tape).arguments)


def _by_count(tape: Tape, priors: list[_Prior]) -> tuple[tuple[int, int], ...]:
    """Each number of entries, with the node that is the sum of the priors that have so many."""
    return tuple(
        (count, index_on(tape, sum(own.value for own in priors if own.n_entries == count)))
        for count in sorted({own.n_entries for own in priors})
    )


def _require_priors(variables: Variables, names: list[str], is_bayesian: bool) -> None:
    for name in names:
        if names.count(name) > 1 or name not in variables.names:
            raise ValueError(f"{name!r} has a prior, so it cannot have another or be in fixed.")
    if is_bayesian and (lacking := [name for name in variables.names if name not in names]):
        raise ValueError(
            f"prior has nothing for {', '.join(lacking)}. Give each parameter a distribution, or "
            "hold it at the model's value with fixed."
        )


def _narrow_to_ranges(tape: Tape, arguments: list[Argument], ends: np.ndarray) -> None:
    """A parameter that is itself a scale or a probability is kept in that range."""
    for argument in arguments:
        node = tape.nodes[argument.node]
        if node.operation == "parameter" and (own := _OF_LINKS.get(argument.range.link)):
            ends[:, node.detail] = (
                max(ends[0, node.detail], own[0]),
                min(ends[1, node.detail], own[1]),
            )


def _narrow_to_bounds(every: Variables, bounds: Intervals | None, ends: np.ndarray) -> None:
    bounds = {} if bounds is None else bounds
    checks.require_type(bounds, "bounds", Mapping, "a dict of (lower, upper) by name")
    every.require(bounds, "bounds")
    for name, given in bounds.items():
        label, shape, places = f"bounds[{name!r}]", every.shapes[name], every.places[name]
        pair = checks.as_list(given)
        pair = [
            as_parameter(side * math.inf if end is None else end, label)
            for side, end in zip((-1, 1), pair if len(pair) == 2 else (), strict=False)
        ]
        if (
            not pair
            or any(end.shape not in ((), shape) for end in pair)
            or not np.less(*pair).all()
        ):
            raise ValueError(
                f"{label} is {given!r}; pass (lower, upper), with lower < upper. Each is a number, "
                "which may be infinite, or has the parameter's own shape."
            )
        ends[0, places] = np.maximum(ends[0, places], pair[0].ravel())
        ends[1, places] = np.minimum(ends[1, places], pair[1].ravel())
