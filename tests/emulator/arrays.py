"""A strict stand-in for CuPy's arrays, and for the few array functions that the package calls."""

import ctypes
import operator
import weakref

import numpy as np

_RED_ZONE = 512  # poisoned bytes either side of an allocation
_POISON = 0xFF  # NaN as a float, -1 as an integer


class OutOfMemoryError(MemoryError):
    def __init__(self, size):
        self._size = size


class _Pool:
    def __init__(self):
        self._limit, self._sizes = 0, {}

    def allocate(self, size):
        if self._limit and self.used_bytes() + size > self._limit:
            raise OutOfMemoryError(size)
        raw = np.full(size + 3 * _RED_ZONE, _POISON, np.uint8)
        self._sizes[id(raw)] = size
        weakref.finalize(raw, self._sizes.pop, id(raw))
        return raw

    def used_bytes(self):
        return sum(self._sizes.copy().values())

    total_bytes = used_bytes

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass

    def get_limit(self):
        return self._limit

    def set_limit(self, size):
        self._limit = size


pool = _Pool()


class MemoryPointer:
    device_id = 0

    def __init__(self, array):
        self.ptr, self._values, self._array = array._values.ctypes.data, array._values, array

    def __add__(self, offset):
        return _Within(self._array, offset)

    def _checked(self, size):
        assert self._values.flags.c_contiguous and size == self._values.nbytes
        return self.ptr

    def memset_async(self, value, size):
        ctypes.memset(self._checked(size), value, size)

    def copy_from_host_async(self, address, size):
        ctypes.memmove(self._checked(size), address, size)

    def copy_from_device_async(self, source, size):
        ctypes.memmove(self._checked(size), source._checked(size), size)


class _Within:
    """A pointer into the bytes of an array, at which to make another."""

    def __init__(self, whole, offset):
        self.whole, self.offset = whole, offset

    def values(self, shape, dtype, size):
        assert self.offset % dtype.itemsize == 0, "a misaligned array"
        return self.whole._values[self.offset : self.offset + size].view(dtype).reshape(shape)


class Reserved:
    """A pointer from cupy.cuda.alloc. The array that is made at it must fit what kernels wrote."""

    def __init__(self, size, whole=None, offset=0):
        self.whole = ndarray(size, np.uint8) if whole is None else whole
        self.offset, self.dtype = offset, None

    def __add__(self, offset):
        return Reserved(None, self.whole, self.offset + offset)

    def values(self, shape, dtype, size):
        assert self.dtype is None or self.dtype == dtype, f"a kernel took this for {self.dtype}"
        rest = self.whole._values[self.offset :]
        assert (rest[size : size + -size % 256] == _POISON).all(), "a write beyond an array"
        return rest[:size].view(dtype).reshape(shape)


class ndarray:
    """Device memory. It does not turn into a NumPy array, or mix with one, unless asked."""

    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None):
        dtype = np.dtype(dtype)
        if dtype.kind not in "biufc" or not dtype.isnative:
            raise ValueError(f"Unsupported dtype {dtype}")
        size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
        if memptr is not None:
            self._values = memptr.values(shape, dtype, size)
            self._red_zones = memptr.whole._red_zones
            return
        raw = pool.allocate(size)
        start = _RED_ZONE + -raw.ctypes.data % _RED_ZONE
        self._values = raw[start : start + size].view(dtype).reshape(shape)
        self._red_zones = raw[:start], raw[start + size :]

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use .get().")

    @property
    def data(self):
        return MemoryPointer(self)

    @property
    def T(self):
        return _wrap(self._values.T, [self])

    def get(self, out=None, blocking=True):
        if out is None:
            return np.array(self._values, order="C")
        out[...] = self._values
        return out

    def fill(self, value):
        self._values.fill(value)

    def item(self):
        return self._values.item()

    def was_overrun(self):
        return any((zone != _POISON).any() for zone in self._red_zones)

    def __getitem__(self, index):
        return _wrap(self._values[_unwrap(index, allow_host=True)], [self])

    def __setitem__(self, index, value):
        self._values[_unwrap(index, allow_host=True)] = _unwrap(value)

    def __repr__(self):
        return f"emulated {self._values!r}"


def _unwrap(value, allow_host=False):
    if isinstance(value, ndarray):
        return value._values
    if isinstance(value, tuple | list):
        return type(value)(_unwrap(item, allow_host) for item in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("Unsupported type numpy.ndarray: upload it first.")
    return value


def _wrap(result, sources=()):
    """`result` as device memory: a view if it is one of a source, else a new allocation."""
    result = np.asarray(result)
    for source in sources:
        if isinstance(source, ndarray) and np.may_share_memory(result, source._values):
            view = object.__new__(ndarray)
            view._values, view._red_zones = result, source._red_zones
            return view
    if result.flags.f_contiguous and not result.flags.c_contiguous:
        return _wrap(result.T).T
    fresh = ndarray(result.shape, result.dtype)
    fresh._values[...] = result
    return fresh


def on_device(function):
    def wrapped(*arguments, **options):
        with np.errstate(all="ignore"):
            result = function(*_unwrap(arguments), **{k: _unwrap(v) for k, v in options.items()})
        return _wrap(result, arguments)

    return wrapped


def asarray(value, dtype=None):
    if isinstance(value, ndarray):
        return value if dtype is None else value.astype(dtype, copy=False)
    return _wrap(np.asarray(value, dtype))


def _reflected(function):
    return lambda a, b: function(b, a)


for _name in ("shape", "ndim", "size", "dtype", "nbytes", "flags"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
# Reductions such as `any` and `argmax` are left out on purpose: CuPy takes seconds to compile each.
for _name in ("astype", "copy", "max", "reshape", "swapaxes", "take", "transpose", "view"):
    setattr(ndarray, _name, on_device(getattr(np.ndarray, _name)))
for _name in ("abs", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(ndarray, f"__{_name}__", on_device(getattr(operator, f"__{_name}__")))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
    _function = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", on_device(_function))
    setattr(ndarray, f"__r{_name}__", on_device(_reflected(_function)))
for _type in (bool, int, float, len):
    setattr(ndarray, f"__{_type.__name__}__", lambda self, convert=_type: convert(self._values))

FUNCTIONS = {
    name: on_device(getattr(np, name))
    for name in (
        "arange",
        "arctan2",
        "argsort",
        "ascontiguousarray",
        "broadcast_to",
        "concatenate",
        "cos",
        "exp",
        "expm1",
        "isfinite",
        "log",
        "log1p",
        "matmul",
        "minimum",
        "searchsorted",
        "sin",
        "stack",
        "where",
        "zeros",
    )
}
