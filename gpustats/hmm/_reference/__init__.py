"""The primitives of `hmm` in NumPy."""

from gpustats.hmm._reference.drawing import draw
from gpustats.hmm._reference.paths import map_back, path_table, trace
from gpustats.hmm._reference.products import descend, multiply, rows_agree
from gpustats.hmm._reference.recursions import count, forward, smooth, transfer
from gpustats.hmm._reference.starts import describe_windows, prepare_starts, sum_windows
from gpustats.hmm._reference.windows import initial, pace, prepare, row_bytes, weighed

__all__ = [
    "count",
    "descend",
    "describe_windows",
    "draw",
    "forward",
    "initial",
    "map_back",
    "multiply",
    "pace",
    "path_table",
    "prepare",
    "prepare_starts",
    "row_bytes",
    "rows_agree",
    "smooth",
    "sum_windows",
    "trace",
    "transfer",
    "weighed",
]
