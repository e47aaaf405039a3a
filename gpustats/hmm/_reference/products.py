"""Products of transfer matrices, in logs. A run is a row of `_records.runs_of`."""

import numpy as np

from gpustats.hmm._records import Borders, PathRule


def level_of(top: np.ndarray) -> np.ndarray:
    """What to subtract from logs whose largest is `top`: all of them may be -inf."""
    return np.where(top > -np.inf, top, 0.0)


def combine(rule: int, terms: np.ndarray, axis: int) -> np.ndarray:
    """The log of the sum of the terms' exponentials, or the largest term."""
    top = terms.max(axis=axis)
    if rule == PathRule.BEST:
        return top
    return top + np.log(np.exp(terms - np.expand_dims(level_of(top), axis)).sum(axis=axis))


def multiply(
    rule: int, runs: np.ndarray, matrices: np.ndarray, scales: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each run's product, with its largest entry moved to its scale."""
    first, counts = runs.T[:2]
    products = matrices[first]
    for place in range(1, counts.max()):
        going = counts > place
        terms = products[going][..., None] + matrices[first[going] + place, None]
        products[going] = combine(rule, terms, 2)
    levels = level_of(products.max(axis=(1, 2)))
    return products - levels[:, None, None], levels + _run_sums(scales, first)


def _run_sums(scales: np.ndarray | None, first: np.ndarray) -> np.ndarray:
    return np.zeros(len(first)) if scales is None else np.add.reduceat(scales, first)


def descend(
    rule: int,
    runs: np.ndarray,
    matrices: np.ndarray,
    scales: np.ndarray | None,
    entries: np.ndarray | None,
    messages: np.ndarray | None,
    totals: np.ndarray | None,
    ends: np.ndarray | None,
    below: Borders,
) -> None:
    """From the runs' entries and messages, writes their totals and ends, and what is `below`."""
    first, counts, entry, slot = runs.T
    places = [(counts > place, first[counts > place] + place) for place in range(counts.max())]
    if entries is not None:
        vectors, total = entries[entry], _run_sums(scales, first)
        for going, own in places:
            if below.entries is not None:
                below.entries[own] = vectors[going]
            found = combine(rule, vectors[going][..., None] + matrices[own], 1)
            level = combine(rule, found, 1)
            vectors[going], total[going] = found - level_of(level)[:, None], total[going] + level
            if below.exits is not None:
                below.exits[own] = vectors[going]
        if totals is not None:
            totals[slot] = total
        if ends is not None:
            ends[slot] = vectors
    if below.messages is not None:
        vectors = np.zeros((len(runs), matrices.shape[1])) if messages is None else messages.copy()
        for going, own in places[::-1]:
            below.messages[own] = vectors[going]
            found = combine(rule, matrices[own] + vectors[going, None], 2)
            vectors[going] = found - level_of(found.max(axis=1, keepdims=True))
    if below.exits is not None:
        both = below.exits + below.messages
        below.exits[...] = np.exp(both - combine(PathRule.SUM, both, 1)[:, None])


def rows_agree(
    found: np.ndarray,
    found_rows: np.ndarray,
    guessed: np.ndarray,
    guessed_rows: np.ndarray,
    tolerance: float,
) -> bool:
    """Large entries are logs, and may differ in proportion. NaN agrees with nothing."""
    a, b = found[found_rows], guessed[guessed_rows]
    allowed = tolerance * np.maximum(np.minimum(abs(a), abs(b)) / 4, 1)
    return bool(((a == b) | (abs(a - b) <= allowed)).all())
