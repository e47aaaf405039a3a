"""Every regime against enumeration and the step-by-step oracle."""

import itertools

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp, softmax

from gpustats import hmm, pack, unpack
from gpustats._runtime.device import current_card
from tests import hardware
from tests.accuracy import assert_close, assert_log_close
from tests.hmm.problems import (
    assert_matches_oracle,
    left_to_right,
    log_table,
    oracle,
    path_score,
    random_model,
    random_rows,
)

LENGTHS = [37, 0, 1, 45, 16, 2, 0, 41, 17]
SUMS = ("log_likelihood", "filter", "smooth", "gradient")


def symbols_for(rng, lengths):
    return rng.integers(5, size=sum(lengths))


@pytest.mark.parametrize("n_matrices", [None, 5])
def test_every_path_is_counted(device, regime, rng, n_matrices):
    model, symbols = random_model(rng, 3, n_matrices=n_matrices), np.array([4, 0, 2, 2, 1, 3])
    paths = np.array(list(itertools.product(range(3), repeat=6)))
    scores = np.array([path_score(path, log_table(symbols, model), model) for path in paths])
    marginals = np.einsum("p,pts->ts", softmax(scores), paths[..., None] == np.arange(3))
    assert_close(oracle(symbols, model).smoothed, marginals)
    found = hmm.smooth(symbols, model, device=device)
    assert_close(found.probabilities, marginals)
    assert_log_close(found.log_likelihood, logsumexp(scores))
    path, score = hmm.viterbi(symbols, model, device=device)
    assert path.tolist() == paths[scores.argmax()].tolist()
    assert_log_close(score, scores.max())


@pytest.mark.parametrize(
    ("n_states", "dtype"),
    [
        (1, np.float64),
        (3, np.float32),
        (3, np.float64),
        (13, np.float32),
        (16, np.float32),
        (19, np.float64),
        (32, np.float32),
    ],
)
@pytest.mark.parametrize("batch", [(), (9,)])
def test_few_states(device, regime, rng, n_states, dtype, batch):
    model = random_model(rng, n_states, batch=batch)
    assert_matches_oracle(symbols_for(rng, LENGTHS), LENGTHS, model, device, dtype)


@pytest.mark.parametrize(
    ("n_states", "dtype", "n_sequences", "n_steps"),
    [
        (3, np.float32, 70, 45),
        (13, np.float32, 9, 70),
        (16, np.float32, 9, 70),
        (19, np.float64, 3, 90),
        (33, np.float32, 70, 5),
        (33, np.float64, 35, 5),
        (70, np.float32, 9, 6),
        (530, np.float64, 1, 2),
    ],
)
@pytest.mark.parametrize("shared", [True, False])
def test_dense_models_never_need_logs(
    device, fast_only, cut, rng, n_states, dtype, n_sequences, n_steps, shared
):
    cut(10**9)
    lengths = n_steps - np.arange(n_sequences) % 3
    model = random_model(rng, n_states, batch=() if shared else (n_sequences,))
    assert_matches_oracle(symbols_for(rng, lengths), lengths, model, device, dtype, SUMS)


@pytest.mark.parametrize("n_sequences", [3, 70])
def test_many_states_without_float64_tensor_cores(cupy, cut, rng, monkeypatch, n_sequences):
    card = current_card()._replace(fast_float64=False)
    monkeypatch.setattr("gpustats.hmm._cuda.kernels.current_card", lambda: card)
    cut(10**9)
    lengths, model = [3] * n_sequences, random_model(rng, 33)
    assert_matches_oracle(symbols_for(rng, lengths), lengths, model, "cuda", np.float32, ["smooth"])


@pytest.mark.parametrize(("n_states", "n_symbols"), [(3, 5), (3, 300), (13, 5), (16, 5)])
def test_symbols_are_tallied_whichever_way_each_sequence_went(
    device, regime, rng, n_states, n_symbols
):
    """Symbol 0 all but rules out a state that is hard to enter, and so trips the guard."""
    transition, emission = (
        rng.standard_normal((n_states, n_states)),
        rng.standard_normal((n_states, n_symbols)),
    )
    transition[1:, 0] = emission[0, 0] = -800
    model = hmm.Model.from_logits(np.zeros(n_states), transition, emission)
    lengths = [9, 1, 0, 12, 7, 2]
    symbols = rng.integers(1, n_symbols, size=sum(lengths))
    symbols[[3, 25]] = 0
    smoothed = np.concatenate([oracle(own, model).smoothed for own in unpack(symbols, lengths)])
    counts = smoothed.T @ np.eye(n_symbols)[symbols]
    expected = counts - counts.sum(axis=1, keepdims=True) * model.emission.probabilities
    found = hmm.log_likelihood_and_gradient(
        symbols, model, lengths=lengths, dtype=np.float32, device=device
    )
    assert_close(found.gradient["probabilities"], expected, np.float32)


@pytest.mark.parametrize(
    ("n_states", "dtype", "shared"), [(33, np.float32, True), (128, np.float64, False)]
)
def test_best_paths_of_dense_models_never_need_logs(
    cupy, monkeypatch, cut, rng, n_states, dtype, shared
):
    monkeypatch.setattr(
        "gpustats.hmm._cuda.kernels._FORWARD_IN_LOGS", lambda *_: lambda *_, **__: 0
    )
    cut(10**9)
    lengths, model = [65, 32, 1], random_model(rng, n_states, batch=() if shared else (3,))
    assert_matches_oracle(symbols_for(rng, lengths), lengths, model, "cuda", dtype, ["viterbi"])


def test_long_runs_of_a_best_path(device, cut, rng):
    cut(10**9)
    lengths = [70, 69, 68]
    assert_matches_oracle(
        symbols_for(rng, lengths), lengths, random_model(rng, 13), device, np.float32, ["viterbi"]
    )


@pytest.mark.parametrize(
    ("n_states", "dtype"), [(3, np.float32), (3, np.float64), (13, np.float32), (33, np.float32)]
)
@pytest.mark.parametrize("batch", [(), (9,)])
def test_hard_models(device, regime, rng, n_states, dtype, batch):
    """Probabilities over hundreds of orders of magnitude, and many zeros."""

    def logits(*shape):
        values = -rng.exponential(1, batch + shape) * rng.choice([1, 30, 400], batch + shape)
        return np.where(rng.random(values.shape) < 0.6, -np.inf, values)

    initial, transition = logits(n_states), logits(n_states, n_states)
    emission = -rng.exponential(150, (*batch, n_states, 5))
    initial[..., 0] = transition[..., range(n_states), range(n_states)] = 0
    model, lengths = hmm.Model.from_logits(initial, transition, emission), [n // 2 for n in LENGTHS]
    assert_matches_oracle(symbols_for(rng, lengths), lengths, model, device, dtype)


@pytest.mark.parametrize("n_states", [3, 13, 140])
def test_left_to_right_models(device, regime, rng, n_states):
    model, lengths = left_to_right(random_model(rng, n_states)), [20, 0, 7]
    assert_matches_oracle(symbols_for(rng, lengths), lengths, model, device, np.float32)


@pytest.mark.parametrize(("n_states", "kind"), [(13, "categorical"), (3, "diag")])
def test_long_sparse_sequences_side_by_side(device, cut, rng, n_states, kind):
    """They fill a warp, and end before, at and after a normalisation."""
    cut(10**9)
    model = left_to_right(random_model(rng, n_states, kind))
    lengths = [200, 129, 128, 127, 126, 125, 124, 100] + [66] * 24 * (n_states == 3)
    rows = random_rows(rng, model, sum(lengths), gaps=0.05)
    assert_matches_oracle(rows, lengths, model, device, np.float32, ["log_likelihood"])


def test_the_guard_misses_nothing_on_many_small_hard_models(device, dtype, regime, rng):
    spread = rng.choice([3, 20, 150], (300, 1, 1))
    initial, transition, emission = -spread * rng.exponential(1, (3, 300, 3, 3)) ** 2
    model, symbols = (
        hmm.Model.from_logits(initial[:, 0], transition, emission),
        rng.integers(3, size=(300, 14)),
    )
    assert_close(model.log_transition, log_softmax(transition, axis=-1))
    assert_matches_oracle(symbols.ravel(), [14] * 300, model, device, dtype, SUMS)


@pytest.mark.parametrize(("n_states", "batch"), [(3, ()), (3, (4,)), (33, ())])
def test_transitions_that_vary(device, regime, rng, n_states, batch):
    model, lengths = random_model(rng, n_states, batch=batch, n_matrices=10), [11, 1, 0, 8]
    assert_matches_oracle(symbols_for(rng, lengths), lengths, model, device, np.float64)


@pytest.mark.parametrize("kind", ["diag", "precomputed"])
def test_many_states_with_emissions_of_values(device, rng, kind):
    model, lengths = random_model(rng, 33, kind), [6, 0, 3]
    rows = random_rows(rng, model, 9, np.float32, gaps=0.2)
    assert_matches_oracle(rows, lengths, model, device, np.float32, ["smooth", "gradient"])


@pytest.mark.long
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("n_states", [1024, 1100])
def test_a_thousand_states(where, rng, n_states):
    lengths = [5, 3, 4]
    assert_matches_oracle(
        symbols_for(rng, lengths), lengths, random_model(rng, n_states), where, np.float32
    )


@pytest.mark.parametrize("n_states", [3, 33])
@pytest.mark.parametrize("sparse", [False, True])
def test_broadcast_batches_in_pieces(device, regime, rng, small_pieces, n_states, sparse):
    model = random_model(rng, n_states, batch=(2, 1))
    model = left_to_right(model) if sparse else model
    sequences = [rng.integers(5, size=n) for n in (7, 0, 1, 9, 6, 0)]
    rows, lengths = pack(sequences)
    answers = [[oracle(own, model[i, 0]) for own in sequences] for i in range(2)]
    totals = np.array([[own.log_likelihood for own in each] for each in answers])
    options = {"lengths": lengths, "device": device, "dtype": np.float32}
    whole = hmm.log_likelihood_and_gradient(rows, model, **options).gradient
    small_pieces(3000, members=8)
    found = hmm.smooth(rows, model, **options)
    assert_log_close(found.log_likelihood, totals, np.float32)
    expected = [np.concatenate([own.smoothed for own in each]) for each in answers]
    assert_close(found.probabilities, expected, np.float32)
    scores = hmm.viterbi(rows, model, **options).log_probability
    assert_log_close(scores, [[own.best for own in each] for each in answers], np.float32)
    pooled, gradient = hmm.log_likelihood_and_gradient(rows, model, **options)
    assert_log_close(pooled, totals.sum(axis=1, keepdims=True), np.float32)
    for name, values in whole.items():
        assert_close(gradient[name], values, np.float32, scale=10)


@pytest.mark.parametrize("n_states", [40, pytest.param(256, marks=pytest.mark.gpu)])
def test_tensor_cores_lose_about_one_rounding_a_step_in_float32(cupy, rng, n_states):
    model, symbols = random_model(rng, n_states), rng.integers(5, size=(8, 60))
    found = hmm.log_likelihood(symbols, model, dtype=np.float32, device="cuda")
    expected = hmm.log_likelihood(symbols, model, device="cpu")
    assert abs(found - expected).max() < 60 * 2 * np.finfo(np.float32).eps


def test_counts_over_thousands_of_steps_and_of_sequences(device, cut, rng):
    cut(10**9)
    model = random_model(rng, 3)
    for symbols in (rng.integers(5, size=(2, 2100)), rng.integers(5, size=(1300, 3))):
        lengths = [symbols.shape[1]] * len(symbols)
        assert_matches_oracle(symbols.ravel(), lengths, model, device, np.float32, ["gradient"])
        found = hmm.em_step(symbols, model, dtype=np.float32, device=device).model.emission
        expected = hmm.em_step(symbols, model, device="cpu").model.emission
        assert_close(found.probabilities, expected.probabilities, np.float32)


@pytest.mark.long
def test_ten_million_steps_in_float32(device, rng):
    # Equal rows make the symbols independent, so the answers are counts.
    weights, emission = np.array([0.3, 0.7]), rng.dirichlet(np.ones(4), 2)
    model = hmm.Model(weights, [weights] * 2, hmm.Categorical(emission))
    n_steps = 10**5 if device == "cuda" and hardware.EMULATED else 10**7
    symbols, joint = rng.integers(4, size=n_steps), weights[:, None] * emission
    counts, options = np.bincount(symbols), {"dtype": np.float32, "device": device}
    found = hmm.log_likelihood(symbols, model, **options)
    assert found == pytest.approx(counts @ np.log(joint.sum(axis=0)), rel=1e-6)
    path, score = hmm.viterbi(symbols, model, **options)
    assert score == pytest.approx(counts @ np.log(joint.max(axis=0)), rel=1e-6)
    assert (path == joint.argmax(axis=0)[symbols]).all()
    expected = joint / joint.sum(axis=0) * counts
    found = hmm.em_step(symbols, model, **options).model.emission.probabilities
    assert_close(found, expected / expected.sum(axis=1, keepdims=True), np.float32)


@pytest.mark.long
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("n_states", "lengths"), [(4, [200_000]), (13, [30_000, 1, 700, 33]), (50, [400] * 20)]
)
def test_hmmlearn_on_large_problems(where, dtype, rng, n_states, lengths):
    peer = pytest.importorskip("hmmlearn.hmm").CategoricalHMM(n_states, implementation="scaling")
    model, symbols = random_model(rng, n_states), symbols_for(rng, lengths)[:, None]
    peer.startprob_, peer.transmat_ = model.initial, model.transition
    peer.emissionprob_ = model.emission.probabilities
    options = {"lengths": lengths, "dtype": dtype, "device": where}
    (total, probabilities), found = (
        peer.score_samples(symbols, lengths),
        hmm.smooth(symbols, model, **options),
    )
    assert_close(found.probabilities, probabilities, dtype)
    assert_log_close(found.log_likelihood.sum(), total, dtype)
    best, (paths, scores) = peer.decode(symbols, lengths)[0], hmm.viterbi(symbols, model, **options)
    table, first = model.emission.log_probabilities.T[symbols[:, 0]], np.cumsum(lengths)[:-1]
    rescored = sum(
        map(path_score, np.split(paths, first), np.split(table, first), [model] * len(lengths))
    )
    assert scores.sum() == pytest.approx(best, rel=1e-6) and rescored == pytest.approx(
        best, rel=1e-9
    )


@pytest.mark.long
@pytest.mark.gpu
def test_a_chromosome_is_decoded_and_fitted(cupy, rng):
    """It repeats one stretch, so its answers follow from those of a few repeats on the CPU."""
    model, stretch = random_model(rng, 4), rng.integers(5, size=10_000, dtype=np.uint8)
    few = [np.tile(stretch, n) for n in (2, 3)]
    chromosome = cupy.asarray(np.tile(stretch, 25_000))

    def extended(values):
        return values[0] + 24_998 * (values[1] - values[0])

    path, score = hmm.viterbi(chromosome, model, dtype=np.float32)
    best = [hmm.viterbi(own, model, device="cpu").log_probability for own in few]
    assert float(score) == pytest.approx(extended(best), rel=1e-6)
    tail = path[-30_000:].get()
    assert path_score(tail, log_table(few[1], model), model) > best[1] - 10
    fit = hmm.fit(chromosome, 4, init=model, tol=0, max_iter=2, dtype=np.float32)
    totals = [hmm.log_likelihood(own, fit.model, device="cpu") for own in few]
    assert float(fit.log_likelihood) == pytest.approx(extended(totals), rel=1e-6)
    expected = hmm.fit(few[1], 4, init=model, tol=0, max_iter=2, device="cpu").model
    np.testing.assert_allclose(fit.model.transition, expected.transition, atol=1e-3)


def test_zero_emissions_of_many_states_leave_nothing_behind(device, rng):
    """Each symbol has one state, so the path is known, however much likelier the others are."""
    transition = np.where(np.eye(40), 1, 1e-20)
    model = hmm.Model(np.full(40, 1 / 40), transition, hmm.Categorical(np.eye(40)))
    symbols = rng.integers(40, size=(3, 30))
    expected = np.log(transition[symbols[:, :-1], symbols[:, 1:]]).sum(axis=1) - np.log(40)
    found = hmm.smooth(symbols, model, dtype=np.float32, device=device)
    np.testing.assert_allclose(found.log_likelihood, expected, rtol=1e-6)
    np.testing.assert_allclose(found.probabilities, np.eye(40)[symbols], rtol=1e-6, atol=0)
