"""Hypothesis strategies for each family's problems, from tiny sizes to ones past two warps."""

import os

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from gpustats import gp
from tests.gp import problems as gp_problems
from tests.hmm import problems as hmm_problems
from tests.mixture import problems as mixture_problems
from tests.normal.problems import DENSITIES, SAMPLERS, Problem
from tests.smc import problems as smc_problems

ASKED = int(os.environ.get("GPUSTATS_EXAMPLES", 0))


def examples(count):
    """The same ones in every run, unless GPUSTATS_EXAMPLES asks for that many fresh ones."""
    return settings(
        max_examples=ASKED or count,
        derandomize=not ASKED,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


generators = st.integers(0, 2**32).map(np.random.default_rng)
members = st.integers(1, 4)
amounts = st.integers(1, 70)
dtypes = st.sampled_from([np.float32, np.float64])


@st.composite
def gaussians(draw, names=(*SAMPLERS, *DENSITIES)):
    full = draw(st.booleans())
    return Problem.of(
        draw(st.sampled_from(names)),
        draw(generators),
        full,
        rows=(draw(members),),
        n_components=draw(st.integers(1, 6)),
        n_dims=draw(st.integers(1, 12) if full else amounts),
    )


@st.composite
def mixtures(draw, types=mixture_problems.TYPES):
    """(B, N, D) rows, some with gaps, and one model."""
    rng, n_members, n_rows = draw(generators), draw(members), 30 + draw(amounts)
    sizes, kind = (draw(st.integers(1, 10)), draw(st.integers(1, 6))), draw(st.sampled_from(types))
    x, model = mixture_problems.random_problem(rng, n_members * n_rows, *sizes, kind=kind)
    x = x.reshape(n_members, n_rows, -1)
    return mixture_problems.with_gaps(rng, x) if draw(st.booleans()) else x, model


@st.composite
def chains(draw, kinds=hmm_problems.KINDS):
    """The rows of a ragged batch, its lengths, and one model."""
    rng, lengths = draw(generators), draw(st.lists(amounts, min_size=1, max_size=4))
    n_states, kind = draw(st.integers(1, 40)), draw(st.sampled_from(kinds))
    model = hmm_problems.random_model(rng, n_states, kind, n_dims=draw(st.integers(2, 4)))
    gaps = draw(st.sampled_from([0, 0.2]))
    return hmm_problems.random_rows(rng, model, sum(lengths), gaps=gaps), lengths, model


@st.composite
def regressions(draw):
    """x, y, x_new and a stationary covariance."""
    rng, n_dims = draw(generators), draw(st.integers(1, 5))
    data = gp_problems.random_data(
        rng, (draw(members),), draw(amounts), draw(amounts), n_dims, offset=0
    )
    kind = draw(st.sampled_from([gp.RBF, gp.Matern, gp.RationalQuadratic]))
    return *data, kind(rng.uniform(1, 3, n_dims), rng.uniform(0.5, 2))


@st.composite
def state_spaces(draw):
    """(B, T, E) observations with gaps, and one linear-Gaussian model."""
    rng, n_observed = draw(generators), draw(st.integers(1, 3))
    model = smc_problems.random_model(rng, draw(st.integers(1, 5)), n_observed)
    return smc_problems.gappy_observations(rng, (draw(members),), n_observed), model
