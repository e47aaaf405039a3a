"""Host arrays that are too large for the card give the answers of one piece."""

from functools import partial

import numpy as np
import pytest

from gpustats import NumericalWarning, gp, hmm, mixture, normal, smc
from tests.gp.problems import random_data
from tests.hmm.problems import left_to_right, random_model, random_rows
from tests.mixture.problems import random_problem, with_gaps
from tests.normal.problems import DENSITIES, SAMPLERS, Problem
from tests.smc import problems as filters

pytestmark = pytest.mark.filterwarnings("ignore:The weights collapsed")

LENGTHS = np.array([7, 0, 150, 1, 30, 52])
FORMS = ["one", "batch", "ragged", "shared"]


def arranged(rows, form):
    """240 rows as that kind of data, its options, and the batch shape of models to go with it."""
    if form == "batch":
        return rows.reshape(2, 3, 40, *rows.shape[1:]), {}, (3,)
    if form == "ragged":
        return rows, {"lengths": LENGTHS}, (6,)
    return rows, {}, (2,) if form == "shared" else ()


@pytest.mark.parametrize("full", [False, True], ids=["diagonal", "full"])
@pytest.mark.parametrize("name", SAMPLERS + DENSITIES)
def test_draws_densities_and_their_gradients(rng, same_in_slices, name, full):
    problem = Problem.of(name, rng, full, rows=(2, 9), n_samples=4)
    problem = problem.given(mean=problem.arrays["mean"][0])
    same_in_slices(lambda **on: (problem.forward(**on), problem.backward(**on)), 1500)


def test_closed_forms(rng, same_in_slices):
    mean, log_var, grad = *rng.standard_normal((2, 40, 5)), rng.standard_normal(40)
    same_in_slices(
        lambda **on: (
            normal.entropy(log_var, **on),
            normal.kl_divergence(mean, log_var, mean[0], **on),
            normal.kl_divergence_backward(grad, mean, log_var, mean[0], **on),
        ),
        1200,
    )


def mixtures(model, batch_shape):
    shifts = np.arange(np.prod(batch_shape)).reshape(*batch_shape, 1, 1) / 4
    return mixture.Model(model.weights, model.means + shifts, model.covariances)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["logpdf", "responsibilities", "predict", "impute"])
def test_scoring_a_mixture(rng, same_in_slices, name, form):
    rows, model = random_problem(rng, 240, 3, 2)
    rows[100:130] = with_gaps(rng, rows[100:130])
    x, options, batch_shape = arranged(rows, form)
    call = partial(getattr(mixture, name), x, mixtures(model, batch_shape), **options)
    assert max(same_in_slices(call, 4000)) < 4000 / 3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["em_step", "statistics", "bic", "icl"])
def test_passes_of_em_for_a_mixture(rng, same_in_slices, name, form):
    rows, model = random_problem(rng, 240, 3, 2)
    x, options, batch_shape = arranged(rows, form)
    if form == "ragged":
        options["lengths"] = [20, 150, 10, 10, 20, 30]
    options["sample_weight"] = rng.random(x.shape[-2])
    same_in_slices(
        partial(getattr(mixture, name), x, mixtures(model, batch_shape), **options), 4000
    )


STARTS = [{"init": name} for name in ("kmeans", "k-means++", "scale-free", "random")]
STARTS += [
    {"labels_init": np.arange(240) % 3 - 1, "n_init": 1},
    {"reg_relative": True, "reg_covar": 1e-6, "init": "kmeans"},
]


@pytest.mark.parametrize("lengths", [None, [20, 150, 30, 40]], ids=["one", "ragged"])
@pytest.mark.parametrize(
    "start", STARTS, ids=lambda start: next(iter(start)) if len(start) > 1 else start["init"]
)
def test_fitting_a_mixture(rng, same_in_slices, start, lengths):
    x = random_problem(rng, 240, 3, 2)[0]
    x[100:110] = with_gaps(rng, x[100:110])
    options = {"n_init": 2, "max_iter": 3, "tol": 0, "rng": 1, "lengths": lengths} | start
    same_in_slices(partial(mixture.fit, x, 2, sample_weight=rng.random(240), **options), 6000)


def test_choosing_and_sampling_a_mixture(rng, same_in_slices):
    x, model = random_problem(rng, 240, 3, 2)
    options = {"covariance_type": "diag", "max_iter": 2, "tol": 0, "rng": 1}
    same_in_slices(
        lambda **on: (
            mixture.select(x, [1, 2], **options, **on).bic,
            mixture.sample(mixtures(model, (9,)), 30, rng=1, **on),
        ),
        2500,
    )


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_more_draws_than_the_card_holds(rng, same_in_slices, batch_shape):
    model = random_problem(rng, 1, 3, 2)[1]
    same_in_slices(partial(mixture.sample, mixtures(model, batch_shape), 500, rng=1), 4000)


HMM_CALLS = {
    name: getattr(hmm, name)
    for name in ("log_likelihood", "filter", "smooth", "viterbi", "em_step", "forecast")
}
HMM_CALLS["gradient"] = hmm.log_likelihood_and_gradient
HMM_CALLS["sample_paths"] = partial(hmm.sample_paths, n_paths=3, rng=1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", HMM_CALLS)
def test_hidden_markov_models(rng, same_in_slices, name, form):
    model = random_model(rng, 3, "diag")
    x, options, batch_shape = arranged(random_rows(rng, model, 240, gaps=0.1), form)
    if name == "em_step" and form == "ragged":
        batch_shape = ()
    model = random_model(rng, 3, "diag", batch_shape)
    assert max(same_in_slices(partial(HMM_CALLS[name], x, model, **options), 6000)) < 6000 / 3


@pytest.mark.parametrize("kind", ["many states", "time-varying", "left to right", "cut"])
@pytest.mark.parametrize("name", ["smooth", "viterbi", "gradient", "sample_paths"])
def test_harder_chains(rng, same_in_slices, name, kind, cut):
    n_states, n_matrices = 40 if kind == "many states" else 3, 149 * (kind == "time-varying")
    model = random_model(rng, n_states, "diag", n_matrices=n_matrices or None)
    model = left_to_right(model) if kind == "left to right" else model
    if kind == "cut":
        cut()
    call = partial(HMM_CALLS[name], random_rows(rng, model, 240), model, lengths=LENGTHS)
    same_in_slices(call, 60_000 if kind == "many states" else 6000)


@pytest.mark.filterwarnings("ignore::gpustats.NumericalWarning")
@pytest.mark.parametrize("at", [10, 80, 156])
@pytest.mark.parametrize("name", ["log_likelihood", "filter", "smooth", "viterbi"])
def test_an_impossible_step_in_any_slice(rng, same_in_slices, name, at):
    model = random_model(rng, 3)
    model = hmm.Model(model.initial, model.transition, hmm.Categorical(np.c_[np.eye(3), [0] * 3]))
    symbols = rng.integers(3, size=240)
    symbols[at] = 3
    same_in_slices(partial(HMM_CALLS[name], symbols, model, lengths=LENGTHS), 2000)


def test_a_filter_that_goes_on(rng, same_in_slices):
    model = random_model(rng, 3, "diag")
    x = random_rows(rng, model, 300).reshape(3, 100, 3)
    earlier = hmm.filter(x[:, :20], model, device="cpu")
    same_in_slices(partial(hmm.filter, x[:, 20:], model, after=earlier), 6000)


@pytest.mark.parametrize("shared", [True, False])
def test_fitting_chains(rng, same_in_slices, shared):
    x = random_rows(rng, random_model(rng, 2, "diag"), 240)
    options = {"n_init": 2, "max_iter": 4, "tol": 0, "rng": 1, "lengths": [50, 150, 40]}
    same_in_slices(partial(hmm.fit, x, 2, shared=shared, **options), 6000)


def regression(rng, form):
    x, y, x_new = random_data(rng, (12,), 10, 6, 2)
    options = {"point_noise": rng.random(y.shape) / 10}
    covariance = gp.RBF(rng.uniform(1, 2, (12, 1)))
    if form == "ragged":
        lengths = np.array([0, 20, 1, 19, *[10] * 8])
        x, y, options = x.reshape(-1, 2), y.ravel(), {"lengths": lengths}
    elif form == "shared":
        x, x_new = x[:1], x_new[0]
    elif form == "outputs":
        y, options = np.stack([y, -y, y**2], axis=-1), {}
    return x, y, x_new, covariance, options


@pytest.mark.parametrize("solver", ["auto", "cusolver", "series"])
@pytest.mark.parametrize("form", ["batch", "ragged", "shared", "outputs"])
def test_gaussian_processes(rng, same_in_slices, form, solver):
    x, y, x_new, covariance, options = regression(rng, form)
    options["solver"] = solver
    covariance = gp.Matern(covariance.lengthscale, columns=1) if solver == "series" else covariance
    same_in_slices(
        lambda **on: (
            gp.predict(x, y, x_new, covariance, **options, **on),
            gp.log_marginal_likelihood(x, y, covariance, **options, **on),
            gp.log_marginal_likelihood_and_gradient(x, y, covariance, **options, **on),
        ),
        2000,
    )


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("form", ["batch", "ragged", "series"])
def test_fitting_gaussian_processes(rng, same_in_slices, form, shared):
    (x, y, x_new, _, options), covariance = regression(rng, form), gp.RBF()
    if form == "series":
        covariance, options["solver"] = gp.Matern(columns=1), "series"
    if form == "ragged":
        options["lengths"] = [14, 6, *[10] * 10]

    def fitted(**on):
        fit = gp.fit(x, y, covariance, shared=shared, max_iter=4, tol=0, **options, **on)
        return fit, fit.posterior.predict(x_new)

    same_in_slices(fitted, 2000)


@pytest.mark.parametrize("form", ["batch", "ragged"])
def test_many_new_points(rng, same_in_slices, form):
    x, y, x_new = random_data(rng, (2,), 10, 150, 2)
    options = {"lengths_new": [290, 10]} if form == "ragged" else {}
    x_new = x_new.reshape(-1, 2) if options else x_new

    def predicted(**on):
        posterior = gp.condition(x, y, gp.RBF(2), **on)
        methods = posterior.predict, posterior.predict_mean, posterior.predict_gradient
        found = gp.predict(x, y, x_new, gp.RBF(2), **options, **on)
        return found, [method(x_new, **options) for method in methods]

    assert max(same_in_slices(predicted, 4000)) < 4000 / 3


SMC_CALLS = {
    "filter": smc.filter,
    "quantiles": partial(smc.filter, quantiles=[0.1, 0.9]),
    "history": partial(smc.filter, keep="all"),
    "smooth": partial(smc.smooth, n_paths=5),
}


@pytest.mark.parametrize(
    ("name", "form"),  # One smoother's history stays whole.
    [(name, form) for name in SMC_CALLS for form in FORMS if (name, form) != ("smooth", "one")],
)
def test_particle_filters(rng, same_in_slices, monkeypatch, name, form):
    monkeypatch.setattr("gpustats.smc._filters.SURELY_SHORT", 0)
    x, options, batch_shape = arranged(rng.standard_normal((240, 1)), form)
    model = filters.LEVEL.replace(memory=np.full(batch_shape, 0.8), trend=0.01, push=1)
    options["covariates"] = {"rain": rng.random(x.shape[:-1])}
    same_in_slices(partial(SMC_CALLS[name], x, model, n_particles=40, rng=1, **options), 6000)


def test_the_other_calls_of_particles(rng, same_in_slices):
    model, log_weights = filters.random_model(rng, 2, 1), rng.standard_normal((12, 40))
    particles, observed = rng.standard_normal((12, 40, 2)), rng.standard_normal((12, 1))
    same_in_slices(
        lambda **on: (
            smc.resample(log_weights, rng=1, **on),
            smc.step(particles, log_weights, observed, model, t=3, rng=1, **on),
            smc.simulate(model, 30, size=12, rng=1, **on),
        ),
        4000,
    )


def spoilt_calls(rng):
    """For a batch (12, 20, 2)."""
    model = random_problem(rng, 1, 2, 2)[1]
    return {
        "normal": lambda x: normal.sample(x, 0.0, device="cuda"),
        "scoring": lambda x: mixture.logpdf(x, model, device="cuda"),
        "mixture": lambda x: mixture.fit(x, 2, device="cuda"),
        "hmm": lambda x: hmm.smooth(x, random_model(rng, 2, "diag", n_dims=2), device="cuda"),
        "gp": lambda x: gp.predict(x, np.ones((12, 20)), x[0], gp.RBF(), device="cuda"),
        "smc": lambda x: smc.filter(x, filters.TWO_RANDOM_WALKS, n_particles=32, device="cuda"),
    }


@pytest.mark.parametrize("name", ["normal", "scoring", "mixture", "hmm", "gp", "smc"])
def test_an_error_names_its_place_in_the_whole(rng, small_card, name):
    x = rng.standard_normal((12, 20, 2))
    x[9, 17, 1] = np.inf
    small_card(2000)
    with pytest.raises(ValueError, match=r"\[9, 17, 1\] is inf"):
        spoilt_calls(rng)[name](x)


def test_a_warning_names_its_member_in_the_whole(rng, small_card):
    x = rng.standard_normal((12, 20, 2))
    x[9] = 0
    small_card(2000)
    with pytest.warns(NumericalWarning, match="member 9"):
        model = mixture.em_step(x, random_problem(rng, 1, 2, 1)[1], reg_covar=0, device="cuda")[0]
    assert np.flatnonzero(model.failed).tolist() == [9]
    with pytest.warns(NumericalWarning, match="member 9"):
        found = gp.predict(x, x[..., 0], x[0], gp.RBF(0.1), noise=0, jitter=False, device="cuda")
    assert np.flatnonzero(np.isnan(found.mean).any(axis=1)).tolist() == [9]


@pytest.mark.parametrize("n_iter", [2, pytest.param(None, marks=pytest.mark.long)])
def test_the_drop_ins(rng, same_in_slices, monkeypatch, request, n_iter):
    if n_iter:
        request.getfixturevalue("small_races")
    x = random_problem(rng, 240, 3, 2)[0]

    def fitted(device):
        monkeypatch.setenv("GPUSTATS_DEVICE", device)
        options = {"random_state": 0, "tol": 1e9}
        clusters = mixture.GaussianMixture(2, **options)
        chain = hmm.GaussianHMM(2, n_iter=n_iter, **options)
        return clusters.fit_predict(x), clusters.means_, chain.fit(x).predict(x), chain.means_

    assert max(same_in_slices(fitted, 4000)) < 4000 / 3
