"""The methods that all the drop-ins have."""

import logging
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gpustats._core import checks
from gpustats._core.arrays import Array, ArrayLike, as_array, as_parameter, to_host
from gpustats._core.call import Call
from gpustats._core.estimators import rng_from
from gpustats._core.philox import key_from
from gpustats._core.progress import Progress
from gpustats.hmm import _start, _update, criteria, inference, paths, simulation
from gpustats.hmm._passes import BACKENDS
from gpustats.hmm._records import Counts
from gpustats.hmm._relay import passes_for
from gpustats.hmm._sequences import Sequences
from gpustats.hmm.emissions import Categorical, Emission, Precomputed
from gpustats.hmm.estimator.monitor import ConvergenceMonitor
from gpustats.hmm.model import Model
from gpustats.hmm.prior import Prior

_CHAIN = {"s": ("startprob_", "initial"), "t": ("transmat_", "transition")}
_log = logging.getLogger(__name__)


class BaseHMM(BaseEstimator):
    """Users may assign to the attributes, so each call builds its model from them anew."""

    _KIND: ClassVar[type[Emission]]
    # For each letter of `params`: hmmlearn's attribute, and our name for it.
    _LETTERS: ClassVar[dict[str, tuple[str, str]]]

    n_components: int
    startprob_prior: ArrayLike
    transmat_prior: ArrayLike
    algorithm: str
    random_state: Any
    n_iter: int
    tol: float
    verbose: bool
    params: str
    init_params: str
    implementation: str
    startprob_: np.ndarray
    transmat_: np.ndarray

    def _store(self, arguments: dict[str, Any]) -> None:
        """Keeps the arguments of `__init__`."""
        for name in arguments.keys() - {"self"}:
            setattr(self, name, arguments[name])
        self.monitor_ = ConvergenceMonitor(self.tol, self.n_iter, self.verbose)

    def _emission(self) -> Emission:
        raise NotImplementedError

    def _emission_prior(self) -> dict[str, ArrayLike]:
        return {}

    def _shape(self, x: Array) -> _start.Shape:
        """Also notes what the data says of the model's sizes."""
        known = getattr(self, "n_features", x.shape[1])
        checks.require_trailing(x, "X", (known,), "to match n_features")
        self.n_features = known
        return _start.Shape(self._KIND, self.n_components, known)

    @property
    def model_(self) -> Model:
        """The attributes as they stand, for the functions of `gpustats.hmm`."""
        check_is_fitted(self, [name for name, _ in (_CHAIN | self._LETTERS).values()])
        checks.require_choice(self.implementation, "implementation", "log", "scaling")
        initial = as_parameter(self.startprob_, "startprob_")
        checks.require_trailing(
            initial, "startprob_", (self.n_components,), "to match n_components"
        )
        model = Model(initial, self.transmat_, self._emission())
        if model.batch_shape:
            raise ValueError(f"The attributes have extra leading axes {model.batch_shape}.")
        return model

    def _adopt(self, model: Model, letters: str) -> None:
        for letter, (attribute, name) in (_CHAIN | self._LETTERS).items():
            if letter in letters:
                owner = model if letter in _CHAIN else model.emission
                setattr(self, attribute, np.array(getattr(owner, name)))

    def _rows(self, X: ArrayLike) -> Array:
        x = as_array(X, "X")
        if x.ndim != 2 or 0 in x.shape:
            raise ValueError(
                f"X has shape {x.shape}; pass (n_samples, n_features), with some of each."
            )
        return x

    def _begin(self, x: Array, lengths: ArrayLike | None) -> None:
        """Gives starting values to the attributes that `init_params` names, or that are unset."""
        checks.as_integer(self.n_components, "n_components", 1)
        for letter in self.params:
            checks.require_choice(letter, "A letter of params", *_CHAIN, *self._LETTERS)
        shape, wanted = self._shape(x), ""
        for letter, (attribute, _) in (_CHAIN | self._LETTERS).items():
            if letter in self.init_params and hasattr(self, attribute):
                _log.warning(
                    "%s will be overwritten, since init_params has %r.",
                    attribute.lstrip("_"),
                    letter,
                )
            wanted += letter * (letter in self.init_params or not hasattr(self, attribute))
        if wanted:
            sequences = Sequences.of(x, lengths, self._KIND is Categorical)
            tasks, key = sequences.arrangement.tasks(), key_from(rng_from(self.random_state))
            self._adopt_start(
                lambda own: _start.from_data(sequences.observations, tasks, own, 1, key)[0],
                shape,
                wanted,
            )

    def _adopt_start(self, make: Any, shape: _start.Shape, letters: str) -> None:
        self._adopt(make(shape), letters)

    def fit(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Self:
        """Runs Baum-Welch on the parameters that `params` names."""
        x, n_iter = self._rows(X), checks.as_integer(self.n_iter, "n_iter", 0)
        lengths = _as_lengths(lengths, x)
        self._begin(x, lengths)
        model, marks = self.model_, None
        fixed = [
            name
            for letter, (_, name) in (_CHAIN | self._LETTERS).items()
            if letter not in self.params
        ]
        prior = Prior(
            initial=np.subtract(self.startprob_prior, 1),
            transition=np.subtract(self.transmat_prior, 1),
            **self._emission_prior(),
        )
        update = _update.checked_update(self._KIND, fixed, prior, _update.VARIANCE_FLOOR)
        if type(self.monitor_) is ConvergenceMonitor:  # and not one of the user's
            self.monitor_ = ConvergenceMonitor(self.tol, n_iter, self.verbose)
        self.monitor_._reset()
        sequences, bar = (
            Sequences.under(x, lengths, model),
            Progress("fit", n_iter, not self.verbose),
        )
        with bar, Call(BACKENDS, None, True, x) as call:
            passes = passes_for(call, sequences, model, None, table="scratch")
            try:
                for done in range(n_iter):
                    passes.use(model)
                    counts = Counts.of(passes.count(1)[0], model, 1)
                    if not done:
                        passes.refuse_bad_values()
                    model, marks = _update.maximise(model, counts, update)
                    _update.report_failures(model.failed)
                    self._adopt(model, self.params)
                    self.monitor_.report(float(counts.log_likelihood))
                    bar.advance()
                    if self.monitor_.converged:
                        break
            except KeyboardInterrupt:
                bar.interrupted = True
        bar.raise_if_interrupted(self)
        if marks is not None:
            _update.report_marks(marks)
        return self

    def _arguments(self, X: ArrayLike, lengths: ArrayLike | None) -> dict[str, Any]:
        model, x = self.model_, self._rows(X)
        return {"observations": x, "model": model, "lengths": _as_lengths(lengths, x)}

    def score(self, X: ArrayLike, lengths: ArrayLike | None = None) -> float:
        """The log-likelihood of all the sequences."""
        return _total(inference.log_likelihood(**self._arguments(X, lengths)))

    def score_samples(self, X: ArrayLike, lengths: ArrayLike | None = None) -> tuple[float, Array]:
        """The log-likelihood, and each row's smoothed probabilities."""
        probabilities, totals = inference.smooth(**self._arguments(X, lengths))
        return _total(totals), probabilities

    def predict_proba(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """Each row's smoothed probabilities."""
        return self.score_samples(X, lengths)[1]

    def decode(
        self, X: ArrayLike, lengths: ArrayLike | None = None, algorithm: str | None = None
    ) -> tuple[float, Array]:
        """A score and a path: Viterbi's, or by "map" each row's likeliest state.

        As in hmmlearn, the score of "map" is the sum of those states' probabilities.
        """
        algorithm = algorithm or self.algorithm
        checks.require_choice(algorithm, "algorithm", "viterbi", "map")
        if algorithm == "viterbi":
            path, scores = paths.viterbi(**self._arguments(X, lengths))
            return _total(scores), path
        probabilities = self.predict_proba(X, lengths)
        with Call(BACKENDS, "cpu", False, probabilities) as call:
            found = to_host(probabilities)
            path = np.where(np.isnan(found[:, 0]), -1, found.argmax(axis=1))
            return _total(found.max(axis=1)), call.hand_over(path)

    def predict(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """The path that `decode` finds."""
        return self.decode(X, lengths)[1]

    def aic(self, X: ArrayLike, lengths: ArrayLike | None = None) -> float:
        """Akaike's information criterion."""
        return float(criteria.aic(**self._arguments(X, lengths)))

    def bic(self, X: ArrayLike, lengths: ArrayLike | None = None) -> float:
        """The Bayesian information criterion."""
        return float(criteria.bic(**self._arguments(X, lengths)))

    def get_stationary_distribution(self) -> np.ndarray:
        """The share of time in each state, in the long run."""
        check_is_fitted(self, "transmat_")
        initial = getattr(self, "startprob_", np.full(self.n_components, 1 / self.n_components))
        return simulation.stationary_distribution(Model(initial, self.transmat_, Precomputed()))

    def sample(
        self, n_samples: int = 1, random_state: Any = None, currstate: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """One sequence's rows and states. It begins in `currstate`, if that is given."""
        model, n_samples = self.model_, checks.as_integer(n_samples, "n_samples", 1)
        if currstate is not None:
            first = checks.as_integer(currstate, "currstate", 0, model.n_states - 1)
            model = Model(np.arange(model.n_states) == first, model.transition, model.emission)
        rng = rng_from(self.random_state if random_state is None else random_state)
        rows, states = simulation.simulate(model, n_samples, n_trials=self._trials(), rng=rng)
        return rows.reshape(n_samples, -1), states

    def _trials(self) -> int | None:
        return None


def _as_lengths(lengths: ArrayLike | None, x: Array) -> Array:
    """hmmlearn flattens them, so one number is the length of the only sequence."""
    return as_array(len(x) if lengths is None else lengths, "lengths").reshape(-1)


def _total(values: Array) -> float:
    return float(to_host(values).sum(dtype=float))
