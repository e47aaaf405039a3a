"""The generator from which a distribution makes its draws, over arrays or on a tape."""

import math
from typing import Any

import numpy as np

from gpustats._compiler.tape import Kind, Node, Tape
from gpustats._compiler.values import Traced, entrywise, index_on
from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats.distributions._formulas import where
from gpustats.distributions._noise import Noise, Words


class Draws:
    """Its methods are NumPy's, with no `size`: each gives one number for every draw wanted."""

    def random(self) -> Any:
        return self._standard("uniform")

    def standard_normal(self) -> Any:
        return self._standard("normal")

    def standard_exponential(self) -> Any:
        return self._standard("exponential")

    def standard_gamma(self, shape: ArrayLike) -> Any:
        larger, exponent = self.gamma_parts(shape)
        return larger * np.exp(exponent)

    def poisson(self, lam: ArrayLike) -> Any:
        return self._by_rejection("poisson", lam)

    def binomial(self, n: ArrayLike, p: ArrayLike) -> Any:
        return self._by_rejection("binomial", n, p)

    def vonmises(self, mu: ArrayLike, kappa: ArrayLike) -> Any:
        """Within pi of `mu`."""
        return mu + self._by_rejection("von_mises", kappa)

    def draw(self, distribution: Any) -> Any:
        """From another distribution."""
        return distribution._checked_draw(self)

    def gamma_parts(self, shape: Any) -> tuple[Any, Any]:
        """(g, e) such that ``g exp(e)`` is a gamma draw, which may be too small for a float."""
        small = shape < 1
        larger = self._by_rejection("gamma", where(small, shape + 1, shape))
        return larger, where(small, self.standard_exponential() * np.divide(-1, shape), 0)

    def _standard(self, kind: str) -> Any:
        raise NotImplementedError

    def _by_rejection(self, kind: str, *parameters: ArrayLike) -> Any:
        raise NotImplementedError


class ArrayDraws(Draws):
    def __init__(self, key: np.uint64, shape: Shape) -> None:
        self._noise = Noise(key, np.arange(math.prod(shape)), 1, 0, 1)
        self._shape, self._words = shape, Words()

    def _standard(self, kind: str) -> np.ndarray:
        return self._noise.standard(kind, self._words.take(kind)).reshape(self._shape)

    def _by_rejection(self, kind: str, *parameters: ArrayLike) -> np.ndarray:
        columns = (np.broadcast_to(values, self._shape).reshape(-1, 1) for values in parameters)
        return self._noise.sample(kind, self._words.site(), *columns).reshape(self._shape)


class TracedDraws(Draws):
    def __init__(self, tape: Tape, words: Words, shape: Shape) -> None:
        self._tape, self._words, self._blank = tape, words, np.zeros(shape)

    def _standard(self, kind: str) -> Any:
        def draw(_: float) -> Traced:
            node = Node(kind, (), self._words.take(kind), Kind.REAL, True)
            return Traced(self._tape, self._tape.add(node))

        return entrywise(draw, self._blank)

    def _by_rejection(self, kind: str, *parameters: ArrayLike) -> Any:
        tape, gives = self._tape, Kind.COUNT if kind in ("poisson", "binomial") else Kind.REAL

        def draw(_: float, *values: Any) -> Traced:
            arguments = tuple(tape.as_number(index_on(tape, value)) for value in values)
            return Traced(tape, tape.add(Node(kind, arguments, self._words.site(), gives, True)))

        return entrywise(draw, self._blank, *parameters)
