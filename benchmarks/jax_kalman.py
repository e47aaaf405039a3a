"""The Kalman filter's log-likelihood in JAX, for `workloads._linear_models` and `waves`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array
LOG_2PI = float(np.log(2 * np.pi))


def _fused(a: Array, b: Array) -> Array:
    """A small matrix product as elementwise work, which XLA fuses."""
    return (a[:, :, None] * b).sum(1)


def _process(variances: Array, size: int) -> Array:
    return jnp.diag(jnp.pad(variances[:-1], (0, size + 1 - len(variances))))


def _step(times: Any, model: tuple[Array, ...], state: tuple[Array, Array], y: Array) -> Any:
    transition, process, loading, noise = model
    mean = (transition * state[0]).sum(-1)
    covariance = times(times(transition, state[1]), transition.T) + process
    seen, cross = ~jnp.isnan(y), (covariance * loading).sum(-1)
    variance, error = (cross * loading).sum() + noise, jnp.nan_to_num(y) - (mean * loading).sum()
    gain, term = seen * cross / variance, LOG_2PI + jnp.log(variance) + error**2 / variance
    return (mean + gain * error, covariance - gain[:, None] * cross), -0.5 * seen * term


def in_turn(
    times: Any, unroll: int, y: Array, transition: Array, variances: Array, loading: Array
) -> Array:
    size = len(loading)
    step = partial(_step, times, (transition, _process(variances, size), loading, variances[-1]))
    return jax.lax.scan(step, (jnp.zeros(size), jnp.eye(size)), y, unroll=unroll)[1].sum()


def variants(with_gradient: bool, transition_axis: int | None) -> dict[str, Callable[..., Any]]:
    """The gradient is by the variances alone."""
    ways = {"": (_fused, 1), ", unrolled 4": (_fused, 4), ", matmul": (jnp.matmul, 1)}
    functions: dict[str, Any] = {name: partial(in_turn, *way) for name, way in ways.items()}
    if with_gradient:
        functions = {name: jax.value_and_grad(own, 2) for name, own in functions.items()}
    return {name: jax.vmap(own, (0, transition_axis, 0, None)) for name, own in functions.items()}


def _matern(unroll: int, logs: Array, x: Array, y: Array) -> Array:
    """A Matern 3/2 GP as two states, from the logs of its variance, noise and length scale."""
    variance, noise, lengthscale = jnp.exp(logs)
    stationary, loading = variance * jnp.eye(2), jnp.array([1.0, 0.0])

    def step(state: tuple[Array, Array], point: tuple[Array, Array]) -> Any:
        time, value = point
        transition = jnp.exp(-time) * jnp.array([[1 + time, time], [-time, 1 - time]])
        process = stationary - variance * _fused(transition, transition.T)
        return _step(_fused, (transition, process, loading, noise), state, value)

    times = jnp.diff(x[:, 0], prepend=x[0]) * (3**0.5 / lengthscale)
    return jax.lax.scan(step, (jnp.zeros(2), stationary), (times, y), unroll=unroll)[1].sum()


def matern_variants() -> dict[str, Callable[..., Any]]:
    return {f", unrolled {n}": jax.vmap(jax.value_and_grad(partial(_matern, n))) for n in (2, 8)}


def by_scan(y: Array, transitions: Array, variances: Array, loading: Array) -> Array:
    """One series, by the associative scan of Sarkka and Garcia-Fernandez (2021)."""
    y, transition, noise, size = y[0], transitions[0], variances[0, -1], len(loading)
    process, identity = _process(variances[0], size), jnp.eye(size)

    def element(value: Array) -> tuple[Array, ...]:
        precision = ~jnp.isnan(value) / (loading @ process @ loading + noise)
        gain, seen, value = (
            process @ loading * precision,
            loading @ transition,
            jnp.nan_to_num(value),
        )
        kept, information = identity - jnp.outer(gain, loading), jnp.outer(seen, seen) * precision
        return (
            kept @ transition,
            gain * value,
            kept @ process,
            seen * precision * value,
            information,
        )

    def join(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
        (a, b, c, e, j), (a2, b2, c2, e2, j2) = first, second
        inverse = jnp.linalg.inv(identity + c @ j2)
        on, back = a2 @ inverse, (inverse @ a).T
        moments = on @ (b + c @ e2) + b2, on @ c @ a2.T + c2
        return on @ a, *moments, back @ (e2 - j2 @ b) + e, back @ j2 @ a + j

    prior = 0 * identity, 0 * loading, identity, 0 * loading, 0 * identity
    pairs = zip(prior, jax.vmap(element)(y), strict=True)
    elements = tuple(jnp.concatenate([first[None], rest[:-1]]) for first, rest in pairs)
    _, means, covariances, _, _ = jax.lax.associative_scan(jax.vmap(join), elements)
    step = partial(_step, jnp.matmul, (transition, process, loading, noise))
    return jax.vmap(step)((means, covariances), y)[1].sum()
