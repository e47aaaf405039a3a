"""The options that every function of `gp` shares, and the problem that they make of the data."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import checks
from gpustats._runtime.arrays import FLOAT32, FLOAT64, Array, working_dtype
from gpustats.gp._backend import Call
from gpustats.gp._data import Data
from gpustats.gp._records import JITTER_ATTEMPTS, Problem, Structure

N_NEIGHBOURS = 30


class Settings(NamedTuple):
    jitter: bool
    solver: str
    dtype: np.dtype
    # Float64 data stays so even where float32 computes: it is rounded once it is subtracted.
    stored: np.dtype
    n_neighbours: int = N_NEIGHBOURS
    # The last columns of x are so many predictors, or for a likelihood the trials and the offset.
    n_predictors: int = 0
    likelihood: str = ""

    @classmethod
    def checked(
        cls,
        jitter: bool,
        solver: str,
        n_neighbours: int | None,
        dtype: DTypeLike | None,
        *data: Array,
    ) -> "Settings":
        if not isinstance(jitter, (bool, np.bool)):
            raise TypeError(
                f"jitter is {jitter!r}; pass True or False. For a set amount, use noise."
            )
        checks.require_choice(solver, "solver", "auto", "cusolver", "series", "vecchia")
        natural = working_dtype(None, *data)
        chosen = natural if dtype is None else working_dtype(dtype)
        if solver == "vecchia":
            count = N_NEIGHBOURS if n_neighbours is None else n_neighbours
            return cls(
                jitter, solver, FLOAT64, FLOAT64, checks.as_integer(count, "n_neighbours", 1)
            )
        if n_neighbours is not None:
            raise ValueError("n_neighbours is for solver='vecchia'. The other solvers are exact.")
        return cls(jitter, solver, chosen, natural if chosen == FLOAT32 else FLOAT64)

    @property
    def n_others(self) -> int:
        """The columns of x that are no coordinates."""
        return 2 if self.likelihood else self.n_predictors

    def problem(
        self,
        call: Call | None,
        data: Data,
        structure: Structure,
        priors: Array,
        x_new: Array | None = None,
        flag: int | None = None,
    ) -> Problem:
        """Without a call, the data stays where it is."""
        x, y, point_noise = data[:3]
        if call is not None:
            x, y, flag = call.put(x, self.stored), call.put(y, self.stored), call.flag
            point_noise = None if point_noise is None else call.put(point_noise, FLOAT64)
            x_new = None if x_new is None else call.put(x_new, self.stored)
        return Problem(
            x,
            y,
            point_noise,
            priors,
            x_new,
            structure,
            self.dtype,
            data.n_outputs,
            data.n_targets(),
            JITTER_ATTEMPTS if self.jitter else 1,
            flag,
            self.solver == "cusolver",
        )
