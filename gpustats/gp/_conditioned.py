"""The factors that a posterior keeps on a back end, and how they grow."""

import functools
from collections.abc import Iterator

import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.tables import pick
from gpustats.gp import _dense, _plans
from gpustats.gp._backend import Call
from gpustats.gp._data import Data, Queries
from gpustats.gp._records import Factored, Problem


class Conditioned:
    """Of data in which each member has its own rows and its own row of priors."""

    def __init__(self, call: Call, data: Data, problem: Problem) -> None:
        self.data, self.problem, self.place = data, problem._replace(flag=None), call.place
        self.batch = data.extents()[0].batch_shape
        self.sizes = problem.n_outputs, problem.n_targets
        self.tasks = _plans.tasks_for(data.extents(), self.batch, self.batch, *self.sizes)
        self.summary = call.xp.ndarray((len(self.tasks), 2), np.float64)
        self.blocks: list[Factored] = []
        self._backend = call.backend

    def factor(self, call: Call, solver: str) -> None:
        groups = _plans.SortedTasks(self.tasks).groups(call, self.problem, solver)
        entries = sum(len(group.tasks) * group.size**2 for group in groups)
        n_bytes = entries * call.backend.entry_bytes(self.problem)
        _plans.require_memory(
            call, n_bytes, f"Keeping the factors of {len(self.tasks):,} GPs", _plans.LINEAR
        )
        self.blocks = [_dense.factor(call, self.problem, group, self.summary) for group in groups]

    @functools.cached_property
    def alphas(self) -> list[Array]:
        """K^-1 (y - mean) for each block, scaled."""
        return [self._backend.unwhiten(*block[1:]) for block in self.blocks]

    def ask(self, call: Call, queries: Queries) -> tuple[Problem, list[Factored]]:
        """The same, with new points."""
        problem = self.problem
        if queries.x_new.dtype.char not in "fe":
            problem = problem._replace(
                x=call.put(problem.x, FLOAT64), y=call.put(problem.y, FLOAT64)
            )
        problem = problem._replace(x_new=call.put(queries.x_new, problem.x.dtype), flag=call.flag)
        fields, blocks = _plans.new_points(queries.extent, self.batch, *self.sizes), []
        for block in self.blocks:
            tasks = block.group.tasks
            tasks = _plans.with_new_points(tasks, fields[tasks["index"]])
            blocks.append(block._replace(group=_plans.group_of(call, tasks, block.group.size)))
        return problem, blocks

    def entries(self, block: Factored) -> tuple[np.ndarray, np.ndarray]:
        """Which of a block's (tasks, size) points exist, and the (points, n_targets) places of
        those in y."""
        tasks, numbers = block.group.tasks, np.arange(block.group.size)
        exists = numbers < tasks["n_points"][:, None]
        first = tasks["first_target"][:, None] + self.problem.n_outputs * numbers
        return exists, first[exists][:, None] + np.arange(self.problem.n_targets)

    def extend(self, call: Call, before: "Conditioned") -> None:
        """Takes its factors from those for the first of each member's points."""
        for block in before.blocks:
            tasks = pick(self.tasks, block.group.tasks["index"])
            group = _plans.group_of(call, tasks)
            n_bytes = len(tasks) * group.size**2 * block.factors.dtype.itemsize
            _plans.require_memory(call, n_bytes, f"A GP of {group.longest:,} points")
            jitters = call.send(call.fetch(before.summary)[tasks["index"], 1])
            factors = call.xp.zeros((len(tasks), group.size, group.size), block.factors.dtype)
            factors.reshape(len(tasks), -1)[:, :: group.size + 1] = 1
            factors[:, : block.group.size, : block.group.size] = block.factors
            for at, part in self._new_rows(call, block, tasks, jitters):
                factors[at] = part
            _, diagonals, targets = call.backend.training(self.problem, group, jitters, False)
            whitened = call.backend.whiten(factors, targets)
            call.backend.summarise(
                self.problem, group, jitters, factors, diagonals, whitened, self.summary
            )
            found = Factored(group, factors, whitened)
            self.blocks.append(_dense.mend(call, self.problem, found, self.summary))

    def _new_rows(
        self, call: Call, block: Factored, tasks: np.ndarray, jitters: Array
    ) -> Iterator[tuple[tuple, Array]]:
        """Where to put V = (L^-1 K12)^T and the factor of K22 - V V^T."""
        backend, problem, old = call.backend, self.problem, block.group.tasks["n_points"]
        added, bridge = tasks.copy(), tasks.copy()
        added["n_points"] -= old
        added["first_point"] += old
        for name in ("first_target", "first_noise"):
            added[name] += problem.n_outputs * old
        bridge["n_points"], bridge["n_new"] = old, added["n_points"]
        bridge["first_new"] = added["first_point"]

        corner = _plans.group_of(call, added)
        rows, _ = backend.cross(
            problem._replace(x_new=problem.x),
            _plans.group_of(call, bridge, block.group.size),
            slice(0, corner.size),
        )
        exists, at = self.entries(block._replace(group=corner))
        exists[exists.copy()] = ~np.isnan(self.data.y.reshape(-1)[at[:, 0]])
        rows = backend.whiten(block.factors, rows * call.put(exists[..., None], rows.dtype))
        matrices = backend.training(problem, corner, jitters)[0]
        factors = backend.factor(matrices - backend.products(rows, rows))
        size = _plans.padded(call, int(tasks["n_points"].max()))
        for n in np.unique(old).tolist():
            chosen, width = np.flatnonzero(old == n), min(corner.size, size - n)
            new = slice(n, n + width)
            yield (chosen, new, slice(n)), rows[chosen, :width, :n]
            yield (chosen, new, new), factors[chosen, :width, :width]
