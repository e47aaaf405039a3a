"""Reading a group's rows a window at a time, and surveying them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpustats._runtime import pieces
from gpustats.mixture._records import Group, Rows, Survey


class Window(NamedTuple):
    """The same run of rows of each member. Past its end, a member repeats its last row."""

    numbers: np.ndarray  # (W,), counted within the member
    x: np.ndarray  # (B, W, D), not to be changed
    weights: np.ndarray  # (B, W), in the member's unit, and 0 past its end
    entries: np.ndarray  # (B, W)
    exists: np.ndarray  # (B, W)


def read(rows: Rows, members: np.ndarray, span: slice) -> Window:
    numbers, n_rows = np.arange(span.start, span.stop), members["n_rows"][:, None]
    own, exists = np.minimum(numbers, n_rows - 1), numbers < n_rows
    entries = members["first_entry"][:, None] + own
    if len(members) == 1:
        x = rows.x[None, members["first_row"][0] :][:, span]
    else:
        x = rows.x.take(members["first_row"][:, None] + own, axis=0)
    weights = (
        1.0 if rows.weights is None else rows.weights[entries] / members["weight_unit"][:, None]
    )
    return Window(numbers + rows.first_number, x, np.where(exists, weights, 0), entries, exists)


def windows(rows: Rows, group: Group, row_bytes: int, least: int = 1) -> Iterator[Window]:
    """Windows of at least `least` rows, and else small enough to stay in the cache."""
    width = max(pieces.CPU_PIECE_BYTES // (len(group.members) * row_bytes), least)
    for span in pieces.spans(group.longest, width) if group.longest else ():
        yield read(rows, group.members, span)


def survey_rows(rows: Rows, group: Group) -> np.ndarray:
    """(B, fields of Survey). The members' weight units must still be 1."""
    found = np.zeros((len(group.members), len(Survey._fields)))
    total, counted, heaviest, most_missing, bad = found.T
    for _, x, weights, _, exists in windows(rows, group, 32 * rows.x.shape[1] + 64):
        total += weights.sum(axis=1)
        counted += (weights > 0).sum(axis=1)
        np.fmax(heaviest, np.fmax.reduce(weights, axis=1), out=heaviest)
        odd = ~(weights >= 0) | np.isinf(weights)
        if not np.isfinite(x).all():
            np.maximum(
                most_missing, (np.isnan(x).sum(axis=2) * exists).max(axis=1), out=most_missing
            )
            odd |= np.isinf(x).any(axis=2) & exists
        bad += odd.sum(axis=1)
    return found


def survey_columns(rows: Rows, group: Group, centres: np.ndarray) -> np.ndarray:
    """(B, 3, D): the weighted sums of 1, d and d^2 over observed entries, with d = x - centre."""
    sums = np.zeros((len(group.members), 3, rows.x.shape[1]))
    for window in windows(rows, group, 64 * rows.x.shape[1] + 64):
        away, weights = window.x - centres[:, None], window.weights[:, None]
        counts = ~np.isnan(away) & (window.weights > 0)[..., None]
        away[~counts] = 0
        sums += np.concatenate(
            [weights @ counts.astype(float), weights @ away, weights @ away**2], axis=1
        )
    return sums
