"""A general fit, from the user's options to its outcome and its warnings."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting.stopping import Stop
from gpustats._latent import eigenmodels, priors, scope, search
from gpustats._latent.model import LatentModel, checked
from gpustats._latent.outline import BACKGROUND, TRIALS, Column, Outline, Values, is_multivariate
from gpustats._latent.rows import Inputs, Rows
from gpustats._latent.sample import extremes
from gpustats._latent.scope import Scope
from gpustats._latent.search import Job, Outcome, Settings
from gpustats._latent.structure import structure_of
from gpustats._runtime import checks, share
from gpustats._runtime.arrays import Shape, as_parameter
from gpustats._runtime.device import Device
from gpustats._runtime.errors import warn
from gpustats._runtime.progress import Progress
from gpustats.distributions import Categorical, Family, Uniform
from gpustats.distributions.regression import defaults_of, linked_name, parameters_of

SIZE = (
    "_size"  # among a Categorical's held values: its categories, if the whole data has settled them
)
_MOST_CATEGORIES = 2**12


@dataclass(frozen=True)
class Request:
    """What the user asks for. Beside `init`, whatever else is given must agree with it."""

    families: Any  # one, or a tuple
    name: str  # of that argument
    outline: Outline  # with no columns yet
    covariance_type: str | None
    default_type: str
    init: LatentModel | None
    fixed: Any
    background: Any = False


class Fitted(NamedTuple):
    """`fields` are those that the families' fits share, in the batch shape."""

    outline: Outline
    outcome: Outcome
    batch_shape: Shape
    fields: dict[str, Any]

    def marked(self, name: str) -> np.ndarray:
        own = getattr(self.outcome.marks, name)
        return own.reshape(self.batch_shape + own.shape[1:])


def families_of(value: Any, name: str) -> list[Family]:
    if isinstance(value, tuple | list):
        return [Family.of(own, f"{name}[{i}]") for i, own in enumerate(value)]
    return [Family.of(value, name)]


def fit(
    inputs: Inputs,
    request: Request,
    pools: np.ndarray | bool,
    settings: Settings,
    bar: Progress,
    device: Device,
    check: bool,
) -> Fitted:
    """`pools` is each sequence's member, or whether all the sequences share theirs."""
    keys, values = pools if isinstance(pools, np.ndarray) else None, None
    if request.init is None:
        rows = Rows(inputs, request.outline.is_chain, may_be_lazy=True)
        shape = () if pools is True else rows.batch_shape
        if keys is not None:
            scope.require_pools(rows, keys)
            shape = (int(keys.max(initial=-1)) + 1,)
        spans = rows.spans(rows.batch_shape, shape, keys).pooled
        outline, values = _planned(request, rows, spans, math.prod(shape))
    else:
        own = Scope(
            inputs, _agreed(request, request.init, settings), keys, "init", may_be_lazy=True
        )
        own = own.separately() if pools is False else own
        rows, spans, shape = own.rows, own.arranged.pooled, own.model.batch_shape
        outline, values = own.model.outline, own.model._flat()
    working = outline.holding(request.fixed)
    if request.init is None and working.columns != outline.columns:
        raise ValueError(
            "fixed names a parameter that has no value yet. Pass a model as init, or give the "
            "value with the class, as in StudentT.given(df=4)."
        )
    if settings.reg_covar is not None:
        scope.require_matrices(outline, "reg_covar")
    settings = settings._replace(prior=priors.checked(settings.prior, structure_of(working)))
    with bar, scope.opened(rows, outline, device, check) as source:
        job = Job(source, rows, spans, math.prod(shape))
        _require_rows(job, 1 if request.init else outline.n_classes)
        found = search.fit(job, working, values, request.init is not None, settings, bar)
        history = found.history[:, : 1 + int(found.n_iter.max(initial=0))]
        arrays = found.log_likelihood, history, found.n_iter, found.stop == Stop.CONVERGED
        handed = source.call.hand_over_all(*(own.reshape(shape + own.shape[1:]) for own in arrays))
    fields = dict(zip(("log_likelihood", "history", "n_iter", "converged"), handed, strict=True))
    fields |= {"stop_reason": Stop.NAMES[found.stop].reshape(shape)[()]}
    fields |= {
        name: getattr(found.marks, name).reshape(shape)[()] for name in ("collinear", "separated")
    }
    return Fitted(outline, found, shape, fields)


def _require_rows(job: Job, least: int) -> None:
    most = int(job.totals()[0].max(initial=0))
    if job.count and most < least and not (share.current() and most):
        raise ValueError(
            f"{job.rows.name} has {most or 'no'} rows{' at most' * (job.count > 1)} to fit"
            f"{f', which is too few for {least} classes' * (least > 1)}."
        )


def _agreed(request: Request, init: LatentModel, settings: Settings) -> LatentModel:
    outline, wanted = init.outline, request.outline
    if settings.n_init not in (None, 1):
        raise ValueError(
            f"n_init is {settings.n_init}, but every start from init would be the same."
        )
    if outline.n_classes != wanted.n_classes:
        raise ValueError(
            f"init has {outline.n_classes} {'states' if outline.is_chain else 'components'}, not "
            f"{wanted.n_classes}."
        )
    if request.background is not False and not (
        request.background is True and outline.has_background
    ):
        raise ValueError("Beside init, any background and its bounds are those of init.")
    outline = replace(outline, is_stationary=outline.is_stationary or wanted.is_stationary)
    if request.covariance_type is not None:
        scope.require_matrices(outline, "covariance_type")
        outline = replace(outline, covariance_type=eigenmodels.checked(request.covariance_type))
    values = {name: own.copy() for name, own in init.parameters.items()}
    if request.families is not None:
        families = _for_columns(request, len(outline.columns))
        if [own.kinds for own in families] != [column.kinds for column in outline.columns]:
            raise ValueError(
                f"{request.name} is {request.families!r}, but that of init is {outline.columns[0]}."
            )
        columns = (
            replace(c, held=tuple(sorted({*c.held, *f.held})))
            for c, f in zip(outline.columns, families, strict=True)
        )
        outline = replace(outline, columns=tuple(columns))
        _set_held(outline, families, values)
    if outline.covariance_type != init.outline.covariance_type:
        matrices = values[outline.columns[0].matrix_name].reshape(
            -1, outline.n_classes, *[outline.n_dims] * 2
        )
        with np.errstate(all="ignore"):
            matrices[...] = eigenmodels.likeliest(
                outline.covariance_type, matrices, np.ones(matrices.shape[:2]), matrices
            )
    return init._of(_possible(outline, request.name), values)


def _possible(outline: Outline, name: str) -> Outline:
    if outline.is_stationary and outline.n_gate_predictors is not None:
        raise ValueError(
            "With transition_predictors, the chain has no stationary distribution to start from."
        )
    return checked(outline, name)


def _for_columns(request: Request, n_dims: int) -> list[Family]:
    families = families_of(request.families, request.name)
    if not isinstance(request.families, tuple | list):
        return families * (1 if is_multivariate(families[0].kinds) else n_dims)
    if len(families) != n_dims:
        raise ValueError(
            f"{request.name} has {len(families)} distributions, but the data has {n_dims} columns."
        )
    return families


def _planned(request: Request, rows: Rows, spans: np.ndarray, count: int) -> tuple[Outline, Values]:
    """The outline, and the values of what is never fitted."""
    families, ends = _for_columns(request, rows.n_dims), np.zeros((2, count, rows.n_dims))
    if request.background is True or any(
        own.kinds[-1] in (Uniform, Categorical) and not own.held for own in families
    ):
        ends = extremes(rows, spans, count)
    regressed, columns = "predictors" in rows.given, []
    for number, family in enumerate(families):
        size = rows.n_dims * is_multivariate(family.kinds)
        if family.kinds[-1] is Categorical:
            size = (
                family.held.get(SIZE)
                or np.size(family.held.get("probabilities", ()))
                or count_categories(ends[1, :, number], rows.name)
            )
        held = family.held.keys() - {SIZE}
        if regressed and (
            bad := held
            - (parameters_of(family.kinds, True).keys() - {linked_name(family.kinds, True)})
        ):
            raise ValueError(f"With predictors, {family!r} cannot hold {min(bad)}.")
        columns.append(Column(family.kinds, tuple(sorted(held - {TRIALS})), size))
    outline = replace(
        request.outline,
        columns=tuple(columns),
        n_predictors=rows.width("predictors"),
        n_gate_predictors=rows.width(rows.gate_name),
        has_background=request.background is not False,
    )
    if request.covariance_type is not None:
        scope.require_matrices(outline, "covariance_type")
    if columns[0].is_elliptical:
        outline = replace(
            outline,
            covariance_type=eigenmodels.checked(request.covariance_type or request.default_type),
        )
    outline = scope.matched(_possible(outline, request.name), rows, request.name)
    values = outline.blank(count)
    # The range of a constant column is widened, so that its density is finite.
    ends[1] = np.maximum(ends[1], ends[0] + 1e-9 * np.where(ends[0] == 0, 1, abs(ends[0])))
    for number, (column, family) in enumerate(zip(columns, families, strict=True)):
        known = defaults_of(column.kinds)
        if column.kinds[-1] is Uniform:
            known |= {"low": ends[0, :, number, None], "high": ends[1, :, number, None]}
        for name, view in outline.of_column(values, number).items():
            if not outline.ranges(column)[name].link and name not in family.held:
                if name not in known:
                    other = "pass each row's as trials=, or " * (name == TRIALS)
                    raise ValueError(
                        f"{column}'s {name} cannot be fitted; {other}give it as "
                        f"{column.kinds[-1].__name__}.given({name}=...)."
                    )
                view[...] = known[name]
    _set_held(outline, families, values)
    if outline.has_background:
        values[BACKGROUND[0]][...], values[BACKGROUND[1]][...] = (
            ends if request.background is True else bounds_of(request.background, rows.n_dims)
        )
    return outline, values


def count_categories(largest: np.ndarray, name: str) -> int:
    count = int(np.nanmax(largest, initial=0)) + 1
    if count > _MOST_CATEGORIES:
        raise ValueError(
            f"{name} holds the category {count - 1}, and the most here is {_MOST_CATEGORIES - 1}. "
            "Number the categories from 0, as np.unique(..., return_inverse=True) does."
        )
    return count


def bounds_of(background: Any, n_dims: int) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(background, tuple | list) or len(background) != 2:
        raise TypeError(f"background is {background!r}; pass True, or its bounds as (low, high).")
    low, high = (checks.finite_parameter(own, "background") for own in background)
    if {low.shape, high.shape} - {(), (n_dims,)} or not (low < high).all():
        raise ValueError(
            f"background must be (low, high), each a number or {n_dims} of them, with low < high."
        )
    return low + np.zeros(n_dims), high + np.zeros(n_dims)


def _set_held(outline: Outline, families: list[Family], values: Values) -> None:
    for number, (column, family) in enumerate(zip(outline.columns, families, strict=True)):
        views = outline.of_column(values, number)
        for name in family.held.keys() - {SIZE}:
            if name not in views:
                raise ValueError(f"trials and {family!r} both give {name}; pass only one of them.")
            value, shape = as_parameter(family.held[name], name), outline.own_shapes[number][name]
            if value.shape != shape:
                raise ValueError(
                    f"The {name} that is given has shape {value.shape}, not {shape}. To hold "
                    f"another for each class, pass a model as init, with fixed={name!r}."
                )
            allowed = outline.ranges(column)[name]
            checks.reject(
                ~allowed.holds(value) & (bool(allowed.link) | np.isnan(value)),
                value,
                name,
                f"it must be {allowed.wording}.",
            )
            views[name][...] = value


def report(found: Fitted, settings: Settings, init: LatentModel | None, empty: np.ndarray) -> None:
    """Warns of all that is wrong, each thing once."""
    reasons = np.asarray(found.fields["stop_reason"])
    word = "states" if found.outline.is_chain else "components"
    failed = (reasons == "failed") & ~(init.failed if init else np.False_)
    scope.report_failures(failed, found.outcome.unusable.reshape(found.batch_shape))
    settings.limits.report(reasons)
    marks = {
        "are empty": empty,
        "coincide": found.marked("coincident"),
        "have collapsed onto a few or repeated values": found.marked("collapsed"),
    }
    members = np.asarray(np.any([own.any(axis=-1) for own in marks.values()], axis=0))
    if (first := checks.first_index(members)) is not None:
        details = "; ".join(
            f"{word} {np.flatnonzero(own[first]).tolist()} {problem}"
            for problem, own in marks.items()
            if own[first].any()
        )
        opening = "In the first," if members.sum() > 1 else "Its"
        warn(
            f"The fit is degenerate{checks.for_members(members)}. {opening} {details}. Try fewer "
            f"{word}."
        )
    if (own := found.marked("collinear")).any():
        warn(
            f"The predictors are collinear{checks.for_members(own)}: one is constant, or a "
            "combination of "
            "those before it, and kept the slope that it started with. An intercept is always "
            "added."
        )
    if (own := found.marked("separated")).any():
        warn(
            f"The predictors separate the outcomes perfectly{checks.for_members(own)}, or an "
            "outcome never "
            "occurs, so some coefficients are on their way to infinity. Drop a predictor, or use "
            "fewer classes."
        )
