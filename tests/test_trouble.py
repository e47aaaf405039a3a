"""Every family under threads, and over many calls."""

import contextlib
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpustats import gp, hmm, mixture, normal, smc
from gpustats._core import launch
from tests import hardware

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
