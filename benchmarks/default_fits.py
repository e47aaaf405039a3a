"""Time whole fits with default options on a GPU, and rewrite that table of docs/performance.md."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import report, workloads
from benchmarks.timing import seconds
from gpustats import gp, hmm, mixture
from gpustats._runtime import device

Job = tuple[str, Callable[..., Any]]  # a description, and the call


def clusters(
    rng: np.random.Generator, rows: int, dims: int, count: int, apart: float
) -> np.ndarray:
    centres = apart * rng.normal(size=(count, dims))
    return centres[rng.integers(count, size=rows)] + rng.normal(size=(rows, dims))


def regimes(rng: np.random.Generator, shape: tuple[int, int], n_states: int) -> np.ndarray:
    jumps = (rng.random(shape) < 0.05) * rng.integers(1, n_states, size=shape)
    return jumps.cumsum(axis=1)[..., None] % n_states


def long_table(rng: np.random.Generator, rows: int, dims: int, count: int) -> Job:
    x = workloads.clusters(rng, rows, dims, count)[0]
    words = f"A mixture of {count} for {rows:,} rows of {dims}, in float32"
    return words, partial(mixture.fit, x, count, rng=0)


def groups(rng: np.random.Generator, n_groups: int, dims: int, count: int) -> Job:
    lengths = rng.integers(50, 500, size=n_groups)
    x = clusters(rng, lengths.sum(), dims, count, 3)
    words = f"A mixture of {count} for each of {n_groups:,} groups of 50 to 500 rows of {dims}"
    return words, partial(mixture.fit, x, count, lengths=lengths, rng=0)


def selection(rng: np.random.Generator, rows: int, dims: int, count: int) -> Job:
    words = f"`select` among 36 mixtures for {rows:,} rows of {dims}, from {count} clusters"
    return words, partial(mixture.select, clusters(rng, rows, dims, count, 2), rng=0)


def pooled(rng: np.random.Generator, count: int, steps: int, dims: int, n_states: int) -> Job:
    x = regimes(rng, (count, steps), n_states) + rng.normal(size=(count, steps, dims))
    words = f"One HMM of {n_states} states for {count:,} sequences of {steps:,} rows of {dims}"
    return words, partial(hmm.fit, x, n_states, rng=0)


def separate(rng: np.random.Generator, count: int, steps: int, n_states: int) -> Job:
    x = 2 * regimes(rng, (count, steps), n_states) + rng.normal(size=(count, steps, 1))
    words = f"An HMM of {n_states} states for each of {count:,} sequences of {steps:,}"
    return words, partial(hmm.fit, x, n_states, shared=False, rng=0)


def surface(rng: np.random.Generator, points: int, dims: int) -> Job:
    x = rng.uniform(size=(points, dims))
    y = np.sin(3 * x).sum(axis=1) + 0.05 * rng.normal(size=points)
    words = f"One GP of {points} points, with {dims} length scales"
    return words, partial(gp.fit, x, y, gp.Matern(np.ones(dims), nu=2.5))


# Each job's target in seconds and its shape, and an odd shape of about the same amount of work.
JOBS = [
    (long_table, "0.2", (10**6, 16, 20), (1_100_003, 13, 23)),
    (groups, "1", (20_000, 2, 3), (10_007, 3, 4)),
    (selection, "2", (100_000, 6, 5), (77_003, 7, 6)),
    (pooled, "0.1", (2000, 1000, 3, 4), (1301, 997, 3, 5)),
    (separate, "", (10_000, 500, 3), None),
    (surface, "0.04", (100, 6), (93, 7)),
]


def jobs() -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """Each one's description, its target, and its call."""
    for make, target, *shapes in JOBS:
        for shape in filter(None, shapes):
            description, call = make(np.random.default_rng(0), *shape)
            yield description, target, call


def main() -> None:
    table = f"{device.current_card().name}, {report.host_setting('scipy')}\n\n"
    table += "| Job | Seconds | Target |\n|---|--:|--:|\n"
    for description, target, call in jobs():
        times = [seconds(partial(call, progress=False, device="cuda")) for _ in range(6)]
        table += f"| {description} | {np.median(times[1:]):.3g} | {target} |\n"
    print(table)
    report.write(table, "defaults")


if __name__ == "__main__":
    main()
