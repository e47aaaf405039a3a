"""Starting points for Baum-Welch, from a sample of each model's rows.

Short windows of rows are clustered by k-means, and each cluster's rows give a state its emission.
Windows find states that differ in their variances or their frequencies, which single rows hide, so
restarts try several widths.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpustats._core import philox, pieces
from gpustats._core.arrays import Array, to_host
from gpustats._gaussian import kmeans
from gpustats._gaussian.covariances import Covariances
from gpustats.hmm._reference import emissions
from gpustats.hmm._update import VARIANCE_FLOOR
from gpustats.hmm.emissions import Categorical, Gaussian, Mixture, Multinomial, Poisson
from gpustats.hmm.emissions.base import Update, of_states
from gpustats.hmm.model import Model
from gpustats.hmm.prior import Prior

_WIDTHS = {Categorical: (16, 64, 4, 256), Mixture: (1,)}
_USUAL_WIDTHS = (1, 8, 1, 32)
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


@np.errstate(all="ignore")
def from_data(
    rows: Array, sequences: np.ndarray, shape: Shape, n_init: int, key: np.uint64
) -> Model:
    """A flat batch with each model's restarts together. Every model has some rows."""
    if not len(sequences):  # An empty batch has the shapes of one that is all gaps.
        gaps = np.full((1, 1, 1, *rows.shape[1:]), np.nan)
        return _model(gaps, shape, _Draws(key, np.zeros(1, int)))[:0]
    sampler, widths = _Sampler(rows, sequences), _WIDTHS.get(shape.kind, _USUAL_WIDTHS)
    n_windows = max(256, 16 * shape.n_states * shape.n_components)
    runs, parts, placed = np.arange(len(sampler.n_rows) * n_init), [], []
    width_of = np.take(widths, runs % n_init, mode="wrap")
    for width in sorted(set(widths[:n_init])):
        chosen = runs[width_of == width]
        run_bytes = (
            32
            * n_windows
            * width
            * (shape.n_states * shape.n_components + math.prod(rows.shape[1:]))
        )
        for span in pieces.spans(len(chosen), pieces.CPU_PIECE_BYTES // run_bytes):
            models, restarts = np.divmod(chosen[span], n_init)
            draws = _Draws(key, models + restarts * len(sampler.n_rows))
            windows = sampler.windows(models, draws.uniforms(0, n_windows), width, shape.n_states)
            sampler.require_values(models, windows, shape.missing)
            parts.append(_model(windows, shape, draws))
            placed.append(chosen[span])
    order = np.concatenate(placed).argsort()
    return in_order(parts[0]._map(lambda *arrays: np.concatenate(arrays)[order], *parts[1:]))[0]


def in_order(model: Model) -> tuple[Model, np.ndarray]:
    """A flat batch with its states sorted by their first mean, and the order."""
    order = model.emission._first_means().argsort(axis=1, kind="stable")
    fields = {name: of_states(getattr(model, name), order) for name in ("initial", "log_initial")}
    for name in ("transition", "log_transition"):
        fields[name] = of_states(of_states(getattr(model, name), order).mT, order).mT
    return model._replace(**fields, emission=model.emission._reordered(order)), order


class _Draws(NamedTuple):
    key: np.uint64
    identities: np.ndarray

    def uniforms(self, step: int, count: int) -> np.ndarray:
        items = np.arange(-(-count // 4))
        words = philox.words_of(self.key, self.identities, items, step, philox.Site.SEEDING)
        return philox.uniform(words.reshape(len(words), 4 * len(items))[:, :count])


class _Sampler:
    """Each model's sequences, as one run of rows."""

    def __init__(self, rows: Array, sequences: np.ndarray) -> None:
        order = sequences["model"].argsort(kind="stable")
        self._rows, self._ends = rows, sequences["n_steps"][order].cumsum()
        self._offsets = (sequences["first_row"] + sequences["n_steps"])[order] - self._ends
        self.n_rows = np.bincount(sequences["model"], sequences["n_steps"]).astype(np.int64)
        self._firsts = self.n_rows.cumsum() - self.n_rows

    def require_values(self, models: np.ndarray, windows: np.ndarray, marker: int | None) -> None:
        """Refuses a channel that is missing throughout. The sample says where to look."""

        def unseen(values: np.ndarray) -> np.ndarray:
            return np.isnan(values) | (values == marker if marker is not None else False)

        for model in models[unseen(windows).all(axis=(1, 2)).reshape(len(models), -1).any(axis=1)]:
            never: Any = np.True_
            for span in pieces.spans(int(self.n_rows[model]), pieces.CPU_PIECE_BYTES // 8):
                rows = self._read(self._firsts[model] + np.arange(span.start, span.stop))
                never = never & unseen(rows).all(axis=0)
                if not never.any():
                    break
            if never.any():
                what = (
                    "observations" if never.all() else f"Channel {never.argmax()} of observations"
                )
                where = f" for model {model}" * (len(self.n_rows) > 1)
                raise ValueError(f"{what} is missing throughout{where}; leave it out of the fit.")

    def _read(self, places: np.ndarray) -> np.ndarray:
        rows = places + self._offsets[np.searchsorted(self._ends, places, "right")]
        return to_host(self._rows[rows]).astype(float)

    def windows(
        self, models: np.ndarray, uniforms: np.ndarray, width: int, n_states: int
    ) -> np.ndarray:
        """(B, windows, width, ...): one from each equal stretch, or else all there are, and gaps.

        Short data gets narrower ones. They are sorted, so that the order of its sequences does
        not matter.
        """
        n_rows, n_windows = self.n_rows[models, None], uniforms.shape[1]
        widths, each = (n_rows // (4 * n_states)).clip(1, width), np.arange(n_windows)
        n_places = n_rows - widths + 1
        drawn = ((each + uniforms) / n_windows * n_places).astype(int)
        firsts = self._firsts[models, None] + np.where(n_places > n_windows, drawn, each % n_places)
        found = self._read(firsts[..., None] + np.arange(width) % widths[..., None])
        found[np.isinf(found)] = np.nan  # The first pass will refuse them.
        found[each >= n_places] = np.nan
        sums = found.reshape(len(models), n_windows, -1).sum(axis=2)
        return of_states(found, sums.argsort(axis=1, kind="stable"))


def _model(windows: np.ndarray, shape: Shape, draws: _Draws) -> Model:
    (count, n_windows, width), n = windows.shape[:3], shape.n_states
    rows = windows.reshape(count, n_windows * width, *windows.shape[3:])
    features, seen = _features(windows, shape)
    _, shares = kmeans.cluster(
        features, seen, draws.uniforms(1, n * kmeans.TRIALS).reshape(count, n, -1)
    )
    # A state with few windows also gets one's worth of all the rows, so that it is not too narrow.
    few = shares.sum(axis=2, keepdims=True) < _FEW_WINDOWS
    weights = (shares + few / seen.sum(axis=1).clip(1)[:, None, None]).repeat(width, axis=2)
    blank = _blank(rows, shares, shape, draws)
    prior = Prior(probabilities=min(0.5, 10 / shape.n_columns), events=0.01)
    emission, _ = blank._maximise(
        emissions.tally(blank, rows, weights), Update(frozenset(), prior, VARIANCE_FLOOR)
    )
    leave = min(0.2, 0.5 / width)
    transition = (1 - leave) * np.eye(n) + leave / n
    return Model(np.full(n, 1 / n), transition, emission)


def _mean(values: np.ndarray, axis: Any) -> np.ndarray:
    """Of those that are not NaN, or else 0."""
    seen = ~np.isnan(values)
    return np.where(seen, values, 0).sum(axis, keepdims=True) / seen.sum(axis, keepdims=True).clip(
        1
    )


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


def _blank(rows: np.ndarray, shares: np.ndarray, shape: Shape, draws: _Draws) -> Any:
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
        return Gaussian(ones * means, covariances, shape.covariance_type)
    points = np.nan_to_num((rows - means) / deviations).repeat(n, axis=0)
    uniforms = draws.uniforms(2, n * m * kmeans.TRIALS).reshape(count * n, m, -1)
    centres, own = kmeans.cluster(points, shares.reshape(count * n, -1) + 1e-9, uniforms)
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
