"""Time GP fits that take linear time, measure Vecchia's error, and rewrite docs/performance.md."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import report, workloads
from benchmarks.timing import seconds
from gpustats import gp
from gpustats._runtime import device

TRUTH, NOISE = gp.Matern(0.05), 0.01


def survey(rng: np.random.Generator, count: int, low: int, high: int) -> tuple[str, Callable]:
    lengths = rng.integers(low, high, count)
    x = np.concatenate([np.sort(rng.uniform(0, n / 3, n)) for n in lengths])
    y = np.sin(x) + 0.2 * rng.normal(size=len(x))
    words = f"{count:,} series of {low:,} to {high:,} points"
    return words, partial(gp.fit, x, y, gp.Matern(), lengths=lengths)


def one_series(rng: np.random.Generator, count: int) -> tuple[str, Callable]:
    x, y = workloads.waves(rng, count)
    return f"One series of {count:,} points", partial(gp.fit, x, y, gp.Matern())


def one_map(rng: np.random.Generator, count: int) -> tuple[str, Callable]:
    """A field of 64 plane waves, whose frequencies are drawn from the spectrum of `TRUTH`."""
    x, y = rng.uniform(size=(count, 2)), NOISE**0.5 * rng.normal(size=count)
    for frequency in rng.normal(size=(64, 2)) / np.sqrt(rng.chisquare(3, (64, 1)) / 3) / 0.05:
        y += np.cos(x @ frequency + rng.uniform(0, 2 * np.pi)) / 32**0.5
    return f"One map of {count:,} sites, by Vecchia's", partial(
        gp.fit, x, y, gp.Matern(), solver="vecchia"
    )


# Each job's target in seconds, and its shape.
JOBS: list[tuple[Any, ...]] = [
    (survey, 0.1, 10_000, 20, 190),
    (survey, 0.1, 1000, 200, 600),
    (survey, 0.1, 16, 2000, 4000),
    (survey, "", 2003, 37, 701),
    (survey, "", 100_000, 20, 190),
    (one_series, 3, 10**7),
    (one_map, 10, 10**6),
]
LARGER: list[tuple[Any, ...]] = [(one_series, "", 10**8), (one_map, "", 10**7)]


def timings(jobs: list[tuple[Any, ...]], is_warm: bool) -> Iterator[str]:
    for make, target, *shape in jobs:
        words, call = make(np.random.default_rng(0), *shape)
        fits: list[gp.Fit] = []
        times: list[float] = []
        while len(times) < 2 - is_warm or (len(times) < 6 and sum(times[1:]) < 1 and not is_warm):
            times.append(
                seconds(
                    lambda call=call, fits=fits: fits.append(call(progress=False, device="cuda"))
                )
            )  # type: ignore[misc]
        time, share = np.median(times[not is_warm :]), np.mean(fits[-1].converged)
        yield f"| {words} | {time:.3g} | {target} | {share:.1%} |\n"


def errors(count: int = 20_000) -> Iterator[str]:
    rng, options = np.random.default_rng(0), {"progress": False, "device": "cuda"}
    x, x_new = rng.uniform(size=(count, 2)), rng.uniform(size=(count // 10, 2))
    y = gp.condition(x[:0], x[:0, 0], TRUTH, device="cuda").sample(x, rng=0)[0]
    y += NOISE**0.5 * rng.normal(size=count)
    exact = gp.condition(x, y, TRUTH, noise=NOISE, device="cuda")
    total, (mean, variance) = exact.log_marginal_likelihood, exact.predict(x_new)
    best = gp.fit(x, y, TRUTH, noise_init=NOISE, n_init=1, **options)  # type: ignore[arg-type]
    for n_neighbours in (10, 30, 60):
        near: dict[str, Any] = {"solver": "vecchia", "n_neighbours": n_neighbours}
        posterior = gp.condition(x, y, TRUTH, noise=NOISE, **near, device="cuda")
        found, fit = posterior.predict(x_new), gp.fit(x, y, gp.Matern(), **near, **options)  # type: ignore[arg-type]
        at_fit = gp.log_marginal_likelihood(
            x, y, fit.covariance, noise=fit.noise, mean=fit.mean, device="cuda"
        )
        cells = [
            f"{n_neighbours}",
            f"{(total - posterior.log_marginal_likelihood) / count:.2g}",
            f"{best.log_marginal_likelihood - at_fit:.2g}",
            f"{np.mean((found.mean - mean) ** 2 / variance) ** 0.5:.2g}",
            f"{np.mean(np.sqrt(found.variance / variance)) - 1:.2%}",
        ]
        yield f"| {' | '.join(cells)} |\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.linear_gps", description=__doc__)
    parser.add_argument(
        "--larger", action="store_true", help="also time ten times the points, once"
    )
    larger, lines = LARGER * parser.parse_args().larger, []
    for line in itertools.chain(
        [f"{device.current_card().name}, {report.host_setting('scipy')}\n\n"],
        ["| Neighbours | Likelihood | Fit | Means | Deviations |\n|--:|--:|--:|--:|--:|\n"],
        errors(),
        ["\n| Fit | Seconds | Target | Converged |\n|---|--:|--:|--:|\n"],
        timings(JOBS, False),
        timings(larger, True),
    ):
        print(line, end="", flush=True)
        lines.append(line)
    report.write("".join(lines), "linear")


if __name__ == "__main__":
    main()
