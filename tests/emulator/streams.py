"""Stand-ins for CuPy's streams, events and pinned memory.

A copy is made only when something waits for it, so a buffer that is reused too soon shows.
"""

import ctypes
import threading
import weakref
from types import SimpleNamespace

import numpy as np

pinned = weakref.WeakValueDictionary()
registered = {}  # sizes by address
_streams = weakref.WeakValueDictionary()
_current = threading.local()


class CUDARuntimeError(RuntimeError):
    pass


def alloc_pinned_memory(size):
    memory = np.full(size, 0xFF, np.uint8)
    pinned[memory.ctypes.data] = memory
    return memory


def is_pinned(address):
    return address in pinned or any(0 <= address - k < v.nbytes for k, v in pinned.copy().items())


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.pending, self._lock = id(self), [], threading.Lock()
        _streams[self.ptr] = self

    def synchronize(self, up_to=None):
        with self._lock:
            while self.pending and (up_to is None or any(own is up_to for own in self.pending)):
                ctypes.memmove(*self.pending.pop(0))

    def record(self):
        return self

    def begin_capture(self):
        assert self is not _null
        self.captured = []

    def end_capture(self):
        launches = vars(self).pop("captured")
        return SimpleNamespace(launch=lambda: [launch() for launch in launches])

    def __enter__(self):
        vars(_current).setdefault("stack", []).append(self)
        return self

    def __exit__(self, *_):
        _current.stack.pop()


class Event:
    def __init__(self, disable_timing=False):
        self.synchronize = lambda: None

    def record(self, stream):
        last = stream.pending[-1]
        self.synchronize = lambda: stream.synchronize(last)


_null = Stream()


def get_current_stream():
    return (vars(_current).get("stack") or [_null])[-1]


def _registration(address):
    return next((own for own in registered.items() if 0 <= address - own[0] < own[1]), None)


def _copy(target, source, size, kind, stream):
    host = source if kind == RUNTIME["memcpyHostToDevice"] else target
    if (own := _registration(host)) and host + size > sum(own):
        raise CUDARuntimeError("cudaErrorInvalidValue")
    assert own or host in pinned, "an asynchronous copy of ordinary memory"
    _streams[stream].pending.append([target, source, size])


def _register(address, size, flags):
    if any(first < address + size and address < first + n for first, n in registered.items()):
        raise CUDARuntimeError("cudaErrorHostMemoryAlreadyRegistered")
    registered[address] = size


RUNTIME = {
    "CUDARuntimeError": CUDARuntimeError,
    "hostRegister": _register,
    "hostUnregister": registered.pop,
    "memcpyAsync": _copy,
    "memcpyDeviceToHost": 2,
    "memcpyHostToDevice": 1,
    "memoryTypeHost": 1,
    "pointerGetAttributes": lambda at: SimpleNamespace(type=int(bool(_registration(at)))),
}
