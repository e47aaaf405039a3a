"""`GaussianMixture`: scikit-learn's class, as a shell over this family's functions."""

import functools
from typing import Any, Self

import numpy as np

from gpustats._runtime.estimators import (
    by_name,
    rng_from,  # It says what to install if scikit-learn is absent.
)

# isort: split
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from gpustats._fitting.stopping import FINE_GAIN
from gpustats._runtime import checks, probabilities
from gpustats._runtime.arrays import Array, ArrayLike, as_array, is_on_gpu, to_host, working_dtype
from gpustats._runtime.errors import warn
from gpustats._runtime.philox import key_from
from gpustats._runtime.progress import Progress
from gpustats.distributions._gaussian import factors
from gpustats.mixture import _diagnosis, _search, _starts, criteria, sampling, scoring
from gpustats.mixture._data import Sample
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._opening import opened
from gpustats.mixture._search import Settings, Start
from gpustats.mixture.fitting import checked_layout
from gpustats.mixture.model import Model, packed
from gpustats.mixture.results import Fit

_PARAMETERS = ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_")


class GaussianMixture(DensityMixin, BaseEstimator):
    """A drop-in for `sklearn.mixture.GaussianMixture`, with its parameters and attributes.

    Where `tol`, `reg_covar`, `max_iter`, `n_init` or `init_params` is None, it does as
    `mixture.fit` does. It also takes sample weights, NaN for missing values, CuPy arrays and
    ``init_params="scale-free"``. docs/migration.md lists the differences.

    Attributes
    ----------
    model_ : Model
        The fitted mixture in float64, for the functions of `gpustats.mixture`.

    Examples
    --------
    >>> x = [[-5.1], [-4.9], [4.9], [5.1]]
    >>> GaussianMixture(2, random_state=0).fit(x).means_[:, 0].round(3)
    array([-5.,  5.])
    """

    lower_bound_: float

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int | None = None,
        n_init: int | None = None,
        init_params: str | None = None,
        weights_init: ArrayLike | None = None,
        means_init: ArrayLike | None = None,
        precisions_init: ArrayLike | None = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    @classmethod
    def from_parameters(
        cls,
        weights: ArrayLike,
        means: ArrayLike,
        covariances: ArrayLike,
        covariance_type: str = "full",
        **options: Any,
    ) -> Self:
        """An estimator that needs no fitting. The `options` are the constructor's."""
        model = Model(weights, means, covariances, covariance_type)
        if model.batch_shape:
            raise ValueError(
                f"The parameters have batch axes {model.batch_shape}; pass one mixture."
            )
        estimator = cls(model.n_components, covariance_type=covariance_type, **options)
        estimator._adopt(model, model.means.dtype)
        estimator.n_features_in_, estimator.n_iter_, estimator.converged_ = model.n_dims, 0, False
        estimator.lower_bound_, estimator.lower_bounds_ = -np.inf, []
        return estimator

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit by EM. `y` is ignored."""
        warm = self.warm_start and hasattr(self, "converged_")
        sample = self._sample(X, sample_weight, reset=not warm, ensure_min_samples=2)
        layout = checked_layout(self.n_components, sample, self.covariance_type)
        settings = Settings.checked(self.n_init, self.max_iter, self.tol, self.reg_covar, False)
        if self.init_params is not None:
            checks.require_choice(self.init_params, "init_params", *_starts.NAMES)
        checks.as_integer(self.verbose_interval, "verbose_interval", 1)
        start = self._warm_model(layout) if warm else self._start(layout)
        n_init = settings.n_init if not warm and self.means_init is None else 1
        settings = settings._replace(n_init=n_init, merits=_lower_bounds)

        bar = Progress("GaussianMixture.fit", settings.n_steps(start), bool(self.verbose))
        with bar, opened(sample, None, None, True) as data:
            data.require_rows(layout.n_components)
            weight, settled = float(data.total_weight[0]), False
            if warm and isinstance(start, Model) and settings.rule.max_iter and self.tol != 0:
                # The last fit's final iteration counts as the one before this fit's first.
                bound = criteria.total_log_likelihood(data, start)[0] / weight
                tol = settings.rule.tol or FINE_GAIN / weight
                if settled := bool(abs(bound - self.lower_bound_) < tol):
                    settings = settings._replace(limits=settings.limits._replace(max_iter=1))
            result = _search.fit(
                data, layout, start, settings, key_from(rng_from(self.random_state)), bar
            )

        _diagnosis.report_failures(result.model.failed)
        self._adopt(result.model, working_dtype(None, sample.x))
        self.n_iter_, self.converged_ = int(result.n_iter), settled or bool(result.converged)
        self.lower_bounds_ = (to_host(result.history)[: self.n_iter_] / weight).tolist()
        self.lower_bound_ = self.lower_bounds_[-1] if self.n_iter_ else -np.inf
        bar.raise_if_interrupted(self)
        self._report(result)
        return self

    def fit_predict(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Fit, and return each row's most probable component."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: ArrayLike) -> Array:
        """Each row's most probable component."""
        return scoring.predict(model=self.model_, x=self._sample(X).x)

    def predict_proba(self, X: ArrayLike) -> Array:
        """The probability that each row came from each component."""
        return scoring.responsibilities(model=self.model_, x=self._sample(X).x)

    def score_samples(self, X: ArrayLike) -> Array:
        """Each row's log density."""
        return scoring.logpdf(model=self.model_, x=self._sample(X).x)

    def score(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """The mean log density of the rows. `y` is ignored."""
        model, sample = self.model_, self._sample(X, sample_weight)
        if sample_weight is None:
            return float(to_host(scoring.logpdf(sample.x, model)).mean())
        with opened(sample, None, None, True) as data:
            data.require_rows(1)
            return float(criteria.total_log_likelihood(data, model)[0] / data.total_weight[0])

    def bic(self, X: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The Bayesian information criterion. Lower is better."""
        return float(
            criteria.bic(model=self.model_, x=self._sample(X).x, sample_weight=sample_weight)
        )

    def aic(self, X: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Akaike's information criterion. Lower is better."""
        return float(
            criteria.aic(model=self.model_, x=self._sample(X).x, sample_weight=sample_weight)
        )

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows drawn from the mixture, and their components, in order of component."""
        model, n_samples = self.model_, checks.as_integer(n_samples, "n_samples", 1)
        x, components = sampling.sample(model, n_samples, rng=rng_from(self.random_state))
        order = components.argsort(kind="stable")
        return x[order], components[order]

    @property
    def model_(self) -> Model:
        """Follows the attributes, if the user has set or changed them."""
        adopted: tuple[Any, dict[str, Any]] = getattr(self, "_adopted", (None, {}))
        model, shown = adopted
        check_is_fitted(self, ["weights_", "means_"])
        current: dict[str, Any] = {n: getattr(self, n) for n in _PARAMETERS if hasattr(self, n)}
        changed = {n for n, value in current.items() if not np.array_equal(value, shown.get(n, ()))}
        if model is not None and not changed:
            return model
        kind = self.covariance_type if model is None else model.covariance_type
        if "precisions_cholesky_" in changed:
            root = np.asarray(current["precisions_cholesky_"], float)
            covariances = root**-2.0 if kind in ("diag", "spherical") else _inverse(root @ root.mT)
        elif model is None or "covariances_" in changed:
            check_is_fitted(self, "covariances_")
            covariances = current["covariances_"]
        else:
            covariances = model.covariances
        return Model(current["weights_"], current["means_"], covariances, kind)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _sample(
        self, X: ArrayLike, weights: ArrayLike | None = None, reset: bool = False, **limits: Any
    ) -> Sample:
        foreign = hasattr(X, "__cuda_array_interface__") or isinstance(X, np.ma.MaskedArray)
        x = as_array(X, "X") if foreign else X if reset else by_name(self, X)
        if not is_on_gpu(x):  # The kernels look for bad values themselves.
            limits |= {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
        elif x.ndim != 2:
            raise ValueError(f"X has shape {x.shape}; it must be (rows, columns).")
        x = validate_data(self, x, reset=reset, skip_check_array=is_on_gpu(x), **limits)
        sample = Sample.of(x, None, weights)
        if sample.batch_shape:
            raise ValueError("sample_weight has more than one axis; pass one weight for each row.")
        return sample

    def _warm_model(self, layout: ParameterLayout) -> Model:
        model = self.model_
        if model._layout != layout:
            raise ValueError(
                "warm_start cannot go on after n_components or covariance_type changes."
            )
        return model

    def _start(self, layout: ParameterLayout) -> Start:
        weights = _given(self.weights_init, "weights_init", layout[:1])
        means = _given(self.means_init, "means_init", layout[:2])
        covariances = _given(self.precisions_init, "precisions_init", layout.covariance_shape)
        if covariances is not None:
            precisions = layout.checked(covariances, "precisions_init")
            covariances = 1 / precisions if layout.diagonal else _inverse(precisions)
        if weights is not None:
            weights = probabilities.from_probabilities(weights, "weights_init", "K")[1]
        if weights is not None and means is not None and covariances is not None:
            return Model.from_logits(weights, means, covariances, layout.covariance_type)
        if weights is None and means is None and covariances is None:
            return self.init_params
        return functools.partial(_amended_start, self.init_params, weights, means, covariances)

    def _adopt(self, model: Model, dtype: np.dtype) -> None:
        layout = model._layout
        whiteners = layout.split(model._derive(packed).parameters[None]).whiteners[0]
        roots = layout.as_covariances(whiteners if layout.diagonal else whiteners.mT)
        precisions = 1 / model.covariances.astype(dtype) if layout.diagonal else roots @ roots.mT
        values = model.weights, model.means, model.covariances, precisions, roots
        shown = {
            name: value.astype(dtype, "C") for name, value in zip(_PARAMETERS, values, strict=True)
        }
        for name, value in shown.items():
            setattr(self, name, value.copy())
        self._adopted = model, shown

    def _report(self, result: Fit) -> None:
        if self.verbose:
            for done in range(self.verbose_interval, self.n_iter_ + 1, self.verbose_interval):
                print(f"Iteration {done}: lower bound {self.lower_bounds_[done - 1]:.5f}")
            print(
                f"{'Converged' if self.converged_ else 'Stopped'} after {self.n_iter_} iterations."
            )
        if self.n_iter_ and not self.converged_:
            message = f"EM did not converge in {self.n_iter_} iterations. Raise max_iter or tol."
            warn(message, ConvergenceWarning)
        _diagnosis.report_degenerate(result, self.reg_covar)


def _given(value: ArrayLike | None, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    array = None if value is None else checks.finite_parameter(value, name)
    if array is not None and array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}.")
    return array


def _inverse(matrices: np.ndarray) -> np.ndarray:
    whiteners = factors.whitener(factors.cholesky(matrices))
    return whiteners.mT @ whiteners


def _amended_start(
    name: str | None,
    log_weights: np.ndarray | None,
    means: np.ndarray | None,
    covariances: np.ndarray | None,
    starter: _starts.Starter,
) -> Any:
    if means is not None:
        runs = starter.from_means(means[None])
    else:
        runs = starter.by(_starts.STANDARDISED) if name is None else starter.named(name)
    if log_weights is None and covariances is None:
        return runs
    return starter.amend(runs, log_weights, covariances)


def _lower_bounds(outcome: _search.Outcome) -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn chooses among restarts by the likelihood before the last update alone."""
    runs, steps = np.arange(len(outcome.n_iter)), np.maximum(outcome.n_iter - 1, 0)
    return outcome.history[runs, steps], np.isnan(outcome.log_likelihood)
