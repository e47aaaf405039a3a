"""A stage played back over the rows of some members."""

from typing import Any

import numpy as np

from gpustats._compiler.playback import Playback
from gpustats._compiler.tape import Node
from gpustats._runtime import pieces
from gpustats.distributions._noise import Noise
from gpustats.infer._records import Rows, Stage, Term, nodes_of

_IN_CACHE = 2**14  # rows


def sum_rows(
    stage: Stage,
    rows: Rows,
    points: np.ndarray | None = None,
    owners: np.ndarray | None = None,
    n_directions: int = 1,
    flag: int | None = None,
) -> np.ndarray:
    """The (points, directions, width) totals over the rows of each point's owner, with the prior.

    A point has values for the free entries. By default there is one for each member, which keeps
    the model's. On a GPU, a total that is not finite raises the flag.
    """
    owners = np.arange(rows.count) if owners is None else owners
    values = _of(rows.values, owners) + np.zeros((len(owners), 1))
    if points is not None:
        values[:, stage.free] = points
    totals = np.zeros((len(owners) * n_directions, stage.width))
    for span in pieces.spans(len(totals), _IN_CACHE // max(rows.longest, 1)):
        own, directions = np.divmod(np.arange(span.start, span.stop), n_directions)
        members, block = owners[own], totals[span]
        inputs = {"parameter": values[own].T[..., None], "direction": directions[:, None]}
        for count, terms in stage.of_prior:
            given = _Inputs(
                stage, inputs | {"element": np.arange(count)[None]}, (), (len(own), count)
            )
            _add(block, terms, given, None)
        for segment in pieces.spans(_longest(rows, members), _IN_CACHE):
            arrays, is_own = _segment(rows, members, segment)
            given = _Inputs(stage, inputs, arrays, (len(own), segment.stop - segment.start))
            seen = (given.playback[stage.seen] != 0) & is_own
            _add(block, stage.of_row, given, None if seen.all() else seen)
    return totals.reshape(len(owners), n_directions, stage.width)


def map_rows(stage: Stage, rows: Rows, key: np.uint64) -> np.ndarray:
    """The (rows, width) numbers of every row, one member after another."""
    parts = []
    numbers = rows.first + np.arange(rows.count) if rows.numbers is None else rows.numbers
    for span in pieces.spans(rows.count, _IN_CACHE // max(rows.longest, 1)):
        members = np.arange(span.start, span.stop)
        arrays, is_own = _segment(rows, members, slice(0, longest := _longest(rows, members)))
        inputs = {"parameter": _of(rows.values, members).T[..., None]}
        noise = Noise(key, numbers[span], longest, 0, 1)
        given = _Inputs(stage, inputs, arrays, noise.shape, noise)
        found = np.zeros((*noise.shape, stage.width))
        for term, own in zip(stage.of_row, given.playback.of(nodes_of(stage.of_row)), strict=True):
            found[..., term.slot] = own
        parts.append(found[np.broadcast_to(is_own, noise.shape)])
    return np.concatenate(parts)


class _Inputs:
    """A playback over (members, rows) arrays."""

    def __init__(
        self, stage: Stage, inputs: Any, arrays: Any, shape: tuple[int, int], noise: Any = None
    ) -> None:
        self._stage, self._inputs, self._arrays, self._noise = stage, inputs, arrays, noise
        values = np.moveaxis(inputs["parameter"], 0, -1)
        tables = {index: values[..., places] for index, places in stage.tables.items()}
        self.shape, self.playback = shape, Playback(stage.tape, self._read, shape, tables)

    def _read(self, node: Node, _: slice | None = None) -> Any:
        match node.operation, node.detail:
            case "datum", (array, j):
                return self._arrays[array][..., j]
            case "parameter", k:
                return self._inputs["parameter"][k]
            case "direction" | "element" as name, _:
                return self._inputs[name]
        if not node.arguments:
            return self._noise.standard(node.operation, node.detail)
        arguments = Playback(self._stage.tape, self._read, self.shape).of(node.arguments)
        return self._noise.sample(node.operation, node.detail, *arguments)


def _of(array: np.ndarray, members: np.ndarray) -> np.ndarray:
    return array if len(array) == 1 else array[members]


def _longest(rows: Rows, members: np.ndarray) -> int:
    return rows.longest if rows.spans is None else int(rows.spans[members, 1].max(initial=0))


def _segment(rows: Rows, members: np.ndarray, segment: slice) -> tuple[list[Any], Any]:
    """Those rows of each array. A ragged member is padded, and the mask says which are its own."""
    if rows.spans is None:
        return [
            own if own is None else _of(own[:, segment], members) for own in rows.arrays
        ], np.True_
    first, lengths = rows.spans[members].T[..., None]
    steps = np.arange(segment.start, segment.stop)
    is_own = steps < lengths
    index = np.where(is_own, first + steps, 0)
    return [own if own is None else own[0][index] for own in rows.arrays], is_own


def _add(totals: np.ndarray, terms: tuple[Term, ...], given: _Inputs, seen: Any) -> None:
    values, n_rows = iter(given.playback.of(nodes_of(terms))), given.shape[1]
    for slot, shift, _ in terms:
        places, own = None if shift is None else next(values), next(values)
        own = own if seen is None else np.where(seen, own, 0)
        if places is not None:
            places = (
                slot + places.astype(np.intp) + totals.shape[1] * np.arange(len(totals))[:, None]
            )
            places, own = (array.ravel() for array in np.broadcast_arrays(places, own))
            totals += np.bincount(places, own, totals.size).reshape(totals.shape)
        elif own.ndim:
            totals[:, slot] += (
                np.einsum("mn->m", own) if own.shape[1] == n_rows else n_rows * own[:, 0]
            )
        else:
            totals[:, slot] += n_rows * own
