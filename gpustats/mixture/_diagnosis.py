"""Finding degenerate components, and saying what went wrong in a fit."""

from typing import NamedTuple

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike
from gpustats._runtime.errors import warn
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import Unpacked
from gpustats.mixture.results import Fit

_EMPTY_ROWS = 1e-3
# Components coincide if their means and covariances differ by less than this, in deviations.
_SAME = 1e-2
# A deviation this far below its mean is only rounding.
_ROUNDING = 1e-13


class Marks(NamedTuple):
    """As in Fit."""

    empty: np.ndarray
    coincident: np.ndarray
    collapsed: np.ndarray
    drowned: np.ndarray


def no_marks(count: int, layout: ParameterLayout) -> Marks:
    return Marks._make([np.zeros((count, layout[axis]), bool) for axis in (0, 0, 0, 1)])


def diagnose(
    layout: ParameterLayout, found: Unpacked, n_rows: np.ndarray, floors: ArrayLike
) -> Marks:
    """`floors` is what was added to the variances: a number, or (B, D)."""
    marks = no_marks(len(n_rows), layout)
    if not np.count_nonzero(found.suspects):
        return marks
    chosen = found.suspects.any(axis=1)
    weights, means = np.exp(found.log_weights[chosen]), found.means[chosen]
    matrices = layout.as_matrices(found.covariances[chosen])
    floors = np.broadcast_to(floors, marks.drowned.shape)[chosen]
    if layout.covariance_type == "spherical":
        floors = np.broadcast_to(floors.mean(axis=1, keepdims=True), floors.shape)

    # The covariance of the whole mixture, which is the data's plus the floor.
    whole = layout.whole_covariance(weights, means, matrices)
    variances = layout.variances(whole)[:, 0]
    marks.drowned[chosen] = (variances > floors * (1 + 1e-6)) & (variances < 2 * floors)

    # A constant or repeated column is floored in the whole too, and so marks no component.
    floors = np.maximum(floors, (_ROUNDING * means[:, 0]) ** 2)
    own, inherent = _floored_directions(matrices, floors), _floored_directions(whole, floors)
    empty = marks.empty[chosen] = weights * n_rows[chosen, None] < _EMPTY_ROWS
    marks.collapsed[chosen] = ~empty & ((own > inherent) | (own == layout.n_dims))
    marks.coincident[chosen] = ~empty & _coincident(layout, means, matrices)
    return marks


def _floored_directions(covariances: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """The negative eigenvalues of covariance - 2 floor, whose number no scaling changes."""
    if covariances.ndim == 3:
        return (covariances < 2 * floors[:, None]).sum(axis=2)
    scale = np.diagonal(covariances, axis1=2, axis2=3) ** -0.5
    excess = covariances - 2 * floors[:, None, None] * np.eye(floors.shape[1])
    values = np.linalg.eigvalsh(excess * scale[..., None] * scale[..., None, :])
    return (values < 1e-14 * floors.shape[1]).sum(axis=2)


def _coincident(layout: ParameterLayout, means: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Sorting by a mix of the parameters brings equal components together."""
    marked = np.zeros(means.shape[:2], bool)
    variances = layout.variances(matrices)
    mix = np.sqrt(np.arange(2, layout.n_dims + 2)) / layout.n_dims**1.5
    keys = (means / np.sqrt(variances[:, :1]) + np.log(variances)) @ mix
    order = keys.argsort(axis=1)
    keys.sort(axis=1)
    widest = np.sqrt(variances / variances[:, :1]).max(initial=1, where=variances > 0)
    member, place = np.nonzero(keys[:, 1:] - keys[:, :-1] < 2 * _SAME * widest)
    if not len(member):
        return marked
    a, b = order[member, place], order[member, place + 1]
    matrix_a, matrix_b = (k * (variances.shape[1] > 1) for k in (a, b))
    deviations = np.sqrt(variances[member, matrix_a])
    near = (abs(means[member, a] - means[member, b]) < _SAME * deviations).all(axis=1)
    member, a, b, matrix_a, matrix_b, deviations = (
        array[near] for array in (member, a, b, matrix_a, matrix_b, deviations)
    )
    scale = deviations**2 if layout.diagonal else deviations[:, :, None] * deviations[:, None]
    alike = abs(matrices[member, matrix_a] - matrices[member, matrix_b]) < _SAME * scale
    same = alike.all(axis=tuple(range(1, alike.ndim)))
    marked[member[same], a[same]] = marked[member[same], b[same]] = True
    return marked


def report_failures(failed: np.ndarray, unusable: np.ndarray | np.bool = np.False_) -> None:
    what = "x has too few rows, or a column that is NaN throughout,"
    checks.report_failures(
        checks.besides_unusable(failed, unusable, what),
        "EM failed",
        "A covariance became singular or overflowed: raise reg_covar, use fewer components, or "
        "rescale the data. Under check=False, x may also hold infinity.",
    )


def report_degenerate(fit: Fit, reg_covar: float | None) -> None:
    """One warning for all that is wrong."""
    if not any(map(np.count_nonzero, (fit.empty, fit.coincident, fit.collapsed, fit.drowned))):
        return
    floored = "have collapsed onto a few or repeated values"
    if reg_covar:
        floored = (
            f"owe most of their variance to reg_covar={reg_covar:g} in some direction: they "
            f"{floored}, or are narrower than it"
        )
    marks = {"are empty": fit.empty, "coincide": fit.coincident, floored: fit.collapsed}
    if degenerate := _first(fit.empty | fit.coincident | fit.collapsed):
        member, where, of_the_first = degenerate
        problems = "; ".join(
            f"components {_listed(marked[member])} {problem}"
            for problem, marked in marks.items()
            if marked[member].any()
        )
        warn(f"The fit is degenerate{where}.{of_the_first} {problems}. Try fewer components.")
    elif reg_covar and (small := _first(fit.drowned)):
        member, where, of_the_first = small
        warn(
            f"reg_covar={reg_covar:g} dominates the fit{where}.{of_the_first} columns "
            f"{_listed(fit.drowned[member])} vary by less than it. Lower it, or leave it out."
        )


def _first(marked: np.ndarray) -> tuple[tuple[int, ...], str, str] | None:
    """The first member with a mark, words for all that have one, and words to open its details."""
    members = np.asarray(marked.any(axis=-1))
    first = checks.first_index(members)
    if first is None:
        return None
    return first, checks.for_members(members), " In the first," if members.sum() > 1 else " Its"


def _listed(marked: np.ndarray) -> str:
    found = np.flatnonzero(marked).tolist()
    return str(found) if len(found) <= 12 else f"{found[:12]} and {len(found) - 12} more"
