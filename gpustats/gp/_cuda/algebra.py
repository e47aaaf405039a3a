"""Linear algebra on a group's matrices, (tasks, rows, size). The inputs may be used up.

Where the card has fast float64 tensor cores, our kernels substitute and multiply, and factor
batches and most of a large matrix. cuSOLVER and cuBLAS do the rest.
"""

import cupy
import cupyx
import numpy as np

from gpustats._runtime import memory
from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import KernelFile, ceil_div, round_up, wait
from gpustats._runtime.records import by_value
from gpustats.gp._records import EXTENT, MOST_PRODUCTS

_FACTOR = KernelFile("gp/factor.cu")
_SUBSTITUTE = KernelFile("gp/substitute.cu")
_PRODUCTS = KernelFile("gp/products.cu")
_NORMALS = KernelFile("gp/normals.cu")

PANEL = 512  # The most entries that one launch substitutes.
_TILE = 128  # kRows and kTile
_STAGES_BYTES = 2 * 2 * _TILE * 128
# Up to this many matrices, or from this size, cuSOLVER's batched routine is the slower.
_FEW, _LARGE = 4, 4096
# Over a panel, a block each is as fast as cuSOLVER once there is a matrix for so many of the rows.
_ROWS_PER_MATRIX = 64
_LEAF = 4096  # A large matrix is halved until cuSOLVER's share is no larger.


def prepare(dtype: np.dtype, count: int, size: int, in_steps: bool, inverts: bool) -> None:
    if in_steps and _takes_a_block_each(count, size):
        _FACTOR("factor_in_steps", dtype)
    if current_card().fast_float64:
        _SUBSTITUTE("substitute", dtype)
        if inverts or size > PANEL:
            _PRODUCTS("products", dtype)


def _takes_a_block_each(count: int, size: int) -> bool:
    suits = count > 1 and (size <= PANEL or size <= min(count * _ROWS_PER_MATRIX, _LARGE - 1))
    return suits and current_card().fast_float64


def factor(matrices: Array, in_steps: bool = False) -> Array:
    count, size, _ = matrices.shape
    if in_steps and _takes_a_block_each(count, size):
        _FACTOR("factor_in_steps", matrices.dtype)(count, _TILE, matrices, size)
        return matrices
    if in_steps and size >= 2 * _LEAF and current_card().fast_float64:
        for i in range(count):
            _factor_by_halves(matrices[i : i + 1], range(size))
        return matrices
    memory.make_way()
    # A member that fails must not fail the batch, whatever the caller's errstate.
    with cupyx.errstate(linalg="ignore"):
        if count == 1:
            return cupy.linalg.cholesky(matrices[0])[None]
        if size < _LARGE and (count > _FEW or size <= PANEL):
            return cupy.linalg.cholesky(matrices)
        for i in range(count):
            matrices[i] = cupy.linalg.cholesky(matrices[i])
        return matrices


def _factor_by_halves(matrix: Array, entries: range) -> None:
    """One matrix's square of those entries, in place. What is zero above it stays so."""
    if len(entries) <= _LEAF:
        own = slice(entries.start, entries.stop)
        matrix[:, own, own] = factor(matrix[:, own, own])
        return
    half = round_up(len(entries) // 2, PANEL)
    left, right = entries[:half], entries[half:]
    _factor_by_halves(matrix, left)
    below = matrix[:, right.start : right.stop]
    _substitute(matrix, below, left, triangular=False)
    _multiply(below, matrix, below, len(right), right, left, subtracts=True, symmetric=True)
    _factor_by_halves(matrix, right)


def whiten(factors: Array, rows: Array, triangular: bool = False) -> Array:
    count, all_rows, size = rows.shape
    lone_vector = count == all_rows == 1 and size > 4 * PANEL
    if lone_vector or not current_card().fast_float64:
        return _solve_with_cublas(factors, rows, transposed=False)
    _substitute(factors, rows, range(size), triangular)
    return rows


def _substitute(factors: Array, rows: Array, entries: range, triangular: bool) -> None:
    """By halves, which puts most of the work into a few long products."""
    count, all_rows, size = rows.shape
    if len(entries) > PANEL:
        half = round_up(len(entries) // 2, PANEL)
        left, right = entries[:half], entries[half:]
        _substitute(factors, rows, left, triangular)
        n_rows = left.stop if triangular else all_rows
        _multiply(rows, factors, rows, n_rows, right, left, subtracts=True, triangular=triangular)
        _substitute(factors, rows, right, triangular)
        return
    n_rows = entries.stop if triangular else all_rows
    blocks = ceil_div(n_rows, _TILE)
    sizes = size, all_rows, n_rows, entries.start, entries.stop, int(triangular), blocks
    _SUBSTITUTE("substitute", rows.dtype)(count * blocks, _TILE, factors, rows, *sizes)


def unwhiten(factors: Array, rows: Array) -> Array:
    return _solve_with_cublas(factors, rows.copy(), transposed=True)


def _solve_with_cublas(factors: Array, rows: Array, transposed: bool) -> Array:
    """These layouts make CuPy copy nothing."""
    from cupyx.scipy.linalg import solve_triangular  # Slow to import, and few calls need it.

    memory.make_way()
    if len(factors) == 1:
        trans = "N" if transposed else "T"
        solved = solve_triangular(factors[0].T, rows[0].T, trans=trans, overwrite_b=True)[None]
    else:
        trans = "T" if transposed else "N"
        solved = solve_triangular(factors, rows.swapaxes(1, 2), trans, lower=True, overwrite_b=True)
    return cupy.ascontiguousarray(solved.swapaxes(1, 2))


def invert(factors: Array) -> Array:
    count, size, _ = factors.shape
    identities = cupy.zeros(factors.shape, factors.dtype)
    identities.reshape(count, -1)[:, :: size + 1] = 1
    upper = whiten(factors, identities, triangular=True)
    return products(upper, upper, triangular=True)


def products(a: Array, b: Array, triangular: bool = False) -> Array:
    """`b` must have an even number of rows."""
    if not current_card().fast_float64:
        memory.make_way()
        return cupy.matmul(a, b.swapaxes(1, 2))
    out = cupy.ndarray((*a.shape[:2], b.shape[1]), a.dtype)
    _multiply(
        a,
        b,
        out,
        a.shape[1],
        range(b.shape[1]),
        range(a.shape[2]),
        subtracts=False,
        triangular=triangular,
        symmetric=triangular and a is b,
    )
    return out


def _multiply(
    a: Array,
    b: Array,
    out: Array,
    n_rows: int,
    columns: range,
    terms: range,
    subtracts: bool,
    triangular: bool = False,
    symmetric: bool = False,
) -> None:
    blocks = ceil_div(n_rows, _TILE) * ceil_div(len(columns), _TILE)
    sizes = a.shape[1], *b.shape[1:], n_rows, columns.start, columns.stop, terms.start, terms.stop
    extent = by_value(EXTENT, *sizes, subtracts, triangular, symmetric)
    _PRODUCTS("products", a.dtype)(
        len(a) * blocks, 256, a, b, out, extent, blocks, shared_bytes=_STAGES_BYTES
    )
    if len(a) * n_rows * len(columns) * len(terms) > current_card().scaled(MOST_PRODUCTS, a.dtype):
        wait()


def normals(functions: Array, samples: slice, size: int, dtype: np.dtype, key: np.uint64) -> Array:
    out = cupy.ndarray((len(functions), samples.stop - samples.start, size), dtype)
    _NORMALS("draw_normals", dtype)(
        ceil_div(out.size // 4, 256), 256, functions, out, *out.shape, samples.start, key
    )
    return out
