"""Input with two meanings, members that cannot be fitted, and sizes that no machine can hold."""

import numpy as np
import pytest

from gpustats import NumericalWarning, distributions, gp, hmm, mixture, normal, smc
from tests.tables.test_groups import CPU, same

COINS = hmm.Model([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], hmm.Categorical([[0.7, 0.3], [0.1, 0.9]]))
COLUMN = np.array([[0], [1], [1]])


@pytest.mark.parametrize(
    "function",
    [hmm.viterbi, hmm.smooth, hmm.filter, hmm.log_likelihood, hmm.em_step, hmm.bic, hmm.forecast],
)
def test_a_column_of_symbols_is_refused_with_both_spellings(function):
    with pytest.raises(ValueError, match=r"drop the last axis.*lengths=\[1\] \* 3"):
        function(COLUMN, COINS)


def test_a_column_stays_a_batch_under_a_batch_or_after_one():
    first = hmm.filter(COLUMN[:, 0], COINS, lengths=[1] * 3, **CPU)
    later = hmm.filter(COLUMN, COINS, after=first, **CPU)
    same(later.probabilities[:, 0], hmm.filter(COLUMN.repeat(2, 1), COINS, **CPU)[0][:, 1])
    models = hmm.Model(np.full((3, 2), 0.5), COINS.transition, COINS.emission)
    same(hmm.log_likelihood(COLUMN, models, **CPU), first.log_likelihood)


@pytest.mark.parametrize(("name", "remedy"), [("noise", "point_noise"), ("mean", "predictors")])
def test_a_value_for_each_point_is_not_a_batch_of_gps(name, remedy):
    x, values = np.arange(5.0), np.linspace(0.1, 0.5, 5)
    for function in (gp.log_marginal_likelihood, gp.condition, gp.fit):
        for ragged in ({}, {"by": [0, 0, 1, 1, 1]}):
            with pytest.raises(ValueError, match=rf"{remedy}.*{name}\[:, None\]"):
                function(x, np.sin(x), gp.RBF(), **{name: values}, **ragged)
    assert gp.log_marginal_likelihood(x, np.sin(x), gp.RBF(), **{name: values[:, None]}).size == 5


@pytest.mark.parametrize("n_states", [2, 40])
@pytest.mark.parametrize("cutting", ["whole", "segments", "slices"])
def test_each_packed_row_has_its_own_matrix(device, rng, request, n_states, cutting):
    if cutting == "segments":
        request.getfixturevalue("cut")()
    elif cutting == "slices" and device == "cuda":
        request.getfixturevalue("small_card")(1500 * n_states)
    key = rng.permutation(np.repeat([0, 1, 2], [9, 1, 14]))
    x, matrices = rng.normal(size=24), rng.dirichlet(np.ones(n_states), (24, n_states))

    def model(rows):
        emission = hmm.Gaussian(np.linspace(-1, 1, n_states), np.ones(n_states))
        return hmm.Model(np.full(n_states, 1 / n_states), hmm.TimeVarying(matrices[rows]), emission)

    whole, by = model(np.s_[:]), {"by": key, "device": device}
    smoothed, path = hmm.smooth(x, whole, **by)[0], hmm.viterbi(x, whole, **by).path
    ahead, stepped = hmm.forecast(x, whole, **by), hmm.em_step(x, whole, **by).model
    slopes, firsts = hmm.log_likelihood_and_gradient(x, whole, **by).gradient["transition"], []
    for i, rows in enumerate(key == np.arange(3)[:, None]):
        alone = x[rows], model(rows)
        same(smoothed[rows], hmm.smooth(*alone, **CPU)[0])
        same(path[rows], hmm.viterbi(*alone, **CPU).path)
        same(ahead[i], hmm.forecast(*alone, **CPU))
        same(slopes[rows], hmm.log_likelihood_and_gradient(*alone, **CPU).gradient["transition"])
        firsts.append(smoothed[rows][0])
    same(stepped.initial, np.mean(firsts, axis=0))
    same(stepped.transition.matrices, matrices)
    order = key.argsort(kind="stable")
    packed = hmm.smooth(x[order], model(order[:-1]), lengths=[9, 1, 14], device=device)
    same(packed[0], smoothed[order])


@pytest.fixture
def spoilt(rng):
    """Sound members, and between them one of one row, one of none, one all NaN, one half NaN."""
    lengths = np.array([40, 1, 0, 20, 20, 30])
    x = rng.normal(size=(lengths.sum(), 2)) + 8 * (np.arange(lengths.sum()) % 2)[:, None]
    x[41:61], x[61:81, 1] = np.nan, np.nan
    return x, lengths, np.r_[0:40, 81:111]


@pytest.mark.parametrize(
    "options", [{}, {"init": "kmeans", "tol": 1e-9}, {"init": "model"}], ids=str
)
def test_unusable_members_of_a_mixture_fail_alone(device, spoilt, small_races, options):
    x, lengths, sound = spoilt
    if options.get("init") == "model":
        options = {"init": mixture.Model([0.5, 0.5], [[0, 0], [8, 8]], [np.eye(2)] * 2)}
    with pytest.warns(NumericalWarning, match=r"too few rows.* members 1, 2, 3, 4, whose"):
        fits = mixture.fit(x, 2, lengths=lengths, rng=0, device=device, **options)
    assert fits.stop_reason.tolist() == ["converged", *["failed"] * 4, "converged"]
    expected = mixture.fit(x[sound], 2, lengths=[40, 30], rng=0, **CPU, **options)
    assert fits.log_likelihood[::5] == pytest.approx(expected.log_likelihood)
    assert np.isnan(fits.table["means[0, 0]"][1:5]).all()
    labels = mixture.predict(x, fits.model, lengths=lengths, device=device)
    assert np.flatnonzero(labels >= 0).tolist() == sound.tolist()
    scores = mixture.bic(x, fits.model, lengths=lengths, device=device)
    assert np.isfinite(scores).tolist() == fits.converged.tolist()


def test_a_short_member_selects_among_the_candidates_that_it_can_fit(spoilt):
    x, lengths, _ = spoilt
    with pytest.warns(NumericalWarning) as caught:
        found = mixture.select(x, [1, 2], covariance_type="diag", lengths=lengths, rng=0, **CPU)
    assert "members 2, 3, 4," in str(caught[0].message)
    assert found.winners["n_components"][[0, 1, 5]].tolist() == [2, 1, 2]


def test_unusable_members_of_an_hmm_fail_alone(device, spoilt, small_races):
    x, lengths, sound = spoilt
    with pytest.warns(NumericalWarning, match="fewer rows than states.* members 1, 2, 3, 4, whose"):
        fits = hmm.fit(x, 2, lengths=lengths, shared=False, rng=0, device=device)
    assert fits.model.failed.tolist() == [False, *[True] * 4, False]
    expected = hmm.fit(x[sound], 2, lengths=[40, 30], shared=False, rng=0, **CPU)
    assert fits.log_likelihood[::5] == pytest.approx(expected.log_likelihood)


def test_unusable_members_of_a_gp_fail_alone(device, spoilt):
    x, lengths, sound = spoilt
    t, y = np.arange(len(x)), x[:, 1] % 8 / 9 + np.sin(np.arange(len(x)) / 4)
    with pytest.warns(NumericalWarning, match="fewer than two values.* members 1, 2, 3, 4, whose"):
        fits = gp.fit(t, y, gp.Matern(), lengths=lengths, device=device)
    assert fits.stop_reason.tolist() == ["converged", *["failed"] * 4, "converged"]
    expected = gp.fit(t[sound], y[sound], gp.Matern(), lengths=[40, 30], **CPU)
    assert fits.log_marginal_likelihood[::5] == pytest.approx(expected.log_marginal_likelihood)
    assert np.isnan(fits.posterior.predict_mean([3.0])[:, 0]).tolist() == (~fits.converged).tolist()


def test_a_criterion_asks_how_many_parameters_made_a_table():
    model, table = hmm.Model(COINS.initial, COINS.transition, hmm.Precomputed()), np.zeros((5, 2))
    with pytest.raises(ValueError, match="n_emission_parameters"):
        hmm.bic(table, model)
    assert hmm.aic(table, model, n_emission_parameters=4, **CPU) == pytest.approx(2 * (3 + 4))


X, MANY = np.linspace(0, 1, 200), 10**12
VOLATILITY, BLOB = smc.stochastic_volatility(), mixture.Model([1], [0], [[[1]]])
HOPELESS = {
    "states": lambda: hmm.fit(X, 100_000),
    "drop-in states": lambda: hmm.GaussianHMM(100_000).fit(X[:, None]),
    "components": lambda: mixture.fit(X, 100_000),
    "Gaussians in a state": lambda: hmm.fit(X, 2, emission=hmm.Mixture, n_components=100_000),
    "candidates": lambda: mixture.select(X, range(1, MANY)),
    "mixture starts": lambda: mixture.fit(X, 2, n_init=10**9),
    "drop-in starts": lambda: mixture.GaussianMixture(2, n_init=10**9).fit(X[:, None]),
    "hmm starts": lambda: hmm.fit(X, 2, n_init=10**9),
    "gp starts": lambda: gp.fit(X, X, gp.RBF(), n_init=10**9),
    "gp restarts": lambda: gp.GaussianProcessRegressor(n_restarts_optimizer=10**9).fit(
        X[:, None], X
    ),
    "mixture draws": lambda: mixture.sample(BLOB, MANY),
    "normal draws": lambda: normal.sample(np.zeros(3), 0.0, n_samples=MANY),
    "gp draws": lambda: gp.condition(X, X, gp.RBF()).sample(X, MANY),
    "draws": lambda: distributions.Gamma(2, 1).sample(MANY),
    "hmm steps": lambda: hmm.simulate(COINS, MANY),
    "hmm sequences": lambda: hmm.simulate(COINS, 5, size=MANY),
    "forecast": lambda: hmm.forecast([0, 1], COINS, MANY),
    "paths": lambda: hmm.sample_paths([0, 1], COINS, MANY),
    "smc steps": lambda: smc.simulate(VOLATILITY, MANY),
    "particles": lambda: smc.filter(X, VOLATILITY, n_particles=MANY),
    "pmmh draws": lambda: smc.pmmh(X, VOLATILITY, {"mu": smc.Normal(0, 1)}, n_draws=MANY),
    "pmmh warm-up": lambda: smc.pmmh(X, VOLATILITY, {"mu": smc.Normal(0, 1)}, n_warmup=MANY),
    "if2 passes": lambda: smc.if2(X, VOLATILITY, {"mu": (-9, 9)}, max_iter=MANY),
}


@pytest.mark.parametrize("name", HOPELESS)
def test_a_hopeless_size_is_refused(name):
    with pytest.raises(
        (ValueError, MemoryError), match=r"must be|too few|needed|needs|at most|can have"
    ):
        HOPELESS[name]()
