import dataclasses
import pickle

import numpy as np
import pytest

from gpustats import mixture

GOOD = {"weights": [0.25, 0.75], "means": [[0, 0], [1, 1]], "covariances": [np.eye(2)] * 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": [0.5, 0.6]}, "weights sums to 1.1"),
        ({"weights": [1.5, -0.5]}, r"weights\[1\] is -0.5"),
        ({"weights": [1.0]}, "means has shape"),
        ({"means": [[0, 0], [np.nan, 1]]}, r"means\[1, 0\] is nan"),
        ({"covariances": [np.eye(2), [[1, 2], [2, 1]]]}, r"covariances\[1\] .* eigenvalue is -1"),
        ({"covariances": [np.eye(2), np.ones((2, 2))]}, "not positive definite"),
        ({"covariances": [np.eye(2), [[1, 0.5], [0, 1]]]}, r"covariances\[1, 0, 1\].*symmetric"),
        ({"covariances": np.eye(2)}, "covariances has shape"),
        ({"covariances": np.ones((2, 3))}, "covariances has shape"),
        ({"covariance_type": "round"}, "covariance_type is 'round'"),
        ({"covariance_type": "spherical", "covariances": [1, 2, 3]}, r"must be \(..., 2\)"),
        ({"covariance_type": "diag", "covariances": [[1, 1], [0, 1]]}, r"\[1, 0\] is 0.0"),
        ({"covariance_type": "tied", "covariances": np.ones((2, 2))}, "not positive definite"),
    ],
)
def test_bad_parameters_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        mixture.Model(**GOOD | change)


def test_from_logits():
    model = mixture.Model.from_logits([900, 900 + np.log(3)], GOOD["means"], GOOD["covariances"])
    np.testing.assert_allclose(model.weights, GOOD["weights"])


def test_a_model_is_a_frozen_copy():
    means = np.zeros((2, 2))
    model = mixture.Model(**GOOD | {"means": means})
    means[0] = 7
    for copy in (model, pickle.loads(pickle.dumps(model)), dataclasses.replace(model)):
        assert not copy.means.any()
        with pytest.raises(ValueError, match="read-only"):
            copy.means[0] = 7
        with pytest.raises(dataclasses.FrozenInstanceError):
            copy.means = means


def test_a_batch_indexes_like_an_array(rng):
    means = rng.standard_normal((3, 4, 2, 2))
    model = mixture.Model(**GOOD | {"means": means})
    assert len(model) == 3 and [member.batch_shape for member in model] == [(4,)] * 3
    np.testing.assert_array_equal(model[..., 1].means, means[:, 1])
    np.testing.assert_array_equal(model[[2, 0], 1:].means, means[[2, 0], 1:])
    assert model[0, 0].weights.tolist() == GOOD["weights"]
    with pytest.raises(IndexError):
        model[0, 0, 0]
