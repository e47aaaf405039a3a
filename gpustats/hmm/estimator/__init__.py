"""Drop-ins for the classes of hmmlearn.hmm: thin shells over the functions of gpustats.hmm."""

import gpustats._runtime.estimators  # noqa: F401  (It says what to install if scikit-learn is absent.)
from gpustats.hmm.estimator.discrete import CategoricalHMM, MultinomialHMM, PoissonHMM
from gpustats.hmm.estimator.gaussian import GMMHMM, GaussianHMM

__all__ = ["GMMHMM", "CategoricalHMM", "GaussianHMM", "MultinomialHMM", "PoissonHMM"]
