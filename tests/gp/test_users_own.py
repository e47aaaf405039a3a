"""A covariance of the user's. test_covariances.py runs three of them through every kernel."""

import numpy as np
import pytest
import scipy.optimize

import gpustats
from gpustats import gp
from tests.accuracy import assert_close, assert_log_close
from tests.fitting.data import r_data
from tests.gp.problems import Damped, Oracle, Wendland, random_data


class Brownian(gp.Covariance):
    start: float

    def correlation(self, a, b):
        return np.sum(np.minimum(a, b) - self.start)


def test_time_stamps_keep_their_digits_in_float32(where, rng):
    t = 1.7e9 + np.sort(rng.uniform(1, 30, 15))
    y, options = rng.normal(size=15).cumsum(), {"noise": 0.1, "dtype": np.float32, **where}
    matrix = np.minimum.outer(t, t) - 1.7e9 + 0.1 * np.eye(15)
    posterior = gp.condition(t, y, Brownian(1.7e9), **options)
    expected = -0.5 * (y @ np.linalg.solve(matrix, y) + np.linalg.slogdet(2 * np.pi * matrix)[1])
    assert_log_close(posterior.log_marginal_likelihood, expected, np.float32, 15)
    # Past the data the mean stays put, and the variance grows by 1 in a unit of time.
    assert_close(np.ravel(posterior.predict_gradient([1.7e9 + 40])), [0, 1], np.float32)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_a_default_fit_finds_the_maximum_in_any_units(real_device, unit):
    times, accel = r_data("MASS", "mcycle", ["times", "accel"]).T
    fit = gp.fit(unit * times, accel / unit, Wendland(), device=real_device)

    def loss(logs):
        covariance = Wendland(np.exp(logs[0]), variance=np.exp(logs[1]))
        matrix = covariance(times) + np.exp(logs[2]) * np.eye(len(times))
        away = accel - logs[3]
        return (away @ np.linalg.solve(matrix, away) + np.linalg.slogdet(2 * np.pi * matrix)[1]) / 2

    best = scipy.optimize.minimize(loss, [3, 7, 6, 0])
    assert fit.converged
    assert fit.log_marginal_likelihood - len(times) * np.log(unit) == pytest.approx(
        -best.fun, abs=1e-3
    )
    assert fit.covariance.lengthscale / unit == pytest.approx(np.exp(best.x[0]), rel=0.01)


def test_a_period_starts_from_the_periodogram(real_device):
    years, sunspots = r_data("datasets", "sunspot.year", ["time", "value"]).T
    fit = gp.fit(365.25 * years, sunspots, Damped() + gp.RBF(), device=real_device)
    assert fit.converged and 10 < fit.covariance.hyperparameters["damped.period"] / 365.25 < 11.5


def test_a_subclass_of_ours_may_change_the_formula(device, rng):
    class Wider(gp.RBF):
        def correlation(self, a, b):
            return super().correlation(a / 2, b / 2)

    x, y, x_new = random_data(rng, (), 9, 3, 2, offset=0)
    found = gp.predict(x, y, x_new, Wider([1, 2], 3), noise=0.1, device=device)
    assert_close(found, Oracle(x, y, gp.RBF([2, 4], 3), 0.1).predict(x_new))


def test_names_batches_and_saving(tmp_path):
    covariance = Damped([[2], [3]], quality=5, columns=1) + Wendland()
    assert list(covariance.hyperparameters)[:3] == [
        "damped.variance",
        "damped.period",
        "damped.quality",
    ]
    assert repr(covariance[1].left) == "Damped(period=3, quality=5, variance=1, columns=(1,))"
    gpustats.save(path := tmp_path / "prior.npz", covariance)
    assert_close(gpustats.load(path, classes=[Damped, Wendland])(np.eye(2)), covariance(np.eye(2)))
    with pytest.raises(ValueError, match=r"classes=\[Wendland\]"):
        gpustats.load(path, classes=[Damped])
    with pytest.raises(ValueError, match="holds a Wendland with the fields"):
        gpustats.load(path, classes=[Damped, type("Wendland", (Damped,), {})])


@pytest.mark.parametrize(
    ("correlation", "error", "message"),
    [
        (lambda self, a, b: np.exp(-abs(a - b)), ValueError, "gave a vector.*np.sum"),
        (lambda self, a, b: None, ValueError, "gave None"),
        (lambda self, a, b: np.exp(-np.sum(a - b)), ValueError, "points are swapped"),
        (lambda self, a, b: 1 if a[0] == b[0] else 0, TypeError, r"(?s)a\[0\] == b\[0\].*np.where"),
        (lambda self, a, b: self.variance * (a @ b), TypeError, "multiplied by the variance"),
        (gp.Covariance.correlation, NotImplementedError, "Own defines no correlation"),
    ],
)
def test_mistakes(correlation, error, message):
    own = type("Own", (gp.Covariance,), {"correlation": correlation})
    with pytest.raises(error, match=message):
        gp.log_marginal_likelihood(np.eye(2), [0, 1], own(), device="cpu")


def test_a_hyperparameter_cannot_take_the_name_of_the_noise():
    with pytest.raises(TypeError, match="named 'noise'"):

        class Noisy(gp.Covariance):
            noise: float = 1.0


def test_a_length_scale_is_not_taken_for_a_constant():
    with pytest.raises(TypeError, match="lengthscale: float"):

        class Bare(gp.Covariance):
            lengthscale = 1.0
