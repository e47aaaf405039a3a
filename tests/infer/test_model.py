"""Tracing a model, and what it says of rows."""

import math
import pickle

import numpy as np
import pytest
from scipy import stats

from gpustats import distributions as dist
from gpustats import infer
from tests.infer.problems import CASES, data_of, line, puromycin, saturating

pytestmark = pytest.mark.filterwarnings("error")

allclose = np.testing.assert_allclose


@pytest.mark.parametrize("name", CASES)
def test_likelihoods_and_predictions_are_scipys(name, device):
    case, (y, covariates) = CASES[name], data_of(name, 37, (2,))
    model, options = case.model(b=[1.6, 0.9]), {"covariates": covariates, "device": device}
    expected = np.array(
        [case.theirs(y[i], 0.7, b, covariates["x"]) for i, b in enumerate([1.6, 0.9])]
    )
    allclose(infer.log_likelihood(y, model, **options), expected.sum(axis=1), rtol=1e-11)
    found = infer.predict(model, **options)
    if name == "tuple":
        allclose(found[0].logpdf(y[..., 0]) + found[1].logpdf(y[..., 1]), expected, rtol=1e-10)
    else:
        allclose(found.logpdf(y), expected, rtol=1e-10)


@pytest.mark.parametrize("name", [name for name in CASES if name != "vector"])
def test_the_residuals_of_simulated_rows_are_standard_normal(name):
    model, options = (
        CASES[name].model(),
        {"covariates": {"x": np.linspace(0, 2, 3000)}, "device": "cpu"},
    )
    y = infer.simulate(model, rng=0, **options)
    found = infer.residuals(y, model, rng=0, **options)
    assert found.shape == y.shape and stats.kstest(found.ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("name", ["hill", "overdispersed", "probit", "inflated", "angles", "tuple"])
def test_the_gpu_draws_the_references_rows(name, cupy, small_pieces):
    model, lengths = CASES[name].model(a=[0.7, 0.2, 0.5, 0.9]), [3, 0, 40, 5]
    options = {"covariates": {"x": np.linspace(0, 2, 48)}, "lengths": lengths, "rng": 3}
    y = infer.simulate(model, **options, device="cpu")
    expected = infer.residuals(y, model, **options, device="cpu")
    small_pieces(members=1)
    allclose(infer.simulate(model, **options, device="cuda"), y, rtol=1e-9)
    allclose(infer.residuals(y, model, **options, device="cuda"), expected, rtol=1e-7, atol=1e-9)


def test_rows_come_back_in_the_tables_order(device):
    table = puromycin().sample(frac=1, random_state=0)
    options = {"by": table["state"], "covariates": table, "device": device}
    fit = infer.fit(table["rate"], saturating(), **options)
    top, half, sigma = (own[1 * (table["state"] != "treated")] for own in fit.parameters.values())
    curve = top * table["dose"] / (half + table["dose"])
    allclose(infer.predict(fit.model, **options).loc, curve)
    allclose(infer.residuals(table["rate"], fit.model, **options), (table["rate"] - curve) / sigma)
    one = infer.predict(fit.model, by=["untreated"], covariates={"dose": [1e9]}, device=device)
    allclose(one.loc, [160.280], rtol=1e-5)


def test_a_batch_of_models_serves_each_ragged_member(device, rng):
    y, x, a = rng.normal(size=50), rng.normal(size=50), np.array([[0, 2, 4], [1, 3, 5]])
    lengths, options = [2, 45, 3], {"covariates": {"x": x}, "device": device}
    expected = y - a.repeat(lengths, axis=1)
    allclose(infer.residuals(y, line(a), lengths=lengths, **options), expected)
    totals = np.add.reduceat(stats.norm.logpdf(expected), [0, 2, 47], axis=1)
    allclose(infer.log_likelihood(y, line(a), lengths=lengths, **options), totals)


def test_an_impossible_row_scores_minus_infinity_and_a_gap_nothing(device):
    model = infer.Model(lambda p: dist.Poisson(p.m), {"m": 1})
    found = infer.log_likelihood([[1, -1], [1, np.nan], [np.nan] * 2], model, device=device)
    allclose(found, [-np.inf, -1, 0])
    assert np.isnan(infer.residuals([1, np.nan], model, device=device)).tolist() == [False, True]


def test_a_model_without_covariates_is_told_its_rows(device):
    model = infer.Model(lambda p: dist.Normal(p.m + np.arange(2), 1), {"m": [0, 10, 20]})
    assert infer.predict(model, n_rows=4, device=device).loc[2].tolist() == [[20, 21]] * 4
    assert infer.simulate(model, lengths=[1, 0, 3], device=device).shape == (4, 2)
    with pytest.raises(ValueError, match="pass n_rows"):
        infer.predict(model)
    with pytest.raises(MemoryError):
        infer.simulate(model.replace(m=np.zeros(10**4)), n_rows=2**32)


def test_a_model_keeps_no_function_so_it_pickles():
    model = pickle.loads(pickle.dumps(line(b=[1, 2])))
    assert infer.predict(model, covariates={"x": [3]}, device="cpu").loc.tolist() == [[3], [6]]


BAD_MODELS = {
    "Write np.exp for math.exp": lambda p: dist.Normal(math.exp(p.a)),
    "Python cannot branch": lambda p: dist.Normal(1 if p.a > 0 else 0),
    "declare a vector or a matrix": lambda p: dist.Normal(p.a @ p.a),
    "p has no 'b', only a": lambda p: dist.Normal(p.b),
    "return the distribution of one row": lambda p: p.a,
    "computed something else": lambda p: dist.Normal(p.a + np.random.default_rng().normal()),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_function_that_cannot_be_traced_says_why(message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        infer.Model(BAD_MODELS[message], {"a": 0})


def test_too_many_parameters_are_refused_at_once():
    with pytest.raises(ValueError, match=r"513 entries in all; .* to 512"):
        infer.Model(lambda p: dist.Normal(p.w[0]), {"w": np.zeros(513)}, shapes={"w": 513})


def test_a_missing_covariate_gives_a_missing_row_though_a_comparison_would_hide_it(device):
    model = infer.Model(lambda p: dist.Normal(np.where(p.x > 0, p.a, 0), 1), {"a": 1}, ["x"])
    options = {"covariates": {"x": [1, np.nan]}, "device": device}
    found = infer.predict(model, **options).loc, infer.simulate(model, **options)
    assert np.isnan([*found, infer.residuals([0, 0], model, **options)]).tolist() == [[0, 1]] * 3
