"""Between objects and what a saved file holds: a tree that JSON can spell, and numbered arrays.

A record's names are part of the format. To change one, raise VERSION and translate older trees when
they are decoded; tests/saved/ keeps files of every version.
"""

import dataclasses
from typing import Any

import numpy as np

from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._latent.outline import Column, Outline
from gpustats._runtime.arrays import is_on_gpu, to_host
from gpustats._runtime.batch import Batched
from gpustats._runtime.labels import Labels
from gpustats.gp._data import Data
from gpustats.gp._settings import Settings
from gpustats.infer._outline import signature_of
from gpustats.smc import ready_made

VERSION = 8

Lender = smc.Model | kalman.Model | infer.Model  # of the functions that no file holds

_NAMES = {
    normal: "Gradients MixtureSample Sample StratifiedSample VariationalFit",
    mixture: "Draws EMStep Fit GeneralFit GeneralModel Logistic Model Selection Statistics",
    hmm: "Categorical Decoding EMStep Filtered Fit Gaussian Marginals Mixture Model Multinomial "
    "Poisson Precomputed Prior Simulation Statistics TimeVarying ValueAndGradient "
    "GeneralFit GeneralModel GeneralStatistics Logistic Selection StandardErrors",
    gp: "Constant Fit JointPrediction Linear Matern Oscillator Periodic Posterior Prediction "
    "Product RBF RationalQuadratic RotatedMatern Sum ValueAndGradient White",
    smc: "FilterResult IF2Result KalmanResult LinearGaussian Model PMMHResult Simulation "
    "SmoothResult Step",
    kalman: "Filtered Fit Forecast Model Selection Smoothed ValueAndGradient",
    infer: "Approximation Chains Fit Model",
}
RECORDS: dict[str, Any] = {
    f"{family.__name__.rpartition('.')[2]}.{name}": getattr(family, name)
    for family, names in _NAMES.items()
    for name in names.split()
}
_KINDS = RECORDS | {"Column": Column, "Outline": Outline}  # Those two are parts of general models.
_NAME_OF = {kind: name for name, kind in _KINDS.items()}


class MissingModelError(Exception):
    """The file needs functions that the caller has not lent."""


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}

    def encode(self, value: Any, where: str) -> Any:
        """`where` is what to call the value in an error."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if (
            type(value) in (np.ndarray, np.memmap)
            or isinstance(value, np.generic)
            or is_on_gpu(value)
        ):
            return self._array(value, where)
        if isinstance(labels := getattr(value, "_labels", None), Labels):
            record = self._record(value, where)
            return {"labelled": record, "labels": self.encode(labels.known(), f"{where}'s labels")}
        return self._record(value, where)

    def _record(self, value: Any, where: str) -> Any:
        """Or a list, a tuple or a dict."""
        if type(value) in _NAME_OF:
            fields = {name: self.encode(v, f"{where}.{name}") for name, v in _fields(value).items()}
            return {"record": _NAME_OF[type(value)], "fields": fields}
        if isinstance(value, gp.Covariance):  # one of the user's
            return {"class": type(value).__name__, "fields": self.encode(_fields(value), where)}
        if isinstance(value, type) and issubclass(value, distributions.Distribution):
            name, names = value.__name__, [field.name for field in dataclasses.fields(value)]
            is_ours = getattr(distributions, name, None) is value
            return {"distribution": name} | ({} if is_ours else {"parameters": names})
        if type(value) in (list, tuple):
            items = [self.encode(item, f"{where}[{i}]") for i, item in enumerate(value)]
            return {type(value).__name__: items}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: self.encode(v, f"{where}[{key!r}]") for key, v in value.items()}}
        raise TypeError(
            f"{where} is of type {type(value).__name__}, which cannot be saved. Pass models, "
            "results, arrays, or lists and dicts of them by name. For an estimator, use pickle."
        )

    def _array(self, value: Any, where: str) -> dict[str, Any]:
        array, key = np.asarray(to_host(value)), str(len(self.arrays))
        if array.dtype.hasobject:
            raise TypeError(f"{where} is an array of Python objects, which cannot be saved.")
        # What a model shares among its members is written once.
        self.arrays[key] = array[(..., *(slice(None if step else 1) for step in array.strides))]
        return (
            {"scalar": key}
            if isinstance(value, np.generic)
            else {"array": key, "shape": array.shape}
        )


@dataclasses.dataclass
class Decoder:
    arrays: dict[str, np.ndarray]
    lenders: dict[type, Any]
    classes: dict[str, Any]
    version: int

    def decode(self, tree: Any) -> Any:
        match tree:
            case {"array": key, "shape": shape}:
                array = self.arrays[key]
                return array if list(array.shape) == shape else np.broadcast_to(array, shape)
            case {"scalar": key}:
                return self.arrays[key][()]
            case {"labelled": record, "labels": labels}:
                found = self.decode(record)
                vars(found)["_labels"] = Labels(**self.decode(labels))
                return found
            case {"record": name, "fields": fields}:
                return self._record(_KINDS[name], self.decode({"dict": fields}))
            case {"class": name, "fields": fields}:
                own = self.decode(fields)
                return self._users_class(name, list(own), "covariance")._unchecked(**own)
            case {"distribution": name, "parameters": names}:
                return self._users_class(name, names, "distribution")
            case {"distribution": name} if name in distributions.__all__:
                return getattr(distributions, name)
            case {"list": items}:
                return [self.decode(item) for item in items]
            case {"tuple": items}:
                return tuple(self.decode(item) for item in items)
            case {"dict": items}:
                return {key: self.decode(item) for key, item in items.items()}
            case None | bool() | int() | float() | str():
                return tree
        raise ValueError(f"{tree!r} is no value.")

    def _record(self, kind: Any, fields: dict[str, Any]) -> Any:
        if kind is smc.Model:
            return self._traced_model(**fields)
        if kind is kalman.Model:
            return self._state_space_model(**fields)
        if kind is infer.Model:
            return self._model_of_rows(**fields)
        if kind is gp.Posterior:
            return _posterior(**fields)
        if kind is smc.IF2Result and self.version < 2:  # Its convergence was never tested.
            fields["converged"] = np.zeros(np.shape(fields["log_likelihood"]), bool)[()]
        if kind is gp.Fit and self.version < 7:
            fields["free"] = None
        if kind is hmm.Filtered:
            filtered = kind(fields["probabilities"], fields["log_likelihood"])
            filtered.log_predicted = fields["log_predicted"]
            return filtered
        if not issubclass(kind, Batched):
            return kind(**fields)
        if fields.keys() != {field.name for field in dataclasses.fields(kind)}:
            raise ValueError(f"{kind.__name__} has other fields than {list(fields)}.")
        # A member that failed holds NaN, which no constructor takes.
        return kind._unchecked(**fields)

    def _users_class(self, name: str, fields: list[str], what: str) -> Any:
        if name not in self.classes:
            raise MissingModelError(
                f"holds a {what} of your own class {name}, but no file holds code. Pass "
                f"load(path, classes=[{name}])."
            )
        own = [field.name for field in dataclasses.fields(self.classes[name])]
        if {*fields} != {*own}:
            raise MissingModelError(f"holds a {name} with the fields {fields}, not {own}.")
        return self.classes[name]

    def _traced_model(
        self, recipe: dict[str, Any] | None, parameters: dict[str, Any], outline: dict[str, Any]
    ) -> smc.Model:
        model = self.lenders.get(smc.Model) if recipe is None else ready_made.from_recipe(**recipe)
        if not isinstance(model, smc.Model):
            raise _needs_a_lender("an smc.Model")
        for name, own in _outline(model).items():
            if own != (saved := outline.get(name, {})):  # Before format 4 there were no shapes.
                raise MissingModelError(f"holds a model with {name} {saved}, not {own}.")
        return model._with_values(parameters)

    def _state_space_model(
        self, recipe: dict[str, Any] | None, parameters: dict[str, Any], outline: dict[str, Any]
    ) -> kalman.Model:
        model = (
            self.lenders.get(kalman.Model)
            if recipe is None
            else kalman.ready_made.from_recipe(**recipe)
        )
        if not isinstance(model, kalman.Model):
            raise _needs_a_lender("a kalman.Model")
        own = model._outline_with(parameters.get("coefficients", np.zeros(0)).shape[-1])
        if (expected := _state_space_outline(model._replace(_outline=own))) != outline:
            raise MissingModelError(f"holds a model with {outline}, not {expected}.")
        return model._replace(_outline=own, _values=own.variables.joined(parameters))

    def _model_of_rows(self, parameters: dict[str, Any], outline: dict[str, Any]) -> infer.Model:
        if (model := self.lenders.get(infer.Model)) is None:
            raise _needs_a_lender("an infer.Model")
        if (expected := signature_of(model._outline)) != outline:
            raise MissingModelError(f"holds a model with {outline}, not {expected}.")
        return model._replace(_values=model._outline.parameters.joined(parameters))


def _needs_a_lender(kind: str) -> MissingModelError:
    return MissingModelError(
        f"holds the parameters of {kind} of your own, but no file holds functions. Build that "
        "model, and pass it as load(path, model=...)."
    )


def _fields(record: Any) -> dict[str, Any]:
    if type(record) is smc.Model:
        recipe = ready_made.recipe_of(record)
        return {"recipe": recipe, "parameters": record.parameters, "outline": _outline(record)}
    if type(record) is kalman.Model:
        recipe, outline = kalman.ready_made.recipe_of(record), _state_space_outline(record)
        return {"recipe": recipe, "parameters": record.parameters, "outline": outline}
    if type(record) is infer.Model:
        return {"parameters": record.parameters, "outline": signature_of(record._outline)}
    if type(record) is gp.Posterior:
        settings = record._settings._asdict()
        settings |= {name: settings[name].name for name in ("dtype", "stored")}
        own = {
            name: getattr(record, name) for name in ("covariance", "noise", "mean", "output_units")
        }
        return own | {
            "data": record._data._asdict(),
            "ragged": record._ragged,
            "settings": settings,
        }
    if type(record) is hmm.StandardErrors:
        return record._fields()
    if isinstance(record, tuple):
        extra = {k: v for k, v in getattr(record, "__dict__", {}).items() if k != "_labels"}
        return record._asdict() | extra  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _outline(model: smc.Model) -> dict[str, Any]:
    """What must match between a saved model and the one that lends its functions."""
    names = "covariates", "state_size", "state_names", "observation_size", "shapes"
    return {"parameters": sorted(model.parameters)} | {name: getattr(model, name) for name in names}


def _state_space_outline(model: kalman.Model) -> dict[str, Any]:
    """The same. A fit's curvature is in coordinates that depend on the order and the bounds."""
    outline = model._outline
    parameters = [(n, own, tuple(outline.ranges[n])) for n, own in outline.variables.shapes.items()]
    names = "covariates", "state_size", "observation_size"
    return {"parameters": parameters} | {name: getattr(model, name) for name in names}


def _posterior(
    data: dict[str, Any], ragged: bool, settings: dict[str, Any], **own: Any
) -> gp.Posterior:
    settings |= {name: np.dtype(settings[name]) for name in ("dtype", "stored")}
    private = {"_data": Data(**data), "_ragged": ragged, "_settings": Settings(**settings)}
    return gp.Posterior._unchecked(**own, **private, _device=None)
