"""The primitives of `normal` as launches of kernels/normal/."""

import functools
from typing import NamedTuple

import cupy
import numpy as np

from gpustats._core.arrays import Array
from gpustats._core.launch import WARP_SIZE, KernelFile, ceil_div, next_power_of_two, step
from gpustats._core.pieces import Piece

SCRATCH_BYTES_PER_ENTRY = 0

_SAMPLE = KernelFile("normal/sample.cu")
_SAMPLE_MIXTURE = KernelFile("normal/sample_mixture.cu")
_LOGPDF = KernelFile("normal/logpdf.cu")
_MIXTURE_LOGPDF = KernelFile("normal/mixture_logpdf.cu")

_BLOCK_SIZE = 128  # kBlockSize
_LONG_ROW = 8192  # A longer row gets a block to itself, as such rows come few at a time.
_LONG_ROW_THREADS = 512
_SMALL_CALL = 2**18  # entries. Below this a thread takes one quad, to finish sooner; else two.
_WIDEST_SWEEP = 5  # More components at a time would spill registers.


class _Plan(NamedTuple):
    blocks: int
    threads: int
    template: tuple[int, ...]  # threads per row, whether quads are packed, and a mixture's sweep


@functools.lru_cache(maxsize=256)
def _plan(n_rows: int, n_dims: int, n_components: int = 0) -> _Plan:
    if n_dims > _LONG_ROW:
        team = block = _LONG_ROW_THREADS
    else:
        dims_per_thread = 4 if n_rows * n_dims < _SMALL_CALL else 8
        team = min(next_power_of_two(ceil_div(n_dims, dims_per_thread)), WARP_SIZE)
        block = _BLOCK_SIZE
    template: tuple[int, ...] = (team, n_dims % 4 == 0)
    if n_components:  # The fewest sweeps, evenly filled.
        template += (ceil_div(n_components, ceil_div(n_components, _WIDEST_SWEEP)),)
    return _Plan(ceil_div(n_rows * team, block), block, template)


def sample(piece: Piece, mean: Array, log_var: Array, key: np.uint64) -> tuple[Array, ...]:
    n_dims, dtype = mean.shape[1], mean.dtype
    blocks, threads, template = _plan(piece.count, n_dims)
    z, log_q = cupy.ndarray((piece.count, n_dims), dtype), cupy.ndarray(piece.count, dtype)
    inputs = mean, step(mean), log_var, step(log_var)
    _SAMPLE("sample", dtype, *template)(
        blocks, threads, *inputs, z, log_q, piece.count, n_dims, piece.first, key, piece.flag
    )
    return log_q, z


def sample_mixture(
    piece: Piece, mean: Array, log_var: Array, logits: Array, key: np.uint64
) -> tuple[Array, ...]:
    (_, n_components, n_dims), dtype = mean.shape, mean.dtype
    blocks, threads, template = _plan(piece.count, n_dims, n_components)
    z, log_q = cupy.ndarray((piece.count, n_dims), dtype), cupy.ndarray(piece.count, dtype)
    component = cupy.ndarray(piece.count, np.int64)
    inputs = mean, step(mean), log_var, step(log_var), logits, step(logits)
    sizes = piece.count, n_components, n_dims
    _SAMPLE_MIXTURE("sample_mixture", dtype, *template)(
        blocks, threads, *inputs, z, log_q, component, *sizes, piece.first, key, piece.flag
    )
    return log_q, z, component


def logpdf(piece: Piece, z: Array, mean: Array, log_var: Array) -> tuple[Array, ...]:
    blocks, threads, template = _plan(piece.count, z.shape[1])
    log_density = cupy.ndarray(piece.count, z.dtype)
    inputs = z, step(z), mean, step(mean), log_var, step(log_var)
    _LOGPDF("logpdf", z.dtype, *template)(
        blocks, threads, *inputs, log_density, piece.count, z.shape[1], piece.flag
    )
    return (log_density,)


def mixture_logpdf(
    piece: Piece, z: Array, mean: Array, log_var: Array, logits: Array
) -> tuple[Array, ...]:
    blocks, threads, template = _plan(piece.count, z.shape[1], mean.shape[1])
    log_density = cupy.ndarray(piece.count, z.dtype)
    inputs = z, step(z), mean, step(mean), log_var, step(log_var), logits, step(logits)
    _MIXTURE_LOGPDF("mixture_logpdf", z.dtype, *template)(
        blocks, threads, *inputs, log_density, piece.count, *mean.shape[1:], piece.flag
    )
    return (log_density,)
