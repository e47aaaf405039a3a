"""Windows: as many tasks as suit the cache, side by side, padded to the longest.

The tasks are every array's last axis, so that NumPy's loops are long however few the states.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

import numpy as np

from gpustats._runtime import pieces
from gpustats._runtime.arrays import Array
from gpustats._runtime.tables import pick
from gpustats.hmm._records import Job, Pace, PiecePlan
from gpustats.hmm._reference import emissions
from gpustats.hmm.emissions import Emission, Precomputed

# One step of the Python loop costs about as much as the arithmetic on this many probabilities.
_VALUES_PER_STEP = 2048
_CACHED_VALUES = 2**16


@contextlib.contextmanager
def short_buffers() -> Iterator[None]:
    """NumPy copies broadcast operands whose rows are shorter than its buffers, which is slow."""
    with np.errstate():  # It restores their size too.
        np.setbufsize(128)
        yield


def pace(job: Job, rule: int) -> Pace:
    n_states = job.model.n_states
    return Pace(_VALUES_PER_STEP / (n_states + n_states**2 / 16), n_states, 100, 400)


def row_bytes(job: Job) -> int:
    """Only a window need fit in the cache, so a piece's table may be eight times the usual."""
    return job.model.n_states


def prepare(*_: object) -> None:
    """There is nothing to compile."""


def weighed(job: Job, plan: PiecePlan) -> Job:
    """The job for one pass over the plan. Each window works out its own log densities."""
    return job


def initial(job: Job) -> np.ndarray:
    return job.model.log_initial.reshape(-1, job.model.n_states)


class Window:
    def __init__(self, job: Job, tasks: np.ndarray) -> None:
        self._job, self.tasks, self.lengths = job, tasks, tasks["n_steps"].copy()
        self.shortest, self.longest = int(self.lengths.min()), int(self.lengths.max())
        self.is_last = tasks["last"] > 0
        self.shared = bool((tasks["model"] == tasks["model"][0]).all())
        self.models = tasks["model"][:1] if self.shared else tasks["model"]

    def subset(self, chosen: np.ndarray) -> "Window":
        return Window(self._job, pick(self.tasks, chosen))

    def places(self, field: str) -> np.ndarray:
        """(T, tasks): each step's row, counted from that field. Padding repeats a row."""
        places = np.minimum(np.arange(self.longest)[:, None], self.lengths - 1)
        places += np.where(self.lengths > 0, self.tasks[field], 1)
        return places

    def write(self, out: np.ndarray, field: str, values: np.ndarray) -> None:
        """`values` are (T, tasks, ...)."""
        places, common = self.places(field), self.shortest
        out[places[:common].T.copy()] = values[:common].swapaxes(0, 1)
        exists = np.arange(common, self.longest)[:, None] < self.lengths
        out[places[common:][exists]] = values[common:][exists]

    def unless_ended(self, t: int, new: Array, old: np.ndarray | float) -> np.ndarray:
        return new if t < self.shortest else np.where(t < self.lengths, new, old)

    def log_matrix(self, t: int) -> np.ndarray:
        """(S, S, tasks or 1): what leads on from step t."""
        if not self._job.model._varies:
            return self._log_matrix
        logs = self._job.model._log_matrices
        steps = np.minimum(self.tasks["step"] + t, logs.shape[1] - 1)
        return logs[self.tasks["model"], steps].transpose(1, 2, 0)

    def matrix(self, t: int) -> np.ndarray:
        return np.exp(self.log_matrix(t)) if self._job.model._varies else self._matrix

    @functools.cached_property
    def _log_matrix(self) -> np.ndarray:
        return self._job.model._log_matrices[self.models, 0].transpose(1, 2, 0).copy()

    @functools.cached_property
    def _matrix(self) -> np.ndarray:
        return np.exp(self._log_matrix)

    @functools.cached_property
    def _emission(self) -> Emission:
        emission = self._job.model.emission
        if isinstance(emission, Precomputed):
            return emission
        return emission._reshape((math.prod(emission.batch_shape),))[self.models]

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        places = self.places("first_row")
        return self._job.observations[places.reshape(1, -1) if self.shared else places.T]

    def log_densities(self) -> np.ndarray:
        """(T, S, tasks)"""
        if not self.longest:
            return np.zeros((0, self._job.model.n_states, len(self.tasks)))
        found = emissions.log_densities(self._emission, self._rows)
        if self.shared:
            return found.reshape(-1, self.longest, len(self.tasks)).swapaxes(0, 1)
        return found.transpose(2, 1, 0).copy()

    def tally(self, smoothed: np.ndarray) -> np.ndarray:
        """(tasks or 1, S, entries), from weights (T, S, tasks) that are zero in the padding."""
        weights = smoothed.transpose(2, 1, 0)
        if self.shared:
            weights = smoothed.swapaxes(0, 1).reshape(1, smoothed.shape[1], -1)
        return emissions.tally(self._emission, self._rows, weights)


def windows(job: Job, tasks: np.ndarray, values_per_step: int) -> Iterator[Window]:
    """`values_per_step` is the size of one task's largest temporary array."""
    model, order = job.model, np.argsort(-tasks["n_steps"], kind="stable")
    lengths, first = tasks["n_steps"][order], 0
    own_values = 0
    if model.batch_shape or model._varies:
        own_values = model.n_states * (model.n_states + model.emission._n_entries)
    row_values = model.n_states + math.prod(job.observations.shape[1:])
    while first < len(order):
        size = 2 * pieces.CPU_PIECE_BYTES // (8 * (lengths[first] * row_values + own_values + 1))
        size = max(min(size, _CACHED_VALUES // values_per_step), 1)
        # Padding at most doubles the work.
        size = min(size, np.searchsorted(-lengths[first:], -(lengths[first] // 2), "right"))
        yield Window(job, pick(tasks, order[first : first + size]))
        first += size
