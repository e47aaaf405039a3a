"""EM for many members at once, written once for both back ends.

The host keeps a table of the members. A back end is handed those that want the same kind of pass,
makes as many passes as it sees fit, and updates their entries; a member that is done is never seen
again. The members need not keep step.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpustats._fitting.acceleration import Climbs
from gpustats._fitting.stopping import Stop
from gpustats._runtime.arrays import Array, ArrayLike, duplicate
from gpustats._runtime.progress import Progress
from gpustats._runtime.tables import as_table, largest, pick, smallest
from gpustats._runtime.transfers import download
from gpustats.mixture._data import Data, groups
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import (
    Assignment,
    Group,
    IterationRule,
    PrecisionPath,
    State,
    Unpacked,
)
from gpustats.mixture.model import Model, packed, paths

_FIRST_HISTORY = 128  # entries; it doubles when it is full
_FEW_PARAMETERS = 2**14


class Runs(NamedTuple):
    """Mixtures ready for EM. Member i has slot i."""

    members: np.ndarray
    parameters: Array
    layout: ParameterLayout

    @classmethod
    def of(
        cls, data: Data, members: np.ndarray, layout: ParameterLayout, *parts: ArrayLike
    ) -> "Runs":
        """From the `parts` that ParameterLayout.pack takes."""
        return cls.packed(data, members, layout, layout.pack(*parts))

    @classmethod
    def packed(
        cls, data: Data, members: np.ndarray, layout: ParameterLayout, points: np.ndarray
    ) -> "Runs":
        """From parameters on the host, which are left as they are."""
        data.plan(members, layout, PrecisionPath.SPLIT)
        if (
            members["least"] < (PrecisionPath.PLAIN if layout.diagonal else PrecisionPath.EXACT)
        ).any():
            data.plan(members, layout, layout.paths(points))
        parameters = data.call.send(points) if data.call.on_gpu else points.copy()
        return cls._fresh(members, parameters, layout)

    @classmethod
    def from_model(cls, data: Data, model: Model, span: slice | np.ndarray) -> "Runs":
        members, layout = pick(data.members, span), model._layout
        if model.batch_shape == data.batch_shape and data.is_whole:
            own: slice | np.ndarray = span
            parameters = data.call.derive(model, packed).values.parameters
            parameters = duplicate(
                parameters if len(members) == len(data.members) else parameters[span]
            )
        else:
            own = data.positions(model.batch_shape)[span]
            parameters = model._derive(packed).parameters.reshape(-1, layout.size)[own]
            parameters = data.call.send(parameters)
        data.plan(members, layout, model._derive(paths)[own])
        runs = cls._fresh(members, parameters, layout)
        if model._derive(_has_failures):
            runs.fail(model.failed.reshape(-1)[own])
        if data.n_in_batch > 1:
            runs.fail(data.unusable[span])
        return runs

    @classmethod
    def _fresh(cls, members: np.ndarray, parameters: Array, layout: ParameterLayout) -> "Runs":
        members["slot"] = np.arange(len(members))
        return cls(members, parameters, layout)

    def fail(self, marked: np.ndarray) -> None:
        self.members["stop"][marked], self.members["path"][marked] = Stop.FAILED, PrecisionPath.DONE

    @property
    def failed(self) -> np.ndarray:
        return self.members["stop"] == Stop.FAILED


def spans(
    data: Data, layout: ParameterLayout, n_runs: int = 1, other_bytes: int = 0
) -> list[slice]:
    """The pieces of the batch, if each member has that many runs, and each run those bytes more."""
    if len(data.members) == 1:
        return [slice(0, 1)]
    run_bytes = data.call.backend.run_bytes(data.rows, layout, data.longest) + other_bytes
    return data.spans(n_runs * run_bytes)


def _has_failures(model: Model) -> bool:
    return bool(model.failed.any())


def unpack(data: Data, runs: Runs, rule: IterationRule, variances: Array | None = None) -> Unpacked:
    """NaN for the members that failed."""
    return _unpacked(runs, download(_queue_unpack(data, runs, rule, variances)))


def _queue_unpack(data: Data, runs: Runs, rule: IterationRule, variances: Array | None) -> Array:
    least_rows = smallest(runs.members["n_rows"])
    return data.call.backend.unpack(
        runs.parameters, runs.layout, variances, rule.reg_covar, least_rows
    )


def _unpacked(runs: Runs, flat: np.ndarray) -> Unpacked:
    found, failed = runs.layout.split_unpacked(flat), runs.failed
    if np.count_nonzero(failed):
        for array, value in zip(found, (np.nan, np.nan, np.nan, 0), strict=True):
            array[failed] = value
    return found


def iterate_and_unpack(
    data: Data, runs: Runs, rule: IterationRule, variances: Array | None, bar: Progress
) -> tuple[Array, Unpacked]:
    """A small fit often takes one launch, so its unpacking is queued while the first one runs."""
    call = data.call
    small = call.on_gpu and runs.parameters.size <= _FEW_PARAMETERS
    downloads: list[Callable[[], np.ndarray] | None] = []

    def queued() -> None:
        early = small and not downloads
        downloads.append(
            call.start_download(_queue_unpack(data, runs, rule, variances)) if early else None
        )

    history = iterate(data, runs, rule, variances=variances, bar=bar, queued=queued)
    if downloads and downloads[-1]:
        return history, _unpacked(runs, downloads[-1]().copy())
    return history, unpack(data, runs, rule, variances)


def iterate(
    data: Data,
    runs: Runs,
    rule: IterationRule,
    *,
    variances: Array | None = None,
    bar: Progress | None = None,
    score: bool = True,
    assignment: Assignment | None = None,
    queued: Callable[[], None] = lambda: None,
    climbs: Climbs | None = None,
) -> Array:
    """Runs EM in place until every member stops, and returns their history.

    Without `score`, a member's log-likelihood is that before its last update. With a `bar`, Ctrl-C
    stops the members where they are. `queued` is called after each change to the parameters is
    queued, and before it is waited for. With `climbs`, a GPU follows each pass with an accelerated
    step, and leaves its results there.
    """
    call, members = data.call, runs.members
    first_stop = Stop.RUNNING if rule.max_iter else Stop.MAX_ITER
    members["stop"][members["stop"] != Stop.FAILED] = first_stop
    passes = rule.max_iter + score
    history = call.blank((len(members), min(passes, _FIRST_HISTORY)))
    state = State(runs.parameters, history, variances, assignment, climbs)
    under_way: tuple[np.ndarray | slice, Group] | None = None

    def running() -> np.ndarray:
        return members["stop"] == Stop.RUNNING

    def collect() -> None:
        """Reads back the table of any group whose passes have been queued."""
        nonlocal under_way
        if under_way is not None:
            queued()
            as_table(members)[under_way[0]] = call.fetch(under_way[1].table)
            under_way = None

    def run_to_the_end(bar: Progress | None) -> Array:
        nonlocal state, under_way
        shown = 0
        while True:
            for under_way in groups(call, members, None if score else running()):
                group = under_way[1]
                done = largest(group.members["n_iter"])
                if done == state.history.shape[1]:
                    halves = [state.history, call.blank(state.history.shape)]
                    state = state._replace(history=call.xp.concatenate(halves, axis=1))
                room = min(state.history.shape[1], passes) - done
                call.backend.advance(data.rows, group, runs.layout, state, rule, room)
                collect()
            if not data.surveyed and np.count_nonzero(members["setbacks"]):
                members["stop"][data.found_gaps(members)] = first_stop
            waiting = members["path"] != PrecisionPath.DONE if score else running()
            finished = not np.count_nonzero(waiting)
            if bar is not None:
                counts = members["n_iter"]
                last = rule.max_iter if bar.total else largest(counts)
                reached = last if finished else int(counts[waiting].min())
                bar.advance(reached - shown)
                shown = reached
            if finished:
                return state.history

    if bar is not None:
        with bar.until_interrupted():
            return run_to_the_end(bar)
        collect()
        members["stop"][running()] = first_stop = Stop.INTERRUPTED
    return run_to_the_end(None)
