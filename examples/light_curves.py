"""Fits a Gaussian process to every series of a survey, to find variables and bad measurements.

    python examples/light_curves.py [survey.csv]

The file has a header, and the columns id, time, value and error, with its rows in any order.
Without a file, a survey is simulated in which some stars vary and some measurements are spoilt.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import gpustats
from gpustats import gp

EVIDENCE = 10  # the gain in log-likelihood, over a constant, that makes a series variable
DEVIATIONS = 5  # from what the other measurements predict, that make one bad


def read_survey(path: Path) -> pd.DataFrame:
    survey = pd.read_csv(path)
    if missing := {"id", "time", "value", "error"} - {*survey.columns}:
        raise SystemExit(f"{path} has no column named {' or '.join(sorted(missing))}.")
    return survey


def simulated_survey(count: int) -> pd.DataFrame:
    """In order of time. Two more columns say which stars vary and which measurements are spoilt."""
    rng = np.random.default_rng(0)
    lengths, varies = rng.integers(30, 90, count), rng.random(count) < 0.3
    star = np.arange(count).repeat(lengths)
    times, errors = rng.uniform(0, 200, len(star)), rng.uniform(0.02, 0.05, len(star))
    level, period = rng.uniform((14, 40), (20, 120), (count, 2))[star].T
    spoilt = rng.random(len(star)) < 0.002
    values = level + 0.3 * varies[star] * np.sin(2 * np.pi * times / period) + 0.6 * spoilt
    columns = {"id": star, "time": times, "value": rng.normal(values, errors), "error": errors}
    return pd.DataFrame(columns | {"varies": varies[star], "spoilt": spoilt}).sort_values("time")


def examine(survey: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """A row for each star, fitted without its bad measurements; and which those are."""
    given = {"point_noise": survey["error"] ** 2, "by": survey["id"]}
    first = gp.fit(survey["time"], survey["value"], gp.Matern(), **given)
    mean, variance = first.posterior.leave_one_out(include_noise=True)
    bad = abs(survey["value"] - mean) > DEVIATIONS * np.sqrt(variance)

    values = survey["value"].mask(bad)
    fit = gp.fit(survey["time"], values, first.covariance, **given)
    constant = gp.fit(survey["time"], values, gp.White(), noise=0, **given)
    gain = fit.log_marginal_likelihood - constant.log_marginal_likelihood
    return pd.DataFrame(fit.table).assign(gain=gain).set_index("id"), bad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("survey", nargs="?", type=Path)
    path = parser.parse_args().survey
    if path and not path.is_file():
        parser.error(f"there is no file {path}")
    device = gpustats.default_device()
    survey = read_survey(path) if path else simulated_survey(20_000 if device == "cuda" else 200)
    stars, bad = examine(survey)

    print(f"{len(stars):,} series on {device}: {(stars['gain'] > EVIDENCE).sum():,} vary.")
    print(f"{bad.sum():,} of {len(bad):,} measurements are bad.")
    print(stars.nlargest(10, "gain").round(3).to_string())


if __name__ == "__main__":
    main()
