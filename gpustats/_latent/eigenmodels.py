"""The fourteen covariance models of Celeux and Govaert (1995), by mclust's names.

A covariance is a volume times a shape, which is diagonal with determinant 1, in some orientation.
The three letters say whether each is Equal among the classes, Varies, or is the Identity.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from gpustats._runtime import checks
from gpustats.distributions._gaussian import factors

USUAL = {"VVV": "full", "EEE": "tied", "VVI": "diag", "VII": "spherical"}
OTHERS = "EII", "EEI", "VEI", "EVI", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"

# Five of the models have no closed form. Each round raises the likelihood, and EM goes on from
# where the last round ended.
MOST_ROUNDS, SETTLED = 30, 1e-12
_GRADED = 0.01  # A column's deviation is so small a part of another's.


def checked(covariance_type: Any) -> str:
    """The usual name, if it has one."""
    checks.require_choice(covariance_type, "covariance_type", *USUAL.values(), *USUAL, *OTHERS)
    return USUAL.get(covariance_type, covariance_type)


def letters(covariance_type: str) -> str:
    return next((own for own, name in USUAL.items() if name == covariance_type), covariance_type)


def n_parameters(covariance_type: str, n_classes: int, n_dims: int) -> int:
    copies = ({"I": 0, "E": 1, "V": n_classes}[letter] for letter in letters(covariance_type))
    sizes = 1, n_dims - 1, n_dims * (n_dims - 1) // 2
    return sum(count * size for count, size in zip(copies, sizes, strict=True))


def likeliest(
    covariance_type: str, spreads: np.ndarray, counts: np.ndarray, before: np.ndarray
) -> np.ndarray:
    """The model's covariances (runs, K, D, D) for classes whose rows have those `spreads`.

    `counts` is (runs, K). Any search starts from `before`, which are of the model.
    """
    name = letters(covariance_type)
    volume, shape, orientation = name[0], name[1], name[2]
    shares = (counts / counts.sum(axis=1, keepdims=True))[..., None]
    if name in ("VVV", "EEE"):
        pooled = (shares[..., None] * spreads).sum(axis=1, keepdims=True)
        return spreads if name == "VVV" else np.broadcast_to(pooled, spreads.shape)
    identity = np.eye(spreads.shape[-1])
    sound = np.isfinite(spreads + before + shares[..., None]).all(axis=(1, 2, 3), keepdims=True)
    spreads, before = np.where(sound, spreads, identity), np.where(sound, before, identity)
    shares = np.where(sound[..., 0], shares, 1 / counts.shape[1])
    if orientation == "E":
        axes, variances = _common_axes(volume + shape, spreads, shares, before)
    else:
        axes = identity if orientation == "I" else _principal_axes(spreads)
        variances = _variances(volume + shape, _along(axes, spreads), shares, _along(axes, before))
    found = (axes * variances[..., None, :]) @ axes.mT
    return np.where(sound, (found + found.mT) / 2, np.nan)


def _principal_axes(matrices: np.ndarray) -> np.ndarray:
    """Eigenvectors as columns, by rising variance. `eigh` loses the small ones where columns are in
    very different units, and Jacobi's singular value decomposition of a root does not."""
    axes, scales = np.linalg.eigh(matrices)[1], np.sqrt(factors.diagonal(matrices))
    least = scales.min(axis=-1)
    is_graded = (least > 0) & (least < _GRADED * scales.max(axis=-1))
    roots = factors.semidefinite_factor(matrices[is_graded]).mT
    for index, root in zip(np.argwhere(is_graded), roots, strict=True):
        axes[*index] = lapack.dgejsv(root, joba=0, jobu=3, jobv=0, jobr=0, jobp=0)[2][:, ::-1]
    return axes


def _along(axes: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    variances = (axes * (matrices @ axes)).sum(axis=-2)
    return np.maximum(variances, 1e-300)


def _volumes(variances: np.ndarray) -> np.ndarray:
    return np.exp(np.log(variances.clip(1e-300)).mean(axis=-1, keepdims=True))


def _variances(name: str, spreads: np.ndarray, shares: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Along the axes, (runs, K, D). `name` is the letters of the volume and the shape."""

    def pooled(values: np.ndarray) -> np.ndarray:
        return (shares * values).sum(axis=1, keepdims=True)

    if name[1] == "I":
        spreads = spreads.mean(axis=-1, keepdims=True) + 0 * spreads
    if name in ("EI", "EE"):
        return pooled(spreads) + 0 * spreads
    if name == "EV":
        return spreads * (pooled(_volumes(spreads)) / _volumes(spreads))
    if name != "VE":
        return spreads
    volumes = _volumes(old)
    for _ in range(MOST_ROUNDS):
        shape = pooled(spreads / volumes)
        shape /= _volumes(shape)
        volumes, earlier = (spreads / shape).mean(axis=-1, keepdims=True), volumes
        if not (abs(volumes - earlier) > SETTLED * volumes).any():
            break
    return volumes * shape


def _common_axes(
    name: str, spreads: np.ndarray, shares: np.ndarray, before: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Axes (runs, 1, D, D) and variances, by turning pairs of axes as Flury and Gautschi do."""
    # Matrices that share their axes share them with any sum. Unequal weights break ties.
    weights = np.sqrt(2 + np.arange(before.shape[1]))[:, None, None]
    weights = weights / np.trace(before, axis1=-2, axis2=-1)[..., None, None]
    axes = _principal_axes((weights * before).sum(axis=1, keepdims=True))
    variances = _variances(name, _along(axes, spreads), shares, _along(axes, before))
    for _ in range(MOST_ROUNDS):
        largest = 0.0
        for i, j in _pairings(spreads.shape[-1]):
            turned = axes.mT @ spreads @ axes
            pull = shares * (1 / variances[..., j] - 1 / variances[..., i])
            across = (pull * 2 * turned[..., i, j]).sum(axis=1)
            angles = np.arctan2(across, (pull * (turned[..., i, i] - turned[..., j, j])).sum(1)) / 2
            cos, sin = np.cos(angles)[:, None, None], np.sin(angles)[:, None, None]
            first, second = axes[..., i], axes[..., j]
            axes[..., i], axes[..., j] = cos * first + sin * second, cos * second - sin * first
            largest = max(largest, abs(angles).max(initial=0))
        variances = _variances(name, _along(axes, spreads), shares, variances)
        if largest < SETTLED:
            break
    return axes, variances


def _pairings(count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Every pair of that many things, in rounds in which none is in two pairs."""
    i, j = np.triu_indices(count, 1)
    rounds = ((i + j) % count == total for total in range(count))
    return [(i[own], j[own]) for own in rounds if own.any()]
