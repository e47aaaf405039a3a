"""The M-step on the host, for both back ends."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting.conjugate import NO_PRIOR, UNVISITED, Prior, Update
from gpustats._runtime import checks
from gpustats._runtime.reductions import across
from gpustats.hmm._records import Counts
from gpustats.hmm.emissions import Emission
from gpustats.hmm.emissions.base import estimate
from gpustats.hmm.model import Model


class Marks(NamedTuple):
    """As in Fit."""

    unvisited: np.ndarray
    collapsed: np.ndarray


def checked_update(kind: type[Emission], fixed: Any, prior: Any, variance_floor: Any) -> Update:
    if not isinstance(fixed, Iterable):
        raise TypeError(f"fixed is {fixed!r}; pass the name of a parameter, or several.")
    names = {fixed} if isinstance(fixed, str) else set(fixed)
    for name in names:
        checks.require_choice(name, "fixed", "initial", "transition", "emission", *kind._NAMES)
    prior = NO_PRIOR if prior is None else prior
    checks.require_type(prior, "prior", Prior, "an hmm.Prior")
    return Update(
        frozenset(names.union(kind._NAMES) if "emission" in names else names),
        prior,
        None if variance_floor is None else checks.as_number(variance_floor, "variance_floor", 0),
    )


def counted_matrices(model: Model) -> int:
    """EM leaves time-varying transitions as they are."""
    return 0 if model._varies else 1


@np.errstate(all="ignore")
def maximise(model: Model, counts: Counts, update: Update) -> tuple[Model, Marks]:
    """A member with an impossible sequence, or with a singular covariance, becomes NaN."""
    fields, sums, n = {}, counts.emission, model.n_states
    if "initial" not in update.fixed:
        found = counts.initial + update.prior._for("initial", (n,))
        fields["initial"], fields["log_initial"] = estimate(found, model.log_initial)
    if model._varies:
        unvisited = (abs(sums) < UNVISITED).all(axis=-1) & (sums.shape[-1] > 0)
    else:
        found = counts.transition[..., 0, :, :]
        unvisited = across(np.add, found) < UNVISITED
        if np.count_nonzero(unvisited):  # One row is too little to learn an emission from.
            lone = unvisited & (counts.initial + found.sum(axis=-2) < 1.001)
            sums = np.where(lone[..., None], 0, sums)
        if "transition" not in update.fixed:
            found = found + update.prior._for("transition", (n, n))
            fields["transition"], fields["log_transition"] = estimate(found, model.log_transition)
    emission, collapsed = model.emission._maximise(sums, update)
    updated = model._replace(**fields, emission=emission)

    failed = ~np.isfinite(counts.log_likelihood)
    if hasattr(emission, "covariances"):
        own_axes = tuple(range(failed.ndim, emission.covariances.ndim))
        failed = failed | np.isnan(emission.covariances).any(axis=own_axes)
    sound = ~failed[..., None]
    return with_failures(updated, failed), Marks(unvisited & sound, collapsed & sound & ~unvisited)


def with_failures(model: Model, failed: np.ndarray) -> Model:
    if not np.count_nonzero(failed):
        return model
    return model._map(lambda array: np.where(failed.T, np.nan, array.T).T)
