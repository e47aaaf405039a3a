"""Pictures of models and results, with the `plot` extra: ``from gpustats import plot``.

Each function takes NumPy or CuPy results as they are, draws on `ax` or else on the current axes,
and returns the axes. All but `convergence` draw one member: index a batch first.
"""

from typing import Any

import numpy as np
from scipy import stats

from gpustats import gp, hmm, mixture, normal, smc
from gpustats._latent.rows import Inputs
from gpustats._latent.rowwise import named_in_order
from gpustats._runtime import checks, dates, frames, keys, summaries
from gpustats._runtime.arrays import ArrayLike, Shape, as_array, as_parameter, as_rows, to_host
from gpustats._runtime.batch import Batched
from gpustats.mixture import _curves

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import to_rgba_array
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.patches import Ellipse, Patch
    from matplotlib.ticker import AutoLocator, MaxNLocator
except ImportError as error:
    raise ImportError("gpustats.plot needs matplotlib: pip install matplotlib") from error

__all__ = [
    "components",
    "convergence",
    "filtered",
    "prediction",
    "residuals",
    "selection",
    "states",
]

_MOST_POINTS = 20_000
_MOST_STRIPES = 4000  # more than a figure has pixels
_MOST_CURVES = 200

_HISTORIES = {
    mixture.Fit: "Log-likelihood",
    mixture.GeneralFit: "Log-likelihood",
    hmm.Fit: "Log-likelihood",
    hmm.GeneralFit: "Log-likelihood",
    gp.Fit: "Log marginal likelihood",
    normal.VariationalFit: "ELBO",
    smc.IF2Result: "Log-likelihood",
}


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
    _require_one(model=model.batch_shape, x=x.shape[:-2])
    columns = (0,) if model.n_dims == 1 else columns
    chosen = [_place_of(column, names, "columns") for column in checks.as_list(columns)]
    if len(chosen) not in (1, 2):
        raise ValueError(f"columns is {columns!r}; pass one or two.")
    given, every = (
        named_in_order(Inputs(x, None, predictors, weight_predictors, trials, offset), model),
        len(x) // _MOST_POINTS + 1,
    )
    some = Inputs._make(
        own if own is None or not np.ndim(own) else as_parameter(as_array(own, "x")[::every], "x")
        for own in given
    )
    x, labels = some.x, mixture.predict(some.x, model, **some.as_options(False), device="cpu")
    ax, colours = (
        _axes_for(model, ax),
        np.vstack([_colours(model.n_components), to_rgba_array("0.6")]),
    )
    size, axis_names = np.clip(5000 / max(len(x), 1), 1, 16), [_literal(names[i]) for i in chosen]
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
        axis_names.insert(0, _literal((frames.names_of(given.predictors) or ["Predictor 0"])[0]))
    else:
        _histogram(ax, some, model, chosen[0], colours)
        axis_names.append("Density")
    ax.set(xlabel=axis_names[0], ylabel=axis_names[1])
    return ax


def _histogram(ax: Axes, inputs: Inputs, model: Any, column: int, colours: np.ndarray) -> None:
    values, is_discrete = (
        inputs.x[~np.isnan(inputs.x[:, column]), column],
        _curves.is_discrete(model, column),
    )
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


def residuals(values: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Each column's pseudo-residuals against normal quantiles, in a pointwise 95% band.

    Parameters
    ----------
    values : (T,) or (T, D) array
        From `hmm.residuals`. A data frame names the columns.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=200)
    >>> ax = residuals(hmm.residuals(x, hmm.fit(x, 1).model))
    """
    rows = as_parameter(as_rows(values, "values"), "values")
    _require_one(values=rows.shape[:-2])
    names, ax = (
        frames.names_of(values) or [f"Column {i}" for i in range(rows.shape[1])],
        ax or plt.gca(),
    )
    ordered = [np.sort(column[~np.isnan(column)]) for column in rows.T]
    for name, own in zip(names, ordered, strict=True):
        ranks = _spread_ranks(len(own))
        ax.plot(
            stats.norm.ppf((ranks - 0.5) / max(len(own), 1)),
            own[ranks - 1],
            ".",
            markersize=3,
            label=_literal(name),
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
    if count <= _MOST_STRIPES:
        return np.arange(1, count + 1)
    return np.unique(np.ceil(count * stats.norm.cdf(np.linspace(-6, 6, _MOST_STRIPES)))).astype(int)


def selection(result: mixture.Selection | hmm.Selection, *, ax: Axes | None = None) -> Axes:
    """The criterion against the number of components or states. Degenerate fits are left out.

    Parameters
    ----------
    result : mixture.Selection or hmm.Selection

    Examples
    --------
    >>> ax = selection(mixture.select(np.random.default_rng(0).normal(size=200), [1, 2], rng=0))
    """
    checks.require_type(result, "result", (mixture.Selection, hmm.Selection), "what select returns")
    _require_one(result=result.batch_shape)
    ax, table, classes = (
        _axes_for(result, ax),
        result.table,
        "states" if type(result) is hmm.Selection else "components",
    )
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
    _require_one(observations=series.shape[:-2], path=path.shape[:-1])
    checks.require_trailing(path, "path", series.shape[:1], "to match the observations")
    path, steps = to_host(path).astype(int), _times(times, len(series))
    ax, colours = ax or plt.gca(), _colours(path.max(initial=0) + 1)
    every = len(series) // _MOST_POINTS + 1
    ax.plot(steps[::every], to_host(series[::every]), color="0.15", linewidth=0.8)
    every = len(series) // _MOST_STRIPES + 1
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
        ax.set_yticks(range(len(symbols)), [_literal(str(symbol)) for symbol in symbols])
    ax.margins(x=0)
    _name_axes(ax, times, observations)
    _shorten_dates(ax)
    if 0 < len(patches) <= 10:
        ax.legend(handles=patches, ncols=5, loc="upper center", fontsize="small")
    return ax


def prediction(
    x: ArrayLike, y: ArrayLike, x_new: ArrayLike, result: gp.Prediction, *, ax: Axes | None = None
) -> Axes:
    """A GP's points, and its mean within a band of two deviations.

    Parameters
    ----------
    x, y : (N,) arrays
        Columns of a data frame name the axes, and x may be dates.
    x_new : (M,) array
    result : gp.Prediction
        At `x_new`, in any order.

    Examples
    --------
    >>> data = [0, 1, 3], [0, 1, 0], np.linspace(-1, 5)
    >>> ax = prediction(*data, gp.predict(*data, gp.RBF()))
    """
    checks.require_type(result, "result", tuple, "the mean and the variance from predict")
    named = x, y
    x, x_new = _column(dates.as_axis(x), "x"), _column(dates.as_axis(x_new), "x_new")
    y = _column(y, "y", len(x))
    mean, variance = (_column(array, "result", len(x_new)) for array in result)
    ax, order = ax or plt.gca(), x_new.argsort()
    _band(ax, x_new[order], mean[order], variance[order])
    ax.plot(x, y, ".", color="0.15", markersize=np.clip(60 / (1 + len(x) ** 0.5), 1, 6), zorder=1.5)
    _name_axes(ax, *named)
    _shorten_dates(ax)
    return ax


def filtered(
    result: smc.FilterResult | smc.SmoothResult | smc.KalmanResult,
    *,
    column: int | str = 0,
    times: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """An entry of the state, in a band, with a filter's effective sample size along the bottom.

    The band joins the outermost quantiles, if the result has two, and is otherwise two deviations.

    Parameters
    ----------
    result : what `smc.filter`, `smooth` or `kalman_filter` returns
    column : int, or a name of the state
    times : (T,) numbers or dates, optional

    Examples
    --------
    >>> ax = filtered(smc.filter([2, 9, 31, 80], smc.sir(763), rng=0), column="infected")
    """
    if not isinstance(result, smc.FilterResult | smc.SmoothResult | smc.KalmanResult):
        raise TypeError(f"result is of type {type(result).__name__}; pass that of smc.filter.")
    _require_one(result=result.batch_shape)
    names = getattr(result, "state_names", None) or ()
    moments = [to_host(array).reshape(len(array), -1) for array in (result.mean, result.variance)]
    column = _place_of(column, names or ("",) * moments[0].shape[1], "column")
    ax, steps, ends = _axes_for(result, ax), _times(times, len(result.mean)), None
    quantiles = to_host(getattr(result, "quantiles", None))
    if quantiles is not None and quantiles.shape[1] > 1:
        own = quantiles.reshape(*quantiles.shape[:2], -1)[..., column]
        ends = own.min(axis=1), own.max(axis=1)
    _band(ax, steps, moments[0][:, column], moments[1][:, column], ends)
    ax.set_ylabel(names[column] if names else "State")
    _name_axes(ax, times, None)
    if isinstance(result, smc.FilterResult):
        _underlay(ax, steps, to_host(result.ess))
    _shorten_dates(ax)
    return ax


def convergence(fit: Any, *, ax: Axes | None = None) -> Axes:
    """What a fit maximises, after each iteration.

    Parameters
    ----------
    fit : the result of any `fit`, of `fit_variational` or of `if2`
        A batch gives each member's gain since its start, for an even sample of 200 at most.

    Examples
    --------
    >>> ax = convergence(mixture.fit([0.0, 1, 2, 8, 9, 11], 2, rng=0))
    """
    if type(fit) not in _HISTORIES:
        raise TypeError(f"fit is of type {type(fit).__name__}; pass what a fit returned.")
    ax, label, history = _axes_for(fit, ax), _HISTORIES[type(fit)], to_host(fit.history)
    if fit.batch_shape:
        history = history.reshape(np.prod(fit.batch_shape), history.shape[-1])
        history = history[:: len(history) // (_MOST_CURVES + 1) + 1]
        opacity = np.clip(10 / max(len(history), 1), 0.15, 1)
        ax.plot((history - history[:, :1]).T, color="C0", alpha=opacity, linewidth=1)
    else:
        ax.plot(history, marker="." if len(history) <= 100 else None)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Iteration", ylabel=label + " gained" * bool(fit.batch_shape))
    return ax


def _require_one(**shapes: Shape) -> None:
    for name, shape in shapes.items():
        if shape:
            raise ValueError(f"{name} has batch shape {shape}; pass one member, as {name}[0].")


def _axes_for(record: Batched, ax: Axes | None) -> Axes:
    """With the key of one member as their title."""
    ax = ax or plt.gca()
    if record.keys is not None and not record.batch_shape:
        own = summaries.members(record)
        ax.set_title(_literal(", ".join(f"{name} = {key[0]}" for name, key in own.items())))
    return ax


def _name_axes(ax: Axes, x: ArrayLike, y: ArrayLike) -> None:
    for label, value in ((ax.set_xlabel, x), (ax.set_ylabel, y)):
        if names := frames.names_of(value):
            label(_literal(", ".join(names)))


def _literal(text: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return text.replace("$", r"\$")


def _place_of(column: int | str, names: tuple[str, ...], label: str) -> int:
    if not isinstance(column, str):
        return checks.as_integer(column, label, 0, len(names) - 1)
    if column not in names:
        raise ValueError(f"{label} has {column!r}, but the names are {tuple(filter(None, names))}.")
    return names.index(column)


def _colours(count: int) -> np.ndarray:
    return to_rgba_array([f"C{i}" for i in range(count)])


def _column(value: ArrayLike, name: str, length: int | None = None) -> np.ndarray:
    is_dates = isinstance(value, np.ndarray) and value.dtype.kind == "M"
    array = value if is_dates else as_parameter(value, name)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1 or length not in (None, len(array)):
        raise ValueError(
            f"{name} has shape {array.shape}; pass one column of {length or 'N'} rows."
        )
    return array


def _times(times: ArrayLike | None, length: int) -> np.ndarray:
    steps = np.arange(length) if times is None else dates.as_axis(times)
    if steps.shape != (length,):
        raise ValueError(f"times has shape {steps.shape}, but there are {length} steps.")
    return steps


def _shorten_dates(ax: Axes) -> None:
    locator = ax.xaxis.get_major_locator()
    if isinstance(locator, AutoDateLocator):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))


def _band(
    ax: Axes,
    at: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    ends: tuple[np.ndarray, np.ndarray] | None = None,
) -> None:
    low, high = ends or (mean - 2 * variance**0.5, mean + 2 * variance**0.5)
    (line,) = ax.plot(at, mean)
    ax.fill_between(at, low, high, color=line.get_color(), alpha=0.25, linewidth=0)


def _underlay(ax: Axes, steps: np.ndarray, ess: np.ndarray) -> None:
    """In the lowest fifth of the axes, which is cleared for it."""
    # Another filter on this y axis has fixed its limits and ticks, perhaps short of this band.
    ax.yaxis.set_major_locator(AutoLocator())
    ax.autoscale(axis="y")
    low, high = ax.get_ylim()
    ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])
    ax.set_ylim(low - (high - low) / 4, high)
    strip = ax.inset_axes((0, 0, 1, 0.18), sharex=ax)
    strip.fill_between(steps, ess, step="mid", color="0.75", linewidth=0)
    strip.set(ylim=(0, None), ylabel="ESS", facecolor="none")
    strip.yaxis.set(ticks_position="right", label_position="right", major_locator=MaxNLocator(2))
    strip.xaxis.set_visible(False)
    strip.spines[:].set_visible(False)
