"""A whole fit: every start of every member as one batch, in pieces, and the best of each."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpustats._core import pieces, slices, ties
from gpustats._core.arrays import FLOAT32, ArrayLike, Shape, as_parameter, to_host
from gpustats._core.call import Call
from gpustats._core.progress import Progress
from gpustats.gp import _plans, _priors, _streamed
from gpustats.gp._records import MEMORY, TASK, Problem, Rule, Stop
from gpustats.gp._search import InSlices, Objective, Outcome, maximise
from gpustats.gp._starts import CANDIDATES, Scales, Starter
from gpustats.gp.model import Covariance
from gpustats.gp.posterior import Posterior

Bounds = Mapping[str, tuple[ArrayLike, ArrayLike]]


def full_names(
    covariance: Covariance, names: str | Iterable[str], argument: str, *others: str
) -> list[str]:
    """The full names that these stand for."""
    known, found = [*covariance.hyperparameters, *others], []
    for name in [names] if isinstance(names, str) else names:
        matches = [full for full in known if name in (full, full.rpartition(".")[2])]
        if not matches:
            raise ValueError(f"{argument} names {name!r}; choose from {', '.join(known)}.")
        found += matches
    return found


def _checked_ends(pair: Any, key: str, shape: Shape) -> np.ndarray:
    label, least = f"bounds[{key!r}]", -np.inf if key == "mean" else 0
    if not np.iterable(pair) or len(pair := tuple(pair)) != 2:
        raise ValueError(f"{label} is {pair!r}; pass (lower, upper).")
    try:
        low, high = ends = np.stack([np.broadcast_to(as_parameter(e, label), shape) for e in pair])
    except ValueError:
        raise ValueError(f"{label} must broadcast to {shape}.") from None
    if not ((least <= low) & (low <= high) & (least < high) & (low < np.inf)).all():
        raise ValueError(f"{label} is {pair!r}; it must be in order, from {least} up.")
    return ends


class Fitter:
    """An owner has one set of hyperparameters: a member, or the whole batch if it shares them."""

    def __init__(
        self, call: Call, start: Posterior, shared: bool, held: list[str], n_init: int
    ) -> None:
        self._call, self._start, self._n_init, data = call, start, n_init, start._data
        batch, n_dims = start.batch_shape, data.x.shape[-1]
        self._layout = layout = start.covariance._derive(_priors.layout_of, n_dims)
        self._shape, self._held, width = () if shared else batch, held, len(layout.powers)
        given = _priors.build(start.covariance, start.noise, start.mean, n_dims).rows
        self._given = given.reshape(-1, width)[: 1 if shared else None]
        self._free = np.zeros(width, bool)
        for name, places in layout.places.items():
            self._free[places] = name not in held
        if not self._free.any():
            raise ValueError(
                "Every hyperparameter is held, so there is nothing to fit: use condition."
            )
        self._limits = np.full((2, *self._given.shape), np.nan)
        self._scales = Scales.of(data, start.mean.reshape(-1) if "mean" in held else None, shared)
        # Owners take turns, but one that has every member has all its candidates at once.
        n_members = math.prod(batch) * (n_init * CANDIDATES + 1) * shared
        self._most_rows = _streamed.most_rows(call, data, n_members, width)
        self._problem: Problem = start._settings.problem(
            None if self._most_rows else call, data, layout.form, self._given[:0]
        )
        sizes = self._problem.n_outputs, self._problem.n_targets
        self._tasks = _plans.tasks_for(data.extents(), batch, batch, *sizes)

    def limit(self, bounds: Bounds) -> None:
        """Keeps the user's bounds as rows of priors, with NaN where there are none."""
        views = self._layout.split(self._limits.reshape(2, *self._shape, len(self._free)))
        for key, pair in bounds.items():
            for name in full_names(self._start.covariance, key, "bounds", "noise", "mean"):
                ends = _checked_ends(pair, key, views[name].shape[1:])
                views[name][...] = 1 / ends[::-1] if _priors.is_per_column(name) else ends

    def _objective(self, span: slice, copies: int) -> Objective | InSlices:
        call, settings, n_owners = self._call, self._start._settings, span.stop - span.start
        per_owner = len(self._tasks) // len(self._given)
        tasks = self._tasks[span.start * per_owner : span.stop * per_owner]

        def of(problem: Problem, tasks: np.ndarray) -> Objective:
            return Objective(call, problem, settings.solver, tasks, n_owners, copies)

        def each() -> Iterator[Objective]:
            legs = _streamed.in_legs(call, self._problem, settings.stored, tasks, self._most_rows)
            return (of(*leg[:2]) for leg in legs)

        if not self._most_rows:
            return of(self._problem, tasks)
        if self._shape:
            return of(*_streamed.placed(call, self._problem, settings.stored, tasks))
        return InSlices(each, np.full(copies, tasks["n_points"].sum() * self._problem.n_targets))

    def _spans(self, owner_bytes: int) -> list[slice]:
        count = len(self._given)
        if not self._most_rows or not count:
            return list(self._call.spans(count, owner_bytes))
        rows = self._tasks["n_points"].reshape(count, -1).sum(axis=1)
        least = self._most_rows / max(self._call.capacity(count, owner_bytes), 1)
        return slices.spans_within(rows.clip(min=least), self._most_rows)

    def run(self, rule: Rule, bar: Progress) -> Outcome:
        (count, width), n_init = self._given.shape, self._n_init
        spans = self._spans(n_init * 8 * (width + 3) * (2 * MEMORY + 30))
        bar.total *= len(spans)
        outcomes: list[Outcome] = []
        for span in spans:
            scales = Scales._make(array[span] for array in self._scales)
            starter = Starter(self._layout, self._given[span], self._free, scales)
            outcome = Outcome.never_started(starter.given)
            if count and not bar.interrupted:
                try:
                    outcome = self._run_piece(span, starter, n_init, rule, bar)
                except KeyboardInterrupt:
                    if not outcomes:  # There is no model to hand back.
                        raise
                    bar.interrupted = True
            outcomes.append(outcome)
        n_values = 1 + max(int(outcome.n_iter.max(initial=0)) for outcome in outcomes)
        return pieces.concatenate(
            [own._replace(history=pieces.widened(own.history, n_values)) for own in outcomes]
        )

    def _run_piece(
        self, span: slice, starter: Starter, n_init: int, rule: Rule, bar: Progress
    ) -> Outcome:
        bounds = starter.bounds(1e-6 if self._problem.dtype == FLOAT32 else 1e-10)
        bounds = np.where(np.isnan(self._limits[:, span]), bounds, self._limits[:, span])
        bounds = np.where(self._free, bounds, starter.given)
        starts = self._starts(span, starter, bounds, n_init)
        places = np.flatnonzero(self._free)
        free = np.stack([places, self._layout.powers[places]], axis=1)
        objective, bounds = self._objective(span, n_init), bounds.repeat(n_init, axis=1)
        found = maximise(self._call, objective, starts, bounds, free, rule, bar)
        found = Outcome._make(array.reshape(-1, n_init, *array.shape[1:]) for array in found)
        best = _likeliest(found.value)
        found.stop[(found.stop == Stop.INTERRUPTED).any(axis=1)] = Stop.INTERRUPTED
        return Outcome._make(array[best] for array in found)

    def _starts(self, span: slice, starter: Starter, bounds: np.ndarray, n_init: int) -> np.ndarray:
        """A row of priors for each run."""
        given = starter.given.clip(*bounds)[:, None]
        pool = starter.candidates(max(n_init - 1, 1)).clip(*bounds[:, :, None, None])
        if n_init == 1:
            pool = np.concatenate([given[:, None], pool], axis=2)
        rows = pool.reshape(-1, pool.shape[-1])
        values = self._objective(span, len(rows) // len(pool)).values(rows)
        starts = pool[_likeliest(values.reshape(pool.shape[:-1]))]
        starts = starts if n_init == 1 else np.concatenate([given, starts], axis=1)
        return starts.reshape(-1, starts.shape[-1])

    def verify(self, outcome: Outcome) -> Outcome:
        """Evaluates the winners once more, to report their jitter and failures."""
        summaries, values = [np.empty((0, 2))], np.empty(len(outcome.priors))
        for span in self._spans(TASK.itemsize + 16 * (2 + len(self._free))) if len(values) else ():
            objective = self._objective(span, 1)
            values[span] = objective.values(outcome.priors[span])
            summaries.append(to_host(objective.summary))
        outcome = outcome._replace(value=values)
        self._start._report(np.concatenate(summaries))
        outcome.stop[np.isnan(outcome.value)] = Stop.FAILED
        return Outcome._make(array.reshape(self._shape + array.shape[1:]) for array in outcome)

    def hyperparameters(self, outcome: Outcome) -> tuple[Covariance, np.ndarray, np.ndarray]:
        start, failed, values = self._start, outcome.stop == Stop.FAILED, {}
        given = start.covariance.hyperparameters | {"noise": start.noise, "mean": start.mean}
        for name, own in self._layout.split(outcome.priors).items():
            per_column = _priors.is_per_column(name)
            if name in self._held:  # exactly, not by way of an inverse
                own = given[name][(0,) * (len(start.batch_shape) - len(self._shape))]
            elif per_column:
                own = 1 / own
            values[name] = np.where(
                np.expand_dims(failed, -1) if per_column else failed, np.nan, own
            )
        covariance = start.covariance._with(iter(values.values()), check=False)
        return covariance, values["noise"], values["mean"]


def _likeliest(values: np.ndarray) -> tuple[np.ndarray, ...]:
    """The full index of the best along the last axis."""
    index = ties.first_best(values)
    return *np.indices(index.shape, sparse=True), index
