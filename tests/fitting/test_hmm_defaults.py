"""What default options find. A best known value is the highest of 768 starts."""

import numpy as np
import pytest

from gpustats import NumericalWarning, hmm, pack
from tests.fitting.data import federal_funds, r_data
from tests.hmm.problems import TYPES, random_model

STICKY = [[0.97, 0.03], [0.03, 0.97]]


@pytest.fixture
def drop_ins(real_device, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", real_device)


def regimes(deviations, n_rows, seed):
    truth = hmm.Model([0.5, 0.5], STICKY, hmm.Gaussian([0, 0], np.square(deviations)))
    return hmm.simulate(truth, n_rows, rng=seed).observations, truth


def test_regimes_that_differ_only_in_variance(real_device):
    each = [regimes([1, 5], 600, seed) for seed in range(12)]
    rows, truth = np.array([rows for rows, _ in each]), each[0][1]
    fits = hmm.fit(rows, 2, shared=False, rng=0, device=real_device)
    assert (fits.log_likelihood >= hmm.log_likelihood(rows, truth, device="cpu")).all()


def test_symbols_that_alternate(real_device):
    options = {"emission": hmm.Categorical, "rng": 0, "device": real_device}
    assert hmm.fit(np.arange(200) % 2, 2, **options).log_likelihood == pytest.approx(0, abs=1e-6)
    long = r_data("MASS", "geyser", "duration") >= 3
    assert hmm.fit(long, 2, **options).log_likelihood == pytest.approx(-126.708, abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_federal_funds_rate(real_device, seed):
    fit = hmm.fit(federal_funds(), 3, rng=seed, device=real_device)
    assert fit.converged and fit.log_likelihood == pytest.approx(-410.104, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_mixtures_in_the_states_of_old_faithful(real_device, seed):
    x = r_data("datasets", "faithful", ["eruptions", "waiting"])
    fit = hmm.fit(x, 2, emission=hmm.Mixture, rng=seed, device=real_device)
    assert fit.log_likelihood == pytest.approx(-1077.3, abs=0.05)


def test_the_drop_in_finds_it_too(drop_ins):
    x = federal_funds()[:, None]
    fitted = hmm.GaussianHMM(3, random_state=0).fit(x)
    assert fitted.monitor_.converged and fitted.score(x) == pytest.approx(-410.104, abs=1e-3)


@pytest.mark.parametrize("params", ["mc", "tmc"])
@pytest.mark.parametrize(("n_sequences", "length"), [(1, 100), (150, 30)])
def test_given_transitions_get_their_states_in_their_order(
    drop_ins, rng, params, n_sequences, length
):
    x = rng.normal(np.tile(np.repeat([8, 0, 4], length), n_sequences))[:, None]
    fitted = hmm.GaussianHMM(3, init_params="mc", params=params, random_state=0)
    fitted.startprob_ = np.array([1.0, 0, 0])
    fitted.transmat_ = np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])
    fitted.fit(x, [3 * length] * n_sequences)
    assert fitted.means_.ravel() == pytest.approx([8, 0, 4], abs=0.4)
    assert not np.tril(fitted.transmat_, -1).any() and not fitted.transmat_[0, 2]
    assert ("t" in params) == (fitted.transmat_[0, 0] != 0.9)


@pytest.mark.parametrize("glitch", [1e7, 1e30])
@pytest.mark.parametrize("kind", ["diag", "full"])
def test_a_glitch_does_not_set_the_floor(real_device, rng, kind, glitch):
    x = rng.normal(np.repeat([0, 4], 1000))
    x[700] = glitch
    with pytest.warns(NumericalWarning, match=r"states \[2\] have a variance on the floor"):
        fit = hmm.fit(x, 3, covariance_type=kind, rng=0, device=real_device)
    assert fit.model.emission.covariances[:2].ravel() == pytest.approx([1, 1], rel=0.15)


@pytest.mark.parametrize("level", [0, 7e-9])
@pytest.mark.parametrize("kind", ["diag", "full", "tied"])
def test_a_constant_column_leaves_the_others_alone(real_device, dtype, rng, kind, level):
    x = np.c_[rng.normal(np.repeat([0, 4, 0], 100)), rng.normal(size=300), np.full(300, level)]
    options = {"covariance_type": kind, "rng": 0, "device": real_device}
    with pytest.warns(NumericalWarning, match="on the floor"):
        fit = hmm.fit(x.astype(dtype), 2, **options)
    alone = hmm.fit(x[:, :2], 2, **options).model.emission.means
    assert fit.converged and fit.model.emission.means[:, :2] == pytest.approx(alone, abs=1e-3)


def test_the_drop_in_has_no_units_but_min_covar_is_a_floor(drop_ins):
    x = regimes([1e-5, 4e-4], 2000, 0)[0]
    fitted = hmm.GaussianHMM(2, random_state=0).fit(x)
    assert np.sort(np.sqrt(fitted.covars_.ravel())) == pytest.approx([1e-5, 4e-4], rel=0.1)
    for options in ({}, {"tol": 1e-2, "n_iter": 5}, {"covariance_type": "full"}):
        floored = hmm.GaussianHMM(2, min_covar=1, random_state=0, **options).fit(x[:200])
        assert floored.covars_.min() >= 1 - 1e-12


@pytest.mark.filterwarnings("ignore:The model is degenerate")
@pytest.mark.parametrize(
    "kind", ["categorical", "poisson", "multinomial", *TYPES, "mixture full", "mixture tied"]
)
def test_converged_means_that_plain_em_gains_no_more(real_device, rng, kind):
    truth = random_model(rng, 3, kind)
    trials = {"n_trials": 5} if kind == "multinomial" else {}
    rows = hmm.simulate(truth, 100, size=8, rng=0, **trials).observations
    fit = hmm.fit(rows, 3, init=truth, device=real_device)
    further = hmm.fit(rows, 3, init=fit.model, tol=0, max_iter=150, device=real_device)
    assert fit.converged and further.log_likelihood - fit.log_likelihood < 1e-3


def test_fixed_parameters_stay_and_a_prior_reaches_its_mode(real_device, rng):
    truth = random_model(rng, 3, "diag")
    rows = hmm.simulate(truth, 400, rng=0).observations
    options = {
        "fixed": ["covariances", "initial"],
        "prior": hmm.Prior(transition=3),
        "device": real_device,
    }
    fit = hmm.fit(rows, 3, init=truth, **options)
    plain = hmm.fit(rows, 3, init=truth, tol=0, max_iter=300, **options)
    assert (fit.model.emission.covariances == truth.emission.covariances).all()
    assert fit.converged and fit.model.transition == pytest.approx(plain.model.transition, abs=1e-4)


def test_the_order_of_a_few_short_sequences_does_not_decide_the_race(rng, small_races):
    each = [rng.normal(size=n) for n in (20, 30, 30, 30)]
    packed = [pack(own) for own in (each, each[::-1], each[1:] + each[:1])]
    fits = [hmm.fit(x, 3, lengths=lengths, rng=0, device="cpu") for x, lengths in packed]
    assert np.ptp([fit.log_likelihood for fit in fits]) < 1e-6


def test_twin_states_are_not_convergence(device, rng):
    x = rng.normal(np.repeat([0, 5, 0, 5], 40))
    twins = hmm.Model([0.5, 0.5], STICKY, hmm.Gaussian([x.mean()] * 2, [x.var()] * 2))
    means = hmm.fit(x, 2, init=twins, device=device).model.emission.means
    assert np.sort(means.ravel()) == pytest.approx([0, 5], abs=0.4)


def test_a_probability_that_has_all_but_vanished_grows_back(device, rng):
    x = rng.normal(np.repeat([0, 2, 0, 2], 40))
    starts = [hmm.Model([p, 1 - p], STICKY, hmm.Gaussian([0, 2], [1, 1])) for p in (0.5, 1e-200, 0)]
    even, faint, never = (hmm.fit(x, 2, init=start, device=device) for start in starts)
    assert faint.log_likelihood == pytest.approx(even.log_likelihood, abs=1e-4)
    assert never.model.initial[0] == 0 and never.log_likelihood < even.log_likelihood - 1


def test_a_symbol_that_the_races_sample_lacks_is_still_possible(real_device, rng):
    symbols = rng.binomial(1, np.repeat([0.1, 0.9] * 100, 150))
    symbols[[77, 29_990]] = 2, 3
    fit = hmm.fit(symbols, 2, emission=hmm.Categorical, rng=0, device=real_device)
    assert fit.converged and fit.model.emission.probabilities[:, 1] == pytest.approx(
        [0.1, 0.9], abs=0.02
    )


def test_a_bad_value_is_named_by_its_own_index_though_a_race_samples(device, rng):
    counts = rng.poisson(3, 20_000)
    counts[12_345] = -1
    with pytest.raises(ValueError, match=r"observations\[12345"):
        hmm.fit(counts, 2, emission=hmm.Poisson, device=device)
