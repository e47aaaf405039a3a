"""Turning what users pass into NumPy or CuPy arrays, and settling the precision."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import frames
from gpustats._runtime.device import cupy

Array = Any  # NumPy's or CuPy's
ArrayLike = Any
Shape = tuple[int, ...]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

GPU_ARRAY = cupy.ndarray if cupy else None  # `as_array` leaves no subclass of it
_DLPACK_CUDA = 2


def is_on_gpu(array: object) -> bool:
    return type(array) is GPU_ARRAY


def namespace(array: Array) -> Any:
    """The module, NumPy or CuPy, that works on `array`."""
    return cupy if is_on_gpu(array) else np


def to_host(array: Array) -> np.ndarray:
    return array.get() if is_on_gpu(array) else array


def blank(shape: Shape) -> Array:
    """A float64 array on the GPU with all bits set, which is NaN. No kernel is needed."""
    array = cupy.ndarray(shape, FLOAT64)
    array.data.memset_async(0xFF, array.nbytes)
    return array


def upload(array: np.ndarray) -> Array:
    """For an array of our own, in ordinary memory, this takes a fifth of `cupy.asarray`'s time."""
    array = np.asarray(array, order="C")
    copy = cupy.ndarray(array.shape, array.dtype)
    copy.data.copy_from_host_async(array.ctypes.data, array.nbytes)
    return copy


def duplicate(array: Array) -> Array:
    """A copy of a contiguous array, wherever it is."""
    if not is_on_gpu(array):
        return array.copy()
    copy = cupy.ndarray(array.shape, array.dtype)
    copy.data.copy_from_device_async(array.data, array.nbytes)
    return copy


def as_array(value: ArrayLike, name: str) -> Array:
    """A real-valued array, left where it is and not copied if that can be helped."""
    if type(value) is not GPU_ARRAY and type(value) is not np.ndarray:
        value = _convert(value, name)
    if value.dtype.kind in "fiub":
        return value
    if (numbers := frames.as_numbers(value)) is not None:
        return numbers
    raise TypeError(
        f"{name} has dtype {value.dtype}; pass a dense array of real numbers. "
        "Encode text and dates as numbers first."
    )


def _convert(value: ArrayLike, name: str) -> Array:
    if value is None:
        raise TypeError(f"{name} is None; pass an array of real numbers.")
    if GPU_ARRAY and isinstance(value, GPU_ARRAY):
        return value.view(type=GPU_ARRAY)
    if isinstance(value, np.ma.MaskedArray):
        data = as_array(value.data, name)
        return np.where(value.mask, np.nan, data) if value.mask.any() else data
    if _has_cuda_dlpack(value):
        return _cupy_for(name).from_dlpack(value)
    if hasattr(value, "__cuda_array_interface__"):
        return _cupy_for(name).asarray(value)
    if (array := frames.as_numpy(value, name)) is not None:
        return array
    if hasattr(value, "__dask_graph__"):  # NumPy would drop the masks of its chunks.
        return as_array(value.compute(), name)
    if isinstance(value, list | tuple):
        value = _unmasked(frames.in_order(value, None, name), name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a rectangular array. For sequences of different lengths, "
            "see gpustats.pack."
        ) from error


def _unmasked(items: list[Any] | tuple[Any, ...], name: str) -> Any:
    """Nested lists, with the masked arrays and the frames in them as arrays."""
    if {*map(type, items)} <= {int, float, bool, np.ndarray}:
        return items

    def plain(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return _unmasked(item, name)
        is_special = isinstance(item, np.ma.MaskedArray) or frames.opened(item) is not None
        return _convert(item, name) if is_special else item

    return [plain(item) for item in items]


def offers_gpu_memory(value: object) -> bool:
    """Whether it is a GPU array of any library, by the protocols that they share."""
    return is_on_gpu(value) or _has_cuda_dlpack(value) or hasattr(value, "__cuda_array_interface__")


def _has_cuda_dlpack(value: Any) -> bool:
    try:
        return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA
    except TypeError:  # Arrow, up to version 25, names no device for text, dates or gaps.
        return False


def _cupy_for(name: str) -> Any:
    if cupy is None:
        raise TypeError(f"{name} is on a GPU, which needs CuPy. Install it, or pass a host array.")
    return cupy


def as_parameter(value: ArrayLike, name: str) -> np.ndarray:
    """A float64 copy on the host."""
    return np.array(to_host(as_array(value, name)), dtype=FLOAT64, order="C")


def as_rows(value: ArrayLike, name: str) -> Array:
    """An array of shape (..., N, D), where a single axis means D = 1."""
    array = as_array(value, name)
    if array.ndim == 0 or (array.ndim > 1 and array.shape[-1] == 0):
        raise ValueError(
            f"{name} has shape {array.shape}; pass (..., rows, columns) with at least one "
            "column, or (rows,)."
        )
    return array[:, None] if array.ndim == 1 else array


def working_dtype(dtype: DTypeLike | None, *data: Array) -> np.dtype:
    """`dtype` if given; else float32 if all the data is float32 or float16; else float64."""
    if dtype is None:
        for array in data:
            if array.dtype.char not in "fe":
                return FLOAT64
        return FLOAT32
    chosen = np.dtype(dtype)
    if chosen not in (FLOAT32, FLOAT64):
        raise ValueError(f"dtype is {chosen}; it must be float32, float64 or None.")
    return chosen
