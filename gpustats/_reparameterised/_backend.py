"""The primitives of `normal` that both back ends have. The reference describes each."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

from gpustats._reparameterised import _reference
from gpustats._reparameterised.records import Ascent, DrawPiece, Noise, Sizes
from gpustats._runtime import call
from gpustats._runtime.arrays import Array

Results = dict[str, Array]  # by the name of a result, or of the argument whose gradient it is


class Backend(Protocol):
    def sample(
        self,
        piece: DrawPiece,
        noise: Noise,
        mean: Array,
        log_var: Array = None,
        cholesky: Array = None,
        logits: Array = None,
    ) -> Results: ...

    def sample_backward(
        self,
        piece: DrawPiece,
        noise: Noise,
        path_only: bool,
        grad_z: Array,
        grad_log_q: Array,
        mean: Array = None,
        log_var: Array = None,
        cholesky: Array = None,
        logits: Array = None,
        grad_weights: Array = None,
        loss: Array = None,
        totals: Array = None,
    ) -> Results: ...

    def logpdf(
        self,
        piece: DrawPiece,
        z: Array,
        mean: Array,
        log_var: Array = None,
        cholesky: Array = None,
        logits: Array = None,
    ) -> Results: ...

    def logpdf_backward(
        self,
        piece: DrawPiece,
        grad: Array,
        z: Array,
        mean: Array,
        log_var: Array = None,
        cholesky: Array = None,
        logits: Array = None,
    ) -> Results: ...

    def entropy(
        self, piece: DrawPiece, *, log_var: Array = None, cholesky: Array = None
    ) -> Results: ...

    def entropy_backward(
        self, piece: DrawPiece, grad: Array, *, log_var: Array = None, cholesky: Array = None
    ) -> Results: ...

    def divergence(self, piece: DrawPiece, **arrays: Array) -> Results: ...

    def divergence_backward(self, piece: DrawPiece, grad: Array, **arrays: Array) -> Results: ...

    def sum_axis(self, values: Array, dtype: np.dtype, flag: int | None) -> Array: ...

    def ascend(
        self,
        state: Ascent,
        controls: Array,
        step: int,
        negligible: float,
        log_p: Array,
        log_q: Array,
        by_mean: Array,
        by_scale: Array,
    ) -> Array: ...

    def scratch_bytes(self, primitive: str, sizes: Sizes, n_draws: int) -> int: ...


BACKENDS = call.Backends[Backend](_reference)

if TYPE_CHECKING:
    from gpustats._reparameterised import _cuda

    _CHECKED: Backend = _cuda
    Call = call.Call[Backend]
else:
    Call = call.Call  # A subscripted class would take microseconds more to call.
