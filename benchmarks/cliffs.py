"""Sweep each size across the thresholds between kernels, and rewrite docs/performance.md.

A size for which kernels are compiled is tried on both sides of each threshold. Any other goes up a
tenth at a time. Each sweep is made in both precisions, and with and without gaps.
"""

import argparse
import itertools
import math
import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import jobs, report
from benchmarks.timing import seconds
from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._runtime.device import cupy, current_card

GAPS = 0.05  # the share of the entries that are missing

Call = Callable[[], Any]


class Form(NamedTuple):
    dtype: type
    gaps: float

    def __str__(self) -> str:
        return np.dtype(self.dtype).name + ", gaps" * bool(self.gaps)

    def noise(self, *shape: int, gaps: bool = True) -> Any:
        rng = cupy.random.default_rng(0)
        values = rng.standard_normal(shape, self.dtype)
        if gaps and self.gaps:
            values[rng.random(shape) < self.gaps] = np.nan
        return values


EVERY_FORM = [Form(dtype, gaps) for dtype in (np.float32, np.float64) for gaps in (0, GAPS)]
NO_GAPS, FLOAT64 = EVERY_FORM[::2], EVERY_FORM[2:]


def draws(form: Form, dims: int, count: int = 0) -> Call:
    rows = 2**22 // max(count, 1) // 16
    if not count:
        return partial(normal.sample, *[form.noise(rows, dims)] * 2, rng=0)
    moments = [form.noise(rows, count, dims)] * 2
    return partial(normal.sample_mixture, *moments, form.noise(rows, count), rng=0)


def em(form: Form, kind: Any, rows: int, dims: int, count: int, members: int = 1) -> Call:
    means = np.random.default_rng(0).normal(size=(count, dims)) / dims**0.5
    covariances = np.stack([np.ones(dims) if kind == "diag" else np.eye(dims)] * count)
    model = mixture.Model(np.full(count, 1 / count), means, covariances, kind)
    x = form.noise(members, rows, dims)
    return partial(mixture.fit, x, count, init=model, max_iter=4, tol=0, progress=False)


def chain(
    form: Form,
    function: Callable,
    count: int,
    steps: int,
    states: int,
    dims: int = 2,
    kind: str = "diag",
) -> Call:
    model = jobs.chain(np.random.default_rng(0), 1, 1, states, dims, kind)[1]
    return partial(function, 2 * form.noise(count, steps, dims), model)


def process(form: Form, gradient: bool, count: int, points: int, dims: int = 3) -> Call:
    x, y = form.noise(count, points, dims, gaps=False), form.noise(count, points)
    options: dict[str, Any] = {"noise": 0.1, "dtype": form.dtype}
    if gradient:
        return partial(gp.log_marginal_likelihood_and_gradient, x, y, gp.RBF(), **options)
    return partial(gp.predict, x, y, x[:, :32], gp.RBF(), **options)


def linear_model(states: int) -> smc.LinearGaussian:
    eye, loading = np.eye(states), np.random.default_rng(0).normal(size=(1, states)) / states
    transition = 0.8 * eye + 0.1 * np.eye(states, k=1)
    return smc.LinearGaussian(transition, eye, loading, [[1]], np.zeros(states), eye)


def particles(form: Form, count: int, n_particles: int, states: int = 2) -> Call:
    y, model = form.noise(count, 100, 1), linear_model(states)
    return partial(smc.filter, y, model, n_particles=n_particles, rng=0)


def exact(form: Form, function: Callable, count: int, steps: int, states: int = 3) -> Call:
    return partial(function, form.noise(count, steps, 1), linear_model(states))


def regression(form: Form, count: int, rows: int, size: int, sample: bool = False) -> Call:
    x, noise = form.noise(count, rows, size, gaps=False), form.noise(count, rows)
    y, model = (noise > x.mean(axis=-1)) + 0 * noise, jobs.logistic(size)
    options: dict[str, Any] = {
        "prior": {"w": distributions.Normal()},
        "covariates": {"x": x},
        "progress": False,
    }
    if sample:
        return partial(infer.nuts, y, model, n_warmup=50, n_draws=50, rng=0, **options)
    return partial(infer.fit, y, model, n_init=1, **options)


def across(*thresholds: int) -> list[tuple[int, int]]:
    return [(size, size + 1) for size in thresholds]


def ladder(low: int, high: int) -> list[tuple[int, int]]:
    sizes = low * 1.1 ** np.arange(np.log(high / low) / np.log(1.1) + 1)
    return list(itertools.pairwise(np.unique(sizes.astype(int)).tolist()))


Sweep = tuple[Callable[[Form, int], Call], list[tuple[int, int]], list[Form]]
SWEEPS: dict[str, Sweep] = {
    "normal: dimensions": (draws, across(16, 32, 128, 256), NO_GAPS),
    "normal: components": (lambda f, n: draws(f, 16, n), across(8, 16, 32), NO_GAPS),
    "mixture: columns": (
        lambda f, n: em(f, "full", 10**5, n, 8),
        across(8, 11, 16, 32, 64),
        EVERY_FORM,
    ),
    "mixture: components": (lambda f, n: em(f, "full", 10**6, 3, n), across(8, 16, 32), EVERY_FORM),
    "mixture: diagonal columns": (
        lambda f, n: em(f, "diag", 10**5, n, 32),
        across(11, 64, 128),
        EVERY_FORM,
    ),
    "mixture: rows of many": (
        lambda f, n: em(f, "full", n, 3, 8, 1000),
        ladder(200, 3000),
        EVERY_FORM,
    ),
    "hmm: states, smoothing many": (
        lambda f, n: chain(f, hmm.smooth, 2000, 200, n),
        across(8, 16, 32, 64),
        EVERY_FORM,
    ),
    "hmm: states, decoding many": (
        lambda f, n: chain(f, hmm.viterbi, 2000, 200, n),
        across(8, 16, 32, 128),
        EVERY_FORM,
    ),
    "hmm: states, smoothing one": (
        lambda f, n: chain(f, hmm.smooth, 1, 200_000, n),
        across(8, 16, 32),
        EVERY_FORM,
    ),
    "hmm: correlated channels": (
        lambda f, n: chain(f, hmm.em_step, 500, 200, 8, n, "full"),
        across(16),
        EVERY_FORM,
    ),
    "hmm: steps of one": (
        lambda f, n: chain(f, hmm.smooth, 1, n, 16),
        ladder(400, 10**5),
        EVERY_FORM,
    ),
    "gp: points, predicting": (lambda f, n: process(f, False, 500, n), ladder(28, 300), EVERY_FORM),
    "gp: points, gradient": (lambda f, n: process(f, True, 500, n), ladder(28, 300), FLOAT64),
    "smc: particles of one": (lambda f, n: particles(f, 1, n), ladder(400, 9000), EVERY_FORM),
    "smc: particles of many": (lambda f, n: particles(f, 500, n), ladder(400, 9000), EVERY_FORM),
    "smc: states": (lambda f, n: particles(f, 200, 1000, n), across(8, 12, 16, 24, 64), EVERY_FORM),
    "kalman: states": (
        lambda f, n: exact(f, kalman.log_likelihood, 10_000, 200, n),
        across(6, 8, 16),
        FLOAT64,
    ),
    "kalman: steps of one": (
        lambda f, n: exact(f, kalman.log_likelihood, 1, n),
        ladder(500, 10**5),
        FLOAT64,
    ),
    "infer: parameters, fitting": (
        lambda f, n: regression(f, 2000, 300, n),
        across(8, 16),
        FLOAT64,
    ),
    "infer: parameters, sampling": (
        lambda f, n: regression(f, 200, 300, n, True),
        across(8, 16),
        FLOAT64,
    ),
    "infer: rows of many": (lambda f, n: regression(f, 50_000, n, 3), ladder(100, 250), FLOAT64),
    "infer: rows of one": (lambda f, n: regression(f, 1, n, 3), ladder(3000, 40_000), FLOAT64),
}


def milliseconds(name: str, form: Form, size: int, repeats: int = 3) -> float:
    """The least of some calls, after a first."""
    warnings.simplefilter("ignore")
    call, wait = SWEEPS[name][0](form, size), cupy.cuda.get_current_stream().synchronize
    taken = [seconds(lambda: (call(), wait())) for _ in range(1 + repeats)]
    return 1e3 * min(taken[1:] or taken)


def compile_side_by_side(points: Iterable[tuple[str, Form, int]]) -> None:
    """Other processes fill the cache of kernels."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(milliseconds, repeats=0), *zip(*points, strict=True), chunksize=2))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="sweep only these, and rewrite nothing")
    prefixes = tuple(parser.parse_args().prefixes)
    chosen = {name: own for name, own in SWEEPS.items() if name.startswith(prefixes or "")}
    points = {
        name: list(itertools.product(forms, sorted({*itertools.chain(*steps)})))
        for name, (_, steps, forms) in chosen.items()
    }
    compile_side_by_side((name, *point) for name, own in points.items() for point in own)
    table = f"{current_card().name}, {report.host_setting('scipy')}\n\n"
    table += "| Sweep | Worst step | In | Milliseconds | Ratio |\n|---|---|---|--:|--:|\n"
    for name, (_, steps, forms) in chosen.items():
        times = {point: milliseconds(name, *point) for point in points[name]}
        steep = [(f, a, b) for f in forms for a, b in steps if times[f, b] > 2 * times[f, a]]
        # One pause of the host can outlast three short calls.
        for point in sorted({(f, size) for f, *sizes in steep for size in sizes}, key=str):
            again = milliseconds(name, *point, repeats=math.ceil(100 / times[point]))
            times[point] = min(times[point], again)
        ratios = {(f, a, b): times[f, b] / times[f, a] for f in forms for a, b in steps}
        for form, a, b in (ranked := sorted(ratios, key=ratios.__getitem__))[::-1]:
            if ratios[form, a, b] > 2:
                print(f"{name}, {form}: {times[form, a]:.3g} at {a}, {times[form, b]:.3g} at {b}")
        form, a, b = ranked[-1]
        taken, ratio = f"{times[form, a]:.3g} to {times[form, b]:.3g}", ratios[form, a, b]
        table += f"| {name} | {a:,} to {b:,} | {form} | {taken} | {ratio:.1f} |\n"
    print(table)
    if not prefixes:
        report.write(table, "cliffs")


if __name__ == "__main__":
    main()
