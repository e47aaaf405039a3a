"""Long sequences whose segments overlap, for chains that forget and for those that do not."""

import numpy as np
import pytest

from gpustats import hmm
from gpustats.hmm import _overlaps
from gpustats.hmm._backend import BACKENDS
from tests.accuracy import assert_close
from tests.hmm.problems import assert_matches_oracle, left_to_right, random_model, random_rows

LENGTHS = [130, 3, 0, 64, 97]


@pytest.fixture
def outcomes(monkeypatch, cut):
    """Segments of 32 steps or so overlap by 30. It lists the result of each comparison."""
    found, require = [], _overlaps.Overlapped._require

    def watched(*arguments):
        found.append(False)
        require(*arguments)
        found[-1] = True

    cut(63, 32, overlap=30)
    monkeypatch.setattr(_overlaps.Overlapped, "_require", watched)
    return found


def forgetful(rng, n_states, kind="categorical", batch=(), n_matrices=None):
    model = random_model(rng, n_states, kind, batch)
    shape = (*batch, *[n_matrices] * bool(n_matrices), n_states)
    rows = 0.03 * np.eye(n_states) + 0.97 * rng.dirichlet(np.full(n_states, 30), shape)
    return hmm.Model(model.initial, hmm.TimeVarying(rows) if n_matrices else rows, model.emission)


@pytest.mark.parametrize(
    ("n_states", "kind", "dtype", "options"),
    [
        (3, "categorical", np.float32, {"batch": (5,)}),
        (3, "categorical", np.float64, {"n_matrices": 129}),
        (13, "full", np.float64, {}),
        (33, "categorical", np.float32, {}),
        (33, "full", np.float64, {}),
    ],
)
def test_a_chain_that_forgets_is_joined_at_the_first_try(
    device, outcomes, rng, n_states, kind, dtype, options
):
    model = forgetful(rng, n_states, kind, **options)
    rows = random_rows(rng, model, sum(LENGTHS), gaps=0.1 * (kind == "full"))
    assert_matches_oracle(rows, LENGTHS, model, device, dtype)
    assert len(outcomes) == 7 and all(outcomes)


@pytest.mark.parametrize("n_states", [3, 33])
def test_a_chain_that_remembers_is_joined_another_way(device, outcomes, rng, n_states):
    model = left_to_right(random_model(rng, n_states))
    assert_matches_oracle(rng.integers(5, size=sum(LENGTHS)), LENGTHS, model, device, np.float64)
    assert not all(outcomes)


def test_evidence_that_gathers_slowly_is_not_forgotten(device, outcomes):
    """No segment tells the two states apart by more than the tolerance, but all of them do."""
    model = hmm.Model(
        [0.5, 0.5], np.eye(2), hmm.Categorical([[0.5, 0.5], [0.5 + 1e-7, 0.5 - 1e-7]])
    )
    hmm.filter(np.zeros(500, int), model, dtype=np.float32, device=device)
    assert outcomes == [False]


def test_one_long_gap_in_a_sticky_chain_is_noticed(device, outcomes, rng):
    model = hmm.Model(
        [0.5, 0.5], [[0.99, 0.01], [0.01, 0.99]], hmm.Gaussian([[0], [9]], [[1], [1]])
    )
    rows = rng.normal(size=(300, 1))
    rows[100:200] = np.nan
    assert_matches_oracle(rows, [300], model, device, np.float64)
    assert not any(outcomes)


def test_an_impossible_or_bad_row_is_treated_as_in_a_whole_sequence(device, outcomes, rng):
    model = hmm.Model([0.5, 0.5], np.full((2, 2), 0.5), hmm.Categorical([[1, 0], [1, 0]]))
    for step in (5, 40, 99):
        symbols = (np.arange(100) == step).astype(int)
        assert hmm.log_likelihood(symbols, model, device=device) == -np.inf
        with pytest.raises(ValueError, match=f"{step}"):
            hmm.smooth(7 * symbols, model, device=device)


@pytest.mark.parametrize("n_states", [3, 33])
def test_draws_are_those_of_whole_sequences(device, cut, rng, n_states):
    model, symbols = forgetful(rng, n_states), rng.integers(5, size=sum(LENGTHS))
    cut(10**9)
    expected = hmm.sample_paths(symbols, model, 3, lengths=LENGTHS, rng=7, device="cpu")
    cut(63, 32, overlap=30)
    found = hmm.sample_paths(symbols, model, 3, lengths=LENGTHS, rng=7, device=device)
    assert (found == expected).all()


def test_a_sequence_that_is_streamed_overlaps_within_each_launch(cupy, outcomes, monkeypatch, rng):
    monkeypatch.setattr("gpustats.hmm._opening._launch_limits", lambda *_: (100, 100))
    model = forgetful(rng, 33)
    assert_matches_oracle(rng.integers(5, size=370), [300, 70], model, "cuda", np.float64)
    assert outcomes and all(outcomes)


def test_a_chain_that_remembers_is_streamed_in_short_launches(cupy, outcomes, monkeypatch, rng):
    monkeypatch.setattr("gpustats.hmm._opening._launch_limits", lambda *_: (10**6, 70))
    model, longest = left_to_right(random_model(rng, 33)), []
    weighed = BACKENDS.cuda.weighed
    monkeypatch.setattr(
        BACKENDS.cuda,
        "weighed",
        lambda job, plan: longest.append(plan.longest) or weighed(job, plan),
    )
    assert_matches_oracle(rng.integers(5, size=200), [200], model, "cuda", np.float64)
    assert max(longest) <= 70


def test_a_chain_that_forgets_is_one_pass_though_too_long_in_turn(cupy, outcomes, monkeypatch, rng):
    monkeypatch.setattr("gpustats.hmm._opening._launch_limits", lambda *_: (10**6, 150))
    monkeypatch.setattr("gpustats.hmm._streamed.SegmentedPasses._segments", None)
    model = forgetful(rng, 33)
    rows = random_rows(rng, model, 200)
    for function, name in (
        (hmm.filter, "probabilities"),
        (hmm.smooth, "probabilities"),
        (hmm.viterbi, "log_probability"),
    ):
        assert_close(*(getattr(function(rows, model, device=d), name) for d in ("cuda", "cpu")))
    assert outcomes and all(outcomes)


def test_a_fit_takes_the_same_steps(device, outcomes, cut, rng):
    model = forgetful(rng, 3, "full")
    rows, options = random_rows(rng, model, 200), {"init": model, "max_iter": 3, "tol": 0}
    found = hmm.fit(rows, 3, device=device, **options)
    assert any(outcomes)
    cut(10**9)
    assert_close(found.model.transition, hmm.fit(rows, 3, device="cpu", **options).model.transition)
