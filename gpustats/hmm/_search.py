"""A whole fit: the race between its starts, and the winners' climb on all the data."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gpustats._fitting import driver, probing, racing
from gpustats._fitting.conjugate import Update
from gpustats._fitting.racing import Field, Schedule
from gpustats._fitting.stopping import Limits, Stop
from gpustats._runtime import pieces
from gpustats._runtime.arrays import FLOAT32, working_dtype
from gpustats._runtime.progress import Progress
from gpustats.hmm import _bursts, _em, _points, _race, _starts, _update
from gpustats.hmm._counter import Counter
from gpustats.hmm._probes import States
from gpustats.hmm._race import Job, Race
from gpustats.hmm._records import Counts
from gpustats.hmm._surface import Chains
from gpustats.hmm.emissions.base import of_states
from gpustats.hmm.model import Model
from gpustats.hmm.results import Fit

_PIECE_BYTES = 2**28  # of the host's, for the points and their samples


def fit(
    job: Job, first: Model, race: Race | None, update: Update, limits: Limits, bar: Progress
) -> Fit:
    """From a flat batch of starts, which others may race. It says nothing of trouble."""
    with np.errstate(all="ignore"):
        fitter = _Fitter(job, first, race, update, limits, bar)
        fits = driver.in_pieces(fitter.spans, fitter.fit, bar)
        if rest := fitter.spans[len(fits) :]:
            fits.append(_never_started(first[rest[0].start :]))
    found = _joined(fits)
    if race is None or not race.orders_states:
        return found
    model, order = _starts.in_order(found.model)
    marks = {name: of_states(getattr(found, name), order) for name in _update.Marks._fields}
    return replace(found, model=model, **marks)


def winner(
    job: Job, first: Model, race: Race | None, update: Update, limits: Limits, bar: Progress
) -> Model:
    """The start from which `fit` would take plain steps."""
    if race is None:
        return first
    with np.errstate(all="ignore"):
        found = _Fitter(job, first, race, update, limits, bar).winners(np.arange(len(first)))
    return _starts.in_order(found)[0] if race.orders_states else found


class _Fitter:
    def __init__(
        self,
        job: Job,
        first: Model,
        race: Race | None,
        update: Update,
        limits: Limits,
        bar: Progress,
    ) -> None:
        self._job, self._first, self._race, self._update = job, first, race, update
        self._limits, self._bar, self._plan = limits, bar, _race.schedule(job, first, race, limits)
        self.spans, races = _spans(job, first, self._plan, limits), self._plan.n_starts > 1
        self._count = job.counter(first, 4 if races or limits.tol is None else 1)
        if limits.tol is None and isinstance(self._count, Counter):
            _bursts.prepare(self._count, accelerating=True)
        if len(self.spans) > 1:
            self._refuse_bad_values()

    def _refuse_bad_values(self) -> None:
        """A first pass over all the data names them by the user's own index."""
        self._count(self._first, np.arange(len(self._first)))

    @cached_property
    def _surface(self) -> Chains:
        job = self._job
        single = working_dtype(job.dtype, job.sequences.observations) == FLOAT32
        return Chains(self._count, self._first, job.n_rows, single, self._update, self._bar)

    def _field(self, owners: np.ndarray) -> tuple[Field, int]:
        """The finalists, and how many of them are worth finishing at once."""
        plan, bar = self._plan, self._bar
        if self._race is None or plan.n_starts == 1:
            return Field(_points.pack(self._first[owners])[:, None], np.zeros((len(owners), 1))), 1
        try:
            field, on_sample = _race.finalists(
                self._job, self._first, owners, self._race, plan, self._update, bar
            )
        except ValueError:
            self._refuse_bad_values()
            raise
        if on_sample is None:
            return field, field.n_contenders() if plan.n_heats > 1 else 1
        field = field.within(4 * plan.margin)
        if self._race.given or self._limits.max_iter < racing.LEAST_MAX_ITER:
            return driver.leaders(self._surface, field, owners, bar), 1
        states = States(on_sample, self._first, self._job.n_rows, self._update)
        return probing.leaders(field, owners, states, on_sample, self._surface, plan.margin, bar), 1

    def winners(self, owners: np.ndarray) -> Model:
        if self._plan.n_starts == 1:
            return self._first  # It is all in one piece.
        return self._surface.models(self._field(owners)[0].points[:, 0])

    def fit(self, span: slice) -> Fit:
        owners, (max_iter, tol), bar = np.arange(span.start, span.stop), self._limits, self._bar
        if tol is None and len(owners):
            field, at_once = self._field(owners)
            points, _, *ascent = driver.finish(self._surface, field, owners, at_once, max_iter, bar)
            rows = bar.see_through(partial(self._surface.counted, points, owners))
            ran = _em.Ran(self._surface.models(points), rows, *ascent)
        else:
            start, thresholds = self.winners(owners), (tol or 0) * self._job.n_rows[span]
            n_steps = 0 if bar.interrupted else max_iter
            ran = _em.iterate(self._count, start, owners, thresholds, self._update, n_steps, bar)
            if n_steps < max_iter:
                ran.stop[ran.stop == Stop.MAX_ITER] = Stop.INTERRUPTED
        return _as_fit(ran, self._update)


def _spans(job: Job, first: Model, plan: Schedule, limits: Limits) -> list[slice]:
    if not len(first) or (plan.n_starts == 1 and limits.tol is not None):
        return [slice(0, len(first))]
    # Acceleration remembers about as much as 16 points take.
    numbers = _points.pack(first[:1]).size * max(4 * plan.n_starts, 24)
    if plan.n_starts > 1:
        rows = min(job.n_rows.mean(), 1.5 * _race.sample_size(first))
        numbers += int(rows * (2 + np.prod(job.sequences.row_shape)))
    return list(pieces.spans(len(first), _PIECE_BYTES // (8 * numbers)))


def _as_fit(ran: _em.Ran, update: Update) -> Fit:
    model, rows, n_iter, stop, history = ran
    counts = Counts.of(rows, model, _update.counted_matrices(model))
    if len(stop) > 1 and counts.emission.size:  # A member that saw no value has no fit.
        stop = np.where(counts.emission.any(axis=(1, 2)), stop, Stop.FAILED)
    history = np.where(np.arange(history.shape[1]) > n_iter[:, None], np.nan, history)
    return Fit(
        _update.with_failures(model, stop == Stop.FAILED),
        np.where(stop == Stop.FAILED, np.nan, counts.log_likelihood),
        n_iter,
        stop == Stop.CONVERGED,
        Stop.NAMES[stop],
        history,
        *_update.maximise(model, counts, update)[1],
    )


def _never_started(first: Model) -> Fit:
    count, marks = len(first), np.zeros((2, len(first), first.n_states), bool)
    stop, nothing = np.full(count, Stop.INTERRUPTED), np.full(count, np.nan)
    ascent = np.zeros(count, np.int64), stop == Stop.CONVERGED, Stop.NAMES[stop]
    return Fit(first, nothing, *ascent, nothing[:, None], *marks)


def _joined(fits: list[Fit]) -> Fit:
    if len(fits) == 1:
        return fits[0]
    width = max(fit.history.shape[1] for fit in fits)
    fields = [fit._fields() | {"history": pieces.widened(fit.history, width)} for fit in fits]
    models = [fit.model for fit in fits]
    arrays = {name: np.concatenate([own[name] for own in fields]) for name in [*fields[0]][1:]}
    return Fit(models[0]._map(lambda *parts: np.concatenate(parts), *models[1:]), **arrays)
