"""Hidden Markov models written by hand in JAX, by plain scaling with no guard.

All but `tracks` take symbols (B, T), then the initial, transition and emission probabilities.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import stats

Array = jax.Array
_UNROLL = 4


def _times(rows: Array, matrix: Array) -> Array:
    """A small product is written as a sum, which fuses."""
    return (rows[:, :, None] * matrix).sum(1) if len(matrix) <= 32 else rows @ matrix


def _filter(unroll: int, symbols: Array, initial: Array, transition: Array, emission: Array) -> Any:
    def step(predicted: Array, column: Array) -> Any:
        joint = predicted * emission.T[column]
        total = joint.sum(-1, keepdims=True)
        return _times(joint / total, transition), (joint / total, jnp.log(total[:, 0]))

    return jax.lax.scan(step, jnp.tile(initial, (len(symbols), 1)), symbols.T, unroll=unroll)[1]


def forward(unroll: int, symbols: Array, *model: Array) -> Array:
    return _filter(unroll, symbols, *model)[1].sum(0)


def counts(symbols: Array, initial: Array, transition: Array, emission: Array) -> Any:
    filtered, totals = _filter(_UNROLL, symbols, initial, transition, emission)

    def step(later: Array, now: Array) -> Any:
        ratios = later / _times(now, transition)
        smoothed = now * _times(ratios, transition.T)
        return smoothed, (smoothed, ratios)

    _, (smoothed, ratios) = jax.lax.scan(
        step, filtered[-1], filtered[:-1], reverse=True, unroll=_UNROLL
    )
    marks = jax.nn.one_hot(symbols.T, emission.shape[1])
    emitted = jnp.einsum("tbs,tbv->sv", smoothed, marks[:-1]) + filtered[-1].T @ marks[-1]
    moves = transition * jnp.einsum("tbi,tbj->ij", filtered[:-1], ratios)
    return smoothed[0].sum(0), moves, emitted, totals.sum()


def viterbi(symbols: Array, *model: Array) -> Any:
    initial, transition, emission = map(jnp.log, model)

    def step(scores: Array, column: Array) -> Any:
        terms = scores[:, :, None] + transition
        return terms.max(1) + emission.T[column], terms.argmax(1).astype(jnp.uint8)

    def back(state: Array, pointers: Array) -> Any:
        return jnp.take_along_axis(pointers, state[:, None], 1)[:, 0], state

    first = initial + emission.T[symbols[:, 0]]
    scores, pointers = jax.lax.scan(step, first, symbols.T[1:], unroll=_UNROLL)
    last = scores.argmax(1).astype(jnp.uint8)
    return jax.lax.scan(back, last, pointers, reverse=True, unroll=_UNROLL), scores.max(1)


def _multiply(a: Array, b: Array) -> tuple[Array, Array]:
    """Matrices (S, S, T): their products over each one's largest entry, and that entry."""
    products = sum(a[:, k, None] * b[None, k] for k in range(len(a)))
    largest = products.max((0, 1))
    return products / largest, largest


def forward_in_pairs(symbols: Array, initial: Array, transition: Array, emission: Array) -> Array:
    """One long sequence, by multiplying its steps' matrices in pairs."""
    steps, total = emission[:, None, symbols[0]] * transition[..., None], 0.0
    while steps.shape[2] > 1:
        if steps.shape[2] % 2:
            steps = jnp.concatenate([steps, jnp.eye(len(initial))[..., None]], 2)
        steps, largest = _multiply(steps[..., ::2], steps[..., 1::2])
        total += jnp.log(largest).sum()
    return total + jnp.log(initial @ steps[..., 0].sum(1))


def counts_by_scans(symbols: Array, initial: Array, transition: Array, emission: Array) -> Any:
    """One long sequence, by a parallel scan of its steps' matrices in each direction."""
    emitted = emission[:, symbols[0]]
    steps = emitted[:, None] * transition[..., None]
    before = jax.lax.associative_scan(lambda a, b: _multiply(a, b)[0], steps, axis=2)
    after = jax.lax.associative_scan(lambda a, b: _multiply(b, a)[0], steps, reverse=True, axis=2)
    predicted = jnp.concatenate(
        [initial[:, None], (initial[:, None, None] * before).sum(0)[:, :-1]], 1
    )
    predicted /= predicted.sum(0)
    messages, joint = after.sum(1), predicted * emitted
    ratios, totals = messages / (predicted * messages).sum(0), joint.sum(0)
    moves = transition * ((joint / totals)[:, None, :-1] * ratios[:, 1:]).sum(2)
    smoothed, marks = predicted * ratios, symbols == jnp.arange(emission.shape[1])[:, None]
    return smoothed[:, 0], moves, (smoothed[:, None] * marks).sum(2), jnp.log(totals).sum()


def tracks(unroll: int, moves: Array, z: Array, *parameters: Array) -> Any:
    """The log-likelihood of gamma steps and von Mises turns under logistic transitions, and its
    gradient."""

    def total(shape: Array, scale: Array, loc: Array, kappa: Array, coefficients: Array) -> Array:
        steps, turns = moves[..., 0].T[..., None], moves[..., 1].T[..., None]
        logs = stats.gamma.logpdf(steps, shape, scale=scale) + stats.vonmises.logpdf(
            turns - loc, kappa
        )
        logits = coefficients[0] + coefficients[1] * jnp.roll(z[..., 0].T, -1, 0)[..., None, None]
        matrices = jax.nn.softmax(logits * (1 - jnp.eye(len(shape))))

        def step(predicted: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            joint = predicted * row[0]
            mass = joint.sum(-1, keepdims=True)
            return ((joint / mass)[..., None] * row[1]).sum(-2), jnp.log(mass)

        first = jnp.full((len(moves), len(shape)), 1 / len(shape))
        return jax.lax.scan(step, first, (jnp.exp(logs), matrices), unroll=unroll)[1].sum()

    return jax.value_and_grad(total, range(len(parameters)))(*parameters)
