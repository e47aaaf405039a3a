"""Some of each member's rows on the host, from which come its scales and its starts."""

import copy
from functools import cached_property

import numpy as np

from gpustats._fitting.scales import robust_variances
from gpustats._latent.newton import Factors
from gpustats._latent.packing import DEFAULT_FLOOR, Frame
from gpustats._latent.records import SPAN, Term
from gpustats._latent.rows import Arrays, Rows
from gpustats._latent.worst import Worst
from gpustats._runtime import slices
from gpustats._runtime.tables import pick

WINDOW = 256  # consecutive rows of a sequence
# A class has collapsed once it is this much narrower than the least gap between distinct values.
_NARROW = 1e-3
_GOLDEN = (5**0.5 - 1) / 2


class Sample:
    """`values` is (columns, members, N) and `weights` (members, N). Rows of no weight are padding.

    A member with more than `most` rows has that many, spread evenly by their weights.
    """

    def __init__(self, rows: Rows, spans: np.ndarray, count: int, most: int) -> None:
        """The `spans` are in order of their members' `point`, which counts from zero."""
        lengths = spans["n_rows"]
        sizes = np.bincount(spans["point"], lengths, count).astype(np.int64)
        self.is_whole = bool((sizes <= most).all())
        # Places count along all the spans' rows, one after another.
        places, starts = np.arange(sizes.sum() * self.is_whole), lengths.cumsum() - lengths
        if self.is_whole:
            own = np.arange(len(spans)).repeat(lengths)
        else:
            places = np.concatenate([*_chosen(rows, spans, sizes, most)])
            own = lengths.cumsum().searchsorted(places, "right")
        members, steps = spans["point"][own], places - starts[own]
        self.counts = np.bincount(members, minlength=count)
        width = max(self.counts.max(initial=0), 1)
        cells = slices.row_numbers(width * np.arange(count), self.counts)
        self.values = np.zeros((rows.arrays.n_columns, count, width))
        self.weights = np.zeros((count, width))
        self.values.reshape(len(self.values), -1)[:, cells] = rows.arrays.on_host(
            spans["first_row"][own] + steps
        )
        weights = 1.0 if rows.weights is None else rows.weights[spans["first_weight"][own] + steps]
        self.weights.reshape(-1)[cells] = np.where(sizes[members] > most, weights > 0, weights)

        opens = np.diff(members, prepend=-1) > 0
        if rows.is_chain:
            opens |= (steps == 0) | (np.diff(places, prepend=-1) != 1)
        self.spans = np.zeros(np.count_nonzero(opens), SPAN)
        self.spans["point"] = members[opens]
        self.spans["n_rows"] = np.diff([*np.flatnonzero(opens), len(opens)])
        self.spans["first_row"] = self.spans["first_weight"] = cells[opens]
        self._rows = rows
        self._settle()

    def _settle(self) -> None:
        rows, parts = self._rows, (self.values.reshape(len(self.values), -1).T,)
        self.arrays = Arrays(parts, self.weights.reshape(-1), rows.arrays.widths)
        self.named = rows.split(
            np.where((self.weights > 0) & np.isfinite(self.values), self.values, np.nan)
        )
        self.x = self.named[rows.name]

    def with_worst(self, worst: Worst, members: np.ndarray, weight: np.ndarray) -> "Sample":
        """A mixture's, in which those members have all their worst rows. These are weighted as
        their share of the members' total `weight`. The centres and scales stay as they were."""
        _ = self.medians, self.variances
        found, room = copy.copy(self), (0, worst.weights.shape[1])
        found.values = np.pad(self.values, [(0, 0), (0, 0), room])
        found.weights, found.counts = np.pad(self.weights, [(0, 0), room]), self.counts.copy()
        all_shares = worst.without_ties().weights / weight[:, None]
        for member, values, shares in zip(members, worst.values, all_shares, strict=True):
            values, shares, count = values[shares > 0], shares[shares > 0], self.counts[member]
            own, added = found.weights[member], slice(count, count + len(shares))
            own[:count] *= ~np.isin(_as_bytes(self.values[:, member, :count].T), _as_bytes(values))
            own *= count * max(1 - shares.sum(), 0) / max(own.sum(), 1)
            own[added], found.values[:, member, added] = count * shares, values.T
            found.counts[member] = added.stop
        found.spans = pick(self.spans)
        owners = found.spans["point"]
        found.spans["first_row"] = found.spans["first_weight"] = owners * found.weights.shape[1]
        found.spans["n_rows"] = found.counts[owners]
        found._settle()
        return found

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Over the last axis, which is kept, and without NaN."""
        weights = np.where(np.isnan(values), 0, self.weights)
        return (np.vecdot(weights, np.nan_to_num(values)) / weights.sum(axis=-1))[..., None]

    @cached_property
    def _ordered(self) -> np.ndarray:
        return np.sort(np.concatenate([*self.named.values()]), axis=-1)

    @cached_property
    def medians(self) -> np.ndarray:
        """(columns, members). Each is one of the values."""
        return np.nan_to_num(middle(self._ordered)[..., 0])

    @cached_property
    def variances(self) -> np.ndarray:
        """Of x, (D, members). A constant column has only its size to go by."""
        away = self.x - self.medians[: len(self.x), :, None]
        found = self.mean((away - self.mean(away)) ** 2)[..., 0]
        return np.where(
            found > 0, found, np.where(self.medians == 0, 1, self.medians**2)[: len(self.x)]
        )

    def frame(self, reg_covar: float | None, is_relative: bool) -> Frame:
        ordered, variances = self._ordered[: len(self.x)], self.variances.T
        gaps = np.diff(ordered, axis=-1)
        least = gaps.min(axis=-1, where=gaps > 1e-9 * abs(ordered[..., 1:]), initial=np.inf).T
        if reg_covar is None:
            some = self.x[..., :: max(self.x.shape[-1] // WINDOW, 1)]
            floors = DEFAULT_FLOOR * robust_variances(variances, np.moveaxis(some, 0, -1))
        else:
            floors = reg_covar * (variances if is_relative else np.ones(variances.shape))
        return Frame(
            self.medians.T, floors, -np.log(_NARROW * np.minimum(least, np.sqrt(variances)))
        )

    def lacks_rows(self, least: int) -> np.ndarray:
        """Which members have fewer rows than that, or a column with no value."""
        is_seen = ~np.isnan(self.x)
        return (is_seen.any(axis=0).sum(axis=1) < least) | ~is_seen.any(axis=2).all(axis=0)

    def design(self, term: Term) -> np.ndarray:
        """(members, 1 + P, N), about the centres."""
        own = slice(term.first_predictor, term.first_predictor + term.n_predictors)
        z = np.nan_to_num(self.values[own] - self.medians[own, :, None], posinf=0, neginf=0)
        return np.concatenate([np.ones((1, *self.weights.shape)), z]).swapaxes(0, 1)

    def design_factors(self, term: Term) -> Factors:
        """Of the design's mean products."""
        design = self.design(term)
        shares = self.weights / self.weights.sum(axis=1, keepdims=True)
        return Factors.of((design * shares[:, None]) @ design.mT)


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}")[:, 0]


def middle(ordered: np.ndarray) -> np.ndarray:
    """The medians along a sorted last axis, which is kept. NaN has been sorted last."""
    places = (np.count_nonzero(ordered == ordered, axis=-1, keepdims=True) - 1).clip(0) // 2
    return np.take_along_axis(ordered, places, -1)


def _chosen(rows: Rows, spans: np.ndarray, sizes: np.ndarray, most: int) -> list[np.ndarray]:
    """Each member's places."""
    window = min(WINDOW, most // 8) if rows.is_chain else 1
    steps = np.arange(most // window)
    shares = (steps + steps * _GOLDEN % 1) / len(steps)  # Uneven steps miss no period.
    found, edges = [], spans["point"].searchsorted(np.arange(len(sizes) + 1))
    for member, (size, first) in enumerate(zip(sizes, sizes.cumsum() - sizes, strict=True)):
        places = np.arange(min(size, most))
        if size > most:
            places = (shares * size).astype(np.int64)
            if rows.weights is not None:
                own = spans[edges[member] : edges[member + 1]]
                ends = rows.weights[slices.index_of(own["first_weight"], own["n_rows"])].cumsum()
                places = ends.searchsorted(shares * ends[-1], "right").clip(max=size - 1)
            if window > 1:
                places = np.unique((places[:, None] + np.arange(window)).clip(max=size - 1))
        found.append(first + places)
    return found


def extremes(rows: Rows, spans: np.ndarray, count: int) -> np.ndarray:
    """The least and the greatest of all the values in each member's columns, (2, members, D)."""
    found = np.full((2, count, rows.n_dims), np.nan)
    for owners, _, values in rows.on_host(spans):
        x = np.where(np.isinf(values[: rows.n_dims]), np.nan, values[: rows.n_dims]).T
        if len(firsts := np.flatnonzero(np.diff(owners, prepend=-1))):
            for own, extreme in zip(found, (np.fmin, np.fmax), strict=True):
                extreme.at(own, spans["point"][owners[firsts]], extreme.reduceat(x, firsts))
    return found
