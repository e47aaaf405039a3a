"""`GaussianProcessRegressor`, the drop-in for scikit-learn's class."""

import copy
import functools
import numbers
import warnings
from typing import Any, ClassVar, Self

import numpy as np
import scipy.optimize

from gpustats._fitting.racing import MOST_N_INIT
from gpustats._runtime import (
    checks,
    estimators,  # noqa: F401  It says what to install if scikit-learn is absent.
)
from gpustats._runtime.arrays import as_array
from gpustats._runtime.estimators import by_name

# isort: split
from sklearn import gaussian_process
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import _safe_indexing, check_random_state
from sklearn.utils.validation import validate_data

from gpustats._runtime import errors, ties
from gpustats._runtime.arrays import Array, ArrayLike, is_on_gpu, to_host
from gpustats._runtime.device import Device, cupy
from gpustats._runtime.errors import NumericalError, NumericalWarning, warn
from gpustats.gp import fitting, regression
from gpustats.gp._records import SCALE
from gpustats.gp.conditioning import condition
from gpustats.gp.estimator.translation import Translation, UntranslatableError, translate
from gpustats.gp.model import Covariance
from gpustats.gp.posterior import Posterior

_Base: Any = gaussian_process.GaussianProcessRegressor
_OURS_BY_DEFAULT = "alpha", "n_restarts_optimizer"
_ALPHA, _RANGE = 1e-10, np.array([1e-5, 1e5])
_ADVICE = {
    "max_iter": "it ran out of iterations. Try normalize_y=True.",
    "stalled": "rounding made the likelihood too rough. Raise alpha, or add a WhiteKernel.",
}


class GaussianProcessRegressor(_Base):
    """scikit-learn's ``GaussianProcessRegressor``, with its kernel objects, parameters, attributes
    and optimiser, on a GPU. Like it, it computes in float64.

    A kernel that has no counterpart among our covariances is left to scikit-learn, with a warning.

    Parameters
    ----------
    kernel : kernel or None
        By default a constant times an RBF, whose start and bounds follow the scales of the data.
    alpha : float, array or None
        By default 1e-10, which beside the default kernel is a share of the mean square of y.
    n_restarts_optimizer : int or None
        By default starts race as in `fit`. A number gives scikit-learn's own starts and optimiser.
    n_jobs : int or None
        Is accepted with any scikit-learn. Restarts take turns on the device, with the same result.
    device : "cuda", "cpu" or None
        See `gpustats`. The others are scikit-learn's.

    Attributes
    ----------
    posterior_ : Posterior or None
        Of the targets after any `normalize_y`; None if the kernel was left to scikit-learn.

    Examples
    --------
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> fitted = GaussianProcessRegressor(RBF(), alpha=0.1, optimizer=None)
    >>> fitted.fit([[0], [1], [2]], [0, 1, 0]).predict([[1]]).round(3)
    array([0.802])
    """

    _parameter_constraints: ClassVar[dict] = {
        **_Base._parameter_constraints,
        **{name: [*_Base._parameter_constraints[name], None] for name in _OURS_BY_DEFAULT},
        "n_jobs": [numbers.Integral, None],
        "device": [str, None],
    }
    posterior_: Posterior | None

    def __init__(
        self,
        kernel: Any = None,
        *,
        alpha: ArrayLike | None = None,
        optimizer: Any = "fmin_l_bfgs_b",
        n_restarts_optimizer: int | None = None,
        normalize_y: bool = False,
        copy_X_train: bool = True,
        n_targets: int | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            kernel,
            alpha=alpha,
            optimizer=optimizer,
            n_restarts_optimizer=n_restarts_optimizer,
            normalize_y=normalize_y,
            copy_X_train=copy_X_train,
            n_targets=n_targets,
            random_state=random_state,
        )
        self.n_jobs, self.device = n_jobs, device

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Optimise the kernel's hyperparameters, and condition on the data."""
        self._validate_params()
        checks.as_integer(self.n_restarts_optimizer or 0, "n_restarts_optimizer", 0, MOST_N_INIT)
        X, y = self._unmasked(to_host(X), to_host(y))
        kinds = gaussian_process.kernels
        kernel = kinds.ConstantKernel() * kinds.RBF() if self.kernel is None else clone(self.kernel)
        for name in ("L_", "alpha_", "posterior_"):
            self.__dict__.pop(name, None)
        try:
            translate(kernel, 1)
            rows, targets = validate_data(
                self, X, y, multi_output=True, y_numeric=True, dtype=float
            )
            translate(kernel, rows.shape[1])
        except UntranslatableError as error:
            warn(
                f"gpustats cannot translate {error}, so scikit-learn fits it, on the CPU.",
                UserWarning,
            )
            self.posterior_ = None
            self.__dict__.update(vars(_Base.fit(self._spelt_out(), X, y)), **self.get_params(False))
            return self

        self._keep(rows, targets)
        self.kernel_ = kernel = self._default_kernel() if self._follows_data else kernel
        if self.optimizer is not None and kernel.n_dims:
            races = self.n_restarts_optimizer is None and not callable(self.optimizer)
            kernel.theta = self._raced_theta() if races else self._best_theta()
            kernel._check_bounds_params()
        arguments = self._arguments(translate(kernel, self.n_features_in_).covariance)
        try:
            self.posterior_ = posterior = condition(**arguments)
        except NumericalError as error:
            raise NumericalError(
                f"The matrix of {kernel} is not positive definite in float64. Raise alpha."
            ) from error
        self.log_marginal_likelihood_value_ = posterior.log_marginal_likelihood
        return self

    def _unmasked(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Without the rows whose targets are all masked. Any other masked value becomes NaN."""
        X = as_array(X, "X") if np.ma.is_masked(X) else X
        if not np.ma.is_masked(y):
            self._seen = None
            return X, y
        self._seen = ~y.mask.reshape(len(y), -1).all(axis=1)
        return _safe_indexing(X, self._seen), as_array(y, "y")[self._seen]

    def _alpha_or(self, default: float) -> Any:
        """For the rows that were kept."""
        alpha, seen = default if self.alpha is None else self.alpha, getattr(self, "_seen", None)
        return (
            np.asarray(alpha)[seen] if seen is not None and np.shape(alpha) == seen.shape else alpha
        )

    def _spelt_out(self) -> Self:
        """A copy with scikit-learn's defaults in place of ours, for its own methods."""
        twin = copy.copy(self)
        twin.alpha = self._alpha_or(_ALPHA)
        twin.n_restarts_optimizer = self.n_restarts_optimizer or 0
        return twin

    @property
    def _follows_data(self) -> bool:
        return self.kernel is None and self.optimizer is not None

    def _mean_square(self) -> float:
        return float(np.mean(np.square(self.y_train_, dtype=float))) or 1.0

    def _default_kernel(self) -> Any:
        kinds, variance = gaussian_process.kernels, self._mean_square()
        length = float(np.linalg.norm(self.X_train_.std(axis=0))) or 1.0
        size = kinds.ConstantKernel(variance, tuple(variance * _RANGE))
        return size * kinds.RBF(length, tuple(length * _RANGE))

    def _keep(self, x: np.ndarray, y: np.ndarray) -> None:
        n_targets = y.shape[1] if y.ndim > 1 else 1
        if self.n_targets not in (None, n_targets):
            raise ValueError(f"y has {n_targets} targets, but n_targets is {self.n_targets}.")
        if np.size(self.alpha) != 1 and np.shape(self._alpha_or(0)) != (len(y),):
            raise ValueError(
                f"alpha has shape {np.shape(self.alpha)}; pass a number, or one for each of the "
                f"{len(y)} rows."
            )
        self._y_train_mean, self._y_train_std = np.zeros(y.shape[1:]), np.ones(y.shape[1:])
        if self.normalize_y:
            self._y_train_mean, deviation = y.mean(axis=0, dtype=float), y.std(axis=0, dtype=float)
            varies = deviation > 10 * np.finfo(float).eps * abs(self._y_train_mean)
            self._y_train_std = np.where(varies, deviation, 1)
            y = (y - self._y_train_mean) / self._y_train_std
        self.X_train_, self.y_train_ = (np.array(a, copy=self.copy_X_train or None) for a in (x, y))

    def _arguments(self, covariance: Covariance) -> dict[str, Any]:
        """A matrix that is singular with alpha=0 is an error, as in scikit-learn."""
        usual = _ALPHA * (self._mean_square() if self._follows_data else 1)
        x, y = self.X_train_, self.y_train_
        alpha = np.squeeze(self._alpha_or(usual))
        by_point = np.broadcast_to(alpha, y.T.shape).T if alpha.ndim else None
        return {
            **{"x": x, "y": y, "covariance": covariance},
            **{"noise": 0.0 if alpha.ndim else float(alpha), "point_noise": by_point},
            **{"jitter": bool(alpha.any()), "device": self.device},
        }

    def _raced_theta(self) -> np.ndarray:
        translation, bounds = translate(self.kernel_, self.n_features_in_), self.kernel_.bounds
        arguments = self._arguments(translation.covariance) | translation.limits(bounds)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NumericalWarning)  # Conditioning will say it.
            warnings.simplefilter("ignore", errors.ConvergenceWarning)
            try:
                found = fitting.fit(**arguments, mean=0.0, tol=1e-5, progress=False)
            except NumericalError:
                return self.kernel_.theta
        if (advice := _ADVICE.get(str(found.stop_reason))) is not None:
            warn(f"L-BFGS did not converge: {advice}", ConvergenceWarning)
        theta = translation.theta_of(found.covariance)[:, None]
        on_bound = np.isclose(theta, bounds, 0, 1e-9)
        return np.where(
            on_bound.any(axis=1), bounds.max(axis=1, where=on_bound, initial=-np.inf), theta[:, 0]
        )

    def _best_theta(self) -> np.ndarray:
        bounds, rng = self.kernel_.bounds, check_random_state(self.random_state)
        if self.n_restarts_optimizer and not np.isfinite(bounds).all():
            raise ValueError(
                "n_restarts_optimizer draws starts between the bounds: make them finite."
            )
        optimiser = self.optimizer if callable(self.optimizer) else _lbfgs
        translation = translate(self.kernel_, self.n_features_in_)

        def loss(theta: np.ndarray, eval_gradient: bool = True) -> Any:
            found = self._evidence(translation, theta, eval_gradient)
            return (-found[0], -found[1]) if eval_gradient else -found

        starts = [rng.uniform(*bounds.T) for _ in range(self.n_restarts_optimizer or 0)]
        optima = [optimiser(loss, start, bounds=bounds) for start in (self.kernel_.theta, *starts)]
        return optima[ties.first_best(-np.array([optimum[1] for optimum in optima], float))][0]

    def log_marginal_likelihood(
        self, theta: ArrayLike | None = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """At `theta`, the logs of the free hyperparameters, or else of the fitted kernel."""
        if theta is None or getattr(self, "posterior_", True) is None:
            return _Base.log_marginal_likelihood(
                self._spelt_out(), theta, eval_gradient, clone_kernel
            )
        translation = translate(self.kernel_, self.n_features_in_)
        if not clone_kernel:
            self.kernel_.theta = theta
        return self._evidence(translation, theta, eval_gradient)

    def _evidence(self, translation: Translation, theta: ArrayLike, eval_gradient: bool) -> Any:
        arguments = self._arguments(translation.at(np.asarray(theta, float)))
        if not eval_gradient:
            return np.fmax(regression.log_marginal_likelihood(**arguments, check=False), -np.inf)
        value, gradient = regression.log_marginal_likelihood_and_gradient(**arguments, check=False)
        if np.isnan(value):
            return -np.inf, np.zeros(len(theta))
        return value, translation.theta_gradient(gradient)

    def predict(self, X: ArrayLike, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean, and if asked the deviation or the covariance. Before a fit, the prior's."""
        posterior, X = getattr(self, "posterior_", None), by_name(self, X)
        if posterior is None or (return_std and return_cov):
            found = super().predict(to_host(X), return_std, return_cov)
        else:
            x_new = validate_data(self, to_host(X), dtype=float, reset=False)
            found = self._predict(posterior, x_new, return_std, return_cov)
        if is_on_gpu(X):
            return tuple(map(cupy.asarray, found)) if type(found) is tuple else cupy.asarray(found)
        return found

    def _predict(
        self, posterior: Posterior, x: np.ndarray, deviation: bool, covariance: bool
    ) -> Any:
        def rescaled(values: Array, power: int = 1) -> np.ndarray:
            values = values * self._y_train_std**power
            return values[..., 0] if self.y_train_.shape[1:] == (1,) else values

        offset = np.squeeze(self._y_train_mean)
        if deviation:
            mean, variance = posterior.predict(x)
            return rescaled(mean) + offset, rescaled(np.sqrt(variance))
        if covariance:
            mean, matrix = posterior.predict_covariance(x)
            return rescaled(mean) + offset, rescaled(matrix, 2)
        return rescaled(posterior.predict_mean(x)) + offset

    def sample_y(self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0) -> Array:
        """Draws at X, with the samples' axis last. They are scikit-learn's for the same seed."""
        draws = super().sample_y(to_host(X), n_samples, random_state)
        return cupy.asarray(draws) if is_on_gpu(X) else draws

    @functools.cached_property
    def L_(self) -> np.ndarray:
        """The lower Cholesky factor. It leaves the device only when first read."""
        n = len(self.y_train_)
        with self._fitted()._call() as call:
            state = self._fitted()._factors(call)
            factor = to_host(state.blocks[0].factors[0, :n, :n])
            return factor / float(state.problem.priors[0, SCALE])

    @functools.cached_property
    def alpha_(self) -> np.ndarray:
        """The training covariance's inverse, times the targets."""
        with self._fitted()._call() as call:
            state = self._fitted()._factors(call)
            alphas = to_host(state.alphas[0][0, :, : len(self.y_train_)]).T
            return alphas.reshape(self.y_train_.shape) * float(state.problem.priors[0, SCALE])

    def _fitted(self) -> Posterior:
        if self.posterior_ is None:
            raise AttributeError("The fit did not finish.")
        return self.posterior_


def _lbfgs(loss: Any, theta: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, float]:
    found = scipy.optimize.minimize(loss, theta, method="L-BFGS-B", jac=True, bounds=bounds)
    if not found.success:
        warn(
            f"L-BFGS-B did not converge: {found.message}. Try normalize_y=True.", ConvergenceWarning
        )
    return found.x, found.fun
