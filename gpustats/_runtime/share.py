"""Which members of a batch a call is working on, when the batch is spread over Dask's workers.

A share draws the numbers and runs the races that its members would have in the whole batch, and
its messages name them by their places there. Outside a share, the call has the whole batch.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Share:
    start: int  # along the batch's first axis
    stop: int
    batch_shape: tuple[int, ...]  # of the whole
    lengths: np.ndarray | None  # of all the members, if the batch is ragged
    warnings: list[tuple[str, type[Warning]]] = field(default_factory=list)
    failure: str | None = None  # the error, should every other share fail throughout as well

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current = contextvars.ContextVar[Share | None]("share", default=None)
current = _current.get


def first_member() -> int:
    """The place of the call's first member in the whole batch, flattened."""
    share = current()
    return 0 if share is None else share.start * int(np.prod(share.batch_shape[1:]))


def n_members(own: int) -> int:
    """The size of the whole batch, of which the call has `own` members."""
    share = current()
    return own if share is None else int(np.prod(share.batch_shape))


def all_lengths(own: np.ndarray) -> np.ndarray:
    """The number of rows of each member of the whole batch, given those of the call's own."""
    if (share := current()) is None:
        return own
    return np.full(n_members(0), own[0]) if share.lengths is None else share.lengths


def identities(members: np.ndarray, starts: np.ndarray | int, count: int) -> np.ndarray:
    """The numbers that count the draws of some starts. The call has `count` members."""
    return first_member() + members + n_members(count) * starts
