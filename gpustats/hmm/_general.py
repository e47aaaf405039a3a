"""What the functions of `hmm` do with a general model, or with options that need one."""

from typing import Any

import numpy as np

from gpustats._latent import fitting
from gpustats._latent.fitting import SIZE, Request
from gpustats._latent.model import padded
from gpustats._latent.outline import Outline
from gpustats._latent.rows import Inputs
from gpustats._latent.scope import GeneralStatistics, Scope
from gpustats._latent.scope import updated as maximised
from gpustats._latent.search import Settings
from gpustats._runtime import checks
from gpustats._runtime.arrays import as_array, namespace, to_host
from gpustats._runtime.device import Device
from gpustats._runtime.progress import Progress
from gpustats.distributions import Distribution, Family
from gpustats.hmm._data import Pooled, refuse_a_column
from gpustats.hmm.emissions import Categorical, Gaussian
from gpustats.hmm.general import CLASSIC, GeneralModel, require_classic, with_classic
from gpustats.hmm.model import Model, require_model
from gpustats.hmm.results import GeneralFit

_UNVISITED_ROWS = 1e-3


def is_needed(inputs: Inputs, model: Any) -> bool:
    return type(model) is GeneralModel or not inputs.is_plain or inputs.weights is not None


def lifted(model: Any, name: str = "model") -> GeneralModel:
    if type(model) is GeneralModel:
        return model
    require_model(model, name)
    if model._varies:
        raise TypeError(
            "TimeVarying transitions do not go with predictors, trials, an offset or weights."
        )
    gates = {"initial": model.initial, "transition": model.transition}
    return with_classic(Outline((), model.n_states, True), gates, model.emission)


def lowered(model: GeneralModel) -> Any:
    """A `Model`, if it stands for one."""
    if model.outline.style != "classic" or not model._is_plain:
        return model
    return plain_model(model.initial, model.transition, model.emission)


@np.errstate(divide="ignore")
def plain_model(initial: np.ndarray, transition: np.ndarray, emission: Any) -> Model:
    """From arrays of one batch shape, which may hold NaN."""
    logs = {"log_initial": np.log(initial), "log_transition": np.log(transition)}
    return Model._unchecked(initial=initial, transition=transition, emission=emission, **logs)


def alike(models: list[Any]) -> list[Any]:
    """With the least number of states and the narrowest covariance type that hold them all."""
    count = max(model.n_states for model in models)
    kinds = {getattr(model.emission, "covariance_type", "") for model in models}
    if all(type(model) is Model for model in models) and len(kinds) == 1:
        return [_with_more_states(model, count) for model in models]
    general = [lifted(model) for model in models]
    kinds = {model.outline.covariance_type for model in general}
    kind = kinds.pop() if len(kinds) == 1 else "diag" if kinds <= {"diag", "spherical"} else "full"
    return [lowered(padded(model, count, kind)) for model in general]


def _with_more_states(model: Any, count: int) -> Model:
    own, is_real = np.arange(count).clip(max=model.n_states - 1), np.arange(count) < model.n_states
    emission = model.emission._by_state(lambda array: array[:, own])
    return plain_model(
        model.initial[:, own] * is_real, model.transition[:, own][..., own] * is_real, emission
    )


def by_classic_names(values: dict[str, Any], model: Any, adds_up: bool = False) -> dict[str, Any]:
    """Errors or slopes, as a `Model` has them. A shared variance's slopes add up."""
    gates = {name: values[name] for name in ("initial", "transition")}
    kind = model.outline.covariance_type
    if "covariance" not in values:
        name, own = (
            ("rates", values["mean"])
            if "mean" in values
            else ("probabilities", values["probabilities"])
        )
        return gates | {name: own.reshape(*gates["initial"].shape, -1)}
    own = to_host(values["covariance"])
    if adds_up and kind in ("tied", "spherical"):
        own = own.sum(axis=-3) if kind == "tied" else np.trace(own, axis1=-2, axis2=-1)
    else:
        own = model._typed_covariances(own)
    return gates | {"means": values["mean"], "covariances": namespace(values["mean"]).asarray(own)}


def prepared(
    inputs: Inputs, takes_symbols: bool, missing: int | None
) -> tuple[Inputs, np.ndarray | None]:
    """With symbols as a column. Also each sequence's member, if keys have chosen them."""
    lengths, pools = inputs.lengths if type(inputs.lengths) is Pooled else (inputs.lengths, None)
    if takes_symbols:
        x = as_array(inputs.x, "observations")
        if x.shape[1:] == (1,) and lengths is None:
            refuse_a_column(x)
        x = x if x.shape[1:] == (1,) and lengths is not None else x[..., None]
        inputs = inputs._replace(
            x=x if missing is None else namespace(x).where(x == missing, np.nan, x)
        )
    return inputs._replace(lengths=lengths), pools


def scope(inputs: Inputs, model: Any, may_be_lazy: bool = False) -> Scope:
    model = lifted(model)
    inputs, pools = prepared(inputs, model._takes_symbols, model.outline.missing)
    return Scope(inputs, model, pools, may_be_lazy=may_be_lazy)


def names_distributions(emission: Any) -> bool:
    is_class = isinstance(emission, type) and issubclass(emission, Distribution)
    return is_class or isinstance(emission, tuple | list | Family | Distribution)


def request(
    emission: Any, n_states: int, initial: Any, init: Any, fixed: Any, options: dict[str, Any]
) -> tuple[Request, bool]:
    """For a general fit. Also whether its observations are symbols, with no axis of columns."""
    if initial is not None:
        checks.require_choice(initial, "initial", "stationary")
    start, usual = None if init is None else lifted(init, "init"), "full"
    style = "tuple" if isinstance(emission, tuple | list) else "one"
    takes_symbols = start._takes_symbols if start else emission is Categorical
    if not names_distributions(emission) and (emission is not None or start is None):
        kind = Gaussian if emission is None else emission
        require_classic(kind)
        held = (
            {SIZE: checks.as_integer(options["n_symbols"], "n_symbols", 1)}
            if takes_symbols and "n_symbols" in options and not start
            else {}
        )
        emission, style, usual = Family((CLASSIC[kind],), held), "classic", "diag"
    for name in options.keys() - {"covariance_type", *["n_symbols", "missing"] * takes_symbols}:
        raise ValueError(f"{name} does not apply to these emissions.")
    missing = options.get("missing")
    missing = missing if missing is None else checks.as_integer(missing, "missing", -(2**53), 2**53)
    outline = Outline(
        (), n_states, True, is_stationary=initial is not None, style=style, missing=missing
    )
    return Request(
        emission, "emission", outline, options.get("covariance_type"), usual, start, fixed
    ), takes_symbols


def refuse_a_floor(variance_floor: float | None) -> None:
    if variance_floor is not None:
        raise ValueError(
            "variance_floor is only for hmm's own emissions, with no predictors, weights or "
            "stationary start."
        )


def updated(
    statistics: GeneralStatistics, fixed: Any, prior: Any, variance_floor: float | None
) -> Any:
    refuse_a_floor(variance_floor)
    return lowered(maximised(statistics, fixed, prior))


def fit(
    inputs: Inputs,
    request: Request,
    takes_symbols: bool,
    shared: bool,
    settings: Settings,
    progress: bool,
    device: Device,
    check: bool,
) -> GeneralFit:
    inputs, pools = prepared(inputs, takes_symbols, (request.init or request).outline.missing)
    bar = Progress("hmm.fit", 0, progress)
    found = fitting.fit(
        inputs, request, bool(shared) if pools is None else pools, settings, bar, device, check
    )
    model = GeneralModel._of(found.outline, found.outcome.values, found.batch_shape)
    unvisited = found.marked("counts") < _UNVISITED_ROWS
    result = GeneralFit(
        model=lowered(model),
        unvisited=unvisited,
        collapsed=found.marked("collapsed"),
        **found.fields,
    )
    bar.raise_if_interrupted(result)
    fitting.report(found, settings, request.init, unvisited)
    return result
