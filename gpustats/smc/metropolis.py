"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010)."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting import diagnostics
from gpustats._fitting.chains import Chains
from gpustats._fitting.priors import Prior, Priors
from gpustats._runtime import checks, memory, summaries
from gpustats._runtime.arrays import FLOAT32, FLOAT64, ArrayLike, Shape, working_dtype
from gpustats._runtime.batch import Batched
from gpustats._runtime.device import Device
from gpustats._runtime.errors import ConvergenceWarning, warn
from gpustats._runtime.philox import Rng
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats.smc import _diagnosis
from gpustats.smc._arguments import SERIES, Covariates, as_series, generator_for, work_of
from gpustats.smc._backend import BACKENDS, Call
from gpustats.smc._likelihood import Likelihood
from gpustats.smc.model import Model

_STUCK_BELOW = 0.01  # an acceptance rate


@dataclass(frozen=True, eq=False)
class PMMHResult(Batched):
    """The result of `pmmh`, as NumPy arrays. Leading axes, if any, are the batch of data sets.

    Attributes
    ----------
    draws : dict of (..., chain, draw) arrays
        By parameter, as ArviZ takes a posterior. The axes of a vector or a matrix come last.
    log_likelihood : (..., chain, draw) array
        The estimate that each draw holds.
    acceptance_rate : (..., chain) array
    n_failed : (..., chain) array
        The proposals, warm-up included, that were rejected because their filter gave NaN.
    """

    draws: dict[str, np.ndarray]
    log_likelihood: np.ndarray
    acceptance_rate: np.ndarray
    n_failed: np.ndarray

    @property
    def batch_shape(self) -> Shape:
        return self.acceptance_rate.shape[:-1]

    @functools.cached_property
    def r_hat(self) -> dict[str, np.ndarray]:
        """(...) by parameter: the rank-normalised split R-hat, which is near 1 if chains agree."""
        return self._each(diagnostics.r_hat)

    @functools.cached_property
    def ess_bulk(self) -> dict[str, np.ndarray]:
        """(...) by parameter: the effective sample size of all chains, for means and medians."""
        return self._each(diagnostics.ess_bulk)

    @functools.cached_property
    def ess_tail(self) -> dict[str, np.ndarray]:
        """(...) by parameter: the same for the 5% and 95% quantiles, whichever is less."""
        return self._each(diagnostics.ess_tail)

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: each member's key, and for each parameter its posterior mean,
        deviation, central 95% interval and diagnostics."""
        axes = len(self.batch_shape), len(self.batch_shape) + 1
        scores = {"log_likelihood": self.log_likelihood.mean(axis=axes)}
        scores["acceptance_rate"] = self.acceptance_rate.mean(axis=-1)
        for name, draws in self.draws.items():
            lower, upper = np.quantile(draws, [0.025, 0.975], axis=axes)
            found = {"": draws.mean(axes), "_sd": draws.std(axes), "_lower": lower, "_upper": upper}
            found |= {
                f"_{own}": getattr(self, own)[name] for own in ("r_hat", "ess_bulk", "ess_tail")
            }
            scores |= {name + suffix: values for suffix, values in found.items()}
        columns: summaries.Table = {}
        for name, values in scores.items():
            columns |= summaries.entries(self, name, values)
        return summaries.table_of(self, (), columns)

    def _each(self, diagnose: Callable[[np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
        axes = len(self.batch_shape), len(self.batch_shape) + 1
        return {n: diagnose(np.moveaxis(draws, axes, (-2, -1))) for n, draws in self.draws.items()}


@tabular(SERIES, work_of)
def pmmh(
    observations: ArrayLike,
    model: Model,
    prior: Priors,
    *,
    n_chains: int = 64,
    n_draws: int = 1000,
    n_warmup: int = 500,
    n_particles: int = 512,
    init: Literal["model", "prior"] = "model",
    ess_threshold: float = 0.5,
    resampling: str = "systematic",
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> PMMHResult:
    """Draw a model's parameters from their posterior, with all chains as one batch of filters.

    Each series of a batch has its own posterior. The proposal is a random walk that stays inside
    each prior's support, and is tuned during the warm-up. It warns if R-hat is above 1.05, or an
    effective sample size below 400.

    Parameters
    ----------
    observations : (..., T, E) array
    model : Model
    prior : dict of distributions
        By parameter; the others are held. A tuple of names takes a `MultivariateNormal`. A
        distribution of one number serves every entry of a vector, and "w[2]" names one entry.
    n_chains, n_draws, n_warmup : int
        The draws come after the warm-up, which is not returned.
    n_particles : int
        Aim for a deviation of about 1 between repeated estimates of the log-likelihood.
    init : "model" or "prior"
        Whether all chains start from the model's values, or each from a draw of the prior.
    ess_threshold, resampling, lengths, by, covariates
        As for `filter`.
    rng, progress, dtype, device
        The common options; see `gpustats`.

    Returns
    -------
    PMMHResult

    Examples
    --------
    >>> from gpustats.smc import Normal, stochastic_volatility
    >>> options = {"n_chains": 4, "n_draws": 50, "n_warmup": 50, "n_particles": 64, "rng": 0}
    >>> chains = pmmh([0.3, -2, 1], stochastic_volatility(), {"mu": Normal(0, 1)}, **options)
    >>> chains.draws["mu"].shape
    (4, 50)
    """
    checks.require_type(model, "model", Model, "an smc.Model, whose parameters have names")
    series = as_series(observations, model, lengths, covariates)
    joint = Prior(prior, model._shapes_of)
    n_chains = checks.as_integer(n_chains, "n_chains", 1)
    n_draws = checks.as_integer(n_draws, "n_draws", 1)
    n_warmup = checks.as_integer(n_warmup, "n_warmup", 0)
    checks.require_choice(init, "init", "model", "prior")
    dtype = working_dtype(dtype, series.observations)
    checks.require_finite(series.observations, "observations", dtype, missing=True)
    batch = series.batch_under(model)
    n_entries = math.prod(batch) * n_chains * (n_draws + n_warmup) * (1 + joint.variables.size)
    memory.require_host(
        8 * n_entries, f"A run of {n_chains:,} chains of {n_warmup + n_draws:,} draws"
    )
    generator = generator_for(rng)
    options = dtype, n_particles, ess_threshold, resampling, generator

    with Call(BACKENDS, device, False, series.data) as call, np.errstate(all="ignore"):
        series = series._replace(data=call.put(series.data, FLOAT64))
        likelihood = Likelihood(call, model, series, joint.variables.labels, *options)
        starts = _starts(model, joint, (*batch, n_chains), init, generator)
        chains = Chains(joint, likelihood, starts, generator)
        with Progress("smc.pmmh", n_warmup + n_draws, progress) as bar:
            chains.warm_up(n_warmup, bar)
            result = _draw(chains, joint, n_draws, bar)
        bar.raise_if_interrupted(result)
        if dtype == FLOAT32:
            _diagnosis.report_rounding(
                likelihood.filters(joint.values(chains.free), keep_steps=True)
            )
    _report(result, n_draws)
    return result


def _starts(
    model: Model, prior: Prior, shape: Shape, init: str, generator: np.random.Generator
) -> np.ndarray:
    if init == "prior":
        return prior.sample(shape, generator)
    labels = prior.variables.labels
    values = np.broadcast_to(model._entries(labels)[..., None, :], (*shape, len(labels)))
    free = prior.release(values)
    outside = ~np.isfinite(free).all(axis=-1) | np.isneginf(prior.log_density(free))
    if (index := checks.first_index(outside)) is not None:
        start = ", ".join(map("{}={:g}".format, labels, values[index]))
        raise ValueError(
            f"The chains would start from the model's {start}, which is not inside the prior's "
            "support. Replace those values, or pass init='prior'."
        )
    return free


def _draw(chains: Chains, prior: Prior, n_draws: int, bar: Progress) -> PMMHResult:
    shape = chains.log_likelihood.shape
    free, estimates = np.empty((n_draws, *shape, prior.variables.size)), np.empty((n_draws, *shape))
    accepted, done = np.zeros((n_draws, *shape), bool), 0
    with bar.until_interrupted():
        while done < n_draws:
            accepted[done] = chains.move()
            free[done], estimates[done] = chains.free, chains.log_likelihood
            done += 1
            bar.advance()
    values = np.where(np.isfinite(estimates[:done, ..., None]), prior.values(free[:done]), np.nan)
    by_name = prior.variables.split(np.moveaxis(values, 0, -2))
    return PMMHResult(
        {name: np.ascontiguousarray(draws) for name, draws in by_name.items()},
        np.ascontiguousarray(np.moveaxis(estimates[:done], 0, -1)),
        accepted.sum(axis=0) / max(done, 1),
        chains.n_failed,
    )


def _report(result: PMMHResult, n_draws: int) -> None:
    lost = ~np.isfinite(result.log_likelihood).all(axis=-1)
    checks.report_failures(
        lost,
        "The warm-up found no parameters with a finite likelihood",
        "Run filter on the starting values to see why. Here a member is a chain.",
    )
    if result.n_failed.any():
        warn(
            f"The filter gave NaN for {result.n_failed.sum()} proposals, which were rejected. "
            "Check that the prior keeps the model's distributions within their ranges."
        )
    if (stuck := (result.acceptance_rate < _STUCK_BELOW) & ~lost & (n_draws >= 100)).any():
        warn(
            f"{stuck.sum()} of {stuck.size} chains accepted under {_STUCK_BELOW:.0%} of their "
            "proposals. Raise n_particles or n_warmup.",
            ConvergenceWarning,
        )
    _report_mixing(result, ~lost.any(axis=-1))


def _report_mixing(result: PMMHResult, sound: np.ndarray) -> None:
    def worst(values: dict[str, np.ndarray], pick: Callable[..., np.ndarray]) -> np.ndarray:
        each = [pick(v, tuple(range(sound.ndim, np.ndim(v)))) for v in values.values()]
        return np.stack(each, axis=-1)

    r_hat = worst(result.r_hat, np.max)
    ess = np.minimum(worst(result.ess_bulk, np.min), worst(result.ess_tail, np.min))
    remedy = "Raise n_draws, n_warmup or n_particles."
    diagnostics.report_mixing([*result.draws], r_hat, ess, sound, lambda _: remedy)
