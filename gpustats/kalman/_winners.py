"""Work on a batch in which each series has an ARIMA model of its own orders."""

from collections.abc import Callable

import numpy as np

from gpustats._runtime import checks, slices
from gpustats._runtime.arrays import Shape, namespace, to_host
from gpustats._runtime.batch import positions
from gpustats._runtime.device import Device
from gpustats._runtime.errors import silenced
from gpustats._runtime.members import Extent
from gpustats._statespace.job import Series
from gpustats.kalman.results import Forecast, Selection


def some_of(series: Series, batch_shape: Shape, members: np.ndarray) -> Series:
    """Those members of the flattened batch, as a batch of their own."""
    firsts, counts = (own[members] for own in series.extent.locate(batch_shape))
    rows = slices.index_of(firsts, counts)
    y, x = (own if own is None else own[rows] for own in series[:2])
    is_ragged = series.extent.is_ragged
    extent = Extent.ragged(counts) if is_ragged else Extent(counts.shape, series.extent.n_rows)
    return Series(y, x, extent, y, series.name)


def forecast(
    selection: Selection,
    series: Series,
    future: Series,
    of_one_model: Callable[..., Forecast],
    device: Device,
    check: bool,
) -> Forecast:
    shapes = {"y": series.extent.batch_shape, "the_steps_to_come": future.extent.batch_shape}
    batch = series.extent.broadcast(**shapes, model=selection.batch_shape)
    owners = positions(selection.batch_shape, batch)
    found = np.full((2, len(owners), future.extent.longest, 1), np.nan)
    if check:
        series.require_finite()
    for places, model in selection._groups():
        if len(members := np.flatnonzero(np.isin(owners, places))):
            own = model[places.searchsorted(owners[members])]
            parts = (some_of(each, batch, members) for each in (series, future))
            with silenced():
                found[:, members] = [*map(to_host, of_one_model(own, *parts, device, check))]
    failed = np.isnan(found[0]).any(axis=(1, 2)) & ~selection.failed.reshape(-1)[owners]
    checks.report_failures(failed.reshape(batch), "The Kalman filter failed", "Check the data.")
    xp = namespace(series.observations)
    return Forecast(*(xp.asarray(own.reshape(batch + own.shape[1:])) for own in found))
