"""What a model or a result remembers of the table that it came from."""

import contextvars
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from gpustats._runtime.arrays import Shape
from gpustats._runtime.dates import Origins
from gpustats._runtime.frames import Names


@dataclass(frozen=True, eq=False)
class Labels:
    keys: np.ndarray | None = None  # in the record's batch shape
    key_names: Names | None = None
    columns: Names | None = None
    origins: Origins | None = None
    outputs: Names | None = None  # the columns of a GP's y
    predictors: Names | None = None
    gate_predictors: Names | None = None  # those of the weights or the transitions
    symbols: np.ndarray | None = None
    missing: str | int | None = None  # what stands for no symbol
    order: np.ndarray | None = None  # the table's row for each member's rows in turn
    # If each member is a pool of sequences: theirs, and the sequences' own keys.
    pools: np.ndarray | None = None
    sequence_keys: np.ndarray | None = None
    sequence_names: Names | None = None

    def known(self) -> dict[str, Any]:
        found = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in found.items() if value is not None}

    def without_members(self) -> Self:
        of_members = "keys", "key_names", "order", "pools", "sequence_keys", "sequence_names"
        return replace(self, **dict.fromkeys(of_members))

    def of_sequences(self) -> Self:
        """For a record that has a member for each sequence, and not for each pool."""
        if self.pools is None:
            return self
        own: Any = {"keys": self.sequence_keys, "key_names": self.sequence_names}
        return replace(self.without_members(), **own, order=self.order)

    def fitted_to(self, batch_shape: Shape, has_rows: bool) -> Self:
        """For a record of that shape. It has the keys only if they are its last axes."""
        order = self.order if has_rows else None
        if self.keys is None or batch_shape[len(batch_shape) - self.keys.ndim :] != self.keys.shape:
            return replace(self.without_members(), order=order)
        return replace(self, keys=np.broadcast_to(self.keys, batch_shape), order=order)

    def at(self, index: Any) -> Self:
        """For some of the members, whose rows then come one member after another."""
        if self.keys is None:
            return self.without_members()
        own = replace(self.without_members(), key_names=self.key_names)
        own = replace(own, keys=np.asarray(self.keys[index], self.keys.dtype))
        if self.pools is None or self.keys.ndim != 1 or own.keys is None or own.keys.ndim != 1:
            return own
        places = np.full(len(self.keys), -1)
        places[index] = np.arange(len(own.keys))
        kept = places[self.pools] >= 0
        sequences = None if self.sequence_keys is None else self.sequence_keys[kept]
        pools, names = places[self.pools[kept]], self.sequence_names
        return replace(own, pools=pools, sequence_keys=sequences, sequence_names=names)


NO_LABELS = Labels()


class Naming(NamedTuple):
    """How messages speak of the members and the rows of a call on a table."""

    keys: np.ndarray | None
    orders: dict[str, np.ndarray]  # by argument


naming = contextvars.ContextVar[Naming | None]("naming", default=None)
