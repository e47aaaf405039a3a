"""Telling the user which GPs were hard to factor, and why."""

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import FLOAT32, Array, Shape, namespace, to_host
from gpustats._core.errors import warn


def report(summary: Array, x: Array, batch_shape: Shape, dtype: np.dtype) -> None:
    """Warn about the members that needed jitter or failed; raise if all failed."""
    log_likelihood, jitter = (column.reshape(batch_shape) for column in to_host(summary).T)
    failed = np.isnan(log_likelihood)
    if failed.any():
        what = f"The covariance matrix cannot be factored in {dtype}"
        checks.report_failures(failed, what, _advice(x, failed, dtype))
    jittered = ~failed & (jitter > 0)
    if jittered.any():
        warn(
            f"The covariance matrix is singular in {dtype}{checks.for_members(jittered)}, so "
            f"jitter of up to {jitter[jittered].max():.0e} times the prior variance was added to "
            f"its diagonal (jitter=False turns this off). {_advice(x, jittered, dtype)}"
        )


def _advice(x: Array, troubled: np.ndarray, dtype: np.dtype) -> str:
    member = checks.first_index(troubled)
    rows = to_host(namespace(x).broadcast_to(x, troubled.shape + x.shape[-2:])[member])
    _, group, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(group.ravel() == counts.argmax()).tolist()
    if len(repeated) < 2:
        return "Raise noise" + (", or pass dtype=float64." if dtype == FLOAT32 else ".")
    listed = ", ".join(map(str, repeated[:8])) + ", ..." * (len(repeated) > 8)
    where = f" for member {member[0] if len(member) == 1 else member}" if member else ""
    return f"Rows {listed} of x are repeated{where}: give the observations some noise."
