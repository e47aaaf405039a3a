"""Maximum likelihood by iterated filtering: IF2 (Ionides and others, 2015)."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.special import logsumexp

from gpustats._core import checks
from gpustats._core.arrays import FLOAT32, FLOAT64, ArrayLike, Shape, to_host, working_dtype
from gpustats._core.batch import Batched, broadcast_batches
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats._core.philox import Rng, key_from
from gpustats._core.progress import Progress
from gpustats.smc import _diagnosis
from gpustats.smc._arguments import BACKENDS, Covariates, as_series, settings_for
from gpustats.smc._filters import Filters
from gpustats.smc._records import Run
from gpustats.smc._unconstrained import Interval
from gpustats.smc._walking import HEAT, walking_model
from gpustats.smc.model import Model

_FINAL_FILTERS = 8


@dataclass(frozen=True, eq=False)
class IF2Result(Batched):
    """The result of `if2`, as NumPy arrays. It indexes like an array of its batch shape.

    Attributes
    ----------
    model : Model
        With the estimates as its parameters. A member that failed keeps its starting values.
    log_likelihood : (...) array
        Of that model, from the mean likelihood of eight more filters; NaN if the member failed.
    trace : dict of (..., max_iter) arrays
        Each parameter's estimate after each iteration. It should level off.
    history : (..., max_iter) array
        The log-likelihood of each iteration's filter, in which the parameters wander.
    """

    model: Model
    log_likelihood: np.ndarray
    trace: dict[str, np.ndarray]
    history: np.ndarray

    @property
    def batch_shape(self) -> Shape:
        return self.log_likelihood.shape


def if2(
    observations: ArrayLike,
    model: Model,
    bounds: Mapping[str, tuple[float, float]],
    *,
    max_iter: int = 100,
    n_particles: int = 1024,
    step_size: float | Mapping[str, float] = 0.02,
    cooling: float = 0.1,
    resampling: str = "systematic",
    lengths: ArrayLike | None = None,
    covariates: Covariates = None,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> IF2Result:
    """Search for the most likely parameters, from the model's own.

    Each particle carries parameters that take a random walk, whose steps shrink from one pass over
    the data to the next. A batched model searches from each of its members.

    Parameters
    ----------
    observations : (..., T, E) array
    model : Model
    bounds : dict of (low, high)
        The parameters to estimate; the others are held. Either end may be infinite.
    max_iter : int
        The passes over the data, all of which are made.
    n_particles : int
    step_size : number, or dict of them
        The deviation of the walk at each time step of the first pass. It applies to the logarithm
        of the distance from one finite bound, to the logit between two, and else to the parameter
        itself. One that only `initial` uses takes all its steps at the start.
    cooling : float
        The share of `step_size` that is left in the last pass.
    resampling, lengths, covariates
        As for `filter`.
    rng, progress, dtype, device
        The common options; see `gpustats`.

    Returns
    -------
    IF2Result

    Examples
    --------
    >>> from gpustats.smc import stochastic_volatility
    >>> free = {"sigma": (0, np.inf)}
    >>> found = if2([0.3, -2, 1], stochastic_volatility(), free, max_iter=5, rng=0)
    >>> found.trace["sigma"].shape
    (5,)
    """
    checks.require_type(model, "model", Model, "an smc.Model, whose parameters have names")
    series = as_series(observations, model, lengths, covariates)
    intervals = _intervals(bounds, model)
    max_iter = checks.as_integer(max_iter, "max_iter", 1)
    heats = checks.as_number(cooling, "cooling", 0, 1) ** np.linspace(0, 1, max_iter)
    dtype = working_dtype(dtype, series.observations)
    checks.require_finite(series.observations, "observations", dtype, missing=True)
    batch = broadcast_batches(observations=series.batch_shape, model=model.batch_shape)
    generator = np.random.default_rng(int(key_from(rng)))
    n_steps = series.data.shape[-2] if series.lengths is None else series.lengths
    walking = walking_model(model, intervals, _step_sizes(step_size, intervals), n_steps)

    with Call(BACKENDS, device, False, series.data) as call, np.errstate(all="ignore"):
        series = series._replace(data=call.put(series.data, FLOAT64))

        def run(which: Model, threshold: float, cloud: Any = None) -> Run:
            settings = settings_for(
                which, batch, dtype, n_particles, threshold, resampling, generator
            )
            settings.keep_steps, settings.keep_particles = False, which is not model
            return Filters(call, which, series, settings, batch, cloud).run()

        cloud, passes = None, []
        with Progress("smc.if2", max_iter, progress) as bar, contextlib.suppress(KeyboardInterrupt):
            bar.interrupted = True
            for heat in heats:
                done = run(walking._with_values({HEAT: heat}), 1, cloud)
                cloud = tuple(array.reshape(batch + array.shape[1:]) for array in done[5:7])
                swarm = call.fetch(call.put(done.particles[..., model.state_size :]))
                passes.append((swarm.mean(axis=1, dtype=float), to_host(done.log_likelihood)))
                bar.advance()
            bar.interrupted = False
        if not passes:
            raise KeyboardInterrupt
        free, history = (np.stack(column, axis=-1) for column in zip(*passes, strict=True))
        history = history.reshape(*batch, len(passes))
        failed = ~np.isfinite(history[..., -1])
        trace = {
            name: np.where(
                np.isfinite(history), each.constrain(free[:, k]).reshape(history.shape), np.nan
            )
            for k, (name, each) in enumerate(intervals.items())
        }
        starts = model.parameters
        model = model._with_values(
            {n: np.where(failed, starts[n], trace[n][..., -1]) for n in trace}
        )
        estimates = [to_host(run(model, 0.5).log_likelihood) for _ in range(_FINAL_FILTERS)]
        log_likelihood = logsumexp(estimates, axis=0, b=1 / _FINAL_FILTERS).reshape(batch)
        if dtype == FLOAT32:
            settings = settings_for(model, batch, dtype, n_particles, 0.5, resampling, generator)
            _diagnosis.report_rounding(Filters(call, model, series, settings, batch))

    result = IF2Result(model, np.where(failed, np.nan, log_likelihood)[()], trace, history)
    bar.raise_if_interrupted(result)
    checks.report_failures(
        failed,
        "A pass of IF2 gave NaN, or found an observation impossible",
        "Check that the bounds keep the model's distributions within their ranges, and run filter "
        "on the starting values.",
    )
    return result


def _intervals(bounds: Any, model: Model) -> dict[str, Interval]:
    checks.require_type(bounds, "bounds", Mapping, "a dict of (low, high) by parameter")
    model._require_names(bounds, "bounds")
    if not bounds:
        raise ValueError("bounds is empty; name the parameters to estimate.")
    intervals = {}
    for name, pair in bounds.items():
        if np.shape(pair) != (2,) or None in pair or not pair[0] < pair[1]:
            raise ValueError(
                f"bounds[{name!r}] is {pair!r}; pass (low, high), with np.inf for none."
            )
        low, high = intervals[name] = Interval(*map(float, pair))
        start = np.asarray(model.parameters[name])
        remedy = f"the search must start strictly between its bounds, {low} and {high}."
        checks.reject((start <= low) | (start >= high), start, name, remedy)
    return intervals


def _step_sizes(step_size: Any, intervals: Mapping[str, Interval]) -> dict[str, float]:
    sizes = step_size if isinstance(step_size, Mapping) else dict.fromkeys(intervals, step_size)
    if set(sizes) != set(intervals):
        raise ValueError(f"step_size names {sorted(sizes)}, but bounds names {sorted(intervals)}.")
    return {name: checks.as_number(sizes[name], f"step_size for {name}", 0) for name in intervals}
