"""A stand-in for cupy.RawModule that checks all that CuPy leaves to the caller."""

import ctypes
import threading

import numpy as np

from tests.emulator import build, streams
from tests.emulator.arrays import Reserved, ndarray

# Few multiprocessors, so that small inputs already make blocks loop, with a clock that makes up for
# them. Shared memory is a T4's; the instructions are an A100's.
PROPERTIES = {"name": b"emulator", "major": 8, "minor": 0}
ATTRIBUTES = {
    "MultiProcessorCount": 2,
    "ClockRate": 10**9,
    "MaxThreadsPerMultiProcessor": 2048,
    "MaxSharedMemoryPerBlockOptin": 64 * 1024,
    "SingleToDoublePrecisionPerfRatio": 2,
}

launched = set()  # the names of the kernel templates that have run

_PLAIN_SHARED_BYTES = 48 * 1024
_one_at_a_time = threading.Lock()


class LaunchError(RuntimeError):
    pass


class RawModule:
    def __init__(self, *, code, options=(), name_expressions=()):
        self.code, self.options, self._names = code, options, name_expressions

    def get_function(self, name):
        if name not in self._names:
            raise LaunchError(f"{name} is not among the module's name expressions")
        return RawKernel(name, build.kernel_library(self.code, name))


class RawKernel:
    num_regs = 64

    def __init__(self, name, library):
        self.name, self._library = name, library
        described = np.zeros((64, 3), np.intc)
        self._parameters = [
            (np.dtype(f"{chr(kind)}{size}"), is_pointer)
            for kind, size, is_pointer in described[: library.describe(described.ctypes)]
        ]
        with _one_at_a_time:
            self.shared_size_bytes = build.runtime().static_shared_bytes(library.touch_shared)
        self.max_dynamic_shared_size_bytes = _PLAIN_SHARED_BYTES - self.shared_size_bytes

    def __call__(self, grid, block, args, *, shared_mem=0):
        if hasattr(stream := streams.get_current_stream(), "captured"):
            return stream.captured.append(lambda: self(grid, block, args, shared_mem=shared_mem))
        (blocks,), (threads,) = grid, block
        self._require(0 < blocks < 2**31, f"a grid of {blocks} blocks")
        self._require(0 < threads <= 1024 and threads % 32 == 0, f"a block of {threads} threads")
        most = ATTRIBUTES["MaxSharedMemoryPerBlockOptin"] - self.shared_size_bytes
        self._require(
            shared_mem <= self.max_dynamic_shared_size_bytes <= most, "too much shared memory"
        )
        count = len(self._parameters)
        self._require(len(args) == count, f"{len(args)} arguments for {count} parameters")
        slots = b"".join(self._pack(i, value).ljust(8, b"\0") for i, value in enumerate(args))
        entry = self._library.run, self._library.touch_shared
        with _one_at_a_time:
            error = build.runtime().launch(
                *entry, slots, blocks, threads, ctypes.c_size_t(shared_mem)
            )
        self._require(not error, error.decode())
        launched.add(self.name.partition("<")[0])
        for i, value in enumerate(args):
            value = value.whole if isinstance(value, Reserved) else value
            overrun = isinstance(value, ndarray) and value.was_overrun()
            self._require(not overrun, f"write outside argument {i}")

    def _pack(self, position, value):
        dtype, is_pointer = self._parameters[position]
        wrong = f"argument {position} must be {dtype}{'*' * is_pointer}, not "
        if dtype.kind == "V":
            return self._pack_struct(value, dtype, is_pointer, wrong)
        if not is_pointer:
            self._require(isinstance(value, int | float | np.generic), wrong + str(type(value)))
            self._require(np.array(value).dtype == dtype, wrong + str(np.array(value).dtype))
            return np.array(value).tobytes()
        if isinstance(value, ndarray):
            stored = np.dtype(np.uint8) if value.dtype == bool else value.dtype
            self._require(stored == dtype, wrong + str(value.dtype))
            self._require(value.flags.c_contiguous, f"argument {position} is not contiguous")
            value = value.data.ptr
        elif isinstance(value, Reserved):
            value.dtype, value = dtype, value.whole.data.ptr + value.offset
        else:
            known = value is None or (type(value) is int and streams.is_pinned(value))
            self._require(known, wrong + str(type(value)))
        return np.uint64(value or 0).tobytes()

    def _pack_struct(self, value, dtype, is_pointer, wrong):
        """A struct is a NumPy array of one item; an array of them has one along its last axis."""
        if is_pointer and value is None:
            return bytes(8)
        if is_pointer:
            self._require(isinstance(value, ndarray) and value.flags.c_contiguous, wrong + "that")
            size = value.shape[-1] * value.dtype.itemsize
        else:
            self._require(isinstance(value, np.ndarray) and value.size == 1, wrong + "that")
            size = value.nbytes
        self._require(size == dtype.itemsize, wrong + f"{size} bytes")
        return np.uint64(value.data.ptr).tobytes() if is_pointer else value.tobytes()

    def _require(self, condition, problem):
        if not condition:
            raise LaunchError(f"{self.name}: {problem}")
