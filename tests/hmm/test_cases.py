"""Inputs that trip other libraries, in every regime."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

from gpustats import hmm
from tests.accuracy import assert_close, assert_log_close
from tests.hmm.problems import LEFT_TO_RIGHT, STICKY, assert_matches_oracle

SWAP = [[0, 1], [1, 0]]


@pytest.fixture(params=["whole", "cut", "many states"])
def build(request, cut):
    """Two-state models. With many states, each of the two is split into equal copies."""
    cut(1, 2) if request.param == "cut" else cut(10**9)
    copies = 17 if request.param == "many states" else 1

    def model(initial, transition, means=None, symbols=None):
        matrices = np.repeat(np.repeat(transition, copies, -1), copies, -2) / copies
        if symbols is None:
            emission = hmm.Gaussian(np.repeat(means, copies), np.ones(2 * copies))
        else:
            emission = hmm.Categorical(np.repeat(symbols, copies, axis=0))
        transition = hmm.TimeVarying(matrices) if matrices.ndim == 3 else matrices
        return hmm.Model(np.repeat(initial, copies) / copies, transition, emission)

    return model


def second_state(probabilities):
    return probabilities[..., probabilities.shape[-1] // 2 :].sum(axis=-1)


@pytest.mark.parametrize(
    ("initial", "transition", "means", "values", "expected"),
    [
        ([0.5, 0.5], STICKY, [0, 3], [0, np.nan, 3], -4.149296224671235),
        ([0.5, 0.5], [np.eye(2), SWAP], [0, 3], [0, 0, 3], -3.449961409215817),
        ([0.5, 0.5], STICKY, [0, 1], [0, 40, 0], -764.82425333322654),
        ([1, 0], LEFT_TO_RIGHT, [0, 10], [0, 10, 10, 10] + [0] * 6, -160.13762997296717),
        ([1, 0], LEFT_TO_RIGHT, [0, 40], [40, 0], -801.94323758206721),
        ([1, 0], np.eye(2), [0, 10], [10] * 20, -1018.3787706640935),
    ],
)
def test_known_likelihoods(device, dtype, build, initial, transition, means, values, expected):
    model, values = build(initial, transition, means), np.array(values, dtype)
    assert_log_close(hmm.log_likelihood(values, model, device=device), expected, dtype)
    if not model._varies:
        assert_matches_oracle(values[:, None], [len(values)], model, device, dtype, ["smooth"])


def test_a_filter_does_not_see_the_future(device, build):
    model = build([0.5, 0.5], STICKY, [0, 3])
    for values in ([0, 1.6], [0, 1.6, 3, 3]):
        found = hmm.filter(values, model, device=device).probabilities
        assert second_state(found[1]) == pytest.approx(0.141466, abs=1e-6)


def test_the_next_state(device, build):
    found = hmm.forecast([0, 3], build([0.5, 0.5], STICKY, [0, 3]), device=device)
    assert second_state(found) == pytest.approx([0.833268], abs=1e-6)


def test_a_state_that_underflows_and_is_needed_later(device, dtype, build):
    model, symbols = build([0.5, 0.5], np.eye(2), symbols=[[1, 0], [0.1, 0.9]]), [0] * 330 + [1]
    found = hmm.smooth(symbols, model, dtype=dtype, device=device)
    assert_log_close(found.log_likelihood, -760.65158838425277, dtype)
    assert_close(second_state(found.probabilities), np.ones(331), dtype)


def test_a_symbol_rarer_than_float32_can_hold(device, build):
    model = build([0.5, 0.5], STICKY, symbols=[[1, 1e-40]] * 2)
    found = hmm.log_likelihood([0, 1, 1, 0], model, dtype=np.float32, device=device)
    assert_log_close(found, 2 * np.log(1e-40), np.float32)


def test_an_impossible_sequence_is_no_failure(device, build):
    model = build([1, 0], np.eye(2), symbols=[[1, 0, 0], [0, 1, 0]])
    symbols, options = (
        [[0] * 6, [0, 0, 0, 1, 0, 0], [2] + [0] * 5],
        {"dtype": np.float32, "device": device},
    )
    expected = [0, -np.inf, -np.inf]
    assert_close(hmm.log_likelihood(symbols, model, **options), expected, np.float32, scale=1)
    filtered, smoothed = (
        hmm.filter(symbols, model, **options),
        hmm.smooth(symbols, model, **options),
    )
    assert np.isnan(filtered.probabilities).sum(axis=(1, 2)).tolist() == [
        0,
        3 * model.n_states,
        6 * model.n_states,
    ]
    assert (
        np.isnan(smoothed.probabilities[1:]).all() and np.isfinite(smoothed.probabilities[0]).all()
    )
    assert_close(smoothed.log_likelihood, expected, np.float32, scale=1)
    path, score = hmm.viterbi(symbols, model, **options)
    assert (path[0] >= 0).all() and (path[1:] == -1).all() and (score[1:] == -np.inf).all()


def federal_funds():
    """statsmodels keeps the series in a test file, which needs its own markers to be imported."""
    folder = Path(pytest.importorskip("statsmodels").__file__).parent / "tsa" / "regime_switching"
    source = (folder / "tests" / "test_markov_regression.py").read_text()
    return ast.literal_eval(re.search(r"^fedfunds = (\[.*?\])", source, re.M | re.S)[1])


def test_the_federal_funds_rate(device, dtype, build):
    transition, deviation = [[0.9820939, 0.0179061], [0.0503587, 0.9496413]], 2.107562
    initial = hmm.stationary_distribution(hmm.Model([1, 0], transition, hmm.Precomputed()))
    model = build(initial, transition, np.array([3.70877, 9.556793]) / deviation)
    values = np.array(federal_funds(), dtype) / dtype(deviation)
    found = hmm.log_likelihood(values, model, device=device) - len(values) * np.log(deviation)
    assert found == pytest.approx(-508.635918, abs=1e-5 if dtype is np.float64 else 2e-4)
