"""What a model says of rows: their likelihood, their distribution, draws and residuals."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpustats._runtime import checks, executor, keys, memory, slices
from gpustats._runtime.arrays import Array, ArrayLike, namespace, to_host
from gpustats._runtime.covariates import Covariates
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats._runtime.spreading import Arguments, Work
from gpustats._runtime.tabular import Translation, tabular
from gpustats.distributions import Distribution
from gpustats.infer._backend import Call
from gpustats.infer._data import ROWS, Batch, Places, outline_of, work_of
from gpustats.infer._density import Density
from gpustats.infer._records import Rows, Stage, Survey
from gpustats.infer.model import Model
from gpustats.infer.results import Approximation, Chains

Posterior = Chains | Approximation


def _restore_order(call: Translation) -> None:
    """The rows of a result go back to where they were in the table."""
    if call.groups is not None and (order := call.groups.order) is not None:
        call.finish = lambda rows: keys.restored(rows, order, -2, namespace(rows))


_BY_ROW = ROWS._replace(after_rows=_restore_order)


def _without_draws(arguments: Arguments) -> Work | None:
    """The draws of a posterior come before its members, so such a call is not spread."""
    return work_of(arguments) if isinstance(arguments["model"], Model) else None


@tabular(ROWS, work_of)
def log_likelihood(
    y: ArrayLike,
    model: Model,
    *,
    weights: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    device: Device = None,
) -> Array:
    """Each data set's log-likelihood at the model's values. It is -inf if a row is impossible.

    Parameters
    ----------
    y, model, weights, lengths, by, covariates, device
        As in `fit`.

    Returns
    -------
    (...) float64 array

    Examples
    --------
    >>> from gpustats.distributions import Poisson
    >>> log_likelihood([0, 1], Model(lambda p: Poisson(p.rate), {"rate": [1, 2]})).round(3)
    array([-2.   , -3.307])
    """
    batch = Batch.of(y, model, weights, lengths, covariates)
    density = Density.of(batch.outline, weighted=weights is not None)

    def work(places: Places, rows: Rows) -> tuple[Array]:
        return (batch.survey(call, density, places, rows, np.isnan)[:, Survey.LIKELIHOOD],)

    with batch.call(device) as call:
        bar = Progress("", 0, False)
        (totals,) = batch.collect(call, lambda _: 8 * Survey.COUNT, work, bar)
    if bar.interrupted:
        raise KeyboardInterrupt
    return totals[()]


def predict(
    model: Model | Posterior,
    *,
    n_rows: int | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    device: Device = None,
) -> Distribution | tuple[Distribution, ...]:
    """The distribution of each row, as the model's function gives it.

    A fitted curve is then its ``.loc`` or its ``.mean``, whichever that distribution has.

    Parameters
    ----------
    model : Model, Chains or Approximation
        A posterior gives a distribution for each of its draws, whose axes come first.
    n_rows : int, optional
        For a model that has no covariates.
    lengths, by, covariates, device
        As in `fit`. A row gets NaN if one of its covariates is missing.

    Returns
    -------
    distribution, or a tuple of them
        Its parameters are (..., N) NumPy arrays, apart from those that the function sets outright.

    Examples
    --------
    >>> from gpustats.distributions import Normal
    >>> line = Model(lambda p: Normal(p.slope * p.x, 0.5), {"slope": 2}, ["x"])
    >>> predict(line, covariates={"x": [1, 2]})
    Normal(loc=[2.0, 4.0], scale=0.5)
    """
    table, outline = (
        to_host(
            _each_row(
                None, model, "arguments", n_rows, 0, covariates, device, lengths=lengths, by=by
            )
        ),
        outline_of(model),
    )
    places = {argument.node: place for place, argument in enumerate(outline.arguments)}
    with np.errstate(all="ignore"):
        found = tuple(sketch.filled(table, places) for sketch in outline.sketches)
    return found if outline.is_tuple else found[0]


def simulate(
    model: Model | Posterior,
    *,
    n_rows: int | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    rng: Rng = None,
    device: Device = None,
) -> Array:
    """Draw a value for each row. From a posterior, these are its posterior predictive draws.

    Parameters
    ----------
    model, n_rows, lengths, by, covariates
        As in `predict`.
    rng, device
        The common options; see `gpustats`.

    Returns
    -------
    float64 array
        Shaped like y, after the axes of any draws: (chain, draw, ..., N) from `Chains`.

    Examples
    --------
    >>> from gpustats.distributions import Poisson
    >>> simulate(Model(lambda p: Poisson(p.rate), {"rate": [1, 50]}), n_rows=3, rng=0).shape
    (2, 3)
    """
    return _like_y(
        _each_row(None, model, "draws", n_rows, rng, covariates, device, lengths=lengths, by=by),
        model,
    )


def residuals(
    y: ArrayLike,
    model: Model,
    *,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    rng: Rng = None,
    device: Device = None,
) -> Array:
    """Each value's normal quantile under its distribution. For a normal, that is (y - loc) / scale.

    If the model is right, they are independent standard normals. A count or an inflated zero has a
    range of quantiles, and gets one drawn from that range. A multivariate distribution has none.

    Parameters
    ----------
    y, model, lengths, by, covariates
        As in `fit`.
    rng, device
        The common options; see `gpustats`.

    Returns
    -------
    float64 array
        Shaped like y, and NaN where that is.

    Examples
    --------
    >>> from gpustats.distributions import Normal
    >>> residuals([1, 6], Model(lambda p: Normal(p.mu, 2), {"mu": 2})).round(3)
    array([-0.5,  2. ])
    """
    checks.require_type(model, "model", Model, "an infer.Model, such as a fit's .model")
    return _like_y(
        _each_row(y, model, "residuals", None, rng, covariates, device, lengths=lengths, by=by),
        model,
    )


def _like_y(rows: Array, model: Any) -> Array:
    return rows if outline_of(model).row_shape else rows[..., 0]


@tabular(_BY_ROW, _without_draws)
def _each_row(
    y: ArrayLike | None,
    model: Model | Posterior,
    name: str,
    n_rows: int | None,
    rng: Rng,
    covariates: Covariates,
    device: Device,
    *,
    lengths: ArrayLike | None,
    by: ArrayLike | None,
) -> Array:
    """The (..., N, width) numbers of the density's stage of that name."""
    n_rows = n_rows if n_rows is None else checks.as_integer(n_rows, "n_rows", 0, 2**32)
    own = model.model if isinstance(model, Posterior) else model
    batch = Batch.of(y, own, None, lengths, covariates, n_rows)
    if isinstance(model, Posterior):
        values = _values_of_draws(model, len(batch.shape))
        batch = replace(
            batch, values=values, shape=np.broadcast_shapes(values.shape[:-1], batch.shape)
        )
    stage = getattr(Density.of(batch.outline), name)
    shape = *batch.extent.rows_shape(batch.shape), stage.width
    memory.require_host(8 * np.prod(shape, dtype=float), f"A result of shape {shape}")
    with batch.call(device, check=False) as call:
        return _mapped(call, batch, stage, key_from(rng)).reshape(shape)


def _mapped(call: Call, batch: Batch, stage: Stage, key: np.uint64) -> Array:
    lengths = batch.extent.locate(batch.shape)[1]
    firsts = lengths.cumsum() - lengths

    def work(part: tuple[Places, Rows]) -> tuple[Any, Array]:
        places, rows = part
        index = slices.index_of(firsts[places], lengths[places])
        return index, call.backend.map_rows(stage, rows, key)

    parts = batch.pieces(call, lambda n_rows: 8 * n_rows * stage.width)
    return executor.gather(parts, work, int(lengths.sum()), call.result_xp)


def _values_of_draws(posterior: Posterior, n_batch_axes: int) -> np.ndarray:
    """All the parameters, with the axes of the draws before those of a batch."""
    if posterior.draws is None:
        raise ValueError("These chains kept no draws. Their .model has the posterior means.")
    first, n_axes = len(posterior.batch_shape), 1 + isinstance(posterior, Chains)
    variables = posterior.model._outline.parameters
    values = variables.split(to_host(posterior.model._values))
    for name, draws in posterior.draws.items():
        own = np.moveaxis(to_host(draws), range(first, first + n_axes), range(n_axes))
        values[name] = np.expand_dims(own, tuple(range(n_axes, n_axes + n_batch_axes - first)))
    return variables.joined(values)
