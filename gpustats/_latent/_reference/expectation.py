"""The E-step. Spans of similar lengths are padded to one length L, and taken G at a time."""

from typing import NamedTuple

import numpy as np

from gpustats._latent._reference import chains, elliptical, terms
from gpustats._latent._reference.terms import Block
from gpustats._latent.records import Depth, Form, Mode, Table
from gpustats._latent.structure import Structure
from gpustats._runtime.tables import pick

_DENSITIES = {
    Form.FORMULA: terms.Formulas,
    Form.CHOICE: terms.Symbols,
    Form.ELLIPTICAL: elliptical.Rows,
}


class Plan(NamedTuple):
    groups: list[np.ndarray]
    n_runs: int
    n_rows: int


def costs(structure: Structure) -> tuple[int, int]:
    """The bytes that a pass takes for each row, and for each span."""
    outline, first = structure.outline, structure.terms[0]
    each = 6 * outline.n_dims + 2 * first.n_predictors + 2 * outline.is_chain * outline.n_all**2
    return 8 * outline.n_all * (each + 4), 24 * (structure.size + structure.n_sums)


def plan(structure: Structure, spans: np.ndarray, n_runs: int) -> Plan:
    """For spans in order of their runs. Their rows in the work table are in that order too."""
    spans = pick(spans)
    counts = spans["n_rows"]
    spans["first_work"] = counts.cumsum() - counts
    sizes = np.frexp(counts)[1]
    groups = [pick(spans, sizes == size) for size in np.unique(sizes[counts > 0])]
    return Plan(groups, n_runs, int(counts.sum()))


@np.errstate(all="ignore")
def expect(
    structure: Structure, table: Table, plan: Plan, points: np.ndarray, mode: int, depth: int
) -> tuple[np.ndarray, np.ndarray]:
    """A work table that starts with the log-likelihoods and the classes, and each run's sums.

    The table is of use only at `Depth.NONE`, and its log-likelihoods only for a mixture. At
    `Depth.VALUE` a run has a single sum.
    """
    work = np.empty((1 + structure.outline.n_all, plan.n_rows * (depth == Depth.NONE)))
    sums = np.zeros((plan.n_runs, structure.n_sums if depth > Depth.VALUE else 1))
    for spans in plan.groups:
        steps = np.arange(spans["n_rows"].max())
        inside = steps < spans["n_rows"][:, None]
        steps = np.minimum(steps, spans["n_rows"][:, None] - 1)
        weights = 1.0 * inside
        if table.weights is not None:
            weights *= table.weights[spans["first_weight"][:, None] + steps]
        values = table.values.take(spans["first_row"][:, None] + steps, axis=1)
        labels = (
            None if table.labels is None else table.labels[spans["first_label"][:, None] + steps]
        )
        block = Block(table._replace(values=values), structure, points[spans["point"]])
        totals, classes, own = _expect(block, weights, inside, labels, mode, depth)
        if depth == Depth.NONE:
            places = (spans["first_work"][:, None] + steps)[inside]
            work[0, places], work[1:, places] = totals[inside], classes.swapaxes(0, 1)[:, inside]
        else:
            np.add.at(sums, spans["run"], own)
    return work, sums


def _expect(
    block: Block,
    weights: np.ndarray,
    inside: np.ndarray,
    labels: np.ndarray | None,
    mode: int,
    depth: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows' log-likelihoods (G, L), their classes (G, K, L), and the spans' sums."""
    structure, (count, length) = block.structure, weights.shape
    emissions = [_DENSITIES[term.form](block, term) for term in structure.emissions]
    logs = np.zeros((count, structure.outline.n_all, length))
    for own in emissions:
        logs[:, own.classes] += own.log_densities()
    sums = np.zeros((count, structure.n_sums if depth > Depth.VALUE else 1))
    if mode == Mode.DENSITIES:
        return weights, logs, sums
    gates = [terms.Choice(block, term) for term in structure.gates.values()]
    if structure.outline.is_chain:
        first, moves = gates[0].logs[:, 0, 0, :, 0], gates[1].logs[:, :, 0]
        totals, classes, pairs = chains.smooth(first, moves, logs, inside, depth != Depth.VALUE)
    else:
        totals, classes = _classes(logs + gates[0].logs[:, 0, 0], labels, mode)
    if depth != Depth.VALUE and mode != Mode.BEST:
        classes = terms.weighted(weights[:, None], classes)
    totals = terms.weighted(weights, totals)
    sums[:, 0] = totals.sum(axis=1)
    if depth > Depth.VALUE:
        for own in emissions:
            own.term.sums(sums)[...] = own.sums(classes[:, own.classes])
        counts = [classes[:, None]]
        if structure.outline.is_chain:
            counts = [classes[:, None, :, :1], terms.weighted(weights[:, None, None], pairs)]
        for gate, own_counts in zip(gates, counts, strict=True):
            gate.term.sums(sums)[...] = gate.sums(own_counts[:, :, None])
    return totals, classes, sums


def _classes(
    joint: np.ndarray, labels: np.ndarray | None, mode: int
) -> tuple[np.ndarray, np.ndarray]:
    """Of a mixture's rows."""
    if mode == Mode.SOFT:
        totals = chains.log_sum(joint, 1)
        return totals, np.exp(joint - totals[:, None])
    if mode == Mode.BEST:
        totals = joint.max(axis=1)
        return totals, np.where(totals > -np.inf, joint.argmax(axis=1), -1)[:, None] + np.zeros(
            joint.shape
        )
    assert labels is not None
    is_own = labels[:, None] == np.arange(joint.shape[1])[:, None]
    return np.where(is_own, joint, 0).sum(axis=1), 1.0 * is_own
