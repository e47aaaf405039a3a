"""The pairs that the functions of `gp` return."""

from typing import NamedTuple

from gpustats._runtime.arrays import Array
from gpustats._runtime.batch import pickled_on_host


@pickled_on_host
class Prediction(NamedTuple):
    mean: Array
    variance: Array


@pickled_on_host
class JointPrediction(NamedTuple):
    mean: Array
    covariance: Array


@pickled_on_host
class ValueAndGradient(NamedTuple):
    value: Array
    gradient: dict[str, Array]
