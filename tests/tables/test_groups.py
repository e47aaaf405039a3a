"""`by` gives what sorting and packing by hand gives, with the rows back in the table's order."""

import copy
import pickle

import numpy as np
import pytest

import gpustats
from gpustats import NumericalWarning, gp, hmm, mixture, smc
from gpustats._runtime.arrays import to_host
from tests.interruption import fit_so_far

SORTED = ["apple", "fig", "pear"]
QUICK = {"n_init": 1, "tol": 0, "max_iter": 3, "rng": 0}
CPU = {"device": "cpu"}


def same(found, expected):
    np.testing.assert_allclose(to_host(found), to_host(expected), rtol=1e-9, atol=1e-12)


def test_a_mixture_from_a_table_to_a_table(device, frame, data):
    table, packed = frame(data.columns()), {"lengths": data.lengths, "device": device}
    fits = mixture.fit(
        frame(data.columns("size", "glow")), 2, by=table["key"], device=device, **QUICK
    )
    expected = mixture.fit(data.x[data.order], 2, **packed, **QUICK)
    same(fits.model.means, expected.model.means)
    assert fits.keys.tolist() == SORTED and fits.model.column_names == ("size", "glow")
    for function in (mixture.logpdf, mixture.predict, mixture.responsibilities):
        found = function(table, fits.model, by=table["key"], device=device)
        same(found[data.order], function(data.x[data.order], expected.model, **packed))
    columns = frame(fits.table)
    assert np.asarray(columns["key"]).tolist() == SORTED
    same(np.asarray(columns["means[1, glow]"]), expected.model.means[:, 1, 1])
    same(np.asarray(columns["covariances[0, size, glow]"]), expected.model.covariances[:, 0, 0, 1])
    same(np.asarray(columns["log_likelihood"]), expected.log_likelihood)


@pytest.fixture
def fits(pd, data):
    return mixture.fit(pd.DataFrame(data.columns("size", "glow")), 2, by=data.key, **QUICK, **CPU)


def test_some_groups_find_their_own_members(fits, data):
    whole = mixture.logpdf(data.x, fits.model, by=data.key, **CPU)
    for rows in (data.key != "fig", data.key == "pear", np.s_[:0]):
        for model in (fits.model, fits[::-1].model):
            same(mixture.logpdf(data.x[rows], model, by=data.key[rows], **CPU), whole[rows])
    rows = data.key == "pear"
    same(
        mixture.logpdf(data.x[rows], fits.member("pear").model, by=data.t[rows], **CPU), whole[rows]
    )
    stepped = mixture.em_step(data.x[rows], fits.model, by=data.key[rows], **CPU).model
    assert stepped.keys.tolist() == ["pear"] and stepped.column_names == ("size", "glow")
    with pytest.raises(ValueError, match="key 'plum', for which model has no member"):
        mixture.predict(data.x[:2], fits.model, by=["fig", "plum"])
    with pytest.raises(KeyError, match="plum"):
        fits.member("plum")


def test_weights_and_labels_go_with_their_rows(data, rng):
    weights, labels = rng.random(120), (data.t // 5 % 2).astype(int)
    found, expected = (
        mixture.fit(data.x[o], 2, sample_weight=weights[o], labels_init=labels[o], **how, **CPU)
        for o, how in ((np.s_[:], {"by": data.key}), (data.order, {"lengths": data.lengths}))
    )
    same(found.log_likelihood, expected.log_likelihood)


def test_the_statistics_of_chunks_with_different_groups_add_up(fits, data):
    parts = data.key == "fig", data.key != "fig"
    total = sum(mixture.statistics(data.x[p], fits.model, by=data.key[p], **CPU) for p in parts)
    updated = mixture.update(total)
    same(updated.means, mixture.em_step(data.x, fits.model, by=data.key, **CPU).model.means)
    assert updated.keys.tolist() == SORTED
    one = fits[0].model
    with pytest.raises(ValueError, match="different keys"):
        sum(mixture.statistics(data.x[:5], one, by=[key] * 5, **CPU) for key in "ab")


def test_data_on_the_gpu_is_grouped_there(cupy, fits, data):
    keyed = mixture.fit(data.x, 2, by=data.codes, **QUICK, **CPU).model
    found = mixture.responsibilities(cupy.asarray(data.x), keyed, by=cupy.asarray(data.codes))
    assert isinstance(found, cupy.ndarray)
    same(found, mixture.responsibilities(data.x, keyed, by=data.codes, **CPU))


def test_dask_data_is_grouped_too(fits, data):
    da = pytest.importorskip("dask.array")
    found = mixture.logpdf(da.from_array(data.x, (50, 2)), fits.model, by=da.from_array(data.key))
    same(found, mixture.logpdf(data.x, fits.model, by=data.key))


def test_messages_speak_of_the_tables_rows_and_keys(data):
    x = data.x.copy()
    x[data.key == "fig", 1] = np.nan
    with pytest.warns(NumericalWarning, match="NaN throughout, for member 'fig'"):
        mixture.fit(x, 2, by=data.key, **QUICK, **CPU)
    x[17, 0] = np.inf
    with pytest.raises(ValueError, match=r"x\[17, 0\] is inf"):
        mixture.fit(x, 2, by=data.key, **CPU)


def test_each_members_winner_without_a_loop(rng):
    blob = rng.normal(size=(300, 2))
    halves = 9 * (np.arange(300) % 2)[:, None]
    x = np.r_[blob, blob * [1, 5] + halves, blob @ [[1, 1], [0, 0.3]]]
    key, kinds = np.repeat(["round", "two", "tilted"], 300), ["spherical", "diag", "full"]
    found = mixture.select(x, [1, 2], covariance_type=kinds, by=key, rng=0, **CPU)
    winners = found.winners
    assert winners["key"].tolist() == ["round", "tilted", "two"]
    assert winners["n_components"].tolist() == [1, 1, 2]
    assert winners["covariance_type"].tolist() == ["spherical", "full", "diag"]
    assert found.table["key"].tolist() == winners["key"].repeat(6).tolist()
    densities = mixture.logpdf(x, found.best.model, by=key, **CPU)
    for own in winners["key"]:
        alone = found.member(own).best
        same(densities[key == own], mixture.logpdf(x[key == own], alone.model, **CPU))
        same(found.best.member(own).log_likelihood, alone.log_likelihood)
    assert not found.best.degenerate.any()


def test_chains_by_key(device, data):
    x, packed = data.x[data.order], {"lengths": data.lengths, "device": device}
    by = {"by": data.key, "device": device}
    pooled = hmm.fit(data.x, 2, **by, **QUICK)
    assert pooled.batch_shape == () and pooled.keys is None
    same(pooled.log_likelihood, hmm.fit(x, 2, **packed, **QUICK).log_likelihood)
    fits = hmm.fit(data.x, 2, shared=False, **by, **QUICK)
    assert fits.table["key"].tolist() == SORTED
    same(fits.table["transition[0, 1]"], fits.model.transition[:, 0, 1])
    for model in (pooled.model, fits.model):
        for function in (hmm.viterbi, hmm.smooth, hmm.filter):
            found, expected = function(data.x, model, **by), function(x, model, **packed)
            same(found[0][data.order], expected[0])
            same(found[1], expected[1])
        paths = hmm.sample_paths(data.x, model, 2, rng=0, **by)
        same(paths[:, data.order], hmm.sample_paths(x, model, 2, rng=0, **packed))


def test_a_filter_goes_on_with_some_of_its_groups(data):
    model = hmm.fit(data.x, 2, by=data.key, shared=False, **QUICK, **CPU).model
    early, late = data.t < 15, (data.t >= 15) & (data.key != "apple")
    first = hmm.filter(data.x[early], model, by=data.key[early], **CPU)
    first = pickle.loads(pickle.dumps(first))
    found = hmm.filter(data.x[late], model, by=data.key[late], after=first, **CPU)
    same(found.probabilities, hmm.filter(data.x, model, by=data.key, **CPU).probabilities[late])


@pytest.fixture
def tracks(pd, data):
    """Each key is an animal, with two or three tracks."""
    table = pd.DataFrame(data.columns()).rename(columns={"key": "animal"})
    return table.assign(track=(data.t // (10 + 5 * data.codes)).astype(int) * 3 + 2 - data.codes)


def test_tracks_are_pooled_by_animal(device, tracks):
    start = hmm.Model([0.5, 0.5], np.full((2, 2), 0.5), hmm.Gaussian([5, 15], [50, 50]))
    options = {"init": start, "tol": 0, "max_iter": 4, "device": device}
    fits = hmm.fit(tracks["size"], 2, by=tracks["track"], shared=tracks["animal"], **options)
    assert fits.table["animal"].tolist() == SORTED
    states = hmm.smooth(tracks, fits.model, by=tracks["track"], device=device).probabilities
    prices = hmm.bic(tracks, fits.model, by=tracks["track"], device=device)
    for i, (_, own) in enumerate(tracks.groupby("animal")):
        alone = hmm.fit(own["size"], 2, by=own["track"], **options)
        same(fits[i].model.transition, alone.model.transition)
        same(prices[i], hmm.bic(own, alone.model, by=own["track"], **CPU))
        same(states[own.index], hmm.smooth(own, alone.model, by=own["track"], **CPU)[0])


def test_new_tracks_find_their_animal(tracks):
    fits = hmm.fit(tracks["size"], 2, by=tracks["track"], shared=tracks["animal"], rng=0, **CPU)
    known = hmm.viterbi(tracks, fits.model, by=tracks["track"], **CPU).path
    new = tracks.assign(track=tracks["track"] + 100)[tracks["animal"] != "fig"]
    same(hmm.viterbi(new, fits.model, by=new[["track", "animal"]], **CPU).path, known[new.index])
    with pytest.raises(ValueError, match=r"101.* the column that was passed as shared"):
        hmm.viterbi(new, fits.model, by=new["track"])
    with pytest.raises(ValueError, match="sequence 0 have different keys in shared"):
        hmm.fit(tracks["size"], 2, by=tracks["track"] // 3, shared=tracks["animal"])


def test_a_batch_is_pooled_by_a_key_for_each_sequence(rng):
    x, shared = rng.normal(size=(3, 40, 1)) + 9 * (np.arange(40) % 2)[:, None], ["b", "a", "b"]
    fits = hmm.fit(x, 2, shared=shared, rng=0, **CPU)
    assert fits.log_likelihood[1] == pytest.approx(hmm.fit(x[::2], 2, rng=0, **CPU).log_likelihood)
    each = hmm.log_likelihood(x, fits.model, **CPU)
    same([each[1], each[0] + each[2]], fits.log_likelihood)
    packed = hmm.fit(x.reshape(-1), 2, lengths=[40] * 3, shared=np.repeat(shared, 40), rng=0, **CPU)
    same(packed.log_likelihood, fits.log_likelihood)


def test_gps_by_key(device, data, rng):
    t, y, noise = data.t, data.y, rng.uniform(0.01, 0.02, 120)
    given = {"lengths": data.lengths, "point_noise": noise[data.order], "device": device}
    by = {"by": data.key, "point_noise": noise, "device": device}
    found = gp.condition(t, y, gp.Matern(3.0), **by)
    expected = gp.condition(t[data.order], y[data.order], gp.Matern(3.0), **given)
    same(found.leave_one_out().mean[data.order], expected.leave_one_out().mean)
    same(gp.log_marginal_likelihood(t, y, gp.Matern(3.0), **by), expected.log_marginal_likelihood)
    new, keys = np.array([4.0, 9, 2]), ["pear", "apple", "pear"]
    right = expected.predict(new).mean[[2, 0, 2], [0, 1, 2]]
    same(found.predict(new, by_new=keys).mean, right)
    same(found[::-1].predict_mean(new, by_new=keys), right)
    same(gp.predict(t, y, new, gp.Matern(3.0), by_new=keys, **by).mean, right)
    same(found.member("pear").predict_mean(new, by_new=[1, 2, 3])[::2], right[::2])
    draws = found.sample(new, 2000, by_new=keys, rng=0)
    assert draws.mean(axis=0) == pytest.approx(right, abs=0.1)
    with pytest.raises(ValueError, match="by_new has the key 'plum', for which the posterior"):
        found.predict([1.0], by_new=["plum"])


def test_rows_that_are_appended_follow_the_first_table(data):
    t, y, key = data.t, data.y, data.key
    late = (t > 20) & (key != "fig")
    rows = np.r_[np.flatnonzero(~late), np.flatnonzero(late)]
    first = gp.condition(t[~late], y[~late], gp.RBF(2.0), by=key[~late], **CPU)
    whole = gp.condition(t[rows], y[rows], gp.RBF(2.0), by=key[rows], **CPU)
    same(first.append(t[late], y[late], by=key[late]).leave_one_out(), whole.leave_one_out())


def test_a_gps_hyperparameters_find_their_groups(data):
    fit, rows = gp.fit(data.t, data.y, gp.RBF(), by=data.key, **CPU), data.key == "pear"
    prior = {"covariance": fit.covariance, "noise": fit.noise, "mean": fit.mean}
    found = gp.log_marginal_likelihood(
        data.t[rows], data.y[rows], by=data.key[rows], **prior, **CPU
    )
    same(found, fit.log_marginal_likelihood[2:])
    assert [*fit.table][:2] == ["key", "log_marginal_likelihood"]
    same(fit.table["lengthscale"], fit.covariance.lengthscale[:, 0])


def test_gps_share_hyperparameters_by_a_second_key(device, tracks):
    options = {"covariance": gp.RBF(2.0), "n_init": 1, "device": device}
    fit = gp.fit(tracks["t"], tracks["y"], by=tracks["track"], shared=tracks["animal"], **options)
    assert fit.keys.tolist() == SORTED and len(fit.posterior) == tracks["track"].nunique()
    held_out = fit.posterior.leave_one_out().mean
    for animal, own in tracks.groupby("animal"):
        alone = gp.fit(own["t"], own["y"], by=own["track"], shared=True, **options | CPU)
        found = fit.member(animal)
        assert found.log_marginal_likelihood == pytest.approx(alone.log_marginal_likelihood)
        assert found.posterior.keys.tolist() == alone.posterior.keys.tolist()
        assert held_out[own.index] == pytest.approx(alone.posterior.leave_one_out().mean, abs=1e-3)
    prior = {"covariance": fit.covariance, "noise": fit.noise, "mean": fit.mean}
    each = gp.log_marginal_likelihood(tracks["t"], tracks["y"], by=tracks["track"], **prior, **CPU)
    assert each == pytest.approx(fit.posterior.log_marginal_likelihood)


def drifting():
    return smc.Model(
        lambda rng, p: 0,
        lambda x, rng, p, t: rng.normal(0.5 * x + p.slope * p.t, 0.3),
        lambda x, p, t: smc.Normal(x, 0.5),
        {"slope": 0.01},
        covariates=["t"],
    )


def test_filters_by_key_with_covariates_from_the_table(device, frame, data):
    table, model = frame(data.columns()), drifting()
    options = {"n_particles": 32, "rng": 0, "device": device}
    packed = {"lengths": data.lengths, "covariates": {"t": data.t[data.order]}}
    for function in (smc.filter, smc.smooth):
        extra = {"n_paths": 1} if function is smc.smooth else {}
        found = function(table["y"], model, by=table["key"], covariates=table, **options, **extra)
        expected = function(data.y[data.order], model, **packed, **options, **extra)
        same(found.mean[data.order], expected.mean)
        same(found.member("fig").mean, expected[1].mean)
        same(found[1:].member("pear").variance, expected[2].variance)


@pytest.mark.filterwarnings("ignore::gpustats.ConvergenceWarning")
def test_searches_and_chains_have_keys_and_tables(data):
    options = {"by": data.key, "covariates": {"t": data.t}, "n_particles": 32, "rng": 0, **CPU}
    fit = smc.if2(data.y, drifting(), {"slope": (-1, 1)}, max_iter=2, **options)
    same(fit.table["slope"], fit.model.parameters["slope"])
    assert fit.model.replace(slope=fit.table["slope"]).keys.tolist() == SORTED
    short = {"n_chains": 3, "n_draws": 9, "n_warmup": 2}
    chains = smc.pmmh(data.y, fit.model, {"slope": smc.Normal(0, 1)}, **short, **options)
    assert chains.table["key"].tolist() == SORTED
    same(chains.table["slope"], chains.draws["slope"].mean(axis=(1, 2)))
    same(chains.table["slope_r_hat"], chains.r_hat["slope"])


def test_an_interrupted_fit_has_its_keys(data, monkeypatch):
    def interrupt(self, steps=1):
        raise KeyboardInterrupt

    monkeypatch.setattr(gpustats._runtime.progress.Progress, "advance", interrupt)
    assert fit_so_far(gp.fit, data.t, data.y, gp.RBF(), by=data.key, **CPU).keys.tolist() == SORTED


@pytest.mark.parametrize("how", ["file", "pickle", "copy"])
def test_keys_and_names_are_kept(tmp_path, tracks, fits, how):
    def kept(value):
        if how == "file":
            gpustats.save(tmp_path / "kept.npz", value)
            return gpustats.load(tmp_path / "kept.npz")
        return pickle.loads(pickle.dumps(value)) if how == "pickle" else copy.deepcopy(value)

    by = {"by": tracks["animal"], **CPU}
    same(mixture.logpdf(tracks, kept(fits).model, **by), mixture.logpdf(tracks, fits.model, **by))
    posterior = gp.condition(
        tracks["t"], tracks["y"], gp.RBF(), by=tracks[["track", "animal"]], **CPU
    )
    same(kept(posterior).leave_one_out(), posterior.leave_one_out())
    assert repr(kept(posterior)) == repr(posterior)
    by = {"by": tracks["track"], **CPU}
    chains = hmm.fit(tracks["size"], 2, shared=tracks["animal"], **QUICK, **by)
    filtered = hmm.filter(tracks, chains.model, **by)
    same(
        *(
            hmm.filter(tracks, k(chains.model), after=k(filtered), **by)[1]
            for k in (kept, copy.copy)
        )
    )
    result = smc.filter(tracks["y"], smc.stochastic_volatility(), n_particles=16, rng=0, **by)
    same(kept(result).member(2).mean, result.member(2).mean)
