"""One bootstrap filter of the `particles` library, with moments. beside_particles.py runs this."""

import json
import sys
import timeit
from importlib.metadata import version
from typing import Any

import numpy as np
import particles
from particles import collectors, state_space_models
from scipy import stats


class Epidemic(particles.FeynmanKac):
    def __init__(self, counts: np.ndarray, parameters: dict[str, Any]) -> None:
        super().__init__(len(counts))
        self.counts, self.p, self.rng = counts, parameters, np.random.default_rng(0)

    def M0(self, n_particles: int) -> np.ndarray:
        return self.M(0, np.tile([self.p["population"] - 1, 1], (n_particles, 1)))

    def M(self, t: int, states: np.ndarray) -> np.ndarray:
        (susceptible, infected), p, h = states.T, self.p, 1 / self.p["n_substeps"]
        for _ in range(p["n_substeps"]):
            cases = self.rng.binomial(
                susceptible, -np.expm1(-h * p["beta"] / p["population"] * infected)
            )
            recoveries = self.rng.binomial(infected, -np.expm1(-h * p["gamma"]))
            susceptible, infected = susceptible - cases, infected + cases - recoveries
        return np.stack([susceptible, infected], axis=1)

    def logG(self, t: int, earlier: np.ndarray, states: np.ndarray) -> np.ndarray:
        size = self.p["size"]
        return stats.nbinom.logpmf(self.counts[t], size, size / (size + states[:, 1] + 1e-6))


def main() -> None:
    name, parameters, series, n_particles = json.loads(sys.argv[1])
    if name == "epidemic":
        model = Epidemic(np.array(series), parameters)
    else:
        model = state_space_models.Bootstrap(state_space_models.StochVol(**parameters), series)

    def run() -> float:
        algorithm = particles.SMC(fk=model, N=n_particles, collect=[collectors.Moments()])
        algorithm.run()
        return algorithm.logLt

    estimate = run()
    versions = f"particles {version('particles')}, numpy {version('numpy')}"
    print(json.dumps([min(timeit.repeat(run, number=1, repeat=3)), estimate, versions]))


if __name__ == "__main__":
    main()
