"""The small GPs into which each member is divided.

A *field* is one output of one member. Its first set is its first points, and each later set is some
neighbours and then the point that they belong to.
"""

from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array
from gpustats.gp import _plans
from gpustats.gp._backend import Call
from gpustats.gp._data import Data
from gpustats.gp._records import TASK, Problem, Structure
from gpustats.gp._vecchia import neighbours

Memo = dict[Any, np.ndarray]  # The sets that have been found, for as long as x stays the same.


class Sets(NamedTuple):
    rows: np.ndarray  # (sets, width) of the data; a short set is padded with any row
    sizes: np.ndarray
    edges: np.ndarray  # where each field's begin
    outputs: np.ndarray  # each field's

    @classmethod
    def of(
        cls,
        call: Call,
        data: Data,
        members: np.ndarray,
        metrics: np.ndarray,
        n_neighbours: int,
        memo: Memo,
    ) -> "Sets":
        """For all the outputs of those members, which have a metric each."""
        firsts, counts = (own[members] for own in data.member_rows())
        width, y = (
            min(n_neighbours + 1, int(counts.max(initial=1))) or 1,
            data.y.reshape(len(data.x), data.n_outputs),
        )
        n_sets = int(np.maximum(counts - n_neighbours, 1).sum()) * data.n_outputs
        n_bytes = n_sets * (8 * width * (data.x.shape[1] + 3) + 2 * TASK.itemsize + 128)
        what = f"Vecchia's approximation for {counts.sum():,} points of {n_neighbours} neighbours"
        _plans.require_memory(call, n_bytes, what)
        parts, n_seen = [np.zeros((0, width), np.int32)], []
        for first, count, metric in zip(firsts.tolist(), counts.tolist(), metrics, strict=True):
            for is_seen in ~np.isnan(y[first : first + count].T):
                key = first, width, metric.tobytes(), np.packbits(is_seen).tobytes()
                if key not in memo:
                    seen = first + np.flatnonzero(is_seen)
                    memo[key] = _sets_of(data.x[seen], y[seen, 0], seen, metric, width)
                parts.append(memo[key])
                n_seen.append(min(int(is_seen.sum()), width))
        edges = np.cumsum([len(part) for part in parts])
        outputs = np.resize(np.arange(data.n_outputs), len(n_seen))
        return cls(
            np.concatenate(parts), np.repeat(n_seen, np.diff(edges)).astype(int), edges, outputs
        )

    @property
    def fields(self) -> np.ndarray:
        """Each set's."""
        return np.arange(len(self.outputs)).repeat(np.diff(self.edges))

    def thinned(self, most: int) -> "Sets":
        """About so many of each field's: those for the widest gaps, and then ever fewer."""
        each = zip(self.edges[:-1], np.diff(self.edges), strict=True)
        chosen = [first + _spread(count, most) for first, count in each]
        edges, kept = np.cumsum([0, *map(len, chosen)]), np.concatenate(chosen)
        return Sets(self.rows[kept], self.sizes[kept], edges, self.outputs)


def _sets_of(
    x: np.ndarray, y: np.ndarray, rows: np.ndarray, metric: np.ndarray, width: int
) -> np.ndarray:
    found = np.zeros((max(len(rows) - width, 0) + 1, width), np.int32)
    order = neighbours.shuffled(x, y)
    rows = rows[order].astype(np.int32)
    found[0, : len(rows)], found[1:, -1] = rows[:width], rows[width:]
    if len(rows) > width:
        found[1:, :-1] = rows[neighbours.earlier((x[order] - x[order[0]]) @ metric, width - 1)]
    return found


def _spread(count: int, most: int) -> np.ndarray:
    if count <= 2 * most:
        return np.arange(count)
    return np.unique(((count - 1) * np.linspace(0, 1, most) ** 3).astype(int))


class OnCard(NamedTuple):
    """A GP's data on the back end, in float64."""

    x: Array
    y: Array  # (rows, outputs), as is any point noise
    point_noise: Array

    @classmethod
    def of(cls, call: Call, data: Data) -> "OnCard":
        shape, noise = (len(data.x), data.n_outputs), data.point_noise
        arrays = data.x, data.y.reshape(shape), noise if noise is None else noise.reshape(shape)
        padding = [(0, int(not len(data.x))), (0, 0)]  # An empty set is padded with the first row.
        return cls._make(
            own if own is None else call.put(np.pad(own, padding), FLOAT64) for own in arrays
        )

    def gathered(
        self, call: Call, rows: np.ndarray, outputs: np.ndarray, structure: Structure, priors: Array
    ) -> Problem:
        """With a copy of those (sets, width) rows, and of one output for each set."""
        rows, outputs = call.put(rows), call.send(outputs)[:, None]
        y, noise = (own if own is None else call.put(own[rows, outputs]) for own in self[1:])
        x = call.put(self.x[rows.reshape(-1)])
        return Problem(x, y, noise, priors, None, structure, FLOAT64, 1, 1, 1, None)


def tasks_of(sizes: np.ndarray, width: int, priors: np.ndarray) -> np.ndarray:
    """For sets that were gathered."""
    tasks, numbers = np.zeros(len(sizes), TASK), np.arange(len(sizes))
    tasks["index"], tasks["prior"], tasks["n_points"] = numbers, priors, sizes
    tasks["first_point"] = tasks["first_target"] = tasks["first_noise"] = width * numbers
    return tasks
