"""The log-likelihood as a noisy function of some parameters, estimated at many points at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpustats._runtime.arrays import to_host
from gpustats.smc._arguments import Series, settings_for
from gpustats.smc._backend import Call
from gpustats.smc._filters import Filters
from gpustats.smc.model import Model


class Likelihood:
    """Values are (..., points, K): the batch of data sets, then the entries named in `labels`.

    `options` are those of `settings_for`. Their generator gives every estimate new draws.
    """

    def __init__(
        self, call: Call, model: Model, series: Series, labels: Sequence[str], *options: Any
    ) -> None:
        self._call, self._labels, self._options = call, labels, options
        self._held = model._reshape((*model.batch_shape, 1))
        if series.lengths is None:
            self._series = series._replace(data=series.data[..., None, :, :])
        else:
            self._series = series._replace(lengths=series.lengths[:, None])

    def filters(self, values: np.ndarray, keep_steps: bool = False) -> Filters:
        models = self._held._with_entries(self._labels, values)
        settings = settings_for(models, values.shape[:-1], *self._options)
        settings.keep_steps, settings.keep_particles = keep_steps, False
        return Filters(self._call, models, self._series, settings, values.shape[:-1])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return to_host(self.filters(values).run().log_likelihood).reshape(values.shape[:-1])
