"""Paths, from the last step back, in NumPy. kernels/hmm/trace.cu describes the method."""

import numpy as np

from gpustats._core import philox
from gpustats.hmm._records import Job, Plan, Rule
from gpustats.hmm._reference.windows import Window, windows


def trace(
    job: Job,
    plan: Plan,
    rule: int,
    table: np.ndarray,
    messages: np.ndarray | None,
    paths: np.ndarray,
    draws: range,
    key: np.uint64,
) -> None:
    """Writes the draws' rows of `paths`. `messages` mark the state that follows each chunk."""
    for window in windows(job, plan.tasks, job.model.n_states * len(draws)):
        states = np.zeros((len(draws), len(window.tasks)), np.int64)
        if messages is not None:
            marks = messages[window.tasks["slot"]] == 0
            states += np.where(marks.any(axis=1), marks.argmax(axis=1), -1)
        found = np.empty((window.longest, *states.shape), np.int64)
        _follow(window, rule, table, states, np.array(draws), key, found)
        window.write(paths[draws.start : draws.stop].T, "result_row", found.mT)


def map_back(
    job: Job, plan: Plan, rule: int, table: np.ndarray, draw: int, key: np.uint64
) -> np.ndarray:
    """For each chunk, 0 at [the state it begins in, the state that follows it], and else -inf."""
    every = np.arange(job.model.n_states)
    maps = np.empty((len(plan.tasks), len(every), len(every)))
    for window in windows(job, plan.tasks, len(every) ** 2):
        states = every[:, None].repeat(len(window.tasks), axis=1)
        states = _follow(window, rule, table, states, np.array([draw]), key, None)
        maps[window.tasks["slot"]] = np.where(states.T[:, None] == every[:, None], 0, -np.inf)
    return maps


def _follow(
    window: Window,
    rule: int,
    table: np.ndarray,
    states: np.ndarray,
    draws: np.ndarray,
    key: np.uint64,
    found: np.ndarray | None,
) -> np.ndarray:
    """From the states (chains, tasks) that follow the tasks, to those that they begin in."""
    places, tasks = window.places("table_row"), np.arange(len(window.tasks))
    for t in range(window.longest - 1, -1, -1):
        matrix = window.log_matrix(t)
        arrivals = (
            matrix[:, states, tasks] if matrix.shape[2] > 1 else matrix[..., 0].take(states, 1)
        )
        if t + 1 >= window.shortest:
            arrivals = np.where(t + window.is_last < window.lengths, arrivals, 0)
        weights = arrivals + table.take(places[t], axis=0).T[:, None]
        top = weights.max(axis=0)
        if rule == Rule.BEST:
            chosen = _first(weights == top)
        else:
            members, steps = window.tasks["member"], window.tasks["step"] + t
            words = philox.words_at(key, members, draws[:, None], steps, philox.Site.PATH)
            cumulative = np.exp(weights - top).cumsum(axis=0)
            chosen = _first(cumulative > philox.uniform(words[..., 0]) * cumulative[-1])
        states = window.unless_ended(
            t, np.where((top > -np.inf) & (states >= 0), chosen, -1), states
        )
        if found is not None:
            found[t] = states
        if len(states) > 1 and found is None and (states == states[0]).all():
            states = states[:1]  # The chains have met, and go on as one.
    return states if found is not None else np.broadcast_to(states, (table.shape[1], len(tasks)))


def _first(marks: np.ndarray) -> np.ndarray:
    """argmax(axis=0), which NumPy is slow at when that axis is short."""
    ranks = np.arange(len(marks), 0, -1, dtype=np.min_scalar_type(len(marks)))
    return len(marks) - (marks * ranks[:, None, None]).max(axis=0).astype(np.int64)
