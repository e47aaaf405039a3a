"""Importing CuPy, and what launch plans need to know of a card."""

import functools
import importlib.util
import math
import sys
from typing import Any, Literal, NamedTuple

import numpy as np

from gpustats._runtime import kernel_cache

Device = Literal["cuda", "cpu"] | None


def _import_cupy() -> tuple[Any, str]:
    """CuPy, or None and the reason. Importing it starts no CUDA context."""
    try:
        if "cupy" in sys.modules or importlib.util.find_spec("cupy"):
            kernel_cache.probe()
        module = importlib.import_module("cupy")
    except Exception as error:  # A broken installation can raise anything.
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return None, "CuPy is not installed"
        return None, f"CuPy fails to import ({str(error).strip()})"
    if tuple(map(int, module.__version__.split(".")[:2])) < (14, 2):
        return None, f"CuPy {module.__version__} is older than 14.2"
    return module, ""


cupy, import_problem = _import_cupy()


# An H100's multiply-adds a second, in float32 and in float64: 132 multiprocessors at 1.98 GHz.
_H100_MULTIPROCESSORS, _H100_RATE, _H100_RATE64 = 132, 132 * 128 * 1.98e9, 132 * 64 * 1.98e9
_HALF_WIDTH = {(6, 0), (7, 0), (7, 2), (7, 5), (8, 0)}  # These have 64 float32 lanes, not 128.


class Card(NamedTuple):
    name: str
    multiprocessors: int
    warps: int  # that one multiprocessor holds at once
    shared_bytes: int  # the most that one block can have
    shared_budget: int  # the dynamic shared memory that a plan may ask for
    tensor_cores: bool  # whether it has those that common/tensor_cores.cuh uses
    fast_float64: bool  # whether they are as fast in float64 as its other units are in float32
    speed32: float  # its arithmetic as a share of an H100's, up to 1
    speed64: float

    @classmethod
    def of(cls, name: str, capability: tuple[int, int], attributes: dict[str, int]) -> "Card":
        """From what the driver reports, by the names of `cupy.cuda.Device.attributes`."""
        count = attributes["MultiProcessorCount"]
        shared_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
        slowdown64 = attributes["SingleToDoublePrecisionPerfRatio"]
        rate = count * (64 if capability in _HALF_WIDTH else 128) * attributes["ClockRate"] * 1e3
        return cls(
            name,
            count,
            attributes["MaxThreadsPerMultiProcessor"] // 32,
            shared_bytes,
            # Room for static arrays, and for two blocks on the largest multiprocessors.
            shared_budget=min(shared_bytes - 8 * 1024, 110 * 1024),
            tensor_cores=capability >= (8, 0),
            fast_float64=capability >= (8, 0) and slowdown64 <= 2,
            speed32=min(rate / _H100_RATE, 1),
            speed64=min(rate / slowdown64 / _H100_RATE64, 1),
        )

    def scaled(self, work: float, dtype: np.dtype) -> int:
        """How much arithmetic in `dtype` this card does while an H100 does `work`."""
        return math.ceil(work * (self.speed32 if dtype.itemsize == 4 else self.speed64))

    def scaled_in_turn(self, work: float, dtype: np.dtype) -> int:
        """`scaled` for work that keeps only one multiprocessor busy."""
        return min(
            self.scaled(work * _H100_MULTIPROCESSORS / self.multiprocessors, dtype), int(work)
        )


@functools.cache
def _card(index: int) -> Card:
    found = cupy.cuda.runtime.getDeviceProperties(index)
    capability = found["major"], found["minor"]
    return Card.of(found["name"].decode(), capability, cupy.cuda.Device(index).attributes)


def current_card() -> Card:
    return _card(cupy.cuda.runtime.getDevice())
