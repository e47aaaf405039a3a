"""A result as a table: a dict of columns, with a row for each member."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpustats._runtime import keys
from gpustats._runtime.arrays import Array, to_host
from gpustats._runtime.batch import Batched

Table = dict[str, np.ndarray]

STATUS = "n_iter", "converged", "stop_reason"


def members(record: Batched) -> Table:
    """The columns that tell the members apart: their keys, or else their places."""
    shape, own = record.batch_shape, record.keys
    n_axes = len(shape) - (own is not None and bool(shape))
    places = np.indices(shape).reshape(len(shape), math.prod(shape))[:n_axes]
    names = ["member"] if len(shape) == 1 else [f"member_{i}" for i in range(len(shape))]
    table = dict(zip(names, places, strict=False))
    if own is not None and record._labels is not None:
        table |= keys.columns_of(own.flatten(), record._labels.key_names)
    return table


def entries(
    record: Batched, name: str, values: Array, *axes: Sequence[Any] | None, symmetric: bool = False
) -> Table:
    """A column for each entry of a member's values, such as "means[0, size]".

    The `axes` name the entries along the last axes, or are None to number them. Of a `symmetric`
    matrix there is one triangle.
    """
    values = np.asarray(to_host(values))
    shape = values.shape[len(record.batch_shape) :]
    flat, table = values.reshape(math.prod(record.batch_shape), *shape), {}
    names = [*[None] * (len(shape) - len(axes)), *axes]
    for index in np.ndindex(shape):
        if not symmetric or index[-2] <= index[-1]:
            words = [str(i if own is None else own[i]) for i, own in zip(index, names, strict=True)]
            table[f"{name}[{', '.join(words)}]" if shape else name] = flat[:, *index].copy()
    return table


def table_of(record: Batched, fields: Sequence[str], parameters: Mapping[str, np.ndarray]) -> Table:
    """The members, those of the record's `fields`, and the columns of its parameters."""
    columns: Table = {}
    for name in fields:
        columns |= entries(record, name, getattr(record, name))
    return beside(members(record), columns | dict(parameters))


def beside(own: Table, columns: Table) -> Table:
    """A key gives way if another column has its name."""
    return {name + "_key" * (name in columns): values for name, values in own.items()} | columns
