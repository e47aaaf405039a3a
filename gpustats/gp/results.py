"""The pairs that the functions of `gp` return."""

from typing import NamedTuple

from gpustats._core.arrays import Array


class Prediction(NamedTuple):
    mean: Array
    variance: Array


class JointPrediction(NamedTuple):
    mean: Array
    covariance: Array


class ValueAndGradient(NamedTuple):
    value: Array
    gradient: dict[str, Array]
