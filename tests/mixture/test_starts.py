import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from gpustats import mixture
from gpustats._fitting import racing
from gpustats.mixture import _starts, _variations
from tests.accuracy import assert_close
from tests.mixture.problems import (
    assert_same_model,
    of_type,
    random_problem,
    two_clusters,
    with_gaps,
)

STARTS = ["kmeans", "k-means++", "random_from_data", "scale-free", "random"]
pytestmark = pytest.mark.filterwarnings("ignore:The fit is degenerate")


@pytest.fixture
def small_sketches(monkeypatch):
    monkeypatch.setattr(_starts, "sketch_size", lambda n_components, longest: 40)


@pytest.mark.parametrize("init", STARTS)
def test_a_start_is_the_same_on_both_back_ends_and_in_pieces(
    device, rng, small_pieces, small_sketches, init
):
    x = random_problem(rng, 1500, 2, 5)[0]
    x[1450:] = with_gaps(rng, x[1450:])
    weights = rng.random(1500) * (rng.random(1500) > 0.2)
    options = {"lengths": [30, 1400, 70], "sample_weight": weights, "max_iter": 0, "rng": 4}
    expected = mixture.fit(x, 5, init=init, device="cpu", **options).model
    assert_same_model(mixture.fit(x, 5, init=init, device=device, **options).model, expected)
    small_pieces(20_000)
    assert_same_model(mixture.fit(x, 5, init=init, device=device, **options).model, expected)


def test_the_best_try_is_judged_after_its_last_round(cupy, rng):
    x = rng.standard_normal((6, 300, 2))
    options = {"covariance_type": "diag", "init": "scale-free", "max_iter": 0, "rng": 0}
    assert_same_model(*(mixture.fit(x, 5, device=d, **options).model for d in ("cuda", "cpu")))


@pytest.mark.parametrize(("n_dims", "n_components"), [(33, 7), (2, 64), (2, 65)])
def test_lloyds_rounds_with_ties_in_one_block_or_many(cupy, rng, n_dims, n_components):
    x = rng.integers(30, size=(300, n_dims))
    options = {"covariance_type": "spherical", "init": "kmeans", "max_iter": 0, "rng": 0}
    assert_same_model(
        *(mixture.fit(x, n_components, device=d, **options).model for d in ("cuda", "cpu"))
    )


@pytest.mark.parametrize("init", STARTS[:4])
def test_each_start_finds_two_clusters_in_float32_with_gaps(device, rng, kind, init):
    truth = np.arange(200) % 2
    x = (3000 + rng.standard_normal((200, 2)) + 9 * truth[:, None]).astype(np.float32)
    x[::9, 0] = np.nan
    fit = mixture.fit(x, 2, covariance_type=kind, init=init, n_init=3, rng=0, device=device)
    assert adjusted_rand_score(truth, mixture.predict(x, fit.model, device=device)) == 1


def test_one_far_outlier_does_not_hide_the_clusters(device, dtype, rng):
    x = np.vstack([two_clusters(rng), [[1e9, 1e9]]]).astype(dtype)
    weights = mixture.fit(x, 3, rng=0, device=device).model.weights
    assert_close(np.sort(weights) * len(x), [1, 1000, 1000], np.float32)


def test_greedy_seeding_draws_in_proportion_to_squared_distance():
    # The first two rows share a cluster unless they are the centres, which needs one of them to be
    # drawn first, and the other in all three trials.
    x = np.broadcast_to([[0.0], [1.0], [2.1]], (40_000, 3, 1))
    means = mixture.fit(x, 2, init="k-means++", max_iter=0, rng=0, device="cpu").model.means
    first_alone = np.isclose(means.min(axis=1), 0).mean()
    assert first_alone == pytest.approx(((1 / 5.41) ** 3 + (1 / 2.21) ** 3) / 3, abs=0.003)


def test_rows_are_drawn_in_proportion_to_their_weights():
    x = np.broadcast_to([[0.0], [1.0], [2.1]], (20_000, 3, 1))
    options = {"init": "random_from_data", "sample_weight": [1, 2, 5], "max_iter": 0, "rng": 0}
    means = mixture.fit(x, 2, device="cpu", **options).model.means
    assert np.isclose(means.min(axis=1), 0).mean() == pytest.approx(
        1 / 8 * 2 / 7 + 2 / 8 / 6, abs=0.006
    )


def test_kmeans_clusters_as_tightly_as_scikit_learn(rng):
    x = (
        rng.standard_normal((30_000, 8))
        + 1.5 * rng.standard_normal((20, 8))[rng.integers(20, size=30_000)]
    )
    start = mixture.fit(
        x, 20, covariance_type="spherical", init="kmeans", max_iter=0, rng=0, device="cpu"
    ).model
    inertia = start.weights @ start.covariances * x.size
    assert inertia < 1.03 * np.median(
        [KMeans(20, random_state=i).fit(x).inertia_ for i in range(3)]
    )


def test_the_sketch_does_not_miss_a_rare_cluster(device, rng, small_sketches):
    x = rng.standard_normal((4000, 2))
    x[1000:1008] += 200
    start = mixture.fit(x, 2, init="kmeans", max_iter=0, rng=0, device=device).model
    assert_close(np.sort(start.weights), [0.002, 0.998])


@pytest.mark.parametrize(
    ("kind", "angle"), [("full", 0), ("diag", 0), ("full", 0.6), ("tied", 0.6)]
)
def test_a_scale_free_start_finds_parallel_bands(device, rng, kind, angle):
    truth = np.arange(600) % 2
    x = rng.standard_normal((600, 2)) * [30, 0.3] + np.outer(truth, [0, 3])
    x = x @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]

    def agreement(init):
        fit = mixture.fit(x, 2, covariance_type=kind, init=init, tol=1e-3, rng=0, device=device)
        return adjusted_rand_score(truth, mixture.predict(x, fit.model, device="cpu"))

    assert agreement("scale-free") == 1 and agreement("kmeans") < 0.1


def clusters_of(x, labels, kind, means=None):
    members = [x[labels == k] for k in range(labels.max() + 1)]
    means = [rows.mean(axis=0) for rows in members] if means is None else means
    away = [rows - mean for rows, mean in zip(members, means, strict=True)]
    matrices = np.array([d.T @ d / len(d) for d in away])
    return of_type(kind, np.bincount(labels[labels >= 0]) / (labels >= 0).sum(), means, matrices)


def test_a_start_from_labels(device, rng, kind):
    x, labels = random_problem(rng, 300, 2, 3, shift=3000)[0], rng.integers(-1, 3, size=(2, 300))
    options = {"covariance_type": kind, "sample_weight": np.full(300, 2), "max_iter": 0}
    starts = mixture.fit(x, 3, labels_init=labels, device=device, **options).model
    for start, own in zip(starts, labels, strict=True):
        assert_same_model(start, clusters_of(x, own, kind))


@pytest.mark.parametrize("n_dims", [2, 13])
def test_a_start_from_means(device, dtype, rng, kind, n_dims):
    x, model = random_problem(rng, 300, n_dims, 3, dtype, shift=3000)
    means = np.stack([model.means, model.means[::-1] + 0.1])
    starts = mixture.fit(
        x, 3, covariance_type=kind, means_init=means, max_iter=0, device=device
    ).model
    for start, own in zip(starts, means, strict=True):
        deviations = 1 if kind == "spherical" else x.astype(float).std(axis=0)
        nearest = (((x[:, None] - own) / deviations) ** 2).sum(axis=2).argmin(axis=1)
        assert_same_model(start, clusters_of(x.astype(float), nearest, kind, own), dtype)


def test_a_mean_that_no_row_is_nearest_to_can_still_move(device, rng):
    x = np.r_[rng.standard_normal(100), 6 + rng.standard_normal(100)]
    fit = mixture.fit(x, 2, means_init=[3, 14], tol=1e-7, max_iter=1000, device=device)
    np.testing.assert_allclose(fit.model.means[:, 0], [0, 6], atol=0.3)


def test_components_on_a_few_rows_are_mended_at_little_cost(rng, kind):
    x = two_clusters(rng)
    sound = mixture.fit(x, 2, covariance_type=kind, rng=0, device="cpu").model
    layout = sound._layout._replace(n_components=4)
    matrices = sound._layout.as_matrices(sound.covariances[None])
    if kind != "tied":
        matrices = np.concatenate([matrices, 1e-12 * matrices], axis=1)
    weights, means = np.r_[0.999 * sound.weights, 5e-4, 5e-4], np.r_[sound.means, x[:2]]
    points = layout.pack(np.log(weights), means[None], matrices)
    parts = layout.split(_variations.mended(layout, points, np.array([[0, 0, 1, 1]], bool)))
    covariances = layout.as_covariances(parts.covariances)[0]
    mended = mixture.Model(np.exp(parts.log_weights[0]), parts.means[0], covariances, kind)
    assert mended.weights.min() > 0.1
    assert (mixture.logpdf(x, sound) - mixture.logpdf(x, mended)).mean() < 0.01


def test_a_finalist_from_a_sample_also_runs_without_its_collapsed_component(
    device, rng, monkeypatch
):
    x = rng.standard_normal((20_000, 2))

    def race(course, starts, *_):
        weights, means = np.log([[0.5, 0.5], [0.9995, 0.0005]]), np.zeros((2, 2, 2))
        means[0, :, 0], means[1, 1] = (-2, 2), x[0]
        covariances = np.multiply.outer([[1, 1], [1, 1e-12]], np.eye(2))
        points = course._layout.pack(weights, means, covariances)
        return racing.Field(points[None], np.array([[0.0, -1.0]]))

    monkeypatch.setattr(racing, "race", race)
    assert not mixture.fit(x, 2, tol=0, max_iter=2, rng=0, device=device).degenerate
