"""The Gaussians that a variational fit moves, on the back end."""

from typing import Any

import numpy as np

from gpustats._reparameterised._backend import Call
from gpustats._reparameterised.arguments import Arrays
from gpustats._reparameterised.passes import compute, layout_of
from gpustats._reparameterised.records import Ascent, Memory, Noise, Report
from gpustats._runtime import executor
from gpustats._runtime.arrays import FLOAT64, Array, to_host


class Approximation:
    def __init__(
        self,
        call: Call,
        means: np.ndarray,  # (B, K, D)
        scales: np.ndarray,  # deviations, (B, K, D), or if `full` Cholesky factors
        full: bool,
        is_mixture: bool,
        dtype: np.dtype,
    ) -> None:
        count, self.n_components, n_dims = means.shape
        scale = scales if full else 2 * np.log(scales)
        logits = np.full((count, self.n_components), -np.log(self.n_components))
        own_coordinates = n_dims + n_dims ** (1 + full) + 1
        memory = np.zeros((count, Memory.MEMORIES, self.n_components, own_coordinates))
        memory[:, Memory.BOOST] = 1
        self.n_coordinates = self.n_components * own_coordinates
        self._call, self._dtype, self.count, self.is_mixture = call, dtype, count, is_mixture
        self._state = Ascent(*(call.put(a.copy(), FLOAT64) for a in (means, scale, logits, memory)))
        self._sound_mean = self._state.mean.copy()  # the last whose draws were all finite
        self._scale_name = "cholesky" if full else "log_var"
        self._minus_one = call.send(np.full((), -1, dtype))

    def parameters(self) -> Arrays:
        """In float64, by the samplers' names."""
        mean, scale, logits, _ = self._state
        if self.is_mixture:
            return {"mean": mean, self._scale_name: scale, "logits": logits}
        return {"mean": mean[:, 0], self._scale_name: scale[:, 0]}

    def first_component(self) -> tuple[np.ndarray, np.ndarray]:
        """On the host: its means, and each entry's deviation when the others are held."""
        mean, scale = (to_host(array[:, 0]) for array in self._state[:2])
        if self._scale_name == "log_var":
            return mean, np.exp(scale / 2)
        usable = np.isfinite(scale).all(axis=(1, 2)) & scale.diagonal(0, 1, 2).all(axis=1)
        whiteners = np.linalg.inv(np.where(usable[:, None, None], scale, np.eye(mean.shape[1])))
        return mean, 1 / np.linalg.norm(whiteners, axis=1)

    def draw(self, noise: Noise) -> Arrays:
        return self._compute("sample", {}, noise=noise)

    def draw_for_user(self, noise: Noise) -> Arrays:
        """They go to the host as they are made, if the card cannot hold them twice."""
        count, _, n_dims = self._state.mean.shape
        item_bytes = 2 * (n_dims + 2) * self._dtype.itemsize
        n_bytes = count * (noise.n_samples or 1) * item_bytes
        streamed = executor.slice_items(self._call, n_bytes, item_bytes)
        return self._compute("sample", {}, noise=noise, streamed=streamed)

    def ascend(
        self,
        noise: Noise,
        log_q: Array,
        log_p: Array,
        gradients: Array,
        controls: np.ndarray,
        step: int,
        negligible: float,
    ) -> np.ndarray:
        """One step from the draws of `noise`, and its report."""
        upstream = {"grad_z": gradients, "grad_log_q": self._minus_one}
        found = self._compute("sample_backward", upstream, noise=noise, path_only=True)
        state, by_draw = self._state, (noise.n_samples, self.n_components, len(controls))
        before = state.mean.copy()
        report = self._call.backend.ascend(
            *(state, self._call.send(controls), step, negligible),
            *(log_p.reshape(by_draw), log_q.reshape(by_draw)),
            found["mean"].reshape(state.mean.shape),
            found[self._scale_name].reshape(state.scale.shape),
        )
        report = self._call.fetch(report)
        if len(rejected := np.flatnonzero(~np.isfinite(report[:, Report.ELBO]))):
            before[rejected] = self._sound_mean[rejected]
        self._sound_mean = before
        return report

    def retreat(self, members: np.ndarray) -> None:
        """Takes their means half way back to where the draws were last finite, halves their
        deviations, and stops their momentum."""
        mean, scale, _, memory = self._state
        mean[members] = (mean[members] + self._sound_mean[members]) / 2
        is_full = self._scale_name == "cholesky"
        scale[members] = scale[members] / 2 if is_full else scale[members] - np.log(4)
        memory[members, Memory.FIRST], memory[members, Memory.BOOST] = 0, 1

    def _compute(self, primitive: str, upstream: Arrays, noise: Noise, **options: Any) -> Arrays:
        arrays = upstream | self.parameters()
        layout = layout_of(arrays, noise)
        return compute(self._call, primitive, layout, arrays, self._dtype, noise=noise, **options)
