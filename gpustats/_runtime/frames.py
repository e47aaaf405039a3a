"""Data frames and series of any library, through narwhals: their names and their values."""

import numbers
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

Names = tuple[str, ...]

_NEVER_FRAMES = np.ndarray | list | tuple | dict | str | numbers.Number | np.generic | None


def opened(value: Any) -> Any:
    """As a narwhals frame or series, or None if it is neither."""
    if isinstance(value, _NEVER_FRAMES):
        return None
    found = nw.from_native(value, allow_series=True, pass_through=True)
    return found if isinstance(found, nw.DataFrame | nw.LazyFrame | nw.Series) else None


def is_series(value: Any) -> bool:
    return isinstance(opened(value), nw.Series)


def holds_symbols(value: Any) -> bool:
    """Whether it is a series of text or of categories."""
    series = opened(value)
    return isinstance(series, nw.Series) and series.dtype in (nw.String, nw.Categorical, nw.Enum)


def is_text(value: Any) -> bool:
    """Whether it is such a series, or an array or a list of text."""
    if opened(value) is not None:
        return holds_symbols(value)
    while isinstance(value, list | tuple) and len(value):
        value = next((item for item in value if isinstance(item, str)), value[0])
    kind = getattr(getattr(value, "dtype", None), "kind", "U" * isinstance(value, str))
    return kind in ("U", "S", "T") or (kind == "O" and str in map(type, np.asarray(value).flat))


def names_of(value: Any) -> Names | None:
    """Those of a frame's columns, of a series, or of the first frame in a list."""
    if isinstance(value, list | tuple) and len(value):
        return None if is_series(value[0]) or opened(value[0]) is None else names_of(value[0])
    if (frame := opened(value)) is None:
        return None
    if isinstance(frame, nw.Series):
        return None if frame.name in (None, "") else (str(frame.name),)
    return tuple(map(str, frame.collect_schema().names()))


def places_of(wanted: Names, given: Names, label: str) -> list[int] | None:
    """Where the wanted columns are. None if they are only numbered, and so go by position."""
    places = {name: i for i, name in enumerate(given)}
    if not places.keys() & wanted and (_are_numbers(wanted) or _are_numbers(given)):
        return None
    if missing := [name for name in wanted if name not in places]:
        raise ValueError(
            f"{label} has no column {' or '.join(map(repr, missing[:8]))}; it needs "
            f"{_listed(wanted)}, and has {_listed(given)}."
        )
    return [places[name] for name in wanted]


def in_order(value: Any, wanted: Names | None, label: str) -> Any:
    """A frame, or each of a list of frames, with just those columns. Anything else is as it was."""
    if isinstance(value, list | tuple) and (first := names_of(value)):
        return [in_order(own, wanted or first, f"{label}[{i}]") for i, own in enumerate(value)]
    frame = opened(value)
    if wanted is None or frame is None or isinstance(frame, nw.Series):
        return value
    if (given := names_of(frame) or ()) == wanted:
        return value
    places = places_of(wanted, given, label)
    return value if places is None else frame.select(nw.nth(*places)).to_native()


def series_of(value: Any) -> list[Any]:
    """A frame's columns, or the series alone. Anything else has none."""
    frame = opened(value)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if frame is None:
        return []
    return [frame] if isinstance(frame, nw.Series) else list(frame.iter_columns())


def as_numpy(value: Any, label: str) -> np.ndarray | None:
    """The numbers of a frame or a series, with NaN for nulls. None for anything else."""
    if (frame := opened(value)) is None:
        return None
    if isinstance(frame, nw.Series):
        return frame.to_numpy()
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    if all(dtype.is_numeric() for dtype in frame.schema.values()):
        return frame.to_numpy()
    columns = []
    for series in frame.iter_columns():
        if (column := as_numbers(series.to_numpy())) is None:
            raise TypeError(
                f"Column {series.name!r} of {label} holds {series.dtype}, not real numbers. Leave "
                "it out, or encode it as numbers."
            )
        columns.append(column)
    return np.stack(columns, axis=1)


def is_missing(items: np.ndarray) -> np.ndarray:
    """None, NaN, NaT and pandas' NA."""
    if items.dtype.kind != "O":
        return np.asarray(items != items)
    flat = (item is None or not _equals_itself(item) for item in items.flat)
    return np.fromiter(flat, bool, items.size).reshape(items.shape)


def as_numbers(array: np.ndarray) -> np.ndarray | None:
    """None if they are not real numbers. Of Python objects, those that are missing become NaN."""
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind != "O" or any(isinstance(item, str | bytes) for item in array.flat):
        return None
    try:
        return np.where(is_missing(array), np.nan, array).astype(float)
    except (TypeError, ValueError):
        return None


def _equals_itself(item: Any) -> bool:
    same = item == item
    return same is True or same is np.True_ or np.ndim(same) > 0


def _are_numbers(names: Names) -> bool:
    return names == tuple(map(str, range(len(names))))


def _listed(names: Names) -> str:
    return ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
