"""A flat batch of models as the driver's points, and models made of others' parameters."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpustats._fitting.coordinates import Reader
from gpustats.hmm.model import Model


def pack(model: Model) -> np.ndarray:
    """(B, size): all of a member's arrays, one after another."""
    parts = []

    def note(array: np.ndarray) -> np.ndarray:
        parts.append(array.reshape(len(array), math.prod(array.shape[1:])))
        return array

    model._map(note)
    return np.concatenate(parts, axis=1)


def unpack(like: Model, points: np.ndarray) -> Model:
    reader = Reader(points)
    return like._map(lambda array: reader.take((len(points), *array.shape[1:])).copy())


def with_parameters(model: Model, source: Model, names: Iterable[str]) -> Model:
    """`model` with those parameters of `source`, which has the same batch shape."""

    def merged(own: Any, other: Any) -> Any:
        fields = other._fields()
        return own._replace(**{k: v for k, v in fields.items() if k.removeprefix("log_") in wanted})

    if not (wanted := set(names) - {"emission"}):
        return model
    if model.emission._NAMES:
        model = model._replace(emission=merged(model.emission, source.emission))
    return merged(model, source)
