import numpy as np
import pytest

from gpustats import NumericalWarning, mixture
from tests.accuracy import assert_close
from tests.mixture.problems import assert_same_model, two_clusters

REPEATED = np.repeat([[0, 0], [1, 5], [4, 2]], 50, axis=0)


def test_more_components_than_distinct_rows(device, dtype, kind):
    said = r"components \[.*\] coincide; components \[0, 1, 2, 3, 4\] have collapsed"
    with pytest.warns(NumericalWarning, match=said) as caught:
        fit = mixture.fit(
            REPEATED.astype(dtype), 5, covariance_type=kind, init="kmeans", rng=0, device=device
        )
    assert len(caught) == 1 and caught[0].filename == __file__
    assert fit.degenerate and fit.collapsed.all() and fit.coincident.sum() >= 3


def test_no_start_of_a_race_hides_that_there_are_too_few_distinct_rows(kind):
    with pytest.warns(NumericalWarning, match="degenerate"):
        assert mixture.fit(REPEATED, 5, covariance_type=kind, rng=0, device="cpu").degenerate


def test_an_empty_component(device, rng):
    start = mixture.Model([0.5, 0.5], [[0, 0], [900, 900]], [np.eye(2)] * 2)
    with pytest.warns(NumericalWarning, match=r"components \[1\] are empty\. "):
        assert mixture.fit(REPEATED, 2, init=start, device=device).empty.tolist() == [False, True]


def test_twins_coincide_and_concentric_components_do_not(rng):
    x = rng.standard_normal((2, 500, 1)) * np.repeat([1, 9], 250)[:, None]
    start = mixture.Model([0.3, 0.3, 0.4], np.zeros(3), [[1, 9, 80], [1, 80, 1]], "spherical")
    with pytest.warns(NumericalWarning, match=r"for member 1\. Its components \[0, 2\] coincide"):
        fit = mixture.fit(np.hstack([x, -x]), 3, init=start, tol=0, max_iter=1, device="cpu")
    assert fit.coincident.tolist() == [[False] * 3, [True, False, True]]


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_a_component_that_collapses_in_one_direction(rng, kind):
    x = np.column_stack([two_clusters(rng), np.ones(2000)])
    x[:1000, 1] = 0 if kind == "diag" else x[:1000, 0]
    with pytest.warns(NumericalWarning, match=r"components \[0\] have collapsed"):
        mixture.fit(x, 2, covariance_type=kind, labels_init=np.arange(2000) // 1000, device="cpu")


def test_a_floor_that_is_passed_has_units_unless_it_is_relative(device, dtype, rng, kind):
    x, options = two_clusters(rng)[::5], {"covariance_type": kind, "rng": 0, "device": device}
    options |= {"init": "kmeans", "tol": 1e-3}
    with pytest.warns(NumericalWarning, match="reg_covar=1e-06.*narrower than it"):
        mixture.fit((x * 1e-4).astype(dtype), 2, reg_covar=1e-6, **options)
    small, large = (
        mixture.fit(rows.astype(dtype), 2, reg_relative=True, reg_covar=1e-3, **options).model
        for rows in (x / 8192, x)
    )
    rescaled = mixture.Model(small.weights, small.means * 8192, small.covariances * 8192**2, kind)
    assert_same_model(rescaled, large, dtype)


def test_the_relative_floor_is_a_fraction_of_each_weighted_variance(device, rng):
    x, weights = 1e6 + rng.standard_normal((2, 3000, 3)) * [1, 100, 0], rng.random(3000)
    model = mixture.Model([1], [[1e6] * 3], [[1, 1, 1]], "diag")
    found = mixture.em_step(
        x, model, reg_covar=0.5, reg_relative=True, sample_weight=weights, device=device
    )
    variances = np.array([np.cov(rows.T, aweights=weights, ddof=0).diagonal() for rows in x])
    assert_close(found.model.covariances[:, 0], 1.5 * variances + [0, 0, 0.5], scale=[1, 1e4, 1])


def test_one_column_on_a_small_scale(rng):
    with pytest.warns(
        NumericalWarning, match=r"dominates the fit\. Its columns \[1\] vary by less"
    ):
        mixture.fit(two_clusters(rng) * [1, 1e-4], 2, reg_covar=1e-6, rng=0, device="cpu")
