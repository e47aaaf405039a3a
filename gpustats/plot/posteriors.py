"""Pictures of a user's own model: its curve, and its chains."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gpustats import distributions, infer, smc
from gpustats._compiler.variables import Variables
from gpustats._runtime import checks, frames
from gpustats._runtime.arrays import ArrayLike, as_parameter, to_host
from gpustats.plot._axes import MOST_POINTS, as_column, axes_for, literal, name_axes, require_one

_GRID, _MOST_DRAWS, _MOST_CHAINS = 200, 100, 8


def curve(
    x: ArrayLike,
    y: ArrayLike,
    model: infer.Model | infer.Chains | infer.Approximation,
    *,
    at: Mapping[str, ArrayLike] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Some rows, and their model's curve within a band that should hold 95% of them.

    The curve is the median, or for the usual counts the mean. A posterior gives a hundred of its
    draws' curves in place of the band.

    Parameters
    ----------
    x, y : (N,) arrays
        x is the model's one covariate that is not in `at`.
    model : infer.Model, infer.Chains or infer.Approximation
    at : dict of numbers, optional
        A value for each of its other covariates.

    Examples
    --------
    >>> line = infer.Model(lambda p: distributions.Normal(p.slope * p.x), {"slope": 2}, ["x"])
    >>> ax = curve([0, 1, 3], [1, 2, 5], line)
    """
    own = getattr(model, "model", model)
    checks.require_type(own, "model", infer.Model, "an infer.Model, or a posterior of one")
    assert isinstance(own, infer.Model)
    require_one(model=model.batch_shape)
    held = {name: as_parameter(value, name) for name, value in (at or {}).items()}
    if len(names := [name for name in own.covariates if name not in held]) != 1:
        raise ValueError(f"at must give all but one of the covariates {own.covariates}.")
    if own._outline.row_shape:
        raise ValueError("The model has several columns; draw what infer.predict gives for one.")
    named, x = y, as_column(x, "x")
    y, grid = as_column(y, "y", len(x)), np.linspace(np.nanmin(x), np.nanmax(x), _GRID)
    covariates = {
        name: np.broadcast_to(value, (_GRID, *value.shape)) for name, value in held.items()
    }
    rows: Any = infer.predict(
        _thinned(model), covariates=covariates | {names[0]: grid}, device="cpu"
    )
    ax, step = axes_for(model, ax), len(x) // (MOST_POINTS + 1) + 1
    centre = np.broadcast_to(_centre(rows), rows.batch_shape).reshape(-1, _GRID)
    if len(centre) > 1:
        ax.plot(grid, centre.T, color="C0", alpha=0.1, linewidth=1)
    else:
        (line,) = ax.plot(grid, centre[0])
        ends = _quantile(rows, 0.025), _quantile(rows, 0.975)
        ax.fill_between(grid, *ends, color=line.get_color(), alpha=0.25, linewidth=0)
    ax.plot(
        x[::step], y[::step], ".", color="0.15", markersize=np.clip(60 / (1 + len(x) ** 0.5), 1, 6)
    )
    ax.set_xlabel(names[0])
    name_axes(ax, None, named if frames.is_series(named) else None)
    return ax


def traces(chains: infer.Chains | smc.PMMHResult, name: str, *, ax: Axes | None = None) -> Axes:
    """A parameter's draws in each of the first eight chains, with a cross at each divergence.

    Parameters
    ----------
    chains : the result of `infer.nuts` or `smc.pmmh`
    name : str
        A parameter, or one entry of it such as "w[2]".

    Examples
    --------
    >>> level = infer.Model(lambda p: distributions.Normal(p.mu), {"mu": 0})
    >>> chains = infer.nuts([1], level, {"mu": distributions.Normal()}, n_warmup=50, rng=0)
    >>> ax = traces(chains, "mu")
    """
    checks.require_type(chains, "chains", infer.Chains | smc.PMMHResult, "what nuts or pmmh gave")
    require_one(chains=chains.batch_shape)
    draws = {key: to_host(own) for key, own in (chains.draws or {}).items()}
    variables = Variables({key: own.shape[2:] for key, own in draws.items()})
    if name not in variables.labels:
        raise ValueError(f"name is {name!r}, but the chains kept draws of {variables.labels[:12]}.")
    values = variables.joined(draws)[:_MOST_CHAINS, :, variables.labels.index(name)]
    ax = axes_for(chains, ax)
    ax.plot(values.T, linewidth=0.5)
    if isinstance(chains, infer.Chains):
        marked = to_host(chains.diverging)[:_MOST_CHAINS]
        ax.plot(marked.nonzero()[1], values[marked], "x", color="0.15")
    ax.set(xlabel="Draw", ylabel=literal(name))
    return ax


def _thinned(model: Any) -> Any:
    """A posterior as a batch of models, for an even sample of its draws."""
    if isinstance(model, infer.Model) or model.draws is None:
        return model
    n_axes = 1 + isinstance(model, infer.Chains)
    flat = {n: to_host(own).reshape(-1, *own.shape[n_axes:]) for n, own in model.draws.items()}
    return model.model.replace(
        **{n: own[:: -(-len(own) // _MOST_DRAWS)] for n, own in flat.items()}
    )


def _centre(rows: distributions.Distribution) -> np.ndarray:
    if isinstance(rows, distributions.Poisson | distributions.NegativeBinomial):
        return rows.mean
    if isinstance(rows, distributions.Bernoulli | distributions.Binomial):
        return getattr(rows, "n", 1) * rows.p
    return _quantile(rows, 0.5)


def _quantile(rows: distributions.Distribution, share: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return rows._quantile(np.log(share), np.log1p(-share))
