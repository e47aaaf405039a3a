"""scikit-learn's kernel objects as our covariances."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.gaussian_process import kernels

from gpustats.gp import covariances, model


class UntranslatableError(ValueError):
    pass


class Translation(NamedTuple):
    covariance: model.Covariance
    # For each run of the kernel's theta: a part, its hyperparameter, and the power that ours is.
    theta: list[tuple[int, str, int]]

    def _places(self) -> dict[tuple[int, str], int]:
        keys = [(i, name) for i, part in enumerate(self.covariance.parts) for name in part._NAMES]
        return {key: place for place, key in enumerate(keys)}

    def at(self, theta: np.ndarray) -> model.Covariance:
        """The covariance for another theta, far quicker than by way of the kernel."""
        values, places, first = list(self.covariance.hyperparameters.values()), self._places(), 0
        for i, name, power in self.theta:
            old = values[places[i, name]]
            with np.errstate(over="ignore"):
                new = np.exp(power * theta[first : first + old.size])
            values[places[i, name]], first = new.reshape(old.shape), first + old.size
        if first != len(theta):
            raise ValueError(f"theta has {len(theta)} entries, but the kernel's has {first}.")
        return self.covariance._with(iter(values), check=False)

    def theta_of(self, covariance: model.Covariance) -> np.ndarray:
        """The inverse of `at`."""
        values, places = list(covariance.hyperparameters.values()), self._places()
        return np.hstack([np.log(values[places[i, name]]) / power for i, name, power in self.theta])

    def limits(self, bounds: np.ndarray) -> dict[str, Any]:
        """The `fixed` and `bounds` of a fit that moves theta within those bounds."""
        names, places = list(self.covariance.hyperparameters), self._places()
        free = [names[places[i, name]] for i, name, _ in self.theta]
        low, high = (self.at(ends).hyperparameters for ends in bounds.T)
        return {
            "fixed": [name for name in names if name not in free],
            "bounds": {name: (low[name], high[name]) for name in free},
        }

    def theta_gradient(self, gradient: dict[str, np.ndarray]) -> np.ndarray:
        values, places = list(gradient.values()), self._places()
        return np.hstack([[], *(power * values[places[i, name]] for i, name, power in self.theta)])


_NAMES = {
    "length_scale": "lengthscale",
    "periodicity": "period",
    "alpha": "alpha",
    "constant_value": "variance",
    "noise_level": "variance",
    "sigma_0": "variance",
}


def translate(kernel: Any, n_dims: int) -> Translation:
    if type(kernel) in (kernels.Sum, kernels.Product):
        left, right = translate(kernel.k1, n_dims), translate(kernel.k2, n_dims)
        pair = model.Sum if type(kernel) is kernels.Sum else model.Product
        later = [(len(left.covariance.parts) + i, name, power) for i, name, power in right.theta]
        return Translation(pair(left.covariance, right.covariance), left.theta + later)
    try:
        covariance = _part(kernel, n_dims)
    except ValueError as error:  # Such as a variance of zero, which scikit-learn allows.
        raise UntranslatableError(f"{kernel} ({str(error).rstrip('.')})") from None
    free = [own.name for own in kernel.hyperparameters if not own.fixed]
    return Translation(covariance, [(0, _NAMES[name], 1 + (name == "sigma_0")) for name in free])


def _part(kernel: Any, n_dims: int) -> model.Covariance:
    """A subclass may compute anything, so types must match exactly."""
    kind = type(kernel)
    if kind is kernels.ConstantKernel:
        return model.Constant(np.squeeze(kernel.constant_value))
    if kind is kernels.WhiteKernel:
        return covariances.White(np.squeeze(kernel.noise_level))
    if kind is kernels.DotProduct:
        if kernel.sigma_0 == 0 and kernel.hyperparameter_sigma_0.fixed:
            return covariances.Linear()
        return model.Constant(np.squeeze(kernel.sigma_0) ** 2) + covariances.Linear()
    if kind is kernels.RBF or (kind is kernels.Matern and kernel.nu == np.inf):
        return covariances.RBF(np.ravel(kernel.length_scale))
    if kind is kernels.Matern:
        return covariances.Matern(np.ravel(kernel.length_scale), nu=kernel.nu)
    if kind is kernels.RationalQuadratic and np.size(kernel.length_scale) == 1:
        return covariances.RationalQuadratic(
            np.ravel(kernel.length_scale), alpha=np.squeeze(kernel.alpha)
        )
    if kind is kernels.ExpSineSquared and n_dims == 1:
        return covariances.Periodic(
            np.ravel(kernel.length_scale), period=np.ravel(kernel.periodicity)
        )
    raise ValueError("no covariance here has its form")
