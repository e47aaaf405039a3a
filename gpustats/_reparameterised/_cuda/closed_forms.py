"""Entropy and KL divergence."""

import math

import cupy

from gpustats._reparameterised._cuda import plans
from gpustats._reparameterised.records import DrawPiece
from gpustats._runtime import memory
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.launch import KernelFile, step, with_step

_ENTROPY = KernelFile("normal/entropy.cu")
_DIVERGENCE = KernelFile("normal/divergence.cu")
_CORRELATED = KernelFile("normal/correlated_divergence.cu")


def entropy(piece: DrawPiece, **scale: Array) -> dict[str, Array]:
    (values,) = scale.values()
    return {"value": _entropy(piece, None, values, cupy.ndarray(piece.n_rows, piece.dtype))}


def entropy_backward(piece: DrawPiece, grad: Array, **scale: Array) -> dict[str, Array]:
    ((name, values),) = scale.items()
    return {name: _entropy(piece, grad, values, cupy.ndarray(values.shape, piece.dtype))}


def _entropy(piece: DrawPiece, grad: Array | None, scale: Array, result: Array) -> Array:
    plan, (_, n_dims, full) = plans.plan(piece, plans.factor_thread_group(piece.sizes)), piece.sizes
    _ENTROPY("entropy", piece.dtype, plan.thread_group)(
        *(plan.blocks, plan.threads, *with_step(grad), scale, int(full), result),
        *(plan.items, n_dims, piece.flag),
    )
    return result


def divergence(piece: DrawPiece, **arrays: Array) -> dict[str, Array]:
    return divergence_backward(piece, None, **arrays)


def divergence_backward(piece: DrawPiece, grad: Array | None, **arrays: Array) -> dict[str, Array]:
    """Without `grad`, the divergence itself."""
    _, n_dims, full = piece.sizes
    scale, prior_scale = (
        f"{prefix}cholesky" if f"{prefix}cholesky" in arrays else f"{prefix}log_var"
        for prefix in ("", "prior_")
    )
    names = "mean", scale, "prior_mean", prior_scale
    zeros = cupy.zeros((1, n_dims), piece.dtype) if len(arrays) < len(names) else None
    inputs: list[Array | int] = [*with_step(grad)]
    for name in names:
        array = arrays.get(name, zeros)
        inputs += array, step(array)
        if full and name in (scale, prior_scale):
            inputs.append(int(name.endswith("cholesky")))

    if full:
        plan = _plan_columns(piece, arrays.get(prior_scale) if grad is not None else None)
    else:
        plan = plans.plan(piece, plans.row_thread_group(piece))
    if grad is None:
        results = {"value": cupy.ndarray(plan.n_thread_groups, FLOAT64 if full else piece.dtype)}
    else:
        results = {
            name: cupy.ndarray(
                (plan.n_thread_groups if name == prior_scale else piece.n_rows, *array.shape[1:]),
                piece.dtype,
            )
            for name, array in arrays.items()
        }
    grid, arguments = (plan.blocks, plan.threads), (*inputs, *map(results.get, ("value", *names)))
    if full:
        workspace, shared_bytes = plans.factor_workspace(piece.sizes, plan)
        _CORRELATED("correlated_divergence", piece.dtype, plan.thread_group)(
            *grid, *arguments, *workspace, plan.items, n_dims, piece.flag, shared_bytes=shared_bytes
        )
    else:
        _DIVERGENCE("divergence", *plans.row_template(piece, plan)[:3], grad is not None)(
            *grid, *arguments, plan.items, n_dims, piece.flag
        )
    return results


def _plan_columns(piece: DrawPiece, summed: Array | None) -> plans.LaunchPlan:
    """Deals out a row's D + 1 columns like draws. Each thread group sums `summed` itself."""
    columns = piece._replace(n_draws=piece.sizes.n_dims + 1)
    part_bytes = 0 if summed is None else 8 * piece.n_rows * math.prod(summed.shape[1:])
    most_parts = memory.how_many(columns.n_draws, part_bytes)
    return plans.plan(
        columns, plans.factor_thread_group(piece.sizes), sums=True, most_parts=most_parts
    )
