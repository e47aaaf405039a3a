"""A whole fit: the race between its starts, and the winners' climb on all the data."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import pieces
from gpustats._core.arrays import FLOAT32, working_dtype
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats._core.progress import Progress
from gpustats._fitting import driver, racing
from gpustats._fitting.racing import Field, Schedule
from gpustats._fitting.stopping import Limits, Stop
from gpustats.hmm import _em, _points, _start, _update, _variations
from gpustats.hmm._chunked import ChunkedRows
from gpustats.hmm._records import Counts
from gpustats.hmm._relay import passes_for
from gpustats.hmm._sampler import Sampler
from gpustats.hmm._sequences import Sequences
from gpustats.hmm._surface import Chains
from gpustats.hmm.emissions.base import Update, of_states
from gpustats.hmm.model import Model
from gpustats.hmm.results import Fit

# The products that one step of all the starts may take. Whatever its length, a run costs as much
# as so many more rows.
_PRODUCTS, _RUN_ROWS = 1e8, 200
_SAMPLE_ROWS, _ROWS_A_STATE = 4096, 256
_LEAST_STARTS, _MOST_STARTS, _MOST_SWAPS = 4, 24, 18
_STEPS, _SAMPLE_STEPS = (10, 20), (8, 12)
_TELLING = {"means", "probabilities", "rates"}  # the parameters that tell states apart
_PIECE_BYTES = 2**28  # of the host's, for the points and their samples


@dataclass
class Job:
    """The sequences of a fit. The model of each of the `tasks` is its member."""

    call: Call
    sequences: Sequences
    tasks: np.ndarray
    in_chunks: ChunkedRows | None = None
    dtype: DTypeLike | None = None
    device: Device = None
    check: bool = True

    @cached_property
    def sampler(self) -> Sampler:
        array, row_shape = self.sequences.observations, self.sequences.row_shape
        return Sampler(self.in_chunks or array.reshape(-1, *row_shape), self.tasks)

    @cached_property
    def n_rows(self) -> np.ndarray:
        return np.bincount(self.tasks["model"], self.tasks["n_steps"])

    def counter(self, first: Model, n_runs: int) -> _em.Count:
        """For up to that many runs of each member."""
        if self.in_chunks:
            return self.in_chunks.counter(self.dtype, self.device, self.check)
        options = self.sequences, first, self.dtype
        return _em.Counter(
            passes_for(self.call, *options, table="scratch", n_runs=n_runs), self.tasks
        )


class Race(NamedTuple):
    shape: _start.Shape
    n_init: int | None
    given: frozenset[str]  # the parameters that all starts take from the first
    key: np.uint64
    orders_states: bool  # false if the user has said anything of a particular state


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
    model, order = _start.in_order(found.model)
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
    return _start.in_order(found)[0] if race.orders_states else found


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
        self._limits, self._bar, self._plan = limits, bar, _schedule(job, first, race, limits)
        self.spans, races = _spans(job, first, self._plan, limits), self._plan.n_starts > 1
        self._count = job.counter(first, 4 if races or limits.tol is None else 1)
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
            field, on_sample = _finalists(
                self._job, self._first, owners, self._race, plan, self._update, bar
            )
        except ValueError:
            self._refuse_bad_values()
            raise
        if on_sample:
            return driver.leaders(self._surface, field.within(4 * plan.margin), owners, bar), 1
        return field, field.n_contenders() if plan.n_heats > 1 else 1

    def winners(self, owners: np.ndarray) -> Model:
        if self._plan.n_starts == 1:
            return self._first  # It is all in one piece.
        return self._surface.models(self._field(owners)[0].points[:, 0])

    def fit(self, span: slice) -> Fit:
        owners, (max_iter, tol), bar = np.arange(span.start, span.stop), self._limits, self._bar
        if tol is None and len(owners):
            field, at_once = self._field(owners)
            points, _, *ascent = driver.finish(self._surface, field, owners, at_once, max_iter, bar)
            ran = _em.Ran(
                self._surface.models(points), self._surface.counted(points, owners), *ascent
            )
        else:
            start, thresholds = self.winners(owners), (tol or 0) * self._job.n_rows[span]
            n_steps = 0 if bar.interrupted else max_iter
            ran = _em.iterate(self._count, start, owners, thresholds, self._update, n_steps, bar)
            if n_steps < max_iter:
                ran.stop[ran.stop == Stop.MAX_ITER] = Stop.INTERRUPTED
        return _as_fit(ran, self._update)


def _sample_size(first: Model) -> int:
    return max(_SAMPLE_ROWS, _ROWS_A_STATE * first.n_states, 16 * first.emission.n_parameters)


def _schedule(job: Job, first: Model, race: Race | None, limits: Limits) -> Schedule:
    """There is no race without steps to take, or if what tells the states apart is given."""
    emission, n = first.emission, first.n_states
    alone = n == 1 and getattr(emission, "n_components", 1) == 1
    if race is None or alone or not (limits.max_iter and len(first)) or race.given & _TELLING:
        return Schedule(1, 0)
    rows = job.n_rows.astype(np.int64).clip(max=_sample_size(first))
    products = (
        (rows + _RUN_ROWS).sum()
        * n
        * (n + 16 + emission._n_entries * bool(job.sequences.row_shape))
    )
    plan = Schedule.affordable(race.n_init, _PRODUCTS / max(products, 1), _LEAST_STARTS)
    plan = plan._replace(n_starts=max(min(plan.n_starts, _MOST_STARTS), race.n_init or 1))
    long = job.n_rows.max() > 1.5 * _sample_size(first)
    plan = (
        plan.on_sample(_SAMPLE_STEPS, first.n_parameters) if long else plan._replace(steps=_STEPS)
    )
    first_lap, second_lap = (min(steps, limits.max_iter) for steps in plan.steps)
    return plan._replace(steps=(first_lap, second_lap))


def _spans(job: Job, first: Model, plan: Schedule, limits: Limits) -> list[slice]:
    if not len(first) or (plan.n_starts == 1 and limits.tol is not None):
        return [slice(0, len(first))]
    # Acceleration remembers about as much as 16 points take.
    numbers = _points.pack(first[:1]).size * max(4 * plan.n_starts, 24)
    if plan.n_starts > 1:
        rows = min(job.n_rows.mean(), 1.5 * _sample_size(first))
        numbers += int(rows * (2 + np.prod(job.sequences.row_shape)))
    return list(pieces.spans(len(first), _PIECE_BYTES // (8 * numbers)))


def _finalists(
    job: Job,
    first: Model,
    owners: np.ndarray,
    race: Race,
    plan: Schedule,
    update: Update,
    bar: Progress,
) -> tuple[Field, bool]:
    """And whether they have seen only a sample."""
    chain_given, sampler = "transition" in race.given, job.sampler
    rows, lengths, models = sampler.stretches(owners, _sample_size(first), whole=chain_given)
    n_rows = np.bincount(models, lengths, len(first))
    on_sample = bool((n_rows[owners] != job.n_rows[owners]).any())
    sequences = Sequences.of(rows, lengths, not sampler.row_shape)
    tasks = sequences.arrangement.tasks()
    tasks["model"] = models
    if on_sample:
        update = _wary(update)
    count = replace(job, sequences=sequences, tasks=tasks, in_chunks=None).counter(
        first, plan.n_starts
    )
    course = Chains(count, first, n_rows, False, update, bar)

    def made(members: np.ndarray, recipes: list[_start.Recipe], number: int) -> Model:
        starts = _start.starts(sampler, members, race.shape, recipes, number, race.key)
        return _points.with_parameters(starts, first[members.repeat(len(recipes))], race.given)

    def vary(leaders: np.ndarray, members: np.ndarray, heat: int) -> np.ndarray:
        size = min(plan.n_starts, _MOST_SWAPS)
        number, each = plan.n_starts + heat * size, members.repeat(size)
        identities = each + len(first) * np.tile(number + np.arange(size), len(members))
        fresh, own = (
            made(members, _start.seeded(size), number),
            course.models(leaders.repeat(size, 0)),
        )
        points = _variations.swaps(
            own, fresh, first[each], identities, race.key, update, chain_given
        )
        return points.reshape(len(members), size, -1)

    recipes = _start.recipes(race.shape.kind, plan.n_starts)
    others = _points.pack(made(owners, recipes[1:], 1)).reshape(len(owners), plan.n_starts - 1, -1)
    starts = np.concatenate([_points.pack(first[owners])[:, None], others], axis=1)
    kinds = np.unique([recipe.chain for recipe in recipes], return_inverse=True)[1]
    field = racing.race(
        course, starts, owners, kinds, plan, bar, vary if first.n_states > 1 else None
    )
    return field, on_sample


def _wary(update: Update) -> Update:
    """What a sample never shows must still be possible in the rest of the data."""
    names = "initial", "transition", "probabilities", "events"
    least = {name: np.maximum(getattr(update.prior, name), 0.01) for name in names}
    return update._replace(prior=replace(update.prior, **least))


def _as_fit(ran: _em.Ran, update: Update) -> Fit:
    model, rows, n_iter, stop, history = ran
    counts = Counts.of(rows, model, _update.counted_matrices(model))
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
