"""Compiling CUDA source with g++, with the results cached by content."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache" / "kernels"

_LIBRARY = ("-std=c++17", "-shared", "-fPIC", f"-I{HERE}", "-xc++", "-")
_KERNEL = (
    *("-O1", "-w", "-nostdinc", "-fno-strict-aliasing", "-fno-math-errno", "-fno-exceptions"),
    *("-fvisibility=hidden", "-fno-gnu-unique", "-fsanitize=alignment,bounds"),
    *(
        "-nodefaultlibs",
        "-lm",
        "-lc",
        "-lgcc",
    ),  # The runtime stands in for the sanitizer's library.
)
_DYNAMIC_SHARED = re.compile(r"extern __shared__ .*unsigned char (\w+)\[\];")
# A kernel's head, up to the brace that opens its body.
_KERNEL_HEAD = re.compile(
    r"__global__ void\s+(?:__launch_bounds__\((.*?)\)\s+)?(\w+)\([^{]*\{", re.S
)
# A thread has at most 255 registers of a block's 65,536, so no compiler can make this many fail.
_UNBOUNDED_THREADS = 256


def kernel_names(code):
    return [name for _, name in _KERNEL_HEAD.findall(code)]


def obstacle():
    """Why kernels cannot be emulated here, or None."""
    if sys.platform != "linux":
        return "the emulator needs Linux"
    return None if shutil.which("g++") else "the emulator needs g++"


def _cache_path(*contents, suffix):
    CACHE.mkdir(parents=True, exist_ok=True)
    return CACHE / (hashlib.sha256(repr(contents).encode()).hexdigest()[:32] + suffix)


@functools.cache
def _toolchain():
    version = subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout
    return version, [(HERE / name).read_bytes() for name in ("cuda.h", "runtime.h")]


def _compile(source, flags):
    library = _cache_path(source, flags, _toolchain(), suffix=".so")
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            built = Path(folder) / "built.so"
            command = ["g++", *_LIBRARY, *flags, "-o", built]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"g++ failed:\n{done.stderr[:4000]}")
            os.replace(built, library)
    return str(library)


@functools.cache
def runtime():
    library = ctypes.CDLL(
        _compile((HERE / "runtime.cpp").read_text(), ("-O2",)), ctypes.RTLD_GLOBAL
    )
    library.launch.restype = ctypes.c_char_p
    library.static_shared_bytes.restype = ctypes.c_size_t
    return library


def kernel_library(code, name):
    runtime()
    code = _DYNAMIC_SHARED.sub(r"unsigned char* \1 = emulator::dynamic_shared;", code)
    code = _KERNEL_HEAD.sub(
        lambda head: f"{head[0]} emulator::require_bounds({head[1] or _UNBOUNDED_THREADS});", code
    )
    return ctypes.CDLL(_compile(f'#include "cuda.h"\n{code}\nEMULATOR_ENTRY({name})\n', _KERNEL))
