"""Clusters that the race's sample is too small to show."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
from scipy.special import logsumexp

from gpustats import mixture
from gpustats._fitting import racing
from gpustats.mixture import _probes, _variations
from gpustats.mixture._data import Data, Sample, groups
from gpustats.mixture._em import Runs
from gpustats.mixture._layout import ParameterLayout
from tests.accuracy import assert_close
from tests.interruption import fit_so_far
from tests.mixture.problems import TYPES, random_problem, scipy_log_joint, with_gaps


def clusters(seed, sizes, n_dims, kind="full"):
    """Rows and their labels."""
    rng, n = np.random.default_rng(seed), len(sizes)
    labels = rng.permutation(np.repeat(np.arange(n), sizes))
    means = rng.standard_normal((n, n_dims)) * 12 / n_dims**0.5
    roots = np.eye(n_dims) * np.exp(0.3 * rng.standard_normal((n, 1, n_dims)))
    if kind == "full":
        roots = roots + 0.3 * rng.standard_normal(roots.shape)
    roots = roots[labels * (kind != "tied")]
    return means[labels] + np.einsum(
        "nij,nj->ni", roots, rng.normal(size=means[labels].shape)
    ), labels


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("kind", TYPES)
def test_the_worst_rows_are_scipys(device, dtype, rng, kind, gaps):
    x, model = random_problem(rng, 1500, 5, 4, dtype, 100, kind)
    x, weights = with_gaps(rng, x) if gaps else x, rng.random(1500) * (rng.random(1500) < 0.8)
    lengths, blanks, size = [700, 11, 789], 1 + rng.random((3, 5)), 24
    sample = Sample.of(x, lengths, weights).under(model)
    with sample.call(device, True) as call:
        data = Data(call, sample, None, True)
        runs, found = Runs.from_model(data, model, slice(0, 3)), {}
        data.plan(runs.members, model._layout, 0, scoring=True)
        for _, group in groups(call, runs.members):
            slots = group.members["slot"]
            arguments = data.rows, group, model._layout, runs.parameters, blanks[slots], size
            found |= zip(slots, zip(*call.backend.worst_rows(*arguments), strict=True), strict=True)

    surprises = -logsumexp(scipy_log_joint(x, model), axis=1)
    surprises += np.vecdot(np.isnan(x), blanks.repeat(lengths, axis=0))
    surprises[weights == 0] = -np.inf
    for member, rows in enumerate(np.split(np.arange(1500), np.cumsum(lengths)[:-1])):
        for place, (surprise, point, weight) in enumerate(zip(*found[member], strict=True)):
            runners = rows[place::size]
            if not weights[runners].any():
                assert (surprise, weight) == (-np.inf, 0)
                continue
            winner = runners[surprises[runners].argmax()]
            assert surprise == pytest.approx(surprises[winner], rel=1e-5)
            np.testing.assert_array_equal([*point, weight], [*x[winner], weights[winner]])


@pytest.fixture
def after_a_poor_race(monkeypatch):
    """Rows of two clusters and a rare one, in which every start finds three common ones.

    The list gets the worst rows of each round.
    """
    x = np.random.default_rng(0).standard_normal((4000, 2))
    x[:2000, 0] += 10
    x[1500:1530, 1] += 12
    start = mixture.Model([0.25, 0.25, 0.5], [[-0.5, 0], [0.5, 0], [10, 0]], [np.eye(2)] * 3)
    points = start._layout.pack(start.log_weights, start.means[None], start.covariances[None])
    field, seen = racing.Field(points[None], np.ones((1, 1))), []
    best_addition = _probes._best_addition

    def recorded(layout, leaders, worst, *rest):
        seen.append(worst)
        return best_addition(layout, leaders, worst, *rest)

    monkeypatch.setattr(racing, "race", lambda *_: field)
    monkeypatch.setattr(racing, "rematch", lambda *_: field)
    monkeypatch.setattr("gpustats.mixture._race.Search._starts", lambda *_: None)
    monkeypatch.setattr("gpustats.mixture._race.Search._from_all_rows", lambda *_: field)
    monkeypatch.setattr(_probes, "_best_addition", recorded)
    return x, partial(mixture.fit, n_components=3, tol=0, max_iter=1, rng=0), seen


@pytest.mark.parametrize("form", ["whole", "chunks", pytest.param("slices", marks=pytest.mark.gpu)])
def test_a_spare_component_moves_to_a_rare_cluster(request, after_a_poor_race, form):
    x, fit, seen = after_a_poor_race
    weights = 1 + np.arange(4000) % 3
    fit(x, sample_weight=weights, device="cpu")
    first_round = len(seen)
    if form == "slices":
        request.getfixturevalue("small_card")(90_000)
    x = da.from_array(x, ((1507, 0, 11, 2482), 2)) if form == "chunks" else x
    found = fit(x, sample_weight=weights, device="cuda" if form == "slices" else "cpu")
    assert_close(np.sort(found.model.weights) * weights.sum(), [60, 3939, 4000], np.float32)
    for ours, whole in zip(seen[first_round], seen[0], strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-6)


def test_ctrl_c_in_the_search_keeps_the_leader(after_a_poor_race, monkeypatch):
    x, fit, _ = after_a_poor_race

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_probes, "_best_addition", interrupt)
    found = fit_so_far(fit, x, device="cpu")
    assert found.stop_reason == "interrupted" and found.model.weights.min() > 0.2


@pytest.mark.parametrize("kind", ["full", "tied", "diag"])
def test_to_give_up_a_component_keeps_the_moments(rng, kind):
    _, model = random_problem(rng, 1, 3, 4, kind=kind)
    layout = ParameterLayout(4, 3, kind)
    points = layout.pack(
        model.log_weights, model.means[None], layout.as_matrices(model.covariances[None])
    )
    arguments = np.zeros((1, 3)), np.array([1e-12]), np.zeros((1, 4), bool), 3
    varied, tried = _variations.for_rare_clusters(layout, points, *arguments)
    assert len(varied) == tried.sum() == 2

    def moments(points):
        logs, means, matrices = layout.split(points)[:3]
        weights, matrices = (
            np.exp(logs),
            np.broadcast_to(matrices, (*logs.shape, *matrices.shape[2:])),
        )
        return weights[:, None] @ means, layout.whole_covariance(weights, means, matrices)

    for after, before in zip(moments(varied), moments(points), strict=True):
        np.testing.assert_allclose(after, before.repeat(2, axis=0), atol=1e-9)


def in_odd_units(x):
    return (x * np.geomspace(1e-6, 1e6, x.shape[1])).astype(np.float32)


FORMS = {
    "full": ("full", lambda x: x),
    "diag": ("diag", lambda x: x),
    "tied": ("tied", lambda x: x),
    "odd units": ("full", in_odd_units),
    "gaps": ("full", lambda x: with_gaps(np.random.default_rng(0), 1e-4 * x, 0.05)),
}


@pytest.mark.parametrize("form", FORMS)
def test_default_options_find_clusters_of_one_row_in_thousands(real_device, form):
    kind, change = FORMS[form]
    x, labels = clusters(0, [30, 45, 60, 20_000, 30_000, 50_000], 4, kind)
    fit = partial(mixture.fit, change(x), 6, covariance_type=kind, device=real_device)
    assert fit(rng=0).log_likelihood > fit(labels_init=labels).log_likelihood - 1


def test_each_long_member_of_a_batch_finds_its_own(real_device):
    sizes = [30, 45, 30_000, 50_000], [100] * 4, [60, 25, 20_000, 10_000]
    xs, labels = zip(*(clusters(seed, own, 4) for seed, own in enumerate(sizes)), strict=True)
    options = {"lengths": [len(x) for x in xs], "device": real_device}
    fit = partial(mixture.fit, np.concatenate(xs), 4, **options)
    best = fit(labels_init=np.concatenate(labels)).log_likelihood
    assert (fit(rng=0).log_likelihood > best - 1).all()
