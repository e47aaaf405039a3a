"""The two kinds of model over (B, D, P) arrays of particles, for the step that the noise is at."""

from typing import Any, NamedTuple

import numpy as np

from gpustats.distributions._gaussian import factors
from gpustats.distributions._noise import Noise
from gpustats.smc import linear_gaussian
from gpustats.smc._records import Structure
from gpustats.smc._reference.playback import Playback
from gpustats.smc._tracing.program import Program
from gpustats.smc.model import Model


class Values(NamedTuple):
    values: np.ndarray


def _values(model: Model) -> Values:
    return Values(model._values)


def tables(structure: Structure, dtype: np.dtype) -> tuple[Any, ...]:
    """How to build the numbers of the model that `advance` and `simulate` take."""
    return (_values if isinstance(structure, Program) else linear_gaussian.factored,)


def density_tables(structure: Structure, dtype: np.dtype) -> tuple[Any, ...]:
    """The same for `paths`."""
    return (_values if isinstance(structure, Program) else linear_gaussian.density,)


def dynamics_of(
    structure: Structure, model: Any, data: np.ndarray, steps: np.ndarray
) -> "Linear | Traced":
    """`data` is (B, T, columns), and `steps` the (B, T) numbers of the steps."""
    return (
        Traced(structure, model, data, steps)
        if isinstance(structure, Program)
        else Linear(model, data)
    )


class Linear:
    def __init__(self, model: Any, observations: np.ndarray) -> None:
        self._model, self._observations = model, observations

    def initial(self, noise: Noise) -> np.ndarray:
        mean = self._model.initial_mean
        return mean[..., None] + self._model.initial_factor @ _normals(noise, 0, mean.shape[-1])

    def advance(self, particles: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """The moved particles, and their log densities of the channels that are not missing."""
        model, observation = self._model, self._observations[:, noise.i]
        particles = self._transition(particles, noise)
        seen, whitener = ~np.isnan(observation), model.observation_whitener
        residuals = observation[..., None] - model.observation_matrix @ particles
        if not seen.all():
            covariance = linear_gaussian.isolate(model.observation_covariance, seen)
            whitener = factors.whitener(factors.cholesky(covariance))
            residuals = np.where(seen[..., None], residuals, 0)
        constant = factors.log_normaliser(whitener) + 0.5 * factors.LOG_2PI * (~seen).sum(axis=1)
        return particles, constant[:, None] - 0.5 * ((whitener @ residuals) ** 2).sum(axis=1)

    def simulate(self, particles: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        particles, observing = self._transition(particles, noise), self._model.observation_matrix
        normals = _normals(noise, -(-particles.shape[1] // 4) * 4, observing.shape[1])
        errors = np.linalg.solve(self._model.observation_whitener, normals)
        return particles, observing @ particles + errors

    def log_density(self, following: np.ndarray, particles: np.ndarray, i: int) -> np.ndarray:
        """Of each of (B, D, M) states at step i from each particle: (B, M, P), up to a constant."""
        expected = self._model.transition_matrix @ particles
        residuals = following.mT[..., None] - expected[:, None]
        return -0.5 * ((self._model.process_whitener[:, None] @ residuals) ** 2).sum(axis=2)

    def _transition(self, particles: np.ndarray, noise: Noise) -> np.ndarray:
        normals = _normals(noise, 0, particles.shape[1])
        return self._model.transition_matrix @ particles + self._model.process_factor @ normals


def _normals(noise: Noise, first: int, count: int) -> np.ndarray:
    return np.stack([noise.standard("normal", first + d) for d in range(count)], axis=1)


class Traced:
    def __init__(
        self, program: Program, model: Values, data: np.ndarray, steps: np.ndarray
    ) -> None:
        self._program, self._inputs = program, (model.values, data, steps)
        self._playbacks: dict[str, Playback] = {}

    def initial(self, noise: Noise) -> np.ndarray:
        return _stacked(self._playback("initial").run(0, noise), noise.shape)

    def advance(self, particles: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        *state, log_weights = self._playback("advance").run(noise.i, noise, particles)
        return _stacked(state, noise.shape), log_weights

    def simulate(self, particles: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        drawn = _stacked(self._playback("simulate").run(noise.i, noise, particles), noise.shape)
        return drawn[:, : particles.shape[1]], drawn[:, particles.shape[1] :]

    def log_density(self, following: np.ndarray, particles: np.ndarray, i: int) -> np.ndarray:
        pairs = particles[:, :, None], following[..., None]
        return self._playback("density").run(i, None, *pairs)[0]

    def _playback(self, name: str) -> Playback:
        if name not in self._playbacks:
            self._playbacks[name] = Playback(getattr(self._program, name), *self._inputs)
        return self._playbacks[name]


def _stacked(entries: list[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    stacked = np.empty((shape[0], len(entries), shape[1]))
    for d, entry in enumerate(entries):
        stacked[:, d] = entry
    return stacked
