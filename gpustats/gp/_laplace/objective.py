"""The modes of many latent functions, and their approximate likelihoods with exact gradients.

A step of Newton's is a regression on *working* targets, whose noise is one over the likelihood's
curvature, so the dense solver takes it. Rasmussen and Williams (2006), 3.4 and 5.5.1.
"""

from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array, to_host
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.tables import pick
from gpustats._runtime.totals import totals
from gpustats.gp import _dense
from gpustats.gp._backend import Call
from gpustats.gp._data import Data
from gpustats.gp._laplace import likelihoods
from gpustats.gp._laplace.likelihoods import OFFSET, TRIALS, Sites
from gpustats.gp._plans import SortedTasks, group_of
from gpustats.gp._records import (
    JITTER_ATTEMPTS,
    MEAN,
    NOISE,
    SCALE,
    TASK,
    Factored,
    Group,
    Problem,
    Structure,
    leaves_of,
)

_MOST_STEPS, _BOLD_STEPS = 100, 25  # Later ones are halved, which ends any cycle.
# A step's mean square, in posterior deviations. The next is about its square, unless rounding has
# stopped their shrinking.
_SETTLED, _ROUNDED = 1e-12, 1e-6
_LEAST_CURVATURE = 1e-30
_WORTH_KEEPING = 0.7  # the share of the runs that are left


class _Block(NamedTuple):
    """A group of tasks. Its arrays are (tasks, size), and y is 0 where a point is not seen."""

    group: Group
    numbers: np.ndarray  # of the tasks, among all
    places: Array  # of its points, among those of all the tasks; the last one is for padding
    is_seen: Array
    y: Array
    trials: Array
    offset: Array
    guess: Array
    edges: Array


class _Mode(NamedTuple):
    latent: Array  # with the offset
    sites: Sites
    problem: Problem
    factored: Factored
    alphas: Array
    summary: Array
    is_settled: np.ndarray


class LaplaceObjective:
    """An `Objective` for `copies` of each owner. `owners` has that of each member, in
    order. The data has rows for each member, and its last columns are the trials and the offset.

    A row of priors has one over a negative binomial's size in the place of the noise.
    """

    def __init__(
        self,
        call: Call,
        data: Data,
        structure: Structure,
        name: str,
        owners: np.ndarray,
        copies: int,
        jitter: bool,
    ) -> None:
        self._call, self._name, sizes = call, name, np.bincount(owners)
        each = sizes.repeat(copies)
        members = row_numbers((sizes.cumsum() - sizes).repeat(copies), each)
        first, counts = (own[members] for own in data.member_rows())
        self._tasks = tasks = np.zeros(len(members), TASK)
        tasks["index"], tasks["prior"] = np.arange(len(tasks)), np.arange(len(each)).repeat(each)
        tasks["first_point"], tasks["n_points"] = first, counts
        tasks["first_target"], self._firsts = counts.cumsum() - counts, each.cumsum() - each
        self.n_points = np.bincount(tasks["prior"], counts, len(each))

        is_seen, trials = ~np.isnan(data.y), data.x[:, TRIALS]
        self._y = y = np.where(is_seen, data.y, 0.0)
        columns = is_seen, y, trials, data.x[:, OFFSET], likelihoods.guess(name, y, trials)
        self._columns = [call.put(np.append(own, own.dtype.type(0))) for own in columns]
        constants = np.r_[0, (likelihoods.constants(name, y, trials) * is_seen).cumsum()]
        self._constants = constants[first + counts] - constants[first]
        self._latent = self._columns[-1][call.send(np.append(row_numbers(first, counts), -1))]

        width = max(leaf.places[-1].stop for leaf in leaves_of(structure))
        x, attempts = call.put(data.x[:, :TRIALS], FLOAT64), JITTER_ATTEMPTS if jitter else 1
        priors = call.blank((1, width))
        self._problem = Problem(
            x, None, None, priors, None, structure, FLOAT64, 1, 1, attempts, None
        )
        self.summary, self._rows = np.zeros((len(tasks), 2)), np.zeros((len(tasks), width))
        self._use(tasks)

    def _use(self, tasks: np.ndarray) -> None:
        """Each block's matrices and their inverses must fit, even if a fused kernel factors it."""
        call, self._count, self._blocks = self._call, len(tasks), []
        capacities = call.backend.capacities(self._problem, False)
        for group in SortedTasks(tasks).groups(call, self._problem, "cusolver", gradient=True):
            own, steps = group.tasks.copy(), np.arange(group.size)
            exists, numbers = steps < own["n_points"][:, None], own["index"].copy()
            rows, places = (
                call.send(np.where(exists, own[first][:, None] + steps, -1))
                for first in ("first_point", "first_target")
            )
            own["index"] = own["prior"] = np.arange(len(own))
            own["first_target"] = own["first_noise"] = group.size * own["index"]
            capacity = min((c for c in capacities if c >= group.longest), default=0)
            edges = call.send(group.size * np.arange(len(own) + 1))
            columns = (column[rows] for column in self._columns)
            group = group_of(call, own, group.size, capacity)
            self._blocks.append(_Block._make([group, numbers, places, *columns, edges]))

    def narrow(self, running: np.ndarray) -> None:
        if (
            len(left := np.flatnonzero(running[self._tasks["prior"]]))
            < _WORTH_KEEPING * self._count
        ):
            self._use(pick(self._tasks, left))

    def values(self, priors: np.ndarray) -> np.ndarray:
        return self._evaluated(priors, False)[:, SCALE]

    def with_gradients(self, priors: Array) -> Array:
        return self._call.send(self._evaluated(self._call.fetch(priors), True))

    def working(self, priors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The targets and their noise at the modes, for the points of each task in turn."""
        found = np.empty((2, len(self._latent)))
        for block in self._blocks:
            mode = self._record(block, priors, False)
            found[:, to_host(block.places)] = (
                to_host(mode.problem.y),
                to_host(mode.problem.point_noise),
            )
        return found[0, :-1], found[1, :-1]

    def _evaluated(self, priors: np.ndarray, with_gradients: bool) -> np.ndarray:
        for block in self._blocks:
            self._record(block, priors, with_gradients)
        return np.add.reduceat(self._rows, self._firsts) if len(self._rows) else self._rows

    def _sums(self, block: _Block, terms: Array) -> np.ndarray:
        terms = self._call.put(self._call.xp.where(block.is_seen, terms, 0.0))
        return np.array(self._call.fetch(totals(terms.reshape(-1, 1), block.edges))[:, 0])

    def _record(self, block: _Block, priors: np.ndarray, with_gradients: bool) -> _Mode:
        """Writes the block's rows of the summary and of the gradients."""
        call, xp, rows = self._call, self._call.xp, priors[self._tasks["prior"][block.numbers]]
        sizes = 1 / rows[:, NOISE]
        rows[:, SCALE], rows[:, NOISE] = 1, 0
        mode = self._mode(block, call.send(rows), call.send(sizes)[:, None])
        factors, noise = mode.factored.factors, mode.problem.point_noise
        own = mode.latent - block.offset - mode.problem.priors[:, MEAN, None]
        roots = factors.reshape(len(rows), -1)[:, :: block.group.size + 1]
        terms = mode.sites.value - 0.5 * (mode.alphas * own + xp.log(roots * roots / noise))
        value, found = (
            self._sums(block, terms) + self._constants[block.numbers],
            np.zeros(rows.shape),
        )
        if with_gradients:
            found = self._gradients(block, mode)
        if mode.sites.by_size:
            first, counts = (
                self._tasks[name][block.numbers] for name in ("first_point", "n_points")
            )
            tasks = np.arange(len(rows)).repeat(counts)
            more = likelihoods.size_terms(self._y[row_numbers(first, counts)], sizes[tasks])
            value += np.bincount(tasks, more[0], len(rows))
            found[:, NOISE] -= np.bincount(tasks, more[1], len(rows))
        found[:, SCALE] = value
        found[~mode.is_settled] = np.nan
        self._rows[block.numbers] = found
        self.summary[block.numbers] = np.column_stack(
            [found[:, SCALE], call.fetch(mode.summary)[:, 1]]
        )
        return mode

    def _mode(self, block: _Block, priors: Array, sizes: Array) -> _Mode:
        """From the last one. A point moves at most 2 further than it is from its own guess."""
        call, xp, f = self._call, self._call.xp, self._latent[block.places]
        summary, is_settled = call.xp.empty((len(f), 2)), np.zeros(len(f), bool)
        was_last, n_points = False, np.maximum(block.group.tasks["n_points"], 1)
        before = np.full(len(f), np.inf)
        for count in range(_MOST_STEPS):
            sites = likelihoods.sites(xp, self._name, f, block.y, block.trials, sizes)
            noise = 1 / (sites.curvature + _LEAST_CURVATURE)
            working = xp.where(block.is_seen, f - block.offset + sites.slope * noise, np.nan)
            problem = self._problem._replace(
                y=call.put(working), point_noise=call.put(noise), priors=priors
            )
            factored = _dense.factor(call, problem, block.group, summary)
            alphas = call.backend.unwhiten(*factored[1:])[:, 0]
            if was_last or count == _MOST_STEPS - 1:
                break
            step = xp.where(block.is_seen, (sites.slope - alphas) * noise, 0.0)
            lengths = self._sums(block, step * step * (sites.curvature + 1 / (1 + f * f)))
            has_failed, lengths = np.isnan(call.fetch(summary)[:, 0]), lengths / n_points
            is_settled |= (lengths < _SETTLED) | ((lengths < _ROUNDED) & (lengths >= before))
            is_settled, before = is_settled & ~has_failed, lengths
            was_last, reach = (is_settled | has_failed).all(), 2 + abs(f - block.guess)
            step = xp.where(abs(step) > reach, reach * step / abs(step), step)
            f = f + step * (1 if count < _BOLD_STEPS else 0.5)
        self._latent[block.places] = xp.where(call.send(is_settled)[:, None], f, block.guess)
        return _Mode(f, sites, problem, factored, alphas, summary, is_settled)

    def _gradients(self, block: _Block, mode: _Mode) -> np.ndarray:
        """That of the working regression, and what follows from the mode's moving."""
        call, backend, factors = self._call, self._call.backend, mode.factored.factors
        inverses, noise = backend.invert(factors), mode.problem.point_noise
        precisions = inverses.reshape(len(factors), -1)[:, :: block.group.size + 1]
        variances = call.xp.where(block.is_seen, noise * (1 - noise * precisions), 0.0)
        shifts = call.put(-0.5 * variances * mode.sites.skew)
        pulls = backend.unwhiten(factors, backend.whiten(factors, shifts[:, None].copy()))
        inverses = call.put(inverses + pulls.swapaxes(1, 2) * pulls)
        both = call.put(mode.alphas[:, None] + pulls)
        found = to_host(backend.contract(mode.problem, block.group, mode.summary, inverses, both))
        found[:, NOISE] = 0
        if mode.sites.by_size:
            slope, curvature, value = mode.sites.by_size
            moves = shifts - pulls[:, 0] * noise
            found[:, NOISE] = -self._sums(
                block, value - 0.5 * variances * curvature + moves * slope
            )
        return found
