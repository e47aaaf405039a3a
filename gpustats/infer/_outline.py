"""A user's function, traced once: its tape, and the distributions that it returned."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpustats._compiler.calling import call_traced
from gpustats._compiler.tape import Kind, Node, Tape
from gpustats._compiler.values import Traced, as_traced_array, index_on, is_traced
from gpustats._compiler.variables import Variables
from gpustats._runtime.arrays import Shape
from gpustats.distributions import Distribution
from gpustats.distributions._ranges import Range
from gpustats.distributions.base import ranges_of

MOST_PARAMETERS = 512


class Argument(NamedTuple):
    """One traced number among a distribution's parameters."""

    kind: Any
    name: str
    node: int

    @property
    def range(self) -> Range:
        return ranges_of(self.kind)[self.name]


class Sketch(NamedTuple):
    """A distribution, with node numbers in place of the parameters that are traced."""

    kind: Any
    plain: dict[str, Any]
    nodes: dict[str, np.ndarray]
    inner: dict[str, "Sketch"]
    shape: Shape  # of its values, for one row

    @classmethod
    def of(cls, distribution: Distribution, tape: Tape) -> "Sketch":
        shape = distribution.batch_shape + distribution.event_shape
        found = cls(type(distribution), {}, {}, {}, shape)
        for name, value in distribution._parameters().items():
            if isinstance(value, Distribution):
                found.inner[name] = cls.of(value, tape)
            elif is_traced(value):
                entries = as_traced_array(value)
                nodes = [tape.as_number(index_on(tape, entry)) for entry in entries.flat]
                found.nodes[name] = np.reshape(nodes, entries.shape)
            else:
                found.plain[name] = value
        return found

    @property
    def arguments(self) -> list[Argument]:
        own = [
            Argument(self.kind, n, int(i)) for n, nodes in self.nodes.items() for i in nodes.flat
        ]
        return own + [argument for inner in self.inner.values() for argument in inner.arguments]

    def traced(self, stand_in: Callable[[Argument], Any]) -> Distribution:
        """With `stand_in` of each argument in its place."""
        values: dict[str, Any] = {
            name: inner.traced(stand_in) for name, inner in self.inner.items()
        }
        for name, nodes in self.nodes.items():
            entries = [stand_in(Argument(self.kind, name, int(i))) for i in nodes.flat]
            values[name] = as_traced_array(entries).reshape(nodes.shape)[()]
        return self.kind(**self.plain, **values)

    def filled(self, table: np.ndarray, places: Mapping[int, int]) -> Distribution:
        """With arrays, from a table whose last axis has each node's values at its place."""
        values: dict[str, Any] = {n: inner.filled(table, places) for n, inner in self.inner.items()}
        for name, nodes in self.nodes.items():
            own = table[..., [places[i] for i in nodes.flat]]
            n_own_axes = len(ranges_of(self.kind)[name].axes)
            spare = 0 if self.kind._is_elliptical else len(self.shape) + n_own_axes - nodes.ndim
            values[name] = own.reshape(table.shape[:-1] + (1,) * spare + nodes.shape)
        found = self.kind._unchecked(**self.plain, **values)
        batch = table.shape[:-1] + self.shape[: len(self.shape) - len(found.event_shape)]
        found.batch_shape = np.broadcast_shapes(found.batch_shape, batch)
        return found


class Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"p has no {name!r}, only {', '.join(vars(self))}. Name it in the model's parameters "
            "or covariates; a prior sees no covariates."
        )


class Outline:
    """What the members of a batch of models share. It holds no function, so it can be pickled.

    The tape's inputs are "parameter", by its place among all the entries, and "datum", by the
    number of its array and its place in a row of that. The arrays are the covariates, then the
    observations, then the weights.
    """

    def __init__(
        self, function: Callable[[Any], Any], parameters: Variables, covariates: Mapping[str, Shape]
    ) -> None:
        self.parameters, self.covariates = parameters, dict(covariates)
        if not 0 < parameters.size <= MOST_PARAMETERS:
            raise ValueError(
                f"The parameters have {parameters.size} entries in all; a model takes from 1 to "
                f"{MOST_PARAMETERS}. Pass what is known of each row as covariates."
            )
        self._trace(function)
        first = self.fingerprint
        self._trace(function)
        if self.fingerprint != first:
            raise ValueError(
                "The model's function computed something else when called again. It must draw no "
                "random numbers, and keep nothing between calls."
            )

    def _trace(self, function: Callable[[Any], Any]) -> None:
        self.tape = tape = Tape()
        values = self.parameters.traced(self.traced_parameters(tape))
        for number, (name, shape) in enumerate(self.covariates.items()):
            values |= Variables({name: shape}).traced(data_on(tape, number, math.prod(shape)))
        with np.errstate(all="ignore"):
            given = call_traced(function, tape, Namespace(**values))
        self.is_tuple = isinstance(given, tuple | list)
        found = tuple(given) if self.is_tuple else (given,)
        if not found or not all(isinstance(entry, Distribution) for entry in found):
            raise TypeError(
                f"The model's function returned {given!r}; return the distribution of one row, "
                "such as Normal(that, p.sigma), or a tuple of them."
            )
        self.sketches = tuple(Sketch.of(distribution, tape) for distribution in found)
        self.n_channels = sum(math.prod(sketch.shape) for sketch in self.sketches)
        is_number = not self.is_tuple and not self.sketches[0].shape
        self.row_shape: Shape = () if is_number else (self.n_channels,)
        self.fingerprint = repr((tape.nodes, signature_of(self))), *map(_key, self.sketches)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outline) and other.fingerprint == self.fingerprint

    @property
    def arguments(self) -> list[Argument]:
        return [argument for sketch in self.sketches for argument in sketch.arguments]

    def traced_parameters(self, tape: Tape) -> list[Traced]:
        nodes = (Node("parameter", (), k, Kind.REAL, False) for k in range(self.parameters.size))
        return [Traced(tape, tape.add(node)) for node in nodes]

    def shared_out(
        self, stand_in: Callable[[Argument], Any], y: Sequence[Any]
    ) -> Iterator[tuple[Distribution, Any]]:
        """Each distribution with its channels of a row, in its own shape."""
        for sketch in self.sketches:
            own, y = y[: math.prod(sketch.shape)], y[math.prod(sketch.shape) :]
            yield sketch.traced(stand_in), as_traced_array(own).reshape(sketch.shape)[()]


def signature_of(outline: Outline) -> dict[str, Any]:
    """What must match between a saved model and the one that lends its function."""
    return {
        "parameters": list(outline.parameters.shapes.items()),
        "covariates": list(outline.covariates.items()),
        "row_shape": outline.row_shape,
    }


def data_on(tape: Tape, array: int, width: int) -> list[Traced]:
    nodes = (Node("datum", (), (array, j), Kind.REAL, True) for j in range(width))
    return [Traced(tape, tape.add(node)) for node in nodes]


def _key(sketch: Sketch) -> Any:
    values = {name: np.asarray(own).tolist() for name, own in (sketch.plain | sketch.nodes).items()}
    return sketch.kind, repr(values), *map(_key, sketch.inner.values())
