"""The kernels agree with the reference at random shapes. Each shape is a build, so they are few."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustats import gp, hmm, mixture, smc
from tests.normal.problems import assert_matches_the_reference
from tests.properties import cases
from tests.results import assert_same

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("cupy")]
few = cases.examples(5)


def assert_agree(function, data, *arguments, dtype=np.float64, **options):
    found, expected = (
        function(data.astype(dtype), *arguments, **options, dtype=dtype, device=device)
        for device in ("cuda", "cpu")
    )
    assert_same(found, expected, dtype)


@few
@given(cases.gaussians(), cases.dtypes)
def test_normal(problem, dtype):
    assert_matches_the_reference(problem, dtype, "cuda")


@few
@given(cases.mixtures(), cases.dtypes)
def test_mixture(case, dtype):
    for function in (mixture.logpdf, mixture.responsibilities, mixture.em_step):
        assert_agree(function, *case, dtype=dtype)


@few
@given(cases.chains(), cases.dtypes)
def test_hmm(case, dtype):
    rows, lengths, model = case
    for function in (hmm.smooth, hmm.log_likelihood_and_gradient):
        assert_agree(function, rows, model, lengths=lengths, dtype=dtype)


@few
@given(cases.regressions(), cases.dtypes)
def test_gp(case, dtype):
    x, y, x_new, covariance = case
    assert_agree(gp.predict, x, y, x_new, covariance, noise=0.3, dtype=dtype)
    assert_agree(gp.log_marginal_likelihood_and_gradient, x, y, covariance, noise=0.3, dtype=dtype)


@few
@given(cases.state_spaces(), st.integers(1, 400))
def test_smc(case, n_particles):
    """In float32, rounding would give some particle another ancestor."""
    assert_agree(smc.filter, *case, n_particles=n_particles, rng=1)
