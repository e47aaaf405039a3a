"""Maximum likelihood by iterated filtering: IF2 (Ionides and others, 2015)."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._compiler.variables import Variables
from gpustats._fitting.intervals import Interval, constrain, release
from gpustats._runtime import checks, summaries
from gpustats._runtime.arrays import FLOAT32, FLOAT64, ArrayLike, Shape, working_dtype
from gpustats._runtime.batch import Batched
from gpustats._runtime.device import Device
from gpustats._runtime.errors import ConvergenceWarning, warn
from gpustats._runtime.philox import Rng
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats._runtime.totals import totals
from gpustats.smc import _diagnosis, _surface
from gpustats.smc._arguments import (
    SERIES,
    Covariates,
    as_series,
    generator_for,
    settings_for,
    work_of,
)
from gpustats.smc._backend import BACKENDS, Call
from gpustats.smc._filters import Filters
from gpustats.smc._likelihood import Likelihood
from gpustats.smc._records import Run
from gpustats.smc._walking import HEAT, walking_model
from gpustats.smc.model import Model

_STEP = 0.02  # of a logarithm or a logit


@dataclass(frozen=True, eq=False)
class IF2Result(Batched):
    """The result of `if2`, as NumPy arrays. It indexes like an array of its batch shape.

    Attributes
    ----------
    model : Model
        With the estimates as its parameters. A member that failed keeps its starting values.
    log_likelihood : (...) array
        Of that model, from the mean likelihood of eight more filters; NaN if the member failed.
    converged : (...) bool array
        Whether filters all about the estimate show it to be within about a nat of a maximum.
    trace : dict of (..., max_iter) arrays
        Each parameter's estimate after each pass, and so before the Newton steps that finish. The
        axes of a vector or a matrix come last.
    history : (..., max_iter) array
        The log-likelihood of each iteration's filter, in which the parameters wander.
    """

    model: Model
    log_likelihood: np.ndarray
    converged: np.ndarray
    trace: dict[str, np.ndarray]
    history: np.ndarray

    @property
    def batch_shape(self) -> Shape:
        return self.log_likelihood.shape

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: each member's key, score, status and parameters."""
        columns: summaries.Table = {}
        for name, values in self.model.parameters.items():
            columns |= summaries.entries(self, name, values)
        return summaries.table_of(self, ("log_likelihood", "converged"), columns)


@tabular(SERIES, work_of)
def if2(
    observations: ArrayLike,
    model: Model,
    bounds: Mapping[str, tuple[float, float]],
    *,
    max_iter: int = 100,
    n_particles: int = 1024,
    step_size: float | Mapping[str, float] | None = None,
    cooling: float = 0.1,
    resampling: str = "systematic",
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> IF2Result:
    """Search for the most likely parameters, from the model's own.

    Each particle carries parameters that take a random walk, whose steps shrink from one pass over
    the data to the next. A batched model searches from each of its members. Newton steps on
    a quadratic through many filters' estimates then finish the search, and test its convergence.

    Parameters
    ----------
    observations : (..., T, E) array
    model : Model
    bounds : dict of (low, high)
        The parameters to estimate; the others are held. Either end may be infinite. A pair serves
        every entry of a vector, and "w[2]" names one entry.
    max_iter : int
        The passes over the data, all of which are made.
    n_particles : int
    step_size : number, or dict of them, optional
        The deviation of the walk at each time step of the first pass. It applies to the logarithm
        of the distance from one finite bound, to the logit between two, and else to the parameter
        itself. One that only `initial` uses takes all its steps at the start. The default is 0.02
        for a bounded parameter, and for any other follows the likelihood's curvature at the start.
    cooling : float
        The share of `step_size` that is left in the last pass.
    resampling, lengths, by, covariates
        As for `filter`.
    rng, progress, dtype, device
        The common options; see `gpustats`.

    Returns
    -------
    IF2Result

    Examples
    --------
    >>> from gpustats.smc import stochastic_volatility
    >>> free = {"mu": (-np.inf, np.inf)}
    >>> found = if2([0.3, -2, 1], stochastic_volatility(), free, max_iter=5, rng=0)
    >>> print(found.trace["mu"].shape, found.converged)
    (5,) True
    """
    checks.require_type(model, "model", Model, "an smc.Model, whose parameters have names")
    series = as_series(observations, model, lengths, covariates)
    variables, intervals = _intervals(bounds, model)
    max_iter = checks.as_integer(max_iter, "max_iter", 1, 10**7)
    heats = checks.as_number(cooling, "cooling", 0, 1) ** np.linspace(0, 1, max_iter)
    dtype = working_dtype(dtype, series.observations)
    checks.require_finite(series.observations, "observations", dtype, missing=True)
    batch = series.batch_under(model)
    generator = generator_for(rng)
    n_steps = series.data.shape[-2] if series.lengths is None else series.lengths
    given = _given_steps(step_size, variables)
    starts = np.broadcast_to(model._entries(variables.labels), (*batch, variables.size))
    bounded = np.array([np.isfinite(interval).any() for interval in intervals.values()])

    with Call(BACKENDS, device, False, series.data) as call, np.errstate(all="ignore"):
        series = series._replace(data=call.put(series.data, FLOAT64))
        options = dtype, n_particles, 0.5, resampling, generator
        likelihood = Likelihood(call, model, series, [*intervals], *options)

        def evaluate(free: np.ndarray) -> np.ndarray:
            return likelihood(constrain(intervals.values(), free))

        def one_pass(heat: float, cloud: Any) -> Run:
            heated = walking._with_entries([HEAT], np.array([heat]))
            settings = settings_for(heated, batch, dtype, n_particles, 1, resampling, generator)
            settings.keep_steps = False
            return Filters(call, heated, series, settings, batch, cloud).run()

        def summarise(done: Run) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
            """Gives the swarm's mean and the pass's log-likelihood, once they have arrived."""
            swarm = call.put(done.particles[..., model.state_size :], FLOAT64)
            edges = call.send(swarm.shape[1] * np.arange(len(swarm) + 1))
            sums = call.start_download(totals(swarm.reshape(-1, variables.size), edges))
            values, size = call.start_download(done.log_likelihood), swarm.shape[1]
            return functools.cache(
                lambda: (sums().reshape(origins.shape) / size, values().reshape(batch).copy())
            )

        origins, counts = release(intervals.values(), starts), np.maximum(n_steps, 1)[..., None]
        if given is None:
            in_steps = np.isin([*intervals], [*model._structure.parameters_of_steps()])
            steps = _default_steps(evaluate, origins, bounded, in_steps, counts)
        else:
            steps = np.broadcast_to(given, origins.shape)
        walking = walking_model(model, intervals, steps, n_steps)

        cloud, queued, estimate, converged = None, [], None, np.zeros(batch, bool)
        with Progress("smc.if2", max_iter, progress) as bar:
            with bar.until_interrupted():
                for heat in heats:
                    done = one_pass(heat, cloud)
                    cloud = tuple(array.reshape(batch + array.shape[1:]) for array in done[5:7])
                    queued.append(summarise(done))
                    queued[max(len(queued) - 2, 0)]()  # The host plans one pass ahead of the card.
                    bar.advance()
                guesses, last = steps / (_STEP * np.sqrt(counts)), queued[-1]()[0]
                estimate, converged = _finish(evaluate, last, guesses, bounded, generator)
            bar.require_a_result(passes := [own() for own in queued])
        estimate = passes[-1][0] if estimate is None else estimate
        free, history = np.stack([p[0] for p in passes], -2), np.stack([p[1] for p in passes], -1)
        failed = ~np.isfinite(history[..., -1])
        values = np.where(failed[..., None], starts, constrain(intervals.values(), estimate))
        log_likelihood = _surface.log_mean_likelihood(likelihood, values)
        if dtype == FLOAT32:
            _diagnosis.report_rounding(likelihood.filters(values[..., None, :], keep_steps=True))

    traces = np.where(np.isfinite(history)[..., None], constrain(intervals.values(), free), np.nan)
    result = IF2Result(
        model._with_entries(variables.labels, values),
        np.where(failed, np.nan, log_likelihood)[()],
        (converged & ~failed)[()],
        variables.split(traces),
        history,
    )
    bar.raise_if_interrupted(result)
    checks.report_failures(
        failed,
        "A pass of IF2 gave NaN, or found an observation impossible",
        "Check that the bounds keep the model's distributions within their ranges, and run filter "
        "on the starting values.",
    )
    if (short := np.asarray(~converged & ~failed)).any():
        warn(
            f"IF2 reached no maximum that its filters could confirm{checks.for_members(short)}. "
            "Raise n_particles or max_iter, or hold a parameter that the data says nothing of.",
            ConvergenceWarning,
        )
    return result


def _default_steps(
    evaluate: _surface.Evaluate,
    origins: np.ndarray,
    bounded: np.ndarray,
    in_steps: np.ndarray,
    n_steps: np.ndarray,
) -> np.ndarray:
    """One observation tells about one unit of a logarithm, and of any parameter about the standard
    error times the root of their number. A step is _STEP of that, and a pass's steps add up to at
    least one standard error. A parameter of the initial state learns only from the first few."""
    if bounded.all():
        return np.full(origins.shape, _STEP)
    level, guesses = _surface.Level.at(evaluate, origins), _STEP * np.maximum(abs(origins), 1)
    errors = _surface.standard_errors(evaluate, origins, level, guesses, ~bounded)
    shares = np.maximum(_STEP * np.sqrt(n_steps) * in_steps, 1 / np.sqrt(n_steps))
    return np.where(bounded, _STEP, errors * shares)


def _finish(
    evaluate: _surface.Evaluate,
    estimate: np.ndarray,
    guesses: np.ndarray,
    bounded: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Climbs from the last pass's estimate. A parameter whose step is zero stays where it is."""
    moving = guesses.reshape(-1, len(bounded)).any(axis=0)
    if not moving.any():
        return estimate, np.zeros(estimate.shape[:-1], bool)

    def with_the_rest(points: np.ndarray) -> np.ndarray:
        whole = estimate[..., None, :].repeat(points.shape[-2], axis=-2)
        whole[..., moving] = points
        return whole

    top, reached = _surface.climb(
        lambda points: evaluate(with_the_rest(points)),
        estimate[..., moving],
        guesses[..., moving],
        bounded[moving],
        rng,
    )
    return with_the_rest(top[..., None, :])[..., 0, :], reached


def _intervals(bounds: Any, model: Model) -> tuple[Variables, dict[str, Interval]]:
    """The parameters to estimate, and the interval of each of their entries by its label."""
    checks.require_type(bounds, "bounds", Mapping, "a dict of (low, high) by parameter")
    if not bounds:
        raise ValueError("bounds is empty; name the parameters to estimate.")
    variables, intervals = model._shapes_of(bounds, "bounds"), {}
    for name, pair in bounds.items():
        if np.shape(pair) != (2,) or None in pair or not pair[0] < pair[1]:
            raise ValueError(
                f"bounds[{name!r}] is {pair!r}; pass (low, high), with np.inf for none."
            )
        for label in variables.labels_of(name):
            low, high = intervals[label] = Interval(*map(float, pair))
            start = model._entries([label])[..., 0]
            remedy = f"the search must start strictly between its bounds, {low} and {high}."
            checks.reject((start <= low) | (start >= high), start, label, remedy)
    return variables, intervals


def _given_steps(step_size: Any, variables: Variables) -> list[float] | None:
    if step_size is None:
        return None
    names = variables.names
    sizes = step_size if isinstance(step_size, Mapping) else dict.fromkeys(names, step_size)
    if set(sizes) != set(names):
        raise ValueError(f"step_size names {sorted(sizes)}, but bounds names {sorted(names)}.")
    return [
        checks.as_number(sizes[name], f"step_size for {name}", 0)
        for name in names
        for _ in variables.labels_of(name)
    ]
