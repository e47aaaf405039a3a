"""Philox4x32-10 and the draws made from it, in NumPy. The twin of kernels/common/philox.cuh.

A draw is counted by what it is for, never by the thread or piece that makes it. The counter's
words are (item, step, low 32 bits of member, high 8 bits of member << 24 | attempt << 16 | site).
No sampler rejects yet, so the attempt is 0.
"""

import enum
import secrets
from typing import Any

import numpy as np

from gpustats._core.arrays import ArrayLike
from gpustats._core.pieces import Piece

Rng = int | np.random.Generator | np.random.SeedSequence | None

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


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
    PARTICLE = 16  # and upwards: one site for every four normals of a particle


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
    a, b, c, d = (np.asarray(word).astype(np.uint64) for word in counter)
    key_low, key_high = int(key) & 0xFFFFFFFF, int(key) >> 32
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b = (second >> _HALF) ^ b ^ np.uint64(key_low), second & _LOW
        c, d = (first >> _HALF) ^ d ^ np.uint64(key_high), first & _LOW
        key_low = (key_low + 0x9E3779B9) & 0xFFFFFFFF
        key_high = (key_high + 0xBB67AE85) & 0xFFFFFFFF
    return np.stack(np.broadcast_arrays(a, b, c, d), axis=-1, dtype=np.uint32, casting="unsafe")


def draw_words(
    key: np.uint64, piece: Piece, item: ArrayLike, step: ArrayLike, site: ArrayLike
) -> np.ndarray:
    """Words of shape (piece.count, *broadcast of item and site, 4)."""
    return words_of(key, np.arange(piece.first, piece.first + piece.count), item, step, site)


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
    return philox((item, step, member & 0xFFFFFFFF, (member >> 32 << 24) | site), key)


def uniform(words: np.ndarray) -> np.ndarray:
    """Uniform numbers strictly between 0 and 1."""
    return (words + 0.5) * 2.0**-32


def exponential(words: np.ndarray) -> np.ndarray:
    return -np.log(uniform(words))


def normal(words: np.ndarray) -> np.ndarray:
    """Standard normals, a pair from each pair of words, by Box and Muller's method."""
    radius = np.sqrt(2 * exponential(words[..., ::2]))
    angle = 2 * np.pi * (uniform(words[..., 1::2]) - 0.5)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1).reshape(words.shape)
