"""Filtering and simulating in NumPy, in float64 whatever the precision of the results."""

from typing import Any

import numpy as np

from gpustats._runtime.pieces import Piece
from gpustats.distributions._noise import Noise
from gpustats.smc import _angles
from gpustats.smc._records import INITIAL_STEP, Run, Settings
from gpustats.smc._reference.dynamics import dynamics_of
from gpustats.smc._reference.resampling import Resampler, normalise


def scratch_bytes(settings: Settings) -> tuple[int, int]:
    """For each member, and for each of its steps."""
    structure = settings.structure
    return 64 * settings.n_particles * (
        structure.state_size + structure.observation_size + 3
    ) + 2**13, 0


def most_moves(settings: Settings) -> int:
    """For one call of `advance`, which Ctrl-C can stop at any step."""
    return 2**100


def step_numbers(settings: Settings, step_ranges: np.ndarray | None, n_steps: int) -> np.ndarray:
    """(B or 1, T + 1), so that there is a first even with no steps."""
    first = np.array([[settings.first_step]]) if step_ranges is None else step_ranges[:, :1]
    return first + np.arange(n_steps + 1)


def advance(
    piece: Piece,
    settings: Settings,
    model: Any,
    data: np.ndarray,
    step_ranges: np.ndarray | None,
    particles: np.ndarray | None,
    log_weights: np.ndarray | None,
) -> Run:
    """Filter the data, starting from the given particles or else from the initial state.

    A row of `step_ranges` has the number of a member's first step, and how many it takes.
    """
    count, n_particles, n_steps = piece.count, settings.n_particles, data.shape[1]
    members, steps = (
        piece.first_member + np.arange(count),
        step_numbers(settings, step_ranges, n_steps),
    )
    dynamics = dynamics_of(settings.structure, model, data, steps[:, :-1])
    if particles is None or log_weights is None:
        cloud = dynamics.initial(Noise(settings.key, members, n_particles, INITIAL_STEP, 1))
        log_weights = np.full((count, n_particles), -np.log(n_particles))
    else:
        cloud = np.broadcast_to(particles.mT, (count, *particles.mT.shape[1:])).astype(float, "C")
        log_weights = np.broadcast_to(log_weights, (count, n_particles)).astype(float, "C")
        if not settings.normalised:
            normalise(log_weights)

    run = _allocate(settings, count, n_steps)
    lengths = np.full(count, n_steps) if step_ranges is None else step_ranges[:, 1]
    endings = set(lengths.tolist())
    noise = Noise(settings.key, members, n_particles, steps[:, 0], n_steps)
    resampler = Resampler(settings.method, settings.key, members, steps)
    for i in range(n_steps + 1):
        if settings.keep_particles and i in endings:
            ended = lengths == i
            run.particles[ended], run.log_weights[ended] = cloud[ended].mT, log_weights[ended]
        if i == n_steps:
            break
        noise.i = i
        cloud, gains = dynamics.advance(cloud, noise)
        log_weights += gains
        weights, log_total = normalise(log_weights)
        mean = cloud @ weights[..., None]
        if not np.isfinite(mean).all():
            spoilt = ~np.isfinite(cloud).all(axis=(1, 2))
            log_total[spoilt] = weights[spoilt] = mean[spoilt] = np.nan
        size = 1 / np.vecdot(weights, weights)
        run.log_likelihood[:] += (
            log_total if step_ranges is None else np.where(i < lengths, log_total, 0)
        )
        if settings.keep_steps:
            run.step_log_likelihood[:, i], run.mean[:, i], run.ess[:, i] = (
                log_total,
                mean[..., 0],
                size,
            )
            run.variance[:, i] = (np.square(cloud - mean) @ weights[..., None])[..., 0]
            if angles := settings.structure.angles:
                units = _angles.unit_vectors(cloud.mT, angles)
                centre = weights[:, None] @ units
                moments = centre[:, 0], (weights[:, None] @ np.square(units - centre))[:, 0]
                _angles.set_moments(run.mean[:, i], run.variance[:, i], angles, *moments)
        if settings.keep_history:
            run.past_particles[:, i], run.past_log_weights[:, i] = cloud.mT, log_weights
            run.ancestors[:, i] = np.arange(n_particles)

        if len(low := np.flatnonzero(size < settings.resample_below)):
            ancestors = resampler.ancestors(weights[low] if len(low) < count else weights, low, i)
            rows = low[:, None] * cloud[0].size + ancestors
            for d in range(cloud.shape[1]):
                cloud[low, d] = cloud.ravel()[d * n_particles :].take(rows)
            log_weights[low] = -np.log(n_particles)
            if settings.keep_history:
                run.ancestors[low, i] = ancestors
    return run


def _allocate(settings: Settings, count: int, n_steps: int) -> Run:
    dtype, exact = settings.dtype, settings.structure.state_dtype(settings.dtype)
    n_particles, size = settings.n_particles, settings.structure.state_size

    def arrays(wanted: bool, *layouts: tuple[Any, ...]) -> list[Any]:
        return [np.empty((count, *shape), kind) if wanted else None for kind, *shape in layouts]

    moments, past = (dtype, n_steps, size), (n_steps, n_particles)
    return Run(
        np.zeros(count),
        *arrays(settings.keep_steps, (float, n_steps), moments, moments, (dtype, n_steps)),
        *arrays(settings.keep_particles, (exact, n_particles, size), (dtype, n_particles)),
        *arrays(settings.keep_history, (exact, *past, size), (dtype, *past), (np.int32, *past)),
    )


def simulate(
    piece: Piece, settings: Settings, model: Any, data: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(B, T, E) observations in float64, and their (B, T, D) states. `data` is the covariates."""
    structure, n_steps, members = (
        settings.structure,
        data.shape[1],
        piece.first_member + np.arange(piece.count),
    )
    dynamics = dynamics_of(structure, model, data, np.arange(n_steps)[None])
    observations = np.empty((piece.count, n_steps, structure.observation_size))
    states = np.empty(
        (piece.count, n_steps, structure.state_size), structure.state_dtype(settings.dtype)
    )
    state = dynamics.initial(Noise(settings.key, members, 1, INITIAL_STEP, 1))
    noise = Noise(settings.key, members, 1, 0, n_steps)
    for noise.i in range(n_steps):
        state, observed = dynamics.simulate(state, noise)
        states[:, noise.i], observations[:, noise.i] = state[..., 0], observed[..., 0]
    return observations, states
