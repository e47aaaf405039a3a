"""Whole passes over a batch of sequences, written once for both back ends.

A sequence that is cut takes three stages: the transfer matrix of each chunk; their products, up a
tree and down again, which give each chunk its entry and its exit; and the ordinary recursions on
all the chunks at once.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core.arrays import FLOAT64, Array, working_dtype
from gpustats._core.call import Backends, Call
from gpustats.hmm import _plans
from gpustats.hmm._records import Borders, Counts, Job, Keep, Plan, Rule
from gpustats.hmm._sequences import Sequences
from gpustats.hmm.emissions.gaussian import Gaussians
from gpustats.hmm.model import Model

BACKENDS = Backends("gpustats.hmm")


class Passes:
    """Some sequences on the call's back end, under a model that a fit may replace."""

    def __init__(
        self,
        call: Call,
        sequences: Sequences,
        model: Model,
        dtype: DTypeLike | None,
        entries: np.ndarray | None = None,
    ) -> None:
        self._call, self._backend, self._sequences = call, call.backend, sequences
        self._empty, self._n_states = call.xp.empty, model.n_states
        array = sequences.observations
        # Kernels read the observations in their own dtype, so that no cast loses their digits.
        stored = {"?": "B", "e": "f", "g": "d"}.get(array.dtype.char, array.dtype.char)
        if isinstance(model.emission, Gaussians) and stored != "f":
            stored = "d"
        rows = call.put(array, np.dtype(stored))
        if rows.ndim != 1 + len(sequences.row_shape):
            rows = rows.reshape(-1, *sequences.row_shape)
        self._job = Job(model, rows, working_dtype(dtype, array), call.flag, call.place)
        self._entries = None if entries is None else call.send(entries.reshape(-1, model.n_states))

    def use(self, model: Model) -> None:
        self._job = self._job._replace(model=model)

    def counting_demands(self) -> _plans.Demands:
        return self._demands(3, scratch=True)

    def _demands(self, n_passes: int, scratch: bool) -> _plans.Demands:
        job, backend = self._job, self._backend
        rows = max(self._call.capacity(backend.row_bytes(job)), 1) if scratch else None
        return _plans.Demands(self._n_states, backend.pace(job), n_passes, rows, job.place)

    def refuse_bad_values(self) -> None:
        if self._call.needs_a_look():
            self._job.model.emission._screen(self._sequences.observations)

    def _plans(self, n_passes: int, scratch: bool = False) -> list[Plan]:
        return _plans.plans_for(self._sequences.arrangement, self._demands(n_passes, scratch))

    def _results(self, *own_shape: int, dtype: np.dtype = FLOAT64, rows: bool = False) -> Array:
        shape = self._sequences.rows_shape if rows else self._sequences.batch_shape
        return self._empty((math.prod(shape), *own_shape), dtype)

    def forward(self, keep: bool, end: bool) -> tuple[Array, Array | None, Array | None]:
        """The totals, and if they are wanted, the filtered probabilities and the ends."""
        totals, ends = self._results(), self._results(self._n_states) if end else None
        table = self._results(self._n_states, dtype=self._job.dtype, rows=True) if keep else None
        kept = Keep.PROBABILITIES if keep else Keep.NOTHING
        for plan in self._plans(int(keep)):
            self._forward(plan, Rule.SUM, kept, totals, ends, table)
        return totals, table, ends

    def smooth(self) -> tuple[Array, Array]:
        totals = self._results()
        table = self._results(self._n_states, dtype=self._job.dtype, rows=True)
        for plan in self._plans(2):
            self._backend.prepare(self._job, plan, "smooth", Rule.SUM, Keep.PROBABILITIES)
            self._backend.smooth(self._job, plan, *self._enclose(plan, totals), table)
        return totals, table

    def count(
        self, n_matrices: int, plans: list[Plan] | None = None, messages: np.ndarray | None = None
    ) -> np.ndarray:
        """Each model's row of `Counts`, on the host. `plans` replace the sequences' own."""
        job, parts = self._job, []
        if plans is None:
            plans = _plans.plans_for(self._sequences.arrangement, self.counting_demands())
        for plan in plans:
            self._backend.prepare(job, plan, "count", Rule.SUM, Keep.PROBABILITIES, n_matrices)
            own = None if messages is None else self._call.send(messages[plan.models])
            found = self._backend.count(job, plan, *self._enclose(plan, None, own), n_matrices)
            parts.append((plan.models, found))
        sums = np.zeros((math.prod(job.model.batch_shape), Counts.width(job.model, n_matrices)))
        for models, found in parts:
            sums[models] += self._call.fetch(found)
        return sums

    def count_fragment(
        self, n_matrices: int, step: int, last: bool, entries: np.ndarray, messages: np.ndarray
    ) -> np.ndarray:
        """`count` for part of one sequence, from `step` on, given each model's borders."""
        self._entries = self._call.send(entries)
        return self.count(n_matrices, self._fragment_plans(step, last), messages)

    def fragment_transfers(self, step: int, last: bool) -> np.ndarray:
        """Each model's transfer matrix for that part, in logs, on the host."""
        n, count = self._n_states, math.prod(self._job.model.batch_shape)
        totals, ends = (
            [self._empty(count) for _ in range(n)],
            [self._empty((count, n)) for _ in range(n)],
        )
        for plan in self._fragment_plans(step, last):
            matrices = self._backend.transfer(self._job, plan, Rule.SUM)
            for state, entry in enumerate(np.where(np.eye(n), 0, -np.inf)):
                entries = self._call.send(np.tile(entry, (count, 1)))
                self._sweep(plan, Rule.SUM, matrices, entries, totals[state], ends[state], (0, 0))
        fetch = self._call.fetch
        return np.stack(
            [fetch(t)[:, None] + fetch(e) for t, e in zip(totals, ends, strict=True)], axis=1
        )

    def _fragment_plans(self, step: int, last: bool) -> list[Plan]:
        tasks = self._sequences.arrangement.tasks()
        tasks["step"], tasks["last"], tasks["entry"] = step, last, tasks["model"]
        return _plans.make_plans(tasks, self.counting_demands(), cut_all=True)

    def paths(self, rule: int, n_draws: int, key: np.uint64) -> tuple[Array, Array]:
        """The totals, and paths (draws, rows)."""
        job, backend, totals = self._job, self._backend, self._results()
        paths = self._empty((n_draws, math.prod(self._sequences.rows_shape)), np.int64)
        for plan in self._plans(2, scratch=True):
            backend.prepare(job, plan, "trace", rule, Keep.LOGS)
            table = backend.path_table(job, plan)
            self._forward(plan, rule, Keep.LOGS, totals, None, table)
            if not plan.levels:
                backend.trace(job, plan, rule, table, None, paths, range(n_draws), key)
            for draw in range(n_draws) if plan.levels else ():
                maps = backend.map_back(job, plan, rule, table, draw, key)
                messages = self._sweep(plan, Rule.BEST, maps, None, None, None, (0, 1)).messages
                backend.trace(job, plan, rule, table, messages, paths, range(draw, draw + 1), key)
        return totals, paths

    def _starts(self) -> Array:
        return self._backend.initial(self._job) if self._entries is None else self._entries

    def _forward(
        self, plan: Plan, rule: int, keep: int, totals: Array, ends: Array | None, table: Array
    ) -> None:
        entries = self._starts()
        if plan.levels:
            self._backend.prepare(self._job, plan, "forward", rule, keep)
            matrices = self._backend.transfer(self._job, plan, rule)
            entries = self._sweep(plan, rule, matrices, entries, totals, ends, (keep, 0)).entries
            if not keep:
                return
            totals, ends = self._empty(len(plan.tasks)), None
        self._backend.forward(self._job, plan, rule, keep, entries, totals, ends, table)

    def _enclose(
        self, plan: Plan, totals: Array | None, messages: Array | None = None
    ) -> tuple[Array, Array | None, Array]:
        """The tasks' entries and exits, and the place for their totals. `messages` come from beyond
        the ends of sequences that are cut."""
        if not plan.levels:
            return self._starts(), None, self._empty(plan.n_slots) if totals is None else totals
        matrices = self._backend.transfer(self._job, plan, Rule.SUM)
        borders = self._sweep(
            plan, Rule.SUM, matrices, self._starts(), totals, None, (1, 1), messages
        )
        return borders.entries, borders.exits, self._empty(plan.n_slots)

    def _sweep(
        self,
        plan: Plan,
        rule: int,
        matrices: Array,
        entries: Array | None,
        totals: Array | None,
        ends: Array | None,
        wanted: tuple[int, int],
        messages: Array | None = None,
    ) -> Borders:
        """Writes the sequences' totals and ends. `wanted` is the chunks' entries and messages."""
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
