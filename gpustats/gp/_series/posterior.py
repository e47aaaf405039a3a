"""A posterior's answers in linear time, from the smoother of `_statespace`.

New points join the training points as steps that have no observation.
"""

from collections.abc import Iterator

import numpy as np

from gpustats._runtime import executor, pieces
from gpustats._runtime.arrays import Array, to_host
from gpustats._runtime.members import Extent
from gpustats._runtime.slices import row_numbers, spans_within
from gpustats._statespace import _backend
from gpustats._statespace.passes import Passes
from gpustats._statespace.records import Outputs
from gpustats.gp import _plans, _streamed
from gpustats.gp._backend import Call
from gpustats.gp._data import Data, Queries
from gpustats.gp._factored import DenseGP
from gpustats.gp._joint import host_normals
from gpustats.gp._records import MEAN, SCALE, Moments, Priors
from gpustats.gp._series.likelihood import SeriesSolver
from gpustats.gp._series.programs import Purpose, Step, program_for, variances, whiteness
from gpustats.gp._series.steps import Points, order_within
from gpustats.gp._series.terms import expansion_of
from gpustats.gp._settings import Settings


class SeriesGP:
    """It is `Solved`. Each output of each member is a series, and is kept in order on the host."""

    def __init__(self, call: Call, data: Data, priors: Priors, settings: Settings) -> None:
        self.place, self._given = call.place, (data, priors, settings)
        self._batch, self._n_outputs = data.extents()[0].batch_shape, data.n_outputs
        self._expansion = expansion_of(priors.structure, data.x.shape[-1])
        self._dense: DenseGP | None = None
        tasks = _plans.tasks_for(data.extents(), self._batch, self._batch, data.n_outputs, 1)
        on_host = settings.problem(None, data, priors.structure, call.send(priors.rows))
        on_host, self._summary = on_host._replace(n_targets=1), np.empty((len(tasks), 2))
        sizes = 8 * (data.x.shape[1] + 4 * data.n_outputs) * tasks["n_points"] + 256
        for span in spans_within(sizes, self._budget(call)) if len(tasks) else ():
            problem, own = _streamed.placed(call, on_host, settings.stored, tasks[span])
            own["index"] -= span.start
            solver, summary = SeriesSolver(problem, own), call.xp.empty((len(own), 2))
            for group in solver.groups(call, problem, _plans.SortedTasks(own), False):
                solver.evaluate(call, problem, group, summary)
            self._summary[span] = call.fetch(summary)
        points, places = Points.of(on_host, tasks, self._expansion.column)
        order = _order(call, points) if (points.gaps() < 0).any() else slice(None)
        self._points, self._places = points.take(order, points.counts), places[order]
        self._rows = priors.rows[tasks["prior"]] + 0 * self._summary[:, :1]

    def summarised(self, call: Call) -> Array:
        return self._summary

    def exact(self, call: Call) -> DenseGP:
        """For the answers that the smoother does not give."""
        self._dense = self._dense or DenseGP(call, *self._given)
        return self._dense

    def covariances(self, call: Call, queries: Queries, noise: np.ndarray) -> Array:
        return self.exact(call).covariances(call, queries, noise)

    def slopes(self, call: Call, queries: Queries) -> Moments:
        return self.exact(call).slopes(call, queries)

    def predict(self, call: Call, queries: Queries, term: int | None, spreads: bool) -> Moments:
        weights = [float(term in (None, own.summand)) for own in self._expansion.terms]
        x_new, counts, places = self._new_points(queries.x_new, queries.extent)
        found, series = np.empty((2, len(x_new))), np.arange(len(counts))
        for span, new in self._spans(call, Purpose.SMOOTHING, series, counts):
            points, at = self._merged(call, series[span], x_new[new], counts[span])
            mean, variance = self._smoothed(call, series[span], points, weights, spreads)
            rows = self._rows[span].repeat(counts[span], axis=0).T
            found[0, places[new]] = mean[at] / rows[SCALE] + rows[MEAN] * (term is None)
            if spreads:
                white = whiteness(self._expansion, rows, x_new[new], weights)
                found[1, places[new]] = variance[at] / rows[SCALE] ** 2 + white
        data, _, settings = self._given
        found = found.reshape(2, *queries.shape, *data.outputs)
        return Moments(
            call.put(found[0], settings.dtype),
            call.put(found[1], settings.dtype) if spreads else None,
        )

    def deviations(self, call: Call, queries: Queries, n_samples: int, key: np.uint64) -> Array:
        """Each set of new points has a function of its own in each sample."""
        x_new, counts, places = self._new_points(queries.x_new, queries.extent)
        sets = np.arange(len(counts)).repeat(queries.copies)
        counts, weights = counts[sets] // max(queries.copies, 1), [1.0] * len(self._expansion.terms)
        found = np.empty((n_samples, len(x_new)), self._given[2].dtype)
        for span, new in self._spans(call, Purpose.DRAWING, sets, counts):
            points, at = self._merged(call, sets[span], x_new[new], counts[span])
            rows = self._rows[sets[span]].repeat(points.counts, axis=0).T
            points = points._replace(y=np.where(np.isnan(points.y), np.nan, rows[MEAN]))
            white = np.sqrt(whiteness(self._expansion, rows[:, at], x_new[new], weights))
            n_bytes = len(points.x) * self._step_bytes(Purpose.DRAWING)
            for some in pieces.spans(n_samples, self._budget(call) // max(n_bytes, 1)):
                shocks, count = self._shocks(call, span, some, points, key), some.stop - some.start
                copies = Points._make(np.tile(own, count) for own in points)
                series = np.tile(sets[span], count)
                draws = self._smoothed(call, series, copies, weights, False, shocks)[0]
                draws = draws.reshape(count, -1)[:, at] / rows[SCALE, at]
                found[some, places[new]] = draws + white * shocks[:, 0].reshape(count, -1)[:, at]
        return found.reshape(n_samples, -1, self._n_outputs)

    def held_out(self, call: Call, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The likelihood's slopes by a step's offset and noise give K^-1 (y - mean) there, and the
        diagonal of K^-1."""
        mean, variance = np.empty((2, len(noise)))
        layout = program_for(self._expansion, Purpose.SMOOTHING).layout
        slots = [layout.pattern(name).first for name in ("offset", "noise")]
        weights = [1.0] * len(self._expansion.terms)
        for series, points, places in self._training(call):
            passes, parameters = self._passes(call, series, points, weights)
            passes.differentiate(parameters)
            alphas, slopes = (call.fetch(call.put(passes.step_slopes[:, i])) for i in slots)
            rows, precisions = (
                self._rows[series].repeat(points.counts, axis=0).T,
                alphas**2 - 2 * slopes,
            )
            jitter = self._summary[series, 1].repeat(points.counts)
            jitter *= sum(variances(self._expansion, rows, points.x))
            mean[places] = points.y - alphas / precisions
            variance[places] = np.maximum(1 / precisions - jitter - noise[places], 0)
            if (at := np.flatnonzero(np.isnan(points.y))).size:  # These were never in.
                level, spread = self._smoothed(call, series, points, weights, True)
                white = whiteness(self._expansion, rows[:, at], points.x[at], weights)
                mean[places[at]] = level[at] / rows[SCALE, at] + rows[MEAN, at]
                variance[places[at]] = spread[at] / rows[SCALE, at] ** 2 + white
        return mean, variance

    def whitened(self, call: Call) -> np.ndarray:
        found = np.empty(len(self._places))
        for series, points, places in self._training(call):
            passes, parameters = self._passes(
                call, series, points, [1.0] * len(self._expansion.terms)
            )
            out = Outputs(innovations=call.xp.empty((len(places), 1)))
            passes.filter(parameters, out)
            found[places] = np.where(np.isnan(points.y), 0, call.fetch(out.innovations)[:, 0])
        return found.reshape(-1, self._n_outputs)

    def _new_points(self, x_new: Array, extent: Extent) -> tuple[np.ndarray, ...]:
        """Those of each series in turn, how many each has, and their places in a result."""
        first, counts, results = _plans.new_points(extent, self._batch, self._n_outputs, 1).T
        x = to_host(x_new).reshape(-1, x_new.shape[-1])[:, self._expansion.column]
        steps = row_numbers(np.zeros_like(counts), counts)
        places = results.repeat(counts) + self._n_outputs * steps
        return x[first.repeat(counts) + steps].astype(float), counts, places

    def _step_bytes(self, purpose: Purpose) -> int:
        program = program_for(self._expansion, purpose)
        return 8 * (2 * program.layout.n_varying + program.n_covariates + 8)

    def _budget(self, call: Call) -> int:
        """NumPy needs many series at once, to spread the cost of each step."""
        return executor.piece_bytes(call, np.inf) * (1 if call.on_gpu else 8)

    def _spans(
        self, call: Call, purpose: Purpose, series: np.ndarray, n_new: np.ndarray
    ) -> Iterator[tuple[slice, slice]]:
        """Some of those series at a time, and the span of their new points."""
        n_steps, edges = self._points.counts[series] + n_new, np.r_[0, n_new.cumsum()]
        sizes, longest = n_steps * self._step_bytes(purpose), n_steps.max(initial=0)
        _plans.require_memory(call, sizes.max(initial=0), f"A series of {longest:,} points")
        for span in executor.paced(call, spans_within(sizes, self._budget(call))):
            if n_steps[span].any():
                yield span, slice(edges[span.start], edges[span.stop])

    def _training(self, call: Call) -> Iterator[tuple[np.ndarray, Points, np.ndarray]]:
        counts = self._points.counts
        series, edges = np.arange(len(counts)), np.r_[0, counts.cumsum()]
        for span, _ in self._spans(call, Purpose.SMOOTHING, series, 0 * counts):
            rows = slice(edges[span.start], edges[span.stop])
            yield series[span], self._points.take(rows, counts[span]), self._places[rows]

    def _merged(
        self, call: Call, series: np.ndarray, x_new: np.ndarray, n_new: np.ndarray
    ) -> tuple[Points, np.ndarray]:
        """Those series with their new points, and the step of each of these."""
        old, n_old = self._points, self._points.counts[series]
        firsts = (n_old + n_new).cumsum() - n_old - n_new
        own, new = row_numbers(firsts, n_old), row_numbers(firsts + n_old, n_new)
        fields, rows = np.zeros((3, len(own) + len(new))), row_numbers(old.firsts[series], n_old)
        for field, known in zip(fields, old, strict=False):
            field[own] = known[rows]
        fields[0, new], fields[1, new] = np.nan_to_num(x_new, posinf=0, neginf=0), np.nan
        if not np.isfinite(x_new).all():
            call.raise_flag()
        points = Points._make([*fields, n_old + n_new])
        order, steps = _order(call, points), np.empty(fields.shape[1], np.int64)
        steps[order] = np.arange(len(order))
        return points.take(order, points.counts), steps[new]

    def _shocks(
        self, call: Call, sets: slice, samples: slice, points: Points, key: np.uint64
    ) -> np.ndarray:
        """(samples x steps, 1 + states) standard normals: an observation's, then the states'."""
        width, parts = 1 + max(self._expansion.size, 1), []
        for span in _of_like_size(points.counts):
            counts, numbers = points.counts[span], sets.start + np.arange(span.start, span.stop)
            size = int(counts.max()) * width
            draws = host_normals(call, numbers, samples, size, key)
            draws = draws.reshape(*draws.shape[:2], -1, width).swapaxes(0, 1)
            parts.append(draws[:, np.arange(counts.max()) < counts[:, None]])
        return np.concatenate(parts, axis=1).reshape(-1, width)

    def _passes(
        self,
        call: Call,
        series: np.ndarray,
        points: Points,
        weights: list[float],
        shocks: np.ndarray | None = None,
    ) -> tuple[Passes, Array]:
        purpose = Purpose.SMOOTHING if shocks is None else Purpose.DRAWING
        program = program_for(self._expansion, purpose)
        covariates = points.covariates(program.n_covariates)
        if shocks is not None:
            covariates[:, Step.SHIFT], covariates[:, Step.SHOCKS :] = shocks[:, 0], shocks[:, 1:]
        more = self._summary[series, 1], np.tile(weights, (len(series), 1))
        data = call.put(points.y[:, None]), call.put(covariates)
        passes = Passes(call.using(_backend.BACKENDS), program, points.runs, *data)
        return passes, call.send(np.column_stack([self._rows[series], *more]))

    def _smoothed(
        self,
        call: Call,
        series: np.ndarray,
        points: Points,
        weights: list[float],
        spreads: bool,
        shocks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first state's mean at each step, and if it `spreads` its variance."""
        passes, parameters = self._passes(call, series, points, weights, shocks)
        out = [call.xp.empty((len(points.x), 1)) for _ in range(1 + spreads)]
        passes.smooth(parameters, Outputs(*out))
        found = [to_host(own)[:, 0] for own in out]
        return found[0], found[-1]


def _order(call: Call, points: Points) -> np.ndarray:
    return to_host(order_within(call.xp, call.put(points.x), call.send(points.counts.cumsum())))


def _of_like_size(counts: np.ndarray) -> list[slice]:
    """Spans within which padding to the largest count wastes little, or little memory."""
    if len(counts) * counts.max() <= 4 * counts.sum() + 2**12 or len(counts) == 1:
        return [slice(0, len(counts))] if counts.any() else []
    half = len(counts) // 2
    later = [slice(own.start + half, own.stop + half) for own in _of_like_size(counts[half:])]
    return _of_like_size(counts[:half]) + later
