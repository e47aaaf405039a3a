"""Telling the user which filters failed or cannot be trusted, and from which step."""

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import FLOAT32, Shape, namespace, to_host
from gpustats._core.errors import warn
from gpustats.smc._linear_gaussian import resolvable
from gpustats.smc._records import Run, Settings
from gpustats.smc.model import LinearGaussian


def report(run: Run, model: LinearGaussian, settings: Settings, batch: Shape) -> None:
    log_likelihood = to_host(run.log_likelihood).reshape(batch)
    ess = to_host(run.ess).reshape(*batch, run.ess.shape[1])

    def first_step(marked: np.ndarray) -> int:
        return settings.first_step + int(np.argwhere(marked)[0, -1])

    failed = np.isnan(log_likelihood)
    if failed.any():
        checks.report_failures(
            failed,
            f"The weights became NaN at step {first_step(~(ess >= 0) & failed[..., None])}",
            f"The state has probably overflowed {run.ess.dtype}: is the model explosive?",
        )
    collapsed = ~(ess >= settings.collapsed_below) & ~failed[..., None]
    if collapsed.any():
        warn(
            f"The weights collapsed at step {first_step(collapsed)}"
            f"{checks.for_members(collapsed.any(axis=-1))}: a few particles or none explain the "
            "observation, so the estimates are unreliable. Look for an outlier, or raise "
            "n_particles or ess_threshold."
        )
    # Most flags are for collapsed weights, so the means are compared where they are.
    xp, dtype = namespace(run.mean), run.mean.dtype
    limits = xp.asarray(resolvable(model, dtype))[..., None, :]
    too_large = abs(run.mean.reshape(batch + run.mean.shape[1:])) > limits
    if too_large.any():
        swamped = to_host(too_large).any(axis=-1) & ~failed[..., None]
        if swamped.any():
            warn(
                f"From step {first_step(swamped)}{checks.for_members(swamped.any(axis=-1))} the "
                f"state is so large that rounding to {dtype} swamps its process noise, so the "
                "estimates are unreliable. Subtract an offset from the data and the state"
                + (", or pass dtype=float64." if dtype == FLOAT32 else ".")
            )
