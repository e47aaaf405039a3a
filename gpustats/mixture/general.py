"""The parameters of a mixture of any distributions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from gpustats._latent.fitting import bounds_of
from gpustats._latent.model import LatentModel, Parts
from gpustats._latent.outline import BACKGROUND, Outline
from gpustats._runtime import checks, probabilities
from gpustats._runtime.arrays import ArrayLike, Shape, as_parameter
from gpustats._runtime.batch import Parameters
from gpustats.distributions import Uniform


@dataclass(frozen=True, eq=False, init=False)
class Logistic(Parameters):
    """Weights that depend on each row's predictors, as a multinomial logit.

    Parameters
    ----------
    coefficients : (..., 1 + P, K) array
        The intercepts, and then each predictor's slopes. The first component is the reference: its
        coefficients are subtracted from all of them.

    Examples
    --------
    >>> Logistic([[0, 0], [0, 1]]).at([np.log(3)])
    array([0.25, 0.75])
    """

    coefficients: np.ndarray

    def __init__(self, coefficients: ArrayLike) -> None:
        own = checks.finite_parameter(coefficients, "coefficients", "1 + P", "K")
        self._settle(coefficients=(own - own[..., :1], 2))

    @property
    def batch_shape(self) -> Shape:
        return self.coefficients.shape[:-2]

    def at(self, predictors: ArrayLike) -> np.ndarray:
        """The weights (..., K) at some (..., P) predictors, which broadcast with the batch."""
        z, own = as_parameter(predictors, "predictors"), self.coefficients
        checks.require_trailing(z, "predictors", (own.shape[-2] - 1,), "to match the coefficients")
        return softmax(own[..., 0, :] + (z[..., None] * own[..., 1:, :]).sum(axis=-2), axis=-1)


@dataclass(frozen=True, eq=False, init=False)
class GeneralModel(LatentModel):
    """A mixture of any distributions, or a batch of them. `Model` gives one when passed those.

    Parameters
    ----------
    weights : (..., K) array or Logistic
        With a background there is one more, and it is the last.
    component : distribution, or a tuple with one for each column
        Its last batch axis is the components'. It may be a `distributions.Regression`.
    background : (low, high), optional
        The corners of the box over which a further component is uniform.

    Attributes
    ----------
    parameters : dict of arrays
        All of them by name, as (..., K, own axes). One that several columns have gets an axis of
        those columns after K. Standard errors have the same names and shapes.

    Examples
    --------
    >>> from gpustats.distributions import Gamma, Poisson
    >>> model = GeneralModel([0.3, 0.7], (Gamma(2, [1, 5]), Poisson([0.5, 4])))
    >>> list(model.parameters), model.n_parameters
    (['weights', 'scale', 'shape', 'mean'], 7)
    """

    def __init__(
        self, weights: ArrayLike | Logistic, component: Parts, *, background: Any = None
    ) -> None:
        if isinstance(weights, Logistic):
            own, n_predictors = weights.coefficients, weights.coefficients.shape[-2] - 1
        else:
            own, n_predictors = probabilities.from_probabilities(weights, "weights", "K")[0], None
        values, has_background = {"weights": own}, background is not None
        if own.shape[-1] == has_background:
            raise ValueError(
                "weights needs one entry for each component, and then the background's."
            )
        outline = Outline(
            (),
            own.shape[-1] - has_background,
            False,
            None,
            n_predictors,
            has_background=has_background,
        )
        if has_background:
            n_dims = (
                len(component)
                if isinstance(component, tuple | list)
                else GeneralModel([1] + [0] * (outline.n_classes - 1), component).n_dims
            )
            values |= dict(zip(BACKGROUND, bounds_of(background, n_dims), strict=True))
        self._build(outline, values, component, "component")

    __repr__ = LatentModel.__repr__

    @property
    def n_components(self) -> int:
        """Apart from any background."""
        return self.outline.n_classes

    @property
    def weights(self) -> Any:
        own = self.parameters["weights"]
        return (
            own if self.outline.n_gate_predictors is None else Logistic._unchecked(coefficients=own)
        )

    @property
    def component(self) -> Any:
        return self._parts()

    @property
    def background(self) -> Uniform | None:
        """With a parameter for each column."""
        if not self.outline.has_background:
            return None
        return Uniform._unchecked(
            low=self.parameters[BACKGROUND[0]], high=self.parameters[BACKGROUND[1]]
        )

    @property
    def means(self) -> np.ndarray:
        """(..., K, D), if the components are Gaussians with no predictors."""
        return self._of_gaussians("mean")

    @property
    def covariances(self) -> np.ndarray:
        """Likewise, and shaped as for `Model`. Under mclust's other types it is (..., K, D, D)."""
        return self._typed_covariances(self._of_gaussians("covariance"))

    def _of_gaussians(self, name: str) -> np.ndarray:
        if not self.outline.is_gaussian:
            raise AttributeError(
                "The components are not plain Gaussians; see parameters, which has "
                f"{list(self.parameters)}."
            )
        return self.parameters[name]
