"""The arguments that the functions of `kalman` share, and how tables and Dask treat them."""

from typing import Any

from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, Shape, as_rows
from gpustats._runtime.covariates import Covariates, columns_of, narrow
from gpustats._runtime.spreading import Arguments, Work
from gpustats._runtime.tabular import Roles, Translation, share_by_pools
from gpustats._statespace import sources
from gpustats._statespace._backend import Call
from gpustats._statespace.job import Job, Series, as_series_rows
from gpustats._statespace.linear_gaussian import LinearGaussian
from gpustats.kalman import _validity
from gpustats.kalman.model import Model

AnyModel = Model | LinearGaussian


def require_model(model: Any) -> None:
    checks.require_type(model, "model", AnyModel, "a kalman.Model, such as a fit's .model")


def covariate_shapes(model: Any) -> dict[str, Shape]:
    return dict(model._outline.form.covariates) if isinstance(model, Model) else {}


def n_predictors_of(model: AnyModel) -> int:
    return model._outline.n_predictors if isinstance(model, Model) else 0


def work_of(arguments: Arguments) -> Work | None:
    """How a call is spread over the chunks of its batch. Pooled series are not."""
    if arguments.get("shared", False) is not False:
        return None
    shapes = covariate_shapes(arguments.get("model"))
    own, new = ({name: rows + "V" * len(shape) for name, shape in shapes.items()} for rows in "NH")
    axes = {"y": "NE", "predictors": "NP", "predictors_new": "HP"}
    return Work(axes | {"covariates": own, "covariates_new": new}, int("n_draws" in arguments))


def _by_name(call: Translation) -> None:
    narrow(call.arguments, covariate_shapes(call.arguments.get("model")))


SERIES = Roles(
    "y",
    ("predictors", "covariates"),
    records=("model", "after"),
    after_columns=_by_name,
    after_rows=share_by_pools,
)


def columns_for(
    model: Any,
    n_steps: int,
    predictors: ArrayLike | None,
    covariates: Covariates,
    n_predictors: int | None,
    suffix: str = "",
) -> dict[str, Array]:
    """The covariates and then the predictors, of which any number is right if that is None."""
    columns = columns_of(covariates, covariate_shapes(model), n_steps, f"covariates{suffix}")
    name = f"predictors{suffix}"
    if predictors is None:
        if n_predictors:
            raise ValueError(
                f"The model has coefficients for {n_predictors} predictors; pass {name}."
            )
        return columns
    if n_predictors == 0:
        raise ValueError(
            f"{name} were passed, but the model has no coefficients. Fit it with predictors, or "
            "give them to Model.replace."
        )
    rows = as_rows(predictors, name)
    shape = n_steps, n_predictors or rows.shape[-1]
    checks.require_trailing(rows, name, shape, "to have a row for each step")
    checks.require_finite(rows, name)
    return columns | {f"the {name}": rows}


def series_of(
    y: ArrayLike,
    model: AnyModel,
    predictors: ArrayLike | None,
    lengths: ArrayLike | None,
    covariates: Covariates,
) -> Series:
    require_model(model)
    y = as_series_rows(y, "y", model.observation_size)
    columns = columns_for(model, y.shape[-2], predictors, covariates, n_predictors_of(model))
    return Series.of(y, lengths, columns)


def source_of(model: AnyModel, is_gradient: bool = False) -> sources.Source:
    return model._source if isinstance(model, Model) else sources.source_of(model, is_gradient)


def job_of(
    call: Call,
    series: Series,
    model: AnyModel,
    after: Any = None,
    is_gradient: bool = False,
    **others: Shape,
) -> Job:
    source, earlier = source_of(model, is_gradient), getattr(after, "state", None)
    if after is not None and getattr(earlier, "shape", ())[-1:] != (source.layout.state_width,):
        raise TypeError("after must be what kalman.filter returned under a model of this form.")
    job = Job(call, series, source, earlier, **others)
    if call.checks and series.covariates is not None and isinstance(model, Model):
        _validity.require_valid_steps(model._outline, source.points, series, job.runs)
    return job
