"""A posterior's answers, each from the nearest training points alone."""

from collections.abc import Iterator
from typing import NoReturn

import numpy as np
from scipy.spatial import KDTree

from gpustats._runtime import executor
from gpustats._runtime.arrays import FLOAT64, Array, to_host
from gpustats._runtime.executor import Cost
from gpustats._runtime.slices import row_numbers
from gpustats.gp import _dense
from gpustats.gp._backend import Call
from gpustats.gp._data import Data, Queries
from gpustats.gp._plans import SortedTasks
from gpustats.gp._records import JITTER_ATTEMPTS, Moments, Priors
from gpustats.gp._settings import Settings
from gpustats.gp._vecchia import neighbours
from gpustats.gp._vecchia.likelihood import VecchiaObjective, with_jitter
from gpustats.gp._vecchia.sets import Memo, OnCard, Sets, tasks_of


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"solver='vecchia' predicts one point at a time, so it gives no {what}. Condition an exact "
        "solver on the points of a region, with these hyperparameters."
    )


class VecchiaGP:
    """It is `Solved`. Its likelihood needs other neighbours than its predictions do, and each kind
    is found when first needed."""

    def __init__(
        self, call: Call, data: Data, priors: Priors, settings: Settings, memo: Memo
    ) -> None:
        self.place, self._data, self._priors, self._memo = call.place, data, priors, memo
        self._on_card, self._count = OnCard.of(call, data), settings.n_neighbours
        self._attempts = JITTER_ATTEMPTS if settings.jitter else 1
        self._metrics = neighbours.metrics(priors, data.x.shape[1])
        self._members = np.arange(len(priors.rows)).repeat(data.n_outputs)  # of each field
        self._trees: dict[int, tuple[np.ndarray, KDTree]] = {}
        self._totals: tuple[np.ndarray, np.ndarray] | None = None

    def _sets(self, call: Call) -> Sets:
        data, members = self._data, np.arange(len(self._metrics))
        rounded = neighbours.metrics(self._priors, data.x.shape[1], neighbours.ranges_of(data))
        return Sets.of(call, data, members, rounded, self._count, self._memo)

    def totals(self, call: Call) -> tuple[np.ndarray, np.ndarray]:
        """The summary, and each member's row of its value and its gradient."""
        if self._totals is None:
            rows, structure = self._priors
            objective = VecchiaObjective(
                call, self._on_card, self._sets(call), structure, self._members, self._attempts
            )
            gradients = to_host(objective.with_gradients(rows))
            self._totals = objective.summary, gradients
        return self._totals

    def summarised(self, call: Call) -> Array:
        return self.totals(call)[0]

    def covariances(self, call: Call, queries: Queries, noise: np.ndarray) -> Array:
        _refuse("covariance")

    def slopes(self, call: Call, queries: Queries) -> Moments:
        _refuse("gradient")

    def deviations(self, call: Call, queries: Queries, n_samples: int, key: np.uint64) -> Array:
        _refuse("functions")

    def predict(self, call: Call, queries: Queries, term: int | None, spreads: bool) -> Moments:
        if term is not None:
            _refuse("single term")
        first, counts = queries.extent.locate(self._data.extents()[0].batch_shape)
        x_new = to_host(queries.x_new).reshape(-1, self._data.x.shape[1])[
            row_numbers(first, counts)
        ]
        is_finite = np.isfinite(x_new).all(axis=1)
        if not is_finite.all():
            call.raise_flag()
        found = self._at(call, np.where(is_finite[:, None], x_new, 0.0), counts, False)
        found[:, ~is_finite] = np.nan
        return Moments(*map(call.put, found.reshape(2, *queries.shape, *self._data.outputs)))

    def held_out(self, call: Call, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self._at(call, self._data.x, self._data.member_rows()[1], True)
        return mean.ravel(), variance.ravel()

    def whitened(self, call: Call) -> np.ndarray:
        """A set's last whitened target is that of its point."""
        sets, found = self._sets(call), np.zeros((len(self._data.x), self._data.n_outputs))
        fields, places = sets.fields, np.arange(sets.rows.shape[1])
        rows = Priors(self._priors.rows[self._members], self._priors.structure)
        rows = call.send(with_jitter(rows, self.summarised(call)[:, 1]))
        is_first = np.diff(fields, prepend=-1) > 0
        for span in self._spans(call, len(fields), len(places)):
            own, outputs = sets.rows[span], sets.outputs[fields[span]]
            problem = self._on_card.gathered(call, own, outputs, self._priors.structure, rows)
            tasks, summary = (
                tasks_of(sets.sizes[span], len(places), fields[span]),
                call.xp.empty((len(own), 2)),
            )
            for group in SortedTasks(tasks).groups(call, problem, "auto"):
                index, sizes = group.tasks["index"], group.tasks["n_points"][:, None]
                values = call.fetch(_dense.factor(call, problem, group, summary).whitened)
                task, place = np.nonzero(
                    (places < sizes) & (is_first[span][index, None] | (places == sizes - 1))
                )
                found[own[index[task], place], outputs[index[task]]] = values[task, 0, place]
        return found

    def _spans(self, call: Call, count: int, width: int) -> Iterator[slice]:
        n_bytes = 8 * width * (width * call.on_gpu + self._data.x.shape[1] + 4)
        return executor.paced(call, executor.cut(call, count, Cost(n_bytes)) if count else ())

    def _tree(self, field: int) -> tuple[np.ndarray, KDTree]:
        """The rows that a field has seen, and a tree of them."""
        if field not in self._trees:
            (member, output), data = divmod(field, self._data.n_outputs), self._data
            first, count = (int(own[member]) for own in data.member_rows())
            y = data.y.reshape(len(data.x), data.n_outputs)[first : first + count]
            seen = first + np.flatnonzero(~np.isnan(y[:, output]))
            seen = seen[np.lexsort([y[seen - first, 0], *data.x[seen].T[::-1]])]
            self._trees[field] = seen, neighbours.tree_of(data.x[seen] @ self._metrics[member])
        return self._trees[field]

    def _at(
        self, call: Call, x_new: np.ndarray, counts: np.ndarray, leaves_out: bool
    ) -> np.ndarray:
        """(2, new points, outputs). If it `leaves_out`, they are the training points."""
        found, edges = np.empty((2, len(x_new), self._data.n_outputs)), np.r_[0, counts.cumsum()]
        for field, member in enumerate(self._members.tolist()):
            (seen, tree), output = self._tree(field), field % self._data.n_outputs
            count = min(self._count + leaves_out, len(seen))
            for span in self._spans(call, int(counts[member]), count + 1):
                own = slice(edges[member] + span.start, edges[member] + span.stop)
                rows = seen[neighbours.nearest(tree, x_new[own] @ self._metrics[member], count)]
                sizes = np.full(len(rows), count)
                if leaves_out:
                    is_self = rows == np.arange(own.start, own.stop)[:, None]
                    rows = np.take_along_axis(rows, is_self.argsort(axis=1, kind="stable"), 1)
                    sizes = np.minimum(count - is_self.any(axis=1), self._count)
                found[:, own, output] = self._from(call, field, rows, sizes, x_new[own])
        return found

    def _from(
        self, call: Call, field: int, rows: np.ndarray, sizes: np.ndarray, x_new: np.ndarray
    ) -> list[np.ndarray]:
        """The mean and variance at each new point, given its own rows of a field."""
        (member, output), count = divmod(field, self._data.n_outputs), len(x_new)
        priors = call.send(self._priors.rows[member, None])
        problem = self._on_card.gathered(
            call, rows, np.full(count, output), self._priors.structure, priors
        )._replace(x_new=call.put(x_new, FLOAT64), attempts=self._attempts)
        tasks = tasks_of(sizes, rows.shape[1], np.zeros(count, np.int64))
        tasks["first_new"], tasks["first_result"], tasks["n_new"] = (
            tasks["index"],
            tasks["index"],
            1,
        )
        out, summary = (
            Moments(call.xp.empty(count), call.xp.empty(count)),
            call.xp.empty((count, 2)),
        )
        for group in SortedTasks(tasks).groups(call, problem, "auto"):
            _dense.evaluate(call, problem, group, summary, out)
        return [to_host(own) for own in out]
