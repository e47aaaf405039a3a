"""The M-step, and the end of an iteration."""

import numpy as np

from gpustats._gaussian import moments
from gpustats.mixture._layout import Components, Layout
from gpustats.mixture._records import (
    EMPTY_COUNT,
    LOST_VARIANCE,
    Group,
    Mode,
    Route,
    Rows,
    Rule,
    State,
    Statistics,
    Stop,
    Unpacked,
    as_table,
    pick,
)
from gpustats.mixture._reference.expectation import accumulate


def advance(rows: Rows, group: Group, layout: Layout, state: State, rule: Rule, most: int) -> None:
    """Makes from one to `most` passes for each member, updating the state and the group's table."""
    update(accumulate(rows, group, layout, state, rule.mode), group, layout, state, rule)


def update(statistics: Statistics, group: Group, layout: Layout, state: State, rule: Rule) -> None:
    members = pick(group.members)
    slots, running = members["slot"], members["stop"] == Stop.RUNNING
    total = statistics.sums[..., 0].sum(axis=1) * members["weight_unit"]
    weight = statistics.sums[..., 1].sum(axis=1) * members["weight_unit"]
    proposed, sound = state.parameters[slots], np.isfinite(total)
    if running.any():
        floors = rule.reg_covar * (1 if state.variances is None else state.variances[slots, None])
        proposed = _propose(statistics, layout, layout.split(proposed), floors, rule.mode)
        sound &= ~running | ~np.isnan(layout.split(proposed).offsets).any(axis=1)

    moves = sound & running
    state.history[slots[sound], members["n_iter"][sound]] = total[sound]
    converged = abs(total - members["log_likelihood"]) < rule.tol * weight
    members["log_likelihood"][sound] = total[sound]
    members["n_iter"] += moves
    members["stop"][moves & (members["n_iter"] >= rule.max_iter)] = Stop.MAX_ITER
    members["stop"][moves & converged] = Stop.CONVERGED
    members["stop"][~sound] = Stop.FAILED
    members["setbacks"] += ~sound
    members["route"][~moves] = Route.DONE
    state.parameters[slots[moves]], group.table[...] = proposed[moves], as_table(members)


def unpack(
    parameters: np.ndarray,
    layout: Layout,
    variances: np.ndarray | None,
    reg_covar: float,
    least_rows: int,
) -> Unpacked:
    """The last three arguments help to clear components of suspicion. Here none is cleared."""
    parts = layout.split(parameters)
    covariances, suspects = layout.as_covariances(parts.covariances), np.ones(parts.offsets.shape)
    return Unpacked(parts.log_weights.copy(), parts.means.copy(), covariances.copy(), suspects)


def _propose(
    statistics: Statistics, layout: Layout, old: Components, floors: np.ndarray | float, mode: int
) -> np.ndarray:
    counts, first, second = moments.unpack(statistics.sums[..., 1:], layout.n_dims, layout.diagonal)
    empty = (counts < EMPTY_COUNT)[..., None]
    divisor = np.where(empty, np.inf, counts[..., None])
    shift = first / divisor
    means = old.means + (
        old.factors * shift if layout.diagonal else (old.factors @ shift[..., None])[..., 0]
    )
    if mode == Mode.LLOYD:
        return layout.pack(old.log_weights, means, old.covariances)

    weights = counts / counts.sum(axis=1, keepdims=True)
    squares = layout.variances(second) / divisor
    variances = np.where(squares - shift**2 < LOST_VARIANCE * squares, 0, squares - shift**2)
    if layout.diagonal:
        matrices = variances * old.covariances + floors
        if layout.pooled:
            matrices = matrices.mean(axis=2, keepdims=True)
        return layout.pack(np.log(weights), means, np.where(empty, old.covariances, matrices))
    central = second / divisor[..., None] - shift[..., None] * shift[..., None, :]
    np.einsum("bkii->bki", central)[...] = variances
    if layout.pooled:
        central = np.einsum("bk,bkij->bij", weights, central)[:, None]
    matrices = old.factors @ central @ old.factors.mT
    matrices = (matrices + matrices.mT) / 2
    np.einsum("bkii->bki", matrices)[...] += floors
    if not layout.pooled:
        matrices = np.where(empty[..., None], old.covariances, matrices)
    return layout.pack(np.log(weights), means, matrices)
