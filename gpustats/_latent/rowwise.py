"""A general model at each of some rows, on the host: its gate, its distributions and its draws."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpustats._latent._reference.chains import log_sum
from gpustats._latent.model import LatentModel
from gpustats._latent.outline import BACKGROUND, TRIALS
from gpustats._latent.rows import Inputs
from gpustats._latent.scope import Scope
from gpustats._runtime import checks, frames, philox
from gpustats._runtime.arrays import Shape
from gpustats._runtime.errors import NumericalError
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.tabular import labels_of
from gpustats.distributions import Distribution, Normal, StudentT, Uniform
from gpustats.distributions.regression import (
    INVERSE_LINKS,
    LINKS,
    build,
    from_link_scale,
    has_wide_link,
    linked_name,
)


class Rowwise:
    """All the rows of a scope's spans, one span after another."""

    def __init__(self, scope: Scope) -> None:
        spans, self._rows = scope.spans, scope.rows
        self.outline, self._values = scope.model.outline, scope.model._flat()
        self.lengths, self.members = spans["n_rows"], spans["point"].repeat(spans["n_rows"])
        self.firsts = (self.lengths.cumsum() - self.lengths)[self.lengths > 0]
        self._numbers = row_numbers(spans["first_row"], self.lengths)
        self.named = self._rows.split(self._rows.arrays.on_host(self._numbers))
        self.x = self.named[self._rows.name]

    @classmethod
    def to_draw(
        cls, model: LatentModel, batch_shape: Shape, n_rows: int, beside: Inputs
    ) -> tuple["Rowwise", Shape]:
        """For that many rows of each member, of which all but x is known."""
        if model.failed.any():
            raise NumericalError(
                f"model has failed{checks.for_members(model.failed)}; index the rest."
            )
        blank = np.broadcast_to(0.0, (*batch_shape, n_rows, model.n_dims))
        scope = Scope(beside._replace(x=blank), model)
        if len(scope.rows.given) > 1:
            scope.rows.screen(scope.spans)
        return cls(scope), scope.batch_shape

    def log_gates(self, check: bool = False, opens: bool = True) -> np.ndarray:
        """Each row's log weights (rows, K), or the log transitions that lead into it (rows, S, S).

        Unless a span `opens` its sequence, the first rows have transitions too.
        """
        z = self.named.get(self._rows.gate_name, np.zeros((0, len(self.members))))
        if self.outline.is_chain and opens:
            z = z.copy()
            z[:, self.firsts] = 0
        if check and len(z):
            self._rows.reject(
                self._rows.gate_name, ~np.isfinite(z), self._numbers, z, "it must be finite."
            )
        return log_gates(
            self.outline.n_gate_predictors, self._values[self.outline.gates[-1]], self.members, z
        )

    def distributions(
        self, classes: np.ndarray | int, chosen: np.ndarray | slice = np.s_[:]
    ) -> Iterator[Distribution]:
        """Each column's, at each of the `chosen` rows, in those classes."""
        outline, members = self.outline, self.members[chosen]
        n_rows = len(members)
        is_alike = len(self._values[outline.gates[0]]) == 1 and np.ndim(classes) == 0
        members = members[:1] if is_alike else members
        named = {name: own[:, chosen] for name, own in self.named.items()}
        for number, column in enumerate(outline.columns):
            own = {
                name: array[members, classes]
                for name, array in outline.of_column(self._values, number).items()
            }
            kinds, name = column.kinds, outline.linked(column)
            beside = {
                key: named[key][number % len(named[key])]
                for key in ("trials", "offset")
                if key in named
            }
            if outline.is_regression:
                coefficients = own.pop(name)
                z = _with_ones(named.get("predictors", np.zeros((0, n_rows))))
                linear = np.einsum(
                    "pr,rpd->rd" if has_wide_link(kinds) else "pr,rp->r", z, coefficients
                )
                own[linked_name(kinds, True)] = from_link_scale(
                    kinds, True, linear + beside.get("offset", 0)
                )
            elif outline.has_offset:
                link = outline.ranges(column)[name].link
                own[name] = INVERSE_LINKS[link](LINKS[link](own[name]) + beside["offset"])
            if outline.takes_trials(column):
                own[TRIALS] = beside["trials"]
            yield build(kinds, outline.is_regression, own, False)

    def draw(self, classes: np.ndarray, key: np.uint64) -> np.ndarray:
        """(rows, D), from each row's class."""
        found, outline = np.empty((len(classes), self.outline.n_dims)), self.outline
        items = np.arange(1 + len(outline.columns))
        words = philox.words_of(key, np.zeros(1, np.int64), items, 0, philox.Site.EMISSION)
        keys = [int(high) << 32 | int(low) for high, low in words[0, :, :2]]
        each = self.distributions(classes.clip(max=outline.n_classes - 1))
        with np.errstate(all="ignore"):
            for number, own in enumerate(each):
                draws, width = (
                    own.sample(len(classes), rng=keys[number]),
                    outline.columns[number].width,
                )
                found[:, number : number + width] = draws.reshape(-1, width)
        if outline.has_background:
            uniform = Uniform(*(self._values[name][self.members] for name in BACKGROUND))
            found = np.where(
                classes[:, None] == outline.n_classes, uniform.sample(rng=keys[-1]), found
            )
        return found


def marginals_of(distribution: Distribution) -> list[Distribution]:
    """Each column's."""
    own: Any = distribution
    if not distribution.event_shape:
        return [distribution]
    if not distribution._is_elliptical:
        raise TypeError(
            f"This needs each column's own distribution, which {type(own).__name__} does not give."
        )
    centres, matrices = (own.loc, own.scale) if hasattr(own, "df") else (own.mean, own.covariance)
    pairs = ((centres[..., d], np.sqrt(matrices[..., d, d])) for d in range(centres.shape[-1]))
    if hasattr(own, "df"):
        return [StudentT._unchecked(df=own.df, loc=loc, scale=scale) for loc, scale in pairs]
    return [Normal._unchecked(loc=loc, scale=scale) for loc, scale in pairs]


def _with_ones(z: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((1, z.shape[1])), z])


def log_gates(
    n_predictors: int | None, gates: np.ndarray, members: np.ndarray, z: np.ndarray
) -> np.ndarray:
    """From a flat batch of gates, for some rows' members and (P, rows) predictors."""
    with np.errstate(all="ignore"):
        if n_predictors is None:
            return np.log(gates)[members]
        own = np.moveaxis(gates, 0, -1)  # Rows go last, where NumPy is quick over them.
        own = own if len(gates) == 1 else own[..., members]
        logits = (own * np.expand_dims(_with_ones(z), tuple(range(1, own.ndim - 1)))).sum(axis=0)
        return np.ascontiguousarray(np.moveaxis(logits - log_sum(logits, -2)[..., None, :], -1, 0))


def named_in_order(beside: Inputs, model: Any) -> Inputs:
    """With the columns of any frames in the model's order, for the functions that take no table."""
    labels = labels_of(model)
    wanted = {"predictors": labels.predictors, "gate_predictors": labels.gate_predictors}
    for name in "trials", "offset":
        if {*(labels.columns or ())} <= {*(frames.names_of(getattr(beside, name)) or ())}:
            wanted[name] = labels.columns
    return beside._replace(
        **{name: frames.in_order(getattr(beside, name), own, name) for name, own in wanted.items()}
    )
