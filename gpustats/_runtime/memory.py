"""How much of the card's memory a call may use, and for what.

A call asks once how much is free, and only if it needs more than a trifle. Every budget is a share
of that answer, so no budget depends on how the call's own uploads happen to be timed.

| Use | Share of the free memory |
|---|---|
| Data and results that stay on the card | Up to four fifths, and what four pieces leave |
| One slice of data and results that are streamed | A sixteenth; four can be on the card at once |
| The scratch memory of one piece of work | An eighth; a call holds less than four such amounts |
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from gpustats._runtime.device import cupy

TRIFLE = 2**23  # bytes. This much is taken to fit.
PIECE_BYTES = 2**31
SLICE_BYTES = 2**28
_PIECES_IN_MEMORY, _PIECES_AT_ONCE, _SLICES_IN_MEMORY = 8, 4, 16
_OUTSIDE_THE_POOL = 2**28  # bytes, for the handles and the code of cuBLAS and cuSOLVER


class _Answer(threading.local):
    free: int | None = None


_answer = _Answer()
_plan_caches: list[Any] = []
_Plan = TypeVar("_Plan")


def host_bytes() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return math.inf


def require_host(n_bytes: float, what: str) -> None:
    """Refuses at once a result that the machine could never hold."""
    if n_bytes > (most := host_bytes()):
        raise MemoryError(
            f"{what} needs {n_bytes / 2**30:,.0f} GiB, but the machine has {most / 2**30:,.0f} GiB."
        )


def free_bytes() -> int:
    """On the current card, with those that CuPy holds unused, and within its pool's limit."""
    pool = cupy.get_default_memory_pool()
    free, limit = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes(), pool.get_limit()
    return min(free, max(limit - pool.used_bytes(), 0)) if limit else free


def kept_plans(
    most: int,
) -> Callable[[Callable[..., _Plan]], "functools._lru_cache_wrapper[_Plan]"]:
    """A cache of so many plans, whose tables are on the card. Running out of memory empties it."""

    def decorate(build: Callable[..., _Plan]) -> "functools._lru_cache_wrapper[_Plan]":
        _plan_caches.append(cache := functools.lru_cache(most)(build))
        return cache

    return decorate


def forget_plans() -> None:
    for cache in _plan_caches:
        cache.cache_clear()


def make_way() -> None:
    """For CUDA's libraries and the driver, which cannot take what CuPy's pool holds unused."""
    if cupy.cuda.runtime.memGetInfo()[0] < _OUTSIDE_THE_POOL:
        cupy.get_default_memory_pool().free_all_blocks()


def begin_call() -> None:
    """On a nearly full card, the last call's large blocks go back first. A small array that a model
    or a plan keeps could be cut from one, and would then hold all of it."""
    if (free := _answer.free) is not None:
        _answer.free = None
        # Asking the driver is slow, and the pool can have filled the card only by growing so far.
        if cupy.get_default_memory_pool().total_bytes() + 2 * _OUTSIDE_THE_POOL > free:
            make_way()


def room() -> int:
    """The bytes that were free when this thread's call first asked."""
    if _answer.free is None:
        _answer.free = free_bytes()
    return _answer.free


def piece_bytes() -> int:
    """A power of two, so that small changes in the free memory seldom change a plan."""
    return min(1 << max(room() // _PIECES_IN_MEMORY, TRIFLE).bit_length() - 1, PIECE_BYTES)


def scratch_bytes(wanted: float) -> int:
    """The budget for a piece of a job that would take `wanted` bytes whole."""
    return piece_bytes() if wanted > TRIFLE else PIECE_BYTES


def how_many(wanted: int, item_bytes: int, parts: int = 1, most_bytes: int = 2**62) -> int:
    """Of the items `wanted`, those that fit in 1 / `parts` of a piece and in `most_bytes`, or 1."""
    return max(min(wanted, _budget(wanted * item_bytes, parts, most_bytes) // (item_bytes or 1)), 1)


def size_class(n_bytes: int, parts: int, most_bytes: int) -> int:
    """Rounded up to a power of two or, for the largest, to the whole budget of `how_many`."""
    power, budget = 1 << (n_bytes - 1).bit_length(), _budget(n_bytes, parts, most_bytes)
    return max(budget if 2 * power > budget else power, n_bytes)


def _budget(n_bytes: int, parts: int, most_bytes: int) -> int:
    return min(scratch_bytes(n_bytes * parts) // parts, most_bytes)


def slice_bytes(n_bytes: int) -> int:
    """0 if that much may stay on the card, and else how much to send through it at a time."""
    if n_bytes <= TRIFLE:
        return 0
    most = min(
        0.8 * room(), room() - _PIECES_AT_ONCE * min(piece_bytes(), room() // _PIECES_IN_MEMORY)
    )
    if n_bytes <= most and _obtainable(n_bytes):
        return 0
    return max(min(SLICE_BYTES, room() // _SLICES_IN_MEMORY), 1)


def _obtainable(n_bytes: int) -> bool:
    """What CuPy holds unused may be gaps between arrays, which it can neither join nor give back.
    If the bytes would have to come from there, only an allocation can tell."""
    if n_bytes <= room() - cupy.get_default_memory_pool().free_bytes():
        return True
    with contextlib.suppress(MemoryError):
        cupy.cuda.alloc(n_bytes)
        return True
    return False
