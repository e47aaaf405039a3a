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
    (one_series, 3, 10**7),
    (one_series, 3, 9_999_991),
    (one_map, 10, 10**6),
    (one_map, 10, 999_983),
]
LARGER: list[tuple[Any, ...]] = [(one_series, "", 10**8), (one_map, "", 10**7)]


def timings(jobs: list[tuple[Any, ...]], is_warm: bool) -> Iterator[str]:
    for make, target, *shape in jobs:
        words, call = make(np.random.default_rng(0), *shape)
        (pool := device.cupy.get_default_memory_pool()).free_all_blocks()
        converged: list[float] = []
        times: list[float] = []
        while len(times) < 2 - is_warm or (len(times) < 6 and sum(times[1:]) < 1 and not is_warm):
            times.append(seconds(partial(note_convergence, call, converged)))
        time, held = np.median(times[not is_warm :]), pool.total_bytes() / 1e9
        yield f"| {words} | {time:.3g} | {target} | {held:.3g} | {converged[-1]:.1%} |\n"


def note_convergence(call: Callable, converged: list[float]) -> None:
    """The fit is dropped, so that it holds no memory during the next."""
    converged.append(np.mean(call(progress=False, device="cuda").converged))


def errors(count: int = 20_000) -> Iterator[str]:
    rng = np.random.default_rng(0)
    x, x_new = rng.uniform(size=(count, 2)), rng.uniform(size=(count // 10, 2))
    y = gp.condition(x[:0], x[:0, 0], TRUTH).sample(x, rng=0)[0]
    y += NOISE**0.5 * rng.normal(size=count)
    exact = gp.condition(x, y, TRUTH, noise=NOISE)
    total, (mean, variance) = exact.log_marginal_likelihood, exact.predict(x_new)
    for n_neighbours in (10, 30, 60):
        near = gp.condition(x, y, TRUTH, noise=NOISE, solver="vecchia", n_neighbours=n_neighbours)
        found = near.predict(x_new)
        cells = [
            f"{n_neighbours}",
            f"{(total - near.log_marginal_likelihood) / count:.2g}",
            f"{np.mean((found.mean - mean) ** 2 / variance) ** 0.5:.2g}",
            f"{np.mean(np.sqrt(found.variance / variance)) - 1:.2%}",
        ]
        yield f"| {' | '.join(cells)} |\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.linear_gps", description=__doc__)
    parser.add_argument("table", choices=["times", "errors"])
    parser.add_argument("--larger", action="store_true", help="also time ten times the points")
    options = parser.parse_args()
    if options.table == "errors":
        text = "| Neighbours | Likelihood | Means | Deviations |\n|--:|--:|--:|--:|\n"
        rows = errors()
    else:
        text = f"{device.current_card().name}, {report.host_setting('scipy')}\n\n"
        text += "| Fit | Seconds | Target | GB in the pool | Converged |\n|---|--:|--:|--:|--:|\n"
        rows = itertools.chain(timings(JOBS, False), timings(LARGER * options.larger, True))
    for row in rows:
        print(row, end="", flush=True)
        text += row
    report.write(text, f"linear-{options.table}")


if __name__ == "__main__":
    main()
