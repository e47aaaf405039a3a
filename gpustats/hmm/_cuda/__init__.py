"""The primitives of `hmm` as launches of kernels/hmm/."""

from gpustats.hmm._cuda.counting import count
from gpustats.hmm._cuda.drawing import draw
from gpustats.hmm._cuda.kernels import pace, prepare, row_bytes
from gpustats.hmm._cuda.paths import map_back, path_table, trace
from gpustats.hmm._cuda.recursions import forward, smooth, transfer
from gpustats.hmm._cuda.resident import Resident
from gpustats.hmm._cuda.segments import descend, multiply, rows_agree
from gpustats.hmm._cuda.starts import describe_windows, prepare_starts, sum_windows
from gpustats.hmm._cuda.stepping import Stepper, prepare_steps
from gpustats.hmm._cuda.tables import initial
from gpustats.hmm._cuda.weighing import weighed

__all__ = [
    "Resident",
    "Stepper",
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
    "prepare_steps",
    "row_bytes",
    "rows_agree",
    "smooth",
    "sum_windows",
    "trace",
    "transfer",
    "weighed",
]
