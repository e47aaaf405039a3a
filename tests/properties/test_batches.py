"""Where nothing is drawn, a batch gives what its members give alone."""

import numpy as np
import pytest
from hypothesis import given

from gpustats import gp, hmm, mixture, normal, smc, unpack
from tests.normal.problems import DENSITIES
from tests.properties import cases
from tests.results import arrays_in, assert_same

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("where")]
several = cases.examples(20)


def assert_each_alone(function, *batches):
    whole = arrays_in(function(*batches))
    for i, member in enumerate(zip(*batches, strict=True)):
        own = {name: a if isinstance(a, str) else a[i] for name, a in whole.items()}
        assert_same(own, arrays_in(function(*member)))


@several
@given(cases.gaussians(DENSITIES))
def test_normal(problem):
    def density(*arrays):
        return getattr(normal, problem.name)(**dict(zip(problem.arrays, arrays, strict=True)))

    assert_each_alone(density, *problem.arrays.values())


@several
@given(cases.mixtures())
def test_mixture(case):
    x, model = case
    for function in (mixture.logpdf, mixture.impute, mixture.bic, mixture.em_step):
        assert_each_alone(lambda x, function=function: function(x, model), x)


@several
@given(cases.chains())
def test_hmm(case):
    rows, lengths, model = case
    for function in (hmm.smooth, hmm.viterbi):
        steps, totals = function(rows, model, lengths=lengths)
        alone = [function(sequence, model) for sequence in unpack(rows, lengths)]
        assert_same(list(zip(unpack(steps, lengths), totals, strict=True)), alone)


@several
@given(cases.regressions())
def test_gp(case):
    x, y, x_new, covariance = case
    noise = np.linspace(0.1, 1, len(x))

    def predict(x, y, x_new, noise):
        posterior = gp.condition(x, y, covariance, noise=noise)
        return (
            posterior.log_marginal_likelihood,
            posterior.predict(x_new),
            posterior.leave_one_out(),
        )

    assert_each_alone(predict, x, y, x_new, noise)


@several
@given(cases.state_spaces())
def test_smc(case):
    observations, model = case
    assert_each_alone(lambda series: smc.kalman_filter(series, model), observations)
