"""Standard errors from the curvature at the end of a fit, by the delta method."""

import math
from typing import NamedTuple

import numpy as np

from gpustats._fitting.errors import Found, Reason, StandardErrors, by_delta_method
from gpustats.kalman._forms import Outline

_AT_A_FOLD = 1e-3  # twice the nats that it would cost to move a free number onto its bound
_FLAT = 1e-8  # information, in coordinates in which it was expected to be about 1


class Curvature(NamedTuple):
    """The observed information by v, where the free numbers are point + basis @ v."""

    point: np.ndarray  # (..., K)
    basis: np.ndarray  # (..., K, F)
    information: np.ndarray  # (..., F, F)


def standard_errors(
    outline: Outline, free: tuple[str, ...], curvature: Curvature, log_likelihood: np.ndarray
) -> StandardErrors:
    batch, variables = log_likelihood.shape, outline.variables
    if not variables.names:
        return StandardErrors({}, {}, log_likelihood)
    point, basis, information = (
        np.nan_to_num(own.reshape(math.prod(batch), *own.shape[len(batch) :])) for own in curvature
    )
    entries = [i for name in free for i in range(variables.size)[variables.places[name]]]
    folds = [outline.ranges[name].to_fold(point[:, variables.places[name]]) for name in free]
    diagonal = information.diagonal(0, 1, 2)
    with np.errstate(all="ignore"):
        distance = np.concatenate([point[:, :0], *folds], axis=1)
        distance = distance / abs(basis[:, entries].diagonal(0, 1, 2))
        is_bound = (distance < 3) & (distance**2 * abs(diagonal) < _AT_A_FOLD)
    # A step along the imaginary axis gives a derivative with no rounding error.
    slopes = outline.constrained(point[:, None] + 1e-20j * basis.mT, free).imag.mT * 1e20
    errors, reasons = by_delta_method(information, slopes, entries, is_bound, abs(diagonal) < _FLAT)
    reasons[np.isnan(log_likelihood).ravel()] = Reason.FAILED
    held = {name: np.full(shape, name not in free) for name, shape in variables.shapes.items()}
    return StandardErrors.of([Found(errors, reasons, log_likelihood.ravel())], held, batch)
