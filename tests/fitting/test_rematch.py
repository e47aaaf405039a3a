"""Maxima of long data that lie too close, row for row, for the race's first sample to rank."""

from functools import partial

import numpy as np
import pytest

from gpustats import NumericalWarning, hmm, mixture
from gpustats import distributions as dist
from gpustats._fitting import racing
from gpustats._fitting.racing import Schedule
from tests.fitting.data import r_data
from tests.interruption import fit_so_far

HOUSING = "ggplot2", "txhousing", ["sales", "median", "listings", "inventory"]
RIDERS = "modeldata", "Chicago", ["ridership", "Austin", "Quincy_Wells", "Belmont", "temp"]
STORMS = "dplyr", "storms", ["lat", "long", "wind", "pressure"]
MOVIES = "ggplot2movies", "movies", ["year", "length", "rating", "votes"]
# The table, the fit, and the highest maximum known. One sample alone leads 148 to 1,896 nats lower.
CASES = {
    "tied": (
        HOUSING,
        partial(mixture.fit, n_components=5, covariance_type="tied", rng=0),
        -220_354,
    ),
    "diag": (RIDERS, partial(mixture.fit, n_components=6, covariance_type="diag", rng=1), -46_621),
    "chain": (STORMS, partial(hmm.fit, n_states=6, covariance_type="full", rng=0), -274_562),
    "t": (
        MOVIES,
        partial(mixture.fit, n_components=4, component=dist.MultivariateT, rng=2),
        -998_593,
    ),
}
FAMILIES = {
    "mixture": partial(mixture.fit, n_components=2),
    "chain": partial(hmm.fit, n_states=2),
    "general": partial(mixture.fit, n_components=2, component=dist.Normal),
}


@pytest.fixture
def long_rows(rng):
    return rng.normal(size=(13_000, 1)) + 6 * rng.integers(2, size=(130, 1)).repeat(100, axis=0)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_public_tables_in_odd_units(real_device, case):
    table, fit, best = CASES[case]
    x = r_data(*table)
    x = x[~np.isnan(x).any(axis=1)]
    units = np.geomspace(1e-6, 1e4, x.shape[1])
    found = fit(x * units, device=real_device)
    assert found.converged and found.log_likelihood + len(x) * np.log(units).sum() > best - 1


@pytest.mark.parametrize(
    ("n_heats", "affordable", "max_iter", "size"),
    [(4, 1e9, 20, 400), (4, 250, 20, 250), (4, 199, 20, 0), (4, 1e9, 19, 0), (0, 1e9, 20, 0)],
)
def test_its_size_follows_the_budget(n_heats, affordable, max_iter, size):
    assert Schedule(32, n_heats).with_rematch(100, affordable, max_iter).rematch_rows == size


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("moment", ["sampling", "heats"])
def test_ctrl_c_leaves_the_leader_so_far(long_rows, monkeypatch, family, moment):
    rematch = racing.rematch

    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupted(course_of, *rest):
        if moment == "sampling":
            return rematch(interrupt, *rest)
        return rematch(course_of, *rest[:-1], vary=interrupt)

    monkeypatch.setattr(racing, "rematch", interrupted)
    found = fit_so_far(FAMILIES[family], long_rows, rng=0, device="cpu")
    assert found.stop_reason == "interrupted"
    whole = -len(long_rows) * (np.log(2 * np.pi * np.e) / 2 + np.log(2))
    assert found.log_likelihood > 1.01 * whole


@pytest.mark.parametrize("family", FAMILIES)
def test_short_and_empty_members_beside_a_long_one(long_rows, family):
    fit = partial(FAMILIES[family], rng=0, device="cpu")
    options = {"shared": False} if family == "chain" else {}
    x = np.concatenate([long_rows, long_rows[:900], np.full((50, 1), np.nan)])
    with pytest.warns(NumericalWarning):
        found = fit(x, lengths=[13_000, 900, 50], **options)
    alone = [fit(own).log_likelihood for own in (long_rows, long_rows[:900])]
    assert found.log_likelihood == pytest.approx([*alone, np.nan], abs=1e-3, nan_ok=True)
