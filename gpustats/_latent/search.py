"""A whole fit: the race between its starts, and the winners' climb on all the data."""

import functools
from typing import NamedTuple

import numpy as np

from gpustats._fitting import driver, probing, racing
from gpustats._fitting.conjugate import Prior
from gpustats._fitting.racing import Field, Schedule
from gpustats._fitting.stopping import Limits, Stop
from gpustats._fitting.surface import Ascent
from gpustats._latent import guesses, marks, packing, probes, screening, stationary
from gpustats._latent.marks import Marks
from gpustats._latent.outline import BACKGROUND, Outline, Values
from gpustats._latent.records import Mode
from gpustats._latent.rows import Rows
from gpustats._latent.sample import WINDOW, Sample
from gpustats._latent.source import Pass, Source
from gpustats._latent.spans import spans_of
from gpustats._latent.starts import MOST_VARIATIONS, Starter
from gpustats._latent.stepping import Maximiser
from gpustats._latent.structure import Structure, structure_of
from gpustats._latent.surface import Likelihood
from gpustats._latent.worst import Worst
from gpustats._runtime import pieces, share
from gpustats._runtime.arrays import FLOAT64, to_host
from gpustats._runtime.joining import joined
from gpustats._runtime.progress import Progress

_PIECE_BYTES = 2**29  # of the host's, for the points and the samples
_SAMPLE_ROWS, _ROWS_A_PARAMETER = 8192, 16
# The sums that one step of all the starts may add to. A run costs as much as so many more rows.
_SUMS, _RUN_ROWS, _LEAST_STARTS = 3e8, 100, 6
_STEPS, _SAMPLE_STEPS = (10, 20), (10, 15)
_MOST_RACES, _STEPS_ON_ALL = 2, 8  # on samples with outliers, and of their finalists


class Settings(NamedTuple):
    limits: Limits
    n_init: int | None
    prior: Prior | None
    key: np.uint64
    reg_covar: float | None = None
    reg_relative: bool = False


class Outcome(NamedTuple):
    """For a flat batch."""

    values: Values
    log_likelihood: np.ndarray
    n_iter: np.ndarray
    stop: np.ndarray
    history: np.ndarray
    marks: Marks
    unusable: np.ndarray


class Job:
    """The data of some members, whose numbers are the `point` of its sorted spans."""

    def __init__(self, source: Source, rows: Rows, spans: np.ndarray, count: int) -> None:
        self.source, self.rows, self.spans, self.count = source, rows, spans, count
        self.sizes = np.bincount(spans["point"], spans["n_rows"], count)

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        n_rows, weight = (
            np.bincount(self.spans["point"], own, self.count)
            for own in self.rows.totals(self.spans)
        )
        return n_rows, weight

    def part(self, span: slice) -> "Job":
        if span == slice(0, self.count):
            return self
        owners = np.arange(span.start, span.stop)
        return Job(self.source, self.rows, spans_of(self.spans, owners), len(owners))

    def sample(self, most: int) -> Sample:
        return Sample(self.rows, self.spans, self.count, most)


def fit(
    job: Job, outline: Outline, values: Values, is_start: bool, settings: Settings, bar: Progress
) -> Outcome:
    """The `values` are the start, or else only what is held. It says nothing of trouble."""
    structure = structure_of(outline)
    most = WINDOW if is_start else max(_SAMPLE_ROWS, _ROWS_A_PARAMETER * outline.n_parameters)
    schedule = None if is_start else _schedule(job, structure, settings, most)
    n_starts = schedule.n_starts if schedule else 1
    length = min(job.sizes.max(initial=0), most)
    numbers = (structure.size + structure.n_sums) * max(4 * n_starts, 24)
    numbers += int(length * (job.rows.arrays.n_columns + 2) * (8 + n_starts // 2))
    spans = list(pieces.spans(job.count, _PIECE_BYTES // (8 * numbers)))

    def fit_piece(span: slice) -> Outcome:
        own = {name: array[span] for name, array in values.items()}
        fitter = _Fitter(job.part(span), structure, own, most, schedule, settings, bar)
        return fitter.fit((np.arange(span.start, span.stop), job.count))

    with np.errstate(all="ignore"):
        found = driver.in_pieces(spans, fit_piece, bar) if job.count else []
    done = sum(len(own.stop) for own in found)
    rest = {name: np.where(is_start, array[done:], np.nan) for name, array in values.items()}
    return joined(found + [_never_started(outline, rest)] * (done < job.count or not found))


def _schedule(job: Job, structure: Structure, settings: Settings, most: int) -> Schedule:
    outline, sizes = structure.outline, share.all_lengths(job.sizes.astype(np.int64))
    if outline.n_all == 1 or not settings.limits.max_iter or not len(sizes):
        return Schedule(1, 0)
    seen = np.minimum(sizes, most)
    row_cost = structure.n_sums + 20 * outline.n_all * outline.n_dims
    cost = (seen + _RUN_ROWS).sum() * row_cost
    found = Schedule.affordable(settings.n_init, _SUMS / cost, _LEAST_STARTS, seen)._replace(
        steps=_STEPS
    )
    if not (sizes > most).any():
        return found
    found = found.on_sample(_SAMPLE_STEPS, outline.n_parameters)
    affordable = _SUMS / (MOST_VARIATIONS * len(sizes) * row_cost)
    return found.with_rematch(most, affordable, settings.limits.max_iter)


def _never_started(outline: Outline, values: Values) -> Outcome:
    count = len(values[outline.gates[0]])
    none, nothing = np.zeros((count, outline.n_classes), bool), np.full(count, np.nan)
    clean = Marks(np.ones(none.shape), none, none, none[:, 0], none[:, 0])
    return Outcome(
        values,
        nothing,
        np.zeros(count, np.int64),
        np.full(count, Stop.INTERRUPTED),
        nothing[:, None],
        clean,
        none[:, 0],
    )


class _Fitter:
    """Of one piece. Without a schedule, the values are its start."""

    def __init__(
        self,
        job: Job,
        structure: Structure,
        values: Values,
        most: int,
        schedule: Schedule | None,
        settings: Settings,
        bar: Progress,
    ) -> None:
        self._job, self._structure, self._values, self._bar = job, structure, values, bar
        self._schedule, self._settings, self._owners = schedule, settings, np.arange(job.count)
        self._maximiser = Maximiser(structure, settings.prior)
        self._maximiser.prepare(job.source.call, accelerates=settings.limits.tol is None)
        self._sample = sample = job.sample(most)
        self._first = first = packing.pack(structure, values, sample.frame(*settings[-2:]))
        self._totals = job.totals()
        self._unusable = self._totals[0] == 0
        if schedule:
            self._unusable |= sample.lacks_rows(structure.outline.n_classes)
            guesses.fill(structure, first, sample)
        stationary.settle(structure, first)
        self._surface = Likelihood(job.source, job.spans, self._maximiser, first, self._totals, bar)

    @functools.cached_property
    def _on_sample(self) -> Source:
        return self._source_of(self._sample)

    def _source_of(self, sample: Sample) -> Source:
        return Source(self._job.source.call, sample.arrays, self._structure.outline)

    def fit(self, members: tuple[np.ndarray, int]) -> Outcome:
        (max_iter, tol) = self._settings.limits
        surface = self._surface
        owners = self._owners
        bar = self._bar
        field, at_once = Field(self._first[:, None], np.zeros((len(owners), 1))), 1
        if self._schedule:
            self._screen(surface.sums(self._first, owners)[:, 0])
            field, at_once = self._race(self._schedule, members)
        if tol is None:
            found = driver.finish(surface, field, owners, at_once, max_iter, bar)
        else:
            n_steps = 0 if bar.interrupted else max_iter
            found = surface.plain(field.points[:, 0], owners, tol * surface.weight, n_steps)
            found.stop[(found.stop == Stop.MAX_ITER) & (n_steps < max_iter)] = Stop.INTERRUPTED
        if not self._schedule:
            self._screen(found.value)
        return bar.see_through(functools.partial(self._outcome, found))

    def _screen(self, values: np.ndarray) -> None:
        screening.refuse(
            self._job.rows, self._job.spans, self._structure, self._first, ~np.isfinite(values)
        )

    def _race(self, schedule: Schedule, members: tuple[np.ndarray, int]) -> tuple[Field, int]:
        """The finalists, and how many of them are worth finishing at once."""
        owners, bar, surface = self._owners, self._bar, self._surface
        field, course = self._finalists(self._sample, self._on_sample, owners, schedule, members)
        if self._sample.is_whole:
            return field, field.n_contenders() if schedule.n_heats > 1 else 1
        if schedule.n_starts == 1 or self._settings.limits.max_iter < racing.LEAST_MAX_ITER:
            return driver.leaders(surface, field, owners, bar), 1
        if probes.can_probe(self._structure):
            classes = probes.Classes(course, self._first, surface)
            field = probing.leaders(field, owners, classes, course, surface, schedule.margin, bar)
        else:
            field = driver.leaders(surface, field, owners, bar)
        if not self._structure.outline.is_chain and not bar.interrupted:
            with bar.until_interrupted():
                self._race_with_outliers(field, schedule._replace(rematch_rows=0), members)
        return field, 1

    def _finalists(
        self,
        sample: Sample,
        source: Source,
        owners: np.ndarray,
        schedule: Schedule,
        members: tuple[np.ndarray, int],
    ) -> tuple[Field, Likelihood]:
        """Of a race on that sample, and its course."""
        first, key, bar = self._first, self._settings.key, self._bar
        starter = Starter(source, self._structure, sample, first, members, key, bar)
        course = self._course(sample, source)
        starts = starter.starts(owners, schedule.n_starts)
        kinds = np.arange(schedule.n_starts) % len(starter.kinds)
        vary = functools.partial(starter.variations, n_starts=schedule.n_starts)
        field = racing.race(course, starts, owners, kinds, schedule, bar, vary)
        last = course
        if schedule.rematch_rows:
            field, longer = _woken(field, owners, course), functools.cache(self._longer_course)
            field = racing.rematch(longer, field, owners, schedule, bar, vary)
            last = course if bar.interrupted else longer(schedule.rematch_rows)
        if sample.is_whole:
            return field, course
        return _woken(field.within(4 * schedule.margin), owners, last), course

    def _course(self, sample: Sample, source: Source) -> Likelihood:
        totals = (sample.weights > 0).sum(axis=1), sample.weights.sum(axis=1)
        return Likelihood(source, sample.spans, self._maximiser, self._first, totals, self._bar)

    def _longer_course(self, size: int) -> Likelihood:
        sample = self._job.sample(size)
        return self._course(sample, self._source_of(sample))

    def _race_with_outliers(
        self, field: Field, schedule: Schedule, members: tuple[np.ndarray, int]
    ) -> None:
        """A few gross outliers can decide which maximum is highest, and a sample lacks most.
        So their members race again on a sample that has them all. The field admits the best."""
        surface, outline, bar = self._surface, self._structure.outline, self._bar
        own = np.flatnonzero(
            (self._job.sizes > self._sample.counts) & np.isfinite(field.scores[:, 0])
        )
        for _ in range(_MOST_RACES):
            if not len(own):
                break
            worst = surface.worst(field.points[own, 0], own)
            matter = worst.outweigh(surface.weight[own], outline.n_dims)
            if not len(own := own[matter]):
                break
            worst = Worst._make(array[matter] for array in worst)
            sample = self._sample.with_worst(worst, own, surface.weight[own])
            rivals = self._finalists(sample, self._source_of(sample), own, schedule, members)[0]
            runners = np.hstack([field.points[own, :1], rivals.points])
            points, scores = racing.lap(surface, runners, own, _STEPS_ON_ALL)
            if bar.interrupted:
                break
            field.points[own, 0], field.scores[own, 0] = points[:, 0], scores[:, 0]
            own = own[field.admit(own, Field(points[:, 1:], scores[:, 1:])) > schedule.margin]

    def _outcome(self, found: Ascent) -> Outcome:
        structure, surface, outline = self._structure, self._surface, self._structure.outline
        values = packing.tidied(outline, packing.unpack(structure, found.points), self._values)
        seen = marks.of(
            structure,
            found.points,
            surface.sums(found.points, self._owners),
            self._sample,
            surface.goal.row,
        )
        if self._schedule and outline.n_classes > 1:
            order = self._order(found.points)
            values = reordered(outline, values, order)
            seen = Marks._make(np.take_along_axis(a, order, 1) if a.ndim > 1 else a for a in seen)
        failed = (found.stop == Stop.FAILED) | self._unusable

        def blanked(array: np.ndarray, blank: float | bool = np.nan) -> np.ndarray:
            return np.where(failed, blank, array.T).T

        history = np.where(
            np.arange(found.history.shape[1]) > found.n_iter[:, None], np.nan, found.history
        )
        return Outcome(
            {name: blanked(array) for name, array in values.items()},
            *(
                blanked(found.value),
                blanked(found.n_iter, 0),
                blanked(found.stop, Stop.FAILED),
                blanked(history),
            ),
            Marks(blanked(seen.counts), *(blanked(own, False) for own in seen[1:])),
            self._unusable,
        )

    def _order(self, points: np.ndarray) -> np.ndarray:
        """By the mean of the first column in each class."""
        sample, source, n = self._sample, self._on_sample, self._structure.outline.n_classes
        own = Pass(source, self._structure, spans_of(sample.spans, self._owners), len(points))
        shares = np.zeros((*sample.weights.shape, n))
        inside = np.arange(shares.shape[1]) < sample.counts[:, None]
        shares[inside] = to_host(
            own.columns(source.call.send(points), Mode.SOFT, slice(1, 1 + n), FLOAT64)
        )
        x = (sample.x[0] - sample.medians[0, :, None])[:, None]
        return ((np.nan_to_num(x) @ shares) / (~np.isnan(x) @ shares))[:, 0].argsort(
            axis=1, kind="stable"
        )


def _woken(field: Field, owners: np.ndarray, course: Likelihood) -> Field:
    """What a sample happens to lack must stay possible."""
    flat = field.points.reshape(-1, field.points.shape[2])
    woken = course.woken(flat, owners.repeat(field.scores.shape[1]))
    return field._replace(points=woken.reshape(field.points.shape))


def reordered(outline: Outline, values: Values, order: np.ndarray) -> Values:
    """With each member's classes in that order. A background stays last."""
    every = np.pad(order, [(0, 0), (0, outline.has_background)], constant_values=outline.n_classes)
    found = dict(values)
    for name, array in values.items():
        axes = {"transition": (-1, -2), "weights": (-1,), "initial": (-1,)}.get(name, (1,))
        for axis in () if name in BACKGROUND else axes:
            own = every if name in outline.gates else order
            index = np.moveaxis(
                own.reshape(len(own), *[1] * (array.ndim - 2), own.shape[1]), -1, axis
            )
            found[name] = np.take_along_axis(found[name], index, axis)
    if outline.n_gate_predictors is not None and not outline.is_chain:
        found["weights"] = found["weights"] - found["weights"][..., :1]
    return found
