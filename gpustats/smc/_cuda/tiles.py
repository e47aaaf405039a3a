"""Filters too large for a block: three launches a step, with the particles in global memory."""

import math

import cupy
import numpy as np

from gpustats._runtime import graphs, memory
from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, round_up, step
from gpustats._runtime.pieces import Piece
from gpustats.smc._cuda import models
from gpustats.smc._cuda.models import Packed, Struct
from gpustats.smc._records import Run, Settings, Structure

_WEIGH = KernelFile("smc/weigh.cu")
_RESAMPLE = KernelFile("smc/resample.cu")
_SETTLE = KernelFile("smc/settle.cu")

THREADS, TILE = 128, 1024  # kThreads and kTile of smc/tiles.cuh


def particles_per_thread(struct: Struct) -> tuple[int, ...]:
    """What fits in a thread's registers, and compiles in a second or two."""
    if struct.words > 24:
        return ()
    if not struct.is_light:  # The block's sums matter little, and more warps hide more waiting.
        return (1, 2, 4) if struct.words <= 12 else (1, 2)
    return (4, 8) if struct.words <= 6 else (4,) if struct.words <= 12 else (2,)


def _moving(struct: Struct, settings: Settings) -> tuple[tuple[int, int], int, int]:
    """The template arguments of `move`, its threads, and its blocks for each filter."""
    choices, n_particles = particles_per_thread(struct), settings.n_particles
    if choices and not struct.workspace_bytes:
        n_tiles = ceil_div(n_particles, TILE)
        # While each tile has a multiprocessor to itself, more threads finish it sooner.
        own = 2 if n_tiles * settings.n_members <= current_card().multiprocessors else choices[-1]
        return (own, own // 2), TILE // own, n_tiles
    # Every block has the model's workspace, so a large one limits them.
    wanted = ceil_div(n_particles, THREADS * (4 if struct.workspace_bytes else 1))
    return (0, 1), THREADS, memory.how_many(wanted, struct.workspace_bytes, most_bytes=2**28)


def scratch_bytes(settings: Settings, struct: Struct) -> int:
    particle_bytes = 2 * (struct.state_size + 1) * settings.dtype.itemsize + 4
    blocks = _moving(struct, settings)[2]
    lots = 16 * (settings.method > 0)
    return settings.n_particles * (particle_bytes + lots) + blocks * struct.workspace_bytes


def advance(
    piece: Piece,
    settings: Settings,
    model: Packed,
    rows: Array,
    step_ranges: Array | None,
    particles: Array | None,
    log_weights: Array | None,
    run: Run,
) -> None:
    """Fills `run`."""
    count, n_particles, n_steps = piece.count, settings.n_particles, rows.shape[1]
    struct, dtype = models.struct_of(settings.structure, settings.dtype), settings.dtype
    template, threads, blocks = _moving(struct, settings)
    kernels = models.kernel_file("move", settings.structure)
    move = kernels("move", struct.name, *template)
    tiles = _Tiles(piece, settings, struct.state_size, n_steps, step_ranges)
    cloud, spare = (
        (
            cupy.ndarray((count, n_particles, struct.state_size), dtype),
            cupy.ndarray((count, n_particles), dtype),
        )
        for _ in range(2)
    )
    numbers, verdicts = (model.parameters, model.exact, step(model.exact)), None
    if particles is None:
        start = kernels("start", struct.name)
        start(tiles.particle_blocks, THREADS, *numbers, *cloud, tiles.rules, settings.key)
    else:
        cloud[0][...], cloud[1][...] = particles, log_weights
        if not settings.normalised:
            verdicts = tiles.judge_alone(cloud[1], resample_below=0.0)

    constants = cupy.ndarray(count, np.float64)
    run.log_likelihood.data.memset_async(0, run.log_likelihood.nbytes)
    moving = (
        *(count * blocks, threads, *numbers, rows, step(rows)),
        *(models.workspace(struct, count * blocks), step_ranges, tiles.rules, settings.key, blocks),
        *(tiles.ancestors, tiles.partials, constants),
    )
    parts = 1 + struct.state_size * settings.keep_steps
    merging = (
        *(count * parts, tiles.merging_threads, tiles.partials, tiles.verdicts, tiles.sums),
        *(constants, *run[:5], model.limits, step(model.limits), step_ranges, tiles.rules),
        *(tiles.n_tiles, struct.state_size, parts, piece.flag),
    )
    clouds = cloud, spare

    def take_step(origin: Array | None, i: int) -> None:
        new = clouds[1 - i % 2]
        move(*moving, tiles.verdicts if i else verdicts, origin, i, *clouds[i % 2], *new)
        if not template[0]:
            tiles.weigh(*new)
        tiles.merge(*merging, origin, i)
        if settings.resample_below > 0:
            tiles.resample(new[1], origin, i)
        if settings.keep_history:
            past = run.past_particles, run.past_log_weights, run.ancestors
            tiles.settle(tiles.verdicts, new, past, n_steps, origin, i)

    if n_steps:
        take_step(None, 0)
        graphs.repeat(take_step, 1, n_steps)
    if settings.keep_particles:
        last = tiles.verdicts if n_steps else verdicts
        tiles.settle(last, clouds[n_steps % 2], (run.particles, run.log_weights, None), 1)


class _Tiles:
    """The scratch memory for weighing and resampling, and the kernels that know no model."""

    def __init__(
        self, piece: Piece, settings: Settings, size: int, n_steps: int, step_ranges: Array | None
    ) -> None:
        self._piece, self._settings, self._size, self._step_ranges = (
            piece,
            settings,
            size,
            step_ranges,
        )
        count, n_particles, dtype = piece.count, settings.n_particles, settings.dtype
        self.merge = _WEIGH("merge_tiles", dtype)
        self._scan = _RESAMPLE("scan_tiles" if settings.method else "comb_tiles", dtype)
        self.rules = models.rules(settings, piece.first_member, n_steps)
        self.n_tiles = ceil_div(n_particles, TILE)
        self.particle_blocks = count * ceil_div(n_particles, THREADS)
        self.merging_threads = min(round_up(self.n_tiles, WARP_SIZE), 1024)
        self.partials = cupy.ndarray((count, 3 + 2 * size, self.n_tiles), np.float64)
        self.verdicts = cupy.ndarray((count, 3), np.float64)
        self.sums = cupy.ndarray((count, 2, self.n_tiles), np.uint64)
        self.ancestors = cupy.ndarray((count, n_particles), np.int32)
        self._running = (
            cupy.ndarray((count, 2, n_particles), np.uint64) if settings.method else None
        )

    def weigh(self, particles: Array | None, log_weights: Array) -> None:
        _WEIGH("weigh_tiles", log_weights.dtype)(
            self._piece.count * self.n_tiles,
            THREADS,
            *(particles, log_weights, self.partials, self._settings.n_particles, self.n_tiles),
            0 if particles is None else self._size,
        )

    def judge_alone(self, log_weights: Array, resample_below: float) -> Array:
        """The verdicts on weights that belong to no step."""
        structure, dtype, n_particles = (
            self._settings.structure,
            log_weights.dtype,
            log_weights.shape[1],
        )
        method, key = self._settings.method, self._settings.key
        rules = models.rules(
            Settings(structure, dtype, n_particles, resample_below, method, key, 0), 0, 1
        )
        self.weigh(None, log_weights)
        self.merge(
            *(self._piece.count, self.merging_threads, self.partials, self.verdicts, self.sums),
            *(*[None] * 7, 0, None, rules, self.n_tiles, 0, 1, self._piece.flag, None, 0),
        )
        return self.verdicts

    def resample(self, log_weights: Array, origin: Array | None = None, i: int = 0) -> None:
        """Writes the ancestors of the filters whose verdict is to resample."""
        count, n_tiles, verdicts = self._piece.count, self.n_tiles, self.verdicts
        drawing = self.ancestors, self._step_ranges, self.rules, self._settings.key, n_tiles
        if self._running is None:
            tables = verdicts, self.partials, self.sums
            self._scan(
                count * n_tiles,
                THREADS,
                *tables,
                *drawing,
                3 + 2 * self._size,
                origin,
                i,
                log_weights,
            )
            return
        sums = self._running, self.sums
        self._scan(count * n_tiles, THREADS, verdicts, log_weights, *sums, self.rules, n_tiles)
        _RESAMPLE("scan_totals")(2 * count, THREADS, verdicts, self.sums, n_tiles)
        _RESAMPLE("search_tiles")(
            self.particle_blocks, THREADS, verdicts, *sums, *drawing, origin, i
        )

    def settle(
        self,
        verdicts: Array | None,
        cloud: tuple[Array, Array],
        destination: tuple[Array, Array, Array | None],
        n_steps: int,
        origin: Array | None = None,
        i: int = 0,
    ) -> None:
        _SETTLE("settle", self._settings.dtype)(
            *(self.particle_blocks, THREADS, verdicts, *cloud, self.ancestors, *destination),
            *(self._settings.n_particles, self._size, n_steps, origin, i),
        )


def resample(piece: Piece, log_weights: Array, method: int, key: np.uint64) -> Array:
    dtype, n_particles = log_weights.dtype, log_weights.shape[1]
    tiles = _Tiles(
        piece, Settings(Structure(), dtype, n_particles, 0.0, method, key, 0), 0, 1, None
    )
    tiles.ancestors[...] = cupy.arange(n_particles, dtype=np.int32)
    tiles.judge_alone(log_weights, resample_below=math.inf)
    tiles.resample(log_weights)
    return tiles.ancestors.astype(np.int64)
