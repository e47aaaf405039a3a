import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

from gpustats import ConvergenceWarning, NumericalWarning, mixture, pack
from gpustats._runtime import progress
from gpustats.mixture import _em
from gpustats.mixture._backend import BACKENDS
from gpustats.mixture._starts import Starter
from tests.accuracy import assert_close, assert_log_close
from tests.interruption import fit_so_far
from tests.mixture.problems import assert_same_model, of_type, random_problem, two_clusters


@pytest.mark.parametrize(("n_dims", "n_components"), [(7, 3), (2, 33)])
def test_fit_follows_scikit_learn_from_the_same_start(
    device, dtype, rng, kind, n_dims, n_components
):
    x, start = random_problem(rng, 513, n_dims, n_components, dtype, kind=kind)
    diagonal = kind in ("diag", "spherical")
    oracle = GaussianMixture(
        n_components,
        covariance_type=kind,
        tol=3e-3,
        weights_init=start.weights,
        means_init=start.means,
        precisions_init=1 / start.covariances if diagonal else np.linalg.inv(start.covariances),
    ).fit(x.astype(float))
    fit = mixture.fit(x, n_components, init=start, tol=3e-3, reg_covar=1e-6, device=device)
    assert (fit.n_iter, fit.converged, fit.stop_reason) == (oracle.n_iter_, True, "converged")
    expected = mixture.Model(oracle.weights_, oracle.means_, oracle.covariances_, kind)
    assert_same_model(fit.model, expected, dtype)
    history = [*oracle.lower_bounds_, oracle.score(x.astype(float))]
    assert_log_close(fit.history / len(x), history, dtype)
    assert fit.history[-1] == fit.log_likelihood


@pytest.mark.parametrize(
    ("kind", "expected"), [("full", -180.185477), ("tied", -256.354043), ("spherical", -384.314095)]
)
def test_iris(device, kind, expected):
    options = {"n_init": 3, "tol": 1e-12, "reg_covar": 0, "rng": 0, "device": device}
    fit = mixture.fit(load_iris().data, 3, covariance_type=kind, **options)
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-6)


def test_clusters_far_from_zero_and_a_constant_column_in_float32(device, rng, kind):
    x = np.column_stack([two_clusters(rng) + 3000, np.full(2000, 100.1)]).astype(np.float32)
    model = mixture.fit(x, 2, covariance_type=kind, rng=0, device=device).model
    halves = x.astype(float).reshape(2, 1000, 3)[np.argsort(model.means[:, 0])]
    covariances = np.array(
        [np.cov(half.T, ddof=0) + np.diag([0, 0, 1e-12 * 100.1**2]) for half in halves]
    )
    assert_same_model(
        model, of_type(kind, [0.5, 0.5], halves.mean(axis=1), covariances), np.float32
    )


@pytest.mark.parametrize("scale", [1, 100])
def test_collinear_columns_in_float32(device, rng, scale):
    x = (scale * two_clusters(rng)[:, :1] * [1, 2, 3]).astype(np.float32)
    found = mixture.fit(x, 2, rng=0, device=device)
    expected = mixture.fit(x, 2, rng=0, dtype=float, device="cpu")
    assert found.converged
    assert_log_close(found.log_likelihood, expected.log_likelihood, np.float32, len(x))


@pytest.mark.parametrize("n_dims", [2, 13])
def test_a_ragged_batch_equals_its_members_alone(device, rng, small_pieces, n_dims):
    x, start = random_problem(rng, 1500, n_dims, 2)
    members = np.split(x, [100, 1300, 1390])
    members[2][5, 0] = np.nan
    options = {"init": start, "tol": 1e-2}
    alone = [mixture.fit(rows, 2, device="cpu", **options) for rows in members]
    rows, lengths = pack(members)
    for _ in range(2):
        batch = mixture.fit(rows, 2, lengths=lengths, device=device, **options)
        for found, expected in zip(batch, alone, strict=True):
            assert_same_model(found.model, expected.model)
            assert_log_close(found.history[: found.n_iter + 1], expected.history)
            assert np.isnan(found.history[found.n_iter + 1 :]).all()
        small_pieces(50_000)
    with pytest.warns(NumericalWarning, match="member 1"):
        batch = mixture.fit(rows, 2, lengths=[1499, 1], device=device, **options)
    assert batch.model.failed.tolist() == [False, True]


@pytest.mark.parametrize("start", [{"init": "random"}, {"n_init": 2}])
def test_the_histories_of_pieces_are_joined_on_the_card(cupy, device, rng, small_pieces, start):
    x = cupy.asarray(random_problem(rng, 300, 2, 2)[0].reshape(5, 60, 2))
    expected = mixture.fit(x, 2, rng=0, device=device, **start)
    small_pieces(members=2)
    found = mixture.fit(x, 2, rng=0, device=device, **start)
    assert len(set(expected.n_iter.get().tolist())) > 1
    np.testing.assert_allclose(found.history.get(), expected.history.get(), rtol=1e-9)


@pytest.mark.parametrize("n_dims", [2, 13])
def test_a_long_history(device, rng, monkeypatch, n_dims):
    x, start = random_problem(rng, 100, n_dims, 2)
    expected = mixture.fit(x, 2, init=start, tol=0, max_iter=6, device="cpu").history
    monkeypatch.setattr(_em, "_FIRST_HISTORY", 2)
    assert_log_close(
        mixture.fit(x, 2, init=start, tol=0, max_iter=6, device=device).history, expected
    )
    assert mixture.fit(x, 2, init=start, max_iter=10**15, device=device).converged


@pytest.mark.parametrize("n_dims", [2, 13])
def test_each_member_stops_on_its_own(device, rng, n_dims):
    x, start = random_problem(rng, 200, n_dims, 2)
    x = np.stack([x, start.means[rng.integers(2, size=200)] + 0.01 * (x - x.mean(axis=0))])
    batch = mixture.fit(x, 2, init=start, tol=1e-4, device=device)
    assert batch.n_iter[0] != batch.n_iter[1]
    for i in range(2):
        alone = mixture.fit(x[i], 2, init=start, tol=1e-4, device="cpu")
        assert batch[i].n_iter == alone.n_iter
        assert_same_model(batch[i].model, alone.model)
        assert_log_close(batch[i].log_likelihood, alone.log_likelihood)


@pytest.mark.parametrize("batch", [(), (0,), (2, 1)])
@pytest.mark.parametrize("n_init", [1, 2])
def test_data_on_the_gpu_gives_results_there(cupy, device, rng, batch, n_init):
    x = rng.standard_normal((*batch, 60, 2)) + 8 * (np.arange(60) % 2)[:, None]
    expected = mixture.fit(x, 2, n_init=n_init, rng=0, device="cpu")
    found = mixture.fit(cupy.asarray(x), 2, n_init=n_init, rng=0, device=device)
    for name in ("log_likelihood", "n_iter", "converged", "history"):
        assert getattr(found, name).dtype == getattr(expected, name).dtype
        np.testing.assert_allclose(getattr(found, name).get(), getattr(expected, name), rtol=1e-9)


def test_max_iter(device, rng):
    x, start = random_problem(rng, 65, 2, 2)
    fit = mixture.fit(x, 2, init=start, tol=0, max_iter=3, device=device)
    assert (fit.n_iter, fit.converged, fit.stop_reason) == (3, False, "max_iter")
    assert_log_close(fit.log_likelihood, mixture.logpdf(x, fit.model, device="cpu").sum())
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 iterations"):
        mixture.fit(x, 2, init=start, tol=1e-12, max_iter=2, device=device)


def test_the_best_of_the_restarts_that_do_not_fail(device, rng, monkeypatch):
    def best_fails(starter, name):
        runs = named(starter, name)
        runs.fail(np.arange(20) == each.argmax())
        return runs

    x, named = rng.random((60, 2)), Starter.named
    options = {"init": "random_from_data", "tol": 0, "max_iter": 2, "rng": 0}
    each = mixture.fit([x] * 20, 2, device="cpu", **options).log_likelihood
    assert_log_close(
        mixture.fit(x, 2, n_init=20, device=device, **options).log_likelihood, each.max()
    )
    monkeypatch.setattr(Starter, "named", best_fails)
    found = mixture.fit(x, 2, n_init=20, device=device, **options)
    assert_log_close(found.log_likelihood, np.sort(each)[-2])


def test_a_collapsed_restart_does_not_win(rng):
    x = np.r_[rng.standard_normal(30), 5 + rng.standard_normal(30), 14]
    options = {"init": "random_from_data", "rng": 1, "device": "cpu", "tol": 0, "max_iter": 8}
    with pytest.warns(NumericalWarning, match="degenerate for member"):
        each = mixture.fit(np.tile(x[:, None], (30, 1, 1)), 2, **options)
    assert each.collapsed[each.log_likelihood.argmax()].any()
    best = mixture.fit(x, 2, n_init=30, **options)
    assert_log_close(best.log_likelihood, each.log_likelihood[~each.collapsed.any(axis=1)].max())


@pytest.fixture
def interrupt(device, monkeypatch):
    """Call it to have Ctrl-C arrive just after that many single passes."""
    backend = BACKENDS.cuda if device == "cuda" else BACKENDS.reference

    def after(passes):
        made, advance = iter(range(1, 1000)), backend.advance

        def one_pass(*arguments):
            advance(*arguments[:-1], 1)
            if next(made) == passes:
                raise KeyboardInterrupt

        monkeypatch.setattr(backend, "advance", one_pass)

    return after


def test_an_interrupted_fit_hands_back_its_last_model(device, rng, interrupt):
    x, start = random_problem(rng, 65, 2, 2)
    expected = mixture.fit(x, 2, init=start, tol=0, reg_covar=0, max_iter=2, device=device)
    interrupt(2)
    fit = fit_so_far(mixture.fit, x, 2, init=start, tol=0, reg_covar=0, device=device)
    assert (fit.n_iter, fit.stop_reason) == (2, "interrupted")
    assert_close(fit.history, expected.history)
    assert_same_model(fit.model, expected.model)


def test_ctrl_c_after_the_last_launch_does_not_hand_back_an_earlier_model(cupy, rng, monkeypatch):
    x, start = random_problem(rng, 65, 2, 2)
    expected = mixture.fit(x, 2, init=start, tol=0, reg_covar=0, max_iter=3, device="cpu")
    advance, passes = BACKENDS.cuda.advance, [1, 3]

    def in_two_launches(*arguments):
        advance(*arguments[:-1], passes.pop(0))
        if not passes:
            raise KeyboardInterrupt

    monkeypatch.setattr(BACKENDS.cuda, "advance", in_two_launches)
    fit = fit_so_far(mixture.fit, x, 2, init=start, tol=0, reg_covar=0, max_iter=3, device="cuda")
    assert not passes
    assert_same_model(fit.model, expected.model)


def test_an_interruption_keeps_the_pieces_that_are_done(device, rng, interrupt, small_pieces):
    x, start = random_problem(rng, 65, 2, 2)
    small_pieces(members=1)
    interrupt(5)
    fit = fit_so_far(
        mixture.fit, [x] * 3, 2, init=start, tol=0, reg_covar=0, max_iter=3, device=device
    )
    assert fit.stop_reason.tolist() == ["max_iter", "interrupted", "interrupted"]
    assert fit.n_iter.tolist() == [3, 1, 0] and fit.model.failed.tolist() == [False, False, True]


def test_an_interrupted_selection_keeps_its_candidates(device, rng, interrupt):
    interrupt(4)
    found = fit_so_far(
        mixture.select, rng.random(50), [1, 2], init="random", tol=0, max_iter=0, device=device
    )
    assert found.best.model.n_components == len(found.fits) == 1


def test_progress_shows_only_after_the_delay(rng, capsys, monkeypatch):
    x = two_clusters(rng)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 1000)
    mixture.fit(x, 2, device="cpu")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    mixture.fit(x, 2, device="cpu", progress=False)
    assert not capsys.readouterr().err
    mixture.fit(x, 2, device="cpu")
    assert "mixture.fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_components": 0}, ValueError, "n_components is 0"),
        ({"n_components": 2.5}, TypeError, "n_components is 2.5"),
        ({"n_components": 6}, ValueError, "x has 5 rows; at least 6"),
        ({"tol": np.nan}, ValueError, "tol is nan"),
        ({"reg_covar": -1}, ValueError, "reg_covar is -1"),
        ({"init": "best"}, ValueError, "init is 'best'"),
        ({"covariance_type": "round"}, ValueError, "covariance_type is 'round'"),
        ({"means_init": np.eye(3, 2)}, ValueError, "means_init has shape"),
        ({"means_init": np.eye(2), "n_init": 2}, ValueError, "every start from means_init"),
        ({"means_init": np.eye(2), "init": "random"}, ValueError, "init and means_init each"),
        ({"labels_init": [0, 1, 2, 0, 1]}, ValueError, r"labels_init\[2\] is 2"),
        ({"labels_init": [0, 1, 0.5, 0, 1]}, ValueError, r"labels_init\[2\] is 0.5"),
        ({"labels_init": [0, 1]}, ValueError, "labels_init has shape"),
        ({"labels_init": [-1] * 5}, ValueError, "-1 for every row"),
        ({"sample_weight": [1, 1]}, ValueError, "sample_weight has shape"),
        ({"lengths": [2, 2]}, ValueError, "lengths sums to 4"),
        ({"init": [[0, 0]]}, TypeError, "init is of type list"),
        ({"init": mixture.Model([1], [[0, 0]], [np.eye(2)])}, ValueError, "init has 1 components"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        mixture.fit(np.eye(5, 2), **{"n_components": 2} | options)
