"""Dates and durations as numbers of days, whatever their unit or zone."""

import datetime
from typing import Any

import numpy as np

from gpustats._runtime import frames
from gpustats._runtime.arrays import as_array, offers_gpu_memory, to_host

# For each column: the day that counts as 0 if it holds dates, from 1970-01-01, and else None.
Origins = tuple[int | None, ...]

_DAY = np.timedelta64(1, "D")
_DATES, _DURATIONS = (datetime.date, np.datetime64), (datetime.timedelta, np.timedelta64)


def as_times(array: np.ndarray) -> np.ndarray:
    """Python's dates or durations as NumPy's, in UTC. Other arrays are returned as they are."""
    if array.dtype.kind != "O":
        return array
    known = ~frames.is_missing(array)
    items = array[known]
    for kinds, dtype in ((_DATES, "M8[us]"), (_DURATIONS, "m8[us]")):
        if len(items) and all(isinstance(item, kinds) for item in items):
            times = np.full(array.shape, "NaT", dtype)
            times[known] = [_in_utc(item) for item in items]
            return times
    return array


def as_axis(value: Any) -> Any:
    """One column for a plot: dates as NumPy's, durations as days, and anything else as numbers."""
    columns = _columns(value)[0]
    if len(columns) == 1 and columns[0].dtype.kind == "M":
        return columns[0]
    return to_host(as_array(in_days(value, "An axis")[0], "An axis"))


def durations_in_days(value: Any, name: str) -> Any:
    """A setting, with any durations in it as days."""
    if isinstance(value, list | tuple):
        return [durations_in_days(item, name) for item in value]
    if isinstance(value, int | float) or offers_gpu_memory(value):
        return value
    array = as_times(np.asarray(value))
    return _days(array, 0, name) if array.dtype.kind == "m" else value


def in_days(value: Any, name: str, known: Origins | None = None) -> tuple[Any, Origins | None]:
    """Points with their dates and durations as days, and the origins if there are dates.

    Further points must have dates in the same columns, and take the `known` origins. Those are
    empty if the first had no dates.
    """
    columns, is_flat = _columns(value)
    has_dates = [column.dtype.kind == "M" for column in columns]
    expected = [origin is not None for origin in known or ()]
    if (
        known is not None
        and np.flatnonzero(has_dates).tolist() != np.flatnonzero(expected).tolist()
    ):
        raise TypeError(
            f"{name} has dates in the columns {np.flatnonzero(has_dates).tolist()}, but the GP's "
            f"points have them in {np.flatnonzero(expected).tolist()}. Pass dates for dates, and "
            "numbers for numbers."
        )
    if not any(column.dtype.kind in "Mm" for column in columns):
        return value, None
    origins = tuple(
        None if not is_date else known[i] if known else _origin(column)
        for i, (column, is_date) in enumerate(zip(columns, has_dates, strict=True))
    )
    numbers = [
        _days(column, origin or 0, name) if column.dtype.kind in "Mm" else as_array(column, name)
        for column, origin in zip(columns, origins, strict=True)
    ]
    return numbers[0] if is_flat else np.stack(numbers, axis=-1), origins if any(
        has_dates
    ) else None


def _columns(value: Any) -> tuple[list[np.ndarray], bool]:
    """An empty list if they are plain numbers. Also whether there is no axis of columns."""
    if hasattr(value, "__dask_graph__") and frames.opened(value) is None:
        value = value.compute() if value.dtype.kind in "Mm" else 0
    if each := frames.series_of(value):
        are_numbers = all(series.dtype.is_numeric() for series in each)
        columns = [] if are_numbers else [as_times(series.to_numpy()) for series in each]
        return columns, frames.is_series(value)
    if isinstance(value, list | tuple) and frames.names_of(value):
        stacked = zip(*(_columns(frame)[0] for frame in value), strict=False)
        return [np.stack(columns) for columns in stacked], False
    try:
        array = np.zeros(()) if offers_gpu_memory(value) else np.asarray(value)
    except ValueError:  # It is not rectangular, as the function will say.
        return [], True
    if array.dtype.kind not in "MmO":
        return [], True
    parts = array[None] if array.ndim < 2 else np.moveaxis(array, -1, 0)
    return [as_times(np.asarray(column)) for column in parts], array.ndim < 2


def _in_utc(item: Any) -> Any:
    if getattr(item, "tzinfo", None) is None:
        return item
    return item.astimezone(datetime.UTC).replace(tzinfo=None)


def _origin(dates: np.ndarray) -> int:
    """Days since 1970 hold a third of a microsecond. Dates within one day may need more."""
    dates = dates[~np.isnat(dates)]
    if not dates.size or np.ptp(dates.astype("M8[s]")) >= _DAY:
        return 0
    return int(dates.min().astype("M8[D]").astype(np.int64))


def _days(times: np.ndarray, origin: int, name: str) -> np.ndarray:
    """The whole days are taken off first, so that equal times give equal numbers in any unit."""
    kind, unit = times.dtype.kind, np.datetime_data(times.dtype)[0]
    if kind == "m" and unit in ("Y", "M", "generic"):
        raise ValueError(
            f"{name} is in {times.dtype}, whose length in days is not fixed. Use days."
        )
    whole = times.astype(f"{kind}8[D]")
    rest = np.zeros(times.shape) if unit in ("Y", "M") else (times - whole) / _DAY
    return np.where(np.isnat(times), np.nan, whole.astype(np.int64) - origin + rest)
