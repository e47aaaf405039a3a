"""Finding degenerate components, and saying what went wrong in a fit."""

import numpy as np

from gpustats._core import checks
from gpustats._core.errors import ConvergenceWarning, warn
from gpustats.mixture._layout import Components, Layout
from gpustats.mixture._records import Rule
from gpustats.mixture.results import Fit

_EMPTY_ROWS = 1e-3
# Components coincide if their means and covariances differ by less than this, in deviations.
_SAME = 1e-2
# A deviation this far below its mean is only rounding.
_ROUNDING = 1e-13


def empty(parts: Components, n_rows: np.ndarray) -> np.ndarray:
    return parts.log_weights < np.log(_EMPTY_ROWS / n_rows)[:, None]


def collapsed(layout: Layout, parts: Components, floors: np.ndarray | float) -> np.ndarray:
    """Components whose variance is mostly the floor, in more directions than the whole data's.

    A constant or repeated column thus marks none, unless all columns are such.
    """
    floors = np.maximum(floors, (_ROUNDING * parts.means[:, 0]) ** 2)
    if layout.covariance_type == "spherical":
        floors = np.broadcast_to(floors.mean(axis=1, keepdims=True), floors.shape)
    marked = np.zeros(parts.log_weights.shape, bool)
    # The trace of floor / covariance bounds its eigenvalues, and rules most members out at once.
    traces = np.einsum(
        "bkj,bkj,bj->bk" if layout.diagonal else "bkij,bkij,bj->bk",
        *(parts.whiteners, parts.whiteners, floors),
    )
    suspects = (traces > 0.5).any(axis=1) & np.isfinite(traces).all(axis=1)
    if not suspects.any():
        return marked
    parts, floors = Components._make(array[suspects] for array in parts), floors[suspects]
    weights = np.exp(parts.log_weights)[:, None]
    away = parts.means - weights @ parts.means
    if layout.diagonal:
        own = (parts.covariances < 2 * floors[:, None]).sum(axis=2)
        whole = (weights @ (parts.covariances + away**2) < 2 * floors[:, None]).sum(axis=2)
    else:
        within = np.einsum("bk,bkij->bij", weights[:, 0], parts.covariances)
        own = _floored_directions(parts.covariances, floors)
        whole = _floored_directions((within + (away.mT * weights) @ away)[:, None], floors)
    marked[suspects] = (own > whole) | (own == layout.n_dims)
    return marked


def _floored_directions(covariances: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """The negative eigenvalues of covariance - 2 floor, whose number no scaling changes."""
    scale = np.diagonal(covariances, axis1=2, axis2=3) ** -0.5
    excess = covariances - 2 * floors[:, None, None] * np.eye(floors.shape[1])
    values = np.linalg.eigvalsh(excess * scale[..., None] * scale[..., None, :])
    return (values < 1e-14 * floors.shape[1]).sum(axis=2)


def coincident(layout: Layout, parts: Components) -> np.ndarray:
    """Sorting by a mix of the parameters brings equal components together."""
    marked = np.zeros(parts.log_weights.shape, bool)
    variances = layout.variances(parts.covariances)
    mix = np.sqrt(np.arange(2, layout.n_dims + 2)) / layout.n_dims**1.5
    keys = (parts.means / np.sqrt(variances[:, :1]) + np.log(variances)) @ mix
    order = keys.argsort(axis=1)
    keys.sort(axis=1)
    widest = np.sqrt(variances / variances[:, :1]).max(initial=1, where=variances > 0)
    member, place = np.nonzero(keys[:, 1:] - keys[:, :-1] < 2 * _SAME * widest)
    if not len(member):
        return marked
    a, b = order[member, place], order[member, place + 1]
    matrix_a, matrix_b = (k * (variances.shape[1] > 1) for k in (a, b))
    deviations = np.sqrt(variances[member, matrix_a])
    near = (abs(parts.means[member, a] - parts.means[member, b]) < _SAME * deviations).all(axis=1)
    member, a, b, matrix_a, matrix_b, deviations = (
        array[near] for array in (member, a, b, matrix_a, matrix_b, deviations)
    )
    scale = deviations**2 if layout.diagonal else deviations[:, :, None] * deviations[:, None]
    alike = (
        abs(parts.covariances[member, matrix_a] - parts.covariances[member, matrix_b])
        < _SAME * scale
    )
    same = alike.all(axis=tuple(range(1, alike.ndim)))
    marked[member[same], a[same]] = marked[member[same], b[same]] = True
    return marked


def report_failures(failed: np.ndarray) -> None:
    checks.report_failures(
        failed,
        "EM failed",
        "A covariance became singular or overflowed: raise reg_covar, use fewer components, or "
        "rescale the data. Under check=False, x may also hold infinity.",
    )


def report_unconverged(reasons: np.ndarray, rule: Rule) -> None:
    if (reasons == "interrupted").any():
        warn("The fit was interrupted; this is its best model so far.", ConvergenceWarning)
    elif rule.tol > 0 and rule.max_iter > 0 and (reasons == "max_iter").any():
        warn(
            f"EM did not converge in {rule.max_iter} iterations"
            f"{checks.for_members(reasons == 'max_iter')}. Raise max_iter or tol.",
            ConvergenceWarning,
        )


def report_degenerate(fit: Fit, reg_covar: float, remedy: str, relative: bool = False) -> None:
    """One warning for all that is wrong. The `remedy` is for data on a small scale."""
    floored = (
        f"owe most of their variance to reg_covar={reg_covar:g} in some direction: they have "
        f"collapsed onto a few or repeated values, or the data is on a small scale ({remedy})"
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
    elif not relative and (small := _first(drowned := _drowned(fit, reg_covar))):
        member, where, of_the_first = small
        warn(
            f"reg_covar={reg_covar:g} dominates the fit{where}.{of_the_first} columns "
            f"{_listed(drowned[member])} vary by less than it. The data is on a small scale there: "
            f"{remedy}."
        )


def _drowned(fit: Fit, reg_covar: float) -> np.ndarray:
    """Columns (..., D) that are not constant, but have less variance than the floor."""
    model, layout = fit.model, fit.model._layout
    variances = layout.variances(layout.as_matrices(model.covariances))
    if not (variances < 2 * reg_covar).any():
        return np.zeros(1, bool)
    weights = model.weights[..., None, :]
    whole = (weights @ (variances + (model.means - weights @ model.means) ** 2))[..., 0, :]
    return (whole > reg_covar * (1 + 1e-6)) & (whole < 2 * reg_covar)


def _first(marked: np.ndarray) -> tuple[tuple[int, ...], str, str] | None:
    """The first member with a mark, words for all that have one, and words to open its details."""
    members = marked.any(axis=-1)
    first = checks.first_index(members)
    if first is None:
        return None
    return first, checks.for_members(members), " In the first," if members.sum() > 1 else " Its"


def _listed(marked: np.ndarray) -> str:
    found = np.flatnonzero(marked).tolist()
    return str(found) if len(found) <= 12 else f"{found[:12]} and {len(found) - 12} more"
