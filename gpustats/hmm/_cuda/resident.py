"""Models that stay on the GPU from one step of EM to the next."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np

from gpustats._fitting.acceleration import Climbs
from gpustats._fitting.conjugate import Update
from gpustats._fitting.gaussians import VARIANCE_FLOOR
from gpustats._runtime.arrays import FLOAT64, Array, Shape, upload
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, round_up
from gpustats._runtime.records import by_value
from gpustats.hmm._cuda.emissions import Form, Listing, listing
from gpustats.hmm._cuda.sections import Sections
from gpustats.hmm._cuda.tables import Tables
from gpustats.hmm._records import GAUSSIAN_RULE, PLACES, Job, PiecePlan
from gpustats.hmm.emissions import Categorical, Mixture, Poisson
from gpustats.hmm.emissions.base import Proportions
from gpustats.hmm.emissions.gaussian import Gaussians
from gpustats.hmm.model import Model

_ACCELERATE = KernelFile("hmm/accelerate.cu")
_MAXIMISE = KernelFile("hmm/maximise.cu")
_TABULATE = KernelFile("hmm/tabulate.cu")
_ADD_COUNTS = KernelFile("hmm/add_counts.cu")

_THREADS = 128


def prepare_resident(job: Job, accelerating: bool) -> None:
    """Names its kernels, so that they compile beside those of the first pass."""
    emission = job.model.emission
    _ADD_COUNTS("add_counts"), _MAXIMISE("hold_unvisited"), _MAXIMISE("estimate_rows")
    _TABULATE("list_transitions", job.dtype)
    if accelerating:
        _ACCELERATE("accelerate")
    if isinstance(emission, Gaussians):
        _MAXIMISE("estimate_gaussians")
    if isinstance(emission, Gaussians | Categorical):
        name = "list_gaussians" if isinstance(emission, Gaussians) else "list_symbols"
        _TABULATE(name, job.dtype), _TABULATE(name, FLOAT64)
    elif emission._NAMES:
        _TABULATE("list_tallies"), _MAXIMISE("estimate_rates")


class Resident(Tables):
    """A flat batch of models with constant transitions, and their latest rows of `Counts`.

    Each table that a pass asks for is filled by a kernel, and filled again by `tabulate`.
    """

    def __init__(self, job: Job, counts: np.ndarray, update: Update) -> None:
        super().__init__(job.model, job.observations.dtype, job.dtype, job.place)
        self._update, self._counts, self._sections = update, upload(counts), Sections(job.model)
        self._parameters = upload(self._sections.joined())
        self._arrays = self._sections.of_joined(self._parameters)
        self.initial = self._arrays["log_initial"]
        self.log_transitions = self._arrays["log_transition"]
        self.n_coordinates = self._sections.n_coordinates
        self._places = dict.fromkeys(("initial", "transition", "table"), _zeros(PLACES))
        self._rule = _zeros(GAUSSIAN_RULE)
        self._estimates: list[Callable[[Array], None]] = []
        self._fills: list[Callable[[], None]] = []
        self._plan_estimates()

    def maximise(self, moving: Array) -> None:
        """Takes the M-step of the models marked in `moving`. It unmarks, and leaves as they were,
        those that have an unvisited state or that come near a floor."""
        for estimate in self._estimates:
            estimate(moving)

    def accelerate(self, moving: Array, climbs: Climbs, history: Array, most_passes: int) -> None:
        """Follows `maximise`. It puts trial points in place of the models, and unmarks the runs
        that end."""
        _ACCELERATE("accelerate")(
            len(self._counts),
            min(round_up(self.n_coordinates, WARP_SIZE), 512),
            *(self._counts, moving, *self._counts.shape, self._parameters, history, *climbs),
            *(history.shape[1], self.n_coordinates, most_passes, *self._places.values()),
            *(int(isinstance(self._emission, Poisson)), self._rule),
        )

    def tabulate(self) -> None:
        """Fills the tables again, after the models have changed."""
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
        views = self._sections.of_joined(fetch(self._parameters))
        return self._sections.model(views, self._update.fixed), fetch(self._counts).copy()

    def points(self) -> np.ndarray:
        """The first models, as `Climbs` holds them."""
        return self._sections.rows()

    def models(self, points: np.ndarray) -> Model:
        return self._sections.model(self._sections.of_rows(points), self._update.fixed)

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
        elif isinstance(emission, Poisson):
            self._plan_rates((n, emission.n_dims), sums, 1, n)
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

    def _place(self, name: str, shape: Shape, *places: int) -> np.ndarray:
        fields = math.prod(shape[:-1]), shape[-1], *places, name in self._update.fixed
        found = self._places[name if name in self._places else "table"] = by_value(PLACES, *fields)
        return found

    def _plan_rows(self, name: str, shape: Shape, *steps: int) -> None:
        places, logs = self._place(name, shape, *steps), self._arrays[f"log_{name}"]
        if name not in self._update.fixed:
            threads = WARP_SIZE * math.prod(shape[:-1])
            self._estimate("estimate_rows", threads, logs, upload(self._prior(name, shape)), places)

    def _plan_rates(self, shape: Shape, *steps: int) -> None:
        places = self._place("rates", shape, *steps)
        if "rates" not in self._update.fixed:
            prior = upload(np.stack([self._prior(name, shape) for name in ("exposure", "events")]))
            self._estimate("estimate_rates", math.prod(shape), self._arrays["rates"], prior, places)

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
        self._rule = by_value(
            GAUSSIAN_RULE,
            *(self.n_states, emission._n_mixed, n_dims, layout.diagonal),
            *(layout.covariance_type == "spherical", _sharing(emission)),
            *("means" in update.fixed, "covariances" in update.fixed),
            VARIANCE_FLOOR if update.variance_floor is None else update.variance_floor,
            update.least_variance,
        )
        size = n_dims + priors[0].size + scatter.size + n_dims**2 * (not layout.diagonal)
        threads = min(round_up(max(priors[0].size, scatter.size), WARP_SIZE), 256)
        self._estimate(
            "estimate_gaussians",
            threads,
            *(self._arrays[name] for name in ("means", "covariances", "factors", "whiteners")),
            *(*map(upload, priors), cupy.ndarray((len(self._counts), size), FLOAT64)),
            *(size, self._rule),
            block=threads,
        )

    def _fill(self, kernel: Any, threads: int, *arguments: Any, block: int = _THREADS) -> None:
        """Launches it now and in every `tabulate`, with that many threads for each model."""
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


def _zeros(kind: np.dtype) -> np.ndarray:
    return by_value(kind, *[0] * len(kind.descr))


def _sharing(emission: Gaussians) -> int:
    """How many Gaussians in a row have the same covariance."""
    return emission._layout.n_components if emission.covariance_type == "tied" else 1
