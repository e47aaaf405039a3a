"""Other units, another origin and another order change an answer as the mathematics says."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustats import gp, hmm, mixture, normal, smc
from tests.hmm.problems import TYPES
from tests.properties import cases
from tests.results import assert_same

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("where")]
several = cases.examples(20)
scales = st.floats(-8, 8).map(lambda power: 10**power)
shifts = st.floats(-1000, 1000)  # Before scaling.


@several
@given(cases.gaussians(["sample_mixture"]), shifts, scales)
def test_draws_move_with_their_gaussians(problem, shift, scale):
    arrays = dict(problem.arrays, mean=(problem.arrays["mean"] + shift) * scale)
    if "cholesky" in arrays:
        arrays["cholesky"] = arrays["cholesky"] * scale
    else:
        arrays["log_var"] = arrays["log_var"] + 2 * np.log(scale)
    z, log_q, component = normal.sample_mixture(**arrays, rng=0)
    undone = z / scale - shift, log_q + z.shape[-1] * np.log(scale), component
    assert_same(undone, normal.sample_mixture(**problem.arrays, rng=0))


@several
@given(cases.mixtures(), shifts, scales, cases.generators)
def test_an_em_step_moves_with_its_rows(case, shift, scale, rng):
    x, model = case
    kind, order = model.covariance_type, rng.permutation(model.n_components)
    covariances = model.covariances if kind == "tied" else model.covariances[order]
    moved = mixture.Model(
        model.weights[order], (model.means[order] + shift) * scale, covariances * scale**2, kind
    )
    rows = (rng.permutation(x, axis=1) + shift) * scale
    found, total = mixture.em_step(rows, moved, reg_covar=0.01 * scale**2)
    expected, expected_total = mixture.em_step(x, model, reg_covar=0.01)
    assert_same(total + np.isfinite(x).sum(axis=(1, 2)) * np.log(scale), expected_total)
    assert_same(found.weights, expected.weights[:, order])
    assert_same(found.means / scale - shift, expected.means[:, order])
    order = slice(None) if kind == "tied" else order
    assert_same(found.covariances / scale**2, expected.covariances[:, order])


@several
@given(cases.chains(TYPES), shifts, scales, cases.generators)
def test_states_keep_their_probabilities(case, shift, scale, rng):
    rows, lengths, model = case
    emission, order = model.emission, rng.permutation(model.n_states)
    kind = emission.covariance_type
    covariances = emission.covariances if kind == "tied" else emission.covariances[order]
    moved = hmm.Model(
        model.initial[order],
        model.transition[order][:, order],
        hmm.Gaussian((emission.means[order] + shift) * scale, covariances * scale**2, kind),
    )
    found, totals = hmm.smooth((rows + shift) * scale, moved, lengths=lengths)
    expected, expected_totals = hmm.smooth(rows, model, lengths=lengths)
    assert_same(found, expected[:, order])
    assert_same(totals.sum() + np.isfinite(rows).sum() * np.log(scale), expected_totals.sum())


@several
@given(cases.regressions(), shifts, scales, scales, cases.generators)
def test_a_gp_moves_with_both_axes(case, shift, across, up, rng):
    x, y, x_new, covariance = case
    order = rng.permutation(x.shape[1])
    moved = covariance.replace(
        {"lengthscale": covariance.lengthscale * across, "variance": covariance.variance * up**2}
    )
    data = (x[:, order] + shift) * across, (y[:, order] + shift) * up
    found = gp.condition(*data, moved, noise=0.3 * up**2, mean=shift * up)
    expected = gp.condition(x, y, covariance, noise=0.3)
    mean, variance = found.predict((x_new + shift) * across)
    assert_same((mean / up - shift, variance / up**2), expected.predict(x_new))
    total = found.log_marginal_likelihood + len(order) * np.log(up)
    assert_same(total, expected.log_marginal_likelihood)


@several
@given(cases.state_spaces(), scales, cases.generators)
def test_a_filter_ignores_its_channels_units_and_order(case, scale, rng):
    observations, model = case
    order = rng.permutation(model.observation_size)
    moved = smc.LinearGaussian(
        model.transition_matrix,
        model.process_covariance,
        model.observation_matrix[order] * scale,
        model.observation_covariance[order][:, order] * scale**2,
        model.initial_mean,
        model.initial_covariance,
    )
    found = smc.filter(observations[..., order] * scale, moved, n_particles=100, rng=0)
    expected = smc.filter(observations, model, n_particles=100, rng=0)
    assert_same((found.mean, found.ess), (expected.mean, expected.ess))
    total = found.log_likelihood + np.isfinite(observations).sum(axis=(1, 2)) * np.log(scale)
    assert_same(total, expected.log_likelihood)
