"""Saying what went wrong in a fit."""

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.errors import warn
from gpustats.hmm._update import Marks


def report_failures(failed: np.ndarray, unusable: np.ndarray | np.bool = np.False_) -> None:
    what = "observations has fewer rows than states, or a channel that is missing throughout,"
    checks.report_failures(
        checks.besides_unusable(failed, unusable, what),
        "EM failed",
        "The model cannot produce one of its sequences, or a covariance became singular: start "
        "from a model without those zeros, or raise variance_floor.",
    )


def report_marks(marks: Marks) -> None:
    """One warning, with the details of the first member that has any."""
    if not any(map(np.count_nonzero, marks)):
        return
    problems = (
        "are visited by no row, or only by last rows, and keep their parameters",
        "have a variance on the floor: they have collapsed onto a few or repeated values, or are "
        "narrower than a variance_floor that was passed",
    )
    members = np.asarray((marks.unvisited | marks.collapsed).any(axis=-1))
    first = checks.first_index(members)
    details = "; ".join(
        f"states {np.flatnonzero(marked[first]).tolist()} {problem}"
        for marked, problem in zip(marks, problems, strict=True)
        if marked[first].any()
    )
    warn(
        f"The model is degenerate{checks.for_members(members)}."
        f"{' In the first,' if members.sum() > 1 else ' Its'} {details}. Try fewer states."
    )
