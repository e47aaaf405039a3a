"""A general HMM's recursions, against every path, differences and the usual recursions."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from gpustats import distributions as dist
from gpustats import hmm
from tests.latent import problems
from tests.latent.problems import CASES, assert_same_model, chained, with_parameters


def matrices_of(model, own, length):
    """Those that lead into each step."""
    if "transition_predictors" in own:
        return model.transition.at(own["transition_predictors"])
    return np.broadcast_to(model.transition, (length, 3, 3))


@pytest.mark.parametrize("logistic", [True, False])
def test_inference_agrees_with_every_path(logistic, device, rng):
    model, x, own = chained("tracks", rng, 6, logistic)
    logs, moves = CASES["tracks"].oracle(x, own), np.log(matrices_of(model, own, 6))
    paths, steps = np.array([*itertools.product(range(3), repeat=6)]), np.arange(6)
    joint = np.log(model.initial)[paths[:, 0]] + logs[steps, paths].sum(axis=1)
    joint += moves[steps[1:], paths[:, :-1], paths[:, 1:]].sum(axis=1)
    marginals = np.einsum("p,pts->ts", special.softmax(joint), np.eye(3)[paths])
    own["device"] = device
    assert_allclose(hmm.log_likelihood(x, model, **own), special.logsumexp(joint))
    assert_allclose(hmm.smooth(x, model, **own).probabilities, marginals, 1e-9, 1e-300)
    filtered = hmm.filter(x, model, **own)
    assert_allclose(filtered.probabilities[-1], marginals[-1])
    assert_allclose(filtered.log_likelihood, special.logsumexp(joint))
    best = hmm.viterbi(x, model, **own)
    assert_array_equal(best.path, paths[joint.argmax()])
    assert_allclose(best.log_probability, joint.max())
    draws = hmm.sample_paths(x, model, 400, **own, rng=0)
    assert_allclose(np.eye(3)[draws].mean(axis=0), marginals, atol=0.1)
    future = {"future_predictors": np.array([[0.5], [-1.0]])} if logistic else {}
    first, second = (
        model.transition.at(future["future_predictors"]) if logistic else [model.transition] * 2
    )
    expected = [marginals[-1] @ first, marginals[-1] @ first @ second]
    assert_allclose(hmm.forecast(x, model, 2, **future, **own), expected)


@pytest.mark.parametrize("logistic", [True, False])
def test_ragged_sequences_of_many_segments(logistic, device, rng, small_pieces):
    lengths = np.array([1, 32, 0, 33, 200, 2, 64])
    model, x, own = chained("tracks", rng, lengths.sum(), logistic)
    matrices = np.roll(matrices_of(model, own, len(x)), -1, axis=0)
    usual = hmm.Model(model.initial, hmm.TimeVarying(matrices), hmm.Precomputed())
    logs = CASES["tracks"].oracle(x, own)
    expected, best = (
        f(logs, usual, lengths=lengths, device="cpu") for f in (hmm.smooth, hmm.viterbi)
    )
    if logistic:
        own["transition_predictors"][[0, 1, 33]] = np.nan  # Nothing leads into a first row.
    for _ in range(2):
        found = hmm.smooth(x, model, **own, lengths=lengths, device=device)
        assert_allclose(found.log_likelihood, expected.log_likelihood, 1e-11, 1e-11, False)
        assert_allclose(found.probabilities, expected.probabilities, 1e-9, 1e-14, False)
        assert_array_equal(
            hmm.viterbi(x, model, **own, lengths=lengths, device=device).path, best.path
        )
        small_pieces(8000)


@pytest.mark.parametrize("logistic", [True, False])
def test_a_filter_goes_on_from_an_earlier_one(logistic, device, rng):
    model, x, own = chained("poisson", rng, 20, logistic, size=(2,))
    whole, after, totals = hmm.filter(x, model, **own, device=device), None, 0
    for rows in np.s_[:7], np.s_[7:7], np.s_[7:]:
        after = hmm.filter(
            x[:, rows], model, **{k: v[:, rows] for k, v in own.items()}, after=after, device=device
        )
        totals += after.log_likelihood
    assert_allclose(after.probabilities, whole.probabilities[:, 7:])
    assert_allclose(totals, whole.log_likelihood)


def test_a_state_that_is_all_but_ruled_out_comes_back(device):
    """The second state absorbs, so only a path that stays in the first explains the last rows."""
    x = np.r_[np.zeros(40), np.full(5, 100.0), np.zeros(55)]
    gates = [1, 0], [[0.9, 0.1], [0, 1]]
    model = hmm.Model(*gates, dist.Normal([0, 100], 1))
    expected = 99 * np.log(0.9) + stats.norm.logpdf(x).sum()
    found = hmm.smooth(x, model, device=device)
    assert_allclose(found.log_likelihood, expected)
    assert_allclose(found.probabilities, [[1, 0]] * 100, atol=1e-10)
    slopes = hmm.log_likelihood_and_gradient(x, model, device=device).gradient
    assert_allclose(slopes["transition"][0], [9.9, -9.9])
    assert_allclose(slopes["loc"], [500, 0], atol=1e-7)


def test_an_impossible_sequence_fails_alone(device, rng):
    model, x, _ = chained("gamma", rng, 70, size=(3,))
    x[1, 40] = 0
    totals = hmm.log_likelihood(x, model, device=device)
    assert totals[1] == -np.inf and np.isfinite(totals[[0, 2]]).all()
    found = hmm.smooth(x, model, device=device).probabilities
    assert np.isnan(found[1]).all() and not np.isnan(found[[0, 2]]).any()
    weighted = hmm.statistics(x, model, sample_weight=[1, 0, 1], device=device)
    assert_allclose(weighted.sums, hmm.statistics(x[::2], model, device=device).sums)


@pytest.mark.parametrize("n_states", [1, 5, 18])
def test_any_number_of_states(n_states, device, rng):
    logits = np.stack([rng.normal(-2, 1, (n_states,) * 2), rng.normal(0, 0.3, (n_states,) * 2)])
    emission = hmm.Poisson(np.arange(1, n_states + 1)[:, None] * [1, 2])
    z = rng.normal(size=(330, 1))
    first = rng.dirichlet(np.ones(n_states))
    usual = hmm.Model(first, special.softmax(logits[0], axis=1), emission)
    x = hmm.simulate(usual, 330, rng=rng).observations
    expected = hmm.em_step(x, usual, device="cpu")
    found = hmm.em_step(x, usual, offset=0, device=device)
    assert_allclose(found.log_likelihood, expected.log_likelihood)
    assert_allclose(found.model.transition, expected.model.transition)
    assert_allclose(found.model.emission.rates, expected.model.emission.rates)
    if n_states < 18:
        model = hmm.Model(first, hmm.Logistic(logits), emission)
        steps = [
            hmm.em_step(x, model, transition_predictors=z, device=d).model for d in (device, "cpu")
        ]
        assert_same_model(*steps, 1e-7)


@pytest.mark.parametrize(
    "name", ["tracks", "gamma glm", "symbol glm", "heavy planes", "items", "answers"]
)
@pytest.mark.parametrize("gate", ["logistic", "constant", "stationary"])
def test_the_gradient_is_that_of_differences(name, gate, device, rng):
    model, x, own = chained(name, rng, 70, gate == "logistic", size=(2,))
    weights = np.array([0.5, 2])
    value, slopes = hmm.log_likelihood_and_gradient(
        x,
        model := stationary(model) if gate == "stationary" else model,
        **own,
        sample_weight=weights,
        device=device,
    )

    def total(name, step):
        own_values = model.parameters[name]
        is_shares = name in ("initial", "probabilities") or (name, gate == "logistic") == (
            "transition",
            False,
        )
        moved = (
            special.softmax(np.log(own_values) + step, axis=-1) if is_shares else own_values + step
        )
        moved = with_parameters(model, **{name: moved})
        return weights @ hmm.log_likelihood(
            x, stationary(moved) if gate == "stationary" else moved, **own, device="cpu"
        )

    assert_allclose(value, total("transition", 0))
    assert slopes.keys() == model.parameters.keys() - {"initial" * (gate == "stationary")}
    for key, slope in slopes.items():
        step = 1e-6 * rng.normal(size=slope.shape) * ~model.outline.held_entries()[key]
        step = step + step.mT if (name, key) == ("heavy planes", "scale") else step
        assert_allclose(
            2 * (slope * step).sum(), total(key, step) - total(key, -step), 1e-5, 1e-12, err_msg=key
        )


def stationary(model):
    return hmm.Model("stationary", model.transition, model.emission)


@pytest.mark.parametrize("name", ["tracks", "heavy"])
def test_weights_count_sequences_again(name, device, rng):
    model, x, own = chained(name, rng, 50, True, size=(3,))
    z, counts = own["transition_predictors"], np.array([2, 0, 3])
    expected = hmm.em_step(
        x.repeat(counts, 0), model, transition_predictors=z.repeat(counts, 0), device="cpu"
    )
    packed = {"observations": x.reshape(150, -1), "transition_predictors": z.reshape(150, 1)}
    for data in (
        {"observations": x, "transition_predictors": z, "sample_weight": counts},
        packed | {"lengths": [50] * 3, "sample_weight": counts},
        packed | {"by": np.arange(3).repeat(50), "sample_weight": counts.repeat(50)},
    ):
        found = hmm.fit(n_states=3, init=model, max_iter=1, tol=0, **data, device=device)
        assert_allclose(found.history[0], expected.log_likelihood)
        assert_same_model(found.model, expected.model, 1e-7)


@pytest.mark.parametrize(
    "emission",
    [
        hmm.Gaussian(problems.CENTRES, problems.MATRICES[0], "tied"),
        hmm.Gaussian(problems.CENTRES, problems.B, "spherical"),
        hmm.Poisson(problems.A),
        hmm.Categorical(problems.SHARES, missing=-1),
    ],
    ids=["tied", "spherical", "poisson", "symbols"],
)
def test_weights_serve_hmms_own_emissions(emission, device, rng):
    model = hmm.Model(problems.WEIGHTS, problems.MOVES, emission)
    x, counts = hmm.simulate(model, 40, size=3, rng=rng).observations, np.array([2, 0, 1])
    x[0, 5] = -1 if x.ndim == 2 else x[0, 5]
    prior = hmm.Prior(
        transition=2 * np.eye(3),
        initial=1,
        **{
            hmm.Gaussian: {"means": 1, "means_weight": 2, "scatter": 3, "scatter_weight": 4},
            hmm.Poisson: {"events": 2, "exposure": 3},
            hmm.Categorical: {"probabilities": 0.5},
        }[type(emission)],
    )
    found = hmm.em_step(x, model, sample_weight=counts, prior=prior, device=device).model
    expected = hmm.em_step(x.repeat(counts, 0), model, prior=prior, device="cpu").model
    assert type(found) is hmm.Model
    assert_allclose(found.transition, expected.transition)
    for name in emission._NAMES:
        assert_allclose(getattr(found.emission, name), getattr(expected.emission, name))
    slopes = hmm.log_likelihood_and_gradient(x, model, sample_weight=counts, device=device).gradient
    for name, own in hmm.log_likelihood_and_gradient(
        x.repeat(counts, 0), model, device="cpu"
    ).gradient.items():
        assert_allclose(slopes[name], own, 1e-7, 1e-10, strict=True)


@pytest.mark.parametrize("name", ["tracks", "poisson glm", "heavy planes", "answers"])
def test_residuals_of_the_true_model_are_white(name, rng):
    model, x, own = chained(name, rng, 1500, True, size=(2,))
    found = hmm.residuals(x, model, **own, rng=0, device="cpu")
    assert_array_equal(np.isnan(found), np.isnan(x))
    for column in found.reshape(3000, -1).T:
        column = column[~np.isnan(column)]
        assert stats.kstest(column, "norm").pvalue > 1e-3
        assert abs(np.corrcoef(column[1:], column[:-1])[0, 1]) < 0.07


@pytest.mark.parametrize(
    "emission",
    [
        hmm.Gaussian(problems.CENTRES, problems.MATRICES, "full"),
        hmm.Poisson(problems.A**2),
        hmm.Categorical(problems.SHARES),
        hmm.Multinomial(problems.SHARES),
        hmm.Mixture([[0.3, 0.7]] * 3, problems.PLANES[:, :2], np.ones((3, 2, 3))),
    ],
    ids=lambda own: type(own).__name__,
)
def test_residuals_of_hmms_own_emissions(emission, rng):
    model = hmm.Model(problems.WEIGHTS, problems.MOVES, emission)
    trials = 9 if type(emission) is hmm.Multinomial else None
    x = hmm.simulate(model, 2000, n_trials=trials, rng=rng).observations
    found = hmm.residuals(x, model, lengths=[700, 0, 1300], rng=0, device="cpu")
    assert found.shape == x.shape
    assert all(stats.kstest(column, "norm").pvalue > 1e-3 for column in found.reshape(2000, -1).T)


def test_a_residual_is_the_forecasts_quantile_even_far_out(device):
    model = hmm.Model([0.5, 0.5], [[0.9, 0.1], [0.3, 0.7]], dist.Normal([0, 2], 1))
    x = np.array([1.5, 0.2, 60.0])
    predicted = hmm.forecast(x[:1], model, device="cpu")[0]
    found = hmm.residuals(x, model, device=device)[:, 0]
    assert_allclose(found[1], stats.norm.ppf(predicted @ stats.norm.cdf(0.2, [0, 2])))
    assert 58 < found[2] < 58.1
