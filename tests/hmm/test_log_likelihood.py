import itertools

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

from gpustats import hmm, pack
from tests import hardware
from tests.accuracy import assert_close, assert_log_close


def random_model(rng, n_states, n_symbols=5, batch=()):
    initial = rng.dirichlet(np.ones(n_states), batch)
    transition = 0.5 * np.eye(n_states) + 0.5 * rng.dirichlet(np.ones(n_states), (*batch, n_states))
    emission = rng.dirichlet(np.ones(n_symbols), (*batch, n_states))
    return hmm.Model(initial, transition, hmm.Categorical(emission))


def scipy_forward(symbols, model):
    predicted = model.log_initial
    for symbol in symbols:
        emitted = 0 if np.isnan(symbol) else model.emission.log_probabilities[:, int(symbol)]
        predicted = logsumexp((predicted + emitted)[:, None] + model.log_transition, axis=0)
    return logsumexp(predicted)


def assert_matches_scipy(symbols, model, device, dtype):
    found = hmm.log_likelihood(symbols, model, dtype=dtype, device=device)
    models = model if model.batch_shape else [model] * len(symbols)
    assert found.dtype == np.float64
    assert_log_close(found, list(map(scipy_forward, symbols, models)), dtype)


def test_the_sum_over_every_path(device, rng):
    model, symbols = random_model(rng, 3), [4, 0, 2, 2, 1]
    total = sum(
        model.initial[path[0]]
        * model.transition[path[:-1], path[1:]].prod()
        * model.emission.probabilities[path, symbols].prod()
        for path in itertools.product(range(3), repeat=5)
    )
    assert_log_close(hmm.log_likelihood(symbols, model, device=device), np.log(total))


def test_hmmlearn_on_a_ragged_batch(device, rng):
    oracle = pytest.importorskip("hmmlearn.hmm").CategoricalHMM(13)
    model = random_model(rng, 13)
    oracle.startprob_, oracle.transmat_ = model.initial, model.transition
    oracle.emissionprob_ = model.emission.probabilities
    sequences = [rng.integers(5, size=(n, 1)) for n in (700, 1, 33)]
    rows, lengths = pack(sequences)
    found = hmm.log_likelihood(rows, model, lengths=lengths, device=device)
    assert_log_close(found, list(map(oracle.score, sequences)))


SIZES = [1, 3, 7, 13, 16, 19, 32, 50, 65, 260]


@pytest.mark.parametrize("n_states", SIZES)
@pytest.mark.parametrize("batch", [(), (9,)])
def test_dense_models_match_scipy_without_the_careful_pass(
    device, dtype, rng, monkeypatch, n_states, batch
):
    if device == "cuda":  # Or a fast pass that always gave up would go unnoticed.
        monkeypatch.setattr("gpustats.hmm._cuda._FORWARD_CAREFULLY", lambda *_: lambda *_, **__: 0)
    symbols = rng.integers(5, size=(9, 37 if n_states < 100 else 5))
    assert_matches_scipy(symbols, random_model(rng, n_states, batch=batch), device, dtype)


@pytest.mark.parametrize("n_states", [3, 13, 50, 65])
@pytest.mark.parametrize("batch", [(), (9,)])
def test_hard_models_match_scipy(device, dtype, rng, n_states, batch):
    """Probabilities over hundreds of orders of magnitude, and many zeros."""

    def logits(*shape):
        values = -rng.exponential(1, batch + shape) * rng.choice([1, 30, 400], batch + shape)
        return np.where(rng.random(values.shape) < 0.6, -np.inf, values)

    initial, transition = logits(n_states), logits(n_states, n_states)
    emission = -rng.exponential(150, (*batch, n_states, 5))
    initial[..., 0] = transition[..., range(n_states), range(n_states)] = 0
    model = hmm.Model.from_logits(initial, transition, emission)
    assert_matches_scipy(rng.integers(5, size=(9, 21)), model, device, dtype)


def test_the_guard_misses_nothing_on_many_small_hard_models(device, dtype, rng):
    spread = rng.choice([3, 20, 150], (600, 1, 1))
    initial, transition, emission = -spread * rng.exponential(1, (3, 600, 3, 3)) ** 2
    model = hmm.Model.from_logits(initial[:, 0], transition, emission)
    symbols, predicted = rng.integers(3, size=(600, 30)), model.log_initial
    for column in symbols.T:
        joint = predicted + log_softmax(emission, axis=-1)[np.arange(600), :, column]
        predicted = logsumexp(joint[..., None] + log_softmax(transition, axis=-1), axis=1)
    found = hmm.log_likelihood(symbols, model, dtype=dtype, device=device)
    assert_log_close(found, logsumexp(predicted, axis=1), dtype)


@pytest.mark.parametrize("n_states", [2, 65])
@pytest.mark.parametrize("copies", [1, 140])
def test_a_state_that_underflows_and_is_needed_later(device, dtype, n_states, copies):
    emission = hmm.Categorical([[1, 0]] * (n_states - 1) + [[0.1, 0.9]])
    initial = np.r_[0.5, np.zeros(n_states - 2), 0.5]
    symbols = np.tile([0] * 330 + [1], (copies if n_states == 2 else 1, 1))
    model = hmm.Model(initial, np.eye(n_states), emission)
    found = hmm.log_likelihood(symbols, model, dtype=dtype, device=device)
    assert_log_close(found, np.full(len(symbols), -760.65158838425277), dtype)


def gaussian_table_model(initial, transition, means, values):
    """Symbol i has the unit Gaussian density of values[i]; one more symbol takes the rest."""
    table = -0.5 * (np.subtract.outer(means, values) ** 2 + np.log(2 * np.pi))
    emission = np.column_stack([table, np.log1p(-np.exp(table).sum(axis=1))])
    with np.errstate(divide="ignore"):
        return hmm.Model.from_logits(np.log(initial), np.log(transition), emission)


STICKY, LEFT_TO_RIGHT = [[0.9, 0.1], [0.1, 0.9]], [[0.9, 0.1], [0, 1]]


@pytest.mark.parametrize(
    ("initial", "transition", "means", "values", "symbols", "expected"),
    [
        ([0.5, 0.5], STICKY, [0, 3], [0, 3], [0, np.nan, 1], -4.149296224671235),
        ([0.5, 0.5], STICKY, [0, 1], [0, 40], [0, 1, 0], -764.82425333322654),
        ([1, 0], LEFT_TO_RIGHT, [0, 10], [0, 10], [0, 1, 1, 1] + [0] * 6, -160.13762997296717),
        ([1, 0], LEFT_TO_RIGHT, [0, 40], [0, 40], [1, 0], -801.94323758206721),
        ([1, 0], np.eye(2), [0, 10], [10], [0] * 20, -1018.3787706640935),
    ],
)
def test_known_values(device, dtype, initial, transition, means, values, symbols, expected):
    model = gaussian_table_model(initial, transition, means, values)
    assert_log_close(
        hmm.log_likelihood(symbols, model, dtype=dtype, device=device), expected, dtype
    )


def test_a_symbol_rarer_than_float32_can_hold(device):
    model = hmm.Model([0.5, 0.5], STICKY, hmm.Categorical([[1, 1e-40]] * 2))
    found = hmm.log_likelihood([0, 1, 1], model, dtype=np.float32, device=device)
    assert_log_close(found, 2 * np.log(1e-40), np.float32)


def test_an_impossible_sequence_is_no_failure(device, dtype):
    model = hmm.Model([1, 0], np.eye(2), hmm.Categorical([[1, 0, 0], [0, 1, 0]]))
    found = hmm.log_likelihood([[0, 0], [0, 1], [2, 0]], model, dtype=dtype, device=device)
    assert_close(found, [0, -np.inf, -np.inf], dtype, scale=1)


@pytest.mark.long
def test_ten_million_steps_in_float32(device, rng):
    # Equal rows make the symbols independent, so the answer is a count.
    weights, emission = np.array([0.3, 0.7]), rng.dirichlet(np.ones(4), 2)
    model = hmm.Model(weights, [weights] * 2, hmm.Categorical(emission))
    n_steps = 10**6 if device == "cuda" and hardware.EMULATED else 10**7
    symbols = rng.integers(4, size=n_steps)
    expected = np.bincount(symbols) @ np.log(weights @ emission)
    found = hmm.log_likelihood(symbols, model, dtype=np.float32, device=device)
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("n_states", [3, 13, 65])
@pytest.mark.parametrize("sparse", [False, True])
def test_ragged_batches_in_pieces(device, rng, small_pieces, n_states, sparse):
    model = random_model(rng, n_states, batch=(2, 1))
    if sparse:
        transition = 0.5 * (np.eye(n_states) + np.roll(np.eye(n_states), 1, axis=1))
        model = hmm.Model(np.eye(n_states)[0], transition, model.emission)
    sequences = [rng.integers(5, size=n) for n in (17, 0, 1, 40, 16, 0)]
    rows, lengths = pack(sequences)
    expected = [[scipy_forward(s, model[i, 0]) for s in sequences] for i in range(2)]
    assert_log_close(hmm.log_likelihood(rows, model, lengths=lengths, device=device), expected)
    small_pieces(10**6, members=5)
    assert_log_close(hmm.log_likelihood(rows, model, lengths=lengths, device=device), expected)


@pytest.mark.parametrize("kind", [bool, np.uint8, ">i4", np.float16])
def test_symbols_of_any_dtype(device, rng, kind):
    model, symbols = random_model(rng, 3, 300), np.array([0, 1, 1, 0])
    found = hmm.log_likelihood(symbols.astype(kind), model, dtype=float, device=device)
    assert_log_close(found, scipy_forward(symbols, model))


def test_a_masked_symbol_is_missing(device, rng):
    model, symbols = random_model(rng, 3), np.ma.masked_equal([1, 99, 2], 99)
    found = hmm.log_likelihood(symbols, model, device=device)
    assert_log_close(found, scipy_forward([1, np.nan, 2], model))


@pytest.mark.parametrize("n_states", [3, 65])
@pytest.mark.parametrize("symbol", [5, -1, 2**32, 1.5, np.inf])
def test_a_bad_symbol_is_named(device, rng, n_states, symbol):
    model, symbols = random_model(rng, n_states), np.zeros((3, 20), type(symbol))
    symbols[1, 19] = symbol
    with pytest.raises(ValueError, match=rf"observations\[1, 19\] is {symbol}.* 0 to 4"):
        hmm.log_likelihood(symbols, model, device=device)
    unchecked = hmm.log_likelihood(symbols, model, device=device, check=False)
    assert_log_close(unchecked[2], scipy_forward(symbols[2], model))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([2, -1, 3], r"lengths\[1\] is -1"), ([2, 1], "sums to 3"), ([1.5, 2.5], "whole number")],
)
def test_bad_lengths(device, rng, lengths, message):
    with pytest.raises(ValueError, match=message):
        hmm.log_likelihood([0, 1, 2, 3], random_model(rng, 3), lengths=lengths, device=device)


def test_no_sequences_and_no_steps(device, rng):
    model = random_model(rng, 3)
    assert hmm.log_likelihood(np.zeros((0, 4), int), model, device=device).shape == (0,)
    assert hmm.log_likelihood(np.zeros(0, int), model, lengths=[], device=device).shape == (0,)
    assert hmm.log_likelihood(np.zeros((2, 0), int), model, device=device).tolist() == [0, 0]
