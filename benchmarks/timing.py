"""Wall-clock timing of one call, and of one library's calls."""

import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from benchmarks.workloads import Workload


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_milliseconds(call: Callable[[], object]) -> float:
    """`call` must wait for its result. It is warmed up, then timed 300 times or for 1 s."""
    call()
    warm_until = time.perf_counter() + 0.3  # long enough for BLAS threads to stop spinning
    while time.perf_counter() < warm_until:
        call()
    taken: list[float] = []
    while len(taken) < 5 or (len(taken) < 300 and sum(taken) < 1):
        taken.append(seconds(call))
    return 1e3 * statistics.median(taken)


def _measure_all(library: str, workloads: list[Workload]) -> list[dict[str, float]]:
    module = importlib.import_module(f"benchmarks.with_{library}")
    readings = []
    for workload in workloads:
        readings.append(module.measure(workload))
        listed = ", ".join(f"{name} {value:.4g}" for name, value in readings[-1].items())
        print(f"{library} {workload.name}: {listed or 'not timed'}", file=sys.stderr, flush=True)
    return readings


def measure_apart(library: str, workloads: list[Workload]) -> list[dict[str, float]]:
    """In a process of its own, since each library keeps the card's memory to itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure_all, library, workloads).result()
