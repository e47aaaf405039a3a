"""Samples of each model's rows, on the host, from which starts are made and on which they race."""

from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import pieces, share
from gpustats._runtime.arrays import Array, to_host
from gpustats._runtime.slices import index_of, row_numbers
from gpustats._runtime.tables import largest

STRETCH = 128  # rows
_LEAST_WHOLE = 4  # sequences
_SHORT = 256  # rows, all of which a start by k-means reads


class Stretches(NamedTuple):
    """Sequences one after another, and for each its length and its model."""

    rows: np.ndarray
    lengths: np.ndarray
    models: np.ndarray
    steps: np.ndarray  # of its first row, in the sequence that it is from
    whole_lengths: np.ndarray  # of that sequence

    def times(self) -> np.ndarray:
        """How far through its sequence each row is."""
        return row_numbers(self.steps, self.lengths) / self.whole_lengths.repeat(self.lengths)


class Sampler:
    """Each model's sequences, as one run of rows. Every model has some."""

    def __init__(self, rows: Array, sequences: np.ndarray) -> None:
        order = _in_order(rows, sequences)
        self._rows, self._lengths = rows, sequences["n_steps"][order]
        self._ends, self.row_shape = self._lengths.cumsum(), rows.shape[1:]
        longest = largest(self._lengths)
        self._length = longest if (self._lengths == longest).all() else 0  # that they all have
        self._offsets = (sequences["first_row"] + sequences["n_steps"])[order] - self._ends
        self.n_rows = np.bincount(sequences["model"], sequences["n_steps"]).astype(np.int64)
        self._firsts = self.n_rows.cumsum() - self.n_rows
        self.lacking: list[int] = []

    def require_values(self, models: np.ndarray, marker: int | None) -> None:
        """Notes which of these models lack a channel throughout, and refuses that of them all."""

        def unseen(values: np.ndarray) -> np.ndarray:
            return np.isnan(values) | (values == marker if marker is not None else False)

        for model in models:
            never: Any = np.True_
            for span in pieces.spans(int(self.n_rows[model]), pieces.CPU_PIECE_BYTES // 8):
                rows = self._read(self._firsts[model] + np.arange(span.start, span.stop)).astype(
                    float
                )
                never = never & unseen(rows).all(axis=0)
                if not never.any():
                    break
            if never.any():
                self.lacking.append(model)
        if len(self.lacking) == len(self.n_rows) and not share.current():
            what = "observations" if never.all() else f"Channel {never.argmax()} of observations"
            raise ValueError(f"{what} is missing throughout; leave it out of the fit.")

    def _read(self, places: np.ndarray) -> np.ndarray:
        return to_host(self._rows[places + self._offsets[self._sequence_at(places)]])

    def _sequence_at(self, places: np.ndarray) -> np.ndarray:
        if self._length:  # A search takes ten times as long.
            return places // self._length
        return np.searchsorted(self._ends, places, "right")

    def stretches(
        self, models: np.ndarray, size: int, whole: bool = False, length: int = STRETCH
    ) -> Stretches:
        """About `size` rows of each model, from places evenly spread, or else all that it has.

        With `whole`, no sequence is cut. Otherwise long ones give stretches of that length.
        """
        n_rows, firsts = self.n_rows[models], self._firsts[models]
        low, high = self._sequence_at(firsts), self._sequence_at(firsts + n_rows - 1) + 1
        usual = (n_rows // (high - low)).clip(1)
        counts = (size // (usual if whole else usual.clip(max=length))).clip(_LEAST_WHOLE)
        everything = n_rows <= 1.5 * size
        counts = np.where(everything, high - low, counts)
        owner = np.arange(len(models)).repeat(counts)
        number, all_of = row_numbers(np.zeros_like(counts), counts), everything[owner]

        # The golden ratio keeps the places out of step with any period in the data.
        shares = (number + (0.5 + 0.618034 * number) % 1) / counts[owner]
        places = firsts[owner] + (shares * n_rows[owner]).astype(np.int64)
        own = np.where(all_of, low[owner] + number, self._sequence_at(places))
        lengths, ends = self._lengths[own], self._ends[own]
        taken = np.where(all_of | whole, lengths, lengths.clip(max=length))
        starts = (places - taken // 2).clip(ends - lengths, ends - taken)
        new = (np.diff(starts, prepend=-1) != 0) | all_of
        starts, taken, owner, own = starts[new], taken[new], owner[new], own[new]
        rows = to_host(self._rows[index_of(starts + self._offsets[own], taken)])
        lengths = self._lengths[own]
        return Stretches(rows, taken, models[owner], starts - self._ends[own] + lengths, lengths)


def _in_order(rows: Array, sequences: np.ndarray) -> np.ndarray:
    """By model. Short data has the most maxima, so there the sequences are also sorted by their
    first rows, lest the order in which they were passed decide a race."""
    models, lengths = sequences["model"], sequences["n_steps"]
    if not 0 < lengths.sum() <= _SHORT or len(models) == models.max() + 1:
        return models.argsort(kind="stable")
    firsts = np.where(lengths > 0, sequences["first_row"], 0)[:, None]
    heads = to_host(rows[firsts + np.minimum(np.arange(8), lengths[:, None] - 1).clip(0)])
    return np.lexsort([*heads.reshape(len(models), -1).T[:64][::-1], lengths, models])
