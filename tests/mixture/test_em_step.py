import numpy as np
import pytest

from gpustats import NumericalError, NumericalWarning, mixture
from gpustats.mixture._data import Data, Sample, groups
from gpustats.mixture._em import Runs, unpack
from gpustats.mixture._records import IterationRule, State
from tests.accuracy import assert_log_close
from tests.mixture.problems import (
    assert_same_model,
    of_type,
    random_problem,
    scipy_em_step,
    two_clusters,
)


def assert_step_matches_scipy(x, model, device):
    found, total = mixture.em_step(x, model, device=device)
    expected, expected_total = scipy_em_step(x, model)
    assert_same_model(found, expected, x.dtype.type)
    assert_log_close(total, expected_total, x.dtype.type, len(x))


@pytest.mark.parametrize(
    ("n_rows", "n_dims", "n_components"),
    [
        *[(31, 1, 1), (65, 2, 2), (1500, 8, 5), (513, 7, 3), (400, 12, 2), (700, 1, 30)],
        *[
            (700, 2, 33),
            (257, 13, 3),
            (900, 17, 2),
            (600, 70, 2),
        ],  # past the registers, and the chip
    ],
)
def test_a_step_matches_scipy_far_from_zero(device, dtype, rng, n_rows, n_dims, n_components):
    x, model = random_problem(rng, n_rows, n_dims, n_components, dtype, shift=3000)
    assert_step_matches_scipy(x, model, device)


@pytest.mark.parametrize("kind", ["tied", "diag", "spherical"])
@pytest.mark.parametrize(
    ("n_rows", "n_dims", "n_components"), [(65, 2, 2), (700, 2, 33), (300, 70, 3)]
)
def test_the_other_covariance_types(device, dtype, rng, kind, n_rows, n_dims, n_components):
    x, model = random_problem(rng, n_rows, n_dims, n_components, dtype, 3000, kind)
    assert_step_matches_scipy(x, model, device)


@pytest.mark.parametrize("n_dims", [2, 70])
def test_clusters_a_million_deviations_apart(device, dtype, rng, kind, n_dims):
    x, model = random_problem(rng, 400, n_dims, 2, kind=kind)
    means = model.means.copy()
    means[0, 1], x[:200, 1] = 1e6, x[:200, 1] + 1e6
    model = mixture.Model(model.weights, means, model.covariances, kind)
    assert_step_matches_scipy(x.astype(dtype), model, device)


def test_a_model_far_from_float32_data_loses_no_digits(device, rng, kind):
    x = (two_clusters(rng) + 3000).astype(np.float32)
    model = of_type(kind, [0.5, 0.5], [[2800, 3208], [3208, 2800]], np.array([np.eye(2)] * 2))
    assert_step_matches_scipy(x, model, device)
    model = mixture.Model([0.5, 0.5], [[0, 6008], [6008, 0]], [np.eye(2)] * 2)
    assert_step_matches_scipy(x, model, device)


def test_distances_that_overflow_float32(device, rng):
    x = (1e25 * rng.standard_normal((65, 2))).astype(np.float32)
    assert_step_matches_scipy(x, mixture.Model([1], [[0, 0]], [np.eye(2)]), device)


@pytest.mark.parametrize("n_dims", [2, 13])
def test_a_batch_broadcasts_and_pieces_change_nothing(device, rng, small_pieces, n_dims):
    problems = [random_problem(rng, 70, n_dims, 2) for _ in range(3)]
    x = np.stack([x for x, _ in problems[:2]])[:, None]
    means = np.stack([model.means for _, model in problems])
    models = mixture.Model([0.4, 0.6], means, problems[0][1].covariances)
    whole, totals = mixture.em_step(x, models, device=device)
    assert whole.batch_shape == totals.shape == (2, 3)
    for i, j in np.ndindex(2, 3):
        expected, total = scipy_em_step(x[i, 0], models[j])
        assert_same_model(whole[i, j], expected)
        assert_log_close(totals[i, j], total)
    small_pieces(20_000, members=32)
    assert_same_model(mixture.em_step(x, models, device=device).model, whole)


def test_a_step_can_be_made_from_the_merged_statistics_of_pieces(device, rng):
    x, model = random_problem(rng, 300, 9, 3)
    layout, rule, parts = model._layout, IterationRule(0.0, 0.0, 1), []
    with Sample.of(x, None).call(device, True) as call:
        for rows in (x[:100], x[100:]):
            data = Data(call, Sample.of(rows, None), None, True)
            runs = Runs.from_model(data, model, slice(0, 1))
            [(_, group)] = groups(call, runs.members)
            state = State(runs.parameters, call.blank((1, 1)), None, None)
            parts.append(call.backend.accumulate(data.rows, group, layout, state, rule.mode))
        call.backend.update(parts[0].merge(parts[1]), group, layout, state, rule)
        found = mixture.Model.from_logits(*unpack(data, runs, rule)[:3])[0]
    assert_same_model(found, scipy_em_step(x, model)[0])


def test_only_the_doubtful_members_of_a_batch_are_redone(device, rng):
    x = np.stack([two_clusters(rng)] * 2).astype(np.float32)
    models = mixture.Model([0.5, 0.5], [[[0, 0], [8, 8]], [[0, 6008], [6008, 0]]], [np.eye(2)] * 2)
    found = mixture.em_step(x, models, device=device).model
    for i in range(2):
        assert_same_model(found[i], scipy_em_step(x[i], models[i])[0], np.float32)


@pytest.mark.parametrize("weights", [[1, 0], [0.5, 0.5]])
@pytest.mark.parametrize("kind", ["full", "diag", "spherical"])
def test_a_component_without_rows_keeps_its_parameters(device, dtype, rng, weights, kind):
    x = rng.standard_normal((65, 2)).astype(dtype)
    model = of_type(kind, weights, [[0, 0], [500, 500]], np.array([np.eye(2), 2 * np.eye(2)]))
    found = mixture.em_step(x, model, device=device).model
    np.testing.assert_array_equal(found.weights, [1, 0])
    np.testing.assert_array_equal(found.means[1], model.means[1])
    np.testing.assert_array_equal(found.covariances[1], model.covariances[1])


def test_a_failed_member_is_named_marked_and_passed_on(device, dtype, rng):
    x = rng.standard_normal((3, 65, 2)).astype(dtype)
    x[1, :, 1] = x[1, :, 0]
    model = mixture.Model([1], [[0, 0]], [np.eye(2)])
    with pytest.warns(NumericalWarning, match="EM failed for member 1,.*reg_covar") as caught:
        model, _ = mixture.em_step(x, model, reg_covar=0, device=device)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert model.failed.tolist() == [False, True, False]
    again, totals = mixture.em_step(x, model, device=device)
    assert again.failed.tolist() == np.isnan(totals).tolist() == [False, True, False]
    assert np.isnan(mixture.logpdf(x, model, device=device)).all(axis=1).tolist() == [0, 1, 0]
    assert (mixture.predict(x, model, device=device)[1] == -1).all()
    assert mixture.fit(x, 1, init=model, device=device).stop_reason[1] == "failed"
    with pytest.raises(NumericalError, match="EM failed"):
        mixture.em_step(x[1], model[0], reg_covar=0, device=device)


@pytest.mark.parametrize("value", [np.inf, -np.inf])
@pytest.mark.parametrize("n_dims", [2, 13])
def test_bad_data_is_named_by_every_function(device, dtype, rng, n_dims, value):
    x, model = random_problem(rng, 70, n_dims, 2, dtype)
    x[69, 1] = value
    for function in (mixture.em_step, mixture.logpdf, mixture.predict, mixture.responsibilities):
        with pytest.raises(ValueError, match=rf"x\[69, 1\] is {value}"):
            function(x, model, device=device)
    with pytest.raises(ValueError, match=rf"x\[69, 1\] is {value}"):
        mixture.fit(x, 2, device=device)


def test_an_empty_batch(device, rng):
    _, model = random_problem(rng, 1, 2, 2)
    found, totals = mixture.em_step(np.zeros((0, 5, 2)), model, device=device)
    assert found.means.shape == (0, 2, 2) and totals.shape == (0,)
    assert mixture.fit(np.zeros((0, 5, 2)), 2, device=device).n_iter.shape == (0,)
    with pytest.raises(ValueError, match="x has 0 rows"):
        mixture.em_step(np.zeros((0, 2)), model, device=device)
