"""Vectors and matrices as parameters, covariates and fields of the state, and tables."""

import pickle
from typing import Any, NamedTuple

import numpy as np
import pytest

import gpustats
from gpustats import distributions as dist
from gpustats import smc
from tests.accuracy import assert_close, assert_log_close

CONTACTS = np.array([[2, 0.5, 0.25], [0.5, 1, 0.125], [0.25, 0.125, 0.5]])
SEASON = 1 + 0.5 * np.sin(np.arange(52.0))


class Ages(NamedTuple):
    susceptible: Any
    infected: Any
    effort: Any


def _initial(rng, p):
    return Ages(np.rint(p.people) - 5, np.full(3, 5), rng.normal(0, 0.1))


def _spread(state, rng, p, t):
    force = p.season[t % 52] * (p.contacts * p.mixing) @ (state.infected / p.people)
    cases = rng.binomial(state.susceptible, 1 - np.exp(-0.5 * force))
    infected = state.infected + cases - rng.binomial(state.infected, 0.25)
    return Ages(state.susceptible - cases, infected, rng.normal(0.5 * state.effort, 0.1))


def _report(state, p, t):
    return dist.NegativeBinomial(0.1 + p.seen * np.exp(state.effort) * state.infected, 3)


def by_age(**changes):
    parameters = {"people": [900, 700, 400], "contacts": CONTACTS, "season": SEASON, "seen": 0.5}
    shapes = {"people": 3, "contacts": (3, 3), "season": 52, "mixing": 3} | changes
    return smc.Model(_initial, _spread, _report, parameters, covariates="mixing", shapes=shapes)


def spelt_out():
    """The same model with no vectors, whose season is a covariate."""

    def unflattened(flat):
        return Ages(np.stack(flat[:3]), np.stack(flat[3:6]), flat[6])

    def with_vectors(p):
        mixing, season = np.stack([p.m0, p.m1, p.m2]), np.stack([p.season] * 52)
        own = {"people": np.array([900, 700, 400]), "contacts": CONTACTS, "seen": 0.5}
        return type(p)(mixing=mixing, season=season, **own)

    def transition(flat, rng, p, t):
        moved = _spread(unflattened(flat), rng, with_vectors(p), t)
        return *moved.susceptible, *moved.infected, moved.effort

    return smc.Model(
        lambda rng, p: (895, 695, 395, 5, 5, 5, rng.normal(0, 0.1)),
        transition,
        lambda flat, p, t: _report(unflattened(flat), with_vectors(p), t),
        covariates=["m0", "m1", "m2", "season"],
    )


@pytest.fixture
def mixing(rng):
    return rng.uniform(0.5, 1, (9, 3))


def test_a_model_with_vectors_is_the_one_spelt_out(device, mixing):
    flat = dict(zip(["m0", "m1", "m2"], mixing.T, strict=True), season=SEASON[:9])
    drawn = smc.simulate(by_age(), 9, covariates={"mixing": mixing}, rng=0, device=device)
    assert_close(
        drawn.states, smc.simulate(spelt_out(), 9, covariates=flat, rng=0, device="cpu").states
    )
    options = {"n_particles": 300, "rng": 1}
    found = smc.filter(
        drawn.observations, by_age(), covariates={"mixing": mixing}, device=device, **options
    )
    expected = smc.filter(drawn.observations, spelt_out(), covariates=flat, device="cpu", **options)
    assert_log_close(found.log_likelihood, expected.log_likelihood)
    assert by_age()._structure.counts == tuple(range(6))
    assert_close(found["infected"].mean, expected.mean[:, 3:6])
    assert_close(found["infected[1]"].mean, expected.mean[:, 4])
    assert found["effort"].particles.shape == (300,) and drawn["susceptible"].states.shape == (9, 3)


def test_leading_axes_stay_batch_axes(device, mixing):
    models = by_age().replace(contacts=np.array([0.5, 1, 2])[:, None, None] * CONTACTS)
    assert models.batch_shape == (3,) and models.parameters["people"].shape == (3, 3)
    both = np.stack([mixing, 0 * mixing])[:, None]
    drawn = smc.simulate(models, 9, covariates={"mixing": both}, rng=0, device=device)
    left = drawn["susceptible"].states[..., -1, :].sum(axis=-1)
    assert (np.diff(left[0]) < 0).all() and (left[1] == 1985).all()


def test_single_steps_take_a_vector_covariate(mixing):
    y, model, options = np.full((2, 3), 4), by_age(), {"rng": 3, "device": "cpu"}
    cloud = smc.initial_particles(model, 50, **options), np.zeros(50)
    for t in range(2):
        *cloud, _ = smc.step(*cloud, y[t], model, t=t, covariates={"mixing": mixing[t]}, **options)
    whole = smc.filter(y, model, n_particles=50, covariates={"mixing": mixing[:2]}, **options)
    assert_close(cloud[0], whole.particles)


def test_saving_and_pickling(tmp_path):
    model = by_age().replace(people=[[10, 20, 30], [40, 50, 60]])
    gpustats.save(tmp_path / "model.npz", model)
    for copy in (
        pickle.loads(pickle.dumps(model)),
        gpustats.load(tmp_path / "model.npz", model=by_age()),
    ):
        assert copy.shapes == model.shapes and copy.batch_shape == (2,)
        assert copy[1].parameters["people"].tolist() == [40, 50, 60]
    lender = smc.Model(lambda rng, p: 0, lambda x, *_: x, lambda *_: dist.Normal(), {"w": [1, 2]})
    vector = smc.Model(*lender._structure.functions[:3], {"w": [1, 2]}, shapes={"w": 2})
    gpustats.save(tmp_path / "vector.npz", vector)
    with pytest.raises(ValueError, match="holds a model with shapes"):
        gpustats.load(tmp_path / "vector.npz", model=lender)


TABLE = np.arange(60.0).reshape(5, 12) ** 2


def _looking(state, rng, p, t):
    i, j = state[:2]
    picked = p.table[i, j], p.table[2][j], p.table[:, j][3], p.table[i][7], p.table[i, 1:3].sum()
    others = np.choose(j, TABLE[1]), p.row[j], p.row[t], np.sqrt(p.table[0])[j]
    return i, j, *picked, *others, *p.table[4][np.stack([j, 11 - j])]


LOOKING = smc.Model(
    lambda rng, p: (*(np.floor(own + rng.random()) for own in (p.i, p.j)), *[0] * 11),
    _looking,
    lambda *_: dist.Normal(),
    {"i": 0, "j": 0, "table": TABLE},
    covariates="row",
    shapes={"table": (5, 12), "row": 12},
)


def test_tables_are_indexed_by_traced_numbers(device, dtype):
    firsts, seconds = [0, 4, 2], [11, 0, 5]
    tables, rows = TABLE + np.arange(3)[:, None, None], -TABLE[:2]
    options = {"covariates": {"row": rows}, "dtype": dtype, "device": device}
    found = smc.simulate(LOOKING.replace(i=firsts, j=seconds, table=tables), 2, **options).states[
        :, 1, 2:
    ]
    for own, i, j, table in zip(found, firsts, seconds, tables, strict=True):
        picked = table[i, j], table[2, j], table[3, j], table[i, 7], table[i, 1:3].sum()
        others = TABLE[1, j], rows[1, j], rows[1, 1], np.sqrt(table[0, j])
        assert_close(own, [*picked, *others, *table[4, [j, 11 - j]]], dtype)
    filtered = smc.filter([0, 0], LOOKING.replace(i=3, j=4), n_particles=9, **options)
    assert filtered.mean[1, [2, 8]] == pytest.approx([TABLE[3, 4], rows[1, 4]])


@pytest.mark.parametrize(("i", "j"), [(5, 0), (0, 12), (1, -1), (-1, 3)])
def test_an_index_out_of_range_gives_nan(device, i, j):
    with pytest.warns(RuntimeWarning, match="not finite"):
        drawn = smc.simulate(
            LOOKING.replace(i=i, j=j), 1, covariates={"row": TABLE[:1]}, device=device
        )
    assert np.isnan(drawn.states[0, 2])


REGRESSION = smc.Model(
    lambda rng, p: 0,
    lambda x, rng, p, t: x,
    lambda x, p, t: dist.Normal(p.x @ p.w, 1),
    {"w": [0.5, 0.5]},
    covariates="x",
    shapes={"w": 2, "x": 2},
)


@pytest.fixture
def regression(rng):
    x = rng.normal(size=(20, 2)) + 1
    return x @ [1, -2] + rng.normal(size=20), x


@pytest.mark.parametrize(
    "prior",
    [dist.Normal(0, 3), dist.Normal([0, 0], 3), dist.MultivariateNormal([0, 0], 9 * np.eye(2))],
)
def test_pmmh_draws_a_vector(regression, prior):
    y, x = regression
    options = {"n_particles": 1, "n_chains": 32, "n_warmup": 200, "n_draws": 300, "device": "cpu"}
    chains = smc.pmmh(y, REGRESSION, {"w": prior}, covariates={"x": x}, rng=0, **options)
    covariance = np.linalg.inv(x.T @ x + np.eye(2) / 9)
    assert chains.draws["w"].shape == (32, 300, 2) and chains.r_hat["w"].shape == (2,)
    draws = chains.draws["w"].reshape(-1, 2)
    np.testing.assert_allclose(draws.mean(axis=0), covariance @ x.T @ y, atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), covariance, rtol=0.25)


def test_if2_finds_a_vector_or_one_entry(regression):
    (y, x), free = regression, (-np.inf, np.inf)
    options = {
        "covariates": {"x": x},
        "max_iter": 20,
        "n_particles": 200,
        "rng": 0,
        "device": "cpu",
    }
    found = smc.if2(y, REGRESSION, {"w": free}, **options)
    assert found.trace["w"].shape == (20, 2)
    np.testing.assert_allclose(found.model.parameters["w"], np.linalg.lstsq(x, y)[0], atol=0.05)
    held, free = smc.if2(y, REGRESSION, {"w[1]": free}, **options).model.parameters["w"]
    assert held == 0.5 and free == pytest.approx(
        x[:, 1] @ (y - x[:, 0] / 2) / (x[:, 1] @ x[:, 1]), abs=0.05
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: by_age(people=4), r"people has shape \(3,\); it must be \(..., 4\)"),
        (lambda: by_age(town=2), "shapes names 'town'"),
        (lambda: by_age(mixing=0), r"shapes\['mixing'\] is 0"),
        (lambda: by_age(mixing=10**6), "the limit is 20000"),
        (lambda: by_age().replace(contacts=1), r"contacts has shape \(\)"),
        (
            lambda: smc.simulate(by_age(), 9, covariates={"mixing": np.ones((3, 9))}),
            r"must be \(..., 9, 3\)",
        ),
        (
            lambda: smc.Model(
                lambda *_: ([0, 0], 0), lambda x, *_: x[::-1], lambda *_: dist.Normal()
            ),
            "gave the shapes",
        ),
        (
            lambda: smc.if2(
                [0], REGRESSION, dict.fromkeys(["w", "w[0]"], (0, 1)), covariates={"x": [[1, 1]]}
            ),
            "each only once",
        ),
        (
            lambda: smc.pmmh(
                [0], REGRESSION, {"w": dist.Normal([0, 0, 0])}, covariates={"x": [[1, 1]]}
            ),
            "of its own shape",
        ),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
