"""Paths, from the last step back, in NumPy. kernels/hmm/trace.cu describes the method."""

import math

import numpy as np

from gpustats._runtime import philox, pieces
from gpustats.hmm._records import Job, PathRule, PiecePlan
from gpustats.hmm._reference.windows import Window, short_buffers

_EARLY = 48  # steps
_WEIGHTS_AT_ONCE = 2**18

Table = list[tuple[Window, np.ndarray]]  # log filtered probabilities, as the windows made them


def path_table(job: Job, plan: PiecePlan) -> Table:
    return []


def trace(
    job: Job,
    plan: PiecePlan,
    rule: int,
    table: Table,
    messages: np.ndarray | None,
    paths: np.ndarray,
    draws: range,
    key: np.uint64,
) -> None:
    """Writes the draws' rows of `paths`. `messages` (slots, draws, S) mark the state that follows
    each task."""
    for window, logs in table:
        following = np.zeros((len(draws), len(window.tasks)), np.int64)
        if messages is not None:
            marks = messages.reshape(len(messages), len(draws), -1)[window.tasks["slot"]] == 0
            following = np.where(marks.any(axis=2), marks.argmax(axis=2), -1).T
        for span in pieces.spans(len(draws), _WEIGHTS_AT_ONCE // math.prod(logs.shape[1:])):
            own = draws[span]
            found = np.empty((window.longest, len(own), len(window.tasks)), np.int64)
            _follow(window, rule, logs, following[span], np.array(own), key, found)
            window.write(paths[own.start : own.stop].T, "result_row", found.mT)


def map_back(
    job: Job, plan: PiecePlan, rule: int, table: Table, draw: int, key: np.uint64
) -> np.ndarray:
    """For each segment, 0 at [the state it begins in, the state that follows it], and else -inf."""
    every = np.arange(job.model.n_states)
    maps = np.empty((len(plan.tasks), len(every), len(every)))
    for window, logs in table:
        starts = every[:, None].repeat(len(window.tasks), axis=1)
        rest = starts, np.array([draw]), key, None
        # If the chains from an early step meet, nothing after that step matters.
        states = _follow(window, rule, logs[: min(_EARLY, window.shortest - 1)], *rest)
        ends = logs[window.lengths - 1, :, np.arange(len(window.tasks))]
        if (states != states[0]).any() or not (ends.max(axis=1) > -np.inf).all():
            states = _follow(window, rule, logs, *rest)
        maps[window.tasks["slot"]] = np.where(states.T[:, None] == every[:, None], 0, -np.inf)
    return maps


@short_buffers()
def _follow(
    window: Window,
    rule: int,
    logs: np.ndarray,
    states: np.ndarray,
    draws: np.ndarray,
    key: np.uint64,
    found: np.ndarray | None,
) -> np.ndarray:
    """From the states (chains, tasks) after the steps of `logs`, to those of the first step."""
    tasks = np.arange(len(window.tasks))
    for t in range(len(logs) - 1, -1, -1):
        matrix = window.log_matrix(t)
        arrivals = (
            matrix[:, states, tasks]
            if matrix.shape[2] > 1
            else matrix[..., 0].take(states, 1, mode="clip")
        )
        if t + 1 >= window.shortest:
            arrivals = np.where(t + window.is_last < window.lengths, arrivals, 0)
        weights = np.add(arrivals, logs[t, :, None], out=arrivals)
        top = weights.max(axis=0)
        if rule == PathRule.BEST:
            chosen = _first(weights == top)
        else:
            members, steps = window.tasks["member"], window.tasks["step"] + t
            words = philox.words_at(key, members, draws[:, None], steps, philox.Site.PATH)
            cumulative = np.exp(weights - top).cumsum(axis=0)
            chosen = _first(cumulative > philox.uniform(words[..., 0]) * cumulative[-1])
        chosen[~(top > -np.inf) | (states < 0)] = -1
        states = window.unless_ended(t, chosen, states)
        if found is not None:
            found[t] = states
        if len(states) > 1 and found is None and (states == states[0]).all():
            states = states[:1]  # The chains have met, and go on as one.
    return states if found is not None else np.broadcast_to(states, (logs.shape[1], len(tasks)))


def _first(marks: np.ndarray) -> np.ndarray:
    """argmax(axis=0), which NumPy is slow at when that axis is short."""
    ranks = np.arange(len(marks), 0, -1, dtype=np.min_scalar_type(len(marks)))
    return np.subtract(len(marks), (marks * ranks[:, None, None]).max(axis=0), dtype=np.int64)
