"""Time what `by=` adds to a call, and rewrite that table of docs/performance.md."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import report
from benchmarks.timing import seconds
from gpustats import mixture

SHAPES = (10_000_000, 100_000), (7_000_003, 130_001)  # rows and keys
KEYS: dict[str, Callable[[np.ndarray], Any]] = {
    "Integers": lambda codes: codes,
    "Dates": lambda codes: np.datetime64("2000-01-01", "us") + codes * np.timedelta64(1, "h"),
    "Text": lambda codes: np.char.mod("star %d", np.arange(codes.max() + 1)).astype(object)[codes],
}


def median(call: Callable[[], object]) -> float:
    return float(np.median([seconds(call) for _ in range(3)]))


def main() -> None:
    table = f"{report.host_setting('pandas')}\n\n"
    table += "| Rows | Keys | Of | `by=` adds | A stable sort |\n|--:|--:|---|--:|--:|\n"
    rng = np.random.default_rng(0)
    model = mixture.Model([1.0], [[0, 0]], [1.0], "spherical")
    for n_rows, n_keys in SHAPES:
        x, codes = rng.normal(size=(n_rows, 2)), rng.integers(n_keys, size=n_rows)
        call = partial(mixture.predict, x, model, device="cpu")
        packed = median(partial(call, lengths=np.bincount(codes)))
        for name, make in KEYS.items():
            column = pd.Series(make(codes))
            added = median(partial(call, by=column)) - packed
            sort = seconds(partial(column.argsort, kind="stable"))
            table += f"| {n_rows:,} | {n_keys:,} | {name} | {added:.2f} | {sort:.2f} |\n"
    print(table)
    report.write(table, "grouping")


if __name__ == "__main__":
    main()
