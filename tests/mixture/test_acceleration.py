"""Accelerated EM takes the same steps on the device as on the host."""

import numpy as np
import pytest

from gpustats import mixture
from gpustats.mixture import _surface
from tests.interruption import fit_so_far
from tests.mixture.problems import random_problem, with_gaps


@pytest.fixture(autouse=True)
def early(cupy, monkeypatch):
    monkeypatch.setattr(_surface, "_FEW_PLAIN", 1)


@pytest.fixture(params=["in registers", "in windows"])
def passes(request, cupy, monkeypatch):
    if request.param == "in windows":
        monkeypatch.setattr("gpustats.mixture._cuda.fused.register_plan", lambda *_: None)


def both(x, start, **options):
    return [
        mixture.fit(x, start.n_components, init=start, device=device, **options)
        for device in ("cuda", "cpu")
    ]


def assert_same_steps(found, expected, tolerance=1e-7):
    assert np.array_equal(found.n_iter, expected.n_iter)
    assert np.array_equal(found.stop_reason, expected.stop_reason)
    np.testing.assert_allclose(found.history, expected.history, rtol=tolerance)
    for name in ("weights", "means", "covariances"):
        own, right = getattr(found.model, name), getattr(expected.model, name)
        assert own == pytest.approx(right, abs=1e3 * tolerance)


@pytest.mark.filterwarnings("ignore:EM did not converge")
@pytest.mark.parametrize(("n_dims", "n_components"), [(1, 2), (3, 4), (33, 2)])
def test_the_steps_are_the_hosts(rng, kind, passes, n_dims, n_components):
    x, start = random_problem(rng, 301, n_dims, n_components, shift=100, kind=kind)
    assert_same_steps(*both(x, start, max_iter=16))


@pytest.mark.filterwarnings("ignore:EM did not converge")
def test_the_steps_are_the_hosts_with_gaps_weights_and_a_high_floor(rng, kind):
    x, start = random_problem(rng, 200, 3, 3, kind=kind)
    options = {"sample_weight": 5 * rng.random(200), "reg_covar": 0.01, "reg_relative": True}
    assert_same_steps(*both(with_gaps(rng, x), start, max_iter=12, **options))


def test_each_member_stops_when_it_would_on_the_host(rng, passes):
    x, start = random_problem(rng, 900, 2, 2, kind="tied")
    found, expected = both(x, start, lengths=[100, 210, 590])
    assert found.converged.all() and len(set(found.n_iter)) > 1
    assert_same_steps(found, expected, 1e-6)


@pytest.mark.parametrize("collinear", [False, True])
def test_float32_reaches_the_same_maximum(rng, kind, passes, collinear):
    x, start = random_problem(rng, 400, 4, 2, np.float32, kind=kind)
    if collinear and kind in ("full", "tied"):
        x[:, 1] = x[:, 0] + np.float32(0.003) * x[:, 1]
    found, expected = both(x, start)
    assert found.converged
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.02)


@pytest.mark.long
def test_split_diagonal_passes_get_the_frame_of_each_trial_point(rng, tensor_cores, paths_taken):
    tensor_cores(True)
    x, start = random_problem(rng, 1500, 12, 40, np.float32, shift=30, kind="diag")
    with pytest.warns(match="did not converge"):
        found, expected = both(x, start, max_iter=8)
    assert paths_taken.count("SPLIT") >= 2
    np.testing.assert_allclose(found.history, expected.history, rtol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_run_whose_component_collapses_fails_as_on_the_host(rng, passes):
    x = np.r_[rng.normal(size=60), 3.5][:, None]
    start = mixture.Model([0.9, 0.1], [[0], [2.5]], [1, 1], "spherical")
    found, expected = both(np.stack([x, np.sin(x) + 2 * (x > 0)]), start, reg_covar=0)
    assert found.stop_reason.tolist() == expected.stop_reason.tolist() == ["failed", "converged"]


@pytest.mark.parametrize("n_launches", [0, 1, 5])
def test_ctrl_c_leaves_the_best_point_so_far(rng, monkeypatch, passes, n_launches):
    from gpustats.mixture._cuda import iteration

    x, start = random_problem(rng, 200, 2, 3)
    launch, done = iteration._accelerate, []

    def interrupting(group, layout, state, rule):
        done.extend([1] * (state.climbs is not None))
        if state.climbs is not None and len(done) == n_launches + 1:
            raise KeyboardInterrupt
        launch(group, layout, state, rule)

    monkeypatch.setattr(iteration, "_accelerate", interrupting)
    found = fit_so_far(mixture.fit, x, 3, init=start, device="cuda")
    assert found.stop_reason == "interrupted" and found.n_iter == max(n_launches, 1)
    score = mixture.logpdf(x, found.model, device="cpu").sum()
    assert found.log_likelihood == pytest.approx(score) == found.history[-1]
