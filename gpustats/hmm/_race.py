"""The race between an HMM's starts, on stretches of the data if that is long."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting import racing
from gpustats._fitting.conjugate import Update
from gpustats._fitting.racing import Field, Schedule
from gpustats._fitting.stopping import Limits
from gpustats._runtime import share
from gpustats._runtime.device import Device
from gpustats._runtime.progress import Progress
from gpustats.hmm import _points, _starts, _variations
from gpustats.hmm._backend import Call
from gpustats.hmm._chunked import ChunkedRows
from gpustats.hmm._counter import Count, Counter
from gpustats.hmm._data import Sequences
from gpustats.hmm._opening import passes_for
from gpustats.hmm._passes import row_products
from gpustats.hmm._sampler import Sampler
from gpustats.hmm._surface import Chains
from gpustats.hmm.model import Model

# The products that one step of all the starts may take. Whatever its length, a run costs as much
# as so many more rows.
_PRODUCTS, _RUN_ROWS = 1e8, 200
_SAMPLE_ROWS, _ROWS_A_STATE = 4096, 256
_LEAST_STARTS, _MOST_STARTS, _MOST_SWAPS = 4, 24, 18
_STEPS, _SAMPLE_STEPS = (10, 20), (8, 12)
_TELLING = {"means", "probabilities", "rates"}  # the parameters that tell states apart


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

    def counter(self, first: Model, n_runs: int) -> Count:
        """For up to that many runs of each member."""
        if self.in_chunks:
            return self.in_chunks.counter(self.dtype, self.device, self.check)
        options = self.sequences, first, self.dtype
        return Counter(passes_for(self.call, *options, table="scratch", n_runs=n_runs), self.tasks)


class Race(NamedTuple):
    shape: _starts.Shape
    n_init: int | None
    given: frozenset[str]  # the parameters that all starts take from the first
    key: np.uint64
    orders_states: bool  # false if the user has said anything of a particular state


def sample_size(first: Model) -> int:
    return max(_SAMPLE_ROWS, _ROWS_A_STATE * first.n_states, 16 * first.emission.n_parameters)


def schedule(job: Job, first: Model, race: Race | None, limits: Limits) -> Schedule:
    """There is no race without steps to take, or if what tells the states apart is given."""
    emission, n = first.emission, first.n_states
    mixed = getattr(emission, "n_components", 1)
    alone = n * mixed == 1
    if race is None or alone or not (limits.max_iter and len(first)) or race.given & _TELLING:
        return Schedule(1, 0)
    lengths = share.all_lengths(job.n_rows).astype(np.int64)
    rows = lengths.clip(max=sample_size(first))
    each_row = row_products(first, job.sequences)
    products = (rows + _RUN_ROWS).sum() * each_row
    plan = Schedule.affordable(race.n_init, _PRODUCTS / max(products, 1), _LEAST_STARTS, rows)
    plan = plan._replace(n_starts=max(min(plan.n_starts, _MOST_STARTS * mixed), race.n_init or 1))
    if lengths.max() <= 1.5 * sample_size(first):
        plan = plan._replace(steps=_STEPS)
    else:
        plan = plan.on_sample(_SAMPLE_STEPS, first.n_parameters)
        if n > 1:
            affordable = _PRODUCTS / (_MOST_SWAPS * mixed * len(lengths) * each_row)
            plan = plan.with_rematch(sample_size(first), affordable, limits.max_iter)
    first_lap, second_lap = (min(steps, limits.max_iter) for steps in plan.steps)
    return plan._replace(steps=(first_lap, second_lap))


def finalists(
    job: Job,
    first: Model,
    owners: np.ndarray,
    race: Race,
    plan: Schedule,
    update: Update,
    bar: Progress,
) -> tuple[Field, Chains | None]:
    """And their course, if that was only a sample."""
    chain_given, sampler = "transition" in race.given, job.sampler
    sample, n_rows = _sampled(job, owners, sample_size(first), chain_given)
    on_sample = bool((n_rows[owners] != job.n_rows[owners]).any())
    if on_sample:
        update = _wary(update)

    def course_on(sample: Job, n_rows: np.ndarray) -> Chains:
        return Chains(sample.counter(first, plan.n_starts), first, n_rows, False, update, bar)

    def course_of(size: int) -> Chains:
        return course_on(*_sampled(job, owners, size, chain_given))

    course = course_on(sample, n_rows)

    def made(members: np.ndarray, recipes: list[_starts.Recipe], number: int) -> Model:
        starts = _starts.starts(job.call, sampler, members, race.shape, recipes, number, race.key)
        return _points.with_parameters(starts, first[members.repeat(len(recipes))], race.given)

    def vary(leaders: np.ndarray, members: np.ndarray, heat: int) -> np.ndarray:
        size = min(plan.n_starts, _MOST_SWAPS * race.shape.n_components)
        number, each = plan.n_starts + heat * size, members.repeat(size)
        identities = share.identities(
            each, np.tile(number + np.arange(size), len(members)), len(first)
        )
        fresh, own = (
            made(members, _starts.seeded(size), number),
            course.models(leaders.repeat(size, 0)),
        )
        points = _variations.swaps(
            own, fresh, first[each], identities, race.key, update, chain_given
        )
        return points.reshape(len(members), size, -1)

    recipes = _starts.recipes(race.shape.kind, plan.n_starts)
    others = _points.pack(made(owners, recipes[1:], 1)).reshape(len(owners), plan.n_starts - 1, -1)
    starts = np.concatenate([_points.pack(first[owners])[:, None], others], axis=1)
    kinds = np.unique([recipe.chain for recipe in recipes], return_inverse=True)[1]
    field = racing.race(
        course, starts, owners, kinds, plan, bar, vary if first.n_states > 1 else None
    )
    field = racing.rematch(course_of, field, owners, plan, bar, vary)
    return field, course if on_sample else None


def _sampled(job: Job, owners: np.ndarray, size: int, whole: bool) -> tuple[Job, np.ndarray]:
    """The job with the owners' stretches for its sequences, and how many rows each member has."""
    rows, lengths, models, *_ = job.sampler.stretches(owners, size, whole)
    sequences = Sequences.of(rows, lengths, not job.sampler.row_shape)
    tasks = sequences.arrangement.tasks()
    tasks["model"] = models
    sample = replace(job, sequences=sequences, tasks=tasks, in_chunks=None)
    return sample, np.bincount(models, lengths, len(job.n_rows))


def _wary(update: Update) -> Update:
    """What a sample never shows must still be possible in the rest of the data."""
    names = "initial", "transition", "probabilities", "events"
    least = {name: np.maximum(getattr(update.prior, name), 0.01) for name in names}
    return update._replace(prior=replace(update.prior, **least))
