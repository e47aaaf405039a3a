"""Time one filter on the CPU beside `particles`, or PMMH on the GPU, and rewrite docs/.

`particles` pins an old NumPy, so it runs under the Python of an environment of its own:

    python -m benchmarks.beside_particles cpu PYTHON
    python -m benchmarks.beside_particles pmmh
"""

import argparse
import json
import subprocess
import timeit
from functools import partial

import numpy as np

from benchmarks import report, workloads
from benchmarks.timing import seconds
from gpustats import smc
from gpustats._runtime import device

VOLATILITY = {"mu": -1.0, "rho": 0.95, "sigma": 0.2}
SIZES = (100, 1000, 10_000, 100_000)


def returns(n_steps: int) -> np.ndarray:
    model = smc.stochastic_volatility(**VOLATILITY)
    return smc.simulate(model, n_steps, rng=0, device="cpu").observations


def beside_particles(python: str) -> None:
    problems = {
        "volatility": (smc.stochastic_volatility(**VOLATILITY), VOLATILITY, returns(200)),
        "epidemic": (
            smc.sir(**workloads.SIR),
            workloads.SIR,
            workloads.outbreaks(np.random.default_rng(0), 1, 0, 14)[0][0].astype(float),
        ),
    }
    rows = ""
    for name, (model, parameters, series) in problems.items():
        rows += f"| {name}, T {len(series)} |"
        for size in SIZES:
            ours = partial(smc.filter, series, model, n_particles=size, rng=0, device="cpu")
            job = json.dumps([name, parameters, series[:, 0].tolist(), size])
            output = subprocess.check_output([python, "-m", "benchmarks.with_particles", job])
            their_seconds, their_estimate, versions = json.loads(output)
            if not abs(ours().log_likelihood - their_estimate) < 30 / size**0.5:
                raise AssertionError(f"{name}: the two libraries' likelihoods differ")
            rows += f" {min(timeit.repeat(ours, number=1, repeat=3)) / their_seconds:.2f} |"
        rows += "\n"
    header = f"| Model |{''.join(f' P {size:,} |' for size in SIZES)}\n|---|{'--:|' * len(SIZES)}\n"
    _publish(f"{report.host_setting('scipy')} Theirs: {versions}.\n\n{header}{rows}", "particles")


def pmmh() -> None:
    prior = {"mu": smc.Normal(0, 2), "rho": smc.Beta(9, 1), "sigma": smc.Gamma(2, 0.25)}
    options = {"n_chains": 512, "n_particles": 512, "rng": 0, "device": "cuda", "progress": False}
    series, model = returns(750).astype(np.float32), smc.stochastic_volatility()
    run = partial(smc.pmmh, series, model, prior, **options)
    run(n_warmup=8, n_draws=8)
    drawing, found = seconds(partial(run, n_warmup=0, n_draws=500)), []
    warming = seconds(lambda: found.append(run(n_warmup=250, n_draws=250)))
    for name, draws in found[0].draws.items():
        if not abs(draws.mean() - VOLATILITY[name]) < 4 * draws.std():
            raise AssertionError(f"{name} is {draws.mean()}, not {VOLATILITY[name]}")
    _publish(
        f"{report.setting(device.current_card().name, device.cupy.__version__, [])}\n"
        f"500 draws take {drawing:.2f} s. With half of them as warm-up they take {warming:.2f} s, "
        f"and {found[0].acceptance_rate.mean():.0%} are accepted.\n",
        "pmmh",
    )


def _publish(text: str, place: str) -> None:
    print(text)
    report.write(text, place)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    jobs = parser.add_subparsers(dest="job", required=True)
    jobs.add_parser("cpu").add_argument("python")
    jobs.add_parser("pmmh")
    options = parser.parse_args()
    beside_particles(options.python) if options.job == "cpu" else pmmh()


if __name__ == "__main__":
    main()
