"""The primitives of `hmm` in NumPy."""

from gpustats.hmm._reference.paths import map_back, path_table, trace
from gpustats.hmm._reference.products import descend, multiply
from gpustats.hmm._reference.recursions import count, forward, smooth, transfer
from gpustats.hmm._reference.windows import initial, pace, prepare, row_bytes

__all__ = [
    "count",
    "descend",
    "forward",
    "initial",
    "map_back",
    "multiply",
    "pace",
    "path_table",
    "prepare",
    "row_bytes",
    "smooth",
    "trace",
    "transfer",
]
