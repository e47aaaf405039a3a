"""The default start: a race between starts of several kinds, on a sample if the data is long."""

import copy
import math

import numpy as np

from gpustats._fitting import driver, racing, scales
from gpustats._fitting.racing import Field, Schedule
from gpustats._runtime import executor, pieces, share
from gpustats._runtime.executor import Cost
from gpustats._runtime.progress import Progress
from gpustats._runtime.tables import pick
from gpustats.mixture import _columns, _starts, _variations
from gpustats.mixture._data import Data
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._probes import RareClusters
from gpustats.mixture._records import Rows
from gpustats.mixture._starts import Starter
from gpustats.mixture._surface import RACE_GAIN, Mixtures

# One step of all the starts may take these products, a millisecond or two on an H100, or else as
# much as half a pass over the data.
_PRODUCTS = 1e9
_RUN_ROWS = 200  # Whatever its length, a run costs as much as so many more rows.
_LEAST_STARTS, _MOST_SWAPS = 6, 32
_ROWS_A_PARAMETER, _LEAST_SAVING = 16, 4
_SAMPLE_STEPS = 8, 12
_IDLE = 0.01  # On a sample, a runner rests once a step gains less than this part of the margin.


def race_rows(data: Data, layout: ParameterLayout) -> int:
    """The most rows of one member that the race sees."""
    each = 32 if layout.diagonal else 8 * (layout.n_dims + 1)
    size = max(_starts.sketch_size(layout.n_components, data.longest), each * layout.n_components)
    # With few rows for each parameter, a race is won by whichever start best fits the noise.
    size = max(size, min(_ROWS_A_PARAMETER * layout.n_parameters, data.longest // _LEAST_SAVING))
    return _or_all(data, size)


def _or_all(data: Data, size: int) -> int:
    """A sample of most of the rows would save little."""
    return size if data.longest > 1.5 * size else data.longest


def schedule(data: Data, layout: ParameterLayout, n_init: int | None, max_iter: int) -> Schedule:
    if layout.n_components == 1:
        return Schedule(1, 0)
    lengths, size = share.all_lengths(data.members["n_rows"]), race_rows(data, layout)
    rows, row_products = lengths.clip(max=size), math.prod(layout.sums_shape)
    products = (rows + _RUN_ROWS).sum() * row_products
    half_a_pass = lengths.sum() / max(2 * rows.sum(), 1)
    n_starts = max(_PRODUCTS / max(products, 1), half_a_pass)
    plan = Schedule.affordable(n_init, n_starts, _LEAST_STARTS, rows)
    if size >= data.longest:
        return plan
    affordable = _PRODUCTS / (_MOST_SWAPS * len(lengths) * row_products)
    plan = plan.on_sample(_SAMPLE_STEPS, layout.n_parameters)
    return plan.with_rematch(size, affordable, max_iter)


class Search:
    """The race for one piece of the data. `units` (B, D) are those of the floor."""

    def __init__(
        self,
        data: Data,
        owners: np.ndarray,
        layout: ParameterLayout,
        share: float,
        units: np.ndarray | None,
        key: np.uint64,
    ) -> None:
        self._data, self._owners, self._layout, self._key = data, owners, layout, key
        self._share, self._units = share, units
        size = race_rows(data, layout)
        self.on_sample = size < data.longest
        data.derive(_columns.robust_variances)  # A sample has the scales of all the data.
        if not layout.diagonal:
            data.derive(_columns.correlations)
        at_hand = data.is_whole and data.sample.lazy is None
        self._arena = data if at_hand and not self.on_sample else self._sampled(size)

    def finalists(self, plan: Schedule, bar: Progress) -> Field:
        """With their scores on all the data."""
        floor = self._layout, self._share, self._units
        kinds, n_swaps = np.resize(_starts.TURNS, plan.n_starts), min(plan.n_starts, _MOST_SWAPS)
        least_gain = _IDLE * plan.margin if self.on_sample else RACE_GAIN
        course, starts = Mixtures(self._arena, *floor, bar, least_gain), self._starts(kinds)

        def vary(leaders: np.ndarray, owners: np.ndarray, heat: int) -> np.ndarray:
            members = self._restarts(owners, np.array([heat]))
            spots = _columns.some_rows(self._arena, members, n_swaps, self._key)
            return _variations.swaps(self._layout, leaders, spots, members["identity"], self._key)

        def course_of(size: int) -> Mixtures:
            return Mixtures(self._sampled(_or_all(self._data, size)), *floor, bar, least_gain)

        field = racing.race(course, starts, self._owners, kinds, plan, bar, vary)
        field = racing.rematch(course_of, field, self._owners, plan, bar, vary)
        if self.on_sample:
            field = field.within(4 * plan.margin)
            if plan.n_starts > 1 and not bar.interrupted:
                field = self._with_mended(course, field)
                field = self._from_all_rows(field.points[:, 0]).beside(field)
                surface = Mixtures(self._data, *floor, bar)
                field = driver.leaders(surface, field, self._owners, bar)
                rare = RareClusters(self._data, self._layout, surface, self._arena.longest)
                rare.improve(field, self._owners, plan.margin, bar)
        return field

    def _with_mended(self, course: Mixtures, field: Field) -> Field:
        """A component on a few rows of the sample has found a rare cluster, or else noise. All the
        rows can tell, so a finalist that has one also runs without it."""
        for points in field.points.swapaxes(0, 1):
            if (flawed := course.flawed(points, self._owners)).any():
                mended = _variations.mended(self._layout, points, flawed)
                field = field.beside(Field(mended[:, None], np.zeros((len(mended), 1))))
        return field

    def _from_all_rows(self, leaders: np.ndarray) -> Field:
        """A start by k-means, which unlike the finalists has not learnt the noise of the sample.

        It measures in the deviations within the leader's components, as the whole data's would
        shrink the very columns that tell them apart.
        """
        parts = self._layout.split(leaders)
        own = np.broadcast_to(self._layout.variances(parts.covariances), parts.means.shape)
        within = scales.typical(own, np.exp(parts.log_weights))
        data, members = self._data, pick(self._data.members, self._owners)
        starter = Starter(data, members, self._layout, self._share, self._units, self._key)
        points = data.call.fetch(starter.by(_starts.THOROUGH, within).parameters)
        return Field(points[:, None], np.zeros((len(points), 1)))

    def _restarts(self, owners: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        members = pick(self._arena.members, owners.repeat(len(numbers)))
        members["identity"] += self._data.n_in_batch * np.tile(numbers, len(owners))
        return members

    def _starts(self, kinds: np.ndarray) -> np.ndarray:
        arena, layout = self._arena, self._layout
        starts = np.empty((len(self._owners), len(kinds), layout.size))
        for numbers, method, whitened in _starts.racers(kinds):
            n_bytes = len(numbers) * _starts.scratch_bytes(arena, layout, tries=1)
            for span in executor.cut(arena.call, len(starts), Cost(n_bytes)):
                members = self._restarts(self._owners[span], numbers)
                starter = Starter(arena, members, layout, self._share, self._units, self._key)
                runs = starter.by(method, whitened=np.resize(whitened, len(members)))
                found = arena.call.fetch(runs.parameters)
                starts[span, numbers] = found.reshape(-1, len(numbers), layout.size)
        return starts

    def _sampled(self, size: int) -> Data:
        """The data with a weighted sample in place of each owner's rows."""
        data, call, owners = self._data, self._data.call, self._owners
        members, points, weights, total = pick(data.members, owners), [], [], 0
        frames = np.stack([data.columns.means, data.columns.variances**-0.5], axis=1)[owners]
        for chosen, x, own in _columns.drawn_rows(data, members, size, self._key, frames):
            own = call.fetch(own) * members["weight_unit"][chosen, None]
            members["first_row"][chosen] = total + own.shape[1] * np.arange(len(own))
            members["weight_unit"][chosen] = own.max(axis=1)
            points.append(x.reshape(-1, data.n_dims))
            weights.append(own.ravel())
            total += own.size
        members["first_entry"], members["n_rows"] = (
            members["first_row"],
            members["n_rows"].clip(max=size),
        )
        sample = copy.copy(data)
        sample.members, sample.longest, sample.sampled = pick(data.members), size, size
        sample.members[owners] = members
        rows = pieces.concatenate(points), call.send(np.concatenate(weights))
        sample.rows = Rows(*rows, data.rows.most_missing, data.rows.specialise)
        return sample
