"""Tracing one stage: a log density with its derivatives, or what else a model says of a row."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpustats._compiler.derivatives import gradient, hessian, indices_of
from gpustats._compiler.rewrites import is_never_finite
from gpustats._compiler.tape import Kind, Node, Tape
from gpustats._compiler.values import Traced, apply, as_traced_array
from gpustats.distributions import Distribution, VonMises, ZeroInflated
from gpustats.distributions._draws import TracedDraws
from gpustats.distributions._formulas import normal_quantile
from gpustats.distributions._noise import Words
from gpustats.infer._outline import Argument, Outline, data_on
from gpustats.infer._records import MOST_NARROW, Stage, Survey, Term

Prior = tuple[
    tuple[int, int], ...
]  # nodes, each after the number of values of "element" to sum over

# In a logarithm or a logit, a row's curvature counts as at least this share of its slope. So no
# step of scoring goes much further than its reciprocal.
_LEAST_BEND = 0.2
_DEEPEST_SUM = 8  # in which constant terms are looked for
_RESIDUAL_SITE = 2**15  # far from those of the draws, so that one seed can serve both


class _RowTape(Tape):
    """It has the rewrites with which a yes or a no takes one logistic function, and not four."""

    def apply(self, name: str, *arguments: int) -> int:
        first, last = self.nodes[arguments[-2 % len(arguments)]], self.nodes[arguments[-1]]
        if name == "where" and first.operation == last.operation in ("log_expit", "log_ndtr"):
            either = self.apply(name, arguments[0], *first.arguments, *last.arguments)
            return self.apply(first.operation, either)
        is_certain = (name, self.value_of(arguments[-1])) in (
            ("greater_equal", 0),
            ("less_equal", 1),
        )
        if is_certain and first.operation in ("expit", "ndtr"):
            return self.apply("equal", *first.arguments, *first.arguments)
        return super().apply(name, *arguments)


class Tracing:
    """It has a tape of its own, so a stage is the same whichever others were traced before it."""

    def __init__(
        self, outline: Outline, tape: Tape, prior: Prior, free: tuple[int, ...], weighted: bool
    ) -> None:
        self.outline, self.free, self.is_narrow = outline, free, len(free) <= MOST_NARROW
        self._tape = tape = _RowTape.after(tape)
        self._priors = [(count, Traced(tape, node)) for count, node in prior]
        self._y = data_on(tape, len(outline.covariates), outline.n_channels)
        self._weight = data_on(tape, len(outline.covariates) + 1, 1)[0] if weighted else 1.0
        self._seen: Any = ~np.all(np.isnan(as_traced_array(self._y))) & (self._weight != 0)
        self._leaves, self._places = self._find_leaves()

    def deviations(self) -> tuple[int, ...]:
        """The places among the free entries of those that are themselves a normal's deviation."""
        nodes = (
            self._tape.nodes[a.node] for a in self.outline.arguments if _link_of(a) == "deviation"
        )
        own = {node.detail for node in nodes if node.operation == "parameter"}
        return tuple(i for i, k in enumerate(self.free) if k in own)

    def stepwise(self) -> tuple[int, ...]:
        """The places of those that the density reads only in comparisons, or after rounding."""
        (value,) = indices_of(self._tape, [self._value()])
        slopes, size = gradient(Traced(self._tape, value), self._leaves), len(self.free)
        read = {*self._tape.needed_for([value], {leaf.index for leaf in self._leaves[size:]})}
        return tuple(
            i for i in range(size) if self._leaves[i].index in read and not _counts(slopes[i])
        )

    # The stages that are summed over a member's rows.

    def survey(self) -> Stage:
        """The entries of `Survey`."""
        counts = self._weight, 1.0
        rows = self._in_order([self._weight * self._guarded(self._value()), *counts])
        return self._stage(rows, lambda own: self._in_order([own], Survey.PRIOR), Survey.COUNT)

    def slopes(self) -> Stage:
        """The value, then the gradient."""
        row = self._first_order(self._weight * self._value())
        return replace(self._stage(row, self._first_order, 1 + len(self.free)), has_slopes=True)

    def newton(self) -> Stage:
        """Those, then minus the Hessian: its lower triangle, or its column "direction"."""
        return self._second_order(self._curvature(self._weight * self._value()))

    def scoring(self) -> Stage:
        """The same with a curvature that is never negative: the Gauss-Newton matrix, which for
        normal errors and canonical links is Fisher's information."""
        totals: dict[int, Any] = {}
        terms = []
        for link, bend in self._links():
            slopes = gradient(link, self._leaves)
            if self.is_narrow:
                scaled = [apply("chain", bend, own) if _counts(own) else 0.0 for own in slopes]
                pairs = ((a, b) for i, a in enumerate(scaled) for b in slopes[: i + 1])
                for slot, (a, b) in enumerate(pairs):
                    if _counts(a) and _counts(b):
                        totals[slot] = totals.get(slot, 0.0) + apply("chain", a, b)
            else:
                along = apply("chain", bend, self._along_direction(slopes))
                products = [apply("chain", along, own) if _counts(own) else 0.0 for own in slopes]
                terms += self._scattered(products, 1 + len(self.free))
        for slot, total in totals.items():
            terms += self._in_order([total], 1 + len(self.free) + slot)
        return self._second_order(terms)

    # The stages that give some numbers for each row.

    def log_densities(self) -> Stage:
        """0 for a row that does not count."""
        return self._each_row([self._value()], self._seen)

    def arguments(self) -> Stage:
        """Those of the outline, in order."""
        return self._each_row([self._as_it_is(own) for own in self.outline.arguments])

    def draws(self) -> Stage:
        words, entries = Words(), list[Any]()
        for distribution, _ in self.outline.shared_out(self._as_it_is, self._y):
            drawn = TracedDraws(self._tape, words, distribution.batch_shape).draw(distribution)
            entries += as_traced_array(drawn).flat
        return self._each_row(entries)

    def residuals(self) -> Stage:
        words, entries = Words(_RESIDUAL_SITE), list[Any]()
        for distribution, y in self.outline.shared_out(self._as_it_is, self._y):
            share = TracedDraws(self._tape, words, np.shape(y)).random()
            entries += as_traced_array(_normal_score(distribution, y, share)).flat
        return self._each_row(entries)

    def _as_it_is(self, argument: Argument) -> Traced:
        return Traced(self._tape, argument.node)

    def _value(self, stand_in: Any = None) -> Any:
        """A row's log density, without the channels that it lacks."""
        total, method = 0, "_logpdf_of_seen" if len(self._y) > 1 else "_checked_logpdf"
        for distribution, y in self.outline.shared_out(stand_in or self._as_it_is, self._y):
            total = total + np.sum(getattr(distribution, method)(y))
        return total

    def _guarded(self, value: Any) -> Any:
        """NaN if any input is unusable. A comparison with a covariate would hide that."""
        is_sound: Any = self._weight >= 0
        for number, shape in enumerate(self.outline.covariates.values()):
            for entry in data_on(self._tape, number, math.prod(shape)):
                is_sound = is_sound & np.isfinite(entry)
        return np.where(is_sound, value, np.nan)

    def _find_leaves(self) -> tuple[list[Traced], list[Any]]:
        """What derivatives are taken by, and each one's place among the free entries.

        A look-up in a table of them is a leaf too, with a traced place. So a row of one group costs
        the same however many groups there are.
        """
        tape, entries = self._tape, self.outline.traced_parameters(self._tape)
        leaves, places = [entries[k] for k in self.free], list[Any](range(len(self.free)))
        place_of = {leaf.index: i for i, leaf in enumerate(leaves)}
        for index, node in enumerate(tape.nodes.copy()) if not self.is_narrow else ():
            if node.operation == "look_up":
                own = [place_of.get(entry, -1) for entry in tape.nodes[node.arguments[0]].arguments]
                if min(own) >= 0 and len({*np.diff(own)}) == 1:
                    leaves.append(leaf := Traced(tape, index))
                    place = own[0] + (own[1] - own[0]) * Traced(tape, node.arguments[1])
                    places.append(np.where(np.isnan(leaf), 0, place))
        return leaves, places

    def _links(self) -> Iterable[tuple[Traced, Any]]:
        """Each traced argument of the distributions, with minus the row's curvature by it.

        A positive one counts in its logarithm and a probability in its logit, where densities are
        nearer to parabolas. The density is traced anew on copies of the arguments, since the tape
        simplifies across the originals.
        """
        tape, found = self._tape, dict[int, tuple[Traced, Traced, str]]()

        def copied(argument: Argument) -> Any:
            operation, operands = tape.nodes[argument.node][:2]
            is_linked = operation in ("exp", "expit")
            link = Traced(tape, operands[0] if is_linked else argument.node)
            copy = apply("widen", link)
            found[link.index] = link, copy, "linked" if is_linked else _link_of(argument)
            return apply(operation, copy) if is_linked else copy

        value = self._weight * self._value(copied)
        for x, copy, link in found.values():
            (slope,) = gradient(value, [copy])
            (bend,) = gradient(slope, [copy])
            if link == "deviation":  # A step then lands near the residuals' own, from any start.
                size = np.sqrt(np.maximum(1 + x * slope / self._weight, 0))
                bend = self._weight * (1 + size) / (x * x)
            elif link == "log":
                bend, slope = bend + slope / x, slope / x
            elif link == "logit":
                slope = slope / (x * (1 - x))
                bend = bend + slope * (1 - 2 * x)
            if link in ("log", "logit", "linked"):
                bend = np.maximum(abs(bend), _LEAST_BEND * abs(slope))
            elif not _counts(bend):  # A density such as Laplace's is straight but for a kink.
                bend = slope * slope
            yield x, np.where(np.isfinite(bend), abs(bend), 0)

    def _along_direction(self, slopes: Sequence[Any]) -> Any:
        node = Node("direction", (), None, Kind.COUNT, False)
        direction = Traced(self._tape, self._tape.add(node))
        total: Any = 0.0
        for place, slope in zip(self._places, slopes, strict=True):
            if _counts(slope):
                total = total + np.where(direction == place, slope, 0)
        return total

    def _first_order(self, value: Any) -> list[Term]:
        return self._in_order([value]) + self._scattered(gradient(value, self._leaves), 1)

    def _curvature(self, value: Any) -> list[Term]:
        if self.is_narrow:
            entries = [entry for row in hessian(-value, self._leaves) for entry in row]
            return self._in_order(entries, 1 + len(self.free))
        along = self._along_direction(gradient(value, self._leaves))
        return self._scattered(gradient(along, self._leaves, weight=-1.0), 1 + len(self.free))

    def _second_order(self, curvature: list[Term]) -> Stage:
        """Its value lacks the terms that no parameter changes, such as a count's factorial."""
        (value,) = indices_of(self._tape, [self._value()])
        size, row = len(self.free), self._first_order(self._weight * _changing(self._tape, value))
        width = 1 + size + (size * (size + 1) // 2 if self.is_narrow else size)
        stage = self._stage(
            row + curvature, lambda own: self._first_order(own) + self._curvature(own), width
        )
        return replace(stage, has_slopes=True)

    def _in_order(self, values: Sequence[Any], first: int = 0) -> list[Term]:
        nodes = indices_of(self._tape, values)
        return [Term(first + i, None, nodes[i]) for i, own in enumerate(values) if _counts(own)]

    def _scattered(self, slopes: Sequence[Any], first: int) -> list[Term]:
        """From one for each leaf."""
        size = len(self.free)
        found = self._in_order(slopes[:size], first)
        for place, slope in zip(self._places[size:], slopes[size:], strict=True):
            if _counts(slope):
                found.append(Term(first, *indices_of(self._tape, [place, slope])))
        return found

    def _stage(
        self, row: list[Term], of_prior: Callable[[Any], list[Term]], width: int, seen: Any = None
    ) -> Stage:
        (mask,) = indices_of(self._tape, [self._seen if seen is None else seen])
        prior = [(count, tuple(of_prior(value))) for count, value in self._priors]
        sizes = self.outline.parameters.size, self.free, width
        return Stage(self._tape, _widths(self.outline), *sizes, mask, tuple(row), tuple(prior))

    def _each_row(self, values: Sequence[Any], seen: Any = True) -> Stage:
        values = [np.where(seen, self._guarded(value), 0) for value in values]
        return self._stage(self._in_order(values), lambda _: [], len(values), seen=1.0)


def _changing(tape: Tape, index: int) -> Any:
    """A sum without its terms that read no parameter. They are finite, if it ever is."""

    def changes(index: int) -> bool:
        return any(tape.nodes[i].operation == "parameter" for i in tape.needed_for([index]))

    def without(index: int, depth: int) -> Any:
        name, arguments = tape.nodes[index][:2]
        if not changes(index):
            return 0.0
        if depth and name in ("add", "subtract", "negative"):
            return apply(name, *(without(own, depth - 1) for own in arguments))
        if depth and name == "where" and is_never_finite(tape, arguments[2]):
            condition, _, other = (Traced(tape, own) for own in arguments)
            return np.where(condition, without(arguments[1], depth - 1), other)
        return Traced(tape, index)

    return without(index, _DEEPEST_SUM)


def _widths(outline: Outline) -> tuple[int, ...]:
    return *map(math.prod, outline.covariates.values()), outline.n_channels, 1


def _link_of(argument: Argument) -> str:
    is_normal = argument.kind._closed_form in ("normal", "deviation")
    return "deviation" if is_normal and argument.range.link == "log" else argument.range.link


def _counts(value: Any) -> bool:
    """Whether it is other than a plain zero."""
    return (value.tape.value_of(value.index) if isinstance(value, Traced) else value) != 0


def _normal_score(distribution: Distribution, y: Any, share: Any) -> Any:
    """The normal quantile of y. One that has a mass of its own lies `share` of the way up that."""
    if isinstance(distribution, VonMises):
        y = distribution.loc + ((y - distribution.loc + np.pi) % (2 * np.pi) - np.pi)
    below, above = distribution._checked_log_tails(y)
    if distribution.is_discrete or isinstance(distribution, ZeroInflated):
        before = y - 1 if distribution.is_discrete else np.where(y == 0, -1e-300, y)
        below, above = (
            np.logaddexp(np.log(share) + at, np.log1p(-share) + short)
            for at, short in zip(
                (below, above), distribution._checked_log_tails(before), strict=True
            )
        )
    return normal_quantile(below, above)
