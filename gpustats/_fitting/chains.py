"""Random-walk Metropolis chains on a noisy, unbiased estimate of the likelihood."""

from collections.abc import Callable

import numpy as np

from gpustats._fitting.priors import Prior
from gpustats._runtime.progress import Progress
from gpustats.distributions._gaussian import factors

_FIRST_STEP = 0.1  # the deviation of a proposal in the prior's units, until it has been tuned
_TARGET = 0.25  # acceptance rate while tuning
# The share of the warm-up that finds a step for each parameter alone, the acceptance rate that it
# aims at, and its first gain: the logarithm of a step moves by that times the miss in the rate.
_ONE_AT_A_TIME, _TARGET_ALONE, _FIRST_GAIN = 0.1, 0.3, 8
# The shares after which the proposal takes the shape of the latest draws. Tuning ends with them.
_WINDOWS = (0.2, 0.35, 0.6, 0.75)


class Chains:
    """`free` is (..., chains, K), and each data set's chains share the shape of a proposal."""

    def __init__(
        self,
        prior: Prior,
        estimate: Callable[[np.ndarray], np.ndarray],
        free: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._prior, self._estimate, self._rng = prior, estimate, rng
        self.free, self._log_prior = free, prior.log_density(free)
        self.n_failed = np.zeros(free.shape[:-1], np.int64)
        self.log_likelihood = self._usable_estimate(free)
        self._factor = np.diag(prior.units(rng))
        self._scale = np.full((*free.shape[:-1], 1), _FIRST_STEP)

    def move(self) -> np.ndarray:
        """Returns which chains accepted."""
        return self._try(self._scale * self._rng.standard_normal(self.free.shape) @ self._factor.mT)

    def _try(self, steps: np.ndarray) -> np.ndarray:
        proposed = self.free + steps
        log_prior = self._prior.log_density(proposed)
        allowed = log_prior > -np.inf
        estimates = self._estimate(
            self._prior.values(np.where(allowed[..., None], proposed, self.free))
        )
        self.n_failed += allowed & np.isnan(estimates)
        gain = (estimates + log_prior) - (self.log_likelihood + self._log_prior)
        accepted = -self._rng.standard_exponential(gain.shape) < gain
        self.free = np.where(accepted[..., None], proposed, self.free)
        self._log_prior = np.where(accepted, log_prior, self._log_prior)
        self.log_likelihood = np.where(accepted, estimates, self.log_likelihood)
        return accepted

    def warm_up(self, n_moves: int, progress: Progress) -> None:
        """While the proposal is tuned, each chain's estimate is drawn afresh before every move.

        Otherwise a lucky estimate would hold a chain still, and its steps would shrink to nothing
        in the attempt to raise its acceptance. The moves after the tuning are exact.
        """
        ends, window = [round(share * n_moves) for share in _WINDOWS], []
        first = round(_ONE_AT_A_TIME * n_moves)
        self._find_steps(first, progress)
        for i in range(first, n_moves):
            if i < ends[-1]:
                self.log_likelihood = self._usable_estimate(self.free)
                window.append(self.free)
            accepted = self.move()
            if i < ends[-1]:
                # A chain that has yet to find a possible point looks ever further.
                accepted |= np.isneginf(self.log_likelihood) & (self._scale[..., 0] < 1)
                self._scale *= np.exp((accepted[..., None] - _TARGET) / np.sqrt(len(window) + 1))
            if i + 1 in ends[:-1] and len(window) >= 10:
                self._reshape(np.array(window))
                window = []
            progress.advance()
        self._scale[...] = np.median(self._scale, axis=-2, keepdims=True) if self._scale.size else 0

    def _find_steps(self, n_moves: int, progress: Progress) -> None:
        """A prior may be wider than the posterior by any factor, and by another for each parameter.

        So the chains take turns to move each parameter alone. Its step changes tenfold or more a
        move, and by ever less once it has begun to overshoot (Kesten's rule).
        """
        *batch, n_chains, size = self.free.shape
        steps = np.tile(_FIRST_STEP * factors.diagonal(self._factor), (*batch, 1, 1))
        turns, direction = np.zeros((2, *steps.shape))
        for i in range(n_moves):
            self.log_likelihood = self._usable_estimate(self.free)
            moving = np.eye(size)[(i + np.arange(n_chains)) % size]
            # A chain that has yet to find a possible point says nothing of the steps.
            voting = moving * np.isfinite(self.log_likelihood)[..., None]
            accepted = self._try(moving * steps * self._rng.standard_normal(self.free.shape))
            misses = (voting * (accepted[..., None] - _TARGET_ALONE)).sum(axis=-2, keepdims=True)
            misses /= np.maximum(voting.sum(axis=-2, keepdims=True), 1)
            turns += misses * direction < 0
            direction = np.where(misses, misses, direction)
            steps *= np.exp(np.minimum(_FIRST_GAIN / (1 + turns) * misses, _FIRST_GAIN / 3))
            progress.advance()
        if n_moves:
            self._factor, self._scale[...] = steps * np.eye(size), 0.5 / np.sqrt(size)

    def _usable_estimate(self, free: np.ndarray) -> np.ndarray:
        return np.fmax(self._estimate(self._prior.values(free)), -np.inf)

    def _reshape(self, window: np.ndarray) -> None:
        """By the chains' mean correlation and median variances, which no stray chain dominates."""
        size = window.shape[-1]
        centred = np.moveaxis(window - window.mean(axis=0), 0, -1)
        each = centred @ centred.mT / len(window)
        variances = factors.diagonal(each)
        deviations = np.sqrt(np.where(variances > 0, variances, np.inf))
        correlation = (each / deviations[..., None] / deviations[..., None, :]).mean(axis=-3)
        doubt = size / (size + len(window) * window.shape[-2] / 10)
        correlation = (1 - doubt) * correlation + doubt * np.eye(size)
        typical = np.sqrt(np.median(variances, axis=-2))
        moved = (typical > 0).all(axis=-1)[..., None, None]
        self._factor = np.where(
            moved, typical[..., None] * factors.cholesky(correlation), self._factor
        )
        self._scale = np.where(moved, 2.38 / np.sqrt(size), self._scale)
