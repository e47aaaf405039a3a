"""A posterior's answers, from the factors of whole matrices."""

import math

import numpy as np

from gpustats._runtime.arrays import Array, to_host
from gpustats.gp import _dense, _joint
from gpustats.gp._backend import Call
from gpustats.gp._conditioned import Conditioned
from gpustats.gp._data import Data, Queries
from gpustats.gp._held_out import held_out
from gpustats.gp._records import Moments, Priors
from gpustats.gp._settings import Settings


class DenseGP(Conditioned):
    """It is `Solved`. Its factors extend those `before`, which are for the first of its points."""

    def __init__(
        self,
        call: Call,
        data: Data,
        priors: Priors,
        settings: Settings,
        before: Conditioned | None = None,
    ) -> None:
        problem = settings.problem(call, data, priors.structure, call.send(priors.rows))
        super().__init__(call, data, problem)
        self._priors = priors
        if before is not None and before.sizes == self.sizes:
            self.extend(call, before)
        else:
            self.factor(call, "cusolver" if settings.solver == "cusolver" else "auto")

    def _blank(self, call: Call, queries: Queries, *leading: int) -> Array:
        return call.xp.ndarray((*leading, *queries.shape, *self.data.outputs), self.problem.dtype)

    def summarised(self, call: Call) -> Array:
        return self.summary

    def predict(self, call: Call, queries: Queries, term: int | None, spreads: bool) -> Moments:
        out = Moments(self._blank(call, queries), self._blank(call, queries) if spreads else None)
        problem, blocks = self.ask(call, queries)
        if term is not None:
            problem = problem._replace(priors=call.send(self._priors.of_term(term)))
        for i, block in enumerate(blocks):
            if spreads:
                _dense.predict(call, problem, block, self.summary, out)
            else:
                _dense.predict_mean(call, problem, block, self.alphas[i], self.summary, out.mean)
        return out

    def covariances(self, call: Call, queries: Queries, noise: np.ndarray) -> Array:
        return _joint.covariances(call, self, queries, noise)

    def slopes(self, call: Call, queries: Queries) -> Moments:
        shape = self.data.x.shape[-1], math.prod(queries.shape), self.data.n_outputs
        out = Moments(*(self._blank(call, queries, shape[0]) for _ in range(2)))
        problem, blocks = self.ask(call, queries)
        for block, alphas in zip(blocks, self.alphas, strict=True):
            _dense.predict_slopes(call, problem, block, alphas, self.summary, out)
        return Moments(*(call.xp.ascontiguousarray(a.reshape(shape).swapaxes(0, 1)) for a in out))

    def deviations(self, call: Call, queries: Queries, n_samples: int, key: np.uint64) -> Array:
        return _joint.deviations(call, self, queries, n_samples, key)

    def held_out(self, call: Call, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return held_out(call, self, noise)

    def whitened(self, call: Call) -> np.ndarray:
        found, values = np.empty(self.data.y.size), call.fetch(self.summary)[:, 0]
        for block in self.blocks:
            exists, at = self.entries(block)
            own = to_host(block.whitened).mT + 0 * values[block.group.tasks["index"], None, None]
            found[at] = own[exists]
        return found.reshape(-1, self.data.n_outputs)
