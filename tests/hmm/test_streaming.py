"""Statistics that add up, and sequences in chunks."""

import dask.array as da
import numpy as np
import pytest

from gpustats import NumericalError, hmm
from tests.accuracy import assert_close, assert_log_close
from tests.hmm.problems import KINDS, LEFT_TO_RIGHT, random_model, random_rows
from tests.results import assert_same

LENGTHS = [3, 0, 400, 1, 30, 66]
# Fragments of one step at either end, a chunk within a sequence, edges between sequences, no rows.
UNEVEN = (0, 4, 300, 0, 1, 97, 2, 15, 81)


def in_chunks(rows, sizes=UNEVEN):
    return da.from_array(rows, (sizes, *rows.shape[1:]))


@pytest.mark.parametrize("kind", KINDS)
def test_the_statistics_of_sequences_make_the_whole_step(rng, kind):
    model, options = (
        random_model(rng, 3, kind),
        {"fixed": "initial", "prior": hmm.Prior(transition=2)},
    )
    rows = random_rows(rng, model, 500, gaps=0.1)
    parts = np.split(rows, np.cumsum(LENGTHS)[:-1])
    total = sum(hmm.statistics(part, model, device="cpu") for part in parts)
    found = hmm.EMStep(hmm.update(total, **options), total.log_likelihood)
    assert_same(found, hmm.em_step(rows, model, lengths=LENGTHS, **options, device="cpu"))
    assert_close([total.initial.sum(), total.transition.sum()], [5, 495])


def test_statistics_index_by_model_and_refuse_another(rng):
    models = random_model(rng, 3, batch=(2,))
    rows = random_rows(rng, models, 50)
    both = hmm.statistics(rows, models, device="cpu")
    assert_same(
        both[1] + hmm.statistics(rows[:0], models[1], device="cpu"),
        hmm.statistics(rows, models[1], device="cpu"),
    )
    with pytest.raises(ValueError, match="different models"):
        both[0] + both[1]


@pytest.mark.parametrize("n_matrices", [None, 399])
@pytest.mark.parametrize("kind", KINDS)
def test_sequences_that_cross_chunks(rng, kind, n_matrices):
    model = random_model(rng, 3, kind, n_matrices=n_matrices)
    rows, options = random_rows(rng, model, 500, gaps=0.1), {"lengths": LENGTHS, "device": "cpu"}
    assert_same(
        hmm.statistics(in_chunks(rows), model, **options), hmm.statistics(rows, model, **options)
    )


@pytest.mark.parametrize("n_matrices", [None, 399])
@pytest.mark.parametrize("kind", ["categorical", "diag"])
def test_kernels_count_fragments(cupy, dtype, rng, kind, n_matrices):
    model = random_model(rng, 3, kind, n_matrices=n_matrices)
    rows = random_rows(rng, model, 500, dtype)
    found = hmm.statistics(in_chunks(rows), model, lengths=LENGTHS, dtype=dtype, device="cuda")
    assert_same(found, hmm.statistics(rows, model, lengths=LENGTHS, device="cpu"), dtype)


def test_a_state_that_underflows_is_carried_across_an_edge(device, dtype):
    model = hmm.Model([1, 0], LEFT_TO_RIGHT, hmm.Gaussian([0, 10], [1, 1]))
    rows = np.array([0] + [10] * 3 + [0] * 6, dtype)
    found = hmm.statistics(in_chunks(rows, (2, 2, 6)), model, device=device)
    assert_log_close(found.log_likelihood, -160.13762997296717, dtype)
    assert_same(found, hmm.statistics(rows, model, device="cpu"), dtype)


def test_many_states_take_their_sequences_whole(rng):
    model = random_model(rng, 33)
    rows, options = random_rows(rng, model, 500), {"lengths": LENGTHS, "device": "cpu"}
    assert_same(hmm.em_step(in_chunks(rows), model, **options), hmm.em_step(rows, model, **options))


@pytest.mark.parametrize(
    ("shape", "sizes", "lengths"),
    [
        ((500,), (UNEVEN,), LENGTHS),
        ((500,), 170, None),
        ((1, 500), 170, None),
        ((5, 2, 50), (2, 1, 20), None),
    ],
)
@pytest.mark.parametrize("kind", ["categorical", "diag"])
def test_starts_and_fits_are_those_of_the_whole(device, rng, kind, shape, sizes, lengths):
    model = random_model(rng, 3, kind)
    rows = random_rows(rng, model, 500)
    lazy = da.from_array(rows.reshape(shape + rows.shape[1:]))
    lazy = lazy.rechunk(sizes if isinstance(sizes, int) else sizes + rows.shape[1:])
    options = {
        "emission": type(model.emission),
        "lengths": lengths,
        "n_init": 3,
        "max_iter": 3,
        "tol": 0,
        "rng": 1,
    }
    found = hmm.fit(lazy, 3, **options, device=device)
    assert_same(found, hmm.fit(lazy.compute(), 3, **options, device="cpu"))


def test_restarts_that_stop_at_different_times_in_small_pieces(rng, small_pieces, small_races):
    rows = rng.poisson(np.repeat([1, 9, 1, 9, 1], 100))
    options = {"emission": hmm.Poisson, "n_init": 4, "rng": 1, "device": "cpu"}
    expected = hmm.fit(rows, 2, **options)
    small_pieces(500)
    assert_same(hmm.fit(in_chunks(rows), 2, **options), expected)


def test_a_sequence_larger_than_the_card_goes_through_it_in_slices(cupy, rng, small_card):
    model = random_model(rng, 3, "diag")
    rows, options = random_rows(rng, model, 500), {"init": model, "max_iter": 2, "tol": 0}
    uploads = small_card(rows.nbytes)
    assert_same(
        hmm.fit(rows, 3, **options, device="cuda"), hmm.fit(rows, 3, **options, device="cpu")
    )
    assert 0 < max(uploads) <= rows.nbytes / 3


def test_trouble_in_a_chunk(device, rng):
    model, rows = random_model(rng, 3), np.zeros(500, int)
    rows[310] = 9
    with pytest.raises(ValueError, match=r"In the chunk \[305:402\], observations\[5\] is 9"):
        hmm.fit(in_chunks(rows), 3, init=model, device=device)
    never = hmm.Model(model.initial, model.transition, hmm.Categorical([[1, 0, 0, 0, 0]] * 3))
    with pytest.raises(NumericalError, match="cannot produce one of its sequences"):
        hmm.fit(in_chunks(rows.clip(0, 1)), 3, init=never, device=device)
    with pytest.raises(ValueError, match="must share one model"):
        hmm.em_step(da.zeros((2, 50), dtype=int), model._broadcast_to((3, 1)))
    assert hmm.statistics(da.zeros(0, dtype=int), model, device=device).log_likelihood == 0
