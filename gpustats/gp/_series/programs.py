"""A GP along one column as a state-space model, for the passes of `_statespace`.

The parameters are a row of priors, then the jitter, and then for predictions a weight for each
term. The covariates are those of `Step`.
"""

import enum
import functools
from typing import Any

import numpy as np

from gpustats._statespace.program import Program
from gpustats._statespace.system import System
from gpustats.gp._records import MEAN, NOISE, SCALE
from gpustats.gp._series.forms import LEVEL, Form
from gpustats.gp._series.terms import Expansion
from gpustats.gp.covariances import Linear

_NO_PIVOT = 1e-14  # of a variance, given the states before it


class Step:
    """The columns of the covariates. A series' first gap is zero."""

    GAP, X, POINT_NOISE, SHIFT, IS_FIRST, SHOCKS = range(6)


class Purpose(enum.Enum):
    FUSED = enum.auto()  # the likelihood, in kernels/gp/series.cu
    LIKELIHOOD = enum.auto()
    # The first state is the weighted sum of the terms, times the prior's scale.
    SMOOTHING = enum.auto()
    # Each state and observation is pushed by its own noise, so the smoothed mean is a draw.
    DRAWING = enum.auto()


def n_covariates(expansion: Expansion, purpose: Purpose) -> int:
    if purpose is Purpose.DRAWING:
        return Step.SHOCKS + max(expansion.size, 1)
    return Step.SHIFT + (purpose is Purpose.SMOOTHING)


def variances(expansion: Expansion, row: Any, x: Any) -> list[Any]:
    """Each term's prior variance."""
    return [term.deviation(row, x) ** 2 for term in expansion.terms]


def whiteness(expansion: Expansion, row: Any, x: Any, weights: Any) -> Any:
    """The prior variance of the terms that have no states."""
    each = zip(expansion.terms, variances(expansion, row, x), weights, strict=True)
    return sum(weight * variance for term, variance, weight in each if not term.size)


@functools.lru_cache(maxsize=256)
def program_for(expansion: Expansion, purpose: Purpose) -> Program:
    predicts = purpose in (Purpose.SMOOTHING, Purpose.DRAWING)
    n_parameters = expansion.width + 1 + len(expansion.terms) * predicts
    build = functools.partial(_system, expansion, purpose)
    return Program(build, n_parameters, n_covariates(expansion, purpose), n_shown=1)


def _system(expansion: Expansion, purpose: Purpose, row: list[Any], step: list[Any]) -> System:
    (jitter, *weights), x = row[expansion.width :], step[Step.X]
    noise = row[NOISE] + step[Step.POINT_NOISE] + jitter * sum(variances(expansion, row, x))
    noise = noise + whiteness(expansion, row, x, [1] * len(expansion.terms))
    moving = [(i, term) for i, term in enumerate(expansion.terms) if term.size]
    blocks = [term.form(row, step[Step.GAP]) for _, term in moving] or [LEVEL]
    form, size = Form(*map(_block_diagonal, zip(*blocks, strict=True))), max(expansion.size, 1)
    loading, shown, drift = np.zeros((3, size), object)
    for first, (i, term) in zip(np.cumsum([0, *(t.size for _, t in moving)]), moving, strict=False):
        loading[first] = term.deviation(row, x)
        shown[first] = weights[i] * row[SCALE] * loading[first] if weights else 0

    offset = row[MEAN] + (step[Step.SHIFT] if purpose is Purpose.SMOOTHING else 0)
    if purpose is Purpose.DRAWING:
        offset = offset + np.sqrt(noise) * step[Step.SHIFT]
        roots = [_root(own.process + own.stationary * _one(step[Step.IS_FIRST])) for own in blocks]
        drift = _times(_block_diagonal(roots), np.array([*map(_one, step[Step.SHOCKS :])]))[:, 0]

    # A filter whose loading varies cannot be cut in time, so a line is observed through a state.
    has_line = any(leaf.correlation.kind is Linear for _, term in moving for leaf in term.leaves)
    is_hidden = has_line and purpose is not Purpose.FUSED
    sums = [shown] * bool(weights) + [loading * _one(row[SCALE])] * is_hidden
    rows, n = np.array([*sums, *np.eye(size, dtype=int).astype(object)]), len(sums)
    transition = np.pad(_times(rows, form.transition), [(0, 0), (n, 0)])
    initial, loading = np.pad(form.stationary, (n, 0)), np.pad(loading, (n, 0))
    if is_hidden:
        loading[...] = 0
        loading[n - 1] = 1 / row[SCALE]
    return System(
        transition,
        _times(_times(rows, form.process), rows.T),
        loading,
        noise,
        state_intercept=_times(rows, drift[:, None])[:, 0],
        observation_intercept=offset,
        initial_covariance=initial,
    )


def _one(value: Any) -> np.ndarray:
    """An array of one object, which NumPy broadcasts without asking the value."""
    found = np.empty(1, object)
    found[0] = value
    return found


def _block_diagonal(blocks: Any) -> np.ndarray:
    ends = np.cumsum([len(block) for block in blocks])
    found = np.zeros((ends[-1], ends[-1]), object)
    for block, end in zip(blocks, ends, strict=True):
        found[end - len(block) : end, end - len(block) : end] = block
    return found


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A matrix product that keeps plain zeros plain, so that the kernels can skip them."""

    def is_zero(value: Any) -> bool:
        return isinstance(value, int | float) and value == 0

    found = np.zeros((len(a), b.shape[1]), object)
    for i, j in np.ndindex(found.shape):
        pairs = zip(a[i], b[:, j], strict=True)
        found[i, j] = sum(u * v for u, v in pairs if not is_zero(u) and not is_zero(v))
    return found


def _root(matrix: np.ndarray) -> np.ndarray:
    """Cholesky's factor of a semidefinite matrix."""
    root = np.zeros_like(matrix)
    for j in range(len(matrix)):
        left = [matrix[i, j] - sum(root[i, :j] * root[j, :j]) for i in range(j, len(matrix))]
        inverse = np.where(left[0] > _NO_PIVOT * matrix[j, j], 1 / np.sqrt(left[0]), 0.0)
        for i, own in enumerate(left, j):
            root[i, j] = own * inverse
    return root
