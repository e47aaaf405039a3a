"""The spans of a call's data sets or sequences. Like calls share them and their plans."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gpustats._latent.records import SPAN
from gpustats._runtime import slices
from gpustats._runtime.arrays import Shape
from gpustats._runtime.batch import positions
from gpustats._runtime.members import Extent
from gpustats._runtime.tables import pick

_MOST_KEPT = 2**16  # spans in one arrangement


class Arrangement(NamedTuple):
    """All that the spans depend on."""

    extent: Extent
    weights_extent: Extent | None
    batch_shape: Shape
    model_shape: Shape
    pools: bytes | None = None  # each sequence's member as int64, unless they broadcast

    def spans(self) -> "Spans":
        return (_kept if math.prod(self.batch_shape) <= _MOST_KEPT else Spans)(self)


class Spans:
    """A span's `point` is its member. `plans` are whatever a pass has made of them."""

    def __init__(self, arrangement: Arrangement) -> None:
        extent, weights_extent, batch_shape, model_shape, pools = arrangement
        self.each = spans = np.zeros(math.prod(batch_shape), SPAN)  # as a run of its own
        spans["first_row"], spans["n_rows"] = extent.locate(batch_shape)
        if weights_extent is not None:
            spans["first_weight"] = weights_extent.locate(batch_shape)[0]
        spans["run"] = np.arange(len(spans))
        spans["point"] = (
            positions(model_shape, batch_shape) if pools is None else np.frombuffer(pools, np.int64)
        )
        spans.flags.writeable = False
        self.plans: dict[bool, dict[Any, Any]] = {False: {}, True: {}}  # by whether they are pooled

    @functools.cached_property
    def pooled(self) -> np.ndarray:
        """In order of their members, each of which is a run."""
        spans = pick(self.each, self.each["point"].argsort(kind="stable"))
        spans["run"] = spans["point"]
        spans.flags.writeable = False
        return spans


_kept = functools.lru_cache(maxsize=8)(Spans)


def spans_of(spans: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For runs with points of their own, from pooled spans."""
    firsts = spans["point"].searchsorted(owners)
    counts = spans["point"].searchsorted(owners, "right") - firsts
    own = pick(spans, slices.row_numbers(firsts, counts))
    own["run"] = own["point"] = np.arange(len(owners)).repeat(counts)
    return own
