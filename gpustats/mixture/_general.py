"""What the functions of `mixture` do with a general model, or with options that need one."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._latent import fitting
from gpustats._latent.fitting import Request
from gpustats._latent.model import padded
from gpustats._latent.outline import Column, Outline
from gpustats._latent.records import Mode
from gpustats._latent.rows import Inputs
from gpustats._latent.scope import Scope
from gpustats._latent.search import Settings
from gpustats._runtime import checks
from gpustats._runtime.arrays import FLOAT64, Array, namespace
from gpustats._runtime.batch import labelled
from gpustats._runtime.device import Device
from gpustats._runtime.errors import warn
from gpustats._runtime.progress import Progress
from gpustats.distributions import MultivariateNormal
from gpustats.mixture.general import GeneralModel
from gpustats.mixture.model import Model, require_model
from gpustats.mixture.results import GeneralFit

_EMPTY_ROWS = 1e-3


def is_needed(inputs: Inputs, model: Any) -> bool:
    return type(model) is GeneralModel or not inputs.is_plain


def lifted(model: Any, name: str = "model") -> GeneralModel:
    if type(model) is GeneralModel:
        return model
    model = require_model(model, name)
    layout, column = model._layout, Column((MultivariateNormal,), size=model.n_dims)
    matrices = layout.as_matrices(model.covariances)
    matrices = matrices[..., None] * np.eye(model.n_dims) if layout.diagonal else matrices
    outline = Outline(
        (column,), model.n_components, False, covariance_type=model.covariance_type, style="classic"
    )
    matrices = np.broadcast_to(matrices, (*model.means.shape, model.n_dims))
    return GeneralModel._of(
        outline, {"weights": model.weights, "mean": model.means, "covariance": matrices}
    )


@np.errstate(divide="ignore")
def lowered(model: GeneralModel) -> Any:
    """A `Model`, if it stands for one."""
    if model.outline.style != "classic" or not model._is_plain:
        return model
    return Model._of(
        np.log(model.weights), model.means, model.covariances, model.outline.covariance_type
    )


def as_gaussians(model: Any, function: str) -> Any:
    """For a function that only Gaussians have. mclust's types become full covariances."""
    if type(model) is not GeneralModel:
        return model
    outline = replace(model.outline, covariance_type="full", style="classic")
    outline = replace(outline, columns=(replace(outline.columns[0], held=()),))
    if not outline.is_gaussian or type(found := lowered(model._with(outline))) is GeneralModel:
        raise TypeError(
            f"{function} is for mixtures of Gaussians with no predictors and no background."
        )
    return labelled(found, model._labels)


def alike(models: list[Any]) -> list[Any]:
    """With the least size and the narrowest covariance type that hold them all."""
    general = [lifted(model) for model in models]
    kinds = {model.outline.covariance_type for model in general}
    kind = kinds.pop() if len(kinds) == 1 else "diag" if kinds <= {"diag", "spherical"} else "full"
    return [
        lowered(padded(model, max(own.n_components for own in general), kind)) for model in general
    ]


def scope(inputs: Inputs, model: Any, may_be_lazy: bool = False) -> Scope:
    return Scope(inputs, lifted(model), may_be_lazy=may_be_lazy)


def score(
    wanted: str, inputs: Inputs, model: Any, dtype: DTypeLike | None, device: Device, check: bool
) -> Array:
    own = scope(inputs, model)
    if wanted == "log_density":
        return own.columns(Mode.SOFT, slice(0, 1), dtype, device, check).reshape(own.rows_shape)
    if wanted == "labels":
        found = own.columns(Mode.BEST, slice(0, 2), FLOAT64, device, check)[:, 1]
        found = namespace(found).ascontiguousarray(found, np.int64).reshape(own.rows_shape)
        is_lost = found.size and (-found).max() > 0
    else:
        n = own.model.outline.n_all
        found = own.columns(Mode.SOFT, slice(1, 1 + n), dtype, device, check).reshape(
            *own.rows_shape, n
        )
        is_lost = found.size and not found.max() <= 2
    if check and is_lost and not own.model.failed.any():
        warn(
            "No component can give some rows of x. Their results are NaN, or -1 for a label; "
            "logpdf gives -inf there."
        )
    return found


def request(
    n_components: Any, component: Any, kind: str | None, background: Any, init: Any, fixed: Any
) -> Request:
    style = "tuple" if isinstance(component, tuple | list) else "one"
    style = "classic" if component is None or component is MultivariateNormal else style
    outline = Outline((), checks.as_integer(n_components, "n_components", 1), False, style=style)
    start = None if init is None else lifted(init, "init")
    component = MultivariateNormal if component is None and start is None else component
    return Request(component, "component", outline, kind, "full", start, fixed, background)


def fit(
    inputs: Inputs,
    request: Request,
    settings: Settings,
    progress: bool,
    device: Device,
    check: bool,
) -> GeneralFit:
    bar = Progress("mixture.fit", 0, progress)
    found = fitting.fit(inputs, request, False, settings, bar, device, check)
    model = GeneralModel._of(found.outline, found.outcome.values, found.batch_shape)
    empty = found.marked("counts") < _EMPTY_ROWS
    result = GeneralFit(
        model=lowered(model),
        empty=empty,
        coincident=found.marked("coincident"),
        collapsed=found.marked("collapsed"),
        drowned=np.zeros((*found.batch_shape, model.n_dims), bool),
        **found.fields,
    )
    bar.raise_if_interrupted(result)
    fitting.report(found, settings, request.init, empty)
    return result
