"""Emissions of symbols."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gpustats._runtime import checks, keys, philox
from gpustats._runtime.arrays import Array, ArrayLike, Shape
from gpustats._runtime.labels import Labels
from gpustats._runtime.probabilities import from_probabilities
from gpustats.hmm.emissions.base import Proportions, Words, draw_index


@dataclass(frozen=True, eq=False, init=False)
class Categorical(Proportions):
    """Emissions of the symbols 0, ..., V - 1. Observations are (..., T).

    Parameters
    ----------
    probabilities : (..., S, V) array
        ``probabilities[s, v]`` is that of symbol v in state s. Rows sum to one.
    missing : int, optional
        A marker, such as -1, that means a missing observation. NaN and masked entries always do.
    symbols : list of V names, optional
        Such as ``list("ACGT")``. Observations may then be text or categories.
    """

    probabilities: np.ndarray
    missing: int | None
    log_probabilities: np.ndarray = field(init=False, repr=False)

    def __init__(
        self,
        probabilities: ArrayLike,
        *,
        missing: int | None = None,
        symbols: ArrayLike | None = None,
    ) -> None:
        self._build(*from_probabilities(probabilities, "probabilities", "S", "V"))
        self._mark(missing)
        if symbols is not None:
            codes, names = keys.factorised(symbols, "symbols")
            if sorted(codes.tolist()) != [*range(self.n_symbols)]:
                raise ValueError(f"symbols must be {self.n_symbols} distinct names, one a column.")
            vars(self)["_labels"] = Labels(symbols=names[codes])

    @classmethod
    def from_logits(cls, logits: ArrayLike, *, missing: int | None = None) -> Self:
        """The emissions whose rows are the softmax of those of `logits`."""
        emission = super().from_logits(logits)
        emission._mark(missing)
        return emission

    def _mark(self, missing: int | None) -> None:
        if missing is not None:
            missing = checks.as_integer(missing, "missing", -(2**53), 2**53)
            if 0 <= missing < self.n_symbols:
                raise ValueError(
                    f"missing is {missing}, which is one of the {self.n_symbols} symbols. Mark "
                    "gaps with another number, such as -1."
                )
        vars(self)["missing"] = missing

    @property
    def _n_entries(self) -> int:
        return self.n_symbols

    def _row_shape(self, n_states: int) -> Shape:
        return ()

    def _screen(self, observations: Array) -> None:
        def is_bad(values: np.ndarray) -> np.ndarray:
            bad = (values < 0) | (values >= np.float64(self.n_symbols))
            bad = bad | (np.floor(values) < values) if values.dtype.kind == "f" else bad
            return bad if self.missing is None else bad & (values != np.float64(self.missing))

        remedy = (
            f"the model's symbols are the integers 0 to {self.n_symbols - 1}. Mark a gap with NaN, "
            "or state its marker as missing=."
        )
        checks.screen(observations, is_bad, "observations", remedy)

    def _draw(self, states: np.ndarray, words: Words, n_trials: np.ndarray | None) -> np.ndarray:
        return draw_index(self.probabilities, states, philox.uniform(words(1)[..., 0]))

    def _first_means(self) -> np.ndarray:
        return self.probabilities @ np.arange(self.n_symbols)
