"""Check and time every workload beside the peers, and rewrite the table of docs/performance.md."""

import argparse
import os
import tempfile

from benchmarks import report
from benchmarks.timing import measure_apart
from benchmarks.workloads import WORKLOADS
from gpustats._runtime import detection, device

PEERS = ["jax", "torch"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="time only the workloads that start so")
    parser.add_argument("--no-peers", action="store_true", help="print our own times only")
    options = parser.parse_args()
    chosen = [w for w in WORKLOADS if w.name.startswith(tuple(options.prefixes) or "")]
    peers = [] if options.no_peers else PEERS

    if detection.gpu_problem():
        parser.exit(1, f"The benchmarks need a GPU, but {detection.gpu_problem()}.\n")
    from benchmarks.with_gpustats import measure_ceilings

    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.update(CUPY_CACHE_DIR=empty_cache, CUDA_CACHE_DISABLE="1")
        ours = measure_apart("gpustats", chosen)
        del os.environ["CUPY_CACHE_DIR"], os.environ["CUDA_CACHE_DISABLE"]
    theirs = [measure_apart(peer, chosen) for peer in peers]
    ceilings = measure_ceilings()
    setting = report.setting(device.current_card().name, device.cupy.__version__, peers)
    rows = {}
    for i, workload in enumerate(chosen):
        times = {name: time for peer in theirs for name, time in peer[i].items()}
        times |= {name: time for name, time in ours[i].items() if name.startswith("ours")}
        rows[workload.name] = report.row(workload, ours[i], times, ceilings)
    print(report.table(setting, ceilings, rows))
    if peers:
        report.update(setting, ceilings, rows)


if __name__ == "__main__":
    main()
