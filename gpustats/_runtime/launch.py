"""Loading, specialising and launching the CUDA kernels of kernels/."""

import contextlib
import functools
import itertools
import math
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import kernel_cache, memory, records
from gpustats._runtime.arrays import Array, Shape
from gpustats._runtime.device import cupy, current_card

WARP_SIZE = 32

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed; beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

# CuPy adds options of its own, and NVRTC 12.0 to 12.8 refuse one that is given twice.
_OPTIONS = ("-std=c++17",)
_INCLUDE = re.compile(r'#include "([^"]+)"')
_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}


def read_source(path: str, seen: set[str]) -> str:
    """A kernel file with its headers pasted in, since CuPy's disk cache does not see includes."""
    seen.add(path)
    lines = [f'#line 1 "{path}"']
    for number, line in enumerate((KERNELS / path).read_text("utf-8").splitlines(), 1):
        include = _INCLUDE.match(line)
        if include and ":" in include[1]:
            lines.append(records.declaration(include[1]))
        elif include and include[1] not in seen:
            lines += [read_source(include[1], seen), f'#line {number + 1} "{path}"']
        else:
            lines.append("" if include or line == "#pragma once" else line)
    return "\n".join(lines) + "\n"


def instance(template: str, *arguments: Any) -> str:
    """The C++ name of a template's instance. Arguments are dtypes, bools, ints or names."""
    spelled = [
        _C_TYPES[a.name] if isinstance(a, np.dtype) else str(a).lower() if type(a) is bool else a
        for a in arguments
    ]
    return f"{template}<{', '.join(map(str, spelled))}>" if arguments else template


class Kernel:
    """One kernel on one GPU. It compiles on a thread of its own, so asking for several kernels
    before using any compiles them side by side.

    CuPy checks no arguments: an int goes as `long long`, a float as `double`, None as a null
    pointer, and an array as its address whatever its strides.
    """

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load, self._loaded, self._shared_allowed = load, None, 0
        device = cupy.cuda.runtime.getDevice()
        self._loader = threading.Thread(target=self._load_ahead, args=(device,))
        self._loader.start()

    def _load_ahead(self, device: int) -> None:
        with contextlib.suppress(Exception):  # The first use tries again, and raises.
            cupy.cuda.runtime.setDevice(device)
            self._loaded = self._compile()

    def _compile(self) -> Any:
        memory.make_way()
        try:
            return self._load()
        except OSError:  # The disk has filled up.
            kernel_cache.turn_off()
            return self._load()

    @functools.cached_property
    def _function(self) -> Any:
        self._loader.join()
        return self._loaded or self._compile()

    def __call__(self, blocks: int, threads: int, *arguments: Any, shared_bytes: int = 0) -> None:
        if blocks == 0:  # CuPy would run one.
            return
        if shared_bytes > self._shared_allowed:
            most = current_card().shared_bytes - self._static_bytes
            self._function.max_dynamic_shared_size_bytes = self._shared_allowed = most
        self._function((blocks,), (threads,), arguments, shared_mem=shared_bytes)

    @functools.cached_property
    def _registers(self) -> int:
        return self._function.num_regs

    @functools.cached_property
    def _static_bytes(self) -> int:
        return self._function.shared_size_bytes

    def resident_blocks(self, threads: int, shared_bytes: int = 0) -> int:
        """About how many blocks the whole card runs at once."""
        # A multiprocessor has four files of 16,384 registers, dealt out 256 at a time.
        card = current_card()
        warps = min(4 * (16384 // round_up(self._registers * WARP_SIZE, 256)), card.warps, 48)
        room = card.shared_bytes // (self._static_bytes + shared_bytes + 1024)
        return card.multiprocessors * max(min(warps // ceil_div(threads, WARP_SIZE), room, 32), 1)


class KernelFile:
    """A .cu file, with any headers that define its template arguments.

    It is loaded at import; each kernel is compiled when first asked for.
    """

    def __init__(self, *paths: str) -> None:
        seen: set[str] = set()
        self._load("".join(read_source(path, seen) for path in paths if path not in seen))

    def _load(self, code: str) -> None:
        self._module = cupy.RawModule(code=code, options=_OPTIONS)
        self._kernels: dict[Any, Kernel] = {}

    def followed_by(self, generated: str) -> "KernelFile":
        """The file with a compiled model's code after it. Equal code shares its kernels."""
        return _extended(self, generated)

    def __call__(self, template: str, *arguments: Any) -> Kernel:
        key = (cupy.cuda.runtime.getDevice(), template, arguments)
        kernel = self._kernels.get(key)
        if kernel is None:
            # A RawModule's instances are fixed when it is made, so each gets a module of its own.
            name = instance(template, *arguments)
            module = cupy.RawModule(
                code=self._module.code, options=self._module.options, name_expressions=[name]
            )
            kernel = self._kernels[key] = Kernel(functools.partial(module.get_function, name))
        return kernel


@functools.lru_cache(maxsize=512)
def _extended(file: KernelFile, generated: str) -> KernelFile:
    extended = object.__new__(KernelFile)
    extended._load(f'{file._module.code}#line 1 "generated"\n{generated}')
    return extended


class Flag:
    """Two words of pinned host memory that kernels write to, so that reading copies nothing."""

    def __init__(self) -> None:
        words = np.frombuffer(cupy.cuda.alloc_pinned_memory(8), np.int32, 2)
        self.word, self.address = words.data, words.ctypes.data
        self.word[0] = 0


class Workspace(NamedTuple):
    """Scratch memory for each block: shared if it fits, else global. See common/workspace.cuh."""

    buffer: Array | None
    block_bytes: int

    @classmethod
    def allocate(cls, blocks: int, block_bytes: int) -> "Workspace":
        block_bytes = round_up(block_bytes, 32)
        spills = block_bytes > current_card().shared_budget
        return cls(cupy.empty(blocks * block_bytes, np.uint8) if spills else None, block_bytes)

    @staticmethod
    def global_bytes(block_bytes: int) -> int:
        """The global memory that one block's workspace takes."""
        block_bytes = round_up(block_bytes, 32)
        return block_bytes if block_bytes > current_card().shared_budget else 0

    @property
    def on_chip(self) -> bool:
        return self.buffer is None

    @property
    def shared_bytes(self) -> int:
        return self.block_bytes if self.buffer is None else 0


class Allocations:
    """Arrays whose memory is reserved before a launch, and whose objects are made while it runs.

    The arrays of a group, each a (shape, dtype), share one allocation that lives as long as any of
    them. A group that is not `wanted` gives None for each.
    """

    def __init__(
        self, groups: Sequence[Sequence[tuple[Shape, np.dtype]]], wanted: Sequence[bool]
    ) -> None:
        self._absent: list[Any] = []
        self._arrays: list[tuple[int, Shape, np.dtype]] = []
        self._groups = []
        for group, is_wanted in zip(groups, wanted, strict=True):
            first = len(self._absent)
            self._absent += [None] * len(group)
            if is_wanted:
                sizes = (round_up(math.prod(s) * dtype.itemsize or 1, 256) for s, dtype in group)
                *offsets, size = itertools.accumulate(sizes)
                self._groups.append((first, size, list(enumerate(offsets, first + 1))))
                self._arrays += [(i, *array) for i, array in enumerate(group, first)]

    def reserve(self) -> list[Any]:
        """A pointer for each array, which kernels take as they would the array."""
        pointers = self._absent.copy()
        for first, size, others in self._groups:
            block = pointers[first] = cupy.cuda.alloc(size)
            for i, offset in others:
                pointers[i] = block + offset
        return pointers

    def arrays(self, pointers: list[Any]) -> list[Array | None]:
        arrays = self._absent.copy()
        for i, shape, dtype in self._arrays:
            arrays[i] = cupy.ndarray(shape, dtype, pointers[i])
        return arrays


def splits_for(resident: int, tasks: int, most: int) -> int:
    """Into how many blocks, up to `most`, to split each task so that whole waves fill the card."""
    for waves in range(1, 8):
        splits = waves * resident // max(tasks, 1)
        if splits * tasks >= 0.9 * waves * resident:
            break
    return max(min(splits, most), 1)


def wait() -> None:
    """Ctrl-C cannot end a wait for the GPU, so a long job waits now and then, not once for all."""
    cupy.cuda.get_current_stream().synchronize()


def step(array: Array) -> int:
    """The members from one member's part of `array` to the next: 0 if they share it, else 1."""
    return 0 if len(array) == 1 else 1


def with_step(array: Array | None) -> tuple[Array | None, int]:
    """The two kernel arguments for an array that may be absent."""
    return array, 0 if array is None else step(array)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
