"""The forward and backward recursions, in logarithms. Time is the last axis."""

import numpy as np

# With fewer products than this in a step, Python's time over it is more than NumPy's.
_WORTH_A_LOOP = 1500


def log_sum(logs: np.ndarray, axis: int) -> np.ndarray:
    shift = _shift(logs, axis)
    return np.log(np.exp(logs - shift).sum(axis=axis)) + shift.squeeze(axis)


def _shift(logs: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    largest = logs.max(axis=axis, keepdims=True)
    return np.where(np.isfinite(largest), largest, 0)


def smooth(
    first: np.ndarray, moves: np.ndarray, densities: np.ndarray, inside: np.ndarray, goes_back: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's log-likelihood given those before, the states' probabilities, and the moves'.

    The arguments are logs: `first` is (G, S), `densities` (G, S, L), and `moves` (G, S, S, L or 1)
    leads into each step.
    """
    stay = np.where(np.eye(first.shape[1]), 0, -np.inf)[..., None]
    steps = np.where(inside[:, None, None], moves + densities[:, None], stay)[..., 1:]
    opening = (first + densities[..., 0])[..., None]
    forward = _carried(opening, steps)
    forward -= np.nan_to_num(log_sum(forward, 1), neginf=0)[:, None]
    pairs = forward[:, :, None, :-1] + steps
    totals = np.concatenate([log_sum(opening, 1), log_sum(log_sum(pairs, 1), 1)], axis=1)
    if not goes_back:
        return totals, forward, pairs
    backward = _carried(np.zeros(opening.shape), steps.swapaxes(1, 2)[..., ::-1])[..., ::-1]
    states = forward + backward
    scales = log_sum(states, 1)
    pairs += backward[:, None, :, 1:] - (scales + totals)[:, None, None, 1:]
    pairs = np.concatenate([np.zeros((*pairs.shape[:3], 1)), np.exp(pairs)], axis=-1)
    return totals, np.exp(states - scales[:, None]), pairs


def _carried(first: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A vector (G, S, 1), and its products with more and more matrices, each up to a factor."""
    count, n_states, _, length = steps.shape
    found = np.empty((count, n_states, 1 + length))
    found[..., :1] = first - _shift(first, 1)
    if length < 4 or count * n_states**3 > _WORTH_A_LOOP:
        for t, step in enumerate(np.moveaxis(steps, -1, 0)):
            found[..., t + 1] = _advanced(found[..., t], step)
        return found
    even, odd = steps[..., ::2], steps[..., 1::2]
    products = log_sum(even[:, :, :, None, : odd.shape[-1]] + odd[:, None], 2)
    found[..., ::2] = _carried(first, products - _shift(products, (1, 2)))
    found[..., 1::2] = _advanced(found[..., :-1:2], even)
    return found


def _advanced(vectors: np.ndarray, steps: np.ndarray) -> np.ndarray:
    following = log_sum(vectors[:, :, None] + steps, 1)
    return following - _shift(following, 1)
