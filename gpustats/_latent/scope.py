"""Some data under a model: the passes that score it, and one step of EM."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting.conjugate import Prior
from gpustats._latent import marks, packing, priors, screening, stationary
from gpustats._latent._backend import BACKENDS, Call
from gpustats._latent.model import LatentModel, checked, points_of
from gpustats._latent.outline import Outline
from gpustats._latent.records import Depth, Mode
from gpustats._latent.rows import Inputs, Rows
from gpustats._latent.search import Job
from gpustats._latent.source import Pass, Source
from gpustats._latent.stepping import Maximiser
from gpustats._latent.structure import Ellipses, structure_of
from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, Shape, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.errors import warn
from gpustats._runtime.statistics import Additive
from gpustats._runtime.tables import pick


@dataclass(frozen=True, eq=False)
class GeneralStatistics(Additive):
    """All that some data tells EM about a general model, in NumPy. Those of different rows add up.

    Attributes
    ----------
    model : GeneralModel
    log_likelihood, n_rows : (...) array
    sums : (..., M) array
        Counts and moments, or else the weighted gradient and curvature of the log density.
    """

    model: Any
    log_likelihood: np.ndarray
    n_rows: np.ndarray
    sums: np.ndarray = field(repr=False)


@contextlib.contextmanager
def opened(rows: Rows, outline: Outline, device: Device, check: bool) -> Iterator[Source]:
    """The workers of a cluster may have GPUs though this machine has none."""
    with (
        Call(BACKENDS, "cpu" if rows.is_lazy else device, check, *rows.homes) as call,
        np.errstate(all="ignore"),
    ):
        yield Source(call, rows.arrays, outline, device)


def matched(outline: Outline, rows: Rows, name: str) -> Outline:
    """The outline with the rows' trials and offset. Whatever it needs, the rows must have."""
    checks.require_trailing(rows.x, rows.name, (outline.n_dims,), f"to match {name}")
    for argument, count in (
        ("predictors", outline.n_predictors),
        (rows.gate_name, outline.n_gate_predictors),
    ):
        if (given := rows.width(argument)) != count and (given or count):
            raise ValueError(
                f"{name} has coefficients for {count or 'no'} {argument}, but {given or 'none'} "
                "were passed."
            )
    has = {argument: argument in rows.given for argument in ("trials", "offset")}
    for argument, is_given in has.items():
        if getattr(outline, f"has_{argument}") and not is_given:
            raise ValueError(
                f"{name} was fitted with {argument}; pass those of these rows too, if only as one "
                "number."
            )
    if rows.width("offset") == 1 and len({column.kinds for column in outline.columns}) > 1:
        raise ValueError(
            "The columns have different distributions, so offset needs a column for each; use 0 "
            "for none."
        )
    if "point_noise" in rows.given and (not outline.is_gaussian or outline.has_background):
        raise ValueError(
            "point_noise is for Gaussian components, with no predictors of their own and no "
            "background."
        )
    if not any(has.values()):
        return outline
    return checked(replace(outline, has_trials=has["trials"], has_offset=has["offset"]), name)


class Scope:
    """Each of the `spans` is a data set or a sequence, whose `point` is a member of the `model`.

    A mixture has a member for each data set. A chain's member pools the sequences that it meets, or
    else those that `pools` give it.
    """

    def __init__(
        self,
        inputs: Inputs,
        model: LatentModel,
        pools: np.ndarray | None = None,
        name: str = "model",
        may_be_lazy: bool = False,
    ) -> None:
        self.rows = rows = Rows(inputs, model.outline.is_chain, may_be_lazy)
        self.model = model._with(matched(model.outline, rows, name))
        self.structure, shape = structure_of(self.model.outline), model.batch_shape
        if pools is None:
            self.batch_shape = rows.extent.broadcast(**{rows.name: rows.batch_shape, name: shape})
        else:
            self.batch_shape = require_pools(rows, pools)
            count = int(pools.max(initial=-1)) + 1
            if len(shape) > 1 or (shape and shape < (count,)):
                raise ValueError(
                    f"{name} has batch shape {shape}; pass one for each key of shared."
                )
            self.model = self.model._broadcast_to(shape or (count,))
        self.arranged = rows.spans(self.batch_shape, self.model.batch_shape, pools)
        self.rows_shape = rows.extent.rows_shape(self.batch_shape)

    @property
    def spans(self) -> np.ndarray:
        return self.arranged.each

    def separately(self) -> "Scope":
        """With a member for each span."""
        self.model = self.model._broadcast_to(self.batch_shape)
        self.arranged = self.rows.spans(self.batch_shape, self.batch_shape)
        return self

    @contextlib.contextmanager
    def job(self, device: Device, check: bool) -> Iterator[Job]:
        if not self.rows.is_chain:
            self.separately()
        with opened(self.rows, self.model.outline, device, check) as source:
            yield Job(source, self.rows, self.arranged.pooled, math.prod(self.model.batch_shape))

    @contextlib.contextmanager
    def _pass(
        self, pooled: bool, device: Device, check: bool
    ) -> Iterator[tuple[Call, Pass, Array]]:
        """Over the spans or the members, with the model's points."""
        spans = self.arranged.pooled if pooled else self.spans
        count = math.prod(self.model.batch_shape) if pooled else len(spans)
        with opened(self.rows, self.model.outline, device, check) as source:
            own = Pass(source, self.structure, spans, count, kept=self.arranged.plans[pooled])
            yield source.call, own, source.call.derive(self.model, points_of).values

    def totals(self, device: Device, check: bool, mode: int = Mode.SOFT) -> tuple[np.ndarray, Call]:
        """Each span's log-likelihood, on the host."""
        with self._pass(False, device, check) as (call, own, points):
            found = call.fetch(own.sums(points, Depth.VALUE, mode))[:, 0]
            self._look(call, ~np.isfinite(found))
        return np.where(self.model.failed.reshape(-1)[self.spans["point"]], np.nan, found), call

    def columns(
        self, mode: int, wanted: slice, dtype: DTypeLike | None, device: Device, check: bool
    ) -> Array:
        """Of the work table, as (rows, columns). They are where the user's results go."""
        with self._pass(False, device, check) as (call, own, points):
            found = own.columns(points, mode, wanted, working_dtype(dtype, self.rows.x))
            if found.size and check and not math.isfinite(abs(found).max()):
                self._look(call, np.ones(len(self.spans), bool))
            return found

    def sums(self, depth: int, device: Device, check: bool) -> tuple[np.ndarray, Call]:
        """Each member's, on the host."""
        if not self.rows.is_chain:
            self.separately()
        with self._pass(True, device, check) as (call, own, points):
            sums, failed = own.sums(points, depth), self.model.failed.reshape(-1)
            found = call.fetch(sums).copy()
            if (is_odd := ~np.isfinite(found[:, 0]) | failed).any():
                self._look(call, is_odd[self.spans["point"]], depth == Depth.CURVATURE)
                found[failed], found[is_odd, 1:] = np.nan, np.nan
        return found, call

    def _by_member(self, values: np.ndarray) -> np.ndarray:
        shape = self.model.batch_shape
        return np.bincount(self.spans["point"], values, math.prod(shape)).reshape(shape)

    def statistics(self, device: Device, check: bool) -> tuple[GeneralStatistics, Call]:
        sums, call = self.sums(Depth.CURVATURE, device, check)
        sums = sums.reshape(*self.model.batch_shape, self.structure.n_sums)
        n_rows = self._by_member(self.rows.totals(self.spans)[0]).astype(np.int64)[()]
        return GeneralStatistics(self.model, sums[..., 0].copy()[()], n_rows, sums), call

    def gradient(self, device: Device, check: bool) -> tuple[Array, dict[str, Array]]:
        """Each member's log-likelihood, and its gradient even by what a fit would hold."""
        outline = self.model.outline
        if any(column.held for column in outline.columns):
            self.model = self.model._with(
                replace(outline, columns=tuple(replace(c, held=()) for c in outline.columns))
            )
            self.structure = structure_of(self.model.outline)
        sums, call = self.sums(Depth.GRADIENT, device, check)
        points, shape = self.model._points(), self.model.batch_shape
        with np.errstate(all="ignore"):
            stationary.add_openings(self.structure, points, sums)
            found = packing.gradient(self.structure, self.model._flat(), points, sums)
        if outline.is_stationary:
            del found["initial"]
        total, *arrays = call.hand_over_all(
            *(own.reshape(shape + own.shape[1:]) for own in (sums[:, 0].copy(), *found.values()))
        )
        return total, dict(zip(found, arrays, strict=True))

    def criterion(self, name: str, device: Device, check: bool) -> Array:
        """Each member's "aic", "bic" or "icl"."""
        if not self.rows.is_chain:
            self.separately()
        totals, call = self.totals(device, check, Mode.BEST if name == "icl" else Mode.SOFT)
        totals, weight = map(self._by_member, (totals, self.rows.totals(self.spans)[1]))
        if weight.size and not weight.any():
            raise ValueError(f"{self.rows.name} has no rows.")
        weight = np.where(weight > 0, weight, np.nan)
        price = 2 + 0 * weight if name == "aic" else np.log(weight)
        return call.hand_over(np.asarray(price * self.model.n_parameters - 2 * totals))

    def _look(self, call: Call, is_odd: np.ndarray, fits: bool = False) -> None:
        """At the rows of the spans whose results are odd."""
        if call.checks and is_odd.any():
            suspects = ~self.model.failed.reshape(-1)
            screening.refuse(
                self.rows,
                pick(self.spans, is_odd),
                self.structure,
                self.model._points(),
                suspects,
                fits,
            )


def require_pools(rows: Rows, pools: np.ndarray) -> Shape:
    if pools.shape != rows.batch_shape:
        raise ValueError(f"shared has {len(pools)} keys, for a batch of {rows.batch_shape}.")
    return pools.shape


def updated(
    statistics: GeneralStatistics, fixed: Any, prior: Prior | None, reg_covar: float | None = None
) -> Any:
    """The M-step. A member fails if it has no rows, or if its model cannot give them."""
    model = statistics.model
    structure = structure_of(model.outline.holding(fixed))
    maximiser = Maximiser(structure, priors.checked(prior, structure))
    points, sums = model._points().copy(), statistics.sums.reshape(-1, structure.n_sums)
    if reg_covar is not None:
        require_matrices(model.outline, "reg_covar")
        Ellipses.of(structure.terms[0], points).floors[...] = reg_covar
    if (unseen := np.asarray(statistics.n_rows == 0)).all() and unseen.size:
        raise ValueError("There are no rows to learn from.")
    values = packing.tidied(
        structure.outline, packing.unpack(structure, maximiser.on_host(points, sums)), model._flat()
    )
    failed = ~np.isfinite(sums[:, 0]) | unseen.reshape(-1)
    found = model._of(
        model.outline,
        {name: np.where(failed, np.nan, own.T).T for name, own in values.items()},
        model.batch_shape,
    )
    report_failures(found.failed & ~model.failed, unseen)
    with np.errstate(all="ignore"):
        aliased = (marks.aliased(structure, sums) & ~failed).reshape(model.batch_shape)
    if aliased.any():
        warn(
            f"Some slopes were left as they were{checks.for_members(aliased)}: their predictors "
            "are collinear, or so far from zero beside their spread that they seem constant."
        )
    return found


def require_matrices(outline: Outline, option: str) -> None:
    if not outline.columns[0].is_elliptical:
        raise ValueError(
            f"{option} is for the multivariate normal and t, not {outline.columns[0]}."
        )


def report_failures(failed: np.ndarray, unusable: np.ndarray) -> None:
    checks.report_failures(
        checks.besides_unusable(
            failed, unusable, "There are too few rows, or a column is missing throughout,"
        ),
        "EM failed",
        "There are too few rows, a column is missing throughout, or the start cannot produce the "
        "data.",
    )
