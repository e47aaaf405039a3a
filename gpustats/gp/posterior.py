"""A GP that has seen its data, and keeps what its solver made of it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np

from gpustats._runtime import checks, keys, philox
from gpustats._runtime.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    Shape,
    as_rows,
    is_on_gpu,
    namespace,
    to_host,
)
from gpustats._runtime.batch import Batched, positions
from gpustats._runtime.device import Device
from gpustats._runtime.joining import joined
from gpustats._runtime.labels import Labels
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.tabular import tabular
from gpustats.gp import _diagnosis, _inputs, _outputs, _priors, _solvers, _streamed
from gpustats.gp._backend import BACKENDS, Call
from gpustats.gp._data import Data, Queries
from gpustats.gp._factored import DenseGP
from gpustats.gp._inputs import NewPoints
from gpustats.gp._laplace.likelihoods import expected
from gpustats.gp._laplace.posterior import NO_MODE
from gpustats.gp._plans import require_memory
from gpustats.gp._records import Moments, Priors
from gpustats.gp._scales import Owners
from gpustats.gp._series.posterior import SeriesGP
from gpustats.gp._settings import Settings
from gpustats.gp._solved import Solved
from gpustats.gp._tables import MORE_POINTS, NEW_POINTS, SLOPES
from gpustats.gp._trend import COLLINEAR, TrendGP
from gpustats.gp.model import Covariance
from gpustats.gp.results import JointPrediction, Prediction

# How a result follows an output's units: the power of the scale, and whether the offset is added.
_Kind = tuple[int, bool]
_VALUE, _SLOPE, _VARIANCE = (1, True), (1, False), (2, False)


def _kind_of(term: int | None) -> _Kind:
    return _VALUE if term is None else _SLOPE


@dataclass(frozen=True, eq=False, init=False)
class Posterior(Batched):
    """What `condition` returns. It indexes like an array of its batch shape.

    New points are (..., M, D), and broadcast against the batch; with `lengths_new` they are the
    members' rows in turn, and with `by_new` each has its member's key. If y had an axis of outputs,
    every result ends in one. If it has predictors, new points need theirs as `predictors_new`.

    It keeps a copy of the data, and the factors on the device. One that comes from a fit, from
    indexing or from a pickle makes its factors when first used.

    Attributes
    ----------
    covariance : Covariance
    noise, mean : (...) NumPy arrays
        The hyperparameters that it was given.
    output_units : (..., 2, outputs) NumPy array, or None
        From a fit to several outputs: each one's offset and scale. It is that offset plus that
        scale times a draw from the prior and its noise, which are the first output's.
    """

    covariance: Covariance
    noise: np.ndarray
    mean: np.ndarray
    _data: Data = field(repr=False)  # on the host, by member, and in the first output's units
    _ragged: bool = field(repr=False)
    _settings: Settings = field(repr=False)
    _device: Device = field(repr=False)
    output_units: np.ndarray | None = field(default=None, repr=False)

    _has_rows = True

    @classmethod
    def _of(
        cls,
        data: Data,
        prior: _priors.Prior,
        settings: Settings,
        device: Device,
    ) -> Self:
        _priors.require_covariance(prior[0])
        prior[0]._derive(_priors.layout_of, data.x.shape[-1] - settings.n_others)
        noise, mean = _priors.checked_offsets(*prior)
        batch = data.batch_with(np.broadcast_shapes(prior[0].batch_shape, noise.shape, mean.shape))
        data.require_valid(settings.dtype)
        posterior = cls._unchecked(
            covariance=prior[0]._broadcast_to(batch),
            noise=np.broadcast_to(noise, batch),
            mean=np.broadcast_to(mean, batch),
            _data=data.as_rows(batch, settings.stored),
            _ragged=data.lengths is not None,
            _settings=settings,
            _device=device,
        )
        # An empty array on the data's GPU sends results there.
        posterior.__dict__["_home"] = [a[..., :0].copy() for a in data[:3] if is_on_gpu(a)]
        return posterior

    def __getstate__(self) -> dict[str, Any]:
        """A pickle does not insist on a GPU."""
        device = None if self._device == "cuda" else self._device
        return self._fields() | {"_device": device, "_labels": self._labels}

    def _with_labels(self, labels: Labels) -> Self:
        return super()._with_labels(labels.of_sequences())

    def _changed(self, **fields: Any) -> Self:
        changed = self._unchecked(**self._fields() | fields)
        changed.__dict__["_home"] = self.__dict__.get("_home", ())
        return changed

    @property
    def batch_shape(self) -> Shape:
        return self.covariance.batch_shape

    def __getitem__(self, index: Any) -> Self:
        covariance, shape = self.covariance[index], self.batch_shape
        first, counts = (a.reshape(shape)[index] for a in self._data.member_rows())
        data = self._data.take(row_numbers(first.ravel(), counts.ravel()), np.asarray(counts))
        noise, mean = np.asarray(self.noise[index]), np.asarray(self.mean[index])
        units = self.output_units
        if units is not None:
            units = units.reshape(-1, *units.shape[-2:])[
                positions(shape, shape).reshape(shape)[index]
            ]
        own = {"covariance": covariance, "noise": noise, "mean": mean, "output_units": units}
        return self._changed(**own, _data=data)._labelled_as(self, index)

    @classmethod
    def _joined(cls, parts: Sequence[Self]) -> Self:
        """It is factored when first used."""
        fields = [part._fields() | {"_data": part._data[:4], "_settings": None} for part in parts]
        whole, first = joined(fields), parts[0]
        whole["_data"] = Data._make([*whole["_data"], first._data.outputs])
        return cls._from_fields(whole | {"_settings": first._settings})

    def _under(self, prior: _priors.Prior) -> Self:
        """With other hyperparameters."""
        noise, mean = (np.broadcast_to(np.asarray(own), self.batch_shape) for own in prior[1:])
        return self._changed(
            covariance=prior[0]._broadcast_to(self.batch_shape), noise=noise, mean=mean
        )

    def _with_units_by_output(self, own_means: bool, owners: Owners) -> Self:
        units = _outputs.units_of(self._data, None if own_means else self.mean.reshape(-1), owners)
        return self._changed(
            output_units=units.reshape(self.batch_shape + units.shape[1:]),
            _data=_outputs.in_first_units(self._data, units),
            _settings=self._settings._replace(stored=FLOAT64),
        )

    def _log_jacobian(self) -> np.ndarray:
        if self.output_units is None:
            return np.zeros(self.batch_shape)
        return _outputs.log_jacobian(self._data, self.output_units).reshape(self.batch_shape)

    def _in_own_units(self, results: Array, counts: Queries | np.ndarray, kind: _Kind) -> Array:
        """Of results for each member's rows or new points in turn."""
        if self.output_units is None or not results.size:
            return results
        rows = counts.extent.locate(self.batch_shape)[1] if isinstance(counts, Queries) else counts
        return _outputs.restored(results, self.output_units, rows, *kind)

    @contextlib.contextmanager
    def _call(self, *arrays: Array, check: bool = False) -> Iterator[Call]:
        """Solvers work on the host too, where a failed member's NaN must raise no warning."""
        call = Call(BACKENDS, self._device, check, *self.__dict__.get("_home", ()), *arrays)
        with call, np.errstate(all="ignore"):
            yield call

    @property
    def _n_dims(self) -> int:
        return self._data.x.shape[-1] - self._settings.n_others

    def _as_regression(self) -> Data:
        return _inputs.as_regression(self._data, self._settings)

    def _rows(self) -> Priors:
        rows = _priors.build(self.covariance, self.noise, self.mean, self._n_dims).rows
        structure = self.covariance._derive(_priors.layout_of, self._n_dims).structure
        return Priors(rows.reshape(-1, rows.shape[-1]), structure)

    def _state(self, call: Call, before: Solved | None = None) -> Solved:
        state = self.__dict__.get("_solved")
        if state is None or state.place != call.place:
            state = _solvers.solved(call, self._settings, self._data, self._rows(), before=before)
            self.__dict__["_solved"] = state
        return state

    def _factors(self, call: Call) -> DenseGP:
        state: Any = self._state(call)
        return state.exact(call) if isinstance(state, SeriesGP) else state

    def _report(self, summary: Array) -> None:
        excused = self.covariance.failed
        if self._settings.n_predictors:
            collinear = self._trend().basis.is_collinear.reshape(self.batch_shape)
            checks.report_failures(collinear & ~excused, *COLLINEAR)
            excused = excused | collinear
        if self._settings.likelihood:
            failed = np.isnan(_diagnosis.by_member(summary, self.batch_shape)[0])
            checks.report_failures(failed & ~excused, *NO_MODE)
            excused = excused | failed
        data = self._data._replace(x=self._data.x[:, : self._n_dims])
        _diagnosis.report(summary, data, self.batch_shape, self._settings.dtype, excused)

    def _trend(self) -> TrendGP:
        with self._call() as call:
            return cast(TrendGP, self._state(call))

    @property
    def coefficients(self) -> np.ndarray:
        """(..., 1 + P): the intercept, and then one for each predictor. Without any, the mean."""
        found = self._trend().coefficients if self._settings.n_predictors else self.mean
        return np.array(found).reshape(*self.batch_shape, 1 + self._settings.n_predictors)

    def _summary(self) -> tuple[np.ndarray, np.ndarray]:
        with self._call() as call:
            return _diagnosis.by_member(self._state(call).summarised(call), self.batch_shape)

    @property
    def log_marginal_likelihood(self) -> Array:
        """(...) in float64."""
        with self._call() as call:
            return call.hand_over(np.asarray(self._summary()[0] + self._log_jacobian()))

    @property
    def jitter(self) -> np.ndarray:
        """(...): the share of the prior variance that had to be added to the diagonal."""
        return self._summary()[1]

    @property
    def failed(self) -> np.ndarray:
        """(...): the members that could not be factored, whose results are NaN."""
        return np.isnan(self._summary()[0])

    @contextlib.contextmanager
    def _asking(self, new: NewPoints, check: bool) -> Iterator[tuple[Call, Solved, Queries]]:
        x_new = new.with_predictors(self._n_dims, self._settings.n_predictors)
        with self._call(x_new, check=check) as call:
            queries = Queries.checked(x_new, new.lengths, self.batch_shape, x_new.shape[-1])
            yield call, self._state(call), queries
            if call.needs_a_look():
                checks.require_finite(x_new, "x_new", self._settings.dtype)

    def _give(self, call: Call, queries: Queries, results: Array, kind: _Kind, *own: int) -> Array:
        results = self._in_own_units(results, queries, kind)
        return call.hand_over(queries.unfold(results, own + self._data.outputs))

    def _at_points(
        self,
        new: NewPoints,
        check: bool,
        answer: Callable[[Call, Solved, Queries], Sequence[Array]],
        kinds: Sequence[_Kind],
        *own: int,
    ) -> list[Array]:
        """The arrays of `answer`, which have that shape for each new point and output."""
        with self._asking(new, check) as (call, state, queries):
            n_bytes = 2 * math.prod(own) * self._data.n_outputs * self._settings.dtype.itemsize
            found = _streamed.by_points(
                call, queries, self.batch_shape, lambda part: answer(call, state, part), n_bytes
            )
            return [
                self._give(call, queries, *pair, *own) for pair in zip(found, kinds, strict=True)
            ]

    @tabular(NEW_POINTS)
    def predict(
        self,
        x_new: ArrayLike,
        *,
        predictors_new: ArrayLike | None = None,
        term: int | None = None,
        lengths_new: ArrayLike | None = None,
        by_new: ArrayLike | None = None,
        include_noise: bool = False,
        check: bool = True,
    ) -> Prediction:
        """The (..., M) mean and variance of the function, or with `include_noise` of a new
        observation of it. That adds `noise`, and no point noise.

        `term` numbers one of ``covariance.terms``, and gives that alone, with no mean or trend.
        """
        noise, term = self._noise_if(include_noise), self._checked_term(term)

        def answer(call: Call, state: Solved, queries: Queries) -> Moments:
            mean, variance = state.predict(call, queries, term, True)
            if include_noise:
                counts = queries.extent.locate(self.batch_shape)[1] * self._data.n_outputs
                variance = variance + call.put(noise.repeat(counts).reshape(mean.shape), mean.dtype)
            return Moments(mean, variance)

        new = NewPoints(x_new, predictors_new, lengths_new, term)
        return Prediction(*self._at_points(new, check, answer, (_kind_of(term), _VARIANCE)))

    @tabular(NEW_POINTS._replace(by_row={"": 0}))
    def predict_mean(
        self,
        x_new: ArrayLike,
        *,
        predictors_new: ArrayLike | None = None,
        term: int | None = None,
        lengths_new: ArrayLike | None = None,
        by_new: ArrayLike | None = None,
        check: bool = True,
    ) -> Array:
        """The (..., M) mean alone, for which a factor takes N operations a point, not N squared."""
        term = self._checked_term(term)

        def answer(call: Call, state: Solved, queries: Queries) -> Sequence[Array]:
            return state.predict(call, queries, term, False)[:1]

        new = NewPoints(x_new, predictors_new, lengths_new, term)
        return self._at_points(new, check, answer, [_kind_of(term)])[0]

    @tabular(NEW_POINTS._replace(by_row={"": 0}))
    def predict_response(
        self,
        x_new: ArrayLike,
        *,
        lengths_new: ArrayLike | None = None,
        by_new: ArrayLike | None = None,
        check: bool = True,
    ) -> Array:
        """Under a `likelihood`, the (..., M) probability of a success, or the mean count at an
        offset of zero. It is averaged over the latent function, which the other methods give."""
        if not (name := self._settings.likelihood):
            raise ValueError("This GP has Gaussian noise, so its response is predict_mean.")

        def answer(call: Call, state: Solved, queries: Queries) -> Sequence[Array]:
            return [
                call.put(expected(name, *map(to_host, state.predict(call, queries, None, True))))
            ]

        return self._at_points(NewPoints(x_new, None, lengths_new), check, answer, [_VALUE])[0]

    def _noise_if(self, include_noise: bool) -> np.ndarray:
        if include_noise and self._settings.likelihood:
            raise ValueError("Counts and classes have no noise to include. Use predict_response.")
        return include_noise * self.noise.reshape(-1)

    def _checked_term(self, term: int | None) -> int | None:
        count = len(self.covariance.terms)
        return term if term is None else checks.as_integer(term, "term", -count, count - 1) % count

    @tabular(NEW_POINTS)
    def predict_covariance(
        self,
        x_new: ArrayLike,
        *,
        predictors_new: ArrayLike | None = None,
        include_noise: bool = False,
        check: bool = True,
    ) -> JointPrediction:
        """The (..., M) mean and the (..., M, M) covariance of the new points."""
        with self._asking(NewPoints(x_new, predictors_new, None), check) as (call, state, queries):
            n_new, mean = queries.shape[-1], state.predict(call, queries, None, False).mean
            n_points = n_new if call.streams else mean.size  # whose rows the card holds at once
            n_bytes = 2 * n_points * n_new * mean.dtype.itemsize
            require_memory(call, n_bytes, f"The covariance of {n_new:,} new points")
            found = state.covariances(call, queries, self._noise_if(include_noise))
            return JointPrediction(
                self._give(call, queries, mean, _VALUE),
                self._give(call, queries, found, _VARIANCE, n_new),
            )

    @tabular(SLOPES)
    def predict_gradient(
        self,
        x_new: ArrayLike,
        *,
        lengths_new: ArrayLike | None = None,
        by_new: ArrayLike | None = None,
        check: bool = True,
    ) -> Prediction:
        """The (..., M, D) derivatives of the mean and of the variance by the new point.

        On a training point, where a Matern 1/2 covariance has none, that point's term is left out.
        """

        def answer(call: Call, state: Solved, queries: Queries) -> Moments:
            return state.slopes(call, queries)

        new = NewPoints(x_new, None, lengths_new, 0)  # A trend refuses for its own reason.
        return Prediction(*self._at_points(new, check, answer, (_SLOPE, _VARIANCE), self._n_dims))

    @tabular(NEW_POINTS._replace(by_row={"": 1}))
    def sample(
        self,
        x_new: ArrayLike,
        n_samples: int = 1,
        *,
        predictors_new: ArrayLike | None = None,
        lengths_new: ArrayLike | None = None,
        by_new: ArrayLike | None = None,
        rng: philox.Rng = None,
        check: bool = True,
    ) -> Array:
        """(n_samples, ..., M) functions from the posterior.

        Those from a factor carry white noise of 1e-10 of the prior variance, or 1e-5 in float32,
        without which nearby points could not be factored. A warning says if it took more.
        """
        n_samples, key = checks.as_integer(n_samples, "n_samples", 1, 2**31), philox.key_from(rng)
        new = NewPoints(x_new, predictors_new, lengths_new)
        with self._asking(new, check) as (call, state, queries):
            mean = state.predict(call, queries, None, False).mean
            if call.needs_a_look():  # A bad point would pass for a matrix that cannot be factored.
                checks.require_finite(as_rows(x_new, "x_new"), "x_new", mean.dtype)
            draws = state.deviations(call, queries, n_samples, key)
            mean = mean if is_on_gpu(draws) else to_host(mean)
            draws = (draws + mean.reshape(draws.shape[1:])).transpose(1, 2, 0)
            draws = self._in_own_units(draws.swapaxes(1, 2), queries, _VALUE).swapaxes(1, 2)
            draws = queries.unfold(draws, (*self._data.outputs, n_samples))
            draws = draws.transpose(draws.ndim - 1, *range(draws.ndim - 1))
            return call.hand_over(namespace(draws).ascontiguousarray(draws))

    def leave_one_out(self, *, include_noise: bool = False) -> Prediction:
        """The mean and variance at each training point, given all the others. Shaped like y.

        `include_noise` adds `noise` and the point's own, for the variance of that observation.
        """
        data, lengths = self._data, self._data.member_rows()[1]
        self._noise_if(include_noise)
        noise = self.noise.reshape(-1).repeat(lengths * data.n_outputs)
        noise = noise if data.point_noise is None else noise + data.point_noise.reshape(-1)
        with self._call() as call:
            mean, variance = self._state(call).held_out(call, noise)
            rows = (len(data.y),) if self._ragged else (*self.batch_shape, lengths.max(initial=0))
            moments = (mean, _VALUE), (variance + include_noise * noise, _VARIANCE)
            results = np.array(
                [self._in_own_units(a, lengths, kind) for a, kind in moments], self._settings.dtype
            )
            results = results.reshape(2, *rows, *data.outputs)
            if self._labels and self._labels.order is not None:
                results = keys.restored(results, self._labels.order, 1, np)
            return Prediction(*map(call.hand_over, results))

    @tabular(MORE_POINTS)
    def append(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        point_noise: ArrayLike | None = None,
        predictors: ArrayLike | None = None,
        trials: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        by: ArrayLike | None = None,
    ) -> Self:
        """The posterior that has also seen these points. This one is unchanged.

        A factor is extended, in N squared operations a point. Only a member that then needs more
        jitter is factored again, and so are outputs whose gaps or noise come to differ. Under a
        trend, a likelihood or a solver that takes linear time, all is solved again.
        """
        old, new, batch = self._data, Data.checked(x, y, point_noise, lengths), self.batch_shape
        checks.require_trailing(new.x, "x", (self._n_dims,), "to match the earlier points")
        new = _inputs.with_others(new, self._settings, predictors, trials, offset)
        if new.outputs != old.outputs or new.batch_with(batch) != batch:
            raise ValueError(
                f"y has shape {new.y.shape}, but the posterior has the batch shape {batch}, and "
                f"{f'{old.n_outputs} outputs' if old.outputs else 'no axis of outputs'}."
            )
        new.require_valid(self._settings.dtype)
        settings = self._settings
        if new.x.dtype.char not in "fe" or new.y.dtype.char not in "fe":
            settings = settings._replace(stored=FLOAT64)
        new = new.as_rows(batch, settings.stored)
        if self.output_units is not None:
            new = _outputs.in_first_units(new, self.output_units)
        data = old.joined(new)
        longer = self._changed(
            _data=data, _ragged=self._ragged or lengths is not None, _settings=settings
        )
        with self._call() as call:
            before = self._state(call)
            summary = longer._state(call, before).summarised(call)
            if (longer.jitter > self.jitter).any() or (longer.failed > self.failed).any():
                longer._report(summary)
        return longer
