"""Time one long sequence on the CPU beside hmmlearn, and rewrite its table in docs/."""

import copy
import timeit
from functools import partial

import numpy as np
from hmmlearn.hmm import CategoricalHMM

from benchmarks import report, workloads
from gpustats import hmm

N_STEPS, N_SYMBOLS = 1_000_000, 4
JOBS = {"log_likelihood": "score", "smooth": "score_samples", "viterbi": "decode", "em_step": "fit"}


def ratios(n_states: int) -> list[float]:
    """Our time over hmmlearn's, each the better of two."""
    symbols, *tables = workloads.sequences(
        np.random.default_rng(0), 1, N_STEPS, n_states, N_SYMBOLS
    )
    model = hmm.Model(*tables[:2], hmm.Categorical(tables[2]))
    peer = CategoricalHMM(n_states, n_iter=1, init_params="")
    peer.startprob_, peer.transmat_, peer.emissionprob_ = tables
    found = []
    for ours, theirs in JOBS.items():
        calls = (
            partial(getattr(hmm, ours), symbols, model, device="cpu"),
            partial(getattr(copy.deepcopy(peer), theirs), symbols.T),
        )
        our_seconds, their_seconds = (
            min(timeit.repeat(call, number=1, repeat=2)) for call in calls
        )
        found.append(our_seconds / their_seconds)
    return found


def main() -> None:
    table = f"{report.host_setting('hmmlearn')}\n\n| States | `{'` | `'.join(JOBS)}` |\n"
    table += f"|--:|{'--:|' * len(JOBS)}\n"
    for n_states in (4, 13):
        table += f"| {n_states} | {' | '.join(f'{ratio:.2f}' for ratio in ratios(n_states))} |\n"
    print(table)
    report.write(table, "hmmlearn")


if __name__ == "__main__":
    main()
