"""Time EM on a local Dask cluster of CPU workers, and rewrite its table in docs/."""

import timeit
from functools import partial
from typing import Any

import dask.array
import numpy as np
from distributed import Client, LocalCluster, wait

from benchmarks import report, workloads
from gpustats import mixture

N_DIMS, N_COMPONENTS, N_WORKERS = 16, 20, 2
SHAPES = [(2_000_000, 2), (2_000_000, 20), (2_000_000, 200), (2000, 2), (2000, 200)]


def iteration_seconds(x: Any, model: mixture.Model) -> float:
    """From the difference between a fit of five iterations and a fit of one."""
    run = partial(mixture.fit, x, N_COMPONENTS, init=model, tol=0, progress=False, device="cpu")
    few, many = (min(timeit.repeat(partial(run, max_iter=n), number=1, repeat=2)) for n in (1, 5))
    return (many - few) / 4


def main() -> None:
    table = f"{report.host_setting('dask')}\n\n"
    table += "| Rows | Chunks | Milliseconds an iteration |\n|--:|--:|--:|\n"
    dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None})
    x, means = workloads.clusters(np.random.default_rng(0), SHAPES[0][0], N_DIMS, N_COMPONENTS)
    model = workloads.unit_mixture(means, "full")
    table += f"| {len(x):,} | NumPy, one process | {1e3 * iteration_seconds(x, model):,.0f} |\n"
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=N_WORKERS, **options) as cluster, Client(cluster):
        for n_rows, n_chunks in SHAPES:
            chunks = n_rows // n_chunks, N_DIMS
            lazy = dask.array.random.default_rng(0).standard_normal((n_rows, N_DIMS), chunks=chunks)
            wait(lazy := lazy.astype(np.float32).persist())
            table += f"| {n_rows:,} | {n_chunks} | {1e3 * iteration_seconds(lazy, model):,.0f} |\n"
    print(table)
    report.write(table, "cluster")


if __name__ == "__main__":
    main()
