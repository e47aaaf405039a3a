"""Predictors, trials and offsets. They travel as the last columns of x, so that they follow its
rows wherever those go."""

from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike, as_array, as_rows, to_host
from gpustats._runtime.covariates import side_by_side
from gpustats.gp._data import Data
from gpustats.gp._laplace import likelihoods
from gpustats.gp._laplace.likelihoods import OFFSET, TRIALS
from gpustats.gp._settings import Settings


def described(
    data: Data,
    settings: Settings,
    predictors: ArrayLike | None,
    likelihood: Any,
    trials: ArrayLike | None,
    offset: ArrayLike | None,
) -> tuple[Data, Settings]:
    name = likelihoods.name_of(likelihood)
    count = 0 if predictors is None else as_rows(predictors, "predictors").shape[-1]
    if name and count:
        raise ValueError(
            "predictors need Gaussian noise. Under a likelihood, make them columns of x, and add a "
            "gp.Linear that sees those."
        )
    if name and settings.solver in ("series", "vecchia"):
        raise ValueError(
            f"A likelihood needs whole matrices, which solver={settings.solver!r} has not."
        )
    if name or count:
        settings = settings._replace(
            dtype=FLOAT64, stored=FLOAT64, n_predictors=count, likelihood=name
        )
    return with_others(data, settings, predictors, trials, offset), settings


def with_others(
    data: Data,
    settings: Settings,
    predictors: ArrayLike | None,
    trials: ArrayLike | None,
    offset: ArrayLike | None,
) -> Data:
    name, n_rows = settings.likelihood, data.x.shape[-2]
    if (trials is None) == (name == "Binomial"):
        raise ValueError("trials go with likelihood=Binomial, and each needs the other.")
    if offset is not None and not name:
        raise ValueError("offset is for a likelihood. With Gaussian noise, subtract it from y.")
    if data.point_noise is not None and name:
        raise ValueError("point_noise is for Gaussian noise, and not for a likelihood.")
    columns = _predictors(predictors, "predictors", n_rows, settings.n_predictors)
    if name:
        columns = {"trials": _by_point(trials, "trials", 1, n_rows)}
        columns["offset"] = _by_point(offset, "offset", 0, n_rows)
    if not columns:
        return data
    if data.outputs:
        raise ValueError(
            "y has an axis of outputs, which goes with neither predictors nor a likelihood. Pass "
            "them as a batch: x[None] and y.T."
        )
    if data.lengths is not None and any(own.ndim > 2 for own in columns.values()):
        raise ValueError(f"With lengths, {' and '.join(columns)} are rows, with no batch axes.")
    checks.require_finite(data.x, "x")
    data = data._replace(x=side_by_side({"x": data.x, **columns}))
    if name:
        checks.require_finite(data.y, "y", missing=True)
        data.batch_with(())
        likelihoods.require_possible(
            name, to_host(data.y).astype(float), to_host(columns["trials"])[..., 0]
        )
    return data


def _predictors(value: ArrayLike | None, name: str, n_rows: int, count: int) -> dict[str, Array]:
    if value is None:
        if count:
            raise ValueError(f"This GP has a trend in {count} predictors; pass {name}.")
        return {}
    rows = as_rows(value, name)
    if not count and rows.shape[-1]:
        raise ValueError(f"{name} were passed, but there is no trend for them here.")
    checks.require_trailing(rows, name, (n_rows, count), "to have a row for each point")
    checks.require_finite(rows, name)
    return {name: rows} if count else {}


def _by_point(value: ArrayLike | None, name: str, default: float, n_rows: int) -> Array:
    array = as_array(default if value is None else value, name)
    checks.require_finite(array, name)
    if not array.ndim:
        return np.full((n_rows, 1), float(array))
    checks.require_trailing(array, name, (n_rows,), "to match y")
    return array[..., None].astype(FLOAT64)


def refuse_unused(settings: Settings, noise: Any, mean: Any) -> None:
    """Those are what the user gave, or None."""
    if mean is not None and settings.n_predictors:
        raise ValueError("With predictors the mean is their intercept, which is always estimated.")
    if noise is None or not settings.likelihood:
        return
    values = to_host(as_array(noise, "noise"))
    if settings.likelihood == "NegativeBinomial":
        checks.reject(values == 0, values, "noise", "it is 1 / size. For no excess, use Poisson.")
    elif np.nan_to_num(values).any():
        raise ValueError(
            f"A {settings.likelihood} likelihood has no noise. For more scatter than its own, add "
            "gp.White to the covariance."
        )


def as_regression(data: Data, settings: Settings) -> Data:
    """Of data with rows for each member: the coordinates, and y on the function's scale."""
    if not settings.likelihood:
        return data
    guess = likelihoods.guess(settings.likelihood, data.y, data.x[:, TRIALS])
    return data._replace(x=data.x[:, :TRIALS], y=guess - data.x[:, OFFSET])


class NewPoints(NamedTuple):
    """As the user gave them. A single term needs no predictors."""

    x: ArrayLike
    predictors: ArrayLike | None
    lengths: ArrayLike | None
    term: int | None = None

    def with_predictors(self, n_dims: int, n_predictors: int) -> Array:
        x = as_rows(self.x, "x_new")
        checks.require_trailing(x, "x_new", (n_dims,), "to match the columns of x")
        count = n_predictors * (self.term is None)
        if not (columns := _predictors(self.predictors, "predictors_new", x.shape[-2], count)):
            return x
        return side_by_side({"x_new": x, **columns})
