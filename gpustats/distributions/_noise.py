"""The random numbers of particles, in NumPy. The twin of kernels/distributions/draws.cuh."""

import numpy as np

from gpustats._runtime import philox
from gpustats._runtime.arrays import ArrayLike
from gpustats.distributions._samplers import SAMPLERS, Counters

# Few particles draw for several steps at once, up to this many numbers, to spare NumPy's overhead.
_DRAWN_TOGETHER = 2**13


class Words:
    """Deals out the words of a step. Word w is number w % 4 of site w // 4."""

    def __init__(self, first_site: int = 0) -> None:
        self._sites, self._next = first_site, 0
        self._spare_normal: int | None = None

    def site(self) -> int:
        """A whole site, for a sampler that rejects."""
        self._sites += 1
        return self._sites - 1

    def take(self, kind: str) -> int:
        """The word of a uniform, exponential or normal. Two normals share a pair of words."""
        if kind == "normal" and self._spare_normal is not None:
            word, self._spare_normal = self._spare_normal, None
            return word
        word = self._next + (kind == "normal") * (self._next % 2)
        word = word if word % 4 else 4 * self.site()
        self._next = word + 1
        if kind == "normal":
            self._spare_normal, self._next = word + 1, word + 2
        return word


class Noise:
    """The (B, P) draws of step number `i` of `n_steps`, counted from each member's first step."""

    def __init__(
        self,
        key: np.uint64,
        members: np.ndarray,
        n_items: int,
        first_steps: ArrayLike,
        n_steps: int,
    ) -> None:
        self.shape, self.i = (len(members), n_items), 0
        self._key, self._members, self._items = key, members[:, None], np.arange(n_items)
        self._first_steps, self._n_steps = np.reshape(first_steps, (-1, 1)), n_steps
        self._together = max(_DRAWN_TOGETHER // max(len(members) * n_items, 1), 1)
        self._start = 0
        self._kept: dict[tuple[str, int], np.ndarray] = {}

    def standard(self, kind: str, word: int) -> np.ndarray:
        """A uniform, exponential or normal."""
        self._catch_up()
        if (drawn := self._kept.get((kind, word))) is None:
            words, at = self._words(word // 4), word % 4
            if kind == "normal":
                drawn = philox.normal_of_pair(words[at & 2], words[at | 1], at & 1)
            else:
                drawn = getattr(philox, kind)(words[at])
            if self._together > 1:
                self._kept[kind, word] = drawn
        return drawn[self.i - self._start]

    def sample(self, kind: str, site: int, *parameters: ArrayLike) -> np.ndarray:
        """A draw by one of the SAMPLERS."""

        def flat(values: ArrayLike) -> np.ndarray:
            return (
                values if np.shape(values) == self.shape else np.full(self.shape, values)
            ).ravel()

        counts = self._members, self._items, self._first_steps + self.i
        member, item, step = (part.reshape(()) if part.size == 1 else flat(part) for part in counts)
        self._catch_up()
        ahead = (
            self._words(site)[:, self.i - self._start].reshape(4, -1)
            if self._together > 1
            else None
        )
        counters = Counters(self._key, member, item, step, site, ahead)
        return SAMPLERS[kind](counters, *map(flat, parameters)).reshape(self.shape)

    def _catch_up(self) -> None:
        if not 0 <= self.i - self._start < self._together:
            self._start, self._kept = self.i, {}

    def _words(self, site: int) -> np.ndarray:
        if ("words", site) not in self._kept:
            if self._together == 1:  # Many particles keep only the latest site.
                self._kept = {}
            ahead = np.arange(self._start, min(self._start + self._together, self._n_steps))
            steps = self._first_steps + ahead[:, None, None]
            self._kept["words", site] = philox.planes_at(
                self._key, self._members, self._items, steps, philox.Site.PARTICLE + site
            )
        return self._kept["words", site]
