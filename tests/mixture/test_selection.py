import numpy as np
import pandas as pd
import pytest
from sklearn.mixture import GaussianMixture

from gpustats import NumericalWarning, mixture
from tests.accuracy import assert_close, assert_log_close
from tests.mixture.problems import random_problem, scipy_log_joint, two_clusters


@pytest.mark.parametrize("n_dims", [2, 13])
def test_the_criteria(device, dtype, rng, kind, n_dims):
    x, weights = random_problem(rng, 200, n_dims, 3, dtype)[0], rng.integers(3, size=200)
    repeated = x.repeat(weights, axis=0).astype(float)
    oracle = GaussianMixture(3, covariance_type=kind, reg_covar=0.1, random_state=0).fit(repeated)
    model = mixture.Model(oracle.weights_, oracle.means_, oracle.covariances_, kind)
    bic = oracle.bic(repeated)
    icl = bic - 2 * np.log(oracle.predict_proba(repeated).max(axis=1)).sum()
    for function, expected in (
        (mixture.bic, bic),
        (mixture.aic, oracle.aic(repeated)),
        (mixture.icl, icl),
    ):
        assert_log_close(function(x, model, sample_weight=weights, device=device), expected, dtype)


def test_select_finds_the_size_and_the_type(device, rng):
    x = rng.standard_normal((240, 2)) @ [[1, 0.9], [0, 0.5]] + np.repeat(
        [[0, 0], [7, 0], [0, 7]], 80, axis=0
    )
    selection = mixture.select(x, range(2, 5), tol=1e-2, rng=0, device=device)
    best, table = selection.best, pd.DataFrame(selection.table)
    assert (best.model.n_components, best.model.covariance_type) == (3, "tied")
    assert table["rank"].tolist() == list(range(1, 13)) and table.bic.is_monotonic_increasing
    assert table.loc[0, ["n_components", "covariance_type", "n_parameters"]].tolist() == [
        3,
        "tied",
        11,
    ]
    log_joint = scipy_log_joint(x, best.model)
    total, penalty = np.logaddexp.reduce(log_joint, axis=1).sum(), 11 * np.log(240)
    expected = [
        total,
        penalty - 2 * total,
        22 - 2 * total,
        penalty - 2 * log_joint.max(axis=1).sum(),
    ]
    assert_log_close(table.loc[0, ["log_likelihood", "bic", "aic", "icl"]].astype(float), expected)
    alone = mixture.fit(x, 3, covariance_type="tied", tol=1e-2, rng=0, device="cpu")
    assert_close(best.model.means, alone.model.means)


def test_icl_counts_clusters_where_bic_counts_gaussians(rng):
    x = rng.standard_normal(4000) + np.tile([0, 2.6], 2000)
    for criterion, expected in (("bic", 2), ("icl", 1)):
        selection = mixture.select(
            x, [1, 2], covariance_type="tied", criterion=criterion, rng=0, device="cpu"
        )
        assert selection.best.model.n_components == expected


def test_each_member_of_a_batch_has_its_own_winner(device, rng):
    x = np.r_[rng.standard_normal((90, 2)), two_clusters(rng)[::20]]
    selection = mixture.select(
        x, [1, 2], covariance_type="full", lengths=[90, 100], rng=0, device=device
    )
    assert [member.best.model.n_components for member in selection] == [1, 2]
    table = pd.DataFrame(selection.table)
    assert table[["member", "rank", "n_components"]].values.tolist() == [
        [0, 1, 1],
        [0, 2, 2],
        [1, 1, 2],
        [1, 2, 1],
    ]
    assert selection.winners["n_components"].tolist() == [1, 2]
    assert (selection.best.model.weights > 0).sum(axis=1).tolist() == [1, 2]


def test_degenerate_fits_never_win(device):
    x = np.repeat([[0, 0], [1, 5], [4, 2]], 50, axis=0)
    selection = mixture.select(x, [1, 2, 3, 5], rng=0, device=device)
    table = pd.DataFrame(selection.table)
    assert table.degenerate[table.bic.idxmin()] and table.degenerate.is_monotonic_increasing
    assert not selection.best.degenerate
    with pytest.warns(NumericalWarning, match="Every candidate is degenerate"):
        mixture.select(x, [3, 5], covariance_type="diag", rng=0, device=device)


def test_a_candidate_that_fails_comes_last(device):
    x = np.repeat([0.0, 1.0], 20)
    table = mixture.select(
        x, [2, 1], covariance_type="full", init="kmeans", reg_covar=0, rng=0, device=device
    ).table
    assert table["stop_reason"].tolist() == ["converged", "failed"] and np.isnan(table["bic"][1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": []}, "n_components is empty"),
        ({"n_components": [1, 9]}, "at least 9"),
        ({"criterion": "cv"}, "criterion is 'cv'"),
        ({"covariance_type": ["full", "round"]}, "covariance_type is 'round'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        mixture.select(np.arange(5.0), **{"n_components": 1} | options)
