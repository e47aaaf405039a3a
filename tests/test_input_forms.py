"""Every form of array, as every array argument of every public function."""

import inspect
import itertools
import tempfile

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from gpustats import mixture
from tests.calls import COMPUTED, ON_THE_HOST, X
from tests.public import CALLABLES
from tests.results import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore::gpustats.ConvergenceWarning", "ignore::gpustats.NumericalWarning"
)


def if_exact(dtype):
    def cast(array):
        narrow = array.astype(dtype)
        return narrow if array.dtype.kind == "f" and (narrow == array).all() else array

    return cast


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def memory_map(array):
    with tempfile.TemporaryFile() as file:
        file.write(array.tobytes())
        file.flush()
        return np.memmap(file, array.dtype, "r", shape=array.shape)


def nullable(array):
    holder = {1: pd.Series, 2: pd.DataFrame}.get(array.ndim)
    # Labels in reverse would show if anything were looked up or aligned by them.
    return holder(array, np.arange(len(array))[::-1]).convert_dtypes() if holder else array


FORMS = {
    "lists": np.ndarray.tolist,
    "integers": if_exact(np.int16),
    "unsigned bytes": if_exact(np.uint8),
    "booleans": if_exact(bool),
    "long doubles": if_exact(np.longdouble),
    "Fortran order": np.asfortranarray,
    "negative strides": lambda array: np.flip(np.flip(array).copy()),
    "the other byte order": lambda array: array.astype(array.dtype.newbyteorder()),
    "read-only": read_only,
    "memory maps": memory_map,
    "masked": np.ma.masked_array,
    "nullable pandas": nullable,
}

REFUSED = {
    "text": lambda array: array.astype(str),
    "complex numbers": lambda array: array + 1j,
    "dates": lambda array: array.astype(int).astype("M8[D]"),
    "sparse matrices": lambda array: scipy.sparse.csr_array(array.reshape(len(array), -1)),
}
# The arguments, by their place in the call, that take text or dates. tests/tables has those.
TAKEN = {
    ("hmm.fit", "text"): [0],
    ("mixture.condition", "text"): [1],
    ("gp.Periodic", "text"): [1],
    ("gp.condition", "dates"): [0],
    ("gp.log_marginal_likelihood", "dates"): [0],
    ("gp.log_marginal_likelihood_and_gradient", "dates"): [0],
    ("gp.fit", "dates"): [0],
}

NO_ARRAYS = {
    "default_device", "load", "save", "mixture.sample", "mixture.update", "hmm.update",
    "hmm.stationary_distribution", "smc.initial_particles", "kalman.structural",
}  # fmt: skip


def assert_every_form_gives_the_same(call, **options):
    expected = call(np.copy, **options)
    for name, form in FORMS.items():
        try:
            assert_same(call(form, **options), expected)
        except Exception as error:
            error.add_note(f"The form was: {name}.")
            raise
    assert_same(call(if_exact(np.float16), **options), call(if_exact(np.float32), **options))


def test_the_table_has_every_function():
    functions = {name for name, value in CALLABLES.items() if inspect.isfunction(value)}
    listed = COMPUTED.keys() | ON_THE_HOST.keys() | NO_ARRAYS
    assert {name for name in functions - listed if not name.startswith("plot.")} == set()
    assert listed <= CALLABLES.keys()


@pytest.mark.long
@pytest.mark.parametrize("name", COMPUTED)
def test_host_data(name, device):
    assert_every_form_gives_the_same(COMPUTED[name], device=device)


@pytest.mark.parametrize("name", ON_THE_HOST)
def test_parameters(name):
    assert_every_form_gives_the_same(ON_THE_HOST[name])


@pytest.mark.parametrize("form", REFUSED)
@pytest.mark.parametrize("name", COMPUTED | ON_THE_HOST)
def test_each_argument_refuses_what_is_not_real_numbers(name, form, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    call, seen = (COMPUTED | ON_THE_HOST)[name], []
    call(lambda array: seen.append(array) or array)
    assert seen
    for place in np.delete(range(len(seen)), TAKEN.get((name, form), [])):
        forms = itertools.chain([np.copy] * place, [REFUSED[form]], itertools.repeat(np.copy))
        remedy = r"pass .*(real numbers|integers)|be an integer|Pass dates for dates"
        with pytest.raises(TypeError, match=remedy):
            call(lambda array, forms=forms: next(forms)(array))


def with_only(array, *names):
    """Stands for another library's array, which shows no more than one protocol."""
    members = {name: property(lambda _, name=name: getattr(array, name)) for name in names}
    return type("Foreign", (), members)()


@pytest.mark.long
@pytest.mark.parametrize("name", COMPUTED | ON_THE_HOST)
def test_gpu_data(name, cupy):
    call = (COMPUTED | ON_THE_HOST)[name]
    expected = call(np.copy)
    for form in (cupy.asarray, lambda array: cupy.asarray(array.T.copy()).T):
        assert_same(call(form), expected)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(
    "protocol", [["__cuda_array_interface__"], ["__dlpack__", "__dlpack_device__"]], ids=min
)
@pytest.mark.parametrize("name", COMPUTED | ON_THE_HOST)
def test_other_libraries_gpu_data(name, protocol, cupy):
    call = (COMPUTED | ON_THE_HOST)[name]
    assert_same(call(lambda array: with_only(cupy.asarray(array), *protocol)), call(np.copy))


def test_settings_may_be_arrays_without_axes(cupy):
    for put in (np.asarray, cupy.asarray):
        fit = mixture.fit(X, put(2), max_iter=put(3), tol=put(0.0), reg_covar=put(0.5), rng=0)
        assert_same(fit, mixture.fit(X, 2, max_iter=3, tol=0.0, reg_covar=0.5, rng=0))
        with pytest.raises(TypeError, match="must be an integer"):
            mixture.fit(X, put(2.5))
