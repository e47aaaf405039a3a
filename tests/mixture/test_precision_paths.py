"""Each kernel is right by itself: no more careful pass hides its faults, until one has to."""

import numpy as np
import pytest
from scipy.special import logsumexp

from gpustats import mixture
from tests.accuracy import assert_log_close
from tests.mixture.problems import (
    assert_same_model,
    random_problem,
    scipy_em_step,
    scipy_log_joint,
    with_gaps,
)


def assert_step_is_right(x, model, weights=None):
    found, total = mixture.em_step(x, model, sample_weight=weights, reg_covar=0, device="cuda")
    expected, expected_total = scipy_em_step(x, model, weights=weights)
    assert_same_model(found, expected, x.dtype.type)
    assert_log_close(total, expected_total, x.dtype.type, len(x))


@pytest.mark.quick
@pytest.mark.parametrize("path", ["SPLIT", "PLAIN"])
@pytest.mark.parametrize(
    ("kind", "n_rows", "n_dims", "n_components"),
    [
        *[("full", 515, 13, 9), ("full", 290, 32, 2), ("tied", 270, 33, 3), ("full", 600, 64, 1)],
        *[("diag", 515, 12, 33), ("spherical", 270, 67, 25), ("diag", 1000, 16, 130)],
    ],
)
def test_float32_alone(rng, paths_taken, tensor_cores, path, kind, n_rows, n_dims, n_components):
    tensor_cores(path == "SPLIT")
    x, model = random_problem(rng, n_rows, n_dims, n_components, np.float32, 3000, kind)
    assert_step_is_right(x, model, rng.random(n_rows) * (rng.random(n_rows) > 0.1))
    expected = logsumexp(scipy_log_joint(x[:130], model), axis=1)
    assert_log_close(mixture.logpdf(x[:130], model, device="cuda"), expected, np.float32)
    assert paths_taken == [path] * 2


@pytest.mark.parametrize("has_them", [True, False])
@pytest.mark.parametrize(
    ("kind", "n_dims", "n_components"), [("full", 13, 9), ("tied", 41, 2), ("full", 130, 1)]
)
def test_float64_and_many_columns(
    rng, paths_taken, tensor_cores, has_them, kind, n_dims, n_components
):
    tensor_cores(has_them)
    x, model = random_problem(rng, 400, n_dims, n_components, shift=3000, kind=kind)
    assert_step_is_right(x, model, rng.random(400) * (rng.random(400) > 0.1))
    if n_dims > 64:
        assert_step_is_right(x.astype(np.float32), model)
        assert paths_taken == ["EXACT", "EXACT" if has_them else "PLAIN"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("n_dims", "n_components", "apart"),
    [(17, 16, 0), (41, 70, 0), (67, 49, "each"), (19, 33, "halves")],
)
def test_expanded_squares_that_cancel_are_worked_out_again(
    rng, tensor_cores, n_dims, n_components, apart
):
    tensor_cores(True)
    x, model = random_problem(rng, 301, n_dims, n_components, shift=3000, kind="diag")
    offsets = np.zeros(model.means.shape)
    if apart:
        far = 1e4 * rng.standard_normal(offsets.shape)
        offsets = far if apart == "each" else far[np.arange(n_components) % 2]
    x = x + offsets[np.arange(len(x)) % n_components]
    model = mixture.Model(model.weights, model.means + offsets, model.covariances, "diag")
    expected = logsumexp(scipy_log_joint(x, model), axis=1)
    assert_log_close(mixture.logpdf(x, model, device="cuda"), expected, np.float64)
    assert_step_is_right(x, model)


@pytest.mark.parametrize(
    ("dtype", "n_dims", "n_components"),
    [(np.float64, 1, 41), (np.float64, 13, 12), (np.float64, 19, 35), (np.float32, 37, 17)],
)
def test_a_tied_covariance_is_shared_unless_the_means_are_far_apart(
    rng, paths_taken, tensor_cores, dtype, n_dims, n_components
):
    tensor_cores(True)
    x, model = random_problem(rng, 333, n_dims, n_components, shift=3000, kind="tied")
    offsets = np.multiply.outer([0, 1e5], np.arange(n_components) % 2)[..., None]
    x = (x + offsets[:, np.arange(len(x)) % n_components]).astype(dtype)
    models = mixture.Model(model.weights, model.means + offsets, model.covariances, "tied")
    weights = rng.random(333) * (rng.random(333) > 0.1)
    found, totals = mixture.em_step(x, models, sample_weight=weights, device="cuda")
    densities = mixture.logpdf(x, models, device="cuda")
    for i in range(2):
        expected, total = scipy_em_step(x[i], models[i], weights=weights)
        assert_same_model(found[i], expected, np.float64)
        assert_log_close(totals[i], total, dtype, len(weights))
        assert_log_close(densities[i], logsumexp(scipy_log_joint(x[i], models[i]), axis=1), dtype)
    assert paths_taken == ["EXACT"] * 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_crowded_and_lonely_components_of_many_columns_add_up(rng, tensor_cores, dtype):
    tensor_cores(True)
    means = rng.standard_normal((83, 70)) * np.repeat([0.1, 3, 30], [32, 48, 3])[:, None]
    means[-1] = -means[-3:-1].sum(axis=0)
    x = 3000 + means[np.arange(581) % 83] + rng.standard_normal((581, 70))
    model = mixture.Model.from_logits(np.zeros(83), 3000 + means, np.ones(means.shape), "diag")
    assert_step_is_right(x.astype(dtype), model, 0.5 + rng.random(581))


@pytest.mark.parametrize("correlation", [0.5, 0.93, 0.995])
def test_moments_are_whitened_before_or_after_they_are_summed(
    rng, paths_taken, tensor_cores, correlation
):
    tensor_cores(True)
    covariances = np.stack([np.eye(21)] * 11)
    covariances[9, [3, 17], [17, 3]] = correlation
    units = np.geomspace(1e-3, 1e3, 21)
    means = units * (3000 + rng.standard_normal((11, 21)))
    model = mixture.Model.from_logits(np.zeros(11), means, covariances * np.outer(units, units))
    assert_step_is_right(
        mixture.sample(model, 900, rng=0, device="cpu")[0].astype(np.float32), model
    )
    assert paths_taken == ["SPLIT"]


@pytest.mark.parametrize(("kind", "n_dims"), [("tied", 11), ("diag", 67), ("full", 2)])
def test_a_row_without_weight_may_hold_anything(rng, tensor_cores, kind, n_dims):
    tensor_cores(True)
    x, model = random_problem(rng, 300, n_dims, 17, kind=kind)
    weights = np.arange(300) % 100 > 0
    expected, total = scipy_em_step(x[weights], model)
    x[~weights] = 1e300
    found = mixture.em_step(x, model, sample_weight=weights, reg_covar=0, device="cuda")
    assert_same_model(found.model, expected)
    assert_log_close(found.log_likelihood, total, np.float64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_mixtures_share_out_rows_at_any_distance(rng, dtype):
    means = np.array([[0, 0], [1e-2, 0], [0, 3]])
    model = mixture.Model([0.3, 0.3, 0.4], means, [[1, 1], [1, 1], [1e-9, 1e-9]], "diag")
    x = np.r_[rng.standard_normal((400, 2)) * np.geomspace(1, 60, 400)[:, None], means[[2] * 9]]
    start = mixture.fit(x.astype(dtype), 3, init=model, tol=0, max_iter=0, device="cuda")
    expected = logsumexp(scipy_log_joint(x.astype(dtype), model), axis=1).sum()
    assert_log_close(start.log_likelihood, expected, dtype)


def test_wide_moments_keep_a_component_whose_shares_are_all_faint(rng):
    x, model = random_problem(rng, 1500, 130, 3, kind="diag")
    logits = np.log(model.weights) - [0, 0, (scipy_log_joint(x, model) @ [-1, 0, 1]).max() + 45]
    assert_step_is_right(
        x, mixture.Model.from_logits(logits, model.means, model.covariances, "diag")
    )


@pytest.mark.parametrize(("n_dims", "n_components"), [(3, 23), (19, 9), (35, 2)])
def test_runs_with_and_without_gaps_add_up(rng, tensor_cores, n_dims, n_components):
    tensor_cores(True)
    x, model = random_problem(rng, 1100, n_dims, n_components, shift=3000, kind="full")
    x[[31, 32, 700, 1099], [0, 1, 2, 0]] = np.nan
    assert_step_is_right(x, model, rng.random(1100))


def test_a_small_fit_is_one_launch(rng, paths_taken, kind):
    x, model = random_problem(rng, 1500, 2, 2, np.float32, 3000, kind)
    options = {"init": model, "tol": 0, "max_iter": 4, "reg_covar": 1e-6}
    found = mixture.fit(x, 2, device="cuda", **options)
    assert paths_taken == ["PLAIN"]
    expected = mixture.fit(x, 2, device="cpu", **options)
    assert_same_model(found.model, expected.model, np.float32)
    assert_log_close(found.history, expected.history, np.float32)


@pytest.mark.parametrize("kind", ["full", "diag"])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_tensor_cores_take_columns_of_any_size(rng, paths_taken, tensor_cores, kind, scale):
    tensor_cores(True)
    x, model = random_problem(rng, 200, 13, 3 if kind == "full" else 24, kind=kind)
    units = np.geomspace(1, scale, 13)
    covariances = model.covariances * (np.outer(units, units) if kind == "full" else units**2)
    model = mixture.Model(model.weights, model.means * units, covariances, kind)
    x = (x * units).astype(np.float32)
    found = mixture.em_step(x, model, reg_covar=0, device="cuda").model
    assert_same_model(found, scipy_em_step(x, model, reg_covar=0)[0], np.float32)
    assert paths_taken == ["SPLIT"]


@pytest.mark.parametrize(("distance", "path"), [(6, "SPLIT"), (30, "PLAIN"), (3000, "PLAIN")])
def test_squares_are_expanded_only_near_the_centre(rng, paths_taken, tensor_cores, distance, path):
    tensor_cores(True)
    x, model = random_problem(rng, 600, 12, 24, kind="diag")
    means, x[::2, 0] = model.means.copy(), x[::2, 0] + distance
    means[::2, 0] += distance
    model = mixture.Model(model.weights, means, model.covariances, "diag")
    assert_step_is_right(x.astype(np.float32), model)
    assert paths_taken == [path]


def test_a_fit_leaves_the_tensor_cores_when_its_clusters_draw_apart(rng, paths_taken, tensor_cores):
    tensor_cores(True)
    means = 3 * rng.standard_normal((24, 12))
    x = (means.repeat(20, axis=0) + rng.standard_normal((480, 12))).astype(np.float32)
    start = mixture.Model.from_logits(np.zeros(24), means, np.full(24, 9), "spherical")
    found, expected = (
        mixture.fit(x, 24, init=start, tol=0, max_iter=3, device=device)
        for device in ("cuda", "cpu")
    )
    assert_same_model(found.model, expected.model, np.float32)
    assert paths_taken == ["SPLIT", "PLAIN"]


@pytest.mark.parametrize(("kind", "n_components"), [("full", 3), ("diag", 24)])
def test_what_float16_cannot_hold_is_redone(rng, paths_taken, tensor_cores, kind, n_components):
    tensor_cores(True)
    x, model = random_problem(rng, 200, 13, n_components, np.float32, kind=kind)
    faint = mixture.Model.from_logits(
        -24.0 * (np.arange(n_components) == 1), model.means, model.covariances, kind
    )
    assert_step_is_right(x, faint)
    assert paths_taken == ["SPLIT", "EXACT"]
    x[7, 3] = 1e5
    expected = logsumexp(scipy_log_joint(x, model), axis=1)
    assert_log_close(mixture.logpdf(x, model, device="cuda"), expected, np.float32)
    assert paths_taken[2:] == ["SPLIT", "EXACT"]


def test_collinear_columns_go_straight_to_float64(rng, paths_taken):
    x = (rng.standard_normal((200, 1)) * [1, 2]).astype(np.float32)
    start = mixture.Model([1], [[0, 0]], [np.cov(x.T) + 1e-6 * np.eye(2)])
    mixture.fit(x, 1, init=start, tol=1e-3, reg_covar=1e-6, device="cuda")
    assert paths_taken == ["EXACT"]


@pytest.mark.parametrize(
    ("kind", "n_dims", "n_components"), [("full", 13, 3), ("diag", 12, 33), ("tied", 70, 2)]
)
@pytest.mark.parametrize("gaps", [False, True])
def test_many_windows_and_members(cupy, rng, monkeypatch, kind, n_dims, n_components, gaps):
    from gpustats.mixture._cuda import windows

    monkeypatch.setattr(windows, "_MOST_TABLE_BYTES", 0)
    monkeypatch.setattr(windows, "_LEAST_WIDTH", 256)
    x, model = random_problem(rng, 900, n_dims, n_components, np.float32, kind=kind)
    x = with_gaps(rng, x, 0.01) if gaps else x
    for function in (mixture.logpdf, mixture.bic):
        found, expected = (
            function(x, model, lengths=[600, 300], device=d) for d in ("cuda", "cpu")
        )
        assert_log_close(found, expected, np.float32)
    found, expected = (
        mixture.em_step(x, model, lengths=[600, 300], device=d) for d in ("cuda", "cpu")
    )
    assert_same_model(found.model, expected.model, np.float32)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "n_rows", "n_dims", "n_components"),
    [
        *[("full", 10_000_000, 2, 2), ("full", 300_000, 32, 8), ("full", 6000, 512, 3)],
        *[("tied", 3000, 512, 8), ("full", 20_000, 4, 4096), ("diag", 20_000, 512, 4096)],
        *[("spherical", 300_000, 101, 200), ("diag", 1_000_000, 12, 24)],
    ],
)
def test_large_sizes(cupy, rng, kind, n_rows, n_dims, n_components):
    means = 3000 + rng.standard_normal((n_components, n_dims)) * 3 / np.sqrt(n_dims)
    x = means[rng.integers(n_components, size=n_rows)] + rng.standard_normal((n_rows, n_dims))
    shape = {"full": (n_components, 1, 1), "tied": (1, 1), "diag": means.shape}.get(
        kind, n_components
    )
    covariances = np.tile(np.eye(n_dims), shape) if kind in ("full", "tied") else np.ones(shape)
    model = mixture.Model.from_logits(np.zeros(n_components), means, covariances, kind)
    x = x.astype(np.float32)
    expected = mixture.em_step(x, model, device="cpu")
    for dtype in (np.float32, np.float64):
        found = mixture.em_step(x, model, dtype=dtype, device="cuda")
        assert_log_close(found.log_likelihood, expected.log_likelihood, dtype)
        assert_same_model(found.model, expected.model, dtype)
        again = mixture.em_step(x, model, dtype=dtype, device="cuda")
        assert (again.model.covariances == found.model.covariances).all()


def memory_of_a_fit(cupy, n_rows, kind, n_dims, n_components, init):
    """The most bytes in use at once, and all that a new pool has come to hold."""
    x = cupy.asarray(np.random.default_rng(0).standard_normal((n_rows, n_dims), np.float32))
    pool, in_use = cupy.cuda.MemoryPool(), [0]

    def allocate(size):
        memory = pool.malloc(size)
        in_use.append(pool.used_bytes())
        return memory

    with cupy.cuda.using_allocator(allocate):
        mixture.fit(x, n_components, covariance_type=kind, init=init, tol=0, max_iter=2, rng=0)
    return max(in_use), pool.total_bytes()


LARGE_SHAPES = [("full", 4, 3), ("full", 16, 64), ("diag", 16, 256)]


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("shape", LARGE_SHAPES, ids=str)
@pytest.mark.parametrize("init", [None, "kmeans"])
def test_memory_does_not_grow_with_the_rows(cupy, shape, init):
    fewer, more = (memory_of_a_fit(cupy, n, *shape, init)[1] for n in (2**21, 2**23))
    assert more <= 1.2 * fewer


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("shape", LARGE_SHAPES, ids=str)
def test_a_race_of_full_size_uses_no_more_memory_for_more_rows(cupy, shape):
    """Its laps free tables of many sizes, which the pool keeps until something else needs them."""
    fewer, more = (memory_of_a_fit(cupy, n, *shape, None)[0] for n in (2**23, 2**25))
    assert more <= 1.2 * fewer


@pytest.mark.gpu
@pytest.mark.long
def test_a_race_on_a_sample_leaves_no_component_on_a_few_of_its_rows():
    x = np.random.default_rng(0).standard_normal((2**21, 16), np.float32)
    assert not mixture.fit(x, 64, tol=0, max_iter=2, rng=0, device="cuda").degenerate
