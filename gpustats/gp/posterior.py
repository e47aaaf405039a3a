"""A GP that has seen its data, and keeps the factor."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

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
from gpustats.gp import _dense, _diagnosis, _joint, _outputs, _priors, _streamed
from gpustats.gp._backend import BACKENDS, Call
from gpustats.gp._conditioned import Conditioned
from gpustats.gp._data import Data, Queries, work_of
from gpustats.gp._held_out import held_out
from gpustats.gp._plans import require_memory
from gpustats.gp._records import Moments
from gpustats.gp._scales import Owners
from gpustats.gp._settings import Settings
from gpustats.gp._tables import MORE_POINTS, NEW_POINTS, POINTS, SLOPES
from gpustats.gp.model import Covariance
from gpustats.gp.results import JointPrediction, Prediction

# How a result follows an output's units: the power of the scale, and whether the offset is added.
_Kind = tuple[int, bool]
_VALUE, _SLOPE, _VARIANCE = (1, True), (1, False), (2, False)


@dataclass(frozen=True, eq=False, init=False)
class Posterior(Batched):
    """What `condition` returns. It indexes like an array of its batch shape.

    New points are (..., M, D), and broadcast against the batch; with `lengths_new` they are the
    members' rows in turn, and with `by_new` each has its member's key. If y had an axis of outputs,
    every result ends in one.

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
        prior[0]._derive(_priors.layout_of, data.x.shape[-1])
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

    def _call(self, *arrays: Array, check: bool = False) -> Call:
        return Call(BACKENDS, self._device, check, *self.__dict__.get("_home", ()), *arrays)

    def _state(self, call: Call, before: Conditioned | None = None) -> Conditioned:
        state = self.__dict__.get("_conditioned")
        if state is None or state.place != call.place:
            n_dims = self._data.x.shape[-1]
            rows = _priors.build(self.covariance, self.noise, self.mean, n_dims).rows
            structure = self.covariance._derive(_priors.layout_of, n_dims).structure
            priors = call.send(rows.reshape(-1, rows.shape[-1]))
            problem = self._settings.problem(call, self._data, structure, priors)
            state = Conditioned(call, self._data, problem)
            if before is not None and before.sizes == state.sizes:
                state.extend(call, before)
            else:
                state.factor(call, self._settings.solver)
            self.__dict__["_conditioned"] = state
        return state

    def _report(self, summary: Array) -> None:
        dtype = self._settings.dtype
        _diagnosis.report(summary, self._data, self.batch_shape, dtype, self.covariance.failed)

    def _summary(self) -> tuple[np.ndarray, np.ndarray]:
        with self._call() as call:
            return _diagnosis.by_member(self._state(call).summary, self.batch_shape)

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
    def _asking(
        self, x_new: ArrayLike, lengths_new: ArrayLike | None, check: bool
    ) -> Iterator[tuple[Call, Conditioned, Queries]]:
        x_new = as_rows(x_new, "x_new")
        with self._call(x_new, check=check) as call:
            queries = Queries.checked(x_new, lengths_new, self.batch_shape, self._data.x.shape[-1])
            yield call, self._state(call), queries
            if call.needs_a_look():
                checks.require_finite(x_new, "x_new", self._settings.dtype)

    def _blank(self, call: Call, queries: Queries, *leading: int) -> Array:
        return call.xp.ndarray(
            (*leading, *queries.shape, *self._data.outputs), self._settings.dtype
        )

    def _give(self, call: Call, queries: Queries, results: Array, kind: _Kind, *own: int) -> Array:
        results = self._in_own_units(results, queries, kind)
        return call.hand_over(queries.unfold(results, own + self._data.outputs))

    def _at_points(
        self,
        x_new: ArrayLike,
        lengths_new: ArrayLike | None,
        check: bool,
        answer: Callable[[Call, Conditioned, Queries], Sequence[Array]],
        kinds: Sequence[_Kind],
        *own: int,
    ) -> list[Array]:
        """The arrays of `answer`, which have that shape for each new point and output."""
        with self._asking(x_new, lengths_new, check) as (call, state, queries):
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
        lengths_new: ArrayLike | None = None,
        by_new: ArrayLike | None = None,
        include_noise: bool = False,
        check: bool = True,
    ) -> Prediction:
        """The (..., M) mean and variance of the function, or with `include_noise` of a new
        observation of it. That adds `noise`, and no point noise."""

        def answer(call: Call, state: Conditioned, queries: Queries) -> Moments:
            out = Moments(self._blank(call, queries), self._blank(call, queries))
            problem, blocks = state.ask(call, queries)
            for block in blocks:
                _dense.predict(call, problem, block, state.summary, out)
            mean, variance = out
            if include_noise:
                counts = queries.extent.locate(self.batch_shape)[1] * self._data.n_outputs
                noise = self.noise.reshape(-1).repeat(counts).reshape(mean.shape)
                variance = variance + call.put(noise, mean.dtype)
            return Moments(mean, variance)

        return Prediction(*self._at_points(x_new, lengths_new, check, answer, (_VALUE, _VARIANCE)))

    @tabular(NEW_POINTS._replace(by_row={"": 0}))
    def predict_mean(
        self,
        x_new: ArrayLike,
        *,
        lengths_new: ArrayLike | None = None,
        by_new: ArrayLike | None = None,
        check: bool = True,
    ) -> Array:
        """The (..., M) mean alone, which takes N operations a point in place of N squared."""
        return self._at_points(
            x_new, lengths_new, check, lambda *asked: [self._mean(*asked)], [_VALUE]
        )[0]

    def _mean(self, call: Call, state: Conditioned, queries: Queries) -> Array:
        mean, (problem, blocks) = self._blank(call, queries), state.ask(call, queries)
        for block, alphas in zip(blocks, state.alphas, strict=True):
            _dense.predict_mean(call, problem, block, alphas, state.summary, mean)
        return mean

    @tabular(NEW_POINTS)
    def predict_covariance(
        self, x_new: ArrayLike, *, include_noise: bool = False, check: bool = True
    ) -> JointPrediction:
        """The (..., M) mean and the (..., M, M) covariance of the new points."""
        with self._asking(x_new, None, check) as (call, state, queries):
            n_new, mean = queries.shape[-1], self._mean(call, state, queries)
            n_points = n_new if call.streams else mean.size  # whose rows the card holds at once
            n_bytes = 2 * n_points * n_new * mean.dtype.itemsize
            require_memory(call, n_bytes, f"The covariance of {n_new:,} new points")
            found = _joint.covariances(call, state, queries, include_noise * self.noise.reshape(-1))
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
        n_dims = self._data.x.shape[-1]

        def answer(call: Call, state: Conditioned, queries: Queries) -> list[Array]:
            out = Moments(self._blank(call, queries, n_dims), self._blank(call, queries, n_dims))
            problem, blocks = state.ask(call, queries)
            for block, alphas in zip(blocks, state.alphas, strict=True):
                _dense.predict_slopes(call, problem, block, alphas, state.summary, out)
            shape = n_dims, math.prod(queries.shape), self._data.n_outputs
            return [call.xp.ascontiguousarray(a.reshape(shape).swapaxes(0, 1)) for a in out]

        return Prediction(
            *self._at_points(x_new, lengths_new, check, answer, (_SLOPE, _VARIANCE), n_dims)
        )

    @tabular(NEW_POINTS._replace(by_row={"": 1}))
    def sample(
        self,
        x_new: ArrayLike,
        n_samples: int = 1,
        *,
        lengths_new: ArrayLike | None = None,
        by_new: ArrayLike | None = None,
        rng: philox.Rng = None,
        check: bool = True,
    ) -> Array:
        """(n_samples, ..., M) functions from the posterior.

        They carry white noise of 1e-10 of the prior variance, or 1e-5 in float32, without which
        nearby points could not be factored. A warning says if it took more.
        """
        n_samples, key = checks.as_integer(n_samples, "n_samples", 1, 2**31), philox.key_from(rng)
        with self._asking(x_new, lengths_new, check) as (call, state, queries):
            mean = self._mean(call, state, queries)
            if call.needs_a_look():  # A bad point would pass for a matrix that cannot be factored.
                checks.require_finite(as_rows(x_new, "x_new"), "x_new", mean.dtype)
            draws = _joint.deviations(call, state, queries, n_samples, key)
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
        noise = self.noise.reshape(-1).repeat(lengths * data.n_outputs)
        noise = noise if data.point_noise is None else noise + data.point_noise.reshape(-1)
        with self._call() as call:
            mean, variance = held_out(call, self._state(call), noise)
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
        lengths: ArrayLike | None = None,
        by: ArrayLike | None = None,
    ) -> Self:
        """The posterior that has also seen these points. This one is unchanged.

        The factor is extended, in N squared operations a point. Only a member that then needs more
        jitter is factored again, and so are outputs whose gaps or noise come to differ.
        """
        old, new, batch = self._data, Data.checked(x, y, point_noise, lengths), self.batch_shape
        checks.require_trailing(new.x, "x", old.x.shape[-1:], "to match the earlier points")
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
            summary = longer._state(call, before).summary
            if (longer.jitter > self.jitter).any() or (longer.failed > self.failed).any():
                longer._report(summary)
        return longer


@tabular(POINTS, work_of)
def condition(
    x: ArrayLike,
    y: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    jitter: bool = True,
    solver: str = "auto",
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Posterior:
    """Factor the training covariance once, for any number of questions.

    Parameters
    ----------
    x : (..., N, D) array
    y : (..., N) or (..., N, outputs) array
    covariance, noise, point_noise, mean, lengths, by, jitter, solver, dtype, device, check
        As for `predict`.

    Returns
    -------
    Posterior

    Examples
    --------
    >>> from gpustats.gp import RBF
    >>> posterior = condition([0, 1], [0, 1], RBF(), noise=0.1).append([2], [0])
    >>> posterior.predict_mean([1, 50]).round(3)
    array([0.802, 0.   ])
    """
    data = Data.checked(x, y, point_noise, lengths)
    settings = Settings.checked(jitter, solver, dtype, data.x, data.y)
    prior = _priors.prior_of(covariance, noise, 0.0 if mean is None else mean, data)
    posterior = Posterior._of(data, prior, settings, device)
    with posterior._call() as call:
        summary = posterior._state(call).summary
        if check:
            posterior._report(summary)
            _diagnosis.report_rounded_points(data)
    if check and mean is None:
        _diagnosis.report_far_level(data, prior)
    return posterior
