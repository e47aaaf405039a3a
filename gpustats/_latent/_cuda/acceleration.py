"""The launch that follows each pass of an accelerated fit."""

import cupy
import numpy as np

from gpustats._fitting.acceleration import Climbs
from gpustats._latent._cuda.kernels import kernel
from gpustats._latent._cuda.updates import block_for, eigenmodel_scratch, maximise, settle
from gpustats._latent.records import Form
from gpustats._latent.structure import Structure
from gpustats._runtime.arrays import Array, duplicate, upload


def prepare_climbs(structure: Structure) -> None:
    kernel("accelerate", structure.is_constrained)


def _n_scratch(structure: Structure) -> int:
    first = structure.terms[0]
    roots = 2 * first.n_classes * first.width**2 * (first.form == Form.ELLIPTICAL)
    return roots + eigenmodel_scratch(first) * structure.is_constrained


def climb_bytes(structure: Structure) -> int:
    """Of one run, beside those of its pass."""
    own = 2 * (structure.size + structure.n_sums) + _n_scratch(structure)
    return 8 * own + Climbs.run_bytes(structure.size, structure.n_directions)


class Climber:
    """Steers those runs, whose sums at the points reached it keeps."""

    def __init__(
        self, structure: Structure, climbs: Climbs, most_passes: int, slack: float
    ) -> None:
        self._structure, self._climbs, self._most_passes = structure, climbs, most_passes
        self._terms, self._slack = upload(np.array(structure.free_terms, np.int64)), slack
        self._anchors = cupy.empty((len(climbs.scalars), structure.n_sums))

    def step(self, trials: Array, sums: Array, runs: Array, going: Array, history: Array) -> None:
        """Puts the next trial points of those runs in place of these, which have those sums, and
        unmarks in `going` the runs that end."""
        structure, n_scratch = self._structure, _n_scratch(self._structure)
        following = maximise(structure, trials, duplicate(sums))
        kernel("accelerate", structure.is_constrained)(
            len(trials),
            block_for(structure.n_directions),
            *(trials, sums, following, runs, going, cupy.empty((len(trials), n_scratch))),
            *(history, self._anchors, *self._climbs[:4], self._terms, len(self._terms)),
            *(structure.size, structure.n_sums, n_scratch, structure.n_directions),
            *(history.shape[1], self._most_passes, self._slack),
        )
        settle(structure, trials)
