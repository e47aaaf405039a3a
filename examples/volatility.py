"""Finds when a series was calm and when it was turbulent, under a model written here.

    python examples/volatility.py [levels.csv]

The file has a header, and two columns: a label such as a date, and a level such as a price.
Without a file, the series is quarterly US real GDP from statsmodels' macrodata.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpustats import smc

N_SPANS = 10


class State(NamedTuple):
    log_deviation: Any


def initial(rng: Any, p: Any) -> State:
    return State(rng.normal(p.usual, p.step / np.sqrt(1 - p.memory**2)))


def drift(state: State, p: Any) -> smc.Normal:
    return smc.Normal(p.usual + p.memory * (state.log_deviation - p.usual), p.step)


def transition(state: State, rng: Any, p: Any, t: Any) -> State:
    return State(rng.draw(drift(state, p)))


def transition_logpdf(new: State, state: State, p: Any, t: Any) -> Any:
    return drift(state, p).logpdf(new.log_deviation)


def observe(state: State, p: Any, t: Any) -> smc.Distribution:
    return smc.StudentT(8, p.growth, np.exp(state.log_deviation))


def examine(
    changes: np.ndarray, n_chains: int = 16, n_draws: int = 200
) -> tuple[smc.PMMHResult, np.ndarray]:
    """The parameters' posterior, and (T, paths) draws of the scale of each step's change."""
    centre, spread = np.nanmean(changes), np.nanstd(changes)
    start = {"growth": centre, "usual": np.log(spread), "memory": 0.9, "step": 0.15}
    model = smc.Model(initial, transition, observe, start, transition_logpdf=transition_logpdf)
    prior = {
        "growth": smc.Normal(centre, spread),
        "usual": smc.Normal(start["usual"], 1),
        "memory": smc.Beta(18, 2),
        "step": smc.Gamma(2, 0.1),
    }
    lengths = {"n_chains": n_chains, "n_warmup": n_draws // 2, "n_draws": n_draws}
    chains = smc.pmmh(changes, model, prior, n_particles=128, rng=0, **lengths)

    # One smoother for each chain's last draw, so the paths carry the parameters' uncertainty too.
    models = model.replace(**{name: draws[:, -1] for name, draws in chains.draws.items()})
    paths = smc.smooth(changes, models, n_particles=256, n_paths=32, rng=1)["log_deviation"].paths
    return chains, np.exp(np.concatenate(paths, axis=1))


def read_levels(path: Path | None) -> tuple[np.ndarray, np.ndarray]:
    if path is None:
        from statsmodels.datasets import macrodata

        table = macrodata.load_pandas().data
        return np.array([f"{year:.0f}" for year in table["year"]]), table["realgdp"].to_numpy()
    columns = np.genfromtxt(path, str, delimiter=",", skip_header=1, usecols=(0, 1), ndmin=2)
    levels = np.where(columns[:, 1] == "", "nan", columns[:, 1]).astype(float)
    if len(levels) <= N_SPANS or (levels <= 0).any():
        raise SystemExit(f"{path} needs more than {N_SPANS} levels, all positive.")
    return columns[:, 0], levels


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("levels", nargs="?", type=Path)
    labels, levels = read_levels(parser.parse_args().levels)
    chains, scales = examine(100 * np.diff(np.log(levels)))

    print("Posterior medians, with 90% intervals")
    for name, draws in chains.draws.items():
        print(
            "  {:8}{:7.2f}  ({:.2f} to {:.2f})".format(name, *np.quantile(draws, [0.5, 0.05, 0.95]))
        )
    print("The scale of a step's change, in percent")
    for span in np.array_split(np.arange(len(scales)), N_SPANS):
        found = np.quantile(scales[span].mean(axis=0), [0.5, 0.05, 0.95])
        print("  {} to {}{:7.2f}  ({:.2f} to {:.2f})".format(*labels[span[[0, -1]] + 1], *found))


if __name__ == "__main__":
    main()
