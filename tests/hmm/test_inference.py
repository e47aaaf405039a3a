"""Going on, forecasts, draws of paths, and the shapes of batches."""

import itertools
import pickle

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from gpustats import hmm
from gpustats.hmm import _plans
from gpustats.hmm._records import Pace
from tests.accuracy import assert_close, assert_log_close
from tests.hmm.problems import left_to_right, log_table, oracle, path_score, random_model


@pytest.mark.parametrize("n_states", [3, 33])
def test_a_filter_goes_on(device, regime, rng, n_states):
    model, symbols = random_model(rng, n_states), rng.integers(5, size=(4, 20))
    first = pickle.loads(pickle.dumps(hmm.filter(symbols[:, :9], model, device=device)))
    nothing = hmm.filter(symbols[:, :0], model, after=first, device=device)
    second = hmm.filter(symbols[:, 9:], model, after=nothing, device=device)
    expected = [oracle(own, model) for own in symbols]
    assert_close(second.probabilities, [own.filtered[9:] for own in expected])
    assert_log_close(
        first.log_likelihood + second.log_likelihood, [own.log_likelihood for own in expected]
    )


def test_going_on_keeps_a_state_that_has_underflowed(device, dtype):
    model = hmm.Model([0.5, 0.5], np.eye(2), hmm.Categorical([[1, 0], [0.1, 0.9]]))
    first = hmm.filter([0] * 330, model, dtype=dtype, device=device)
    second = hmm.filter([1], model, after=first, dtype=dtype, device=device)
    assert first.probabilities[-1, 1] == 0
    assert_log_close(first.log_likelihood + second.log_likelihood, -760.65158838425277, dtype)


def test_going_on_through_transitions_that_vary(device, rng):
    model, symbols = random_model(rng, 3, n_matrices=7), rng.integers(5, size=8)
    head, short, tail = (
        hmm.Model(model.initial, hmm.TimeVarying(model.transition.matrices[own]), model.emission)
        for own in (np.s_[:4], np.s_[:3], np.s_[4:])
    )
    found = hmm.filter(
        symbols[4:], tail, after=hmm.filter(symbols[:4], head, device=device), device=device
    )
    assert_close(found.probabilities, oracle(symbols, model).filtered[4:])
    with pytest.raises(ValueError, match="as many matrices as steps"):
        hmm.filter(symbols[4:], tail, after=hmm.filter(symbols[:4], short, device=device))
    with pytest.raises(ValueError, match="3 matrices, but a sequence of 8 steps needs 7"):
        hmm.smooth(symbols, tail, device=device)


@pytest.mark.parametrize(("batch", "n_matrices"), [((), None), ((3,), None), ((), 9)])
def test_a_forecast_is_a_filter_of_missing_steps(device, rng, batch, n_matrices):
    model, lengths = random_model(rng, 3, batch=batch, n_matrices=n_matrices), [6, 0, 2]
    symbols = rng.integers(5, size=8)
    expected = [
        oracle(np.r_[own, [np.nan] * 4], model[i] if batch else model).filtered[-4:]
        for i, own in enumerate(np.split(symbols, [6, 6]))
    ]
    assert_close(hmm.forecast(symbols, model, 4, lengths=lengths, device=device), expected)


@pytest.mark.parametrize("sparse", [False, True])
def test_paths_are_drawn_from_the_posterior(rng, sparse):
    model, symbols = random_model(rng, 3), [4, 0, 2, 1]
    model = left_to_right(model) if sparse else model
    paths = np.array(list(itertools.product(range(3), repeat=4)))
    expected = softmax([path_score(path, log_table(symbols, model), model) for path in paths])
    drawn = hmm.sample_paths(symbols, model, 200_000, rng=1, device="cpu")
    counts = np.bincount(drawn @ [27, 9, 3, 1], minlength=81)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], 200_000 * expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize(("n_states", "n_matrices"), [(3, None), (3, 30), (13, None), (70, None)])
def test_draws_depend_on_neither_back_end_nor_cutting(
    device, cut, rng, small_pieces, n_states, n_matrices
):
    model, lengths = random_model(rng, n_states, n_matrices=n_matrices), [20, 0, 1, 13]
    symbols, options = rng.integers(5, size=34), {"lengths": lengths, "rng": 7}
    cut(10**9)
    expected = hmm.sample_paths(symbols, model, 3, device="cpu", **options)
    assert expected.shape == (3, 34) and (expected[0] != expected[1]).any()
    assert (hmm.sample_paths(symbols, model, 3, device=device, **options) == expected).all()
    cut(3, 2), small_pieces()
    assert (hmm.sample_paths(symbols, model, 3, device=device, **options) == expected).all()


def test_shapes_of_batches_and_of_nothing(device, rng):
    model = random_model(rng, 3, batch=(2, 1))
    for shape, batch in (((5, 4), (2, 5)), ((0, 4), (2, 0)), ((5, 0), (2, 5))):
        symbols = np.zeros(shape, int)
        assert hmm.filter(symbols, model, device=device).probabilities.shape == (
            *batch,
            shape[1],
            3,
        )
        assert hmm.smooth(symbols, model, device=device).log_likelihood.shape == batch
        assert hmm.viterbi(symbols, model, device=device).path.shape == (*batch, shape[1])
        assert hmm.sample_paths(symbols, model, 6, device=device).shape == (6, *batch, shape[1])
        assert hmm.forecast(symbols, model, 6, device=device).shape == (*batch, 6, 3)
    assert hmm.log_likelihood(np.zeros(0, int), model[0, 0], lengths=[], device=device).shape == (
        0,
    )
    assert hmm.log_likelihood(np.zeros((2, 0), int), model[0, 0], device=device).tolist() == [0, 0]


def test_data_on_the_gpu_gives_results_there(cupy, rng):
    model, symbols = random_model(rng, 3), cupy.asarray(rng.integers(5, size=(2, 40)))
    first = hmm.filter(symbols, model)
    total, gradient = hmm.log_likelihood_and_gradient(symbols, model)
    fit = hmm.fit(symbols, 3, emission=hmm.Categorical, tol=0, max_iter=2, rng=0)
    results = (
        *(*first, *hmm.filter(symbols, model, after=first), *hmm.smooth(symbols, model)),
        *(
            *hmm.viterbi(symbols, model),
            hmm.sample_paths(symbols, model),
            hmm.forecast(symbols, model),
        ),
        *(total, *gradient.values(), hmm.aic(symbols, model), hmm.em_step(symbols, model)[1]),
        *(fit.log_likelihood, fit.history, fit.n_iter),
    )
    assert all(isinstance(result, cupy.ndarray) for result in results)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([2, -1, 3], r"lengths\[1\] is -1"), ([2, 1], "sums to 3"), ([1.5, 2.5], "whole number")],
)
def test_bad_lengths(device, rng, lengths, message):
    with pytest.raises(ValueError, match=message):
        hmm.log_likelihood([0, 1, 2, 3], random_model(rng, 3), lengths=lengths, device=device)


def test_the_wrong_number_of_channels(rng):
    with pytest.raises(ValueError, match=r"shape \(4, 2\); it must be \(..., 3\)"):
        hmm.smooth(np.zeros((4, 2)), random_model(rng, 2, "diag"))


def test_only_sequences_that_would_hold_up_the_rest_are_cut():
    def longest_whole(lengths, n_states=4):
        return _plans.cutting(
            np.array(lengths), _plans.Demands(n_states, Pace(60_000, 4, 600, 2048), 1, None, False)
        )[0]

    assert longest_whole([128] * 64) == 128
    assert longest_whole([5000] * 60_000) == 5000
    assert longest_whole([10**7]) < 10**7
    assert 1000 <= longest_whole([1000] * 60_000 + [10**6]) < 10**6
    assert longest_whole([10**7], n_states=33) < 10**7
    assert longest_whole([300], n_states=33) == 300
