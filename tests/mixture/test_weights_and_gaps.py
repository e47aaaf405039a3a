import numpy as np
import pytest
from scipy.special import softmax

from gpustats import NumericalWarning, mixture
from tests.accuracy import assert_close, assert_log_close
from tests.mixture.problems import (
    assert_same_model,
    completed,
    full_covariances,
    random_problem,
    scipy_em_step,
    scipy_log_joint,
    with_gaps,
)


@pytest.mark.parametrize(("n_dims", "n_components"), [(2, 2), (13, 2), (2, 33)])
def test_integer_weights_repeat_rows_and_zeros_drop_them(
    device, dtype, rng, kind, n_dims, n_components
):
    x, start = random_problem(rng, 400, n_dims, n_components, dtype, kind=kind)
    weights = rng.integers(4, size=400)
    x[np.argmin(weights)] = 1e30
    options = {"init": start, "tol": 2e-2}
    found = mixture.fit(x, n_components, sample_weight=weights, device=device, **options)
    expected = mixture.fit(x.repeat(weights, axis=0), n_components, device="cpu", **options)
    assert_same_model(found.model, expected.model, dtype)
    assert_log_close(found.history, expected.history, dtype)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_the_weights_unit_changes_only_the_likelihood(device, rng, unit):
    x, weights = random_problem(rng, 200, 2, 2, np.float32)[0], rng.random(200)
    plain, scaled = (
        mixture.fit(x, 2, sample_weight=w, init="kmeans", rng=0, device=device)
        for w in (weights, unit * weights)
    )
    assert_same_model(scaled.model, plain.model, np.float32)
    assert_log_close(scaled.log_likelihood / unit, plain.log_likelihood, np.float32)


def test_a_bootstrap_is_a_batch_of_weights(device, rng):
    x, model = random_problem(rng, 100, 2, 2)
    weights = rng.poisson(size=(3, 100))
    found, totals = mixture.em_step(x, model, sample_weight=weights, device=device)
    for i in range(3):
        expected, total = scipy_em_step(x, model, weights=weights[i])
        assert_same_model(found[i], expected)
        assert_log_close(totals[i], total)


@pytest.mark.parametrize("value", [-1.0, np.nan, np.inf])
def test_bad_weights_are_named(device, rng, value):
    weights = np.ones(70)
    weights[69] = value
    with pytest.raises(ValueError, match=rf"sample_weight\[69\] is {value}"):
        mixture.fit(rng.random(70), 2, sample_weight=weights, device=device)


def test_too_few_rows_with_weight(device, rng):
    with pytest.raises(
        ValueError, match="x has 1 rows whose sample weight is not zero; at least 2"
    ):
        mixture.fit(rng.random(4), 2, sample_weight=[0, 3, 0, 0], device=device)


@pytest.mark.parametrize(("n_dims", "n_components"), [(1, 2), (3, 3), (11, 2)])
def test_a_step_with_gaps_matches_the_textbook(device, dtype, rng, kind, n_dims, n_components):
    x, model = random_problem(rng, 140, n_dims, n_components, dtype, 3000, kind)
    x = with_gaps(rng, x)
    for weights in (None, rng.random(140)):
        found, total = mixture.em_step(x, model, sample_weight=weights, device=device)
        expected, expected_total = scipy_em_step(x, model, weights=weights)
        assert_same_model(found, expected)
        assert_log_close(total, expected_total)


@pytest.mark.parametrize(
    ("n_dims", "most"),
    [(n, n) for n in (8, 16, 17, 32, 33, 48, 64, 65)] + [(n, 16) for n in (17, 32, 33, 48, 64)],
)
def test_rows_may_lack_any_number_of_entries(device, rng, n_dims, most):
    """Some runs of 32 rows have no gaps, some a few, and one every number up to `most`."""
    x, model = random_problem(rng, 300, n_dims, 5, np.float64, 3000)
    for count in range(most + 1):
        x[64 + count, rng.permutation(n_dims)[:count]] = np.nan
    x[200:][rng.random((100, n_dims)) < 0.05] = np.nan
    found, total = mixture.em_step(x, model, device=device)
    expected, expected_total = scipy_em_step(x, model)
    assert_same_model(found, expected)
    assert_log_close(total, expected_total)


@pytest.mark.parametrize("n_dims", [6, 67])
def test_columns_that_nearly_repeat_each_other_may_both_be_missing(device, rng, n_dims):
    """What is left is well conditioned, so it has all its digits."""
    root = np.tril(rng.normal(size=(n_dims, n_dims))) * 6 / n_dims + 3 * np.eye(n_dims)
    root[3] = root[1] + 1e-6 * np.eye(n_dims)[3]
    model = mixture.Model([1], np.zeros((1, n_dims)), [root @ root.T])
    x = rng.normal(size=(50, n_dims)) @ root.T
    x[:, [1, 3]], x[::2, 4] = np.nan, np.nan
    assert_log_close(mixture.logpdf(x, model, device=device), scipy_log_joint(x, model)[:, 0])


def test_em_reaches_the_closed_form_for_a_monotone_gap(device, rng):
    """With y missing for large x, the estimate is the regression on the complete rows."""
    x, y = rng.multivariate_normal([1, 2], [[1, 0.8], [0.8, 1]], 150).T
    seen = x < 1.8
    slope, intercept = np.polyfit(x[seen], y[seen], 1)
    residual = np.var(y[seen] - slope * x[seen])
    rows = np.column_stack([x, np.where(seen, y, np.nan)])
    fit = mixture.fit(rows, 1, tol=0, max_iter=100, reg_covar=0, rng=0, device=device)
    covariance = x.var() * np.outer([1, slope], [1, slope]) + np.diag([0, residual])
    assert_same_model(
        fit.model, mixture.Model([1], [[x.mean(), intercept + slope * x.mean()]], [covariance])
    )
    assert (np.diff(fit.history) > -1e-9).all()


def test_a_column_with_no_values(device, rng):
    x = rng.random((3, 20, 2))
    x[2, :, 1] = np.nan
    with pytest.warns(NumericalWarning, match="member 2"):
        assert mixture.fit(x, 1, device=device).model.failed.tolist() == [False, False, True]
    with pytest.raises(ValueError, match="Column 1 of x is NaN throughout"):
        mixture.fit(x[2], 2, device=device)


def test_a_negative_weight_is_refused_even_unchecked(device):
    with pytest.raises(ValueError, match=r"sample_weight\[1\] is -1"):
        mixture.fit([0.0, 1, 2], 1, sample_weight=[1, -1, 1], check=False, device=device)


def test_infinity_beside_a_gap_is_still_an_error(device, rng):
    x, model = random_problem(rng, 70, 2, 2)
    x[3], x[50, 0] = np.nan, np.inf
    for function in (mixture.em_step, mixture.logpdf, mixture.impute, mixture.bic):
        with pytest.raises(ValueError, match=r"x\[50, 0\] is inf"):
            function(x, model, device=device)


@pytest.mark.parametrize("n_dims", [5, 70])
def test_impute(device, dtype, rng, kind, n_dims):
    x, model = random_problem(rng, 140, n_dims, 3, dtype, 30, kind)
    x = np.stack([with_gaps(rng, x), x])
    found = mixture.impute(x, model, device=device)
    each = [
        completed(x[0], *pair)[0] for pair in zip(model.means, full_covariances(model), strict=True)
    ]
    assert_close(
        found[0],
        np.einsum("nk,knd->nd", softmax(scipy_log_joint(x[0], model), axis=1), each),
        dtype,
    )
    assert found.dtype == dtype and (found == x)[~np.isnan(x)].all()


def test_condition_divides_the_joint_density_by_the_marginal(rng, kind):
    x, model = random_problem(rng, 20, 5, 3, kind=kind)
    x[:5, 3], x[3:8, 0] = np.nan, np.nan
    for rows in (x, x[8:]):
        given = mixture.condition(rows[:, [3, 0]], model, columns=[-2, 0])
        assert (given.batch_shape, given.n_dims, given.covariance_type) == ((len(rows),), 3, kind)
        found = mixture.logpdf(rows[:, None, [1, 2, 4]], given, device="cpu")[:, 0]
        joint, marginal = (
            np.logaddexp.reduce(scipy_log_joint(own, model), axis=1)
            for own in (rows, np.where([1, 0, 0, 1, 0], rows, np.nan))
        )
        assert_log_close(found, joint - marginal)


@pytest.mark.parametrize(
    ("values", "columns", "message"),
    [
        ([0, 0], [0, 0], "must be distinct"),
        ([0, 0, 0], [0, 1, 2], "leave one out"),
        ([0], [3], r"columns\[0\] is 3"),
        ([0], [0.5], "column numbers"),
        ([0, 0], [0], "values has shape"),
        ([np.inf], [0], r"values\[0\] is inf"),
    ],
)
def test_bad_conditions(rng, values, columns, message):
    with pytest.raises(ValueError, match=message):
        mixture.condition(values, random_problem(rng, 1, 3, 2)[1], columns)
