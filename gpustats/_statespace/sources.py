"""A model as the passes take it: a program or a layout, and a row of numbers for each member."""

import math
from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.batch import Parameters
from gpustats._statespace.layout import Layout, Matrices, with_independent_noise
from gpustats._statespace.linear_gaussian import LinearGaussian
from gpustats._statespace.program import Program

_MOST_IN_FULL = 6  # states. So small a model has one kernel, wherever its zeros are.


class Source(NamedTuple):
    owner: Parameters  # It has the batch shape, and keeps what is put on the back end.
    model: Program | Layout
    points: np.ndarray  # (members, the parameters or the fixed entries)

    @property
    def layout(self) -> Layout:
        return self.model.layout if isinstance(self.model, Program) else self.model


def source_of(model: LinearGaussian, is_gradient: bool) -> Source:
    """A gradient is by every entry, so its layout has no zeros."""
    return Source(model, *model._derive(_entries, is_gradient))


def _entries(model: LinearGaussian, in_full: bool) -> tuple[Layout, np.ndarray]:
    count, size, n_channels = math.prod(model.batch_shape), model.state_size, model.observation_size
    transition, process, loading, noise, mean, covariance = (
        own.reshape(count, *own.shape[len(model.batch_shape) :]) for own in model._fields().values()
    )
    drift, offset = np.zeros((count, 1, size)), np.zeros((count, n_channels, 1))
    is_correlated = (in_full and n_channels > 1) or noise[:, ~np.eye(n_channels, dtype=bool)].any()
    given = Matrices(transition, process, drift, loading, noise, offset)
    initial = np.concatenate([mean[:, None], covariance], axis=1)
    matrices, initial = with_independent_noise(given, initial, bool(is_correlated))

    if in_full or size <= _MOST_IN_FULL:
        marks = Matrices(*(np.full(own.shape[1:], np.nan) for own in given))
        marks.drift[...] = marks.offset[...] = 0
        constants = with_independent_noise(marks, np.zeros((1 + size, size)), bool(is_correlated))[
            0
        ]
    else:
        constants = Matrices(*(np.where(own.any(axis=0), np.nan, 0) for own in matrices))
    layout = Layout.of(constants, [False] * len(constants), size)
    free = [own[:, pattern.free] for own, pattern in zip(matrices, layout.patterns, strict=True)]
    return layout, np.concatenate([*free, initial.reshape(count, layout.moments_width)], axis=1)


def by_field(layout: Layout, slopes: Array) -> dict[str, Array]:
    """The derivatives by a LinearGaussian's fields, from the rows of those by its entries."""
    size, n_channels, count = layout.n_shown, layout.n_channels, len(slopes)

    def block(name: str, width: int, skipped: int = 0, n_rows: int = size) -> Array:
        pattern = layout.pattern(name)
        first = pattern.first + int(pattern.free.flat[: skipped * (layout.size + 1)].sum())
        pitch = int(pattern.free[skipped].sum())
        rows = slopes[:, first : first + n_rows * pitch].reshape(count, n_rows, pitch)
        return rows[..., :width].copy()

    initial = slopes[:, layout.first_initial :].reshape(count, 1 + layout.size, layout.size)
    return {
        "transition_matrix": block("transition", size),
        "process_covariance": block("process", size),
        "observation_matrix": block("loading", size, 0, n_channels),
        "observation_covariance": block("process", n_channels, size, n_channels)
        if n_channels > 1
        else block("noise", 1, 0, 1),
        "initial_mean": initial[:, 0, :size].copy(),
        "initial_covariance": initial[:, 1 : 1 + size, :size].copy(),
    }
