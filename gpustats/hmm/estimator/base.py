"""The methods that all the drop-ins have."""

import logging
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gpustats._fitting.conjugate import Prior, Update
from gpustats._fitting.stopping import PLAIN_MAX_ITER, Limits
from gpustats._runtime import checks, frames
from gpustats._runtime.arrays import Array, ArrayLike, as_array, as_parameter, to_host
from gpustats._runtime.estimators import by_name, rng_from
from gpustats._runtime.philox import key_from
from gpustats._runtime.progress import Progress
from gpustats.hmm import (
    _diagnosis,
    _search,
    _starts,
    _update,
    criteria,
    inference,
    paths,
    simulation,
)
from gpustats.hmm._backend import BACKENDS, Call
from gpustats.hmm._data import Sequences
from gpustats.hmm._race import Job, Race
from gpustats.hmm._records import Counts
from gpustats.hmm.emissions import Categorical, Emission, Precomputed
from gpustats.hmm.estimator.monitor import ConvergenceMonitor
from gpustats.hmm.model import Model
from gpustats.hmm.results import Fit

_CHAIN = {"s": ("startprob_", "initial"), "t": ("transmat_", "transition")}
_MONITOR_TOL = 1e-2  # hmmlearn's, which a monitor of the user's may copy
_FEW_STATES = 100  # hmmlearn fits more states than rows, so we do unless that would take long.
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
    n_iter: int | None
    tol: float | None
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
        n_iter = PLAIN_MAX_ITER if self.n_iter is None else self.n_iter
        self.monitor_ = ConvergenceMonitor(self._monitor_tol, n_iter, self.verbose)

    @property
    def _monitor_tol(self) -> float:
        return _MONITOR_TOL if self.tol is None else self.tol

    def _least_variance(self) -> float:
        return 0.0

    def _emission(self) -> Emission:
        raise NotImplementedError

    def _emission_prior(self) -> dict[str, ArrayLike]:
        return {}

    def _shape(self, x: Array) -> _starts.Shape:
        """Also notes what the data says of the model's sizes."""
        known = getattr(self, "n_features", x.shape[1])
        checks.require_trailing(x, "X", (known,), "to match n_features")
        self.n_features = known
        return _starts.Shape(self._KIND, self.n_components, known)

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
        x = as_array(by_name(self, X), "X")
        if x.ndim != 2 or 0 in x.shape:
            raise ValueError(
                f"X has shape {x.shape}; pass (n_samples, n_features), with some of each."
            )
        return x

    def _begin(self, job: Job) -> Race | None:
        """Gives starting values to the attributes that `init_params` names, or that are unset.

        If there are any, it returns the race for better ones.
        """
        checks.as_integer(self.n_components, "n_components", 1)
        for letter in self.params:
            checks.require_choice(letter, "A letter of params", *_CHAIN, *self._LETTERS)
        shape, wanted = self._shape(job.sequences.observations), ""
        for letter, (attribute, _) in (_CHAIN | self._LETTERS).items():
            if letter in self.init_params and hasattr(self, attribute):
                _log.warning(
                    "%s will be overwritten, since init_params has %r.",
                    attribute.lstrip("_"),
                    letter,
                )
            wanted += letter * (letter in self.init_params or not hasattr(self, attribute))
        if not wanted:
            return None
        key = key_from(rng_from(self.random_state))
        if (n_rows := len(job.sequences.observations)) < self.n_components > _FEW_STATES:
            raise ValueError(
                f"X has {n_rows} rows, which is too few for {self.n_components} states."
            )
        self._adopt_start(
            lambda own: _starts.first_starts(job.call, job.sampler, own, key)[0], shape, wanted
        )
        given, prior = self._other_than(wanted), vars(self._options().prior)
        alike = not given and not any(np.ptp(values) for values in prior.values())
        return Race(shape, None, given | self._other_than(self.params), key, alike)

    def _adopt_start(self, make: Any, shape: _starts.Shape, letters: str) -> None:
        self._adopt(make(shape), letters)

    def _other_than(self, letters: str) -> frozenset[str]:
        """Our names for the parameters that they do not stand for."""
        each = (_CHAIN | self._LETTERS).items()
        return frozenset(name for letter, (_, name) in each if letter not in letters)

    def _options(self) -> Update:
        prior = Prior(
            initial=np.subtract(self.startprob_prior, 1),
            transition=np.subtract(self.transmat_prior, 1),
            **self._emission_prior(),
        )
        return Update(self._other_than(self.params), prior, None, self._least_variance())

    def fit(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Self:
        """Runs Baum-Welch on the parameters that `params` names.

        Without a `tol` it is accelerated, and goes on until it is within 0.1 nats of its maximum.
        """
        self.__dict__.pop("feature_names_in_", None)
        if (names := frames.names_of(X)) is not None:
            self.feature_names_in_ = np.array(names, object)
        x = self._rows(X)
        lengths = _as_lengths(lengths, x)
        n_iter = None if self.n_iter is None else checks.as_integer(self.n_iter, "n_iter", 0)
        limits = Limits.checked(n_iter, None if self.tol is None else 0)
        sequences = Sequences.of(x, lengths, self._KIND is Categorical)
        own_monitor = type(self.monitor_) is ConvergenceMonitor  # and not one of the user's
        if own_monitor:
            self.monitor_ = ConvergenceMonitor(self._monitor_tol, limits.max_iter, self.verbose)
        with Progress("fit", 0, not self.verbose) as bar, Call(BACKENDS, None, True, x) as call:
            job = Job(call, sequences, sequences.arrangement.tasks())
            race = self._begin(job)
            first, update = self.model_._flat(), self._options()
            Sequences.under(x, lengths, first)
            self.monitor_._reset()
            if own_monitor and self.tol is None and limits.max_iter:
                marks = self._keep(_search.fit(job, first, race, update, limits, bar)[0])
            else:
                self._adopt(_search.winner(job, first, race, update, limits, bar)[0], self.params)
                marks = self._take_steps(job, update, limits.max_iter, bar)
        bar.raise_if_interrupted(self)
        if self.tol is None and self.n_iter is None and own_monitor:
            limits.report(np.array("converged" if self.monitor_.settled else "max_iter"))
        if marks is not None:
            _diagnosis.report_marks(marks)
        return self

    def _keep(self, found: Fit) -> _update.Marks | None:
        _diagnosis.report_failures(found.model.failed)
        self._adopt(found.model, self.params)
        for value in found.history[: found.n_iter]:
            self.monitor_.report(float(value))
        self.monitor_.settled = bool(found.converged)
        return _update.Marks(found.unvisited, found.collapsed)

    def _take_steps(
        self, job: Job, update: Update, n_iter: int, bar: Progress
    ) -> _update.Marks | None:
        """hmmlearn's loop: plain steps until the monitor is content."""
        model, marks = self.model_, None
        count = job.counter(model._flat(), 1)
        with bar.until_interrupted():
            for _ in range(0 if bar.interrupted else n_iter):
                counts = Counts.of(count(model, np.zeros(1, int))[0], model, 1)
                model, marks = _update.maximise(model, counts, update)
                _diagnosis.report_failures(model.failed)
                self._adopt(model, self.params)
                self.monitor_.report(float(counts.log_likelihood))
                bar.advance()
                if self.monitor_.converged:
                    break
        return marks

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
