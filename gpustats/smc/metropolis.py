"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import checks
from gpustats._core.arrays import FLOAT32, FLOAT64, ArrayLike, Shape, to_host, working_dtype
from gpustats._core.batch import Batched, broadcast_batches
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats._core.errors import ConvergenceWarning, warn
from gpustats._core.philox import Rng, key_from
from gpustats._core.progress import Progress
from gpustats.smc import _diagnosis
from gpustats.smc._arguments import BACKENDS, Covariates, Series, as_series, settings_for
from gpustats.smc._chains import Chains
from gpustats.smc._filters import Filters
from gpustats.smc._priors import Prior, Priors
from gpustats.smc.model import Model

_STUCK_BELOW = 0.01  # an acceptance rate


@dataclass(frozen=True, eq=False)
class PMMHResult(Batched):
    """The result of `pmmh`, as NumPy arrays. Leading axes, if any, are the batch of data sets.

    Attributes
    ----------
    draws : dict of (..., chain, draw) arrays
        By parameter, as ArviZ takes a posterior.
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
    covariates: Covariates = None,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> PMMHResult:
    """Draw a model's parameters from their posterior, with all chains as one batch of filters.

    Each series of a batch has its own posterior. The proposal is a random walk that stays inside
    each prior's support, and is tuned during the warm-up.

    Parameters
    ----------
    observations : (..., T, E) array
    model : Model
    prior : dict of distributions
        By parameter; the others are held. A tuple of names takes a `MultivariateNormal`.
    n_chains, n_draws, n_warmup : int
        The draws come after the warm-up, which is not returned.
    n_particles : int
        Aim for a deviation of about 1 between repeated estimates of the log-likelihood.
    init : "model" or "prior"
        Whether all chains start from the model's values, or each from a draw of the prior.
    ess_threshold, resampling, lengths, covariates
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
    series, joint = as_series(observations, model, lengths, covariates), Prior(prior, model)
    n_chains = checks.as_integer(n_chains, "n_chains", 1)
    n_draws = checks.as_integer(n_draws, "n_draws", 1)
    n_warmup = checks.as_integer(n_warmup, "n_warmup", 0)
    checks.require_choice(init, "init", "model", "prior")
    dtype = working_dtype(dtype, series.observations)
    checks.require_finite(series.observations, "observations", dtype, missing=True)
    batch = broadcast_batches(observations=series.batch_shape, model=model.batch_shape)
    generator = np.random.default_rng(int(key_from(rng)))
    options = dtype, n_particles, ess_threshold, resampling, generator

    with Call(BACKENDS, device, False, series.data) as call, np.errstate(all="ignore"):
        series = _for_chains(series._replace(data=call.put(series.data, FLOAT64)))
        held = model._reshape((*model.batch_shape, 1))

        def filters_at(values: np.ndarray, keep_steps: bool = False) -> Filters:
            """For (..., chains, K) values, with new draws."""
            proposed = held._with_values(
                dict(zip(joint.names, np.moveaxis(values, -1, 0), strict=True))
            )
            settings = settings_for(proposed, values.shape[:-1], *options)
            settings.keep_steps, settings.keep_particles = keep_steps, False
            return Filters(call, proposed, series, settings, values.shape[:-1])

        def estimate(values: np.ndarray) -> np.ndarray:
            return to_host(filters_at(values).run().log_likelihood).reshape(values.shape[:-1])

        chains = Chains(
            joint, estimate, _starts(held, joint, (*batch, n_chains), init, generator), generator
        )
        with Progress("smc.pmmh", n_warmup + n_draws, progress) as bar:
            chains.warm_up(n_warmup, bar)
            result = _draw(chains, joint, n_draws, bar)
        bar.raise_if_interrupted(result)
        if dtype == FLOAT32:
            _diagnosis.report_rounding(filters_at(joint.values(chains.free), keep_steps=True))
    _report(result, n_draws)
    return result


def _for_chains(series: Series) -> Series:
    """With one more batch axis, of length 1."""
    if series.lengths is None:
        return series._replace(data=series.data[..., None, :, :])
    return series._replace(lengths=series.lengths[:, None])


def _starts(
    model: Model, prior: Prior, shape: Shape, init: str, generator: np.random.Generator
) -> np.ndarray:
    if init == "prior":
        return prior.sample(shape, generator)
    values = np.stack([np.broadcast_to(model.parameters[name], shape) for name in prior.names], -1)
    free = prior.release(values)
    outside = ~np.isfinite(free).all(axis=-1) | np.isneginf(prior.log_density(free))
    if (index := checks.first_index(outside)) is not None:
        start = ", ".join(map("{}={:g}".format, prior.names, values[index]))
        raise ValueError(
            f"The chains would start from the model's {start}, which is not inside the prior's "
            "support. Replace those values, or pass init='prior'."
        )
    return free


def _draw(chains: Chains, prior: Prior, n_draws: int, bar: Progress) -> PMMHResult:
    shape = chains.log_likelihood.shape
    free, estimates = np.empty((n_draws, *shape, len(prior.names))), np.empty((n_draws, *shape))
    accepted, done = np.zeros((n_draws, *shape), bool), 0
    try:
        while done < n_draws:
            accepted[done] = chains.move()
            free[done], estimates[done] = chains.free, chains.log_likelihood
            done += 1
            bar.advance()
    except KeyboardInterrupt:
        bar.interrupted = True
    values = np.where(np.isfinite(estimates[:done, ..., None]), prior.values(free[:done]), np.nan)
    columns = np.ascontiguousarray(np.moveaxis(values, (-1, 0), (0, -1)))
    return PMMHResult(
        dict(zip(prior.names, columns, strict=True)),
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
