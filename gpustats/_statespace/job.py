"""A batch of series under a batch of models: its pieces, its results and its failures."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks, executor, slices
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike, Shape, as_rows, to_host
from gpustats._runtime.batch import positions
from gpustats._runtime.covariates import side_by_side
from gpustats._runtime.device import Device
from gpustats._runtime.executor import Cost
from gpustats._runtime.members import Extent
from gpustats._statespace._backend import BACKENDS, Call
from gpustats._statespace.layout import Layout
from gpustats._statespace.passes import Passes
from gpustats._statespace.plans import Plan, Runs
from gpustats._statespace.records import Outputs, Total
from gpustats._statespace.sources import Source

_PRODUCTS_A_LAUNCH = 10**11  # An H100 takes some tenths of a second over the steps that have these.


def as_series_rows(value: ArrayLike, name: str, n_channels: int) -> Array:
    """Observations of shape (..., T, E)."""
    rows = as_rows(value, name)
    reason = "to match the model; a batch of scalar series is (B, T, 1)"
    checks.require_trailing(rows, name, (n_channels,), reason)
    return rows


class Series(NamedTuple):
    """Observations and covariates as rows, which the extent divides among the members."""

    observations: Array  # (rows, E)
    covariates: Array | None  # (rows, C)
    extent: Extent
    given: Array  # the observations, in the user's shape
    name: str

    @classmethod
    def of(
        cls, y: Array, lengths: ArrayLike | None, columns: Mapping[str, Array], name: str = "y"
    ) -> "Series":
        """`y` and each of the covariates' columns are (..., T, some)."""
        data, width = side_by_side({f"the {name}": y, **columns}) if columns else y, y.shape[-1]
        extent, rows = Extent.of(data.shape, 1, lengths, name), data.reshape(-1, data.shape[-1])
        if not columns:
            return cls(rows, None, extent, y, name)
        return cls(rows[:, :width], rows[:, width:], extent, y, name)

    def call(self, device: Device, check: bool) -> Call:
        return Call(BACKENDS, device, check, self.observations)

    def require_finite(self) -> None:
        checks.require_finite(self.given, self.name, missing=True)

    def part(self, call: Call, runs: Runs) -> tuple[Runs, Array, Array | None]:
        """What `Passes` takes for some runs, with their rows on the back end."""
        observations, first_row = executor.put_runs(call, self.observations, *runs[:2], FLOAT64)
        covariates = self.covariates
        if covariates is not None:
            covariates = executor.put_runs(call, covariates, *runs[:2], FLOAT64)[0]
        return runs._replace(first_row=first_row), observations, covariates


class Words(NamedTuple):
    """The memory that some work takes, besides its data."""

    series: int
    step: int

    @classmethod
    def of_gradient(cls, call: Call, layout: Layout) -> "Words":
        return cls(3 * layout.n_fixed, call.backend.trail_words(layout, True))


def loads(call: Call, layout: Layout, counts: Any, n_steps: Any, words: Words) -> Any:
    """The share of a piece that `counts` series take, if they have `n_steps` in all."""
    of_series = Total.END + words.series + 8 * layout.moments_width * (not call.on_gpu)
    of_step = words.step + 2 * layout.n_varying + layout.n_channels * (call.result_xp is np)
    sizes = 8 * (of_series * counts + of_step * n_steps)
    products = layout.moments_width * layout.n_channels + 32
    most_steps = executor.capacity(call, 0, Cost(0, _PRODUCTS_A_LAUNCH // products))
    return np.maximum(sizes / executor.piece_bytes(call, np.sum(sizes)), n_steps / most_steps)


class _Arrangement(NamedTuple):
    """What follows from a call's shapes. A model keeps it for the next such call."""

    runs: Runs
    n_places: int
    plans: dict[Any, Plan | None]


class Job:
    """One call. `earlier` has a state to go on from, for each member of a batch of its own."""

    def __init__(
        self,
        call: Call,
        series: Series,
        source: Source,
        earlier: Array | None = None,
        **others: Shape,
    ) -> None:
        self._call, self._series, self._source, self._earlier = call, series, source, earlier
        owner, extent = source.owner, series.extent
        shapes = {series.name: extent.batch_shape, **others}
        shapes |= {} if earlier is None else {"after": earlier.shape[:-1]}
        self.batch_shape = batch = extent.broadcast(**shapes, model=owner.batch_shape)
        key = source.model, extent, batch, call.place
        if (found := owner._derived.get(key)) is None:
            runs = Runs(*extent.locate(batch), positions(owner.batch_shape, batch))
            found = owner._remember(key, _Arrangement(runs, int(runs.n_steps.sum()), {}))
        self.runs, self._n_places, self._plans = found

    def run(self, work: Callable[..., Array], names: Iterable[str] = ()) -> tuple[Array, Outputs]:
        """`work(passes, points)`, or with the outputs of those names too. Returns the totals of
        each series and the outputs, wherever the user will get them or else on the back end."""
        totals, out = self._start(work, names)
        self.examine(totals, out)
        return totals, out

    def score(self) -> Array:
        """The log-likelihoods alone, whose copy is queued before the wait for the kernel."""
        totals, out = self._start(Passes.filter, ())
        found = self.log_likelihood(totals)
        self.examine(totals, out)
        return found

    def _start(self, work: Callable[..., Array], names: Iterable[str]) -> tuple[Array, Outputs]:
        call, shapes = self._call, self._shapes(names)
        layout = self._source.layout

        def on_piece(span: slice, passes: Passes, points: Array) -> tuple[Array, Outputs]:
            out = self._empty(call.xp, shapes, span)
            return work(passes, points, *[out] * bool(shapes)), out

        words = Words(
            layout.n_fixed * (layout is not self._source.model or call.streams)
            + layout.state_width * (("state" in shapes) + (self._earlier is not None)),
            sum(math.prod(shape) for name, shape in shapes.items() if name != "state")
            + call.backend.trail_words(layout, False) * (work is Passes.smooth),
        )
        words = Words.of_gradient(call, layout) if work is Passes.differentiate else words
        return self.over_pieces(on_piece, words)

    def over_pieces(
        self,
        work: Callable[[slice, Passes, Array], tuple[Array, Outputs]],
        words: Words,
        n_steps: int | None = None,
    ) -> tuple[Array, Outputs]:
        """Joins what `work` gives for each piece, in which a series has `n_steps` rows or else one
        for each of its steps."""
        call, layout, count = self._call, self._source.layout, len(self.runs.model)
        if count <= 1 or loads(call, layout, count, self._n_places, words) <= 1:
            return work(slice(0, count), *self._whole())
        spans = slices.spans_within(loads(call, layout, 1, self.runs.n_steps, words), 1)
        counts = self.runs.n_steps if n_steps is None else np.full(count, n_steps)
        edges, results = np.r_[0, counts.cumsum()], dict[str, Array]()
        for span, passes, points in executor.fed(call, spans, self._piece):
            totals, out = work(span, passes, points)
            for name, part in {"totals": totals, **out._asdict()}.items():
                if part is None:
                    continue
                by_series = name in ("totals", "state")
                if name not in results:
                    n_rows = count if by_series else int(edges[-1])
                    results[name] = call.result_xp.empty((n_rows, *part.shape[1:]))
                own = span if by_series else slice(*edges[[span.start, span.stop]].tolist())
                executor.store(results[name], own, part)
        return results.pop("totals"), Outputs(**results)

    def log_likelihood(self, totals: Array) -> Array:
        return self.by_member(totals[:, Total.VALUE].copy())

    def by_member(self, rows: Array) -> Array:
        return self._call.hand_over(rows.reshape(self.batch_shape + rows.shape[1:]))

    def by_step(self, arrays: Iterable[Array | None]) -> list[Any]:
        shape, give = self._series.extent.rows_shape(self.batch_shape), self._call.hand_over
        return [a if a is None else give(a.reshape(shape + a.shape[1:])) for a in arrays]

    def examine(self, totals: Array, out: Outputs, n_steps: int | None = None) -> None:
        """Reports bad data and failed members, whose outputs become NaN. Those have `n_steps` rows
        each, or as many as the series."""
        if not self._call.needs_a_look():
            return
        self._series.require_finite()
        failed = np.isnan(to_host(totals[:, Total.VALUE]))
        if not failed.any():
            return
        places = failed.repeat(self.runs.n_steps if n_steps is None else n_steps)
        totals[np.flatnonzero(failed)] = np.nan
        for name, array in out._asdict().items():
            if array is not None:
                array[np.flatnonzero(failed if name == "state" else places)] = np.nan
        had_failed = np.isnan(self._source.points).any(axis=1)[self.runs.model]
        checks.report_failures(
            (failed & ~had_failed).reshape(self.batch_shape),
            "The Kalman filter failed",
            "Either the model leaves an observation no variance, or a covariance overflowed, or "
            "states that are to start stationary have a root on or outside the unit circle.",
        )

    def _shapes(self, names: Iterable[str]) -> dict[str, Shape]:
        layout = self._source.layout
        size, channels = (layout.n_shown,), (layout.n_channels,)
        shapes = Outputs(size, size, size * 2, channels, channels, channels, (layout.state_width,))
        return {name: getattr(shapes, name) for name in names}

    def _empty(self, xp: Any, shapes: Mapping[str, Shape], span: slice) -> Outputs:
        count = span.stop - span.start
        n_places = (
            self._n_places if count == len(self.runs.model) else self.runs.n_steps[span].sum()
        )
        rows = {name: count if name == "state" else int(n_places) for name in shapes}
        return Outputs(**{name: xp.empty((rows[name], *own)) for name, own in shapes.items()})

    def _states(self, span: slice) -> Array | None:
        if (earlier := self._earlier) is None:
            return None
        own = positions(earlier.shape[:-1], self.batch_shape)[span]
        return self._call.put(earlier.reshape(-1, earlier.shape[-1])[own], FLOAT64)

    def _whole(self) -> tuple[Passes, Array]:
        call, (owner, model, points), series = self._call, self._source, self._series
        if (sent := owner._derived.get((model, call.place))) is None:
            sent = owner._remember((model, call.place), call.put(points))
        y, covariates = (own if own is None else call.put(own, FLOAT64) for own in series[:2])
        earlier = self._states(slice(None))
        return Passes(call, model, self.runs, y, covariates, earlier, self._plans), sent

    def _piece(self, span: slice) -> tuple[slice, Passes, Array]:
        call, (_, model, points), runs = self._call, self._source, self.runs.at(span)
        if len(points) > 1:
            points, runs = points[runs.model], runs._replace(model=np.arange(len(runs.model)))
        passes = Passes(call, model, *self._series.part(call, runs), self._states(span))
        return span, passes, call.put(points)
