"""The one table of tolerances. An error is measured against a scale, and NaN never passes."""

import numpy as np

TOLERANCE = {np.float32: 1e-4, np.float64: 1e-9}


def assert_close(found, expected, dtype=np.float64, scale=None):
    """The scale is the largest expected entry unless given. Infinities must match exactly."""
    found, expected = np.asarray(found), np.asarray(expected, dtype=float)
    assert found.shape == expected.shape
    finite = np.isfinite(expected)
    assert (found[~finite] == expected[~finite]).all()
    if scale is None:
        scale = abs(expected[finite]).max(initial=0)
    allowed = TOLERANCE[dtype] * np.broadcast_to(scale, expected.shape)[finite]
    error = abs(found[finite] - expected[finite])
    assert (error <= allowed).all(), f"error {error.max():.3g}, allowed {allowed.min():.3g}"


def assert_log_close(found, expected, dtype=np.float64, rows=1):
    """For a log density, or the total of `rows` of them."""
    assert_close(found, expected, dtype, np.maximum(rows, np.abs(expected)))
