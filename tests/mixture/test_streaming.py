"""Statistics that add up, and one data set in chunks."""

import dask
import dask.array as da
import numpy as np
import pytest

from gpustats import NumericalWarning, hmm, mixture
from tests.accuracy import assert_close, assert_log_close
from tests.interruption import fit_so_far
from tests.mixture.problems import assert_same_model, random_problem, scipy_em_step, with_gaps

TYPES = ["full", "tied", "diag", "spherical"]
UNEVEN = (0, 130, 1, 0, 2, 167, 0)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("kind", TYPES)
def test_the_statistics_of_chunks_make_scipys_step(device, dtype, rng, kind, gaps):
    x, model = random_problem(rng, 300, 9, 3, dtype, 3000, kind)
    x, weights = with_gaps(rng, x) if gaps else x, rng.random(300) * (np.arange(300) != 130)
    parts = zip(*(np.split(array, np.cumsum(UNEVEN)[:-1]) for array in (x, weights)), strict=True)
    total = sum(mixture.statistics(own, model, sample_weight=w, device=device) for own, w in parts)
    expected, log_likelihood = scipy_em_step(x, model, 1e-3, weights)
    assert_same_model(mixture.update(total, reg_covar=1e-3), expected)
    assert_log_close(total.log_likelihood, log_likelihood)
    assert_close(total.counts, expected.weights * weights.sum())
    assert total.n_rows == 299


def test_statistics_are_batched_and_ragged(device, rng, small_pieces):
    x, model = random_problem(rng, 300, 9, 3)
    small_pieces()
    first = mixture.statistics(x[:200], model, lengths=[0, 90, 1, 109], device=device)
    total = first.merge(mixture.statistics(x[None, 200:].repeat(4, axis=0), model, device=device))
    assert total.batch_shape == (4,)
    for found, own in zip(mixture.update(total), np.split(x[:200], [0, 90, 91]), strict=True):
        assert_same_model(found, scipy_em_step(np.r_[own, x[200:]], model)[0])
    assert_same_model(
        mixture.update(first[1] + first[3]), scipy_em_step(np.delete(x[:200], 90, 0), model)[0]
    )


def test_the_unit_of_the_weights_does_not_matter(rng):
    x, model = random_problem(rng, 50, 2, 2)
    tiny = mixture.statistics(x, model, sample_weight=np.full(50, 1e-60), device="cpu")
    assert_same_model(mixture.update(tiny), scipy_em_step(x, model)[0])


def test_a_member_that_cannot_be_updated_fails_alone(rng):
    x, model = random_problem(rng, 50, 2, 2)
    found = mixture.statistics(np.stack([x, 0 * x]), model, device="cpu")
    with pytest.warns(NumericalWarning, match="EM failed for member 1,"):
        updated = mixture.update(found, reg_covar=0)
    assert updated.failed.tolist() == [False, True]
    again = mixture.update(mixture.statistics(x, updated, device="cpu"))
    assert again.failed.tolist() == [False, True]


def test_statistics_that_do_not_belong_together(rng):
    x, model = random_problem(rng, 50, 2, 2)
    first = mixture.statistics(x, model, device="cpu")
    with pytest.raises(ValueError, match="taken under different models"):
        first + mixture.statistics(x, mixture.update(first), device="cpu")
    with pytest.raises(ValueError, match=r"batch shapes differ: \(\) and \(1,\)"):
        first + mixture.statistics(x[None], model, device="cpu")
    with pytest.raises(TypeError, match="other is of type Model"):
        first.merge(model)
    with pytest.raises(ValueError, match="holds no rows"):
        mixture.update(mixture.statistics(x[:0], model, device="cpu"))


def assert_same_fit(found, expected, dtype=np.float64):
    assert_same_model(found.model, expected.model, dtype)
    assert_close(found.history, expected.history, dtype)
    assert found.n_iter == expected.n_iter and found.stop_reason == expected.stop_reason


STARTS = [
    {"init": name, "n_init": 2}
    for name in ("kmeans", "k-means++", "random_from_data", "scale-free", "random")
]
STARTS += [{"labels_init": np.arange(300) % 4 - 1}, {"means_init": np.eye(3, 9)}]


@pytest.mark.parametrize("start", STARTS, ids=lambda start: start.get("init", next(iter(start))))
def test_every_start_and_its_fit_are_those_of_the_whole(device, rng, start):
    x, _ = random_problem(rng, 300, 9, 3)
    options = start | {"sample_weight": rng.random(300), "max_iter": 3, "tol": 0, "rng": 1}
    found = mixture.fit(da.from_array(x, (UNEVEN, 4)), 3, **options, device=device)
    assert_same_fit(found, mixture.fit(x, 3, **options, device="cpu"))


@pytest.mark.parametrize("kind", TYPES)
def test_a_sketch_of_long_data_with_gaps_does_not_depend_on_the_chunks(rng, kind):
    x = with_gaps(rng, random_problem(rng, 9000, 2, 3)[0], 0.05)
    weights, options = (
        rng.random(9000),
        {"covariance_type": kind, "reg_relative": True, "rng": 1, "device": "cpu"},
    )
    found = mixture.fit(
        da.from_array(x, ((3001, 700, 5299), 2)),
        3,
        sample_weight=da.from_array(weights, 1000),
        **options,
    )
    assert_same_fit(found, mixture.fit(x, 3, sample_weight=weights, **options))


@pytest.mark.parametrize("family", [mixture, hmm], ids=["mixture", "hmm"])
def test_an_interrupted_fit_in_chunks_keeps_its_last_model(rng, family):
    x, reads = random_problem(rng, 300, 2, 3)[0], []

    def read(chunk):
        reads.append(len(chunk))
        if len(reads) == 41:
            raise KeyboardInterrupt
        return chunk

    lazy, options = (
        da.from_array(x, 150).map_blocks(read, meta=x[:0]),
        {"tol": 0, "n_init": 1, "rng": 1, "device": "cpu"},
    )
    with dask.config.set(scheduler="sync"):
        found = fit_so_far(family.fit, lazy, 3, **options)
    assert found.stop_reason == "interrupted" and found.n_iter > 0
    assert_close(found.history, family.fit(x, 3, max_iter=found.n_iter, **options).history)


def test_chunks_of_unknown_size_and_of_one_column(rng):
    x = rng.standard_normal(300)
    lazy, model = da.from_array(x, 70), mixture.Model([0.5, 0.5], [[0], [1]], [1, 1], "spherical")
    expected = scipy_em_step(x[x > 0, None], model)[0]
    assert_same_model(mixture.em_step(lazy[lazy > 0], model, device="cpu").model, expected)
    assert_same_model(
        mixture.update(mixture.statistics(lazy[lazy > 0], model, device="cpu")), expected
    )


def test_a_memory_map_larger_than_the_card_goes_through_it_in_slices(
    cupy, dtype, rng, tmp_path, small_card
):
    np.save(tmp_path / "x.npy", random_problem(rng, 300, 9, 3, dtype)[0])
    x, options = np.load(tmp_path / "x.npy", "r"), {"max_iter": 3, "tol": 0, "rng": 1, "n_init": 1}
    uploads = small_card(x.nbytes)
    fits = [mixture.fit(x, 3, **options, device=device) for device in ("cuda", "cpu")]
    assert_same_fit(*fits, dtype)
    assert 0 < max(uploads) <= x.nbytes / 3


def test_data_that_fits_is_uploaded_once(cupy, rng, small_card):
    x = random_problem(rng, 300, 9, 3)[0]
    uploads = small_card(2 * x.nbytes)
    mixture.fit(x, 3, n_init=1, max_iter=3, tol=0, rng=1, device="cuda")
    assert uploads == [x.nbytes]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: x[140].fill(np.inf), r"In the chunk \[133:300\], x\[7, 0\] is inf"),
        (lambda x, w: w[130:131].fill(-1), r"In the chunk \[130:131\], sample_weight\[0\] is -1"),
        (lambda x, w: x[:, 1].fill(np.nan), "Column 1 of x is NaN throughout"),
        (lambda x, w: w[2:].fill(0), "x has 2 rows whose sample weight is not zero"),
    ],
)
def test_bad_values_in_a_chunk(device, rng, change, message):
    x, weights = rng.standard_normal((300, 9)), np.ones(300)
    change(x, weights)
    with pytest.raises(ValueError, match=message):
        mixture.fit(da.from_array(x, (UNEVEN, 9)), 3, sample_weight=weights, device=device)


def test_dask_arrays_that_cannot_be_fitted():
    with pytest.raises(ValueError, match="have the first axis of the batch"):
        mixture.fit(da.ones((10, 1)), 1, sample_weight=np.ones((2, 10)))
    with pytest.raises(ValueError, match="x has 0 rows"):
        mixture.fit(da.ones((0, 1)), 1)
