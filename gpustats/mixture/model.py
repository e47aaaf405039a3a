"""The parameters of a Gaussian mixture."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from gpustats._latent.model import are_distributions
from gpustats._runtime import checks, probabilities
from gpustats._runtime.arrays import Array, ArrayLike, Shape
from gpustats._runtime.batch import Parameters
from gpustats.distributions._gaussian.covariances import COVARIANCE_AXES
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture.general import GeneralModel, Logistic


class _OrGeneral(Parameters):
    def __new__(cls, *args: Any, **options: Any) -> Any:
        given = (*args, *options.values())
        if any(isinstance(own, Logistic) or are_distributions(own) for own in given):
            if len(given) > 2 and "background" not in options:
                raise TypeError(
                    "Beside Logistic weights, pass distributions.MultivariateNormal(means, "
                    "covariances)."
                )
            return GeneralModel(*args, **options)
        return super().__new__(cls)


@dataclass(frozen=True, eq=False, init=False)
class Model(_OrGeneral):
    """A mixture of K Gaussians in D dimensions, or a batch of them.

    The parameters are copied, checked, broadcast to one batch shape, and kept as read-only float64
    NumPy arrays. ``Model(weights, distribution)`` gives a `GeneralModel` instead.

    Parameters
    ----------
    weights : (..., K) array
        Non-negative, and summing to one.
    means : (..., K, D) array
        One axis means D = 1.
    covariances : array
        Positive definite, and shaped as `covariance_type` says.
    covariance_type : "full", "tied", "diag" or "spherical"
        A matrix for each component (..., K, D, D), one for all (..., D, D), a variance for each
        component and column (..., K, D), or one for each component (..., K).

    Examples
    --------
    >>> model = Model([0.3, 0.7], [[0, 0], [4, 4]], [np.eye(2), np.eye(2)])
    >>> model.n_components, model.n_dims, model.batch_shape
    (2, 2, ())
    """

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    covariance_type: str
    log_weights: np.ndarray = field(init=False, repr=False)

    def __init__(
        self,
        weights: ArrayLike,
        means: ArrayLike,
        covariances: ArrayLike,
        covariance_type: str = "full",
    ) -> None:
        both = probabilities.from_probabilities(weights, "weights", "K")
        self._build(*both, means, covariances, covariance_type)

    @classmethod
    def from_logits(
        cls,
        logits: ArrayLike,
        means: ArrayLike,
        covariances: ArrayLike,
        covariance_type: str = "full",
    ) -> Self:
        """The mixture whose weights are ``softmax(logits)``."""
        model = cls._unchecked()
        both = probabilities.from_logits(logits, "logits", "K")
        model._build(*both, means, covariances, covariance_type)
        return model

    def _build(
        self,
        weights: np.ndarray,
        log_weights: np.ndarray,
        means: ArrayLike,
        covariances: ArrayLike,
        covariance_type: str,
    ) -> None:
        checks.require_choice(covariance_type, "covariance_type", *COVARIANCE_AXES)
        means = checks.finite_parameter(means, "means", "D")
        means = means[:, None] if means.ndim == 1 else means
        layout = ParameterLayout(weights.shape[-1], means.shape[-1], covariance_type)
        checks.require_trailing(means, "means", layout[:2], "to match the weights")
        self._settle(
            weights=(weights, 1),
            means=(means, 2),
            covariances=(layout.checked(covariances), len(layout.covariance_shape)),
            log_weights=(log_weights, 1),
        )
        vars(self)["covariance_type"] = covariance_type

    @classmethod
    def _of(
        cls, log_weights: np.ndarray, means: np.ndarray, covariances: np.ndarray, kind: str
    ) -> Self:
        """A model from parameters that are valid or NaN, and that nothing else will change."""
        return cls._unchecked(
            weights=np.exp(log_weights),
            means=means,
            covariances=covariances,
            covariance_type=kind,
            log_weights=log_weights,
        )

    @property
    def _layout(self) -> ParameterLayout:
        return ParameterLayout(self.n_components, self.n_dims, self.covariance_type)

    @property
    def batch_shape(self) -> Shape:
        return self.weights.shape[:-1]

    @property
    def n_components(self) -> int:
        return self.means.shape[-2]

    @property
    def n_dims(self) -> int:
        return self.means.shape[-1]

    @property
    def n_parameters(self) -> int:
        """The number of free parameters of one member."""
        return self._layout.n_parameters

    @property
    def failed(self) -> np.ndarray:
        """Which members a fit failed for. Their parameters, and all results from them, are NaN."""
        return np.isnan(self.weights[..., 0])


def require_model(model: Any, name: str = "model") -> Model:
    checks.require_type(model, name, Model, "a mixture.Model")
    return model


class Packed(NamedTuple):
    parameters: Array  # (..., ParameterLayout.size)


def packed(model: Model) -> Packed:
    """The model as the primitives take it. Ask for it through `derive`, which keeps it."""
    layout, count = model._layout, math.prod(model.batch_shape)
    parameters = layout.pack(
        model.log_weights.reshape(count, layout.n_components),
        model.means.reshape(count, *layout[:2]),
        layout.as_matrices(model.covariances.reshape(count, *layout.covariance_shape)),
    )
    return Packed(parameters.reshape(*model.batch_shape, layout.size))


def paths(model: Model) -> np.ndarray:
    """The fastest precision path that can be trusted with each member, flattened."""
    layout = model._layout
    return layout.paths(model._derive(packed).parameters.reshape(-1, layout.size))
