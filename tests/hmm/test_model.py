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
