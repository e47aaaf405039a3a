"""One data set in Dask's chunks, each of which is worked on by whatever device is there."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import chunks
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.device import Device
from gpustats.mixture._backend import BACKENDS, Call
from gpustats.mixture._data import LABEL, Data, Sample, refuse_bad_values
from gpustats.mixture._merging import Found, InParts, Merging, Part
from gpustats.mixture._records import Group, PrecisionPath, Rows


class ChunkedData(Data):
    """The call is the CPU's, and `device` the chunks'."""

    def __init__(
        self, call: Call, sample: Sample, dtype: DTypeLike | None, check: bool, device: Device
    ) -> None:
        entries = [own for own in (sample.weights, sample.labels) if own is not None]
        if sample.x.ndim > 2 or sample.extent.is_ragged or any(own.ndim > 1 for own in entries):
            raise ValueError(
                "A Dask array must be one data set, (N, D), or have the first axis of the batch. "
                "Here the weights, the labels or the start have one before it."
            )
        self._chunks, self._device = chunks.Chunks([*(sample.lazy or ()), sample.labels]), device
        call.backend = Merging(call)
        super().__init__(call, sample, dtype, check)

    def _place(self) -> None:
        x, weights, self.labels = self.sample.x, self.sample.weights, self.sample.labels
        self.rows = Rows(
            _InChunks(self._chunks, self._device, self.dtype) if len(x) else x, weights
        )
        self.survey()

    def _refuse_bad_values(self) -> None:
        self._chunks.reduce(partial(_refuse, self.dtype, self._check))


class _InChunks(InParts):
    def __init__(self, own: chunks.Chunks, device: Device, dtype: np.dtype) -> None:
        self._chunks, self._device, self.dtype = own, device, dtype

    def reduce(
        self,
        rows: Rows,
        group: Group,
        work: Callable[[Part], Found],
        merge: Callable[[Found, Found], Found],
    ) -> Found:
        settings = self._device, self.dtype, rows.most_missing, group.members
        return self._chunks.reduce(partial(_on_chunk, work, *settings), merge)


def _on_chunk(
    work: Callable[[Part], Found],
    device: Device,
    dtype: np.dtype,
    most_missing: int,
    members: np.ndarray,
    first: int,
    x: Array,
    weights: Array | None,
    labels: Array | None,
) -> Found:
    """Every pass is in float64, since only the merged M-step could tell if float32 would do."""
    with Call(BACKENDS, device, False, x, weights) as call:
        weights = None if weights is None else call.put(weights, FLOAT64)
        labels = None if labels is None else call.put(labels, LABEL)
        x = call.put(x, dtype).reshape(len(x), -1)
        rows = Rows(x, weights, most_missing, first_number=first)
        path = max(int(members["path"][0]), PrecisionPath.EXACT)
        return work(Part.of(call, rows, members, path, labels))


def _refuse(
    dtype: np.dtype, check: bool, first: int, x: Array, weights: Array | None, labels: Array | None
) -> int:
    refuse_bad_values(x, weights, dtype, check)
    return 0
