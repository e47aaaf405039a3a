import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

from gpustats import ConvergenceWarning, NumericalWarning, mixture
from gpustats._core import progress
from gpustats.mixture._em import Data
from tests.accuracy import assert_close, assert_log_close
from tests.mixture.problems import assert_same_model, random_problem, two_clusters


def test_fit_follows_scikit_learn_from_the_same_start(device, dtype, rng):
    x, start = random_problem(rng, 513, 7, 3, dtype)
    oracle = GaussianMixture(
        3,
        weights_init=start.weights,
        means_init=start.means,
        precisions_init=np.linalg.inv(start.covariances),
    ).fit(x.astype(float))
    fit = mixture.fit(x, 3, init=start, device=device)
    assert (fit.n_iter, fit.converged, fit.stop_reason) == (oracle.n_iter_, True, "converged")
    expected = mixture.Model(oracle.weights_, oracle.means_, oracle.covariances_)
    assert_same_model(fit.model, expected, dtype)
    assert_log_close(fit.log_likelihood, oracle.score(x.astype(float)) * len(x), dtype)


def test_iris(device):
    x = load_iris().data
    fit = mixture.fit(x, 3, n_init=3, tol=1e-12, reg_covar=0, rng=0, device=device)
    assert fit.log_likelihood == pytest.approx(-180.185477, abs=1e-6)


def test_clusters_far_from_zero_and_a_constant_column_in_float32(device, rng):
    x = np.column_stack([two_clusters(rng) + 3000, np.full(2000, 100.1)]).astype(np.float32)
    model = mixture.fit(x, 2, rng=0, device=device).model
    halves = x.astype(float).reshape(2, 1000, 3)[np.argsort(model.means[:, 0])]
    covariances = [np.cov(half.T, ddof=0) + 1e-6 * np.eye(3) for half in halves]
    assert_same_model(
        model, mixture.Model([0.5, 0.5], halves.mean(axis=1), covariances), np.float32
    )


@pytest.mark.parametrize("scale", [1, 100])
def test_collinear_columns_in_float32(device, rng, scale):
    x = (scale * two_clusters(rng)[:, :1] * [1, 2, 3]).astype(np.float32)
    found = mixture.fit(x, 2, rng=0, device=device)
    expected = mixture.fit(x, 2, rng=0, dtype=float, device="cpu")
    assert found.converged
    assert_log_close(found.log_likelihood, expected.log_likelihood, np.float32, len(x))


@pytest.mark.parametrize("init", ["kmeans", "k-means++"])
def test_the_start_is_the_same_on_both_back_ends_and_in_pieces(device, rng, small_pieces, init):
    x = np.stack([random_problem(rng, 1100, 2, 2)[0] for _ in range(2)])
    expected = mixture.fit(x, 2, init=init, max_iter=0, rng=4, device="cpu").model
    assert_same_model(
        mixture.fit(x, 2, init=init, max_iter=0, rng=4, device=device).model, expected
    )
    small_pieces(20_000, members=500)
    assert_same_model(
        mixture.fit(x, 2, init=init, max_iter=0, rng=4, device=device).model, expected
    )


@pytest.mark.filterwarnings("ignore:The fit is degenerate")
def test_kmeans_plus_plus_draws_in_proportion_to_squared_distance():
    # The first two rows share a cluster unless they are the two centres.
    x = np.broadcast_to([[0.0], [1.0], [3.0]], (4000, 3, 1))
    means = mixture.fit(x, 2, init="k-means++", max_iter=0, rng=0, device="cpu").model.means
    assert np.isclose(means.min(axis=1), 0).mean() == pytest.approx((1 / 10 + 1 / 5) / 3, abs=0.015)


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


def test_max_iter(device, rng):
    x, start = random_problem(rng, 65, 2, 2)
    fit = mixture.fit(x, 2, init=start, tol=0, max_iter=3, device=device)
    assert (fit.n_iter, fit.converged, fit.stop_reason) == (3, False, "max_iter")
    assert_log_close(fit.log_likelihood, mixture.logpdf(x, fit.model, device="cpu").sum())
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 iterations"):
        mixture.fit(x, 2, init=start, tol=1e-12, max_iter=2, device=device)


def test_a_failed_restart_does_not_spoil_the_others(device, rng, monkeypatch):
    def first_fails(*arguments):
        result = start(*arguments)
        return result._replace(failed=result.failed | (arguments[-1] == 0))

    start, x = mixture.fitting.start, two_clusters(rng)
    expected = mixture.fit(x, 2, rng=0, device="cpu")
    monkeypatch.setattr(mixture.fitting, "start", first_fails)
    found = mixture.fit(x, 2, n_init=3, rng=0, device=device)
    assert_log_close(found.log_likelihood, expected.log_likelihood)


def test_degenerate_fits_are_said_aloud(device, dtype, rng):
    repeated = np.repeat([[0, 0], [1, 5], [4, 2]], 50, axis=0).astype(dtype)
    with pytest.warns(NumericalWarning, match=r"components \[0, 1, 2, 3, 4\] owe .* reg_covar"):
        mixture.fit(repeated, 5, rng=0, device=device)
    with pytest.warns(NumericalWarning, match="reg_covar=1e-06.*small scale"):
        mixture.fit((two_clusters(rng) * 1e-4).astype(dtype), 2, rng=0, device=device)
    start = mixture.Model([0.5, 0.5], [[0, 0], [900, 900]], [np.eye(2)] * 2)
    with pytest.warns(NumericalWarning, match=r"components \[1\] are empty"):
        mixture.fit(repeated, 2, init=start, device=device)


def test_an_interrupted_fit_hands_back_its_last_model(device, rng, monkeypatch):
    x, start = random_problem(rng, 65, 2, 2)
    expected = mixture.fit(x, 2, init=start, tol=0, max_iter=2, device=device)
    calls, iterate = iter(range(100)), Data.iterate

    def interrupt_the_third(*arguments, **options):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return iterate(*arguments, **options)

    monkeypatch.setattr(Data, "iterate", interrupt_the_third)
    with pytest.warns(ConvergenceWarning, match="interrupted"):
        fit = mixture.fit(x, 2, init=start, tol=0, device=device)
    assert (fit.n_iter, fit.stop_reason) == (2, "interrupted")
    assert_close(fit.log_likelihood, expected.log_likelihood)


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
        ({"init": "random"}, ValueError, "init is 'random'"),
        ({"init": [[0, 0]]}, TypeError, "init is of type list"),
        ({"init": mixture.Model([1], [[0, 0]], [np.eye(2)])}, ValueError, "init has 1 components"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        mixture.fit(np.eye(5, 2), **{"n_components": 2} | options)
