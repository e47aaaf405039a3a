"""Dividing series into tasks. `passes` says when a long one is cut, and why that is exact."""

import enum
import math
from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.slices import row_numbers
from gpustats._statespace._backend import Call
from gpustats._statespace.layout import Layout

_OVERLAP = 256  # steps
_SHORTEST = (
    8  # steps of a joined segment for each state, in which the first must lose its wide part
)
_LEAST_SEGMENTS = 8  # With fewer, the extra passes cost more than a cut gains.
# Smoothing subtracts from a plain variance, and that of a fixed slope falls as the cube of the
# steps. So the wide part, which subtracts nothing, is kept for one part in so many of the series.
_PATIENCE = 32
_MOST_JOINED_ON_A_CPU = 6  # states. A join takes a pass for each, so more try an overlap first.


class Cut(enum.Enum):
    OVERLAPPING = enum.auto()
    JOINED = enum.auto()
    WHOLE = enum.auto()


class Runs(NamedTuple):
    """For each series: its first row, its number of steps, and which model it is under."""

    first_row: np.ndarray
    n_steps: np.ndarray
    model: np.ndarray

    def at(self, index: slice | np.ndarray) -> "Runs":
        return Runs._make(array[index] for array in self)


class Plan(NamedTuple):
    """The table of tasks, and where each series' tasks begin: on the host, and on the back end."""

    table: np.ndarray
    edges: np.ndarray
    tasks: Array
    sent_edges: Array | None  # None if no series is cut
    longest: int
    n_places: int


def plan_for(
    call: Call, layout: Layout, runs: Runs, cut: Cut, goes_back: bool, smooths: bool, goes_on: bool
) -> Plan | None:
    """None if such a cut would not pay. Series that `go_on` each have an earlier state."""
    first_row, n_steps, model = runs
    n_places, longest = int(n_steps.sum()), int(n_steps.max(initial=0))
    if not (length := _segment_length(call, layout, cut, n_places, longest)):
        return None
    if smooths and cut is Cut.JOINED:
        length = max(length, longest // _PATIENCE)
    counts, overlap = np.maximum(-(-n_steps // length), 1), _OVERLAP * (cut is Cut.OVERLAPPING)
    series, edges = np.arange(len(counts)).repeat(counts), np.r_[0, counts.cumsum()]
    start, end = length * row_numbers(np.zeros_like(counts), counts), n_steps[series]
    stop, first = np.minimum(start + length, end), np.maximum(start - overlap, 0)
    last = np.minimum(stop + overlap * goes_back, end)
    places = first_row[series] + first, (n_steps.cumsum() - n_steps)[series] + first
    steps = start - first, stop - first, last - first
    owners = series, model[series], series if goes_on else np.full_like(series, -1)
    patience = np.minimum(end // _PATIENCE, stop - 1) * (smooths & (start == 0))
    fields = np.stack([*places, *steps, *owners, patience, start == 0, stop == end])
    sent = call.put(call.send(fields).T), None if cut is Cut.WHOLE else call.send(edges)
    return Plan(fields.T, edges, *sent, int(steps[2].max(initial=0)), n_places)


def _segment_length(call: Call, layout: Layout, cut: Cut, n_places: int, longest: int) -> int:
    """0 if there should be no such segments."""
    if cut is Cut.WHOLE:
        return max(longest, 1)
    n_long, busy = n_places / max(longest, 1), call.backend.busy_tasks(layout)
    if cut is Cut.OVERLAPPING:
        length = max(n_places // busy, _OVERLAP)
        pays = call.on_gpu or layout.size > _MOST_JOINED_ON_A_CPU
    else:
        # Three passes through a segment then take as long as the host's walk over all the joins.
        join = call.backend.STEPS_A_JOIN * (1 + n_long / 10)
        length = max(math.isqrt(int(longest * join / 3)), _SHORTEST * (layout.size + 4))
        pays = 2 * n_long * (layout.size + 4) <= busy
    return length * (pays and longest >= _LEAST_SEGMENTS * length)
