"""Starting points for EM.

A start from the data clusters a sketch, a weighted sample of bounded size. One pass then gives each
row to its nearest centre, and the clusters so formed are the first components.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpustats._fitting import kmeans
from gpustats._runtime.tables import pick
from gpustats.distributions._gaussian import factors
from gpustats.mixture import _columns
from gpustats.mixture._data import Data, groups
from gpustats.mixture._em import Runs, iterate
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import Assignment, IterationRule, Mode, PrecisionPath


class _Method(NamedTuple):
    lloyd_rounds: int = 0
    greedy: bool = True  # k-means++; else the centres are any distinct rows
    metric: str = "plain"  # or "standardised", or "whitened" if the model is correlated
    tries: int = 1  # How many clusterings of the sketch compete. 0 leaves it to the data's length.


_METHODS = {
    "kmeans": _Method(20, tries=0),
    "k-means++": _Method(),
    "random_from_data": _Method(greedy=False),
    "scale-free": _Method(20, metric="whitened", tries=kmeans.MOST_TRIES),
    "random": None,
}
NAMES = tuple(_METHODS)
STANDARDISED = _Method(20, metric="standardised")
THOROUGH = STANDARDISED._replace(tries=0)
_ANY_ROWS = _Method(greedy=False, metric="standardised")
# The kinds of start in a race, and whether each is whitened instead. None depends on the columns'
# units, unless the model does.
_RACERS = (
    (STANDARDISED, False),
    (STANDARDISED, True),
    (_ANY_ROWS, True),
    (None, False),
    (_ANY_ROWS, False),
)
# k-means finds much the same clusters each time, so a large field has more starts at random rows.
TURNS = 0, 1, 2, 3, 4, 2, 4, 2
# Which centre is nearest does not depend on the variance about them. A wider one than the rows'
# keeps a centre that is a single row within reach of the tensor cores.
_WIDENING = 4
# Of the data's variance. One far outlier makes the clusters tiny beside that, but below this their
# squared distances could overflow float32.
_LEAST_SPREAD = 1e-24
_LEAST_WITHIN = 1e-4  # of the same


def racers(kinds: np.ndarray) -> Iterator[tuple[np.ndarray, _Method | None, np.ndarray]]:
    """For each method among some kinds of start: which starts take it, and which are whitened."""
    methods, whitened = zip(*(_RACERS[kind] for kind in kinds), strict=True)
    for method in dict.fromkeys(methods):
        numbers = np.flatnonzero([own == method for own in methods])
        yield numbers, method, np.array(whitened)[numbers]


def _least_sketch(n_components: int) -> int:
    return max(2048, 32 * n_components)


def sketch_size(n_components: int, longest: int) -> int:
    """Long data can afford more points, and overlapping clusters need them to be told apart."""
    return max(_least_sketch(n_components), min(longest // 64, 2**14))


def scratch_bytes(data: Data, layout: ParameterLayout, tries: int = kmeans.MOST_TRIES) -> int:
    """The memory that one start needs beside its mixture."""
    longest = data.longest
    size = min(sketch_size(layout.n_components, longest), longest)
    return 8 * size * (layout.n_dims + 3) * (1 + tries) + 64 * layout.n_components * layout.n_dims


def _shapes(data: Data) -> np.ndarray:
    """(B + 1, 3, D, D): the correlations, their factor and its inverse. The last are of none."""
    correlations = np.concatenate([data.derive(_columns.correlations), np.eye(data.n_dims)[None]])
    lower = factors.cholesky(correlations)
    return np.stack([correlations, lower, factors.whitener(lower)], axis=1)


class Starter:
    """Starts for some members of the data; restarts have identities beyond the first batch."""

    def __init__(
        self,
        data: Data,
        members: np.ndarray,
        layout: ParameterLayout,
        reg_covar: float,
        units: np.ndarray | None,
        key: np.uint64,
    ) -> None:
        self._data, self._call, self._members, self._layout = data, data.call, members, layout
        self._reg_covar, self._key, self.sources = reg_covar, key, data.sources(members)
        self._floor_variances = None if units is None else data.call.send(units[self.sources])
        self._means, self._variances, self._constant = (own[self.sources] for own in data.columns)

    def named(self, name: str) -> Runs:
        return self.by(_METHODS[name])

    def by(
        self,
        method: _Method | None,
        within: np.ndarray | None = None,
        whitened: np.ndarray | bool = False,
    ) -> Runs:
        """Without a method, the rows are shared at random. Variances `within` the clusters (B, D)
        replace the data's in its metric, except where they have collapsed. Members that are marked
        as `whitened` take that metric, whatever the method's."""
        if method is None:
            return self.from_labels()
        variances = self._isotropic() if method.metric == "plain" else self._variances
        variances = self._standard() if method.metric == "standardised" else variances
        whitened = np.broadcast_to(whitened | (method.metric == "whitened"), len(variances))
        variances = np.where(whitened[:, None], self._variances, variances)
        if within is not None:
            variances = np.where(within > _LEAST_WITHIN * variances, within, variances)
        deviations, shapes = np.sqrt(variances), None
        if whitened.any() and not self._layout.diagonal:
            shapes = self._data.derive(_shapes)[np.where(whitened, self.sources, -1)]
        centres, spread = self._cluster(
            deviations, None if shapes is None else shapes[:, 2], method
        )
        centres = centres if shapes is None else centres @ shapes[:, 1].mT
        centres = self._means[:, None] + centres * deviations[:, None]
        if shapes is None:
            return self._nearest(centres, spread * self._metric(variances))
        scale = np.sqrt(spread * self._metric(variances))
        return self._nearest(centres, scale[:, :, None] * shapes[:, 0] * scale[:, None])

    def from_means(self, means: np.ndarray) -> Runs:
        """Keeps the means. Their nearest rows give the weights, and the covariances about them."""
        layout, nearest = self._layout, self._nearest(means, self._metric(self._standard()))
        parts = layout.split(self._call.fetch(nearest.parameters))
        # A mean that no row is nearest to gets the weight of one, so that EM can still move it.
        weights = np.exp(parts.log_weights)
        weights = np.where(weights > 0, weights, 1 / self._members["n_rows"][:, None])
        weights /= weights.sum(axis=1, keepdims=True)
        extra = layout.squares(parts.means - means)
        if layout.covariance_type == "tied":
            extra = np.einsum("bk,bkij->bij", weights, extra)[:, None]
        matrices = parts.covariances + extra
        if layout.covariance_type == "spherical":
            matrices[...] = matrices.mean(axis=2, keepdims=True)
        return self._replace(nearest, np.log(weights), means, matrices)

    def from_labels(self) -> Runs:
        """Each label's rows make a component. Without labels, the rows are shared at random."""
        runs = self._equals(self._layout, self._means[:, None], self._variances)
        runs.members["path"] = np.maximum(runs.members["least"], PrecisionPath.EXACT)
        return self._step(runs, Mode.SOFT, Assignment(self._data.labels, self._key))

    def amend(
        self, runs: Runs, log_weights: np.ndarray | None, covariances: np.ndarray | None
    ) -> Runs:
        """The same starts, with the weights (K,) or the covariances that are given."""
        layout = self._layout
        parts = layout.split(self._call.fetch(runs.parameters))
        log_weights = parts.log_weights if log_weights is None else log_weights
        matrices = (
            parts.covariances if covariances is None else layout.as_matrices(covariances[None])
        )
        return self._replace(runs, log_weights, parts.means, matrices)

    def _replace(self, runs: Runs, *parts: np.ndarray) -> Runs:
        replaced = Runs.of(self._data, pick(self._members), self._layout, *parts)
        replaced.fail(runs.failed)
        return replaced

    def _isotropic(self) -> np.ndarray:
        mean = np.where(self._constant, 0, self._variances).mean(axis=1, keepdims=True)
        return np.broadcast_to(np.where(mean > 0, mean, 1), self._variances.shape)

    def _standard(self) -> np.ndarray:
        """The variances by which to measure distances in this model."""
        if self._layout.covariance_type == "spherical":
            return self._isotropic()
        robust = self._data.derive(_columns.robust_variances)[self.sources]
        return np.maximum(robust, _LEAST_SPREAD * self._variances)

    def _metric(self, variances: np.ndarray) -> np.ndarray:
        """A gap counts with the variance in the metric, so there it must be the column's own."""
        return np.where(
            (self._members["least"] == PrecisionPath.GAPS)[:, None], self._variances, variances
        )

    def _equals(self, layout: ParameterLayout, means: np.ndarray, spread: np.ndarray) -> Runs:
        """Components that differ in their means only. `spread` is (B, D) or (B, D, D)."""
        log_weight = -np.log(layout.n_components)
        return Runs.of(self._data, pick(self._members), layout, log_weight, means, spread[:, None])

    def _nearest(self, centres: np.ndarray, spread: np.ndarray) -> Runs:
        return self._step(self._equals(self._layout, centres, spread), Mode.HARD)

    def _step(self, runs: Runs, mode: int, assignment: Assignment | None = None) -> Runs:
        """One update, after which the runs are as new."""
        rule, variances = IterationRule(self._reg_covar, 0.0, 1, mode), self._floor_variances
        iterate(self._data, runs, rule, variances=variances, score=False, assignment=assignment)
        runs.members["n_iter"] = runs.members["setbacks"] = 0
        runs.members["log_likelihood"] = np.nan
        return runs

    def _cluster(
        self, deviations: np.ndarray, whiteners: np.ndarray | None, method: _Method
    ) -> tuple[np.ndarray, np.ndarray]:
        """Centres (B, K, D) for a standardised sketch, and a variance about them (B, 1)."""
        call, members, (n_components, n_dims) = self._call, pick(self._members), self._layout[:2]
        frames = np.stack([self._means, 1 / deviations], axis=1)
        limit, key = sketch_size(n_components, self._data.longest), self._key
        options = kmeans.Method(method.lloyd_rounds, method.greedy, self._tries(method))
        centres, potentials = np.empty((len(members), n_components, n_dims)), np.empty(len(members))
        members["path"] = PrecisionPath.EXACT
        for chosen, group in groups(call, members):
            own = None if whiteners is None else call.send(whiteners[chosen])
            frame, size = call.send(frames[chosen]), min(group.longest, limit)
            sketch = call.backend.sketch(self._data.rows, group, frame, own, size, key)
            centres[chosen], potentials[chosen] = kmeans.cluster(
                call, *sketch, group.members["identity"], n_components, key, options
            )
        # The sketch's weights add up to about the data's.
        variances = (
            potentials * members["weight_unit"] / self._data.total_weight[self.sources] / n_dims
        )
        return centres, _WIDENING * np.where(variances > _LEAST_SPREAD, variances, 1)[:, None]

    def _tries(self, method: _Method) -> int:
        """On long data a few more cost nothing."""
        affordable = self._data.longest // (32 * _least_sketch(self._layout.n_components))
        return method.tries or min(max(affordable, 1), 4)
