"""What filtering, smoothing and simulating return."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from gpustats._compiler.variables import Variables
from gpustats._runtime.arrays import Array, Shape
from gpustats._runtime.batch import Batched, labelled
from gpustats.smc._backend import Call

_OF_MEMBERS = frozenset({"log_likelihood", "particles", "log_weights", "next_step", "lengths"})


class _OfStates(Batched):
    """A record that indexes like an array of its batch shape, and by the state's names."""

    _of_states: ClassVar[frozenset[str]]  # the fields whose last axis is the state
    state_names: tuple[str, ...] | None
    lengths: np.ndarray | None = None
    _has_rows = True

    @classmethod
    def _of_steps(cls) -> list[str]:
        """The fields that have an axis of steps."""
        names = cls.__dataclass_fields__
        return [name for name in names if name not in _OF_MEMBERS and name != "state_names"]

    def __getitem__(self, index: Any) -> Self:
        if isinstance(index, str):
            return self._entry(index)
        if self.lengths is None:
            return super().__getitem__(index)
        lengths, ends = self.lengths[index], self.lengths.cumsum()[index]
        if lengths.ndim > 1:
            raise IndexError("A ragged batch has one axis.")
        firsts = np.reshape(ends - np.cumsum(lengths), -1)
        rows = firsts.repeat(lengths) + np.arange(lengths.sum())
        if self._labels and self._labels.order is not None:
            rows = self._labels.order[rows]
        fields = {
            name: value[index if name in _OF_MEMBERS else rows] if hasattr(value, "ndim") else value
            for name, value in self._fields().items()
        }
        fields["lengths"] = lengths if lengths.ndim else None
        return self._from_fields(fields)._labelled_as(self, index)

    def _entry(self, name: str) -> Self:
        """One field of the state, with its own axes in place of the state's, or one entry of it."""
        labels, fields = self.state_names or (), self._fields()
        named = Variables.of_labels(labels)
        if name not in named.names + labels:
            known = ", ".join(named.names or ["none: it is not a named tuple"])
            raise KeyError(f"The state has no entry {name!r}. Its names are {known}.")
        chosen = {
            key: array[..., labels.index(name)] if name in labels else named.split(array)[name]
            for key in self._of_states
            if (array := fields[key]) is not None
        }
        return labelled(self._from_fields(fields | chosen | {"state_names": None}), self._labels)


def given(call: Call, record: Any, batch: Shape, is_ragged: bool) -> dict[str, Any]:
    """The fields of a primitive's named tuple, as the caller gets them."""
    arrays = call.give_all(record, (-1,) if is_ragged else batch)
    return dict(zip(record._fields, arrays, strict=True))


@dataclass(frozen=True, eq=False)
class FilterResult(_OfStates):
    """The result of `filter`. ``result[i]`` is a member, and ``result["x"]`` the state's x.

    In a ragged batch, (..., T) stands for the concatenated rows. What was not asked for is None.

    Attributes
    ----------
    log_likelihood : (...) float64 array
        Of all observations so far, those behind `after` included. Its exponential is an unbiased
        estimate of the likelihood.
    step_log_likelihood : (..., T) float64 array
        Of each observation, given the earlier ones.
    mean, variance : (..., T, D) arrays
        Of the state at each step, given the observations up to that step. Those of an entry that
        the model wraps into one turn are circular.
    quantiles : (..., T, Q, D) array
        Likewise.
    ess : (..., T) array
        The effective sample size at each step, before resampling.
    particles, log_weights : (..., P, D) and (..., P) arrays
        After the last step. The weights are normalised.
    past_particles, past_log_weights : (..., T, P, D) and (..., T, P) arrays
        At each step, before resampling.
    ancestors : (..., T, P) int32 array
        For each particle that leaves a step, which of that step's `past_particles` it is.
    next_step : int or (...) array
        The number `t` of the step that would come next.
    state_names : tuple of str
    lengths : (B,) array
    """

    log_likelihood: Array
    step_log_likelihood: Array
    mean: Array
    variance: Array
    quantiles: Array | None
    ess: Array
    particles: Array | None
    log_weights: Array | None
    past_particles: Array | None
    past_log_weights: Array | None
    ancestors: Array | None
    next_step: int | np.ndarray
    state_names: tuple[str, ...] | None
    lengths: np.ndarray | None

    _shown = "log_likelihood", "mean", "ess", "particles", "state_names"
    _of_states = frozenset({"mean", "variance", "quantiles", "particles", "past_particles"})

    @property
    def batch_shape(self) -> Shape:
        return self.log_likelihood.shape


@dataclass(frozen=True, eq=False)
class SmoothResult(_OfStates):
    """The result of `smooth`. It indexes like a `FilterResult`.

    Attributes
    ----------
    paths : (..., T, M, D) array
        M equally likely paths of the state, given all the observations.
    mean, variance : (..., T, D) arrays
        Of those paths.
    log_likelihood : (...) float64 array
    state_names : tuple of str
    lengths : (B,) array
    """

    paths: Array
    mean: Array
    variance: Array
    log_likelihood: Array
    state_names: tuple[str, ...] | None
    lengths: np.ndarray | None

    _of_states = frozenset({"paths", "mean", "variance"})

    @property
    def batch_shape(self) -> Shape:
        return self.log_likelihood.shape


@dataclass(frozen=True, eq=False)
class Simulation(_OfStates):
    """The result of `simulate`. It indexes like a `FilterResult`.

    Attributes
    ----------
    observations : (..., T, E) float64 array
    states : (..., T, D) array
    state_names : tuple of str
    """

    observations: Array
    states: Array
    state_names: tuple[str, ...] | None

    _of_states = frozenset({"states"})

    @property
    def batch_shape(self) -> Shape:
        return self.observations.shape[:-2]
