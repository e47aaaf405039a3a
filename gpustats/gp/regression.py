"""The posterior and the marginal likelihood of a Gaussian process."""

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
    is_narrow,
    working_dtype,
)
from gpustats._core.batch import broadcast_batches
from gpustats._core.call import Backends, Call
from gpustats._core.device import Device
from gpustats._core.pieces import Operand, Piece, operand
from gpustats.gp import _diagnosis
from gpustats.gp._records import JITTER_ATTEMPTS, Prior, Problem, Solution
from gpustats.gp.model import RBF

BACKENDS = Backends("gpustats.gp")


class Prediction(NamedTuple):
    mean: Array
    variance: Array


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
    with Call(BACKENDS, device, check, *data.values()) as call:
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
    with Call(BACKENDS, device, check, *data.values()) as call:
        solution, batch = _solve(call, data, covariance, noise, mean, jitter, solver, dtype)
        return call.give(solution.summary[:, 0], batch)


def _as_data(
    x: ArrayLike, y: ArrayLike, x_new: Array | None, point_noise: ArrayLike | None
) -> dict[str, Array]:
    """The arrays that were given, by their names in Problem, with their shapes checked."""
    x, y = as_rows(x, "x"), as_array(y, "y")
    data = {"x": x, "y": y}
    if y.ndim == x.ndim:
        raise ValueError(
            f"y has shape {y.shape}, as many axes as x, which stands for several outputs; those "
            "are not supported. Pass (..., N), or x[None] for a batch that shares its points."
        )
    checks.require_trailing(y, "y", x.shape[-2:-1], "to match the rows of x")
    if x_new is not None:
        checks.require_trailing(x_new, "x_new", x.shape[-1:], "to match the columns of x")
        data["x_new"] = x_new
    if point_noise is not None:
        data["point_noise"] = as_array(point_noise, "point_noise")
        checks.require_trailing(data["point_noise"], "point_noise", y.shape[-1:], "to match y")
    return data


def _solve(
    call: Call,
    data: dict[str, Array],
    covariance: RBF,
    noise: ArrayLike,
    mean: ArrayLike,
    jitter: bool,
    solver: str,
    dtype: DTypeLike | None,
) -> tuple[Solution, Shape]:
    checks.require_choice(solver, "solver", "auto", "cusolver")
    n_points, n_dims = data["x"].shape[-2:]
    measured = [array for name, array in data.items() if name != "point_noise"]
    dtype = working_dtype(dtype, *measured)
    recentre = dtype == FLOAT32 and not all(map(is_narrow, measured))
    stored = FLOAT64 if recentre else dtype

    operands = {
        name: operand(array, 2 if name[0] == "x" else 1, FLOAT64 if name[0] == "p" else stored)
        for name, array in data.items()
    }
    operands["prior"] = _prior(call, covariance, noise, mean, n_dims)
    batch = broadcast_batches(**{name: source.batch_shape for name, source in operands.items()})

    def solve_piece(piece: Piece, *arrays: Array) -> Solution:
        problem = Problem(**dict(zip(operands, arrays, strict=True)))
        attempts = JITTER_ATTEMPTS if jitter else 1
        if recentre:
            return _solve_recentred(call, piece, problem, attempts, solver)
        return call.backend.solve(piece, problem, attempts, solver)

    scratch_bytes = call.backend.scratch_bytes(n_points, n_dims, dtype, solver)
    solution = call.map(solve_piece, batch, tuple(operands.values()), scratch_bytes=scratch_bytes)
    if call.needs_a_look():
        _require_valid(data, dtype)
        _diagnosis.report(solution.summary, data["x"], batch, dtype)
    return solution, batch


def _solve_recentred(
    call: Call, piece: Piece, problem: Problem, attempts: int, solver: str
) -> Solution:
    """Float64 data in float32: take the offsets off before the cast, and put them back after."""
    x, y, prior, x_new, point_noise = problem
    centre = x.sum(axis=1, keepdims=True) / max(x.shape[1], 1)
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
    if isinstance(noise, float | int) and isinstance(mean, float | int):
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


def _require_valid(data: dict[str, Array], dtype: np.dtype) -> None:
    for name, array in data.items():
        checks.require_finite(array, name, dtype, missing=name == "y")
        if name == "point_noise":
            checks.reject(array < 0, array, name, "a variance cannot be negative.")
