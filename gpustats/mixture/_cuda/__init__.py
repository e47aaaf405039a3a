"""The primitives of `mixture` as launches of kernels/mixture/."""

from gpustats.mixture._cuda.drawing import race, sample, sketch
from gpustats.mixture._cuda.iteration import advance, fastest, prepare, run_bytes, unpack, update
from gpustats.mixture._cuda.survey import survey_columns, survey_rows
from gpustats.mixture._cuda.windows import accumulate, score, worst_rows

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
