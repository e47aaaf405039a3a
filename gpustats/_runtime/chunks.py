"""The chunks of Dask arrays.

A function runs on each chunk, wherever that is, and only its small results are merged. Dask is
imported only if the user has passed one of its arrays.
"""

import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpustats._runtime import executor
from gpustats._runtime.arrays import as_array, to_host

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


def computed(array: Any) -> np.ndarray:
    """A small array on the host, whether or not it is Dask's."""
    return to_host(array.compute() if hasattr(array, "__dask_graph__") else array)


def blocks_of(array: Any, axis: int | None = None, edges: Sequence[int] = ()) -> list[Any]:
    """A Dask array's delayed blocks between the edges on that axis, whole on the others."""
    sizes = [tuple(np.diff(edges).tolist()) if i == axis else n for i, n in enumerate(array.shape)]
    return list(array.rechunk(tuple(sizes)).to_delayed().ravel())


def task(function: Callable[..., Any], *blocks: Any) -> Any:
    """The function of some delayed blocks. Dask does not look into what the function holds."""
    import dask

    return dask.delayed(_run_held)(dask.delayed(_Holder(function), traverse=False), *blocks)


class Chunks:
    """Arrays that are cut alike along their first axis. The first is Dask's; others may be None.

    Whatever is not Dask's already goes to the workers once, and stays there.
    """

    def __init__(self, arrays: Sequence[Any], edges: Sequence[int] | None = None) -> None:
        """The `edges` run from 0 to the length. By default they are the first array's."""
        length = arrays[0].shape[0]
        edges = [0, *itertools.accumulate(arrays[0].chunks[0])] if edges is None else edges
        self.edges = [int(edge) for edge in edges] if length else [0, 0]
        self._columns = [self._cut(array) for array in arrays]
        self._notes: Sequence[Any] | None = None

    def _cut(self, array: Any) -> list[Any]:
        bounds = list(itertools.pairwise(self.edges))
        if array is None:
            return [None] * len(bounds)
        if not hasattr(array, "__dask_graph__"):
            return _scattered([to_host(array[first:stop]) for first, stop in bounds])
        return blocks_of(array, 0, self.edges)

    def beside(self, notes: Sequence[Any]) -> "Chunks":
        """The same, with a value for each chunk, which functions get after its arrays."""
        noted = copy.copy(self)
        noted._notes = _scattered(notes)
        return noted

    def reduce(
        self, function: Callable[..., Any], merge: Callable[[Any, Any], Any] = operator.add
    ) -> Any:
        """`function(first, *parts)` of each chunk that has rows, merged in a fixed order."""
        import dask

        job = functools.partial(_on_chunk, function, len(self._columns))
        # As values in the graph, they are sent to a worker once, not with every task.
        held_job, held_fold = (
            dask.delayed(_Holder(f), traverse=False) for f in (job, functools.partial(_fold, merge))
        )
        run = dask.delayed(_run_held)
        columns = [*self._columns, self._notes] if self._notes else self._columns
        results = [
            run(held_job, first, *(column[i] for column in columns))
            for i, (first, stop) in enumerate(itertools.pairwise(self.edges))
            if stop > first or not self.edges[-1]
        ]
        while len(results) > 1:
            results = [
                run(held_fold, *results[i : i + _FAN_IN]) for i in range(0, len(results), _FAN_IN)
            ]
        return results[0].compute()


class _Holder:
    """Dask would take a bare callable for a task, and search a tuple for more."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __sizeof__(self) -> int:
        return getattr(self.value, "nbytes", 0)


def _scattered(values: Sequence[Any]) -> list[Any]:
    import dask

    return list(dask.persist(*(dask.delayed(_Holder(value), traverse=False) for value in values)))


def _run_held(holder: _Holder, *arguments: Any) -> Any:
    return holder.value(*(a.value if isinstance(a, _Holder) else a for a in arguments))


def _on_chunk(function: Callable[..., Any], n_arrays: int, first: int, *parts: Any) -> Any:
    arrays = [None if part is None else as_array(part, "A chunk") for part in parts[:n_arrays]]
    try:
        return function(first, *arrays, *parts[n_arrays:])
    except ValueError as error:
        error.args = (f"In the chunk [{first}:{first + len(parts[0])}], {error}",)
        raise


def _fold(merge: Callable[[Any, Any], Any], *results: Any) -> Any:
    return executor.merged(merge, results)
