"""Joining the segments of a chain that forgets, at little more than the cost of one recursion.

A segment's entry is guessed by filtering the last steps before it from an arbitrary start, and its
exit by smoothing the first steps after it. Once the segments have run, each guess is compared with
what its neighbour found. If any differs by more than rounding, the work is done again another way.
"""

from collections.abc import Callable

import numpy as np

from gpustats._runtime import totals as sums
from gpustats._runtime.arrays import FLOAT32, FLOAT64, Array
from gpustats.hmm._backend import Call
from gpustats.hmm._records import Job, Keep, PiecePlan

_MOST_RETRACINGS = 4


class SeamsApart(Exception):
    """The chain remembers for longer than the segments overlap."""


class Overlapped:
    """One pass over a plan that has `seams`. Its methods raise `SeamsApart`."""

    def __init__(self, call: Call, job: Job, plan: PiecePlan, rule: int, starts: Array) -> None:
        assert plan.seams is not None
        self._call, self._backend, self._job, self._rule = call, call.backend, job, rule
        self._plan, self._seams, self._empty = plan, plan.seams, call.xp.ndarray
        count, n = len(plan.tasks), job.model.n_states
        self._totals, self._ends = self._empty(count), self._empty((count, n))
        self._entries = self._empty((count, n))
        # Neighbours start far apart, so they can only meet by forgetting.
        arbitrary = call.send(np.outer([1, -1], np.arange(n) * 0.618034 % 1) - np.log(2 * n))
        found = self._totals, self._entries, None
        self._backend.forward(job, plan.seams.before, rule, Keep.NOTHING, arbitrary, *found)
        self._entries[plan.seams.firsts] = starts[plan.seams.entries]

    def forward(self, keep: int, totals: Array, ends: Array | None, table: Array) -> None:
        found = self._totals, self._ends, table
        self._backend.forward(self._job, self._plan, self._rule, keep, self._entries, *found)
        self._require_entries()
        self.add_up(totals)
        if ends is not None:
            ends[self._seams.slots] = self._ends[self._seams.lasts]

    def backward(self, table: Array, beyond: np.ndarray | None, run: Callable[..., Array]) -> Array:
        """`run(entries, exits, totals, ends)` smooths the segments into the table, or at least
        their first rows. `beyond` has the exits of the sequences that go on, by slot."""
        seams, exits = self._seams, self._call.xp.zeros(self._entries.shape)
        self._backend.smooth(self._job, seams.after, self._entries, None, self._totals, None, table)
        exits[seams.left] = table[seams.right_rows].astype(FLOAT64, copy=False)
        if beyond is not None:
            exits[seams.lasts] = self._call.send(beyond[self._plan.sequences["slot"]])
        found = run(self._entries, exits, self._totals, self._ends)
        self._require_entries()
        self._require(table, seams.right_rows, exits, seams.left)
        return found

    def trace(self, totals: Array, paths: Array, key: np.uint64, marks: np.ndarray | None) -> None:
        """A path that began from a wrong guess soon joins the right one, so it is traced again."""
        job, plan, backend, rule = self._job, self._plan, self._backend, self._rule
        after, n = self._seams.after, job.model.n_states
        table = backend.path_table(job, after)
        backend.forward(job, after, rule, Keep.LOGS, self._entries, self._totals, None, table)
        backend.trace(job, after, rule, table, None, paths, range(len(paths)), key)
        del table
        self.forward(Keep.LOGS, totals, None, table := backend.path_table(job, plan))
        left, following = after.tasks["slot"] - 1, np.zeros((len(plan.tasks), 1, n))
        lasts = None if marks is None else self._call.fetch(self._seams.lasts)
        for draw, path in enumerate(paths):
            if marks is not None:
                following[lasts, 0] = marks[plan.sequences["slot"], draw]
            found = self._call.fetch(path[self._seams.right_results])
            for _ in range(_MOST_RETRACINGS):
                guessed = found.copy()
                following[left, 0] = np.where(guessed[:, None] == np.arange(n), 0, -np.inf)
                sent = self._call.send(following)
                backend.trace(job, plan, rule, table, sent, paths, range(draw, draw + 1), key)
                if ((found := self._call.fetch(path[self._seams.right_results])) == guessed).all():
                    break
            else:
                raise SeamsApart

    def add_up(self, totals: Array) -> None:
        totals[self._seams.slots] = sums.totals(self._totals[:, None], self._seams.edges)[:, 0]

    def _require_entries(self) -> None:
        self._require(self._ends, self._seams.left, self._entries, self._seams.right)

    def _require(self, found: Array, rows: Array, guessed: Array, own_rows: Array) -> None:
        tolerance = 1e-5 if self._job.dtype == FLOAT32 else 1e-11
        if not self._backend.rows_agree(found, rows, guessed, own_rows, tolerance):
            raise SeamsApart
