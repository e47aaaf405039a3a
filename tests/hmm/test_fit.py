import numpy as np
import pytest

from gpustats import ConvergenceWarning, NumericalError, NumericalWarning, hmm, pack
from gpustats._runtime.progress import Progress
from tests.accuracy import assert_close, assert_log_close
from tests.hmm.problems import KINDS, STICKY, TYPES, left_to_right, random_model, random_rows
from tests.interruption import fit_so_far

FITTED = [kind for kind in KINDS if kind != "precomputed"]


def parameters(model):
    emission = [getattr(model.emission, name) for name in model.emission._NAMES]
    return [model.initial, model.transition, *emission]


def assert_same_model(found, expected, dtype=np.float64):
    for pair in zip(parameters(found), parameters(expected), strict=True):
        assert_close(*pair, dtype)


def distinct_states(kind, n_states=3):
    """In order of their first means."""
    levels, ones = np.arange(n_states)[:, None] * [1, -1], np.ones((n_states, 2))
    shares = 0.1 / n_states + 0.9 * np.eye(n_states)
    *mixed, kind = kind.split()
    if kind in TYPES:
        forms = ones, [np.eye(2) + 0.5] * n_states, np.eye(2) + 0.5, ones[:, 0]
        if mixed:
            covariances = np.ones((n_states, 2, 2)) if kind == "diag" else forms[1]
            emission = hmm.Mixture(ones / 2, 30 * levels[:, None] + [[0], [6]], covariances, kind)
        else:
            emission = hmm.Gaussian(4 * levels, forms[TYPES.index(kind)], kind)
    elif kind == "poisson":
        emission = hmm.Poisson(1 + 6 * abs(levels) ** 2)
    else:
        emission = hmm.Categorical(shares) if kind == "categorical" else hmm.Multinomial(shares)
    return hmm.Model(np.full(n_states, 1 / n_states), shares, emission)


@pytest.mark.parametrize("kind", FITTED)
def test_float32_steps_follow_float64_far_from_zero(device, rng, kind):
    model = random_model(rng, 3, kind, offset=3000)
    rows, lengths = random_rows(rng, model, 150, np.float32, 0.05), [90, 0, 1, 59]
    expected = hmm.em_step(rows, model, lengths=lengths, dtype=float, device="cpu")
    found = hmm.em_step(rows, model, lengths=lengths, device=device)
    assert_same_model(found.model, expected.model, np.float32)
    assert_log_close(found.log_likelihood, expected.log_likelihood, np.float32)


@pytest.mark.parametrize("kind", [*KINDS, "mixture full", "mixture spherical"])
def test_em_with_gaps_climbs_to_where_the_gradient_vanishes(rng, kind):
    truth = random_model(rng, 2, kind, n_dims=2)
    rows = random_rows(rng, truth, 300, gaps=0.1)
    fit = hmm.fit(rows, 2, init=truth, tol=0, max_iter=25, device="cpu", lengths=[10] * 30)
    assert (np.diff(fit.history) > -1e-9).all()
    assert_log_close(
        fit.log_likelihood,
        hmm.log_likelihood(rows, fit.model, lengths=[10] * 30, device="cpu").sum(),
    )
    before, after = (
        hmm.log_likelihood_and_gradient(rows, model, lengths=[10] * 30, device="cpu").gradient
        for model in (truth, fit.model)
    )
    size = lambda gradient: max(abs(values).max() for values in gradient.values())  # noqa: E731
    assert size(after) < 0.3 * size(before)


@pytest.mark.parametrize("kind", FITTED)
def test_starts_from_the_data_find_the_truth_in_order(kind):
    truth = distinct_states(kind)
    rows = hmm.simulate(truth, 100, size=30, n_trials=9 if kind == "multinomial" else None, rng=0)[
        0
    ]
    options = {"covariance_type": kind.split()[-1]} if kind.endswith(tuple(TYPES)) else {}
    fit = hmm.fit(rows, 3, emission=type(truth.emission), n_init=2, rng=0, device="cpu", **options)
    assert fit.converged and fit.batch_shape == ()
    assert fit.log_likelihood > hmm.log_likelihood(rows, truth, device="cpu").sum()
    assert (np.diff(fit.model.emission._first_means()) >= 0).all()
    np.testing.assert_allclose(fit.model.transition, truth.transition, atol=0.03)
    np.testing.assert_allclose(
        fit.model.emission._first_means(), np.sort(truth.emission._first_means()), atol=0.6
    )


def test_a_model_for_each_sequence_is_each_fitted_alone(device, small_pieces):
    truth = distinct_states("diag", 2)
    sequences = [hmm.simulate(truth, n, rng=n).observations for n in (150, 90, 200)]
    rows, lengths = pack(sequences)
    alone = [hmm.fit(own, 2, init=truth, tol=1e-9, device="cpu") for own in sequences]
    small_pieces(10**4, members=200)
    fits = hmm.fit(rows, 2, lengths=lengths, init=truth, shared=False, tol=1e-9, device=device)
    assert len(set(fits.n_iter)) > 1
    for found, expected in zip(fits, alone, strict=True):
        assert_same_model(found.model, expected.model)
        assert found.n_iter == expected.n_iter and found.stop_reason == "converged"
        assert_log_close(found.history[: 1 + found.n_iter], expected.history)
        assert np.isnan(found.history[1 + found.n_iter :]).all()


def test_restarts_keep_the_best_and_agree_on_both_back_ends(device, rng):
    symbols = hmm.simulate(random_model(rng, 3), 60, size=(2, 2), rng=0).observations
    options = {"emission": hmm.Categorical, "shared": False, "tol": 0, "max_iter": 3, "rng": 1}
    one, many = (
        hmm.fit(symbols, 3, n_init=1, device="cpu", **options),
        hmm.fit(symbols, 3, n_init=5, device=device, **options),
    )
    assert (many.log_likelihood >= one.log_likelihood - 1e-9).all()
    assert (many.log_likelihood > one.log_likelihood + 1e-3).any()
    assert_same_model(many.model, hmm.fit(symbols, 3, n_init=5, device="cpu", **options).model)


@pytest.mark.parametrize("kind", ["diag", "full"])
def test_returns_as_fractions_and_as_percent(kind):
    truth = hmm.Model(
        [0.5, 0.5], [[0.99, 0.01], [0.03, 0.97]], hmm.Gaussian([5e-4, -1e-3], [3e-5, 4e-4])
    )
    returns = hmm.simulate(truth, 3000, rng=0).observations
    small, large = (
        hmm.fit(scale * returns, 2, covariance_type=kind, rng=0, device="cpu") for scale in (1, 100)
    )
    emission = small.model.emission
    rescaled = hmm.Gaussian(100 * emission.means, 1e4 * emission.covariances, kind)
    assert_same_model(hmm.Model(small.model.initial, small.model.transition, rescaled), large.model)
    assert small.log_likelihood > hmm.log_likelihood(returns, truth, device="cpu")


def test_zeros_stay_zero_even_under_a_prior(device, rng):
    model = left_to_right(random_model(rng, 3))
    model = hmm.Model(
        model.initial,
        model.transition,
        hmm.Categorical([[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0, 0.5, 0.5]]),
    )
    symbols, prior = (
        hmm.simulate(model, 9, size=20, rng=0)[0],
        hmm.Prior(initial=1, transition=1, probabilities=1),
    )
    fitted = hmm.fit(symbols, 3, init=model, prior=prior, tol=0, max_iter=2, device=device).model
    for found, before in zip(parameters(fitted), parameters(model), strict=True):
        assert ((found == 0) == (before == 0)).all()


@pytest.mark.parametrize("name", ["initial", "transition", "weights", "means", "covariances"])
def test_fixed_parameters_stay_and_the_rest_still_climb(rng, name):
    model = random_model(rng, 2, "mixture full")
    fit = hmm.fit(
        1 + random_rows(rng, model, 200), 2, init=model, fixed=name, tol=0, max_iter=4, device="cpu"
    )
    names = ["initial", "transition", *model.emission._NAMES]
    kept = [
        np.array_equal(*pair) for pair in zip(parameters(fit.model), parameters(model), strict=True)
    ]
    assert kept == [own == name for own in names] and (np.diff(fit.history) > 0).all()


def test_variances_about_fixed_means_and_a_poisson_prior():
    model = hmm.Model([1], [[1]], hmm.Gaussian([1], [9]))
    assert_close(
        hmm.em_step([2, 4], model, fixed="means", device="cpu").model.emission.covariances, [[5]]
    )
    model, prior = hmm.Model([1], [[1]], hmm.Poisson([1])), hmm.Prior(events=4, exposure=3)
    assert_close(hmm.em_step([2, 4], model, prior=prior, device="cpu").model.emission.rates, [[2]])


def test_transitions_that_vary_are_held(device, rng):
    model = random_model(rng, 3, n_matrices=9)
    symbols = rng.integers(5, size=(6, 10))
    found, smoothed = (
        hmm.em_step(symbols, model, device=device).model,
        hmm.smooth(symbols, model, device="cpu")[0],
    )
    counts = np.einsum("bts,btv->sv", smoothed, np.eye(5)[symbols])
    assert_close(found.emission.probabilities, counts / counts.sum(axis=1, keepdims=True))
    assert (found.transition.matrices == model.transition.matrices).all()


@pytest.mark.parametrize("last", [0, 100])
def test_a_state_that_no_row_visits_or_only_the_last(device, dtype, regime, rng, last):
    model = hmm.Model([0.5, 0.5], STICKY, hmm.Gaussian([0, 100.5], [1, 1]))
    with pytest.warns(NumericalWarning, match=r"states \[1\] are visited by no row"):
        found = hmm.em_step(
            np.r_[rng.standard_normal(20), last].astype(dtype), model, device=device
        ).model
    assert_close(found.transition, [[1 - last / 2000, last / 2000], STICKY[1]], dtype)
    assert (found.emission.means[1], found.emission.covariances[1]) == (100.5, 1)


@pytest.mark.parametrize("kind", TYPES)
def test_the_variance_floor_holds(rng, kind):
    rows = np.repeat([[0.0, 0], [3, 4], [0, 0], [3, 4]], 10, axis=0)
    with pytest.warns(NumericalWarning, match=r"states \[0, 1\] have a variance on the floor"):
        fit = hmm.fit(rows, 2, covariance_type=kind, variance_floor=1e-3, rng=0, device="cpu")
    floors = 1e-3 * rows.var(axis=0)
    expected = {"diag": [floors] * 2, "spherical": [floors.mean()] * 2, "tied": np.diag(floors)}
    assert_close(fit.model.emission.covariances, expected.get(kind, [np.diag(floors)] * 2))
    assert fit.collapsed.all()
    with pytest.raises(NumericalError, match="singular"):
        hmm.fit(rows, 2, covariance_type=kind, variance_floor=0, n_init=1, rng=0, device="cpu")


def test_a_member_with_an_impossible_sequence_fails_alone(device, regime):
    model = hmm.Model([0.5, 0.5], STICKY, hmm.Categorical([[0.5, 0.5, 0], [0.1, 0.9, 0]]))
    symbols = [[0, 1, 1, 0, 1], [0, 1, 2, 1, 1]]
    with pytest.warns(NumericalWarning, match="EM failed for member 1"):
        fit = hmm.fit(symbols, 2, init=model, shared=False, tol=0, max_iter=2, device=device)
    assert fit.model.failed.tolist() == [False, True] and fit.stop_reason.tolist() == [
        "max_iter",
        "failed",
    ]
    for function in (
        hmm.log_likelihood,
        lambda *a, **k: hmm.em_step(*a, **k)[1],
        lambda *a, **k: hmm.viterbi(*a, **k)[1],
    ):
        assert np.isnan(function(symbols, fit.model, device=device)).tolist() == [False, True]


def test_a_fit_that_runs_out_or_is_interrupted(rng, monkeypatch):
    model, symbols = random_model(rng, 3), rng.integers(5, size=50)
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 iterations"):
        expected = hmm.fit(symbols, 3, init=model, max_iter=2, device="cpu")

    def interrupt(bar, steps):
        bar._done += steps
        if bar._done == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", interrupt)
    found = fit_so_far(hmm.fit, symbols, 3, init=model, device="cpu")
    assert (found.stop_reason, found.n_iter, found.log_likelihood) == (
        "interrupted",
        2,
        expected.log_likelihood,
    )
    assert_same_model(found.model, expected.model)


def test_bic_finds_the_number_of_states():
    rows = hmm.simulate(distinct_states("poisson"), 50, size=20, rng=0).observations
    fits = [
        hmm.fit(rows, n, emission=hmm.Poisson, tol=1e-4, rng=0, device="cpu") for n in (1, 2, 3, 4)
    ]
    assert np.argmin([hmm.bic(rows, fit.model, device="cpu") for fit in fits]) == 2


def test_symbols_are_counted_past_a_marker():
    fit = hmm.fit(np.uint8([0, 2, 255, 2]), 1, emission=hmm.Categorical, missing=255, device="cpu")
    assert_close(fit.model.emission.probabilities, [[1 / 3, 0, 2 / 3]])


def test_an_empty_batch_of_fits(device):
    assert hmm.fit(
        np.zeros((0, 5, 1)), 2, shared=False, device=device
    ).model.emission.means.shape == (0, 2, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"emission": "gaussian"}, "pass one of the classes"),
        ({"emission": hmm.Poisson, "covariance_type": "full"}, "does not apply to Poisson"),
        ({"covariance_type": "round"}, "covariance_type is 'round'"),
        ({"fixed": "rates"}, "fixed is 'rates'"),
        ({"prior": hmm.Prior(transition=np.ones((3, 3)))}, r"prior.transition has shape \(3, 3\)"),
        ({"init": distinct_states("poisson")}, "n_states is 2, but that of init is 3"),
        ({"init": distinct_states("diag", 2), "n_init": 2}, "would be the same"),
        ({"emission": hmm.Poisson}, r"observations\[1, 0\] is -1"),
        ({"emission": hmm.Categorical}, r"observations\[1\] is -1"),
    ],
)
def test_bad_fits_are_named(device, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hmm.fit([0, -1, 2, 3.0], 2, device=device, **options)


@pytest.mark.parametrize("emission", [hmm.Gaussian, hmm.Mixture, hmm.Poisson, hmm.Categorical])
def test_infinite_data_is_refused_before_it_spoils_a_start(emission):
    with pytest.raises(ValueError, match=r"observations\[1.* is inf"):
        hmm.fit([0, np.inf, 2, 3], 2, emission=emission, device="cpu")


def test_states_far_from_the_others_keep_their_own_variances():
    rows = hmm.simulate(distinct_states("diag", 2), 600, rng=0).observations
    rows[300:] += 1e4
    fit = hmm.fit(rows, 4, n_init=4, rng=0, device="cpu")
    np.testing.assert_allclose(fit.model.emission.covariances, 1, atol=0.4)


@pytest.mark.parametrize(
    ("observations", "options", "message"),
    [
        ([[0, np.nan], [1, np.nan]], {}, "Channel 1 of observations is missing throughout;"),
        (
            [[9, 9], [9, 9]],
            {"emission": hmm.Categorical, "missing": 9, "shared": False},
            "observations is missing throughout",
        ),
        ([[0], [1], [0]], {"emission": hmm.Categorical}, "sequences of one symbol each"),
        ([0, 1e200], {}, "too large to square"),
    ],
)
def test_data_that_cannot_be_learnt_from(observations, options, message):
    with pytest.raises(ValueError, match=message):
        hmm.fit(observations, 2, device="cpu", **options)


@pytest.mark.parametrize(
    ("observations", "options"),
    [
        ([0, 1, 1, 0], {"lengths": [4, 0]}),
        ([[0, 1, 1, 0], [9, 9, 9, 9]], {"missing": 9}),
    ],
)
def test_a_sequence_with_no_symbols_fails_alone(device, observations, options):
    with pytest.warns(NumericalWarning, match="member 1, whose results are NaN"):
        fit = hmm.fit(
            observations, 1, emission=hmm.Categorical, shared=False, device=device, **options
        )
    np.testing.assert_allclose(fit.log_likelihood, [4 * np.log(0.5), np.nan])


def test_a_channel_that_the_start_does_not_see_is_still_fitted(rng):
    rows = rng.standard_normal((20_000, 2))
    rows[2:, 1] = np.nan
    assert np.isfinite(hmm.fit(rows, 1, tol=1e-3, rng=0, device="cpu").log_likelihood)
