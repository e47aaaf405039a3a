"""Telling the user which filters failed or cannot be trusted, and from which step."""

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import FLOAT32, Array, Shape, namespace, to_host
from gpustats._core.errors import warn
from gpustats.smc._linear_gaussian import resolvable
from gpustats.smc._records import Run, Settings
from gpustats.smc.model import LinearGaussian


def report(run: Run, model: LinearGaussian, settings: Settings, batch: Shape) -> None:
    """The results of every step are examined where they are; only the verdicts are downloaded."""
    ess, mean = (array.reshape(batch + array.shape[1:]) for array in (run.ess, run.mean))
    failed = np.isnan(to_host(run.log_likelihood)).reshape(batch)

    def first_step(steps: Array, members: np.ndarray) -> int:
        return settings.first_step + int(steps[checks.first_index(members)].argmax())

    def where(steps: Array) -> str:
        members = to_host(steps.any(axis=-1)) & ~failed
        if not members.any():
            return ""
        return f"step {first_step(steps, members)}{checks.for_members(members)}"

    if failed.any():
        checks.report_failures(
            failed,
            f"The weights became NaN at step {first_step(~(ess >= 0), failed)}",
            f"The state has probably overflowed {ess.dtype}: is the model explosive?",
        )
    if collapsed := where(~(ess >= settings.collapsed_below)):
        warn(
            f"The weights collapsed at {collapsed}: a few particles or none explain the "
            "observation, so the estimates are unreliable. Look for an outlier, or raise "
            "n_particles or ess_threshold."
        )
    limits = namespace(mean).asarray(resolvable(model, mean.dtype)[..., None, :])
    too_large = abs(mean) > limits
    if too_large.any() and (swamped := where(too_large.any(axis=-1))):
        warn(
            f"From {swamped} the state is so large that rounding to {mean.dtype} swamps its "
            "process noise, so the estimates are unreliable. Subtract an offset from the data and "
            f"the state{', or pass dtype=float64' * (mean.dtype == FLOAT32)}."
        )
