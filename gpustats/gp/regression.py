"""The posterior and the marginal likelihood of a Gaussian process."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import checks
from gpustats._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    ArrayLike,
    Shape,
    as_array,
    as_rows,
    to_host,
    working_dtype,
)
from gpustats._core.batch import broadcast_batches
from gpustats._core.call import Backends, Call
from gpustats._core.device import Device
from gpustats._core.pieces import ABSENT, Operand, Piece, operand
from gpustats.gp import _diagnosis
from gpustats.gp._records import JITTER_ATTEMPTS, Prior, Problem, Solution
from gpustats.gp.model import RBF

BACKENDS = Backends("gpustats.gp")


class Prediction(NamedTuple):
    mean: Array
    variance: Array


class _Data(NamedTuple):
    x: Array
    y: Array
    x_new: Array | None
    point_noise: Array | None


def predict(
    x: ArrayLike,
    y: ArrayLike,
    x_new: ArrayLike,
    covariance: RBF,
    *,
    noise: ArrayLike = 0.01,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
    jitter: bool = True,
    solver: str = "auto",
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Prediction:
    """The posterior mean and variance of the latent function at new points.

    Parameters
    ----------
    x : (..., N, D) array
    y : (..., N) array
        NaN drops that point.
    x_new : (..., M, D) array
    covariance : RBF
    noise : float or (...) array
        The variance of the observation noise.
    point_noise : (..., N) array, optional
        Known variances of the single observations, added to `noise`.
    mean : float or (...) array
        The prior's constant mean.
    jitter : bool
        Whether a member that cannot be factored is tried again, with a warning, with a small
        share of the prior variance added to its diagonal.
    solver : "auto" or "cusolver"
        On a GPU, "cusolver" factors with ``cupy.linalg.cholesky``. "auto" does the same unless a
        whole GP fits on chip, where one fused kernel does everything.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    mean, variance : (..., M) arrays
        The variance is never negative. Add `noise` for that of a new observation.

    Examples
    --------
    >>> mean, variance = predict([0, 1, 2], [0, 1, 0], [1, 50], RBF(), noise=0.1)
    >>> mean.round(3), variance.round(3)
    (array([0.802, 0.   ]), array([0.08, 1.  ]))
    """
    data = _as_data(x, y, as_rows(x_new, "x_new"), point_noise)
    with Call(BACKENDS, device, check, *data) as call:
        solution, batch = _solve(call, data, covariance, noise, mean, jitter, solver, dtype)
        return Prediction(call.give(solution.mean, batch), call.give(solution.variance, batch))


def log_marginal_likelihood(
    x: ArrayLike,
    y: ArrayLike,
    covariance: RBF,
    *,
    noise: ArrayLike = 0.01,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
    jitter: bool = True,
    solver: str = "auto",
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of `y` under the prior and the noise. The arguments are those of `predict`.

    Returns
    -------
    (...) float64 array

    Examples
    --------
    >>> print(log_marginal_likelihood([0, 1, 2], [0, 1, 0], RBF(), noise=0.1).round(6))
    -3.493578
    """
    data = _as_data(x, y, None, point_noise)
    with Call(BACKENDS, device, check, *data) as call:
        solution, batch = _solve(call, data, covariance, noise, mean, jitter, solver, dtype)
        return call.give(solution.summary[:, 0], batch)


def _as_data(
    x: ArrayLike, y: ArrayLike, x_new: Array | None, point_noise: ArrayLike | None
) -> _Data:
    """The arrays, with their shapes checked."""
    x, y = as_rows(x, "x"), as_array(y, "y")
    if y.ndim == x.ndim:
        raise ValueError(
            f"y has shape {y.shape}, as many axes as x, which stands for several outputs; those "
            "are not supported. Pass (..., N), or x[None] for a batch that shares its points."
        )
    checks.require_trailing(y, "y", x.shape[-2:-1], "to match the rows of x")
    if x_new is not None:
        checks.require_trailing(x_new, "x_new", x.shape[-1:], "to match the columns of x")
    if point_noise is not None:
        point_noise = as_array(point_noise, "point_noise")
        checks.require_trailing(point_noise, "point_noise", y.shape[-1:], "to match y")
    return _Data(x, y, x_new, point_noise)


def _solve(
    call: Call,
    data: _Data,
    covariance: RBF,
    noise: ArrayLike,
    mean: ArrayLike,
    jitter: bool,
    solver: str,
    dtype: DTypeLike | None,
) -> tuple[Solution, Shape]:
    checks.require_choice(solver, "solver", "auto", "cusolver")
    x, y, x_new, point_noise = data
    n_points, n_dims = x.shape[-2:]
    natural = working_dtype(None, x, y, x if x_new is None else x_new)
    dtype = natural if dtype is None else working_dtype(dtype)
    recentre = dtype.itemsize < natural.itemsize
    stored = FLOAT64 if recentre else dtype

    prior = _prior(call, covariance, noise, mean, n_dims)
    operands = (
        operand(x, 2, stored),
        operand(y, 1, stored),
        prior,
        ABSENT if x_new is None else operand(x_new, 2, stored),
        ABSENT if point_noise is None else operand(point_noise, 1, FLOAT64),
    )
    batch = _batch_shape(*[source.batch_shape for source in operands])
    attempts = JITTER_ATTEMPTS if jitter else 1
    solve = functools.partial(_solve_recentred, call) if recentre else call.backend.solve
    solution = call.map(
        lambda piece, *arrays: solve(piece, Problem._make(arrays), attempts, solver),
        batch,
        operands,
        scratch_bytes=call.backend.scratch_bytes(n_points, n_dims, dtype, solver),
    )
    if call.needs_a_look():
        _require_valid(data, dtype)
        _diagnosis.report(solution.summary, x, batch, dtype)
    return solution, batch


@functools.lru_cache(maxsize=256)
def _batch_shape(*shapes: Shape) -> Shape:
    names = "x", "y", "covariance, noise and mean", "x_new", "point_noise"
    return broadcast_batches(**dict(zip(names, shapes, strict=True)))


def _solve_recentred(
    call: Call, piece: Piece, problem: Problem, attempts: int, solver: str
) -> Solution:
    """Float64 data in float32: take the offsets off before the cast, and put them back after."""
    x, y, prior, x_new, point_noise = problem
    centre = 0
    if x.shape[1]:  # The first point that is kept: a dropped one may be padding, and lie anywhere.
        first_kept = np.isnan(to_host(y)).argmin(axis=1)
        centre = x[call.put(np.arange(len(x))), call.put(first_kept)][:, None]
    offset, values = prior.values[:, 2:3], prior.values.copy()
    values[:, 2] = 0
    x, y = call.put(x - centre, FLOAT32), call.put(y - offset, FLOAT32)
    x_new = None if x_new is None else call.put(x_new - centre, FLOAT32)
    solution = call.backend.solve(
        piece, Problem(x, y, Prior(values), x_new, point_noise), attempts, solver
    )
    if solution.mean is None:
        return solution
    return solution._replace(mean=(solution.mean + offset).astype(FLOAT32))


def _prior(call: Call, covariance: RBF, noise: ArrayLike, mean: ArrayLike, n_dims: int) -> Operand:
    checks.require_type(covariance, "covariance", RBF, "a covariance such as gp.RBF()")
    if isinstance(noise, (float, int)) and isinstance(mean, (float, int)):
        return call.derive(covariance, _build_prior, noise, mean, n_dims)
    prior = _build_prior(covariance, noise, mean, n_dims)
    return call.tables(prior, prior.values.shape[:-1])


def _build_prior(covariance: RBF, noise: ArrayLike, mean: ArrayLike, n_dims: int) -> Prior:
    noise, mean = checks.finite_parameter(noise, "noise"), checks.finite_parameter(mean, "mean")
    checks.reject(noise < 0, noise, "noise", "a variance cannot be negative.")
    if covariance.lengthscale.shape[-1] not in (1, n_dims):
        raise ValueError(
            f"lengthscale has shape {covariance.lengthscale.shape}, but x has {n_dims} columns. "
            "Its last axis must be 1 or D; one length scale per member is (B, 1)."
        )
    batch = broadcast_batches(covariance=covariance.batch_shape, noise=noise.shape, mean=mean.shape)
    values = np.empty((*batch, 3 + n_dims))
    values[..., 0], values[..., 1], values[..., 2] = covariance.variance, noise, mean
    values[..., 3:] = 1 / covariance.lengthscale
    return Prior(values)


def _require_valid(data: _Data, dtype: np.dtype) -> None:
    for name, array in data._asdict().items():
        if array is None:
            continue
        checks.require_finite(array, name, dtype, missing=name == "y")
        if name == "point_noise":
            checks.screen(array, lambda v: v < 0, name, "a variance cannot be negative.")
