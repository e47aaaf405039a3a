"""A covariance, its noise and its mean for the back ends: a structure, and rows of numbers."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, as_parameter
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.pieces import Operand
from gpustats.gp._backend import Call
from gpustats.gp._correlation import PER_COLUMN
from gpustats.gp._data import Data
from gpustats.gp._records import (
    HYPERPARAMETERS,
    MEAN,
    NOISE,
    SCALE,
    Leaf,
    Node,
    Structure,
    leaves_of,
    powers_of,
)
from gpustats.gp.covariances import RotatedMatern
from gpustats.gp.model import Covariance, Pair, Sum

Prior = tuple[Covariance, ArrayLike, ArrayLike]  # with the noise and the mean
_NOISE_SHARE = 0.01  # of the prior variance, by default


class PriorLayout(NamedTuple):
    structure: Structure
    places: dict[str, range]  # by name, the noise and the mean too
    powers: np.ndarray

    @property
    def variances(self) -> list[int]:
        """The places of the variances, and of the noise."""
        named = self.places.items()
        return [own.start for name, own in named if short_name(name) in ("variance", "noise")]

    @property
    def angles(self) -> list[int]:
        return [own.start for leaf in leaves_of(self.structure) if (own := angle_of(leaf))]

    def split(self, rows: Array) -> dict[str, Array]:
        """Views of (..., width) rows by name, shaped as the hyperparameters are."""
        return {
            name: rows[..., own.start : own.stop] if is_per_column(name) else rows[..., own.start]
            for name, own in self.places.items()
        }


class Table(NamedTuple):
    rows: Array


def angle_of(leaf: Leaf) -> range | None:
    return leaf.places_of("angle") if issubclass(leaf.correlation.kind, RotatedMatern) else None


def short_name(name: str) -> str:
    """Without its part's label."""
    return name.rpartition(".")[2]


def is_per_column(name: str) -> bool:
    return short_name(name) in PER_COLUMN


def require_covariance(covariance: object) -> None:
    checks.require_type(covariance, "covariance", Covariance, "a covariance such as gp.RBF()")
    if isinstance(covariance, Pair):
        require_covariance(covariance.left)
        require_covariance(covariance.right)
    if type(covariance).__call__ is not Covariance.__call__:
        raise TypeError(
            f"{type(covariance).__name__} overrides __call__, which the solvers never run. Put its "
            "formula in correlation(self, a, b)."
        )


def layout_of(covariance: Covariance, n_dims: int) -> PriorLayout:
    values = covariance.hyperparameters
    sizes = [value.shape[-1] if is_per_column(name) else 1 for name, value in values.items()]
    ends = list(itertools.accumulate(sizes, initial=HYPERPARAMETERS))
    places = dict(zip(values, itertools.starmap(range, itertools.pairwise(ends)), strict=True))
    structure = _structure(covariance, iter(places.values()), n_dims)
    places |= {"noise": range(NOISE, MEAN), "mean": range(MEAN, MEAN + 1)}
    return PriorLayout(structure, places, powers_of(structure))


def _structure(covariance: Any, places: Iterator[range], n_dims: int) -> Structure:
    if isinstance(covariance, Pair):
        sides = [_structure(side, places, n_dims) for side in (covariance.left, covariance.right)]
        return Node("Plus" if isinstance(covariance, Sum) else "Times", *sides)
    correlation, columns = covariance._traced(n_dims), getattr(covariance, "columns", None)
    own = tuple(next(places) for _ in covariance._NAMES)
    return Leaf(covariance._LABEL, columns, own, correlation)


def magnitude(covariance: Any) -> np.ndarray:
    """The prior variance, with that of a linear part taken at one length scale from zero."""
    if not isinstance(covariance, Pair):
        return covariance.variance
    return covariance._COMBINE(magnitude(covariance.left), magnitude(covariance.right))


def prior_of(covariance: Covariance, noise: ArrayLike | None, mean: ArrayLike, data: Data) -> Prior:
    """With the default in place of a noise that was not given."""
    if type(noise) is not float or type(mean) is not float:
        refuse_one_for_each_point(covariance, data, noise=noise, mean=mean)
    if noise is None:
        require_covariance(covariance)
        noise = covariance._derive(_default_noise) if data.point_noise is None else 0.0
    return covariance, noise, mean


def refuse_one_for_each_point(covariance: Covariance, data: Data, **values: Any) -> None:
    """They would be read as a batch of GPs, each with one of the values at all its points."""
    require_covariance(covariance)
    n_points, batch = data.x.shape[-2], data.batch_with(covariance.batch_shape)
    for name, value in values.items():
        if n_points > 1 and np.shape(value) == (n_points,) and batch[-1:] != (n_points,):
            remedy = "For a trend, pass predictors to fit or condition."
            remedy = remedy if name == "mean" else "Pass known variances as point_noise."
            raise ValueError(
                f"{name} has a value for each of the {n_points} points, but it is one number for "
                f"a whole GP. {remedy} For a batch of GPs, pass {name}[:, None]."
            )


def _default_noise(covariance: Covariance) -> ArrayLike:
    """One number if it can be, since calls with plain numbers keep their tables."""
    noise = _NOISE_SHARE * magnitude(covariance)
    return noise if covariance.batch_shape else float(noise)


def scale_for(variance: np.ndarray) -> np.ndarray:
    """A power of two, so that scaling rounds nothing."""
    return np.exp2(-np.rint(np.log2(variance) / 2))


def checked_offsets(
    covariance: Covariance, noise: ArrayLike, mean: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """The noise and the mean. They may be NaN where the covariance comes from a failed fit."""
    found = as_parameter(noise, "noise"), as_parameter(mean, "mean")
    broadcast_batches(covariance=covariance.batch_shape, noise=found[0].shape, mean=found[1].shape)
    for name, values in zip(("noise", "mean"), found, strict=True):
        excused = covariance.failed & (covariance.batch_shape == values.shape)
        checks.require_finite(np.where(excused, 0, values) if excused.any() else values, name)
    checks.reject(found[0] < 0, found[0], "noise", "a variance cannot be negative.")
    return found


def build(covariance: Covariance, noise: ArrayLike, mean: ArrayLike, n_dims: int) -> Table:
    layout = covariance._derive(layout_of, n_dims)
    noise, mean = checked_offsets(covariance, noise, mean)
    batch = np.broadcast_shapes(covariance.batch_shape, noise.shape, mean.shape)
    rows = np.empty((*batch, len(layout.powers)))
    values = covariance.hyperparameters | {"noise": noise, "mean": mean}
    for name, view in layout.split(rows).items():
        view[...] = 1 / values[name] if is_per_column(name) else values[name]
    rows[..., SCALE] = scale_for(magnitude(covariance))
    return Table(rows)


def on_backend(
    call: Call, covariance: Covariance, noise: ArrayLike, mean: ArrayLike, n_dims: int
) -> Operand:
    if isinstance(noise, (float, int)) and isinstance(mean, (float, int)):
        return call.derive(covariance, build, noise, mean, n_dims)
    priors = build(covariance, noise, mean, n_dims)
    return call.tables(priors, priors.rows.shape[:-1])
