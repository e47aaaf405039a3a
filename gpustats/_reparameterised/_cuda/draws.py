"""Draws and log densities."""

import functools

import cupy
import numpy as np

from gpustats._reparameterised._cuda import plans
from gpustats._reparameterised.records import DrawPiece, Noise
from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import KernelFile, step, with_step

_SAMPLE = KernelFile("normal/sample.cu")
_SAMPLE_MIXTURE = KernelFile("normal/sample_mixture.cu")
_LOGPDF = KernelFile("normal/logpdf.cu")
_MIXTURE_LOGPDF = KernelFile("normal/mixture_logpdf.cu")
_CORRELATED = KernelFile("normal/correlated.cu")


@functools.lru_cache(maxsize=256)
def _plan_draws(
    piece: DrawPiece, antithetic: bool, stratified: bool
) -> tuple[plans.LaunchPlan, tuple[object, ...], int]:
    """For diagonal Gaussians: the plan, the template's arguments, and a mixture's last one."""
    noise = Noise(np.uint64(0), None, antithetic, stratified)
    plan = plans.plan(piece, plans.row_thread_group(piece), noise)
    return plan, plans.row_template(piece, plan), plans.sweep_width(piece.sizes.n_components)


def sample(
    piece: DrawPiece,
    noise: Noise,
    mean: Array,
    log_var: Array | None = None,
    cholesky: Array | None = None,
    logits: Array | None = None,
) -> dict[str, Array]:
    (n_components, n_dims, _), count = piece.sizes, piece.n_draws * piece.n_rows
    z, log_q = cupy.ndarray((count, n_dims), piece.dtype), cupy.ndarray(count, piece.dtype)
    results = {"z": z, "log_q": log_q}
    if noise.stratified:
        results["weights"] = cupy.ndarray(count, piece.dtype)
    elif logits is not None:
        results["component"] = cupy.ndarray(count, np.int64)
    outputs = log_q, results.get("component"), results.get("weights")
    if cholesky is not None:
        _correlated(piece, noise, (z, 1), mean, cholesky, logits, outputs)
        return results

    plan, template, width = _plan_draws(piece, noise.antithetic, noise.stratified)
    grid = plan.blocks, plan.threads
    inputs, rest = (mean, step(mean), log_var, step(log_var)), (n_dims, noise.key, piece.flag)
    if logits is None:
        _SAMPLE("sample", *template)(*grid, *inputs, z, log_q, plan.items, *rest)
    else:
        _SAMPLE_MIXTURE("sample_mixture", *template, width)(
            *grid, *inputs, logits, step(logits), z, *outputs, plan.items, n_components, *rest
        )
    return results


def logpdf(
    piece: DrawPiece,
    z: Array,
    mean: Array,
    log_var: Array | None = None,
    cholesky: Array | None = None,
    logits: Array | None = None,
) -> dict[str, Array]:
    n_components, n_dims, _ = piece.sizes
    log_q = cupy.ndarray(piece.n_draws * piece.n_rows, piece.dtype)
    if cholesky is not None:
        _correlated(piece, None, (z, step(z)), mean, cholesky, logits, (log_q, None, None))
        return {"log_q": log_q}

    plan = plans.plan(piece, plans.row_thread_group(piece))
    grid, template = (plan.blocks, plan.threads), plans.row_template(piece, plan)
    inputs = z, step(z), mean, step(mean), log_var, step(log_var)
    if logits is None:
        _LOGPDF("logpdf", *template)(*grid, *inputs, log_q, plan.items, n_dims, piece.flag)
    else:
        _MIXTURE_LOGPDF("mixture_logpdf", *template, plans.sweep_width(n_components))(
            *grid,
            *inputs,
            logits,
            step(logits),
            log_q,
            plan.items,
            n_components,
            n_dims,
            piece.flag,
        )
    return {"log_q": log_q}


def _correlated(
    piece: DrawPiece,
    noise: Noise | None,
    points: tuple[Array, int],
    mean: Array,
    cholesky: Array,
    logits: Array | None,
    outputs: tuple[Array | None, ...],
) -> None:
    plan = plans.plan(piece, plans.factor_thread_group(piece.sizes), noise)
    workspace, shared_bytes = plans.factor_workspace(piece.sizes, plan)
    _CORRELATED("correlated", piece.dtype, plan.thread_group, noise is not None)(
        *(plan.blocks, plan.threads, *points),
        *(mean, step(mean), cholesky, step(cholesky), *with_step(logits), *outputs, *workspace),
        *(plan.items, *piece.sizes[:2], noise.key if noise else np.uint64(0), piece.flag),
        shared_bytes=shared_bytes,
    )
