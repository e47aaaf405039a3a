"""A covariance's `correlation`, traced, with its derivatives."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gpustats._compiler.calling import call_traced
from gpustats._compiler.derivatives import gradient, indices_of
from gpustats._compiler.playback import Playback
from gpustats._compiler.tape import Kind, Node, Tape
from gpustats._compiler.values import Traced, TracedVector, as_traced_array, traced

PER_COLUMN = ("lengthscale", "period")  # These are held as their inverses.


class Pairs(NamedTuple):
    a: np.ndarray  # (tasks, A, D)
    b: np.ndarray  # (tasks, B, D)
    same: Any  # which are one observation; it broadcasts to (A, B)


class Correlation:
    """The tape of one class of covariance, whose axis is the columns that it sees.

    The inputs are the points "a" and "b"; "same", for whether they are one observation; "own", a
    hyperparameter by its first place among the numbers after the variance; and "weight".
    """

    def __init__(
        self,
        kind: Any,
        settings: tuple[tuple[str, Any], ...],
        sizes: tuple[int, ...],
        n_columns: int,
    ) -> None:
        self.tape = tape = Tape(n_columns)
        self.kind, self.settings = kind, dict(settings)
        self.names, self.size = kind._NAMES[1:], sum(sizes)
        self.a, self.b = (self._input(name, on_axis=True) for name in "ab")
        self.starts = [sum(sizes[:i]) for i in range(len(sizes))]
        self.inputs = [
            self._input("own", start, on_axis=size > 1, varies=size > 1)
            for start, size in zip(self.starts, sizes, strict=True)
        ]
        fields = {
            name: np.reciprocal(own) if name in PER_COLUMN else own
            for name, own in zip(self.names, self.inputs, strict=True)
        }
        stand_in = object.__new__(kind)
        fields["variance"] = self._input("variance")
        vars(stand_in).update(fields, **dict(settings), _same=self._input("same", kind=Kind.TRUTH))
        with np.errstate(all="ignore"):
            self._result = _one_number(
                call_traced(stand_in.correlation, tape, self.a, self.b), kind
            )
        (self.value,) = indices_of(tape, [self._result])
        if fields["variance"].index in tape.needed_for([self.value]):
            raise TypeError(
                f"{kind.__name__}.correlation uses self.variance. Leave that out, since the result "
                "is multiplied by the variance."
            )
        self._find_whole_sums(fields.get("lengthscale"))
        self._require_symmetry(kind.__name__)

    def _input(
        self,
        name: str,
        place: int = 0,
        on_axis: bool = False,
        varies: bool = True,
        kind: Kind = Kind.REAL,
    ) -> Any:
        return traced(self.tape, self.tape.add(Node(name, (), place, kind, varies, on_axis)))

    @functools.cached_property
    def weight(self) -> int:
        return self._input("weight").index

    @functools.cached_property
    def gradient(self) -> tuple[int, ...]:
        """The weight times the derivative by the logarithm of each hyperparameter."""
        weight, found = Traced(self.tape, self.weight), []
        for name, own in zip(self.names, self.inputs, strict=True):
            sign = -1.0 if name in PER_COLUMN else 1.0
            found += gradient(self._result, [own], weight=(sign, weight), by_logarithm=True)
        return indices_of(self.tape, found)

    @functools.cached_property
    def gradient_factors(self) -> tuple[int, ...]:
        """The same, with its two factors in place of each that is a product."""
        return tuple(factor for index in self.gradient for factor in self.factors_of(index))

    def factors_of(self, index: int) -> tuple[int, ...]:
        node = self.tape.nodes[index]
        return node.arguments if node.operation == "chain" else (index,)

    @functools.cached_property
    def slope(self) -> int:
        """The derivative by each column of the first point."""
        return indices_of(self.tape, gradient(self._result, [self.a]))[0]

    @functools.cached_property
    def is_stationary(self) -> bool:
        """Whether the points matter only through their difference."""
        points = {self.a.index, self.b.index}
        nodes = (self.tape.nodes[index] for index in self.tape.needed_for([self.value]))
        users = (node for node in nodes if points & {*node.arguments})
        return all(node.operation == "subtract" and {*node.arguments} == points for node in users)

    def _find_whole_sums(self, lengthscale: Any) -> None:
        """Finds the scaled squared distance and dot product, for which a CPU has routines."""
        self.squared_distance = self.dot_product = None
        if lengthscale is not None:
            needed, steps = self.tape.needed_for([self.value]), (self.a - self.b) / lengthscale
            sums = np.sum(steps * steps), (self.a / lengthscale) @ (self.b / lengthscale)
            self.squared_distance, self.dot_product = (
                own.index if own.index in needed else None for own in sums
            )

    def _require_symmetry(self, name: str) -> None:
        """The solvers read one triangle of a matrix, so they would not notice."""
        rng = np.random.default_rng(0)
        points = np.cumsum(rng.random((1, 5, self.tape.axis_length)), axis=1) ** 2 / 8
        own = rng.uniform(0.5, 1, (1, self.size))
        with np.errstate(all="ignore"):
            found = self.playback(own, Pairs(points, points, False))[self.value]
        matrix = np.broadcast_to(found, (1, 5, 5))[0]
        if not np.allclose(matrix, matrix.T, 1e-9, 1e-12, equal_nan=True):
            raise ValueError(f"{name}.correlation changes when its two points are swapped.")

    def playback(
        self,
        own: np.ndarray,
        pairs: Pairs,
        known: dict[int, Any] | None = None,
        later: tuple[int, ...] = (),
    ) -> Playback:
        """Over (tasks, A, B), from each task's `own` numbers and the columns that it sees."""

        def read(node: Node, span: slice | None) -> Any:
            name, start = node.operation, node.detail
            if span is None:
                return pairs.same if name == "same" else own[:, start, None, None]
            if name == "own":
                return own.T[start + span.start : start + span.stop, :, None, None]
            columns = (pairs.a if name == "a" else pairs.b).transpose(2, 0, 1)[span]
            return columns[..., None] if name == "a" else columns[:, :, None]

        return Playback(
            self.tape, read, (len(own), pairs.a.shape[1], pairs.b.shape[1]), known, later
        )


correlation_of = functools.lru_cache(maxsize=256)(Correlation)


def _one_number(result: Any, kind: type) -> Any:
    entries = as_traced_array(result)
    if entries.size != 1 or result is None:
        raise ValueError(
            f"{kind.__name__}.correlation gave {result if result is None else 'a vector'}; it must "
            "give one number. Combine the columns with np.sum, np.prod or np.linalg.norm."
        )
    return result.sum() if isinstance(result, TracedVector) else entries.item()
