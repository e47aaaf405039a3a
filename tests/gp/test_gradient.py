"""The likelihood's gradient at every size. test_covariances.py holds it to finite differences."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from gpustats import NumericalWarning, gp, unpack
from gpustats.gp import _plans
from tests.accuracy import assert_close, assert_log_close
from tests.gp.problems import co2, random_data, slope

differentiate = gp.log_marginal_likelihood_and_gradient


def from_scikit_learn(x, y, lengthscale, variance, noise):
    """The value, and the gradient by the variance, the length scales and the noise."""
    kernel = variance * kernels.RBF(lengthscale) + kernels.WhiteKernel(noise)
    seen = ~np.isnan(y.reshape(len(y), -1)[:, 0])
    fitted = GaussianProcessRegressor(kernel, alpha=0, optimizer=None)
    fitted.fit(x[seen].astype(float) - 3000, y[seen].astype(float))
    return fitted.log_marginal_likelihood(kernel.theta, eval_gradient=True)


def assert_matches(found, i, expected, dtype=np.float64, rows=1):
    assert_log_close(found.value[i], expected[0], dtype, rows)
    names = "variance", "lengthscale", "noise"
    assert_close(np.hstack([found.gradient[name][i] for name in names]), expected[1], dtype)


def test_each_size_of_kernel_matches_scikit_learn(where, dtype, rng, monkeypatch):
    monkeypatch.setattr(_plans, "_FEW_TASKS", 0)
    lengths = [1, 32, 33, 64, 65, 121, 129, 192, 193, 208, 209]
    x, y, _ = random_data(rng, (), sum(lengths), 0, 3, dtype)
    y[7::29], scales = np.nan, rng.uniform(1, 2, (len(lengths), 3))
    found = differentiate(x, y, gp.RBF(scales, 3), noise=0.2, lengths=lengths, **where)
    for i, rows in enumerate(zip(unpack(x, lengths), unpack(y, lengths), strict=True)):
        assert_matches(found, i, from_scikit_learn(*rows, scales[i], 3, 0.2), dtype, lengths[i])


def test_missing_targets_count_for_nothing_wherever_their_points_are(where, rng):
    x, y, _ = random_data(rng, (3,), 45, 0, 3)
    y[0, :19] = y[1, 8:] = y[2] = np.nan
    x[np.isnan(y)] = 1e200
    found = differentiate(x, y, gp.RBF([1, 2, 3]), noise=0.2, check=False, **where)
    for i in range(2):
        assert_matches(found, i, from_scikit_learn(x[i], y[i], [1, 2, 3], 1, 0.2))
    assert found.value[2] == 0 and not found.gradient["lengthscale"][2].any()


def test_many_tiny_members(where, rng):
    x, y, _ = random_data(rng, (12,), 7, 0, 3)
    found = differentiate(x, y, gp.RBF([1, 2, 3]), **where)
    for i in range(12):
        assert_matches(found, i, from_scikit_learn(x[i], y[i], [1, 2, 3], 1, 0.01))


@pytest.mark.parametrize(
    ("count", "n_points"),
    [
        (2, 150),
        pytest.param(1, 530, marks=pytest.mark.long),
        pytest.param(2, 1190, marks=pytest.mark.gpu),
        pytest.param(1, 2500, marks=[pytest.mark.gpu, pytest.mark.long]),
    ],
)
@pytest.mark.parametrize("tensor_cores", [True, False])
def test_panels_and_cards_without_float64_tensor_cores(
    cupy, dtype, rng, monkeypatch, count, n_points, tensor_cores
):
    from gpustats.gp._cuda import algebra

    card = algebra.current_card()._replace(fast_float64=tensor_cores)
    monkeypatch.setattr(algebra, "current_card", lambda: card)
    monkeypatch.setattr(algebra, "PANEL", 64 if n_points < 200 else algebra.PANEL)
    x, y, _ = random_data(rng, (count,), n_points, 0, 3, dtype)
    found = differentiate(x, y, gp.RBF([1, 1, 2]), noise=0.3, device="cuda", solver="cusolver")
    assert_matches(found, -1, from_scikit_learn(x[-1], y[-1], [1, 1, 2], 1, 0.3), dtype, n_points)


@pytest.fixture
def small_halves(cupy, monkeypatch):
    """Call it with a size, to factor by halves any matrix of twice that. It returns `algebra`."""
    from gpustats.gp._cuda import algebra

    def shrink(leaf):
        monkeypatch.setattr(algebra, "PANEL", min(leaf, algebra.PANEL))
        monkeypatch.setattr(algebra, "_LEAF", leaf)
        return algebra

    return shrink


@pytest.mark.parametrize(
    ("size", "leaf"),
    [
        (416, 128),
        pytest.param(1184, 512, marks=pytest.mark.gpu),
        pytest.param(5024, 1024, marks=[pytest.mark.gpu, pytest.mark.long]),
    ],
)
def test_a_matrix_is_factored_by_halves_and_fails_alone(cupy, dtype, rng, small_halves, size, leaf):
    algebra = small_halves(leaf)
    times = np.sort(rng.uniform(0, 50, size))
    matrix = (np.exp(-abs(times - times[:, None])) + 0.1 * np.eye(size)).astype(dtype)
    matrices = np.tril([matrix, matrix])
    matrices[0, 200, 200] = -1
    failed, found = algebra.factor(cupy.asarray(matrices), in_steps=True).get()
    expected = np.linalg.cholesky(matrix.astype(float))
    np.testing.assert_allclose(found, expected, rtol=0, atol=100 * np.finfo(dtype).eps)
    assert not np.triu(found, 1).any()
    assert not failed[200, 200] > 0


def test_a_repeated_point_in_the_second_half_gets_jitter(small_halves):
    small_halves(128)
    x = 86_400.0 * np.arange(300)
    x[290] = x[20]
    y, covariance = 1e6 * np.sin(x / 1e6), gp.RBF(5e4, 1e12)
    found = []
    for device in ("cuda", "cpu"):
        with pytest.warns(NumericalWarning, match="[Jj]itter"):
            posterior = gp.condition(x, y, covariance, noise=0, device=device)
        found.append(posterior.predict(x[::7] + 1e4).mean)
    np.testing.assert_allclose(*found, rtol=0, atol=1e-3)


def test_a_length_scale_for_each_of_many_columns(where, rng):
    x, y, _ = random_data(rng, (1,), 20, 0, 50)
    scales = rng.uniform(10, 30, 50)
    found = differentiate(x, y, gp.RBF(scales), **where)
    assert_matches(found, 0, from_scikit_learn(x[0], y[0], scales, 1, 0.01))


@pytest.mark.parametrize("gap", [slice(None), 0])
def test_outputs_add_up(where, rng, gap):
    x, y = random_data(rng, (2,), 20, 0, 3)[0], rng.normal(size=(2, 20, 3))
    y[1, 3, gap] = np.nan
    found = differentiate(x, y, gp.RBF([1, 2, 3]), **where)
    each = [from_scikit_learn(x[1], own, [1, 2, 3], 1, 0.01) for own in y[1].T]
    assert_matches(found, 1, [sum(parts) for parts in zip(*each, strict=True)])
    by_mean = slope(
        lambda m: gp.log_marginal_likelihood(x, y, gp.RBF([1, 2, 3]), mean=m, device="cpu")
    )
    assert_close(found.gradient["mean"], by_mean)


def test_jitter_is_differentiated_and_a_failure_is_alone(where):
    x, y = np.array([[0, 1, 2, 3], [0, 1, 1, 2]])[..., None], np.array([0, 1, 1, 0])
    with pytest.warns(NumericalWarning, match="member 1, so jitter"):
        _, gradient = differentiate(x, y, gp.RBF(), noise=0, **where)
    _, noisy = differentiate(x[1], y, gp.RBF(), noise=1e-10, device="cpu")
    assert gradient["variance"][1] == pytest.approx(noisy["variance"] + noisy["noise"], abs=1e-4)
    with pytest.warns(NumericalWarning, match="member 1, whose results are NaN"):
        value, gradient = differentiate(x, y, gp.RBF(), noise=0, jitter=False, **where)
    for own in (value, *gradient.values()):
        assert np.isnan(own).ravel().tolist() == [False, True]


@pytest.mark.parametrize("solver", ["auto", "cusolver"])
def test_a_gradient_that_overflows_says_so(cupy, rng, solver):
    x, y, _ = random_data(rng, (2,), 5, 0, 3, np.float32)
    y[1] *= 1e25
    with pytest.warns(NumericalWarning, match="overflows float32 for member 1,"):
        differentiate(x, y, gp.RBF([1, 2, 3]), device="cuda", solver=solver)


@pytest.mark.parametrize("name", ["x", "y", "point_noise"])
def test_a_bad_value_is_named(where, name):
    given = {name: np.arange(3.0) for name in ("x", "y", "point_noise")}
    given[name][2] = np.inf
    with pytest.raises(ValueError, match=rf"{name}\[2(, 0)?\] is inf"):
        differentiate(**given, covariance=gp.RBF(), **where)


@pytest.mark.long
def test_the_co2_model(device):
    x, y, covariance, noise = co2()
    options = {"noise": noise, "device": device}
    found = gp.log_marginal_likelihood(x, y, covariance, **options)
    assert found == pytest.approx(-117.02263737, abs=1e-6)
    with pytest.warns(NumericalWarning, match="singular in float32.*pass dtype=float64"):
        gp.log_marginal_likelihood(x, y, covariance, dtype=np.float32, **options)


@pytest.mark.gpu
@pytest.mark.long
def test_forty_thousand_points(cupy, rng):
    """Twenty groups that are too far apart to be correlated, and shuffled, make the oracle."""
    x, y, x_new = random_data(
        rng, (20,), 2000, 50_000, 3, offset=200 * np.arange(20)[:, None, None]
    )
    covariance, order = gp.RBF([1, 1, 2]), rng.permutation(40_000)
    whole = x.reshape(-1, 3)[order], y.ravel()[order], covariance
    value, gradient = differentiate(*whole)
    expected = differentiate(x, y, covariance, device="cpu")
    assert_log_close(value, expected.value.sum(), rows=40_000)
    for name, own in gradient.items():
        assert_close(own, expected.gradient[name].sum(axis=0), scale=40_000)
    posterior = gp.condition(*whole)
    mean, variance = gp.predict(x, y, x_new[:, -500:], covariance, device="cpu")
    assert_close(posterior.predict_mean(x_new)[:, -500:], mean)
    assert_close(posterior.predict(x_new[:, -500:]).variance, variance, scale=1)
    del posterior
    cupy.get_default_memory_pool().free_all_blocks()
