"""A model on the GPU. Each table is uploaded when first needed, and kept with the model."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array, upload
from gpustats._runtime.records import by_value
from gpustats.hmm._cuda.emissions import Form, Listing, listing
from gpustats.hmm._records import SIZES, Job
from gpustats.hmm.emissions import Categorical
from gpustats.hmm.model import Model


class Neighbours(NamedTuple):
    lists: Array | None  # (models, count, S); None if some state has them all
    length: int


class Tables:
    def __init__(self, model: Model, stored: np.dtype, dtype: np.dtype, place: Hashable) -> None:
        self.n_states, self.varies, self.dtype = model.n_states, model._varies, dtype
        self.emission, self._logs, self._stored = model.emission, model._log_matrices, stored
        self._log_initial = model.log_initial.reshape(-1, model.n_states)
        self._made: dict[Hashable, Listing | Array] = {}
        self.chosen: dict[Any, Any] = {}  # kernels, with the shapes of their launches
        symbols = 0, 0
        if isinstance(model.emission, Categorical):
            symbols = model.emission.n_symbols, model.emission.missing or 0
        self.sizes = by_value(SIZES, model.n_states, self._logs.shape[1], *symbols)

    @functools.cached_property
    def initial(self) -> Array:
        return upload(self._log_initial)

    @functools.cached_property
    def log_transitions(self) -> Array:
        return upload(self._logs)

    @functools.cached_property
    def sources(self) -> Neighbours:
        return _neighbours(self._logs)

    @functools.cached_property
    def targets(self) -> Neighbours:
        return _neighbours(self._logs.mT)

    def transitions(self, as_logs: bool, transposed: bool = False, width: int = 0) -> Array:
        """In the working dtype, and padded with zeros to the width."""
        key = as_logs, transposed, width or self.n_states
        if key not in self._made:
            self._made[key] = self._make_transitions(*key)
        return self._made[key]

    def _make_transitions(self, as_logs: bool, transposed: bool, width: int) -> Array:
        found = self._logs if as_logs else np.exp(self._logs)
        padded = np.zeros((*found.shape[:2], width, width), self.dtype)
        with np.errstate(over="ignore"):
            padded[..., : self.n_states, : self.n_states] = found.mT if transposed else found
        return upload(padded)

    def fast_emission(self, as_logs: bool, width: int) -> Listing:
        return self._listed(Form(self._stored, self.dtype, False, as_logs, width))

    @functools.cached_property
    def careful_emission(self) -> Listing:
        return self._listed(Form(self._stored, FLOAT64, careful=True))

    def _listed(self, form: Form) -> Listing:
        if form not in self._made:
            with np.errstate(all="ignore"):
                self._made[form] = self._make_listing(form)
        return self._made[form]

    def _make_listing(self, form: Form) -> Listing:
        struct, *arrays = listing(self.emission, form)
        return Listing(struct, *(a if a is None else upload(a) for a in arrays))


def _neighbours(logs: np.ndarray) -> Neighbours:
    """For each state, those that can lead to it at some step, and then others."""
    n_states, never = logs.shape[-1], logs == -np.inf
    if not never.any():
        return Neighbours(None, n_states)
    impossible = never.all(axis=1)
    length = n_states - int(impossible.sum(axis=1).min())
    if length == n_states:
        return Neighbours(None, length)
    lists = np.argsort(impossible, axis=1, kind="stable")[:, :length]
    return Neighbours(upload(lists.astype(np.int32)), length)


def tables_of(job: Job) -> Tables:
    return job.tables or job.model._derive(Tables, job.observations.dtype, job.dtype, job.place)


def initial(job: Job) -> Array:
    return tables_of(job).initial
