"""Telling the user which GPs were hard to factor, and why."""

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import FLOAT32, Array, Shape, to_host
from gpustats._core.errors import warn
from gpustats.gp._data import Data
from gpustats.gp._records import SCALE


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
