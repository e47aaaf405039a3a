"""Batches past 65,535 members, and arrays past 2^31 elements.

The large arrays repeat a block of prime length, so an index that wraps round reads other values.
"""

import gc

import numpy as np
import pytest
from filelock import FileLock

from gpustats import gp, hmm, mixture, normal, smc
from gpustats._runtime.memory import free_bytes
from tests.accuracy import assert_close
from tests.hmm.problems import random_model, random_rows
from tests.mixture.problems import random_problem
from tests.results import assert_same
from tests.smc.problems import RANDOM_WALK

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore:The weights collapsed", "ignore:The fit is degenerate"),
]

PERIOD, SINGLE = 61, np.float32
EM = {"max_iter": 2, "tol": 0, "rng": 0}
MIXTURE = mixture.Model([0.5, 0.5], [[-1], [1]], [[1], [1]], "diag")
CHAIN = hmm.Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], hmm.Gaussian([-1, 1], [1, 1]))

# Each takes a batch of short series, (B, 12, 1).
BATCHED = {
    "normal.sample": lambda x, **on: normal.sample_mixture(x, 0.0, x[..., 0], rng=0, **on),
    "normal.backward": lambda x, **on: normal.sample_backward(x, 1, x, x, rng=0, **on),
    "mixture.logpdf": lambda x, **on: mixture.logpdf(x, MIXTURE, **on),
    "mixture.fit": lambda x, **on: mixture.fit(x, 2, init=MIXTURE, reg_covar=0.1, **EM, **on),
    "mixture.start": lambda x, **on: mixture.fit(x, 2, reg_covar=0.1, **EM, **on).log_likelihood,
    "hmm.smooth": lambda x, **on: hmm.smooth(x, CHAIN, **on),
    "hmm.viterbi": lambda x, **on: hmm.viterbi(x, CHAIN, **on),
    "hmm.em_step": lambda x, **on: hmm.em_step(x, CHAIN, **on),
    "gp.predict": lambda x, **on: gp.predict(x, x[..., 0], -x, gp.RBF(), noise=0.1, **on),
    "gp.gradient": lambda x, **on: gp.log_marginal_likelihood_and_gradient(
        x, x[..., 0], gp.RBF(), noise=0.1, **on
    ),
    "smc.filter": lambda x, **on: smc.filter(x[:, :3], RANDOM_WALK, n_particles=8, rng=0, **on),
    "smc.smooth": lambda x, **on: smc.smooth(
        x[:, :3], RANDOM_WALK, n_particles=8, n_paths=2, rng=0, **on
    ),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_past_65535(cupy, rng, name):
    x = rng.standard_normal((66_000, 12, 1))
    assert_same(BATCHED[name](cupy.asarray(x)), BATCHED[name](x, device="cpu"))


def test_a_batch_past_65535_through_cusolver(cupy, rng):
    x = rng.standard_normal((66_000, 12, 1))
    call = BATCHED["gp.predict"]
    assert_same(call(x, solver="cusolver"), call(x))


@pytest.fixture
def repeated(cupy, tmp_path_factory):
    """Repeats a block along its first axis, on the card, to more than so many elements.

    One such test runs at a time.
    """

    def repeat(block, size=2**31):
        copies = cupy.empty((size // block.size + 2, *block.shape), block.dtype)
        copies[...] = cupy.asarray(block)
        return copies.reshape(-1, *block.shape[1:])

    with FileLock(tmp_path_factory.getbasetemp().parent / "card.lock"):
        if free_bytes() < 45 * 2**30:
            pytest.skip("needs 45 GB of GPU memory")
        yield repeat
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()


def last(array):
    return array[-PERIOD:].get()


def test_draws_and_their_gradients(rng, repeated):
    block = rng.standard_normal((PERIOD, 256), SINGLE)
    x = repeated(block)
    z, log_q = map(last, normal.sample(x, x, rng=0))
    assert_close(log_q, normal.logpdf(z, block, block, device="cpu"), SINGLE)
    assert_close(last(normal.logpdf(x, 1.0, x)), normal.logpdf(block, 1.0, block), SINGLE)
    found = normal.sample_backward(x, 0, x, x, rng=0)
    assert_close(last(found.mean), block, SINGLE)
    assert_close(last(found.log_var), block * (z - block) / 2, SINGLE, scale=10)


@pytest.mark.parametrize(("n_dims", "n_components"), [(1, 2), (8, 5), (32, 16)])
def test_a_mixture(rng, repeated, n_dims, n_components):
    block, model = random_problem(rng, 3001, n_dims, n_components)
    x = repeated(block := block.astype(SINGLE))
    for call in (mixture.logpdf, mixture.responsibilities):
        assert_same(last(call(x, model)), call(block, model, device="cpu")[-PERIOD:], SINGLE)
    expected = mixture.em_step(block, model, device="cpu").model
    assert_same(mixture.em_step(x, model).model, expected, SINGLE)
    assert_same(mixture.fit(x, n_components, init=model, max_iter=1, tol=0).model, expected, SINGLE)


def test_many_sequences(rng, repeated):
    model = random_model(rng, 4)
    block = random_rows(rng, model, PERIOD * 512).reshape(PERIOD, 512).astype(np.int32)
    x, single = repeated(block), {"dtype": SINGLE}
    expected = hmm.log_likelihood(block, model, device="cpu", **single)
    assert_same(last(hmm.log_likelihood(x, model, **single)), expected, SINGLE)
    assert_same(
        last(hmm.viterbi(x, model, **single).path), hmm.viterbi(block, model, **single).path
    )
    expected = hmm.em_step(block, model, device="cpu").model
    assert_same(hmm.em_step(x, model, **single).model, expected, SINGLE)
    smoothed = hmm.smooth(x[: (len(x) // PERIOD // 4 + 1) * PERIOD], model, **single).probabilities
    expected = hmm.smooth(block, model, device="cpu", **single).probabilities
    assert smoothed.size > 2**31
    assert_same(last(smoothed), expected, SINGLE)


def test_one_long_sequence(rng, repeated):
    """The chain forgets its start, so each further block adds the same to the likelihood."""
    model = random_model(rng, 4)
    block = random_rows(rng, model, 3001).astype(np.int32)
    x = repeated(block)
    one, two = (hmm.log_likelihood(np.tile(block, n), model, device="cpu") for n in (1, 2))
    assert_close(hmm.log_likelihood(x, model).get(), one + (len(x) // 3001 - 1) * (two - one))


def test_many_gaussian_processes(rng, repeated):
    x, y = rng.standard_normal((PERIOD, 16, 16), SINGLE), rng.standard_normal((PERIOD, 16), SINGLE)
    many = repeated(x)
    targets, options = repeated(y, 2**31 // 16), {"covariance": gp.RBF(4.0), "noise": 0.1}
    found = gp.predict(many, targets, many, **options)
    assert_same(tuple(map(last, found)), gp.predict(x, y, x, **options, device="cpu"), SINGLE)


@pytest.mark.usefixtures("repeated")
def test_one_large_gaussian_process(rng):
    """Its points are in clusters too far apart to be correlated."""
    x = rng.standard_normal((465, 100, 1)) + 100 * np.arange(465)[:, None, None]
    y, options = rng.standard_normal((465, 100)), {"covariance": gp.RBF(), "noise": 0.1}
    posterior = gp.condition(x.reshape(-1, 1), y.ravel(), **options)
    expected = gp.log_marginal_likelihood(x, y, **options, device="cpu").sum()
    assert_close(posterior.log_marginal_likelihood, expected)
    expected = gp.predict(x[-1], y[-1], x[-1] + 0.1, **options, device="cpu")
    assert_same(posterior.predict(x[-1] + 0.1), expected)


def test_the_history_of_many_filters(rng, repeated):
    block = rng.standard_normal((PERIOD, 256, 1), SINGLE)
    found = smc.filter(repeated(block, 2**21), RANDOM_WALK, n_particles=1024, keep="all", rng=0)
    assert found.past_particles.size > 2**31
    weights, mean = np.exp(last(found.past_log_weights))[..., None], last(found.mean)
    assert_close((weights * last(found.past_particles)).sum(axis=2), mean, SINGLE, scale=10)
    assert abs(mean - smc.kalman_filter(block, RANDOM_WALK).mean).mean() < 0.05
