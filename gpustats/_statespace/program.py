"""Tracing a function from parameters to matrices, with the derivatives that lead back."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpustats._compiler.calling import call_traced
from gpustats._compiler.derivatives import gradient, indices_of
from gpustats._compiler.tape import Kind, Node, Tape
from gpustats._compiler.values import as_traced_array, index_on, traced
from gpustats._runtime import checks
from gpustats._statespace.layout import Layout, Matrices, with_independent_noise
from gpustats._statespace.records import DIFFUSE
from gpustats._statespace.system import OneShock, System


class Results(NamedTuple):
    """The slots of a row that are not zero, and the node for each."""

    slots: tuple[int, ...]
    nodes: tuple[int, ...]


class Program:
    """A model as a tape, whose inputs are "parameter" and "covariate".

    `build` takes a list of each, and returns a System. `fixed` and `varying` fill the rows of
    `layout`. `through_fixed` and `through_varying` are the derivatives, by the parameters, of a
    row's entries times the inputs "weight". `covariances` has the nodes of each, as given, and
    `offsets` those of the observation intercept. Results have the first `n_shown` states, or all.
    """

    def __init__(
        self, build: Callable[..., System], n_parameters: int, n_covariates: int, n_shown: int = 0
    ) -> None:
        self.tape, self.n_parameters, self.n_covariates = Tape(), n_parameters, n_covariates
        self._parameters = [self._input("parameter", i) for i in range(n_parameters)]
        covariates = [self._input("covariate", i) for i in range(n_covariates)]
        system = call_traced(build, self.tape, self._parameters, covariates)
        checks.require_type(system, "What the function returns", System, "a kalman.System")
        self._zero, self._by_step = self.tape.constant(0), {own.index for own in covariates}
        shock = np.zeros(0, int)
        if isinstance(system.process_covariance, OneShock):
            shock = self._nodes_of(_objects(system.process_covariance.vector))
            system = replace(system, process_covariance=0)
        matrices, initial, stationary = _arrays_of(system)
        size = len(matrices.transition)
        self.state_names = _checked_names(system.state_names, size)
        self.n_diffuse = len(_diffuse_states(system.diffuse, size))
        given = matrices.process, matrices.noise, initial[1:]
        names = "process_covariance", "observation_covariance", "initial_covariance"
        self.covariances = dict(zip(names, map(self._nodes_of, given), strict=True))
        noise = self.covariances["observation_covariance"]
        is_correlated = bool((noise != self._zero)[~np.eye(len(noise), dtype=bool)].any())
        matrices, initial = with_independent_noise(matrices, initial, is_correlated)
        nodes, start = Matrices(*map(self._nodes_of, matrices)), self._nodes_of(initial)
        for index, node in enumerate(self.tape.nodes):
            if not self._by_step.isdisjoint(node.arguments):
                self._by_step.add(index)
        constants = Matrices(*(self._constants_of(own) for own in nodes))
        self.offsets = nodes.offset[:, 0]
        self._of_means = nodes.transition, nodes.drift, nodes.loading, nodes.offset, start[0]
        if len(shock):
            constants.process[...] = np.nan
        options = n_shown or size, stationary, self.n_diffuse > 0, len(shock) > 0
        self.layout = Layout.of(constants, [*map(self.varies, nodes)], *options)

        rows: tuple[list[Any], list[Any]] = [], []
        for pattern, own in zip(self.layout.patterns, nodes, strict=True):
            rows[pattern.varies].extend(own[pattern.free])
        rows[0].extend([*shock, *self._of_stationary(nodes, stationary), *start.flat])
        if self.varies(np.array(rows[0])):
            raise ValueError(
                "The initial state depends on a covariate. A stationary start needs states whose "
                "dynamics do not vary in time; else give initial_covariance, or make them diffuse."
            )
        self.fixed, self.varying = map(self._results, rows)

    def varies(self, nodes: np.ndarray) -> bool:
        return not self._by_step.isdisjoint(nodes.flat)

    @functools.cached_property
    def only_in_covariances(self) -> set[int]:
        """The parameters that no other matrix depends on."""
        needed = self.tape.needed_for(index for own in self._of_means for index in own.flat)
        used = {
            self.tape.nodes[i].detail for i in needed if self.tape.nodes[i].operation == "parameter"
        }
        return {*range(self.n_parameters)} - used

    @functools.cached_property
    def through_fixed(self) -> Results:
        return self._through(self.fixed)

    @functools.cached_property
    def through_varying(self) -> Results:
        return self._through(self.varying)

    def _input(self, name: str, place: int) -> Any:
        return traced(self.tape, self.tape.add(Node(name, (), place, Kind.REAL, True)))

    def _nodes_of(self, matrix: np.ndarray) -> np.ndarray:
        nodes = [self.tape.as_number(index_on(self.tape, entry)) for entry in matrix.flat]
        found = [self._zero if self.tape.value_of(index) == 0 else index for index in nodes]
        return np.reshape(found, matrix.shape)

    def _constants_of(self, nodes: np.ndarray) -> np.ndarray:
        values = [self.tape.value_of(index) for index in nodes.flat]
        if any(value is not None and not np.isfinite(value) for value in values):
            raise ValueError("The model's matrices have an entry that is not finite.")
        return np.array(values, float).reshape(nodes.shape)

    def _of_stationary(self, nodes: Matrices, states: tuple[int, ...]) -> list[int]:
        own = list(states)
        if (np.delete(nodes.transition[own], own, axis=1) != self._zero).any():
            raise ValueError(
                "A state that is not diffuse is driven by one that is, so it has no stationary "
                "distribution. Make it diffuse too, or give initial_covariance."
            )
        block = np.ix_(own, own)
        return [*nodes.transition[block].flat, *nodes.drift[0, own], *nodes.process[block].flat]

    def _results(self, nodes: Any) -> Results:
        slots = tuple(slot for slot, index in enumerate(nodes) if index != self._zero)
        return Results(slots, tuple(int(nodes[slot]) for slot in slots))

    def _through(self, results: Results) -> Results:
        weights: dict[int, Any] = {}
        for slot, index in zip(*results, strict=True):
            if self.tape.value_of(index) is None:
                weights[index] = weights.get(index, 0) + self._input("weight", slot)
        total = sum(weight * traced(self.tape, index) for index, weight in weights.items())
        return self._results(indices_of(self.tape, gradient(total, self._parameters)))


def _arrays_of(system: System) -> tuple[Matrices, np.ndarray, tuple[int, ...]]:
    """Arrays of objects: the matrices and the initial state. Then the stationary states."""
    transition = np.atleast_2d(_objects(system.transition_matrix))
    loading, size = np.atleast_2d(_objects(system.observation_matrix)), len(transition)
    n_channels = len(loading)
    _require_shape(transition, "transition_matrix", size, size)
    _require_shape(loading, "observation_matrix", n_channels, size)
    matrices = Matrices(
        transition,
        _covariance(system.process_covariance, "process_covariance", size),
        _vector(system.state_intercept, "state_intercept", size)[None],
        loading,
        _covariance(system.observation_covariance, "observation_covariance", n_channels),
        _vector(system.observation_intercept, "observation_intercept", n_channels)[:, None],
    )
    diffuse, mean = _diffuse_states(system.diffuse, size), system.initial_mean
    initial, stationary = np.zeros((1 + size, size), object), []
    if system.initial_covariance is not None:
        initial[1:] = _covariance(system.initial_covariance, "initial_covariance", size)
    elif (stationary := [i for i in range(size) if i not in diffuse]) and mean is not None:
        raise ValueError("initial_mean needs initial_covariance; a stationary start has its own.")
    initial[0] = _vector(0.0 if mean is None else mean, "initial_mean", size)
    for i in diffuse:
        initial[1 + i], initial[1:, i], initial[1 + i, i] = 0.0, 0.0, DIFFUSE
    return matrices, initial, tuple(stationary)


def _objects(value: Any) -> np.ndarray:
    return as_traced_array(value).view(np.ndarray)


def _require_shape(array: np.ndarray, name: str, *shape: int) -> None:
    if array.shape != shape or not array.size:
        raise ValueError(
            f"{name} has shape {array.shape}; it must be {shape}. Write it for one series and one "
            "step: batch axes come from the parameters, and what varies from the covariates."
        )


def _vector(value: Any, name: str, size: int) -> np.ndarray:
    vector = _objects(value)
    vector = vector if vector.ndim else vector.repeat(size)
    _require_shape(vector, name, size)
    return vector


def _covariance(value: Any, name: str, size: int) -> np.ndarray:
    matrix = _objects(value)
    if matrix.ndim < 2:
        matrix, diagonal = np.zeros((size, size), object), _vector(matrix, name, size)
        matrix[np.diag_indices(size)] = diagonal
    _require_shape(matrix, name, size, size)
    return matrix


def _diffuse_states(diffuse: Any, size: int) -> list[int]:
    if isinstance(diffuse, bool | np.bool):
        return list(range(size * bool(diffuse)))
    return sorted({checks.as_integer(i, "diffuse", 0, size - 1) for i in checks.as_list(diffuse)})


def _checked_names(names: Any, size: int) -> tuple[str, ...] | None:
    if names is not None and len(names := checks.as_list(names)) != size:
        raise ValueError(f"state_names has {len(names)} names, for {size} states.")
    return None if names is None else tuple(map(str, names))
