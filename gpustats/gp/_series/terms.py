"""A covariance as a sum of products, each of which has states of its own."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gpustats.gp._records import Leaf, Node, Structure, summands
from gpustats.gp._series import forms
from gpustats.gp.covariances import Linear, Matern, Oscillator, White
from gpustats.gp.model import Constant

MOST_STATES = 16  # A thread holds them all, and the driver reserves its spills for a full card.
_KINDS = Matern, Oscillator, Constant, Linear, White


class Term(NamedTuple):
    """A product. Its methods take a row of priors, whose entries may be traced or be arrays."""

    leaves: tuple[Leaf, ...]
    summand: int  # of the covariance as it was written

    def _of_kind(self, *kinds: type) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.correlation.kind in kinds]

    @property
    def size(self) -> int:
        """A white term has no states."""
        sizes = map(_size, self._of_kind(Matern, Oscillator))
        return 0 if self._of_kind(White) else math.prod(sizes)

    def deviation(self, row: Any, x: Any) -> Any:
        """The term is this times its first state."""
        factors = [np.sqrt(row[leaf.places[0].start]) for leaf in self.leaves]
        factors += [x * row[leaf.places[1].start] for leaf in self._of_kind(Linear)]
        return math.prod(factors)

    def form(self, row: Any, gap: Any) -> forms.Form:
        found = [_form(leaf, row, gap) for leaf in self._of_kind(Matern, Oscillator)]
        return functools.reduce(forms.Form.times, found or [forms.LEVEL])


def _size(leaf: Leaf) -> int:
    return 2 if leaf.correlation.kind is Oscillator else int(leaf.correlation.settings["nu"] + 0.5)


def _form(leaf: Leaf, row: Any, gap: Any) -> forms.Form:
    own = [row[places.start] for places in leaf.places[1:]]
    if leaf.correlation.kind is Oscillator:
        return forms.oscillator(gap * (2 * np.pi * own[0]), 0.5 / own[1])
    return forms.matern(_size(leaf), gap * (math.sqrt(2 * _size(leaf) - 1) * own[0]))


class Expansion(NamedTuple):
    terms: tuple[Term, ...]
    column: int  # of x
    width: int  # of a row of priors

    @property
    def size(self) -> int:
        return sum(term.size for term in self.terms)


def _products(structure: Structure) -> list[tuple[Leaf, ...]]:
    if not isinstance(structure, Node):
        return [(structure,)]
    left, right = map(_products, structure[1:])
    return left + right if structure.kind == "Plus" else [a + b for a in left for b in right]


def _count(structure: Structure) -> int:
    """Of the products, without forming them."""
    if not isinstance(structure, Node):
        return 1
    counts = map(_count, structure[1:])
    return sum(counts) if structure.kind == "Plus" else math.prod(counts)


@functools.lru_cache(maxsize=256)
def expanded(structure: Structure, n_dims: int) -> Expansion | str:
    """Or why it has no such form."""
    too_large = f"the covariance takes more than {MOST_STATES} states"
    if _count(structure) > 4 * MOST_STATES:
        return too_large
    terms = [Term(own, i) for i, part in enumerate(summands(structure)) for own in _products(part)]
    leaves = [leaf for term in terms for leaf in term.leaves]
    for leaf in leaves:
        if leaf.correlation.kind not in _KINDS:
            names = ", ".join(kind.__name__ for kind in _KINDS)
            return f"{leaf.correlation.kind.__name__} is none of {names}"
    columns = {c for leaf in leaves if leaf.places[1:] for c in leaf.columns or range(n_dims)}
    if len(columns) > 1:
        return f"the covariance sees {len(columns)} columns, and not one"
    width = max(leaf.places[-1].stop for leaf in leaves)
    found = Expansion(tuple(terms), min(columns, default=0), width)
    return too_large if found.size > MOST_STATES else found


def expansion_of(structure: Structure, n_dims: int) -> Expansion:
    if isinstance(found := expanded(structure, n_dims), str):
        raise ValueError(f"solver='series' cannot serve here, since {found}. Use solver='auto'.")
    return found
