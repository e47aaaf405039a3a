"""Fit saturation curves beside a loop over `curve_fit`, and record that in docs/performance.md."""

import argparse

import numpy as np
from scipy.optimize import curve_fit

from benchmarks import report
from benchmarks.timing import seconds
from gpustats import infer
from gpustats.distributions import Normal

COUNT, DOSES, START = 10_000, np.geomspace(0.01, 1, 12), {"top": 200, "half": 0.05}


def rate(dose: np.ndarray, top: np.ndarray, half: np.ndarray) -> np.ndarray:
    return top * dose / (half + dose)


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m benchmarks.beside_scipy", description=__doc__
    ).parse_args()
    rng = np.random.default_rng(0)
    y = rng.normal(
        rate(DOSES, *rng.uniform([[100], [0.03]], [[300], [0.3]], (2, COUNT))[..., None]), 5
    )
    model = infer.Model(
        lambda p: Normal(rate(p.dose, p.top, p.half), p.sigma), START | {"sigma": 1}, ["dose"]
    )

    def ours(n_init: int | None = None) -> np.ndarray:
        fit = infer.fit(
            y, model, covariates={"dose": DOSES}, n_init=n_init, progress=False, device="cpu"
        )
        return np.array([fit.parameters[name] for name in START]).T

    def theirs() -> np.ndarray:
        return np.array([curve_fit(rate, DOSES, row, [*START.values()])[0] for row in y])

    gap = abs(ours() / theirs() - 1).max()
    times = [
        np.median([seconds(call) for _ in range(5)]) for call in (ours, lambda: ours(1), theirs)
    ]
    text = (
        f"{report.host_setting('scipy')}\n\n{COUNT:,} curves take {times[0]:.2f} s by default, and "
        f"{times[1]:.2f} s from one start. The loop takes {times[2]:.2f} s, and its estimates are "
        f"within a share {gap:.0e} of ours.\n"
    )
    print(text)
    report.write(text, "curves")


if __name__ == "__main__":
    main()
