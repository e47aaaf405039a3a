"""Host data of any size goes through a card with little memory, and gives the same answers.

The emulator's card has 1 MiB free, and all else is in proportion to a real one with 256 MiB.
"""

import numpy as np
import pytest

from gpustats import gp, hmm, smc
from gpustats._runtime import memory
from tests import hardware
from tests.results import arrays_in, assert_same
from tests.scaling import jobs

pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore::gpustats.NumericalWarning"),
    pytest.mark.filterwarnings("ignore::gpustats.ConvergenceWarning"),
]

MiB, GiB = 2**20, 2**30
FREE = [256 * MiB, 3 * GiB // 2] if hardware.REAL_GPU else [MiB]
# Of the free memory: a little, nearly the most that stays on the card, and more than all of it.
SHARES = 0.15, 0.45, 1.3


@pytest.fixture(autouse=True)
def in_proportion(cupy, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cuda")
    if not hardware.REAL_GPU:
        monkeypatch.setattr(memory, "TRIFLE", memory.TRIFLE // 256)


def thinned(result):
    """Some thousands of each array's entries, from all over it."""
    if isinstance(result, gp.Fit):  # Its posterior would be factored, which must fit.
        result = result.covariance, result.noise, result.log_marginal_likelihood
    arrays = {name: np.asarray(array) for name, array in arrays_in(result).items()}
    return {name: array.flat[:: array.size // 10_007 | 1] for name, array in arrays.items()}


@pytest.fixture
def same_with(cupy, leave_free):
    """Holds a call with so many bytes free to its answer with the whole card."""

    def check(call, free_bytes):
        leave_free(free_bytes)
        found = thinned(call())
        cupy.get_default_memory_pool().set_limit(size=0)
        assert_same(found, thinned(call()))

    return check


@pytest.mark.parametrize("free_bytes", FREE, ids=lambda n_bytes: f"{n_bytes // MiB} MiB")
@pytest.mark.parametrize("name", jobs.JOBS)
def test_data_of_any_size_against_the_free_memory(same_with, name, free_bytes):
    for share in SHARES:
        same_with(jobs.JOBS[name](int(share * free_bytes)), free_bytes)


@pytest.mark.gpu
@pytest.mark.parametrize(("data", "free"), [(0.25, 1.5), (5.25, 7), (6, 7)])
def test_statistics_whose_table_is_sixteen_times_the_data(same_with, data, free):
    same_with(jobs.JOBS["hmm.statistics"](int(data * GiB)), int(free * GiB))


@pytest.mark.gpu
@pytest.mark.parametrize("free_bytes", FREE)
def test_little_data_with_large_matrices(same_with, free_bytes):
    x = jobs.values(1000 * 512 * 8, 512, 1)
    same_with(lambda: gp.predict(x, x[..., 0], x, gp.Matern(), noise=0.1), free_bytes)


@pytest.mark.parametrize("ragged", [False, True])
def test_one_series_that_is_larger_than_the_free_memory(same_with, rng, ragged):
    rows = jobs.values(FREE[0] * 5 // 4, 64)
    model = smc.Model(
        lambda rng, p: rng.normal(),
        lambda x, rng, p, t: rng.normal(x / 2),
        lambda x, p, t: smc.Normal(x, 1),
        covariates=[f"c{i}" for i in range(63)],
    )
    options = {"covariates": {f"c{i}": rows[:, i] for i in range(63)}, **jobs.PARTICLES}
    options |= {"lengths": [5, len(rows) - 5]} if ragged else {}
    same_with(lambda: smc.filter(rows[:, 63], model, **options), FREE[0])


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.4, 1.3])
@pytest.mark.parametrize("name", ["mixture.fit", "hmm.filter", "normal.sample"])
def test_free_memory_that_is_only_gaps_between_arrays(cupy, leave_free, name, share):
    call = jobs.JOBS[name](int(share * GiB))
    expected = thinned(call())
    leave_free(GiB)
    cupy.cuda.alloc(GiB)  # The pool keeps this block, and cuts the next arrays from it.
    arrays = [cupy.cuda.alloc(size) for size in (GiB // 4 - 2 * MiB, MiB) * 4]
    del arrays[::2]
    assert_same(thinned(call()), expected)


def test_an_upload_that_finds_no_room_on_its_own_stream_is_made_on_the_callers(cupy):
    from gpustats._runtime import transfers

    own = cupy.cuda.get_current_stream().ptr

    def upload(item):
        if item % 2 and cupy.cuda.get_current_stream().ptr != own:
            raise MemoryError
        return item

    assert list(transfers.ahead(upload, range(6))) == list(range(6))


def test_host_data_that_cannot_be_cut_is_not_told_to_be_on_the_host(leave_free):
    model = jobs.chain(4)
    models = hmm.Model(np.tile(model.initial, (FREE[0] // 64, 1)), model.transition, model.emission)
    leave_free(FREE[0])
    with pytest.raises(MemoryError, match="the models and the work on one member must fit") as kept:
        hmm.log_likelihood([0, 1], models)
    assert "NumPy" not in str(kept.value)
