"""The parameters of a hidden Markov model."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpustats._latent.model import are_distributions
from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats._runtime.batch import Parameters, broadcast_batches
from gpustats._runtime.labels import NO_LABELS
from gpustats._runtime.probabilities import from_logits, from_probabilities
from gpustats.hmm.emissions import Categorical, Emission
from gpustats.hmm.general import GeneralModel, Logistic

_WithLogs = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False, init=False)
class TimeVarying(Parameters):
    """Transitions that change from step to step.

    Parameters
    ----------
    matrices : (..., N, S, S) array
        Matrix t leads from step t of a sequence to step t + 1, so T steps need T - 1 of them. Any
        more lead into the future, for `forecast` and for a filter that is to go on. With `lengths`
        or `by`, a matrix for each row of the data leads on from that row.
    """

    matrices: np.ndarray
    log_matrices: np.ndarray = field(init=False, repr=False)

    def __init__(self, matrices: ArrayLike) -> None:
        self._build(*from_probabilities(matrices, "matrices", "N", "S", "S"))

    @classmethod
    def from_logits(cls, logits: ArrayLike) -> Self:
        """The transitions whose rows are the softmax of those of `logits`."""
        transition = cls._unchecked()
        transition._build(*from_logits(logits, "logits", "N", "S", "S"))
        return transition

    def _build(self, matrices: np.ndarray, logs: np.ndarray) -> None:
        self._settle(matrices=(matrices, 3), log_matrices=(logs, 3))

    @property
    def batch_shape(self) -> Shape:
        return self.matrices.shape[:-3]


class _OrGeneral(Parameters):
    def __new__(cls, *args: Any, **options: Any) -> Any:
        given = (*args, *options.values())
        if any(isinstance(own, Logistic | str) or are_distributions(own) for own in given):
            return GeneralModel(*args, **options)
        return super().__new__(cls)


@dataclass(frozen=True, eq=False, init=False)
class Model(_OrGeneral):
    """A hidden Markov model with S states, or a batch of them.

    The parameters are copied, checked, broadcast to one batch shape, and kept as read-only float64
    NumPy arrays. Emissions from `distributions`, `Logistic` transitions or an `initial` of
    "stationary" give a `GeneralModel` instead.

    Parameters
    ----------
    initial : (..., S) array
        The probabilities of the state at the first observation.
    transition : (..., S, S) array or TimeVarying
        ``transition[i, j]`` is the probability of j next, given i now. Rows sum to one.
    emission : Categorical, Gaussian, Mixture, Poisson, Multinomial or Precomputed

    Examples
    --------
    >>> coins = Categorical([[0.5, 0.5], [0.1, 0.9]])
    >>> Model([1, 0], [[0.9, 0.1], [0.2, 0.8]], coins).n_states
    2
    """

    initial: np.ndarray
    transition: np.ndarray | TimeVarying
    emission: Any  # an Emission, whose parameters depend on its class
    log_initial: np.ndarray = field(init=False, repr=False)
    log_transition: np.ndarray = field(init=False, repr=False)

    def __init__(
        self, initial: ArrayLike, transition: ArrayLike | TimeVarying, emission: Emission
    ) -> None:
        label = "hmm.Categorical(probabilities), hmm.Gaussian(means, covariances) or their like"
        checks.require_type(emission, "emission", Emission, label)
        if not isinstance(transition, TimeVarying):
            transition = from_probabilities(transition, "transition", "S", "S")
        self._build(from_probabilities(initial, "initial", "S"), transition, emission)

    @classmethod
    def from_logits(
        cls, initial: ArrayLike, transition: ArrayLike | TimeVarying, emission: ArrayLike | Emission
    ) -> Self:
        """The model whose probabilities are the softmax of each row of three tables.

        `emission` is an (..., S, V) table of logits for symbols. Emissions and `TimeVarying`
        transitions are used as they are.
        """
        if not isinstance(transition, TimeVarying):
            transition = from_logits(transition, "transition", "S", "S")
        if not isinstance(emission, Emission):
            emission = Categorical.from_logits(emission)
        model = cls._unchecked()
        model._build(from_logits(initial, "initial", "S"), transition, emission)
        return model

    def _build(
        self, initial: _WithLogs, transition: _WithLogs | TimeVarying, emission: Any
    ) -> None:
        n_states, own_axes = initial[0].shape[-1], 2
        if isinstance(transition, TimeVarying):
            transition, own_axes = (transition.matrices, transition.log_matrices), 3
        checks.require_trailing(transition[0], "transition", (n_states,) * 2, "to match initial")
        shapes = {"initial": initial[0].shape[:-1], "transition": transition[0].shape[:-own_axes]}
        if isinstance(emission, Parameters):
            shapes["emission"] = emission.batch_shape
        batch = broadcast_batches(**shapes)
        if getattr(emission, "n_states", n_states) != n_states:
            raise ValueError(f"emission has {emission.n_states} states, but initial {n_states}.")
        self._settle(
            initial=(np.broadcast_to(initial[0], (*batch, n_states)), 1),
            transition=(transition[0], own_axes),
            log_initial=(initial[1], 1),
            log_transition=(transition[1], own_axes),
        )
        fields = vars(self)
        fields["emission"] = emission._broadcast_to(batch) if "emission" in shapes else emission
        if own_axes == 3:
            fields["transition"] = TimeVarying._unchecked(
                matrices=self.transition, log_matrices=self.log_transition
            )
        if labels := getattr(emission, "_labels", None):
            fields.update(vars(self._with_labels(labels)))

    @cached_property
    def batch_shape(self) -> Shape:
        return self.initial.shape[:-1]

    @cached_property
    def n_states(self) -> int:
        return self.initial.shape[-1]

    @property
    def n_parameters(self) -> int:
        """How many free parameters one member has. Time-varying transitions count as given."""
        rows = 1 if self._varies else 1 + self.n_states
        return rows * (self.n_states - 1) + self.emission.n_parameters

    @property
    def symbols(self) -> np.ndarray | None:
        """What the columns of a `Categorical` stand for, if they have names."""
        return (self._labels or NO_LABELS).symbols

    @property
    def failed(self) -> np.ndarray:
        """Which members a fit failed for. Their parameters, and all results from them, are NaN."""
        return np.isnan(self.initial[..., 0])

    @cached_property
    def _varies(self) -> bool:
        return isinstance(self.transition, TimeVarying)

    @cached_property
    def _log_matrices(self) -> np.ndarray:
        """(members, N, S, S), with N = 1 unless they vary."""
        shape = self.log_transition.shape[-3:] if self._varies else (1, *(self.n_states,) * 2)
        return self.log_transition.reshape(math.prod(self.batch_shape), *shape)

    def _require_matrices(self, count: int, purpose: str) -> None:
        if self._varies and (own := self._log_matrices.shape[1]) < count:
            raise ValueError(f"transition has {own} matrices, but {purpose} needs {count}.")

    def _with_rows_in(self, order: np.ndarray) -> Self:
        """With the matrices of those rows in turn."""
        assert isinstance(self.transition, TimeVarying)
        varying = self.transition._map(lambda array: array.take(order, axis=-3))
        return self._replace(transition=varying, log_transition=varying.log_matrices)

    def _flat(self) -> Self:
        return self._reshape((math.prod(self.batch_shape),))


def require_model(model: Any, name: str = "model") -> Model:
    if type(model) is not Model:
        checks.require_type(model, name, Model, "an hmm.Model")
    return model
