"""Ordering sequences, cutting the long ones into segments, and sharing them among pieces.

A segment's transfer matrix costs up to S recursions, but all segments go side by side. So cutting
pays for the sequences that would otherwise be running when the others have ended.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array, upload
from gpustats._runtime.tables import as_table, pick
from gpustats.hmm._records import MOST_STATES_CUT, Pace, PiecePlan, split_counts, tree_of
from gpustats.hmm._sequences import Arrangement

_SHORTEST_SEGMENT = 32
# Matrices that are multiplied one after another. Those of few states take less time than the host
# does over the launches of a level, if the tree must be descended too.
_FAN_IN, _WIDE_FAN_IN, _FEW_STATES = 8, 16, 8


class Demands(NamedTuple):
    n_states: int
    pace: Pace
    n_passes: int  # over a segment, once its entry is known
    scratch_rows: int | None  # that a piece's table may have; None if the table is the result
    place: Hashable  # false on the CPU


@functools.lru_cache(maxsize=8)
def plans_for(arrangement: Arrangement, demands: Demands) -> list[PiecePlan]:
    return make_plans(arrangement.tasks(), demands)


def make_plans(sequences: np.ndarray, demands: Demands, cut_all: bool = False) -> list[PiecePlan]:
    if not len(sequences):
        return []
    sequences = _longest_first(sequences)
    longest_whole, segment = cutting(sequences["n_steps"], demands)
    if cut_all:
        longest_whole, segment = 0, int(_segment_length(sequences["n_steps"].sum(), demands.pace))
    is_long, plans = sequences["n_steps"] > longest_whole, []
    send = upload if demands.place else np.asarray
    fan_in = _WIDE_FAN_IN if demands.n_passes and demands.n_states <= _FEW_STATES else _FAN_IN
    for chosen, cut in ((np.flatnonzero(~is_long), False), (np.flatnonzero(is_long), True)):
        lengths = sequences["n_steps"][chosen]
        piece = (lengths.cumsum() - lengths) // (demands.scratch_rows or 2**62)
        for own in np.split(chosen, np.flatnonzero(np.diff(piece)) + 1) if len(chosen) else ():
            tasks = pick(sequences, own)
            ends = tasks["n_steps"].cumsum()
            if demands.scratch_rows is not None:
                tasks["table_row"] = ends - tasks["n_steps"]
            parts, levels = _segments(tasks, segment, fan_in, send) if cut else (tasks, [])
            plans.append(PiecePlan(parts, send(as_table(parts)), int(ends[-1]), levels, tasks))
    return plans


def _longest_first(sequences: np.ndarray) -> np.ndarray:
    """Each model's sequences stay together. Neighbours of one length keep a warp busy."""
    lengths, models = sequences["n_steps"], sequences["model"]
    if (lengths == lengths[0]).all() and (np.diff(models) >= 0).all():
        return sequences
    longest = np.zeros(models.max() + 1, np.int64)
    np.maximum.at(longest, models, lengths)
    keys = (-lengths, models, -longest[models]) if len(longest) > 1 else (-lengths,)
    return pick(sequences, np.lexsort(keys))


def cutting(lengths: np.ndarray, demands: Demands) -> tuple[int, int]:
    """The longest sequence to leave whole, and the length of the others' segments."""
    (width, transfer, overhead, _), longest = demands.pace, int(lengths.max())
    if demands.n_states > MOST_STATES_CUT or longest <= overhead:
        return longest, 0
    # Leave whole the sequences below each power of two in turn.
    whole_rows = np.bincount(np.frexp(lengths)[1], lengths).cumsum()
    limits = np.minimum(2 ** np.arange(len(whole_rows)) - 1, longest)
    cut_rows = whole_rows[-1] - whole_rows
    segments = _segment_length(cut_rows, demands.pace)
    costs = max(demands.n_passes, 1) * np.maximum(limits * (whole_rows > 0), whole_rows / width)
    costs += (cut_rows > 0) * (
        overhead
        + np.maximum(segments, cut_rows * transfer / width)
        + demands.n_passes * np.maximum(segments, cut_rows / width)
    )
    best = int(np.where(limits < _SHORTEST_SEGMENT, np.inf, costs).argmin())
    return int(limits[best]), int(segments[best])


def _segment_length(cut_rows: np.ndarray, pace: Pace) -> np.ndarray:
    return (cut_rows * pace.transfer / (2 * pace.width)).clip(
        _SHORTEST_SEGMENT, pace.longest_segment
    )


def _segments(
    sequences: np.ndarray, length: int, fan_in: int, send: Callable[[np.ndarray], Array]
) -> tuple[np.ndarray, list[Array]]:
    parts = np.maximum(sequences["n_steps"] // length, 1)
    tasks = pick(sequences, np.arange(len(parts)).repeat(parts))
    lengths = split_counts(sequences["n_steps"], parts)
    before = sequences["n_steps"].cumsum() - sequences["n_steps"]
    steps = lengths.cumsum() - lengths - before.repeat(parts)
    tasks["first"] &= steps == 0
    tasks["last"] &= steps + lengths == tasks["n_steps"]
    for name in ("first_row", "table_row", "result_row", "step"):
        tasks[name] += steps
    tasks["n_steps"] = lengths
    tasks["entry"] = tasks["slot"] = np.arange(len(tasks))
    levels = tree_of(parts, fan_in)
    levels[-1][:, 2], levels[-1][:, 3] = sequences["entry"], sequences["slot"]
    return tasks, [send(runs) for runs in levels]
