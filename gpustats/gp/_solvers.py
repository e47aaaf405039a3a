"""Which solver serves a call. "auto" is always exact, and takes the quicker of two."""

import functools
from typing import NamedTuple, Protocol

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats.gp import _dense
from gpustats.gp._backend import Call
from gpustats.gp._data import Data
from gpustats.gp._factored import DenseGP
from gpustats.gp._laplace.posterior import LaplaceGP
from gpustats.gp._plans import SortedTasks
from gpustats.gp._records import MOST_SWEPT, Group, Priors, Problem, Structure, leaves_of
from gpustats.gp._series.likelihood import SeriesSolver
from gpustats.gp._series.posterior import SeriesGP
from gpustats.gp._series.terms import expanded
from gpustats.gp._settings import Settings
from gpustats.gp._solved import Solved
from gpustats.gp._trend import Basis, TrendGP
from gpustats.gp._vecchia.posterior import VecchiaGP
from gpustats.gp._vecchia.sets import Memo

# A factor answers many questions quickly, so a posterior keeps one while it is small.
MOST_FACTORED, _MOST_KEPT = 2048, 2**28  # points of a member, and entries of all


class Solver(Protocol):
    """Exact likelihoods of some tasks."""

    def groups(
        self, call: Call, problem: Problem, plan: SortedTasks, gradient: bool
    ) -> list[Group]: ...

    def evaluate(self, call: Call, problem: Problem, group: Group, summary: Array) -> None: ...

    def differentiate(
        self, call: Call, problem: Problem, group: Group, summary: Array, gradients: Array
    ) -> None: ...


class DenseSolver(NamedTuple):
    name: str

    def groups(
        self, call: Call, problem: Problem, plan: SortedTasks, gradient: bool
    ) -> list[Group]:
        return plan.groups(call, problem, self.name, gradient)

    def evaluate(self, call: Call, problem: Problem, group: Group, summary: Array) -> None:
        _dense.evaluate(call, problem, group, summary)

    def differentiate(
        self, call: Call, problem: Problem, group: Group, summary: Array, gradients: Array
    ) -> None:
        _dense.differentiate(call, problem, group, summary, gradients)


def solver_for(name: str, problem: Problem, tasks: np.ndarray) -> Solver:
    return SeriesSolver(problem, tasks) if name == "series" else DenseSolver(name)


def for_likelihoods(
    call: Call, name: str, structure: Structure, n_dims: int, counts: np.ndarray, copies: int = 1
) -> str:
    """The name, or "series" in place of "auto" where that is quicker for such members. The times
    are seconds on an H100, or on one core of a CPU."""
    if name != "auto" or isinstance(expansion := expanded(structure, n_dims), str):
        return name
    sizes, longest, states = counts.astype(float), counts.max(initial=0), expansion.size
    if call.on_gpu:
        dense = 2e-13 * copies * ((sizes + 32) ** 3).sum() + 3e-6 * longest * (longest > MOST_SWEPT)
        step = 2e-13 * expansion.width * (150 + 25 * states**2) * max(states / 4, 1) ** 2
        series = (1e-4 if states <= 8 else 2e-2) + step * (
            copies * sizes.sum() + 1e3 * longest**0.5
        )
    else:
        traced = (leaf.correlation for leaf in leaves_of(structure))
        entry = 3e-9 * sum(len(own.tape.needed_for([own.value])) for own in traced)
        dense = copies * (3e-11 * sizes**3 + entry * sizes**2).sum()
        series = 0.025 + 5e-4 * longest**0.5 + copies * sizes.sum() * (1e-6 + 2e-7 * states**2)
    return "series" if series < dense else name


def for_posterior(name: str, structure: Structure, n_dims: int, counts: np.ndarray) -> str:
    is_large = counts.max(initial=0) > MOST_FACTORED or (counts**2.0).sum() > _MOST_KEPT
    is_series = name == "auto" and is_large and not isinstance(expanded(structure, n_dims), str)
    return "series" if is_series else name


def solved(
    call: Call,
    settings: Settings,
    data: Data,
    priors: Priors,
    memo: Memo | None = None,
    before: Solved | None = None,
) -> Solved:
    """`before` has seen the first of each member's points."""
    memo = {} if memo is None else memo
    if settings.likelihood:
        return LaplaceGP(call, data, priors, settings)
    if settings.n_predictors:
        solve = functools.partial(solved, call, settings._replace(n_predictors=0), memo=memo)
        return TrendGP(call, Basis(data, settings.n_predictors), priors, solve)
    name = for_posterior(settings.solver, priors.structure, data.x.shape[1], data.member_rows()[1])
    if name == "series":
        return SeriesGP(call, data, priors, settings)
    if name == "vecchia":
        return VecchiaGP(call, data, priors, settings, memo)
    return DenseGP(call, data, priors, settings, before if isinstance(before, DenseGP) else None)
