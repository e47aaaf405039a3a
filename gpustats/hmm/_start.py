"""Starting points for Baum-Welch, from a sample of each model's rows.

Short windows of rows are shared out among the states, and each state's rows give it its emission.
Windows find states that differ in their variances or their frequencies, which single rows hide.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting import kmeans
from gpustats._runtime import philox, pieces, share
from gpustats._runtime.arrays import FLOAT64
from gpustats.distributions._gaussian.covariances import Covariances
from gpustats.hmm._backend import Call
from gpustats.hmm._reference import emissions
from gpustats.hmm._sampler import Sampler
from gpustats.hmm.emissions import Categorical, Gaussian, Mixture, Multinomial, Poisson
from gpustats.hmm.emissions.base import Update, of_states
from gpustats.hmm.model import Model
from gpustats.hmm.prior import Prior


class Recipe(NamedTuple):
    """One kind of start."""

    # "clusters" by k-means, "spreads" by rank of the variance, "stages" by the time in the
    # sequence, and "seeds" gives each state one window at random.
    sharing: str
    width: int
    chain: str  # "sticky", "moving" or "random"


# The first is the start that a single run takes. A race has each once, and then more of the last.
_FIRST: dict[type, Recipe] = {Categorical: Recipe("clusters", 16, "sticky")}
_LEVELS = Recipe("clusters", 1, "sticky")
_OPENING = (
    Recipe("spreads", 8, "sticky"),
    Recipe("seeds", 8, "sticky"),
    Recipe("seeds", 1, "moving"),
)
_LATER = Recipe("clusters", 8, "sticky"), Recipe("stages", 1, "sticky")
_REPEATED = (
    Recipe("seeds", 1, "sticky"),
    Recipe("seeds", 8, "sticky"),
    Recipe("seeds", 1, "moving"),
    Recipe("seeds", 2, "random"),
    Recipe("seeds", 32, "sticky"),
)
# The Gaussians within a seeded state are placed loosely, so that those starts differ.
_KMEANS, _LOOSELY = kmeans.Method(rounds=10), kmeans.Method(rounds=1, greedy=False)
_FEW_WINDOWS = 8
_MOST_FEATURES = 64  # More symbols than this share them.


class Shape(NamedTuple):
    """That of the model to be fitted."""

    kind: type
    n_states: int
    n_columns: int  # symbols or channels
    covariance_type: str = "diag"
    n_components: int = 1
    missing: int | None = None


def recipes(kind: type, count: int) -> list[Recipe]:
    """Those of a race with that many starts."""
    return [_FIRST.get(kind, _LEVELS), *_OPENING, *_LATER, *_REPEATED * count][:count]


def seeded(count: int) -> list[Recipe]:
    """Some cheap ones."""
    return list(_REPEATED[:2] * count)[:count]


def first_starts(call: Call, sampler: Sampler, shape: Shape, key: np.uint64) -> Model:
    """One for each model, with its states in order."""
    kmeans.prepare(call, FLOAT64)
    models = np.arange(len(sampler.n_rows))
    if not len(models):  # An empty batch has the shapes of one that is all gaps.
        gaps = np.full((1, 1, 1, *sampler.row_shape), np.nan)
        return _model(call, gaps, None, shape, _LEVELS, _Draws(key, np.zeros(1, int)))[:0]
    return in_order(starts(call, sampler, models, shape, recipes(shape.kind, 1), 0, key))[0]


def starts(
    call: Call,
    sampler: Sampler,
    models: np.ndarray,
    shape: Shape,
    wanted: list[Recipe],
    first_number: int,
    key: np.uint64,
) -> Model:
    """A flat batch with each model's starts together. Their draws go by their numbers."""
    n_gaussians, parts, placed = shape.n_states * shape.n_components, [], []
    runs = np.arange(len(models) * len(wanted)).reshape(len(models), -1)
    for recipe in dict.fromkeys(wanted):
        chosen, width = runs[:, [own == recipe for own in wanted]].ravel(), recipe.width
        n_windows = max(256, 16 * n_gaussians)
        if recipe.sharing in ("seeds", "spreads"):
            n_windows = max(32 // width, (8 if recipe.sharing == "spreads" else 4) * n_gaussians)
        run_bytes = 32 * n_windows * width * (n_gaussians + math.prod(sampler.row_shape))
        for span in pieces.spans(len(chosen), pieces.CPU_PIECE_BYTES // run_bytes):
            places, numbers = np.divmod(chosen[span], len(wanted))
            own = models[places]
            draws = _Draws(key, share.identities(own, first_number + numbers, len(sampler.n_rows)))
            uniforms = draws.uniforms(0, n_windows)
            windows, times = sampler.windows(own, uniforms, width, shape.n_states)
            if not first_number:
                sampler.require_values(own, windows, shape.missing)
            parts.append(_model(call, windows, times, shape, recipe, draws))
            placed.append(chosen[span])
    order = np.concatenate(placed).argsort()
    return parts[0]._map(lambda *arrays: np.concatenate(arrays)[order], *parts[1:])


def in_order(model: Model) -> tuple[Model, np.ndarray]:
    """A flat batch with its states sorted by their first mean, and the order."""
    order = model.emission._first_means().argsort(axis=1, kind="stable")
    fields = {name: of_states(getattr(model, name), order) for name in ("initial", "log_initial")}
    for name in ("transition", "log_transition"):
        fields[name] = of_states(of_states(getattr(model, name), order).mT, order).mT
    emission = model.emission._by_state(lambda array: of_states(array, order))
    return model._replace(**fields, emission=emission), order


class _Draws(NamedTuple):
    key: np.uint64
    identities: np.ndarray

    def uniforms(self, step: int, count: int) -> np.ndarray:
        items = np.arange(-(-count // 4))
        words = philox.words_of(self.key, self.identities, items, step, philox.Site.WINDOW)
        return philox.uniform(words.reshape(len(words), 4 * len(items))[:, :count])

    def cluster(
        self, call: Call, points: np.ndarray, weights: np.ndarray, count: int, method: kmeans.Method
    ) -> tuple[np.ndarray, np.ndarray]:
        """The centres of k-means, and each point's weight for each of them (B, K, N)."""
        sent = call.send(points), call.send(weights)
        found = kmeans.cluster(call, *sent, self.identities, count, self.key, method, labelled=True)
        assert found.labels is not None
        return found.centres, kmeans.shares_of(found.labels, weights, count)


@np.errstate(all="ignore")
def _model(
    call: Call,
    windows: np.ndarray,
    times: np.ndarray | None,
    shape: Shape,
    recipe: Recipe,
    draws: _Draws,
) -> Model:
    (count, n_windows, width), n = windows.shape[:3], shape.n_states
    rows = windows.reshape(count, n_windows * width, *windows.shape[3:])
    features, seen = _features(windows, shape)
    if recipe.sharing == "clusters":
        shares = draws.cluster(call, features, seen, n, _KMEANS)[1]
    else:
        shares = kmeans.shares_of(_labels(features, seen, times, shape, recipe, draws), seen, n)
    # A state with few windows also gets some weight of all the rows, so that it is not too narrow.
    few = (shares.sum(axis=2, keepdims=True) < _FEW_WINDOWS) / (
        4 if recipe.sharing == "seeds" else 1
    )
    weights = (shares + few / seen.sum(axis=1).clip(1)[:, None, None]).repeat(width, axis=2)
    method = _LOOSELY if recipe.sharing == "seeds" else _KMEANS
    blank = _blank(call, rows, weights, shape, draws, method)
    update = _cautious(min(0.5, 10 / shape.n_columns) * min(rows.shape[1] / 256, 1))
    emission, _ = blank._maximise(emissions.tally(blank, rows, weights), update)
    return Model(np.full(n, 1 / n), _transitions(n, recipe, draws), emission)


@functools.lru_cache(maxsize=64)
def _cautious(pseudo_count: float) -> Update:
    """An M-step that rules out no symbol and no count."""
    return Update(frozenset(), Prior(probabilities=pseudo_count, events=0.01))


def _labels(
    features: np.ndarray,
    seen: np.ndarray,
    times: np.ndarray | None,
    shape: Shape,
    recipe: Recipe,
    draws: _Draws,
) -> np.ndarray:
    """Each window's state. One that is left out has a label beyond them."""
    n, keys = shape.n_states, times
    if recipe.sharing == "seeds":
        keys = draws.uniforms(1, seen.shape[1])
    elif recipe.sharing == "spreads":
        away = features - np.median(features, axis=1, keepdims=True)
        gaussian = shape.kind in (Gaussian, Mixture)
        keys = features[..., shape.n_columns :].sum(axis=2) if gaussian else np.vecdot(away, away)
    assert keys is not None
    ranks = np.where(seen > 0, keys, np.inf).argsort(axis=1, kind="stable").argsort(axis=1)
    if recipe.sharing == "seeds":
        return ranks // shape.n_components
    return n * ranks // np.count_nonzero(seen, axis=1, keepdims=True).clip(1)


def _transitions(n: int, recipe: Recipe, draws: _Draws) -> np.ndarray:
    if recipe.chain == "sticky":
        leave = min(0.2, 0.5 / recipe.width)
        return (1 - leave) * np.eye(n) + leave / n
    rows = np.log(draws.uniforms(3, n * n).reshape(-1, n, n)) ** 2 + 0.1
    if recipe.chain == "moving":
        rows = rows / rows.sum(axis=2, keepdims=True) + 2 * np.roll(np.eye(n), 1, axis=1)
    return rows / rows.sum(axis=2, keepdims=True)


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    """Of those that are not NaN, or else 0."""
    if not (gaps := np.isnan(values)).any():
        return values.sum(axis, keepdims=True) / values.shape[axis]
    counts = np.maximum((~gaps).sum(axis, keepdims=True), 1)
    return np.where(gaps, 0, values).sum(axis, keepdims=True) / counts


def _frame(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means and deviations, (B, 1, D)."""
    means = _mean(rows, 1)
    deviations = np.sqrt(_mean((rows - means) ** 2, 1))
    if not np.isfinite(deviations).all():
        raise ValueError("observations is too large to square in float64. Rescale it.")
    return means, np.where(deviations > 1e-14 * abs(means), deviations, 1)


def _features(windows: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """(B, windows, features) with about equal noise in each, and each window's weight."""
    count, n_windows, width = windows.shape[:3]
    if shape.kind is Categorical:
        n_features = min(shape.n_columns, _MOST_FEATURES)
        seen = (windows >= 0) & (windows < shape.n_columns)
        places = np.where(seen, windows, 0).astype(int) % n_features
        places += n_features * np.arange(count * n_windows).reshape(count, -1, 1)
        totals = np.bincount(places.ravel(), seen.ravel(), count * n_windows * n_features)
        totals, weights = totals.reshape(count, n_windows, -1), seen.mean(axis=2)
    else:
        totals, weights = abs(_mean(windows, 2)[:, :, 0]), (~np.isnan(windows)).mean(axis=(2, 3))
    if shape.kind is Poisson:
        return np.sqrt(totals), weights
    if shape.kind in (Categorical, Multinomial):
        return np.sqrt(totals / totals.sum(axis=2, keepdims=True).clip(1e-9)), weights
    means, deviations = _frame(windows.reshape(count, n_windows * width, -1))
    standard = (windows - means[:, None]) / deviations[:, None]
    centres = _mean(standard, 2)
    if width == 1:
        return centres[:, :, 0], weights
    spreads = np.log(_mean((standard - centres) ** 2, 2) + 1e-4) / 2
    return np.concatenate([centres, spreads], axis=3)[:, :, 0], weights


def _blank(
    call: Call,
    rows: np.ndarray,
    shares: np.ndarray,
    shape: Shape,
    draws: _Draws,
    method: kmeans.Method,
) -> Any:
    """Emissions about which the states' statistics can be taken."""
    count, n, m = len(rows), shape.n_states, shape.n_components
    ones = np.ones((count, n, shape.n_columns))
    if shape.kind is Categorical:
        return Categorical(ones / shape.n_columns, missing=shape.missing)
    if shape.kind in (Poisson, Multinomial):
        np.abs(rows, out=rows)
        return shape.kind(ones / shape.n_columns)
    means, deviations = _frame(rows)
    if shape.kind is Gaussian:
        covariances = _diagonal(ones * deviations**2, shape.covariance_type)
        return Gaussian._unchecked(
            means=ones * means, covariances=covariances, covariance_type=shape.covariance_type
        )
    points = np.nan_to_num((rows - means) / deviations).repeat(n, axis=0)
    by_state = draws._replace(identities=(n * draws.identities[:, None] + np.arange(n)).ravel())
    centres, own = by_state.cluster(call, points, shares.reshape(count * n, -1) + 1e-9, m, method)
    squares = own @ points**2 - own.sum(axis=2, keepdims=True) * centres**2
    spread = squares.sum(axis=1, keepdims=True) / own.sum(axis=(1, 2), keepdims=True)
    variances = (spread.clip(1e-4) * np.ones((m, 1))).reshape(count, n, m, -1) * deviations[
        :, None
    ] ** 2
    centres = means[:, None] + centres.reshape(count, n, m, -1) * deviations[:, None]
    covariances = _diagonal(variances, shape.covariance_type)
    return Mixture(np.full((n, m), 1 / m), centres, covariances, shape.covariance_type)


def _diagonal(variances: np.ndarray, covariance_type: str) -> np.ndarray:
    layout = Covariances(variances.shape[-2], variances.shape[-1], covariance_type)
    if covariance_type == "spherical":
        return variances.mean(axis=-1)
    return (
        variances
        if layout.diagonal
        else layout.as_covariances(variances[..., None] * np.eye(layout.n_dims))
    )
