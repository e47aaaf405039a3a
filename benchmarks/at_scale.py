"""Time transfers, streamed EM, Ctrl-C and ten times each job, and rewrite their tables in docs/."""

import argparse
import contextlib
import dataclasses
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import cupy
import cupyx
import numpy as np

from benchmarks import report, workloads
from benchmarks.timing import seconds
from benchmarks.with_gpustats import JOBS
from benchmarks.workloads import WORKLOADS, Workload
from gpustats import ConvergenceWarning, gp, hmm, mixture, normal, smc
from gpustats._runtime import device, transfers

POOL = cupy.get_default_memory_pool()
STREAMED_BYTES = 2**32  # The card is left as much, so the slices are those of a large one.
PRESSED_AFTER = 0.5  # seconds


def best(call: Callable[[], object], repeats: int = 3) -> float:
    wait = cupy.cuda.get_current_stream().synchronize
    return min(seconds(lambda: (call(), wait())) for _ in range(repeats))


def repeated(block: np.ndarray, n_bytes: int) -> np.ndarray:
    return np.concatenate([block] * (n_bytes // block.nbytes))


@contextlib.contextmanager
def small_card() -> Iterator[None]:
    POOL.free_all_blocks()
    POOL.set_limit(size=POOL.total_bytes() + STREAMED_BYTES)
    try:
        yield
    finally:
        POOL.set_limit(size=0)


def iteration_seconds(fit: Callable[..., Any]) -> float:
    """From the difference between fits of 24 iterations and of four."""
    fit(max_iter=0)
    few, many = (best(partial(fit, max_iter=n), 1) for n in (4, 24))
    print(f"Four iterations take {few:.2f} s, and 24 take {many:.2f} s.", flush=True)
    return (many - few) / 20


def streaming() -> str:
    rng = np.random.default_rng(0)
    block, means = workloads.clusters(rng, 2**20, 8, 5)
    x, start = repeated(block, STREAMED_BYTES), workloads.unit_mixture(means, "full")
    some, pinned = x[: len(x) // 4], cupyx.empty_pinned((len(x) // 4, 8), np.float32)
    speeds = {
        "A pinned upload": some.nbytes
        / best(partial(cupy.empty(some.shape, some.dtype).set, pinned)),
        "`cupy.asarray`": some.nbytes / best(partial(cupy.asarray, some)),
        "Our upload": some.nbytes / best(partial(transfers.upload, some)),
    }
    chain = hmm.Model.from_logits(
        np.zeros(5), 2 * np.eye(5), hmm.Gaussian(means, np.ones(means.shape))
    )
    options = {"tol": 0, "progress": False}
    with small_card():
        for name, fit in {
            "`mixture.fit`": partial(mixture.fit, x, 5, init=start, **options),
            "`hmm.fit`": partial(hmm.fit, x.reshape(-1, 1024, 8), 5, init=chain, **options),
        }.items():
            speeds[f"An iteration of {name}"] = x.nbytes / iteration_seconds(fit)
        speeds["One `mixture.em_step`"] = x.nbytes / best(partial(mixture.em_step, x, start))
    bus, plain = list(speeds.values())[:2]
    table = "| What | GB/s | Of the pinned upload | Over `cupy.asarray` |\n|---|--:|--:|--:|\n"
    return table + "".join(
        f"| {name} | {speed / 1e9:.1f} | {speed / bus:.0%} | {speed / plain:.1f}x |\n"
        for name, speed in speeds.items()
    )


def long_calls() -> dict[str, Callable[[], Any]]:
    """Each would take several seconds or more."""
    rng, single = np.random.default_rng(0), np.float32
    rows = cupy.random.default_rng(0).standard_normal((10_000_000, 64), single)
    wide = workloads.unit_mixture(rng.standard_normal((4096, 64)), "full")
    symbols, initial, transition, emission = workloads.sequences(rng, 1, 60_000_000, 512, 8)
    chain = hmm.Model(initial, transition, hmm.Categorical(emission))
    x, y = map(cupy.asarray, workloads.regressions(rng, 2000, 2000, 4))
    returns, volatility = rows[:4096, :, None].repeat(64, axis=1), smc.stochastic_volatility()
    endless = {"max_iter": 10**5, "tol": 0, "rng": 0, "progress": False}
    many = cupy.zeros((4096, 64), single)
    return {
        "normal.mixture_logpdf": partial(normal.mixture_logpdf, rows, many, many, many[:, 0]),
        "mixture.logpdf": partial(mixture.logpdf, rows, wide),
        "mixture.fit": partial(mixture.fit, rows, 64, **endless),
        "hmm.log_likelihood": partial(hmm.log_likelihood, symbols, chain),
        "hmm.fit": partial(hmm.fit, rows[:, :4], 16, **endless),
        "gp.fit": partial(gp.fit, x, y, gp.RBF(), progress=False),
        "smc.filter": partial(smc.filter, returns, volatility, n_particles=2**14, rng=0),
    }


def delay_of_ctrl_c(call: Callable[[], Any]) -> float:
    """Until the call has returned and the card is idle."""
    timer = threading.Timer(PRESSED_AFTER, os.kill, [os.getpid(), signal.SIGINT])
    pressed = time.perf_counter() + PRESSED_AFTER
    timer.start()
    with warnings.catch_warnings(), contextlib.suppress(KeyboardInterrupt):
        warnings.simplefilter("ignore", ConvergenceWarning)
        call()
    timer.cancel()
    cupy.cuda.runtime.deviceSynchronize()
    return time.perf_counter() - pressed


def interruption() -> str:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    table = "| Call | Seconds at first | Seconds later |\n|---|--:|--:|\n"
    for name, call in long_calls().items():
        first, *later = (delay_of_ctrl_c(call) for _ in range(4))
        if min(later) < 0:
            raise AssertionError(f"{name} ended before it was interrupted")
        table += f"| `{name}` | {first:.2f} | {max(later[1:]):.2f} |\n"
    return table


def time_and_memory(workload: Workload, inputs: Callable[[], Iterable[Any]]) -> np.ndarray:
    """Seconds, and the most bytes that a new pool comes to hold, data included."""
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        call = JOBS[workload.job](workload, *inputs()).call
        is_slow_em = workload.name.startswith(("gmm-wide", "gmm-diag"))
        call = partial(call, max_iter=2) if is_slow_em else call
        taken = best(call, 2)
        taken = min(taken, best(call, int(0.2 / taken))) if taken < 0.2 else taken
    found = np.array([taken, pool.total_bytes()])
    del call
    pool.free_all_blocks()
    return found


def tiled(workload: Workload, axis: str, inputs: list[Any], factor: int) -> Iterator[Any]:
    """Copies of the inputs, repeated along that axis of the workload."""
    for array in inputs:
        copies = [factor if n == workload.shape[axis] else 1 for n in array.shape]
        if workload.job == "forward_ragged" and array is inputs[0]:
            copies[0] = factor
        yield cupy.get_array_module(array).tile(array, copies)


def growth() -> str:
    table = "| Workload | Ten times the | Time | Memory |\n|---|---|--:|--:|\n"
    for workload in WORKLOADS:
        if workload.name.endswith("-odd") or workload.is_small:
            continue
        data, *rest = workload.inputs()
        inputs = [cupy.asarray(data), *(cupy.asarray(a) if a.size > 2**21 else a for a in rest)]
        axis, size = next(pair for pair in workload.shape.items() if pair[1] > 1)
        before = time_and_memory(workload, partial(tiled, workload, axis, inputs, 1))
        if workload.name == "gp-fit-large":  # Its work is cubic in N.
            larger = dataclasses.replace(workload, shape=workload.shape | {axis: 35_298})
            grown, axis = larger.inputs, "work, and 4.6 times the matrix"
        else:
            larger = dataclasses.replace(workload, shape=workload.shape | {axis: 10 * size})
            grown = partial(tiled, workload, axis, inputs, 10)
        ratios = time_and_memory(larger, grown) / before
        table += (row := f"| {workload.name} | {axis} | {ratios[0]:.1f}x | {ratios[1]:.1f}x |\n")
        print(row, end="", flush=True)
    return table


TABLES = {"streaming": streaming, "interruption": interruption, "growth": growth}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.at_scale", description=__doc__)
    parser.add_argument("table", choices=TABLES)
    name = parser.parse_args().table
    text = report.setting(device.current_card().name, cupy.__version__, []) + "\n" + TABLES[name]()
    print(text)
    report.write(text, name)


if __name__ == "__main__":
    main()
