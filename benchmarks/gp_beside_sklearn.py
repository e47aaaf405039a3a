"""Time Gaussian processes beside scikit-learn, and rewrite that table of docs/performance.md."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from benchmarks import report, workloads
from benchmarks.timing import seconds
from gpustats import gp, unpack
from gpustats._runtime import detection, device

SERIES, SAMPLE = 100_000, 500
LARGE, NEW = 40_000, 1_000_000
CPU_SIZES = 20, 100, 500, 2000
CPU_SERIES = 300


def _loop(times: np.ndarray, values: np.ndarray, lengths: np.ndarray, count: int) -> np.ndarray:
    """scikit-learn's likelihoods for the first series."""
    kernel = kernels.ConstantKernel() * kernels.Matern(nu=1.5) + kernels.WhiteKernel()
    series = zip(*(unpack(rows, lengths)[:count] for rows in (times, values)), strict=True)
    fits = (GaussianProcessRegressor(kernel).fit(x[:, None], y) for x, y in series)
    return np.array([fit.log_marginal_likelihood_value_ for fit in fits])


def _survey(count: int, sample: int, where: device.Device) -> str:
    times, values, lengths = workloads.light_curves(np.random.default_rng(0), count)
    ours = partial(
        gp.fit, times, values, gp.Matern(), mean=0, lengths=lengths, device=where, progress=False
    )
    fit, theirs = ours(), []
    our_seconds = min(seconds(ours) for _ in range(2))
    their_seconds = seconds(lambda: theirs.extend(_loop(times, values, lengths, sample)))
    ratio = their_seconds / sample * count / our_seconds
    gains = fit.log_marginal_likelihood[:sample] - theirs
    return (
        f"{count:,} series take {our_seconds:.2f} s, and {fit.converged.sum():,} converge. A loop "
        f"over scikit-learn takes {their_seconds:.1f} s\nfor {sample} of them, "
        f"{ratio:,.{0 if ratio > 10 else 1}f} times as long for each. Of those, "
        f"{(gains < -1e-3).sum()} of ours end more than 1e-3 below\nits likelihood, and "
        f"{(gains > 1e-3).sum()} more than that above.\n"
    )


def on_a_gpu() -> str:
    text = f"{device.current_card().name}, {report.host_setting('scikit-learn')}\n\n"
    text += _survey(SERIES, SAMPLE, "cuda")
    rng, covariance = np.random.default_rng(0), gp.RBF(np.ones(8))
    x, y = (array[0] for array in workloads.regressions(rng, 1, LARGE, 8))
    x_new, posterior = rng.standard_normal((NEW, 8)), gp.condition(x, y, covariance)
    calls: dict[str, Callable[[], object]] = {
        "`condition`": partial(gp.condition, x, y, covariance),
        "`log_marginal_likelihood_and_gradient`": partial(
            gp.log_marginal_likelihood_and_gradient, x, y, covariance
        ),
        f"`predict_mean` at {NEW:,} points": partial(posterior.predict_mean, x_new),
        f"`predict` at {NEW // 20:,} points": partial(posterior.predict, x_new[: NEW // 20]),
        "`append` of 10 points": partial(posterior.append, x_new[:10], y[:10]),
    }
    text += f"\n| One GP of {LARGE:,} points, D 8 | Seconds |\n|---|--:|\n"
    for name, call in calls.items():
        text += f"| {name} | {min(seconds(call) for _ in range(2)):.2f} |\n"
    return text


def _cpu_ratios(n_points: int) -> list[float]:
    x, y = (a[0] for a in workloads.regressions(np.random.default_rng(0), 1, 2 * n_points, 4))
    (x, x_new), y = np.split(x, 2), y[:n_points]
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(4)) + kernels.WhiteKernel(0.01)
    held = GaussianProcessRegressor(kernel, optimizer=None)
    covariance, theirs = gp.RBF(np.ones(4)), partial(GaussianProcessRegressor(kernel).fit, x, y)
    pairs = [
        (
            partial(gp.predict, x, y, x_new, covariance, device="cpu"),
            lambda: held.fit(x, y).predict(x_new, return_std=True),
        ),
        (
            partial(gp.log_marginal_likelihood_and_gradient, x, y, covariance, device="cpu"),
            partial(held.log_marginal_likelihood, kernel.theta, eval_gradient=True),
        ),
        (partial(gp.fit, x, y, covariance, mean=0, n_init=1, device="cpu", progress=False), theirs),
        (
            partial(
                gp.GaussianProcessRegressor(kernel, n_restarts_optimizer=0, device="cpu").fit, x, y
            ),
            theirs,
        ),
    ]
    repeats = max(2000 // n_points, 1)
    times = [[min(seconds(call) for _ in range(repeats)) for call in pair] for pair in pairs]
    return [ours / peer for ours, peer in times]


def on_the_cpu() -> str:
    text = f"{report.host_setting('scikit-learn')}\n\n"
    text += "| N | `predict` | Likelihood and gradient | `fit` | The drop-in's `fit` |\n"
    text += "|--:|--:|--:|--:|--:|\n"
    for size in CPU_SIZES:
        text += f"| {size:,} | {' | '.join(f'{ratio:.2f}' for ratio in _cpu_ratios(size))} |\n"
    return f"{text}\n{_survey(CPU_SERIES, CPU_SERIES, 'cpu')}"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gp_beside_sklearn", description=__doc__
    )
    parser.add_argument("part", choices=["gpu", "cpu"])
    part = parser.parse_args().part
    if part == "gpu" and detection.gpu_problem():
        parser.exit(1, f"That part needs a GPU, but {detection.gpu_problem()}.\n")
    warnings.filterwarnings("ignore", module="sklearn")
    text = on_a_gpu() if part == "gpu" else on_the_cpu()
    print(text)
    report.write(text, f"gp-{part}")


if __name__ == "__main__":
    main()
