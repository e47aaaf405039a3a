"""A flat batch's parameters in one array, which has a section for each.

The sections are the initial and transition probabilities, any table of the emission's, and any
means, covariances, Cholesky factors and whiteners. Probabilities are in logs, and covariances as
`Covariances.as_matrices` has them. A model's *row* is its parts of the sections, in the same order.
"""

import math
from collections.abc import Container
from typing import Any

import numpy as np

from gpustats._fitting.coordinates import Reader
from gpustats._runtime.arrays import Array
from gpustats.hmm.emissions.gaussian import Gaussians
from gpustats.hmm.model import Model

_TABLES = "log_probabilities", "log_weights", "rates"


class Sections:
    def __init__(self, model: Model) -> None:
        self._model, emission = model, model.emission
        self._parts = {"log_initial": model.log_initial, "log_transition": model._log_matrices}
        self._parts |= {name: getattr(emission, name) for name in _TABLES if name in vars(emission)}
        self.n_coordinates = sum(part[0].size for part in self._parts.values())
        if isinstance(emission, Gaussians):
            matrices = emission._layout.as_matrices(emission.covariances)
            self._parts |= {"means": emission.means, "covariances": matrices}
            self._parts["factors"], self._parts["whiteners"] = emission._triangles()
            each = emission._layout.n_covariance_parameters * math.prod(emission._own_shape[:-1])
            self.n_coordinates += emission.means[0].size + each

    def joined(self) -> np.ndarray:
        return np.concatenate([*self._parts.values()], axis=None)

    def rows(self) -> np.ndarray:
        return np.concatenate([own.reshape(len(own), -1) for own in self._parts.values()], axis=1)

    def of_joined(self, joined: Array) -> dict[str, Array]:
        """Views by name, on the host or the GPU."""
        views, stop = {}, 0
        for name, part in self._parts.items():
            views[name] = joined[stop : (stop := stop + part.size)].reshape(part.shape)
        return views

    def of_rows(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        reader = Reader(rows)
        return {name: reader.take(part.shape) for name, part in self._parts.items()}

    def model(self, views: dict[str, np.ndarray], fixed: Container[str]) -> Model:
        """What is `fixed` keeps its bits."""

        def renewed(old: Any, **fields: Any) -> Any:
            for name in views.keys() & old._fields():
                if (plain := name.removeprefix("log_")) in fixed:
                    continue
                own = views[name]
                own = old._layout.as_covariances(own) if name == "covariances" else own
                fields[name] = own.reshape(getattr(old, name).shape).copy()
                if plain != name:
                    fields[plain] = np.exp(fields[name])
            return old._replace(**fields)

        emission = self._model.emission
        return renewed(self._model, emission=renewed(emission) if emission._NAMES else emission)
