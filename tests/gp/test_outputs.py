"""A fit gives each output units of its own, which all of the posterior's answers follow."""

import pickle

import numpy as np
import pytest

from gpustats import gp
from tests.accuracy import assert_close

SCALES, SHIFTS = np.array([1, 1000]), np.array([0, 5e4])


def curves(rng, *shape):
    x = rng.uniform(0, 10, (*shape, 1))
    return x, (np.sin(x + np.arange(2)) + 0.02 * rng.normal(size=(*shape, 2))) * SCALES + SHIFTS


def test_a_small_output_is_as_sure_as_when_alone(real_device, rng):
    x, y = curves(rng, 60)
    both, alone = (gp.fit(x, own, gp.RBF(), device=real_device).posterior for own in (y, y[:, 0]))
    deviations = np.sqrt(both.predict([5.0]).variance[0])
    assert deviations / SCALES == pytest.approx(
        [np.sqrt(alone.predict([5.0]).variance[0])] * 2, rel=0.3
    )


@pytest.mark.parametrize("gaps", [False, True])
def test_every_answer_is_that_of_the_outputs_own_prior(device, rng, gaps):
    (x, y), (later_x, later_y), new = (
        curves(rng, 2, 14),
        curves(rng, 2, 2),
        rng.uniform(0, 10, (3, 1)),
    )
    y[0, 3, 1] = np.nan if gaps else y[0, 3, 1]
    errors = 1e-4 * SCALES**2 * np.ones_like(y)
    fit = gp.fit(x, y, gp.RBF(), point_noise=errors, max_iter=3, tol=0, device=device)
    whole, total = pickle.loads(pickle.dumps(fit.posterior)), 0
    for j in range(2):
        offset, scale = whole.output_units[..., j].T
        covariance = fit.covariance.replace({"variance": fit.covariance.variance * scale**2})
        prior = {"noise": fit.noise * scale**2, "mean": offset + scale * fit.mean, "device": "cpu"}
        own = gp.condition(x, y[..., j], covariance, point_noise=errors[..., j], **prior)
        total += own.log_marginal_likelihood
        for ask in (
            lambda p: p.predict(new, include_noise=True),
            lambda p: p.predict(new, lengths_new=[1, 2]),
            lambda p: p.predict(np.stack([new, new + 1])[:, None]),
            lambda p: p[1].predict(new),
            lambda p: [p.predict_mean(new)],
            lambda p: p.predict_covariance(new, include_noise=True),
            lambda p: p.predict_gradient(new),
            lambda p: p.leave_one_out(include_noise=True),
        ):
            for found, expected in zip(ask(whole), ask(own), strict=True):
                np.testing.assert_allclose(found[..., j], expected, 1e-6)
        longer = whole.append(later_x, later_y).predict_mean(new)[..., j]
        np.testing.assert_allclose(
            longer, own.append(later_x, later_y[..., j]).predict_mean(new), 1e-6
        )
        mean, variance = own.predict(new)
        scores = (whole.sample(new, 200, rng=0)[..., j] - mean) / np.sqrt(variance)
        assert abs(scores.mean()) < 0.2 and scores.std() == pytest.approx(1, abs=0.15)
    for found in (fit, whole):
        assert_close(found.log_marginal_likelihood, total)


@pytest.mark.parametrize(
    "held", [{"noise": 0.1}, {"fixed": "variance"}, {"bounds": {"variance": (1, 9)}}]
)
def test_a_variance_in_the_users_units_keeps_one_prior_for_all(rng, held):
    x, y = curves(rng, 20)
    y = (y - SHIFTS) / SCALES
    fit = gp.fit(x, y, gp.RBF(), device="cpu", **held)
    again = gp.log_marginal_likelihood(x, y, fit.covariance, noise=fit.noise, mean=fit.mean)
    assert fit.posterior.output_units is None
    assert_close(fit.log_marginal_likelihood, again)
