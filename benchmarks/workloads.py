"""The benchmark's shapes and seeded inputs, and the least work that each needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpustats import mixture

REG_COVAR = 1e-4
GP_NOISE = 0.01
SIR = {"population": 763, "beta": 2.0, "gamma": 0.5, "size": 20, "n_substeps": 4}
NUTS = {"n_chains": 4, "n_warmup": 500, "n_draws": 500}
SMC_DECAY, SMC_PROCESS_DEVIATION, SMC_OBSERVATION_DEVIATION = 0.9, 0.1, 0.5


@dataclass(frozen=True)
class Workload:
    name: str
    job: str
    shape: dict[str, int]
    target: float  # the ratio to reach, or 0

    @property
    def is_small(self) -> bool:
        """These measure latency, so they are timed with check=False: the peers check nothing."""
        return "-small" in self.name

    @property
    def repeats(self) -> int:
        """How many times one call does the job."""
        if not self.job.startswith("em"):
            return 1
        return 50 if self.shape["N"] < 10_000 else 20

    def inputs(self) -> tuple[np.ndarray, ...]:
        return _JOBS[self.job][0](np.random.default_rng(0), *self.shape.values())

    def cost(self) -> tuple[float, float]:
        """The bytes that the job must move, and its arithmetic operations."""
        return _JOBS[self.job][1](*self.shape.values())


def _with_odd_twin(name: str, job: str, target: float, odd: dict, **shape: int) -> list[Workload]:
    """At a shape that suits no tile, two thirds of the ratio must remain."""
    twin = Workload(f"{name}-odd", job, shape | odd, round(target * 2 / 3, 1 + (target <= 1)))
    return [Workload(name, job, shape, target), twin]


_HMM_BATCH = {"B": 16_384, "T": 1024, "S": 16, "V": 32}
_HMM_LONG = {"B": 1, "T": 10_000_000, "S": 4, "V": 4}
_HMM_ODD = {"T": 1001, "S": 13}
_GP_ODD = {"N": 53, "M": 41, "D": 7}
_SMC_MANY = {"B": 1024, "P": 1024, "T": 256, "D": 4, "E": 2}
_SMC_ODD = {"P": 1000, "D": 7, "E": 3}
_KALMAN_ODD = {"B": 60_001, "T": 251, "D": 5}

WORKLOADS = [
    *_with_odd_twin("normal-diag", "sample", 1.8, {"D": 251}, B=262_144, D=256),
    *_with_odd_twin(
        "normal-mixture", "sample_mixture", 1.6, {"K": 13, "D": 101}, B=32_768, K=10, D=128
    ),
    *_with_odd_twin("normal-small", "sample_mixture", 2.5, {"K": 7, "D": 53}, B=1024, K=5, D=64),
    *_with_odd_twin("normal-diag-gradient", "sample_gradient", 1, {"D": 251}, B=262_144, D=256),
    *_with_odd_twin(
        "normal-mixture-gradient",
        "sample_mixture_gradient",
        1,
        {"K": 13, "D": 101},
        B=32_768,
        K=10,
        D=128,
    ),
    *_with_odd_twin("gmm-tall", "em", 14, {"D": 7, "K": 6}, N=10_000_000, D=8, K=5),
    *_with_odd_twin("gmm-small", "em", 4, {"D": 7, "K": 6}, N=4096, D=8, K=5),
    *_with_odd_twin("gmm-many", "em_many", 12, {"N": 997, "D": 5}, B=4096, N=1000, D=4, K=3),
    *_with_odd_twin("gmm-wide", "em", 4, {"D": 29, "K": 61}, N=1_000_000, D=32, K=64),
    *_with_odd_twin(
        "gmm-diag", "em_diagonal", 3.5, {"D": 101, "K": 1000}, N=1_000_000, D=128, K=1024
    ),
    *_with_odd_twin(
        "gmm-diag-far", "em_diagonal_far", 1, {"D": 101, "K": 1000}, N=1_000_000, D=128, K=1024
    ),
    *_with_odd_twin("gmm-student", "em_heavy", 0.67, {"D": 15, "K": 19}, N=1_000_000, D=16, K=20),
    *_with_odd_twin("hmm-batch", "forward", 10, _HMM_ODD, **_HMM_BATCH),
    *_with_odd_twin("hmm-small", "forward", 6, {"T": 131, "S": 13}, B=64, T=128, S=16, V=32),
    *_with_odd_twin("hmm-batch-em", "counts", 12, _HMM_ODD, **_HMM_BATCH),
    *_with_odd_twin("hmm-batch-viterbi", "viterbi", 8, _HMM_ODD, **_HMM_BATCH),
    *_with_odd_twin("hmm-states", "forward", 3, {"B": 4001, "S": 250}, B=4096, T=512, S=256, V=64),
    *_with_odd_twin("hmm-long", "forward_long", 8, {"T": 9_999_991, "S": 5}, **_HMM_LONG),
    *_with_odd_twin("hmm-long-em", "counts_long", 16, {"T": 9_999_991, "S": 5}, **_HMM_LONG),
    *_with_odd_twin("hmm-left-to-right", "forward_sparse", 0.25, _HMM_ODD, **_HMM_BATCH),
    *_with_odd_twin(
        "hmm-ragged", "forward_ragged", 0.5, {"S": 5, "D": 3}, B=16_384, T=10_000, S=4, D=4
    ),
    *_with_odd_twin("hmm-tracks", "tracks", 6, {"B": 4001, "T": 1001, "S": 4}, B=4096, T=1024, S=3),
    *_with_odd_twin("gp-many", "posterior", 9, _GP_ODD, B=16_384, N=64, M=64, D=4),
    *_with_odd_twin("gp-small", "posterior", 5, _GP_ODD, B=16, N=64, M=32, D=4),
    *_with_odd_twin(
        "gp-mid", "posterior", 2.5, {"N": 451, "M": 499, "D": 7}, B=256, N=512, M=512, D=8
    ),
    *_with_odd_twin("gp-fit-many", "evidence", 10, {"N": 109, "D": 7}, B=4096, N=128, D=4),
    *_with_odd_twin("gp-fit-large", "evidence", 2, {"N": 15_013, "D": 7}, B=1, N=16_384, D=8),
    *_with_odd_twin("gp-series", "evidence_series", 20, {"B": 7001, "N": 2503}, B=8192, N=2048),
    *_with_odd_twin("smc-many", "filter", 8, _SMC_ODD, **_SMC_MANY),
    *_with_odd_twin("smc-small", "filter", 2.5, _SMC_ODD, B=64, P=1024, T=1, D=4, E=2),
    *_with_odd_twin(
        "smc-large", "filter", 4, {"P": 3_999_971, "D": 7, "E": 3}, B=1, P=2**22, T=64, D=4, E=2
    ),
    *_with_odd_twin("smc-traced", "filter_traced", 0.83, _SMC_ODD, **_SMC_MANY),
    *_with_odd_twin("smc-sir", "epidemic", 5, {"B": 1001, "P": 900}, B=1024, P=1024, T=14),
    *_with_odd_twin("kalman-many", "kalman", 15, _KALMAN_ODD, B=65_536, T=256, D=4),
    *_with_odd_twin(
        "kalman-many-gradient", "kalman_gradient", 7, _KALMAN_ODD, B=65_536, T=256, D=4
    ),
    *_with_odd_twin(
        "kalman-seasonal", "kalman_seasonal", 8, {"T": 233, "D": 8}, B=16_384, T=240, D=13
    ),
    *_with_odd_twin("kalman-long", "kalman_long", 15, {"T": 999_983, "D": 5}, B=1, T=10**6, D=4),
    *_with_odd_twin("density-peaks", "spots", 30, {"B": 500_009, "N": 49}, B=10**6, N=25),
    *_with_odd_twin(
        "density-logistic", "nuts", 40, {"B": 1001, "N": 173, "D": 7}, B=1024, N=200, D=5
    ),
]

Inputs = tuple[np.ndarray, ...]
Generator = np.random.Generator


def _gaussians(rng: Generator, *shape: int) -> Inputs:
    """mean and log_var."""
    return rng.standard_normal(shape, np.float32), rng.random(shape, np.float32) - 0.5


def _gaussian_mixtures(rng: Generator, rows: int, components: int, dims: int) -> Inputs:
    return *_gaussians(rng, rows, components, dims), rng.standard_normal(components, np.float32)


def _with_upstream(
    make: Callable[..., Inputs], n_scalars: int, rng: Generator, *shape: int
) -> Inputs:
    """The parameters, the gradients for z and log_q, and for a mixture each draw's loss."""
    rows, dims = shape[0], shape[-1]
    return (
        *make(rng, *shape),
        rng.standard_normal((rows, dims), np.float32),
        *rng.standard_normal((n_scalars, rows), np.float32),
    )


def clusters(rng: Generator, rows: int, dims: int, components: int, apart: float = 3) -> Inputs:
    """Rows from unit clusters about 1.4 `apart` deviations apart, and means to start from."""
    centres = rng.standard_normal((components, dims), np.float32) * np.float32(apart / dims**0.5)
    x = rng.standard_normal((rows, dims), np.float32) + centres[rng.integers(components, size=rows)]
    return x, centres + 0.1 * rng.standard_normal(centres.shape, np.float32)


def _many_clusters(rng: Generator, count: int, *shape: int) -> Inputs:
    return tuple(map(np.stack, zip(*(clusters(rng, *shape) for _ in range(count)), strict=True)))


def unit_mixture(means: np.ndarray, kind: str) -> mixture.Model:
    """Equal weights and unit covariances."""
    k, d = means.shape[-2:]
    unit = {
        "full": [np.eye(d)] * k,
        "tied": np.eye(d),
        "diag": np.ones((k, d)),
        "spherical": np.ones(k),
    }
    return mixture.Model.from_logits(np.zeros(k), means, unit[kind], kind)


def sequences(rng: Generator, count: int, steps: int, states: int, symbols: int) -> Inputs:
    """Symbols, then the initial, transition and emission probabilities."""
    initial = rng.dirichlet(np.ones(states))
    transition = 0.5 * np.eye(states) + 0.5 * rng.dirichlet(np.ones(states), states)
    emission = rng.dirichlet(np.ones(symbols), states)
    return rng.integers(symbols, size=(count, steps), dtype=np.int32), initial, transition, emission


def _ragged_series(rng: Generator, count: int, longest: int, states: int, dims: int) -> Inputs:
    """Rows, the states' means, and lengths that are uniform in their logarithm."""
    lengths = np.exp(rng.uniform(np.log(10), np.log(longest), count)).astype(int)
    lengths[: -lengths.sum() % count] += 1  # so that the rows also make equal sequences
    return *clusters(rng, lengths.sum(), dims, states), lengths


def _tracks(rng: Generator, count: int, steps: int, states: int) -> Inputs:
    """Steps and turns, and a predictor; then the states' shapes, scales, directions and
    concentrations, and the transitions' coefficients. All are float64."""
    moves = np.stack([rng.gamma(2, 1, (count, steps)), rng.vonmises(0, 1, (count, steps))], axis=-1)
    ends = (1, 3), (0.3, 2), (0, 0), (0.2, 3)
    coefficients = np.multiply.outer([-2, 0.3], 1 - np.eye(states))
    return (
        moves,
        rng.standard_normal((count, steps, 1)),
        *(np.linspace(*own, states) for own in ends),
        coefficients,
    )


def regressions(rng: Generator, count: int, points: int, dims: int) -> Inputs:
    """x and y, in float64."""
    x = rng.standard_normal((count, points, dims))
    return x, np.sin(x).sum(axis=-1) + 0.1 * rng.standard_normal((count, points))


def _predictions(rng: Generator, count: int, points: int, new_points: int, dims: int) -> Inputs:
    """x, y and x_new."""
    inputs = *regressions(rng, count, points, dims), rng.standard_normal((count, new_points, dims))
    return tuple(array.astype(np.float32) for array in inputs)


def light_curves(rng: Generator, count: int) -> Inputs:
    """Times, values and lengths of series of 20 to 100 points over 100 days. They are drawn from
    Matern 3/2 processes with noise, whose hyperparameters are uniform in their logarithms."""
    lengths, times = rng.integers(20, 101, count), rng.uniform(0, 100, (count, 100))
    exists = np.arange(100) < lengths[:, None]
    times = np.sort(np.where(exists, times, 100), axis=1)
    scale, variance, noise = np.exp(
        rng.uniform(*np.log([[1, 0.1, 0.003], [50, 10, 1]]), (count, 3))
    ).T
    # The process and its slope are a Markov chain, here in units of their deviations.
    values, (level, slope) = np.empty((count, 100)), rng.standard_normal((2, count))
    for i, s in enumerate(np.diff(times, prepend=0).T * 3**0.5 / scale):
        decay, (u, v) = np.exp(-s), rng.standard_normal((2, count))
        own = np.sqrt(np.maximum(1 - decay**2 * (1 + 2 * s + 2 * s * s), 1e-15))
        joint = 2 * (s * decay) ** 2 / own
        rest = np.sqrt(np.maximum(1 - decay**2 * (1 - 2 * s + 2 * s * s) - joint**2, 0))
        level, slope = (
            decay * ((1 + s) * level + s * slope) + own * u,
            decay * ((1 - s) * slope - s * level) + joint * u + rest * v,
        )
        values[:, i] = variance**0.5 * level + noise**0.5 * rng.standard_normal(count)
    return times[exists], values[exists], lengths


def _series(rng: Generator, count: int, _: int, steps: int, states: int, observed: int) -> Inputs:
    """Observations of a linear-Gaussian model, and its observation matrix."""
    matrix = 0.5 * rng.standard_normal((observed, states))
    state, observations = rng.standard_normal((count, states)), np.empty((count, steps, observed))
    for t in range(steps):
        state = SMC_DECAY * state + SMC_PROCESS_DEVIATION * rng.standard_normal(state.shape)
        noise = SMC_OBSERVATION_DEVIATION * rng.standard_normal((count, observed))
        observations[:, t] = state @ matrix.T + noise
    return observations.astype(np.float32), matrix.astype(np.float32)


def outbreaks(rng: Generator, count: int, _: int, steps: int) -> Inputs:
    """Noisy counts of the infected, from epidemics that start with one case and take off."""
    h, size = 1 / SIR["n_substeps"], SIR["size"]
    susceptible, infected = np.full(8 * count, SIR["population"] - 1), np.ones(8 * count, int)
    counts = np.empty((8 * count, steps, 1), np.float32)
    for t in range(steps):
        for _ in range(SIR["n_substeps"]):
            cases = rng.binomial(
                susceptible, -np.expm1(-h * SIR["beta"] * infected / SIR["population"])
            )
            susceptible -= cases
            infected += cases - rng.binomial(infected, -np.expm1(-h * SIR["gamma"]))
        counts[:, t, 0] = rng.negative_binomial(size, size / (size + infected + 1e-6))
    return (counts[susceptible < SIR["population"] / 2][:count],)


def waves(rng: Generator, *shape: int) -> Inputs:
    """Times in order, about 0.3 apart, and a noisy sine of them."""
    times = rng.exponential(0.3, shape).cumsum(axis=-1)
    return times[..., None], np.sin(times) + 0.1 * rng.standard_normal(shape)


def _linear_models(rng: Generator, count: int, steps: int, states: int) -> Inputs:
    """Observations with gaps; each series' transition and variances, the last being the noise's;
    and the loading. The state starts as a standard normal."""
    y = np.where(rng.random((count, steps)) < 0.05, np.nan, rng.standard_normal((count, steps)))
    variances = np.exp(rng.uniform(-3, 0, (count, states + 1)))
    transitions = 0.9 * np.linalg.qr(rng.standard_normal((count, states, states)))[0]
    return y, transitions, variances, rng.standard_normal(states)


def _seasonal_models(rng: Generator, count: int, steps: int, states: int) -> Inputs:
    """The same with one transition, for a level, a slope and a season, which alone have shocks."""
    y, _, variances, _ = _linear_models(rng, count, steps, 3)
    transition = np.eye(states, k=-1)
    transition[:3] = 0
    transition[0, :2] = transition[1, 1] = 1
    transition[2, 2:] = -1
    return y, transition, variances, np.eye(states)[0] + np.eye(states)[2]


def spot(side: int, point: Any, xp: Any = np) -> Any:
    """The mean counts on a square of pixels. The point has the spot's log height, its centre, its
    log width and the log background."""
    height, down, across, width, background = (point[..., i, None] for i in range(5))
    row, column = np.divmod(np.arange(side * side), side)
    squares = (row - down) ** 2 + (column - across) ** 2
    return xp.exp(height - 0.5 * squares * xp.exp(-2 * width)) + xp.exp(background)


def spot_start(side: int) -> np.ndarray:
    return np.array([np.log(200), side // 2, side // 2, 0, np.log(10)])


def _spots(rng: Generator, count: int, pixels: int) -> Inputs:
    side = round(pixels**0.5)
    means = spot(side, spot_start(side) + rng.uniform(-0.3, 0.3, (count, 5)))
    return (rng.poisson(means).astype(float),)


def _outcomes(rng: Generator, count: int, rows: int, dims: int) -> Inputs:
    """Predictors, and the answers of logistic regressions whose weights are standard normal."""
    x = rng.standard_normal((count, rows, dims))
    logits = np.vecdot(x, rng.standard_normal((count, 1, dims)))
    return x, 1.0 * (logits + rng.logistic(size=logits.shape) > 0)


def _kalman_cost(
    passes: int, per_entry: int, count: int, steps: int, states: int
) -> tuple[int, int]:
    """An operation in float64 counts as two."""
    return 8 * count * steps, 2 * passes * count * steps * per_entry * states**2


_PER_NORMAL = 45  # operations for one draw: a quarter of a Philox call, and Box-Muller


def _em_cost(rows: int, dims: int, components: int) -> tuple[int, int]:
    return 4 * rows * dims, rows * components * (2 * dims * dims + 8 * dims + 8)


def _chain_cost(
    moved: int, per_pair: int, count: int, steps: int, states: int, _: int
) -> tuple[int, int]:
    return moved * count * steps, per_pair * count * steps * states**2


def _filter_cost(
    count: int, particles: int, steps: int, states: int, observed: int
) -> tuple[int, int]:
    """Particles that outgrow the cache are read and written at each step."""
    spilled = 8 * particles * states * (particles > 2**20)
    each = states * (_PER_NORMAL + 3 * states + 2 * observed + 8) + observed**2
    return count * steps * (4 * (observed + 2 * states) + spilled), count * particles * steps * each


_JOBS = {
    "sample": (_gaussians, lambda B, D: (12 * B * D, _PER_NORMAL * B * D)),
    "sample_mixture": (
        _gaussian_mixtures,
        lambda B, K, D: (4 * B * D * (2 * K + 1), B * D * (_PER_NORMAL + 6 * K)),
    ),
    "sample_gradient": (
        partial(_with_upstream, _gaussians, 1),
        lambda B, D: (28 * B * D, 2 * _PER_NORMAL * B * D),
    ),
    "sample_mixture_gradient": (
        partial(_with_upstream, _gaussian_mixtures, 2),
        lambda B, K, D: (4 * B * D * (6 * K + 2), B * D * (2 * _PER_NORMAL + 20 * K)),
    ),
    "em": (clusters, _em_cost),
    "em_many": (_many_clusters, lambda B, N, D, K: _em_cost(B * N, D, K)),
    "em_diagonal": (clusters, lambda N, D, K: (4 * N * D, 8 * N * K * D)),
    "em_diagonal_far": (partial(clusters, apart=30), lambda N, D, K: (4 * N * D, 4 * N * K * D)),
    "em_heavy": (clusters, lambda N, D, K: np.multiply(_em_cost(N, D, K), 2)),
    "tracks": (_tracks, lambda B, T, S: (24 * B * T, 2 * B * T * S * (100 + 30 * S))),
    "forward": (sequences, partial(_chain_cost, 4, 2)),
    "forward_long": (sequences, partial(_chain_cost, 4, 2)),
    "forward_sparse": (sequences, lambda B, T, S, V: (4 * B * T, 4 * B * T * S)),
    "forward_ragged": (
        _ragged_series,
        lambda B, T, S, D: np.multiply((4 * D, S * (2 * S + 3 * D)), B * T / np.log(T / 10)),
    ),
    "counts": (sequences, partial(_chain_cost, 4, 6)),
    "counts_long": (sequences, partial(_chain_cost, 4, 6)),
    "viterbi": (sequences, partial(_chain_cost, 12, 4)),
    "posterior": (
        _predictions,
        lambda B, N, M, D: (
            4 * B * (N + M) * (D + 2),
            B * (N**3 / 3 + N * N * M + (N * N / 2 + N * M) * (3 * D + 4)),
        ),
    ),
    "evidence": (
        regressions,
        lambda B, N, D: (8 * B * N * (D + 1), B * (N**3 + N * N * (4 * D + 30))),
    ),
    "evidence_series": (waves, lambda B, N: (16 * B * N, 2 * 400 * B * N)),
    "filter": (_series, _filter_cost),
    "filter_traced": (_series, _filter_cost),
    "kalman": (_linear_models, lambda B, T, D: _kalman_cost(1, 3 * D + 5, B, T, D)),
    "kalman_gradient": (_linear_models, lambda B, T, D: _kalman_cost(2, 3 * D + 5, B, T, D)),
    "kalman_seasonal": (_seasonal_models, partial(_kalman_cost, 2, 3)),
    "kalman_long": (_linear_models, lambda B, T, D: _kalman_cost(1, 3 * D + 5, B, T, D)),
    "spots": (_spots, lambda B, N: (8 * B * (N + 25), 2 * 6 * 250 * B * N)),  # six passes
    "nuts": (_outcomes, lambda B, N, D: (16_000 * B * D, 2 * 24_000 * B * N * (4 * D + 100))),
    "epidemic": (outbreaks, lambda B, P, T: (20 * B * T, 32 * _PER_NORMAL * B * P * T)),
}
