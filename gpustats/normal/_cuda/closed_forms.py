"""Entropy and KL divergence."""

import math

import cupy

from gpustats._runtime import memory
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.launch import KernelFile, step, with_step
from gpustats.normal._cuda import plans
from gpustats.normal._records import Tile

_ENTROPY = KernelFile("normal/entropy.cu")
_DIVERGENCE = KernelFile("normal/divergence.cu")
_CORRELATED = KernelFile("normal/correlated_divergence.cu")


def entropy(tile: Tile, **scale: Array) -> dict[str, Array]:
    (values,) = scale.values()
    return {"value": _entropy(tile, None, values, cupy.ndarray(tile.n_rows, tile.dtype))}


def entropy_backward(tile: Tile, grad: Array, **scale: Array) -> dict[str, Array]:
    ((name, values),) = scale.items()
    return {name: _entropy(tile, grad, values, cupy.ndarray(values.shape, tile.dtype))}


def _entropy(tile: Tile, grad: Array | None, scale: Array, result: Array) -> Array:
    plan, (_, n_dims, full) = plans.plan(tile, plans.factor_thread_group(tile.sizes)), tile.sizes
    _ENTROPY("entropy", tile.dtype, plan.thread_group)(
        *(plan.blocks, plan.threads, *with_step(grad), scale, int(full), result),
        *(plan.items, n_dims, tile.flag),
    )
    return result


def divergence(tile: Tile, **arrays: Array) -> dict[str, Array]:
    return divergence_backward(tile, None, **arrays)


def divergence_backward(tile: Tile, grad: Array | None, **arrays: Array) -> dict[str, Array]:
    """Without `grad`, the divergence itself."""
    _, n_dims, full = tile.sizes
    scale, prior_scale = (
        f"{prefix}cholesky" if f"{prefix}cholesky" in arrays else f"{prefix}log_var"
        for prefix in ("", "prior_")
    )
    names = "mean", scale, "prior_mean", prior_scale
    zeros = cupy.zeros((1, n_dims), tile.dtype) if len(arrays) < len(names) else None
    inputs: list[Array | int] = [*with_step(grad)]
    for name in names:
        array = arrays.get(name, zeros)
        inputs += array, step(array)
        if full and name in (scale, prior_scale):
            inputs.append(int(name.endswith("cholesky")))

    if full:
        plan = _plan_columns(tile, arrays.get(prior_scale) if grad is not None else None)
    else:
        plan = plans.plan(tile, plans.row_thread_group(tile))
    if grad is None:
        results = {"value": cupy.ndarray(plan.n_thread_groups, FLOAT64 if full else tile.dtype)}
    else:
        results = {
            name: cupy.ndarray(
                (plan.n_thread_groups if name == prior_scale else tile.n_rows, *array.shape[1:]),
                tile.dtype,
            )
            for name, array in arrays.items()
        }
    grid, arguments = (plan.blocks, plan.threads), (*inputs, *map(results.get, ("value", *names)))
    if full:
        workspace, shared_bytes = plans.factor_workspace(tile.sizes, plan)
        _CORRELATED("correlated_divergence", tile.dtype, plan.thread_group)(
            *grid, *arguments, *workspace, plan.items, n_dims, tile.flag, shared_bytes=shared_bytes
        )
    else:
        _DIVERGENCE("divergence", *plans.row_template(tile, plan)[:3], grad is not None)(
            *grid, *arguments, plan.items, n_dims, tile.flag
        )
    return results


def _plan_columns(tile: Tile, summed: Array | None) -> plans.LaunchPlan:
    """Deals out a row's D + 1 columns like draws. Each thread group sums `summed` itself."""
    columns = tile._replace(n_draws=tile.sizes.n_dims + 1)
    part_bytes = 0 if summed is None else 8 * tile.n_rows * math.prod(summed.shape[1:])
    most_parts = memory.how_many(columns.n_draws, part_bytes)
    return plans.plan(
        columns, plans.factor_thread_group(tile.sizes), sums=True, most_parts=most_parts
    )
