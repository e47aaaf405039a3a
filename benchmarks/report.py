"""The benchmark's results as the table of docs/performance.md."""

import datetime
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.workloads import Workload

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

_HEADER = """\
| Workload | Shape | gpustats | Fastest peer | Its time | Ratio | Target | Floor | Error |
|---|---|--:|---|--:|--:|--:|--:|--:|
"""


def setting(card: str, cupy_version: str, ceilings: dict[str, float], peers: list[str]) -> str:
    versions = [f"Python {platform.python_version()}", f"CuPy {cupy_version}"]
    versions += [f"{name} {version(name)}" for name in ("numpy", *peers)]
    return (
        f"{card}, {datetime.date.today()}: {', '.join(versions)}.\n"
        f"Measured ceilings: {ceilings['bytes'] / 1e9:.2f} TB/s, "
        f"{ceilings['operations'] / 1e9:.0f} TFLOP/s in float32, and "
        f"{ceilings['launch']:.3f} ms for an empty launch. Times are in milliseconds.\n\n{_HEADER}"
    )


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
        cells += [fastest, f"{peers[fastest]:.3f}", f"**{peers[fastest] / time:.1f}x**"]
    else:
        cells += [""] * 3
    cells += [
        f"{workload.target:g}x" if workload.target else "",
        f"{floor:.{digits}f}",
        f"{ours['error']:.0e}",
    ]
    return f"| {' | '.join(cells)} |\n"


def write(table: str, name: str = "benchmark") -> None:
    place = re.compile(f"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", re.DOTALL)
    PAGE.write_text(place.sub(lambda _: table, PAGE.read_text()))
