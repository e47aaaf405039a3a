"""Finding CuPy and a GPU, and choosing where a call runs."""

import ctypes
import functools
import importlib.util
import math
import os
import sys
from typing import Any, Literal, NamedTuple

from gpustats._core import kernel_cache
from gpustats._core.errors import DeviceWarning, warn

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


cupy, _import_problem = _import_cupy()


class Card(NamedTuple):
    """What launch plans need to know of a GPU."""

    name: str
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    shared_budget: int  # the dynamic shared memory that a plan may ask for
    tensor_cores: bool  # whether it has those that common/tensor_cores.cuh uses
    fast_float64: bool  # whether they are as fast in float64 as its other units are in float32


@functools.cache
def _card(index: int) -> Card:
    found = cupy.cuda.runtime.getDeviceProperties(index)
    shared_bytes = found["sharedMemPerBlockOptin"]
    # Room for static arrays, and for two blocks on the largest multiprocessors.
    budget = min(shared_bytes - 8 * 1024, 110 * 1024)
    name, multiprocessors = found["name"].decode(), found["multiProcessorCount"]
    fast_float64 = found["major"] in (8, 9, 10) and found["minor"] == 0
    return Card(name, multiprocessors, shared_bytes, budget, found["major"] >= 8, fast_float64)


def current_card() -> Card:
    return _card(cupy.cuda.runtime.getDevice())


def free_bytes() -> int:
    """On the current card, with those that CuPy holds unused, and within its pool's limit."""
    pool = cupy.get_default_memory_pool()
    free, limit = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes(), pool.get_limit()
    return min(free, max(limit - pool.used_bytes(), 0)) if limit else free


def host_bytes() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return math.inf


def driver_cuda_major() -> int | None:
    """The newest major CUDA version that the NVIDIA driver runs, or None without a driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


@functools.cache
def gpu_problem() -> str:
    """Why no GPU can be used; empty if one can."""
    if cupy is None:
        return _import_problem
    try:
        if cupy.cuda.runtime.getDeviceCount() == 0:
            return "CuPy sees no GPU"
    except Exception as error:
        return f"CuPy sees no GPU ({error})"
    try:
        cupy.cuda.nvrtc.getVersion()
    except Exception as error:
        return f"CuPy cannot load the NVRTC compiler ({error})"
    return ""


def _remedy() -> str:
    major = driver_cuda_major()
    if major is None:
        return "No NVIDIA driver was found."
    return f'Install CuPy with: pip install "cupy-cuda{13 if major >= 13 else 12}x[ctk]>=14.2"'


@functools.cache
def _default_is_gpu() -> bool:
    problem = gpu_problem()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if problem and not hidden and driver_cuda_major() is not None:
        warn(
            f"gpustats runs on the CPU although there is an NVIDIA driver: {problem}. {_remedy()} "
            "(or set GPUSTATS_DEVICE=cpu to stay on the CPU).",
            DeviceWarning,
        )
    return not problem


# A miss in os.environ raises and catches an exception, which would be 5% of a small call. The
# dictionary behind it has the same keys, encoded.
_ENCODED_VARIABLE = os.environ.encodekey("GPUSTATS_DEVICE")
_ENCODED_ENVIRONMENT = getattr(os.environ, "_data", {_ENCODED_VARIABLE})


def runs_on_gpu(device: str | None) -> bool:
    """The argument decides, then GPUSTATS_DEVICE, then whether a GPU is usable."""
    source, choice = "device", device
    if device is None:
        source = "GPUSTATS_DEVICE"
        choice = os.environ.get(source) if _ENCODED_VARIABLE in _ENCODED_ENVIRONMENT else None
        if not choice:
            return _default_is_gpu()
    if choice not in ("cuda", "cpu"):
        raise ValueError(f"{source} is {choice!r}; it must be 'cuda' or 'cpu', or left unset.")
    if choice == "cuda" and gpu_problem():
        raise RuntimeError(f"{source} is 'cuda', but {gpu_problem()}. {_remedy()}")
    return choice == "cuda"


def default_device() -> Literal["cuda", "cpu"]:
    """Where a call runs if it names no device. `python -m gpustats` says why.

    Examples
    --------
    >>> default_device() in ("cuda", "cpu")
    True
    """
    return "cuda" if runs_on_gpu(None) else "cpu"


def describe() -> str:
    """The default device, and why it was chosen."""
    name = f"cuda ({current_card().name})" if runs_on_gpu(None) else "cpu"
    if os.environ.get("GPUSTATS_DEVICE"):
        return f"{name}, because GPUSTATS_DEVICE says so"
    if gpu_problem():
        return f"{name}, because {gpu_problem()}. {_remedy()}"
    return f"{name}, because CuPy can use it"
