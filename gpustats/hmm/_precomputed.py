"""A general model's sequences as `Precomputed` ones, so that the usual recursions serve it."""

from typing import Any, NamedTuple, Self

import numpy as np

from gpustats._latent.records import Mode
from gpustats._latent.rowwise import Rowwise
from gpustats._latent.scope import Scope
from gpustats._runtime.arrays import FLOAT64, Array, namespace, to_host
from gpustats._runtime.batch import positions
from gpustats._runtime.device import Device
from gpustats.hmm._general import plain_model
from gpustats.hmm.emissions import Precomputed
from gpustats.hmm.model import Model, TimeVarying


class Lowered(NamedTuple):
    """A ragged batch. Its model starts evenly, and the first rows' densities make up for that."""

    scope: Scope
    densities: Array
    model: Model
    lengths: np.ndarray
    entries: np.ndarray  # each sequence's log probabilities before its first row

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, scope: Scope, device: Device, check: bool, after: np.ndarray | None = None) -> Self:
        """`after` is the `log_predicted` of an earlier filter, in a shape that broadcasts."""
        n, values, members = scope.model.outline.n_all, scope.model._flat(), scope.spans["point"]
        densities = scope.columns(Mode.DENSITIES, slice(1, 1 + n), FLOAT64, device, check)
        lengths, xp, even = scope.spans["n_rows"].copy(), namespace(densities), np.full(n, 1 / n)
        entries = np.log(values["initial"])[members]
        failed = scope.model.failed.reshape(-1)[members]
        if after is not None:
            entries = after.reshape(-1, n)[positions(after.shape[:-1], scope.batch_shape)]
        firsts, opening = (lengths.cumsum() - lengths)[lengths > 0], entries[lengths > 0]
        if scope.model.outline.n_gate_predictors is None or not len(densities):
            moves = (
                np.eye(n)
                if scope.model.outline.n_gate_predictors is not None
                else np.nan_to_num(values["transition"], nan=1 / n)
            )
            moves = (
                moves[members]
                if scope.model.batch_shape and moves.ndim == 3
                else moves.reshape(n, n)
            )
            model = plain_model(np.broadcast_to(even, moves.shape[:-1]), moves, Precomputed())
        else:
            rows = Rowwise(scope)
            logs = rows.log_gates(check=check, opens=after is None)
            logs[failed.repeat(lengths)] = -np.log(n)
            if after is not None:
                opening = np.logaddexp.reduce(opening[..., None] + logs[firsts], axis=1)
            logs[firsts] = np.log(np.eye(n))  # These lead on from the last rows.
            logs = np.roll(logs, -1, axis=0)
            model = Model(
                even,
                TimeVarying._unchecked(matrices=np.exp(logs), log_matrices=logs),
                Precomputed(),
            )
        if failed.any():
            densities[xp.asarray(np.flatnonzero(failed.repeat(lengths)))] = 0
        index = xp.asarray(firsts)
        densities[index] = densities[index] + xp.asarray(
            np.where(np.isnan(opening), -np.inf, opening) + np.log(n)
        )
        return cls(scope, densities, model, lengths, entries)

    def by_sequence(self, values: Array, if_empty: Any = None) -> Array:
        """In the batch shape, with NaN for a member that failed."""
        xp, scope = namespace(values), self.scope
        failed = scope.model.failed.reshape(-1)[scope.spans["point"]]
        if failed.any() or (if_empty is not None and not self.lengths.all()):
            found = (
                to_host(values)
                if if_empty is None
                else np.where(self.lengths[:, None], to_host(values), if_empty)
            )
            values = xp.asarray(np.where(failed, np.nan, found.T).T.copy())
        values = values.reshape(scope.batch_shape + values.shape[1:])
        return values[()] if xp is np else values
