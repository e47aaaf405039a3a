"""Pictures of mixtures and hidden Markov models."""

from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Ellipse, Patch
from matplotlib.ticker import MaxNLocator
from scipy import stats

from gpustats import hmm, mixture
from gpustats._latent.rows import Inputs
from gpustats._latent.rowwise import named_in_order
from gpustats._runtime import checks, frames, keys
from gpustats._runtime.arrays import ArrayLike, as_array, as_parameter, as_rows, to_host
from gpustats.mixture import _curves
from gpustats.plot._axes import (
    MOST_POINTS,
    MOST_STRIPES,
    axes_for,
    literal,
    name_axes,
    palette,
    place_of,
    require_one,
    shorten_dates,
    steps_of,
)


def components(
    x: ArrayLike,
    model: mixture.Model | mixture.GeneralModel,
    *,
    columns: tuple[int | str, ...] = (0, 1),
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A mixture's ellipses at two deviations, over its rows in the colours of their labels.

    Parameters
    ----------
    x : (N, D) array
        Of many rows, an even sample is drawn. A data frame names the axes.
    model : mixture.Model or mixture.GeneralModel
        Only the multivariate normal and t have ellipses. A t's are those of its scale.
    columns : two integers or names, or one
        One column, or a model of one, gives a histogram and the components' densities. Of a
        regression it gives the rows and each component's median along the first predictor.
    predictors, weight_predictors, trials, offset
        As in `mixture.fit`.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(200, 2)) + [[0, 0], [5, 2]] * 100
    >>> ax = components(x, mixture.fit(x, 2, rng=0).model)
    """
    checks.require_type(
        model, "model", (mixture.Model, mixture.GeneralModel), "a mixture.Model, such as fit.model"
    )
    numbered = tuple(f"Column {i}" for i in range(model.n_dims))
    names = model.column_names or frames.names_of(x) or numbered
    x = as_rows(frames.in_order(x, model.column_names, "x"), "x")
    require_one(model=model.batch_shape, x=x.shape[:-2])
    columns = (0,) if model.n_dims == 1 else columns
    chosen = [place_of(column, names, "columns") for column in checks.as_list(columns)]
    if len(chosen) not in (1, 2):
        raise ValueError(f"columns is {columns!r}; pass one or two.")
    given = named_in_order(Inputs(x, None, predictors, weight_predictors, trials, offset), model)
    every = len(x) // MOST_POINTS + 1
    some = Inputs._make(
        own if own is None or not np.ndim(own) else as_parameter(as_array(own, "x")[::every], "x")
        for own in given
    )
    x, labels = some.x, mixture.predict(some.x, model, **some.as_options(False), device="cpu")
    ax = axes_for(model, ax)
    colours = np.vstack([palette(model.n_components), to_rgba_array("0.6")])
    size, axis_names = np.clip(5000 / max(len(x), 1), 1, 16), [literal(names[i]) for i in chosen]
    if len(chosen) == 2:
        ax.scatter(x[:, chosen[0]], x[:, chosen[1]], size, colours[labels], alpha=0.5, linewidths=0)
        for mean, matrix, colour in zip(
            *_curves.ellipses(model, chosen) or ((), ()), colours, strict=False
        ):
            variances, axes = np.linalg.eigh(matrix)
            angle = np.degrees(np.arctan2(axes[1, 0], axes[0, 0]))
            ax.add_patch(
                Ellipse(
                    mean, *4 * variances**0.5, angle=angle, fill=False, color=colour, linewidth=1.5
                )
            )
    elif predictors is not None:
        ax.scatter(
            as_rows(some.predictors, "predictors")[:, 0],
            x[:, chosen[0]],
            size,
            colours[labels],
            alpha=0.5,
            linewidths=0,
        )
        grid, lines = _curves.medians(some, model, chosen[0])
        for line, colour in zip(lines, colours, strict=False):
            ax.plot(grid, line, color=colour)
        axis_names.insert(0, literal((frames.names_of(given.predictors) or ["Predictor 0"])[0]))
    else:
        _histogram(ax, some, model, chosen[0], colours)
        axis_names.append("Density")
    ax.set(xlabel=axis_names[0], ylabel=axis_names[1])
    return ax


def _histogram(ax: Axes, inputs: Inputs, model: Any, column: int, colours: np.ndarray) -> None:
    values = inputs.x[~np.isnan(inputs.x[:, column]), column]
    is_discrete = _curves.is_discrete(model, column)
    width = np.ptp(values) // 60 + 1 if is_discrete else 0
    bins: Any = np.arange(values.min() - 0.5, values.max() + width, width) if is_discrete else 50
    ax.hist(values, bins, density=True, color="0.85")
    grid = np.linspace(*ax.get_xlim(), 500)
    grid = np.unique(grid.round()) if is_discrete else grid
    densities = _curves.densities(inputs, model, column, grid)
    ax.plot(
        grid,
        densities.sum(axis=1),
        color="black",
        drawstyle="steps-mid" if is_discrete else "default",
    )
    for density, colour in zip(densities.T, colours, strict=False):
        ax.fill_between(
            grid, density, color=colour, alpha=0.4, linewidth=0, step="mid" if is_discrete else None
        )


def selection(result: mixture.Selection | hmm.Selection, *, ax: Axes | None = None) -> Axes:
    """The criterion against the number of components or states. Degenerate fits are left out.

    Parameters
    ----------
    result : mixture.Selection or hmm.Selection

    Examples
    --------
    >>> ax = selection(mixture.select(np.random.default_rng(0).normal(size=200), [1, 2], rng=0))
    """
    checks.require_type(
        result,
        "result",
        (mixture.Selection, hmm.Selection),
        "what mixture.select returns, or hmm.select",
    )
    require_one(result=result.batch_shape)
    ax = axes_for(result, ax)
    table = result.table
    classes = "states" if type(result) is hmm.Selection else "components"
    counts, scores = table[f"n_{classes}"], table[result.criterion]
    kinds = table.get("covariance_type", np.full(len(counts), "candidates"))
    for kind in dict.fromkeys(kinds[result.ranking.argsort()]):
        rows = np.flatnonzero((kinds == kind) & ~table["degenerate"])
        rows = rows[counts[rows].argsort()]
        ax.plot(counts[rows], scores[rows], marker=".", label=kind)
    ax.plot(counts[0], scores[0], "ko", markersize=11, fillstyle="none", label="best")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel=classes.title(), ylabel=result.criterion.upper())
    ax.legend()
    return ax


def states(
    observations: ArrayLike,
    path: ArrayLike | hmm.Decoding,
    *,
    times: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A series, on stripes in the colours of an HMM's states.

    Parameters
    ----------
    observations : (T,) or (T, D) array
    path : (T,) integers, or what `hmm.viterbi` returns
    times : (T,) increasing numbers or dates, optional

    Examples
    --------
    >>> counts = [1, 0, 2, 30, 28, 32, 1, 0]
    >>> ax = states(counts, hmm.viterbi(counts, hmm.fit(counts, 2, rng=0).model))
    """
    values, symbols = observations, None
    if frames.is_text(observations):
        codes, symbols = keys.factorised(observations, "observations")
        values = np.where(codes < 0, np.nan, codes)
    series = as_rows(values, "observations")
    path = as_array(path.path if isinstance(path, hmm.Decoding) else path, "path")
    require_one(observations=series.shape[:-2], path=path.shape[:-1])
    checks.require_trailing(path, "path", series.shape[:1], "to match the observations")
    path, steps = to_host(path).astype(int), steps_of(times, len(series))
    ax, colours = ax or plt.gca(), palette(path.max(initial=0) + 1)
    every = len(series) // MOST_POINTS + 1
    ax.plot(steps[::every], to_host(series[::every]), color="0.15", linewidth=0.8)
    every = len(series) // MOST_STRIPES + 1
    shown, middles = path[::every], np.asarray(ax.convert_xunits(steps[::every]), float)
    edges = np.r_[middles[:1], (middles[:-1] + middles[1:]) / 2, middles[-1:]]
    firsts = np.flatnonzero(np.diff(shown, prepend=-2))
    starts, widths = edges[firsts], np.diff(np.r_[edges[firsts], edges[-1:]])
    style = {"alpha": 0.3, "linewidth": 0}
    patches = []
    for state in np.unique(shown[shown >= 0]):
        spans = np.c_[starts, widths][shown[firsts] == state].tolist()
        own: dict[str, Any] = style | {"color": colours[state], "label": f"State {state}"}
        ax.broken_barh(spans, (0, 1), transform=ax.get_xaxis_transform(), **own)
        patches.append(Patch(**own))
    if symbols is not None:
        ax.set_yticks(range(len(symbols)), [literal(str(symbol)) for symbol in symbols])
    ax.margins(x=0)
    name_axes(ax, times, observations)
    shorten_dates(ax)
    if 0 < len(patches) <= 10:
        ax.legend(handles=patches, ncols=5, loc="upper center", fontsize="small")
    return ax


def residuals(values: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Each column's pseudo-residuals against normal quantiles, in a pointwise 95% band.

    Parameters
    ----------
    values : (T,) or (T, D) array
        From `hmm.residuals` or `infer.residuals`. A data frame names the columns.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=200)
    >>> ax = residuals(hmm.residuals(x, hmm.fit(x, 1).model))
    """
    rows = as_parameter(as_rows(values, "values"), "values")
    require_one(values=rows.shape[:-2])
    names = frames.names_of(values) or [f"Column {i}" for i in range(rows.shape[1])]
    ax = ax or plt.gca()
    ordered = [np.sort(column[~np.isnan(column)]) for column in rows.T]
    for name, own in zip(names, ordered, strict=True):
        ranks = _spread_ranks(len(own))
        ax.plot(
            stats.norm.ppf((ranks - 0.5) / max(len(own), 1)),
            own[ranks - 1],
            ".",
            markersize=3,
            label=literal(name),
        )
    ranks = _spread_ranks(count := max(map(len, ordered)))
    expected = stats.norm.ppf((ranks - 0.5) / max(count, 1))
    low, high = stats.norm.ppf(stats.beta.ppf([[0.025], [0.975]], ranks, count + 1 - ranks))
    ax.fill_between(expected, low, high, color="0.85", linewidth=0, zorder=0)
    ax.axline((0, 0), slope=1, color="0.15", linewidth=0.8)
    ax.set(xlabel="Normal quantile", ylabel="Pseudo-residual")
    if 1 < len(names) <= 10:
        ax.legend()
    return ax


def _spread_ranks(count: int) -> np.ndarray:
    """From 1, and evenly spread by their normal quantiles if they are many."""
    if count <= MOST_STRIPES:
        return np.arange(1, count + 1)
    return np.unique(np.ceil(count * stats.norm.cdf(np.linspace(-6, 6, MOST_STRIPES)))).astype(int)
