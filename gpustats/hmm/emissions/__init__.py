"""What a hidden Markov model's states emit: one file for each family of distributions."""

from gpustats.hmm.emissions.base import Emission
from gpustats.hmm.emissions.categorical import Categorical
from gpustats.hmm.emissions.counts import Multinomial, Poisson
from gpustats.hmm.emissions.gaussian import Gaussian, Mixture
from gpustats.hmm.emissions.precomputed import Precomputed

__all__ = [
    "Categorical",
    "Emission",
    "Gaussian",
    "Mixture",
    "Multinomial",
    "Poisson",
    "Precomputed",
]
