"""The M-step of a Gaussian mixture under a prior, or with some parameters held."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import numpy as np

from gpustats._fitting import gaussians
from gpustats._fitting.conjugate import NO_PRIOR, Prior, Update
from gpustats._runtime import checks
from gpustats.distributions._gaussian import factors, moments
from gpustats.mixture.model import Model

_PARAMETERS = "weights", "means", "covariances"
_PRIORS = "weights", "means", "means_weight", "scatter", "scatter_weight"


def checked(fixed: Any, prior: Any) -> Update | None:
    """None for the plain M-step."""
    if not isinstance(fixed, Iterable):
        raise TypeError(f"fixed is {fixed!r}; pass the name of a parameter, or several.")
    names = {fixed} if isinstance(fixed, str) else set(fixed)
    if prior is None and not names:
        return None
    for name in names:
        checks.require_choice(name, "fixed", *_PARAMETERS, "component")
    prior = NO_PRIOR if prior is None else prior
    checks.require_type(prior, "prior", Prior, "a mixture.Prior")
    for field in fields(prior):
        if field.name not in _PRIORS and np.any(getattr(prior, field.name)):
            raise ValueError(
                f"prior.{field.name} does not apply to this model, which takes only "
                f"{sorted(_PRIORS)}."
            )
    return Update(frozenset(names.union(_PARAMETERS[1:]) if "component" in names else names), prior)


@np.errstate(all="ignore")
def adapted(model: Model, sums: np.ndarray, update: Update, reg_covar: float | None) -> Model:
    """From the whitened moments of some `Statistics`."""
    layout, matrices = model._layout, model._layout.as_matrices(model.covariances)
    counts, first, second = moments.unpack(sums, layout.n_dims, layout.diagonal)
    if layout.diagonal:
        first, second = first * np.sqrt(matrices), second * matrices
    else:
        roots = factors.cholesky(matrices)
        first, second = (roots @ first[..., None])[..., 0], roots @ second @ roots.mT
    own = layout, (layout.n_components,), model.means, model.covariances
    means, covariances, _ = gaussians.maximise(*own, (counts, first, second), update)
    if reg_covar and "covariances" not in update.fixed:
        covariances = covariances + reg_covar * (1 if layout.diagonal else np.eye(layout.n_dims))
    log_weights = model.log_weights
    if "weights" not in update.fixed:
        amounts = np.where(
            model.weights > 0, counts + update.prior._for("weights", own[1]), 0
        ).clip(0)
        log_weights = np.log(amounts / amounts.sum(axis=-1, keepdims=True))
    flat = (array.reshape(*model.batch_shape, -1) for array in (counts, means, covariances))
    failed = np.any([np.isnan(array).any(axis=-1) for array in flat], axis=0) | (
        counts.sum(axis=-1) == 0
    )
    log_weights, means, covariances = (
        np.where(failed.T, np.nan, array.T).T for array in (log_weights, means, covariances)
    )
    return Model._of(log_weights, means, covariances, model.covariance_type)
