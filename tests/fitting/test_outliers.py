"""Gross outliers that a race's sample lacks, and that decide which maximum is highest."""

import dask.array as da
import numpy as np
import pytest

from gpustats import distributions as dist
from gpustats import mixture
from gpustats._latent import search
from gpustats._latent.sample import Sample
from tests.fitting.data import r_data
from tests.interruption import fit_so_far

pytestmark = pytest.mark.filterwarnings("ignore:The m.* is degenerate")


@pytest.fixture
def second_samples(monkeypatch):
    """Each sample that was given the worst rows, and the members that they were for."""
    found, with_worst = [], Sample.with_worst

    def noted(sample, worst, members, weight):
        found.append((with_worst(sample, worst, members, weight), members.tolist()))
        return found[-1][0]

    monkeypatch.setattr(Sample, "with_worst", noted)
    return found


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(search, "_SAMPLE_ROWS", 300)


def two_clusters(rng, n_rows=3000, n_outliers=0):
    x = rng.normal(size=(n_rows, 2)) + 6 * rng.integers(2, size=(n_rows, 1))
    x[rng.choice(n_rows, n_outliers, replace=False)] = 300 * rng.normal(size=(n_outliers, 2))
    return x


@pytest.mark.long
@pytest.mark.parametrize("form", ["as it is", "odd units"])
def test_diamonds_with_mistyped_sizes(real_device, form):
    """The best of many starts. A race on an even sample alone ends 46,000 nats lower."""
    x = r_data("ggplot2", "diamonds", ["carat", "depth", "table", "price", "x", "y", "z"])
    unit = 1e-7 if form == "odd units" else 1
    fit = mixture.fit(unit * x, 3, covariance_type="EVV", rng=0, device=real_device)
    assert fit.converged
    assert fit.log_likelihood + x.size * np.log(unit) > -401_123


@pytest.mark.usefixtures("small_samples")
@pytest.mark.parametrize("form", ["whole", "chunks", "weights", "gaps"])
def test_the_second_sample_has_the_outliers_at_their_weight(device, rng, second_samples, form):
    x, weights = two_clusters(rng, n_outliers=12), np.ones(3000)
    if form == "weights":
        weights = 1e-5 * rng.integers(3, size=3000)
    elif form == "gaps":
        x[(rng.random(3000) < 0.1) & (abs(x).max(axis=1) < 20), 1] = np.nan
    given = da.from_array(x, (1000, 2)) if form == "chunks" else x
    options = {"sample_weight": weights, "max_iter": 20, "n_init": 2, "rng": 0, "device": device}
    mixture.fit(given, 2, covariance_type="EEI", **options)
    sample = second_samples[0][0]
    found = np.average(np.nansum(sample.values[:, 0] ** 2, axis=0), weights=sample.weights[0])
    assert found == pytest.approx(np.average(np.nansum(x**2, axis=1), weights=weights), rel=0.2)


@pytest.mark.usefixtures("small_samples")
def test_the_worst_rows_may_be_all_that_have_weight(rng, second_samples):
    x, weights = two_clusters(rng), np.zeros(3000)
    x[:12], weights[:400] = 300 * rng.normal(size=(12, 2)), 1e-3
    weights[400:440] = 1
    options = {"covariance_type": "EEI", "rng": 0, "device": "cpu"}
    found = mixture.fit(x, 2, sample_weight=weights, **options)
    assert second_samples[0][0].weights.sum() == pytest.approx(300, rel=0.05)
    alone = mixture.fit(x[:440], 2, sample_weight=weights[:440], **options)
    assert found.log_likelihood == pytest.approx(alone.log_likelihood)


@pytest.mark.usefixtures("small_samples")
def test_only_long_members_with_outliers_race_again(rng, second_samples):
    sets = [two_clusters(rng, *sizes) for sizes in [(3000, 0), (200, 12), (2000, 12)]]
    options = {"lengths": [len(x) for x in sets], "covariance_type": "EEI", "device": "cpu"}
    fits = mixture.fit(np.concatenate(sets), 2, rng=0, **options)
    assert {tuple(members) for _, members in second_samples} == {(2,)}
    assert fits.converged.all()
    assert np.sort(fits.model.means[0, :, 0]) == pytest.approx([0, 6], abs=0.15)


@pytest.mark.usefixtures("small_samples")
def test_repeated_counts_keep_their_share_beside_their_predictors(rng, second_samples):
    """The last of the worst rows has copies that are not among them."""
    z = rng.integers(2, size=(30_000, 1)).astype(float)
    counts = rng.poisson(np.exp(z + 1.5 * rng.integers(2, size=z.shape))).astype(float)
    counts[1:7], z[1:7] = 150 + 40 * np.arange(6)[:, None], 1  # The first sample lacks them.
    mixture.fit(counts, 2, component=dist.Poisson, predictors=z, rng=0, device="cpu")
    sample, rows = second_samples[0][0], np.c_[counts, z]
    values, weights = sample.values[:, 0].T, sample.weights[0] / sample.weights[0].sum()
    assert weights[values[:, 0] >= 150].sum() == pytest.approx(6 / len(z))
    assert (values[values[:, 0] >= 150, 1] == 1).all()
    assert weights @ values == pytest.approx(rows.mean(axis=0), rel=0.15)


@pytest.mark.usefixtures("small_samples")
def test_ctrl_c_in_the_second_race_leaves_the_first_ones_fit(rng, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Sample, "with_worst", interrupt)
    x = two_clusters(rng, n_outliers=12)
    found = fit_so_far(mixture.fit, x, 2, covariance_type="EEI", rng=0, device="cpu")
    assert found.stop_reason == "interrupted"
    assert found.log_likelihood == pytest.approx(mixture.logpdf(x, found.model).sum())
