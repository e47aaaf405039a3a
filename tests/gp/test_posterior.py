import pickle

import numpy as np
import pytest

from gpustats import NumericalWarning, gp, unpack
from gpustats.gp import _dense
from tests.accuracy import assert_close, assert_log_close
from tests.gp.problems import Oracle, random_data

LENGTHS = [9, 0, 30, 110]
COVARIANCE = gp.RBF(np.array([[1], [2], [1.5], [0.7]]), [1, 3, 1e-6, 2])
NOISE, MEAN = np.array([0.1, 0.2, 1e-7, 0.3]), np.array([0.5, -1, 0, 2])


class Ragged:
    """A posterior of members of several sizes, some with gaps, and their oracles."""

    def __init__(self, rng, dtype=np.float64, **where):
        x, y, self.x_new = random_data(rng, (), sum(LENGTHS), 37, 2, dtype)
        deviations = np.sqrt(COVARIANCE.variance).repeat(LENGTHS)
        y[3::20] = np.nan
        self.rows = x, (y * deviations).astype(dtype), rng.uniform(0, 0.1, len(y)) * deviations**2
        self.members = list(zip(*(unpack(a, LENGTHS) for a in self.rows), strict=True))
        self.options = {"noise": NOISE, "mean": MEAN, **where}
        self.posterior = self.condition(*self.rows, LENGTHS)
        self.oracles = [self.oracle(i, *rows) for i, rows in enumerate(self.members)]

    def condition(self, x, y, point_noise, lengths):
        return gp.condition(
            x, y, COVARIANCE, point_noise=point_noise, lengths=lengths, **self.options
        )

    def oracle(self, i, x, y, point_noise):
        return Oracle(x, y, COVARIANCE[i], NOISE[i], point_noise, MEAN[i])

    def assert_right(self, posterior, dtype=np.float64):
        mean, variance = posterior.predict(self.x_new)
        assert mean.dtype == variance.dtype == dtype
        for i, oracle in enumerate(self.oracles):
            expected = oracle.predict(self.x_new)
            assert_close(mean[i], expected[0], dtype)
            assert_close(posterior.predict_mean(self.x_new)[i], expected[0], dtype)
            assert_close(variance[i], expected[1], dtype, COVARIANCE.variance[i])
            assert_log_close(
                posterior.log_marginal_likelihood[i], oracle.total, dtype, LENGTHS[i] + 1
            )


def test_means_variances_and_covariances(where, dtype, rng):
    batch = Ragged(rng, dtype, **where)
    batch.assert_right(batch.posterior, dtype)
    mean, covariance = batch.posterior.predict_covariance(batch.x_new)
    assert covariance.dtype == dtype and (covariance == covariance.mT).all()
    noisy = batch.posterior.predict_covariance(batch.x_new, include_noise=True).covariance
    observed = batch.posterior.predict(batch.x_new, include_noise=True).variance
    for i, oracle in enumerate(batch.oracles):
        expected, scale = oracle.joint(batch.x_new), COVARIANCE.variance[i]
        assert_close(mean[i], expected[0], dtype)
        assert_close(covariance[i], expected[1], dtype, scale)
        assert_close(noisy[i], expected[1] + NOISE[i] * np.eye(37), dtype, scale)
        assert_close(observed[i], expected[1].diagonal() + NOISE[i], dtype, scale)


def test_leaving_one_out_matches_conditioning_on_the_rest(where, dtype, rng):
    batch = Ragged(rng, dtype, **where)
    found = [unpack(a, LENGTHS) for a in batch.posterior.leave_one_out()]
    observed = unpack(batch.posterior.leave_one_out(include_noise=True).variance, LENGTHS)
    for i, (x, y, point_noise) in enumerate(batch.members):
        for j in range(min(len(x), 16)):
            others = np.where(np.arange(len(y)) == j, np.nan, y)
            mean, variance = batch.oracle(i, x, others, point_noise).predict(x[[j]])[:, 0]
            assert_close(found[0][i][j], mean, dtype, np.nanmax(abs(y)))
            variances = variance, variance + NOISE[i] + point_noise[j]
            assert_close([found[1][i][j], observed[i][j]], variances, dtype, COVARIANCE.variance[i])


def test_appending_extends_the_factor(where, dtype, rng, monkeypatch):
    batch, cuts = Ragged(rng, dtype, **where), np.array([[0, 0, 3, 60], [8, 0, 3, 97], LENGTHS])

    def rows(first, last):
        parts = [
            [a[i:j] for a in own] for own, i, j in zip(batch.members, first, last, strict=True)
        ]
        return *map(np.concatenate, zip(*parts, strict=True)), last - first

    posterior = first = batch.condition(*rows(0 * cuts[0], cuts[0]))
    before = first.predict(batch.x_new)
    monkeypatch.setattr(_dense, "factor", None)
    monkeypatch.setattr(_dense, "_attempt", None)
    for x, y, point_noise, lengths in (rows(*cuts[:2]), rows(*cuts[1:])):
        posterior = posterior.append(x, y, point_noise=point_noise, lengths=lengths)
    batch.assert_right(posterior, dtype)
    np.testing.assert_array_equal(first.predict(batch.x_new), before)


def test_error_bars_may_come_with_only_some_of_the_points(device):
    posterior = gp.condition([0], [1], gp.RBF(), device=device)
    posterior = posterior.append([1], [0], point_noise=[0.5]).append([2], [2])
    oracle = Oracle([0, 1, 2], [1, 0, 2], gp.RBF(), point_noise=np.array([0, 0.5, 0]))
    assert_close(posterior.predict([0.5, 3]), oracle.predict([0.5, 3]))


def test_appending_a_repeated_row_without_noise_says_so(where):
    posterior = gp.condition([0, 1], [0, 1], gp.RBF([[1], [2]]), noise=[0.1, 0], **where)
    with pytest.warns(NumericalWarning, match="member 1, so jitter .* Rows 1, 2"):
        longer = posterior.append([1], [2])
    assert longer.jitter.tolist() == [0, 1e-10] and not longer.failed.any()
    assert longer.append([5], [1]).predict_mean([1, 5])[1] == pytest.approx([1.5, 1], abs=1e-4)


def test_samples_have_the_posteriors_moments(where, dtype, rng):
    x, y, x_new = random_data(rng, (2,), 9, 3, 2, dtype)
    x_new[:, 2] = x_new[:, 1] + dtype(0.3)
    posterior = gp.condition(x, y, gp.RBF(2, [1, 50]), mean=3, **where)
    draws, (mean, covariance) = (
        posterior.sample(x_new, 1500, rng=0),
        posterior.predict_covariance(x_new),
    )
    assert draws.shape == (1500, 2, 3) and draws.dtype == dtype
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean)[..., None]).reshape(
        -1, 6
    )
    assert abs(white.mean(axis=0)).max() < 0.1 and abs(np.cov(white.T) - np.eye(6)).max() < 0.12


def test_samples_depend_on_neither_the_back_end_nor_the_pieces(where, rng, small_pieces):
    batch, lengths_new = Ragged(rng, **where), [3, 1, 0, 33]
    exact = Ragged(np.random.default_rng(20), device="cpu").posterior
    expected = exact.sample(batch.x_new, 3, lengths_new=lengths_new, rng=1)
    assert_close(expected[:, :3], exact[0].sample(batch.x_new[:3], 3, rng=1))
    for _ in range(2):
        assert_close(
            batch.posterior.sample(batch.x_new, 3, lengths_new=lengths_new, rng=1), expected
        )
        small_pieces()


def test_samples_on_a_fine_grid_and_at_noiseless_points(where, dtype):
    posterior = gp.condition(*np.array([[0, 3], [1, 2]], dtype), gp.RBF(), noise=0, **where)
    draws = posterior.sample(np.linspace(0, 3, 60, dtype=dtype), 4, rng=0)
    assert abs(draws[:, [0, -1]] - [1, 2]).max() < 0.02 < draws[:, 30].std()


@pytest.mark.parametrize("gap", [slice(None), 1])
def test_outputs_and_sets_of_new_points(where, rng, gap, small_pieces):
    x, x_new = random_data(rng, (2,), 9, 0, 2)[0], random_data(rng, (4, 1), 0, 5, 2)[2]
    y = rng.normal(size=(2, 9, 3))
    y[1, 7, gap] = np.nan
    small_pieces()
    posterior = gp.condition(x[:, :6], y[:, :6], gp.RBF(), **where).append(x[:, 6:], y[:, 6:])
    names = "predict", "predict_covariance", "predict_gradient"
    found = [array for name in names for array in getattr(posterior, name)(x_new)]
    draws, held_out = posterior.sample(x_new, 200, rng=0), posterior.leave_one_out()
    for copy, member, output in [(0, 0, 0), (3, 1, 1), (2, 1, 2)]:
        one = gp.condition(x[member], y[member, :, output], gp.RBF(), device="cpu")
        expected = [array for name in names for array in getattr(one, name)(x_new[copy, 0])]
        for own, exact in zip(found, expected, strict=True):
            assert_close(own[copy, member, ..., output], exact)
        assert_close([a[member, :, output] for a in held_out], one.leave_one_out())
    errors = ((draws - found[0]) / np.sqrt(found[1]))[..., 0, :].reshape(200, -1)
    assert abs(errors.T @ errors / 200 - np.eye(24)).max() < 0.35


def test_it_indexes_pickles_and_owns_its_data(where, rng):
    batch = Ragged(rng, **where)
    for array in batch.rows:
        array[...] = 0
    batch.assert_right(pickle.loads(pickle.dumps(batch.posterior))[:])
    assert_close(batch.posterior[2].predict(batch.x_new), batch.oracles[2].predict(batch.x_new))
    totals = batch.posterior[[3, 0]].log_marginal_likelihood
    assert_log_close(totals, [batch.oracles[i].total for i in (3, 0)])


def test_a_failed_member_gives_nan_throughout(where):
    with pytest.warns(NumericalWarning, match="member 1, whose results are NaN"):
        posterior = gp.condition(
            [0, 0, 1], [1, 2, 0], gp.RBF(), noise=[1, 0], jitter=False, **where
        )
    assert posterior.failed.tolist() == [False, True]
    results = (
        *(*posterior.predict([1, 2]), *posterior.predict_covariance([1, 2])),
        *(*posterior.predict_gradient([1]), *posterior.leave_one_out()),
        *(posterior.sample([1, 2])[0], posterior.append([3], [0]).predict_mean([1])),
    )
    assert all(np.isfinite(a[0]).all() and np.isnan(a[1]).all() for a in results)


def test_new_points_in_float64_are_not_rounded(where):
    x = np.float32([1e7, 1e7 + 1])
    found = gp.condition(x, np.float32([0, 1]), gp.RBF(), **where).predict([1e7 + 0.25])
    assert_close(found, Oracle(x, [0, 1], gp.RBF()).predict([1e7 + 0.25]), np.float32)


@pytest.mark.parametrize(("batch", "n_new"), [(0, 3), (2, 0)])
def test_nothing_to_predict(where, batch, n_new):
    posterior = gp.condition(np.ones((batch, 4, 1)), np.ones((batch, 4)), gp.RBF(), **where)
    x_new = np.zeros(n_new)
    assert posterior.predict(x_new, include_noise=True).mean.shape == (batch, n_new)
    assert posterior.predict_covariance(x_new).covariance.shape == (batch, n_new, n_new)
    assert posterior.predict_gradient(x_new).mean.shape == (batch, n_new, 1)
    assert posterior.sample(x_new, 2).shape == (2, batch, n_new)
    assert len(posterior.append([], []).leave_one_out().mean) == batch


def test_data_on_the_gpu_gives_results_there(cupy, device, rng):
    x, y, x_new = random_data(rng, (2,), 9, 5, 2)
    posterior = gp.condition(cupy.asarray(x), cupy.asarray(y), gp.RBF(), device=device)[1]
    results = posterior.predict_mean(x_new[1]), posterior.append(x[0], y[0]).sample(x_new[1])
    assert all(isinstance(a, cupy.ndarray) for a in (*results, *posterior.leave_one_out()))
    assert_close(results[0].get(), Oracle(x[1], y[1], gp.RBF()).predict(x_new[1])[0])


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda p: p.predict([0, np.nan]), r"x_new\[1, 0\] is nan"),
        (lambda p: p.predict_covariance([0, np.inf]), r"x_new\[1, 0\] is inf"),
        (lambda p: p.sample([0, np.nan]), r"x_new\[1, 0\] is nan"),
        (lambda p: p.sample([0], 0), "n_samples is 0"),
        (lambda p: p.predict_mean(np.eye(2)), "x_new has shape"),
        (lambda p: p.append([np.nan], [0]), r"x\[0, 0\] is nan"),
        (lambda p: p.append(np.eye(2), [0, 1]), "to match the earlier points"),
        (lambda p: p.append([0], [[0, 1]]), "no axis of outputs"),
        (lambda p: p.append([0, 1], [0, 1], lengths=[1, 1]), r"the batch shape \(\)"),
    ],
)
def test_bad_questions(device, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(gp.condition([0, 1], [0, 1], gp.RBF(), device=device))
