"""A whole fit: every start of every member as one batch, in pieces, and the best of each."""

import copy
from collections.abc import Iterable

import numpy as np

from gpustats._fitting import driver
from gpustats._fitting.lbfgs import MEMORY, StoppingRule, maximise
from gpustats._fitting.racing import Field, Schedule
from gpustats._fitting.stopping import Stop
from gpustats._fitting.surface import Ascent
from gpustats._runtime import pieces, share, ties
from gpustats._runtime.arrays import FLOAT32, to_host
from gpustats._runtime.progress import Progress
from gpustats.gp import _periodogram, _priors, _starts
from gpustats.gp._backend import Call
from gpustats.gp._bounds import Bounds, checked_ends, full_names
from gpustats.gp._likelihoods import likelihoods_of
from gpustats.gp._records import NOISE, TASK, magnitude
from gpustats.gp._scales import Owners, Scales
from gpustats.gp._starts import CANDIDATES, Starter
from gpustats.gp._vecchia.sets import Memo
from gpustats.gp.covariances import HALF_TURN, upright
from gpustats.gp.model import Covariance
from gpustats.gp.posterior import Posterior

# The products that one round of all the starts may take. A run costs as if it had more points.
_PRODUCTS, _RUN_POINTS = 4e9, 16
_POINTS = 2e6  # that one round may see, where no sample is taken
_LEAST_STARTS, _MOST_STARTS, _SAMPLE_POINTS = 3, 12, 512
_FILLING = 4096  # So many owners keep a card busy with one run each.
_MOST_RETURNS, _WORTH_A_RETURN = 3, 1e-3  # nats
_PRESSURE = 0.05  # nats for a factor of e, above which a bound holds a fit back
_ROUNDING = 1e-14  # of the prior variance, for each point
_ON_NOISE_FLOOR = -1  # A stop code until a fit is settled: no bound holds it but the least noise.


class Fitter:
    """An owner has one set of hyperparameters: a member, or a pool that shares them.

    The noise of `start` is where the search begins, unless it is held or `guess_noise` is set.
    """

    def __init__(
        self,
        call: Call,
        start: Posterior,
        owners: Owners,
        held: list[str],
        n_init: int | None,
        guess_noise: bool,
        memo: Memo,
    ) -> None:
        self._call, self._start, self._data = call, start, start._as_regression()
        data, n_dims = self._data, self._data.x.shape[-1]
        self._layout = layout = start.covariance._derive(_priors.layout_of, n_dims)
        self._owners, self._shape = owners, owners.shape
        self._held, width = held, len(layout.powers)
        given = _priors.build(start.covariance, start.noise, start.mean, n_dims).rows
        self._given = given.reshape(-1, width)[owners.firsts]
        if guess_noise:
            self._given[:, NOISE] = np.nan
        self._free = np.zeros(width, bool)
        for name, places in layout.places.items():
            self._free[places] = name not in held
        if not self._free.any():
            raise ValueError(
                "Every hyperparameter is held, so there is nothing to fit: use condition."
            )
        self._limits = np.full((2, *self._given.shape), np.nan)
        self._scales = Scales.of(data, start.mean.reshape(-1) if "mean" in held else None, owners)
        self._periodic = _starts.periodic_columns(layout, self._free, n_dims)
        self._n_starts = _n_starts(
            share.all_lengths(data.member_rows()[1]), n_init, bool(self._periodic)
        )
        # Owners take turns, but one that has every member has all its candidates at once.
        n_copies = max(self._n_starts * CANDIDATES, 3 * width) + 1
        self._likelihoods = likelihoods_of(call, start, owners, n_copies, self._n_starts, memo)

    def limit(self, bounds: Bounds) -> None:
        """Keeps the user's bounds as rows of priors, with NaN where there are none."""
        views = self._layout.split(self._limits.reshape(2, *self._shape, len(self._free)))
        for key, pair in bounds.items():
            for name in full_names(self._start.covariance, key, "bounds", "noise", "mean"):
                ends = checked_ends(pair, key, views[name].shape[1:])
                views[name][...] = 1 / ends[::-1] if _priors.is_per_column(name) else ends
        for place in self._layout.angles:  # The logarithm of a small angle could not pass zero.
            self._given[:, place] += HALF_TURN * (self._free & np.isnan(self._limits[0]))[:, place]

    def run(self, rule: StoppingRule, bar: Progress, owners: np.ndarray | None = None) -> Ascent:
        """The best of those owners, or of all. Its points are rows of priors."""
        owners, width = np.arange(len(self._given)) if owners is None else owners, len(self._free)
        spans = self._likelihoods.spans(
            max(self._n_starts, width // 8) * 8 * (width + 3) * (2 * MEMORY + 30), owners
        )
        found = driver.in_pieces(
            spans if len(owners) else (), lambda span: self._fit(owners[span], rule, bar), bar
        )
        if rest := spans[len(found) :]:
            found.append(_never_started(self._starter(owners[rest[0].start :]).given))
        n_values = 1 + max(int(own.n_iter.max(initial=0)) for own in found)
        return pieces.concatenate(
            [own._replace(history=pieces.widened(own.history, n_values)) for own in found]
        )

    def _starter(self, owners: np.ndarray, periodic: Iterable[int] = ()) -> Starter:
        data, scales = self._data, Scales._make(array[owners] for array in self._scales)
        periods = {}
        if periodic:  # A pool's are those of its longest member.
            by_length = np.lexsort([-data.member_rows()[1], self._owners.of_members])
            longest = self._owners._replace(members=by_length).firsts[owners]
            periods = {column: _periodogram.periods(data, longest, column) for column in periodic}
        return Starter(self._layout, self._given[owners], self._free, scales, periods)

    def _fit(self, owners: np.ndarray, rule: StoppingRule, bar: Progress) -> Ascent:
        starter = self._starter(owners, self._periodic)
        bounds = starter.bounds(1e-6 if self._start._settings.dtype == FLOAT32 else 1e-10)
        bounds = np.where(np.isnan(self._limits[:, owners]), bounds, self._limits[:, owners])
        bounds = np.where(self._free, bounds, starter.given)
        pool = starter.candidates(max(self._n_starts, 2))
        pool.clip(*bounds[:, :, None, None], out=pool)
        self._likelihoods.follow(owners, starter.given if self._n_starts == 1 else starter.usual)
        if self._n_starts == 1:
            pool = pool.reshape(len(owners), 1, -1, pool.shape[-1])
        elif rule.max_iter and (trial := self._on_sample(owners)) is not None:
            self._likelihoods.objective(owners, 1)  # It refuses what the memory cannot hold.
            pool = trial[0]._finalists(trial[1], pool, bounds, rule, bar)
            self._likelihoods.follow(owners, pool[:, 0, 0])
        found = self._best(owners, self._likeliest(owners, pool)[0], bounds, rule, bar)

        with bar.until_interrupted():
            for _ in range(_MOST_RETURNS):
                if bar.interrupted or not len(
                    own := self._likelihoods.follow(owners, found.points)
                ):
                    break
                again = self._best(owners[own], found.points[own, None], bounds[:, own], rule, bar)
                found = found.continued(own, again)
            found = self._with_strays_returned(owners, found, starter, bounds, rule, bar)
            if self._start._settings.dtype != FLOAT32:
                found = self._with_least_noise(owners, found, bounds, rule, bar)
        found.stop[found.stop == _ON_NOISE_FLOOR] = Stop.BOUNDED
        return found

    def _with_strays_returned(
        self,
        owners: np.ndarray,
        found: Ascent,
        starter: Starter,
        bounds: np.ndarray,
        rule: StoppingRule,
        bar: Progress,
    ) -> Ascent:
        """Where a hyperparameter has strayed, the slope is too slight to show a way back up."""
        going = np.arange(len(owners))
        for _ in range(_MOST_RETURNS):
            going = going[found.stop[going] == Stop.CONVERGED]
            probes = starter.probes(found.points)[going].clip(*bounds[:, going, None])
            if bar.interrupted or not probes.size:
                break
            starts, values = self._likeliest(owners[going], probes[:, None])
            better = values[:, 0] > found.value[going] + _WORTH_A_RETURN
            if len(going := going[better]):
                again = self._best(owners[going], starts[better], bounds[:, going], rule, bar)
                found = found.replaced(going, again)
        return found

    def _with_least_noise(
        self,
        owners: np.ndarray,
        found: Ascent,
        bounds: np.ndarray,
        rule: StoppingRule,
        bar: Progress,
    ) -> Ascent:
        """Lets a noise that our bound held go down to where float64 cannot tell it from none."""
        noise, bounds = found.points[:, NOISE], bounds.copy()
        floored = found.stop == _ON_NOISE_FLOOR
        prior = magnitude(found.points, self._layout.structure)
        least = _ROUNDING * self._scales.n_points[owners].clip(8, 512) * prior
        if len(own := np.flatnonzero(floored & (3 * least < noise))) and not bar.interrupted:
            bounds[0, own, NOISE] = least[own]
            again = self._best(owners[own], found.points[own, None], bounds[:, own], rule, bar)
            found = found.continued(own, again)
        found.stop[floored & np.isin(found.stop, (_ON_NOISE_FLOOR, Stop.STALLED))] = Stop.CONVERGED
        return found

    def _likeliest(self, owners: np.ndarray, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of (owners, starts, candidates, width) rows, each start's best and its value."""
        rows = pool.reshape(len(pool), -1, pool.shape[-1])
        if len(owners) < _FILLING:
            found = self._likelihoods.objective(owners, rows.shape[1]).values(
                rows.reshape(-1, rows.shape[2])
            )
        else:  # The candidates take turns, and share one table of tasks.
            objective = self._likelihoods.objective(owners, 1)
            found = np.column_stack([objective.values(own) for own in rows.swapaxes(0, 1)])
        values = found.reshape(pool.shape[:-1])
        best = _first_best(values)
        return pool[best], values[best]

    def _race(
        self,
        owners: np.ndarray,
        starts: np.ndarray,
        bounds: np.ndarray,
        rule: StoppingRule,
        bar: Progress,
    ) -> Ascent:
        """From (owners, starts, width) rows. Its arrays begin with those two axes."""
        places, count = np.flatnonzero(self._free), starts.shape[1]
        free = np.stack([places, self._layout.powers[places]], axis=1)
        rows, ours = starts.reshape(-1, starts.shape[2]), np.isnan(self._limits[:, owners])
        objective, bounds = self._likelihoods.objective(owners, count), bounds.repeat(count, axis=1)
        found, pressure = maximise(self._call, objective, rows, bounds, free, rule, bar, count)
        holding = pressure * ours.repeat(count, axis=1) > _PRESSURE
        # A constant has no maximum, and is fitted as well as it can be whichever bounds hold.
        varies = self._scales.varies[owners].repeat(count)
        holding &= ((found.stop == Stop.CONVERGED) & varies)[:, None]
        n_holding = holding.sum(axis=(0, 2))
        stop = np.where(n_holding, Stop.BOUNDED, found.stop.astype(int))
        stop[holding[0, :, NOISE] & (n_holding == 1)] = _ON_NOISE_FLOOR
        found = found._replace(stop=stop)
        return Ascent._make(array.reshape(-1, count, *array.shape[1:]) for array in found)

    def _best(
        self,
        owners: np.ndarray,
        starts: np.ndarray,
        bounds: np.ndarray,
        rule: StoppingRule,
        bar: Progress,
    ) -> Ascent:
        found = self._race(owners, starts, bounds, rule, bar)
        found.stop[(found.stop == Stop.INTERRUPTED).any(axis=1)] = Stop.INTERRUPTED
        best = _first_best(found.value, found.stop != Stop.CONVERGED)
        return Ascent._make(array[best] for array in found)

    def _on_sample(self, owners: np.ndarray) -> "tuple[Fitter, np.ndarray] | None":
        """The same fit on a sample of the points, if they are many, and these owners in it."""
        start, members = self._start, self._owners.members_of(owners)
        longest = int(start._data.member_rows()[1][members].max())
        if thin := self._likelihoods.thinned(longest):
            trial = copy.copy(self)
            trial._likelihoods = thin
            return trial, owners
        if longest <= 1.5 * _SAMPLE_POINTS or self._likelihoods.solver in ("series", "vecchia"):
            return None
        start = start[np.unravel_index(members, start.batch_shape)] if self._shape else start
        numbers = np.arange(len(owners))
        pools = numbers.repeat(self._owners.counts[owners])
        own = Owners.of(start.batch_shape, pools if self._shape else True)
        sample = start._changed(_data=start._data.sample(_SAMPLE_POINTS))
        return Fitter(self._call, sample, own, self._held, self._n_starts, False, {}), numbers

    def _finalists(
        self,
        owners: np.ndarray,
        pool: np.ndarray,
        bounds: np.ndarray,
        rule: StoppingRule,
        bar: Progress,
    ) -> np.ndarray:
        """A pool for the fit to all the points: the ends of a race here, and the given values."""
        found = self._race(owners, self._likeliest(owners, pool)[0], bounds, rule, bar)
        field = Field(found.points, np.nan_to_num(found.value, nan=-np.inf)).best(2)
        given = pool[:, :1, :1].repeat(2, axis=1)
        return np.concatenate([field.points[:, :, None], given], axis=2)

    def verify(self, found: Ascent) -> Ascent:
        """Evaluates the winners once more, to report their jitter and failures."""
        summaries, values = [np.empty((0, 2))], np.empty(len(found.points))
        for span in (
            self._likelihoods.spans(TASK.itemsize + 16 * (2 + len(self._free)))
            if len(values)
            else ()
        ):
            self._likelihoods.follow(owners := np.arange(span.start, span.stop), found.points[span])
            objective = self._likelihoods.objective(owners, 1)
            values[span] = objective.values(found.points[span])
            summaries.append(to_host(objective.summary))
        found = found._replace(value=values)
        turns = self._likelihoods.tasks_of(self._owners.members).argsort()
        self._start._report(np.concatenate(summaries)[turns])
        found.stop[np.isnan(found.value)] = Stop.FAILED
        found.value[found.stop == Stop.FAILED] = np.nan
        return found

    def hyperparameters(self, outcome: Ascent) -> tuple[Covariance, np.ndarray, np.ndarray]:
        start, failed, values = self._start, outcome.stop.reshape(self._shape) == Stop.FAILED, {}
        points = outcome.points.reshape(*self._shape, len(self._free)).copy()
        points[..., self._layout.angles] = upright(points[..., self._layout.angles])
        given = start.covariance.hyperparameters | {"noise": start.noise, "mean": start.mean}
        for name, own in self._layout.split(points).items():
            per_column = _priors.is_per_column(name)
            if name in self._held:  # exactly, not by way of an inverse
                last = given[name].shape[len(start.batch_shape) :]
                own = (
                    given[name].reshape(-1, *last)[self._owners.firsts].reshape(self._shape + last)
                )
            elif per_column:
                own = 1 / own
            values[name] = np.where(
                np.expand_dims(failed, -1) if per_column else failed, np.nan, own
            )
        covariance = start.covariance._with(iter(values.values()), check=False)
        return covariance, values["noise"], values["mean"]


def _n_starts(counts: np.ndarray, n_init: int | None, periodic: bool) -> int:
    """From the members' numbers of points."""
    sizes = np.where(counts > 1.5 * _SAMPLE_POINTS, _SAMPLE_POINTS, counts) + _RUN_POINTS
    affordable = min(
        _PRODUCTS / max((sizes**3.0).sum(), 1), _MOST_STARTS, _POINTS / max(counts.sum(), 1)
    )
    return Schedule.affordable(n_init, affordable, _LEAST_STARTS + 2 * periodic).n_starts


def _never_started(priors: np.ndarray) -> Ascent:
    zeros = np.zeros(len(priors), np.int64)
    return Ascent(priors, zeros + np.nan, zeros, zeros + Stop.INTERRUPTED, zeros[:, None] + np.nan)


def _first_best(values: np.ndarray, unfinished: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    """The full index of the best along the last axis. An `unfinished` one must be clearly so."""
    index = ties.first_best(values if unfinished is None else values - _WORTH_A_RETURN * unfinished)
    return *np.indices(index.shape, sparse=True), index
