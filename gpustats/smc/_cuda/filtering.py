"""Filtering and simulating: the choice of kernels, and the launch of those that take one."""

import functools
from typing import NamedTuple

import cupy
import numpy as np

from gpustats._runtime import pieces
from gpustats._runtime.arrays import FLOAT64, Array, Shape
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import (
    WARP_SIZE,
    Allocations,
    Kernel,
    ceil_div,
    round_up,
    step,
    wait,
    with_step,
)
from gpustats._runtime.pieces import Piece
from gpustats.smc import _angles
from gpustats.smc._cuda import models, tiles
from gpustats.smc._cuda.models import Packed, Struct
from gpustats.smc._records import BUSY, Run, Settings, Structure

MOST_MOVES = 2**33  # of a small, light model, on an H100
_THREADS = 128
_BUSY_THREADS = 384  # on each multiprocessor, which hide most of one another's waiting
_NO_CLOUD = with_step(None) * 2


class _InBlock(NamedTuple):
    kernel: Kernel
    threads: int
    shared_bytes: int


@functools.lru_cache(maxsize=256)
def _plan(
    structure: Structure,
    dtype: np.dtype,
    n_particles: int,
    n_members: int,
    general: bool,
    device: int,
) -> tuple[Struct, _InBlock | None]:
    """The device is in the key, since a Kernel belongs to one."""
    struct, card, choices = models.struct_of(structure, dtype), current_card(), []
    is_tiny = struct.is_light and struct.words <= 2  # so that 64 registers a thread will do
    for own in tiles.particles_per_thread(struct):
        threads = round_up(ceil_div(n_particles, own), WARP_SIZE)
        shared_bytes = threads * own * (struct.state_size * dtype.itemsize + (16 if general else 4))
        if threads <= (1024 if is_tiny else 512) and shared_bytes <= card.shared_budget - 4096:
            choices.append((own, threads, shared_bytes))
    if not choices:
        return struct, None
    choices = [c for c in choices if c[1] <= 512] or choices[-1:]
    # Many particles a thread share the cost of the block's sums; few finish a step sooner.
    busy = [c for c in choices if c[1] * n_members >= _BUSY_THREADS * card.multiprocessors]
    own, threads, shared_bytes = busy[-1] if busy else choices[0]
    small = threads <= 128 and struct.is_light and not general
    bounds = (128, 4 if struct.words <= 6 else 3) if small else (round_up(threads, 512), 1)
    kernel = models.kernel_file("filter_in_block", structure)(
        "filter_in_block", struct.name, own, *bounds, general
    )
    return struct, _InBlock(kernel, threads, shared_bytes)


def _plan_for(settings: Settings) -> tuple[Struct, _InBlock | None]:
    general, device = settings.keep_history or settings.method > 0, cupy.cuda.runtime.getDevice()
    return _plan(
        settings.structure,
        settings.dtype,
        settings.n_particles,
        settings.n_members,
        general,
        device,
    )


def scratch_bytes(settings: Settings) -> tuple[int, int]:
    struct, in_block = _plan_for(settings)
    fixed = struct.workspace_bytes if in_block else tiles.scratch_bytes(settings, struct)
    return fixed, struct.row_bytes


def most_moves(settings: Settings) -> int:
    """For one launch, which then takes a few tenths of a second."""
    structure, is_light = (
        settings.structure,
        models.struct_of(settings.structure, settings.dtype).is_light,
    )
    weight = max(
        structure.state_size * (structure.state_size + structure.observation_size) // 24, 1
    )
    # Samplers and special functions, which make a model heavy, work partly in float64.
    moves = current_card().scaled(MOST_MOVES, settings.dtype if is_light else FLOAT64)
    return moves // weight // (1 if is_light else 16)


def advance(
    piece: Piece,
    settings: Settings,
    model: Packed,
    data: Array,
    step_ranges: Array | None,
    particles: Array | None,
    log_weights: Array | None,
) -> Run:
    structure, dtype, count, n_steps = (
        settings.structure,
        settings.dtype,
        piece.count,
        data.shape[1],
    )
    struct, in_block = _plan_for(settings)
    rules, step_ranges = (
        models.rules(settings, piece.first_member, n_steps),
        models.upload_step_ranges(step_ranges),
    )
    if struct.row_bytes:
        data = _prepared(piece, struct, structure, model, data, step_ranges, rules)
        particles = models.widened(particles, structure, dtype)
    kept = True, settings.keep_steps, settings.keep_particles, settings.keep_history
    layout = _layout(count, n_steps, settings.n_particles, struct.state_size, dtype, kept)
    results = layout.reserve()
    if in_block:
        in_block.kernel(
            count,
            in_block.threads,
            *model,
            step(model.exact),
            data,
            step(data),
            *(_NO_CLOUD if particles is None else with_step(particles) + with_step(log_weights)),
            int(settings.normalised),
            *results,
            models.workspace(struct, count),
            step_ranges,
            rules,
            settings.key,
            piece.flag,
            shared_bytes=in_block.shared_bytes,
        )
    run = Run(*layout.arrays(results))
    if not in_block:
        tiles.advance(piece, settings, model, data, step_ranges, particles, log_weights, run)
    return run if struct.state_size == structure.state_size else _narrowed(run, settings)


def _prepared(
    piece: Piece,
    struct: Struct,
    structure: Structure,
    model: Packed,
    data: Array,
    step_ranges: Array | None,
    rules: np.ndarray,
) -> Array:
    """The rows of a traced model, which members share if they share all that goes into them."""
    shared = step_ranges is None and len(model.exact) == len(data) == 1
    n_members, n_steps = 1 if shared else piece.count, data.shape[1]
    rows = cupy.ndarray((n_members, n_steps, struct.row_bytes // 8), FLOAT64)
    models.kernel_file("prepare", structure)("prepare_steps", struct.name)(
        ceil_div(n_members * n_steps, _THREADS),
        _THREADS,
        *(*with_step(model.exact), *with_step(data), rows, step_ranges, rules, n_members),
    )
    return rows


@functools.lru_cache(maxsize=256)
def _layout(
    count: int, n_steps: int, n_particles: int, size: int, dtype: np.dtype, kept: tuple[bool, ...]
) -> Allocations:
    """The fields of a Run, in groups that users keep or let go together."""
    steps, cloud, past = (count, n_steps), (count, n_particles), (count, n_steps, n_particles)
    groups: list[list[tuple[Shape, np.dtype]]] = [
        [((count,), FLOAT64)],
        [(steps, FLOAT64), ((*steps, size), dtype), ((*steps, size), dtype), (steps, dtype)],
        [((*cloud, size), dtype), (cloud, dtype)],
        [((*past, size), dtype), (past, dtype), (past, np.dtype(np.int32))],
    ]
    return Allocations(groups, kept)


def _narrowed(run: Run, settings: Settings) -> Run:
    structure = settings.structure
    if settings.keep_steps:
        mean, variance = (moment[..., : structure.state_size].copy() for moment in run[2:4])
        units = (moment[..., moment.shape[-1] - 2 * len(structure.angles) :] for moment in run[2:4])
        _angles.set_moments(mean, variance, structure.angles, *units)
        run = run._replace(mean=mean, variance=variance)
    return run._replace(
        particles=models.narrowed(run.particles, structure),
        past_particles=models.narrowed(run.past_particles, structure),
    )


def simulate(piece: Piece, settings: Settings, model: Packed, data: Array) -> tuple[Array, Array]:
    structure, count, (_, n_steps, n_columns) = settings.structure, piece.count, data.shape
    struct = models.struct_of(structure, settings.dtype)
    observations = cupy.ndarray((count, n_steps, structure.observation_size), np.float64)
    states = cupy.ndarray((count, n_steps, struct.state_size), settings.dtype)
    kernel = models.kernel_file("simulate", structure)("simulate", struct.name)
    for span in pieces.spans(n_steps, most_moves(settings) // max(count, BUSY)):
        if span.start:
            wait()
        kernel(
            ceil_div(count, _THREADS),
            _THREADS,
            *(model.parameters, *with_step(model.exact), *with_step(data), states, observations),
            *(count, n_steps, span.start, span.stop, n_columns, structure.observation_size),
            *(piece.first_member, settings.key, piece.flag),
        )
    return observations, models.narrowed(states, structure)
