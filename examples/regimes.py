"""Finds the calm and turbulent regimes of several series, with standard errors and residuals.

    python examples/regimes.py [table.csv]

The table has the columns series, year and growth, with each series in order of time. Without a
file, it is quarterly US growth from 1959 to 2009, from statsmodels' macrodata (Federal Reserve Bank
of St. Louis).
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from gpustats import distributions as dist
from gpustats import hmm


def us_growth() -> pd.DataFrame:
    """Of output, consumption, investment and disposable income, in percent."""
    from statsmodels.datasets import macrodata

    levels = macrodata.load_pandas().data.set_index("year")
    growth = 100 * np.log(levels[["realgdp", "realcons", "realinv", "realdpi"]]).diff().dropna()
    return growth.reset_index().melt("year", var_name="series", value_name="growth")


def examine(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each series, and the table with each row's regime and residual."""
    rows = table.assign(previous=table.groupby("series")["growth"].shift()).dropna()
    data = {"predictors": rows[["previous"]], "by": rows["series"]}
    options = {"emission": dist.Normal, "initial": "stationary", "shared": False, "rng": 0}
    candidates = hmm.select(rows["growth"], [1, 2], **options, **data)
    fits = candidates.fits[1]  # An autoregression in each of two states.

    scales, errors = fits.model.parameters["scale"], fits.standard_errors()["scale"]
    summary = pd.DataFrame({"BIC gain": candidates.bic[:, 0] - candidates.bic[:, 1]}, fits.keys)
    for name, states in ("calm", scales.argmin(axis=1)), ("turbulent", scales.argmax(axis=1)):
        summary[name] = scales[np.arange(len(fits)), states]
        summary[f"{name} +-"] = errors[np.arange(len(fits)), states]

    path = hmm.viterbi(rows["growth"], fits.model, **data).path
    rows["turbulent"] = path == rows["series"].map(pd.Series(scales.argmax(axis=1), fits.keys))
    rows["residual"] = hmm.residuals(rows["growth"], fits.model, **data)[:, 0]
    residuals = rows.groupby("series")["residual"]
    summary["normality"] = residuals.apply(lambda own: stats.shapiro(own).pvalue)
    summary["autocorrelation"] = residuals.apply(pd.Series.autocorr)
    return summary, rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", nargs="?", type=Path)
    path = parser.parse_args().table
    summary, rows = examine(us_growth() if path is None else pd.read_csv(path))

    print("Each regime's deviation with its standard error, and two checks of the residuals")
    print(summary.round(2).to_string())
    print("\nThe share of each decade that was turbulent")
    decades = (rows["year"] // 10 * 10).astype(int)
    print(rows.pivot_table("turbulent", "series", decades).round(2).to_string())


if __name__ == "__main__":
    main()
