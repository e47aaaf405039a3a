"""Where a fit's search starts, and its default bounds: both follow the scales of the data."""

import numpy as np

from gpustats.gp._periodogram import N_PERIODS
from gpustats.gp._priors import PriorLayout, angle_of, scale_for
from gpustats.gp._records import MEAN, NOISE, SCALE, Node, Structure, leaves_of, magnitude
from gpustats.gp._scales import Scales
from gpustats.gp.covariances import HALF_TURN

CANDIDATES = 4  # for each start, of which the likeliest is taken
_NOISE_SHARES = 0.3, 0.01, 0.05, 1e-4
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly around a circle.
# How far a hyperparameter may go, either way, from what the data suggests.
_VARIANCE_RANGE, _OTHER_RANGE = 1e10, 1e6
_FAR = 30  # times from that, where a slope may be too slight to lead back


class Starter:
    """Rows of priors (owners, width) for a piece of the owners.

    A noise that is to be fitted is given as its start, or as NaN. `periods` has each owner's
    likeliest, for the columns that `periodic_columns` names.
    """

    def __init__(
        self,
        layout: PriorLayout,
        given: np.ndarray,
        free: np.ndarray,
        scales: Scales,
        periods: dict[int, np.ndarray],
    ) -> None:
        self._layout, self._free, self._scales, self._periods = layout, free, scales, periods
        self.given, self._noise_given = given.copy(), ~np.isnan(given[:, NOISE, None])
        self.given[:, SCALE] = scale_for(scales.variance) + 0 * given[:, SCALE]
        self.given[:, NOISE] = np.where(
            self._noise_given[:, 0], given[:, NOISE], 0.1 * scales.variance
        )
        if free[MEAN]:
            self.given[:, MEAN] = scales.centre

    def candidates(self, n_starts: int) -> np.ndarray:
        """(owners, n_starts, CANDIDATES, width).

        The first start has the given shape. The others share out the length scales, and each has
        two levels of noise. Most of them try the periodogram's peaks in place of the given periods.
        """
        rows, count = self._near_given(), (n_starts - 1) * CANDIDATES
        for i in range(count):
            start, place = divmod(i, CANDIDATES)
            # With periods to try, a start keeps to two of them and spreads its other scales.
            detail = i * _GOLDEN % 1 if self._periods else (i + 0.5) / count
            peak = None if start % 4 == 2 else 2 * (start - (start + 1) // 4) + place // 2
            rows.append(self._suggested(detail, _NOISE_SHARES[i % 2 + 2 * (start % 2)], peak))
        return np.stack(rows, axis=1).reshape(len(self.given), n_starts, CANDIDATES, -1)

    def _near_given(self) -> list[np.ndarray]:
        """The given values, and the same with the data's variance and more or less noise."""
        resized, variance = self.given.copy(), self._scales.variance
        self._resize(
            resized, self._layout.structure, variance / magnitude(resized, self._layout.structure)
        )
        rows = [self.given]
        for share in (0.1, 3e-3, 1e-4):
            rows.append(resized.copy())
            noise = np.where(self._noise_given, resized[:, NOISE, None], share * variance[:, None])
            self._put(rows[-1], range(NOISE, NOISE + 1), noise)
        return rows

    @property
    def usual(self) -> np.ndarray:
        """What the data alone suggests."""
        return self._suggested(0.5, 0.1, None)

    def probes(self, rows: np.ndarray) -> np.ndarray:
        """(owners, probes, width): in each, one hyperparameter that has strayed far is led back."""
        usual, found = self.usual, []
        ratios = np.where(self._free & (self._layout.powers != 0), usual / rows, 1)
        ratios[~(abs(np.log(ratios)) > np.log(_FAR))] = 1
        for place in np.flatnonzero((ratios != 1).any(axis=0)):
            for share in (0.5, 0.75, 0.9):
                found.append(rows.copy())
                found[-1][:, place] *= ratios[:, place] ** share
        return np.stack(found, axis=1) if found else rows[:, None][:, :0]

    def bounds(self, least_noise: float) -> np.ndarray:
        """(2, owners, width). They hold the given values, whatever those are."""
        ranges = np.full(len(self._layout.powers), _OTHER_RANGE)
        ranges[self._layout.variances] = _VARIANCE_RANGE
        usual = self._suggested(0.5, 0.5, N_PERIODS)
        low, high = np.minimum(usual / ranges, self.given), np.maximum(usual * ranges, self.given)
        low[:, NOISE] = np.minimum(least_noise * self._scales.variance, self.given[:, NOISE])
        low[:, MEAN], high[:, MEAN] = -np.inf, np.inf
        return np.stack([low, high])

    def _suggested(self, detail: float, noise_share: float, peak: int | None) -> np.ndarray:
        """`detail` runs from 0, for length scales near the data's span, to 1, for its spacing.

        `peak` numbers a period of the periodogram; past those, periods go by `detail` too.
        """
        rows, scales = self.given.copy(), self._scales
        self._put(rows, range(NOISE, NOISE + 1), noise_share * scales.variance[:, None])
        self._share(rows, self._layout.structure, (1 - noise_share) * scales.variance)
        leaves, lever = leaves_of(self._layout.structure), np.ones((len(rows), 1))
        for i, leaf in enumerate(leaf for leaf in leaves if leaf.places[1:]):
            own, columns = (detail + i * _GOLDEN) % 1, leaf.columns
            lengths, periods = leaf.places_of("lengthscale"), leaf.places_of("period")
            if lengths and leaf.kind == "linear":
                sizes = scales.spans, scales.reaches
                spans, reaches = (_norms(a, columns, len(lengths)) for a in sizes)
                self._put(rows, lengths, 1 / spans)
                lever = np.maximum(lever, (reaches / spans).max(axis=1, keepdims=True))
            elif lengths and leaf.kind != "periodic":  # whose length scale has no unit
                self._put(rows, lengths, 1 / self._lengths(columns, len(lengths), own))
            if angle := angle_of(leaf):
                self._put(rows, angle, HALF_TURN * (1 + (5 * own + 0.25) % 1))
            if periods and peak is not None and self._free[periods.start]:
                rows[:, periods] = 1 / self._period(columns, len(periods), own, peak)
                peak += 1  # Another periodic part takes the next.
        for leaf in leaves:  # A line through data far from zero has a large intercept.
            if leaf.kind == "constant":
                self._put(rows, leaf.places[0], rows[:, leaf.places[0]] * lever**2)
        return rows

    def _lengths(self, columns: tuple[int, ...] | None, count: int, detail: float) -> np.ndarray:
        spans, cores = (_norms(a, columns, count) for a in (self._scales.spans, self._scales.cores))
        n_columns = len(columns or self._scales.spans.T)
        steps = np.maximum(self._scales.n_points ** (1 / n_columns), 2)[:, None]
        return spans * (cores / spans * steps**-1.2) ** detail / 2

    def _period(
        self, columns: tuple[int, ...] | None, count: int, detail: float, peak: int
    ) -> np.ndarray:
        lengths = 2 * self._lengths(columns, count, detail)
        if peak >= N_PERIODS:
            return lengths
        own = (columns or range(self._scales.spans.shape[1]))[:count]
        peaks = np.stack([self._periods[column][:, peak] for column in own], axis=1)
        return np.where(peaks > 0, peaks, lengths)

    def _resize(self, rows: np.ndarray, structure: Structure, factor: np.ndarray) -> bool:
        """Multiplies a covariance by that, as far as it is free. Returns whether any of it was."""
        if not isinstance(structure, Node):
            self._put(rows, structure.places[0], rows[:, structure.places[0]] * factor[:, None])
            return bool(self._free[structure.places[0].start])
        left = self._resize(rows, structure.left, factor)
        return (
            (structure.kind == "Times" and left)
            or self._resize(rows, structure.right, factor)
            or left
        )

    def _put(self, rows: np.ndarray, places: range, values: np.ndarray | float) -> None:
        if self._free[places.start]:
            rows[:, places] = values

    def _share(self, rows: np.ndarray, structure: Structure, variance: np.ndarray) -> np.ndarray:
        """Gives a covariance that variance, as far as it is free. Returns what it then has."""
        if not isinstance(structure, Node):
            self._put(rows, structure.places[0], variance[:, None])
            return rows[:, structure.places[0].start]
        if structure.kind == "Plus":
            return self._share(rows, structure.left, variance / 2) + self._share(
                rows, structure.right, variance / 2
            )
        right = self._share(rows, structure.right, np.ones(len(rows))).copy()
        left = self._share(rows, structure.left, variance / right)
        return left * self._share(rows, structure.right, variance / left)


def periodic_columns(layout: PriorLayout, free: np.ndarray, n_dims: int) -> set[int]:
    """Those in which a period is to be found."""
    return {
        column
        for leaf in leaves_of(layout.structure)
        if (periods := leaf.places_of("period")) and free[periods.start]
        for column in (leaf.columns or range(n_dims))[: len(periods)]
    }


def _norms(sizes: np.ndarray, columns: tuple[int, ...] | None, count: int) -> np.ndarray:
    """One length for the columns together, or one for each that adds up to the same."""
    sizes = sizes if columns is None else sizes[:, columns]
    return np.linalg.norm(sizes, axis=1, keepdims=True) if count == 1 else sizes * count**0.5
