"""The backward passes of draws and log densities."""

import cupy
import numpy as np

from gpustats._reparameterised._cuda import plans
from gpustats._reparameterised.records import DrawPiece, Noise
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import KernelFile, round_up, step, with_step

_SAMPLE = KernelFile("normal/sample_backward.cu")
_LOGPDF = KernelFile("normal/logpdf_backward.cu")
_MIXTURE = KernelFile("normal/mixture_backward.cu")
_CORRELATED = KernelFile("normal/correlated_backward.cu")


def sample_backward(
    piece: DrawPiece,
    noise: Noise,
    path_only: bool,
    grad_z: Array,
    grad_log_q: Array,
    mean: Array | None = None,
    log_var: Array | None = None,
    cholesky: Array | None = None,
    logits: Array | None = None,
    grad_weights: Array | None = None,
    loss: Array | None = None,
    totals: Array | None = None,
) -> dict[str, Array]:
    upstream = grad_z, step(grad_z), grad_log_q, step(grad_log_q)
    if logits is not None or cholesky is not None:
        payoffs = grad_weights if loss is None else loss
        scale = log_var if cholesky is None else cholesky
        rewards = payoffs, totals
        gradients = _in_general(piece, upstream, mean, scale, logits, noise, path_only, rewards)
        if payoffs is None:
            gradients.pop("logits", None)
        return gradients

    n_dims, plan = (
        piece.sizes.n_dims,
        plans.plan(piece, plans.row_thread_group(piece), noise, sums=True),
    )
    by_mean, by_log_var = (
        cupy.ndarray((plan.n_thread_groups, n_dims), piece.dtype) for _ in range(2)
    )
    _SAMPLE("sample_backward", *plans.row_template(piece, plan), path_only)(
        *(plan.blocks, plan.threads, *upstream, log_var, step(log_var), by_mean, by_log_var),
        *(plan.items, n_dims, noise.key, piece.flag),
    )
    return {"mean": by_mean, "log_var": by_log_var}


def logpdf_backward(
    piece: DrawPiece,
    grad: Array,
    z: Array,
    mean: Array,
    log_var: Array | None = None,
    cholesky: Array | None = None,
    logits: Array | None = None,
) -> dict[str, Array]:
    if logits is not None or cholesky is not None:
        scale = log_var if cholesky is None else cholesky
        return _in_general(piece, (z, step(z), grad, step(grad)), mean, scale, logits)

    n_dims, plan = piece.sizes.n_dims, plans.plan(piece, plans.row_thread_group(piece), sums=True)
    by_z = cupy.ndarray((piece.n_draws * piece.n_rows, n_dims), piece.dtype)
    by_mean, by_log_var = (
        cupy.ndarray((plan.n_thread_groups, n_dims), piece.dtype) for _ in range(2)
    )
    _LOGPDF("logpdf_backward", *plans.row_template(piece, plan))(
        *(plan.blocks, plan.threads, grad, step(grad), z, step(z), mean, step(mean)),
        *(log_var, step(log_var), by_z, by_mean, by_log_var, plan.items, n_dims, piece.flag),
    )
    return {"z": by_z, "mean": by_mean, "log_var": by_log_var}


def _in_general(
    piece: DrawPiece,
    given: tuple[Array | int, ...],
    mean: Array,
    scale: Array,
    logits: Array | None,
    noise: Noise | None = None,
    path_only: bool = False,
    rewards: tuple[Array | None, Array | None] = (None, None),
) -> dict[str, Array]:
    """For a mixture or a Cholesky factor; of draws if there is `noise`, and otherwise of points."""
    (n_components, n_dims, full), dtype, drawn = piece.sizes, piece.dtype, noise is not None
    if full:
        plan = plans.plan(piece, plans.factor_thread_group(piece.sizes), noise, sums=True)
        workspace, shared_bytes = plans.factor_workspace(piece.sizes, plan)
        kernel = _CORRELATED("correlated_backward", dtype, plan.thread_group, drawn)
    else:
        plan = plans.plan(piece, plans.row_thread_group(piece, widest=True), noise, sums=True)
        workspace, shared_bytes = _mixture_workspace(piece, plan)
        template = *plans.row_template(piece, plan), plans.sweep_width(n_components)
        kernel = _MIXTURE("mixture_backward", *template, drawn, shared_bytes > 0)
    outputs = {
        "z": None if drawn else cupy.ndarray((piece.n_draws * piece.n_rows, n_dims), dtype),
        "mean": cupy.ndarray((plan.n_thread_groups, *mean.shape[1:]), dtype),
        "cholesky" if full else "log_var": cupy.ndarray(
            (plan.n_thread_groups, *scale.shape[1:]), dtype
        ),
        "logits": None
        if logits is None
        else cupy.ndarray((plan.n_thread_groups, n_components), FLOAT64),
    }
    key, n_samples = (noise.key, noise.n_samples or 1) if noise else (np.uint64(0), 1)
    kernel(
        *(plan.blocks, plan.threads, *given, mean, step(mean), scale, step(scale)),
        *(*with_step(logits), *with_step(rewards[0]), *with_step(rewards[1]), n_samples),
        *(*outputs.values(), *workspace, plan.items, n_components, n_dims),
        *(key, int(path_only), piece.flag),
        shared_bytes=shared_bytes,
    )
    return {name: array for name, array in outputs.items() if array is not None}


def _mixture_workspace(
    piece: DrawPiece, plan: plans.LaunchPlan
) -> tuple[tuple[Array | None, int], int]:
    """A thread group needs its shares, and on chip a copy of its components too."""
    n_components, n_dims, _ = piece.sizes
    shares = round_up(8 * n_components, 16)
    staged = shares + round_up(2 * n_components * n_dims * piece.dtype.itemsize, 16)
    if plan.thread_groups_in_block * staged <= current_card().shared_budget:
        return (None, staged), plan.thread_groups_in_block * staged
    return (cupy.ndarray(plan.blocks * plan.thread_groups_in_block * shares, np.uint8), shares), 0
