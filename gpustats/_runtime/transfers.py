"""Moving large arrays between the host and the card.

The bus is several times as fast as one core can copy, and takes only pinned memory at that speed.
So several threads each cast and copy a block into a pinned buffer of their own, and send it on.
"""

import collections
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import numpy as np

from gpustats._runtime import pieces
from gpustats._runtime.arrays import Array, to_host
from gpustats._runtime.device import cupy
from gpustats._runtime.memory import host_bytes

WORTH_STAGING = 2**23  # bytes
BLOCK_BYTES = 2**21
LOCKED_BYTES = 2**28  # at a time, between multiples of that address
_THREADS = min(os.cpu_count() or 1, 12)  # More only compete for the host's memory.
_AHEAD = 2

_locks: list[int] = []  # While there are any, CuPy could fail to copy across the edge of one.

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Block = tuple[np.ndarray, int]  # a part of the host's array, and its address on the card


def upload(array: np.ndarray, dtype: np.dtype | None = None) -> Array:
    """A contiguous copy on the current GPU."""
    if not array.size or (array.nbytes < WORTH_STAGING and not _locks):
        with np.errstate(over="ignore"):
            return cupy.asarray(np.asarray(array, dtype, order="C"))
    copy = cupy.ndarray(array.shape, dtype or array.dtype)
    if not (copy.dtype == array.dtype and array.flags.c_contiguous and _sent_whole(array, copy)):
        _share_out(_Lane.send, array, copy)
    return copy


def download(array: Array, out: np.ndarray | None = None) -> np.ndarray:
    """The array on the host, in `out` if that is given."""
    if type(array) is not np.ndarray and array.nbytes >= WORTH_STAGING:
        out = np.empty(array.shape, array.dtype) if out is None else out
        _share_out(_Lane.receive, out, cupy.ascontiguousarray(array))
    elif out is None:
        return to_host(array)
    else:
        out[...] = to_host(array)
    return out


class _Lane:
    """One thread's stream and buffers for one GPU."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        memory = [cupy.cuda.alloc_pinned_memory(BLOCK_BYTES) for _ in range(2)]
        self._buffers = itertools.cycle([(m, cupy.cuda.Event(disable_timing=True)) for m in memory])

    def _buffer(self, part: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, Any]:
        memory, emptied = next(self._buffers)
        emptied.synchronize()
        return np.frombuffer(memory, dtype, part.size).reshape(part.shape), emptied

    def send(self, part: np.ndarray, address: int, dtype: np.dtype) -> None:
        (staged, emptied), runtime = self._buffer(part, dtype), cupy.cuda.runtime
        staged[...] = part
        ends = address, staged.ctypes.data
        runtime.memcpyAsync(*ends, staged.nbytes, runtime.memcpyHostToDevice, self.stream.ptr)
        emptied.record(self.stream)

    def receive(self, part: np.ndarray, address: int, dtype: np.dtype) -> None:
        staged, runtime = self._buffer(part, dtype)[0], cupy.cuda.runtime
        ends = staged.ctypes.data, address
        runtime.memcpyAsync(*ends, staged.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr)
        self.stream.synchronize()
        part[...] = staged


_lanes = threading.local()


@functools.cache
def _movers() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(_THREADS, "gpustats-transfer")


def _share_out(move: Callable[..., None], host: np.ndarray, on_card: Array) -> None:
    """Returns when all has arrived."""
    dtype, device, address = on_card.dtype, on_card.data.device_id, on_card.data.ptr
    host = host.reshape(-1) if host.flags.c_contiguous else host
    blocks: collections.deque[_Block] = collections.deque()
    for box in pieces.boxes(host.shape, BLOCK_BYTES // dtype.itemsize):
        blocks.append((host[box], address))
        address += blocks[-1][0].size * dtype.itemsize

    def work() -> None:
        cupy.cuda.runtime.setDevice(device)
        lanes = vars(_lanes)
        lane = lanes.get(device) or lanes.setdefault(device, _Lane())
        with contextlib.suppress(IndexError), np.errstate(all="ignore"):
            while True:
                move(lane, *blocks.popleft(), dtype)
        lane.stream.synchronize()

    cupy.cuda.get_current_stream().synchronize()  # Its kernels may still be using that memory.
    workers: list[futures.Future] = []
    try:
        workers.extend(_movers().submit(work) for _ in range(min(_THREADS, len(blocks))))
        for worker in workers:
            worker.result()
    finally:
        blocks.clear()
        futures.wait(workers)


def _stretches(array: np.ndarray) -> Iterator[tuple[int, int]]:
    """The addresses and sizes of the parts that are locked as one."""
    first, end = array.ctypes.data, array.ctypes.data + array.nbytes
    edges = first, *range(first + LOCKED_BYTES - first % LOCKED_BYTES, end, LOCKED_BYTES), end
    return ((low, high - low) for low, high in itertools.pairwise(edges))


def _sent_whole(array: np.ndarray, copy: Array) -> bool:
    """Sends an array that is pinned already."""
    runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream()
    offset = copy.data.ptr - array.ctypes.data
    for address, size in _stretches(array):
        if runtime.pointerGetAttributes(address).type != runtime.memoryTypeHost:
            return False
        try:
            runtime.memcpyAsync(
                address + offset, address, size, runtime.memcpyHostToDevice, stream.ptr
            )
        except runtime.CUDARuntimeError:  # Only its beginning is pinned.
            return False
    stream.synchronize()
    return True


@contextlib.contextmanager
def locked(array: np.ndarray) -> Iterator[None]:
    """Pins an array where it is, if it can be, so that uploads need no copy on the host.

    That costs about what three uploads gain. A file's pages are left alone.
    """
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    suitable = owner.flags.owndata and array.flags.c_contiguous and array.nbytes >= WORTH_STAGING
    runtime = cupy.cuda.runtime
    with contextlib.ExitStack() as unlock:
        with contextlib.suppress(runtime.CUDARuntimeError):
            if suitable and array.nbytes < 0.75 * host_bytes():
                for address, size in _stretches(array):
                    _locks.append(address)
                    unlock.callback(_locks.remove, address)
                    runtime.hostRegister(address, size, 0)
                    unlock.callback(runtime.hostUnregister, address)
        yield


@functools.cache
def _side_stream(device: int, turn: int) -> Any:
    """Always the same, since CuPy keeps freed memory for the stream that allocated it."""
    return cupy.cuda.Stream(non_blocking=True)


def ahead(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map` for a function that uploads, which runs while the caller works on earlier results.

    Two run at once, so the bus stays busy while either waits for the interpreter. A result is for
    the current stream to use until the next is asked for. That waits for the work so far, so little
    is ever queued when Ctrl-C comes.
    """
    device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()

    def on_the_side(number: int, item: _Item) -> _Result:
        cupy.cuda.runtime.setDevice(device)
        with _side_stream(device, number % _AHEAD) as side:
            result = function(item)
            side.synchronize()
        return result

    def start(count: int) -> list[tuple[_Item, futures.Future]]:
        following = itertools.islice(numbered, count)
        return [(item, helpers.submit(on_the_side, number, item)) for number, item in following]

    def finish(item: _Item, future: futures.Future) -> _Result:
        # The memory that is left may be gaps between arrays, which only their own stream can use.
        return function(item) if isinstance(future.exception(), MemoryError) else future.result()

    stream.synchronize()
    helpers, numbered = futures.ThreadPoolExecutor(_AHEAD, "gpustats-ahead"), enumerate(items)
    try:
        pending = start(_AHEAD)
        while pending:
            result = finish(*pending.pop(0))
            pending += start(1)
            yield result
            stream.synchronize()
    finally:
        helpers.shutdown(cancel_futures=True)
        stream.synchronize()
