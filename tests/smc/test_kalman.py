import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from gpustats import smc
from tests.accuracy import assert_close, assert_log_close
from tests.smc.problems import (
    RANDOM_WALK,
    TWO_RANDOM_WALKS,
    gappy_observations,
    nile_problem,
    random_model,
)


def test_statsmodels_with_missing_channels(rng):
    models, observations = random_model(rng, 4, 3, (2,)), gappy_observations(rng, (2,), 3)
    found = smc.kalman_filter(observations, models)
    for result, series, model in zip(found, observations, models, strict=True):
        moving = model.transition_matrix
        oracle = KalmanFilter(
            3,
            4,
            design=model.observation_matrix,
            obs_cov=model.observation_covariance,
            transition=moving,
            selection=np.eye(4),
            state_cov=model.process_covariance,
        )
        oracle.bind(series)
        predicted = moving @ model.initial_covariance @ moving.T + model.process_covariance
        oracle.initialize_known(moving @ model.initial_mean, predicted)
        expected = oracle.filter()
        assert_log_close(result.log_likelihood, expected.llf)
        assert_close(result.mean, expected.filtered_state.T)
        assert_close(result.covariance, expected.filtered_state_cov.T)
        assert_close(result.variance, expected.filtered_state_cov.diagonal())


@pytest.mark.parametrize(
    ("observations", "model", "expected"),
    [
        ([0.5, np.nan, 1], RANDOM_WALK, -2.953689),
        ([[0.5, np.nan]], TWO_RANDOM_WALKS, -1.328012),
        ([0.5, -0.3, 1, 2], RANDOM_WALK, -6.169229),
        (*nile_problem(), -632.545625),
    ],
)
def test_known_values(observations, model, expected):
    assert smc.kalman_filter(observations, model).log_likelihood == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transition_matrix": np.eye(3)}, "transition_matrix has shape"),
        ({"transition_matrix": [[1, np.nan], [0, 1]]}, r"transition_matrix\[0, 1\] is nan"),
        ({"process_covariance": [[1, 2], [2, 1]]}, "process_covariance is not positive semi"),
        ({"process_covariance": [[1e6, 0], [0, -1e-9]]}, "process_covariance is not positive semi"),
        ({"initial_covariance": [[0, 1e-9], [1e-9, 1]]}, "initial_covariance is not positive semi"),
        ({"observation_covariance": [[1, 2], [2, 1]]}, "not positive semidefinite"),
        ({"initial_mean": 0}, "initial_mean has shape"),
    ],
)
def test_bad_parameters_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        smc.LinearGaussian(**TWO_RANDOM_WALKS._fields() | change)
