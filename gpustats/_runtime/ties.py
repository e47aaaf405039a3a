"""Choosing among starts or candidates by their log-likelihoods, so that rounding does not decide.

Two starts often reach one maximum, with their states in another order. Which of them scores higher
then depends on the device, the chunks and the processor, so the earlier one is kept.
"""

import numpy as np

from gpustats._runtime.reductions import across

# Scores tie if they differ by less than this share of their size, and by less than so many nats.
_RELATIVE, _NATS = 1e-6, 0.01


def first_best(scores: np.ndarray, *flaws: np.ndarray) -> np.ndarray:
    """The index along the last axis of the first score that ties with the highest.

    NaN loses to any number. So does a score that a mask in `flaws` marks to one that it does not,
    and the earlier masks count for more.
    """
    return _first_best(np.ones(scores.shape, bool), scores, flaws)


def ranking(scores: np.ndarray, *flaws: np.ndarray) -> np.ndarray:
    """All the indices along the last axis, each the `first_best` of those that are left."""
    order, left = np.empty(scores.shape, np.int64), np.ones(scores.shape, bool)
    for place in range(scores.shape[-1]):
        order[..., place] = _first_best(left, scores, flaws)
        np.put_along_axis(left, order[..., place, None], False, axis=-1)
    return order


def _first_best(
    eligible: np.ndarray, scores: np.ndarray, flaws: tuple[np.ndarray, ...]
) -> np.ndarray:
    for flawed in (np.isnan(scores), *flaws):
        sound = eligible & ~flawed
        eligible = np.where(across(np.logical_or, sound, True), sound, eligible)
    best = across(np.maximum, np.where(eligible, scores, -np.inf), True)
    tolerance = np.minimum(_RELATIVE * np.maximum(abs(best), 1), _NATS)
    return (eligible & ~(scores < best - tolerance)).argmax(axis=-1)
