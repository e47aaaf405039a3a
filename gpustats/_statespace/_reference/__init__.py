"""The primitives in NumPy. All the tasks take each step together."""

from gpustats._statespace._reference.entries import fixed_entries, through_entries, varying_entries
from gpustats._statespace._reference.filtering import forward
from gpustats._statespace._reference.seams import compare_seams
from gpustats._statespace._reference.smoothing import backward
from gpustats._statespace.layout import Layout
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

STEPS_A_JOIN = 0.5  # The steps that take as long as the host takes to join two segments.


def prepare(program: Program) -> None:
    """Hears that a fit of this model is coming, so that its kernels may compile side by side."""


def busy_tasks(layout: Layout) -> int:
    """How many tasks it takes to keep the back end busy."""
    return max(2**14 // layout.moments_width, 4)


def trail_words(layout: Layout, is_gradient: bool) -> int:
    """The numbers that the way back needs to have kept, for each step of each task."""
    of_state = layout.moments_width * layout.needs_states(is_gradient)
    return layout.n_channels * (layout.size + 2 + of_state)
