"""Emissions that the user evaluates."""

from dataclasses import dataclass

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, Shape
from gpustats.hmm.emissions.base import Emission, screen_rows


@dataclass(frozen=True)
class Precomputed(Emission):
    """Any emissions: the observations are their log-likelihoods under each state, (..., T, S).

    ``-inf`` rules a state out, and a row of NaN is missing. The log-likelihood's gradient with
    respect to the table is what `smooth` returns.
    """

    def _row_shape(self, n_states: int) -> Shape:
        return (n_states,)

    def _screen(self, observations: Array) -> None:
        checks.screen(observations, np.isposinf, "observations", "it must be finite or -inf.")
        screen_rows(observations, np.isfinite, "a missing step is NaN for every state.")
