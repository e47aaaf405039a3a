"""Time mixtures beside scikit-learn, and rewrite that table of docs/performance.md."""

import argparse
import warnings
from functools import partial

import numpy as np
from sklearn.mixture import GaussianMixture

from benchmarks import report, workloads
from benchmarks.timing import median_milliseconds, seconds
from gpustats import mixture
from gpustats._runtime import detection, device

FIT_SHAPE = 1_000_000, 16, 20
CPU_SHAPES = [(200_000, 2, 3), (100_000, 8, 5), (20_000, 32, 64), (10_000, 256, 8)]
CPU_ITERATIONS = 4
TYPES = ("full", "tied", "diag", "spherical")


def whole_fit() -> str:
    """Both with their defaults, from a NumPy array."""
    table = f"{device.current_card().name}, {report.host_setting('scikit-learn')}\n\n"
    table += "| Library | Seconds | Iterations | Log-likelihood per row | Ratio |\n"
    table += "|---|--:|--:|--:|--:|\n"
    x = workloads.clusters(np.random.default_rng(0), *FIT_SHAPE)[0]
    theirs = GaussianMixture(FIT_SHAPE[2], random_state=0)
    ours = mixture.GaussianMixture(FIT_SHAPE[2], random_state=0)
    our_seconds = median_milliseconds(partial(ours.fit, x)) / 1e3
    their_seconds = seconds(partial(theirs.fit, x))
    for name, fitted, taken, ratio in (
        ("scikit-learn", theirs, their_seconds, ""),
        ("gpustats", ours, our_seconds, f"**{their_seconds / our_seconds:,.0f}x**"),
    ):
        table += (
            f"| {name} | {taken:.3g} | {fitted.n_iter_} | {_score(fitted, x):.4f} | {ratio} |\n"
        )
    seeds = [_score(ours.set_params(random_state=seed).fit(x), x) for seed in range(1, 11)]
    low, middle, high = np.quantile(seeds, [0, 0.5, 1])
    return (
        f"{table}\nTen other seeds give us {low:.4f} to {high:.4f} (median {middle:.4f}).\n"
        f"{_start_cost(x)}\n"
    )


def _score(fitted: GaussianMixture, x: np.ndarray) -> float:
    model = mixture.Model.from_logits(np.log(fitted.weights_), fitted.means_, fitted.covariances_)
    return mixture.logpdf(x, model, dtype=np.float64).mean()


def _start_cost(rows: np.ndarray) -> str:
    x, count = device.cupy.asarray(rows), FIT_SHAPE[2]
    model = mixture.fit(x, count, rng=0).model
    start, score, steps = (
        median_milliseconds(partial(mixture.fit, x, count, init=init, max_iter=n, rng=0, tol=0))
        for init, n in ((None, 0), (model, 0), (model, 20))
    )
    return (
        f"With the data on the GPU, the race between starts takes {start - score:.1f} ms, and one "
        f"more iteration {(steps - score) / 20:.1f} ms."
    )


def cpu_iterations() -> str:
    table = f"{report.host_setting('scikit-learn')}\n\n"
    table += f"| Shape | {' | '.join(TYPES)} |\n|---|{'--:|' * len(TYPES)}\n"
    for shape in CPU_SHAPES:
        x, means = workloads.clusters(np.random.default_rng(0), *shape)
        ratios = [
            [_cpu_ratio(x.astype(dtype), means, kind) for dtype in (np.float64, np.float32)]
            for kind in TYPES
        ]
        cells = [f"{double:.2f} ({single:.2f})" for double, single in ratios]
        table += f"| N {shape[0]:,}, D {shape[1]}, K {shape[2]} | {' | '.join(cells)} |\n"
    return table


def _cpu_ratio(x: np.ndarray, means: np.ndarray, kind: str) -> float:
    """Our time over scikit-learn's, for the same iterations and one pass to score."""
    start = workloads.unit_mixture(means, kind)
    options = {"tol": 0, "max_iter": CPU_ITERATIONS, "covariance_type": kind}
    ours = partial(mixture.fit, x, len(means), init=start, device="cpu", progress=False, **options)
    theirs = GaussianMixture(
        len(means),
        init_params="random_from_data",  # It is drawn, though it is not used.
        weights_init=start.weights.astype(x.dtype),
        means_init=means.astype(x.dtype),
        precisions_init=start.covariances.astype(x.dtype),
        **options,
    )
    return min(seconds(ours) for _ in range(2)) / min(
        seconds(partial(theirs.fit, x)) for _ in range(2)
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.beside_sklearn", description=__doc__
    )
    parser.add_argument(
        "part", choices=["fit", "cpu"], help="a whole fit, or iterations with no GPU"
    )
    part = parser.parse_args().part
    if part == "fit" and detection.gpu_problem():
        parser.exit(1, f"That part needs a GPU, but {detection.gpu_problem()}.\n")
    warnings.filterwarnings("ignore", ".*did not converge")
    table = whole_fit() if part == "fit" else cpu_iterations()
    print(table)
    report.write(table, part)


if __name__ == "__main__":
    main()
