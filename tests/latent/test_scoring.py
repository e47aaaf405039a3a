"""A general mixture's densities, labels and steps, against SciPy and between the back ends."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from gpustats import distributions as dist
from gpustats import mixture
from tests.latent import problems
from tests.latent.problems import CASES, FEW, assert_same_model, mixed


def joint_by_scipy(name, model, x, own):
    weights = (
        model.weights.at(own["weight_predictors"]) if "weight_predictors" in own else model.weights
    )
    return CASES[name].oracle(x, own) + np.log(weights)


@pytest.mark.parametrize("name", CASES)
def test_densities_are_scipys(name, device, rng):
    model, x, own = mixed(name, rng, 70)
    expected = special.logsumexp(joint_by_scipy(name, model, x, own), axis=1)
    assert_allclose(mixture.logpdf(x, model, **own, device=device), expected, 1e-11, 1e-11, False)


@pytest.mark.parametrize("logistic", [True, False])
def test_responsibilities_labels_and_criteria(logistic, device, rng):
    model, x, own = mixed("tracks", rng, 300, logistic)
    joint, weights = joint_by_scipy("tracks", model, x, own), rng.integers(0, 3, 300)
    own["device"] = device
    assert_allclose(mixture.responsibilities(x, model, **own), special.softmax(joint, 1), 1e-10)
    assert_array_equal(mixture.predict(x, model, **own), joint.argmax(axis=1))
    assert model.n_parameters == 15 + 2 * (1 + logistic)
    price, total = model.n_parameters * np.log(weights.sum()), weights @ special.logsumexp(joint, 1)
    assert_allclose(mixture.bic(x, model, sample_weight=weights, **own), price - 2 * total)
    assert_allclose(
        mixture.aic(x, model, sample_weight=weights, **own), 2 * (model.n_parameters - total)
    )
    assert_allclose(
        mixture.icl(x, model, sample_weight=weights, **own), price - 2 * weights @ joint.max(1)
    )


@pytest.mark.parametrize("name", CASES)
def test_a_step_gains_and_is_the_same_on_the_card(name, cupy, rng):
    model, x, own = mixed(name, rng, 300, name in FEW[::2])
    own["sample_weight"] = rng.integers(0, 3, 300) / 2
    expected, before = mixture.em_step(x, model, **own, device="cpu")
    assert mixture.em_step(x, expected, **own, device="cpu").log_likelihood > before
    found = mixture.fit(x, 3, init=model, max_iter=1, tol=0, **own, device="cuda")
    assert_allclose(found.history[0], before, 1e-12)
    assert_same_model(found.model, expected, 1e-8)


def test_closed_forms_are_the_weighted_means(device, rng):
    parts = (
        dist.Poisson([1, 9]),
        dist.Bernoulli([0.2, 0.7]),
        dist.Exponential([1, 3]),
        dist.HalfNormal([2, 1]),
        dist.LogNormal([0, 1], [1, 2]),
    )
    x = mixture.sample(mixture.Model([0.5, 0.5], parts), 200, rng=rng).x * [3, 1, 20, 0.1, 50]
    model = mixture.Model([0.4, 0.6], parts)
    shares = mixture.responsibilities(x, model, device="cpu")
    mean = (shares / shares.sum(axis=0)).T.__matmul__
    found = mixture.fit(x, 2, init=model, max_iter=1, tol=0, device=device).model.component
    logs = np.log(x[:, 4])
    assert_allclose([found[0].mean, found[1].p, found[2].scale], mean(x[:, :3]).T)
    assert_allclose(found[3].scale ** 2, mean(x[:, 3] ** 2))
    assert_allclose(
        [found[4].mu, found[4].sigma ** 2], [mean(logs), mean(logs**2) - mean(logs) ** 2]
    )


@pytest.mark.parametrize("name", ["tracks", "heavy planes"])
def test_statistics_of_parts_add_up_to_a_step(name, device, rng):
    model, x, own = mixed(name, rng, 600, True)
    parts = [
        mixture.statistics(x[rows], model, **{k: v[rows] for k, v in own.items()}, device=device)
        for rows in (np.s_[:33], np.s_[33:33], np.s_[33:])
    ]
    whole = mixture.em_step(x, model, **own, device="cpu")
    assert_allclose(sum(parts).log_likelihood, whole.log_likelihood)
    assert_same_model(mixture.update(sum(parts)), whole.model)
    name = "df" if name == "heavy planes" else "shape"
    held = mixture.update(sum(parts), fixed=[name, "weights"])
    assert_array_equal(held.parameters[name], model.parameters[name])
    assert_allclose(held.parameters["weights"], model.parameters["weights"], atol=1e-15)
    assert_same_model(
        held, mixture.em_step(x, model, fixed=[name, "weights"], **own, device="cpu").model
    )


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
@pytest.mark.parametrize("n_dims", [3, 19])
def test_the_general_kernels_agree_with_the_tuned_gaussian_ones(kind, n_dims, device, rng):
    x = 1e6 + rng.normal(size=(300, n_dims)) + 2 * rng.integers(0, 2, (300, 1))
    start = mixture.fit(x, 2, covariance_type=kind, n_init=1, max_iter=0, rng=0, device="cpu").model
    x[rng.random(x.shape) < 0.3 * rng.random((300, 1)) ** 4] = np.nan  # Rows have few gaps or many.
    options = {"init": start, "max_iter": 2, "tol": 0, "reg_covar": 1e-3}
    expected = mixture.fit(x, 2, **options, device="cpu")
    found = mixture.fit(x, 2, **options, prior=mixture.Prior(), device=device)
    assert (type(found), type(found.model)) == (mixture.GeneralFit, mixture.Model)
    assert_allclose(found.history, expected.history, 1e-9)
    assert_allclose(found.model.covariances, expected.model.covariances, 1e-6, 1e-9)


@pytest.mark.parametrize("is_full", [True, False])
def test_measurement_errors_widen_each_rows_covariance(is_full, device, rng):
    model = mixture.Model(problems.WEIGHTS, problems.CENTRES, problems.MATRICES)
    roots = rng.normal(size=(40, 3, 3)) * (1 if is_full else np.eye(3))
    matrices, x = roots @ roots.mT, mixture.sample(model, 40, rng=rng, device="cpu").x
    x[3, 1] = x[7] = matrices[3, 1] = matrices[3, :, 1] = np.nan
    noise = matrices if is_full else np.diagonal(matrices, 0, 1, 2)
    joint, means, spreads = np.zeros((40, 3)), np.zeros((40, 3, 3)), np.zeros((40, 3, 3, 3))
    for i, k in np.ndindex(40, 3):  # Bovy, Hogg and Roweis (2011)
        seen, own = ~np.isnan(x[i]), model.covariances[k]
        total = (own + matrices[i])[seen][:, seen]
        gain = own[:, seen] @ np.linalg.inv(total)
        joint[i, k] = seen.any() and stats.multivariate_normal.logpdf(
            x[i, seen], model.means[k, seen], total
        )
        means[i, k] = model.means[k] + gain @ (x[i] - model.means[k])[seen]
        spreads[i, k] = own - gain @ own[seen]
    joint += model.log_weights
    found = mixture.logpdf(x, model, point_noise=noise, device=device)
    assert_allclose(found, special.logsumexp(joint, axis=1), 1e-10, 1e-12, False)
    shares = special.softmax(joint, axis=1) * (np.arange(40) != 7)[:, None]
    shares /= shares.sum(axis=0)
    centres = np.einsum("nk,nkd->kd", shares, means)
    away = means - centres
    step = mixture.em_step(x, model, point_noise=noise, device=device).model
    assert_allclose(step.means, centres)
    assert_allclose(
        step.covariances,
        np.einsum("nk,nkde->kde", shares, spreads + away[..., None] * away[..., None, :]),
    )


def test_a_background_is_uniform_over_its_box(device):
    model = mixture.Model(
        [0.5, 0.3, 0.2],
        (dist.Normal([0, 3], 1), dist.Gamma(2, [1, 2])),
        background=([-5, 0], [5, 20]),
    )
    x = np.array([[0, 1], [np.nan, 3], [6, 1], [1, 0]])
    first = np.nan_to_num(np.c_[stats.norm.pdf(x[:, :1], [0, 3]), 0.1 * (x[:, 0] < 5)], nan=1)
    first[1] = 1
    second = np.c_[stats.gamma.pdf(x[:, 1:], 2, scale=[1, 2]), np.full(4, 0.05)]
    assert_allclose(mixture.logpdf(x, model, device=device), np.log(first * second @ model.weights))
    draws = mixture.sample(model, 4000, rng=0)
    assert stats.kstest(draws.x[draws.component == 2, 1], stats.uniform(0, 20).cdf).pvalue > 1e-3


@pytest.mark.parametrize("ragged", [True, False])
def test_a_batch_is_its_members_whatever_the_pieces(ragged, device, rng, small_pieces):
    model, x, own = mixed("poisson glm", rng, 600, True)
    lengths = np.array([290, 0, 1, 309] if ragged else [150] * 4)
    models = model._broadcast_to((4,))
    models = problems.with_parameters(
        models, coefficients=models.parameters["coefficients"] + rng.normal(0, 0.1, (4, 3, 3))
    )
    own["sample_weight"] = rng.random(600)
    rows = np.split(np.arange(600), lengths.cumsum()[:-1])
    each = [
        mixture.statistics(x[r], models[i], **{k: v[r] for k, v in own.items()}, device="cpu")
        for i, r in enumerate(rows)
    ]
    data = {
        k: v if ragged else v.reshape(4, 150, *v.shape[1:]) for k, v in (own | {"x": x}).items()
    }
    data |= {"model": models, "lengths": lengths if ragged else None, "device": device}
    for _ in range(2):
        assert_allclose(
            mixture.statistics(**data).sums, [one.sums for one in each], 1e-10, 1e-10, False
        )
        small_pieces(20_000)
    weights = data.pop("sample_weight")
    totals = np.bincount(np.arange(4).repeat(lengths), (weights * mixture.logpdf(**data)).ravel())
    assert_allclose(totals, [one.log_likelihood for one in each])


def test_rows_larger_than_the_card_are_streamed(small_card, rng):
    model, x, own = mixed("heavy planes", rng, 3000)
    own["sample_weight"] = rng.random(3000)
    options = {"init": model, "max_iter": 2, "tol": 0}
    expected = mixture.fit(x, 3, **options, **own, device="cpu")
    uploads = small_card(200_000)
    assert_same_model(
        mixture.fit(x, 3, **options, **own, device="cuda").model, expected.model, 1e-7
    )
    del own["sample_weight"]
    found = mixture.responsibilities(x, model, **own, device="cuda")
    assert_allclose(found, mixture.responsibilities(x, model, **own, device="cpu"), 1e-9, 1e-300)
    assert max(uploads) < x.nbytes / 2


def test_results_follow_the_datas_place_and_precision(cupy, rng):
    model, x, own = mixed("lines", rng, 50)
    found = mixture.logpdf(
        cupy.asarray(x, np.float32), model, predictors=cupy.asarray(own["predictors"])
    )
    assert type(found) is cupy.ndarray and found.dtype == np.float32
    assert_allclose(
        found.get(),
        mixture.logpdf(x.astype(np.float32).astype(float), model, **own, device="cpu"),
        1e-6,
        1e-7,
    )
    assert type(mixture.em_step(cupy.asarray(x), model, **own).log_likelihood) is cupy.ndarray
