"""The primitives of `mixture` in NumPy."""

from gpustats.mixture._reference.drawing import sample, seed, sketch
from gpustats.mixture._reference.expectation import fastest, run_bytes, score
from gpustats.mixture._reference.maximisation import advance
from gpustats.mixture._reference.rows import survey_columns, survey_rows

__all__ = [
    "advance",
    "fastest",
    "run_bytes",
    "sample",
    "score",
    "seed",
    "sketch",
    "survey_columns",
    "survey_rows",
]
