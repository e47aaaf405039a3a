"""Fused CUDA kernels for statistics, under a NumPy-like API.

The families are `normal`, `mixture`, `hmm`, `gp`, `smc`, `kalman` and `infer`, and models are built
from `distributions`. Leading axes are batch axes and broadcast. Data on a GPU gives CuPy results;
anything else gives NumPy. A model fitted to a data frame finds its columns by name.

These are the common options, which mean the same in every function that takes them.

Parameters
----------
by, by_new : keys, or several columns of them
    The member that each row, or each new point, belongs to. Rows may come in any order, and those
    of a member keep theirs. Members are in order of their sorted keys, and results for each row are
    in the rows' order. A model that has `keys` gives each row the member with its key.
rng : None, int or numpy.random.Generator
    A seed repeats its draws; a Generator advances.
progress : bool
    Whether a fit shows a progress bar once it has run for two seconds.
dtype : float32, float64 or None
    By default, float32 and float16 data is computed in float32 and all else in float64.
device : "cuda", "cpu" or None
    By default, what the variable GPUSTATS_DEVICE says, or else the GPU if one is usable.
check : bool
    False skips the checks of the data's values, and on a GPU the wait for them. It never
    changes the answer to valid input.
"""

from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._runtime.detection import default_device
from gpustats._runtime.errors import (
    ConvergenceWarning,
    DeviceWarning,
    Interrupted,
    NumericalError,
    NumericalWarning,
)
from gpustats._runtime.ragged import pack, unpack
from gpustats._version import __version__ as __version__
from gpustats.saving import load, save

__all__ = [
    "ConvergenceWarning",
    "DeviceWarning",
    "Interrupted",
    "NumericalError",
    "NumericalWarning",
    "default_device",
    "distributions",
    "gp",
    "hmm",
    "infer",
    "kalman",
    "load",
    "mixture",
    "normal",
    "pack",
    "save",
    "smc",
    "unpack",
]
