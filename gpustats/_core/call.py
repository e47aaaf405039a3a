"""One call of a public function: where it runs, what is uploaded, and what is handed back."""

import importlib
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from gpustats._core import pieces
from gpustats._core.arrays import GPU_ARRAY, Array, Shape, blank, to_host, upload
from gpustats._core.batch import Parameters
from gpustats._core.device import Device, cupy, runs_on_gpu
from gpustats._core.pieces import Operand, Piece

_VECTOR_ALIGNMENT = 16  # bytes; kernels may read any array they are given in vectors this wide
_PINNED_FROM = 2**17  # bytes


class Backends:
    """A family's two back ends. Its kernel files are loaded here, if there is a CuPy."""

    def __init__(self, package: str) -> None:
        self.reference: Any = importlib.import_module(f"{package}._reference")
        self.cuda: Any = cupy and importlib.import_module(f"{package}._cuda")


class _Flag:
    """A word of pinned host memory that kernels write to, so that reading it copies nothing."""

    def __init__(self) -> None:
        memory = cupy.cuda.alloc_pinned_memory(4)
        self.word = np.frombuffer(memory, np.int32, 1)
        self.address = self.word.ctypes.data


_thread = threading.local()


def _lowered_flag() -> _Flag:
    if not hasattr(_thread, "flag"):
        _thread.flag = _Flag()
    _thread.flag.word[0] = 0
    return _thread.flag


class Call:
    """The context in which a public function runs its primitives.

    Attributes: `backend` is the family's module of primitives, and `xp` is NumPy or CuPy to match.
    """

    __slots__ = ("_check", "_contexts", "_flag", "_home", "backend", "on_gpu", "xp")

    def __init__(self, backends: Backends, device: Device, check: bool, *data: Array) -> None:
        self.on_gpu = runs_on_gpu(device)
        self.backend = backends.cuda if self.on_gpu else backends.reference
        self.xp = cupy if self.on_gpu else np
        self._check = check
        self._home = None  # the GPU that holds the data
        for array in data:
            if type(array) is GPU_ARRAY:
                index = array.data.device_id
                if self._home is not None and self._home != index:
                    raise ValueError(
                        f"The arrays are on GPUs {self._home} and {index}; move them to one."
                    )
                self._home = index

    def __enter__(self) -> Self:
        self._contexts: tuple[Any, ...] = () if self.on_gpu else (np.errstate(all="ignore"),)
        if self._home is not None and self._home != cupy.cuda.runtime.getDevice():
            self._contexts += (cupy.cuda.Device(self._home),)
        for context in self._contexts:
            context.__enter__()
        self._flag = _lowered_flag() if self._check and self.on_gpu else None
        return self

    def __exit__(self, *exception: object) -> None:
        for context in self._contexts:
            context.__exit__(*exception)

    @property
    def place(self) -> Hashable:
        """The key for what is kept on the back end between calls. Each stream has its own, so that
        none reads an upload that is still under way on another."""
        return self.on_gpu and (cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr)

    @property
    def flag(self) -> int | None:
        """The address at which kernels report a suspicious value."""
        return self._flag.address if self._flag else None

    def put(self, array: Array, dtype: np.dtype | None = None) -> Array:
        """`array` on the back end: contiguous, aligned and of `dtype`."""
        if not self.on_gpu:
            return np.asarray(to_host(array), dtype, order="C")
        if type(array) is not GPU_ARRAY:
            with np.errstate(over="ignore"):
                return cupy.asarray(np.asarray(array, dtype, order="C"))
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
        return to_host(array)[()] if self._home is None else cupy.asarray(array)

    def hand_over_all(self, *arrays: np.ndarray) -> list[Array]:
        """`hand_over` for host arrays in order of falling item size, with only one upload."""
        if self._home is None:
            return [array[()] for array in arrays]
        joined = upload(np.frombuffer(b"".join(array.tobytes() for array in arrays), np.uint8))
        ends = itertools.accumulate(array.nbytes for array in arrays)
        return [
            joined[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
            for array, end in zip(arrays, ends, strict=True)
        ]

    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        """A function that gives `array` on the host, without waiting for work queued after now."""
        if not self.on_gpu or array.size == 0:
            return lambda: to_host(array)
        memory = cupy.cuda.alloc_pinned_memory(array.nbytes)
        host = np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)
        array.get(out=host, blocking=False)
        copied = cupy.cuda.get_current_stream().record()

        def finish() -> np.ndarray:
            copied.synchronize()
            return host

        return finish

    def fetch(self, array: Array) -> np.ndarray:
        """`array` on the host, to be read and let go. A large one comes through pinned memory."""
        return self.start_download(array)() if array.nbytes > _PINNED_FROM else to_host(array)

    def keep(self, source: Operand) -> Operand:
        """`source` for use in many passes: uploaded and cast once, not once a pass."""
        return Operand(self.put(source.values, source.dtype), source.batch_shape)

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

    def spans(self, total: int, scratch_bytes: int) -> Iterator[slice]:
        """Slices of `total` items, as long as the memory allows at `scratch_bytes` an item."""
        return pieces.spans(total, self.capacity(scratch_bytes))

    def capacity(self, scratch_bytes: int) -> int:
        """How many items of that size one piece may have."""
        budget = pieces.GPU_PIECE_BYTES if self.on_gpu else pieces.CPU_PIECE_BYTES
        return min(budget // (scratch_bytes or 1), pieces.MAX_PIECE_MEMBERS)

    def map(
        self,
        primitive: Callable[..., Any],
        batch_shape: Shape,
        operands: Sequence[Operand],
        *options: Any,
        scratch_bytes: int = 0,
    ) -> Any:
        """`primitive(piece, *arrays, *options)` over the pieces of a batch, joined up.

        `scratch_bytes` is the temporary memory that the primitive needs for each member.
        """
        total, flag = math.prod(batch_shape), self.flag
        whole = total <= (
            self.capacity(scratch_bytes) if scratch_bytes else pieces.MAX_PIECE_MEMBERS
        )
        for source in operands:
            if source.batch_shape not in (batch_shape, ()) and math.prod(source.batch_shape) != 1:
                whole = False  # Partly broadcast: each piece gathers a copy.
                scratch_bytes += pieces.member_bytes(source.values) + 32
        if whole:
            arrays = [
                s.values if s.dtype is None else self.put(s.values, s.dtype) for s in operands
            ]
            return primitive(Piece(0, total, flag), *arrays, *options)
        results = []
        for span in self.spans(total, scratch_bytes):
            arrays = [self.members(source, batch_shape, span) for source in operands]
            piece = Piece(span.start, span.stop - span.start, flag)
            results.append(primitive(piece, *arrays, *options))
        return pieces.concatenate(results)

    def members(self, source: Operand, batch_shape: Shape, span: slice) -> Any:
        """What the members in `span` get of `source`, on the back end."""
        values = pieces.members(source, batch_shape, span)
        return pieces.apply(lambda array: self.put(array, source.dtype), values)

    def needs_a_look(self) -> bool:
        """Whether the inputs and results are to be examined; waits for the kernels to finish.

        Kernels only flag that something was odd. Finding out what is left to the public function,
        so both back ends raise the same error.
        """
        if self._flag is None:
            return self._check
        cupy.cuda.get_current_stream().synchronize()
        return bool(self._flag.word[0])
