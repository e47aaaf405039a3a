"""Batch axes: how they broadcast, and records that index like arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from gpustats._runtime import display, keys
from gpustats._runtime.arrays import Shape, to_host
from gpustats._runtime.joining import joined
from gpustats._runtime.labels import NO_LABELS, Labels

_DERIVED_KEPT = 32  # per model

_Tuple = TypeVar("_Tuple", bound=type)
_Result = TypeVar("_Result")


@functools.lru_cache(maxsize=256)
def broadcast_batches(**shapes: Shape) -> Shape:
    """The broadcast of the named arguments' batch shapes."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"The batch axes do not broadcast: {listed}. Leading axes must be equal or 1."
        ) from None


def positions(own_shape: Shape, batch_shape: Shape) -> np.ndarray:
    """For each member of a batch, the flat index of its part of an argument that broadcasts."""
    flat = np.arange(math.prod(own_shape))
    if own_shape == batch_shape:
        return flat
    return np.broadcast_to(flat.reshape(own_shape), batch_shape).reshape(-1)


def on_host(fields: dict[str, Any]) -> dict[str, Any]:
    """A pickle holds no device memory, so that it opens on any machine."""
    return {name: on_host(v) if isinstance(v, dict) else to_host(v) for name, v in fields.items()}


def pickled_on_host(kind: _Tuple) -> _Tuple:
    """Makes a named tuple, and its subclasses, pickle as `Batched` records do."""

    def reduce(record: Any) -> tuple[Any, ...]:
        arguments = tuple(on_host(record._asdict()).values())
        return type(record), arguments, on_host(getattr(record, "__dict__", {})) or None

    kind.__reduce__ = reduce  # type: ignore[assignment,method-assign]
    return kind


def labelled(result: _Result, labels: Labels | None) -> _Result:
    """A record, or a tuple that holds some, with these labels. Records are copied, not changed."""
    if labels is None:
        return result
    if hasattr(result, "_with_labels"):
        return result._with_labels(labels)
    if not isinstance(result, tuple) or not any(isinstance(item, Batched) for item in result):
        return result
    make: Any = getattr(result, "_make", tuple)
    return make(labelled(item, labels) for item in result)


def common_labels(first: "Batched", second: "Batched") -> Labels | None:
    """Those for a record that is made of two. Their members and columns go by position."""
    if first._labels is None or second._labels is None:
        return first._labels or second._labels
    for name in ("keys", "columns", "symbols"):
        ours, theirs = (getattr(record._labels, name) for record in (first, second))
        if np.ndim(ours) and np.ndim(theirs) and not np.array_equal(ours, theirs):
            raise ValueError(
                f"These came from tables with different {name}, {display.Items.of(ours)} and "
                f"{display.Items.of(theirs)}, so they cannot be combined. Use the same for both."
            )
    return Labels(**second._labels.known() | first._labels.known())


class Batched:
    """A frozen dataclass whose array and record fields all start with the same batch axes."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _shown: ClassVar[tuple[str, ...]] = ()  # by its repr, in place of its fields
    _has_rows: ClassVar[bool] = False  # whether it needs the order of its table's
    _labels: Labels | None = None

    def __init_subclass__(cls) -> None:
        # `dataclass` leaves alone a repr that the class itself holds.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        names = self._shown or [field.name for field in dataclasses.fields(self) if field.repr]
        shown = {name: _unlabelled(getattr(self, name)) for name in names}
        return display.record(type(self), self._heading() | shown)

    def _heading(self) -> dict[str, Any]:
        """What its repr begins with."""
        labels = self._labels or NO_LABELS
        return {
            "batch_shape": self.batch_shape or None,
            "keys" if self.batch_shape else "key": display.Items.of(labels.keys),
            "columns": display.Items.of(labels.columns),
            "symbols": display.Items.of(labels.symbols),
        }

    @property
    def keys(self) -> np.ndarray | None:
        """Each member's key, in the batch shape, if it came from a table grouped with `by`."""
        return (self._labels or NO_LABELS).keys

    @property
    def column_names(self) -> tuple[str, ...] | None:
        """Those of the data frame that it came from, if it did."""
        return (self._labels or NO_LABELS).columns

    def member(self, key: Any) -> Self:
        """The member that has this key. A key of several columns is a tuple."""
        if self.keys is None or self.keys.ndim != 1:
            raise ValueError(f"This {type(self).__name__} is not a batch of one axis with keys.")
        key = (
            tuple(key[name] for name in key.dtype.names or ()) if isinstance(key, np.void) else key
        )
        wanted = keys.grouped([[part] for part in (key if type(key) is tuple else [key])], "key")
        if (place := keys.find(wanted.keys, self.keys)[0]) < 0:
            raise KeyError(f"No member has the key {keys.spelled(wanted.keys[0])}.")
        return self[place]

    def _with_labels(self, labels: Labels) -> Self:
        copy = object.__new__(type(self))
        parts = {name: labelled(value, labels) for name, value in self._fields().items()}
        own = labels.fitted_to(self.batch_shape, self._has_rows)
        vars(copy).update(vars(self) | parts, _labels=own if own.known() else None)
        return copy

    def _labelled_as(self, whole: "Batched", index: Any) -> Self:
        """This is `whole[index]`, and was just made."""
        if whole._labels is not None:
            vars(self)["_labels"] = whole._labels.at(index)
        return self

    @property
    def batch_shape(self) -> Shape:
        raise NotImplementedError

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._field_names()}

    @classmethod
    @functools.cache
    def _field_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in dataclasses.fields(cls))

    @classmethod
    def _unchecked(cls, **fields: Any) -> Self:
        """An instance from fields that are known to be valid."""
        return cls._from_fields(fields)

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        record = object.__new__(cls)
        record.__setstate__(fields)
        return record

    @classmethod
    def _joined(cls, parts: Sequence[Self]) -> Self:
        """The records, one after another along the batch's first axis."""
        return cls._from_fields(joined([part._fields() for part in parts]))

    def __getstate__(self) -> dict[str, Any]:
        return on_host(self._fields()) | {"_labels": self._labels}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)

    def __getitem__(self, index: Any) -> Self:
        shape = self.batch_shape
        index = index if isinstance(index, tuple) else (index,)
        np.broadcast_to(False, shape)[index]  # Raises for an index that reaches past the batch.

        def select(value: Any) -> Any:
            if isinstance(value, Batched):
                return value[index]
            if isinstance(value, tuple):
                return tuple(map(select, value))
            if isinstance(value, dict):
                return {name: select(entry) for name, entry in value.items()}
            if not hasattr(value, "ndim"):
                return value
            return value[index + (slice(None),) * (value.ndim - len(shape))]

        fields = {name: select(value) for name, value in self._fields().items()}
        return self._from_fields(fields)._labelled_as(self, index)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"This {type(self).__name__} has no batch axes.")
        return self.batch_shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return True


def _unlabelled(value: Any) -> Any:
    """A record inside another's repr does not repeat its heading."""
    is_record = isinstance(value, Batched) and type(value).__repr__ is Batched.__repr__
    return value._with_labels(NO_LABELS) if is_record and value._labels else value


class Parameters(Batched):
    """A model: read-only float64 arrays on the host, and a cache of what is derived from them."""

    _derived: dict[Any, Any]

    def __setstate__(self, fields: dict[str, Any]) -> None:
        for value in fields.values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)
        self.__dict__.update(fields, _derived={})

    def _derive(self, build: Callable[..., Any], *options: Any) -> Any:
        """`build(self, *options)`, computed once."""
        found = self._derived.get((build, options))
        return self._remember((build, options), build(self, *options)) if found is None else found

    def _remember(self, key: Any, value: Any) -> Any:
        if len(self._derived) >= _DERIVED_KEPT:
            self._derived.clear()
        self._derived[key] = value
        return value

    def _replace(self, **fields: Any) -> Self:
        """A copy with some fields that are known to be valid."""
        return self._from_fields(self._fields() | fields)

    def _map(self, function: Callable[..., np.ndarray], *others: Self) -> Self:
        """The model whose arrays are `function` of this one's, and of the same in `others`."""
        fields = self._fields()
        for name, value in fields.items():
            rest = [getattr(other, name) for other in others]
            if isinstance(value, Parameters):
                fields[name] = value._map(function, *rest)
            elif isinstance(value, np.ndarray):
                fields[name] = function(value, *rest)
        return self._unchecked(**fields)

    def _broadcast_to(self, shape: Shape) -> Self:
        if shape == (own := self.batch_shape):
            return self
        return self._map(lambda array: np.broadcast_to(array, shape + array.shape[len(own) :]))

    def _reshape(self, shape: Shape) -> Self:
        if shape == (own := self.batch_shape):
            return self
        return self._map(lambda array: array.reshape(shape + array.shape[len(own) :]))

    def _settle(self, **fields: tuple[np.ndarray, int]) -> None:
        """Store each (array, number of its own axes), broadcast to the batch shape of them all."""
        split = {name: array.ndim - own for name, (array, own) in fields.items()}
        batch = broadcast_batches(**{name: fields[name][0].shape[:n] for name, n in split.items()})
        self.__setstate__(
            {
                name: np.broadcast_to(array, batch + array.shape[split[name] :])
                for name, (array, _) in fields.items()
            }
        )
