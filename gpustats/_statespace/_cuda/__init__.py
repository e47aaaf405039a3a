"""The primitives on the GPU."""

from gpustats._statespace._cuda import entries, passes
from gpustats._statespace._cuda.entries import fixed_entries, through_entries, varying_entries
from gpustats._statespace._cuda.passes import (
    backward,
    busy_tasks,
    compare_seams,
    forward,
    trail_words,
)
from gpustats._statespace.program import Program

__all__ = [
    "STEPS_A_JOIN",
    "backward",
    "busy_tasks",
    "compare_seams",
    "fixed_entries",
    "forward",
    "prepare",
    "through_entries",
    "trail_words",
    "varying_entries",
]

STEPS_A_JOIN = 100.0


def prepare(program: Program) -> None:
    entries.kernel_for(program, "fixed_entries")
    entries.kernel_for(program, "through_entries")
    passes.launch_for(program.layout, "filter_series", False)
    passes.launch_for(program.layout, "smooth_series", True)
