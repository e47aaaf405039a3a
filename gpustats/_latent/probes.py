"""A class of a fitted model, taken out or put back as one of `_fitting.probing`."""

from collections.abc import Callable

import numpy as np

from gpustats._fitting import probing
from gpustats._latent import placing, stationary
from gpustats._latent._reference.maximisation import set_probabilities
from gpustats._latent.records import Form, Held, Solver
from gpustats._latent.structure import Ellipses, Structure
from gpustats._latent.surface import Likelihood

# How far a probe is from the class that it is a copy of: in a Gaussian's or a t's deviations, and
# else as a share of that class's distance from the broad one.
_DEVIATIONS, _SHARE = 3, 0.3


def can_probe(structure: Structure) -> bool:
    """Only if the classes' probabilities are free, and the same in every row."""
    return structure.gate.solver == Solver.COUNTS and not structure.outline.held_gates


class Classes:
    """The `Probes` of a model whose race was `on_sample`. In `first` the classes are all alike."""

    def __init__(self, on_sample: Likelihood, first: np.ndarray, on_all: Likelihood) -> None:
        self._course, self._structure, self._first = on_sample, on_sample.structure, first
        self._on_all, self._n_rows, outline = on_all, on_all.n_rows, self._structure.outline
        self.n_classes, self.n_parameters = outline.n_classes, outline.n_parameters
        self.n_placed = 2 if placing.can_place(self._structure) else 0

    def without(self, points: np.ndarray, absent: np.ndarray) -> np.ndarray:
        absent = np.pad(absent, [(0, 0), (0, self._structure.outline.has_background)])
        return self._rewired(points, lambda rows: probing.closed(rows, absent))

    def probes(
        self, points: np.ndarray, owners: np.ndarray, spare: np.ndarray, turns: np.ndarray
    ) -> np.ndarray:
        """One is fitted to the whole sample. Others are on two sides of each other class."""
        n, each, without = self.n_classes, np.arange(len(points)), points
        points = self._rewired(
            points, lambda rows: probing.opened(rows, spare, self._n_rows[owners])
        )
        broad, _ = self._course.run(self._first[owners], owners, 2)
        donors = [(broad, spare)]
        steps = self._steps(points, broad)
        steps[turns > 0] = abs(steps[turns > 0])
        for moved in (points + steps, points - steps):
            donors += [(moved, (spare + host) % n) for host in range(1, n)]
        found = points[None].repeat(len(donors), axis=0)
        for own, (donor, classes) in zip(found, donors, strict=True):
            for term in self._structure.of_columns:
                term.units(own)[each, spare] = term.units(donor)[each, classes]
        if self.n_placed:
            found = np.concatenate([found, self._placed(points, without, owners, spare)])
        return found.swapaxes(0, 1)

    def _placed(
        self, points: np.ndarray, without: np.ndarray, owners: np.ndarray, spare: np.ndarray
    ) -> np.ndarray:
        """One is at the rows that are explained worst, and one is half of the lightest class."""
        (term,), gate = self._structure.of_columns, self._structure.gates["weights"]
        each, n_rows = np.arange(len(points)), self._n_rows[owners]
        counts = n_rows[:, None] * gate.units(points)[:, 0, 0, gate.width :][:, : self.n_classes]
        counts[each, spare] = 0
        heaviest = counts.argmax(axis=1)
        lightest = np.where(counts > 4 * (term.width + 1), counts, np.inf).argmin(axis=1)
        covariances = Ellipses.of(term, points).covariances
        usual, light = covariances[each, heaviest], covariances[each, lightest]

        def halved(rows: np.ndarray) -> np.ndarray:
            rows = rows.copy()
            rows[each, spare] = rows[each, lightest] = rows[each, lightest] / 2
            return rows / rows.sum(axis=1, keepdims=True)

        at_spot, split = found = np.stack([points, self._rewired(points, halved)])
        for own, host in (at_spot, heaviest), (split, lightest):
            term.units(own)[each, spare] = term.units(points)[each, host]
        worst, row = self._on_all.worst(without, owners), self._on_all.goal.row[owners]
        spot, step = placing.spot(worst, usual, n_rows, row), placing.half_step(light, usual)
        Ellipses.of(term, at_spot).coefficients[each, spare, 0] = spot
        halves = Ellipses.of(term, split).coefficients
        halves[each, spare, 0] += step
        halves[each, lightest, 0] -= step
        return found

    def _steps(self, points: np.ndarray, broad: np.ndarray) -> np.ndarray:
        """They take every class further from the `broad` one."""
        steps, away = np.zeros(points.shape), np.nan_to_num(points - broad, posinf=0, neginf=0)
        for term in self._structure.of_columns:
            if term.form == Form.ELLIPTICAL and not term.held & Held.LOCATION:
                signs = np.sign(Ellipses.of(term, away).coefficients[:, :, 0])
                variances = np.einsum("bkii->bki", Ellipses.of(term, points).covariances)
                sizes = _DEVIATIONS * np.sqrt(variances / term.width)
                Ellipses.of(term, steps).coefficients[:, :, 0] = signs * sizes
            elif term.is_newton:
                own = np.s_[..., : term.n_coordinates]
                term.units(steps)[own] = _SHARE * term.units(away)[own]
        return steps

    def _rewired(
        self, points: np.ndarray, change: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        points = points.copy()
        for name, term in self._structure.gates.items():
            units = term.units(points)[:, :, 0]
            units = units if name == "transition" else units[:, 0]
            set_probabilities(units, change(units[..., term.width :]))
        stationary.settle(self._structure, points)
        return points
