"""Segments a genome by its GC content, with a hidden Markov model of its bases.

    python examples/genome.py [genome.fa] [--states 2]

The FASTA file may be gzipped, and each of its records is a sequence. Without a file, a genome with
known segments is simulated.
"""

import argparse
import gzip
import itertools
from pathlib import Path

import numpy as np

import gpustats
from gpustats import hmm

BASES, UNKNOWN = b"ACGT", 255
LISTED = 20  # segments


def read_fasta(path: Path) -> dict[str, np.ndarray]:
    """Each record's bases as 0 to 3. Any other letter, such as N, is UNKNOWN."""
    codes = np.full(256, UNKNOWN, np.uint8)
    codes[list(BASES)] = codes[list(BASES.lower())] = range(4)
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if not text.lstrip().startswith(b">"):
        raise SystemExit(f"{path} is not a FASTA file: it does not begin with '>'.")
    records = {}
    for number, record in enumerate(text.lstrip()[1:].split(b"\n>"), 1):
        header, _, lines = record.partition(b"\n")
        name = b"".join(header.split()[:1]).decode(errors="replace")
        name = name if name and name not in records else f"record {number}"
        records[name] = codes[np.frombuffer(lines.translate(None, b" \r\n"), np.uint8)]
    return records


def simulated_genome() -> hmm.Simulation:
    bases = hmm.Categorical([[0.31, 0.19, 0.19, 0.31], [0.21, 0.29, 0.29, 0.21]])
    return hmm.simulate(
        hmm.Model([1, 0], [[0.9998, 0.0002], [0.0005, 0.9995]], bases), 50_000, rng=0
    )


def segment(records: dict[str, np.ndarray], n_states: int) -> tuple[hmm.Fit, list[np.ndarray]]:
    rows, lengths = gpustats.pack(list(records.values()))
    options = {"emission": hmm.Categorical, "n_symbols": 4, "missing": UNKNOWN, "lengths": lengths}
    fit = hmm.fit(rows, n_states, rng=0, **options)
    return fit, gpustats.unpack(hmm.viterbi(rows, fit.model, lengths=lengths).path, lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fasta", nargs="?", type=Path)
    parser.add_argument("--states", type=int, default=2)
    options = parser.parse_args()
    if options.fasta and not options.fasta.is_file():
        parser.error(f"there is no file {options.fasta}")
    records = read_fasta(options.fasta) if options.fasta else {"simulated": simulated_genome()[0]}
    fit, paths = segment(records, options.states)

    content = fit.model.emission.probabilities[:, 1:3].sum(axis=1)
    print(f"Log-likelihood {fit.log_likelihood:.2f} on {gpustats.default_device()}.")
    for name, path in zip(records, paths, strict=True):
        edges = np.flatnonzero(np.diff(path, prepend=-1, append=-1))
        print(f"{name}: {len(path):,} bases in {max(len(edges) - 1, 0):,} segments")
        for first, stop in itertools.pairwise(edges[: LISTED + 1]):
            state = path[first]
            print(f"{first + 1:>14,} to {stop:>12,}  state {state}, {content[state]:.0%} GC")


if __name__ == "__main__":
    main()
