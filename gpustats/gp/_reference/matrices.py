"""The primitives that read the data. Matrices are scaled, and in float64 whatever the dtype."""

from collections.abc import Iterator

import numpy as np

from gpustats._runtime import pieces
from gpustats._runtime.arrays import FLOAT64
from gpustats.distributions._gaussian.factors import LOG_2PI, diagonal
from gpustats.gp._correlation import Pairs
from gpustats.gp._records import MEAN, NOISE, SCALE, Group, Moments, Problem
from gpustats.gp._reference.covariances import evaluate

_ENTRIES_AT_ONCE = 2**15  # A covariance's temporaries then stay in the cache.


def _gather(array: np.ndarray, index: np.ndarray, exists: np.ndarray) -> np.ndarray:
    """Those rows in float64, and zeros where there are none."""
    if exists.all():
        return array[index].astype(FLOAT64, copy=False)
    found = np.zeros(index.shape + array.shape[1:])
    found[exists] = array[index[exists]]
    return found


def diagonal_view(matrices: np.ndarray) -> np.ndarray:
    return np.einsum("tii->ti", matrices)


class Training:
    """Some tasks' points (tasks, size, D), their targets (tasks, n_targets, size) and noise."""

    def __init__(self, problem: Problem, tasks: np.ndarray, size: int) -> None:
        numbers, self._sizes = np.arange(size), tasks["n_points"][:, None]
        self.priors = problem.priors[tasks["prior"]]
        self.scale = self.priors[:, SCALE, None]
        self.seen = exists = numbers < self._sizes
        rows = problem.x.reshape(-1, problem.x.shape[-1])
        self.x = _gather(rows, tasks["first_point"][:, None] + numbers, exists)
        self.noise: np.ndarray | float = 0.0
        self.targets = np.empty((len(tasks), 0, size))
        if problem.y is None:
            return
        entries = problem.n_outputs * numbers
        index = (
            tasks["first_target"][:, None, None] + entries + np.arange(problem.n_targets)[:, None]
        )
        y = _gather(problem.y.reshape(-1), index, exists[:, None].repeat(problem.n_targets, axis=1))
        self.seen = exists & ~np.isnan(y[:, 0])
        away = (y - self.priors[:, MEAN, None, None]) * self.scale[..., None]
        self.targets, self.noise = (
            np.where(self.seen[:, None], away, 0),
            self.priors[:, NOISE, None],
        )
        if problem.point_noise is not None:
            index = tasks["first_noise"][:, None] + entries
            self.noise = self.noise + _gather(problem.point_noise.reshape(-1), index, exists)

    def diagonals(self, variances: np.ndarray) -> np.ndarray:
        """Of the matrices, from the scaled variances."""
        return np.where(self.seen, variances + self.noise * self.scale**2, 1)

    def log_likelihoods(
        self, problem: Problem, factors: np.ndarray, diagonals: np.ndarray, whitened: np.ndarray
    ) -> np.ndarray:
        """NaN where a pivot is within the rounding errors of the problem's dtype."""
        pivots, roundings = diagonal(factors) ** 2, np.minimum(np.maximum(self._sizes, 8), 512)
        lost = roundings * float(np.finfo(problem.dtype).eps) * diagonals
        terms = np.where(pivots > lost, np.log(pivots / self.scale**2) + LOG_2PI, np.nan)
        total = problem.n_targets * terms.sum(axis=1, where=self.seen)
        return -0.5 * (total + (whitened**2).sum(axis=(1, 2))) + 0 * self.scale[:, 0]

    def finish(self, sums: np.ndarray, alphas: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Turns the sums over scaled matrices into rows of values and gradients."""
        sums *= self.scale**2
        sums[:, NOISE] *= self.priors[:, NOISE]
        sums[:, MEAN], sums[:, SCALE] = alphas.sum(axis=(1, 2)) * self.scale[:, 0], values
        sums[np.isnan(values)] = np.nan
        return sums

    def bands(self, n_rows: int) -> Iterator[tuple[slice, slice]]:
        """Some of the tasks, and some of `n_rows` rows."""
        count, size = self.seen.shape
        # Three bands skip a third of a triangle's square, but few entries are not worth cutting.
        height = min(_ENTRIES_AT_ONCE // size, -(-n_rows // 3))
        height = max(height, 16, min(_ENTRIES_AT_ONCE // (2 * count * size), n_rows))
        for tasks in pieces.spans(count, _ENTRIES_AT_ONCE // (height * size)):
            yield from ((tasks, rows) for rows in pieces.spans(n_rows, height))

    def triangle(self) -> Iterator[tuple[slice, slice, Pairs, np.ndarray]]:
        """Bands of the lower triangle, with their pairs of points and which of those count."""
        for tasks, rows in self.bands(self.seen.shape[1]):
            same = np.eye(rows.stop - rows.start, rows.stop, rows.start, dtype=bool)
            pairs = Pairs(self.x[tasks, rows], self.x[tasks, : rows.stop], same)
            seen = self.seen[tasks]
            counts = np.True_ if seen.all() else seen[:, rows, None] & seen[:, None, : rows.stop]
            yield tasks, rows, pairs, np.asarray(counts)


def _variances(
    problem: Problem, priors: np.ndarray, x: np.ndarray, column: int | None
) -> np.ndarray:
    """Each point's covariance with itself, or its derivative."""
    points = x.reshape(-1, 1, x.shape[2])
    found = evaluate(
        problem.structure, priors.repeat(x.shape[1], axis=0), Pairs(points, points, True)
    )
    value = found.value if column is None else 2 * found.slope(column)
    return (
        np.broadcast_to(value, (len(points), 1, 1)).reshape(x.shape[:2])
        * priors[:, SCALE, None] ** 2
    )


def training(
    problem: Problem, group: Group, jitters: np.ndarray | None, whole: bool = True
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """The matrices' lower triangles if `whole`, their diagonals, and the targets."""
    data = Training(problem, group.tasks, group.size)
    variances = _variances(problem, data.priors, data.x, None)
    variances = variances if jitters is None else variances * (1 + jitters[:, None])
    diagonals = data.diagonals(variances)
    if not whole:
        return None, diagonals, data.targets
    matrices = np.zeros((len(group.tasks), group.size, group.size))
    for tasks, rows, pairs, counts in data.triangle():
        value = evaluate(problem.structure, data.priors[tasks], pairs).value
        out = matrices[tasks, rows, : rows.stop]
        np.multiply(value, data.scale[tasks, None] ** 2, out=out, where=counts)
    diagonal_view(matrices)[...] = diagonals
    return matrices, diagonals, data.targets


def _new_points(group: Group, span: slice) -> tuple[np.ndarray, np.ndarray]:
    numbers = np.arange(span.start, span.stop)
    return numbers, numbers < group.tasks["n_new"][:, None]


def cross(
    problem: Problem, group: Group, span: slice, column: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Some new points' covariances with the training points (tasks, rows, size), and their
    variances; or the derivatives of both by a column of the new point."""
    data, (numbers, exists) = Training(problem, group.tasks, group.size), _new_points(group, span)
    rows = problem.x_new.reshape(-1, problem.x.shape[-1])
    x_new = _gather(rows, group.tasks["first_new"][:, None] + numbers, exists)
    matrices = np.empty((*exists.shape, group.size))
    factors = (data.seen * data.scale**2)[:, None]
    for tasks, band in data.bands(len(numbers)):
        found = evaluate(
            problem.structure, data.priors[tasks], Pairs(x_new[tasks, band], data.x[tasks], False)
        )
        value = found.value if column is None else found.slope(column)
        np.multiply(value, factors[tasks], out=matrices[tasks, band])
    matrices[~exists] = 0
    return matrices, _variances(problem, data.priors, x_new, column)


def summarise(
    problem: Problem,
    group: Group,
    jitters: np.ndarray | None,
    factors: np.ndarray,
    diagonals: np.ndarray,
    whitened: np.ndarray,
    summary: np.ndarray,
) -> None:
    """Writes the log marginal likelihood and the jitter."""
    data, index = Training(problem, group.tasks, group.size), group.tasks["index"]
    summary[index, 0] = data.log_likelihoods(problem, factors, diagonals, whitened)
    summary[index, 1] = 0 if jitters is None else jitters


def posterior(
    problem: Problem,
    group: Group,
    span: slice,
    summary: np.ndarray,
    rows: np.ndarray,
    variances: np.ndarray,
    weights: np.ndarray,
    others: np.ndarray | None,
    out: Moments,
    slopes: bool = False,
) -> None:
    """mean = prior mean + row . weights, and variance = prior variance - row . other, or the
    derivatives of both."""
    tasks, (numbers, exists) = group.tasks, _new_points(group, span)
    priors = problem.priors[tasks["prior"], :, None, None]
    unit = 1 / priors[:, SCALE] + 0 * summary[tasks["index"], :1, None]
    first = tasks["first_result"][:, None] + problem.n_outputs * numbers
    at = first[exists][:, None] + np.arange(problem.n_targets)
    out.mean.reshape(-1)[at] = ((0 if slopes else priors[:, MEAN]) + rows @ weights.mT * unit)[
        exists
    ]
    if others is not None:
        left = variances - (1 + slopes) * np.einsum("tmi,tmi->tm", rows, others)
        left = left if slopes else np.maximum(left, 0)
        out.variance.reshape(-1)[at] = (left[..., None] * unit**2)[exists]


def contract(
    problem: Problem, group: Group, summary: np.ndarray, inverses: np.ndarray, alphas: np.ndarray
) -> np.ndarray:
    """The tasks' values and gradients, from the lower triangles of the inverses."""
    data, sums = (
        Training(problem, group.tasks, group.size),
        np.zeros((len(alphas), problem.priors.shape[1]), FLOAT64),
    )
    values, jitters = summary[group.tasks["index"]].T
    for tasks, rows, pairs, counts in data.triangle():
        own, end = alphas[tasks], rows.stop
        if problem.n_targets == 1:
            weights = own[:, 0, rows, None] * own[:, :, :end] - inverses[tasks, rows, :end]
        else:
            weights = own[..., rows].mT @ own[..., :end]
            weights -= problem.n_targets * inverses[tasks, rows, :end]
        if counts.ndim:
            weights *= counts
        corner = weights[..., rows]
        corner *= np.tri(end - rows.start)
        sums[tasks, NOISE] += np.einsum("tii->t", corner) / 2
        diagonal_view(corner)[...] *= (1 + jitters[tasks, None]) / 2
        found = evaluate(problem.structure, data.priors[tasks], pairs, for_gradient=True)
        found.add_gradient(weights, sums[tasks])
    return data.finish(sums, alphas, values)
