"""Starts: their statistics against the E-step's, and the kernels against the reference."""

import numpy as np
import pytest

from gpustats import hmm
from gpustats._runtime.call import Call
from gpustats.hmm import _starts
from gpustats.hmm._backend import BACKENDS
from gpustats.hmm._data import Sequences
from gpustats.hmm._records import Sharing
from gpustats.hmm._reference import emissions, starts
from gpustats.hmm._sampler import Sampler
from tests.accuracy import assert_close
from tests.results import assert_same

SHAPES = {
    "diag": _starts.Shape(hmm.Gaussian, 3, 2),
    "full": _starts.Shape(hmm.Gaussian, 2, 9, "full"),
    "mixture": _starts.Shape(hmm.Mixture, 2, 2, "tied", 3),
    "symbols": _starts.Shape(hmm.Categorical, 3, 70),
    "rates": _starts.Shape(hmm.Poisson, 3, 2),
    "shares": _starts.Shape(hmm.Multinomial, 2, 3),
}
KEY = np.uint64(5)


def rows_for(rng, shape, n_rows):
    """Whole numbers, which tie, in two regimes and with gaps."""
    levels = np.where(np.arange(n_rows) // 25 % 2, 40, 3)[:, None]
    x = rng.poisson(levels, (n_rows, 1 if shape.kind is hmm.Categorical else shape.n_columns))
    x = np.where(rng.random(x.shape) < 0.1, np.nan, x.clip(max=69))
    x[30:45] = np.nan
    return x


@pytest.mark.parametrize("name", ["diag", "full", "symbols", "rates", "shares"])
def test_the_statistics_are_those_of_an_e_step(rng, name):
    shape = SHAPES[name]
    rows, table = rows_for(rng, shape, 900), np.array([[100, 800, 7]])
    plan = shape.plan(_starts.Recipe(Sharing.CLUSTERS, 8, "sticky"))
    windows = starts.describe_windows(rows, table, plan, KEY)
    labels = np.arange(plan.n_windows)[None] % shape.n_states
    found = starts.sum_windows(rows, None, table, windows, labels, plan, KEY)
    places = windows.places.ravel()
    assert places[places >= 0].min() < 104 and places.max() > 895
    weights = (labels == np.arange(shape.n_states)[:, None]) * windows.seen
    weights = weights.repeat(8, axis=1) * (places >= 0)
    taken = rows[places, 0] if name == "symbols" else rows[places]
    assert_close(
        found, emissions.tally(_starts._blank(shape, windows.frames), taken[None], weights[None])
    )


@pytest.mark.parametrize("name", SHAPES)
def test_every_kind_of_start_is_the_same_on_both_back_ends(cupy, rng, name):
    shape, lengths = SHAPES[name], [3, 70, 300]
    rows = rows_for(rng, shape, sum(lengths))
    sequences = Sequences.of(rows, lengths, name == "symbols")
    tasks = sequences.arrangement._replace(model_shape=(3,)).tasks()
    sampler, found = Sampler(sequences.observations, tasks), []
    for device in ("cuda", "cpu"):
        with Call(BACKENDS, device, False) as call:
            wanted = _starts.recipes(shape.kind, 11)
            found.append(_starts.starts(call, sampler, np.arange(3), shape, wanted, 1, KEY))
    assert_same(*found)
