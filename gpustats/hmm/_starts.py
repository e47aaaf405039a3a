"""Starting points for Baum-Welch, from a sample of each model's rows.

Short windows of rows are shared out among the states, and each state's rows give it its emission.
Windows find states that differ in their variances or their frequencies, which single rows hide.
The back end finds the statistics, and the M-step from them is the emission's own.
"""

from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting import kmeans
from gpustats._fitting.conjugate import Prior, Update
from gpustats._runtime import executor, philox, pieces, share
from gpustats._runtime.arrays import FLOAT64
from gpustats._runtime.executor import Cost
from gpustats.distributions._gaussian import moments
from gpustats.distributions._gaussian.covariances import Covariances
from gpustats.hmm._backend import BACKENDS, Call
from gpustats.hmm._records import RowKind, Sharing, WindowPlan
from gpustats.hmm._sampler import STRETCH, Sampler
from gpustats.hmm.emissions import Categorical, Gaussian, Mixture, Multinomial, Poisson
from gpustats.hmm.emissions.base import of_states
from gpustats.hmm.model import Model


class Recipe(NamedTuple):
    """One kind of start."""

    sharing: int
    width: int
    chain: str  # "sticky", "moving" or "random"


# The first is the start that a single run takes. A race has each once, and then more of the last.
_FIRST: dict[type, Recipe] = {Categorical: Recipe(Sharing.CLUSTERS, 16, "sticky")}
_LEVELS = Recipe(Sharing.CLUSTERS, 1, "sticky")
_OPENING = (
    Recipe(Sharing.SPREADS, 8, "sticky"),
    Recipe(Sharing.SEEDS, 8, "sticky"),
    Recipe(Sharing.SEEDS, 1, "moving"),
)
_LATER = Recipe(Sharing.CLUSTERS, 8, "sticky"), Recipe(Sharing.STAGES, 1, "sticky")
_REPEATED = (
    Recipe(Sharing.SEEDS, 1, "sticky"),
    Recipe(Sharing.SEEDS, 8, "sticky"),
    Recipe(Sharing.SEEDS, 1, "moving"),
    Recipe(Sharing.SEEDS, 2, "random"),
    Recipe(Sharing.SEEDS, 32, "sticky"),
)
_ROW_KINDS = {Categorical: RowKind.SYMBOLS, Poisson: RowKind.RATES, Multinomial: RowKind.SHARES}
_LLOYD_ROUNDS = 10
_SAMPLE_ROWS, _ROWS_A_CLASS = 4096, 256
_MOST_FEATURES = 64  # More symbols than this share them.


class Shape(NamedTuple):
    """That of the model to be fitted."""

    kind: type
    n_states: int
    n_columns: int  # symbols or channels
    covariance_type: str = "diag"
    n_components: int = 1
    missing: int | None = None

    def plan(self, recipe: Recipe) -> WindowPlan:
        kind, n_dims = _ROW_KINDS.get(self.kind, RowKind.GAUSSIANS), self.n_columns
        diagonal = self.covariance_type in ("diag", "spherical")
        n_classes, (sharing, width, _) = self.n_states * self.n_components, recipe
        n_entries, n_features = 2 * n_dims, n_dims
        if kind == RowKind.SYMBOLS:
            n_dims, n_entries, n_features = 1, n_dims, min(n_dims, _MOST_FEATURES)
        elif kind == RowKind.GAUSSIANS:
            n_entries, n_features = moments.n_moments(n_dims, diagonal), n_dims * min(width, 2)
        n_windows = max(256, 16 * n_classes)
        if sharing in (Sharing.SEEDS, Sharing.SPREADS):
            n_windows = max(32 // width, (8 if sharing == Sharing.SPREADS else 4) * n_classes)
        sizes = self.n_states, n_classes, n_entries, n_windows, width, n_features
        return WindowPlan(kind, sharing, n_dims, diagonal, *sizes)


def recipes(kind: type, count: int) -> list[Recipe]:
    """Those of a race with that many starts."""
    return [_FIRST.get(kind, _LEVELS), *_OPENING, *_LATER, *_REPEATED * count][:count]


def seeded(count: int) -> list[Recipe]:
    """Some cheap ones."""
    return list(_REPEATED[:2] * count)[:count]


def first_starts(call: Call, sampler: Sampler, shape: Shape, key: np.uint64) -> Model:
    """One for each model, with its states in order."""
    models, wanted = np.arange(len(sampler.n_rows)), recipes(shape.kind, 1)
    if not len(models):
        plan = shape.plan(wanted[0])
        sums, frames = np.ones((1, plan.n_classes, plan.n_entries)), np.ones((1, 3, plan.n_dims))
        return _models(shape, sums, frames, np.eye(shape.n_states))[:0]
    call.backend.prepare_starts()
    kmeans.prepare(call, FLOAT64)
    return in_order(starts(call, sampler, models, shape, wanted, 0, key))[0]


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
    numbers = first_number + np.arange(len(wanted))
    identities = share.identities(models[:, None], numbers, len(sampler.n_rows))
    plans = [shape.plan(recipe) for recipe in wanted]
    size = max(_SAMPLE_ROWS, _ROWS_A_CLASS * plans[0].n_classes)
    n_bytes = 8 * (plans[0].n_dims + 1) * int(sampler.n_rows[models].clip(max=1.5 * size).max())
    cost = Cost(n_bytes + sum(map(_run_bytes, plans)))
    if call.on_gpu and not executor.capacity(call, len(models), cost):
        call = Call(BACKENDS, "cpu", False)  # The card has no room for one model's starts.
    parts = [
        _statistics(call, sampler, models[span], identities[span], plans, size, key)
        for span in executor.cut(call, len(models), cost)
    ]
    sums, frames = pieces.concatenate(parts)
    if not first_number:
        sampler.require_values(models[(frames[:, :, 2] == 0).any(axis=(1, 2))], shape.missing)
    if not np.isfinite(frames).all():
        raise ValueError("observations is too large to square in float64. Rescale it.")
    if shape.kind in (Categorical, Multinomial):  # No symbol is ruled out.
        seen = np.minimum([[[plan.n_windows * plan.width / 256]] for plan in plans], 1)
        sums[..., -shape.n_columns :] += min(0.5, 10 / shape.n_columns) * seen
    for i, plan in enumerate(plans):
        if shape.kind is Mixture and plan.sharing in (Sharing.CLUSTERS, Sharing.SEEDS):
            sums[:, i] = _neighbours_together(plan, sums[:, i], frames[:, i])
    sums, frames = (array.reshape(-1, *array.shape[2:]) for array in (sums, frames))
    return _models(shape, sums, frames, _transitions(shape.n_states, wanted, identities, key))


def in_order(model: Model) -> tuple[Model, np.ndarray]:
    """A flat batch with its states sorted by their first mean, and the order."""
    order = model.emission._first_means().argsort(axis=1, kind="stable")
    fields = {name: of_states(getattr(model, name), order) for name in ("initial", "log_initial")}
    for name in ("transition", "log_transition"):
        fields[name] = of_states(of_states(getattr(model, name), order).mT, order).mT
    emission = model.emission._by_state(lambda array: of_states(array, order))
    return model._replace(**fields, emission=emission), order


def _run_bytes(plan: WindowPlan) -> int:
    products = plan.n_classes * (1 if plan.diagonal else plan.n_dims)
    of_windows = plan.n_windows * (plan.width * (products + plan.n_dims) + plan.n_features + 8)
    return 32 * (of_windows + plan.n_classes * plan.n_entries)


@np.errstate(all="ignore")
def _statistics(
    call: Call,
    sampler: Sampler,
    models: np.ndarray,
    identities: np.ndarray,
    plans: list[WindowPlan],
    size: int,
    key: np.uint64,
) -> tuple[np.ndarray, np.ndarray]:
    """The sums (models, starts, classes, entries), and the frames that they are taken in."""
    sample = sampler.stretches(models, size, length=min(8 * max(p.width for p in plans), STRETCH))
    rows = call.put(sample.rows.reshape(len(sample.rows), -1), FLOAT64)
    n_rows = np.bincount(sample.models, sample.lengths).astype(np.int64)[models, None]
    table = np.stack(np.broadcast_arrays(n_rows.cumsum(axis=0) - n_rows, n_rows, identities), 2)
    places, found = [], []
    for plan in dict.fromkeys(plans):
        places.append(own := [i for i, other in enumerate(plans) if other == plan])
        runs, labels = call.send(table[:, own].reshape(-1, 3)), None
        times = call.send(sample.times()) if plan.sharing == Sharing.STAGES else None
        windows = call.backend.describe_windows(rows, runs, plan, key)
        if plan.sharing == Sharing.CLUSTERS:
            points = windows.features, windows.seen, identities[:, own].ravel()
            labels = kmeans.labels(call, *points, plan.n_classes, key, _LLOYD_ROUNDS)
        sums = call.backend.sum_windows(rows, times, runs, windows, labels, plan, key)
        found.append((sums, windows.frames))
    fetched = pieces.apply(
        lambda a: call.fetch(a).reshape(len(models), -1, *a.shape[1:]), (*found,)
    )
    sums, frames = pieces.concatenate(list(fetched), axis=1)
    order = np.concatenate(places).argsort()
    return sums[:, order], frames[:, order]


def _transitions(
    n: int, wanted: list[Recipe], identities: np.ndarray, key: np.uint64
) -> np.ndarray:
    found = np.empty((*identities.shape, n, n))
    leave = np.array([[[min(0.2, 0.5 / recipe.width)]] for recipe in wanted])
    found[...] = (1 - leave) * np.eye(n) + leave / n
    if drawn := [i for i, recipe in enumerate(wanted) if recipe.chain != "sticky"]:
        counter = np.arange(-(-n * n // 4)), 1, philox.Site.WINDOW
        words = philox.words_of(key, identities[:, drawn], *counter)
        words = words.reshape(len(found), len(drawn), -1)[..., : n * n]
        rows = philox.exponential(words).reshape(len(found), -1, n, n) ** 2 + 0.1
        moving = np.array([[[2 * (wanted[i].chain == "moving")]] for i in drawn])
        rows = rows / rows.sum(axis=3, keepdims=True) + moving * np.roll(np.eye(n), 1, axis=1)
        found[:, drawn] = rows / (1 + moving)
    return found.reshape(-1, n, n)


@np.errstate(all="ignore")
def _models(shape: Shape, sums: np.ndarray, frames: np.ndarray, transitions: np.ndarray) -> Model:
    """By an M-step that rules out no count."""
    n, update = shape.n_states, Update(frozenset(), Prior(events=0.01))
    emission = _blank(shape, frames)._maximise(sums.reshape(len(sums), n, -1), update)[0]
    return Model(np.full(n, 1 / n), transitions, emission)


@np.errstate(all="ignore")
def _neighbours_together(plan: WindowPlan, sums: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """The classes in order along the main axis of their means. Each state then takes a run."""
    counts, first, _ = moments.unpack(sums, plan.n_dims, bool(plan.diagonal))
    centres = np.nan_to_num(first / counts[..., None] / frames[:, 1:2])
    along = np.linalg.svd(centres - centres.mean(axis=1, keepdims=True), full_matrices=False).U
    along = along[..., 0] * np.where(along[:, :1, 0] < 0, -1, 1)
    return of_states(sums, along.round(9).argsort(axis=1, kind="stable"))


def _blank(shape: Shape, frames: np.ndarray) -> Any:
    """The emissions about which the statistics were taken."""
    n, m, covariance_type = shape.n_states, shape.n_components, shape.covariance_type
    ones = np.ones((len(frames), n, shape.n_columns))
    if shape.kind is Categorical:
        return Categorical(ones / shape.n_columns, missing=shape.missing)
    if shape.kind in (Poisson, Multinomial):
        return shape.kind(ones / shape.n_columns)
    means, variances = ones * frames[:, :1], ones * frames[:, 1:2] ** 2
    if shape.kind is Gaussian:
        covariances = _diagonal(variances, covariance_type)
        return Gaussian._unchecked(
            means=means, covariances=covariances, covariance_type=covariance_type
        )
    means, variances = (array[:, :, None].repeat(m, axis=2) for array in (means, variances))
    covariances = _diagonal(variances, covariance_type)
    return Mixture(np.full((n, m), 1 / m), means, covariances, covariance_type)


def _diagonal(variances: np.ndarray, covariance_type: str) -> np.ndarray:
    layout = Covariances(variances.shape[-2], variances.shape[-1], covariance_type)
    if covariance_type == "spherical":
        return variances.mean(axis=-1)
    return (
        variances
        if layout.diagonal
        else layout.as_covariances(variances[..., None] * np.eye(layout.n_dims))
    )
