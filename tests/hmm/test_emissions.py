"""Each emission in the recursions, against SciPy's densities; and the values that it refuses."""

import dataclasses

import numpy as np
import pytest
from scipy.special import softmax

from gpustats import hmm
from tests.accuracy import assert_close, assert_log_close
from tests.hmm.problems import (
    KINDS,
    STICKY,
    assert_matches_oracle,
    left_to_right,
    oracle,
    random_model,
    random_rows,
)

LENGTHS = [19, 0, 1, 22]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("gaps", "batch"), [(0, ()), (0.2, (4,))])
def test_every_emission_far_from_zero(device, regime, rng, kind, gaps, batch):
    model = random_model(rng, 3, kind, batch, offset=3000)
    rows = random_rows(rng, model, sum(LENGTHS), np.float32, gaps).astype(np.float32)
    assert_matches_oracle(rows, LENGTHS, model, device, np.float32, ["log_likelihood", "smooth"])


@pytest.mark.parametrize("kind", KINDS)
def test_every_emission_without_logs(device, fast_only, cut, rng, kind):
    cut(10**9)
    model = random_model(rng, 3, kind, offset=3000)
    rows = random_rows(rng, model, 60, np.float32).astype(np.float32)
    rows[[0, 7, 59]] = np.nan
    assert_matches_oracle(rows, [29, 31], model, device, np.float32, ["log_likelihood", "smooth"])


@pytest.mark.parametrize(
    ("kind", "n_states", "n_dims"),
    [("diag", 13, 1), ("diag", 4, 4), ("tied", 6, 2), ("full", 3, 9), ("poisson", 3, 7)],
)
def test_other_sizes(device, cut, rng, kind, n_states, n_dims):
    cut(10**9)
    model = random_model(rng, n_states, kind, n_dims=n_dims)
    rows = random_rows(rng, model, 50, np.float32, 0.02)
    assert_matches_oracle(rows, [24, 26], model, device, np.float32, ["filter", "viterbi"])


def changed(model, name, step):
    """The model with a parameter, or its logits, moved by `step`."""
    tables = {"initial": model.log_initial, "transition": model.log_transition}
    emission = model.emission
    if name in tables:
        tables[name] = tables[name] + step
    else:
        values = {f.name: getattr(emission, f.name) for f in dataclasses.fields(emission) if f.init}
        is_logits = name in ("probabilities", "weights")
        values[name] = (
            softmax(np.log(values[name]) + step, -1) if is_logits else values[name] + step
        )
        emission = type(emission)(**values)
    return hmm.Model.from_logits(*tables.values(), emission)


@pytest.mark.parametrize("kind", [*KINDS, "mixture full", "mixture spherical"])
def test_gradients_match_finite_differences(device, rng, kind):
    model = random_model(rng, 3, kind)
    rows = random_rows(rng, model, 14, gaps=0.2).astype(float)
    total, gradient = hmm.log_likelihood_and_gradient(rows, model, device=device)
    assert_log_close(total, oracle(rows, model).log_likelihood)
    assert list(gradient) == ["initial", "transition", *model.emission._NAMES]
    for name, values in gradient.items():
        step = 1e-5 * rng.standard_normal(values.shape)
        if name == "covariances" and kind.endswith(("full", "tied")):
            step = step + step.mT
        up, down = (oracle(rows, changed(model, name, own)).log_likelihood for own in (step, -step))
        assert np.vdot(values, step) == pytest.approx((up - down) / 2, rel=1e-6, abs=1e-12)


def test_float32_with_outliers_and_with_nearly_collinear_channels(device, cut, rng):
    cut(10**9)
    emission = hmm.Gaussian([[0, 0, 0], [0.01, 0, 0], [0, 1, 0]], np.ones((3, 3)))
    model = hmm.Model(np.full(3, 1 / 3), np.full((3, 3), 1 / 3), emission)
    rows = np.float32([[0, 0, 0], [37, -9, 3000], [1, 1, 1]])
    assert_matches_oracle(rows, [3], model, device, np.float32, ["smooth"])
    covariance = [[1, 3, 0], [3, 9 + 1e-7, 0], [0, 0, 1]]
    model = hmm.Model(
        model.initial,
        model.transition,
        hmm.Gaussian(np.eye(3)[2] * [[0], [1], [2]], covariance, "tied"),
    )
    rows = rng.multivariate_normal([0, 0, 1], covariance, 9).astype(np.float32)
    assert_matches_oracle(rows, [9], model, device, np.float32, ["smooth"])


def test_float64_values_keep_their_digits_under_float32(device):
    model, values = (
        hmm.Model([0.5, 0.5], STICKY, hmm.Gaussian([1.7e9, 1.7e9 + 3], [1, 1])),
        1.7e9 + np.array([0, np.nan, 3]),
    )
    found = hmm.log_likelihood(values, model, dtype=np.float32, device=device)
    assert_log_close(found, -4.149296224671235, np.float32)


def test_large_counts_and_rates_of_zero(device):
    model = hmm.Model([0.5, 0.5], np.eye(2), hmm.Poisson([1e7, 0]))
    found = hmm.log_likelihood(np.float32([[[1e7]], [[0]]]), model, device=device)
    assert found - np.log(0.5) == pytest.approx([-8.977986, 0], abs=1e-5)


def test_a_table_may_rule_states_out(device, regime, rng):
    model = left_to_right(random_model(rng, 3, "precomputed"))
    rows = random_rows(rng, model, 12, np.float32)
    rows[4:, 0] = rows[:9, 2] = -np.inf
    assert_matches_oracle(rows, [12], model, device, np.float32, ["log_likelihood", "smooth"])


@pytest.mark.parametrize("kind", [bool, np.uint8, ">i4", np.float16])
def test_symbols_of_any_dtype(device, rng, kind):
    model = hmm.Model([0.5, 0.5], STICKY, hmm.Categorical(rng.dirichlet(np.ones(300), 2)))
    symbols = np.array([0, 1, 1, 0])
    found = hmm.log_likelihood(symbols.astype(kind), model, dtype=float, device=device)
    assert_log_close(found, oracle(symbols, model).log_likelihood)


def test_masked_and_marked_symbols_are_missing(device, rng):
    model = random_model(rng, 3)
    expected = oracle([1, np.nan, 2], model).log_likelihood
    assert_log_close(
        hmm.log_likelihood(np.ma.masked_equal([1, 99, 2], 99), model, device=device), expected
    )
    marked = hmm.Model(
        model.initial, model.transition, hmm.Categorical(model.emission.probabilities, missing=-1)
    )
    for symbols in ([1, -1, 2], [1.0, -1, 2]):
        assert_log_close(hmm.log_likelihood(symbols, marked, device=device), expected)
    with pytest.raises(ValueError, match=r"observations\[2\] is -2"):
        hmm.log_likelihood([1, -1, -2], marked, device=device)


@pytest.mark.parametrize("n_states", [3, 33])
@pytest.mark.parametrize("symbol", [5, -1, 2**32, 1.5, np.inf])
def test_a_bad_symbol_is_named(device, regime, rng, n_states, symbol):
    model = random_model(rng, n_states)
    for step in (0, 2, 19):
        symbols = np.zeros((3, 20), type(symbol))
        symbols[1, step] = symbol
        with pytest.raises(ValueError, match=rf"observations\[1, {step}\] is {symbol}.* 0 to 4"):
            hmm.log_likelihood(symbols, model, device=device)
    unchecked = hmm.log_likelihood(symbols, model, device=device, check=False)
    assert_log_close(unchecked[2], oracle(symbols[2], model).log_likelihood)


@pytest.mark.parametrize(
    "function",
    [hmm.filter, hmm.smooth, hmm.viterbi, hmm.sample_paths, hmm.forecast, hmm.em_step, hmm.bic],
)
def test_every_function_refuses_it(device, regime, rng, function):
    with pytest.raises(ValueError, match=r"observations\[4\] is 7"):
        function([0, 1, 2, 3, 7, 0], random_model(rng, 3), device=device)


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("diag", np.inf, r"\[9, 1\] is inf"),
        ("full", -np.inf, r"\[9, 1\] is -inf"),
        ("poisson", -1, r"\[9, 1\] is -1.0; a count"),
        ("poisson", 0.5, r"\[9, 1\] is 0.5; a count"),
        ("poisson", np.inf, r"\[9, 1\] is inf"),
        ("multinomial", np.nan, r"\[9\] lacks 1 of its 3 entries"),
        ("precomputed", np.nan, r"\[9\] lacks 1 of its 3 entries"),
        ("precomputed", np.inf, r"\[9, 1\] is inf"),
    ],
)
def test_bad_values_are_named(device, rng, kind, value, message):
    model = random_model(rng, 3, kind)
    rows = random_rows(rng, model, 20).astype(np.float32)
    rows[9, 1] = value
    with pytest.raises(ValueError, match=f"observations{message}"):
        hmm.log_likelihood(rows, model, device=device)


def test_the_most_gaps_in_a_correlated_row(device, rng):
    model = random_model(rng, 3, "full", n_dims=27)
    rows = random_rows(rng, model, 3)
    rows[0], rows[1, 1:25] = np.nan, np.nan
    assert_close(hmm.log_likelihood(rows, model, device=device), oracle(rows, model).log_likelihood)
    rows[1, 0] = np.nan
    with pytest.raises(ValueError, match=r"observations\[1\] lacks 25 .* at most 24"):
        hmm.log_likelihood(rows, model, device=device)
