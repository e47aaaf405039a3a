"""What a filter keeps, ragged batches, and going on from an earlier result."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpustats
from gpustats import NumericalWarning, smc
from tests.accuracy import assert_close, assert_log_close
from tests.smc.problems import (
    IN_A_BLOCK,
    IN_TILES,
    LEVEL,
    RANDOM_WALK,
    assert_same_result,
    gappy_observations,
    random_model,
)

either_path = pytest.mark.parametrize("n_particles", [IN_A_BLOCK, IN_TILES])
LEVELS = [0, 0.05, 0.5, 1]


@either_path
def test_the_history_explains_the_results(device, dtype, rng, n_particles):
    series = gappy_observations(rng, (2,), 2).astype(dtype)
    options = {"n_particles": n_particles, "ess_threshold": 0.9, "rng": 0, "device": device}
    found = smc.filter(series, random_model(rng, 4, 2), keep="all", quantiles=LEVELS, **options)
    weights = np.exp(found.past_log_weights.astype(float))
    assert_close(found.mean, (weights[..., None] * found.past_particles).sum(axis=2), dtype)
    assert_close(found.ess, 1 / (weights**2).sum(axis=2), dtype)
    assert_log_close(found.log_likelihood, found.step_log_likelihood.sum(axis=1))
    last = np.take_along_axis(found.past_particles[:, -1], found.ancestors[:, -1, :, None], axis=1)
    np.testing.assert_array_equal(found.particles, last)
    kept = (found.ancestors == np.arange(n_particles)).all(axis=2)
    assert (kept == (found.ess >= 0.9 * n_particles)).all() and 0 < kept.mean() < 1

    spread = np.broadcast_to(weights[..., None], found.past_particles.shape)
    expected = np.quantile(
        found.past_particles, LEVELS, axis=2, weights=spread, method="inverted_cdf"
    )
    expected = np.moveaxis(expected, 0, 2)
    assert (found.quantiles == expected).mean() > 0.9  # Ties may fall either way.
    np.testing.assert_allclose(found.quantiles, expected, atol=0.05)


def test_particles_are_kept_only_on_request(device):
    usual, bare = (smc.filter([0.0], RANDOM_WALK, keep=k, device=device) for k in ("last", "none"))
    assert usual.particles.shape == (1024, 1) and usual.past_particles is usual.quantiles is None
    assert bare.particles is bare.log_weights is bare.ancestors is None


def test_quantiles_of_counts_and_entries_by_name(device):
    options = {"n_particles": 128, "dtype": np.float32, "rng": 0, "device": device}
    found = smc.filter([3, 9], smc.sir([40, 50]), quantiles=[0.1, 0.9], **options)
    infected = pickle.loads(pickle.dumps(found))[1]["infected"]
    np.testing.assert_array_equal(infected.quantiles, found.quantiles[1, :, :, 1])
    assert (infected.quantiles % 1 == 0).all() and infected.particles.shape == (128,)
    assert (infected.quantiles[:, 0] < infected.mean).all()
    assert (infected.mean < infected.quantiles[:, 1]).all()
    with pytest.raises(KeyError, match="Its names are susceptible, infected"):
        found["recovered"]


def driven(rng, count):
    return LEVEL.replace(memory=0.5, push=rng.random(count), trend=0.05)


@either_path
@pytest.mark.parametrize(
    ("where", "dtype"), [("cpu", float), ("cuda", float), ("cuda", np.float32)]
)
def test_going_on_makes_the_draws_of_one_long_run(cupy, where, dtype, rng, n_particles):
    """The CPU computes in float64, so in float32 the particles between two calls are rounded."""
    series, rain, model = (
        rng.standard_normal((2, 7, 1)).astype(dtype),
        rng.random(7),
        driven(rng, 2),
    )
    options = {"n_particles": n_particles, "rng": 4, "device": where}
    whole = smc.filter(series, model, covariates={"rain": rain}, **options)
    first = smc.filter(series[:, :3], model, covariates={"rain": rain[:3]}, **options)
    rest = smc.filter(series[:, 3:], model, covariates={"rain": rain[3:]}, after=first, **options)
    assert_log_close(rest.log_likelihood, whole.log_likelihood)
    np.testing.assert_array_equal(rest.mean, whole.mean[:, 3:])
    np.testing.assert_array_equal(rest.particles, whole.particles)
    assert rest.next_step == 7


@either_path
@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_ragged_batch(device, rng, small_pieces, n_particles, in_pieces):
    lengths, model = np.array([3, 0, 6, 1]), driven(rng, 4)
    series, rain = rng.standard_normal((4, 8, 1)), rng.random((4, 8))
    options = {"n_particles": n_particles, "rng": 4, "quantiles": [0.3]}
    whole = smc.filter(series, model, covariates={"rain": rain}, device="cpu", **options)
    if in_pieces:
        small_pieces()

    def part(held, **more):
        table = pd.DataFrame({"y": series[held, 0], "rain": rain[held]})
        found = smc.filter(
            table["y"],
            model,
            lengths=held.sum(1),
            covariates=table,
            device=device,
            **options,
            **more,
        )
        assert_close(found.mean, whole.mean[held])
        assert_close(found.quantiles, whole.quantiles[held])
        return found

    early = np.arange(8) < lengths[:, None]
    first = part(early)
    assert_log_close(first.log_likelihood, (whole.step_log_likelihood * early).sum(axis=1))
    rest = part(~early, after=first)
    assert_log_close(rest.log_likelihood, whole.log_likelihood)
    assert_close(rest.particles, whole.particles)
    assert rest.next_step.tolist() == [8] * 4

    np.testing.assert_array_equal(first[2].ess, gpustats.unpack(first.ess, lengths)[2])
    np.testing.assert_array_equal(first[[2, 0]][1].mean, first[0].mean)
    assert first[2].particles.shape == (n_particles, 1) and first[1:].lengths.tolist() == [0, 6, 1]


def test_one_member_goes_on_under_several_models(device):
    options = {"rng": 0, "device": device}
    start = smc.filter([0.0, 1, 2], RANDOM_WALK, lengths=[1, 2], n_particles=300, **options)[1]
    models = smc.LinearGaussian(1, [[[0]], [[9]]], 1, 1, 0, 0)
    found = smc.filter([np.nan], models, after=start, **options)
    assert found.next_step.tolist() == [3, 3]
    assert found.variance[:, 0, 0] == pytest.approx([0.6, 9.6], rel=0.3)


def test_a_warning_names_the_step_of_a_ragged_member(device):
    with pytest.warns(NumericalWarning, match="collapsed at step 1 for member 2:"):
        smc.filter(
            [0, 0, 0, 0, 50.0], RANDOM_WALK, lengths=[3, 0, 2], n_particles=300, device=device
        )


@either_path
def test_quantiles_need_no_whole_history(device, rng, small_pieces, n_particles):
    series, options = rng.standard_normal((2, 5, 1)), {"n_particles": n_particles, "rng": 0}
    whole = smc.filter(series, RANDOM_WALK, quantiles=LEVELS, keep="all", device="cpu", **options)
    small_pieces()
    found = smc.filter(series, RANDOM_WALK, quantiles=LEVELS, keep="all", device=device, **options)
    assert_same_result(found, whole)
    assert_close(found.quantiles, whole.quantiles)
    np.testing.assert_array_equal(found.ancestors, whole.ancestors)


@either_path
def test_empty_batches(device, n_particles):
    options = {"n_particles": n_particles, "quantiles": [0.5], "device": device}
    options["covariates"] = {"rain": np.zeros(0)}
    assert smc.filter(np.zeros(0), LEVEL, lengths=[], **options).mean.shape == (0, 1)
    assert smc.filter(np.zeros(0), LEVEL, lengths=[0, 0], **options).log_likelihood.tolist() == [
        0,
        0,
    ]
    options["covariates"] = {"rain": np.zeros(2)}
    assert smc.filter(np.zeros((0, 2, 1)), LEVEL, **options).quantiles.shape == (0, 2, 1, 1)


def test_results_stay_on_the_gpu(cupy, rng):
    series, rain = cupy.asarray(rng.standard_normal(5)), rng.random(5)
    options = {"n_particles": 300, "covariates": {"rain": rain}, "lengths": [2, 3], "rng": 0}
    found = smc.filter(series, LEVEL, after=smc.filter(series, LEVEL, **options), **options)
    expected = smc.filter(
        series.get(), LEVEL, after=smc.filter(series.get(), LEVEL, **options), **options
    )
    assert_close(found[1]["level"].mean.get(), expected.mean[2:, 0])
    assert_close(found.log_likelihood.get(), expected.log_likelihood)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantiles": [0.5, 95]}, r"quantiles\[1\] is 95"),
        (
            {
                "model": smc.stochastic_volatility(),
                "after": smc.filter([0], RANDOM_WALK, device="cpu"),
            },
            "names",
        ),
        ({"keep": True}, "keep is True"),
        ({"lengths": [1, 2]}, "lengths sums to 3"),
        ({"lengths": [2], "model": RANDOM_WALK[None][[0, 0]]}, "one for each of the 1 series"),
        (
            {"after": smc.filter([0], RANDOM_WALK, keep="none", device="cpu")},
            "after has no particles",
        ),
        (
            {"after": smc.filter([0], RANDOM_WALK, device="cpu"), "n_particles": 9},
            "to match n_particles",
        ),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        smc.filter(**{"observations": [0.0, 1], "model": RANDOM_WALK, "device": "cpu"} | change)
