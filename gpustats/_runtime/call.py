"""One call of a public function: where it runs, what is uploaded, and what is handed back."""

import copy
import importlib
import itertools
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np

from gpustats._runtime import memory, pieces, transfers
from gpustats._runtime.arrays import GPU_ARRAY, Array, Shape, blank, to_host, upload
from gpustats._runtime.batch import Parameters
from gpustats._runtime.detection import runs_on_gpu
from gpustats._runtime.device import Device, cupy
from gpustats._runtime.launch import Flag
from gpustats._runtime.pieces import Operand

_VECTOR_ALIGNMENT = 16  # bytes; kernels may read any array they are given in vectors this wide
_PINNED_FROM, _PINNED_UP_TO = 2**17, 2**28  # bytes
_WORTH_PINNING = 3  # passes


_Backend = TypeVar("_Backend")
_Other = TypeVar("_Other")
_Item = TypeVar("_Item")


class Backends(Generic[_Backend]):
    """A family's two back ends, which both have the primitives of its Protocol.

    The GPU's is the module `_cuda` beside the reference. Its kernel files are loaded here, if there
    is a CuPy.
    """

    def __init__(self, reference: _Backend) -> None:
        package = cast(ModuleType, reference).__name__.rpartition(".")[0]
        self.reference = reference
        self.cuda = cast(_Backend, cupy and importlib.import_module(f"{package}._cuda"))

    def of(self, call: "Call") -> _Backend:
        return self.cuda if call.on_gpu else self.reference


_thread = threading.local()


def _lowered_flag() -> Flag:
    if not hasattr(_thread, "flag"):
        _thread.flag = Flag()
    flag = _thread.flag
    flag.word[0] = flag.word[1] = 0
    return flag


_shortages: list[weakref.ref] = []  # CuPy's errors, since the last call began


def _release_failed_calls() -> None:
    """A call cannot clear its own frame, so the next one does that."""
    for reference in _shortages.copy():
        if (error := reference()) is not None:
            traceback.clear_frames(error.__traceback__)
    _shortages.clear()


def _explain(error: MemoryError, trace: Any, streams: bool) -> None:
    """Frees the failed work, whose traceback a notebook keeps, and says what it needs."""
    pool = cupy.get_default_memory_pool()
    held = pool.used_bytes()
    traceback.clear_frames(trace)
    if isinstance(error, cupy.cuda.memory.OutOfMemoryError):
        _shortages.append(weakref.ref(error))
        needed = held - pool.used_bytes() + getattr(error, "_size", 0)
        memory.forget_plans()
        remedy = "Delete some CuPy arrays, or pass NumPy arrays, which are sent in slices."
        if streams:
            remedy = (
                "The data goes through the card in slices, but the models and the work on one "
                "member must fit. Free some of its memory, split the batch, or pass device='cpu'."
            )
        raise MemoryError(
            f"This call needs at least {needed / 2**20:,.0f} MiB on the GPU, which has "
            f"{memory.free_bytes() / 2**20:,.0f} MiB free. {remedy}"
        ) from error


class Call(Generic[_Backend]):
    """The context in which a public function runs its primitives.

    Attributes: `backend` is the family's module of primitives, and `xp` is NumPy or CuPy to match.
    `streams` is whether the data goes from the host through a GPU, and the results back. `flag` is
    the address at which kernels report a suspicious value, if the call `checks`.
    """

    __slots__ = (
        "_contexts",
        "_flag",
        "_home",
        "_reads",
        "_uploads",
        "backend",
        "checks",
        "flag",
        "on_gpu",
        "streams",
        "xp",
    )

    def __init__(
        self, backends: Backends[_Backend], device: Device, check: bool, *data: Array
    ) -> None:
        self.checks, self._reads = check, 0
        self._home = None  # the GPU that holds the data
        for array in data:
            if type(array) is GPU_ARRAY:
                index = array.data.device_id
                if self._home is not None and self._home != index:
                    raise ValueError(
                        f"The arrays are on GPUs {self._home} and {index}; move them to one."
                    )
                self._home = index
        self.on_gpu = runs_on_gpu(device, self._home)
        self.backend: _Backend = backends.cuda if self.on_gpu else backends.reference
        self.xp = cupy if self.on_gpu else np
        self.streams = self.on_gpu and self._home is None

    def __enter__(self) -> Self:
        if _shortages:
            _release_failed_calls()
        self._uploads: weakref.WeakSet | None = None
        self._contexts: tuple[Any, ...] = () if self.on_gpu else (np.errstate(all="ignore"),)
        if self._home is not None and self._home != cupy.cuda.runtime.getDevice():
            self._contexts += (cupy.cuda.Device(self._home),)
        for context in self._contexts:
            context.__enter__()
        if self.on_gpu:
            memory.begin_call()
        self._flag = _lowered_flag() if self.checks and self.on_gpu else None
        self.flag = self._flag.address if self._flag else None
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        try:
            for uploads in list(self._uploads) if self._uploads else ():
                uploads.close()
            if self.on_gpu and isinstance(error, MemoryError):
                _explain(error, trace, self.streams)
        finally:
            for context in self._contexts:
                context.__exit__(kind, error, trace)

    def using(self, backends: Backends[_Other]) -> "Call[_Other]":
        """This call, for the primitives of a layer below. Their kernels raise no flag."""
        other: Any = copy.copy(self)
        other.backend, other.flag = backends.of(self), None
        return other

    @property
    def place(self) -> Hashable:
        """The key for what is kept on the back end between calls. Each stream has its own, so that
        none reads an upload that is still under way on another."""
        return self.on_gpu and (cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr)

    @property
    def result_xp(self) -> Any:
        """NumPy or CuPy, whichever the user will get."""
        return np if self._home is None else self.xp

    def put(self, array: Array, dtype: np.dtype | None = None) -> Array:
        """`array` on the back end: contiguous, aligned and of `dtype`."""
        if not self.on_gpu:
            return np.asarray(to_host(array), dtype, order="C")
        if type(array) is not GPU_ARRAY:
            return transfers.upload(array, dtype)
        array = cupy.ascontiguousarray(array, dtype)
        return array.copy() if array.data.ptr % _VECTOR_ALIGNMENT else array

    def send(self, array: np.ndarray) -> Array:
        """`put` for an array that we made, which is quicker."""
        return upload(array) if self.on_gpu else np.asarray(array, order="C")

    def blank(self, shape: Shape) -> Array:
        """An array of NaN on the back end."""
        return blank(shape) if self.on_gpu else np.full(shape, np.nan)

    def give(self, array: Array, batch_shape: Shape) -> Array:
        """A result with its batch axes restored, as CuPy if the data was on a GPU."""
        if len(batch_shape) != 1:
            array = array.reshape(batch_shape + array.shape[1:])
        return self.give_as_it_is(array)

    def give_as_it_is(self, array: Array) -> Array:
        """`give` for a result that has its shape already."""
        return array if self.on_gpu and self._home is not None else self.hand_over(array)

    def give_all(self, arrays: Sequence[Array | None], batch_shape: Shape) -> Sequence[Any]:
        """`give` for each that is not None."""
        if len(batch_shape) == 1 and self.on_gpu and self._home is not None:
            return arrays
        return [None if array is None else self.give(array, batch_shape) for array in arrays]

    def hand_over(self, array: Array) -> Array:
        """A finished result from anywhere, as CuPy if the data was on a GPU."""
        if self._home is None:
            return transfers.download(array)[()]
        return array if type(array) is GPU_ARRAY else cupy.asarray(array)

    def hand_over_all(self, *arrays: np.ndarray) -> list[Array]:
        """`hand_over` for host arrays in order of falling item size, with only one upload."""
        if self._home is None:
            return [array[()] for array in arrays]
        if len(arrays) == 1:
            return [upload(arrays[0])]
        joined = upload(np.frombuffer(b"".join([array.tobytes() for array in arrays]), np.uint8))
        starts = itertools.accumulate([array.nbytes for array in arrays], initial=0)
        return [
            cupy.ndarray(array.shape, array.dtype, joined.data + start if array.size else None)
            for array, start in zip(arrays, starts, strict=False)
        ]

    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        """A function that gives `array` on the host, without waiting for work queued after now."""
        if not self.on_gpu or array.size == 0:
            return lambda: to_host(array)
        pinned = cupy.cuda.alloc_pinned_memory(array.nbytes)
        host = np.frombuffer(pinned, array.dtype, array.size).reshape(array.shape)
        array.get(out=host, blocking=False)
        copied = cupy.cuda.get_current_stream().record()

        def finish() -> np.ndarray:
            copied.synchronize()
            return host

        return finish

    def fetch(self, array: Array) -> np.ndarray:
        """`array` on the host, to be read and let go. A large one comes through pinned memory."""
        if type(array) is GPU_ARRAY and _PINNED_FROM < array.nbytes <= _PINNED_UP_TO:
            return self.start_download(array)()
        return transfers.download(array)

    def derive(self, model: Parameters, build: Callable[..., Any], *options: Any) -> Operand:
        """`build(model, *options)`, a named tuple of arrays with the model's batch axes.

        The model keeps the back end's copy.
        """
        key = build, options, self.place
        return model._derived.get(key) or model._remember(
            key, self.tables(model._derive(build, *options), model.batch_shape)
        )

    def tables(self, values: Any, batch_shape: Shape) -> Operand:
        """A named tuple of host arrays that start with `batch_shape`, moved to the back end."""

        def move(array: np.ndarray) -> Array:
            return self.put(pieces.operand(array, array.ndim - len(batch_shape)).values)

        return Operand(pieces.apply(move, values), batch_shape)

    def closing(self, results: Iterator[_Item]) -> Iterator[_Item]:
        """A generator that is closed when the call ends, if it has not been let go before."""
        self._uploads = self._uploads or weakref.WeakSet()
        self._uploads.add(results)
        return results

    def will_read(self, array: Array, dtype: np.dtype) -> None:
        """Hears of each pass that streams `array`. Once they repeat, it is pinned for this call."""
        self._reads += 1
        streamed = self.on_gpu and type(array) is np.ndarray and array.dtype == dtype
        if streamed and self._reads == _WORTH_PINNING:
            lock = transfers.locked(array)
            lock.__enter__()
            self._contexts = (lock, *self._contexts)

    def raise_flag(self) -> None:
        """As a kernel does."""
        if self._flag is not None:
            self._flag.word[0] = 1

    def is_hinted(self) -> bool:
        """Whether a kernel raised the word after the flag, which is for doubts that need no search
        of all the data. Ask after `needs_a_look`, which waits for the kernels."""
        assert self._flag is not None
        return bool(self._flag.word[1])

    def needs_a_look(self) -> bool:
        """Whether the inputs and results are to be examined; waits for the kernels to finish.

        Kernels only flag that something was odd. Finding out what is left to the public function,
        so both back ends raise the same error.
        """
        if self._flag is None:
            return self.checks
        cupy.cuda.get_current_stream().synchronize()
        return bool(self._flag.word[0])
