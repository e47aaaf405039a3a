"""The arguments that the functions of `mixture` share."""

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import Array, Shape
from gpustats._core.batch import broadcast_batches
from gpustats._core.call import Backends
from gpustats.mixture.model import Model

BACKENDS = Backends("gpustats.mixture")


def batch_shape_of(x: Array, model: Model, name: str = "model") -> Shape:
    checks.require_type(model, name, Model, "a mixture.Model")
    checks.require_trailing(x, "x", (model.n_dims,), f"to match the means of {name}")
    return broadcast_batches(**{"x": x.shape[:-2], name: model.batch_shape})


def require_valid_rows(x: Array, dtype: np.dtype) -> None:
    checks.require_finite(x, "x", dtype, missing=True)
    if x.dtype.kind == "f":
        remedy = "mixtures do not take missing values. Drop that row or fill it in."
        checks.screen(x, np.isnan, "x", remedy)
