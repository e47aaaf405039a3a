"""Sequences drawn from their models, in NumPy."""

import numpy as np

from gpustats._runtime import philox
from gpustats._runtime.philox import Site
from gpustats.hmm.emissions.base import draw_index
from gpustats.hmm.model import Model

# Up to this many next states are drawn for a step in the time that Python takes over it.
_DRAWS_PER_STEP = 512


def draw(
    model: Model,
    members: slice,
    steps: slice,
    before: np.ndarray | None,
    trials: np.ndarray | None,
    key: np.uint64,
) -> tuple[np.ndarray, np.ndarray]:
    """The observations and the states of some steps, given each member's state `before` those.

    The model has a flat batch: one for each member, or one for all.
    """
    numbers, times = np.r_[members], np.r_[steps]
    uniforms = philox.uniform(philox.words_of(key, numbers, 0, times, Site.STATE)[..., 0])
    last = np.zeros((len(numbers), 0), np.int64) if before is None else before[:, None]
    states = walk(model._broadcast_to(numbers.shape), last, steps.start, uniforms)
    return emit(model, members, steps, states, trials, key), states


def emit(
    model: Model,
    members: slice,
    steps: slice,
    states: np.ndarray,
    trials: np.ndarray | None,
    key: np.uint64,
) -> np.ndarray:
    def words(count: int) -> np.ndarray:
        items = np.arange(-(-count // 4))
        found = philox.words_of(key, np.r_[members], items, np.r_[steps][:, None], Site.EMISSION)
        return found.reshape(*states.shape, 4 * len(items))[..., :count]

    return model._broadcast_to(states.shape[:1]).emission._draw(states, words, trials)


def walk(model: Model, before: np.ndarray, first_step: int, uniforms: np.ndarray) -> np.ndarray:
    """A state for each of the uniforms (B, T), given the one `before` (B, 1), if there is one."""
    (count, length), n = uniforms.shape, model.n_states
    if not count or not length:
        return np.zeros(uniforms.shape, np.int64)
    if not first_step:
        first = draw_index(model.initial[:, None], np.zeros((count, 1), int), uniforms[:, :1])
        return np.hstack([first, walk(model, first, 1, uniforms[:, 1:])])
    taken = np.s_[first_step - 1 : first_step - 1 + length] if model._varies else np.s_[:]
    rows = np.exp(model._log_matrices[:, taken]).reshape(count, -1, n)
    offsets = np.arange(length) * n * model._varies
    if count * n > _DRAWS_PER_STEP:
        cumulative, member, states = rows.cumsum(axis=2), np.arange(count), [before[:, 0]]
        for offset, own in zip(offsets, uniforms.T, strict=True):
            row = cumulative[member, offset + states[-1]]
            states.append((row <= own[:, None] * row[:, -1:]).sum(axis=1))
        return np.stack(states[1:], axis=1)
    # Each step maps every state to its successor. `_follow` composes the maps in pairs.
    maps = [
        draw_index(rows, np.broadcast_to(offsets + i, uniforms.shape), uniforms) for i in range(n)
    ]
    return _follow(np.stack(maps, axis=2), before)


def _follow(maps: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The state after each of the maps (B, T, S), from the state before the first (B, 1)."""
    states, even, odd = np.empty(maps.shape[:2], np.int64), maps[:, ::2], maps[:, 1::2]
    if odd.size:
        states[:, 1::2] = _follow(np.take_along_axis(odd, even[:, : odd.shape[1]], axis=2), before)
    inputs = np.hstack([before, states[:, 1::2]])[:, : even.shape[1], None]
    states[:, ::2] = np.take_along_axis(even, inputs, axis=2)[..., 0]
    return states
