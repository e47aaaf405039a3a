"""The backward passes at a fixed seed."""

import numpy as np
import pytest

from gpustats import NumericalError, NumericalWarning, _reparameterised, normal
from gpustats._reparameterised.records import Sizes
from tests.accuracy import assert_close
from tests.normal.problems import (
    DENSITIES,
    SAMPLERS,
    Problem,
    assert_all_close,
    assert_matches_the_reference,
    gaussian,
)

ALL = SAMPLERS + DENSITIES
MIXTURES = ["sample_mixture", "sample_stratified", "mixture_logpdf"]


@pytest.mark.parametrize("n_samples", [None, 4])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_the_reference_matches_finite_differences(rng, name, full, n_samples):
    problem = Problem.of(
        name, rng, full, (2,), 3, 3, n_samples=n_samples, antithetic=bool(n_samples)
    )
    assert_all_close(problem.backward(device="cpu"), problem.differences())


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_the_path_derivative_holds_the_density_still(rng, name, full):
    problem = Problem.of(name, rng, full, (2,), 3, 3, n_samples=2)
    density = normal.logpdf if name == "sample" else normal.mixture_logpdf

    def loss(moved):
        z, _, *weights = moved.forward(device="cpu")
        results = z, density(z, **problem.arrays, device="cpu"), *weights
        return sum((a * b).sum() for a, b in zip(problem.upstream, results, strict=True))

    found = problem.backward(path_derivative=True, device="cpu")
    expected = problem.differences(loss)
    if name == "sample_mixture":  # Nothing is left for the logits but the score function.
        assert not found.pop("logits").any() and abs(expected.pop("logits")).max() < 1e-9
    assert_all_close(found, expected)


# Rows, components, dimensions and draws: around a quad, a warp and a block; several sweeps; too
# much for shared memory; and more draws than thread groups.
SHAPES = [(133, 3, 7, None), (5, 11, 132, None), (37, 3, 7, 6), (2, 70, 131, 2), (1, 3, 7, 2100)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["sample", "sample_mixture", *DENSITIES])
def test_diagonal_kernels_match_the_reference(cupy, dtype, rng, name, shape):
    rows, n_components, n_dims, n_samples = shape
    problem = Problem.of(name, rng, False, (rows,), n_components, n_dims, n_samples=n_samples)
    options = {"loss": problem.upstream[1][::-1].astype(dtype)} if name == "sample_mixture" else {}
    assert_matches_the_reference(problem, dtype, "cuda", **options)


@pytest.mark.parametrize("shape", [(35, 5, 1, None), (3, 3, 37, 2), (1, 2, 6, 600)], ids=str)
@pytest.mark.parametrize("name", ALL)
def test_correlated_kernels_match_the_reference(cupy, dtype, rng, name, shape):
    rows, n_components, n_dims, n_samples = shape
    problem = Problem.of(name, rng, True, (rows,), n_components, n_dims, n_samples=n_samples)
    options = {"loss": problem.upstream[1][::-1].astype(dtype)} if name == "sample_mixture" else {}
    assert_matches_the_reference(problem, dtype, "cuda", **options)


@pytest.mark.parametrize("path", [False, True])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_kernels_follow_pairs_and_paths_far_from_zero(cupy, dtype, rng, name, full, path):
    problem = Problem.of(name, rng, full, (9,), 3, 7, n_samples=6, antithetic=True)
    problem = problem.given(mean=problem.arrays["mean"] + 3000)
    options = (
        {"loss": (1e4 + problem.upstream[1]).astype(dtype)} if name == "sample_mixture" else {}
    )
    assert_matches_the_reference(problem, dtype, "cuda", path_derivative=path, **options)


@pytest.mark.long
@pytest.mark.parametrize("name", ["sample", "sample_mixture", *DENSITIES])
def test_rows_that_take_a_whole_block(cupy, rng, name):
    assert_matches_the_reference(Problem.of(name, rng, False, (2,), 2, 8197), np.float32, "cuda")


@pytest.mark.parametrize("name", ["sample_mixture", "logpdf"])
def test_factors_whose_vectors_do_not_fit_on_chip(cupy, rng, name, monkeypatch):
    card = _reparameterised._cuda.plans.current_card()._replace(shared_budget=1000)
    monkeypatch.setattr("gpustats._runtime.launch.current_card", lambda: card)
    assert _reparameterised._cuda.scratch_bytes("logpdf", Sizes(1, 7, True), 1) > 0
    assert_matches_the_reference(Problem.of(name, rng, True, (40,), 2, 7), np.float64, "cuda")


SHARED = [
    {"log_var": (), "logits": (3,)},
    {"mean": (1, 3, 7), "log_var": (2, 1, 3, 1), "logits": (4, 3), "z": (5, 1, 4, 7)},
    {"mean": (4, 3, 1), "cholesky": (7, 7), "logits": (2, 1, 3), "z": (7,)},
]


@pytest.mark.parametrize("members", [None, 1, 7])
@pytest.mark.parametrize("shapes", SHARED, ids=["scalar", "mixed", "tied"])
@pytest.mark.parametrize("name", MIXTURES)
def test_broadcast_arguments_get_summed_gradients(device, rng, name, shapes, members, small_pieces):
    n_samples = 5 if name == "mixture_logpdf" else 2
    if shapes.get("z") == (7,):
        n_samples = None
    problem = Problem.of(name, rng, "cholesky" in shapes, (2, 4), 3, 7, n_samples=n_samples)
    shared, copies = {}, {}
    for key in shapes.keys() & problem.arrays.keys():
        array, own = problem.arrays[key], shapes[key]
        shared[key] = array[(0,) * (array.ndim - len(own)) + tuple(map(slice, own))]
        copies[key] = np.broadcast_to(shared[key], array.shape)
    expected = problem.given(**copies).backward(device="cpu")
    for key, array in shared.items():
        gradient = expected[key].sum(axis=tuple(range(expected[key].ndim - array.ndim)))
        expected[key] = gradient.sum(tuple(np.flatnonzero(np.equal(array.shape, 1))), keepdims=True)
    if members:
        small_pieces(10**6, members)
    assert_all_close(problem.given(**shared).backward(device=device), expected)


def test_the_baseline_covers_all_of_a_rows_draws_however_they_are_cut(device, rng, small_pieces):
    problem = Problem.of("sample_mixture", rng, False, n_dims=7, n_samples=10)
    loss = rng.standard_normal((10, 3))
    expected = problem.backward(loss=loss, device="cpu")
    small_pieces()
    found = problem.converted(np.float32).backward(loss=loss + 50, device=device)
    assert_all_close(found, expected, np.float32)


def test_gradients_for_results_broadcast_too(device, rng):
    problem = Problem.of("sample_stratified", rng, False, (4,), 3, 7, n_samples=2)
    small = [rng.standard_normal((3, 1, 7)), np.float64(0.5), rng.standard_normal((2, 1, 4))]
    problem.upstream = [
        np.broadcast_to(a, b.shape) for a, b in zip(small, problem.upstream, strict=True)
    ]
    expected, problem.upstream = problem.backward(device="cpu"), small
    assert_all_close(problem.backward(device=device), expected)


@pytest.mark.parametrize("shape", [(1, 5000, 1), (3, 700, 37), (300, 3, 2), (2, 1, 5), (2, 0, 3)])
def test_sums_are_taken_in_float64(cupy, rng, shape):
    values = rng.standard_normal(shape).astype(np.float32) + np.float32(1e4)
    found = _reparameterised._cuda.sum_axis(cupy.asarray(values), np.dtype(float), None).get()
    assert_close(found, values.astype(float).sum(axis=1))


@pytest.mark.long
def test_a_float32_gradient_from_many_points_keeps_its_digits(device):
    z = np.full((300_000, 1), 0.1, np.float32)
    found = normal.logpdf_backward(1, z, np.float32([0]), 0.0, device=device)
    assert_close(found.mean, [30_000], np.float32)


@pytest.mark.parametrize("n_dims", [64, 128])
@pytest.mark.parametrize("name", MIXTURES)
def test_float32_mixtures_whose_densities_underflow(device, rng, name, n_dims):
    problem = Problem.of(name, rng, False, (5,), 3, n_dims)
    mean = problem.arrays["mean"] + [[0], [0], [30]]
    assert_matches_the_reference(problem.given(mean=mean), np.float32, device)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("name", ["sample_mixture", "mixture_logpdf"])
def test_a_logit_of_minus_infinity_gets_zero_gradients(device, dtype, rng, name, full):
    problem = Problem.of(name, rng, full, (9,), 3, 7)
    problem.arrays["logits"][:, 1] = -np.inf
    options = {"loss": problem.upstream[1]} if name == "sample_mixture" else {}
    found = problem.converted(dtype).backward(device=device, **options)
    assert all(np.isfinite(array).all() for array in found.values())
    assert not any(array[:, 1].any() for key, array in found.items() if key != "z")
    assert found["mean"][:, 0].any() and found["logits"].any()


@pytest.mark.parametrize("log_var", [-20.0, -300.0])
def test_tiny_variances_do_not_swamp_a_gradient(device, rng, log_var):
    """The slopes through z and through the density are huge, and cancel."""
    mean, grad_z = np.float32([[1e4] * 7, [1e4 + 1] * 7]), rng.standard_normal(7)
    options = {"rng": 0, "device": device}
    found = normal.sample_backward(grad_z, 1, mean[0], np.full(7, log_var), **options)
    assert_close(found.mean, grad_z, np.float32)
    assert_close(found.log_var, np.full(7, -0.5), np.float32, scale=2)
    found = normal.sample_mixture_backward(grad_z, 1, mean, log_var, [0, 0], loss=None, **options)
    assert_close(found.mean.sum(axis=0), grad_z, np.float32)
    assert_close(found.log_var, -3.5, np.float32)
    assert found.logits is None


def test_a_tiny_factor_does_not_swamp_a_gradient(device, rng):
    grad_z, root = rng.standard_normal(7), 1e-30 * gaussian(rng, (7,), True)["cholesky"]
    found = normal.sample_backward(grad_z, 1, np.ones(7), cholesky=root, rng=0, device=device)
    assert_close(found.mean, grad_z)
    assert_close(found.cholesky, -np.diag(1 / np.diag(root)))
    assert abs(np.tril(found.cholesky, -1)).max() < 10


@pytest.mark.parametrize("name", DENSITIES)
def test_missing_entries_have_no_gradient(device, rng, name):
    problem, kept = Problem.of(name, rng, False, n_dims=7), [0, 1, 2, 3, 5, 6]
    problem.arrays["z"][:, 4] = np.nan
    own = {key: array[..., kept] for key, array in problem.arrays.items() if key != "logits"}
    expected = problem.given(**own).backward(device="cpu")
    expected |= {key: np.insert(expected[key], 4, 0, axis=-1) for key in own}
    assert_all_close(problem.backward(device=device), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_every_bad_value_is_named(device, rng, name, full, value):
    problem = Problem.of(name, rng, full, (2,), 3, 7)
    names = ["grad"] if name in DENSITIES else ["grad_z", "grad_log_q", "grad_weights"]
    options = {"loss": np.zeros(2)} if name == "sample_mixture" else {}
    given = dict(zip(names, problem.upstream, strict=False)) | problem.arrays | options
    for key, array in given.items():
        is_unread = (name, key, full) == ("sample", "mean", False)
        if is_unread or (key, str(value)) in [("z", "nan"), ("logits", "-inf")]:
            continue
        kept, array.flat[-1] = array.flat[-1], value
        with pytest.raises(ValueError, match=rf"^{key}\[.*\] is {value}"):
            problem.backward(device=device, **options)
        problem.backward(device=device, check=False, **options)
        array.flat[-1] = kept


def test_a_gradient_that_overflows_fails_alone(device):
    z, log_var = np.ones((3, 1), np.float32), np.float32([[0], [-400], [0]])
    with pytest.warns(NumericalWarning, match="gradient overflows float32 for member 1,"):
        found = normal.logpdf_backward(1, z, 0 * z, log_var, device=device)
    assert np.isnan(found.mean[:, 0]).tolist() == [False, True, False]
    with pytest.raises(NumericalError, match="gradient overflows"):
        normal.sample_backward(3e38, 0, np.float32([0]), -99.0, n_samples=2, rng=0, device=device)


@pytest.mark.parametrize("seed", [None, np.random.default_rng(0)])
@pytest.mark.parametrize("name", SAMPLERS)
def test_only_a_seed_can_repeat_the_draws(rng, name, seed):
    problem = Problem.of(name, rng, False)
    problem.options["rng"] = seed
    with pytest.raises(TypeError, match="Pass one seed to both calls"):
        problem.backward()


def test_gradients_that_do_not_fit_the_forward_call():
    mean, mixture = np.zeros((5, 3)), (np.zeros((5, 2, 3)), 0.0, [0, 0])
    with pytest.raises(ValueError, match=r"grad_z has shape \(4, 5, 3\), .* shape \(5, 3\)"):
        normal.sample_backward(np.zeros((4, 5, 3)), 0, mean, 0.0, rng=0)
    with pytest.raises(ValueError, match=r"grad has shape \(3,\)"):
        normal.logpdf_backward(np.zeros(3), mean, 0.0, 0.0)
    with pytest.raises(ValueError, match=r"each draw's own term of the loss, of shape \(4, 5\)"):
        normal.sample_mixture_backward(0, 0, *mixture, loss=1.0, n_samples=4, rng=0)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_an_empty_batch(device, rng, name, full):
    problem = Problem.of(name, rng, full, (0,), n_dims=7, n_samples=4)
    found = problem.backward(device=device)
    assert all(found[key].shape == array.shape for key, array in problem.arrays.items())
    shared = problem.given(mean=np.zeros(7)).backward(device=device)["mean"]
    assert shared.tolist() == [0] * 7


def test_no_points_give_zero_gradients(device):
    found = normal.logpdf_backward(1, np.zeros((0, 2, 7)), np.ones((2, 7)), 0.0, device=device)
    assert (
        found.z.shape == (0, 2, 7) and found.mean.tolist() == [[0] * 7] * 2 and found.log_var == 0
    )


@pytest.mark.parametrize("name", ALL)
def test_data_on_the_gpu_gives_gradients_there(cupy, device, rng, name):
    problem = Problem.of(name, rng, False, n_dims=7, n_samples=4)
    found = problem.converted(cupy.asarray).backward(device=device)
    assert_all_close({key: array.get() for key, array in found.items()}, problem.backward())
