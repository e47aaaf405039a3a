"""Draws of the states, given the observations.

This is the simulation smoother of Durbin and Koopman (2002). The host simulates each series'
shocks. A draw is the simulated state, plus the smoothed state of the data less the simulated data.
"""

import math

import numpy as np

from gpustats._runtime import checks, executor, memory, philox, share
from gpustats._runtime.arrays import Array, ArrayLike, to_host
from gpustats._runtime.covariates import Covariates
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng
from gpustats._runtime.pieces import spans
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.tabular import tabular
from gpustats._statespace import _reference
from gpustats._statespace._backend import Call
from gpustats._statespace.job import Job, Series
from gpustats._statespace.layout import Matrices
from gpustats._statespace.passes import Passes
from gpustats._statespace.plans import Runs
from gpustats._statespace.program import Program
from gpustats._statespace.records import INFINITE_FROM, Outputs
from gpustats._statespace.sources import Source
from gpustats.distributions._gaussian.factors import semidefinite_factor
from gpustats.kalman._arguments import SERIES, AnyModel, job_of, series_of, source_of, work_of

_ROWS_AT_ONCE = 2**18  # of all the draws that are simulated and smoothed together
_MOST_GROWTH = 1e12  # A simulation so many times its shocks leaves the draws four digits.


@tabular(SERIES._replace(by_row={"": -2}), work_of)
def sample_states(
    y: ArrayLike,
    model: AnyModel,
    n_draws: int = 1,
    *,
    predictors: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    rng: Rng = None,
    device: Device = None,
) -> Array:
    """Whole paths of the state, drawn from their joint distribution given the series.

    Parameters
    ----------
    y, model, predictors, lengths, by, covariates, device
        As in `log_likelihood`.
    n_draws : int
    rng
        The common option; see `gpustats`.

    Returns
    -------
    (n_draws, ..., T, D) float64 array

    Examples
    --------
    >>> from gpustats.kalman import structural
    >>> sample_states([1.0, np.nan, 4.0], structural(), 100, rng=0).shape
    (100, 3, 1)
    """
    series = series_of(y, model, predictors, lengths, covariates)
    n_draws, key = checks.as_integer(n_draws, "n_draws", 0, 2**24), philox.key_from(rng)
    source = source_of(model)
    with series.call(device, True) as call:
        job = job_of(call, series, model)
        failed = np.isnan(to_host(job.run(Passes.filter)[0][:, 0]))
        n_places, size = int(job.runs.n_steps.sum()), source.layout.n_shown
        memory.require_host(8 * n_draws * n_places * size, "So many draws")
        draws, edges = np.empty((n_draws, n_places, size)), np.r_[0, job.runs.n_steps.cumsum()]
        each = max(_ROWS_AT_ONCE // max(series.extent.longest * source.layout.size, 1), 1)
        for members in executor.paced(call, spans(len(failed), each // max(n_draws, 1))):
            places = slice(edges[members.start], edges[members.stop])
            for numbers in spans(n_draws, each):
                with np.errstate(all="ignore"):
                    draws[numbers, places] = _draws(
                        call, series, source, job, members, numbers, key
                    )
        draws[:, failed.repeat(job.runs.n_steps)] = np.nan
        lost = np.r_[0, np.isnan(draws).any(axis=(0, 2)).cumsum()]
        checks.report_failures(
            ((np.diff(lost[edges]) > 0) & ~failed).reshape(job.batch_shape),
            "Rounding swamps the draws of an explosive model",
            "Draw for shorter series.",
        )
        shape = series.extent.rows_shape(job.batch_shape)
        return call.hand_over(draws.reshape(n_draws, *shape, size))


def _draws(
    call: Call,
    series: Series,
    source: Source,
    job: Job,
    members: slice,
    numbers: slice,
    key: np.uint64,
) -> np.ndarray:
    """(draws, places, D) for those members."""
    runs, n_draws = job.runs.at(members), numbers.stop - numbers.start
    rows, points = row_numbers(*runs[:2]), source.points[runs.model]
    y = to_host(series.observations[rows])
    x = None if series.covariates is None else to_host(series.covariates[rows])
    first = share.first_member() + members.start
    states, noise = _simulated(source, points, runs.n_steps, x, first, numbers, key)
    n_steps = np.tile(runs.n_steps, n_draws)
    copies = Runs(n_steps.cumsum() - n_steps, n_steps, np.tile(np.arange(len(points)), n_draws))
    data = call.send((y - noise).reshape(-1, y.shape[1]))
    covariates = x if x is None else call.send(np.tile(x, (n_draws, 1)))
    out = Outputs(mean=call.xp.empty((len(data), source.layout.n_shown)))
    Passes(call, source.model, copies, data, covariates).smooth(call.send(points), out)
    states = states[..., : source.layout.n_shown]
    return states + call.fetch(out.mean).reshape(states.shape)


def _simulated(
    source: Source,
    points: np.ndarray,
    n_steps: np.ndarray,
    covariates: np.ndarray | None,
    first_member: int,
    numbers: slice,
    key: np.uint64,
) -> tuple[np.ndarray, np.ndarray]:
    """States and observations, each (draws, places, some), with no means and no diffuse start."""
    layout, program, firsts = source.layout, source.model, n_steps.cumsum() - n_steps
    size, n_places, fixed, varying = layout.size, int(n_steps.sum()), points, points
    if isinstance(program, Program):
        fixed = _reference.fixed_entries(program, points)
        if covariates is not None:
            own = {"parameter": points.repeat(n_steps, axis=0), "covariate": covariates}
            varying = _reference.entries.played(program, program.varying, layout.n_varying, **own)
    fixed, varying = np.nan_to_num(fixed), np.nan_to_num(varying)
    matrices = Matrices._make(
        own.filled(varying if own.varies else fixed) for own in layout.patterns
    )
    matrices = matrices._replace(
        process=semidefinite_factor(matrices.process), noise=np.sqrt(matrices.noise)
    )
    n_runs, n_draws = math.ceil((size + layout.n_channels) / 4), numbers.stop - numbers.start
    items = np.arange(n_runs * numbers.start, n_runs * numbers.stop)

    def normals(members: np.ndarray, step: int) -> np.ndarray:
        words = philox.words_of(key, first_member + members, items, step, philox.Site.STATE)
        return philox.normal(words).reshape(len(members), n_draws, 4 * n_runs).mT

    initial = fixed[:, layout.first_initial + size :].reshape(-1, size, size)
    state = semidefinite_factor(np.where(initial < INFINITE_FROM, initial, 0))
    state = state @ normals(np.arange(len(points)), 0)[:, :size]
    states, observed = (np.empty((n_places, n, n_draws)) for n in (size, layout.n_channels))
    shocks = np.zeros(len(points))
    for t in range(n_steps.max(initial=0)):
        places = firsts[live := np.flatnonzero(t < n_steps)] + t
        transition, factor, _, loading, noise, _ = (
            own if len(own) == 1 else own[places if pattern.varies else live]
            for own, pattern in zip(matrices, layout.patterns, strict=True)
        )
        drawn = normals(live, t + 1)
        states[places] = state[live] = transition @ state[live] + factor @ drawn[:, :size]
        observed[places] = loading @ state[live] + noise * drawn[:, size : size + layout.n_channels]
        sizes = abs(loading) @ abs(factor).sum(axis=2, keepdims=True) + noise
        shocks[live] = np.maximum(shocks[live], sizes.max(axis=(1, 2)))
    limits = np.where(shocks > 0, _MOST_GROWTH * shocks, np.inf).repeat(n_steps)
    is_lost = ~(abs(observed) <= limits[:, None, None]).all(axis=(1, 2))
    states[is_lost], observed[is_lost] = np.nan, 0
    return states.transpose(2, 0, 1), observed.transpose(2, 0, 1)
