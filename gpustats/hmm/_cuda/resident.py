"""Models that stay on the GPU from one step of EM to the next."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np

from gpustats._fitting.conjugate import Update
from gpustats._fitting.gaussians import VARIANCE_FLOOR
from gpustats._runtime.arrays import FLOAT64, Array, Shape, upload
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, round_up
from gpustats._runtime.records import by_value
from gpustats.hmm._cuda.emissions import Form, Listing, listing
from gpustats.hmm._cuda.tables import Tables
from gpustats.hmm._records import GAUSSIAN_RULE, PLACES, Job, PiecePlan
from gpustats.hmm.emissions import Categorical, Mixture, Poisson
from gpustats.hmm.emissions.base import Proportions
from gpustats.hmm.emissions.gaussian import Gaussians
from gpustats.hmm.model import Model

_MAXIMISE = KernelFile("hmm/maximise.cu")
_TABULATE = KernelFile("hmm/tabulate.cu")
_ADD_COUNTS = KernelFile("hmm/add_counts.cu")

_THREADS = 128


def prepare_resident(job: Job) -> None:
    """Names its kernels, so that they compile beside those of the first pass."""
    emission = job.model.emission
    _ADD_COUNTS("add_counts"), _MAXIMISE("hold_unvisited"), _MAXIMISE("estimate_rows")
    _TABULATE("list_transitions", job.dtype)
    if isinstance(emission, Gaussians):
        _MAXIMISE("estimate_gaussians")
    if isinstance(emission, Gaussians | Categorical):
        name = "list_gaussians" if isinstance(emission, Gaussians) else "list_symbols"
        _TABULATE(name, job.dtype), _TABULATE(name, FLOAT64)
    elif emission._NAMES:
        _TABULATE("list_tallies"), _MAXIMISE("estimate_rates")


class Resident(Tables):
    """A flat batch of models with constant transitions, and their latest rows of `Counts`.

    Each table that a pass asks for is filled by a kernel, and filled again after every M-step.
    """

    def __init__(self, job: Job, counts: np.ndarray, update: Update) -> None:
        super().__init__(job.model, job.observations.dtype, job.dtype, job.place)
        self._model, self._update, self._counts = job.model, update, upload(counts)
        self._arrays = {"log_initial": self.initial, "log_transition": self.log_transitions}
        for name, array in vars(self._emission).items():
            if isinstance(array, np.ndarray) and not hasattr(self._emission, f"log_{name}"):
                self._arrays[name] = upload(array)
        self._estimates: list[Callable[[Array], None]] = []
        self._estimated: set[str] = set()
        self._fills: list[Callable[[], None]] = []
        self._plan_estimates()

    def maximise(self, moving: Array) -> None:
        """Takes the M-step of the models marked in `moving`. It unmarks, and leaves as they were,
        those that have an unvisited state or that come near a floor."""
        for estimate in self._estimates:
            estimate(moving)
        for fill in self._fills:
            fill()

    def replace_counts(self, parts: Iterable[tuple[PiecePlan, Array]]) -> Array:
        """With the sum of some pieces' rows. Returns the log-likelihoods."""
        self._counts.data.memset_async(0, self._counts.nbytes)
        totals = cupy.zeros(len(self._counts), FLOAT64)
        for plan, rows in parts:
            if "models" not in plan.kept:
                plan.kept["models"] = upload(plan.models)
            arrays = rows, plan.kept["models"], self._counts, totals
            _ADD_COUNTS("add_counts")(ceil_div(rows.size, _THREADS), _THREADS, *arrays, *rows.shape)
        return totals

    def fetched(self, fetch: Callable[[Array], np.ndarray]) -> tuple[Model, np.ndarray]:
        """The models and their counts, on the host."""

        def renewed(old: Any, **fields: Any) -> Any:
            for name in self._estimated.intersection(old._fields()):
                fields[name] = fetch(self._arrays[name]).reshape(getattr(old, name).shape).copy()
                if name.startswith("log_"):
                    fields[name.removeprefix("log_")] = np.exp(fields[name])
            return old._replace(**fields)

        emission = renewed(self._emission) if self._emission._NAMES else self._emission
        return renewed(self._model, emission=emission), fetch(self._counts).copy()

    def _plan_estimates(self) -> None:
        """Those that can unmark a model come first."""
        emission, n = self._emission, self.n_states
        sums = 1 + n + n * n  # where the emission's begin, as (entries, S)
        self._estimate("hold_unvisited", n, n)
        if isinstance(emission, Gaussians):
            self._plan_gaussians(emission)
        if isinstance(emission, Mixture):
            m = emission.n_components
            self._plan_rows("weights", (n, m), sums, 1, n * emission._n_entries // m)
        elif isinstance(emission, Proportions):
            first = sums + n * (emission._n_entries - emission.n_symbols)
            self._plan_rows("probabilities", (n, emission.n_symbols), first, 1, n)
        elif isinstance(emission, Poisson) and "rates" not in self._update.fixed:
            shape = n, emission.n_dims
            prior = upload(np.stack([self._prior(name, shape) for name in ("exposure", "events")]))
            places = by_value(PLACES, *shape, sums, 1, n)
            self._estimate("estimate_rates", math.prod(shape), self._arrays["rates"], prior, places)
            self._estimated.add("rates")
        self._plan_rows("initial", (n,), 1, 0, 1)
        self._plan_rows("transition", (n, n), 1 + n, n, 1)

    def _prior(self, name: str, shape: Shape) -> np.ndarray:
        return np.broadcast_to(self._update.prior._for(name, shape), shape)

    def _estimate(self, name: str, threads: int, *arguments: Any, block: int = _THREADS) -> None:
        """Adds a kernel to the M-step, with that many threads for each model."""
        kernel, counts = _MAXIMISE(name), self._counts
        blocks = ceil_div(len(counts) * threads, block)
        self._estimates.append(
            lambda moving: kernel(blocks, block, counts, moving, *counts.shape, *arguments)
        )

    def _plan_rows(self, name: str, shape: Shape, *places: int) -> None:
        if name not in self._update.fixed:
            n_rows, logs = math.prod(shape[:-1]), self._arrays[f"log_{name}"]
            rest = upload(self._prior(name, shape)), by_value(PLACES, n_rows, shape[-1], *places)
            self._estimate("estimate_rows", WARP_SIZE * n_rows, logs, *rest)
            self._estimated.add(f"log_{name}")

    def _plan_gaussians(self, emission: Gaussians) -> None:
        update, layout, own_shape = self._update, emission._layout, emission._own_shape
        shape, n_dims = emission.covariances.shape[1:], layout.n_dims
        n_axes = 2 if not layout.diagonal else int(not layout.pooled)  # of one covariance
        weight = self._prior("scatter_weight", shape[: len(shape) - n_axes])
        scatter = self._prior("scatter", shape)
        if not layout.diagonal:
            is_number = np.ndim(update.prior.scatter) == 0
            scatter = scatter * np.eye(n_dims) if is_number else (scatter + scatter.mT) / 2
        priors = (
            self._prior("means", (*own_shape, n_dims)),
            self._prior("means_weight", own_shape),
            scatter,
            weight.repeat(scatter.size // weight.size),
        )
        rule = by_value(
            GAUSSIAN_RULE,
            *(self.n_states, emission._n_mixed, n_dims, layout.diagonal),
            *(layout.covariance_type == "spherical", _sharing(emission)),
            *("means" in update.fixed, "covariances" in update.fixed),
            VARIANCE_FLOOR if update.variance_floor is None else update.variance_floor,
            update.least_variance,
        )
        self._arrays["whiteners"] = upload(emission._components().whiteners)
        size = n_dims + priors[0].size + scatter.size + n_dims**2 * (not layout.diagonal)
        threads = min(round_up(max(priors[0].size, scatter.size), WARP_SIZE), 256)
        self._estimate(
            "estimate_gaussians",
            threads,
            *(self._arrays[name] for name in ("means", "covariances", "whiteners")),
            *(*map(upload, priors), cupy.ndarray((len(self._counts), size), FLOAT64), size, rule),
            block=threads,
        )
        self._estimated |= {"means", "covariances"}

    def _fill(self, kernel: Any, threads: int, *arguments: Any, block: int = _THREADS) -> None:
        """Launches it now and after every M-step, with that many threads for each model."""
        blocks = ceil_div(len(self._counts) * threads, block)
        self._fills.append(functools.partial(kernel, blocks, block, *arguments))
        self._fills[-1]()

    def _make_transitions(self, as_logs: bool, transposed: bool, width: int) -> Array:
        count, n = len(self._counts), self.n_states
        table = cupy.zeros((count, 1, width, width), self.dtype)
        sizes = count, n, width, int(as_logs), int(transposed)
        kernel = _TABULATE("list_transitions", self.dtype)
        self._fill(kernel, n * n, table, self.log_transitions, *sizes)
        return table

    def _make_listing(self, form: Form) -> Listing:
        emission, arrays, count, n = self._emission, self._arrays, len(self._counts), self.n_states
        struct, *parts = listing(emission[:1] if emission._NAMES else emission, form)
        table, shifts = (
            a if a is None else cupy.zeros((count, *a.shape[1:]), a.dtype) for a in parts
        )
        if table is None:
            return Listing(struct, None)
        if isinstance(emission, Categorical):
            sizes = count, n, emission.n_symbols, table.shape[2], int(form.as_logs)
            kernel, logs = _TABULATE("list_symbols", form.real), arrays["log_probabilities"]
            self._fill(kernel, emission.n_symbols + 1, table, shifts, logs, *sizes)
        elif isinstance(emission, Gaussians):
            self._fill(
                _TABULATE("list_gaussians", form.real),
                WARP_SIZE,
                *(table, shifts, arrays.get("log_weights")),
                *(arrays[name] for name in ("means", "covariances", "whiteners")),
                *(table.shape[1], emission.n_dims, int(emission._layout.diagonal)),
                *(_sharing(emission), table.shape[2]),
                block=WARP_SIZE,
            )
        else:
            are_rates = isinstance(emission, Poisson)
            values = arrays["rates" if are_rates else "log_probabilities"]
            rest = table, values, values.size, int(are_rates)
            self._fill(_TABULATE("list_tallies"), values.size // count, *rest)
        return Listing(struct, table, shifts)


def _sharing(emission: Gaussians) -> int:
    """How many Gaussians in a row have the same covariance."""
    return emission._layout.n_components if emission.covariance_type == "tied" else 1
