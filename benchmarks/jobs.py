"""Time whole jobs as users write them on a GPU, and rewrite that table of docs/performance.md.

Each takes NumPy arrays and default options, and gives NumPy arrays back.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from benchmarks import report, workloads
from benchmarks.timing import seconds
from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._runtime import device

Rng = np.random.Generator
Job = tuple[str, Callable[[], Any]]  # a description, and the call

QUIET: dict[str, Any] = {"progress": False}
SEEDED = QUIET | {"rng": 0}


def clusters(rng: Rng, rows: int, dims: int, count: int, apart: float) -> np.ndarray:
    centres = apart * rng.normal(size=(count, dims))
    return centres[rng.integers(count, size=rows)] + rng.normal(size=(rows, dims))


def regimes(rng: Rng, count: int, steps: int, n_states: int) -> np.ndarray:
    jumps = (rng.random((count, steps)) < 0.05) * rng.integers(1, n_states, size=(count, steps))
    return jumps.cumsum(axis=1) % n_states


def with_gaps(rng: Rng, x: np.ndarray, share: float) -> np.ndarray:
    return np.where(rng.random(x.shape) < share, np.nan, x)


def twenty_steps(rng: Rng, rows: int, dims: int, count: int, kind: Any, gaps: float = 0) -> Job:
    """`gaps` is the share of the entries that are missing, or 1 for a single entry."""
    x = with_gaps(rng, clusters(rng, rows, dims, count, 1), gaps % 1)
    x[5, 5] = np.nan if gaps else x[5, 5]
    missing = ", one entry missing" if gaps == 1 else f", {gaps:.0%} missing" * bool(gaps)
    call = partial(mixture.fit, x, count, covariance_type=kind, max_iter=20, tol=0, **SEEDED)
    return f"20 steps of EM for {count} {kind} Gaussians, on {rows:,} rows of {dims}{missing}", call


def long_table(rng: Rng, rows: int, dims: int, count: int) -> Job:
    x = workloads.clusters(rng, rows, dims, count)[0]
    words = f"A mixture of {count} for {rows:,} rows of {dims}, in float32"
    return words, partial(mixture.fit, x, count, **SEEDED)


def groups(rng: Rng, n_groups: int, dims: int, count: int) -> Job:
    lengths = rng.integers(50, 500, size=n_groups)
    x = clusters(rng, lengths.sum(), dims, count, 3)
    words = f"A mixture of {count} for each of {n_groups:,} groups of 50 to 500 rows of {dims}"
    return words, partial(mixture.fit, x, count, lengths=lengths, **SEEDED)


def skewed_groups(rng: Rng, n_groups: int, rows: int) -> Job:
    x = rng.gamma(rng.choice([2.0, 6.0, 20.0], (n_groups, rows, 1)))
    words = f"A mixture of 3 gammas for each of {n_groups:,} groups of {rows} rows"
    return words, partial(mixture.fit, x, 3, component=distributions.Gamma, **SEEDED)


def heavy_tails(rng: Rng, rows: int, dims: int, count: int) -> Job:
    x = rng.standard_t(6, (rows, dims)) + clusters(rng, rows, dims, count, 2)
    words = f"A mixture of {count} multivariate t's for {rows:,} rows of {dims}"
    return words, partial(mixture.fit, x, count, component=distributions.MultivariateT, **SEEDED)


def selection(rng: Rng, rows: int, dims: int, count: int) -> Job:
    words = f"`select` among 36 mixtures, for {rows:,} rows of {dims}"
    return words, partial(mixture.select, clusters(rng, rows, dims, count, 2), **SEEDED)


def mclust(rng: Rng, rows: int, dims: int, count: int) -> Job:
    x = clusters(rng, rows, dims, count, 2) @ rng.normal(size=(dims, dims))
    words = f"`select` among mclust's 14 mixtures of {count}, for {rows:,} rows of {dims}"
    return words, partial(mixture.select, x, [count], covariance_type="all", **SEEDED)


def stationary_tracks(rng: Rng, count: int, steps: int) -> Job:
    moving = regimes(rng, count, steps, 2)
    x = np.stack([rng.gamma(2, 1 + 2 * moving), rng.vonmises(0, 0.3 + 3 * moving)], axis=-1)
    words = f"A stationary HMM of steps and turns for each of {count:,} tracks of {steps}"
    options = {"emission": (distributions.Gamma, distributions.VonMises), "initial": "stationary"}
    return words, partial(hmm.fit, x, 2, shared=False, **options, **SEEDED)


def pooled(rng: Rng, count: int, steps: int, dims: int, n_states: int) -> Job:
    x = regimes(rng, count, steps, n_states)[..., None] + rng.normal(size=(count, steps, dims))
    words = f"One HMM of {n_states} states for {count:,} sequences of {steps:,} rows of {dims}"
    return words, partial(hmm.fit, x, n_states, **SEEDED)


def separate(rng: Rng, count: int, steps: int, n_states: int) -> Job:
    x = 2 * regimes(rng, count, steps, n_states) + rng.normal(size=(count, steps))
    words = f"An HMM of {n_states} states for each of {count:,} sequences of {steps:,}"
    return words, partial(hmm.fit, x[..., None], n_states, shared=False, **SEEDED)


def genome(rng: Rng, steps: int, n_states: int, dims: int) -> Job:
    states = regimes(rng, 1, steps, n_states)[0]
    x = rng.poisson(rng.gamma(1, 3, size=(n_states, dims))[states])
    words = (
        f"10 steps of EM for {n_states} states, on one sequence of {steps:,} rows of {dims} counts"
    )
    return words, partial(hmm.fit, x, n_states, emission=hmm.Poisson, max_iter=10, tol=0, **SEEDED)


def chain(
    rng: Rng, count: int, steps: int, n_states: int, dims: int, kind: Any = "diag"
) -> tuple[np.ndarray, hmm.Model]:
    """Sticky states with Gaussian emissions."""
    means = rng.normal(size=(n_states, dims))
    x = means[regimes(rng, count, steps, n_states)] + rng.normal(size=(count, steps, dims))
    own = np.ones(dims) if kind == "diag" else 0.5 + 0.5 * np.eye(dims)
    emission = hmm.Gaussian(means, np.stack([own] * n_states), kind)
    even = np.full(n_states, 1 / n_states)
    return x, hmm.Model(even, 0.9 * np.eye(n_states) + 0.1 * even, emission)


def decoding(rng: Rng, count: int, steps: int, n_states: int) -> Job:
    words = f"Viterbi with {n_states} states, for {count:,} sequences of {steps:,}"
    return words, partial(hmm.viterbi, *chain(rng, count, steps, n_states, 4))


def scoring(rng: Rng, steps: int, n_states: int) -> Job:
    words = f"The likelihood of one sequence of {steps:,}, with {n_states} states"
    return words, partial(hmm.log_likelihood, *chain(rng, 1, steps, n_states, 4))


def correlated(rng: Rng, count: int, steps: int, n_states: int, dims: int, gaps: float = 0) -> Job:
    x, model = chain(rng, count, steps, n_states, dims, "full")
    words = (
        f"10 steps of EM for {n_states} states with full covariances, "
        f"on {count:,} sequences of {steps:,} rows of {dims}"
    )
    x = with_gaps(rng, x, gaps)
    call = partial(hmm.fit, x, n_states, init=model, max_iter=10, tol=0, **QUIET)
    return words + f", {gaps:.0%} missing" * bool(gaps), call


def simulation(rng: Rng, count: int, steps: int) -> Job:
    call = partial(hmm.simulate, chain(rng, 1, 2, 4, 1)[1], steps, size=count, rng=0)
    return f"Simulating {count:,} sequences of {steps:,}", call


def survey(rng: Rng, count: int, low: int, high: int) -> Job:
    lengths = rng.integers(low, high, count)
    x = np.concatenate([np.sort(rng.uniform(0, n / 3, n)) for n in lengths])
    y = np.sin(x) + 0.2 * rng.normal(size=len(x))
    words = f"A GP for each of {count:,} series of {low:,} to {high:,} points"
    return words, partial(gp.fit, x, y, gp.Matern(), lengths=lengths, **QUIET)


def surface(rng: Rng, points: int, dims: int) -> Job:
    x = rng.uniform(size=(points, dims))
    y = np.sin(3 * x).sum(axis=1) + 0.05 * rng.normal(size=points)
    words = f"One GP of {points} points, with {dims} length scales"
    return words, partial(gp.fit, x, y, gp.Matern(np.ones(dims), nu=2.5), **QUIET)


def volatility(_: Rng, function: Callable[..., Any], steps: int, n_particles: int) -> Job:
    model = smc.stochastic_volatility()
    y = smc.simulate(model, steps, rng=0).observations
    words = f"`smc.{function.__name__}` for {steps:,} returns, with {n_particles:,} particles"
    return words, partial(function, y, model, n_particles=n_particles, rng=0)


def epidemic(_: Rng, n_starts: int) -> Job:
    model, bounds = smc.sir(763), dict.fromkeys(("beta", "gamma"), (0, np.inf))
    y, starts = smc.simulate(model, 14, rng=1).observations, np.linspace(1, 3, n_starts)
    call = partial(smc.if2, y, model.replace(beta=starts), bounds, max_iter=100, **SEEDED)
    return f"100 passes of IF2 for an epidemic, from {n_starts} starts", call


def tracking(rng: Rng, count: int, steps: int) -> Job:
    eye, loading = np.eye(4), rng.normal(size=(2, 4))
    model = smc.LinearGaussian(0.9 * eye, eye, loading, np.eye(2), np.zeros(4), eye)
    y = with_gaps(rng, rng.normal(size=(count, steps, 2)), 0.05)
    words = f"Kalman filters of 4 states for {count:,} series of {steps}"
    return words, partial(smc.kalman_filter, y, model)


def classes(rng: Rng, count: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.normal(size=(count, 200, 5))
    return x, x.sum(axis=-1) + rng.logistic(size=x.shape[:2]) > 0


def variational(rng: Rng, count: int) -> Job:
    (x, y), xp = classes(rng, count), device.cupy
    signed = xp.asarray(np.where(y[..., None], x, -x))

    def log_density(w: Any) -> tuple[Any, Any]:
        margins = xp.einsum("nbd,bid->nbi", w, signed)
        value = -xp.logaddexp(0, -margins).sum(axis=-1) - 0.5 * (w**2).sum(axis=-1)
        return value, xp.einsum("nbi,bid->nbd", 1 / (1 + xp.exp(margins)), signed) - w

    start, words = (
        xp.zeros((count, 5)),
        f"Variational fits of {count:,} logistic regressions, in CuPy",
    )
    return words, partial(
        normal.fit_variational, log_density, start, covariance_type="full", **SEEDED
    )


def arima(rng: Rng, count: int, steps: int) -> Job:
    shocks = rng.normal(size=(count, steps + 1))
    y = (shocks[:, 1:] - 0.4 * shocks[:, :-1]).cumsum(axis=1)
    words = f"An ARIMA(1, 1, 1) for each of {count:,} series of {steps}"
    return words, partial(kalman.fit, y[..., None], kalman.arima((1, 1, 1)), **QUIET)


def curves(rng: Rng, count: int, rows: int) -> Job:
    model = infer.Model(
        lambda p: distributions.Normal(p.top * p.dose / (p.half + p.dose), p.sigma),
        {"top": 100, "half": 1, "sigma": 1},
        ["dose"],
    )
    dose = np.geomspace(0.02, 2, rows)
    y = 200 * dose / (rng.uniform(0.05, 0.3, (count, 1)) + dose) + rng.normal(0, 5, (count, rows))
    words = f"{count:,} saturation curve{'s' * (count > 1)} of {rows:,} points"
    return words, partial(infer.fit, y, model, covariates={"dose": dose}, **QUIET)


def logistic(size: int) -> infer.Model:
    return infer.Model(
        lambda p: distributions.Bernoulli(expit(p.x @ p.w)),
        {"w": np.zeros(size)},
        ["x"],
        shapes={"w": size, "x": size},
    )


def posteriors(rng: Rng, count: int) -> Job:
    (x, y), prior = classes(rng, count), {"w": distributions.Normal()}
    call = partial(infer.nuts, y, logistic(5), prior, covariates={"x": x}, **SEEDED)
    return f"NUTS for {count:,} logistic regressions of 200 rows and 5 weights", call


# Each job's target in seconds, if it has one, and how it is made.
JOBS: dict[str, tuple[Any, ...]] = {
    "mixture-plain": (0.045, twenty_steps, 10**6, 16, 20, "full"),
    "mixture-one-gap": (0.06, twenty_steps, 10**6, 16, 20, "full", 1),
    "mixture-gaps": (0.25, twenty_steps, 10**6, 16, 20, "full", 0.1),
    "mixture-tied": (0.03, twenty_steps, 10**6, 16, 20, "tied"),
    "mixture-embeddings": (0.15, twenty_steps, 200_000, 384, 256, "diag"),
    "mixture-default": (0.2, long_table, 10**6, 16, 20),
    "mixture-groups": (1, groups, 20_000, 2, 3),
    "mixture-select": (2, selection, 100_000, 6, 5),
    "mixture-gammas": ("", skewed_groups, 2000, 300),
    "mixture-heavy": ("", heavy_tails, 10**6, 6, 5),
    "mixture-mclust": ("", mclust, 10_000, 6, 5),
    "hmm-pooled": (0.1, pooled, 2000, 1000, 3, 4),
    "hmm-each": (0.5, separate, 10_000, 500, 3),
    "hmm-stationary": ("", stationary_tracks, 1000, 500),
    "hmm-genome": (0.25, genome, 10**7, 15, 6),
    "hmm-viterbi-32": (0.005, decoding, 500, 1000, 32),
    "hmm-viterbi-128": (0.01, decoding, 500, 1000, 128),
    "hmm-long-32": (0.02, scoring, 10**6, 32),
    "hmm-long-33": (0.06, scoring, 10**6, 33),
    "hmm-full": (0.06, correlated, 1000, 1000, 8, 12),
    "hmm-full-gaps": (0.15, correlated, 1000, 1000, 8, 12, 0.05),
    "hmm-simulate": (0.1, simulation, 10_000, 1000),
    "gp-survey-short": (0.1, survey, 10_000, 20, 190),
    "gp-survey-medium": (0.1, survey, 1000, 200, 600),
    "gp-survey-long": (0.1, survey, 16, 2000, 4000),
    "gp-one-small": (0.04, surface, 100, 6),
    "smc-one-filter": (0.05, volatility, smc.filter, 5000, 10_000),
    "smc-smooth": (0.09, volatility, smc.smooth, 1000, 4096),
    "smc-if2": (0.25, epidemic, 100),
    "smc-kalman": (0.5, tracking, 10_000, 500),
    "normal-variational": (0.2, variational, 1000),
    "kalman-arima": ("", arima, 10_000, 200),
    "infer-curves": ("", curves, 10**6, 12),
    "infer-one-curve": ("", curves, 1, 10**7),
    "infer-nuts": ("", posteriors, 1000),
}
# About as much work at sizes that no kernel was tuned for, with the same target.
ODD_SHAPES: dict[str, tuple[Any, ...]] = {
    "mixture-plain": (1_100_003, 13, 23, "full"),
    "mixture-one-gap": (1_100_003, 13, 23, "full", 1),
    "mixture-gaps": (1_100_003, 13, 23, "full", 0.1),
    "mixture-tied": (1_100_003, 13, 23, "tied"),
    "mixture-embeddings": (210_011, 371, 251, "diag"),
    "mixture-default": (1_100_003, 13, 23),
    "mixture-groups": (10_007, 3, 4),
    "mixture-select": (77_003, 7, 6),
    "hmm-pooled": (1301, 997, 3, 5),
    "hmm-each": (9001, 557, 3),
    "hmm-genome": (9_999_991, 13, 7),
    "hmm-viterbi-32": (547, 1013, 29),
    "hmm-viterbi-128": (523, 1013, 123),
    "hmm-long-32": (1_100_003, 29),
    "hmm-long-33": (900_001, 37),
    "hmm-full": (997, 1013, 7, 13),
    "hmm-full-gaps": (997, 1013, 7, 13, 0.05),
    "hmm-simulate": (9001, 1103),
    "gp-survey-short": (9001, 23, 211),
    "gp-survey-medium": (907, 211, 677),
    "gp-survey-long": (13, 2111, 4999),
    "gp-one-small": (93, 7),
    "smc-one-filter": (smc.filter, 4999, 9973),
    "smc-smooth": (smc.smooth, 997, 4111),
    "smc-if2": (97,),
    "smc-kalman": (7919, 631),
    "normal-variational": (997,),
}
JOBS |= {f"{name}-odd": (*JOBS[name][:2], *shape) for name, shape in ODD_SHAPES.items()}


def made(name: str) -> Job:
    _, make, *shape = JOBS[name]
    return make(np.random.default_rng(0), *shape)


def busy_seconds(call: Callable[[], Any]) -> float:
    """The time of all the kernels and copies in one call."""
    from torch import profiler

    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as trace:
        call()
    events = trace.profiler.kineto_results.events()
    return sum(own.duration_ns() for own in events if own.device_type().name == "CUDA") / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="time only these, and rewrite nothing")
    prefixes = tuple(parser.parse_args().prefixes)
    warnings.simplefilter("ignore")
    calls, times = {}, {}
    for name in (name for name in JOBS if name.startswith(prefixes or "")):
        words, call = calls[name] = made(name)
        call()
        taken = [seconds(call) for _ in range(3)]
        times[name] = np.median(
            taken + [seconds(call) for _ in range(min(int(0.3 / taken[0]), 30))]
        )
        print(f"{name}: {times[name]:.3g} s", flush=True)
    table = f"{device.current_card().name}, {report.host_setting('scipy')}\n\n"
    table += "| Job | What it does | Seconds | Target | Card busy |\n|---|---|--:|--:|--:|\n"
    for name, (words, call) in calls.items():  # The profiler slows all later launches.
        share = min(busy_seconds(call) / times[name], 1)
        table += f"| {name} | {words} | {times[name]:.2g} | {JOBS[name][0]} | {share:.0%} |\n"
    print(table)
    if not prefixes:
        report.write(table, "jobs")


if __name__ == "__main__":
    main()
