"""Filtering and simulating the user's models, and the ready-made ones."""

import numpy as np
import pytest
from scipy import stats

from gpustats import NumericalError, NumericalWarning, smc
from gpustats.smc import _diagnosis
from tests.accuracy import assert_close, assert_log_close
from tests.smc.problems import (
    IN_A_BLOCK,
    IN_TILES,
    LEVEL,
    assert_same_result,
    assert_unbiased,
    dry,
    exact_level,
    exact_sir,
    gappy_observations,
    level_model,
    random_model,
)

either_path = pytest.mark.parametrize("n_particles", [IN_A_BLOCK, IN_TILES])
DRIVEN = {"memory": 0.7, "push": 2, "trend": -0.1, "origin": 1, "spread": 0.5, "noise": 0.6}
SERIES, RAIN = np.array([1.5, 0.2, np.nan, 2.4, 1]), np.array([0.3, -0.5, 0, 1, 0])


def written_out(linear):
    def draw(rng, mean, covariance):
        return rng.multivariate_normal(mean, covariance)

    return smc.Model(
        lambda rng, p: draw(rng, linear.initial_mean, linear.initial_covariance),
        lambda x, rng, p, t: draw(rng, linear.transition_matrix @ x, linear.process_covariance),
        lambda x, p, t: smc.MultivariateNormal(
            linear.observation_matrix @ x, linear.observation_covariance
        ),
    )


def test_a_tiny_state_fills_the_largest_block(cupy, rng):
    linear, series = random_model(rng, 1, 1), gappy_observations(rng, (2,), 1)
    options = {"n_particles": 8000, "ess_threshold": 0.9, "rng": 1}
    assert_same_result(*(smc.filter(series, linear, device=d, **options) for d in ("cuda", "cpu")))


def test_a_linear_model_written_out_filters_as_the_built_in_does(device, rng):
    linear, series = random_model(rng, 4, 3), gappy_observations(rng, (2,), 3)
    linear = smc.LinearGaussian(**linear._fields() | {"process_covariance": np.eye(4) + 0.5})
    options = {"n_particles": IN_A_BLOCK, "ess_threshold": 0.9, "rng": 1}
    found = smc.filter(series, written_out(linear), device=device, **options)
    assert_same_result(found, smc.filter(series, linear, device="cpu", **options))
    drawn = smc.simulate(written_out(linear), 5, size=3, rng=1, device="cpu")
    assert_close(
        smc.simulate(linear, 5, size=3, rng=1, device=device).observations, drawn.observations
    )


@pytest.mark.long
@pytest.mark.parametrize("guided", [False, True])
def test_the_likelihood_with_covariates_time_and_a_gap(device, dtype, guided):
    model, options = level_model(guided).replace(**DRIVEN), {"dtype": dtype, "device": device}
    batch = np.tile(SERIES[:, None], (200, 1, 1))
    found = smc.filter(batch, model, n_particles=300, covariates={"rain": RAIN}, rng=0, **options)
    assert_unbiased(found.log_likelihood, exact_level(SERIES, RAIN, model)[0])
    assert (found.log_likelihood.std() < 0.04) == guided


@either_path
def test_the_back_ends_agree_in_float64(cupy, rng, n_particles):
    model = LEVEL.replace(**DRIVEN | {"push": [[1], [2]]})
    options = {"n_particles": n_particles, "covariates": {"rain": rng.random((3, 5))}, "rng": 2}
    found, expected = (smc.filter(SERIES, model, device=d, **options) for d in ("cuda", "cpu"))
    assert found.batch_shape == (2, 3)
    assert_same_result(found, expected)


def test_steps_make_the_draws_of_the_filter(device):
    model, options = LEVEL.replace(**DRIVEN), {"rng": 8, "device": device}
    cloud, increments = (smc.initial_particles(model, 300, **options), np.zeros(300)), []
    for t, (y, rain) in enumerate(zip(SERIES, RAIN, strict=True)):
        *cloud, increment = smc.step(*cloud, y, model, t=t, covariates={"rain": rain}, **options)
        increments.append(increment)
    whole = smc.filter(SERIES, model, n_particles=300, covariates={"rain": RAIN}, **options)
    assert_log_close(whole.step_log_likelihood, increments)
    assert_close(whole.particles, cloud[0])


def test_many_steps_of_few_particles(cupy, rng):
    """The CPU draws and prepares several steps at once."""
    series, options = rng.standard_normal(600), {"n_particles": 40, "rng": 0, "check": False}
    model, options["covariates"] = LEVEL.replace(**DRIVEN | {"trend": 1e-3}), {"rain": series / 3}
    assert_same_result(*(smc.filter(series, model, device=d, **options) for d in ("cuda", "cpu")))


def test_a_state_too_large_for_registers(cupy, rng):
    """Lorenz's model of 1996, seen at every fifth site."""

    def transition(x, rng, p, t):
        for _ in range(2):
            x = x + 0.01 * ((np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + p.forcing)
        return x + rng.normal(0, 0.1, size=20)

    model = smc.Model(
        lambda rng, p: rng.normal(size=20),
        transition,
        lambda x, p, t: smc.Normal(x[::5], 2),
        {"forcing": 8},
    )
    series, options = gappy_observations(rng, (2,), 4), {"n_particles": 600, "rng": 0}
    assert_same_result(*(smc.filter(series, model, device=d, **options) for d in ("cuda", "cpu")))


def test_simulated_series_have_the_models_likelihood(device, dtype):
    model = LEVEL.replace(**DRIVEN)
    drawn = smc.simulate(
        model, 5, size=4000, covariates={"rain": RAIN}, rng=0, dtype=dtype, device=device
    )
    noise = drawn.observations[..., 0] - drawn["level"].states
    assert stats.kstest(noise.ravel() / 0.6, "norm").pvalue > 1e-3
    _, mean, variance = exact_level(np.array([*[np.nan] * 4, 0]), RAIN, model.replace(noise=1e9))
    assert (
        stats.kstest((drawn["level"].states[:, -1] - mean[-1]) / variance[-1] ** 0.5, "norm").pvalue
        > 1e-3
    )
    assert drawn.states.dtype == dtype and drawn[7].states.shape == (5, 1)


def test_a_filter_does_not_share_the_draws_of_a_simulation_with_its_seed():
    drawn = smc.simulate(LEVEL, 1, covariates=dry(1), rng=0, device="cpu")
    found = smc.filter([0], LEVEL, covariates=dry(1), keep="all", rng=0, device="cpu")
    assert drawn.states[0, 0] not in found.past_particles


OUTBREAK = [4, 9, np.nan, 14, 8]


@pytest.fixture(scope="module")
def outbreak_likelihood():
    return exact_sir(OUTBREAK, 30, beta=2, gamma=0.5, first_infected=2)


@pytest.mark.long
@pytest.mark.parametrize("method", ["systematic", "stratified", "multinomial", "residual"])
@pytest.mark.parametrize("threshold", [0, 0.5, 1])
def test_the_epidemic_is_unbiased(device, outbreak_likelihood, method, threshold):
    options = {"n_particles": 128, "ess_threshold": threshold, "resampling": method, "rng": 0}
    model = smc.sir(30, initially_infected=[2] * 200)
    found = smc.filter(OUTBREAK, model, dtype=np.float32, device=device, **options)
    assert_unbiased(found.log_likelihood, outbreak_likelihood, within=0.012)


@either_path
def test_large_counts_stay_exact_in_float32(device, n_particles):
    """So few infections are a share that float32 cannot subtract from 1."""
    population = 8_000_000_001
    model = smc.sir(population, gamma=0, initially_infected=3)
    options = {"n_particles": n_particles, "dtype": np.float32, "rng": 0, "device": device}
    with pytest.warns(NumericalWarning, match="counts' variances are unreliable"):
        first = smc.filter([15], model, **options)
        found = smc.filter([80], model, after=first, keep="all", **options)
    assert (found.particles.sum(axis=-1) == population).all()
    assert (found.past_particles.sum(axis=-1) == population).all()
    assert found["infected"].mean == pytest.approx([78], rel=0.1)


def test_the_back_ends_spread_an_epidemic_alike(cupy):
    options = {"n_particles": 64, "rng": 3}
    model = smc.sir(5000, initially_infected=[20, 30])
    assert_same_result(
        *(smc.filter([90, 300, 900], model, device=d, **options) for d in ("cuda", "cpu"))
    )


@pytest.mark.long
def test_stochastic_volatility_against_a_grid(device):
    returns, grid = np.array([0.3, -2.1, 1.4, 0.05, -0.7]), np.linspace(-8, 6, 700)
    chances = stats.norm(-1, 0.5 / np.sqrt(1 - 0.8**2)).pdf(grid) * (grid[1] - grid[0])
    moves = stats.norm(-1 + 0.8 * (grid[:, None] + 1), 0.5).pdf(grid) * (grid[1] - grid[0])
    for value in returns:
        chances = chances @ moves * stats.norm(0, np.exp(grid / 2)).pdf(value)
    model = smc.stochastic_volatility([-1] * 200, 0.8, 0.5)
    found = smc.filter(returns.astype(np.float32), model, n_particles=500, rng=0, device=device)
    assert_unbiased(found.log_likelihood, np.log(chances.sum()))


@pytest.mark.parametrize("moving", [False, True])
def test_bearings_either_side_of_pi(device, moving):
    """The target is due west, where a half turn puts it due east."""
    options = {"n_particles": 500, "rng": 0, "dtype": np.float32, "device": device}
    model = smc.bearings_only([-10, 0, 0, 0], [1, 0.1, 0, 0], moving_observer=moving)
    if moving:
        options["covariates"] = {"observer_x": [-20, -20], "observer_y": [0, 0]}
    bearings = np.array([0.004, -0.004]) + (not moving) * np.array([-np.pi, np.pi])
    found = smc.filter(bearings, model, **options)
    errors = stats.multivariate_normal(cov=0.01**2 * (np.eye(2) + 1))
    assert found.log_likelihood == pytest.approx(errors.logpdf([0.004, -0.004]), abs=0.1)
    assert abs(found["y"].mean[-1]) < 0.02


SEEN_ROUGHLY = smc.Model(
    lambda rng, p: (p.origin + p.spread * rng.normal(),),
    lambda x, rng, p, t: (x[0] + p.process * rng.normal(),),
    lambda x, p, t: smc.Uniform(x[0] - 1, x[0] + np.where((t == 2) & (x[0] > 0.5), p.reach, 1)),
    {"origin": 0, "spread": 0, "process": 1, "reach": 1},
)


def test_an_impossible_observation(device, dtype):
    series = np.array([[0, 100, 0], [0, 1, 0]], dtype)[..., None]
    with pytest.warns(NumericalWarning, match="log-likelihood is -inf from step 1 for member 0"):
        found = smc.filter(series, SEEN_ROUGHLY, quantiles=[0.5], rng=0, device=device)
    assert found.log_likelihood[0] == -np.inf and np.isfinite(found.log_likelihood[1])
    assert np.isnan(found.quantiles[..., 0, 0]).tolist() == [[False, True, True], [False] * 3]


@either_path
def test_nan_weights_fail_one_member_and_are_explained(device, n_particles):
    model = SEEN_ROUGHLY.replace(origin=7, process=0, reach=[1, -2])
    story = (
        r"step 2 for member 1, .* from \(7\) to \(7\), where its weight .* process=0, reach=-2\."
    )
    with pytest.warns(NumericalWarning, match=story):
        found = smc.filter([7] * 4, model, n_particles=n_particles, device=device)
    assert np.isnan(found.log_likelihood).tolist() == [False, True]
    with pytest.raises(NumericalError, match="NaN at step 2"):
        smc.filter([7] * 4, model[1], n_particles=n_particles, device=device)


@either_path
def test_the_particle_that_is_named_is_a_guilty_one(device, n_particles):
    model = SEEN_ROUGHLY.replace(origin=0.4, spread=0.05, process=0, reach=-2)
    with pytest.raises(NumericalError, match=r"to \(0\.5\d+\), where"):
        smc.filter([0.4] * 3, model, n_particles=n_particles, rng=0, device=device)


def test_whole_tiles_may_have_no_weight(device):
    options = {"n_particles": IN_TILES, "covariates": dry(1), "rng": 0, "device": device}
    start = smc.filter([np.nan], LEVEL, **options)
    start.log_weights[:] = np.where(np.arange(IN_TILES) < IN_TILES - 500, -np.inf, -np.log(500))
    found = smc.filter([np.nan], LEVEL.replace(process=0), after=start, **options)
    assert_close(found.mean[0], start.particles[-500:].mean(axis=0))
    assert_close(found.variance[0], start.particles[-500:].var(axis=0))
    assert np.isin(found.particles, start.particles[-500:]).all()


def test_a_state_that_becomes_nan_is_named(device):
    with pytest.raises(
        NumericalError, match=r"from \(susceptible=49, infected=1\) to \(susceptible=nan"
    ):
        smc.filter([2], smc.sir(50, beta=-1), n_particles=64, device=device)


def test_a_filter_meets_no_particles_but_its_own(device):
    """A block has room for more than one, and most of those would be NaN."""
    model = smc.Model(
        lambda rng, p: 0.5,
        lambda x, rng, p, t: np.sqrt(rng.normal()),
        lambda x, p, t: smc.Normal(x),
    )
    options = {"n_particles": 1, "rng": 0, "check": False}
    found = smc.filter(np.zeros((40, 1, 1)), model, device=device, **options).log_likelihood
    assert 10 < np.isnan(found).sum() < 30


@either_path
def test_noise_that_float32_rounds_away_is_said_aloud(device, n_particles):
    levels = np.float32([1e2, 1e6])
    model = LEVEL.replace(origin=levels, spread=1, process=0.01)
    options = {"n_particles": n_particles, "covariates": dry(1), "device": device}
    with pytest.warns(NumericalWarning, match="step 0 for member 1 .* estimates .* dtype=float64"):
        smc.filter(levels[:, None, None], model, **options)
    smc.filter(levels[:, None, None], model, dtype=float, **options)


@pytest.mark.parametrize("lengths", [None, [3, 3]])
def test_rounding_is_found_at_its_step_beside_a_filter_that_collapsed(device, monkeypatch, lengths):
    monkeypatch.setattr(_diagnosis, "_IN_CACHE", 4)
    model = smc.Model(
        lambda rng, p: (0.0, 0.0, 0.0),
        lambda x, rng, p, t: (1e9, rng.normal(x[1] + p.leap * (t == 2), 0.1), rng.normal(0, 1e-9)),
        lambda x, p, t: smc.Normal(x[2], 1e-9),
        {"leap": [0, 1e6]},
    )
    y = np.zeros((2, 3, 1), np.float32)
    y[0, 1] = 1e-3
    options = {"lengths": lengths, "n_particles": 100, "rng": 0, "device": device}
    with pytest.warns(NumericalWarning) as caught:
        smc.filter(y.ravel() if lengths else y, model, **options)
    collapse, rounding = (str(own.message) for own in caught)
    assert "collapsed at step 1 for member 0:" in collapse
    assert rounding.startswith("From step 2 for member 1 the state is so large")


def test_three_particles_far_from_zero_in_float32(device):
    model = LEVEL.replace(process=0)
    start = smc.filter(np.float32([np.nan]), model, n_particles=3, covariates=dry(1), device=device)
    start.particles[:, 0] = 1e4 + np.array([-1, 0, 1])
    found = smc.filter(np.float32([np.nan]), model, after=start, covariates=dry(1), device=device)
    assert_close(found.variance, [[2 / 3]], np.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"covariates": None}, r"needs covariates=\{'rain'"),
        ({"covariates": dry(3)}, r"covariates\['rain'\] has shape \(3,\)"),
        ({"covariates": {"rain": [0, np.nan]}}, r"covariates\['rain'\]\[1\] is nan"),
        ({"model": SEEN_ROUGHLY}, "takes no covariates"),
        ({"observations": [0, np.inf]}, r"observations\[1, 0\] is inf"),
    ],
)
def test_bad_data(device, change, message):
    given = {"observations": [0, 1], "model": LEVEL, "covariates": dry(2), "n_particles": 300}
    with pytest.raises(ValueError, match=message):
        smc.filter(**given | change, device=device)


@pytest.mark.gpu
@pytest.mark.long
def test_a_filter_of_two_to_the_26_particles():
    series, options = np.float32(SERIES), {"covariates": {"rain": RAIN}, "rng": 0, "keep": "none"}
    model = LEVEL.replace(**DRIVEN)
    exact, mean, variance = exact_level(SERIES, RAIN, model)
    for method in "systematic", "residual":
        found = smc.filter(
            series, model, n_particles=2**26, resampling=method, quantiles=[0.5], **options
        )
        assert found.log_likelihood == pytest.approx(exact, abs=2e-3)
        moments = found.mean[-1, 0], found.quantiles[-1, 0, 0], found.variance[-1, 0]
        assert moments == pytest.approx((mean[-1], mean[-1], variance[-1]), abs=1e-3)
