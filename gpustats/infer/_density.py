"""A model's log density under a prior, as the stages that the back ends compute."""

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gpustats._compiler.tape import Tape
from gpustats.infer._outline import Outline
from gpustats.infer._records import MOST_NARROW
from gpustats.infer._stages import Prior, Tracing

_Traced = TypeVar("_Traced")


def _traced_once(trace: Callable[[Tracing], _Traced]) -> "functools.cached_property[_Traced]":
    def traced(density: "Density") -> _Traced:
        with np.errstate(all="ignore"):
            return trace(Tracing(*density._inputs))

    return functools.cached_property(traced)


class Density:
    """Each stage is traced when it is first asked for. `Tracing` describes them.

    `tape` goes on from the outline's, and has the nodes of any `prior`. Derivatives are by
    the `free` entries of the parameters.
    """

    deviations = _traced_once(Tracing.deviations)
    stepwise = _traced_once(Tracing.stepwise)
    survey = _traced_once(Tracing.survey)
    slopes = _traced_once(Tracing.slopes)
    newton = _traced_once(Tracing.newton)
    scoring = _traced_once(Tracing.scoring)
    log_densities = _traced_once(Tracing.log_densities)
    arguments = _traced_once(Tracing.arguments)
    draws = _traced_once(Tracing.draws)
    residuals = _traced_once(Tracing.residuals)

    def __init__(
        self, outline: Outline, tape: Tape, prior: Prior, free: tuple[int, ...], weighted: bool
    ) -> None:
        self.outline, self.free, self.has_prior = outline, free, bool(prior)
        # Whether a stage gives a whole matrix of curvatures, and not one column of it.
        self.is_narrow = len(free) <= MOST_NARROW
        self.n_directions = 1 if self.is_narrow else len(free)
        self._inputs = outline, tape, prior, free, weighted
        self._key = outline, repr(tape.nodes[len(outline.tape.nodes) :]), prior, free, weighted

    @classmethod
    def of(
        cls,
        outline: Outline,
        tape: Tape | None = None,
        prior: Prior = (),
        free: tuple[int, ...] = (),
        weighted: bool = False,
    ) -> "Density":
        """One that is equal to an earlier one shares its stages."""
        return _first_like(cls(outline, tape or outline.tape, prior, free, weighted))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Density) and other._key == self._key


@functools.lru_cache(maxsize=64)
def _first_like(density: Density) -> Density:
    return density
