"""The primitives of `smc` as launches of kernels/smc/."""

import functools
import math
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpustats._core.arrays import Array
from gpustats._core.device import Card, current_card
from gpustats._core.launch import (
    WARP_SIZE,
    KernelFile,
    ceil_div,
    instance,
    round_up,
    step,
    with_step,
)
from gpustats._core.pieces import Piece
from gpustats.smc._linear_gaussian import Packed, packed
from gpustats.smc._records import Run, Settings

_MODEL = "smc/linear_gaussian.cuh"
_FILTER_IN_BLOCK = KernelFile("smc/filter_in_block.cu", _MODEL)
_MOVE = KernelFile("smc/move.cu", _MODEL)
_WEIGH = KernelFile("smc/weigh.cu")
_RESAMPLE = KernelFile("smc/resample.cu")

_THREADS, _TILE = 256, 2048  # kThreads and kTile of smc/tiles.cuh
_MAX_SIZE = 2048  # of a state or an observation, which a thread holds in its local memory
_SMALL_OBSERVATION = 8  # kSmallObservation


class _BlockPlan(NamedTuple):
    template: tuple[int, int, int]  # particles per thread, and the kernel's launch bounds
    threads: int
    shared_bytes: int


class _Plan(NamedTuple):
    model: str  # the C++ type
    workspace_bytes: int  # of global memory that the model needs for each block
    # If a filter fits in a block: for a batch that fills the card, and for one that does not.
    busy: _BlockPlan | None
    idle: _BlockPlan | None


@functools.lru_cache(maxsize=256)
def _plan(n_particles: int, n_states: int, n_observed: int, dtype: np.dtype, card: Card) -> _Plan:
    if max(n_states, n_observed) > _MAX_SIZE:
        raise ValueError(
            f"On a GPU a state or an observation has at most {_MAX_SIZE} entries, not "
            f"{max(n_states, n_observed)}. Pass device='cpu'."
        )
    unrolled = max(n_states, n_observed if n_observed <= _SMALL_OBSERVATION else 0)
    words = unrolled * dtype.itemsize // 4  # registers for one particle
    plans = []
    # What fits in a thread's registers, and compiles in a second or two.
    choices = (4, 8) if words <= 6 else (4,) if words <= 12 else (2,) if words <= 24 else ()
    for own in choices if n_states <= 16 else ():
        threads = round_up(ceil_div(n_particles, own), WARP_SIZE)
        shared_bytes = threads * own * (n_states * dtype.itemsize + 4)
        if threads <= 512 and shared_bytes <= card.shared_budget - 4096:
            bounds = (128, 4 if words <= 6 else 3) if threads <= 128 else (512, 1)
            plans.append(_BlockPlan((own, *bounds), threads, shared_bytes))
    # Many particles a thread share the cost of the block's sums; few finish a step sooner.
    return _Plan(
        instance("LinearGaussian", dtype, n_states, n_observed),
        16 * n_observed**2 if n_observed > _SMALL_OBSERVATION else 0,
        *((plans[-1], plans[0]) if plans else (None, None)),
    )


def tables(dtype: np.dtype) -> tuple[Any, ...]:
    return packed, dtype


def scratch_bytes(settings: Settings, observation_size: int, dtype: np.dtype) -> int:
    n_particles, n_states = settings.n_particles, settings.state_size
    plan = _plan(n_particles, n_states, observation_size, dtype, current_card())
    if plan.busy:
        return plan.workspace_bytes
    cloud_bytes = n_particles * (2 * n_states * dtype.itemsize + 16)
    return cloud_bytes + _moving_blocks(n_particles, plan) * plan.workspace_bytes


def advance(
    piece: Piece,
    settings: Settings,
    model: Packed,
    observations: Array,
    particles: Array | None = None,
    log_weights: Array | None = None,
) -> Run:
    count, dtype = piece.count, observations.dtype
    _, n_steps, n_observed = observations.shape
    n_particles, n_states = settings.n_particles, settings.state_size
    card = current_card()
    plan = _plan(n_particles, n_states, n_observed, dtype, card)
    in_block = plan.idle if count <= card.multiprocessors else plan.busy
    holds_cloud = settings.keep_particles or not in_block
    run = Run(
        cupy.ndarray(count, np.float64),
        cupy.ndarray((count, n_steps, n_states), dtype),
        cupy.ndarray((count, n_steps, n_states), dtype),
        cupy.ndarray((count, n_steps), dtype),
        cupy.ndarray((count, n_particles, n_states), dtype) if holds_cloud else None,
        cupy.ndarray((count, n_particles), dtype) if holds_cloud else None,
    )
    if not in_block:
        run = _advance_in_tiles(
            piece, settings, plan, model, observations, particles, log_weights, run
        )
        return run if settings.keep_particles else run._replace(particles=None, log_weights=None)
    _FILTER_IN_BLOCK("filter_in_block", plan.model, *in_block.template)(
        count,
        in_block.threads,
        *(*model, step(model.exact), observations, step(observations)),
        *(*with_step(particles), *with_step(log_weights), *run, _model_workspace(plan, count)),
        *(n_steps, n_particles, settings.first_step, piece.first, settings.key),
        *(settings.resample_below, settings.collapsed_below, piece.flag),
        shared_bytes=in_block.shared_bytes,
    )
    return run


def _model_workspace(plan: _Plan, blocks: int) -> Array | None:
    size = blocks * plan.workspace_bytes // 8
    return cupy.ndarray(size, np.float64) if size else None


def _moving_blocks(n_particles: int, plan: _Plan) -> int:
    """For each filter. Every block has the model's workspace, so a large one limits them."""
    return max(min(ceil_div(n_particles, 2 * _THREADS), 2**28 // max(plan.workspace_bytes, 1)), 1)


def _advance_in_tiles(
    piece: Piece,
    settings: Settings,
    plan: _Plan,
    model: Packed,
    observations: Array,
    particles: Array | None,
    log_weights: Array | None,
    run: Run,
) -> Run:
    """Filters too large for a block: a few launches a step, with particles in global memory."""
    n_steps, blocks = observations.shape[1], _moving_blocks(settings.n_particles, plan)
    cloud: Array = run.particles
    spare = cupy.ndarray(cloud.shape, cloud.dtype)
    tiles = _Tiles(piece, run.log_weights, settings.state_size)
    shared = *model, step(model.exact), settings.n_particles, blocks, piece.first, settings.key
    _MOVE("start", plan.model)(
        piece.count * blocks,
        _THREADS,
        *(*shared, *with_step(particles), *with_step(log_weights)),
        *(cloud, run.log_weights, run.log_likelihood),
    )
    if log_weights is not None:
        tiles.weigh(resample_below=0.0)
    workspace = _model_workspace(plan, piece.count * blocks)
    for i in range(n_steps):
        t = settings.first_step + i
        _MOVE("move", plan.model)(
            piece.count * blocks,
            _THREADS,
            *(*shared, observations, step(observations), n_steps, i, t, workspace, piece.flag),
            *(cloud, run.log_weights, run.log_likelihood),
        )
        tiles.weigh(settings.resample_below, cloud, run, i, settings.collapsed_below)
        if settings.resample_below > 0:
            tiles.resample(settings.key, t, None, cloud, spare)
            cloud, spare = spare, cloud
    return run._replace(particles=cloud)


class _Tiles:
    """The weights of filters that span many blocks, and the scratch memory for resampling them."""

    def __init__(self, piece: Piece, log_weights: Array, n_states: int) -> None:
        self.piece, self.log_weights = piece, log_weights
        count, self.n_particles = log_weights.shape
        self.n_tiles = ceil_div(self.n_particles, _TILE)
        self.partials = cupy.ndarray((count, 3 + 2 * n_states, self.n_tiles), np.float64)
        self.verdicts = cupy.ndarray((count, 3), np.float64)
        self.running = cupy.ndarray(log_weights.shape, np.uint64)
        self.tile_totals = cupy.ndarray((count, self.n_tiles), np.uint64)

    def weigh(
        self,
        resample_below: float,
        particles: Array | None = None,
        run: Run | None = None,
        i: int = 0,
        collapsed_below: float = 0.0,
    ) -> None:
        """Normalise the weights, decide which filters resample, and record step i in `run`."""
        count, dtype = self.piece.count, self.log_weights.dtype
        n_steps, n_states = run.mean.shape[1:] if run else (0, 0)
        sizes = self.n_particles, self.n_tiles
        _WEIGH("weigh_tiles", dtype)(
            count * self.n_tiles,
            _THREADS,
            particles,
            self.log_weights,
            self.partials,
            *sizes,
            n_states,
        )
        _WEIGH("merge_tiles", dtype)(
            count,
            min(round_up(self.n_tiles, WARP_SIZE), 1024),
            *(self.partials, self.verdicts, *(run[:4] if run else [None] * 4)),
            *(self.n_tiles, n_states, n_steps, i, resample_below, collapsed_below, self.piece.flag),
        )
        _RESAMPLE("scan_tiles", dtype)(
            count * self.n_tiles,
            _THREADS,
            *(self.verdicts, self.log_weights, self.running, self.tile_totals, *sizes),
        )

    def resample(
        self,
        key: np.uint64,
        t: int,
        ancestors: Array | None,
        parents: Array | None = None,
        offspring: Array | None = None,
    ) -> None:
        """After `weigh`: write the ancestors, or copy each new particle from its parent."""
        count = self.piece.count
        _RESAMPLE("scan_totals")(count, _THREADS, self.verdicts, self.tile_totals, self.n_tiles)
        _RESAMPLE("choose_ancestors", self.log_weights.dtype)(
            count * ceil_div(self.n_particles, _THREADS),
            _THREADS,
            *(self.verdicts, self.running, self.tile_totals, ancestors, parents, offspring),
            *(self.n_particles, self.n_tiles, 0 if parents is None else parents.shape[2]),
            *(self.piece.first, t, key),
        )


def resample(piece: Piece, log_weights: Array, key: np.uint64) -> Array:
    ancestors = cupy.ndarray(log_weights.shape, np.int64)
    tiles = _Tiles(piece, log_weights.copy(), 0)
    tiles.weigh(resample_below=math.inf)
    tiles.resample(key, 0, ancestors)
    return ancestors
