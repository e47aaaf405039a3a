"""The parameters of a hidden Markov model."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import ArrayLike, Shape
from gpustats._core.batch import Parameters, broadcast_batches
from gpustats._core.probabilities import from_logits, from_probabilities

_WithLogs = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False, init=False)
class Categorical(Parameters):
    """Emissions of the symbols 0, ..., V - 1.

    Parameters
    ----------
    probabilities : (..., S, V) array
        ``probabilities[s, v]`` is that of symbol v in state s. Rows sum to one.
    """

    probabilities: np.ndarray
    log_probabilities: np.ndarray = field(init=False, repr=False)

    def __init__(self, probabilities: ArrayLike) -> None:
        self._build(from_probabilities(probabilities, "probabilities", "S", "V"))

    @classmethod
    def from_logits(cls, logits: ArrayLike) -> Self:
        """The emissions whose rows are the softmax of those of `logits`."""
        emission = cls._unchecked()
        emission._build(from_logits(logits, "emission", "S", "V"))
        return emission

    def _build(self, rows: _WithLogs) -> None:
        self._settle(probabilities=(rows[0], 2), log_probabilities=(rows[1], 2))

    @cached_property
    def batch_shape(self) -> Shape:
        return self.probabilities.shape[:-2]

    @cached_property
    def n_states(self) -> int:
        return self.probabilities.shape[-2]

    @property
    def n_symbols(self) -> int:
        return self.probabilities.shape[-1]


@dataclass(frozen=True, eq=False, init=False)
class Model(Parameters):
    """A hidden Markov model with S states, or a batch of them.

    The parameters are copied, checked, broadcast to one batch shape, and kept as read-only float64
    NumPy arrays.

    Parameters
    ----------
    initial : (..., S) array
        The probabilities of the state at the first observation.
    transition : (..., S, S) array
        ``transition[i, j]`` is the probability of j next, given i now. Rows sum to one.
    emission : Categorical

    Examples
    --------
    >>> coins = Categorical([[0.5, 0.5], [0.1, 0.9]])
    >>> Model([1, 0], [[0.9, 0.1], [0.2, 0.8]], coins).n_states
    2
    """

    initial: np.ndarray
    transition: np.ndarray
    emission: Categorical
    log_initial: np.ndarray = field(init=False, repr=False)
    log_transition: np.ndarray = field(init=False, repr=False)

    def __init__(self, initial: ArrayLike, transition: ArrayLike, emission: Categorical) -> None:
        checks.require_type(emission, "emission", Categorical, "hmm.Categorical(probabilities)")
        self._build(
            from_probabilities(initial, "initial", "S"),
            from_probabilities(transition, "transition", "S", "S"),
            emission,
        )

    @classmethod
    def from_logits(
        cls, initial: ArrayLike, transition: ArrayLike, emission: ArrayLike | Categorical
    ) -> Self:
        """The model whose probabilities are the softmax of each row of three tables.

        `emission` is an (..., S, V) table of logits, or emissions to be used as they are.
        """
        model = cls._unchecked()
        model._build(
            from_logits(initial, "initial", "S"),
            from_logits(transition, "transition", "S", "S"),
            emission if isinstance(emission, Categorical) else Categorical.from_logits(emission),
        )
        return model

    def _build(self, initial: _WithLogs, transition: _WithLogs, emission: Categorical) -> None:
        n_states = initial[0].shape[-1]
        checks.require_trailing(transition[0], "transition", (n_states,) * 2, "to match initial")
        if emission.n_states != n_states:
            raise ValueError(f"emission has {emission.n_states} states, but initial {n_states}.")
        batch = broadcast_batches(
            initial=initial[0].shape[:-1],
            transition=transition[0].shape[:-2],
            emission=emission.batch_shape,
        )
        self._settle(
            initial=(np.broadcast_to(initial[0], (*batch, n_states)), 1),
            transition=(transition[0], 2),
            log_initial=(initial[1], 1),
            log_transition=(transition[1], 2),
        )
        vars(self)["emission"] = emission._broadcast_to(batch)

    @cached_property
    def batch_shape(self) -> Shape:
        return self.initial.shape[:-1]

    @cached_property
    def n_states(self) -> int:
        return self.initial.shape[-1]
