"""Checking the user's gradient against the user's log density.

Along a short segment, the density's rise must equal the integral of the gradient. Simpson's rule
gives that integral, and its distance from the trapezoid rule bounds its error, also across a kink.
"""

import numpy as np

from gpustats._runtime import checks, pieces
from gpustats._runtime.arrays import Shape
from gpustats.normal._target import Target

_REACH = 0.25  # deviations, to each side
_GROUPS = 32  # More entries than this move together, until their group proves wrong.
# Differences that are let pass: in nats, as a share of the rise, and in units of the values' noise.
_NATS, _SHARE, _NOISES = 0.005, 0.01, 20
_NUDGES = 1e-3 * np.array([-2, -1, 1, 2])  # of the reach; they show that noise


def check_gradient(
    target: Target,
    means: np.ndarray,
    deviations: np.ndarray,
    batch_shape: Shape,
    at_once: int,
    rng: np.random.Generator,
) -> None:
    """Raises a ValueError that names a wrong entry, if there is one at a point near each member's
    mean. The arrays are (members, D), and the density is asked for `at_once` points at a time."""
    n_dims = means.shape[1]
    centre = target.rounded(means + deviations * rng.standard_normal(n_dims))
    reach = _REACH * deviations * rng.choice([-1, 1], n_dims)
    points = centre + np.r_[0, _NUDGES][:, None, None] * reach
    values, gradients = target.on_host(points)
    value, gradient = values[0], gradients[0]
    noise = abs(values[1:] - value - _NUDGES[:, None] * np.vecdot(gradient, reach)).max(axis=0)
    resolution = np.finfo(np.float32 if (values == values.astype("f")).all() else float).eps
    rounding = _NOISES * resolution * np.maximum(abs(value), 1)
    if (abs(target.on_host(points)[0][0] - value) > rounding).any():
        return  # The density is itself random, as with minibatches.
    allowed = _NATS + _NOISES * noise + rounding

    def rises(groups: list[np.ndarray]) -> np.ndarray:
        """For each group and member: by the values, by the gradients, and what may part them."""
        masks = np.array([np.isin(np.arange(n_dims), group) for group in groups])
        high = target.rounded(centre + masks[:, None] * reach)
        low = target.rounded(centre - (high - centre))
        (above, ahead), (below, behind) = target.on_host(high), target.on_host(low)
        trapezoid = np.vecdot(ahead + behind, high - low) / 2
        simpson = (trapezoid + 2 * np.vecdot(gradient, high - low)) / 3
        slack = allowed + 2 * abs(simpson - trapezoid) + _SHARE * abs(simpson)
        return np.stack([above - below, simpson, slack])

    suspects = np.arange(n_dims)
    while True:
        groups = np.array_split(suspects, min(len(suspects), _GROUPS))
        found, expected, slack = np.concatenate(
            [rises(groups[span]) for span in pieces.spans(len(groups), at_once)], axis=1
        )
        wrong = checks.first_index(np.isfinite(found) & (abs(found - expected) > slack))
        if wrong is None:
            return
        if len(suspects := groups[wrong[0]]) == 1:
            break
    member, entry = wrong[1], int(suspects[0])
    alone = np.arange(len(means)).reshape(batch_shape) == member
    given, implied = np.array([expected[wrong], found[wrong]]) / (2 * reach[member, entry])
    raise ValueError(
        f"Entry {entry} of the gradient of log_density is wrong{checks.for_members(alone)}: near "
        f"z[{entry}] = {centre[member, entry]:.6g} it is {given:.6g}, but the values change at the "
        f"rate {implied:.6g}. Correct the gradient, or the value."
    )
