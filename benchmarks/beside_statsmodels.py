"""Fit and forecast airline models beside statsmodels, and record that in docs/performance.md."""

import argparse
import time
import warnings

import numpy as np
from scipy.signal import lfilter

from benchmarks import report
from gpustats import kalman
from gpustats._runtime import device

ORDERS = {"order": (0, 1, 1), "seasonal_order": (0, 1, 1, 12)}
N_COMPARED = 300


def airlines(count: int, months: int) -> np.ndarray:
    """(count, months, 1), each with its own two coefficients between -0.9 and 0.3."""
    rng = np.random.default_rng(0)
    ma, seasonal_ma = rng.uniform(-0.9, 0.3, (2, count, 1))
    shocks = 0.04 * rng.standard_normal((count, months + 13))
    shocks = shocks[:, 1:] + ma * shocks[:, :-1]
    shocks = shocks[:, 12:] + seasonal_ma * shocks[:, :-12]
    return 5 + lfilter([1], np.r_[1, np.zeros(11), -1], shocks.cumsum(axis=1))[..., None]


def fit_and_forecast(y: np.ndarray, where: str) -> kalman.Fit:
    fit = kalman.fit(y, kalman.arima(**ORDERS), progress=False, device=where)
    kalman.forecast(y, fit.model, 12, device=where)
    return fit


def with_statsmodels(y: np.ndarray) -> kalman.Model:
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    with warnings.catch_warnings(action="ignore"):
        fits = [SARIMAX(series, **ORDERS).fit(disp=False) for series in y]
        for fit in fits:
            fit.get_forecast(12)
    ma, seasonal_ma, variance = np.array([fit.params for fit in fits]).T[..., None]
    return kalman.arima(**ORDERS).replace(ma=ma, seasonal_ma=seasonal_ma, variance=variance[:, 0])


def timed(count: int, months: int, where: str) -> tuple[np.ndarray, kalman.Fit, float]:
    y = airlines(count, months)
    fit_and_forecast(y if where == "cuda" else y[:10], where)
    start = time.perf_counter()
    return y, fit_and_forecast(y, where), time.perf_counter() - start


def compared(y: np.ndarray, fit: kalman.Fit, ours: float, where: str) -> str:
    (count, months, _), start = y.shape, time.perf_counter()
    models = with_statsmodels(y[:N_COMPARED])
    theirs = time.perf_counter() - start
    gaps = fit.log_likelihood[:N_COMPARED] - kalman.log_likelihood(
        y[:N_COMPARED], models, device=where
    )
    return (
        f"{count:,} series of {months} months take {ours:.3g} s, and {fit.converged.sum():,} "
        f"converge. A loop over statsmodels takes {theirs:.3g} s\nfor {N_COMPARED} of them, "
        f"{theirs / N_COMPARED / (ours / count):,.1f} times as long for each. Of those, "
        f"{(gaps < -0.1).sum()} of ours end more than 0.1 nats below\nits estimates, and "
        f"{(gaps > 0.1).sum()} more than that above.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.beside_statsmodels", description=__doc__
    )
    parser.add_argument("where", choices=["gpu", "cpu"])
    where, text = parser.parse_args().where, f"{report.host_setting('statsmodels')}\n\n"
    if where == "gpu":
        fits = [timed(*shape, "cuda") for shape in ((100_000, 144), (91_711, 157))]
        print("Ours are timed.", flush=True)
        text = f"{device.current_card().name}, {text}"
        text += "\n".join(compared(*own, "cuda") for own in fits)
    else:
        text += compared(*timed(1000, 144, "cpu"), "cpu")
    print(text)
    report.write(text, f"kalman-{where}")


if __name__ == "__main__":
    main()
