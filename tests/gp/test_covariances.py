"""Every covariance, alone and in sums and products, through every kernel that evaluates one."""

import pickle

import numpy as np
import pytest

from gpustats import gp
from tests.accuracy import assert_close, assert_log_close
from tests.gp.problems import EXPRESSIONS, PARTS, Oracle, matrix, random_data, slope

OFFSETS = {"noise": 0.2, "mean": 0.4}


def with_a_repeat_and_a_gap(rng, dtype):
    x, y, x_new = random_data(rng, (), 14, 35, 3, dtype, offset=1)
    x[5], y[9], x_new[2] = x[1], np.nan, x[3]
    return x, y, x_new


def test_predictions_and_likelihood(covariance, where, dtype, rng):
    x, y, x_new = with_a_repeat_and_a_gap(rng, dtype)
    oracle, options = Oracle(x, y, covariance, **OFFSETS), OFFSETS | where
    (mean, variance), expected = (
        gp.predict(x, y, x_new, covariance, **options),
        oracle.predict(x_new),
    )
    assert_close(mean, expected[0], dtype)
    assert_close(variance, expected[1], dtype, covariance(x_new).diagonal())
    total = gp.log_marginal_likelihood(x, y, covariance, **options)
    assert_log_close(total, oracle.total, dtype, 13)


def differences(x, y, covariance):
    def total(name, index, step):
        values = covariance.hyperparameters | OFFSETS
        moved = values[name] = np.array(values[name])
        moved[index] = moved[index] + step if name == "mean" else moved[index] * np.exp(step)
        offsets = {name: values.pop(name) for name in OFFSETS}
        return Oracle(x, y, covariance.replace(values), **offsets).total

    return [
        slope(lambda step, name=name, index=index: total(name, index, step), 2e-4)
        for name, value in (covariance.hyperparameters | OFFSETS).items()
        for index in np.ndindex(np.shape(value))
    ]


def test_the_gradient_matches_finite_differences(covariance, where, dtype, rng):
    x, y, _ = with_a_repeat_and_a_gap(rng, dtype)
    value, gradient = gp.log_marginal_likelihood_and_gradient(x, y, covariance, **OFFSETS, **where)
    assert_log_close(value, Oracle(x, y, covariance, **OFFSETS).total, dtype, 13)
    shapes = {name: np.shape(v) for name, v in (covariance.hyperparameters | OFFSETS).items()}
    assert {name: np.shape(own) for name, own in gradient.items()} == shapes
    assert_close(np.hstack(list(gradient.values())), differences(x, y, covariance), dtype)


def test_gradients_by_the_new_points_match_finite_differences(covariance, where, dtype, rng):
    x, y, x_new = with_a_repeat_and_a_gap(rng, dtype)
    x_new[2] += 0.5
    oracle = Oracle(x, y, covariance, **OFFSETS)
    found = gp.condition(x, y, covariance, **OFFSETS, **where).predict_gradient(x_new)
    expected = [slope(lambda h, e=e: oracle.predict(x_new + h * e), 5e-4) for e in np.eye(3)]
    for own, exact in zip(found, np.stack(expected, axis=-1), strict=True):
        assert_close(own, exact, dtype, max(abs(exact).max(), 1))


@pytest.mark.parametrize("covariance", (PARTS | EXPRESSIONS).values(), ids=PARTS | EXPRESSIONS)
@pytest.mark.parametrize("n_points", [5, 60])
def test_calling_a_covariance_gives_its_matrix(covariance, rng, n_points):
    a, b = rng.normal(size=(2, n_points, 3)), rng.normal(size=(40, 3))
    assert_close(covariance(a), [matrix(covariance, own) for own in a])
    assert_close(covariance(a, b), [matrix(covariance, own, b) for own in a])


def test_a_periodic_covariance_in_two_dimensions_is_positive_definite(rng):
    assert np.linalg.eigvalsh(gp.Periodic(0.8)(rng.uniform(0, 5, (80, 2)))).min() > -1e-12


def test_a_period_keeps_its_phase_over_a_million_cycles_in_float32(where, rng):
    x = np.float32(rng.uniform(0, 1e5, 14))
    y, covariance = np.float32(np.sin(20 * x.astype(float))), gp.Periodic(period=np.pi / 10)
    found = gp.predict(x, y, x[::-1] + 1, covariance, noise=0.1, **where).mean
    assert_close(found, Oracle(x, y, covariance, 0.1).predict(x[::-1] + 1)[0], np.float32)


def test_variances_beyond_float32_cancel_in_a_product(where, rng):
    x, y, x_new = with_a_repeat_and_a_gap(rng, np.float32)
    usual = EXPRESSIONS["first"]
    extreme = usual.replace({"matern.variance": 1.3e60, "periodic.variance": 0.9e-60})
    found = gp.predict(x, y, x_new, extreme, noise=0.2, **where)
    assert_close(found, Oracle(x, y, usual, 0.2).predict(x_new), np.float32)


def test_changing_hyperparameters_compiles_nothing(cupy, rng, monkeypatch):
    data, first = with_a_repeat_and_a_gap(rng, np.float64), EXPRESSIONS["first"]
    gp.predict(*data, first, device="cuda")
    monkeypatch.setattr(cupy, "RawModule", None)
    batch = first.replace({"rbf.variance": [1, 2], "periodic.period": [1, 2, 3]})
    assert_close(gp.predict(*data, batch, device="cuda"), gp.predict(*data, batch, device="cpu"))


def test_names_numbers_and_batches():
    covariance = np.float64(2) * gp.RBF([[1], [2]]) + gp.RBF(3, columns=1) * (gp.White() + 1)
    assert list(covariance.hyperparameters) == [
        *("constant1.variance", "rbf1.variance", "rbf1.lengthscale", "rbf2.variance"),
        *("rbf2.lengthscale", "white.variance", "constant2.variance"),
    ]
    assert covariance.batch_shape == (2,)
    assert repr(pickle.loads(pickle.dumps(covariance))[1]) == (
        "Constant(variance=2) * RBF(lengthscale=2, variance=1) + RBF(lengthscale=3, variance=1, "
        "columns=(1,)) * (White(variance=1) + Constant(variance=1))"
    )


@pytest.mark.parametrize("name", ["lengthscale", "variance", "period"])
@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
def test_bad_hyperparameters(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}"):
        gp.Periodic(**{name: value})


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: gp.Matern(nu=2), ValueError, "nu is 2"),
        (lambda: gp.RBF(columns=[0, 0]), ValueError, "none twice"),
        (lambda: gp.RBF(columns=[-1]), ValueError, "A column is -1"),
        (lambda: gp.RBF(columns=[True, False]), TypeError, "must be an integer"),
        (lambda: gp.RBF([1, 2], columns=0)(np.eye(2)), ValueError, "it is for 1 columns"),
        (lambda: gp.RBF().replace({"period": 1}), ValueError, "'variance' or 'lengthscale'"),
        (lambda: gp.RBF(1, [1, 2]) + gp.White([1, 2, 3]), ValueError, "do not broadcast"),
        (lambda: gp.RBF() + "white", TypeError, "unsupported operand"),
        (lambda: gp.predict([0], [0], [0], gp.RBF), TypeError, r"such as gp.RBF\(\)"),
    ],
)
def test_bad_covariances(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("function", [gp.log_marginal_likelihood, gp.condition, gp.fit])
def test_a_subclass_with_a_formula_of_its_own_is_refused(function):
    class Doubled(gp.RBF):
        def __call__(self, a, b=None):
            return 2 * super().__call__(a, b)

    for covariance in (Doubled(), gp.Linear() + 2 * Doubled()):
        with pytest.raises(TypeError, match="Doubled overrides __call__"):
            function([0, 1], [0, 1], covariance, device="cpu")
