"""A covariance's Cholesky factor L, diagonal or full, acting on the columns of (rows, K, D, *)."""

import numpy as np

from gpustats._runtime.arrays import FLOAT64


class Diagonal:
    name = "log_var"

    def __init__(self, log_var: np.ndarray) -> None:
        log_var = log_var if log_var.ndim == 3 else log_var[:, None]
        self.log_diagonal = 0.5 * log_var.astype(FLOAT64)[..., None]

    def multiply(self, x: np.ndarray) -> np.ndarray:
        return np.exp(self.log_diagonal) * x

    def solve(self, x: np.ndarray) -> np.ndarray:
        """In two steps, so that a tiny variance does not make 0 * inf."""
        factor = np.minimum(np.exp(-0.5 * self.log_diagonal), np.finfo(FLOAT64).max)
        return x * factor * factor

    solve_transposed = solve

    def gradient(self, a: np.ndarray, b: np.ndarray, by_logs: np.ndarray) -> np.ndarray:
        """Of the sum over the columns of a^T L b + by_logs^T log(diag(L))."""
        return 0.5 * (a * self.multiply(b) + by_logs).sum(axis=-1)


class Full:
    name = "cholesky"

    def __init__(self, cholesky: np.ndarray) -> None:
        self._lower = np.tril(cholesky if cholesky.ndim == 4 else cholesky[:, None]).astype(FLOAT64)
        self._diagonal = np.diagonal(self._lower, axis1=-2, axis2=-1)[..., None]
        self.log_diagonal = np.log(self._diagonal)

    def multiply(self, x: np.ndarray) -> np.ndarray:
        return self._lower @ x

    def solve(self, x: np.ndarray) -> np.ndarray:
        x = x + np.zeros_like(self._diagonal)
        for i in range(x.shape[2]):
            x[:, :, i : i + 1] -= self._lower[:, :, i : i + 1, :i] @ x[:, :, :i]
            x[:, :, i] /= self._diagonal[:, :, i]
        return x

    def solve_transposed(self, x: np.ndarray) -> np.ndarray:
        x = x + np.zeros_like(self._diagonal)
        for i in reversed(range(x.shape[2])):
            x[:, :, i : i + 1] -= self._lower[:, :, i + 1 :, i : i + 1].mT @ x[:, :, i + 1 :]
            x[:, :, i] /= self._diagonal[:, :, i]
        return x

    def gradient(self, a: np.ndarray, b: np.ndarray, by_logs: np.ndarray) -> np.ndarray:
        a, b, by_logs = np.broadcast_arrays(a, b, by_logs)
        on_diagonal = by_logs.sum(axis=-1, keepdims=True) / self._diagonal
        return np.tril(a @ b.mT) + on_diagonal * np.eye(a.shape[2])


Factor = Diagonal | Full


def factor_of(log_var: np.ndarray | None, cholesky: np.ndarray | None) -> Factor:
    if log_var is not None:
        return Diagonal(log_var)
    assert cholesky is not None
    return Full(cholesky)
