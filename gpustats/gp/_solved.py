"""What a `Posterior` asks of a solver."""

from collections.abc import Callable, Hashable
from typing import Protocol

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats.gp._backend import Call
from gpustats.gp._data import Data, Queries
from gpustats.gp._records import Moments, Priors


class Solved(Protocol):
    """GPs that have seen data in which each member has its own rows and its own row of priors.

    Results for new points are on the back end, by member and then by point, with the outputs last.
    """

    place: Hashable

    def summarised(self, call: Call) -> Array:
        """(tasks, 2): the log marginal likelihood and the jitter, by member and then by output."""

    def predict(self, call: Call, queries: Queries, term: int | None, spreads: bool) -> Moments:
        """Of the function or of one of its terms. The variance may be None unless it `spreads`."""

    def covariances(self, call: Call, queries: Queries, noise: np.ndarray) -> Array:
        """(members, copies, M, M, outputs). `noise` (members,) is added to the diagonals."""

    def slopes(self, call: Call, queries: Queries) -> Moments:
        """(new points, D, outputs) derivatives."""

    def deviations(self, call: Call, queries: Queries, n_samples: int, key: np.uint64) -> Array:
        """Draws less their mean: (n_samples, new points, outputs), maybe on the host."""

    def held_out(self, call: Call, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The function at each point given the others, on the host. All are flat, like y."""

    def whitened(self, call: Call) -> np.ndarray:
        """(rows, outputs) on the host: y less the mean, as independent standard normals, with zeros
        for what is missing. A member's rows are in an order that its outputs share."""


Solve = Callable[[Data, Priors], Solved]
