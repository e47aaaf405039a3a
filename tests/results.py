"""Comparing whatever two calls returned."""

import dataclasses

import numpy as np

from gpustats import gp
from gpustats._core.arrays import to_host
from tests.accuracy import assert_close


def arrays_in(value, name="result"):
    """Every array and number in a result, by its path."""
    if isinstance(value, gp.Posterior):
        value = {"evidence": value.log_marginal_likelihood}
    elif dataclasses.is_dataclass(value):
        public = (f.name for f in dataclasses.fields(value) if not f.name.startswith("_"))
        value = {field: getattr(value, field) for field in public}
    elif isinstance(value, (tuple, list)):
        value = dict(enumerate(value))
    if hasattr(value, "items"):
        parts = (arrays_in(part, f"{name}.{key}") for key, part in value.items())
        return {path: array for part in parts for path, array in part.items()}
    if value is None or callable(value) or isinstance(value, set | frozenset):
        return {}
    return {name: value if isinstance(value, str) else to_host(value)}


def assert_same(found, expected, dtype=np.float64):
    """To rounding, relative to each array's largest entry or to 1. NaN must match NaN."""
    found, expected = arrays_in(found), arrays_in(expected)
    assert found.keys() == expected.keys() and expected
    for name in expected:
        ours, theirs = np.asarray(found[name]), np.asarray(expected[name])
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs, name)
            continue
        held = ~np.isnan(theirs)
        np.testing.assert_array_equal(~np.isnan(ours), held, name)
        scale = abs(theirs[np.isfinite(theirs)]).max(initial=1)
        try:
            assert_close(ours[held], theirs[held], dtype, scale)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
