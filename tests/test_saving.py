import dataclasses
import json
import pickle

import numpy as np
import pytest

import gpustats
from gpustats import _format, gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._runtime.arrays import is_on_gpu, to_host
from tests.gp.problems import Wendland
from tests.processes import output_of
from tests.specimens import SAVED, leaves, level, specimens, walk, walk_initial, walk_observe


@pytest.fixture(scope="module")
def everything():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUSTATS_DEVICE", "cpu")
        return specimens()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kept.npz"


def assert_same(found, expected):
    found, expected = leaves(found), leaves(expected)
    assert found.keys() == expected.keys()
    for where, value in expected.items():
        if not where.endswith("_device"):
            assert type(found[where]) is type(to_host(value)), where
            if isinstance(found[where], np.ndarray):
                np.testing.assert_array_equal(found[where], to_host(value), where, strict=True)
            else:
                np.testing.assert_equal(found[where], value, where)


def test_everything_comes_back_as_it_was(everything, path):
    gpustats.save(path, everything)
    found = gpustats.load(path, model=[walk(noise=[7, 8]), level()], classes=[Wendland])
    assert_same(found, everything)
    assert not found["mixture fit"].model.means.flags.writeable
    assert_same(pickle.loads(pickle.dumps(everything)), everything)


def test_every_public_record_has_a_specimen_and_a_name_in_the_format(everything):
    families = normal, mixture, hmm, gp, smc, kalman, infer
    public = {getattr(family, name) for family in families for name in family.__all__}
    records = {
        kind
        for kind in public
        if isinstance(kind, type)
        and (dataclasses.is_dataclass(kind) or issubclass(kind, tuple | dict))
        and not issubclass(kind, smc.Distribution)
    }
    records.remove(kalman.System)  # It lives only while a model is traced.
    assert records == set(_format.RECORDS.values())
    assert records <= {kind for kind in leaves(everything).values() if isinstance(kind, type)}


@pytest.mark.long
def test_what_a_gpu_saved_or_pickled_opens_without_cupy(cupy, path, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cuda")
    kept = specimens(cupy.asarray)
    kept["insistent"] = gp.condition([0.0, 1.0], [2.0, 2.0], gp.RBF(), noise=1e-9, device="cuda")
    assert is_on_gpu(kept["mixture fit"].log_likelihood)
    kept["x"] = kept["x"].get()
    gpustats.save(path, kept)
    path.with_suffix("").write_bytes(pickled := pickle.dumps(kept))
    assert_same(gpustats.load(path, model=[walk(), level()], classes=[Wendland]), kept)
    assert_same(pickle.loads(pickled), kept)
    script = f"""
import pickle, sys
sys.modules["cupy"] = None
import gpustats
from tests.gp.problems import Wendland
from tests.specimens import level, walk
with open({str(path.with_suffix(""))!r}, "rb") as file:
    lent = [walk(), level()]
    for found in gpustats.load({str(path)!r}, model=lent, classes=[Wendland]), pickle.load(file):
        print(found["insistent"].predict([1.0]).mean.round(3))
"""
    assert output_of("-c", script, GPUSTATS_DEVICE="") == "[2.]\n[2.]\n"


@pytest.mark.parametrize("file", sorted(SAVED.iterdir()), ids=lambda file: file.name)
def test_the_files_of_every_format_still_work(file, monkeypatch):
    """The statistics and results in a file say what its models must give."""
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    found = gpustats.load(file, model=[walk(), level()], classes=[Wendland])
    x = found["x"]
    fit = found["mixture fit"]
    np.testing.assert_allclose(mixture.logpdf(x, fit.model).sum(axis=1), fit.log_likelihood)
    expected = mixture.em_step(x, fit.model).model
    np.testing.assert_allclose(
        mixture.update(found["mixture statistics"]).covariances, expected.covariances
    )
    assert found["failed mixture"].model.failed.tolist() == [False, True]
    assert found["selection"].best.model.n_components == 2

    fit, (filtered, _, _, step, statistics, _) = found["hmm fit"], found["hmm results"]
    np.testing.assert_allclose(hmm.log_likelihood(x, fit.model), filtered.log_likelihood)
    np.testing.assert_allclose(hmm.update(statistics).emission.means, step.model.emission.means)
    assert found["hmms"][0].emission.log_probabilities[0, 0, 1] == -1000

    for fit in (own for name, own in found.items() if name.startswith("gp fit")):
        assert (fit.free is None) == (file.name < "format_7")
        np.testing.assert_allclose(
            fit.posterior.log_marginal_likelihood, fit.log_marginal_likelihood
        )
    np.testing.assert_allclose(found["ragged posterior"].predict([0.5]), found["gp results"][0])

    exact = smc.kalman_filter(x[..., :1], found["linear"])
    np.testing.assert_allclose(exact.mean, found["kalman"].mean)
    assert found["own model"].parameters["memory"].tolist() == [0.1, 0.2, 0.3]
    search, chains = found["if2"], found["chains"]
    assert search.converged.shape == search.log_likelihood.shape and chains.r_hat.keys() == {
        "memory"
    }
    assert file.name != "format_1.npz" or not search.converged.any()
    assert found["ready-made"][1].source == smc.sir(100, n_substeps=2).source
    if "arima fit" in found:
        fit, z = found["arima fit"], np.arange(12.0) ** 2
        again = kalman.log_likelihood(x[..., :1], fit.model, predictors=z)
        np.testing.assert_allclose(again, fit.log_likelihood)
        assert (fit.standard_errors()["coefficients"] > 0).all()
        assert found["arima selection"].member("south").best.batch_shape == ()
        smoothed = kalman.smooth(x[..., :1], found["structural"].replace(level=1))
        np.testing.assert_allclose(smoothed.mean, found["kalman results"][1].mean)
    if "level fit" in found:
        fit, chains = found["level fit"], found["level chains"]
        np.testing.assert_allclose(infer.log_likelihood(x[..., 0], fit.model), fit.log_likelihood)
        error = fit.member("south").standard_errors()["mu"]
        assert error == pytest.approx(x[1, :, 0].std() / 12**0.5, 1e-4)
        np.testing.assert_allclose(chains.mean["mu"], chains.draws["mu"].mean(axis=(1, 2)))
        assert infer.simulate(found["level approximation"], n_rows=3).shape == (30, 2, 3)
    if "gps of dates" in found:
        assert found["mixtures by key"].keys[-1].tolist() == ("south", 1)
        assert found["mixtures by key"].model.column_names == ("size", "glow")
        pooled = found["pooled symbols"].model.member("north")
        assert np.isfinite(hmm.log_likelihood(["chirp", "trill"], pooled))
        posterior, date = found["gps of dates"].posterior, np.array(["2024-03-01T00:05"], "M8")
        assert posterior.predict_mean(date, by_new=["south"]) == posterior.predict_mean(date)[1]


def test_the_format_has_not_changed_without_its_version(everything, path):
    def spellings(tree):
        if isinstance(tree, dict):
            own = {(tree["record"], *sorted(tree["fields"]))} if "record" in tree else set()
            return own | {tuple(sorted(tree))} | spellings(list(tree.values()))
        return set().union(*map(spellings, tree)) if isinstance(tree, list) else set()

    gpustats.save(path, everything)
    now, kept = (
        spellings(header_of(file)) for file in (path, SAVED / f"format_{_format.VERSION}.npz")
    )
    assert now == kept


def header_of(path):
    with np.load(path, allow_pickle=False) as archive:
        return json.loads(dict(archive)["gpustats"].tobytes())


def rewrite(path, header):
    with np.load(path) as archive:
        arrays = dict(archive, gpustats=np.frombuffer(json.dumps(header).encode(), np.uint8))
    np.savez(path, **arrays)


def test_parameters_that_members_share_are_written_once(path):
    model = mixture.Model([1.0], np.zeros((1000, 1, 30)), [np.eye(30)])
    gpustats.save(path, model)
    assert path.stat().st_size < 2 * model.means.nbytes
    assert_same(gpustats.load(path), model)


def test_a_model_of_ones_own_needs_its_functions(path):
    gpustats.save(path, walk())
    with pytest.raises(ValueError, match=r"no file holds functions. .* load\(path, model=...\)"):
        gpustats.load(path)
    other = smc.Model(walk_initial, lambda x, rng, p, t: x, walk_observe, {"memory": 1})
    with pytest.raises(ValueError, match=r"parameters \['memory', 'noise'\], not \['memory'\]"):
        gpustats.load(path, model=other)


def test_a_file_cut_short_anywhere_is_refused(path):
    gpustats.save(path, gp.RBF())
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"kept.npz is damaged or cut short"):
            gpustats.load(path)


def test_no_changed_byte_gives_another_model(path):
    gpustats.save(path, gp.RBF(2.5))
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x15]) + whole[place + 1 :])
        try:
            assert_same(gpustats.load(path), gp.RBF(2.5))
        except ValueError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize("write", [np.save, np.savez, lambda file, a: pickle.dump(a, file)])
def test_a_foreign_file_is_refused(path, write):
    with path.open("wb") as file:
        write(file, np.zeros(3))
    with pytest.raises(ValueError, match=r"was not written by gpustats.save"):
        gpustats.load(path)


def test_a_pickle_inside_a_file_is_not_opened(path):
    gpustats.save(path, np.zeros(1))
    with np.load(path) as archive:
        arrays = dict(archive) | {"0": np.array([{}])}
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=r"damaged .*allow_pickle"):
        gpustats.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    gpustats.save(path, gp.RBF())
    rewrite(path, {"format": _format.VERSION + 1, "writer": "9.1"})
    with pytest.raises(ValueError, match=r"from gpustats 9.1. This release .* upgrade"):
        gpustats.load(path)


@pytest.mark.parametrize(
    "change", [{"record": "os.system"}, {"fields": {}}, {"record": "gp.White"}]
)
def test_contents_that_do_not_fit_the_format(path, change):
    gpustats.save(path, gp.RBF())
    header = header_of(path)
    rewrite(path, header | {"value": header["value"] | change})
    with pytest.raises(ValueError, match="its contents do not fit its format"):
        gpustats.load(path)


@pytest.mark.parametrize("trouble", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(path, monkeypatch, trouble):
    def fail(file, **_):
        file.write(b"PK")
        raise trouble

    gpustats.save(path, gp.RBF(3.0))
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(type(trouble)):
        gpustats.save(path, gp.RBF(4.0))
    assert gpustats.load(path).lengthscale == 3 and list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_links_and_permissions(path):
    gpustats.save(path, 1)
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    gpustats.save(str(link), 2)
    assert link.is_symlink() and gpustats.load(path) == 2 and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, len]}, r"value\['a'\]\[1\] is of type builtin_function"),
        ({1: 2}, "value is of type dict"),
        (np.array([None]), "array of Python objects"),
        (np.ma.masked_all(2), "of type MaskedArray"),
    ],
)
def test_what_cannot_be_saved_is_named(path, value, message):
    with pytest.raises(TypeError, match=message):
        gpustats.save(path, value)
    assert not list(path.parent.iterdir())


def test_bad_paths(path):
    with pytest.raises(TypeError, match=r"call save\(path, value\)"):
        gpustats.save(gp.RBF(), path)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        gpustats.save(path / "deeper", 1)
    with pytest.raises(FileNotFoundError):
        gpustats.load(path)


def test_a_model_of_rows_needs_a_lender_of_its_own_form(path):
    gpustats.save(path, level().replace(mu=[1, 2]))
    assert gpustats.load(path, model=level()).parameters["mu"].tolist() == [1, 2]
    other = infer.Model(lambda p: smc.Normal(p.mu), {"mu": 0})
    refusals = {"an infer.Model of your own": walk(), "holds a model with": other}
    for message, lent in (refusals | {"two of one kind": [other, level()]}).items():
        with pytest.raises(ValueError, match=message):
            gpustats.load(path, model=lent)
