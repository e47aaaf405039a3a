"""Surveying the rows."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import KernelFile, ceil_div
from gpustats._runtime.totals import sum_partials
from gpustats.mixture._records import SURVEY_MAXIMA, Group, Rows, Survey

SURVEY = KernelFile("mixture/survey.cu")


def survey_rows(rows: Rows, group: Group) -> np.ndarray:
    found = _survey(rows, group, None, (len(Survey._fields),)).get()
    with np.errstate(all="ignore"):
        return np.where(SURVEY_MAXIMA, found.max(axis=1), found.sum(axis=1))


def survey_columns(rows: Rows, group: Group, centres: Array) -> np.ndarray:
    return sum_partials(_survey(rows, group, centres, (3, rows.x.shape[1]))).get()


def _survey(rows: Rows, group: Group, centres: Array | None, shape: tuple[int, ...]) -> Array:
    count, n_dims = len(group.members), rows.x.shape[1]
    splits = ceil_div(6 * current_card().multiprocessors, count)
    splits = max(min(splits, group.longest * n_dims // 4096, group.longest), 1)
    findings = cupy.ndarray((count, splits, *shape), np.float64)
    SURVEY("survey", rows.x.dtype)(
        count * splits, 256, rows.x, rows.weights, group.table, centres, findings, n_dims, splits
    )
    return findings
