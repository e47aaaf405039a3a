"""The M-steps and accelerated steps of models that stay on the GPU."""

import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from gpustats._fitting.acceleration import Climbs
from gpustats._fitting.conjugate import Update
from gpustats._fitting.gaussians import VARIANCE_FLOOR
from gpustats._runtime.arrays import FLOAT64, Array, Shape, upload
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, round_up
from gpustats._runtime.records import by_value
from gpustats.hmm._cuda.resident import Resident, prepare_resident, sharing
from gpustats.hmm._records import GAUSSIAN_RULE, PLACES, Job
from gpustats.hmm.emissions import Mixture, Poisson
from gpustats.hmm.emissions.base import Proportions
from gpustats.hmm.emissions.gaussian import Gaussians
from gpustats.hmm.model import Model

_ACCELERATE = KernelFile("hmm/accelerate.cu")
_MAXIMISE = KernelFile("hmm/maximise.cu")

_THREADS = 128


def prepare_steps(job: Job, accelerating: bool) -> None:
    """Names their kernels, so that they compile beside those of the first pass."""
    prepare_resident(job)
    _MAXIMISE("hold_unvisited"), _MAXIMISE("estimate_rows")
    if accelerating:
        _ACCELERATE("accelerate")
    if isinstance(job.model.emission, Gaussians):
        _MAXIMISE("estimate_gaussians")
    elif isinstance(job.model.emission, Poisson):
        _MAXIMISE("estimate_rates")


class Stepper:
    """Changes the resident models in place, by their latest counts."""

    def __init__(self, resident: Resident, update: Update) -> None:
        self._resident, self._update, self._counts = resident, update, resident.counts
        self._emission, self._arrays = resident.emission, resident.arrays
        self.n_coordinates = resident.sections.n_coordinates
        self._places = dict.fromkeys(("initial", "transition", "table"), _zeros(PLACES))
        self._rule = _zeros(GAUSSIAN_RULE)
        self._estimates: list[Callable[[Array], None]] = []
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
            *(
                self._counts,
                moving,
                *self._counts.shape,
                self._resident.parameters,
                history,
                *climbs,
            ),
            *(history.shape[1], self.n_coordinates, most_passes, *self._places.values()),
            *(int(isinstance(self._emission, Poisson)), self._rule),
        )

    def fetched(self, fetch: Callable[[Array], np.ndarray]) -> tuple[Model, np.ndarray]:
        """The models and their counts, on the host."""
        views = self._resident.sections.of_joined(fetch(self._resident.parameters))
        return self._resident.sections.model(views, self._update.fixed), fetch(self._counts).copy()

    def points(self) -> np.ndarray:
        """The first models, as `Climbs` holds them."""
        return self._resident.sections.rows()

    def models(self, points: np.ndarray) -> Model:
        return self._resident.sections.model(
            self._resident.sections.of_rows(points), self._update.fixed
        )

    def _plan_estimates(self) -> None:
        """Those that can unmark a model come first."""
        emission, n = self._emission, self._resident.n_states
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
            *(self._resident.n_states, emission._n_mixed, n_dims, layout.diagonal),
            *(layout.covariance_type == "spherical", sharing(emission)),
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


def _zeros(kind: np.dtype) -> np.ndarray:
    return by_value(kind, *[0] * len(kind.descr))
