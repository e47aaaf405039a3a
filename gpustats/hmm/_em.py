"""Baum-Welch for a flat batch of models, each of which stops on its own and then costs nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpustats._core import ties
from gpustats._core.progress import Progress
from gpustats._core.tables import pick
from gpustats.hmm import _update
from gpustats.hmm._passes import Passes
from gpustats.hmm._records import Counts
from gpustats.hmm._update import Marks
from gpustats.hmm.emissions.base import Update
from gpustats.hmm.model import Model
from gpustats.hmm.results import Fit

# From the models of some runs, their numbers, and whether it is the first pass: rows of `Counts`.
Count = Callable[[Model, np.ndarray, bool], np.ndarray]


class _Scored(NamedTuple):
    """Some runs whose models have been scored after that many iterations."""

    runs: np.ndarray
    model: Model
    marks: Marks
    n_iter: int
    reasons: np.ndarray

    def only(self, chosen: np.ndarray) -> "_Scored":
        marks = Marks._make(array[chosen] for array in self.marks)
        return _Scored(
            self.runs[chosen], self.model[chosen], marks, self.n_iter, self.reasons[chosen]
        )


def restarted(sequences: np.ndarray, n_init: int) -> np.ndarray:
    """The tasks of every restart: model m's runs are m * n_init and those after it."""
    tasks = pick(sequences, np.arange(len(sequences)).repeat(n_init))
    tasks["model"] = tasks["model"] * n_init + np.arange(len(tasks)) % n_init
    return tasks


class Counter:
    """The E-step of the runs that are still going, for observations that are on the back end."""

    def __init__(self, passes: Passes, tasks: np.ndarray) -> None:
        self._passes, self._tasks, self._n_runs = passes, tasks, 0
        self._plans: Any = None

    def __call__(self, model: Model, runs: np.ndarray, is_first: bool) -> np.ndarray:
        self._passes.use(model)
        if len(runs) != self._n_runs:
            self._n_runs, self._plans = len(runs), self._plans_for(runs)
        rows = self._passes.count(_update.counted_matrices(model), self._plans)
        if is_first:
            self._passes.refuse_bad_values()
        return rows

    def _plans_for(self, runs: np.ndarray) -> Any:
        places = np.full(self._tasks["model"].max() + 1, -1)
        places[runs] = np.arange(len(runs))
        own = pick(self._tasks, places[self._tasks["model"]] >= 0)
        own["model"] = own["entry"] = places[own["model"]]
        own["slot"] = np.arange(len(own))
        return self._passes.plan_counts(own)


def iterate(
    count: Count,
    thresholds: np.ndarray,
    model: Model,
    update: Update,
    max_iter: int,
    bar: Progress,
) -> Fit:
    """A run has converged when its log-likelihood changes by less than its threshold.

    The result is on the host. After Ctrl-C, the runs keep their last scored models.
    """
    runs, n_matrices = np.arange(len(model)), _update.counted_matrices(model)
    history: list[np.ndarray] = []
    # The runs that have stopped, and then the others. Ctrl-C cannot leave it half changed.
    outcome: list[_Scored] = []
    try:
        for n_iter in range(max_iter + 1):
            counts = Counts.of(count(model, runs, n_iter == 0), model, n_matrices)
            following, marks = _update.maximise(model, counts, update)
            totals = np.full(len(thresholds), np.nan)
            totals[runs] = counts.log_likelihood
            reasons = np.full(len(runs), "max_iter" if n_iter == max_iter else "interrupted", "U11")
            if history:
                with np.errstate(invalid="ignore"):
                    reasons[(abs(totals - history[-1]) < thresholds)[runs]] = "converged"
            reasons[~np.isfinite(counts.log_likelihood)] = "failed"
            history.append(totals)
            scored, going = _Scored(runs, model, marks, n_iter, reasons), reasons == "interrupted"
            if going.all() and len(runs):
                outcome, model = [*outcome[:-1], scored], following
            else:
                outcome = [*outcome[:-1], scored.only(~going), scored.only(going)]
                runs, model = runs[going], following[going]
            bar.advance(int(n_iter > 0))
            if not len(runs):
                break
    except KeyboardInterrupt:
        if not outcome:  # There is no model to hand back.
            raise
        bar.interrupted = True
    return _assemble(outcome, np.stack(history, axis=1))


def _assemble(parts: list[_Scored], history: np.ndarray) -> Fit:
    order = np.concatenate([part.runs for part in parts]).argsort()

    def joined(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays)[order]

    reasons = joined(*(part.reasons for part in parts))
    n_iter = joined(*(np.full(len(part.runs), part.n_iter) for part in parts))
    model = parts[0].model._map(joined, *(part.model for part in parts[1:]))
    history[np.arange(history.shape[1]) > n_iter[:, None]] = np.nan
    return Fit(
        _update.with_failures(model, reasons == "failed"),
        np.where(reasons == "failed", np.nan, history[np.arange(len(order)), n_iter]),
        n_iter,
        reasons == "converged",
        reasons,
        history,
        *map(joined, *(part.marks for part in parts)),
    )


def best_restarts(fit: Fit, n_init: int) -> Fit:
    """The likeliest of each model's that has no collapsed state, if there is one."""
    keys = fit.log_likelihood, fit.collapsed.any(axis=1)
    best = ties.first_best(*(key.reshape(-1, n_init) for key in keys))
    return fit[best + n_init * np.arange(len(best))]
