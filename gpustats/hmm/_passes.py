"""Whole passes over a batch of sequences, written once for both back ends.

The segments of a sequence that is cut take the ordinary recursions all at once, each from its entry
and its exit. Those come from `_overlaps`, or else from the segments' transfer matrices, by their
products up a tree and down again.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import executor, memory
from gpustats._runtime.arrays import FLOAT64, Array, working_dtype
from gpustats._runtime.executor import Cost
from gpustats.hmm import _plans
from gpustats.hmm._backend import Call
from gpustats.hmm._data import Sequences
from gpustats.hmm._overlaps import Overlapped, SeamsApart
from gpustats.hmm._records import TASK, Borders, Counts, Job, Keep, PathRule, PiecePlan
from gpustats.hmm.emissions.gaussian import Gaussians
from gpustats.hmm.model import Model

_Found = TypeVar("_Found")


def row_products(model: Model, sequences: Sequences) -> int:
    """About how much arithmetic a pass takes for each row."""
    n_entries = model.emission._n_entries * bool(sequences.row_shape)
    return model.n_states * (model.n_states + 16 + n_entries)


def stored_dtype(observations: Array, model: Model) -> np.dtype:
    """Kernels read the observations in their own dtype, so that no cast loses their digits."""
    return _stored(observations.dtype.char, isinstance(model.emission, Gaussians))


@functools.cache
def _stored(code: str, is_real: bool) -> np.dtype:
    code = {"?": "B", "e": "f", "g": "d"}.get(code, code)
    return np.dtype("d" if code != "f" and is_real else code)


class TooLongInTurn(Exception):
    """A sequence could not be cut, and would take too long for one launch."""


class Passes:
    """Some sequences on the call's back end, under a model that a fit may replace."""

    counts_on_device = True  # whether all of a model's counts are there at once
    _most_in_turn = 0  # If it is set, a task with more steps raises `TooLongInTurn`.

    def __init__(
        self,
        call: Call,
        sequences: Sequences,
        model: Model,
        dtype: DTypeLike | None,
        entries: np.ndarray | None = None,
    ) -> None:
        self.call, self._backend, self._sequences = call, call.backend, sequences
        self._empty, self._n_states = call.xp.ndarray, model.n_states
        array, self._n_rows = sequences.observations, math.prod(sequences.rows_shape)
        self._stored = stored_dtype(array, model)
        rows = self._place(array)
        if rows.ndim != 1 + len(sequences.row_shape):
            rows = rows.reshape(-1, *sequences.row_shape)
        self.job = Job(model, rows, working_dtype(dtype, array), call.flag, call.place)
        self._entries = None if entries is None else call.send(entries.reshape(-1, model.n_states))
        self._remembers = 0  # the longest overlap that has proved too short

    def _place(self, array: Array) -> Array:
        return self.call.put(array, self._stored)

    def use(self, model: Model) -> None:
        self.job = self.job._replace(model=model, tables=None)

    @property
    def products(self) -> int:
        """About how much arithmetic the planned pass takes."""
        return self._n_rows * row_products(self.job.model, self._sequences)

    def _demands(self, n_passes: int, scratch: bool, rule: int = PathRule.SUM) -> _plans.Demands:
        job, backend = self.job, self._backend
        rows = None
        if scratch:
            rows = max(executor.capacity(self.call, self._n_rows, Cost(backend.row_bytes(job))), 1)
        return _plans.Demands(self._n_states, backend.pace(job, rule), n_passes, rows, job.place)

    def refuse_bad_values(self) -> None:
        if self.call.needs_a_look():
            self.job.model.emission._screen(self._sequences.observations)

    def _plans(
        self, n_passes: int, scratch: bool = False, rule: int = PathRule.SUM
    ) -> list[PiecePlan]:
        arrangement, demands = self._sequences.arrangement, self._demands(n_passes, scratch, rule)
        n_bytes = TASK.itemsize * math.prod(arrangement.batch_shape)
        if demands.place and n_bytes > memory.TRIFLE and n_bytes > memory.piece_bytes() // 8:
            return _plans.make_plans(
                arrangement.tasks(), demands
            )  # Kept, they would fill the card.
        return _plans.plans_for(arrangement, demands)

    def _paced(self, plans: list[PiecePlan]) -> Iterable[PiecePlan]:
        return plans

    def _each_plan(
        self, plans: Iterable[PiecePlan], work: Callable[[Job, PiecePlan], _Found]
    ) -> Iterator[tuple[PiecePlan, _Found]]:
        """Does the work on each. A plan whose segments do not meet gives way to others."""
        for plan in plans:
            if self._most_in_turn and plan.longest > self._most_in_turn:
                raise TooLongInTurn
            if not plan.seams or plan.seams.overlap > self._remembers:
                try:
                    yield plan, work(self._backend.weighed(self.job, plan), plan)
                    continue
                except SeamsApart:
                    pass
            assert plan.seams is not None
            self._remembers = max(self._remembers, plan.seams.overlap)
            yield from self._each_plan(plan.seams.instead(), work)

    def _results(self, *own_shape: int, dtype: np.dtype = FLOAT64, rows: bool = False) -> Array:
        shape = self._sequences.rows_shape if rows else self._sequences.batch_shape
        return self._empty((math.prod(shape), *own_shape), dtype)

    def forward(self, keep: bool, end: bool) -> tuple[Array, Array | None, Array | None]:
        """The totals, and if they are wanted, the filtered probabilities and the ends."""
        totals, ends = self._results(), self._results(self._n_states) if end else None
        table = self._results(self._n_states, dtype=self.job.dtype, rows=True) if keep else None
        kept = Keep.PROBABILITIES if keep else Keep.NOTHING
        self._filter(self._paced(self._plans(int(keep))), PathRule.SUM, kept, totals, ends, table)
        return totals, table, ends

    def _filter(self, plans: Iterable[PiecePlan], *settings: Any) -> None:
        list(self._each_plan(plans, lambda job, plan: self._forward(job, plan, *settings)))

    def smooth(self) -> tuple[Array, Array]:
        totals = self._results()
        table = self._results(self._n_states, dtype=self.job.dtype, rows=True)
        self._smooth(self._plans(2), totals, table)
        return totals, table

    def _smooth(
        self, plans: list[PiecePlan], totals: Array, table: Array, beyond: Borders | None = None
    ) -> None:
        def work(job: Job, plan: PiecePlan) -> None:
            self._backend.prepare(job, plan, "smooth", PathRule.SUM, Keep.PROBABILITIES)
            run = functools.partial(self._backend.smooth, job, plan, table=table)
            self._backward(job, plan, run, totals, table, beyond)

        list(self._each_plan(plans, work))

    def plan_counts(self, tasks: np.ndarray) -> Any:
        """What `count` takes to work on these tasks, in place of the sequences' own."""
        self._n_rows = int(tasks["n_steps"].sum())
        # Other models may forget sooner, but the shortest overlap is not worth a second try.
        self._remembers = min(self._remembers, _plans.FIRST_OVERLAP)
        return _plans.make_plans(tasks, self._demands(3, scratch=True))

    def count(self, n_matrices: int, planned: Any = None) -> np.ndarray:
        """Each model's row of `Counts`, on the host."""
        plans = self._plans(3, scratch=True) if planned is None else planned
        return self._count(plans, n_matrices)

    def _count(
        self,
        plans: list[PiecePlan],
        n_matrices: int,
        sums: np.ndarray | None = None,
        beyond: Borders | None = None,
        firsts: np.ndarray | None = None,
    ) -> np.ndarray:
        """Adds to any `sums`. `firsts` gets each sequence's first smoothed probabilities."""
        job, fetch = self.job, self.call.fetch
        parts = list(self._counts(plans, n_matrices, beyond, firsts))
        if sums is None:
            sums = np.zeros((math.prod(job.model.batch_shape), Counts.width(job.model, n_matrices)))
        for plan, found in parts:
            sums[plan.models] += fetch(found)
        return sums

    def _counts(
        self,
        plans: list[PiecePlan],
        n_matrices: int,
        beyond: Borders | None = None,
        firsts: np.ndarray | None = None,
    ) -> Iterator[tuple[PiecePlan, Array]]:
        def work(job: Job, plan: PiecePlan) -> Array:
            self._backend.prepare(job, plan, "count", PathRule.SUM, Keep.PROBABILITIES, n_matrices)
            is_read = firsts is not None or plan.seams
            table = self._empty((plan.n_rows, self._n_states), job.dtype) if is_read else None
            run = functools.partial(
                self._backend.count, job, plan, n_matrices=n_matrices, table=table
            )
            found = self._backward(job, plan, run, None, table, beyond)
            if firsts is not None and table is not None:
                firsts[plan.sequences["slot"]] = self.call.fetch(table[plan.sequences["table_row"]])
            return found

        return self._each_plan(plans, work)

    def count_with(self, tables: Any, plans: list[PiecePlan]) -> Iterator[tuple[PiecePlan, Array]]:
        """Each plan's rows of `Counts` on the back end, under its own `tables` for the models."""
        self.job = self.job._replace(tables=tables)
        try:
            yield from self._counts(plans, 1)
        finally:
            self.use(self.job.model)

    def count_fragment(
        self, n_matrices: int, step: int, last: bool, entries: np.ndarray, messages: np.ndarray
    ) -> np.ndarray:
        """`count` for part of one sequence, from `step` on, given each model's borders."""
        self._entries, beyond = self.call.send(entries), Borders(None, messages, None)
        return self._count(self._fragment_plans(step, last), n_matrices, beyond=beyond)

    def fragment_transfers(self, step: int, last: bool) -> np.ndarray:
        """Each model's transfer matrix for that part, in logs, on the host."""
        n, count = self._n_states, math.prod(self.job.model.batch_shape)
        totals, ends = (
            [self._empty(count) for _ in range(n)],
            [self._empty((count, n)) for _ in range(n)],
        )
        for plan in self._fragment_plans(step, last):
            matrices = self._backend.transfer(self.job, plan, PathRule.SUM)
            for state, entry in enumerate(np.where(np.eye(n), 0, -np.inf)):
                entries = self.call.send(np.tile(entry, (count, 1)))
                self._sweep(
                    plan, PathRule.SUM, matrices, entries, totals[state], ends[state], (0, 0)
                )
        fetch = self.call.fetch
        return np.stack(
            [fetch(t)[:, None] + fetch(e) for t, e in zip(totals, ends, strict=True)], axis=1
        )

    def _fragment_plans(self, step: int, last: bool) -> list[PiecePlan]:
        tasks = self._sequences.arrangement.tasks()
        tasks["step"], tasks["last"], tasks["entry"] = step, last, tasks["model"]
        tasks["first"] = step == 0
        return _plans.make_plans(tasks, self._demands(3, scratch=True), cut_all=True)

    def paths(self, rule: int, n_draws: int, key: np.uint64) -> tuple[Array, Array]:
        """The totals, and paths (draws, rows)."""
        totals = self._results()
        paths = self._empty((n_draws, math.prod(self._sequences.rows_shape)), np.int64)
        self._trace(self._plans(2, scratch=True, rule=rule), rule, totals, paths, key)
        return totals, paths

    def _trace(
        self,
        plans: list[PiecePlan],
        rule: int,
        totals: Array,
        paths: Array,
        key: np.uint64,
        marks: np.ndarray | None = None,
    ) -> None:
        """`marks` (slots, draws, S) are 0 at the states that follow, and -inf at the others."""
        backend, send, draws = self._backend, self.call.send, range(len(paths))

        def work(job: Job, plan: PiecePlan) -> None:
            backend.prepare(job, plan, "trace", rule, Keep.LOGS)
            if plan.seams:
                overlapped = Overlapped(self.call, job, plan, rule, self._starts())
                return overlapped.trace(totals, paths, key, marks)
            table = backend.path_table(job, plan)
            self._forward(job, plan, rule, Keep.LOGS, totals, None, table)
            if not plan.levels:
                own = None if marks is None else send(marks)
                backend.trace(job, plan, rule, table, own, paths, draws, key)
            for draw in draws if plan.levels else ():
                maps = backend.map_back(job, plan, rule, table, draw, key)
                own = None if marks is None else send(marks[plan.sequences["slot"], draw])
                own = self._sweep(plan, PathRule.BEST, maps, None, None, None, (0, 1), own).messages
                backend.trace(job, plan, rule, table, own, paths, range(draw, draw + 1), key)

        list(self._each_plan(plans, work))

    def _starts(self) -> Array:
        return self._backend.initial(self.job) if self._entries is None else self._entries

    def _forward(
        self,
        job: Job,
        plan: PiecePlan,
        rule: int,
        keep: int,
        totals: Array,
        ends: Array | None,
        table: Array,
    ) -> None:
        entries = self._starts()
        if plan.levels or plan.seams:
            self._backend.prepare(job, plan, "forward", rule, keep)
        if plan.seams:
            return Overlapped(self.call, job, plan, rule, entries).forward(
                keep, totals, ends, table
            )
        if plan.levels:
            matrices = self._backend.transfer(job, plan, rule)
            entries = self._sweep(plan, rule, matrices, entries, totals, ends, (keep, 0)).entries
            if not keep:
                return
            totals, ends = self._empty(len(plan.tasks)), None
        self._backend.forward(job, plan, rule, keep, entries, totals, ends, table)

    def _backward(
        self,
        job: Job,
        plan: PiecePlan,
        run: Callable[..., Array],
        totals: Array | None,
        table: Array,
        beyond: Borders | None,
    ) -> Array:
        """Calls `run(entries, exits, totals, ends)` for the plan's tasks. `beyond` is on the host,
        by slot, and tells what follows the sequences that do not end here."""
        starts, exits = self._starts(), None if beyond is None else beyond.exits
        if plan.seams:
            overlapped = Overlapped(self.call, job, plan, PathRule.SUM, starts)
            found = overlapped.backward(table, exits, run)
            if totals is not None:
                overlapped.add_up(totals)
            return found
        if not plan.levels:
            exits = None if exits is None else self.call.put(exits)
            return run(starts, exits, self._empty(plan.n_slots) if totals is None else totals, None)
        messages = None
        if beyond is not None and beyond.messages is not None:
            messages = self.call.send(beyond.messages[plan.sequences["slot"]])
        matrices = self._backend.transfer(job, plan, PathRule.SUM)
        borders = self._sweep(plan, PathRule.SUM, matrices, starts, totals, None, (1, 1), messages)
        del matrices
        return run(borders.entries, borders.exits, self._empty(plan.n_slots), None)

    def _sweep(
        self,
        plan: PiecePlan,
        rule: int,
        matrices: Array,
        entries: Array | None,
        totals: Array | None,
        ends: Array | None,
        wanted: tuple[int, int],
        messages: Array | None = None,
    ) -> Borders:
        """Writes the sequences' totals and ends. `wanted` is the segments' entries and messages."""
        products = [(matrices, None)]
        for runs in plan.levels[:-1]:
            products.append(self._backend.multiply(rule, runs, *products[-1]))
        above = Borders(entries, messages, None)
        for runs in plan.levels[::-1]:
            below, scales = products.pop()
            asked = *wanted, all(wanted) and not products
            borders = Borders(*(self._empty(below.shape[:2]) if want else None for want in asked))
            self._backend.descend(rule, runs, below, scales, *above[:2], totals, ends, borders)
            above, totals, ends = borders, None, None
            if not any(wanted):
                break
        return above
