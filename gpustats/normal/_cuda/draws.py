"""Draws and log densities."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import cupy
import numpy as np

from gpustats._core.arrays import Array
from gpustats._core.launch import KernelFile, Layout, step, with_step
from gpustats.normal._cuda import plans
from gpustats.normal._records import Noise, Tile

_SAMPLE = KernelFile("normal/sample.cu")
_SAMPLE_MIXTURE = KernelFile("normal/sample_mixture.cu")
_LOGPDF = KernelFile("normal/logpdf.cu")
_MIXTURE_LOGPDF = KernelFile("normal/mixture_logpdf.cu")
_CORRELATED = KernelFile("normal/correlated.cu")


class _Draws(NamedTuple):
    """What a launch of draws needs that is the same in every call of that size."""

    plan: plans.Plan
    template: tuple[object, ...]  # for diagonal Gaussians
    results: Layout


_RESULTS = "z", "log_q", "component", "weights"


@functools.lru_cache(maxsize=256)
def _draws(tile: Tile, antithetic: bool, stratified: bool, mixed: bool) -> _Draws:
    (n_components, n_dims, full), count = tile.sizes, tile.n_draws * tile.n_rows
    team = plans.factor_team(tile.sizes) if full else plans.row_team(tile)
    plan = plans.plan(tile, team, Noise(np.uint64(0), None, antithetic, stratified))
    template = plans.row_template(tile, plan) + (plans.sweep_width(n_components),) * mixed
    real, whole = ((count,), tile.dtype), ((count,), np.dtype(np.int64))
    groups = [((count, n_dims), tile.dtype)], [real], [whole], [real]
    return _Draws(
        plan, template, Layout(groups, (True, True, mixed and not stratified, stratified))
    )


def sample(
    tile: Tile,
    noise: Noise,
    mean: Array,
    log_var: Array | None = None,
    cholesky: Array | None = None,
    logits: Array | None = None,
) -> dict[str, Array]:
    plan, template, results = _draws(tile, noise.antithetic, noise.stratified, logits is not None)
    z, *outputs = pointers = results.reserve()
    if cholesky is not None:
        _correlated(tile, plan, noise, (z, 1), mean, cholesky, logits, outputs)
    else:
        n_components, n_dims, _ = tile.sizes
        first = plan.blocks, plan.threads, mean, step(mean), log_var, step(log_var)
        last = n_dims, noise.key, tile.flag
        if logits is None:
            _SAMPLE("sample", *template)(*first, z, outputs[0], plan.items, *last)
        else:
            _SAMPLE_MIXTURE("sample_mixture", *template)(
                *first, logits, step(logits), *pointers, plan.items, n_components, *last
            )
    named = zip(_RESULTS, results.arrays(pointers), strict=True)
    return {name: array for name, array in named if array is not None}


def logpdf(
    tile: Tile,
    z: Array,
    mean: Array,
    log_var: Array | None = None,
    cholesky: Array | None = None,
    logits: Array | None = None,
) -> dict[str, Array]:
    n_components, n_dims, _ = tile.sizes
    log_q = cupy.ndarray(tile.n_draws * tile.n_rows, tile.dtype)
    if cholesky is not None:
        plan = plans.plan(tile, plans.factor_team(tile.sizes))
        _correlated(tile, plan, None, (z, step(z)), mean, cholesky, logits, (log_q, None, None))
        return {"log_q": log_q}

    plan = plans.plan(tile, plans.row_team(tile))
    grid, template = (plan.blocks, plan.threads), plans.row_template(tile, plan)
    inputs = z, step(z), mean, step(mean), log_var, step(log_var)
    if logits is None:
        _LOGPDF("logpdf", *template)(*grid, *inputs, log_q, plan.items, n_dims, tile.flag)
    else:
        _MIXTURE_LOGPDF("mixture_logpdf", *template, plans.sweep_width(n_components))(
            *grid, *inputs, logits, step(logits), log_q, plan.items, n_components, n_dims, tile.flag
        )
    return {"log_q": log_q}


def _correlated(
    tile: Tile,
    plan: plans.Plan,
    noise: Noise | None,
    points: tuple[Array, int],
    mean: Array,
    cholesky: Array,
    logits: Array | None,
    outputs: Sequence[Array | None],
) -> None:
    workspace, shared_bytes = plans.factor_workspace(tile.sizes, plan)
    _CORRELATED("correlated", tile.dtype, plan.team, noise is not None)(
        *(plan.blocks, plan.threads, *points),
        *(mean, step(mean), cholesky, step(cholesky), *with_step(logits), *outputs, *workspace),
        *(plan.items, *tile.sizes[:2], noise.key if noise else np.uint64(0), tile.flag),
        shared_bytes=shared_bytes,
    )
