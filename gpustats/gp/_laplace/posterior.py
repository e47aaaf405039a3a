"""A posterior for counts or classes, which is that of the working regression at the mode."""

import numpy as np

from gpustats.gp._backend import Call
from gpustats.gp._data import Data
from gpustats.gp._factored import DenseGP
from gpustats.gp._laplace.likelihoods import TRIALS
from gpustats.gp._laplace.objective import LaplaceObjective
from gpustats.gp._records import MEAN, NOISE, Priors
from gpustats.gp._settings import Settings

NO_MODE = "The latent function has no mode within reach", "Give the covariance a smaller variance."


class LaplaceGP(DenseGP):
    """It is `Solved`, and its answers are of the latent function without the offset."""

    def __init__(self, call: Call, data: Data, priors: Priors, settings: Settings) -> None:
        members, rows = np.arange(len(priors.rows)), priors.rows.copy()
        objective = LaplaceObjective(
            call, data, priors.structure, settings.likelihood, members, 1, settings.jitter
        )
        y, self._noise = objective.working(priors.rows)
        self._summary = objective.summary
        rows[:, NOISE], rows[:, MEAN] = 0, rows[:, MEAN] + 0 * self._summary[:, 0]
        x, y = data.x[:, :TRIALS], np.where(np.isnan(data.y), np.nan, np.nan_to_num(y))
        working = data._replace(x=x, y=y, point_noise=np.nan_to_num(self._noise, nan=1.0))
        super().__init__(call, working, priors._replace(rows=rows), settings)

    def summarised(self, call: Call) -> np.ndarray:
        return self._summary

    def held_out(self, call: Call, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().held_out(call, self._noise)
