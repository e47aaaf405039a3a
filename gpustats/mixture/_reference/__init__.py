"""The primitives of `mixture` in NumPy."""

from gpustats.mixture._reference.drawing import race, sample, sketch
from gpustats.mixture._reference.expectation import (
    accumulate,
    fastest,
    prepare,
    run_bytes,
    score,
    worst_rows,
)
from gpustats.mixture._reference.maximisation import advance, unpack, update
from gpustats.mixture._reference.rows import survey_columns, survey_rows

__all__ = [
    "accumulate",
    "advance",
    "fastest",
    "prepare",
    "race",
    "run_bytes",
    "sample",
    "score",
    "sketch",
    "survey_columns",
    "survey_rows",
    "unpack",
    "update",
    "worst_rows",
]
