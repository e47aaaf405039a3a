"""What the rest of the package asks of an emission, and what several kinds share."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from gpustats._fitting import coordinates
from gpustats._fitting.conjugate import UNVISITED, Update
from gpustats._runtime import checks, probabilities
from gpustats._runtime.arrays import Array, ArrayLike, Shape, to_host
from gpustats._runtime.batch import Parameters
from gpustats._runtime.pieces import CPU_PIECE_BYTES, spans
from gpustats._runtime.reductions import across

Words = Callable[[int], np.ndarray]  # that many random words for each row: (B, T, count)


class Emission:
    """The base of the emissions. Their densities are the back ends' business.

    Methods that take `sums`, each state's sufficient statistics (..., S, _n_entries), expect the
    same batch axes as the emission's.
    """

    _NAMES: ClassVar[tuple[str, ...]] = ()  # of the parameters

    @property
    def n_parameters(self) -> int:
        """How many free parameters one member has."""
        return 0

    @property
    def _n_entries(self) -> int:
        return 0

    def _row_shape(self, n_states: int) -> Shape:
        """That of one observation."""
        raise NotImplementedError

    def _screen(self, observations: Array) -> None:
        """Refuses values that cannot be observations."""
        raise NotImplementedError

    def _maximise(self, sums: np.ndarray, update: Update) -> tuple[Self, np.ndarray | bool]:
        """The M-step, and which states it left on the variance floor."""
        return self, False

    def _gradient(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def _step(self, new: Self, sums: np.ndarray, update: Update) -> list[coordinates.Part]:
        """The M-step that led to `new`, in the driver's local coordinates."""
        return []

    def _moved(self, steps: coordinates.Reader, update: Update) -> Self:
        return self

    def _discount(self, sums: np.ndarray, update: Update) -> np.ndarray | float:
        """The nats by which each member's likelihood is an artefact."""
        return 0.0

    def _profiles(self) -> np.ndarray:
        """(B, states or Gaussians, features), whose distances are roughly in deviations."""
        raise NotImplementedError

    def _draw(self, states: np.ndarray, words: Words, n_trials: np.ndarray | None) -> np.ndarray:
        """An observation for each of the states (B, T), from a batch of B."""
        raise NotImplementedError

    def _first_means(self) -> np.ndarray:
        """(..., S), by which fitted states are ordered."""
        raise NotImplementedError

    def _by_state(self, function: Callable[..., np.ndarray], *others: Any) -> Self:
        """`_map`, over the parameters that have an axis of states."""
        assert isinstance(self, Parameters)
        return self._map(function, *others)


class Proportions(Emission, Parameters):
    """Emissions that are a row of probabilities for each state."""

    _NAMES = ("probabilities",)
    probabilities: np.ndarray
    log_probabilities: np.ndarray

    @classmethod
    def from_logits(cls, logits: ArrayLike) -> Self:
        """The emissions whose rows are the softmax of those of `logits`."""
        emission = cls._unchecked()
        emission._build(*probabilities.from_logits(logits, "emission", "S", "V"))
        return emission

    def _build(self, rows: np.ndarray, logs: np.ndarray) -> None:
        self._settle(probabilities=(rows, 2), log_probabilities=(logs, 2))

    @property
    def batch_shape(self) -> Shape:
        return self.probabilities.shape[:-2]

    @property
    def n_states(self) -> int:
        return self.probabilities.shape[-2]

    @property
    def n_symbols(self) -> int:
        return self.probabilities.shape[-1]

    @property
    def n_parameters(self) -> int:
        return self.n_states * (self.n_symbols - 1)

    def _maximise(self, sums: np.ndarray, update: Update) -> tuple[Self, bool]:
        if "probabilities" in update.fixed:
            return self, False
        extra = update.prior._for("probabilities", self.probabilities.shape[-2:])
        rows, logs = estimate(sums[..., -self.n_symbols :] + extra, self.log_probabilities)
        return self._replace(probabilities=rows, log_probabilities=logs), False

    def _gradient(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        counts = sums[..., -self.n_symbols :]
        return {"probabilities": logit_gradient(counts, self.log_probabilities)}

    def _step(self, new: Self, sums: np.ndarray, update: Update) -> list[coordinates.Part]:
        totals = sums[..., -self.n_symbols :].sum(axis=-1, keepdims=True)
        return [coordinates.rate_step(self.probabilities, new.probabilities, totals)]

    def _moved(self, steps: coordinates.Reader, update: Update) -> Self:
        logs = coordinates.moved_log_probabilities(self.log_probabilities, steps)
        return self._replace(probabilities=np.exp(logs), log_probabilities=logs)

    def _profiles(self) -> np.ndarray:
        return 2 * np.sqrt(self.probabilities)


def estimate(counts: np.ndarray, old_logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of probabilities in proportion to the counts, and their logs. Zeros stay zero."""
    counts = np.where(old_logs > -np.inf, np.maximum(counts, 0), 0)
    totals = across(np.add, counts, True)
    logs = np.where(totals < UNVISITED, old_logs, np.log(counts / totals))
    return np.exp(logs), logs


def logit_gradient(counts: np.ndarray, logs: np.ndarray) -> np.ndarray:
    return counts - counts.sum(axis=-1, keepdims=True) * np.exp(logs)


def of_states(array: np.ndarray, states: np.ndarray) -> np.ndarray:
    """(B, T, ...) from an array (B, S, ...) and states (B, T)."""
    return array[np.arange(len(states))[:, None], states]


def draw_index(rows: np.ndarray, states: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """For each of the states (B, T), an index drawn by its row of probabilities (B, S, V)."""
    cumulative, member = rows.cumsum(axis=-1), np.arange(len(states))[:, None]
    targets = uniforms * cumulative[member, states, -1]
    low, high = np.zeros(targets.shape, np.int64), np.full(targets.shape, rows.shape[-1] - 1)
    for _ in range(rows.shape[-1].bit_length()):
        middle = (low + high) // 2
        beyond = cumulative[member, states, middle] <= targets
        low, high = np.where(beyond, middle + 1, low), np.where(beyond, high, middle)
    return low


def screen_rows(rows: Array, is_bad: Callable[[np.ndarray], np.ndarray], problem: str) -> None:
    """Refuses the first row with a bad number of gaps."""
    if rows.dtype.kind != "f":
        return
    flat = rows.reshape(-1, rows.shape[-1])
    for span in spans(len(flat), CPU_PIECE_BYTES // (8 * rows.shape[-1])):
        gaps = np.isnan(to_host(flat[span])).sum(axis=1)
        if found := checks.first_index((gaps > 0) & (gaps < rows.shape[-1]) & is_bad(gaps)):
            index = tuple(map(int, np.unravel_index(span.start + found[0], rows.shape[:-1])))
            raise ValueError(
                f"{checks.entry('observations', index)} lacks {gaps[found]} of its "
                f"{rows.shape[-1]} entries; {problem}"
            )
