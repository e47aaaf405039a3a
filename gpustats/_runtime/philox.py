"""Philox4x32-10 and the draws made from it, in NumPy. The twin of kernels/common/philox.cuh.

A draw is counted by what it is for, never by the thread or piece that makes it. The counter's
words are (item, step, low 32 bits of member, high 8 bits of member << 24 | attempt << 16 | site).
"""

import enum
import functools
import secrets
from typing import Any

import numpy as np

from gpustats._runtime.arrays import ArrayLike
from gpustats._runtime.pieces import Piece

Rng = int | np.random.Generator | np.random.SeedSequence | None

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEPS = np.outer(range(10), [0x9E3779B9, 0xBB67AE85]).astype(np.uint64)
_IN_CACHE = 2**13  # counters


class Site(enum.IntEnum):
    """What a draw is for."""

    NORMAL = 0
    COMPONENT = 1
    SEEDING = 2
    RESAMPLING = 3
    SKETCH = 4
    SHARE = 5
    PATH = 6
    STATE = 7
    EMISSION = 8
    SWAP = 9
    WINDOW = 10
    START = 11
    MOMENTUM = 12
    TREE = 13
    PARTICLE = 16  # and upwards: a particle's sites, as distributions._noise.Words deals them out


def key_from(rng: Any) -> np.uint64:
    """The 64-bit key of one call. A seed repeats its draws; a Generator advances."""
    if type(rng) is int and 0 <= rng < 2**64:
        return np.uint64(rng)
    if rng is None:
        return np.uint64(secrets.randbits(64))
    if isinstance(rng, np.random.Generator):
        return rng.integers(2**64, dtype=np.uint64)
    if isinstance(rng, np.random.SeedSequence):
        return rng.generate_state(1, np.uint64)[0]
    if isinstance(rng, bool) or not isinstance(rng, int | np.integer):
        raise TypeError(f"rng is {rng!r}; pass None, a seed or a numpy.random.Generator.")
    if rng < 0:
        raise ValueError(f"rng is {rng}; a seed cannot be negative.")
    return key_from(int(rng) if rng < 2**64 else np.random.SeedSequence(int(rng)))


def philox(counter: tuple[ArrayLike, ...], key: np.uint64) -> np.ndarray:
    """The four 32-bit words, on a new last axis, for each broadcast counter of four words."""
    return np.moveaxis(_planes(counter, key), 0, -1).astype(np.uint32, order="C")


def _planes(counter: tuple[ArrayLike, ...], key: np.uint64) -> np.ndarray:
    """`philox`, with the words on the first axis and as int64, which converts to float quickly."""
    words = np.empty((4, *np.broadcast(*counter).shape), np.uint64)
    for position, word in enumerate(counter):
        words[position] = word
    flat = words.reshape(4, -1)
    for first in range(0, flat.shape[1], _IN_CACHE):
        block = flat[:, first : first + _IN_CACHE]
        # High bits that a product leaves in the odd words are masked off once they are used.
        even, odd, spare = block[::2].copy(), block[1::2].copy(), np.empty_like(block[:2])
        for round_key in _round_keys(int(key)):
            even *= _MULTIPLIERS
            odd ^= np.right_shift(even[::-1], _HALF, out=spare)
            odd ^= round_key
            odd &= _LOW
            even, odd = odd, even[::-1]
        block[::2] = even
        np.bitwise_and(odd, _LOW, out=block[1::2])
    return words.view(np.int64)


@functools.lru_cache(maxsize=8)
def _round_keys(key: int) -> list[np.ndarray]:
    return list((np.array([key % 2**32, key >> 32], np.uint64) + _KEY_STEPS)[..., None])


def draw_words(
    key: np.uint64, piece: Piece, item: ArrayLike, step: ArrayLike, site: ArrayLike
) -> np.ndarray:
    """Words of shape (piece.count, *broadcast of item and site, 4)."""
    return words_of(
        key, np.arange(piece.first_member, piece.first_member + piece.count), item, step, site
    )


def words_of(
    key: np.uint64, members: np.ndarray, item: ArrayLike, step: ArrayLike, site: ArrayLike
) -> np.ndarray:
    """`draw_words` for members with any numbers."""
    member = members.reshape(-1, *[1] * max(map(np.ndim, (item, step, site))))
    return words_at(key, member, item, step, site)


def words_at(
    key: np.uint64, member: np.ndarray, item: ArrayLike, step: ArrayLike, site: ArrayLike
) -> np.ndarray:
    """Words of shape (*broadcast of all four, 4)."""
    return philox(_counter(member, item, step, site), key)


def planes_at(
    key: np.uint64, member: np.ndarray, item: ArrayLike, step: ArrayLike, site: ArrayLike
) -> np.ndarray:
    """Words of shape (4, *broadcast of all four), which is quicker."""
    return _planes(_counter(member, item, step, site), key)


def _counter(
    member: np.ndarray, item: ArrayLike, step: ArrayLike, site: ArrayLike
) -> tuple[ArrayLike, ...]:
    return item, step, member & 0xFFFFFFFF, (member >> 32 << 24) | site


def uniform(words: np.ndarray) -> np.ndarray:
    """Uniform numbers strictly between 0 and 1."""
    return (words + 0.5) * 2.0**-32


def fine_uniform(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """From two words, for choosing among many. It can round to 1."""
    return (high + uniform(low)) * 2.0**-32


def exponential(words: np.ndarray) -> np.ndarray:
    return -np.log(uniform(words))


def normal(words: np.ndarray) -> np.ndarray:
    """Standard normals, a pair from each pair of words, by Box and Muller's method."""
    radius, angle = _polar(words[..., ::2], words[..., 1::2])
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1).reshape(words.shape)


def normal_of_pair(first: np.ndarray, second: np.ndarray, which: int) -> np.ndarray:
    """One of the two normals that `normal` makes from those words."""
    radius, angle = _polar(first, second)
    return radius * (np.sin if which else np.cos)(angle)


def _polar(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.sqrt(-2 * np.log(uniform(first))), (second - (2**31 - 0.5)) * (np.pi * 2.0**-31)
