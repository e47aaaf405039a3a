"""A level, with a slope, a season and a cycle, in state-space form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpustats._runtime.arrays import Shape
from gpustats._statespace.system import System
from gpustats.kalman._forms import Form, Start
from gpustats.kalman._ranges import VARIANCE, Between, Range
from gpustats.kalman._summary import Summary

_PERIODS_TRIED = 24


@dataclass(frozen=True)
class Structural(Form):
    slope: bool
    season: int | None
    cycle: bool

    @property
    def n_starts(self) -> int:
        return 8 if self.cycle else 1 + len(self._variances)

    @property
    def _variances(self) -> list[str]:
        return ["noise", "level", *(n for n in ("slope", "season", "cycle") if getattr(self, n))]

    @property
    def parameters(self) -> Mapping[str, tuple[Shape, Range]]:
        ranges = dict.fromkeys(self._variances, VARIANCE)
        ranges |= {"period": Between(2.0), "damping": Between(0.0, 1.0)} if self.cycle else {}
        return {name: ((), own) for name, own in ranges.items()}

    @property
    def differences(self) -> tuple[int, ...]:
        return (self.season or 1,) + (1,) * self.slope

    @property
    def has_mean(self) -> bool:
        return False

    def system(self, p: Any) -> System:
        lags = [f"season_lag_{lag}" for lag in range(1, (self.season or 0) - 1)]
        names = ["level", *["slope"] * self.slope, *["season"] * bool(self.season), *lags]
        n_diffuse, names = len(names), names + ["cycle", "cycle_quadrature"] * self.cycle
        transition = np.zeros((len(names), len(names)), object)
        transition[0, : 1 + self.slope] = transition[self.slope + 0, self.slope + 0] = 1
        if self.season:
            own = slice(first := names.index("season"), n_diffuse)
            transition[own, own] = np.eye(self.season - 1, k=-1)
            transition[first, own] = -1
        process, initial = [getattr(p, name, 0) for name in names], [0] * len(names)
        if self.cycle:
            angle = 2 * np.pi / p.period
            cosine, sine = p.damping * np.cos(angle), p.damping * np.sin(angle)
            transition[-2, -2] = transition[-1, -1] = cosine
            transition[-2, -1], transition[-1, -2] = sine, -sine
            process[-2:], initial[-2:] = [p.cycle * (1 - p.damping**2)] * 2, [p.cycle] * 2
        loading = [name in ("level", "season", "cycle") for name in names]
        return System(
            transition,
            process,
            np.array(loading, float),
            p.noise,
            initial_covariance=initial,
            diffuse=range(n_diffuse),
            state_names=names,
        )

    def starts(self, summary: Summary, given: Start) -> list[Start]:
        """Each source of variance takes a turn at being the main one."""
        spread, names = summary.variance[:, 0], self._variances
        spread = spread / (self.season or 1) ** 0.5
        minor = {name: spread * (1e-4 if name == "slope" else 1e-2) for name in names}
        found = [{name: 20 * own for name, own in minor.items()}]
        found += [minor | {name: spread / 2} for name in names if name != "cycle"]
        if not self.cycle:
            return found
        longest = np.maximum(summary.n_values / 3, 6)
        periods = [2.5 * (longest / 2.5) ** own for own in np.linspace(0, 1, _PERIODS_TRIED)]
        return [
            start | {"period": period, "damping": 0.9, "cycle": spread * period / 8}
            for period in periods
            for start in found[:2]
        ]
