"""The data sets of one call: checked, placed on the back end, and described member by member."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._latent import spreading
from gpustats._runtime import checks, chunks, executor, share
from gpustats._runtime.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    Shape,
    as_array,
    as_rows,
    namespace,
    working_dtype,
)
from gpustats._runtime.batch import positions
from gpustats._runtime.device import Device
from gpustats._runtime.executor import Cost
from gpustats._runtime.members import Extent
from gpustats._runtime.spreading import Arguments, Work
from gpustats._runtime.tables import as_table, largest, pick
from gpustats._runtime.tabular import Roles
from gpustats.mixture._backend import BACKENDS, Call
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import MEMBER, Columns, Group, PrecisionPath, Rows, Survey
from gpustats.mixture.model import Model, require_model

_BESIDE = "predictors", "weight_predictors", "trials", "offset", "point_noise"
ROWS = Roles(
    "x",
    ("sample_weight", "labels_init", *_BESIDE),
    records=("model", "init"),
    per_member={"means_init": 2},
)

LABEL = np.dtype(np.int32)


def work_of(arguments: Arguments) -> Work:
    if arguments.get("component") is not None:
        spreading.settle_categories(arguments, "x", "component")
    axes = {"x": "ND", "sample_weight": "N", "labels_init": "N", "means_init": "KD"}
    return Work(axes | spreading.axes_of(arguments, "x"))


class Sample(NamedTuple):
    """The data as it was passed, with its shapes checked."""

    x: Array  # (..., N, D)
    extent: Extent
    weights: Array | None  # (..., N)
    labels: np.ndarray | None  # shaped like the weights
    batch_shape: Shape
    lazy: tuple[Any, Any] | None = None  # the real x and weights, if x is Dask's

    @classmethod
    def lazily(
        cls, x: ArrayLike, lengths: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> "Sample":
        """`of`, without computing a Dask array."""
        lazy_x, lazy_weights = chunks.as_dask(x), chunks.as_dask(sample_weight)
        if lazy_x is None:
            return cls.of(x, lengths, sample_weight)
        weights = sample_weight if lazy_weights is None else chunks.stand_in(lazy_weights)
        sample = cls.of(chunks.stand_in(lazy_x), lengths, weights)
        return sample._replace(
            lazy=(lazy_x, sample.weights if lazy_weights is None else lazy_weights)
        )

    @classmethod
    def of(
        cls, x: ArrayLike, lengths: ArrayLike | None, sample_weight: ArrayLike | None = None
    ) -> "Sample":
        x = as_rows(x, "x")
        extent = Extent.of(x.shape, 1, lengths, "x")
        sample = cls(x, extent, None, None, extent.batch_shape)
        if sample_weight is None:
            return sample
        weights = as_array(sample_weight, "sample_weight")
        return sample._with_entries(weights, "sample_weight")._replace(weights=weights)

    def under(self, model: Model, name: str = "model") -> "Sample":
        require_model(model, name)
        checks.require_trailing(self.x, "x", (model.n_dims,), f"to match the means of {name}")
        return self.broadcast_with(name, model.batch_shape)

    def labelled(self, labels: np.ndarray, name: str) -> "Sample":
        sample, weights = self._with_entries(labels, name), self.weights
        if weights is not None and weights.shape != labels.shape:
            shape = np.broadcast_shapes(weights.shape, labels.shape)
            weights = namespace(weights).broadcast_to(weights, shape)
            labels = np.broadcast_to(labels, shape)
        return sample._replace(weights=weights, labels=labels)

    def broadcast_with(self, name: str, shape: Shape) -> "Sample":
        if shape == self.batch_shape:
            return self
        return self._replace(
            batch_shape=self.extent.broadcast(**{"x": self.batch_shape, name: shape})
        )

    def _with_entries(self, entries: Array, name: str) -> "Sample":
        checks.require_trailing(entries, name, self.x.shape[-2:-1], "to match the rows of x")
        if self.extent.is_ragged and entries.ndim > 1:
            raise ValueError(f"{name} has shape {entries.shape}; with lengths it has one axis.")
        return self.broadcast_with(name, entries.shape[:-1])

    @property
    def rows_shape(self) -> Shape:
        """The shape of a result with one number for each row."""
        return self.extent.rows_shape(self.batch_shape)

    def call(self, device: Device, check: bool) -> Call:
        return Call(BACKENDS, device, check, self.x, self.weights)

    def positions(self, own_shape: Shape) -> np.ndarray:
        return positions(own_shape, self.batch_shape)

    def members(self) -> np.ndarray:
        members = np.zeros(math.prod(self.batch_shape), MEMBER)
        members["identity"] = np.arange(first := share.first_member(), first + len(members))
        members["log_likelihood"], members["weight_unit"] = np.nan, 1
        members["first_row"], members["n_rows"] = self.extent.locate(self.batch_shape)
        entries = self.labels if self.weights is None else self.weights
        if self.extent.is_ragged:
            members["first_entry"] = members["first_row"]
        elif entries is not None:
            members["first_entry"] = self.positions(entries.shape[:-1]) * self.x.shape[-2]
        return members


class Data:
    """A sample on the call's back end.

    Unweighted rows are taken to be complete and finite until a pass over them goes wrong, or a
    start needs their moments. Only then are they surveyed.
    """

    is_whole = True  # on the back end
    most_rows = 0  # that go through the card at a time, if they are streamed
    sampled: int | None = None  # If its rows are only a sample, the most that a member has.
    _least_rows = 0
    _lacking: np.ndarray | bool = False

    def __init__(self, call: Call, sample: Sample, dtype: DTypeLike | None, check: bool) -> None:
        self.call, self.sample, self.batch_shape = call, sample, sample.batch_shape
        self.dtype, self._check = working_dtype(dtype, sample.x), check
        self.n_dims = sample.x.shape[-1]
        self.members = sample.members()
        self._survey: Survey | None = None
        self._positions: dict[Shape, np.ndarray] = {}
        self._derived: dict[Any, np.ndarray] = {}
        self._place()

    def derive(self, build: Callable[["Data"], np.ndarray]) -> np.ndarray:
        """`build(self)`, computed once."""
        if build not in self._derived:
            self._derived[build] = build(self)
        return self._derived[build]

    def _place(self) -> None:
        call, weights, labels = self.call, self.sample.weights, self.sample.labels
        x = call.put(self.sample.x, self.dtype)
        self.rows = Rows(
            x if x.ndim == 2 else x.reshape(-1, self.n_dims),
            None if weights is None else call.put(weights, FLOAT64).reshape(-1),
        )
        self.labels = None if labels is None else call.put(labels, LABEL).reshape(-1)
        if weights is not None:
            self.survey()

    def spans(self, member_bytes: int) -> list[slice]:
        """The pieces of the batch, at that much scratch memory for each member."""
        return executor.cut_members(
            self.call, self.members["n_rows"], Cost(member_bytes), self.most_rows
        )

    def each(self, spans: Iterable[slice]) -> Iterable[slice]:
        """The same spans, each of which has its rows on the back end until the next is taken."""
        return spans

    def _groups(self) -> Iterator[tuple[slice, np.ndarray | slice, Group]]:
        for span in self.each(self.spans(MEMBER.itemsize + 64 + 32 * self.n_dims)):
            yield from ((span, *found) for found in groups(self.call, self.members[span]))

    def positions(self, own_shape: Shape) -> np.ndarray:
        if own_shape not in self._positions:
            self._positions[own_shape] = self.sample.positions(own_shape)
        return self._positions[own_shape]

    def survey(self) -> Survey:
        """Refuses bad values, and sends the members with gaps the careful way."""
        if self._survey is not None:
            return self._survey
        found = np.empty((len(self.members), len(Survey._fields)))
        for span, chosen, group in self._groups():
            found[span][chosen] = self.call.backend.survey_rows(self.rows, group)
        survey = self._survey = Survey(*found.T)
        if survey.n_bad.any():
            self._refuse_bad_values()
        self.members["weight_unit"] = np.where(survey.heaviest > 0, survey.heaviest, 1)
        self.members["least"][survey.most_missing > 0] = PrecisionPath.GAPS
        self.rows = self.rows._replace(most_missing=int(survey.most_missing.max(initial=0)))
        return survey

    @functools.cached_property
    def longest(self) -> int:
        return largest(share.all_lengths(self.members["n_rows"]))

    @property
    def n_in_batch(self) -> int:
        """The members of the whole batch, of which these may be a share."""
        return share.n_members(len(self.members))

    @property
    def surveyed(self) -> bool:
        return self._survey is not None

    def _refuse_bad_values(self) -> None:
        refuse_bad_values(self.sample.x, self.sample.weights, self.dtype, self._check)

    @property
    def n_counted(self) -> np.ndarray:
        return self.survey().n_counted if self.surveyed else self.members["n_rows"]

    @property
    def total_weight(self) -> np.ndarray:
        return self.survey().weight if self.surveyed else self.members["n_rows"]

    def require_rows(self, least: int) -> None:
        """Members with fewer rows are `unusable` from now on, and an error if they are all."""
        self._least_rows, counts = least, self.n_counted
        if len(counts) and largest(counts) < least and len(counts) == self.n_in_batch:
            weighted = " whose sample weight is not zero" * (self.rows.weights is not None)
            raise ValueError(
                f"x has {int(counts.max())} rows{weighted}{' at most' * (len(counts) > 1)}; "
                f"at least {least} are needed."
            )

    @property
    def unusable(self) -> np.ndarray:
        """The members that have too few rows, or are known to lack a column."""
        return (self.n_counted < self._least_rows) | self._lacking

    @functools.cached_property
    def columns(self) -> Columns:
        self.survey()
        means, variances = np.zeros((2, len(self.members), self.n_dims))
        for span, chosen, group in self._groups():
            centres = np.zeros((len(group.members), self.n_dims))
            for _ in range(2):  # The second pass, about the means, does not cancel.
                sums = self.call.backend.survey_columns(self.rows, group, self.call.send(centres))
                with np.errstate(all="ignore"):
                    first, second = sums[:, 1] / sums[:, 0], sums[:, 2] / sums[:, 0]
                    centres, spread = centres + first, second - first**2
            means[span][chosen] = centres
            variances[span][chosen] = np.where(spread > 1e-9 * second, spread, 0)
        unseen = np.isnan(means) & (self.survey().n_bad == 0)[:, None]
        self._lacking = unseen.any(axis=1)
        if self._lacking.all() and 0 < len(unseen) == self.n_in_batch:
            column = unseen.sum(axis=0).argmax()
            raise ValueError(f"Column {column} of x is NaN throughout; drop that column.")
        return Columns(means, np.where(variances > 0, variances, 1), variances == 0)

    def sources(self, members: np.ndarray) -> np.ndarray:
        """The data's member that each of these is, or restarts."""
        return members["identity"] % self.n_in_batch - share.first_member()

    def plan(
        self,
        members: np.ndarray,
        layout: ParameterLayout,
        paths: np.ndarray | int,
        scoring: bool = False,
    ) -> None:
        """Sets the members' first precision paths, given the fastest that their models allow."""
        fastest = self.call.backend.fastest(self.rows, layout, scoring)
        members["least"] = np.maximum(members["least"], fastest)
        members["path"] = np.maximum(members["least"], paths)

    def found_gaps(self, members: np.ndarray) -> np.ndarray:
        """After a setback: which of these members turn out to have gaps. They get another path."""
        self.survey()
        least = self.members["least"][self.sources(members)]
        gapped = (least == PrecisionPath.GAPS) & (members["least"] < PrecisionPath.GAPS)
        members["least"][gapped] = members["path"][gapped] = PrecisionPath.GAPS
        return gapped


def refuse_bad_values(x: Array, weights: Array | None, dtype: np.dtype, check: bool) -> None:
    if check:
        checks.require_finite(x, "x", dtype, missing=True)
    if weights is not None:  # Unlike infinite data, they would not fail the fit.
        remedy = "a weight must be finite and not negative."
        checks.screen(weights, lambda w: ~((w >= 0) & (w < np.inf)), "sample_weight", remedy)


def groups(
    call: Call, members: np.ndarray, wanted: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray | slice, Group]]:
    """Groups the members that want a pass by their precision path and their length."""
    paths = (
        members["path"] if wanted is None else np.where(wanted, members["path"], PrecisionPath.DONE)
    )
    lengths = members["n_rows"]
    if len(members) == 1 or (
        len(members) and (paths == paths[0]).all() and (lengths == lengths[0]).all()
    ):
        choices: list[np.ndarray | slice] = [slice(None)] if paths[0] != PrecisionPath.DONE else []
    else:
        # Within a class, lengths differ at most fourfold, or are all short.
        kinds = paths + PrecisionPath.DONE * (np.frexp(lengths >> 8)[1] // 2)
        waiting = paths != PrecisionPath.DONE
        choices = [np.flatnonzero(waiting & (kinds == kind)) for kind in np.unique(kinds[waiting])]
    for chosen in choices:
        own = members if isinstance(chosen, slice) else pick(members, chosen)
        own["launched"] = own["path"]
        yield (
            chosen,
            Group(own, call.send(as_table(own)), int(own["path"][0]), largest(own["n_rows"])),
        )
