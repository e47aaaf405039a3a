"""Which entries of a model's matrices are constants, and where the others are kept.

The kernels are compiled for a layout, and skip its zeros. A model's free entries are one row of
numbers. Those of matrices that vary in time have a row for each step instead.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpustats._statespace.records import INFINITE_FROM, MOST_CHANNELS, MOST_STATES, ShockSlots

MOST_LISTED = 400  # A matrix with more entries than this besides its zeros counts as dense.
MOST_UNROLLED_CHANNELS = 4
OF_CHANNELS = "loading", "noise", "offset"


class Matrices(NamedTuple):
    """x[t] = transition x[t - 1] + drift + N(0, process), and y[t] = loading x[t] + offset + noise.

    Each has two axes after any batch axes.
    """

    transition: np.ndarray  # (D, D)
    process: np.ndarray  # (D, D)
    drift: np.ndarray  # (1, D)
    loading: np.ndarray  # (E, D)
    noise: np.ndarray  # (E, 1) variances, or (E, E) before `with_independent_noise`
    offset: np.ndarray  # (E, 1)


def with_independent_noise(
    matrices: Matrices, initial: np.ndarray, is_correlated: bool
) -> tuple[Matrices, np.ndarray]:
    """The same model with a variance for each channel. Correlated noise becomes E more states.

    `initial` is (1 + D, D): the mean, and then the covariance.
    """
    transition, process, drift, loading, noise, offset = matrices
    if not is_correlated:
        return matrices._replace(noise=noise.diagonal(0, -2, -1)[..., None]), initial
    n_channels, size = loading.shape[-2:]

    def widened(matrix: np.ndarray, more_rows: int = n_channels) -> np.ndarray:
        *batch, n_rows, _ = matrix.shape
        wider = np.zeros((*batch, n_rows + more_rows, size + n_channels), matrix.dtype)
        wider[..., :n_rows, :size] = matrix
        return wider

    process, loading = widened(process), widened(loading, 0)
    process[..., size:, size:], loading[..., size:] = noise, np.eye(n_channels)
    silent = np.zeros_like(noise[..., :1])
    found = Matrices(widened(transition), process, widened(drift, 0), loading, silent, offset)
    return found, widened(initial)


@dataclass(frozen=True)
class Pattern:
    """One matrix. Its free entries have consecutive slots, by rows."""

    shape: tuple[int, ...]
    packed: bytes  # its constants, and NaN for each free entry
    first: int
    varies: bool

    @functools.cached_property
    def constants(self) -> np.ndarray:
        return np.frombuffer(self.packed).reshape(self.shape)

    @functools.cached_property
    def free(self) -> np.ndarray:
        return np.isnan(self.constants)

    @functools.cached_property
    def slots(self) -> slice:
        return slice(self.first, self.first + int(self.free.sum()))

    def filled(self, entries: np.ndarray) -> np.ndarray:
        """The matrix for each row of entries, or just one if it has no free ones."""
        if self.slots.stop == self.first:
            return self.constants[None]
        matrices = np.tile(self.constants, (len(entries), 1, 1))
        matrices[:, self.free] = entries[:, self.slots]
        return matrices


class Layout(NamedTuple):
    """A fixed row has the matrices' free entries; the vector of a `OneShock`, if there is one; the
    transition, drift and process covariance of the stationary states, in full; and last the initial
    mean and covariance."""

    patterns: tuple[Pattern, ...]  # in the order of Matrices
    n_shown: int  # the states, short of those that stand for noise
    stationary: tuple[int, ...]
    first_stationary: int
    n_varying: int
    has_diffuse: bool
    has_one_shock: bool

    @classmethod
    def of(
        cls,
        constants: Matrices,
        varies: list[bool],
        n_shown: int,
        stationary: tuple[int, ...] = (),
        has_diffuse: bool = False,
        has_one_shock: bool = False,
    ) -> "Layout":
        """`constants` are NaN where an entry is free."""
        n_channels, size = constants.loading.shape
        if size > MOST_STATES or n_channels > MOST_CHANNELS:
            more = ", counting one for each channel of correlated noise" * (size > n_shown)
            raise ValueError(
                f"The model has {size} states{more}, and {n_channels} channels. The limits are "
                f"{MOST_STATES} and {MOST_CHANNELS}."
            )
        patterns, ends = [], [0, 0]
        for (name, matrix), own in zip(constants._asdict().items(), varies, strict=True):
            is_long = name in OF_CHANNELS and n_channels > MOST_UNROLLED_CHANNELS
            if is_long or np.count_nonzero(matrix) > MOST_LISTED:
                matrix = np.full(matrix.shape, np.nan)
            patterns.append(Pattern(matrix.shape, (matrix + 0.0).tobytes(), ends[own], own))
            ends[own] = patterns[-1].slots.stop
        first = ends[0] + size * has_one_shock
        return cls(tuple(patterns), n_shown, stationary, first, ends[1], has_diffuse, has_one_shock)

    def pattern(self, name: str) -> Pattern:
        return self.patterns[Matrices._fields.index(name)]

    @property
    def size(self) -> int:
        return self.patterns[0].shape[0]

    @property
    def n_channels(self) -> int:
        return self.patterns[-1].shape[0]

    @property
    def first_initial(self) -> int:
        return self.first_stationary + (n := len(self.stationary)) * (2 * n + 1)

    @property
    def moments_width(self) -> int:
        """Of a vector and a matrix."""
        return self.size * (self.size + 1)

    @property
    def seam_width(self) -> int:
        return self.moments_width + self.size

    @property
    def n_fixed(self) -> int:
        return self.first_initial + self.moments_width

    @property
    def state_width(self) -> int:
        return 2 * self.moments_width + self.size

    @property
    def shock_slots(self) -> ShockSlots:
        n, size = len(self.stationary), self.size
        firsts = self.pattern("process").first, self.first_initial - n * n
        return ShockSlots(self.n_fixed, size, n, *firsts, self.first_stationary - size)

    @property
    def diffuse_from(self) -> float:
        """An observation with such a variance adds nothing to the likelihood."""
        return INFINITE_FROM if self.has_diffuse else np.inf

    def needs_states(self, is_gradient: bool) -> bool:
        """Whether the way back needs the filtered states, and not only the innovations."""
        return not is_gradient or any(self.pattern(n).free.any() for n in ("transition", "loading"))
