"""What is drawn is what the results hold."""

import re

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy import stats

from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, plot, smc
from gpustats._runtime.arrays import to_host
from tests.accuracy import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::gpustats.ConvergenceWarning")


@pytest.fixture(autouse=True)
def every_figure_renders():
    plt.close("all")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


@pytest.fixture
def put(device, request):
    return request.getfixturevalue("cupy").asarray if device == "cuda" else np.asarray


def ends_of_band(ax, at):
    x, y = ax.collections[0].get_paths()[0].vertices.T
    return np.array([[y[x == step].min(), y[x == step].max()] for step in at]).T


MATRIX = np.array([[4.0, 0.5, 1.2], [0.5, 2.0, 0.0], [1.2, 0.0, 1.0]])


@pytest.mark.parametrize(
    ("kind", "covariances", "matrix"),
    [
        ("full", [MATRIX] * 2, MATRIX),
        ("tied", MATRIX, MATRIX),
        ("diag", [[4, 2, 1]] * 2, np.diag([4, 2, 1])),
        ("spherical", [3, 3], 3 * np.eye(3)),
    ],
)
def test_ellipses_lie_at_two_deviations(put, rng, kind, covariances, matrix):
    model = mixture.Model([0.4, 0.6], [[0, 1, 2], [9, 8, 7]], covariances, kind)
    x, (_, (other, ax)) = rng.normal(size=(50, 3)), plt.subplots(2)
    assert plot.components(put(x), model, columns=(2, 0), ax=ax) is ax and not other.has_data()
    assert_close(ax.collections[0].get_offsets(), x[:, [2, 0]])
    circle = np.c_[np.cos(range(7)), np.sin(range(7))]
    for ellipse, mean in zip(ax.patches, model.means[:, [2, 0]], strict=True):
        offsets = ellipse.get_patch_transform().transform(circle) - mean
        distances = (offsets @ np.linalg.inv(matrix[[2, 0]][:, [2, 0]]) * offsets).sum(axis=1)
        assert_close(distances, np.full(7, 4))


def test_a_data_frame_names_the_axes():
    x = pd.DataFrame({"mass": [0, 1], "length": [2, 3]})
    ax = plot.components(x, mixture.Model([1], [[0, 0]], [1], "spherical"), columns=(1, 0))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("length", "mass")


def test_one_column_gives_the_density(put, rng):
    model = mixture.Model([0.3, 0.7], [[0], [4]], [1, 4], "spherical")
    grid, density = (
        plot.components(put(np.r_[rng.normal(size=50), np.nan]), model).lines[0].get_data()
    )
    assert_close(density, 0.3 * stats.norm.pdf(grid) + 0.7 * stats.norm.pdf(grid, 4, 2))


def test_selection_draws_each_type_and_rings_the_best(put, rng):
    x = rng.normal(size=(90, 2)) + [[0, 0], [9, 9]] * 45
    result = mixture.select(put(x), [3, 1, 2], covariance_type=["diag", "spherical"], rng=0)
    lines = {line.get_label(): line.get_xydata() for line in plot.selection(result).lines}
    assert lines.keys() == {"diag", "spherical", "best"}
    assert lines["diag"][:, 0].tolist() == [1, 2, 3]
    assert_close(lines["best"], [[2, mixture.bic(x, result.best.model)]])


def test_stripes_change_half_way_between_steps(put):
    ax = plot.states(put([1.0, 2, 9, 8, 1]), put([0, 0, 2, 2, 0]), times=put([0, 2, 4, 8, 10]))
    spans = {
        stripes.get_label(): [path.get_extents().intervalx.tolist() for path in stripes.get_paths()]
        for stripes in ax.collections
    }
    assert spans == {"State 0": [[0, 3], [9, 10]], "State 2": [[3, 9]]}


def test_dates_are_labelled_briefly():
    days = pd.date_range("2001-01-01", periods=200)
    result = smc.kalman_filter(np.zeros(200), smc.LinearGaussian(0.9, 1, 1, 1, 0, 1))
    _, (upper, lower) = plt.subplots(2)
    plot.states(np.arange(200), np.arange(200) // 100, times=days, ax=upper)
    plot.filtered(result, times=days, ax=lower)
    for ax in (upper, lower):
        assert "Mar" in [label.get_text() for label in ax.get_xticklabels()]


def test_a_long_series_is_thinned():
    ax = plot.states(np.zeros(10**6), np.arange(10**6) // 500_000)
    assert len(ax.lines[0].get_xdata()) <= 20_000
    assert ax.collections[0].get_paths()[0].get_extents().x1 == pytest.approx(500_000, rel=1e-3)


def test_a_gps_band_is_sorted_and_two_deviations_wide(put):
    data = [0.0, 1, 3], [0.0, 1, 0], [4.0, -1, 2]
    ax = plot.prediction(*map(put, data), gp.predict(*map(put, data), gp.RBF()))
    mean, variance = gp.predict(*data[:2], [-1, 2, 4], gp.RBF(), device="cpu")
    assert_close(ax.lines[0].get_xydata(), np.c_[[-1, 2, 4], mean])
    assert_close(ends_of_band(ax, [-1, 2, 4]), mean + np.outer([-2, 2], variance**0.5))


def test_a_filter_shows_its_quantiles_and_its_ess(put):
    counts, options = [2.0, 9, 31, 80], {"quantiles": [0.9, 0.5, 0.1], "rng": 0}
    ax = plot.filtered(smc.filter(put(counts), smc.sir(763), **options), column="infected")
    result = smc.filter(counts, smc.sir(763), **options, device="cpu")
    assert ax.get_ylabel() == "infected"
    assert_close(ax.lines[0].get_ydata(), result.mean[:, 1])
    assert_close(ends_of_band(ax, range(4)), result.quantiles[:, [2, 0], 1].T)
    assert_close(ends_of_band(ax.child_axes[0], [0, 3])[1], result.ess[[0, 3]])


def test_filters_on_a_shared_axis_are_all_in_view_above_the_ess():
    _, axes = plt.subplots(1, 2, sharey=True)
    for ax, level in zip(axes, [0, 30], strict=True):
        walk = smc.LinearGaussian(*[np.eye(1)] * 4, [level], np.eye(1))
        plot.filtered(smc.filter([level] * 3, walk, rng=0, device="cpu"), ax=ax)
    bottom, top = axes[0].get_ylim()
    heights = (np.array([ends_of_band(ax, range(3)) for ax in axes]) - bottom) / (top - bottom)
    assert 0.2 < heights.min() < 0.25 and 0.95 < heights.max() < 1
    assert axes[0].get_yticks().max() >= 30


def test_a_smoother_has_a_band_alone():
    result = smc.smooth([0.5, 1, -2], smc.stochastic_volatility(), rng=0, device="cpu")
    ax = plot.filtered(result)
    expected = result.mean.ravel() + np.outer([-2, 2], result.variance**0.5)
    assert_close(ends_of_band(ax, range(3)), expected)
    assert not ax.child_axes


FITS = {
    "mixture": lambda x: mixture.fit(x, 2, rng=0),
    "hmm": lambda x: hmm.fit(x, 2, max_iter=4, rng=0),
    "gp": lambda x: gp.fit(x, x * x, gp.RBF(), max_iter=4),
    "variational": lambda x: normal.fit_variational(
        lambda z: (-0.5 * z[..., 0] * z[..., 0], -z), x[:1], max_iter=4, n_draws=25, rng=0
    ),
    "if2": lambda x: smc.if2(
        x, smc.stochastic_volatility(), {"mu": (-1, 1)}, max_iter=2, n_particles=32, rng=0
    ),
}


@pytest.mark.filterwarnings("ignore::gpustats.NumericalWarning")
@pytest.mark.parametrize("name", FITS)
def test_every_fit_has_a_curve(put, rng, name):
    fit = FITS[name](put(rng.normal(size=20)))
    assert_close(plot.convergence(fit).lines[0].get_ydata(), to_host(fit.history))


def test_a_batch_shows_the_gains_of_a_sample(rng):
    fit = mixture.fit(rng.normal(size=(2, 150, 40, 1)) + [[0], [9]] * 20, 2, rng=0, device="cpu")
    lines = plot.convergence(fit).lines
    assert len(lines) == 150
    np.testing.assert_array_equal(lines[1].get_ydata(), fit.history[0, 2] - fit.history[0, 2, 0])


def test_mistakes_are_named():
    model, x = mixture.Model([1], [[0, 0]], [1], "spherical"), np.zeros((4, 2))
    result = smc.filter([1, 2], smc.sir(100), rng=0, device="cpu")
    mistakes = {
        "pass one member, as x[0]": lambda: plot.components([x, x], model),
        "columns": lambda: plot.components(x, model, columns=(0, 2)),
        "path has shape (3,)": lambda: plot.states(x, [0, 0, 0]),
        "there are 4 steps": lambda: plot.states(x, [0] * 4, times=[1, 2]),
        "pass one column": lambda: plot.prediction(x, x[:, 0], [0], ([0], [1])),
        "'infected'": lambda: plot.filtered(result, column="ill"),
        "what a fit returned": lambda: plot.convergence(model),
        "what mixture.select returns": lambda: plot.selection(model),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            mistake()


def test_a_tables_names_and_keys_are_drawn_as_text(rng):
    table = pd.DataFrame(rng.normal(size=(80, 3)), columns=["$ a", "b", "c in $ or $^"])
    site = pd.Series(["north", "south"] * 40, name="site")
    model = mixture.fit(table, 1, by=site, device="cpu").model.member("south")
    ax = plot.components(table.iloc[1::2, ::-1], model, columns=("c in $ or $^", "b"))
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"c in \$ or \$^", "b")
    assert ax.get_title() == "site = south"
    assert_close(ax.collections[0].get_offsets().data, table.iloc[1::2, [2, 1]].to_numpy())
    with pytest.raises(ValueError, match="columns has 'd', but the names are"):
        plot.components(table, model, columns="d")


def test_dates_in_any_zone_share_one_axis(rng):
    dates = pd.Series(pd.date_range("2024-01-01", periods=9, tz="UTC"), name="date")
    y, later = pd.Series(rng.normal(size=9), name="flux"), dates.dt.tz_convert("Asia/Tokyo")
    ax = plot.prediction(dates, y, later, gp.predict(dates, y, later, gp.RBF(), device="cpu"))
    days = [line.get_xydata()[:, 0].tolist() for line in ax.lines]
    assert days == [list(range(19723, 19732))] * 2
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("date", "flux")


def test_text_is_drawn_as_symbols():
    ax = plot.states(["wet", "dry", None, "dry"], [1, 0, 0, 0])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["dry", "wet"]
    np.testing.assert_array_equal(np.ravel(ax.lines[0].get_ydata()), [1, 0, np.nan, 0])


def test_a_curve_lies_in_its_band():
    model = infer.Model(lambda p: distributions.Normal(p.b * p.x + p.z, 2), {"b": 3}, ["x", "z"])
    ax = plot.curve([0, 1, 4], pd.Series([1, 2, 9], name="cost in $"), model, at={"z": 1})
    assert ax.lines[0].get_xydata()[[0, -1]].tolist() == [[0, 1], [4, 13]]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(13 + 2 * 1.959964)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", r"cost in \$")
    with pytest.raises(ValueError, match="all but one of the covariates"):
        plot.curve([0], [1], model)


@pytest.mark.filterwarnings("ignore::gpustats.ConvergenceWarning")
def test_a_posterior_is_drawn_as_curves_and_as_traces():
    model = infer.Model(
        lambda p: distributions.Poisson(p.w[1] * p.x), {"w": [1, 1]}, "x", shapes={"w": 2}
    )
    options = {"n_chains": 3, "n_warmup": 0, "n_draws": 5, "rng": 0, "device": "cpu"}
    chains = infer.nuts([3, 8], model, {"w": smc.Gamma(2)}, covariates={"x": [1, 2]}, **options)
    slopes, (_, (left, right)) = chains.draws["w"][..., 1], plt.subplots(1, 2)
    *curves, _ = plot.curve([1, 2], [3, 8], chains, ax=left).lines
    assert [own.get_ydata()[0] for own in curves] == slopes.ravel().tolist()
    *lines, marks = plot.traces(chains, "w[1]", ax=right).lines
    assert [own.get_ydata().tolist() for own in lines] == slopes.tolist()
    assert len(marks.get_xdata()) == chains.divergences
    with pytest.raises(ValueError, match=r"draws of \('w\[0\]', 'w\[1\]'\)"):
        plot.traces(chains, "w")


def test_a_forecast_follows_its_series():
    y = pd.Series([1.0, 3, 2, 5], name="cost in $")
    result = kalman.forecast(y, kalman.structural(), 2)
    ax = plot.forecast(y, result, times=10 * np.arange(6))
    past, future = ax.lines
    assert past.get_xydata().T.tolist() == [[0, 10, 20, 30], y.tolist()]
    assert future.get_xydata().T.tolist() == [[40, 50], result.mean[:, 0].tolist()]
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(result.mean[1, 0] + 2 * result.variance[1, 0] ** 0.5)
    assert ax.get_ylabel() == r"cost in \$"
    with pytest.raises(ValueError, match="pass that of one series"):
        plot.forecast(y, kalman.forecast(np.ones((3, 4, 1)), kalman.structural(), 2))


def test_a_smoothed_component_is_drawn_by_name():
    result = kalman.smooth([1.0, 3, 2, 5], kalman.structural(slope=True))
    ax = plot.filtered(result, column="slope")
    assert ax.lines[0].get_ydata().tolist() == result.mean[:, 1].tolist()
