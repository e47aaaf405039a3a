"""The M-steps that need linear algebra are the same on the device as in NumPy, at any size."""

from dataclasses import replace

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpustats import distributions as dist
from gpustats import hmm, mixture
from gpustats._latent import _reference, eigenmodels, stationary
from gpustats._latent.structure import Ellipses, structure_of


@pytest.fixture
def kernels(cupy):
    from gpustats._latent import _cuda

    def run(name, structure, *arrays):
        sent = [None if array is None else cupy.asarray(array) for array in arrays]
        return getattr(_cuda, name)(structure, *sent).get()

    return run


def classes(covariance_type, spreads, counts):
    """Runs that have spherical covariances, and the sums of rows with those spreads."""
    n_runs, count, n, _ = spreads.shape
    component = dist.MultivariateT(5, np.zeros((count, n)), np.eye(n))
    model = mixture.Model(np.full(count, 1 / count), component)
    structure = structure_of(replace(model.outline, covariance_type=covariance_type))
    points, sums = model._points().repeat(n_runs, 0), np.zeros((n_runs, structure.n_sums))
    own = Ellipses.of(term := structure.terms[0], points)
    own.covariances[...], own.floors[...] = np.eye(n), 0
    products = term.sums(sums)[:, :, 0, :-4].reshape(n_runs, count, n + 1, n + 1)
    products[..., 1:, 1:] = spreads * counts[..., None, None]
    products[..., 0, 0] = term.sums(sums)[:, :, 0, -4] = counts
    return structure, points, sums


def random_spreads(rng, *shape):
    rows = rng.normal(size=(*shape, 3 * shape[-1])) * rng.uniform(0.5, 3, (*shape, 1))
    return rows @ rows.mT / rows.shape[-1]


@pytest.mark.parametrize("covariance_type", eigenmodels.OTHERS)
@pytest.mark.parametrize(("count", "n_dims"), [(1, 3), (3, 1), (4, 2), (3, 10), (35, 3)])
def test_mclusts_constraints(kernels, rng, covariance_type, count, n_dims):
    """The second run has a class with no rows, and the third has failed."""
    spreads, counts = random_spreads(rng, 3, count, n_dims), rng.uniform(5, 50, (3, count))
    counts[1, 1:2], spreads[2, -1, 0, 0] = 0, np.nan
    structure, *arrays = classes(covariance_type, spreads, counts)
    found, expected = (
        Ellipses.of(structure.terms[0], points).covariances
        for points in (
            kernels("maximise", structure, *arrays),
            _reference.maximise(structure, *arrays),
        )
    )
    assert np.isnan(found[2]).all()
    # The empty class's spread is spherical, so any axes are as good for it.
    found[1, 1:2], expected[1, 1:2] = (
        np.linalg.eigvalsh(c[1, 1:2, None]) for c in (found, expected)
    )
    assert_allclose(found, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("covariance_type", ["EEV", "VEV", "EVV", "VEE", "EVE", "VVE"])
@pytest.mark.parametrize("on_device", [False, True])
def test_a_lone_class_keeps_its_spread_in_any_units(kernels, rng, covariance_type, on_device):
    units = np.array([1e4, 1e-7, 1, 1e8, 1e-3])
    spreads = random_spreads(rng, 1, 1, 5)
    structure, *arrays = classes(covariance_type, spreads * np.outer(units, units), np.ones((1, 1)))
    own = Ellipses.of(structure.terms[0], arrays[0])
    own.covariances[...] = np.diag(units**2)
    step = (lambda *given: kernels("maximise", *given)) if on_device else _reference.maximise
    found = Ellipses.of(structure.terms[0], step(structure, *arrays)).covariances
    assert_allclose(found / np.outer(units, units), spreads, atol=1e-9)


def test_the_most_columns(kernels, rng):
    structure, *arrays = classes("VEV", random_spreads(rng, 1, 2, 64), np.array([[3.0, 8]]))
    found = kernels("maximise", structure, *arrays)
    assert_allclose(found, _reference.maximise(structure, *arrays), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("n_states", [1, 2, 5, 37, 128])
def test_a_stationary_start(kernels, rng, n_states):
    moves = rng.dirichlet(np.full(n_states, 0.3), (3, n_states)) + np.eye(n_states)
    moves[1] *= np.tri(n_states, k=1).T  # At most one state down, at a time.
    moves /= moves.sum(axis=-1, keepdims=True)
    model = hmm.Model("stationary", moves, dist.Gamma(2.0, 1.0 + np.arange(n_states)))
    structure, points = structure_of(model.outline.holding("shape")), model._points()
    sums = np.zeros((3, structure.n_sums))
    structure.gate.sums(sums)[:, :, 0] = moves * rng.uniform(5, 50, moves.shape)
    structure.gates["initial"].sums(sums)[:, 0, 0] = model.initial * rng.uniform(
        1, 9, (3, n_states)
    )
    completed = _reference.complete(structure, None, points, sums)
    assert_allclose(kernels("complete", structure, None, points, sums), completed, 1e-6, 1e-9)
    first = structure.gates["initial"].units(kernels("maximise", structure, points, completed))
    following = _reference.maximise(structure, points, completed)
    shares = structure.gates["initial"].units(following)[..., n_states:]
    assert_allclose(first[..., n_states:], shares, atol=1e-12)
    assert_allclose(np.exp(first[..., :n_states]), shares, atol=1e-12)


@pytest.mark.parametrize("rare_first", [False, True])
def test_a_state_that_is_seldom_visited_keeps_its_digits(kernels, rng, rare_first):
    """The shares fall by a factor of about 1e5 from each state to the next, down to the leak."""
    moves = np.eye(5) + np.eye(5, k=-1) + 1e-5 * np.eye(5, k=1)
    moves = (moves / moves.sum(axis=1, keepdims=True))[:: 1 - 2 * rare_first, :: 1 - 2 * rare_first]
    model = hmm.Model("stationary", moves, dist.Gamma(2.0, 1.0 + np.arange(5)))
    structure, points = structure_of(model.outline), model._points()
    sums, openings = np.zeros((1, structure.n_sums)), model.initial * rng.uniform(1, 9, 5)
    structure.gates["initial"].sums(sums)[:] = openings

    with mpmath.workdps(60):
        rates = mpmath.matrix(((moves + stationary.LEAK / 5) * (1 - np.eye(5))).tolist())
        inverse = (mpmath.diag(rates * mpmath.ones(5, 1)) - rates + mpmath.ones(5)) ** -1
        shares = mpmath.ones(1, 5) * inverse
        worth = inverse * mpmath.matrix([openings[k] / shares[k] for k in range(5)])
        shares, worth = np.array([*shares], float), np.array([*worth], float)
    assert_allclose(model.initial, shares, rtol=1e-12)
    slopes = moves * shares[:, None] * (worth - moves @ worth[:, None])

    for found in (
        _reference.complete(structure, None, points, sums),
        kernels("complete", structure, None, points, sums),
    ):
        counts = structure.gate.sums(found)[0, :, 0]
        assert_allclose(counts - moves * counts.sum(axis=1, keepdims=True), slopes, 1e-6, 1e-12)
