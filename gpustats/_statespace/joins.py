"""The exact state at the start of each segment of a series, and the score at its stop.

Suppose that a segment starts from a known state x. Its filter then ends with the mean Phi x + b and
the covariance C, and its log-likelihood has the slope eta - J x by x. All the segments find those
five at once, from x = 0 and from a huge x along each axis. The host then walks over the segments,
as in the scan of Sarkka and Garcia-Fernandez (2021).
"""

import numpy as np

from gpustats._runtime.arrays import to_host
from gpustats._statespace._backend import Call
from gpustats._statespace.layout import Layout
from gpustats._statespace.plans import Plan
from gpustats._statespace.records import Inputs, Outputs, fields_of

_HUGE = 2.0**200  # Beside the effect of such a state, that of the data is lost in rounding.


def joined(call: Call, layout: Layout, plan: Plan, inputs: Inputs, goes_back: bool) -> Inputs:
    """The inputs, with which each task is exactly its part of one pass through the whole series."""
    size, count, counts = layout.size, len(plan.table), np.diff(plan.edges)
    given = np.empty((0, layout.state_width)) if inputs.earlier is None else to_host(inputs.earlier)
    effects, ends, scores = _elements(call, layout, plan, inputs, given)
    levels = [plan.edges[:-1][counts > k] + k for k in range(1, counts.max())]
    states, later = np.zeros((count, 2 * size + 3, size)), np.zeros_like(ends)
    for own in levels:
        states[own, : 1 + size] = ends[own - 1]
        mean, covariance, information = ends[own - 1, :1], ends[own - 1, 1:], scores[own, 1:]
        shrinking = np.linalg.inv(np.eye(size) + covariance @ information)
        scores[own, :1] -= mean @ information
        scores[own] = scores[own] @ shrinking
        ends[own, :1] += (mean + scores[own, :1] @ covariance) @ effects[own].mT
        effects[own], effect = effects[own] @ shrinking, effects[own]
        ends[own, 1:] = _symmetric(ends[own, 1:] + effects[own] @ covariance @ effect.mT)
    for own in levels[::-1] if goes_back else ():
        carried = later[own] @ effects[own]
        later[own - 1, :1] = scores[own, :1] + carried[:, :1]
        later[own - 1, 1:] = _symmetric(scores[own, 1:] + effects[own].mT @ carried[:, 1:])
    return inputs._replace(
        tasks=call.send(_starting_from(plan.table, len(given) + np.arange(count))),
        earlier=call.send(np.concatenate([given, states.reshape(count, -1)])),
        later=call.send(later.reshape(count, -1)) if goes_back else None,
    )


def _elements(
    call: Call, layout: Layout, plan: Plan, inputs: Inputs, given: np.ndarray
) -> list[np.ndarray]:
    """Each task's Phi; b over C; and eta over J. A series' first task has its own start.

    What is not finite becomes zero, and the segments then fail to meet.
    """
    size, count, backend = layout.size, len(plan.table), call.backend
    starts = np.zeros((1 + size, layout.state_width))
    starts[1:, :size] = _HUGE * np.eye(size)
    inputs = inputs._replace(earlier=call.send(np.concatenate([given, starts])))
    from_zero = inputs._replace(tasks=call.send(_starting_from(plan.table, len(given))))
    seams = call.xp.empty((count, 4, layout.seam_width))
    backend.backward(layout, from_zero, None, seams, None, plan.longest)

    axes = np.tile(len(given) + 1 + np.arange(size), count)
    from_afar = inputs._replace(tasks=call.send(_starting_from(plan.table.repeat(size, 0), axes)))
    far_seams = call.xp.empty((count * size, 2, layout.seam_width))
    backend.forward(layout, from_afar, Outputs(), far_seams, None)
    effects = call.fetch(far_seams[:, 1, :size].copy()).reshape(count, size, size).mT / _HUGE
    _, ends, scores, _ = call.fetch(seams).reshape(count, 4, -1, size)[:, :, :-1].swapaxes(0, 1)
    return [np.nan_to_num(own, posinf=0, neginf=0) for own in (effects, ends, scores)]


def _starting_from(table: np.ndarray, states: int | np.ndarray) -> np.ndarray:
    """The tasks that are not the first of their series start from those states."""
    tasks = fields_of(table := table.copy())
    tasks.state[...] = np.where(tasks.is_first, tasks.state, states)
    return table


def _symmetric(matrices: np.ndarray) -> np.ndarray:
    return (matrices + matrices.mT) / 2
