"""Running a traced stage over arrays of particles."""

from typing import Any

import numpy as np

from gpustats._compiler.operations import OPERATIONS
from gpustats._compiler.tape import Stage
from gpustats.distributions._samplers import SAMPLERS
from gpustats.smc._tracing.source import STANDARD

_STEPS_AT_ONCE = 256  # for which the values that all particles share are worked out together


class Playback:
    """`parameters` is (B, K), `data` (B, T, columns) and `steps` (B, T), where B may be 1."""

    def __init__(
        self, stage: Stage, parameters: np.ndarray, data: np.ndarray, steps: np.ndarray
    ) -> None:
        self._stage, self._nodes = stage, stage.tape.nodes
        self._parameters, self._data, self._steps = parameters, data, steps
        self._varying = [index for index in stage.order if self._nodes[index].varies]
        last_use = {used: index for index in self._varying for used in self._nodes[index].arguments}
        last_use |= dict.fromkeys(stage.results, -1)
        self._handed = [index for index in last_use if not self._nodes[index].varies]
        self._finished: dict[int, list[int]] = {index: [] for index in (*self._varying, -1)}
        for used, index in last_use.items():
            self._finished[index].append(used)
        self._start, self._shared = -1, dict[int, Any]()

    def run(self, i: int, noise: Any, state: Any = None, following: Any = None) -> list[Any]:
        """The stage's results at step i. The states' second axis is their entries."""
        start, at = divmod(i, _STEPS_AT_ONCE)
        if start != self._start:
            self._start, self._shared = start, self._prepare(start * _STEPS_AT_ONCE)
        column = (slice(None), at, None) + (None,) * (following is not None)
        values = {index: v[column] if v.ndim else v for index, v in self._shared.items()}
        for index in self._varying:
            name, arguments, detail = self._nodes[index][:3]
            if name in OPERATIONS:
                values[index] = OPERATIONS[name].evaluate(*[values[used] for used in arguments])
            elif name in STANDARD:
                values[index] = noise.standard(name, detail)
            elif name in SAMPLERS:
                values[index] = noise.sample(name, detail, *[values[used] for used in arguments])
            else:
                values[index] = (state if name == "state" else following)[:, detail]
            for used in self._finished[index]:
                del values[used]
        return [values[index] for index in self._stage.results]

    def _prepare(self, first: int) -> dict[int, Any]:
        """What the particles need of the shared values: single numbers, or (B, steps) arrays."""
        span, values = slice(first, first + _STEPS_AT_ONCE), dict[int, Any]()
        for index in self._stage.order:
            name, arguments, detail, _, varies = self._nodes[index][:5]
            if name == "constant":
                values[index] = np.array(detail)[()]
            elif name == "parameter":
                values[index] = self._parameters[:, detail, None]
            elif name == "datum":
                values[index] = self._data[:, span, detail]
            elif name == "time":
                values[index] = self._steps[:, span].astype(float)
            elif name == "table":  # (B, steps, entries), where the first two may be 1
                table = OPERATIONS[name].evaluate(*[values[used] for used in arguments])
                values[index] = np.array(table, ndmin=3, copy=None)
            elif not varies:
                values[index] = OPERATIONS[name].evaluate(*[values[used] for used in arguments])

        def spread(value: Any) -> Any:
            if value.size == 1:
                return value.reshape(())[()]
            shape = len(value), _STEPS_AT_ONCE, *value.shape[2:]
            return np.broadcast_to(value, shape) if value.shape[1] == 1 else value

        return {index: spread(values[index]) for index in self._handed}
