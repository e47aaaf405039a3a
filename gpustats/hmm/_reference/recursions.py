"""The forward and backward recursions in NumPy: in probabilities, and again in logs for the tasks
that underflow may have spoilt.

States are (recursions of a task, S, tasks), and tables (T, S, tasks).
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpustats._runtime.arrays import FLOAT64
from gpustats.hmm._records import Counts, Job, Keep, PathRule, PiecePlan
from gpustats.hmm._reference.products import combine, level_of
from gpustats.hmm._reference.windows import Window, short_buffers, windows

# Recursions from different states go on as one when their logs are this close.
_FORGOTTEN = 1e-14

_Forward = tuple[np.ndarray, np.ndarray]  # the totals, and the logs of the ends


def forward(
    job: Job,
    plan: PiecePlan,
    rule: int,
    keep: int,
    entries: np.ndarray,
    totals: np.ndarray,
    ends: np.ndarray | None,
    table: Any,
) -> None:
    """Writes each task's total and end at its slot, and what is kept in the table: an array of
    probabilities, or a `paths.Table`."""
    n_states = job.model.n_states
    for window in windows(job, plan.tasks, n_states if rule == PathRule.SUM else n_states**2):
        logs, entry = window.log_densities(), entries[window.tasks["entry"]].T[None]
        kept = None if table is None else np.empty(logs.shape)
        total, end, in_logs = _forward(window, rule, logs, entry, kept)
        totals[window.tasks["slot"]] = total[0]
        if ends is not None:
            ends[window.tasks["slot"]] = end[0].T
        if kept is not None and keep == Keep.LOGS:
            table.append(
                (window, np.log(kept, out=kept, where=~in_logs) if not in_logs.all() else kept)
            )
        elif kept is not None:
            found = np.exp(kept[..., in_logs])
            kept[..., in_logs] = found / found.sum(axis=1, keepdims=True)
            window.write(table, "table_row", kept.mT)


def transfer(job: Job, plan: PiecePlan, rule: int) -> np.ndarray:
    """For each task and first state, the logs of the probabilities of its rows and each end."""
    n_states = job.model.n_states
    matrices = np.empty((len(plan.tasks), n_states, n_states))
    for window in windows(job, plan.tasks, n_states**2):
        logs = window.log_densities()
        entry = np.broadcast_to(window.log_matrix(0), (n_states, *logs.shape[1:]))
        total, end, _ = _forward(window, rule, logs, entry, None, first=1)
        matrices[window.tasks["slot"]] = (end + (total + logs[0])[:, None]).transpose(2, 0, 1)
    return matrices


def _forward(
    window: Window,
    rule: int,
    logs: np.ndarray,
    entry: np.ndarray,
    kept: np.ndarray | None,
    first: int = 0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Also returns which tasks have logs in `kept`, and not probabilities."""
    if rule == PathRule.BEST:
        return *_in_logs(window, rule, logs, entry, kept, first), np.ones(logs.shape[2], bool)
    total, end = _in_probabilities(window, logs, entry, kept, first)
    lost = np.isnan(total.sum(axis=0))
    if lost.any():
        own = None if kept is None else kept[..., lost]
        again = _in_logs(window.subset(lost), rule, logs[..., lost], entry[..., lost], own, first)
        total[:, lost], end[..., lost] = again
        if kept is not None:
            kept[..., lost] = own
    return total, end, lost


def _product(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if matrix.shape[2] == 1:
        return matrix[..., 0].T @ rows
    return np.einsum("...in,ijn->...jn", rows, matrix)


def _in_probabilities(
    window: Window, logs: np.ndarray, entry: np.ndarray, kept: np.ndarray | None, first: int
) -> _Forward:
    """The total is NaN where it cannot be trusted."""
    # Underflow loses at most `tiny` from each of S terms, which is harmless above this.
    guard = logs.shape[1] * np.finfo(FLOAT64).tiny / np.finfo(FLOAT64).eps
    predicted = np.exp(entry, order="C")
    total, smallest = np.zeros(predicted[:, 0].shape), np.ones(predicted[:, 0].shape)
    for t in range(first, window.longest):
        shift = logs[t].max(axis=0)
        joint = predicted * np.exp(logs[t] - shift)
        scale = joint.sum(axis=1)
        joint *= (1 / scale)[:, None]
        if kept is not None:
            kept[t] = joint[0]
        following = _product(joint, window.matrix(t))
        np.minimum(smallest, window.unless_ended(t, following.min(axis=1) * scale, 1), out=smallest)
        total += window.unless_ended(t, np.log(scale) + shift, 0)
        predicted = window.unless_ended(t, following, predicted)
        if t % 16 == 1 and not (smallest >= guard).all(axis=0).any():
            break
    trusted = (smallest >= guard) & (window.lengths > 0)
    return np.where(trusted, total, np.nan), np.log(predicted)


@short_buffers()
def _in_logs(
    window: Window,
    rule: int,
    logs: np.ndarray,
    entry: np.ndarray,
    kept: np.ndarray | None,
    first: int,
) -> _Forward:
    predicted, total = entry, np.zeros(entry[:, 0].shape)
    for t in range(first, window.longest):
        joint = predicted + logs[t]
        if rule == PathRule.SUM or t % 8 == 0 or t + 1 >= window.shortest:
            level = combine(rule, joint, 1)
            joint -= level_of(level)[:, None]
            total += window.unless_ended(t, level, 0)
        if kept is not None:
            kept[t] = joint[0]
        following = combine(rule, joint[:, :, None] + window.log_matrix(t), 1)
        if rule == PathRule.BEST and t + 1 >= window.shortest:
            following = np.where(window.is_last & (window.lengths == t + 1), joint, following)
        predicted = window.unless_ended(t, following, predicted)
        if (
            len(predicted) > 1
            and t % 8 == 0
            and np.allclose(predicted, predicted[0], 0, _FORGOTTEN)
        ):
            predicted = predicted[:1]
    return np.where(np.isnan(entry[:, 0]), np.nan, total), predicted


def _back(
    window: Window, table: np.ndarray, later: np.ndarray, in_logs: bool, n_matrices: int
) -> np.ndarray:
    """Turns the filtered table into the smoothed one. Returns the transitions' counts
    (n_matrices, S, S, tasks or 1): per task unless they share a model and need no steps."""
    n_states, n_tasks = later.shape
    pooled = window.shared and n_matrices <= 1
    counts = np.zeros((n_matrices, n_states, n_states, 1 if pooled else n_tasks))
    for t in range(window.longest - 1, -1, -1):
        filtered, plain = table[t], t + 1 < window.shortest
        leads_on = t + window.is_last < window.lengths
        if in_logs:
            terms = filtered[:, None] + window.log_matrix(t)
            both = later * np.exp(terms - level_of(combine(PathRule.SUM, terms, 0)))
            both = np.where(leads_on, both, 0)
            now, filtered = both.sum(axis=1), np.exp(filtered)
        else:
            matrix = window.matrix(t)
            ratios = later / _product(filtered, matrix)
            if not plain:
                ratios, filtered = (
                    np.where(leads_on, ratios, 0),
                    window.unless_ended(t, filtered, 0),
                )
            now = filtered * _product(ratios, matrix.swapaxes(0, 1))
            if n_matrices and matrix.shape[2] == 1:
                both = matrix * (filtered @ ratios.T)[..., None]
            elif n_matrices:
                both = matrix * filtered[:, None] * ratios
        if n_matrices > 1:
            steps = np.minimum(window.tasks["step"] + t, n_matrices - 1)
            counts[steps, :, :, np.arange(n_tasks)] += both.transpose(2, 0, 1)
        elif n_matrices:
            counts[0] += both.sum(axis=2, keepdims=True) if pooled else both
        now = now if plain else np.where(leads_on, now, filtered)
        now /= now.sum(axis=0)
        table[t], later = window.unless_ended(t, now, 0), window.unless_ended(t, now, later)
    return counts


def _smoothed(
    job: Job,
    plan: PiecePlan,
    entries: np.ndarray,
    exits: np.ndarray | None,
    ends: np.ndarray | None,
    n_matrices: int,
) -> Iterator[tuple[Window, np.ndarray, np.ndarray, np.ndarray]]:
    """Windows with their totals, smoothed tables and transition counts."""
    n_states = job.model.n_states
    for whole in windows(
        job, plan.tasks, n_states if n_matrices <= 1 else n_matrices * n_states**2
    ):
        logs = whole.log_densities()
        kept = np.empty(logs.shape)
        total, end, lost = _forward(
            whole, PathRule.SUM, logs, entries[whole.tasks["entry"]].T[None], kept
        )
        if ends is not None:
            ends[whole.tasks["slot"]] = end[0].T
        for chosen, in_logs in ((~lost, False), (lost, True)):
            if chosen.any():
                window = whole if chosen.all() else whole.subset(chosen)
                table = kept if chosen.all() else kept[: window.longest][..., chosen]
                later = (
                    np.zeros(table.shape[1:]) if exits is None else exits[window.tasks["slot"]].T
                )
                yield (
                    window,
                    total[0, chosen],
                    table,
                    _back(window, table, later, in_logs, n_matrices),
                )


def smooth(
    job: Job,
    plan: PiecePlan,
    entries: np.ndarray,
    exits: np.ndarray | None,
    totals: np.ndarray,
    ends: np.ndarray | None,
    table: np.ndarray,
) -> None:
    for window, total, smoothed, _ in _smoothed(job, plan, entries, exits, ends, 0):
        totals[window.tasks["slot"]] = total
        window.write(table, "table_row", smoothed.mT)


def count(
    job: Job,
    plan: PiecePlan,
    entries: np.ndarray,
    exits: np.ndarray | None,
    totals: np.ndarray,
    ends: np.ndarray | None,
    n_matrices: int,
    table: np.ndarray | None = None,
) -> np.ndarray:
    """A row of `Counts` for each of the plan's models. `totals` is scratch, and any `table` gets
    each task's first smoothed probabilities."""
    rows = np.zeros((len(plan.models), Counts.width(job.model, n_matrices)))
    counts, order = Counts.of(rows, job.model, n_matrices), plan.models.argsort()
    for window, total, smoothed, transitions in _smoothed(
        job, plan, entries, exits, ends, n_matrices
    ):
        own = order[np.searchsorted(plan.models, window.tasks["model"], sorter=order)]
        np.add.at(counts.log_likelihood, own, total)
        if window.longest:
            if table is not None:
                has_rows = window.lengths > 0
                table[window.tasks["table_row"][has_rows]] = smoothed[0].T[has_rows]
            np.add.at(counts.initial, own, np.where(window.tasks["first"], smoothed[0], 0).T)
            np.add.at(
                counts.transition, own[: transitions.shape[3]], np.moveaxis(transitions, 3, 0)
            )
            np.add.at(counts.emission, own[: len(window.models)], window.tally(smoothed))
    return rows
