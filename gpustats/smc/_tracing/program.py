"""A model's functions, traced into the four stages that the back ends run."""

import functools
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpustats._compiler.calling import call_traced
from gpustats._compiler.tape import Kind, Node, Stage, Tape
from gpustats._compiler.values import Traced, as_traced_array, index_on
from gpustats._compiler.variables import Variables
from gpustats._runtime.arrays import FLOAT64
from gpustats.distributions.base import Distribution, MissingMethodError
from gpustats.smc._angles import Angles
from gpustats.smc._records import Structure
from gpustats.smc._tracing import source
from gpustats.smc._tracing.generator import Generator
from gpustats.smc._tracing.states import StateLayout

Function = Callable[..., Any]


class Functions(NamedTuple):
    initial: Function
    transition: Function
    observe: Function
    transition_logpdf: Function | None
    proposal: Function | None


class Program(Structure):
    """The stages of a model. Each has a tape of its own, whose inputs are these.

    "parameter" and "time"; "datum", the covariates and then the observation; "state", and for the
    density "next".
    """

    def __init__(self, functions: Functions, parameters: Variables, covariates: Variables) -> None:
        self.functions, self.parameters, self.covariates = functions, parameters, covariates
        with np.errstate(all="ignore"):
            self._trace()
            first = self.source
            self._trace()
        if self.source != first:
            raise ValueError(
                "The model's functions computed something else when called again. Draw only from "
                "the rng that is passed in, and keep nothing between calls."
            )

    def _trace(self) -> None:
        start = _Tracing(self)
        state = call_traced(self.functions.initial, start.tape, start.rng, start.namespace(False))
        self.state = StateLayout(state)
        self.state_size, self.state_names = self.state.size, self.state.names
        self.initial = Stage(start.tape, start.entries(state, "initial"))

        # An entry is a count if it starts as one, or the same for all, and every step keeps it so.
        counts = {d for d, node in enumerate(self.initial.nodes()) if _is_exact(node)}
        while True:
            self.counts = tuple(sorted(counts))
            self.simulate = _Tracing(self).simulate()
            self.advance = _Tracing(self).advance()
            for stage in self.simulate, self.advance:
                counts &= {d for d, node in enumerate(stage.nodes()) if _is_count(node)}
            if len(counts) == len(self.counts):
                break
        self.angles = self._find_angles()
        self.density = _Tracing(self).density() if self.functions.transition_logpdf else None
        self.is_light = source.is_light(self.advance)
        stages = source.Stages(self.initial, self.advance, self.simulate, self.density)
        self.source, self.row_fields = source.write(self, stages, self.parameters.labels)

    def _find_angles(self) -> Angles:
        """The entries that every step wraps, or that start wrapped and are then kept."""
        firsts = [_turn(self.initial.tape, index, {}) for index in self.initial.results]
        results, kept = self.simulate.results[: self.state_size], dict(enumerate(firsts))
        lows = {
            d: _turn(self.simulate.tape, index, {d: kept[d]}) for d, index in enumerate(results)
        }
        return tuple(
            (d, low) for d, low in lows.items() if low is not None and d not in self.counts
        )

    def data_dtype(self, dtype: np.dtype) -> np.dtype:
        return FLOAT64

    def resolution(self, dtype: np.dtype) -> float:
        """The noise is not known, so the test is whether a cloud spans a hundred or so floats."""
        return 1 / (64 * float(np.finfo(dtype).eps))

    @functools.cached_property
    def noisy(self) -> tuple[bool, ...]:
        """For each entry, whether a step adds to it anything random."""
        tape = self.advance.tape
        return tuple(
            any(tape.nodes[i].operation in source.DRAWS for i in tape.needed_for([result]))
            for result in self.advance.results[: self.state_size]
        )

    def parameters_of_steps(self) -> set[str]:
        """The labels of those that matter after the initial draw."""
        needed = (self.advance.tape.nodes[i] for i in self.advance.order)
        labels = self.parameters.labels
        return {labels[node.detail] for node in needed if node.operation == "parameter"}


def _turn(tape: Tape, index: int, kept: dict[int, float | None]) -> float | None:
    """Where its turn begins, if the value is wrapped into one. `kept` says it of the state."""
    name, arguments, detail = tape.nodes[index][:3]
    constants = [tape.value_of(argument) for argument in arguments]
    match name, *constants:
        case ("state",):
            return kept.get(detail)
        case "arctan2", _, _:
            return -np.pi
        case "remainder", None, float(period) if math.isclose(period, 2 * np.pi, rel_tol=1e-4):
            return 0.0
        case "add" | "subtract", None, float(shift):
            low = _turn(tape, arguments[0], {})
            return None if low is None else low + (shift if name == "add" else -shift)
        case "add", float(shift), None:
            low = _turn(tape, arguments[1], {})
            return None if low is None else low + shift
        case "where", _, _, _:
            either = [_turn(tape, argument, kept) for argument in arguments[1:]]
            return either[0] if None not in either else None
    return None


def _is_exact(node: Node) -> bool:
    return node.kind is Kind.COUNT or not node.varies


def _is_count(node: Node) -> bool:
    return node.kind is Kind.COUNT


def _number_or_vector(entries: list[Any]) -> Any:
    return entries[0] if len(entries) == 1 else as_traced_array(entries)


class _Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"p has no {name!r}, only {', '.join(vars(self)) or 'nothing'}. Name it in the model's "
            "parameters or covariates; `initial` sees no covariates."
        )


class _Tracing:
    """The tracing of one stage."""

    def __init__(self, program: Program) -> None:
        self.program, self.functions, self.tape = program, program.functions, Tape()
        self.rng, self.t = Generator(self.tape), self._input("time", 0, Kind.COUNT)

    def namespace(self, timed: bool = True) -> _Namespace:
        groups = {"parameter": self.program.parameters, "datum": self.program.covariates}
        values: dict[str, Any] = {}
        for group, variables in list(groups.items())[: 1 + timed]:
            values |= variables.traced([self._input(group, k) for k in range(variables.size)])
        return _Namespace(**values)

    def entries(self, state: Any, name: str) -> tuple[int, ...]:
        return tuple(map(self._index, self.program.state.flatten(state, name)))

    def simulate(self) -> Stage:
        """The next state, then an observation of it."""
        state = self._transition()
        observing = self._distributions("observe", self._assemble(state))
        try:
            observed = self._draw(observing)
        except MissingMethodError as error:  # A density is all that a filter needs.
            self.program.why_no_simulation = str(error)
            observed = [np.nan] * sum(math.prod(d.batch_shape + d.event_shape) for d in observing)
        self.program.observation_size = len(observed)
        return Stage(self.tape, state + tuple(self._index(entry) for entry in observed))

    def advance(self) -> Stage:
        """The next state, then its log weight."""
        first = self.program.covariates.size
        y = [self._input("datum", first + e) for e in range(self.program.observation_size)]
        state, log_weight = self._transition(), 0
        if self.functions.proposal:
            state, log_weight = self._guided(state, y)
        observing = self._distributions("observe", self._assemble(state))
        for distribution, values in _shared_out(observing, y):
            own = call_traced(distribution._logpdf_of_seen, self.tape, values)
            log_weight = log_weight + np.sum(own)
        return Stage(self.tape, (*state, self._index(log_weight)))

    def density(self) -> Stage:
        return Stage(self.tape, (self._index(self._log_density(self._state("next"))),))

    def _guided(self, unguided: tuple[int, ...], y: list[Traced]) -> tuple[tuple[int, ...], Any]:
        """The proposal's state and its correction; the transition's where a channel is missing."""
        proposing = self._distributions("proposal", self._state(), _number_or_vector(y))
        drawn = self._draw(proposing)
        proposed = self.entries(drawn, "proposal")
        correction = self._log_density(self._assemble(proposed))
        for distribution, values in _shared_out(proposing, drawn):
            correction = correction - np.sum(distribution._checked_logpdf(values))
        gap: Any = np.any(np.isnan(as_traced_array(y)))
        pairs = zip(unguided, proposed, strict=True)
        state = tuple(self.tape.apply("where", gap.index, *pair) for pair in pairs)
        return state, np.where(gap, 0, correction)

    def _input(self, name: str, position: int, kind: Kind = Kind.REAL) -> Traced:
        varies = name in ("state", "next")
        return Traced(self.tape, self.tape.add(Node(name, (), position, kind, varies)))

    def _index(self, value: Any) -> int:
        return self.tape.as_number(index_on(self.tape, value))

    def _state(self, name: str = "state") -> Any:
        counts, size = self.program.counts, self.program.state_size
        kinds = [Kind.COUNT if d in counts else Kind.REAL for d in range(size)]
        return self.program.state.assemble([self._input(name, d, kinds[d]) for d in range(size)])

    def _assemble(self, state: tuple[int, ...]) -> Any:
        return self.program.state.assemble([Traced(self.tape, index) for index in state])

    def _call(self, name: str, *arguments: Any) -> Any:
        function = getattr(self.functions, name)
        return call_traced(function, self.tape, *arguments, self.namespace(), self.t)

    def _transition(self) -> tuple[int, ...]:
        return self.entries(self._call("transition", self._state(), self.rng), "transition")

    def _log_density(self, following: Any) -> Any:
        value = as_traced_array(self._call("transition_logpdf", following, self._state()))
        if value.size != 1:
            raise ValueError(f"transition_logpdf gave {value.size} numbers; return their sum.")
        return value.item()

    def _distributions(self, name: str, *arguments: Any) -> tuple[Distribution, ...]:
        given = self._call(name, *arguments)
        found = tuple(given) if isinstance(given, tuple | list) else (given,)
        if not found or not all(isinstance(entry, Distribution) for entry in found):
            raise TypeError(
                f"{name} returned {given!r}; return a distribution such as smc.Normal(x, 1), or a "
                "tuple of them."
            )
        return found

    def _draw(self, distributions: tuple[Distribution, ...]) -> list[Any]:
        drawn = [call_traced(self.rng.draw, self.tape, each) for each in distributions]
        return [entry for each in drawn for entry in as_traced_array(each).flat]


def _shared_out(
    distributions: tuple[Distribution, ...], values: list[Any]
) -> Iterator[tuple[Distribution, Any]]:
    """Each distribution with its share of the values, in its own shape."""
    for distribution in distributions:
        shape = distribution.batch_shape + distribution.event_shape
        own, values = values[: math.prod(shape)], values[math.prod(shape) :]
        yield distribution, as_traced_array(own).reshape(shape)[()]
