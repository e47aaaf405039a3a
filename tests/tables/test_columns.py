"""Columns by name, dates, symbols and missing values, from any library."""

import datetime

import numpy as np
import pytest

import gpustats
from gpustats import NumericalWarning, gp, hmm, mixture, normal, smc
from tests.tables.test_groups import CPU, QUICK, same

START = np.datetime64("2021-03-20T06:00", "s")


def test_columns_are_matched_by_name(frame, data):
    first, swapped = (frame(data.columns(*names)) for names in (("size", "glow"), ("glow", "size")))
    mixed, chain = (family.fit(first, 2, **QUICK, **CPU).model for family in (mixture, hmm))
    posterior = gp.condition(first, data.y, gp.RBF([2, 30]), **CPU)
    for score in (
        lambda x: mixture.logpdf(x, mixed, **CPU),
        lambda x: mixture.fit(x, 2, init=mixed, **CPU).model.means,
        lambda x: hmm.smooth(x, chain, **CPU).probabilities,
        lambda x: hmm.smooth(x, hmm.Model(chain.initial, chain.transition, chain.emission), **CPU)[
            0
        ],
        lambda x: posterior.predict(x),
        lambda x: posterior.append(x, data.y).log_marginal_likelihood,
        lambda x: gp.predict(first, data.y, x, gp.RBF([2, 30]), **CPU),
        lambda x: gp.log_marginal_likelihood(x, data.y, posterior.covariance + gp.White(), **CPU),
        lambda x: posterior.covariance.replace({"variance": 2})(x),
    ):
        same(score(swapped), score(data.x))
        with pytest.raises(ValueError, match="has no column 'glow'"):
            score(frame(data.columns("size", "t")))


def test_results_by_column_follow_the_frame_that_was_passed(pd, data):
    first = pd.DataFrame(data.columns("size", "glow"))
    model = mixture.fit(first, 2, **QUICK, **CPU).model
    gappy = first.mask(first > 20)
    same(
        mixture.impute(gappy.iloc[:, ::-1], model, **CPU),
        mixture.impute(gappy, model, **CPU)[:, ::-1],
    )
    for y in (data.y, np.c_[data.y, data.t, -data.y] / 30):
        slopes = gp.condition(first, y, gp.RBF([2, 30]), **CPU).predict_gradient
        same(slopes(first.iloc[:, ::-1]).mean, slopes(first).mean[:, ::-1])


def test_frames_in_a_list_are_matched_to_the_first(frame, data):
    both = [frame(data.columns(*names)) for names in (("size", "glow"), ("glow", "size"))]
    same(gpustats.pack(both)[0], np.r_[data.x, data.x])
    fits = mixture.fit(both, 1, **CPU)
    same(fits.model.means[0], fits.model.means[1])
    assert fits.column_names == ("size", "glow")


def test_numbered_columns_go_by_position_unless_they_are_the_models(pd, data):
    numbered = pd.DataFrame(data.x)
    model = mixture.fit(numbered, 2, **QUICK, **CPU).model
    for other in (numbered[[1, 0]], pd.DataFrame(data.columns("size", "glow"))):
        same(mixture.logpdf(other, model, **CPU), mixture.logpdf(data.x, model, **CPU))


def test_columns_are_chosen_by_name(frame, data):
    table = frame(data.columns("glow", "t", "size"))
    named = gp.RBF([1, 9], columns=["t", "size"]) + gp.Linear(columns="glow")
    fit = gp.fit(table, data.y, named, n_init=1, **CPU)
    numbered = gp.RBF([1, 9], columns=[1, 2]) + gp.Linear(columns=0)
    expected = gp.fit(np.c_[data.x[:, 1], data.t, data.x[:, 0]], data.y, numbered, n_init=1, **CPU)
    same(fit.table["rbf.lengthscale[size]"], expected.table["rbf.lengthscale[1]"])
    assert "columns=('t', 'size')" in repr(fit)
    with pytest.raises(ValueError, match="names 'time'"):
        gp.condition(table, data.y, gp.RBF(columns="time"))
    with pytest.raises(ValueError, match="no data frame"):
        gp.condition(data.x, data.y, named)
    model = mixture.fit(table, 2, **QUICK, **CPU).model
    given = mixture.condition(frame(data.columns("glow", "size")), model, ["size", "glow"])
    same(given.means, mixture.condition(data.x, model, [2, 0]).means)
    assert given.column_names == ("t",)


def test_the_drop_ins_match_columns_by_name(pd, data, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    first = pd.DataFrame(data.columns("size", "glow"))
    for fitted in (
        mixture.GaussianMixture(2, random_state=0).fit(first),
        hmm.GaussianHMM(2, random_state=0).fit(first),
        gp.GaussianProcessRegressor(alpha=0.1, optimizer=None).fit(first, data.y),
    ):
        same(fitted.predict(first[["glow", "size"]]), fitted.predict(first))
        with pytest.raises(ValueError, match="no column 'glow'"):
            fitted.predict(first[["size"]])


def test_a_repr_shows_keys_and_columns_once(pd, data):
    fits = mixture.fit(pd.DataFrame(data.columns("size", "glow")), 2, by=data.key, **QUICK, **CPU)
    assert repr(fits).count("keys=['apple', 'fig', 'pear']") == repr(fits).count("'glow'") == 1
    assert "key='fig'" in repr(fits[1].model)


def test_a_variational_fit_has_a_table():
    fit = normal.fit_variational(lambda z: (-(z**2).sum(-1) / 2, -z), np.ones((3, 2)), rng=0, **CPU)
    assert fit.table["member"].tolist() == [0, 1, 2]
    same(fit.table["mean[1]"], fit.mean[:, 1])


@pytest.fixture
def stamps(data):
    return START + (data.t * 86400).astype("m8[s]")


def days(stamps):
    return (stamps - START) / np.timedelta64(1, "D")


def test_dates_are_one_axis_in_any_unit_or_zone(device, pd, data, stamps):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    zoned = pd.Series(stamps).dt.tz_localize("UTC").dt.tz_convert("Europe/Rome")
    micro = pl.Series(stamps.astype("M8[us]"))
    forms = [
        *(stamps, stamps.astype("M8[ns]"), stamps.tolist(), zoned, pd.DatetimeIndex(zoned)),
        *(micro, micro.dt.cast_time_unit("ms"), pa.table({"when": pa.array(zoned)})),
        micro.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
    ]
    expected = gp.condition(days(stamps), data.y, gp.Matern(1.5), **CPU).predict_mean(days(stamps))
    covariance = gp.Matern(datetime.timedelta(hours=36))
    for x, x_new in zip(forms, np.roll(np.fromiter(forms, object), 1), strict=True):
        found = gp.condition(x, data.y, covariance, device=device).predict_mean(x_new)
        assert found == pytest.approx(expected, abs=1e-8)


def test_a_fit_to_dates_is_in_days(frame, data, stamps):
    table = frame({"when": stamps.astype("M8[ms]"), "size": data.x[:, 0]})
    bounds = {"lengthscale": ([np.timedelta64(6, "h"), 0.1], [np.timedelta64(9, "W"), 1e3])}
    fit = gp.fit(table, data.y, gp.RBF([np.timedelta64(2, "D"), 5]), bounds=bounds, **CPU)
    bounds = {"lengthscale": ([0.25, 0.1], [63, 1e3])}
    expected = gp.fit(
        np.c_[days(stamps), data.x[:, 0]], data.y, gp.RBF([2, 5]), bounds=bounds, **CPU
    )
    assert fit.table["lengthscale[when]"] == pytest.approx(expected.covariance.lengthscale[0], 1e-4)
    with pytest.raises(TypeError, match="dates for dates"):
        fit.posterior.predict([[18700.0, 1.0]])
    with pytest.raises(TypeError, match="dates for dates"):
        expected.posterior.predict(table)


def test_durations_are_points_too(pd, data, stamps):
    elapsed, covariance = pd.Series(stamps - START), gp.Periodic(period=pd.Timedelta(weeks=1))
    expected = gp.predict(days(stamps), data.y, [0.5], gp.Periodic(period=7), **CPU)
    for x_new in ([datetime.timedelta(hours=12)], [0.5]):
        same(gp.predict(elapsed, data.y, x_new, covariance, **CPU), expected)
    with pytest.raises(ValueError, match="not fixed"):
        gp.RBF(np.timedelta64(1, "M"))


def test_dates_a_microsecond_apart_keep_their_digits(data):
    ticks = (data.t * 1000).astype(int)
    stamps, covariance = START + ticks.astype("m8[ns]"), gp.RBF(np.timedelta64(2, "us"))
    expected = gp.log_marginal_likelihood(ticks, data.y, gp.RBF(2000), **CPU)
    assert gp.log_marginal_likelihood(stamps, data.y, covariance, **CPU) == pytest.approx(
        expected, 1e-4
    )


def test_other_families_name_a_column_of_dates(frame, data, stamps):
    with pytest.raises(TypeError, match="Column 'when' of x holds Datetime"):
        mixture.fit(frame({"size": data.t, "when": stamps.astype("M8[ms]")}), 2)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_stamps_that_float32_has_merged(cupy, data, on_gpu):
    put = cupy.asarray if on_gpu else np.asarray
    x, y = put((1.7e9 + 60 * np.arange(120)).astype("f")), put(data.y.astype("f"))
    for call in (gp.log_marginal_likelihood, gp.condition, lambda *a: gp.fit(*a, n_init=1)):
        with pytest.warns(NumericalWarning, match="steps of 128, so rounding has merged"):
            call(x, y, gp.Matern(600.0))


@pytest.mark.parametrize("n_points", [3, 40, 300])
def test_a_repeated_call_on_the_gpu_warns_of_merged_stamps_too(cupy, rng, n_points):
    y, covariance = cupy.asarray(rng.normal(size=n_points).astype("f")), gp.Matern(600.0)

    def predict(stamps, y=y):
        x = cupy.asarray(np.c_[rng.normal(size=n_points), rng.permutation(stamps)].astype("f"))
        gp.predict(x, y, x[:2], covariance, noise=0.1)

    predict(60.0 * np.arange(n_points))
    for step in (60, 0.01):
        with pytest.warns(NumericalWarning, match="Column 1 of x .* rounding has merged"):
            predict(1.7e9 + step * np.arange(n_points))
    with pytest.warns(NumericalWarning, match="implausible"):
        predict(60.0 * np.arange(n_points), cupy.asarray(y.get() + 100))


def test_sound_points_on_the_gpu_are_not_read_back(cupy, rng, monkeypatch):
    from gpustats.gp import _diagnosis

    looks = []
    monkeypatch.setattr(_diagnosis, "report_rounded_points", looks.append)
    x = cupy.asarray(np.c_[rng.random(300), rng.integers(3, size=300), np.ones(300)].astype("f"))
    gp.predict(x, x[:, 0], x[:2], gp.RBF(), noise=0.1)
    assert not looks


@pytest.mark.parametrize("n_points", [5, 70, 300])
def test_only_a_far_level_has_values_on_the_gpu_read_back(cupy, rng, monkeypatch, n_points):
    from gpustats.gp import _diagnosis

    looks = []
    monkeypatch.setattr(_diagnosis, "report_far_level", lambda *_: looks.append(True))
    x, y = rng.random((3, n_points, 1)), rng.normal(size=(3, n_points, 2))
    y[:, :3] = np.array([40, -40, np.nan])[:, None]
    for shift, expected in [(0, []), (-9, [True])]:
        y[2, :, 1] += shift
        gp.predict(cupy.asarray(x), cupy.asarray(y), x[:, :2], gp.RBF(), noise=0.1)
        assert looks == expected


def test_text_and_categories_are_symbols(device, pd, rng):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    codes = np.r_[rng.choice([0, 3], 40), rng.choice([1, 2], 40)].astype(float)
    letters = np.array(list("ACGT"), object)[codes.astype(int)]
    codes[5], letters[5] = np.nan, None
    options = {**QUICK, "device": device}
    expected = hmm.fit(codes, 2, emission=hmm.Categorical, **options).model
    for text in (
        *(letters, letters.tolist(), pd.Series(letters), pd.DataFrame({"base": letters})),
        pd.Series(pd.Categorical(letters, list("TGCAU"))),
        pl.Series(letters.tolist(), dtype=pl.Categorical),
        pa.chunked_array([letters.tolist()]),
    ):
        fit = hmm.fit(text, 2, **options)
        assert fit.model.symbols.tolist() == list("ACGT")
        same(fit.table["probabilities[0, G]"], expected.emission.probabilities[:1, 2])
    same(hmm.smooth(["T", "G"], fit.model, **CPU)[0], hmm.smooth([3, 2], expected, **CPU)[0])
    marked = hmm.fit(np.where(np.isnan(codes), "N", letters).astype(str), 2, missing="N", **options)
    same(hmm.log_likelihood(list("NT"), marked.model), hmm.log_likelihood([np.nan, 3], expected))
    with pytest.raises(ValueError, match="'U', which is none of the model's symbols"):
        hmm.viterbi(["A", "U"], fit.model)
    with pytest.raises(TypeError, match="symbols="):
        hmm.viterbi(["A"], expected)


def test_categories_that_are_numbers_keep_their_values(pd):
    rolls = pd.Series([10, 30, 30, 10, 20, 30]).astype("category")
    model = hmm.fit(rolls, 1, **CPU).model
    assert hmm.log_likelihood(np.array([30, 20]), model, **CPU) == pytest.approx(np.log(1 / 12))


def test_a_model_by_hand_names_its_symbols():
    model = hmm.Model([1], [[1]], hmm.Categorical([[0.9, 0.1]], symbols=["wet", "dry"]))
    assert hmm.log_likelihood(["dry"], model, **CPU) == pytest.approx(np.log(0.1))
    assert (hmm.simulate(model, 200, rng=0).observations == "wet").mean() > 0.8
    with pytest.raises(ValueError, match="2 distinct names"):
        hmm.Categorical([[0.9, 0.1]], symbols=["a", "a"])


def test_every_kind_of_missing_value(frame, pd):
    da = pytest.importorskip("dask.array")
    masked = np.ma.array([[1.0, 2], [-999, 3], [0, 1]], mask=[[0, 0], [1, 0], [0, 0]])
    model = mixture.Model([1], [[0, 0]], [[[1, 0.5], [0.5, 1]]])
    expected = mixture.logpdf(masked.filled(np.nan), model, **CPU)
    nullable = pd.DataFrame({"a": pd.array([1, None, 0], "Int64"), "b": [2, 3, 1]})
    for x in (
        *([masked], list(masked), [list(row) for row in masked], da.from_array(masked, 2)),
        *(da.from_array(masked[None], 2), np.array([[1, 2], [pd.NA, 3], [0, 1]], object), nullable),
        frame({"a": [1, None, 0], "b": [2.0, 3, 1]}),
        frame({"a": [True, None, False], "b": [2, 3, 1]}),
    ):
        same(np.ravel(mixture.logpdf(x, model, **CPU)), expected)
    walk = smc.LinearGaussian(1, 1, 1, 1, 0, 0)
    same(
        smc.kalman_filter(da.from_array(masked[:, 0]), walk).mean,
        smc.kalman_filter([1, np.nan, 0], walk).mean,
    )
    same(
        *(
            hmm.fit(x, 1, **CPU).log_likelihood
            for x in (da.from_array(masked, 2), masked.filled(np.nan))
        )
    )


def test_the_drop_in_gp_leaves_out_masked_targets(data):
    x, seen, alpha = data.t[:, None], data.t % 3 > 1, np.linspace(0.1, 0.2, 120)
    masked = np.ma.array(np.where(seen, data.y, -999), mask=~seen)
    found, expected = (
        gp.GaussianProcessRegressor(alpha=alpha[rows], normalize_y=True, **CPU).fit(x[rows], y)
        for rows, y in ((np.s_[:], masked), (seen, data.y[seen]))
    )
    same(found.predict(x), expected.predict(x))
