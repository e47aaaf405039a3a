"""Posterior draws by the No-U-Turn sampler (Hoffman and Gelman, 2014; Betancourt, 2017)."""

import functools
from collections.abc import Iterable
from typing import Any, Literal, cast

import numpy as np

from gpustats._fitting import diagnostics
from gpustats._runtime import checks, memory
from gpustats._runtime.arrays import Array, ArrayLike, namespace, to_host
from gpustats._runtime.covariates import Covariates
from gpustats._runtime.device import Device
from gpustats._runtime.errors import ConvergenceWarning, warn
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats.infer import _starts
from gpustats.infer._backend import Call
from gpustats.infer._data import ROWS, Batch, Places, with_free, work_of
from gpustats.infer._problem import Intervals, Priors, Problem
from gpustats.infer._records import CHAIN, ChainPhase, Rows, Sampling, Starts, Summary, n_slots
from gpustats.infer.model import Model
from gpustats.infer.results import Chains

_MOST_DENSE = 128  # entries
_EDGES, _SHORTEST_WINDOW = (0.05, 0.1, 0.2, 0.4, 0.9), 15  # The edges are shares of the warm-up.
_COUNTS = "n_divergent", "n_deepest", "n_steps"


@tabular(ROWS, work_of)
def nuts(
    y: ArrayLike,
    model: Model,
    prior: Priors,
    *,
    bounds: Intervals | None = None,
    fixed: str | Iterable[str] = (),
    weights: ArrayLike | None = None,
    n_chains: int = 4,
    n_draws: int = 1000,
    n_warmup: int = 500,
    metric: Literal["dense", "diag"] | None = None,
    target_acceptance: float = 0.8,
    max_depth: int = 10,
    keep_draws: bool = True,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    rng: Rng = None,
    progress: bool = True,
    device: Device = None,
) -> Chains:
    """Draw each data set's parameters from their posterior.

    It warns of the members that have divergences, an R-hat above 1.05, or an effective sample size
    below 400.

    Parameters
    ----------
    y, bounds, fixed, weights, lengths, by, covariates
        As in `fit`.
    model : Model
        The chains start about its values.
    prior : dict of distributions
        One for each parameter that is not `fixed`. A distribution of one number serves every entry
        of a vector, and a tuple of names takes a `MultivariateNormal`. One that depends on other
        parameters is a function, such as ``lambda p: Normal(p.mu, p.tau)``.
    n_chains, n_draws, n_warmup : int
        The draws come after the warm-up, which tunes each chain's step and metric.
    metric : "dense" or "diag", optional
        By default it is dense for up to 16 entries. It can be for up to 128.
    target_acceptance : float
        A higher one gives shorter steps, and fewer divergences.
    max_depth : int
        A trajectory has at most ``2**max_depth`` points.
    keep_draws : bool
        False keeps only the summaries and the diagnostics, so that any batch fits in memory.
    rng, progress, device
        The common options; see `gpustats`.

    Returns
    -------
    Chains

    Examples
    --------
    >>> from gpustats.distributions import Gamma, Poisson
    >>> counts = Model(lambda p: Poisson(p.rate), {"rate": 1})
    >>> chains = nuts([3, 5, 4], counts, {"rate": Gamma(4)}, n_chains=16, n_draws=200, rng=0)
    >>> print(chains.draws["rate"].shape, chains.mean["rate"].round())
    (16, 200) 4.0
    """
    batch = Batch.of(y, model, weights, lengths, covariates)
    problem = Problem.of(batch.outline, prior, bounds, fixed, weights is not None, is_bayesian=True)
    problem.require_inside(batch.values, strictly=True)
    sampling = Sampling(
        checks.as_integer(n_chains, "n_chains", 1, 2**20),
        checks.as_integer(n_warmup, "n_warmup", 0, 2**30),
        checks.as_integer(n_draws, "n_draws", 1, 2**30),
        checks.as_integer(max_depth, "max_depth", 1, 30),
        checks.as_number(target_acceptance, "target_acceptance", 0.01, 0.9999),
    )
    size, is_dense = problem.variables.size, _is_dense(metric, problem)
    n_bytes = 8 * sampling.n_chains * sampling.n_draws * (size + 2)
    memory.require_host(
        n_bytes * (batch.count if keep_draws else 1),
        f"Unless keep_draws is False, a run of {batch.count * sampling.n_chains:,} chains"
        if keep_draws and batch.count > 1
        else f"A run of {sampling.n_chains:,} chains of {sampling.n_draws:,} draws",
    )
    n_vectors = 2 + n_slots(size, is_dense, sampling.max_depth)
    n_bytes += sampling.n_chains * (CHAIN.itemsize + 8 * size * n_vectors) + 48 * size * size
    total = batch.count * (sampling.n_warmup + sampling.n_draws)

    with batch.call(device) as call, Progress("infer.nuts", total, progress) as bar:
        settings = sampling, is_dense, bool(keep_draws), key_from(rng), bar
        work = functools.partial(_sample_piece, call, batch, problem, *settings)
        with np.errstate(all="ignore"):
            result = _result(model, problem, *batch.collect(call, lambda _: n_bytes, work, bar))
    bar.raise_if_interrupted(result)
    _report(result, sampling)
    return result


def _is_dense(metric: str | None, problem: Problem) -> bool:
    if metric is None:
        return problem.density.is_narrow
    checks.require_choice(metric, "metric", "dense", "diag")
    if metric == "dense" and (size := problem.variables.size) > _MOST_DENSE:
        raise ValueError(f"A dense metric takes at most {_MOST_DENSE} entries, not {size}.")
    return metric == "dense"


def _window_edges(n_warmup: int) -> np.ndarray:
    """The warm-up's first and last stretches tune only the step."""
    edges = [round(_EDGES[-1] * n_warmup)]
    for share in _EDGES[-2::-1]:
        if 0 < (edge := round(share * n_warmup)) <= edges[0] - _SHORTEST_WINDOW:
            edges.insert(0, edge)
    return np.array([*edges, -1] if len(edges) > 1 else [-1])


def _sample_piece(
    call: Call,
    batch: Batch,
    problem: Problem,
    sampling: Sampling,
    is_dense: bool,
    keep_draws: bool,
    key: np.uint64,
    bar: Progress,
    places: Places,
    rows: Rows,
) -> tuple[Array, ...]:
    """The parameters with their means, the summaries, each chain's counts, and any draws."""
    density, done = problem.density, 0
    batch.survey(call, density, places, rows)
    starts = Starts(
        *_starts.gaussians(call, problem, rows, is_dense), _window_edges(sampling.n_warmup)
    )
    chains = call.backend.start_chains(density.slopes, rows, starts, problem.bounds, sampling, key)
    records = np.zeros(rows.count * sampling.n_chains, CHAIN)
    with bar.until_interrupted():
        while (records["phase"] < ChainPhase.DONE).any():
            records = chains.advance()
            bar.advance((now := int(records["iteration"].sum()) // sampling.n_chains) - done)
            done = now
    summary = call.backend.summarise(chains.draws, len(density.free))
    rate = records["acceptance"] / (records["iteration"] - sampling.n_warmup)
    counts = np.stack([*(records[name] for name in _COUNTS), rate, records["step"]], axis=-1)
    values = with_free(call, rows, density, summary[..., Summary.MEAN])
    found = (
        values,
        summary,
        call.send(counts.reshape(rows.count, sampling.n_chains, len(_COUNTS) + 2)),
    )
    return (*found, chains.draws) if keep_draws else found


def _result(
    model: Model,
    problem: Problem,
    values: Array,
    summary: Array,
    counts: Array,
    draws: Array | None = None,
) -> Chains:
    whole = namespace(counts).where(counts > 0, counts, 0.0).astype(np.int64)
    kept = (
        (None, None, None)
        if draws is None
        else (problem.variables.split(draws[..., :-2]), draws[..., -2], draws[..., -1] == 1)
    )
    by_chain = whole[..., 0], whole[..., 1], whole[..., 2], counts[..., 3], counts[..., 4]
    fields = model._replace(_values=values), *kept, *by_chain, problem.variables.names, summary
    return Chains(*cast(Any, fields))


def _report(result: Chains, sampling: Sampling) -> None:
    summary = to_host(result._summary)
    failed = np.isnan(summary[..., Summary.MEAN]).any(axis=-1)
    checks.report_failures(
        failed, "A chain found no start with a finite gradient", "Start from other values."
    )
    if (diverged := result.divergences > 0).any():
        warn(
            f"{result.divergences.sum():,} trajectories diverged{checks.for_members(diverged)}, so "
            "the draws may miss part of the posterior. Raise target_acceptance. In a hierarchical "
            "model, write each effect as mu + tau * z.",
            ConvergenceWarning,
        )

    def remedy(poor: np.ndarray) -> str:
        deeper = f", or max_depth, as some trajectories reached {sampling.max_depth}"
        return f"Raise n_draws or n_warmup{deeper * bool(to_host(result.n_deepest)[poor].any())}."

    r_hat, ess = summary[..., Summary.R_HAT], summary[..., Summary.ESS_BULK :].min(axis=-1)
    names = [label.partition("[")[0] for label in result._variables.labels]
    diagnostics.report_mixing(names, r_hat, ess, ~failed, remedy)
