"""Each family on real data, beside an established library. Exits with 1 if any two disagree."""

import importlib.util
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats
from sklearn import datasets
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.mixture import GaussianMixture
from statsmodels.datasets import co2, nile, strikes
from statsmodels.tsa.statespace.structural import UnobservedComponents

import gpustats
from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, smc


class Stop(NamedTuple):
    question: str
    ours: Callable[[], np.ndarray]
    oracle_name: str
    oracle: Callable[[], np.ndarray]
    tolerance: float = 1e-6


def draw_wines() -> Stop:
    x, cultivar = datasets.load_wine(return_X_y=True)
    mean = np.array([x[cultivar == k].mean(axis=0) for k in range(3)])
    variance = np.array([x[cultivar == k].var(axis=0) for k in range(3)])
    counts = np.bincount(cultivar)

    def draw() -> normal.MixtureSample:
        means = np.broadcast_to(mean, (100_000, *mean.shape))
        return normal.sample_mixture(means, np.log(variance), logits=np.log(counts), rng=0)

    def score(z: np.ndarray) -> np.ndarray:
        each = stats.norm.logpdf(z[:, None], mean, np.sqrt(variance)).sum(axis=-1)
        return special.logsumexp(each, b=counts / counts.sum(), axis=1)

    z = draw().z
    question = "normal: the entropy of 100,000 wines drawn from three cultivars (SciPy only scores)"
    return Stop(question, lambda: -draw().log_q.mean(), "SciPy", lambda: -score(z).mean())


def cluster_irises() -> Stop:
    x = datasets.load_iris().data
    options = {"n_init": 3, "tol": 1e-10, "reg_covar": 0}  # which scikit-learn needs to finish
    return Stop(
        "mixture: the log-likelihood of three clusters of irises",
        lambda: mixture.fit(x, 3, rng=0).log_likelihood,
        "scikit-learn",
        lambda: GaussianMixture(3, random_state=0, **options).fit(x).score(x) * len(x),
    )


def score_the_seasons() -> Stop:
    changes = co2.load_pandas().data["co2"].diff().dropna()
    symbols = np.digitize(changes, [-0.25, 0.25])  # CO2 falls, stays or rises in a week
    initial, transition = np.array([0.5, 0.5]), np.array([[0.95, 0.05], [0.03, 0.97]])
    emission = np.array([[0.65, 0.3, 0.05], [0.1, 0.4, 0.5]])  # summer and winter
    model = hmm.Model(initial, transition, hmm.Categorical(emission))

    def with_hmmlearn() -> np.ndarray:
        from hmmlearn.hmm import CategoricalHMM

        oracle = CategoricalHMM(2)
        oracle.startprob_, oracle.transmat_, oracle.emissionprob_ = initial, transition, emission
        return oracle.score(symbols[:, None])

    def with_scipy() -> np.ndarray:
        logs = np.log(initial)
        for symbol in symbols:
            logs = special.logsumexp(logs + np.log(emission[:, symbol] * transition.T), axis=1)
        return special.logsumexp(logs)

    has_hmmlearn = importlib.util.find_spec("hmmlearn")
    return Stop(
        "hmm: the log-likelihood of Mauna Loa's weekly CO2 changes under two seasons",
        lambda: hmm.log_likelihood(symbols, model),
        *(("hmmlearn", with_hmmlearn) if has_hmmlearn else ("SciPy", with_scipy)),
    )


def fill_a_gap_in_co2() -> Stop:
    monthly = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    x, y = np.array(monthly.index.year + monthly.index.month / 12), monthly.to_numpy()
    march_1964, covariance = np.array([1964.25]), gp.RBF(lengthscale=0.5, variance=200)

    def with_scikit_learn() -> np.ndarray:
        oracle = GaussianProcessRegressor(200 * kernels.RBF(0.5), alpha=0.4, optimizer=None)
        mean, deviation = oracle.fit(x[:, None], y - 340).predict([march_1964], return_std=True)
        return np.r_[mean + 340, deviation**2]

    return Stop(
        "gp: the mean and variance of CO2 in March 1964, when the instrument was down",
        lambda: np.concatenate(gp.predict(x, y, march_1964, covariance, noise=0.4, mean=340)),
        "scikit-learn",
        with_scikit_learn,
    )


def track_the_nile() -> Stop:
    flows = np.array(nile.load_pandas().data["volume"])
    model = smc.LinearGaussian(1, 1469.1, 1, 15099, flows[0], initial_covariance=15099)

    def with_statsmodels() -> np.ndarray:
        oracle = UnobservedComponents(flows, "local level", use_exact_diffuse=True)
        return oracle.loglikeobs([15099, 1469.1])[1:].sum()

    return Stop(
        "smc: the log-likelihood of the Nile's flow, by 50,000 particles and exactly",
        lambda: smc.filter(flows[1:], model, n_particles=50_000, rng=0).log_likelihood,
        "statsmodels",
        with_statsmodels,
        tolerance=0.2,
    )


def forecast_the_nile() -> Stop:
    flows = np.array(nile.load_pandas().data["volume"])

    def ours() -> np.ndarray:
        return kalman.forecast(flows, kalman.fit(flows, kalman.structural()).model, 1).mean[0]

    def with_statsmodels() -> np.ndarray:
        oracle = UnobservedComponents(flows, "local level", use_exact_diffuse=True)
        return oracle.fit(method="bfgs", gtol=1e-9, disp=False).forecast()

    question = "kalman: the Nile's flow in 1971, under a level that is fitted to the century before"
    return Stop(question, ours, "statsmodels", with_statsmodels, tolerance=0.05)


def time_the_strikes() -> Stop:
    days = np.array(strikes.load_pandas().data["duration"])
    model = infer.Model(lambda p: distributions.Weibull(p.shape, p.scale), {"shape": 1, "scale": 1})
    return Stop(
        "infer: the shape and scale of a Weibull for the lengths of 62 US strikes, in days",
        lambda: np.array([*infer.fit(days, model).parameters.values()]),
        "SciPy",
        lambda: np.array(stats.weibull_min.fit(days, floc=0))[::2],
        tolerance=1e-3,
    )


def show(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    compute()  # The first call compiles.
    start = time.perf_counter()
    answer = np.atleast_1d(compute())
    milliseconds = 1e3 * (time.perf_counter() - start)
    print(f"  {name:16}{', '.join(f'{v:.6f}' for v in answer):>24}{milliseconds:10.1f} ms")
    return answer


def main() -> int:
    device = gpustats.default_device()
    print(f"Device: {device}. These data sets are tiny; docs/performance.md times large ones.")
    agreed = True
    visits = draw_wines, cluster_irises, score_the_seasons, fill_a_gap_in_co2
    for visit in (*visits, track_the_nile, forecast_the_nile, time_the_strikes):
        stop = visit()
        print(f"\n{stop.question}")
        difference = show(f"gpustats, {device}", stop.ours) - show(stop.oracle_name, stop.oracle)
        if not (abs(difference) <= stop.tolerance).all():
            print(f"  They differ by more than {stop.tolerance}.")
            agreed = False
    print("\nAll seven agree." if agreed else "\nFAILED: some answers disagree.")
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
