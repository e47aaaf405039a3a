import mpmath
import numpy as np
import pytest

import gpustats
from gpustats import NumericalError, NumericalWarning, kalman, smc
from gpustats._statespace import passes, plans
from tests.kalman import problems
from tests.kalman.problems import NAMES, case, gappy, linear, systems

# The states, the channels, and whether the noise is correlated and the transition sparse.
SIZES = [
    pytest.param(4, 1, False, False, marks=pytest.mark.quick),
    (2, 3, True, False),
    (3, 6, False, False),
    (9, 2, False, True),
    (21, 1, False, False),
    (33, 1, False, True),
]


def assert_close(found, expected, tolerance=1e-9):
    """Relative to the largest finite entry, with NaN and infinities in the same places."""
    expected = np.asarray(expected, float)
    scale = abs(expected[np.isfinite(expected)]).max(initial=1e-300)
    assert np.shape(found) == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize(("size", "n_channels", "correlated", "sparse"), SIZES)
def test_random_models_agree_with_the_joint_gaussian(
    device, rng, size, n_channels, correlated, sparse
):
    model, y = linear(rng, size, n_channels, correlated, sparse), gappy(rng, 3, 9, n_channels)
    filtered = kalman.filter(y, model, covariance=True, device=device)
    smoothed = kalman.smooth(y, model, device=device)
    for i, steps in enumerate([systems(model, 9)] * 3):
        value, mean, spread = problems.conditioned(steps, y[i])
        assert_close([filtered.log_likelihood[i], smoothed.log_likelihood[i]], [value] * 2)
        assert_close(smoothed.mean[i].ravel(), mean)
        assert_close(smoothed.variance[i].ravel(), spread.diagonal())
        _, mean, spread = problems.conditioned(steps[:5], y[i, :5])
        assert_close(filtered.mean[i, 4], mean[-size:])
        assert_close(filtered.covariance[i, 4], spread[-size:, -size:])


@pytest.mark.parametrize(("size", "n_channels", "correlated", "sparse"), SIZES[:5])
def test_the_gradient_by_every_field_is_that_of_the_joint_gaussian(
    device, rng, size, n_channels, correlated, sparse
):
    model, y = linear(rng, size, n_channels, correlated, sparse), gappy(rng, 7, n_channels)
    value, gradient = kalman.log_likelihood_and_gradient(y, model, device=device)
    assert_close(value, problems.conditioned(systems(model, 7), y)[0])
    assert gradient.keys() == model._fields().keys()
    for name, field in model._fields().items():
        change = rng.normal(size=field.shape)
        change = 1e-5 * (change + change.T if "covariance" in name else change)
        up, down = (
            problems.conditioned(systems(model._replace(**{name: field + own}), 7), y)[0]
            for own in (change, -change)
        )
        assert (gradient[name] * change).sum() == pytest.approx((up - down) / 2, rel=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_diffuse_and_stationary_starts_are_exact(device, rng, name):
    y, model, options = case(name, rng)
    exact = problems.in_high_precision(systems(model, len(y), **options), y)
    filtered = kalman.filter(y, model, **options, device=device)
    smoothed = kalman.smooth(y, model, **options, device=device)
    assert_close(kalman.log_likelihood(y, model, **options, device=device), exact.value)
    assert_close(filtered.innovations, exact.innovations)
    for found, (mean, variance) in ((filtered, exact.filtered), (smoothed, exact.smoothed)):
        assert_close(found.log_likelihood, exact.value)
        assert_close(found.variance, variance)
        assert_close(found.mean, mean)
        assert (found.variance >= 0).all()


@pytest.mark.parametrize("name", ["rotation", "regression", "arma", "sarima", "structural"])
def test_statsmodels_agrees(rng, name):
    y, model, options = case(name, rng, 60)
    theirs = problems.by_statsmodels(systems(model, len(y), **options), y)
    ours = kalman.smooth(y, model, **options, device="cpu")
    counts = slice(None) if name == "arma" else theirs.forecasts_error_diffuse_cov[0, 0] < 1e-10
    assert_close(ours.log_likelihood, theirs.llf_obs[counts].sum(), 1e-8)
    assert_close(ours.mean, theirs.smoothed_state.T, 1e-7)


@pytest.mark.parametrize(
    "name", [pytest.param("stationary", marks=pytest.mark.quick), "varying", *NAMES[2:]]
)
def test_the_gradient_by_parameters_is_that_of_differences(device, rng, name):
    y, model, options = case(name, rng)
    value, gradient = kalman.log_likelihood_and_gradient(y, model, **options, device=device)
    assert_close(value, kalman.log_likelihood(y, model, **options, device="cpu"))
    for parameter, own in model.parameters.items():
        change = 1e-6 * rng.normal(size=np.shape(own))
        pair = model.replace(**{parameter: [own + change, own - change]})
        up, down = kalman.log_likelihood(y, pair, **options, device="cpu")
        expected = pytest.approx((up - down) / 2, rel=1e-5, abs=1e-13)
        assert (gradient[parameter] * change).sum() == expected


@pytest.mark.parametrize("initial", [1e6, 1e12, 1e15, 1e16])
def test_any_initial_variance_is_right(device, rng, initial):
    model = kalman.LinearGaussian(
        [[1, 0.1], [0, 1]], np.diag([1e-8, 1e-6]), [[1, 0]], 1e-6, [0, 0], initial * np.eye(2)
    )
    y = 5 + 0.2 * np.arange(40)[:, None] + 1e-3 * rng.normal(size=(40, 1))
    exact = problems.in_high_precision(systems(model, 40), y)
    for call, (mean, variance) in (
        (smc.kalman_filter, exact.filtered),
        (kalman.smooth, exact.smoothed),
    ):
        found = call(y, model, device=device)
        assert found.log_likelihood == pytest.approx(exact.value, abs=1e-8)
        np.testing.assert_allclose(found.variance, variance, rtol=1e-9)
        assert (abs(found.mean - mean) < 1e-8 * variance**0.5).all()


def test_a_wide_state_that_is_first_seen_late_stays_right(device, rng):
    """Two sensors see the first state throughout. The third, for the second state, starts late."""
    loading, noise = [[1, 0], [1, 0], [0.5, 1]], 1e-4 * np.eye(3)
    spread = 1e15 * np.array([[1, 0.5], [0.5, 1]])
    model = kalman.LinearGaussian(np.eye(2), 1e-5 * np.eye(2), loading, noise, [0, 0], spread)
    y = 3 + 0.01 * rng.normal(size=(30, 3))
    y[:20, 2] = np.nan
    exact, found = (
        problems.in_high_precision(systems(model, 30), y),
        kalman.smooth(y, model, device=device),
    )
    assert found.log_likelihood == pytest.approx(exact.value, abs=1e-8)
    np.testing.assert_allclose(found.variance, exact.smoothed[1], rtol=1e-9)


def test_a_correlated_start_of_very_unequal_variances_stays_right(device, rng):
    model, y, deviations = linear(rng, 4, 2), rng.normal(size=(12, 2)), np.array([1, 1e4, 10, 1e8])
    spread = np.outer(deviations, deviations) * model.initial_covariance
    model, y[:4] = (
        model._replace(process_covariance=np.zeros((4, 4)), initial_covariance=spread),
        np.nan,
    )
    exact, found = (
        problems.in_high_precision(systems(model, 12), y),
        kalman.smooth(y, model, device=device),
    )
    np.testing.assert_allclose(found.variance, exact.smoothed[1], rtol=1e-9)


def test_a_fixed_slope_is_known_as_well_at_the_start_of_a_long_series(device, rng):
    n, model = 30_000, kalman.structural(slope=True).replace(level=0, slope=0)
    found = kalman.smooth(rng.normal(size=n), model, device=device)
    np.testing.assert_allclose(found.variance[:, 1], 12 / (n**3 - n), rtol=1e-8)


def test_diffuse_coefficients_of_raw_years_are_those_of_least_squares(device, rng):
    _, model, _ = case("regression", rng)
    x = np.c_[np.ones(48), 2000 + np.arange(48) / 12, 1e-9 * (np.arange(48) > 30)]
    y = x @ [-4000, 2, 3e9] + rng.normal(size=48)
    found = kalman.smooth(y, model, covariates={"x": x}, device=device)
    with mpmath.workdps(60):
        exact = mpmath.matrix(x.tolist())
        inverse = (exact.T * exact) ** -1
        mean = np.array(inverse * exact.T * mpmath.matrix(y.tolist()), float).ravel()
    np.testing.assert_allclose(found.mean[[0, -1]], [mean] * 2, rtol=1e-8)
    np.testing.assert_allclose(
        found.variance[0], [0.5 * float(inverse[i, i]) for i in range(3)], 1e-8
    )


@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_units_change_nothing(device, rng, unit):
    y, model, _ = case("sarima", rng)
    plain = kalman.smooth(y, model, device="cpu")
    found = kalman.smooth(unit * y, model.replace(variance=unit**2), device=device)
    n_counted = np.isfinite(kalman.filter(y, model, device="cpu").innovations).sum()
    assert_close(found.log_likelihood + n_counted * np.log(unit), plain.log_likelihood)
    assert_close(found.mean / unit, plain.mean)


def test_a_start_that_the_data_leave_unknown_has_infinite_variance(device):
    model = kalman.structural(slope=True)
    found = kalman.smooth([np.nan, 3.0, np.nan], model, device=device)
    assert found.log_likelihood == 0 and found.mean[1, 0] == pytest.approx(3)
    assert np.isinf(found.variance).tolist() == [[True, True], [False, True], [True, True]]
    assert found.variance[1, 0] == pytest.approx(1)
    assert np.isinf(kalman.forecast([3.0], model, 2, device=device).variance).all()


@pytest.mark.parametrize("name", ["varying", "arma", "sarima"])
def test_forecasts_are_the_moments_of_missing_steps(device, rng, name):
    y, model, options = case(name, rng)
    y[24:], steps = np.nan, systems(model, 30, **options)
    past, future = (cut_options(options, own) for own in (slice(24), slice(24, 30)))
    future = {f"{key}_new": value for key, value in future.items()}
    mean, variance = kalman.forecast(y[:24], model, 6, **past, **future, device=device)
    filtered = kalman.filter(y, model, covariance=True, **options, device="cpu")
    for h, (own, state, spread) in enumerate(
        zip(steps[24:], filtered.mean[24:], filtered.covariance[24:], strict=True)
    ):
        assert_close(mean[h], own.z @ state + own.d)
        assert_close(variance[h], (own.z @ spread @ own.z.T + own.r).diagonal())


def cut_options(options, span):
    return {
        key: {n: v[span] for n, v in own.items()} if key == "covariates" else own[span]
        for key, own in options.items()
    }


@pytest.mark.parametrize(("name", "split"), [("varying", 0), ("sarima", 3), ("sarima", 20)])
def test_going_on_from_a_filter_equals_one_pass(device, rng, name, split):
    y, model, options = case(name, rng)
    whole = kalman.smooth(y, model, **options, device="cpu")
    first = kalman.filter(y[:split], model, **cut_options(options, slice(split)), device=device)
    later = cut_options(options, slice(split, None)) | {"after": first, "device": device}
    rest = kalman.smooth(y[split:], model, **later)
    assert_close(first.log_likelihood + rest.log_likelihood, whole.log_likelihood)
    assert_close(rest.mean, whole.mean[split:])
    assert_close(rest.variance, whole.variance[split:])


@pytest.mark.parametrize("name", ["varying", "sarima"])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_ragged_batch_equals_each_series_alone(device, rng, small_pieces, name, in_pieces):
    lengths = np.array([25, 0, 14, 1, 31, 18, 22])
    y, model, options = case(name, rng, lengths.sum())
    scaled = "shock" if name == "varying" else "variance"
    models = model.replace(**{scaled: rng.uniform(0.5, 2, len(lengths))})
    alone, edges = [], np.r_[0, lengths.cumsum()]
    for i, span in enumerate(map(slice, edges, edges[1:])):
        own = y[span], models[i]
        given = cut_options(options, span) | {"device": "cpu"}
        gradient = kalman.log_likelihood_and_gradient(*own, **given).gradient[scaled]
        alone.append((kalman.filter(*own, **given), kalman.smooth(*own, **given), gradient))
    if in_pieces:
        small_pieces(25_000, members=2**28)
    options |= {"lengths": lengths, "device": device}
    for k, call in enumerate((kalman.filter, kalman.smooth)):
        found = call(y, models, **options)
        assert_close(found.log_likelihood, [own[k].log_likelihood for own in alone])
        assert_close(found.mean, np.concatenate([own[k].mean for own in alone]))
        assert_close(found.variance, np.concatenate([own[k].variance for own in alone]))
    found = kalman.log_likelihood_and_gradient(y, models, **options)
    assert_close(found.gradient[scaled], [own[2] for own in alone])


@pytest.fixture
def cuts(monkeypatch):
    """Series of a few hundred steps are cut in both ways. It lists the ways that passes try."""
    found, make = [], passes.plan_for

    def recorded(call, layout, runs, cut, *options):
        found.append(cut.name)
        return make(call, layout, runs, cut, *options)

    monkeypatch.setattr(plans, "_OVERLAP", 48)
    monkeypatch.setattr(plans, "_LEAST_SEGMENTS", 2)
    monkeypatch.setattr(plans, "_MOST_JOINED_ON_A_CPU", 0)
    monkeypatch.setattr("gpustats._statespace._cuda.STEPS_A_JOIN", 1)
    monkeypatch.setattr(passes, "plan_for", recorded)
    return found


def _memorable(p):
    return kalman.System([[1, p.x], [0, p.memory]], [p.shock, 1], np.eye(2), 0.3, diffuse=[0])


@pytest.mark.parametrize(
    ("tried", "shock", "unseen"),
    [
        pytest.param(["OVERLAPPING"], 1, 0, marks=pytest.mark.quick),
        pytest.param(["OVERLAPPING", "JOINED"], 0, 0, marks=pytest.mark.quick),
        (["OVERLAPPING", "JOINED", "WHOLE"], 0, 200),
    ],
)
def test_long_series_in_segments_equal_one_pass(cupy, device, rng, request, tried, shock, unseen):
    """A level without shocks never forgets, and one that is long unseen stays diffuse."""
    model, y = (
        kalman.Model(_memorable, {"memory": 0.5, "shock": shock}, covariates="x"),
        gappy(rng, 900, 2),
    )
    y[:unseen, 0] = np.nan
    options = {"covariates": {"x": (shock + 1e-3) * rng.random(900)}, "lengths": [500, 3, 397]}
    calls = kalman.filter, kalman.smooth, kalman.log_likelihood_and_gradient
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "_LEAST_SEGMENTS", 10**9)
        expected = [call(y, model, **options, device="cpu") for call in calls]
    cuts = request.getfixturevalue("cuts")
    found = [call(y, model.replace(), **options, device=device) for call in calls]
    assert cuts == tried * 3
    for ours, theirs in zip(found[:2], expected, strict=False):
        for name in ("log_likelihood", "mean", "variance"):
            assert_close(getattr(ours, name), getattr(theirs, name), 1e-10)
    assert_close(found[0].state, expected[0].state, 1e-10)
    for name, slopes in expected[2].gradient.items():
        assert_close(found[2].gradient[name], slopes)


@pytest.mark.parametrize(
    ("ma", "tried"), [(-0.4, ["OVERLAPPING"]), (-0.999, ["OVERLAPPING", "JOINED"])]
)
def test_series_without_noise_are_cut_too(cupy, device, rng, request, ma, tried):
    model, y = kalman.arima((1, 1, 1)).replace(ar=[0.3], ma=[ma]), 100 + rng.normal(size=400)
    expected, cuts = (
        kalman.log_likelihood_and_gradient(y, model, device="cpu"),
        request.getfixturevalue("cuts"),
    )
    found = kalman.log_likelihood_and_gradient(y, model.replace(), device=device)
    assert cuts == tried
    assert_close(found.value, expected.value)
    assert_close(np.hstack([*found.gradient.values()]), np.hstack([*expected.gradient.values()]))


def test_a_fixed_season_far_from_zero_is_joined_after_an_earlier_filter(cupy, device, rng, request):
    model = kalman.structural(slope=True, season=6).replace(slope=0, season=0)
    y = 1e4 + gappy(rng, 400, 1)
    whole, first = kalman.smooth(y, model, device="cpu"), kalman.filter(y[:3], model, device="cpu")
    cuts = request.getfixturevalue("cuts")
    request.getfixturevalue("monkeypatch").setattr(
        "gpustats._statespace._cuda.busy_tasks", lambda _: 99
    )
    rest = kalman.smooth(y[3:], model, after=first, device=device)
    assert cuts == ["OVERLAPPING", "JOINED"]
    assert_close(rest.log_likelihood, whole.log_likelihood)
    assert_close(rest.mean[:, 1:], whole.mean[3:, 1:])
    assert_close(rest.variance, whole.variance[3:])


@pytest.mark.parametrize("name", ["varying", "sarima"])
def test_checkpoints_change_nothing(cupy, rng, monkeypatch, name):
    y, model, options = case(name, rng, 45)
    calls = kalman.smooth, kalman.log_likelihood_and_gradient
    smoothed, (_, gradient) = (call(y, model, **options, device="cuda") for call in calls)
    monkeypatch.setattr(gpustats._runtime.memory, "PIECE_BYTES", 60_000)
    found = [call(y, model, **options, device="cuda") for call in calls]
    assert np.array_equal(found[0].variance, smoothed.variance)
    assert all(np.array_equal(found[1].gradient[key], own) for key, own in gradient.items())


def test_an_explosive_model_stays_symmetric(device, rng):
    model = linear(rng, 9, 2, correlated=False)
    model, y = model._replace(transition_matrix=1.3 * model.transition_matrix), gappy(rng, 300, 2)
    expected = problems.by_statsmodels(systems(model, 300), y).llf_obs.sum()
    assert_close(kalman.log_likelihood(y, model, device=device), expected, 1e-8)


@pytest.mark.parametrize("name", ["noisy", "noiseless"])
def test_draws_have_the_moments_of_the_joint_gaussian(device, rng, name):
    if name == "noisy":
        y, model, options = gappy(rng, 5, 2), linear(rng, 2, 2), {}
    else:
        y, model, options = case("arma", rng, 5)
    _, mean, spread = problems.conditioned(systems(model, 5, **options), y)
    draws = kalman.sample_states(y, model, 4000, **options, rng=1, device=device).reshape(4000, -1)
    deviations = np.sqrt(abs(spread.diagonal())) + 1e-7
    assert (abs(draws.mean(axis=0) - mean) < 0.07 * deviations).all()
    assert (abs(np.cov(draws.T) - spread) < 0.1 * np.outer(deviations, deviations)).all()


def test_draws_depend_on_neither_their_number_nor_the_pieces(rng, monkeypatch):
    y, model, options = case("varying", rng, 40)
    options |= {"lengths": [25, 0, 15], "rng": 3, "device": "cpu"}
    whole = kalman.sample_states(y, model, 3, **options)
    monkeypatch.setattr(kalman.sampling, "_ROWS_AT_ONCE", 1)
    assert_close(kalman.sample_states(y, model, 2, **options), whole[:2])
    monkeypatch.undo()
    draws = kalman.sample_states(y, model, 2000, **options)
    del options["rng"]
    smoothed = kalman.smooth(y, model, **options)
    np.testing.assert_allclose(draws.var(axis=0), smoothed.variance, rtol=0.15)


def test_draws_that_rounding_would_swamp_are_refused():
    with pytest.raises(NumericalError, match="explosive"):
        kalman.sample_states(np.zeros(400), kalman.LinearGaussian(1.2, 1, 1, 1, 0, 1), device="cpu")


def test_an_observation_without_variance_fails_alone(device):
    noise = np.multiply.outer([1, 0], np.eye(2))
    model = kalman.LinearGaussian(np.eye(2), np.eye(2), [[0.3, 0.7]] * 2, noise, [0, 0], np.eye(2))
    with pytest.warns(NumericalWarning, match="failed for member 1.*no variance"):
        found = kalman.filter(np.ones((4, 2)), model, device=device)
    assert np.isfinite(found.mean[0]).all() and np.isnan(found.mean[1]).all()
    with pytest.raises(ValueError, match=r"observation_covariance\[1\] is not positive definite"):
        smc.filter(np.ones((4, 2)), model, device=device)


def test_only_a_diffuse_start_keeps_an_observation_from_counting(device):
    found = kalman.log_likelihood([0.0], kalman.LinearGaussian(1, 1, 1, 1, 0, 1e200), device=device)
    assert found == pytest.approx(-np.log(2 * np.pi * 1e200) / 2)
    with pytest.raises(NumericalError, match="overflowed"):
        kalman.log_likelihood([0.0, 1], kalman.structural().replace(noise=1e100), device=device)


def test_a_unit_root_has_no_stationary_start(device):
    model = kalman.Model(lambda p: kalman.System(p.memory, 1, 1, 1), {"memory": [0.999999, 1, -2]})
    with pytest.warns(NumericalWarning, match="members 1, 2.*unit circle"):
        found = kalman.log_likelihood([0.0], model, device=device)
    assert found[0] == pytest.approx(-np.log(2 * np.pi * (1 + 1 / (1 - 0.999999**2))) / 2, 1e-9)


def test_infinite_data_is_named(device):
    with pytest.raises(ValueError, match=r"y\[1, 2, 0\] is inf"):
        kalman.smooth([[[0], [1], [2]], [[0], [1], [np.inf]]], kalman.structural(), device=device)
