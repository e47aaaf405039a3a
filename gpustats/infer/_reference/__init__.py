"""The primitives in NumPy."""

from gpustats.infer._reference.chains import Chains as start_chains
from gpustats.infer._reference.chains import summarise
from gpustats.infer._reference.rows import map_rows, sum_rows
from gpustats.infer._reference.search import start_runs

__all__ = ["map_rows", "start_chains", "start_runs", "sum_rows", "summarise"]
