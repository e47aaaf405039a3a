"""The primitives on the GPU."""

from gpustats.infer._cuda.chains import Chains as start_chains
from gpustats.infer._cuda.chains import summarise
from gpustats.infer._cuda.rows import map_rows, sum_rows
from gpustats.infer._cuda.search import start_runs

__all__ = ["map_rows", "start_chains", "start_runs", "sum_rows", "summarise"]
