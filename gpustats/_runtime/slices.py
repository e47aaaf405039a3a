"""Cutting the rows of a batch, when they are too many for the card or for one launch.

Each member has a run of rows in some array. The runs of members that broadcast are the same.
"""

from typing import NamedTuple

import numpy as np


def spans_within(costs: np.ndarray, budget: int) -> list[slice]:
    """Consecutive members whose costs add up to no more than the budget, or else one alone."""
    ends, spans, start = costs.cumsum(), [], 0
    while start < len(costs):
        stop = int(ends.searchsorted(ends[start] - costs[start] + budget, "right"))
        spans.append(slice(start, start := max(stop, start + 1)))
    return spans or [slice(0, 0)]


class Segment(NamedTuple):
    """Some members' rows, from each one's row `start` on."""

    members: np.ndarray
    start: int
    counts: np.ndarray
    last: np.ndarray  # whether each member ends here

    def among(self, firsts: np.ndarray) -> slice | np.ndarray:
        """An index of its rows, in an array where all the members' runs start at `firsts`."""
        return index_of(firsts[self.members] + self.start, self.counts)


def segments(
    counts: np.ndarray, most_rows: int, longest: int = 2**62, overhead: int | np.ndarray = 1
) -> list[Segment]:
    """Cuts the members' rows into segments of at most `most_rows`.

    A member counts as `overhead` rows more, and has at most `longest` in one segment. The members
    that do not end in a segment are those of the next.
    """
    longest, found = max(min(longest, most_rows), 1), []
    for span in spans_within(counts.clip(max=longest) + overhead, most_rows):
        members, start = np.arange(span.start, span.stop), 0
        while len(members):
            left = counts[members] - start
            found.append(Segment(members, start, left.clip(max=longest), left <= longest))
            members, start = members[left > longest], start + longest
    return found


def row_numbers(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The runs firsts[i], ..., firsts[i] + counts[i] - 1, one after another."""
    return np.arange(counts.sum()) + (firsts - (counts.cumsum() - counts)).repeat(counts)


def index_of(firsts: np.ndarray, counts: np.ndarray) -> slice | np.ndarray:
    """`row_numbers`, as a slice if they are one."""
    if len(firsts) and (firsts[:-1] + counts[:-1] == firsts[1:]).all():
        return slice(int(firsts[0]), int(firsts[-1] + counts[-1]))
    return row_numbers(firsts, counts)


def covering(firsts: np.ndarray, counts: np.ndarray) -> tuple[slice | np.ndarray, np.ndarray]:
    """An index of rows that hold those runs and are no more than they, and where among them each
    run starts."""
    if len(firsts) and (stop := (firsts + counts).max()) - (start := firsts.min()) <= counts.sum():
        return slice(int(start), int(stop)), firsts - start
    return row_numbers(firsts, counts), counts.cumsum() - counts
