"""Checking covariance matrices and factoring them, in float64 on the host."""

import math

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike

LOG_2PI = float(np.log(2 * np.pi))
_CROWD = 16  # matrices for each of their rows, from which NumPy inverts them faster than LAPACK
_EPSILON = np.finfo(np.float64).eps


def diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def cholesky(matrices: np.ndarray, epsilon: float = _EPSILON) -> np.ndarray:
    """Lower factors. A matrix with a pivot within 8 * epsilon of its diagonal entry gives NaN."""
    flat = matrices.reshape(math.prod(matrices.shape[:-2]), *matrices.shape[-2:])
    factors = _factor_those_that_can_be(flat) if np.isfinite(flat).all() else _factor_finite(flat)
    factors[~(diagonal(factors) ** 2 > 8 * epsilon * diagonal(flat)).all(axis=1)] = np.nan
    return factors.reshape(matrices.shape)


def _factor_finite(matrices: np.ndarray) -> np.ndarray:
    finite, factors = np.isfinite(matrices).all(axis=(1, 2)), np.full(matrices.shape, np.nan)
    factors[finite] = _factor_those_that_can_be(matrices[finite])
    return factors


def _factor_those_that_can_be(matrices: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full(matrices.shape, np.nan)
        return np.concatenate([_factor_those_that_can_be(m) for m in np.array_split(matrices, 2)])


def whitener(factors: np.ndarray) -> np.ndarray:
    """The inverses of lower triangular factors. NaN gives NaN."""
    failed = np.isnan(factors[..., :1, :1])
    if (half := factors.shape[-1] // 2) > 8:  # By halves, which makes matrix products of the work.
        inverses = np.zeros(factors.shape)
        top = inverses[..., :half, :half] = whitener(factors[..., :half, :half])
        bottom = inverses[..., half:, half:] = whitener(factors[..., half:, half:])
        inverses[..., half:, :half] = -(bottom @ factors[..., half:, :half] @ top)
        return np.where(failed, np.nan, inverses)
    if factors.size > _CROWD * factors.shape[-1] ** 3:
        return np.where(failed, np.nan, _substituted(factors))
    # LU swaps no rows of an upper triangle, so this is plain back substitution.
    upper = np.where(failed, np.eye(factors.shape[-1]), factors).swapaxes(-1, -2)
    return np.where(failed, np.nan, np.linalg.inv(upper).swapaxes(-1, -2))


def _substituted(factors: np.ndarray) -> np.ndarray:
    """A row at a time for all the matrices, since LAPACK takes long to begin each."""
    lower = np.moveaxis(factors, (-2, -1), (0, 1)).copy()
    inverses = np.zeros(lower.shape)
    for i, row in enumerate(lower):
        inverses[i, i] = 1 / row[i]
        inverses[i, :i] = np.einsum("k...,kj...->j...", row[:i], inverses[:i, :i]) / -row[i]
    return np.moveaxis(inverses, (0, 1), (-2, -1)).copy()


def log_normaliser(whiteners: np.ndarray) -> np.ndarray:
    """The log density at the mean."""
    return (np.log(diagonal(whiteners)) - 0.5 * LOG_2PI).sum(axis=-1)


def amplification(whiteners: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """By how much whitening magnifies rounding in a point: 1 for uncorrelated columns."""
    return np.sqrt((whiteners**2 * diagonal(covariances)[..., None, :]).sum(axis=-1).max(axis=-1))


def semidefinite_factor(matrices: np.ndarray) -> np.ndarray:
    """A lower triangular L with L @ L.T equal to each matrix, which may be singular."""
    scale, correlations = _correlations(matrices)
    values, vectors = np.linalg.eigh(correlations)
    values[values < 8 * _EPSILON * values[..., -1:]] = 0
    root = vectors * np.sqrt(values)[..., None, :]
    lower = np.linalg.qr(root.swapaxes(-1, -2)).R.swapaxes(-1, -2)
    return scale[..., None] * lower * np.where(diagonal(lower) < 0, -1, 1)[..., None, :]


def _correlations(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Deviations, and the matrices divided by them, so that no column's units matter."""
    scale = np.sqrt(abs(diagonal(matrices)))
    divisor = np.where(scale > 0, scale, 1)
    return scale, matrices / divisor[..., None] / divisor[..., None, :]


def as_covariances(
    value: ArrayLike, name: str, size: int, reason: str, *, semidefinite: bool = False
) -> np.ndarray:
    """A checked, exactly symmetric float64 copy of (..., size, size) covariance matrices."""
    matrices = checks.finite_parameter(value, name)
    checks.require_trailing(matrices, name, (size, size), reason)
    scale, correlations = _correlations(matrices)
    skewed = abs(correlations - correlations.swapaxes(-1, -2)) > checks.ROUNDING_TOLERANCE
    checks.reject(skewed, matrices, name, "it differs from its mirror image. Make it symmetric.")
    matrices = matrices / 2 + matrices.swapaxes(-1, -2) / 2
    if semidefinite:
        bad = np.linalg.eigvalsh(correlations)[..., 0] < -checks.ROUNDING_TOLERANCE
        bad = bad | ((scale == 0) & matrices.any(axis=-1)).any(axis=-1)
    else:
        bad = np.isnan(cholesky(matrices)[..., 0, 0])
    index = checks.first_index(bad)
    if index is not None:
        raise ValueError(
            f"{checks.entry(name, index)} is not positive {'semi' * semidefinite}definite: its "
            f"smallest eigenvalue is {np.linalg.eigvalsh(matrices[index])[0]:.3g}. Check it, or "
            "add to its diagonal."
        )
    return matrices
