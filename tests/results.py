"""Comparing whatever two calls returned."""

import dataclasses

import numpy as np

from gpustats import gp, infer
from gpustats._runtime.arrays import to_host
from tests.accuracy import assert_close

# An error in a logarithm is a relative error in what it stands for, so its scale is at least 1.
_LOGARITHMS = ("log_likelihood", "log_marginal_likelihood", "log_weights", "log_q", "elbo")


def arrays_in(value, name="result"):
    """Every array and number in a result, and the class of every record, by its path."""
    if isinstance(value, type):
        return {name: value.__name__}
    if dataclasses.is_dataclass(value):
        public = [f.name for f in dataclasses.fields(value) if not f.name.startswith("_")]
        fields = {"class": type(value).__name__} | {f: getattr(value, f) for f in public}
        fields |= value.parameters if isinstance(value, infer.Model) else {}
        value = fields | (_what_it_knows(value) if isinstance(value, gp.Posterior) else {})
    elif isinstance(value, (tuple, list)):
        value = dict(enumerate(value))
    if hasattr(value, "items"):
        parts = (arrays_in(part, f"{name}.{key}") for key, part in value.items())
        return {path: array for part in parts for path, array in part.items()}
    if value is None or callable(value):
        return {}
    if isinstance(value, set | frozenset):
        value = sorted(value)
    return {name: value if isinstance(value, str) else to_host(value)}


def _what_it_knows(posterior):
    """Its data and its factors are private, but each of them shows in these."""
    return {
        "log_marginal_likelihood": posterior.log_marginal_likelihood,
        "leave_one_out": posterior.leave_one_out(include_noise=not posterior._settings.likelihood),
        "x": posterior._data.x.astype(float),
    }


def assert_same(found, expected, dtype=np.float64):
    """To rounding, relative to the largest entry of each array. NaN must match NaN."""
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
        scale = abs(theirs[np.isfinite(theirs)]).max(initial=name.endswith(_LOGARITHMS))
        try:
            assert_close(ours[held], theirs[held], dtype, scale)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
