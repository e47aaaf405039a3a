import pickle

import numpy as np
import pytest
from scipy.special import softmax

from gpustats import hmm

COINS = hmm.Categorical([[0.5, 0.5], [0.1, 0.9]])


@pytest.mark.parametrize(
    ("initial", "transition", "message"),
    [
        ([0.5, 0.4], np.eye(2), "initial sums to 0.9"),
        ([1, 0], [[1, 0], [0.5, 0.6]], r"transition\[1\] sums to 1.1"),
        ([1, 0], [[1, 0], [np.nan, 1]], r"transition\[1, 0\] is nan"),
        ([1, 0], np.eye(3), r"transition has shape \(3, 3\)"),
        ([1, 0, 0], np.eye(3), "emission has 2 states"),
        ([[1, 0]] * 3, [np.eye(2)] * 4, "do not broadcast"),
    ],
)
def test_bad_parameters_are_named(initial, transition, message):
    with pytest.raises(ValueError, match=message):
        hmm.Model(initial, transition, COINS)


def test_a_bare_table_is_not_an_emission():
    with pytest.raises(TypeError, match=r"pass hmm\.Categorical"):
        hmm.Model([1, 0], np.eye(2), np.eye(2))


def test_from_logits_takes_three_unnormalised_tables(rng):
    initial, transition, emission = 800 + rng.standard_normal((3, 3, 3))
    model = hmm.Model.from_logits(initial, transition, emission)
    assert model.batch_shape == model.emission.batch_shape == (3,)
    np.testing.assert_allclose(model[1].initial, softmax(initial[1]))
    np.testing.assert_allclose(model[1].transition, softmax(transition, axis=1))
    np.testing.assert_allclose(model[1].emission.probabilities, softmax(emission, axis=1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: hmm.Gaussian([0, 1], [1, -1]), r"covariances\[1, 0\] is -1"),
        (lambda: hmm.Gaussian([[0, 1]], [[[1, 2], [2, 1]]], "full"), "not positive definite"),
        (lambda: hmm.Gaussian([[0, 1]], np.eye(2), "full"), r"must be \(..., 1, 2, 2\)"),
        (lambda: hmm.Mixture([[0.5, 0.5]], np.zeros((1, 3, 1)), 1), "to match the weights"),
        (lambda: hmm.Poisson([1, -2]), r"rates\[1\] is -2"),
        (lambda: hmm.Categorical([[0.5, 0.5]], missing=1), "one of the 2 symbols"),
        (lambda: hmm.TimeVarying(np.eye(2)), r"must be \(..., N, S, S\)"),
        (lambda: hmm.Prior(transition=-2), "prior.transition is -2.0; it must be at least -1"),
    ],
)
def test_bad_emissions_and_priors_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("emission", [hmm.Precomputed(), hmm.Gaussian([0, 1], [[2]], "tied")])
def test_batches_of_varying_models_index_and_pickle(rng, emission):
    matrices = rng.dirichlet([1, 1], (3, 4, 2))
    model = hmm.Model([[[1, 0]], [[0, 1]]], hmm.TimeVarying(matrices), emission)
    member = pickle.loads(pickle.dumps(model))[1, 2]
    assert model.batch_shape == (2, 3) and member.initial.tolist() == [0, 1]
    assert (member.transition.matrices == matrices[2]).all()
    assert type(member.emission) is type(emission)
