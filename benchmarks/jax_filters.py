"""Particle filters written by hand in JAX, which resample at every step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import workloads
from benchmarks.workloads import SIR

Array = jax.Array
Function = Callable[..., Any]


def ways(
    model: Function, axes: tuple[int | None, ...], n_particles: int | None
) -> dict[str, Function]:
    """A batch of that model's filters, for each way to find the ancestors."""
    resamplers = {", search": ancestors_by_search, ", scatter": ancestors_by_scatter}
    return {
        name: jax.vmap(partial(model, way, n_particles), axes) for name, way in resamplers.items()
    }


def ancestors_by_search(cdf: Array, offset: Array) -> Array:
    teeth = (jnp.arange(len(cdf)) + offset) / len(cdf)
    return jnp.minimum(jnp.searchsorted(cdf, teeth, method="scan_unrolled"), len(cdf) - 1)


def ancestors_by_scatter(cdf: Array, offset: Array) -> Array:
    ends = jnp.ceil(cdf * len(cdf) - offset).astype(jnp.int32)
    marks = jnp.zeros(len(cdf), jnp.int32).at[ends].add(1, mode="drop")
    return jnp.minimum(jnp.cumsum(marks), len(cdf) - 1)


def _filter(
    ancestors: Function, advance: Function, particles: Array, key: Array, series: Array
) -> Any:
    def step(particles: Array, inputs: tuple[Array, Array]) -> Any:
        move, pick = jax.random.split(inputs[0])
        particles, log_weights = advance(particles, move, inputs[1])
        total = jax.nn.logsumexp(log_weights)
        weights = jnp.exp(log_weights - total)
        mean = (weights[:, None] * particles).sum(0)
        return particles[ancestors(jnp.cumsum(weights), jax.random.uniform(pick))], (total, mean)

    return jax.lax.scan(step, particles, (jax.random.split(key, len(series)), series))


def linear(ancestors: Function, n_particles: int, key: Array, series: Array, matrix: Array) -> Any:
    def advance(particles: Array, key: Array, observation: Array) -> tuple[Array, Array]:
        noise = workloads.SMC_PROCESS_DEVIATION * jax.random.normal(key, particles.shape)
        particles = workloads.SMC_DECAY * particles + noise
        residuals = observation - (particles[:, None] * matrix).sum(-1)
        return particles, -0.5 * ((residuals / workloads.SMC_OBSERVATION_DEVIATION) ** 2).sum(-1)

    first, rest = jax.random.split(key)
    start = jax.random.normal(first, (n_particles, matrix.shape[1]))
    return _filter(ancestors, advance, start, rest, series)


def epidemic(ancestors: Function, n_particles: int, key: Array, series: Array) -> Any:
    h, size = 1 / SIR["n_substeps"], SIR["size"]

    def substep(particles: Array, key: Array) -> tuple[Array, None]:
        """Both binomials in one call, which halves the loops that wait for the slowest draw."""
        rates = (
            SIR["beta"] * particles[:, 1] / SIR["population"],
            jnp.full(n_particles, SIR["gamma"]),
        )
        moved = jax.random.binomial(key, particles, -jnp.expm1(-h * jnp.stack(rates, axis=1)))
        return (particles - moved).at[:, 1].add(moved[:, 0]), None

    def advance(particles: Array, key: Array, count: Array) -> tuple[Array, Array]:
        particles, _ = jax.lax.scan(substep, particles, jax.random.split(key, SIR["n_substeps"]))
        mean = particles[:, 1] + 1e-6
        return particles, count * jnp.log(mean) - (count + size) * jnp.log(size + mean)

    start = jnp.tile(jnp.array([SIR["population"] - 1.0, 1.0]), (n_particles, 1))
    return _filter(ancestors, advance, start, key, series)
