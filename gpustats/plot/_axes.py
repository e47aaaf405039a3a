"""What the pictures share: their axes, labels and colours."""

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from gpustats._runtime import checks, dates, frames, summaries
from gpustats._runtime.arrays import ArrayLike, Shape, as_parameter
from gpustats._runtime.batch import Batched

MOST_POINTS = 20_000


MOST_STRIPES = 4000  # more than a figure has pixels


def require_one(**shapes: Shape) -> None:
    for name, shape in shapes.items():
        if shape:
            raise ValueError(f"{name} has batch shape {shape}; pass one member, as {name}[0].")


def axes_for(record: Batched, ax: Axes | None) -> Axes:
    """With the key of one member as their title."""
    ax = ax or plt.gca()
    if record.keys is not None and not record.batch_shape:
        own = summaries.members(record)
        ax.set_title(literal(", ".join(f"{name} = {key[0]}" for name, key in own.items())))
    return ax


def name_axes(ax: Axes, x: ArrayLike, y: ArrayLike) -> None:
    for label, value in ((ax.set_xlabel, x), (ax.set_ylabel, y)):
        if names := frames.names_of(value):
            label(literal(", ".join(names)))


def literal(text: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return text.replace("$", r"\$")


def place_of(column: int | str, names: tuple[str, ...], label: str) -> int:
    if not isinstance(column, str):
        return checks.as_integer(column, label, 0, len(names) - 1)
    if column not in names:
        raise ValueError(f"{label} has {column!r}, but the names are {tuple(filter(None, names))}.")
    return names.index(column)


def palette(count: int) -> np.ndarray:
    return to_rgba_array([f"C{i}" for i in range(count)])


def as_column(value: ArrayLike, name: str, length: int | None = None) -> np.ndarray:
    is_dates = isinstance(value, np.ndarray) and value.dtype.kind == "M"
    array = value if is_dates else as_parameter(value, name)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1 or length not in (None, len(array)):
        raise ValueError(
            f"{name} has shape {array.shape}; pass one column of {length or 'N'} rows."
        )
    return array


def steps_of(times: ArrayLike | None, length: int) -> np.ndarray:
    steps = np.arange(length) if times is None else dates.as_axis(times)
    if steps.shape != (length,):
        raise ValueError(f"times has shape {steps.shape}, but there are {length} steps.")
    return steps


def shorten_dates(ax: Axes) -> None:
    locator = ax.xaxis.get_major_locator()
    if isinstance(locator, AutoDateLocator):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
