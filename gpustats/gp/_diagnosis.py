"""Telling the user which GPs were hard to factor, and why."""

import functools
import math

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import FLOAT32, GPU_ARRAY, Array, Shape, to_host
from gpustats._runtime.errors import warn
from gpustats.gp import _priors
from gpustats.gp._data import Data
from gpustats.gp._records import FEW_STEPS, POINTS_SCREENED, SCALE, Problem, Screening
from gpustats.gp.model import Covariance

_LOOKED_AT = 4096  # values
_FAR = 4.5  # deviations


def by_member(summary: Array, batch_shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The log marginal likelihood, and the most jitter that any output needed."""
    parts = to_host(summary).reshape(*batch_shape, -1 if len(summary) else 1, 2)
    return parts[..., 0].sum(axis=-1), parts[..., 1].max(axis=-1)


def report(
    summary: Array, data: Data, batch_shape: Shape, dtype: np.dtype, excused: np.ndarray
) -> None:
    """Warn about the members that needed jitter or failed; raise if all failed. Those that are
    `excused` had failed before."""
    log_likelihood, jitter = by_member(summary, batch_shape)
    failed = np.isnan(log_likelihood) & ~excused
    if failed.any():
        what = f"The covariance matrix cannot be factored in {dtype}"
        checks.report_failures(failed, what, _advice(data, failed, dtype))
    jittered = ~np.isnan(log_likelihood) & (jitter > 0)
    if jittered.any():
        warn(
            f"The covariance matrix is singular in {dtype}{checks.for_members(jittered)}, so "
            f"jitter of up to {jitter[jittered].max():.0e} times the prior variance was added to "
            f"its diagonal (jitter=False turns this off). {_advice(data, jittered, dtype)}"
        )


def report_overflow(gradients: Array, batch_shape: Shape, dtype: np.dtype) -> None:
    """Of the members that could be factored."""
    finite = np.isfinite(to_host(gradients))
    checks.report_failures(
        (finite[:, SCALE] & ~finite.all(axis=1)).reshape(batch_shape),
        f"The gradient overflows {dtype}",
        "Give the covariance a variance nearer to that of y.",
    )


def screening_for(data: Data, problem: Problem, prior: _priors.Prior | None) -> Screening | None:
    """What a kernel must read to look for the signs of `report_misreadings`, if the data is on the
    GPU as it was given. Reading it back would take longer."""
    x, y = data[:2]
    if not (problem.flag and type(x) is type(y) is GPU_ARRAY):
        return None
    if not x.dtype == y.dtype == problem.x.dtype:
        return None
    variance = None if prior is None else prior[0]._derive(_widest, x.shape[-1])
    sizes = _first_length(data), x.size, y.size, data.n_outputs, data.lengths is None
    return _screening(*sizes, x.dtype, variance)


@functools.lru_cache(maxsize=64)
def _screening(
    length: int,
    x_size: int,
    y_size: int,
    n_outputs: int,
    is_regular: bool,
    dtype: np.dtype,
    variance: float | None,
) -> Screening:
    n_points = min(length, POINTS_SCREENED) if dtype == FLOAT32 and x_size else 0
    if variance is None:
        return Screening(n_points)
    y_shape = _first_values(length, y_size, n_outputs, is_regular)
    return Screening(n_points, *y_shape, _FAR * variance**0.5)


def report_misreadings(data: Data, prior: _priors.Prior | None) -> None:
    """Warns of rounded points, and of a far level if there is a `prior` with the default mean."""
    report_rounded_points(data)
    if prior is not None:
        report_far_level(data, prior)


def _first_length(data: Data) -> int:
    return data.x.shape[-2] if data.lengths is None else int(data.lengths.flat[:1].sum())


def _first_values(length: int, size: int, n_outputs: int, is_regular: bool) -> tuple[int, int, int]:
    """The members, rows and outputs at the start of y whose level is judged."""
    n_rows = min(length, _LOOKED_AT)
    if not n_rows or not size:
        return 0, 0, 1
    count = min(_LOOKED_AT, size) // (n_rows * n_outputs)
    return max(count, 1) if is_regular else 1, n_rows, n_outputs


def report_far_level(data: Data, prior: _priors.Prior) -> None:
    """Warns if the default mean of zero cannot explain the level of y.

    A mean is forgotten for a whole batch, so only the first members' first values are read.
    """
    covariance, noise, _ = prior
    shape = _first_values(_first_length(data), data.y.size, data.n_outputs, data.lengths is None)
    y = to_host(data.y.reshape(-1)[: math.prod(shape)]).reshape(shape)
    variance = covariance._derive(_widest, data.x.shape[-1])
    if not (abs(y) > _FAR * variance**0.5).any():
        return
    seen = np.isfinite(y)
    y, counts = np.where(seen, y, 0).astype(float), np.maximum(seen.sum(axis=1), 1)
    levels = y.sum(axis=1) / counts
    squares = ((y - levels[:, None]) ** 2 * seen).sum(axis=1)
    spread = (squares / counts + np.max(to_host(noise))) / counts
    if (far := levels**2 > _FAR**2 * (variance + spread)).any():
        warn(
            f"y lies around {levels[far][0]:.4g}, which is implausible under the default mean of 0 "
            f"and a prior deviation of {variance**0.5:.3g}. Predictions away from the data will "
            "fall to 0. Pass mean=, such as a fit's."
        )


def report_rounded_points(data: Data) -> None:
    """Warns if the points were stored so coarsely that neighbours have merged, or nearly.

    That befalls a whole batch, so only the first member's first points are read.
    """
    if data.x.dtype.char not in "fe" or not data.x.size:
        return
    n_rows = _first_length(data)
    x = np.sort(to_host(data.x[(0,) * (data.x.ndim - 2)][: min(n_rows, POINTS_SCREENED)]), axis=0)
    if len(x) < 3 or not np.isfinite(x).all():
        return
    steps, gaps = np.spacing(abs(x[len(x) // 2])), np.diff(x, axis=0)
    apart = gaps > 0
    n_apart, n_close = apart.sum(axis=0), (apart & (gaps <= FEW_STEPS * steps)).sum(axis=0)
    coarse = np.where(n_apart > 0, 2 * n_close > n_apart, steps > 1)
    if coarse.any():
        j = int(coarse.argmax())
        warn(
            f"Column {j} of x lies around {x[len(x) // 2, j]:.4g}, where {x.dtype} has steps of "
            f"{steps[j]:.3g}, so rounding has merged its points or moved them. Read it again in "
            "float64 or as dates, or subtract an origin before the cast."
        )


def _widest(covariance: Covariance, n_dims: int) -> float:
    """The largest prior variance in the batch. It has no limit if it depends on the place."""
    if not all(part._traced(n_dims).is_stationary for part in covariance.parts):
        return np.inf
    return float(np.fmax.reduce(_priors.magnitude(covariance), axis=None, initial=0))


def _advice(data: Data, troubled: np.ndarray, dtype: np.dtype) -> str:
    position = int(troubled.argmax())

    def own_rows(array: Array, which: int, width: int) -> np.ndarray:
        first, count = (int(a[position]) for a in data.extents()[which].locate(troubled.shape))
        return to_host(array.reshape(-1, width)[first : first + count])

    kept = np.flatnonzero(~np.isnan(own_rows(data.y, 1, data.n_outputs)).all(axis=1))
    rows = own_rows(data.x, 0, data.x.shape[-1])[kept]
    _, group, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    if counts.max(initial=0) < 2:
        return "Raise noise" + (", or pass dtype=float64." if dtype == FLOAT32 else ".")
    repeated = kept[group.ravel() == counts.argmax()].tolist()
    listed = ", ".join(map(str, repeated[:8])) + ", ..." * (len(repeated) > 8)
    where = checks.for_members(np.arange(troubled.size).reshape(troubled.shape) == position)
    return f"Rows {listed} of x are repeated{where}: give the observations some noise."
