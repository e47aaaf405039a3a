"""What choosing among fits has in common: their ranking, its table, and each member's winner."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from gpustats._fitting.stopping import Limits
from gpustats._runtime import checks, display, pieces, summaries, ties
from gpustats._runtime.arrays import Shape, is_on_gpu, namespace, to_host
from gpustats._runtime.batch import Batched, labelled
from gpustats._runtime.errors import warn
from gpustats._runtime.joining import joined
from gpustats._runtime.labels import NO_LABELS
from gpustats._runtime.progress import Progress


class Ranked(Batched):
    """Some candidates' `fits`, and a field (..., candidates) for each of the criteria."""

    fits: tuple[Any, ...]
    criterion: str
    bic: np.ndarray
    _criteria: ClassVar[tuple[str, ...]]

    def _described(self, model: Any) -> dict[str, Any]:
        """The table's columns that tell the candidates apart."""
        raise NotImplementedError

    def _alike(self, models: list[Any]) -> list[Any]:
        """The models, padded to one size and form."""
        raise NotImplementedError

    def __repr__(self) -> str:
        shown = self._heading() | {"criterion": self.criterion}
        best = None if self.batch_shape else labelled(self.best, NO_LABELS)
        return display.record(type(self), shown | {"candidates": len(self.fits), "best": best})

    @property
    def batch_shape(self) -> Shape:
        return self.bic.shape[:-1]

    @property
    def ranking(self) -> np.ndarray:
        """(..., C) indices into `fits`, best first. Degenerate fits come after all sound ones."""
        return ties.ranking(-getattr(self, self.criterion) / 2, self._each("degenerate"))

    @property
    def best(self) -> Any:
        """The winner, or each member's.

        In a batch the winners share one size and one covariance type. Classes of no weight pad
        the smaller ones, so `winners` has their true sizes.
        """
        if not self.batch_shape:
            return self.fits[self.ranking[0]]
        return labelled(self._chosen(self.ranking[..., 0]), self._labels)

    @property
    def winners(self) -> dict[str, np.ndarray]:
        """The rows of `table` that have rank 1: one for each member."""
        return {
            name: values[:: len(self.fits)] for name, values in self.table.items() if name != "rank"
        }

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: a row for each member and candidate, in rank order."""
        ranking, count = self.ranking, len(self.fits)
        table = {"rank": 1 + np.arange(ranking.size) % count}
        described = [
            self._described(fit.model) | {"n_parameters": fit.model.n_parameters}
            for fit in self.fits
        ]
        for name in described[0]:
            table[name] = np.array([own[name] for own in described])[ranking.ravel()]
        columns = {name: getattr(self, name) for name in self._criteria}
        for name in ("log_likelihood", "n_iter", "stop_reason", "degenerate"):
            columns[name] = self._each(name)
        for name, values in columns.items():
            table[name] = np.take_along_axis(values, ranking, -1).ravel()
        members = {name: own.repeat(count) for name, own in summaries.members(self).items()}
        return summaries.beside(members, table)

    def _each(self, name: str) -> np.ndarray:
        return np.stack([to_host(getattr(fit, name)) for fit in self.fits], axis=-1)

    def _of_winners(self, name: str) -> np.ndarray:
        return np.take_along_axis(self._each(name), self.ranking[..., :1], -1)[..., 0]

    def _report(self, limits: Limits, classes: str, failures: bool = True) -> None:
        """Speaks of the winners only; the table shows the others' troubles."""
        reasons, degenerate = map(self._of_winners, ("stop_reason", "degenerate"))
        checks.report_failures(
            (reasons == "failed") & failures, "Every candidate failed", "There may be too few rows."
        )
        limits.report(reasons)
        if degenerate.any():
            warn(
                f"Every candidate is degenerate{checks.for_members(degenerate)}, so the ranking "
                f"means little. Try fewer {classes}."
            )
        for name in ("collinear", "separated"):
            marks = np.stack(
                [np.broadcast_to(getattr(fit, name, False), self.batch_shape) for fit in self.fits],
                axis=-1,
            )
            if (own := np.take_along_axis(marks, self.ranking[..., :1], -1)[..., 0]).any():
                warn(
                    f"The best fit's predictors are {name}{checks.for_members(own)}; see its field "
                    "of that name."
                )

    def _chosen(self, choices: np.ndarray) -> Any:
        """One fit of the batch, made of a different candidate's for each member."""
        used = np.unique(choices) if choices.size else np.zeros(1, int)
        members = [np.nonzero(choices == i) for i in used]
        fits = [self.fits[i] for i in used]
        kind = max(fits, key=lambda own: len(own._fields()))
        parts = [
            {
                name: own[chosen] if name == "model" else to_host(own)[chosen]
                for name, own in fit._fields().items()
            }
            for fit, chosen in zip(fits, members, strict=True)
        ]
        fields = {"model": joined(self._alike([part["model"] for part in parts]))}
        for name in [*kind._fields()][1:]:
            arrays = [part.get(name, np.zeros(len(part["n_iter"]), bool)) for part in parts]
            if arrays[0].ndim > 1:
                width = max(array.shape[1] for array in arrays)
                blank = False if arrays[0].dtype == bool else np.nan
                arrays = [
                    np.pad(a, [(0, 0), (0, width - a.shape[1])], constant_values=blank)
                    for a in arrays
                ]
            fields[name] = pieces.concatenate(arrays)
        places = (
            np.concatenate([np.ravel_multi_index(own, choices.shape) for own in members]).argsort()
            if choices.size
            else np.zeros(0, int)
        )
        found = kind._from_fields(fields)[places.reshape(choices.shape)]
        for name, like in fits[0]._fields().items():
            if is_on_gpu(like):
                vars(found)[name] = namespace(like).asarray(getattr(found, name))
        return found


def listed(value: Any, name: str) -> list[Any]:
    values = checks.as_list(value)
    if not values:
        raise ValueError(f"{name} is empty; pass at least one candidate.")
    return values


def fit_each(
    candidates: Iterable[Any], fit: Callable[[Any], tuple[Any, Sequence[Any]]], bar: Progress
) -> tuple[tuple[Any, ...], np.ndarray]:
    """The fits up to any Ctrl-C, and their criteria, with the candidates along the last axis."""
    found: list[tuple[Any, Sequence[Any]]] = []
    with bar.until_interrupted():
        for candidate in candidates:
            own = fit(candidate)
            if found and np.any(own[0].stop_reason == "interrupted"):
                break
            found.append(own)
            if bar.interrupted:
                break
    bar.require_a_result(found)
    return tuple(own for own, _ in found), np.stack(
        [[to_host(value) for value in scores] for _, scores in found], axis=-1
    )
