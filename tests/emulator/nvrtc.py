"""Compiling kernels with the real NVRTC 12 and 13, which needs neither a GPU nor a driver."""

import ctypes
import functools
import importlib.metadata
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

from tests.emulator.build import cache_path

PACKAGES = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
ARCHITECTURES = ("sm_75", "sm_90")


def obstacle():
    """Why the NVRTC layer cannot run here, or None."""
    try:
        for package in PACKAGES.values():
            importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError as error:
        return f"{error.name} is not installed"
    return None


@functools.cache
def _library(major):
    files = importlib.metadata.files(PACKAGES[major])
    for pattern in (rf"libnvrtc-builtins\.so\.{major}\.\d+", rf"libnvrtc\.so\.{major}"):
        library = ctypes.CDLL(next(str(f.locate()) for f in files if re.fullmatch(pattern, f.name)))
    return library


def _run(major, code, name, options):
    nvrtc, program, size = _library(major), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), b"kernel.cu", 0, None, None)
    nvrtc.nvrtcAddNameExpression(program, name.encode())
    array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), array)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(f"NVRTC {major} cannot compile {name}:\n{log.value.decode()[:4000]}")
    return log.value.decode()


def resources(code, name, options, major, architecture):
    """The registers, and the bytes of spills, that the compiler reports for a kernel."""
    options = (*options, f"-arch={architecture}", "-ftz=true", "--ptxas-options=-v")
    version = importlib.metadata.version(PACKAGES[major])
    path = cache_path(code, name, options, version, suffix=".json")
    if not path.exists():
        log = _run(major, code, name, options)
        report = {
            "name": name,
            "compiler": f"{major} {architecture}",
            "registers": max(map(int, re.findall(r"Used (\d+) registers", log))),
            "spilled": max(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        }
        written = path.with_suffix(f".{os.getpid()}")
        written.write_text(json.dumps(report))
        written.replace(path)
    return json.loads(path.read_text())


def most_registers(code, name, options):
    """Compile with each version for each architecture, raising if any of them fails."""
    targets = [(major, architecture) for major in PACKAGES for architecture in ARCHITECTURES]
    with ThreadPoolExecutor(2) as pool:
        reports = pool.map(lambda target: resources(code, name, options, *target), targets)
        return max(report["registers"] for report in reports)
