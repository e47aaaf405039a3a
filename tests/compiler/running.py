"""Runs a traced function of some numbers on either back end, as the step of a model."""

import warnings

import numpy as np

from gpustats import smc


def computing(function, n_inputs):
    """A model that observes nothing, and whose state becomes the function's results."""
    sizes = []

    def initial(rng, p):
        inputs = [np.where(rng.random() < 2, value, rng.random()) for value in p.inputs]
        sizes.append(len(function(*inputs)))
        return (*inputs, *[0] * sizes[0])

    return smc.Model(
        initial,
        lambda state, rng, p, t: (*state[:n_inputs], *function(*state[:n_inputs])),
        lambda state, p, t: smc.Normal(),
        {"inputs": np.ones(n_inputs)},
        shapes={"inputs": n_inputs},
    )


def run(model, *inputs, dtype=None, device="cpu"):
    """(cases, results), for inputs that broadcast to (cases,)."""
    model = model.replace(inputs=np.stack(np.broadcast_arrays(*map(np.atleast_1d, inputs)), -1))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The simulation is not finite")
        return smc.simulate(model, 1, dtype=dtype, device=device).states[:, 0, len(inputs) :]
