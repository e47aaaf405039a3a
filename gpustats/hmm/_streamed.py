"""Passes over observations that are too many for the card, or too long for one launch.

A segment is some steps of some sequences. It starts from the state probabilities with which the
segment before it ended. Smoothing first filters forward to get each segment's starting
probabilities. It then takes the segments in reverse, and each learns from the one after it how
probable the states of the following step are.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import executor, memory, slices
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.launch import ceil_div
from gpustats._runtime.slices import Segment
from gpustats._runtime.tables import pick
from gpustats.hmm import _plans
from gpustats.hmm._backend import Call
from gpustats.hmm._data import Sequences
from gpustats.hmm._passes import Passes, TooLongInTurn
from gpustats.hmm._records import Borders, Counts, Keep, PathRule, PiecePlan
from gpustats.hmm.model import Model

_Found = TypeVar("_Found")
_Fetched = tuple[np.ndarray, Array]  # a segment's tasks, and the rows that they index


class Limits(NamedTuple):
    rows: int  # of a segment
    steps: int
    task_rows: int  # that take as much memory as a task does
    resident: bool  # whether all the observations stay on the back end
    is_whole: bool  # whether only the steps in turn are too many


class PacedPasses(Passes):
    """Scores whole sequences in some equal pieces, whose plans are kept between calls."""

    def __init__(
        self,
        call: Call,
        sequences: Sequences,
        model: Model,
        dtype: DTypeLike | None,
        entries: np.ndarray | None,
        n_pieces: int,
    ) -> None:
        super().__init__(call, sequences, model, dtype, entries)
        self._piece_rows = ceil_div(math.prod(sequences.rows_shape), n_pieces)

    def _demands(self, n_passes: int, scratch: bool, rule: int = PathRule.SUM) -> _plans.Demands:
        return super()._demands(n_passes, scratch, rule)._replace(scratch_rows=self._piece_rows)

    def _paced(self, plans: list[PiecePlan]) -> Iterable[PiecePlan]:
        return executor.paced(self.call, plans)


def _hopefully(
    whole: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., _Found]], Callable[..., _Found]]:
    """A long sequence mostly runs as short parts side by side. If it proves to need its steps in
    turn, this pass and all later ones take it in shorter segments.

    Where the rows need no cutting, the first try is by any `whole`, which keeps its plans.
    """

    def decorate(method: Callable[..., _Found]) -> Callable[..., _Found]:
        @functools.wraps(method)
        def tried(self: "SegmentedPasses", *arguments: Any, **options: Any) -> _Found:
            first = whole if whole and self._most_in_turn and self._limits.is_whole else method
            try:
                return first(self, *arguments, **options)
            except TooLongInTurn:
                self._most_in_turn, self._kept = 0, {}
            return method(self, *arguments, **options)

        return tried

    return decorate


class SegmentedPasses(Passes):
    """Works a segment at a time, and writes its results straight to where the user gets them."""

    counts_on_device = False

    def __init__(
        self,
        call: Call,
        sequences: Sequences,
        model: Model,
        dtype: DTypeLike | None,
        entries: np.ndarray | None,
        limits: Limits,
    ) -> None:
        self._limits, self._resident = limits, limits.resident or not call.streams
        super().__init__(call, sequences, model, dtype, entries if limits.is_whole else None)
        self._n_rows = 2**62  # Its pieces always follow the free memory.
        self._rows, self._tasks = self.job.observations, sequences.arrangement.tasks()
        self._given = None if entries is None else entries.reshape(-1, model.n_states)
        self._kept: dict[Hashable, list[PiecePlan]] = {}
        self._room = 0  # bytes, for more of those
        self._most_in_turn = limits.steps

    def _place(self, array: Array) -> Array:
        return super()._place(array) if self._resident else array

    def _fetched(self, tasks: np.ndarray, segment: Segment) -> _Fetched:
        own, rows = pick(tasks, segment.members), self._rows
        own["first_row"] += segment.start
        own["step"] += segment.start
        own["n_steps"], own["first"], own["last"] = segment.counts, not segment.start, segment.last
        own["slot"] = np.arange(len(own))
        own["entry"] = own["slot"] if segment.start else own["entry"] - own["entry"].min()
        own["table_row"] = own["result_row"] = segment.counts.cumsum() - segment.counts
        if not self._resident:
            runs = own["first_row"], segment.counts
            rows, own["first_row"] = executor.put_runs(self.call, rows, *runs, self._stored)
        return own, rows

    def _enter(self, fetched: _Fetched, entries: np.ndarray) -> np.ndarray:
        """Makes that segment the job, from those starting probabilities, and returns its tasks."""
        tasks, rows = fetched
        self.job, self._entries = self.job._replace(observations=rows), self.call.send(entries)
        return tasks

    def _segments(self, tasks: np.ndarray) -> list[Segment]:
        most_rows, in_turn, overhead, *_ = self._limits
        in_turn = most_rows if self._most_in_turn else in_turn
        return slices.segments(tasks["n_steps"], most_rows, in_turn, overhead)

    def _first_entries(self, tasks: np.ndarray, segment: Segment) -> np.ndarray:
        n, initial = self._n_states, self.job.model.log_initial
        starts = initial.reshape(-1, n) if self._given is None else self._given
        wanted = tasks["entry"][segment.members]
        return starts[wanted.min() : wanted.max() + 1]

    def _plans_of(
        self, segment: Segment, own: np.ndarray, demands: _plans.Demands
    ) -> list[PiecePlan]:
        """A fit keeps them while there is room: planning takes longer than the segment's upload."""
        key = segment.members[0], segment.start, demands
        if (plans := self._kept.get(key)) is None:
            plans = _plans.make_plans(own, demands)
            self._room -= 2 * sum(plan.tasks.nbytes for plan in plans)
            if self._room > 0:
                self._kept[key] = plans
        return plans

    def _filtering(
        self, tasks: np.ndarray, rule: int, table: Array | None = None, end: bool = False
    ) -> executor.Recursion[_Fetched, tuple[Array, Array | None]]:
        """Its results are a segment's totals, and if `end` is set its final state probabilities.
        Any `table` is filled."""
        n, keep = self._n_states, Keep.PROBABILITIES * (table is not None)

        def advance(segment: Segment, fetched: _Fetched, entries: np.ndarray) -> tuple[Any, Array]:
            own = self._enter(fetched, entries)
            totals = self._empty(len(own))
            ends = self._empty((len(own), n)) if end or not segment.last.all() else None
            part = self._empty((int(segment.counts.sum()), n), self.job.dtype) if keep else None
            plans = self._plans_of(segment, own, self._demands(keep, False))
            self._filter(plans, rule, keep, totals, ends, part)
            if keep:
                executor.store(table, self._places(segment), part)
            return (totals, ends), ends

        feed = functools.partial(self._fetched, tasks)
        return executor.Recursion(feed, functools.partial(self._first_entries, tasks), advance)

    def _backwards(
        self, tasks: np.ndarray, rule: int, segments: list[Segment] | None = None
    ) -> Iterator[tuple[Segment, np.ndarray, np.ndarray | None]]:
        """Makes each segment the job, in reverse. Yields it, its tasks, and the starting
        probabilities of any segment that follows."""
        segments, filtering = segments or self._segments(tasks), self._filtering(tasks, rule)
        for segment, own, entries, following in executor.backwards(self.call, segments, filtering):
            yield segment, self._enter(own, entries), following

    def _places(self, segment: Segment) -> slice | np.ndarray:
        return segment.among(self._tasks["result_row"])

    def _table(self) -> Array:
        shape = math.prod(self._sequences.rows_shape), self._n_states
        return self.call.result_xp.empty(shape, self.job.dtype)

    @_hopefully(Passes.forward)
    def forward(self, keep: bool, end: bool) -> tuple[Array, Array | None, Array | None]:
        count, table = len(self._tasks), self._table() if keep else None
        totals, ends = np.zeros(count), np.empty((count * end, self._n_states))
        segments = self._segments(self._tasks)
        filtering = self._filtering(self._tasks, PathRule.SUM, table, end)
        for segment, (own, last), _ in executor.onwards(self.call, segments, filtering):
            _add(totals, segment, self.call.fetch(own))
            if end:
                ends[segment.members] = self.call.fetch(last)
        return self.call.hand_over(totals), table, self.call.hand_over(ends) if end else None

    @_hopefully(Passes.smooth)
    def smooth(self) -> tuple[Array, Array]:
        call, totals, table, firsts = self.call, np.zeros(len(self._tasks)), self._table(), None
        for segment, own, following in self._backwards(self._tasks, PathRule.SUM):
            found = self._empty(len(own))
            part = self._empty((int(segment.counts.sum()), self._n_states), self.job.dtype)
            plans = _plans.make_plans(own, self._demands(2, False))
            self._smooth(plans, found, part, _beyond(segment, firsts, following))
            firsts = call.fetch(part[own["table_row"]]) if segment.start else None
            executor.store(table, self._places(segment), part)
            _add(totals, segment, call.fetch(found))
        return call.hand_over(totals), table

    def plan_counts(self, tasks: np.ndarray) -> Any:
        self._kept, self._room = {}, memory.room() // 8
        return tasks, functools.cache(lambda _: self._segments(tasks))

    @_hopefully()
    def count(self, n_matrices: int, planned: Any = None) -> np.ndarray:
        model, firsts = self.job.model, None
        sums = np.zeros((math.prod(model.batch_shape), Counts.width(model, n_matrices)))
        tasks, segments_for = planned or (self._tasks, lambda _: None)
        segments = segments_for(self._most_in_turn)
        self.call.will_read(self._rows, self._stored)
        for segment, own, following in self._backwards(tasks, PathRule.SUM, segments):
            beyond = _beyond(segment, firsts, following)
            firsts = np.empty((len(own), self._n_states)) if segment.start else None
            plans = self._plans_of(segment, own, self._demands(3, scratch=True))
            self._count(plans, n_matrices, sums, beyond, firsts)
        return sums

    @_hopefully(Passes.paths)
    def paths(self, rule: int, n_draws: int, key: np.uint64) -> tuple[Array, Array]:
        call, totals, firsts = self.call, np.zeros(len(self._tasks)), np.empty((n_draws, 0))
        paths = call.result_xp.empty(
            (n_draws, math.prod(self._sequences.rows_shape)), np.dtype(np.int64)
        )
        for segment, own, following in self._backwards(self._tasks, rule):
            marks = None
            if following is not None:
                marks = np.zeros((len(own), n_draws, self._n_states))
                is_next = firsts.T[..., None] == np.arange(self._n_states)
                marks[~segment.last] = np.where(is_next, 0, -np.inf)
            found = self._empty(len(own))
            part = self._empty((n_draws, int(segment.counts.sum())), np.int64)
            plans = _plans.make_plans(own, self._demands(2, scratch=True, rule=rule))
            self._trace(plans, rule, found, part, key, marks)
            if segment.start:
                firsts = call.fetch(call.put(part[:, own["result_row"]]))
            executor.store(paths, (slice(None), self._places(segment)), part)
            _add(totals, segment, call.fetch(found))
        return call.hand_over(totals), paths


def _add(totals: np.ndarray, segment: Segment, found: np.ndarray) -> None:
    """Nothing that follows an impossible step changes the total."""
    before = totals[segment.members]
    totals[segment.members] = np.where(
        (before == -np.inf) | (found == -np.inf), -np.inf, before + found
    )


def _beyond(
    segment: Segment, smoothed: np.ndarray | None, entries: np.ndarray | None
) -> Borders | None:
    """What follows a segment, from the next step's smoothed and log predicted probabilities."""
    if smoothed is None or entries is None:
        return None
    messages, exits = np.zeros((2, len(segment.members), entries.shape[1]), FLOAT64)
    exits[~segment.last] = smoothed
    with np.errstate(all="ignore"):
        messages[~segment.last] = np.where(
            smoothed == 0, -np.inf, np.log(exits[~segment.last]) - entries
        )
    return Borders(None, messages, exits)
