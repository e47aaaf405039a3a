"""What is made from a filter's history: quantiles, and paths drawn backwards."""

import cupy
import numpy as np

from gpustats._runtime import pieces
from gpustats._runtime.arrays import Array, upload
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, instance, wait, with_step
from gpustats._runtime.pieces import Piece
from gpustats.smc._cuda import models
from gpustats.smc._cuda.filtering import most_moves
from gpustats.smc._cuda.tiles import THREADS, TILE
from gpustats.smc._records import BUSY, Paths, Run, Settings
from gpustats.smc._tracing.program import Program

_QUANTILES = KernelFile("smc/quantiles.cu")


def _history(run: Run) -> tuple[Array, Array]:
    """In one dtype, which is float64 if there are counts."""
    return run.past_particles, run.past_log_weights.astype(run.past_particles.dtype, copy=False)


def quantiles(run: Run, levels: np.ndarray) -> Array:
    count, n_steps, n_particles, size = run.past_particles.shape
    dtype, n_tiles = run.past_particles.dtype, ceil_div(n_particles, TILE)
    found = cupy.ndarray((count, n_steps, len(levels), size), dtype)
    n_passes = (8 * dtype.itemsize + 1) * (n_tiles > 1)
    tallies = cupy.zeros(found.size * n_passes, np.uint64) if n_passes else None
    arguments = *_history(run), run.step_log_likelihood, upload(levels), found, tallies
    for passes_done in range(n_passes + 1):
        _QUANTILES("bisect_quantiles", dtype)(
            count * n_steps * size * n_tiles,
            WARP_SIZE,
            *(*arguments, n_particles, size, len(levels), n_tiles, passes_done),
        )
    return found


def paths(
    piece: Piece,
    settings: Settings,
    density: models.DensityParameters | None,
    data: Array,
    step_ranges: np.ndarray | None,
    run: Run,
    n_paths: int,
) -> Paths:
    count, n_steps, n_particles, size = run.past_particles.shape
    structure, dtype = settings.structure if density else None, run.past_particles.dtype
    if isinstance(structure, Program):
        struct = instance("TracedDensity", instance("Functions", dtype))
    else:
        struct = instance("LinearDensity", dtype, size) if structure else instance("Lineage", dtype)
        data = None
    draw = models.kernel_file("paths", structure)("draw_paths", struct)
    summarise = models.kernel_file("paths")("summarise_paths", dtype)
    drawn = Paths(
        cupy.ndarray((count, n_steps, n_paths, size), dtype),
        cupy.ndarray((count, n_steps, size), dtype),
        cupy.ndarray((count, n_steps, size), dtype),
        cupy.ndarray((count, n_paths), np.int32),
    )
    warps = THREADS // WARP_SIZE
    arguments = (
        *(*with_step(density and density.parameters), *with_step(data), *_history(run)),
        *(None if density else run.ancestors, run.log_likelihood, drawn.paths, drawn.origins),
        *(
            models.upload_step_ranges(step_ranges),
            models.rules(settings, piece.first_member, n_steps),
            settings.key,
        ),
        *(count, n_paths, size),
    )
    weighed = max(count * n_paths, BUSY // WARP_SIZE) * max(n_particles * bool(density), WARP_SIZE)
    for span in reversed(list(pieces.spans(n_steps, most_moves(settings) // weighed))):
        draw(ceil_div(count * n_paths, warps), THREADS, *arguments, span.start, span.stop)
        if span.start:
            wait()
    summarise(ceil_div(drawn.mean.size, warps), THREADS, *drawn[:3], count * n_steps, n_paths, size)
    return drawn
