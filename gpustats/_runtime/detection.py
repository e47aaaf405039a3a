"""Whether a GPU is usable, what to install if it is not, and where a call runs."""

import ctypes
import functools
import importlib.metadata
import os
import sys
from typing import Literal, NamedTuple

from gpustats._runtime import device
from gpustats._runtime.device import cupy, current_card
from gpustats._runtime.errors import DeviceWarning, warn
from gpustats._runtime.launch import Flag, KernelFile, wait

_PROBE = cupy and KernelFile("common/probe.cu")
_CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR

_usable: set[int] = set()  # the GPUs on which a kernel has run


class Driver(NamedTuple):
    cuda: int  # the newest major version of CUDA that it runs
    capabilities: list[tuple[int, ...]]  # of the visible cards


def find_driver() -> Driver | None:
    """It asks the NVIDIA driver itself, since CuPy may be missing."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()  # It stays 0 if the call fails.
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    library.cuInit(0)
    cards = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    capabilities = [
        tuple(ask("cuDeviceGetAttribute", attribute, card) for attribute in _CAPABILITY_ATTRIBUTES)
        for card in cards
    ]
    version = ask("cuDriverGetVersion")
    return Driver(version // 1000, capabilities) if version else None


def remedy(driver: Driver | None) -> str:
    """The build of CuPy that suits the driver and every card, and how to get it."""
    if driver is None:
        return "No NVIDIA driver was found."
    if driver.cuda < 12:
        return f"The NVIDIA driver runs CUDA {driver.cuda}; update it to one for CUDA 12."
    if not driver.capabilities:
        return "The NVIDIA driver sees no card either."
    cards = [capability for capability in driver.capabilities if capability >= (5, 0)]
    if not cards:
        return "CUDA 12 and 13 cannot compile for a card below compute capability 5.0."
    # CUDA 13 compiles for nothing older than a T4, and CUDA 12.7 for nothing newer than an H100.
    build = "cupy-cuda13x" if driver.cuda >= 13 and min(cards) >= (7, 5) else "cupy-cuda12x"
    command = f'pip install "{build}[ctk]>=14.2"'
    if build == "cupy-cuda12x" and max(cards) >= (10, 0):
        command += ' "nvidia-cuda-nvrtc-cu12>=12.8"'
    if others := set(importlib.metadata.packages_distributions().get("cupy", ())) - {build}:
        command = f"pip uninstall {' '.join(sorted(others))}; {command}"
    return f"The CuPy for this machine comes from: {command}"


@functools.cache
def _absence() -> str:
    """Why there is no GPU to try; empty if there is one."""
    if cupy is None:
        return device.import_problem
    try:
        return "" if cupy.cuda.runtime.getDeviceCount() else "CuPy sees no GPU"
    except Exception as error:  # A broken installation can raise anything.
        return f"CuPy sees no GPU ({error})"


def gpu_problem(index: int | None = None) -> str:
    """Why that GPU, or else the current one, cannot be used; empty if a kernel runs on it."""
    if absence := _absence():
        return absence
    index = cupy.cuda.runtime.getDevice() if index is None else index
    if index in _usable:
        return ""
    try:
        with cupy.cuda.Device(index):
            flag = Flag()
            _PROBE("probe")(1, 32, flag.address)
            wait()
    except Exception as error:
        return f"CuPy cannot compile and run a kernel on GPU {index} ({str(error).strip()})"
    if not flag.word[0]:
        return f"a kernel on GPU {index} wrote nothing"
    _usable.add(index)
    return ""


@functools.cache
def _default_is_gpu(index: int | None) -> bool:
    problem = gpu_problem(index)
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if problem and not hidden and (driver := find_driver()):
        warn(
            f"gpustats runs on the CPU although there is an NVIDIA driver: {problem}. "
            f"{remedy(driver)} (or set GPUSTATS_DEVICE=cpu to stay on the CPU).",
            DeviceWarning,
        )
    return not problem


# A miss in os.environ raises and catches an exception, which would be 5% of a small call. The
# dictionary behind it has the same keys, encoded.
_ENCODED_VARIABLE = os.environ.encodekey("GPUSTATS_DEVICE")
_ENCODED_ENVIRONMENT = getattr(os.environ, "_data", {_ENCODED_VARIABLE})


def runs_on_gpu(choice: str | None, index: int | None = None) -> bool:
    """The `device` argument decides, then GPUSTATS_DEVICE, then whether the GPU is usable.

    `index` is the GPU that holds the data, if any does.
    """
    source = "device"
    if choice is None:
        source = "GPUSTATS_DEVICE"
        choice = os.environ.get(source) if _ENCODED_VARIABLE in _ENCODED_ENVIRONMENT else None
        if not choice:
            if index is None and not _absence():
                index = cupy.cuda.runtime.getDevice()
            return index in _usable or _default_is_gpu(index)
    if choice not in ("cuda", "cpu"):
        raise ValueError(f"{source} is {choice!r}; it must be 'cuda' or 'cpu', or left unset.")
    if choice == "cuda" and (problem := gpu_problem(index)):
        raise RuntimeError(f"{source} is 'cuda', but {problem}. {remedy(find_driver())}")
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
    if problem := gpu_problem():
        return f"{name}, because {problem}. {remedy(find_driver())}"
    return f"{name}, because a kernel compiles and runs on it"
