"""Keys of any type: grouping rows by them, and finding some among others."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from gpustats._runtime import dates, frames
from gpustats._runtime.arrays import as_array, offers_gpu_memory, to_host
from gpustats._runtime.frames import Names
from gpustats._runtime.slices import row_numbers


class Groups(NamedTuple):
    """Rows by key. The keys of several columns are a structured array."""

    keys: np.ndarray
    names: Names | None  # of the columns that they came from
    lengths: np.ndarray
    order: np.ndarray | None  # the rows of each group in turn; None if they come so already

    def codes(self) -> np.ndarray:
        """The group of each row."""
        codes = np.arange(len(self.keys)).repeat(self.lengths)
        return codes if self.order is None else restored(codes, self.order, 0, np)

    def placed(self, places: np.ndarray, keys: np.ndarray) -> "Groups":
        """As the groups of those `keys`, where these have their `places`. The rest are empty."""
        lengths, turns = np.zeros(len(keys), np.int64), places.argsort()
        lengths[places] = self.lengths
        order = self.order
        if (np.diff(places) < 0).any():
            rows = row_numbers((self.lengths.cumsum() - self.lengths)[turns], self.lengths[turns])
            order = rows if order is None else order[rows]
        return Groups(keys, self.names, lengths, order)


def grouped(by: Any, name: str) -> Groups:
    """In order of the keys. The rows of a group keep their order."""
    parts, names = _parts(by, name)
    columns = [_sortable(part, name) for part in parts]
    if len({len(codes) for codes, _ in columns}) > 1:
        raise ValueError(f"The columns of {name} differ in length.")
    order = None
    for codes, _ in columns[::-1]:
        own = _stable_order(codes if order is None else codes[order])
        order = own if order is None else order if own is None else order[own]
    ordered = [codes if order is None else codes[order] for codes, _ in columns]
    is_first = np.ones(len(ordered[0]), bool)
    is_first[1:] = np.logical_or.reduce([codes[1:] != codes[:-1] for codes in ordered])
    firsts = np.flatnonzero(is_first)
    keys = [
        codes[firsts] if values is None else values[codes[firsts]]
        for codes, (_, values) in zip(ordered, columns, strict=True)
    ]
    lengths = np.diff(firsts, append=len(is_first))
    return Groups(keys[0] if len(keys) == 1 else _together(keys, names), names, lengths, order)


def restored(array: Any, order: np.ndarray, axis: int, xp: Any) -> Any:
    """Results for the grouped rows, in the order that the rows came in."""
    out = xp.empty(array.shape, array.dtype)
    out[(*[slice(None)] * (axis % array.ndim), xp.asarray(order))] = array
    return out


def factorised(value: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each item's place among the distinct ones, or -1 if it is missing; and those, sorted."""
    if frames.holds_symbols(value):
        series = frames.opened(value).cast(nw.Categorical)
        items = series.drop_nulls().unique().to_list()
        codes: np.ndarray = np.full(len(series), -1)
        if items:
            coded = series.replace_strict(items, range(len(items)), return_dtype=nw.Int64)
            codes = coded.fill_null(-1).to_numpy().astype(np.int64, copy=False)
    elif (array := _as_items(value)).dtype.kind == "U":
        codes, items = _numbered_text(array)
    else:
        first_rows = dict[Any, int]()
        rows = map(first_rows.setdefault, array.ravel().tolist(), itertools.count())
        codes, items = np.fromiter(rows, np.int64, array.size).reshape(array.shape), [*first_rows]
        numbers = np.empty(array.size, np.int64)
        numbers[[*first_rows.values()]] = np.arange(len(items))
        codes = numbers[codes]
    distinct = np.fromiter(items, object, len(items))
    known = np.flatnonzero(~frames.is_missing(distinct))
    try:
        values, places = np.unique(_plainest(distinct[known]), return_inverse=True)
    except TypeError as error:
        raise TypeError(f"{name} mixes values that cannot be sorted: {error}.") from None
    ranks = np.full(len(items) + 1, -1)
    ranks[known] = places
    return ranks[codes], values


def find(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each wanted key is, or -1. Columns of keys match by name if they have the same."""
    if wanted.dtype == among.dtype and np.array_equal(wanted, among):
        return np.arange(len(among))
    ours, theirs = columns_of(wanted), columns_of(among)
    if ours.keys() == theirs.keys():
        ours = {name: ours[name] for name in theirs}
    if len(ours) != len(theirs):
        return np.full(len(wanted), -1)
    pairs = [_comparable(*pair) for pair in zip(ours.values(), theirs.values(), strict=True)]
    asked, held = (zip(*side, strict=True) for side in zip(*pairs, strict=True))
    places = dict(zip(held, itertools.count()))
    return np.array([places.get(key, -1) for key in asked], np.int64)


def columns_of(keys: np.ndarray, names: Names | None = None) -> dict[str, np.ndarray]:
    if keys.dtype.names:
        return {name: keys[name] for name in keys.dtype.names}
    return {names[0] if names else "key": keys}


def spelled(key: Any) -> str:
    """One key, from an array of them."""
    key = key[()] if isinstance(key, np.ndarray) else key
    if isinstance(key, np.void):
        return f"({', '.join(spelled(key[name]) for name in key.dtype.names or ())})"
    return repr(str(key)) if isinstance(key, str) else str(key)


def _parts(by: Any, name: str) -> tuple[Sequence[Any], Names | None]:
    """The columns of keys, and their names."""
    if each := frames.series_of(by):
        return each, frames.names_of(by)
    if isinstance(by, str) or (not np.iterable(by) and not hasattr(by, "shape")):
        raise TypeError(
            f"{name} is {by!r}; pass a key for each row, such as a column of the table."
        )
    if isinstance(by, list | tuple) and by and not isinstance(by[0], tuple) and np.ndim(by[0]):
        names = [frames.names_of(part) for part in by]
        return by, tuple(own[0] for own in names if own) if all(names) else None
    array = _as_items(by)
    if array.dtype.names:
        return [array[field] for field in array.dtype.names], array.dtype.names
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {array.shape}; pass one key, or one row of them, a row."
        )
    return [array] if array.ndim == 1 else list(array.T), None


def _as_items(value: Any) -> np.ndarray:
    """On the host. NumPy would make text of all the items in a list that has any."""
    if frames.is_series(value):
        return frames.opened(value).to_numpy()
    if offers_gpu_memory(value):
        return to_host(as_array(value, "by"))
    if np.ma.is_masked(value):
        return np.where(value.mask, np.array(None), value.data)
    array = np.asarray(value)
    return (
        np.array(value, object)
        if array.dtype.kind in "US" and not hasattr(value, "dtype")
        else array
    )


def _sortable(part: Any, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Numbers or times that sort as the keys do, and the keys that they number if they differ."""
    codes, values = None if frames.holds_symbols(part) else _as_items(part), None
    if codes is None or codes.dtype.kind not in "fiubMm":
        codes, values = factorised(part if codes is None else codes, name)
    missing = frames.is_missing(codes) if values is None else codes < 0
    if missing.any():
        raise ValueError(f"{name} has no key in row {missing.argmax()}; drop it, or give it one.")
    return codes, values


def _stable_order(keys: np.ndarray) -> np.ndarray | None:
    """None if they are sorted. NumPy sorts plain integers ten times as fast as it finds an order,
    so each key's leading bits are sorted with its row number after them."""
    if (keys[1:] >= keys[:-1]).all():
        return None
    bits = (
        (keys.astype(float) + 0).view(np.int64) if keys.dtype.kind == "f" else keys.astype(np.int64)
    )
    low, n_row_bits = int(bits.min()), len(keys).bit_length()
    dropped = max((int(bits.max()) - low).bit_length() + n_row_bits - 64, 0)
    packed = np.subtract(bits, low, out=bits).view(np.uint64)
    packed >>= np.uint64(dropped)
    packed <<= np.uint64(n_row_bits)
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    order = np.bitwise_and(packed, np.uint64(2**n_row_bits - 1), out=packed).view(np.int64)
    if not dropped and keys.dtype.kind in "ibMm":
        return order
    nearly = keys[order]
    return order if (nearly[1:] >= nearly[:-1]).all() else order[nearly.argsort(kind="stable")]


def _numbered_text(text: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """By a hash of the letters, which is far quicker to sort than they are."""
    flat, rng = text.ravel(), np.random.default_rng(0)
    letters = flat.view(np.uint32).reshape(len(flat), flat.itemsize // 4)
    while True:  # until no two different texts have one hash
        groups = grouped(np.einsum("ij,j", letters, rng.integers(2**63, size=letters.shape[1])), "")
        codes, items = groups.codes(), np.empty(len(groups.keys), flat.dtype)
        items[codes] = flat
        if (items[codes] == flat).all():
            return codes.reshape(text.shape), items.tolist()


def _plainest(items: np.ndarray) -> np.ndarray:
    """Python objects as NumPy's text, numbers or times, if they all are one of those."""
    if not len(items) or all(isinstance(item, str) for item in items):
        return items.astype(str)
    if all(isinstance(item, int | float | bytes | np.number | np.bool) for item in items):
        plain = np.array(items.tolist())
        return plain if plain.tolist() == items.tolist() else items
    return dates.as_times(items)


def _together(columns: list[np.ndarray], names: Names | None) -> np.ndarray:
    names = names or tuple(f"key_{i}" for i in range(len(columns)))
    keys = np.empty(len(columns[0]), [(n, c.dtype) for n, c in zip(names, columns, strict=True)])
    for name, column in zip(names, columns, strict=True):
        keys[name] = column
    return keys


def _comparable(a: np.ndarray, b: np.ndarray) -> tuple[list[Any], list[Any]]:
    if a.dtype.kind == b.dtype.kind and a.dtype.kind in "Mm":
        a, b = (own.astype(np.promote_types(a.dtype, b.dtype)) for own in (a, b))
    return a.tolist(), b.tolist()
