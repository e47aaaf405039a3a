"""The standard errors of a general model."""

import functools
from typing import Any

import numpy as np

from gpustats._fitting import errors
from gpustats._fitting.errors import Reason, StandardErrors
from gpustats._latent import marks, packing, screening
from gpustats._latent.newton import DEGREES, Quadratic
from gpustats._latent.outline import Values
from gpustats._latent.records import Form, Held, Solver
from gpustats._latent.sample import Sample
from gpustats._latent.scope import Scope
from gpustats._latent.search import Job
from gpustats._latent.stepping import Maximiser
from gpustats._latent.structure import Structure, structure_of
from gpustats._latent.surface import Likelihood
from gpustats._runtime.device import Device
from gpustats._runtime.progress import Progress

_SAMPLE_ROWS = 1024


def standard_errors(scope: Scope, fixed: Any, device: Device, check: bool) -> StandardErrors:
    structure = structure_of(scope.model.outline.holding(fixed))
    held, size = structure.outline.held_entries(), structure.size + structure.n_sums
    with scope.job(device, check) as job:
        values = scope.model._flat()
        spans = errors.spans(job.count, size, _SAMPLE_ROWS * 8 * job.rows.arrays.n_columns)
        parts = [
            _of_piece(job.part(span), structure, {name: own[span] for name, own in values.items()})
            for span in spans
            if job.count
        ]
    return StandardErrors.of(parts, held, scope.model.batch_shape)


def _of_piece(job: Job, structure: Structure, values: Values) -> errors.Found:
    sample, owners = job.sample(_SAMPLE_ROWS), np.arange(job.count)
    points = packing.pack(structure, values, sample.frame(None, False))
    surface = Likelihood(
        job.source, job.spans, Maximiser(structure), points, job.totals(), Progress("", 0, False)
    )
    sums, row = surface.sums(points, owners), surface.goal.row
    is_sound = ~np.isnan(points).any(axis=1)
    screening.refuse(job.rows, job.spans, structure, points, ~np.isfinite(sums[:, 0]) & is_sound)
    verdicts = np.where(
        marks.of(structure, points, sums, sample, row).collapsed.any(axis=1), Reason.COLLAPSED, 0
    )
    if any(formula.has_kink for formula in structure.formulas.values()):
        verdicts[:] = Reason.KINK
    weak = _weak(structure, points, sums, sample, row)
    return errors.from_information(
        surface, points, functools.partial(packing.unpack, structure), verdicts, weak
    )


def _weak(
    structure: Structure, points: np.ndarray, sums: np.ndarray, sample: Sample, row: np.ndarray
) -> np.ndarray:
    """Which of the chart's coordinates are logs or logits that have all but reached infinity."""
    count = len(points)
    parts: list[np.ndarray] = [np.zeros((count, 1), bool)]
    for term in structure.free_terms:
        own = term.sums(sums)
        if term.solver == Solver.COUNTS:
            parts.append(np.zeros(own.shape, bool))
        elif term.form != Form.ELLIPTICAL:
            parts.append(
                marks.information(term, Quadratic(term, own), sample, row) < errors.LEAST_ROWS
            )
        else:
            others = term.unit_directions - (not term.held & Held.DF)
            parts.append(np.zeros((count, term.n_classes * others), bool))
            if not term.held & Held.DF:
                parts.append(
                    marks.information(DEGREES, Quadratic.of_degrees(own), sample, row)
                    < errors.LEAST_ROWS
                )
    return np.hstack([own.reshape(count, -1) for own in parts])
