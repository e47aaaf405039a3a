"""Fitting a model's parameters by maximum likelihood."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting import driver
from gpustats._fitting.racing import checked_n_init
from gpustats._fitting.stopping import Limits, Stop
from gpustats._runtime import checks, share, slices
from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats._runtime.batch import positions
from gpustats._runtime.covariates import Covariates
from gpustats._runtime.device import Device
from gpustats._runtime.errors import ConvergenceWarning, warn
from gpustats._runtime.joining import joined
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats._statespace._backend import Call
from gpustats._statespace.job import Series, Words, as_series_rows, loads
from gpustats._statespace.plans import Runs
from gpustats.kalman import _starts, _validity
from gpustats.kalman._arguments import SERIES, columns_for, work_of
from gpustats.kalman._forms import Outline
from gpustats.kalman._search import search, search_in_unknown_units
from gpustats.kalman._summary import Summary
from gpustats.kalman._surface import Surface
from gpustats.kalman.model import Model
from gpustats.kalman.results import Fit

# What a member's failure is called, with the warning and its remedy.
FAILURES = {
    "no data": ("y has no values", "Leave it out."),
    "too short": ("y has too few values for this model", "Fit a smaller one."),
    "constant": (
        "y is constant, or exactly what its differences and predictors explain",
        "No variance is left to fit.",
    ),
    "invalid covariance": (
        "The fit left a covariance that is not positive semidefinite",
        "Give the model bounds, or write the covariance as a factor times its transpose.",
    ),
    "no finite likelihood": ("No start has a finite likelihood", "Check the model's values."),
}
_OF_THE_DATA = "no data", "too short", "constant"


@tabular(SERIES, work_of)
def fit(
    y: ArrayLike,
    model: Model,
    *,
    predictors: ArrayLike | None = None,
    shared: bool | ArrayLike = False,
    fixed: str | Iterable[str] = (),
    n_init: int | None = None,
    max_iter: int = 1000,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    progress: bool = True,
    device: Device = None,
) -> Fit:
    """Find each series' parameters by exact maximum likelihood.

    Autoregressions stay stationary, moving averages invertible, and variances at or above zero.

    Parameters
    ----------
    y, lengths, by, covariates
        As in `log_likelihood`.
    model : Model
        Its values are one of the candidate starts, so the fit is never worse than they are. The
        others come from the data.
    predictors : (..., T, P) array, optional
        Adds a regression, with the parameter "coefficients", whose errors follow the model. No
        intercept is added, since the model's mean or level is one.
    shared : bool, or keys
        Whether one set of parameters serves all the series. With a key for each row or each series,
        one set serves those with the same key.
    fixed : names of parameters
        These keep the model's values.
    n_init : int, optional
        The most starts that climb, of the likeliest candidates. By default that suits the model.
    max_iter : int
    progress, device
        The common options; see `gpustats`.

    Returns
    -------
    Fit

    Examples
    --------
    >>> from gpustats.kalman import arima
    >>> found = fit([1.0, 2, 4, 3, 5, 3, 2, 2, 1, 0, 2, 3], arima((1, 0, 0)))
    >>> found.parameters["ar"].round(2), found.standard_errors()["ar"].round(2)
    (array([0.43]), array([0.26]))
    """
    checks.require_type(model, "model", Model, "a kalman.Model, such as kalman.arima makes")
    y = as_series_rows(y, "y", model.observation_size)
    columns = columns_for(
        model, y.shape[-2], predictors, covariates, model._outline.n_predictors or None
    )
    series = Series.of(y, lengths, columns)
    limits = Limits.checked(checks.as_integer(max_iter, "max_iter", 0, 2**31), None)
    options = checked_n_init(n_init), limits.max_iter
    series.require_finite()
    if predictors is not None and not model._outline.coefficients:
        model = with_predictors(model, columns["the predictors"].shape[-1])
    model._outline.variables.require(held := checks.as_list(fixed), "fixed")
    with series.call(device, False) as call, Progress("kalman.fit", 0, progress) as bar:
        result = fitted(call, series, model, shared, held, *options, bar)
    bar.raise_if_interrupted(result)
    report(np.asarray(result.failure), np.asarray(result.stop_reason), limits)
    return result


def with_predictors(model: Model, count: int) -> Model:
    """With coefficients of zero."""
    outline = model._outline_with(count)
    zeros = np.zeros((*model.batch_shape, outline.variables.size - model._values.shape[-1]))
    return model._replace(_outline=outline, _values=np.concatenate([model._values, zeros], axis=-1))


def report(failures: np.ndarray, reasons: np.ndarray, limits: Limits) -> None:
    if failures.size and np.isin(failures, _OF_THE_DATA).all() and share.current() is None:
        problem, remedy = FAILURES[failures.flat[0]]
        raise ValueError(
            f"{problem}{', and no member can be fitted' * bool(failures.ndim)}. {remedy}"
        )
    for failure, words in FAILURES.items():
        checks.report_failures(failures == failure, *words)
    limits.report(reasons, "The search")
    if (stalled := np.asarray(reasons == "stalled")).any():
        warn(
            f"The search stalled short of a maximum{checks.for_members(stalled)}. The likelihood "
            "may have none, as when a variance can fall to zero. Try a smaller model.",
            ConvergenceWarning,
        )


class _Members(NamedTuple):
    """The series in the order of the members that they belong to, and each member's values."""

    runs: Runs
    counts: np.ndarray
    values: np.ndarray
    batch_shape: Shape

    @classmethod
    def of(cls, series: Series, model: Model, shared: Any) -> "_Members":
        extent, shape = series.extent, model.batch_shape
        if not isinstance(shared, np.ndarray) and not shared:
            batch = own = extent.broadcast(y=extent.batch_shape, model=shape)
            owners = np.arange(math.prod(batch))
        else:
            batch, is_keyed = extent.batch_shape, isinstance(shared, np.ndarray)
            owners = shared if is_keyed else np.zeros(math.prod(batch), np.int64)
            if not len(owners):
                raise ValueError("shared needs some series.")
            if shape not in ((), own := (int(owners.max()) + 1,) if is_keyed else ()):
                raise ValueError("shared needs a model with no batch axes, or one for each key.")
        runs = Runs(*extent.locate(batch), owners).at(owners.argsort(kind="stable"))
        values = model._source.points[positions(shape, own)]
        return cls(runs, np.bincount(owners, minlength=len(values)), values, own)

    def at(self, span: slice) -> "_Members":
        runs = self.runs.at(slice(*self.runs.model.searchsorted([span.start, span.stop])))
        runs, counts = runs._replace(model=runs.model - span.start), self.counts[span]
        return _Members(runs, counts, self.values[span], counts.shape)

    @property
    def n_rows(self) -> np.ndarray:
        return np.bincount(self.runs.model, self.runs.n_steps, len(self.counts)).astype(np.int64)


def fitted(
    call: Call,
    series: Series,
    model: Model,
    shared: Any,
    held: list[str],
    n_init: int | None,
    max_iter: int,
    bar: Progress,
) -> Fit:
    """Without a word about the members that failed."""
    members, outline = _Members.of(series, model, shared), model._outline
    free = tuple(name for name in outline.variables.names if name not in held)
    layout, rivals = outline.program(free).layout, n_init or outline.form.n_starts
    call.backend.prepare(outline.program(free))
    words = Words.of_gradient(call, layout)
    shares = loads(call, layout, rivals * members.counts, rivals * members.n_rows, words)
    settings = outline, free, rivals, max_iter, bar
    with np.errstate(all="ignore"):
        parts = driver.in_pieces(
            slices.spans_within(shares, 1),
            lambda span: _fit_piece(call, series, members.at(span), *settings),
            bar,
        )
    done = sum(len(part["stop"]) for part in parts)
    parts.append(_blank(outline, free, len(members.counts) - done, Stop.INTERRUPTED))
    batch = members.batch_shape
    found = {name: own.reshape(batch + own.shape[1:]) for name, own in joined(parts).items()}
    value, n_iter, converged = call.hand_over_all(
        found["value"], found["n_iter"], np.asarray(found["stop"] == Stop.CONVERGED)
    )
    values = outline.constrained(found["point"], free)
    status = Stop.NAMES[found["stop"]], found["failure"][()], found["history"], free
    curvature = found["point"], found["basis"], found["information"]
    estimate = model._replace(_values=values)
    return Fit(estimate, value, found["count"][()], n_iter, converged, *status, *curvature)


def _blank(outline: Outline, free: tuple[str, ...], count: int, stop: int) -> dict[str, np.ndarray]:
    """The results of members that were not fitted."""
    size, n_free = outline.variables.size, sum(len(outline.variables.labels_of(n)) for n in free)
    shapes = {"point": (size,), "basis": (size, n_free), "information": (n_free, n_free)}
    shapes |= {"value": (), "history": (1,)}
    return {name: np.full((count, *shape), np.nan) for name, shape in shapes.items()} | {
        "count": np.zeros(count, np.int64),
        "n_iter": np.zeros(count, np.int64),
        "stop": np.full(count, stop),
        "failure": np.zeros(count, np.array([*FAILURES]).dtype),
    }


def _fit_piece(
    call: Call,
    series: Series,
    members: _Members,
    outline: Outline,
    free: tuple[str, ...],
    n_starts: int,
    max_iter: int,
    bar: Progress,
) -> dict[str, np.ndarray]:
    found = _blank(outline, free, len(members.counts), Stop.FAILED)
    form, program = outline.form, outline.program(free)
    shape = form.differences, form.has_mean, form.lags
    summary = Summary.of(series, members.runs, members.counts, outline.n_predictors, *shape)
    needed = program.n_diffuse * members.counts + found["basis"].shape[2]
    problems = [summary.n_values == 0, summary.n_values <= needed, summary.is_exact]
    found["failure"][...] = np.select(problems, _OF_THE_DATA, "")
    if not len(owners := np.flatnonzero(found["failure"] == "")):
        return found
    surface = Surface(call, program, series.part(call, members.runs), members.counts)
    starts = _starts.candidates(outline, free, summary, members.values)[owners]
    starts = _starts.likeliest(surface, owners, starts, n_starts)
    basis_at = functools.partial(_starts.basis_for, outline, free, summary)
    if guessed := _starts.guessed_columns(outline, free):
        outcome = search_in_unknown_units(surface, owners, starts, basis_at, guessed, max_iter, bar)
    else:
        outcome = search(surface, owners, starts, basis_at(owners, starts), max_iter, bar)
    ascent, count, basis, information = outcome

    values = np.full(members.values.shape, np.nan)
    values[owners] = outline.constrained(ascent.points, free)
    found["failure"][owners[ascent.stop == Stop.FAILED]] = "no finite likelihood"
    for _, is_bad in _validity.invalid(outline, values):
        found["failure"][is_bad] = "invalid covariance"
    for _, is_bad in _validity.invalid(outline, values, series, members.runs):
        found["failure"][members.runs.model[is_bad]] = "invalid covariance"
    found["history"] = np.full((len(values), ascent.history.shape[1]), np.nan)
    results = ascent._asdict() | {"count": count, "information": information}
    results |= {"point": results.pop("points"), "basis": basis}
    is_sound = found["failure"][owners] == ""
    for name, own in results.items():
        found[name][owners[is_sound]] = own[is_sound]
    return found
