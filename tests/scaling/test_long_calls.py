"""A long call is cut into short launches, between which Ctrl-C stops it."""

import itertools
import signal
import threading
from functools import partial

import numpy as np
import pytest

from gpustats import gp, hmm, mixture, normal, smc
from gpustats._runtime import launch, transfers
from gpustats.hmm import _plans
from tests.hmm.problems import random_model, random_rows
from tests.interruption import fit_so_far
from tests.mixture.problems import random_problem
from tests.results import assert_same
from tests.smc import problems as filters

pytestmark = pytest.mark.filterwarnings("ignore:The weights collapsed")

LENGTHS = np.array([7, 0, 150, 1, 30, 52])


def long_calls(rng):
    x, model = random_problem(rng, 1500, 20, 3)
    chain, states = random_model(rng, 3, "diag"), random_model(rng, 40)
    rows, symbols = random_rows(rng, chain, 240), random_rows(rng, states, 240)
    series, options = rng.standard_normal((6, 9, 1)), {"n_particles": 64, "rng": 1}
    walk, level = filters.RANDOM_WALK, filters.LEVEL.replace(trend=0.1)
    return {
        "draws": (partial(normal.sample, log_var=0.0, rng=1), x[:50]),
        "mixture": (partial(mixture.em_step, model=model), x),
        "scores": (partial(hmm.log_likelihood, model=states, lengths=[2, 0, 3, 1] * 40), symbols),
        "forecast": (partial(hmm.forecast, model=chain, n_steps=2, lengths=[7, 0, 33] * 6), rows),
        "smooth": (partial(hmm.smooth, model=chain, lengths=LENGTHS), rows),
        "states": (partial(hmm.viterbi, model=states, lengths=LENGTHS), symbols),
        "gp": (lambda x, **on: gp.predict(x, x[..., 0], x, gp.RBF(), **on), series),
        "filter": (partial(smc.filter, model=walk, **options), series),
        "traced": (partial(smc.filter, model=level, covariates=filters.dry(9), **options), series),
        "paths": (partial(smc.smooth, model=walk, n_paths=5, **options), series),
        "simulate": (lambda _, **on: smc.simulate(walk, 20, size=3, rng=1, **on), series),
    }


@pytest.mark.parametrize("on_card", [False, True], ids=["host", "card"])
@pytest.mark.parametrize("name", long_calls(np.random.default_rng(0)))
def test_work_that_is_too_long_for_one_launch(cupy, rng, short_launches, launches, name, on_card):
    call, data = long_calls(rng)[name]
    data = cupy.asarray(data) if on_card else data
    expected, before = call(data, device="cuda"), len(launches)
    short_launches()
    found = call(data, device="cuda")
    assert_same(found, expected)
    assert len(launches) > 2 * before


@pytest.mark.parametrize("name", long_calls(np.random.default_rng(0)))
def test_launches_shrink_with_the_cards_speed_in_their_own_precision(
    rng, other_card, launches, monkeypatch, name
):
    monkeypatch.setattr("gpustats.smc._filters.SURELY_SHORT", 0)
    (call, data), counts, found = long_calls(rng)[name], [], []
    for speed32, speed64 in [(1, 1), (5e-9, 1), (1, 5e-9)]:
        other_card(speed32=speed32, speed64=speed64), launches.clear()
        found.append(call(data, device="cuda")), counts.append(len(launches))
    assert counts[0] == counts[1] < counts[2]
    assert_same(found[2], found[0])


def test_a_fit_in_segments_plans_them_once_for_the_runs_that_are_left(
    rng, short_launches, monkeypatch
):
    rows, planned, plan = random_problem(rng, 240, 2, 2)[0], [], _plans.make_plans
    fit = partial(hmm.fit, rows, 2, lengths=LENGTHS, n_init=3, rng=1, device="cuda")
    expected = fit(tol=0.01)
    short_launches()
    assert_same(fit(tol=0.01), expected)
    monkeypatch.setattr(_plans, "make_plans", lambda *given: planned.append(1) or plan(*given))
    fit(tol=0, max_iter=0, n_init=1)
    once = len(planned)
    fit(tol=0, max_iter=2, n_init=1)
    assert len(planned) == 2 * once > 4


@pytest.fixture
def press_ctrl_c(cupy, monkeypatch):
    """Call it to have the signal arrive once so many more launches have been made."""

    def after(count):
        made, launch_it = itertools.count(1), launch.Kernel.__call__

        def interrupted(*arguments, **options):
            launch_it(*arguments, **options)
            if next(made) == count:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(launch.Kernel, "__call__", interrupted)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield after
    signal.signal(signal.SIGINT, before)


def left_running():
    names = [thread.name for thread in threading.enumerate()]
    return transfers._locks + [name for name in names if name.startswith("gpustats-ahead")]


@pytest.mark.parametrize("name", long_calls(np.random.default_rng(0)))
def test_ctrl_c_stops_the_launches_and_the_next_call_works(
    rng, short_launches, small_card, launches, press_ctrl_c, name
):
    call, data = long_calls(rng)[name]
    expected = call(data, device="cuda")
    short_launches(), small_card(data.nbytes), launches.clear(), press_ctrl_c(2)
    with pytest.raises(KeyboardInterrupt):
        call(data, device="cuda")
    assert len(launches) == 2 and left_running() == []
    assert_same(call(data, device="cuda"), expected)


@pytest.mark.parametrize("family", [mixture, hmm], ids=["mixture", "hmm"])
def test_an_interrupted_fit_in_slices_hands_back_its_last_model(
    rng, small_card, launches, press_ctrl_c, monkeypatch, family
):
    """Its uploads stop, even if something still refers to them."""
    kept, ahead = [], transfers.ahead
    monkeypatch.setattr(transfers, "ahead", lambda *given: kept.append(ahead(*given)) or kept[-1])
    fit = partial(
        family.fit, random_problem(rng, 240, 2, 2)[0], 2, n_init=1, tol=0, rng=1, device="cuda"
    )
    small_card(4000)
    fit(max_iter=4)
    press_ctrl_c(len(launches))
    found = fit_so_far(fit, max_iter=50)
    assert found.stop_reason == "interrupted" and 3 <= found.n_iter <= 5
    assert left_running() == []
    assert_same(found.model, fit(max_iter=int(found.n_iter)).model)
