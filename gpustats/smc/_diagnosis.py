"""Telling the user which filters failed or cannot be trusted, and from which step."""

import math
from collections.abc import Callable

import numpy as np

from gpustats._runtime import checks, pieces
from gpustats._runtime.arrays import FLOAT32, Array, to_host
from gpustats._runtime.batch import positions
from gpustats._runtime.errors import warn
from gpustats.smc._filters import Filters
from gpustats.smc._records import Run
from gpustats.smc.linear_gaussian import structure_of
from gpustats.smc.model import Model

_MOST_SHOWN = 12  # entries of a state, or parameters, in a message
_SPREAD_SHOWS_FROM = 16  # The spread of fewer effective particles says little about rounding.
_IN_CACHE = 2**16  # entries that are screened at a time


def report(filters: Filters, run: Run) -> None:
    steps = _Steps(filters, run)
    if steps.failed.any():
        member = int(steps.failed.argmax())
        i = steps.first(np.isnan(steps.rows(run.step_log_likelihood)), member)
        checks.report_failures(
            steps.failed.reshape(filters.batch),
            f"The weights became NaN at step {steps.step_ranges[member, 0] + i}",
            _culprit(filters, member, i),
        )
    ess = steps.rows(run.ess)
    if collapsed := steps.where(~(ess >= filters.settings.collapsed_below)):
        impossible = steps.hopeless and steps.where(
            np.isneginf(steps.rows(run.step_log_likelihood))
        )
        warn(
            f"The weights collapsed at {collapsed}: a few particles or none explain the "
            "observation, so the estimates are unreliable. "
            + f"The log-likelihood is -inf from {impossible}. " * bool(impossible)
            + "Look for an outlier, or raise n_particles or ess_threshold."
        )
    _report_rounding(filters, run, steps, ess)


def report_rounding(filters: Filters) -> None:
    """For callers whose own filters are unchecked: runs these, to see if rounding harms them."""
    run = filters.run()
    steps = _Steps(filters, run)
    _report_rounding(filters, run, steps, steps.rows(run.ess))


class _Steps:
    """The steps of all members, one after another, on the host."""

    def __init__(self, filters: Filters, run: Run) -> None:
        self._filters, self.step_ranges = filters, filters.step_ranges
        log_likelihood = to_host(run.log_likelihood)
        self.failed, self.hopeless = np.isnan(log_likelihood), np.isneginf(log_likelihood).any()
        self._ends = self.step_ranges[:, 1].cumsum()

    def rows(self, array: Array) -> np.ndarray:
        array, own = self._filters.call.fetch(array), 1 + (self._filters.series.lengths is None)
        return array.reshape(-1, *array.shape[own:])

    def members(self, rows: np.ndarray) -> np.ndarray:
        return self._ends.searchsorted(rows, "right")

    def first(self, marked: np.ndarray, member: int) -> int:
        end = self._ends[member]
        return int(marked[end - self.step_ranges[member, 1] : end].argmax())

    def where(self, marked: np.ndarray) -> str:
        """'step 3 for members 2, 5', of those that have not failed; empty if none is marked."""
        members = np.zeros(len(self.failed), bool)
        members[self.members(np.flatnonzero(marked))] = True
        members &= ~self.failed
        if not members.any():
            return ""
        member = int(members.argmax())
        step = self.step_ranges[member, 0] + self.first(marked, member)
        return f"step {step}{checks.for_members(members.reshape(self._filters.batch))}"


def _culprit(filters: Filters, member: int, i: int) -> str:
    """The particle and parameters that first failed a member, found by running it again."""
    model, dtype = filters.model, filters.settings.dtype
    before, after = filters.replay(member, i)
    states = to_host(after.particles)[0]
    broken = ~np.isfinite(states).all(axis=1)
    guilty = broken if broken.any() else np.isnan(to_host(after.log_weights)[0])

    def spelled(state: np.ndarray) -> str:
        names = [f"{name}=" for name in model.state_names or ()] or [""] * len(state)
        entries = [f"{name}{value:.7g}" for name, value in zip(names, state, strict=True)]
        return f"({', '.join(entries[:_MOST_SHOWN] + ['...'] * (len(entries) > _MOST_SHOWN))})"

    story = ""
    if guilty.any():
        p = int(guilty.argmax())
        story = f"A particle moved from {spelled(to_host(before.particles[0, p]))} to "
        story += spelled(states[p]) + (
            ". " if broken.any() else ", where its weight is not finite. "
        )
    if not isinstance(model, Model):
        return story + f"The state has probably overflowed {dtype}: is the model explosive?"
    own = positions(model.batch_shape, filters.batch)[member]
    labels = model._structure.parameters.labels
    row = model._values.reshape(math.prod(model.batch_shape), len(labels))[own]
    values = [f"{label}={value:.7g}" for label, value in zip(labels, row, strict=True)]
    values = values[:_MOST_SHOWN] + ["..."] * (len(values) > _MOST_SHOWN)
    story += f"The parameters were {', '.join(values)}. " * bool(values)
    return story + f"Look for a distribution's parameter out of range, or an overflow of {dtype}."


def _sizes(filters: Filters, run: Run, steps: _Steps) -> Callable[[slice | np.ndarray], np.ndarray]:
    """For some entries of the flattened means, their sizes less what their spread excuses."""
    resolution = structure_of(filters.model).resolution(filters.settings.dtype)
    mean = steps.rows(run.mean).ravel()
    if not resolution:
        return lambda at: abs(mean[at])
    variance = steps.rows(run.variance).ravel()
    return lambda at: abs(mean[at]) - resolution * np.sqrt(variance[at])


def _report_rounding(filters: Filters, run: Run, steps: _Steps, ess: np.ndarray) -> None:
    model, dtype = filters.model, filters.settings.dtype
    limits = model._limits(dtype).reshape(-1, model.state_size)
    if np.isinf(limits).all():
        return
    sizes, least = _sizes(filters, run, steps), float(limits.min())
    spans = pieces.spans(len(ess) * model.state_size, _IN_CACHE)
    at = np.concatenate([span.start + np.flatnonzero(sizes(span) > least) for span in spans])
    if not len(at):
        return
    row, entry = np.divmod(at, model.state_size)
    own = positions(model.batch_shape, filters.batch)[steps.members(row)] if len(limits) > 1 else 0
    is_swamped = sizes(at) > limits[own, entry]
    if structure_of(model).resolution(dtype):
        is_swamped &= ess[row] >= _SPREAD_SHOWS_FROM
    marked = np.zeros(len(ess), bool)
    marked[row[is_swamped]] = True
    if swamped := steps.where(marked):
        entries = set(np.unique(entry[is_swamped]).tolist())
        harmed = "estimates" if entries - {*structure_of(model).counts} else "counts' variances"
        warn(
            f"From {swamped} the state is so large that rounding to {dtype} swamps its "
            f"noise, so the {harmed} are unreliable. Subtract an offset from the data and "
            f"the state{', or pass dtype=float64' * (dtype == FLOAT32)}."
        )
