"""The objectives of a fit for any of its owners, under each kind of solver."""

import copy
import math
from collections.abc import Iterator
from typing import Protocol, Self

import numpy as np

from gpustats._fitting.lbfgs.search import Objective as Climbed
from gpustats._runtime import executor, share
from gpustats._runtime.arrays import Array
from gpustats._runtime.executor import Cost
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.tables import pick
from gpustats.gp import _plans, _priors, _solvers, _streamed
from gpustats.gp._backend import Call
from gpustats.gp._laplace.objective import LaplaceObjective
from gpustats.gp._records import JITTER_ATTEMPTS, Priors, Problem
from gpustats.gp._scales import Owners
from gpustats.gp._surface import InSlices, Objective
from gpustats.gp._vecchia import neighbours
from gpustats.gp._vecchia.likelihood import VecchiaObjective
from gpustats.gp._vecchia.sets import Memo, OnCard, Sets
from gpustats.gp.posterior import Posterior

_TRIAL_SETS = 1024  # of a field, on which the starts race


class Runs(Climbed, Protocol):
    """Some copies of each of some owners, under a row of priors each."""

    summary: Array  # of the tasks, after `values`

    def values(self, priors: np.ndarray) -> np.ndarray: ...


class Likelihoods:
    """A member has `_tasks_each` rows in a summary."""

    def __init__(self, call: Call, start: Posterior, owners: Owners) -> None:
        self._call, self._data, self._settings = call, start._data, start._settings
        self._layout = start.covariance._derive(_priors.layout_of, start._n_dims)
        self._owners, self.solver = owners, start._settings.solver
        self._tasks_each, self._most_rows = start._data.n_outputs, 0

    def objective(self, owners: np.ndarray, copies: int) -> Runs:
        raise NotImplementedError

    def follow(self, owners: np.ndarray, priors: np.ndarray) -> np.ndarray:
        """Hears where those owners are. Returns the places of any whose likelihood changes."""
        return np.zeros(0, np.int64)

    def thinned(self, longest: int) -> Self | None:
        """Those of a sample of the terms, if this kind has one for members of so many points."""
        return None

    def tasks_of(self, members: np.ndarray) -> np.ndarray:
        return (self._tasks_each * members[:, None] + np.arange(self._tasks_each)).ravel()

    def spans(self, owner_bytes: int, owners: np.ndarray | slice = np.s_[:]) -> list[slice]:
        rows = self._tasks_each * self._owners.pooled(np.add, self._data.member_rows()[1])
        return executor.cut_members(self._call, rows[owners], Cost(owner_bytes), self._most_rows)

    def _members(self, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Theirs, and which of them each belongs to."""
        numbers = np.arange(len(owners)).repeat(self._owners.counts[owners])
        return self._owners.members_of(owners), numbers


class _Exact(Likelihoods):
    def __init__(
        self, call: Call, start: Posterior, owners: Owners, n_copies: int, n_starts: int
    ) -> None:
        super().__init__(call, start, owners)
        data, batch, (structure, _, powers) = self._data, start.batch_shape, self._layout
        n_runs = math.prod(batch) * n_copies * (batch != owners.shape == ())
        self._most_rows = _streamed.most_rows(call, data, n_runs, len(powers))
        self._problem = self._settings.problem(
            None if self._most_rows else call, data, structure, np.empty((0, len(powers)))
        )
        sizes = self._problem.n_outputs, self._problem.n_targets
        self._tasks = _plans.tasks_for(data.extents(), batch, batch, *sizes)
        self._tasks_each, counts = sizes[0] // sizes[1], share.all_lengths(data.member_rows()[1])
        self.solver = _solvers.for_likelihoods(
            call, self.solver, structure, start._n_dims, counts, n_starts
        )
        self._solver = _solvers.solver_for(self.solver, self._problem, self._tasks)

    def objective(self, owners: np.ndarray, copies: int) -> Runs:
        call, stored, shape = self._call, self._settings.stored, self._owners.shape
        tasks = pick(self._tasks, self.tasks_of(self._owners.members_of(owners)))

        def of(problem: Problem, tasks: np.ndarray) -> Objective:
            each = self._owners.counts[owners] * self._tasks_each if shape else [len(tasks)]
            solver = (
                _solvers.solver_for(self.solver, problem, tasks)
                if self._most_rows
                else self._solver
            )
            return Objective(call, problem, solver, tasks, np.asarray(each), copies)

        def each() -> Iterator[Objective]:
            segments = _streamed.in_segments(call, self._problem, stored, tasks, self._most_rows)
            return (of(*segment[:2]) for segment in segments)

        if not self._most_rows:
            return of(self._problem, tasks)
        if shape:
            return of(*_streamed.placed(call, self._problem, stored, tasks))
        return InSlices(each, np.full(copies, tasks["n_points"].sum() * self._problem.n_targets))


class _Laplace(Likelihoods):
    def __init__(self, call: Call, start: Posterior, owners: Owners, n_copies: int) -> None:
        super().__init__(call, start, owners)
        self._most_rows = executor.capacity(call, len(self._data.x), Cost(80 * n_copies)) or 1

    def objective(self, owners: np.ndarray, copies: int) -> Runs:
        (members, numbers), settings = self._members(owners), self._settings
        first, counts = (own[members] for own in self._data.member_rows())
        data = self._data.take(row_numbers(first, counts), counts)
        name, structure = settings.likelihood, self._layout.structure
        return LaplaceObjective(self._call, data, structure, name, numbers, copies, settings.jitter)


class _Vecchia(Likelihoods):
    """Neighbours are the nearest in length scales, so they follow the hyperparameters."""

    def __init__(self, call: Call, start: Posterior, owners: Owners, memo: Memo) -> None:
        super().__init__(call, start, owners)
        self._on_card, self._memo, self._is_thin = OnCard.of(call, self._data), memo, False
        self._ranges = neighbours.ranges_of(self._data)
        self._metrics = neighbours.metrics(start._rows(), start._n_dims, self._ranges)  # by member
        set_bytes = 8 * (self._settings.n_neighbours + 1) * (start._n_dims + 3) + 256
        self._most_rows = executor.capacity(call, len(self._data.x), Cost(set_bytes)) or 1
        self._last: dict[bytes, VecchiaObjective] = {}

    def follow(self, owners: np.ndarray, priors: np.ndarray) -> np.ndarray:
        members, numbers = self._members(owners)
        before, own = self._metrics[members], Priors(priors[numbers], self._layout.structure)
        self._metrics[members] = neighbours.metrics(own, before.shape[1], self._ranges[members])
        return np.unique(numbers[(before != self._metrics[members]).any(axis=(1, 2))])

    def thinned(self, longest: int) -> Self | None:
        if longest <= 2 * _TRIAL_SETS + self._settings.n_neighbours:
            return None
        thin = copy.copy(self)
        thin._is_thin, thin._last = True, {}
        return thin

    def objective(self, owners: np.ndarray, copies: int) -> Runs:
        (members, numbers), settings = self._members(owners), self._settings
        if (key := owners.tobytes() + self._metrics[members].tobytes()) not in self._last:
            self._last.clear()
            metrics, count = self._metrics[members], settings.n_neighbours
            sets = Sets.of(self._call, self._data, members, metrics, count, self._memo)
            self._last[key] = VecchiaObjective(
                self._call,
                self._on_card,
                sets.thinned(_TRIAL_SETS) if self._is_thin else sets,
                self._layout.structure,
                numbers.repeat(self._tasks_each),
                JITTER_ATTEMPTS if settings.jitter else 1,
            )
        return self._last[key].times(copies)


def likelihoods_of(
    call: Call, start: Posterior, owners: Owners, n_copies: int, n_starts: int, memo: Memo
) -> Likelihoods:
    """An owner has at most `n_copies` runs at once, and usually `n_starts`. There is no trend."""
    if start._settings.likelihood:
        return _Laplace(call, start, owners, n_copies)
    if start._settings.solver == "vecchia":
        return _Vecchia(call, start, owners, memo)
    return _Exact(call, start, owners, n_copies, n_starts)
