"""A stand-in for CuPy that runs the package's own .cu files on the CPU.

It proves the kernels' logic. Speed, and most races, show only on a GPU.
"""

import contextlib
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.linalg

from tests.emulator import arrays, kernels, streams


def _cholesky(matrices):
    """Like cuSOLVER, this marks a matrix that it cannot factor with NaN, and raises nothing."""
    factors = np.empty_like(matrices)
    potrf = scipy.linalg.get_lapack_funcs("potrf", (matrices,))
    for index in np.ndindex(matrices.shape[:-2]):
        factors[index], failed_at = potrf(matrices[index], lower=True)
        if failed_at:
            factors[index][failed_at - 1 :, failed_at - 1] = np.nan
    return factors


def _eigh(matrices):
    """As CuPy's for a batch, whose vectors are a transposed view."""
    values = arrays.on_device(lambda own: np.linalg.eigh(own)[0])(matrices)
    vectors = arrays.on_device(lambda own: np.linalg.eigh(own)[1].mT.copy())(matrices)
    return values, vectors.swapaxes(-1, -2)


def _solve_triangular(a, b, trans="N", lower=False, overwrite_b=False):
    """As CuPy's, whose solutions are in Fortran order."""
    assert a.shape[:-2] == b.shape[:-2] and a.dtype == b.dtype
    solved = np.empty_like(b.swapaxes(-1, -2), order="C").swapaxes(-1, -2)
    trsm = scipy.linalg.get_blas_funcs("trsm", (a,))
    for index in np.ndindex(a.shape[:-2]):
        solved[index] = trsm(1, a[index], b[index], lower=lower, trans_a=trans == "T")
    return solved


class _Device(contextlib.nullcontext):
    attributes = kernels.ATTRIBUTES


def _module(name, **members):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(members)
    return module


def install():
    """Put the stand-in in CuPy's place. Call it before gpustats is imported."""
    cuda = SimpleNamespace(
        Device=_Device,
        Event=streams.Event,
        Stream=streams.Stream,
        alloc=arrays.Reserved,
        alloc_pinned_memory=streams.alloc_pinned_memory,
        get_current_stream=streams.get_current_stream,
        memory=SimpleNamespace(OutOfMemoryError=arrays.OutOfMemoryError),
        runtime=SimpleNamespace(
            getDevice=lambda: 0,
            setDevice=lambda index: None,
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda index: kernels.PROPERTIES,
            memGetInfo=lambda: (2**33, 2**33),
            **streams.RUNTIME,
        ),
    )
    _module(
        "cupy",
        __version__="14.2.0+emulated",
        RawModule=kernels.RawModule,
        ndarray=arrays.ndarray,
        empty=arrays.ndarray,
        asarray=arrays.asarray,
        cuda=cuda,
        get_default_memory_pool=lambda: arrays.pool,
        linalg=SimpleNamespace(cholesky=arrays.on_device(_cholesky), eigh=_eigh),
        **arrays.FUNCTIONS,
    )
    linalg = _module("cupyx.scipy.linalg", solve_triangular=arrays.on_device(_solve_triangular))
    _module(
        "cupyx",
        errstate=lambda **_: contextlib.nullcontext(),
        scipy=_module("cupyx.scipy", linalg=linalg),
    )
