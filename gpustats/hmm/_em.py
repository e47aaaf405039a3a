"""Baum-Welch for a flat batch of models, each of which stops on its own and then costs nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting.stopping import Stop
from gpustats._runtime.progress import Progress
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.tables import pick
from gpustats.hmm import _update
from gpustats.hmm._passes import Passes
from gpustats.hmm._records import Counts
from gpustats.hmm.emissions.base import Update
from gpustats.hmm.model import Model

# From some models, and the member whose sequences each is to see: their rows of `Counts`.
Count = Callable[[Model, np.ndarray], np.ndarray]


class Counter:
    """A `Count` for observations that are on the back end. Its first pass checks them."""

    def __init__(self, passes: Passes, tasks: np.ndarray) -> None:
        self._passes, self._tasks = passes, pick(tasks, tasks["model"].argsort(kind="stable"))
        self._n_tasks = np.bincount(tasks["model"])
        self._owners: bytes | None = None
        self._plans: Any = None

    def __call__(self, model: Model, owners: np.ndarray) -> np.ndarray:
        is_first = self._owners is None
        self._passes.use(model)
        if (key := owners.tobytes()) != self._owners:
            self._plans, self._owners = self._plans_for(owners), key
        rows = self._passes.count(_update.counted_matrices(model), self._plans)
        if is_first:
            self._passes.refuse_bad_values()
        return rows

    def _plans_for(self, owners: np.ndarray) -> Any:
        sizes = self._n_tasks[owners]
        runs = np.arange(len(owners)).repeat(sizes)
        own = pick(self._tasks, row_numbers(self._n_tasks.cumsum()[owners] - sizes, sizes))
        own["model"], own["entry"], own["slot"] = runs, runs, np.arange(len(runs))
        return self._passes.plan_counts(own)


class Ran(NamedTuple):
    """Where some runs ended."""

    model: Model
    rows: np.ndarray  # of `Counts`, under that model
    n_iter: np.ndarray
    stop: np.ndarray
    history: np.ndarray


class _Scored(NamedTuple):
    """Some runs whose models have been scored after that many iterations."""

    runs: np.ndarray
    model: Model
    rows: np.ndarray
    stop: np.ndarray
    n_iter: int

    def only(self, chosen: np.ndarray) -> "_Scored":
        model = self.model._map(lambda array: array[chosen])
        return _Scored(self.runs[chosen], model, self.rows[chosen], self.stop[chosen], self.n_iter)


def iterate(
    count: Count,
    model: Model,
    owners: np.ndarray,
    thresholds: np.ndarray,
    update: Update,
    max_iter: int,
    bar: Progress,
) -> Ran:
    """A run has converged when its log-likelihood changes by less than its threshold.

    After Ctrl-C, the runs keep their last scored models.
    """
    runs, n_matrices = np.arange(len(model)), _update.counted_matrices(model)
    history: list[np.ndarray] = []
    # The runs that have stopped, and then the others. Ctrl-C cannot leave it half changed.
    outcome: list[_Scored] = []
    with bar.until_interrupted():
        for n_iter in range(max_iter + 1):
            rows, totals = count(model, owners[runs]), np.full(len(owners), np.nan)
            totals[runs] = rows[:, 0]
            stop = np.full(len(runs), Stop.MAX_ITER if n_iter == max_iter else Stop.INTERRUPTED)
            if history:
                with np.errstate(invalid="ignore"):
                    stop[(abs(totals - history[-1]) < thresholds)[runs]] = Stop.CONVERGED
            stop[~np.isfinite(rows[:, 0])] = Stop.FAILED
            history.append(totals)
            scored, going = _Scored(runs, model, rows, stop, n_iter), stop == Stop.INTERRUPTED
            if going.all() or not going.any():
                outcome = [*outcome[:-1], scored]
            else:
                outcome = [*outcome[:-1], scored.only(~going), scored.only(going)]
            bar.advance(int(n_iter > 0))
            if not going.any():
                break
            runs, model, rows = outcome[-1][:3]
            model = _update.maximise(model, Counts.of(rows, model, n_matrices), update)[0]
    bar.require_a_result(outcome)
    return _assemble(outcome, np.stack(history, axis=1))


def _assemble(parts: list[_Scored], history: np.ndarray) -> Ran:
    order = np.concatenate([part.runs for part in parts]).argsort()

    def joined(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays)[order]

    n_iter = joined(*(np.full(len(part.runs), part.n_iter) for part in parts))
    history[np.arange(history.shape[1]) > n_iter[:, None]] = np.nan
    return Ran(
        parts[0].model._map(joined, *(part.model for part in parts[1:])),
        joined(*(part.rows for part in parts)),
        n_iter,
        joined(*(part.stop for part in parts)),
        history,
    )
