"""Linear algebra on a group's matrices, (tasks, rows, size). The inputs may be used up.

Many small matrices go through NumPy together, and all others through LAPACK one at a time.
"""

import numpy as np
from scipy.linalg import blas, lapack

from gpustats._runtime import philox
from gpustats.distributions._gaussian import factors as small

_SMALL = 20
_WORTH_THREADS = 128  # OpenBLAS wakes its threads for dpotri at any size.


def _are_many_and_small(matrices: np.ndarray) -> bool:
    return matrices.shape[1] <= min(len(matrices), _SMALL)


def factor(matrices: np.ndarray, in_steps: bool = False) -> np.ndarray:
    """Lower factors, from lower triangles. One that fails has a diagonal that is not positive."""
    if _are_many_and_small(matrices):
        return small.cholesky(matrices, 0)
    for matrix in matrices:
        if lapack.dpotrf(matrix.T, overwrite_a=True)[1]:
            matrix[...] = np.nan
    return matrices


def whiten(factors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """L^-1 applied to each row."""
    return _substitute(factors, rows, transposed=False)


def unwhiten(factors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """L^-T applied to a copy of each row."""
    return _substitute(factors, rows.copy(), transposed=True)


def _substitute(factors: np.ndarray, rows: np.ndarray, transposed: bool) -> np.ndarray:
    count, n_rows, size = rows.shape
    if count < size or n_rows * size > 1000:
        for own, right in zip(factors, rows, strict=True):
            blas.dtrsm(1.0, own.T, right.T, trans_a=not transposed, overwrite_b=True)
        return rows
    for i in reversed(range(size)) if transposed else range(size):
        known = slice(i + 1, size) if transposed else slice(i)
        line = factors[:, known, i] if transposed else factors[:, i, known]
        rows[..., i] -= np.einsum("tmk,tk->tm", rows[..., known], line)
        rows[..., i] /= factors[:, i, i, None]
    return rows


def invert(factors: np.ndarray) -> np.ndarray:
    """The lower triangles of (L L^T)^-1. The factors are kept."""
    if _are_many_and_small(factors):
        whiteners = small.whitener(factors)
        return np.tril(whiteners.mT @ whiteners)
    if factors.shape[1] > _WORTH_THREADS:
        inverses = factors.copy()
        for inverse in inverses:
            lapack.dpotri(inverse.T, overwrite_c=True)
        return inverses
    inverses = np.zeros(factors.shape)
    for own, inverse in zip(factors, inverses, strict=True):
        blas.dsyrk(1.0, lapack.dtrtri(own.T)[0], c=inverse.T, overwrite_c=True)
    return inverses


def products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a b^T."""
    return a @ b.mT


def normals(
    functions: np.ndarray, samples: slice, size: int, dtype: np.dtype, key: np.uint64
) -> np.ndarray:
    """(functions, samples, size), for the functions and the samples with those numbers."""
    runs, numbers = np.arange(-(-size // 4)), np.arange(samples.start, samples.stop)[:, None]
    draws = philox.normal(philox.words_of(key, functions, runs, numbers, philox.Site.NORMAL))
    return draws.reshape(len(functions), len(numbers), 4 * len(runs))[..., :size]
