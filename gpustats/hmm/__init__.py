"""Hidden Markov models."""

from gpustats.hmm.inference import log_likelihood
from gpustats.hmm.model import Categorical, Model

__all__ = ["Categorical", "Model", "log_likelihood"]
