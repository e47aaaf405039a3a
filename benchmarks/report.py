"""The benchmark's results as the table of docs/performance.md."""

import datetime
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Workload

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

_HEADER = (
    "| Workload | Shape | gpustats | Fastest peer | Its time | Ratio | Target | Floor | Error "
    "| First call |\n|---|---|--:|---|--:|--:|--:|--:|--:|--:|\n"
)


def setting(card: str, cupy_version: str, peers: list[str]) -> str:
    versions = [f"Python {platform.python_version()}", f"CuPy {cupy_version}"]
    versions += [f"{name} {version(name)}" for name in ("numpy", *peers)]
    return f"{card}: {', '.join(versions)}.\n"


def host_setting(peer: str) -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{cores} {platform.machine()} cores, {datetime.date.today()}: "
        f"{peer} {version(peer)}, numpy {version('numpy')}."
    )


def table(setting: str, ceilings: dict[str, float], rows: dict[str, str]) -> str:
    return (
        f"{setting}Ceilings on {datetime.date.today()}: {ceilings['bytes'] / 1e9:.2f} TB/s, "
        f"{ceilings['operations'] / 1e9:.0f} TFLOP/s in float32, and "
        f"{ceilings['launch']:.3f} ms for an empty launch. Times are in milliseconds.\n\n{_HEADER}"
    ) + "".join(rows[workload.name] for workload in WORKLOADS if workload.name in rows)


def update(setting: str, ceilings: dict[str, float], rows: dict[str, str]) -> None:
    """Rewrites those rows. The others stay if they are from the same card and versions."""
    page = PAGE.read_text()
    kept = _place("benchmark").search(page)[0].splitlines(keepends=True) if setting in page else []
    rows = {line.split()[1]: line for line in kept if line.startswith("| ")} | rows
    if kept or len(rows) == len(WORKLOADS):
        write(table(setting, ceilings, rows), "benchmark")


def row(
    workload: Workload, ours: dict[str, float], peers: dict[str, float], ceilings: dict[str, float]
) -> str:
    moved, operations = workload.cost()
    launch = ceilings["launch"] / workload.repeats
    floor = max(moved / ceilings["bytes"], operations / ceilings["operations"], launch)
    digits = 4 if floor < 0.005 else 3
    time = ours["unchecked" if workload.is_small else "default"]
    cells = [
        workload.name,
        ", ".join(f"{axis} {size:,}" for axis, size in workload.shape.items()),
        f"{time:.{digits}f}" + f" ({ours['default']:.{digits}f})" * workload.is_small,
    ]
    if peers:
        fastest = min(peers, key=peers.__getitem__)
        ratio = peers[fastest] / time
        cells += [fastest, f"{peers[fastest]:.3f}", f"**{ratio:.{1 + (ratio < 1)}f}x**"]
    else:
        cells += [""] * 3
    cells += [
        f"{workload.target:g}x" if workload.target else "",
        f"{floor:.{digits}f}",
        f"{ours['error']:.0e}",
        f"{ours['first']:.1f} s",
    ]
    return f"| {' | '.join(cells)} |\n"


def _place(name: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", re.DOTALL)


def write(text: str, name: str) -> None:
    PAGE.write_text(_place(name).sub(lambda _: text, PAGE.read_text()))
