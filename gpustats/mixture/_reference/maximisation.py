"""The M-step, and the end of an iteration."""

import numpy as np

from gpustats._fitting.stopping import Stop
from gpustats._runtime.tables import as_table, pick
from gpustats.distributions._gaussian import moments
from gpustats.mixture._layout import Components, ParameterLayout
from gpustats.mixture._records import (
    EMPTY_COUNT,
    LOST_VARIANCE,
    Group,
    IterationRule,
    PrecisionPath,
    Rows,
    State,
    Statistics,
)
from gpustats.mixture._reference.expectation import accumulate


def advance(
    rows: Rows, group: Group, layout: ParameterLayout, state: State, rule: IterationRule, most: int
) -> None:
    """Makes from one to `most` passes for each member, updating the state and the group's table."""
    update(accumulate(rows, group, layout, state, rule.mode), group, layout, state, rule)


def update(
    statistics: Statistics, group: Group, layout: ParameterLayout, state: State, rule: IterationRule
) -> None:
    members = pick(group.members)
    slots, running = members["slot"], members["stop"] == Stop.RUNNING
    total = statistics.sums[..., 0].sum(axis=1) * members["weight_unit"]
    weight = statistics.sums[..., 1].sum(axis=1) * members["weight_unit"]
    proposed, sound = state.parameters[slots], np.isfinite(total)
    if running.any():
        floors = rule.reg_covar * (1 if state.variances is None else state.variances[slots, None])
        proposed = propose(statistics, layout, layout.split(proposed), floors)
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
    members["path"][~moves] = PrecisionPath.DONE
    state.parameters[slots[moves]], group.table[...] = proposed[moves], as_table(members)


def unpack(
    parameters: np.ndarray,
    layout: ParameterLayout,
    variances: np.ndarray | None,
    reg_covar: float,
    least_rows: int,
) -> np.ndarray:
    """For `ParameterLayout.split_unpacked`. Errs towards suspicion; see kernels/mixture/unpack.cu.

    `least_rows` is of any member.
    """
    parts = layout.split(parameters)
    floors = reg_covar * (1 if variances is None else variances)
    floors = np.maximum(floors, (1e-13 * parts.means[:, 0]) ** 2)
    traces = np.einsum(
        "bkj,bj->bk" if layout.diagonal else "bkij,bj->bk", parts.whiteners**2, floors
    )
    gaps = np.diff(np.sort(parts.means, axis=1), axis=1).min(axis=1, initial=np.inf)
    crowded = (gaps**2 < 4e-4 * layout.variances(parts.covariances).max(axis=1)).all(axis=1)
    suspects = (traces > 0.4) | crowded[:, None] | (np.exp(parts.log_weights) * least_rows < 2e-3)
    covariances = layout.as_covariances(parts.covariances)
    return np.concatenate([suspects, parts.log_weights, parts.means, covariances], axis=None)


def propose(
    statistics: Statistics,
    layout: ParameterLayout,
    old: Components,
    floors: np.ndarray | float,
) -> np.ndarray:
    counts, first, second = moments.unpack(statistics.sums[..., 1:], layout.n_dims, layout.diagonal)
    empty = (counts < EMPTY_COUNT)[..., None]
    divisor = np.where(empty, np.inf, counts[..., None])
    shift = first / divisor
    means = old.means + (
        old.factors * shift if layout.diagonal else (old.factors @ shift[..., None])[..., 0]
    )
    weights = counts / counts.sum(axis=1, keepdims=True)
    if layout.diagonal:
        matrices = _about_mean(second / divisor, shift**2) * old.covariances + floors
        if layout.pooled:
            matrices = matrices.mean(axis=2, keepdims=True)
        return layout.pack(np.log(weights), means, np.where(empty, old.covariances, matrices))
    if layout.pooled:
        second = second.sum(axis=1, keepdims=True) / counts.sum(axis=1)[:, None, None, None]
        of_mean = ((shift.mT * weights[:, None]) @ shift)[:, None]
    else:
        second, of_mean = second / divisor[..., None], shift[..., None] * shift[..., None, :]
    central = second - of_mean
    np.einsum("bkii->bki", central)[...] = _about_mean(*map(layout.variances, (second, of_mean)))
    matrices = old.factors @ central @ old.factors.mT
    matrices = (matrices + matrices.mT) / 2
    np.einsum("bkii->bki", matrices)[...] += floors
    if not layout.pooled:
        matrices = np.where(empty[..., None], old.covariances, matrices)
    return layout.pack(np.log(weights), means, matrices)


def _about_mean(squares: np.ndarray, of_mean: np.ndarray) -> np.ndarray:
    variances = squares - of_mean
    return np.where(variances < LOST_VARIANCE * squares, 0, variances)
