"""Models whose parameters, tables and counts all stay on the GPU."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array, upload
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div
from gpustats.hmm._cuda.emissions import Form, Listing, listing
from gpustats.hmm._cuda.sections import Sections
from gpustats.hmm._cuda.tables import Tables
from gpustats.hmm._records import Counts, Job, PiecePlan
from gpustats.hmm.emissions import Categorical, Poisson
from gpustats.hmm.emissions.gaussian import Gaussians

_TABULATE = KernelFile("hmm/tabulate.cu")
_ADD_COUNTS = KernelFile("hmm/add_counts.cu")

_THREADS = 128


def prepare_resident(job: Job) -> None:
    """Names its kernels, so that they compile side by side."""
    emission = job.model.emission
    _ADD_COUNTS("add_counts"), _TABULATE("list_transitions", job.dtype)
    if isinstance(emission, Gaussians | Categorical):
        name = "list_gaussians" if isinstance(emission, Gaussians) else "list_symbols"
        _TABULATE(name, job.dtype), _TABULATE(name, FLOAT64)
    elif emission._NAMES:
        _TABULATE("list_tallies")


class Resident(Tables):
    """A flat batch of models with constant transitions, and their latest rows of `Counts`.

    Each table that a pass asks for is filled by a kernel, and filled again by `tabulate`.
    """

    def __init__(self, job: Job, counts: np.ndarray | None = None) -> None:
        super().__init__(job.model, job.observations.dtype, job.dtype, job.place)
        prepare_resident(job)
        shape = len(job.model), Counts.width(job.model, 1)
        self.counts = cupy.ndarray(shape, FLOAT64) if counts is None else upload(counts)
        self.sections = Sections(job.model)
        self.parameters = upload(self.sections.joined())
        self.arrays = self.sections.of_joined(self.parameters)
        self.initial, self.log_transitions = (
            self.arrays["log_initial"],
            self.arrays["log_transition"],
        )
        self._fills: list[Callable[[], None]] = []

    def tabulate(self) -> None:
        """Fills the tables again, after the models have changed."""
        for fill in self._fills:
            fill()

    def replace_counts(self, parts: Iterable[tuple[PiecePlan, Array]]) -> Array:
        """With the sum of some pieces' rows. Returns the log-likelihoods."""
        self.counts.data.memset_async(0, self.counts.nbytes)
        totals = cupy.zeros(len(self.counts), FLOAT64)
        for plan, rows in parts:
            if "models" not in plan.kept:
                plan.kept["models"] = upload(plan.models)
            arrays = rows, plan.kept["models"], self.counts, totals
            _ADD_COUNTS("add_counts")(ceil_div(rows.size, _THREADS), _THREADS, *arrays, *rows.shape)
        return totals

    def _fill(self, kernel: Any, threads: int, *arguments: Any, block: int = _THREADS) -> None:
        """Launches it now and in every `tabulate`, with that many threads for each model."""
        blocks = ceil_div(len(self.counts) * threads, block)
        self._fills.append(functools.partial(kernel, blocks, block, *arguments))
        self._fills[-1]()

    def _make_transitions(self, as_logs: bool, transposed: bool, width: int) -> Array:
        count, n = len(self.counts), self.n_states
        table = cupy.zeros((count, 1, width, width), self.dtype)
        sizes = count, n, width, int(as_logs), int(transposed)
        kernel = _TABULATE("list_transitions", self.dtype)
        self._fill(kernel, n * n, table, self.log_transitions, *sizes)
        return table

    def _make_listing(self, form: Form) -> Listing:
        emission, arrays, count, n = self.emission, self.arrays, len(self.counts), self.n_states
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
                *(sharing(emission), table.shape[2]),
                block=WARP_SIZE,
            )
        else:
            are_rates = isinstance(emission, Poisson)
            values = arrays["rates" if are_rates else "log_probabilities"]
            rest = table, values, values.size, int(are_rates)
            self._fill(_TABULATE("list_tallies"), values.size // count, *rest)
        return Listing(struct, table, shifts)


def sharing(emission: Gaussians) -> int:
    """How many Gaussians in a row have the same covariance."""
    return emission._layout.n_components if emission.covariance_type == "tied" else 1
