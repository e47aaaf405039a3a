"""One iteration of EM over a batch of data sets, written once for both back ends."""

import functools
import math
from typing import NamedTuple

import numpy as np

from gpustats._core.arrays import FLOAT32, FLOAT64, Array, Shape
from gpustats._core.call import Call
from gpustats._core.pieces import ABSENT, Operand, Piece, operand
from gpustats.mixture._arguments import require_valid_rows
from gpustats.mixture._records import TRUSTED_GROWTH, Components, Statistics


class Iteration(NamedTuple):
    components: Components  # updated; those of inactive members are as they were
    log_likelihood: np.ndarray  # (B,), of the components passed in
    failed: np.ndarray  # (B,); their updated components are meaningless


class Data:
    """The rows that EM passes over, held on the call's back end."""

    def __init__(
        self, call: Call, x: Array, batch_shape: Shape, dtype: np.dtype, check: bool
    ) -> None:
        self.call, self.batch_shape, self.dtype = call, batch_shape, dtype
        self.n_members = math.prod(batch_shape)
        self.n_rows, self.n_dims = x.shape[-2:]
        self.rows = call.keep(operand(x, 2, dtype))
        self._unchecked = x if check else None
        self._ahead: tuple[Components, np.ndarray, Statistics] | None = None

    def accumulate(
        self, components: Components, active: np.ndarray, dtype: np.dtype | None = None
    ) -> Statistics:
        """The statistics of all rows; zero for the members that are not active."""
        call, backend = self.call, self.call.backend
        row_bytes, member_bytes = backend.scratch_bytes(*components.means.shape[1:])

        def over_rows(
            piece: Piece, x: Array, components: Components, mask: Array | None
        ) -> Statistics:
            parts = (
                backend.accumulate(piece, rows, components, mask)
                for _, rows in call.row_pieces(x, piece.count * row_bytes, dtype)
            )
            return functools.reduce(Statistics.merge, parts)

        mask = ABSENT if active.all() else Operand(call.put(active), self.batch_shape)
        operands = self.rows, Operand(components, self.batch_shape), mask
        scratch_bytes = self.n_rows * row_bytes + member_bytes
        return call.map(over_rows, self.batch_shape, operands, scratch_bytes=scratch_bytes)

    def iterate(
        self, components: Components, active: np.ndarray, reg_covar: float, look_ahead: bool = False
    ) -> Iteration:
        """One E-step and M-step. Members for which float32 is not to be trusted are redone.

        `look_ahead` starts the next E-step before this step's report is read, so that a GPU does
        not wait for the host.
        """
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] is components and (ahead[1] >= active).all():
            statistics = ahead[2]
        else:
            statistics = self.accumulate(components, active)
        updated, total, growth = self._maximise(
            statistics, components, active, reg_covar, look_ahead
        )
        if self.dtype == FLOAT32:
            doubtful = active & ~(growth <= TRUSTED_GROWTH)
            if doubtful.any():
                statistics = self.accumulate(components, doubtful, FLOAT64)
                careful, *report = self._maximise(statistics, components, doubtful, reg_covar)
                updated = self.choose(doubtful, careful, updated)
                total, growth = np.where(doubtful, report, (total, growth))
        return Iteration(updated, total, active & np.isnan(growth))

    def _maximise(
        self,
        statistics: Statistics,
        components: Components,
        active: np.ndarray,
        reg_covar: float,
        look_ahead: bool = False,
    ) -> tuple[Components, np.ndarray, np.ndarray]:
        """The updated components, and each member's log-likelihood and growth of error."""
        mask = None if active.all() else self.call.put(active)
        updated, report = self.call.backend.update(statistics, components, mask, reg_covar)
        download = self.call.start_download(report)
        if look_ahead and self.call.on_gpu:
            self._ahead = updated, active, self.accumulate(updated, active)
        report = download()
        total, growth = report[..., 0].sum(axis=1), report[..., 1].max(axis=1)
        finite = np.isfinite(total)
        if not finite.all():  # Any bad value in the data shows here.
            self._check_rows()
            growth[~finite] = np.nan
        return updated, total, growth

    def _check_rows(self) -> None:
        if self._unchecked is not None:
            require_valid_rows(self._unchecked, self.dtype)
            self._unchecked = None

    def choose(self, mask: np.ndarray, chosen: Components | None, others: Components) -> Components:
        """`chosen`, or NaN if that is None, for the members in `mask`; `others` for the rest."""
        if not mask.any():
            return others
        if mask.all() and chosen is not None:
            return chosen
        mask = self.call.put(mask)
        return Components._make(
            self.call.xp.where(mask.reshape(-1, *[1] * (b.ndim - 1)), a, b)
            for a, b in zip(chosen or [np.nan] * len(others), others, strict=True)
        )
