"""Spots fitted by Fisher scoring in JAX, and logistic regressions sampled by NumPyro."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks import workloads

Array = jax.Array


def eliminate(matrix: Array, right: Array) -> Array:
    """Gauss-Jordan without pivots, as elementwise work that XLA fuses."""
    table = jnp.column_stack([matrix, right])
    for i in range(len(right)):
        row = table[i] / table[i, i]
        table = (table - table[:, i, None] * row).at[i].set(row)
    return table[:, -1]


def fit_spot(solve: Callable[..., Array], counts: Array) -> Array:
    means = partial(workloads.spot, round(len(counts) ** 0.5), xp=jnp)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        point, _, n_steps = state
        mean, slopes = means(point), jax.jacfwd(means)(point)
        score = (slopes * (counts / mean - 1)[:, None]).sum(axis=0)
        information = (slopes[:, :, None] * slopes[:, None] / mean[:, None, None]).sum(axis=0)
        move = solve(information, score)
        return point + move / jnp.maximum(abs(move).max(), 1), move @ score / 2, n_steps + 1

    start = jnp.array(workloads.spot_start(round(len(counts) ** 0.5))), 1.0, 0
    return jax.lax.while_loop(lambda state: (state[1] > 1e-6) & (state[2] < 30), step, start)[0]


def spot_variants() -> dict[str, Callable[..., Array]]:
    solvers = {", eliminating": eliminate, ", LU": jnp.linalg.solve}
    return {name: jax.vmap(partial(fit_spot, solve)) for name, solve in solvers.items()}


def chain(key: Array, x: Array, y: Array) -> Array:
    from numpyro.infer.hmc import hmc

    def energy(w: Array) -> Array:
        logits = (x * w).sum(axis=-1)
        return (jnp.logaddexp(0, logits) - y * logits).sum() + w @ w / 2

    n_warmup, n_draws = workloads.NUTS["n_warmup"], workloads.NUTS["n_draws"]
    begin, advance = hmc(energy, algo="NUTS")
    state = begin(jnp.zeros(x.shape[-1]), n_warmup, rng_key=key)
    draws = jax.lax.scan(lambda s, _: (s := advance(s), s.z), state, length=n_warmup + n_draws)[1]
    return draws[n_warmup:]


def chains(x: Array, y: Array) -> Array:
    keys = jax.random.split(jax.random.key(0), (len(x), workloads.NUTS["n_chains"]))
    return jax.vmap(jax.vmap(chain, (0, None, None)))(keys, x, y)
