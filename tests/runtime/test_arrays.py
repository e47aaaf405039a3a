"""Arrays in and out, for one call of each family."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gpustats
from gpustats import gp, hmm, mixture, normal, smc
from tests.accuracy import assert_close

X = np.random.default_rng(0).integers(3, size=(40, 2)).astype(float)
MIXTURE = mixture.Model([0.5, 0.5], [[0, 0], [2, 1]], [np.eye(2)] * 2)
CHAIN = hmm.Model.from_logits(np.zeros(3), np.eye(3), np.tri(3))
WALKS = smc.LinearGaussian(*[np.eye(2)] * 4, np.zeros(2), np.eye(2))

CALLS = {
    "normal": lambda x, **options: normal.sample(x, 0.5, rng=0, **options).z,
    "mixture": lambda x, **options: mixture.em_step(x, MIXTURE, **options).log_likelihood,
    "hmm": lambda x, **options: hmm.log_likelihood(x, CHAIN, **options),
    "gp": lambda x, **options: gp.predict(X[:9], X[:9, 0], x, gp.RBF(), **options).mean,
    "smc": lambda x, **options: smc.filter(x, WALKS, n_particles=64, rng=0, **options).mean,
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
pytestmark = pytest.mark.filterwarnings("ignore:The weights collapsed")


@each_call
def test_every_form_of_the_same_numbers(device, call, tmp_path):
    X.tofile(tmp_path / "x")
    forms = [
        X.tolist(),
        X.astype(np.int16),
        X.astype(">f8"),
        X.astype(np.longdouble),
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        np.ma.masked_array(X),
        np.memmap(tmp_path / "x", mode="r", dtype=float, shape=X.shape),
        pd.DataFrame(X).astype({0: "Int64", 1: "Float64"}),
    ]
    expected = call(X, device="cpu")
    for form in forms:
        found = call(form, device=device)
        assert isinstance(found, np.ndarray | np.generic)
        assert_close(found, expected)


@each_call
def test_gpu_data_gives_cupy_results_and_is_not_modified(cupy, device, call):
    expected, flat = call(X, device="cpu"), cupy.asarray(np.r_[0, X.ravel()])
    for form in (cupy.asarray(X), cupy.asarray(X.T.copy()).T, flat[1:].reshape(X.shape)):
        found = call(form, device=device)
        assert isinstance(found, cupy.ndarray)
        assert_close(found.get(), expected)
        np.testing.assert_array_equal(form.get(), X)


@each_call
def test_a_bad_value_in_gpu_data_is_found_in_a_later_piece(cupy, call, small_pieces):
    spoilt = X.copy()
    spoilt[37, 1] = np.inf
    small_pieces(200, members=1000)
    for form in (cupy.asarray(spoilt), cupy.asarray(spoilt.T.copy()).T):
        with pytest.raises(ValueError, match=r"\[37, 1\] is inf"):
            call(form)


def test_warnings_about_gpu_data(cupy):
    twins, outlier = cupy.asarray(np.zeros((2, 1))), cupy.asarray(np.full((1, 2), 1e3))
    with pytest.warns(gpustats.NumericalWarning, match="Rows 0, 1 of x are repeated"):
        gp.log_marginal_likelihood(twins, twins[:, 0], gp.RBF(), noise=0)
    with pytest.warns(gpustats.NumericalWarning, match="collapsed at step 0"):
        smc.step(cupy.asarray(np.zeros((500, 2))), np.zeros(500), outlier, WALKS, t=0, rng=0)


@each_call
def test_the_same_call_gives_the_same_bits_checked_or_not(device, dtype, call):
    first = call(X, device=device, dtype=dtype)
    np.testing.assert_array_equal(call(X, device=device, dtype=dtype, check=False), first)


@pytest.mark.gpu
@each_call
def test_other_libraries_arrays_and_other_streams(cupy, call):
    on_gpu, expected = cupy.asarray(X), call(X, device="cuda")
    interface = type("Interface", (), {"__cuda_array_interface__": on_gpu.__cuda_array_interface__})
    names = ("__dlpack__", "__dlpack_device__")
    capsule = type("Capsule", (), {name: staticmethod(getattr(on_gpu, name)) for name in names})
    subclass = on_gpu.view(type=type("Subclass", (cupy.ndarray,), {}))

    def on_own_stream(form):
        with cupy.cuda.Stream(non_blocking=True):
            return call(form).get()

    with ThreadPoolExecutor(3) as threads:
        for found in threads.map(on_own_stream, [interface(), capsule(), subclass] * 3):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("given", "option", "expected"),
    [
        ("f2", None, "f4"),
        ("f4", None, "f4"),
        ("i1", None, "f8"),
        ("f4", "f8", "f8"),
        ("f8", "f4", "f4"),
    ],
)
def test_the_data_decides_the_precision_unless_dtype_does(device, given, option, expected):
    assert normal.sample(X.astype(given), 0.0, dtype=option, device=device).z.dtype == expected


def test_numbers_too_large_for_the_chosen_precision(device):
    with pytest.raises(ValueError, match=r"mean\[1\] is 1e\+60; that is too large for float32"):
        normal.sample([0, 1e60], 0.0, dtype=np.float32, device=device)


@pytest.mark.parametrize(
    "gappy", [np.ma.masked_equal([[1, 7]], 7), pd.DataFrame({0: [1], 1: [None]}, dtype="Int64")]
)
def test_a_masked_entry_is_missing(gappy):
    assert normal.logpdf(gappy, 0.0, 0.0, device="cpu") == normal.logpdf(
        [1], 0.0, 0.0, device="cpu"
    )


@pytest.mark.parametrize(
    "value",
    [["a"], [1j], None, np.array(["2020-01-01"], "M8[D]"), scipy.sparse.eye(2), pd.Series(["1"])],
)
def test_what_is_not_a_real_number_is_refused(value):
    with pytest.raises(TypeError, match=r"mean (has dtype|is None)"):
        normal.sample(value, 0.0)


def test_a_ragged_list_points_to_pack():
    with pytest.raises(ValueError, match=r"gpustats\.pack"):
        hmm.log_likelihood([[0, 1], [0]], CHAIN)


def test_pack_and_unpack(cupy):
    sequences = [X[:3], [], cupy.asarray(X[3:5])]
    rows, lengths = gpustats.pack(sequences)
    assert lengths.tolist() == [3, 0, 2]
    parts = [part.get() for part in gpustats.unpack(rows, lengths)]
    assert [part.tolist() for part in parts] == [X[:3].tolist(), [], X[3:5].tolist()]
    with pytest.raises(ValueError, match=r"sequences\[1\] has shape \(2,\)"):
        gpustats.pack([X, [1, 2]])


def test_a_used_model_pickles_without_its_device_copies(cupy, device):
    CALLS["hmm"](X, device="cuda")
    expected = CALLS["hmm"](X, device=device)
    copy = pickle.loads(pickle.dumps(CHAIN))
    assert CHAIN._derived and not copy._derived
    np.testing.assert_array_equal(hmm.log_likelihood(X, copy, device=device), expected)
