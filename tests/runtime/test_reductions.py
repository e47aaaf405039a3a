import numpy as np
import pytest

from gpustats._runtime.reductions import across


@pytest.mark.parametrize("operation", [np.add, np.fmax, np.logical_or])
@pytest.mark.parametrize("shape", [(3, 2), (900, 1), (100, 3, 7), (100, 8)])
def test_every_shape_has_numpys_bits(rng, operation, shape):
    values = np.where(rng.random(shape) < 0.05, np.nan, rng.normal(size=shape))
    values = values > 1 if operation is np.logical_or else values
    for keepdims in (False, True):
        expected = operation.reduce(values, axis=-1, keepdims=keepdims)
        np.testing.assert_array_equal(across(operation, values, keepdims), expected, strict=True)
