"""Every family under threads, over many calls, short of memory, and on a modest card."""

import contextlib
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from gpustats import gp, hmm, mixture, normal, smc
from gpustats._runtime import launch, memory
from tests import hardware
from tests.gp.problems import random_data
from tests.hmm.problems import random_model, random_rows
from tests.mixture.problems import random_problem
from tests.normal.problems import Problem
from tests.results import assert_same
from tests.smc import problems as filters

pytestmark = pytest.mark.long

MIXTURE = mixture.Model([0.5, 0.5], [[-1], [1]], [[1], [1]], "diag")
CHAIN = hmm.Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], hmm.Gaussian([-1, 1], [1, 1]))
COVARIANCE, WALK = gp.RBF(), smc.LinearGaussian(1, 1, 1, 1, 0, 1)

# Each takes a batch of short series, (B, 8, 1).
CALLS = {
    "normal": lambda x, **on: normal.logpdf_backward(1, x, x[0] / 2, 0.0, **on).mean,
    "mixture": lambda x, **on: mixture.em_step(x, MIXTURE, **on).model.means,
    "hmm": lambda x, **on: hmm.smooth(x, CHAIN, **on).probabilities,
    "gp": lambda x, **on: gp.predict(x, x[..., 0], x, COVARIANCE, noise=0.1, **on).mean,
    "smc": lambda x, **on: smc.filter(x, WALK, n_particles=64, rng=0, **on).mean,
}


@pytest.mark.filterwarnings("ignore:The weights collapsed")
@pytest.mark.parametrize("family", CALLS)
def test_eight_threads_give_the_serial_answers_and_their_own_errors(device, rng, family):
    batches = [rng.standard_normal((size, 8, 1)) for size in range(2, 26)]
    for x in batches[::5]:
        x[1, 3] = np.inf

    def answer(x):
        try:
            return CALLS[family](x, device=device)
        except ValueError as error:
            return str(error)

    def on_its_own_stream(x):
        if not hardware.REAL_GPU:
            return answer(x)
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            return answer(x)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(on_its_own_stream, batches))
    assert [isinstance(found, str) for found in together] == [i % 5 == 0 for i in range(24)]
    for found, x in zip(together, batches, strict=True):
        np.testing.assert_array_equal(found, answer(x))


@pytest.mark.filterwarnings("ignore:The weights collapsed")
@pytest.mark.parametrize("family", CALLS)
def test_changing_amounts_of_data_compile_nothing_and_keep_no_memory(
    cupy, rng, family, monkeypatch
):
    n_calls = 10_000 if hardware.REAL_GPU else 100
    x = rng.standard_normal((n_calls + 2, 8, 1))

    def memory_after(sizes):
        for size in sizes:
            CALLS[family](x[:size], device="cuda")
        gc.collect()
        return np.array(
            [tracemalloc.get_traced_memory()[0], cupy.get_default_memory_pool().used_bytes()]
        )

    memory_after(np.geomspace(2, len(x), int(n_calls**0.5)).astype(int))
    monkeypatch.setattr(launch, "Kernel", lambda _: pytest.fail("A kernel was compiled."))
    with contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        sizes = 2 + rng.permutation(n_calls)
        early, late = memory_after(sizes[: n_calls // 10]), memory_after(sizes[n_calls // 10 :])
    assert (late - early < 2**24).all()


@pytest.mark.filterwarnings("ignore:The weights collapsed")
@pytest.mark.parametrize("family", CALLS)
def test_running_out_of_memory_says_how_much_is_needed_and_keeps_none(
    cupy, rng, leave_free, family
):
    x, pool = (
        rng.standard_normal((2**18 if hardware.REAL_GPU else 64, 8, 1)),
        cupy.get_default_memory_pool(),
    )
    # The results must be on the card, and a step of EM returns none there.
    call = (
        partial(mixture.responsibilities, model=MIXTURE) if family == "mixture" else CALLS[family]
    )
    on_card, expected = cupy.asarray(x), call(x[:4], device="cuda")
    memory.forget_plans()  # An earlier test's plan would make room for this one's.
    leave_free(x.nbytes // 2)
    before = pool.used_bytes()
    with pytest.raises(MemoryError, match=r"needs at least [\d,]+ MiB .* [\d,]+ MiB free") as kept:
        call(on_card)
    assert pool.used_bytes() - before < x.nbytes // 8, kept
    assert not any(cache.cache_info().currsize for cache in memory._plan_caches)
    if not hardware.REAL_GPU:
        leave_free(2**20)
    assert_same(call(x[:4], device="cuda"), expected)


def test_the_next_call_frees_the_copies_of_one_that_ran_out_of_memory(cupy, rng, leave_free):
    """As in a notebook, the error is kept."""
    x, pool = cupy.asarray(rng.standard_normal((2**16, 8, 1))), cupy.get_default_memory_pool()
    single = partial(hmm.smooth, model=CHAIN, dtype=np.float32)
    single(x[:2])
    leave_free(x.nbytes * 5 // 4)
    before = pool.used_bytes()
    with pytest.raises(MemoryError, match="needs at least") as kept:
        single(x[:, ::-1])
    single(x[:2])
    assert pool.used_bytes() - before < x.nbytes // 8, kept


def demanding_calls(rng):
    """Each is too large for 64 KB of shared memory, or suits tensor cores."""
    draws = Problem.of("sample_mixture", rng, True, rows=(3,), n_samples=4, n_dims=48)
    wide, mixed = random_problem(rng, 300, 32, 8)
    chain = random_model(rng, 96)
    x, y, x_new = random_data(rng, (2,), 150, 20, 3)
    linear, series = filters.random_model(rng, 4, 2), rng.standard_normal((2, 3, 2))
    symbols = random_rows(rng, chain, 64).reshape(16, 4)
    return {
        "normal": (draws.backward, np.float64),
        "mixture": (partial(mixture.em_step, wide.astype(np.float32), mixed), np.float32),
        "hmm": (partial(hmm.em_step, symbols, chain), np.float64),
        "gp": (partial(gp.predict, x, y, x_new, gp.Matern(), noise=0.1), np.float64),
        "gp gradient": (
            partial(gp.log_marginal_likelihood_and_gradient, x, y, gp.RBF(), noise=0.1),
            np.float64,
        ),
        "smc": (partial(smc.filter, series, linear, n_particles=2048, rng=0), np.float64),
    }


@pytest.mark.filterwarnings("ignore:The weights collapsed")
@pytest.mark.parametrize("name", ["normal", "mixture", "hmm", "gp", "gp gradient", "smc"])
@pytest.mark.parametrize("shared", [64 * 1024, 48 * 1024], ids=["T4", "GTX 1080"])
def test_a_modest_card_gives_the_same_answers(rng, other_card, monkeypatch, name, shared):
    (call, dtype), asked, launch_it = demanding_calls(rng)[name], [], launch.Kernel.__call__

    def recorded(kernel, *arguments, shared_bytes=0):
        asked.append(shared_bytes + kernel._static_bytes)
        launch_it(kernel, *arguments, shared_bytes=shared_bytes)

    other_card(
        shared_bytes=shared, shared_budget=shared - 8192, tensor_cores=False, fast_float64=False
    )
    monkeypatch.setattr(launch.Kernel, "__call__", recorded)
    assert_same(call(device="cuda"), call(device="cpu"), dtype)
    assert max(asked) <= shared
