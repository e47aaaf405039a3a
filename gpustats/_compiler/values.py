"""Stand-ins for numbers and small arrays, which record on a tape whatever NumPy does to them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from gpustats._compiler.operations import BITWISE, COMPOSITES, OPERATIONS
from gpustats._compiler.tape import Kind, Tape, Untraceable
from gpustats._runtime.arrays import ArrayLike

STACK_INSTEAD = "A vector from np.array allows only arithmetic: make it with np.stack."
USE_RNG = "Draw only from the rng that is passed in."
_NO_BRANCH = (
    "Python cannot branch on a value that differs between particles, members or steps. Write "
    "np.where(condition, a, b) for `if`, np.maximum and np.minimum for max and min, and &, | and ~ "
    f"for and, or and not. {STACK_INSTEAD}"
)
_NO_NUMBER = (
    "This value is not known yet, so it cannot become a Python number. Write np.exp for math.exp "
    "and so on, np.floor for int, and np.stack([a, b]) rather than filling an array. "
    f"{USE_RNG}"
)
_NO_INDEX = (
    "This value is not known yet, so it cannot index a plain array or set the length of a loop. "
    "Pick from a table with np.choose(index, table), mask with np.where, and pass what changes by "
    "the step as a covariate."
)
_SHORTEST_TABLE = 9  # Fewer entries are picked by comparisons.
UNSUPPORTED = (
    "Write it with arithmetic, @, np.where, sums, and NumPy's ufuncs such as np.exp or np.maximum."
)


class Traced(NDArrayOperatorsMixin):
    """One number that is not known yet."""

    __slots__ = ("index", "tape")

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape, self.index = tape, index

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _function(function, arguments, options)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """NumPy applies a ufunc to an array of objects by calling their method of that name."""
        if isinstance(ufunc := getattr(np, name, None), np.ufunc):
            return functools.partial(ufunc, self)
        raise AttributeError(f"A traced number has no attribute {name!r}.")

    def astype(self, dtype: DTypeLike) -> Any:
        return _cast(self, dtype)

    def __round__(self, decimals: int | None = None) -> Any:
        return _round(self, decimals or 0)

    def __bool__(self) -> NoReturn:
        raise self.tape.refuse(_NO_BRANCH)

    def __float__(self) -> NoReturn:
        raise self.tape.refuse(_NO_NUMBER)

    def __index__(self) -> NoReturn:
        raise self.tape.refuse(_NO_INDEX)

    __int__, __hash__ = __float__, __index__

    def __repr__(self) -> str:
        return f"<traced {self.tape.nodes[self.index].kind.name.lower()}>"


class TracedVector(Traced):
    """A vector along its tape's axis. Where NumPy needs more than ufuncs and sums, it is a list."""

    __slots__ = ()
    ndim = 1

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def size(self) -> int:
        return len(self)

    def __len__(self) -> int:
        return self.tape.axis_length

    def __iter__(self) -> Iterator[Traced]:
        return (self[place] for place in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return Traced(self.tape, self.tape.entry(self.index, range(len(self))[index]))
        return as_traced_array(self)[index]

    def sum(self, axis: int | None = None) -> Traced:
        return traced(self.tape, self.tape.sum(self.index))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            return super().__getattr__(name)
        return getattr(as_traced_array(self), name)


def traced(tape: Tape, index: int) -> Any:
    """The stand-in for a node."""
    return (TracedVector if tape.nodes[index].on_axis else Traced)(tape, index)


class TracedArray(np.ndarray):
    """An array of objects that are Traced or plain numbers."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _function(function, arguments, options)

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        return _pick(self, indices) if is_traced(indices) else super().__getitem__(index)

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        return _cast(self, dtype)


def is_traced(value: ArrayLike) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return any(isinstance(entry, Traced) for entry in value.flat)
    return isinstance(value, Traced)


def as_traced_array(value: ArrayLike) -> TracedArray:
    array = np.array(value, dtype=object)
    for index in np.ndindex(array.shape):
        if isinstance(array[index], np.ndarray) and array[index].ndim == 0:
            array[index] = array[index].item()
    return array.view(TracedArray)


def index_on(tape: Tape, value: Any) -> int:
    if isinstance(value, Traced):
        if value.tape is not tape:
            raise tape.refuse("This value is left from an earlier call. Carry it in the state.")
        return value.index
    if not isinstance(value, int | float | np.integer | np.floating | np.bool):
        raise tape.refuse(f"A number is needed here, not a {type(value).__name__}.")
    return tape.constant(bool(value) if isinstance(value, bool | np.bool) else float(value))


def apply(name: str, *arguments: ArrayLike) -> Any:
    """One of the OPERATIONS, entry by entry, on traced values or plain ones."""
    if not is_traced(arguments):
        return OPERATIONS[name].evaluate(*arguments)
    return entrywise(functools.partial(_on_numbers, name), *arguments)


def entrywise(function: Callable[..., Any], *arguments: ArrayLike) -> Any:
    if all(isinstance(argument, Traced | int | float) for argument in arguments):
        return function(*arguments)
    if any(type(argument) is TracedVector for argument in arguments) and all(
        isinstance(argument, Traced) or np.ndim(argument) == 0 for argument in arguments
    ):
        return function(*[a if isinstance(a, Traced) else _plain(a).item() for a in arguments])
    arrays = np.broadcast_arrays(*map(_plain, arguments))
    results = np.empty(arrays[0].shape, object)
    for index in np.ndindex(results.shape):
        results[index] = function(*[array[index] for array in arrays])
    return _wrapped(results)


def _plain(value: ArrayLike) -> np.ndarray:
    return as_traced_array(value).view(np.ndarray)


def _wrapped(result: Any) -> Any:
    if isinstance(result, np.ndarray) and result.dtype == object:
        return result.view(TracedArray) if result.ndim else result.item()
    return type(result)(map(_wrapped, result)) if type(result) in (list, tuple) else result


def _on_numbers(name: str, *arguments: Any) -> Any:
    if name in COMPOSITES:
        return COMPOSITES[name](*[a if isinstance(a, Traced) else np.float64(a) for a in arguments])
    tape = next((argument.tape for argument in arguments if isinstance(argument, Traced)), None)
    if tape is None:
        floats = [float(argument) if type(argument) is int else argument for argument in arguments]
        return OPERATIONS[BITWISE.get(name, name)].evaluate(*floats).item()
    indices = [index_on(tape, argument) for argument in arguments]
    if name in BITWISE and any(tape.nodes[index].kind is not Kind.TRUTH for index in indices):
        raise tape.refuse("&, |, ^ and ~ join comparisons, each in brackets: (a > 0) & (b > 0).")
    return traced(tape, tape.apply(BITWISE.get(name, name), *indices))


def _ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name, (out,) = ufunc.__name__, options.pop("out", (None,))[:1]
    options.pop("dtype", None), options.pop("casting", None), options.pop("subok", None)
    on_numbers = functools.partial(_on_numbers, name)
    known = name in OPERATIONS or name in COMPOSITES or name in BITWISE
    if name == "divmod" and method == "__call__":
        return inputs[0] // inputs[1], inputs[0] % inputs[1]
    if name in ("matmul", "vecdot") and all(type(value) is TracedVector for value in inputs):
        result = _ON_THE_AXIS[np.dot](*inputs)
    elif name in ("matmul", "vecdot", "matvec", "vecmat") and method == "__call__":
        result = _wrapped(ufunc(*map(_plain, inputs), **options))
    elif known and method == "__call__" and not options:
        result = entrywise(on_numbers, *inputs)
    elif known and method in ("reduce", "accumulate", "outer"):
        result = _wrapped(_over_axes(np.frompyfunc(on_numbers, 2, 1), method, inputs, options))
    else:
        raise Untraceable(f"The ufunc {name} is not supported in this way. {UNSUPPORTED}")
    if not isinstance(out, np.ndarray):
        return result
    if out.dtype != object:
        raise Untraceable("An array of floats cannot hold this value. Write x = x + y for x += y.")
    out[...] = _plain(result)
    return out


def _over_axes(ufunc: Any, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    arrays = [_plain(value) for value in inputs]
    if method == "reduce" and options.get("axis", 0) is None:
        shape = (1,) * arrays[0].ndim * options.pop("keepdims", False)
        return _plain(ufunc.reduce(arrays[0].ravel(), **options)).reshape(shape)
    return getattr(ufunc, method)(*arrays, **options)


def _cast(x: Any, dtype: DTypeLike) -> Any:
    kind = np.dtype(dtype).kind
    return x != 0 if kind == "b" else np.trunc(x) if kind in "iu" else x + 0


def _round(x: Any, decimals: int = 0) -> Any:
    return np.rint(x * 10.0**decimals) / 10.0**decimals


def _choose(index: Any, choices: Any) -> Any:
    """NaN for an index that is out of range."""
    return entrywise(_look_up, index, *choices)


def _look_up(index: Any, *entries: Any) -> Any:
    if isinstance(index, Traced) and len(entries) >= _SHORTEST_TABLE:
        tape = index.tape
        if (table := tape.table([index_on(tape, entry) for entry in entries])) is not None:
            return traced(tape, tape.apply("look_up", table, index.index))
    return _select([index == i for i in range(len(entries))], entries, np.nan)


def _pick(array: TracedArray, indices: tuple[Any, ...]) -> Any:
    """`array[indices]`, where some of the indices are traced whole numbers."""
    axes = [axis for axis, index in enumerate(indices) if is_traced(index)]
    chosen = [indices[axis] for axis in axes]
    entries = [entry for index in chosen for entry in _plain(index).flat]
    masks = [e.tape.nodes[e.index].kind is Kind.TRUTH for e in entries if isinstance(e, Traced)]
    simple = all(is_traced(i) or isinstance(i, int | np.integer | slice) for i in indices)
    if (
        any(masks)
        or not simple
        or (np.broadcast(*map(_plain, chosen)).ndim and array.ndim > len(axes))
    ):
        raise Untraceable(_NO_INDEX)
    table = np.moveaxis(_plain(array), axes, range(len(axes)))
    table = table[(slice(None),) * len(axes) + tuple(i for i in indices if not is_traced(i))]
    flat = chosen[0]
    for index, size in zip(chosen[1:], table.shape[1:], strict=False):
        valid = (
            (index >= 0) & (index < size) & (index == np.floor(index)) & (flat == np.floor(flat))
        )
        flat = np.where(valid, flat * size + index, -1)
    return _choose(flat, list(table.reshape(-1, *table.shape[len(axes) :])))


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = apply("where", condition, choice, default)
    return default


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: lambda condition, x, y: apply("where", condition, x, y),
    np.round: _round,
    np.around: _round,
    np.choose: _choose,
    np.select: _select,
}
# What one loop does for vectors along the axis.
_ON_THE_AXIS: dict[Any, Callable[..., Any]] = {
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: 1,
    np.size: len,
    np.sum: lambda x: x.sum(),
    np.mean: lambda x: x.sum() / len(x),
    np.dot: lambda x, y: (x * y).sum(),
    np.linalg.norm: lambda x: np.sqrt((x * x).sum()),
}


# These only move entries about or call ufuncs, so NumPy's own code serves. Others, such as
# nan_to_num, may quietly treat an array of objects otherwise than one of numbers.
_AS_THEY_ARE = {
    *(np.all, np.any, np.append, np.atleast_1d, np.atleast_2d, np.broadcast_to, np.clip),
    *(np.column_stack, np.concatenate, np.copy, np.cumprod, np.cumsum, np.diag, np.diagonal),
    *(np.diff, np.dot, np.einsum, np.expand_dims, np.flip, np.hstack, np.inner, np.max),
    *(np.mean, np.min, np.moveaxis, np.ndim, np.linalg.norm, np.ones_like, np.outer, np.prod),
    *(np.ravel, np.repeat, np.reshape, np.roll, np.shape, np.size, np.squeeze, np.stack),
    *(np.std, np.sum, np.take, np.tile, np.trace, np.transpose, np.var, np.vstack),
    *(np.zeros_like,),
}
_THEIR_HELPERS = {np.copyto, np.empty_like}


def _function(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if function in _FUNCTIONS:
        return _FUNCTIONS[function](*arguments, **options)
    whole = options in ({}, {"axis": 0}, {"axis": -1})
    if function in _ON_THE_AXIS and whole and all(type(a) is TracedVector for a in arguments):
        return _ON_THE_AXIS[function](*arguments)
    refusal = Untraceable(f"NumPy's {function.__name__} is not supported here. {UNSUPPORTED}")
    if function not in _AS_THEY_ARE and function not in _THEIR_HELPERS:
        raise refusal

    def as_arrays(values: Any) -> Iterator[Any]:
        for value in values:
            if isinstance(value, list | tuple):
                yield tuple(as_arrays(value))
            else:
                yield as_traced_array(value) if isinstance(value, Traced) else value

    anchor, types = as_traced_array(0), (TracedArray,)
    try:
        arguments = tuple(as_arrays(arguments))
        return _wrapped(np.ndarray.__array_function__(anchor, function, types, arguments, options))
    except TypeError as error:
        raise refusal from error
