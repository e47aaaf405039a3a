"""Choosing how a sample reaches its back end: whole, in slices, or in Dask's chunks."""

import contextlib
from collections.abc import Iterator

from numpy.typing import DTypeLike

from gpustats._runtime import executor
from gpustats._runtime.arrays import working_dtype
from gpustats._runtime.device import Device
from gpustats.mixture._backend import BACKENDS, Call
from gpustats.mixture._chunked import ChunkedData
from gpustats.mixture._data import Data, Sample
from gpustats.mixture._streamed import StreamedData


@contextlib.contextmanager
def opened(sample: Sample, dtype: DTypeLike | None, device: Device, check: bool) -> Iterator[Data]:
    if sample.lazy is not None:
        with Call(BACKENDS, "cpu", check) as call:  # The workers may have GPUs all the same.
            yield ChunkedData(call, sample, dtype, check, device)
        return
    with sample.call(device, check) as call:
        if call.streams:
            row_bytes = sample.x.shape[-1] * working_dtype(dtype, sample.x).itemsize
            row_bytes += 8 * (sample.weights is not None) + 4 * (sample.labels is not None)
            n_bytes = row_bytes * sample.x.size // sample.x.shape[-1]
            if most_rows := executor.slice_items(call, n_bytes, row_bytes):
                yield StreamedData(call, sample, dtype, check, most_rows)
                return
        yield Data(call, sample, dtype, check)
