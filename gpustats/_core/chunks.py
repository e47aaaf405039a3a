"""Data that no one device holds: a Dask array, or a host array that is too large for the card.

A function runs on each chunk, wherever that is, and only its small results are merged. Dask is
imported only if the user has passed one of its arrays.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpustats._core import device as devices
from gpustats._core.arrays import Array, as_array, is_on_gpu, to_host

WORTH_ASKING = 2**28  # bytes. Smaller data is taken to fit.
SLICE_BYTES = 2**28
_FAN_IN = 8  # results that one task merges


def as_dask(value: Any) -> Any:
    """`value` as a Dask array of known shape, or None if it is not Dask's."""
    if not hasattr(value, "__dask_graph__"):
        return None
    if hasattr(value, "to_dask_array"):
        return value.to_dask_array(lengths=True)
    if not hasattr(value, "compute_chunk_sizes"):  # such as xarray's, which may hold one
        return as_dask(getattr(value, "data", None))
    return value.copy().compute_chunk_sizes() if any(map(math.isnan, value.shape)) else value


def stand_in(array: Any) -> np.ndarray:
    """An array with that shape and dtype and no memory, for the checks that need no values."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def exceeds_card(array: Array, n_bytes: int, device: devices.Device) -> bool:
    """Whether `array` is on the host, and its `n_bytes` of work would leave the card no room."""
    if n_bytes < WORTH_ASKING or is_on_gpu(array) or not devices.runs_on_gpu(device):
        return False
    return n_bytes > 0.8 * devices.free_bytes()


class Chunks:
    """Arrays that are cut alike along their first axis. All but the first may be None."""

    def __init__(
        self, arrays: Sequence[Any], edges: Sequence[int] | None = None, scratch_bytes: int = 0
    ) -> None:
        """The `edges` run from 0 to the length. By default they are the first Dask array's, or else
        leave room for `scratch_bytes` an item."""
        lazy = [array for array in arrays if hasattr(array, "__dask_graph__")]
        self._is_lazy, length = bool(lazy), arrays[0].shape[0]
        if edges is None and lazy:
            edges = [0, *itertools.accumulate(lazy[0].chunks[0])]
        elif edges is None:
            item_bytes = scratch_bytes + 8 * math.prod(arrays[0].shape[1:])
            edges = [*range(0, length, max(SLICE_BYTES // max(item_bytes, 1), 1)), length]
        self.edges = [int(edge) for edge in edges] if length else [0, 0]
        columns = [self._cut(array) for array in arrays]
        bounds = list(itertools.pairwise(self.edges))
        self._parts = [
            (first, parts)
            for (first, stop), *parts in zip(bounds, *columns, strict=True)
            if stop > first or not length
        ]

    def _cut(self, array: Any) -> list[Any]:
        bounds = list(itertools.pairwise(self.edges))
        if array is None:
            return [None] * len(bounds)
        if not self._is_lazy:
            return [array[first:stop] for first, stop in bounds]
        import dask.array

        sizes = tuple(stop - first for first, stop in bounds), *array.shape[1:]
        if not hasattr(array, "__dask_graph__"):
            array = dask.array.from_array(to_host(array), sizes, name=False)
        return list(array.rechunk(sizes).to_delayed().ravel())

    def reduce(
        self, function: Callable[..., Any], merge: Callable[[Any, Any], Any] = operator.add
    ) -> Any:
        """`function(first, *parts)` of each chunk, merged in a fixed order."""
        job, fold = functools.partial(_on_chunk, function), functools.partial(_fold, merge)
        if not self._is_lazy:
            return functools.reduce(fold, (job(first, *parts) for first, parts in self._parts))
        import dask

        # As values in the graph, they are sent to a worker once, not with every task.
        held_job, held_fold = (dask.delayed(_Holder(f), traverse=False) for f in (job, fold))
        run = dask.delayed(_run_held)
        results = [run(held_job, first, *parts) for first, parts in self._parts]
        while len(results) > 1:
            results = [
                run(held_fold, *results[i : i + _FAN_IN]) for i in range(0, len(results), _FAN_IN)
            ]
        return results[0].compute()


class _Holder:
    """Dask would take a bare callable for a task."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def _run_held(holder: _Holder, *arguments: Any) -> Any:
    return holder.function(*arguments)


def _on_chunk(function: Callable[..., Any], first: int, *parts: Any) -> Any:
    arrays = [None if part is None else as_array(part, "A chunk") for part in parts]
    try:
        return function(first, *arrays)
    except ValueError as error:
        error.args = (f"In the chunk [{first}:{first + len(parts[0])}], {error}",)
        raise


def _fold(merge: Callable[[Any, Any], Any], *results: Any) -> Any:
    with np.errstate(all="ignore"):
        return functools.reduce(merge, results)
