"""The parameters of a hidden Markov model with any distributions, or with predictors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import softmax

from gpustats import distributions
from gpustats._latent import stationary
from gpustats._latent.model import LatentModel, Parts, are_distributions
from gpustats._latent.outline import Column, Outline, Values
from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike, Shape, as_parameter
from gpustats._runtime.batch import Parameters, broadcast_batches
from gpustats._runtime.labels import NO_LABELS
from gpustats._runtime.probabilities import from_probabilities
from gpustats.hmm.emissions import Categorical, Emission, Gaussian, Poisson

# The distributions that hmm's own emissions stand for.
CLASSIC: dict[type, type[distributions.Distribution]] = {
    Gaussian: distributions.MultivariateNormal,
    Poisson: distributions.Poisson,
    Categorical: distributions.Categorical,
}


@dataclass(frozen=True, eq=False, init=False)
class Logistic(Parameters):
    """Transitions that depend on predictors: each row of the matrix is a multinomial logit.

    Parameters
    ----------
    coefficients : (..., 1 + P, S, S) array
        The intercepts, and then each predictor's slopes, of the log odds of moving from state i to
        j against staying in i. So the diagonal is zero, whatever is passed there.

    Examples
    --------
    >>> Logistic([np.zeros((2, 2)), np.ones((2, 2))]).at([np.log(3)])
    array([[0.25, 0.75],
           [0.75, 0.25]])
    """

    coefficients: np.ndarray

    def __init__(self, coefficients: ArrayLike) -> None:
        own = checks.finite_parameter(coefficients, "coefficients", "1 + P", "S", "S")
        checks.require_trailing(own, "coefficients", own.shape[-1:] * 2, "for a square matrix")
        self._settle(coefficients=(np.where(np.eye(own.shape[-1]), 0.0, own), 3))

    @property
    def batch_shape(self) -> Shape:
        return self.coefficients.shape[:-3]

    def at(self, predictors: ArrayLike) -> np.ndarray:
        """The matrices (..., S, S) at some (..., P) predictors, which broadcast with the batch."""
        z, own = as_parameter(predictors, "predictors"), self.coefficients
        checks.require_trailing(z, "predictors", (own.shape[-3] - 1,), "to match the coefficients")
        rise = (z[..., None, None] * own[..., 1:, :, :]).sum(axis=-3)
        return softmax(own[..., 0, :, :] + rise, axis=-1)


@dataclass(frozen=True, eq=False, init=False)
class GeneralModel(LatentModel):
    """A hidden Markov model with any distributions, or a batch of them.

    `Model` gives one when it is passed anything that only this takes.

    Parameters
    ----------
    initial : (..., S) array, or "stationary"
    transition : (..., S, S) array or Logistic
    emission : distribution, or a tuple with one for each column
        Its last batch axis is the states'. It may be a `distributions.Regression`, or else a
        `Gaussian`, a `Poisson` or a `Categorical` of this module.

    Attributes
    ----------
    parameters : dict of arrays
        All of them by name, the emission's as (..., S, own axes). One that several columns have
        gets an axis of those columns after S. Gradients and standard errors have the same names and
        shapes.

    Examples
    --------
    >>> from gpustats.distributions import Gamma
    >>> GeneralModel("stationary", [[0.9, 0.1], [0.3, 0.7]], Gamma(2, [1, 5])).initial.round(3)
    array([0.75, 0.25])
    """

    _varies = False  # as `TimeVarying` transitions do

    def __init__(
        self, initial: ArrayLike, transition: ArrayLike | Logistic, emission: Parts | Emission
    ) -> None:
        if isinstance(transition, Logistic):
            moves, n_predictors = transition.coefficients, transition.coefficients.shape[-3] - 1
        elif isinstance(transition, Parameters):
            raise TypeError(
                "TimeVarying transitions go only with hmm's own emissions. Use Logistic, or "
                "Precomputed emissions."
            )
        else:
            moves, n_predictors = from_probabilities(transition, "transition", "S", "S")[0], None
        if is_stationary := isinstance(initial, str):
            checks.require_choice(initial, "initial", "stationary")
            checks.require_trailing(
                moves, "transition", moves.shape[-1:] * 2, "for a square matrix"
            )
            if n_predictors is not None:
                raise ValueError(
                    "With Logistic transitions, the chain has no stationary distribution to start "
                    "from."
                )
        first = (
            stationary.distribution(moves)
            if is_stationary
            else from_probabilities(initial, "initial", "S")[0]
        )
        checks.require_trailing(moves, "transition", first.shape[-1:] * 2, "to match initial")
        outline = Outline(
            (), first.shape[-1], True, None, n_predictors, is_stationary=is_stationary
        )
        values = {"initial": first, "transition": moves}
        if are_distributions(emission):
            self._build(outline, values, emission, "emission")
            return
        vars(self).update(vars(with_classic(outline, values, emission)))
        if labels := getattr(emission, "_labels", None):
            vars(self).update(vars(self._with_labels(labels)))

    __repr__ = LatentModel.__repr__

    @property
    def n_states(self) -> int:
        return self.outline.n_classes

    @property
    def initial(self) -> np.ndarray:
        return self.parameters["initial"]

    @property
    def transition(self) -> Any:
        own = self.parameters["transition"]
        return (
            own if self.outline.n_gate_predictors is None else Logistic._unchecked(coefficients=own)
        )

    @property
    @np.errstate(divide="ignore")
    def emission(self) -> Any:
        """As it was passed or asked for. A regression is always a `distributions.Regression`."""
        outline, own = self.outline, self.parameters
        if outline.style != "classic" or outline.is_regression:
            return self._parts()
        if outline.is_gaussian:
            return Gaussian._unchecked(
                means=own["mean"],
                covariances=self._typed_covariances(own["covariance"]),
                covariance_type=outline.covariance_type
                if outline.covariance_type.islower()
                else "full",
            )
        if not outline.columns[0].is_categorical:
            return Poisson._unchecked(rates=own["mean"].reshape(*self.initial.shape, self.n_dims))
        shares = own["probabilities"]
        return Categorical._unchecked(
            probabilities=shares, missing=outline.missing, log_probabilities=np.log(shares)
        )

    @property
    def symbols(self) -> np.ndarray | None:
        """What the columns of a `Categorical` stand for, if they have names."""
        return (self._labels or NO_LABELS).symbols

    @property
    def _takes_symbols(self) -> bool:
        """Whether its observations are (..., T), as those of `hmm.Categorical` are."""
        return self.outline.style == "classic" and self.outline.columns[0].is_categorical


def require_classic(kind: Any) -> None:
    if not isinstance(kind, type) or kind not in CLASSIC:
        raise TypeError(
            f"{getattr(kind, '__name__', kind)} emissions do not go with predictors, weights or a "
            "stationary start. "
            "Use Gaussian, Poisson, Categorical, or classes of gpustats.distributions."
        )


def with_classic(outline: Outline, gates: Values, emission: Any) -> GeneralModel:
    """From an outline with no columns, and one of hmm's own emissions. Any may hold NaN."""
    checks.require_type(
        emission,
        "emission",
        Emission,
        "a distribution such as Gamma(2, [1, 5]), or hmm.Gaussian(...)",
    )
    require_classic(type(emission))
    if emission.n_states != outline.n_classes:
        raise ValueError(
            f"emission has {emission.n_states} states, but initial {outline.n_classes}."
        )
    kinds, outline = (CLASSIC[type(emission)],), replace(outline, style="classic")
    if type(emission) is Gaussian:
        layout, n = emission._layout, emission.n_dims
        matrices = layout.as_matrices(emission.covariances)
        values = {
            "mean": emission.means,
            "covariance": matrices[..., None] * np.eye(n) if layout.diagonal else matrices,
        }
        outline = replace(
            outline, columns=(Column(kinds, size=n),), covariance_type=emission.covariance_type
        )
    elif type(emission) is Poisson:
        n = emission.rates.shape[-1]
        values = {"mean": emission.rates if n > 1 else emission.rates[..., 0]}
        outline = replace(outline, columns=(Column(kinds),) * n)
    else:
        values = {"probabilities": emission.probabilities}
        outline = replace(
            outline, columns=(Column(kinds, size=emission.n_symbols),), missing=emission.missing
        )
    values = gates | values
    batch = broadcast_batches(
        **{name: own.shape[: own.ndim - len(outline.shapes[name])] for name, own in values.items()}
    )
    return GeneralModel._of(
        outline,
        {name: np.broadcast_to(own, batch + outline.shapes[name]) for name, own in values.items()},
    )
