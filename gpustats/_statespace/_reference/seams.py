"""Where the segments of a series meet.

A seam is a vector, a matrix, and variances to add to the matrix's in judging what is small. For a
state those are the shocks', since observations without noise may leave its own at rounding error.
"""

from typing import Any

import numpy as np

from gpustats._statespace.layout import Layout
from gpustats._statespace.records import SEAM_TOLERANCE, Total, fields_of

_ROUNDING = 16 * np.finfo(float).eps


def note(
    seams: np.ndarray, tasks: np.recarray, t: int, moments: np.ndarray, floor: Any = 0
) -> None:
    """Keeps what lies before step t, for the tasks that start there and for those that stop."""
    seam = np.concatenate([moments, np.zeros_like(moments[:, :1]) + floor], axis=1)
    for which, edges in enumerate((tasks.start, tasks.stop)):
        seams[edges == t, which] = seam.reshape(len(seam), -1)[edges == t]


def compare_seams(layout: Layout, tasks: np.ndarray, seams: np.ndarray, totals: np.ndarray) -> None:
    """Counts a mismatch for each task that fails to meet the one before it in its series."""
    seams = seams.reshape(*seams.shape[:2], 2 + layout.size, layout.size)
    own, (earlier, floor) = seams[:, ::2, :-1], np.split(np.roll(seams[:, 1::2], 1, 0), [-1], 2)
    deviations = np.sqrt(abs(own[..., 1:, :].diagonal(0, -2, -1))[..., None, :] + floor)
    widest = deviations.max(axis=-1, keepdims=True)
    furthest = abs(own[..., :1, :]).max(axis=-1, keepdims=True)
    of_vector = SEAM_TOLERANCE * deviations + _ROUNDING * (widest + furthest)
    of_matrix = SEAM_TOLERANCE * deviations * deviations.mT + _ROUNDING * widest**2
    meets = abs(own - earlier) <= np.concatenate([of_vector, of_matrix], axis=-2)
    totals[:, Total.MISMATCHES] = ~meets.all(axis=(1, 2, 3)) & (fields_of(tasks).is_first == 0)
