"""Telling the user which filters failed or cannot be trusted, and from which step."""

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import FLOAT32, Shape
from gpustats._core.call import Call
from gpustats._core.errors import warn
from gpustats.smc._linear_gaussian import resolvable
from gpustats.smc._records import Run, Settings
from gpustats.smc.model import LinearGaussian


def report(call: Call, run: Run, model: LinearGaussian, settings: Settings, batch: Shape) -> None:
    log_likelihood, ess, mean = (
        call.start_download(array)().reshape(batch + array.shape[1:])
        for array in (run.log_likelihood, run.ess, run.mean)
    )
    failed = np.isnan(log_likelihood)

    def first_step(steps: np.ndarray, members: np.ndarray) -> int:
        return settings.first_step + int(steps[checks.first_index(members)].argmax())

    def where(steps: np.ndarray) -> str:
        members = steps.any(axis=-1) & ~failed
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
    limits = resolvable(model, mean.dtype)[..., None, :]
    # The extremes clear most runs without an array the size of the means. NaN clears none.
    clear = max(mean.max(initial=0), -mean.min(initial=0)) <= limits.min(initial=np.inf)
    if not clear and (swamped := where((abs(mean) - limits).max(axis=-1) > 0)):
        warn(
            f"From {swamped} the state is so large that rounding to {mean.dtype} swamps its "
            "process noise, so the estimates are unreliable. Subtract an offset from the data and "
            f"the state{', or pass dtype=float64' * (mean.dtype == FLOAT32)}."
        )
