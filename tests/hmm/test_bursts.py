"""Steps of EM that stay on the GPU, against those whose M-step is the host's."""

import numpy as np
import pytest

from gpustats import hmm
from gpustats.hmm import _bursts, _counter, _em
from gpustats.hmm._records import Job
from tests.hmm.problems import KINDS, left_to_right, random_model, random_rows
from tests.results import arrays_in, assert_same

pytestmark = pytest.mark.usefixtures("cupy")

MIXED = ["mixture full", "mixture spherical"]
PRIOR = {
    "initial": 0.5,
    "transition": [[1, -0.5, 2]],
    "probabilities": 0.3,
    "weights": [2, 1],
    "means": [1, 0, -1],
    "means_weight": 3,
    "scatter": 0.4,
    "scatter_weight": 2,
    "events": [1, 2, 3],
    "exposure": 0.5,
}


@pytest.fixture
def host_steps(monkeypatch):
    """Holds a fit on the GPU to the same on the CPU, and counts the passes after a host's step."""
    n_iters, score = [], _em._Climb.score

    def noted(climb, runs, model, n_iter):
        n_iters.append(n_iter.max())
        return score(climb, runs, model, n_iter)

    monkeypatch.setattr(_em._Climb, "score", noted)

    def check(x, start, dtype=np.float64, **options):
        options = {"tol": 0, "max_iter": 4} | options
        expected = hmm.fit(x, start.n_states, init=start, **options, device="cpu")
        n_iters.clear()
        assert_same(
            hmm.fit(x, start.n_states, init=start, **options, dtype=dtype, device="cuda"),
            expected,
            dtype,
        )
        return np.count_nonzero(n_iters)

    return check


@pytest.mark.parametrize("kind", KINDS + MIXED)
def test_every_emission(host_steps, rng, kind, dtype):
    start = random_model(rng, 3, kind, (2,), offset=100)
    x = random_rows(rng, start, 400, dtype, gaps=0.05)
    assert host_steps(x, start, dtype, lengths=[150, 250], shared=False) == 0


@pytest.mark.parametrize("kind", KINDS + MIXED)
def test_priors(host_steps, rng, kind):
    start = random_model(rng, 3, kind)
    assert host_steps(random_rows(rng, start, 200), start, prior=hmm.Prior(**PRIOR)) == 0


@pytest.mark.parametrize("kind", ["categorical", "poisson", "diag", "mixture tied"])
def test_fixed_parameters_keep_their_bits(host_steps, rng, kind):
    start = random_model(rng, 3, kind)
    x = random_rows(rng, start, 200)
    for name in ("initial", "transition", *start.emission._NAMES):
        assert host_steps(x, start, fixed=name) == 0
        found = hmm.fit(
            x, start.n_states, init=start, fixed=name, tol=0, max_iter=3, device="cuda"
        ).model
        before, after = (own if hasattr(own, name) else own.emission for own in (start, found))
        assert (getattr(after, name) == getattr(before, name)).all()


def test_zeros_stay_zero(host_steps, rng):
    start = left_to_right(random_model(rng, 3, "poisson"))
    rates = start.emission.rates * (1 - np.eye(3))
    start = hmm.Model(start.initial, start.transition, hmm.Poisson(rates))
    x = hmm.simulate(start._broadcast_to((12,)), 20, rng=0)[0]
    assert host_steps(x, start) == 0


@pytest.mark.parametrize(
    ("kind", "n_states", "n_dims"), [("categorical", 37, 1), ("diag", 37, 2), ("full", 2, 34)]
)
def test_more_states_or_channels_than_a_warp(host_steps, rng, kind, n_states, n_dims):
    start = random_model(rng, n_states, kind, n_dims=n_dims)
    x = random_rows(rng, start, 600)
    assert host_steps(x, start, lengths=[100] * 6, max_iter=3) == 0


def test_cut_and_whole_sequences_of_one_model_add_up(host_steps, rng):
    start = random_model(rng, 3, "categorical")
    assert host_steps(random_rows(rng, start, 6040), start, lengths=[20, 6000, 20]) == 0


@pytest.mark.parametrize("short", [0, 10**8], ids=["in several bursts", "in one"])
def test_members_stop_on_their_own(host_steps, rng, monkeypatch, short):
    monkeypatch.setattr(_bursts, "_SHORT_PRODUCTS", short)
    start = random_model(rng, 2, "poisson", (5,))
    x = random_rows(rng, start, 400).reshape(5, 80, 3)
    options = {"shared": False, "tol": 2e-3, "max_iter": 50}
    host_steps(x, start, **options)
    assert len(set(hmm.fit(x, start.n_states, init=start, **options, device="cuda").n_iter)) > 2


@pytest.mark.filterwarnings("ignore:The model is degenerate")
@pytest.mark.parametrize("kind", ["diag", "full", "tied", "spherical", "mixture diag"])
@pytest.mark.parametrize("floor", [None, 0.6])
def test_floors_are_left_to_the_host(host_steps, rng, kind, floor):
    start = random_model(rng, 2, kind, (3,))
    x = random_rows(rng, start, 300).reshape(3, 100, 3)
    x[1] = 0.5 if floor is None else 8 * (np.arange(100) // 50)[:, None] + x[1]
    assert host_steps(x, start, shared=False, variance_floor=floor) > 0


@pytest.mark.filterwarnings("ignore:The model is degenerate")
def test_an_unvisited_state_is_left_to_the_host(host_steps, rng):
    start = left_to_right(random_model(rng, 4, "categorical"))
    assert host_steps(random_rows(rng, start, 40), start, lengths=[4] * 10) > 0


@pytest.mark.parametrize("kind", ["categorical", "poisson", "full", "mixture diag"])
def test_many_models_have_their_first_tables_made_on_the_gpu(host_steps, rng, monkeypatch, kind):
    monkeypatch.setattr(_counter, "_MANY_MODELS", 2)
    start = random_model(rng, 2, kind, (3,))
    x = random_rows(rng, start, 300).astype(float)
    options = {"lengths": [100] * 3, "shared": False}
    assert host_steps(x, start, **options) == 0
    x[150] = np.inf
    with pytest.raises(ValueError, match=r"observations\[150"):
        hmm.fit(x, 2, init=start, **options, device="cuda")


def test_the_users_start_keeps_its_tables(rng):
    start = random_model(rng, 3, "diag")
    x = random_rows(rng, start, 100)
    before = hmm.smooth(x, start, device="cuda")
    hmm.fit(x, start.n_states, init=start, tol=0, max_iter=4, device="cuda")
    after = arrays_in(hmm.smooth(x, start, device="cuda"))
    np.testing.assert_equal(after, arrays_in(before))


@pytest.mark.parametrize("kind", ["categorical", "poisson", "multinomial", "tied", "mixture diag"])
def test_the_tables_are_the_hosts(cupy, rng, kind, dtype):
    """A fast kernel hands over to a slow one if its tables are NaN, and so hides them."""
    from gpustats.hmm._cuda import Resident
    from gpustats.hmm._cuda.tables import Tables

    model = random_model(rng, 3, kind, (2,), offset=100)
    if kind == "tied":  # Float32 is not trusted with the second.
        covariances = [np.eye(3), np.eye(3) + 1e5]
        emission = hmm.Gaussian(model.emission.means, covariances, kind)
        model = hmm.Model(model.initial, model.transition, emission)
    job = Job(model, cupy.ndarray(1, dtype), np.dtype(dtype), None, True)
    found, expected = (
        (own.fast_emission(False, 4), own.careful_emission, own.transitions(False, True, 4))
        for own in (Resident(job), Tables(model, job.dtype, job.dtype, True))
    )
    assert_same(found, expected, dtype)
