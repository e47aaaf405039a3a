"""Time whole fits with default options on a GPU, and rewrite that table of docs/performance.md."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import report, workloads
from benchmarks.timing import seconds
from gpustats import gp, hmm, mixture
from gpustats._runtime import device


def clusters(
    rng: np.random.Generator, rows: int, dims: int, count: int, apart: float
) -> np.ndarray:
    centres = apart * rng.normal(size=(count, dims))
    return centres[rng.integers(count, size=rows)] + rng.normal(size=(rows, dims))


def regimes(rng: np.random.Generator, shape: tuple[int, int], n_states: int) -> np.ndarray:
    jumps = (rng.random(shape) < 0.05) * rng.integers(1, n_states, size=shape)
    return jumps.cumsum(axis=1)[..., None] % n_states


def jobs() -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """Each one's description, its target, and its call."""
    fresh = partial(np.random.default_rng, 0)
    x = workloads.clusters(fresh(), 10**6, 16, 20)[0]
    yield (
        "A mixture of 20 for a million rows of 16, in float32",
        "0.2",
        partial(mixture.fit, x, 20, rng=0),
    )

    lengths = (rng := fresh()).integers(50, 500, size=20_000)
    call = partial(mixture.fit, clusters(rng, lengths.sum(), 2, 3, 3), 3, lengths=lengths, rng=0)
    yield "A mixture of 3 for each of 20,000 groups of 50 to 500 rows", "1", call

    call = partial(mixture.select, clusters(fresh(), 100_000, 6, 5, 2), rng=0)
    yield "`select` among 36 mixtures for 100,000 rows of 6", "2", call

    x = regimes(rng := fresh(), (2000, 1000), 4) + rng.normal(size=(2000, 1000, 3))
    yield (
        "One HMM of 4 states for 2,000 sequences of 1,000 rows of 3",
        "0.1",
        partial(hmm.fit, x, 4, rng=0),
    )

    x = 2 * regimes(rng := fresh(), (10_000, 500), 3) + rng.normal(size=(10_000, 500, 1))
    call = partial(hmm.fit, x, 3, shared=False, rng=0)
    yield "An HMM of 3 states for each of 10,000 sequences of 500", "", call

    x = (rng := fresh()).uniform(size=(100, 6))
    y = np.sin(3 * x).sum(axis=1) + 0.05 * rng.normal(size=100)
    yield (
        "One GP of 100 points, with 6 length scales",
        "0.04",
        partial(gp.fit, x, y, gp.Matern(np.ones(6), nu=2.5)),
    )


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
