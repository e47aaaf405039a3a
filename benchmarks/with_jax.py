"""Each job written by hand in JAX and compiled, with true float32 products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

from benchmarks import jax_chains, jax_densities, jax_filters, jax_kalman, workloads
from benchmarks.timing import median_milliseconds
from benchmarks.workloads import Workload

jax.config.update("jax_default_matmul_precision", "highest")

Array = jax.Array
LOG_2PI = float(np.log(2 * np.pi))


def measure(workload: Workload) -> dict[str, float]:
    """The milliseconds of each way to write the job."""
    in_float64 = "evidence", "tracks", "kalman", "spots", "nuts"
    jax.config.update("jax_enable_x64", workload.job.startswith(in_float64))
    key, inputs = jax.random.key(0), workload.inputs()
    if workload.job.startswith("sample"):
        inputs = key, *inputs
    elif workload.job in ("filter", "epidemic"):
        inputs = jax.random.split(key, len(inputs[0])), *inputs
    elif workload.job.startswith("evidence"):
        logs = np.r_[0, np.log(workloads.GP_NOISE), np.zeros(workload.shape.get("D", 1))]
        inputs = np.tile(logs, (workload.shape["B"], 1)), *inputs
    inputs = jax.device_put(inputs)

    def time(function: Callable[..., Any]) -> float:
        compiled = jax.jit(function)
        return median_milliseconds(lambda: jax.block_until_ready(compiled(*inputs)))

    variants = _variants(workload).items()
    return {f"JAX{name}": time(function) / workload.repeats for name, function in variants}


def _variants(workload: Workload) -> dict[str, Callable[..., Any]]:
    steps = {", whitened": em_whitened, ", expanded": em_expanded}
    fits = {name: partial(fit, step, workload.repeats) for name, step in steps.items()}
    diagonal = {", expanded": partial(fit, em_diagonal, workload.repeats)}
    return {
        "sample": {"": sample},
        "sample_mixture": {"": sample_mixture},
        "sample_gradient": {"": sample_gradient},
        "sample_mixture_gradient": {"": sample_mixture_gradient},
        "em": fits,
        "em_many": {name: jax.vmap(function) for name, function in fits.items()},
        "em_diagonal": diagonal,
        "em_diagonal_far": diagonal,
        "forward": {f", unrolled {n}": partial(jax_chains.forward, n) for n in (4, 16)},
        "forward_long": {", in pairs": jax_chains.forward_in_pairs},
        "counts": {"": jax_chains.counts},
        "counts_long": {", scanned": jax_chains.counts_by_scans},
        "tracks": {f", unrolled {n}": partial(jax_chains.tracks, n) for n in (4, 16)},
        "kalman": jax_kalman.variants(False, 0),
        "kalman_gradient": jax_kalman.variants(True, 0),
        "kalman_seasonal": jax_kalman.variants(True, None),
        "kalman_long": {", scanned": jax_kalman.by_scan},
        "spots": jax_densities.spot_variants(),
        "nuts": {", NumPyro": jax_densities.chains},
        "viterbi": {"": jax_chains.viterbi},
        "posterior": {"": jax.vmap(posterior)},
        "evidence": {"": jax.vmap(evidence)},
        "evidence_series": jax_kalman.matern_variants(),
        "filter": jax_filters.ways(jax_filters.linear, (0, 0, None), workload.shape.get("P")),
        "epidemic": jax_filters.ways(jax_filters.epidemic, (0, 0), workload.shape.get("P")),
    }.get(workload.job, {})


def sample(key: Array, mean: Array, log_var: Array) -> tuple[Array, Array]:
    noise = jax.random.normal(key, mean.shape)
    return mean + jnp.exp(0.5 * log_var) * noise, -0.5 * (noise**2 + log_var + LOG_2PI).sum(-1)


def sample_mixture(key: Array, mean: Array, log_var: Array, logits: Array) -> tuple[Array, ...]:
    pick, draw = jax.random.split(key)
    rows = jnp.arange(len(mean))
    chosen = jax.random.categorical(pick, logits, shape=rows.shape)
    z, _ = sample(draw, mean[rows, chosen], log_var[rows, chosen])
    each = -0.5 * ((z[:, None] - mean) ** 2 * jnp.exp(-log_var) + log_var + LOG_2PI).sum(-1)
    return z, jax.nn.logsumexp(each + jax.nn.log_softmax(logits), -1), chosen


def sample_gradient(key: Array, mean: Array, log_var: Array, *upstream: Array) -> Any:
    drawn, transpose = jax.vjp(partial(sample, key), mean, log_var)
    return drawn, transpose(upstream)


def sample_mixture_gradient(
    key: Array, mean: Array, log_var: Array, logits: Array, *upstream: Array
) -> Any:
    """The score function is the gradient of the choice's log probability, times the loss."""

    def draw(mean: Array, log_var: Array, logits: Array) -> tuple[Array, ...]:
        z, log_q, chosen = sample_mixture(key, mean, log_var, logits)
        return z, log_q, jax.nn.one_hot(chosen, len(logits)) @ jax.nn.log_softmax(logits)

    drawn, transpose = jax.vjp(draw, mean, log_var, logits)
    return drawn, transpose(upstream)


def fit(step: Callable[..., Any], iterations: int, x: Array, means: Array) -> Any:
    n_components, n_dims = means.shape
    unit = jnp.tile(jnp.eye(n_dims), (n_components, 1, 1))
    covariances = jnp.ones(means.shape) if step is em_diagonal else unit
    start = jnp.full(n_components, 1 / n_components), means, covariances
    return jax.lax.scan(lambda model, _: step(x, *model), start, length=iterations)


def _responsibilities(log_joint: Array) -> tuple[Array, Array]:
    log_density = jax.nn.logsumexp(log_joint, -1, keepdims=True)
    return jnp.exp(log_joint - log_density), log_density.sum()


def em_whitened(x: Array, weights: Array, means: Array, covariances: Array) -> Any:
    eye = jnp.eye(x.shape[1])
    whiten = jax.vmap(lambda c: solve_triangular(jnp.linalg.cholesky(c), eye, lower=True))(
        covariances
    )
    y = jnp.einsum("kij,nj->nki", whiten, x) - jnp.einsum("kij,kj->ki", whiten, means)
    log_det = jnp.log(jnp.diagonal(whiten, axis1=1, axis2=2)).sum(-1)
    shares, total = _responsibilities(jnp.log(weights) + log_det - 0.5 * (y * y).sum(-1))
    counts = shares.sum(0)
    means = shares.T @ x / counts[:, None]
    centred = x[None] - means[:, None]
    scatter = jnp.einsum("kni,knj->kij", centred * shares.T[..., None], centred)
    return (
        counts / len(x),
        means,
        scatter / counts[:, None, None] + workloads.REG_COVAR * eye,
    ), total


def em_expanded(x: Array, weights: Array, means: Array, covariances: Array) -> Any:
    """Two matrix products on (1, x, x x^T). It cancels on data far from zero."""
    n_components, n_dims = means.shape
    precisions = jnp.linalg.inv(covariances)
    linear = jnp.einsum("kij,kj->ki", precisions, means)
    offset = jnp.log(weights) - 0.5 * (
        jnp.linalg.slogdet(covariances)[1] + (linear * means).sum(-1)
    )
    outer = (x[:, :, None] * x[:, None]).reshape(len(x), -1)
    quadratic = outer @ precisions.reshape(n_components, -1).T
    shares, total = _responsibilities(offset + x @ linear.T - 0.5 * quadratic)
    counts = shares.sum(0)
    means = shares.T @ x / counts[:, None]
    second = (shares.T @ outer).reshape(covariances.shape) / counts[:, None, None]
    covariances = (
        second - means[:, :, None] * means[:, None] + workloads.REG_COVAR * jnp.eye(n_dims)
    )
    return (counts / len(x), means, covariances), total


def em_diagonal(x: Array, weights: Array, means: Array, variances: Array) -> Any:
    """Two matrix products on (x, x^2)."""
    offset = jnp.log(weights) - 0.5 * (jnp.log(variances) + means**2 / variances).sum(-1)
    features = jnp.concatenate([x, x * x], 1)
    coefficients = jnp.concatenate([means / variances, -0.5 / variances], 1)
    shares, total = _responsibilities(offset + features @ coefficients.T)
    counts = shares.sum(0)
    means, squares = jnp.split(shares.T @ features / counts[:, None], 2, 1)
    return (counts / len(x), means, squares - means**2 + workloads.REG_COVAR), total


def posterior(x: Array, y: Array, x_new: Array) -> tuple[Array, Array]:
    def rbf(points: Array) -> Array:
        return jnp.exp(-0.5 * ((x[:, None] - points[None]) ** 2).sum(-1))

    factor = jnp.linalg.cholesky(rbf(x) + workloads.GP_NOISE * jnp.eye(len(x)))
    solved = solve_triangular(factor, jnp.concatenate([y[:, None], rbf(x_new)], 1), lower=True)
    return (solved[:, :1] * solved[:, 1:]).sum(0), 1 - (solved[:, 1:] ** 2).sum(0)


def evidence(logs: Array, x: Array, y: Array) -> tuple[Array, Any]:
    """With its gradient by the logs of the variance, the noise and the length scales."""
    identity = jnp.eye(len(x))

    def matrix(logs: Array) -> Array:
        scaled = x * jnp.exp(-logs[2:])
        distances = ((scaled[:, None] - scaled[None]) ** 2).sum(-1)
        return jnp.exp(logs[0] - 0.5 * distances) + jnp.exp(logs[1]) * identity

    covariance, transpose = jax.vjp(matrix, logs)
    factor = jnp.linalg.cholesky(covariance)
    inverse = cho_solve((factor, True), identity)
    alpha = inverse @ y
    value = -0.5 * y @ alpha - jnp.log(jnp.diagonal(factor)).sum()
    return value, transpose(0.5 * (alpha[:, None] * alpha - inverse))
