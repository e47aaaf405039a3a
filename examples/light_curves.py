"""Fits a Gaussian process to every series of a survey, to find variables and bad measurements.

    python examples/light_curves.py [survey.csv]

The file has a header, and the columns id, time, value and error. Without a file, a survey is
simulated in which some stars vary and some measurements are spoilt.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gpustats
from gpustats import gp

EVIDENCE = 10  # the gain in log-likelihood, over a constant, that makes a series variable
DEVIATIONS = 5  # from what the other measurements predict, that make one bad
LISTED = 10


class Survey(NamedTuple):
    ids: np.ndarray
    lengths: np.ndarray
    times: np.ndarray  # These three have the series' rows in turn.
    values: np.ndarray
    errors: np.ndarray


def read_survey(path: Path) -> Survey:
    table = np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8", ndmin=1)
    if missing := {"id", "time", "value", "error"} - {*table.dtype.names}:
        raise SystemExit(f"{path} has no column named {' or '.join(sorted(missing))}.")
    table = table[np.lexsort([table["time"], table["id"]])]
    columns = (table[name].astype(float) for name in ("time", "value", "error"))
    return Survey(*np.unique(table["id"], return_counts=True), *columns)


def simulated_survey(count: int) -> tuple[Survey, np.ndarray, np.ndarray]:
    """Also which stars vary, and which measurements are spoilt."""
    rng = np.random.default_rng(0)
    lengths, varies = rng.integers(30, 90, count), rng.random(count) < 0.3
    star = np.arange(count).repeat(lengths)
    times, errors = rng.uniform(0, 200, len(star)), rng.uniform(0.02, 0.05, len(star))
    level, period = rng.uniform((14, 40), (20, 120), (count, 2))[star].T
    spoilt = rng.random(len(star)) < 0.002
    values = level + 0.3 * varies[star] * np.sin(2 * np.pi * times / period) + 0.6 * spoilt
    return (
        Survey(np.arange(count), lengths, times, rng.normal(values, errors), errors),
        varies,
        spoilt,
    )


def examine(survey: Survey) -> tuple[gp.Fit, np.ndarray, np.ndarray]:
    """The fit without the bad measurements, each series' gain over a constant, and those."""
    given = {"point_noise": survey.errors**2, "lengths": survey.lengths}
    first = gp.fit(survey.times, survey.values, gp.Matern(), **given)
    mean, variance = first.posterior.leave_one_out(include_noise=True)
    bad = abs(survey.values - mean) > DEVIATIONS * np.sqrt(variance)

    values = np.where(bad, np.nan, survey.values)
    fit = gp.fit(survey.times, values, first.covariance, **given)
    constant = gp.fit(survey.times, values, gp.White(), noise=0, **given)
    return fit, fit.log_marginal_likelihood - constant.log_marginal_likelihood, bad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("survey", nargs="?", type=Path)
    path = parser.parse_args().survey
    if path and not path.is_file():
        parser.error(f"there is no file {path}")
    device = gpustats.default_device()
    survey = read_survey(path) if path else simulated_survey(20_000 if device == "cuda" else 200)[0]
    fit, gains, bad = examine(survey)

    print(f"{len(gains):,} series on {device}: {(gains > EVIDENCE).sum():,} vary.")
    print(f"{bad.sum():,} of {len(bad):,} measurements are bad.")
    print(f"{'id':>12} {'gain':>8} {'time scale':>12} {'amplitude':>10}")
    for i in np.argsort(-gains)[:LISTED]:
        scale, amplitude = fit.covariance.lengthscale[i, 0], fit.covariance.variance[i] ** 0.5
        print(f"{survey.ids[i]:>12} {gains[i]:8.1f} {scale:12.3g} {amplitude:10.3g}")


if __name__ == "__main__":
    main()
