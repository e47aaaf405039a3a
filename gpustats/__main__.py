"""`python -m gpustats`: the versions, the device, and a small check of each family on it."""

import platform
import sys
from collections.abc import Callable

import numpy as np
import scipy

import gpustats
from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._runtime import detection, device


def _normal() -> bool:
    z, log_q = normal.sample(np.zeros((100, 3)), 0.0, rng=0)
    return np.allclose(log_q, -0.5 * (z**2 + np.log(2 * np.pi)).sum(axis=1)) and 0.8 < z.std() < 1.2


def _mixture() -> bool:
    start = mixture.Model([0.5, 0.5], [-20, 20], np.ones((2, 1, 1)))
    model, _ = mixture.em_step([-11, -9, 9, 13], start, reg_covar=0)
    return np.allclose([model.means.ravel(), model.covariances.ravel()], [[-10, 11], [1, 4]])


def _hmm() -> bool:
    """The second coin's probability underflows long before it proves to be the one."""
    model = hmm.Model([0.5, 0.5], np.eye(2), hmm.Categorical([[1, 0], [0.1, 0.9]]))
    return np.allclose(hmm.log_likelihood([0] * 330 + [1], model), np.log(0.45) + 330 * np.log(0.1))


def _gp() -> bool:
    found = [
        gp.log_marginal_likelihood([0, 1, 2], [0, 1, 0], gp.RBF(), noise=0.1, solver=solver)
        for solver in ("auto", "cusolver")
    ]
    return np.allclose(found, -3.493578)


def _smc() -> bool:
    series, walk = [0.5, -0.3, 1, 2], smc.LinearGaussian(1, 1, 1, 1, 0, 0)
    exact = smc.kalman_filter(series, walk).log_likelihood
    return np.allclose(smc.filter(series, walk, rng=0).log_likelihood, exact, atol=0.25)


def _kalman() -> bool:
    """At its own step each value counts twice as much as the other."""
    return np.allclose(kalman.smooth([1, 4], kalman.structural()).mean.ravel(), [2, 3])


def _infer() -> bool:
    fit = infer.fit([1, 5], infer.Model(lambda p: distributions.Poisson(p.rate), {"rate": 1}))
    return np.allclose([fit.parameters["rate"], fit.standard_errors()["rate"] ** 2], [3, 1.5], 1e-4)


CHECKS = {
    "normal": _normal,
    "mixture": _mixture,
    "hmm": _hmm,
    "gp": _gp,
    "smc": _smc,
    "kalman": _kalman,
    "infer": _infer,
}


def _outcome(check: Callable[[], bool]) -> str:
    try:
        return "ok" if check() else "FAILED: wrong answer"
    except Exception as error:  # The other families are still worth hearing about.
        return f"FAILED: {type(error).__name__}: {error}"


def main() -> int:
    print(f"gpustats {gpustats.__version__} on Python {platform.python_version()}")
    cupy = device.cupy.__version__ if device.cupy else "absent"
    print(f"NumPy {np.__version__}, SciPy {scipy.__version__}, CuPy {cupy}")
    try:
        print(f"Device: {detection.describe()}")
    except (ValueError, RuntimeError) as error:
        print(f"No device: {error}")
        return 1
    failures = 0
    for name, check in CHECKS.items():
        outcome = _outcome(check)
        failures += outcome != "ok"
        print(f"{name:8} {outcome}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
