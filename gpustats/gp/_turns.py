"""A fit's search. With predictors it takes turns: the hyperparameters for the residuals, and then
the coefficients for those hyperparameters. Each turn gains, and the two hardly interact."""

import functools
from typing import Any

import numpy as np

from gpustats._fitting.lbfgs import StoppingRule
from gpustats._fitting.stopping import FINE_GAIN, Stop
from gpustats._fitting.surface import Ascent
from gpustats._runtime import checks
from gpustats._runtime.arrays import as_parameter
from gpustats._runtime.progress import Progress
from gpustats.gp import _solvers
from gpustats.gp._backend import Call
from gpustats.gp._bounds import Bounds
from gpustats.gp._priors import Prior, require_covariance
from gpustats.gp._records import MEAN
from gpustats.gp._scales import Owners
from gpustats.gp._search import Fitter
from gpustats.gp._trend import COLLINEAR, Basis
from gpustats.gp._vecchia.sets import Memo
from gpustats.gp.posterior import Posterior

_MOST_TURNS = 100


def for_members(prior: Prior, shared: bool | np.ndarray) -> Prior:
    """From the hyperparameters of the pools, or of them all."""
    require_covariance(covariance := prior[0])
    if shared is False:
        return prior
    shapes = covariance.batch_shape, *map(np.shape, prior[1:])
    if {*shapes} - {(), () if shared is True else (shared.max() + 1,)}:
        raise ValueError("shared needs hyperparameters with no batch axes, or one for each key.")
    noise, mean = (as_parameter(own, "noise or mean") for own in prior[1:])
    return (
        covariance[shared] if shapes[0] else covariance,
        noise[shared] if noise.ndim else noise,
        mean[shared] if mean.ndim else mean,
    )


class Search:
    def __init__(
        self,
        call: Call,
        owners: Owners,
        shared: bool | np.ndarray,
        held: list[str],
        bounds: Bounds,
        rule: StoppingRule,
        bar: Progress,
    ) -> None:
        self._call, self._owners, self._shared, self._held = call, owners, shared, held
        self._bounds, self._rule, self._bar, self._memo = bounds, rule, bar, Memo()

    def run(
        self, start: Posterior, n_init: int | None, guess_noise: bool, unusable: np.ndarray
    ) -> tuple[Ascent, Any]:
        """The outcome and the hyperparameters, in the owners' shape."""
        unusable = unusable.ravel()
        if start._settings.n_predictors:
            fitter, found = self._in_turns(start, n_init, guess_noise, unusable)
        else:
            fitter = self._fitter(start, n_init, guess_noise)
            found = fitter.run(self._rule, self._bar)
        found = fitter.verify(found)
        found.stop[unusable], found.value[unusable] = Stop.FAILED, np.nan
        shaped = Ascent._make(own.reshape(self._owners.shape + own.shape[1:]) for own in found)
        return shaped, fitter.hyperparameters(found)

    def _fitter(self, start: Posterior, n_init: int | None, guess_noise: bool = False) -> Fitter:
        fitter = Fitter(
            self._call, start, self._owners, self._held, n_init, guess_noise, self._memo
        )
        fitter.limit(self._bounds)
        return fitter

    def _in_turns(
        self, start: Posterior, n_init: int | None, guess_noise: bool, unusable: np.ndarray
    ) -> tuple[Fitter, Ascent]:
        """A fitter for the last residuals, and where it stands."""
        basis, owners = Basis(start._data, start._settings.n_predictors), self._owners
        is_lost = basis.is_collinear & ~unusable[owners.of_members]
        checks.report_failures(is_lost.reshape(start.batch_shape), *COLLINEAR)
        settings, counts = start._settings._replace(n_predictors=0), basis.plain.member_rows()[1]
        y = np.where(basis.is_collinear.repeat(counts), np.nan, basis.plain.y)
        plain = start._changed(_data=basis.plain._replace(y=y), _settings=settings)
        solve = functools.partial(_solvers.solved, self._call, settings, memo=self._memo)
        fitter = self._fitter(plain, n_init, guess_noise)
        found = fitter.run(self._rule, self._bar)
        for turn in range(_MOST_TURNS + 1):
            going = found._replace(stop=np.full_like(found.stop, Stop.RUNNING))
            covariance, noise, _ = for_members(fitter.hyperparameters(going), self._shared)
            levels = np.nan_to_num(found.points[owners.of_members, MEAN]).repeat(counts)
            residuals, found.points[:, MEAN] = plain._data._replace(y=plain._data.y - levels), 0
            plain = plain._under((covariance, noise, 0.0))
            step = basis.step(residuals, plain._rows(), solve, self._call)
            plain = plain._changed(_data=basis.less(residuals, step.change))
            gains = owners.pooled(np.add, np.nan_to_num(step.gain))
            own = np.flatnonzero((gains >= FINE_GAIN) & (found.n_iter < self._rule.max_iter))
            if self._bar.interrupted or not len(own) or turn == _MOST_TURNS:
                break
            # The first race saw the residuals of ordinary least squares, which may have misled it.
            fitter = self._fitter(plain, 1 if turn else n_init)
            more = fitter.run(self._rule, self._bar, own)
            found = found.continued(own, more) if turn else found.replaced(own, more)
        is_short = (gains >= 100 * FINE_GAIN) & (found.stop == Stop.CONVERGED)
        found.stop[is_short] = Stop.INTERRUPTED if self._bar.interrupted else Stop.MAX_ITER
        found.stop[owners.pooled(np.logical_and, basis.is_collinear)] = Stop.FAILED
        return self._fitter(plain, 1), found
