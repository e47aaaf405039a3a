"""The way back through the filtered series. kernels/statespace/smoother.cuh has the algebra."""

import numpy as np

from gpustats._statespace._reference.filtering import Filter, Innovation, State, as_variance
from gpustats._statespace._reference.seams import note
from gpustats._statespace.layout import Layout, Matrices
from gpustats._statespace.records import INFINITE_FROM, Inputs, Outputs


class _Smoother:
    """`shift`, `cross` and `spread` mean something only for the tasks that are `is_wide`."""

    def __init__(self, layout: Layout, count: int, is_gradient: bool) -> None:
        self._layout, self._is_gradient = layout, is_gradient
        self.score, self._shift = np.zeros((2, count, layout.size, 1))
        self.information, self._cross, self._spread = np.zeros((3, count, layout.size, layout.size))
        self._is_wide, self._is_undetermined = np.zeros((2, count, 1, 1), bool)
        self._identity = np.eye(layout.size)

    @property
    def seam(self) -> np.ndarray:
        return np.concatenate([self.score.mT, self.information], axis=1)

    @property
    def covariance_slope(self) -> np.ndarray:
        return (self.score * self.score.mT - self.information) / 2

    def restart(self, tasks: np.ndarray, state: State | None, later: np.ndarray | None) -> None:
        """These tasks end at this state, and have nothing to learn but what comes `later`."""
        for array in (self.score, self.information, self._shift, self._cross):
            array[tasks] = 0
        if later is not None:
            own = later.reshape(len(later), -1, self._layout.size)[tasks]
            self.score[tasks], self.information[tasks] = own[:, :1].mT, own[:, 1:]
        self._is_wide[tasks] = self._is_undetermined[tasks] = False
        if state is not None and (wide := state.wide) is not None:
            self._is_wide[tasks, 0, 0] = wide.is_there[tasks]
            self._is_undetermined[tasks, 0] = (wide.weights[tasks] >= INFINITE_FROM).any(axis=2)
            self._spread[tasks] = wide.weights[tasks] * self._identity

    def mean(self, state: State) -> np.ndarray:
        mean = state.mean + state.covariance @ self.score
        return mean if state.wide is None else mean + state.wide.columns @ self._shift

    def variance(self, state: State) -> np.ndarray:
        plain = state.covariance
        found = plain.diagonal(0, 1, 2) - np.vecdot(plain @ self.information, plain)
        if state.wide is None:
            return found
        columns = state.wide.columns
        found = found + np.vecdot(columns @ self._spread - 2 * plain @ self._cross, columns)
        is_lost = state.wide.covariance.diagonal(0, 1, 2) >= INFINITE_FROM
        return np.where(is_lost & self._is_undetermined[:, 0], np.inf, found)

    def undo_update(
        self, loading: np.ndarray, found: Innovation, state: State | None
    ) -> list[np.ndarray]:
        """Returns the derivatives by the channel's loading, noise and offset."""
        gain, bent = found.gain, self.information @ found.gain
        pull = found.error * found.precision - gain.mT @ self.score
        stiffness, of_loading = found.precision + gain.mT @ bent, gain
        # A diffuse observation adds nothing to the likelihood, so a gradient omits its variance.
        own_part = (found.variance < self._layout.diffuse_from) | (not self._is_gradient)
        if state is not None and self._is_gradient:
            of_loading = pull * self.mean(state) - own_part * gain + state.covariance @ bent
        self.score = self.score + loading.mT * pull
        across = (stiffness / 2 * loading.mT - bent) * loading
        self.information = self.information + across + across.mT
        if state is not None and state.wide is not None:
            assert found.gains is not None and found.seen is not None
            pulled = gain.mT @ self._cross
            of_loading = of_loading + state.wide.columns @ pulled.mT
            # LU swaps no rows of an upper triangle, so this is plain back substitution.
            undo = np.linalg.inv(self._identity + np.triu(found.gains.mT * found.seen, 1))
            self._cross = (self._cross + loading.mT * (own_part * found.gains - pulled)) @ undo.mT
            self._shift = undo @ (self._shift + found.gains.mT * found.error)
            self._spread = undo @ self._spread @ undo.mT
        return [of_loading.mT, (pull * pull - stiffness) / 2, pull]

    def undo_prediction(self, transition: np.ndarray, before: State | None) -> list[np.ndarray]:
        """Returns the derivatives by the transition, the process covariance and the drift."""
        score, moved = self.score, self.information @ transition
        of_process = of_transition = self.covariance_slope if self._is_gradient else moved
        self.score, information = transition.mT @ score, transition.mT @ moved
        self.information = (information + information.mT) / 2
        wide, cross = before and before.wide, self._cross
        if wide:
            unfolds = wide.is_there[:, None, None] & ~self._is_wide
            weighted = wide.columns * wide.weights
            cross = np.where(unfolds, moved @ weighted, cross)
            self._cross, self._is_wide = transition.mT @ cross, self._is_wide | unfolds
            self._shift = np.where(unfolds, weighted.mT @ self.score, self._shift)
            spread = wide.weights * self._identity - weighted.mT @ self._cross
            self._spread = np.where(unfolds, spread, self._spread * self._is_wide)
        if before is not None and self._is_gradient:
            of_transition = score * self.mean(before).mT - moved @ before.covariance
            of_transition -= cross @ wide.columns.mT if wide else 0
        return [of_transition, of_process, score.mT]


def backward(
    layout: Layout,
    inputs: Inputs,
    out: Outputs | None,
    seams: np.ndarray | None,
    flag: int | None,
    longest: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Fills the outputs with the smoothed states, and returns each task's totals.

    Without outputs, the derivatives by the fixed entries follow the totals, and the second result
    has those by the varying ones. No task has more steps than `longest`. Its last two seams are
    scores over their information.
    """
    kalman, is_gradient = Filter(layout, inputs), out is None
    keeps_states, n_steps = layout.needs_states(is_gradient), kalman.tasks.n_steps
    ends = {*n_steps.tolist()}
    states, trail = [kalman.state if keeps_states else None], []
    for t in range(longest + 1):
        if seams is not None and t in kalman.edges:
            note(seams, kalman.tasks, t, kalman.state.seam, kalman.shocks)
        if t < longest:
            trail.append([(own, state if keeps_states else None) for own, state in kalman.step(t)])
            states.append(trail[-1][-1][1])

    smoother = _Smoother(layout, kalman.count, is_gradient)
    slopes = np.zeros((kalman.count, layout.n_fixed * is_gradient))
    varying_slopes = np.zeros((0, 0)) if inputs.varying is None else np.zeros_like(inputs.varying)
    for t in range(longest, -1, -1):
        if t in ends:
            smoother.restart(n_steps == t, states[t], inputs.later)
        if seams is not None and t in kalman.edges:
            note(seams[:, 2:], kalman.tasks, t, smoother.seam)
        if not t:
            break
        matrices, (own, places) = kalman.matrices(t - 1), kalman.own_steps(t - 1)
        if out is not None and (state := states[t]) is not None:
            out.mean[places] = smoother.mean(state)[own, : layout.n_shown, 0]
            if out.variance is not None:
                out.variance[places] = as_variance(smoother.variance(state)[own, : layout.n_shown])
        found = _undo_step(smoother, matrices, trail.pop(), states[t - 1])
        for pattern, slope in zip(layout.patterns, found, strict=True):
            if is_gradient and pattern.varies:
                varying_slopes[places, pattern.slots] = slope[:, pattern.free][own]
            elif is_gradient and pattern.slots.stop > pattern.first:
                slopes[:, pattern.slots] += np.where(own[:, None], slope[:, pattern.free], 0)
    if is_gradient:
        initial = np.concatenate([smoother.score.mT, smoother.covariance_slope], axis=1)
        firsts = (kalman.tasks.is_first == 1) & (kalman.tasks.state < 0)
        slopes[firsts, layout.first_initial :] = initial[firsts].reshape(-1, layout.moments_width)
    return np.concatenate([kalman.totals, slopes], axis=1), varying_slopes


def _undo_step(
    smoother: _Smoother,
    matrices: Matrices,
    channels: list[tuple[Innovation, State | None]],
    before: State | None,
) -> list[np.ndarray]:
    """Returns the derivatives by each of the matrices."""
    rows = [
        smoother.undo_update(matrices.loading[:, e, None], *channels[e])
        for e in reversed(range(len(channels)))
    ]
    of_channels = [np.concatenate(own[::-1], axis=1) for own in zip(*rows, strict=True)]
    return smoother.undo_prediction(matrices.transition, before) + of_channels
