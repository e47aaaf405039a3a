"""The starts of a race, and the variations of its leaders.

A start is a fit to some labels, which k-means gives. A variation has one class from a new start.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpustats._fitting import kmeans
from gpustats._fitting.surface import Ascent
from gpustats._latent import repairs, stepping
from gpustats._latent._reference.maximisation import set_probabilities
from gpustats._latent.features import Features
from gpustats._latent.records import SPAN, Depth, Mode, Solver
from gpustats._latent.sample import Sample
from gpustats._latent.source import Pass, Source
from gpustats._latent.stepping import Maximiser
from gpustats._latent.structure import Structure, structure_of
from gpustats._runtime import share
from gpustats._runtime.arrays import Array
from gpustats._runtime.progress import Progress

# A fit to labels goes on while a step gains so many nats a row, for at most so many steps. Those
# are damped, so a class that is many powers of ten from the guess is then still far, and gets more.
_NEAR, _FAR = (1e-3, 12), (0.05, 48)
_STAYING = 0.9, 0.5, 0.9, 0.0  # how a chain starts, by turns
MOST_VARIATIONS = 16
_HEAT_IDENTITIES = 2**17  # more than any race has starts


class Starter:
    """`members` are the numbers of the sample's among the call's `n_members`."""

    def __init__(
        self,
        source: Source,
        structure: Structure,
        sample: Sample,
        first: np.ndarray,
        members: tuple[np.ndarray, int],
        key: np.uint64,
        bar: Progress,
    ) -> None:
        self._source, self._structure, self._sample, self._key = source, structure, sample, key
        self._members, self._bar = members, bar
        self.kinds = Features(structure, sample, key).kinds()
        self._features: dict[int, np.ndarray] = {}
        outline = replace(structure.outline, is_chain=False, is_stationary=False, held_gates=())
        self._plain = plain = structure_of(replace(outline, n_gate_predictors=None))
        self._first, self._n_shared = first, plain.gate.first_value
        self._plain_first = np.pad(first[:, : self._n_shared], [(0, 0), (0, plain.gate.unit_size)])
        set_probabilities(plain.gate.units(self._plain_first), np.ones(plain.gate.width))

    def starts(self, owners: np.ndarray, count: int, heat: int = 0) -> np.ndarray:
        """(owners, count, size)."""
        numbers = np.arange(count)
        order = np.argsort(numbers % len(self.kinds), kind="stable")
        found = self._fitted(owners, self._labels(owners, numbers[order], heat), count)
        found = found.reshape(count, len(owners), -1)[order.argsort()].swapaxes(0, 1)
        points = self._first[owners].repeat(count, axis=0)
        found = found.reshape(len(points), -1)
        points[:, : self._n_shared] = found[:, : self._n_shared]
        shares = self._plain.gate.units(found)[:, 0, 0, self._plain.gate.width :]
        turns = (numbers + numbers // len(self.kinds)) % len(_STAYING)
        self._set_gates(points, shares, np.tile(np.take(_STAYING, turns), len(owners)))
        return points.reshape(len(owners), count, -1)

    def variations(
        self, leaders: np.ndarray, owners: np.ndarray, heat: int, n_starts: int
    ) -> np.ndarray:
        """Most are the leader with one class from a new start. A quarter are new throughout."""
        n = self._structure.outline.n_classes
        count = min(max(n_starts, 4), MOST_VARIATIONS) + self._structure.outline.n_classes
        points = self.starts(owners, count, 1 + heat)
        for i in range(count * 3 // 4):
            donors, points[:, i] = points[:, i].copy(), leaders
            for term in self._structure.of_columns:
                term.units(points[:, i])[:, i % n] = term.units(donors)[:, (i // n + heat) % n]
            self._set_gates(
                points[:, i],
                np.ones((len(owners), self._structure.outline.n_all)),
                np.full(len(owners), 0.8),
            )
        return points

    def _labels(self, owners: np.ndarray, numbers: np.ndarray, heat: int) -> np.ndarray:
        """On the back end, by start, owner and row. The starts come kind after kind."""
        call, n = self._source.call, self._structure.outline.n_classes
        weights = self._sample.weights[owners]
        weights = np.where(
            weights.any(axis=1, keepdims=True), weights / weights.max(axis=1, keepdims=True), 1
        )
        found = []
        for kind, (view, rounds) in enumerate(self.kinds):
            if not len(own := numbers[numbers % len(self.kinds) == kind]):
                continue
            if kind not in self._features:
                self._features[kind] = view()
            members, total = self._members
            identities = share.identities(
                members[owners], own[:, None] + heat * _HEAT_IDENTITIES, total
            ).ravel()
            points, counts = (
                call.send(np.concatenate([each] * len(own)))
                for each in (self._features[kind][owners], weights)
            )
            found.append(kmeans.labels(call, points, counts, identities, n, self._key, rounds))
        return call.xp.concatenate(found).reshape(-1)

    def _fitted(self, owners: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
        """Points of the plain mixture."""
        each = np.tile(owners, count)
        length = self._sample.weights.shape[1]
        call = self._source.call

        def sums_for(runs: np.ndarray) -> Callable[[Array], Array]:
            spans = np.zeros(len(runs), SPAN)
            spans["run"] = spans["point"] = np.arange(len(runs))
            spans["first_row"] = spans["first_weight"] = each[runs] * length
            spans["first_label"], spans["n_rows"] = runs * length, self._sample.counts[each[runs]]
            own = Pass(self._source, self._plain, spans, len(runs), labels)
            return lambda points: own.sums(points, Depth.CURVATURE, Mode.ASSIGNED)

        first, weights = self._plain_first[each], self._sample.weights.sum(axis=1)[each]
        repairs.constrain(self._plain, first)

        def climbed(
            points: np.ndarray, runs: np.ndarray, gain: float, n_steps: int
        ) -> tuple[Ascent, np.ndarray | None]:
            return stepping.iterate(
                *(call, Maximiser(self._plain), lambda some: sums_for(runs[some]), points[runs]),
                *(weights[runs], gain * weights[runs], n_steps, self._bar),
            )

        found, sums = climbed(first, np.arange(len(each)), *_NEAR)
        last_gains = np.diff(found.history[:, _NEAR[1] - 1 :]).sum(axis=1)
        if len(far := np.flatnonzero(last_gains > _FAR[0] * weights)):
            found.points[far], sums = climbed(found.points, far, *_FAR)[0].points, None
        if sums is None:
            sums = call.fetch(sums_for(np.arange(len(each)))(call.send(found.points)))
        return repairs.woken(self._plain, found.points, sums, first)

    def _set_gates(self, points: np.ndarray, shares: np.ndarray, staying: np.ndarray) -> None:
        """A chain otherwise moves to each state by its share. Weights that are held stay equal."""
        structure, term = self._structure, self._structure.gate
        amounts = (shares / shares.sum(axis=1, keepdims=True))[:, None]
        units = term.units(points)[:, :, 0]
        if structure.outline.is_chain:
            staying = np.where(term.held, _STAYING[0], staying)[:, None, None]
            amounts = staying * np.eye(term.width) + (1 - staying) * (
                1 / term.width if term.held else amounts
            )
            set_probabilities(structure.gates["initial"].units(points), np.ones(term.width))
        elif term.held:
            amounts = np.ones(amounts.shape)
        if term.solver == Solver.COUNTS:
            set_probabilities(units, amounts)
        else:
            logs = np.broadcast_to(np.log(amounts), (len(points), term.n_classes, term.width))
            references = np.arange(term.n_classes)[:, None] == np.arange(term.width)
            units[..., : term.n_coordinates] = 0
            intercepts = (logs - logs[:, references, None])[:, ~references]
            units[..., : term.n_coordinates : 1 + term.n_predictors] = intercepts.reshape(
                len(points), term.n_classes, -1
            )
        repairs.constrain(structure, points)
