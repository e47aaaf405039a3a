"""One of each model and result. `python -m tests.specimens` writes them in the current format."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import gpustats
from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, smc
from tests.gp.problems import Wendland

SAVED = Path(__file__).with_name("saved")


def walk_initial(rng, p):
    return rng.normal()


def walk_transition(x, rng, p, t):
    return rng.normal(p.memory * x, p.noise)


def walk_observe(x, p, t):
    return smc.Normal(x, 1)


def walk(**parameters):
    return smc.Model(
        walk_initial, walk_transition, walk_observe, {"memory": 0.5, "noise": 1} | parameters
    )


def level():
    return infer.Model(lambda p: distributions.Normal(p.mu, p.sigma), {"mu": 0, "sigma": 1})


def specimens(put=np.asarray):
    rng = np.random.default_rng(0)
    x = put(rng.standard_normal((2, 12, 2)) + 4 * rng.integers(2, size=(2, 12, 1)))
    with warnings.catch_warnings(action="ignore"):
        families = _normal(x) | _mixture(x) | _hmm(x) | _gp(x) | _smc(x[..., :1])
        return (
            {"x": x} | families | _tables() | _general(x) | _kalman(x[..., :1]) | _infer(x[..., 0])
        )


def _normal(x):
    fit = normal.fit_variational(
        lambda z: (-0.5 * z[..., 0] * z[..., 0], -z),
        x[0, :2, :1],
        n_components=2,
        max_iter=3,
        n_draws=25,
        rng=0,
    )
    return {
        "sample": normal.sample(x[0], 0.0, rng=0),
        "mixture sample": normal.sample_mixture(x[:, :2], 0.0, [0, 1], rng=0),
        "strata": normal.sample_stratified(x[:, :2], 0.0, [0, 1], rng=0),
        "gradients": normal.logpdf_backward(1, x[0], 0.0, 0.0),
        "variational fit": fit,
    }


def _mixture(x):
    fit = mixture.fit(x, 2, rng=0)
    doomed = mixture.Model([1.0], [[[0, 0]], [[1e200, 0]]], [[1.0, 1.0]], "diag")
    return {
        "mixture fit": fit,
        "one mixture fit": fit[0],
        "failed mixture": mixture.em_step(x, doomed),
        "selection": mixture.select(x[0], [1, 2], covariance_type=["tied", "spherical"], rng=0),
        "mixture statistics": mixture.statistics(x, fit.model),
        "mixture draws": mixture.sample(fit.model, n_samples=2, rng=0),
    }


def _hmm(x):
    fit, rows = hmm.fit(x, 2, max_iter=3, rng=0), [[0.9, 0.1], [0.2, 0.8]]
    emissions = [
        hmm.Categorical.from_logits([[0, -1000], [0, 0]], missing=-1),
        hmm.Multinomial(rows),
        hmm.Poisson([1, 5]),
        hmm.Precomputed(),
        hmm.Mixture(rows, np.arange(4).reshape(2, 2, 1), np.ones((2, 2, 1))),
    ]
    return {
        "hmm fit": fit,
        "hmms": [hmm.Model(rows, hmm.TimeVarying([rows] * 3), emission) for emission in emissions],
        "hmm prior": hmm.Prior(transition=np.eye(2)),
        "hmm results": [
            getattr(hmm, name)(x, fit.model)
            for name in (
                "filter",
                "smooth",
                "viterbi",
                "em_step",
                "statistics",
                "log_likelihood_and_gradient",
            )
        ],
        "hmm simulation": hmm.simulate(fit.model, 3, rng=0),
    }


def _general(x):
    few, z = {"max_iter": 2, "n_init": 1, "rng": 0}, pd.DataFrame({"depth": np.arange(12) % 3})
    parts = (
        distributions.StudentT.given(df=4),
        distributions.Truncated.given(distributions.Normal, low=-9),
    )
    mixed = mixture.fit(x, 2, component=parts, weight_predictors=z, background=True, **few)
    chain = hmm.fit(x, 2, predictors=z, transition_predictors=z, covariance_type="tied", **few)
    return {
        "general mixture": mixed,
        "general hmm": chain,
        "logits": [mixed.model.weights, chain.model.transition],
        "general statistics": hmm.statistics(x, chain.model, predictors=z, transition_predictors=z),
        "hmm selection": hmm.select(x[0], [1, 2], initial="stationary", **few),
        "standard errors": mixture.fit(x, 1, covariance_type="EII").standard_errors(),
    }


def _gp(x):
    points, y, few = x[..., :1], x[..., 1], {"max_iter": 2, "n_init": 1}
    covariance = gp.RBF(2.0) * gp.Periodic(period=3.0, columns=0) + gp.Linear() + 0.5
    ragged = gp.condition(
        points[0], y[0], gp.Matern(), noise=0.1, point_noise=y[1] * y[1], lengths=[5, 7]
    )
    return {
        "covariance": covariance + gp.RationalQuadratic() + gp.White(0.1),
        "gp fit": gp.fit(points, y, gp.Matern(), max_iter=3),
        "gp fit of outputs": gp.fit(points, x, gp.Matern(), max_iter=3),
        "gp fit of a trend": gp.fit(
            x, y, gp.RotatedMatern(), predictors=points**2, solver="vecchia", n_neighbours=4, **few
        ),
        "gp fit of classes": gp.fit(
            points, y > 0, gp.Oscillator(), likelihood=distributions.Bernoulli, **few
        ),
        "own covariance": Wendland([2.0, 3.0]) + 1,
        "ragged posterior": ragged,
        "gp results": [
            ragged.predict([0.5]),
            ragged.predict_covariance([0.5, 1.0]),
            gp.log_marginal_likelihood_and_gradient(points, y, gp.Matern(), noise=0.1),
        ],
    }


def _smc(y):
    linear, few = smc.LinearGaussian(0.9, 1, 1, 1, 0, 1), {"n_particles": 32, "rng": 0}
    filtered = smc.filter(y, linear, **few)
    return {
        "linear": linear,
        "ready-made": [
            smc.stochastic_volatility(rho=[0.5, 0.9]),
            smc.sir(100, n_substeps=2),
            smc.bearings_only([1, 2, 0, 0], [1, 1, 1, 1], moving_observer=True),
        ],
        "own model": walk(memory=[0.1, 0.2, 0.3]),
        "filtered": filtered,
        "ragged filter": smc.filter(y[0], linear, lengths=[5, 7], **few),
        "step": smc.step(filtered.particles, filtered.log_weights, y[:, 0], linear, t=12, rng=0),
        "kalman": smc.kalman_filter(y, linear),
        "smoothed": smc.smooth(y, linear, n_paths=2, **few),
        "simulation": smc.simulate(smc.sir(100), 3, rng=0, device="cpu"),
        "chains": smc.pmmh(
            y[0],
            walk(),
            prior={"memory": smc.Uniform(0, 1)},
            n_chains=2,
            n_draws=3,
            n_warmup=0,
            **few,
            device="cpu",
        ),
        "if2": smc.if2(y[0], walk(), {"memory": (0, 1)}, max_iter=2, **few, device="cpu"),
    }


def _kalman(y):
    z, model = np.arange(12.0)[:, None] ** 2, kalman.structural(slope=True, season=3, cycle=True)
    fit = kalman.fit(y, kalman.arima((1, 1, 0)), predictors=z, device="cpu")
    keys = np.repeat(["north", "south"], 12)
    return {
        "arima fit": fit,
        "arima selection": kalman.select(y.reshape(-1), by=keys, p=(0, 1), q=0, device="cpu"),
        "structural": model.replace(level=[1, 2]),
        "kalman results": [
            kalman.filter(y, model),
            kalman.smooth(y, model),
            kalman.forecast(y.reshape(-1), model, 2, by=keys),
            kalman.log_likelihood_and_gradient(y, model),
        ],
    }


def _infer(y):
    prior, few = {"mu": distributions.Normal()}, {"fixed": "sigma", "n_draws": 30, "rng": 0}
    return {
        "level fit": infer.fit(y.reshape(-1), level(), by=np.repeat(["north", "south"], 12)),
        "level chains": infer.nuts(y, level(), prior, n_chains=2, n_warmup=10, **few),
        "level approximation": infer.variational(y, level(), prior, max_iter=3, **few),
    }


def _tables():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((24, 2)), columns=["size", "glow"])
    table["site"], table["visit"] = ["north", "south"] * 12, np.arange(24) // 12
    table["date"] = pd.date_range("2024-03-01", periods=24, freq="min", tz="UTC")
    table["call"] = rng.choice(["chirp", "trill"], 24)
    x, few = table[["size", "glow"]], {"max_iter": 3, "device": "cpu"}
    return {
        "mixtures by key": mixture.fit(x, 1, by=table[["site", "visit"]], **few),
        "selection by key": mixture.select(x, [1], by=table["site"], rng=0, **few),
        "pooled symbols": hmm.fit(
            table["call"], 2, by=table[["site", "visit"]], shared=table["site"], rng=0, **few
        ),
        "gps of dates": gp.fit(table["date"], table["glow"], gp.RBF(), by=table["site"], **few),
    }


def leaves(value, where=""):
    """Every array and plain value in an object, by its path, with the types on the way."""
    if isinstance(value, smc.Model):
        parts = value.parameters | {"source": value.source}
    elif isinstance(value, kalman.Model):
        parts = value.parameters | {"outline": repr(value._outline)}
    elif isinstance(value, infer.Model):
        parts = value.parameters | {"outline": value._outline}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list):
        parts = dict(enumerate(value)) | getattr(value, "__dict__", {})
    elif isinstance(value, dict):
        parts = value | getattr(value, "__dict__", {})
    else:
        return {where: value}
    if labels := getattr(value, "_labels", None):
        parts = parts | {"labels": labels.known()}
    found = {where: type(value)}
    for name, part in parts.items():
        found |= leaves(part, f"{where}/{name}")
    return found


if __name__ == "__main__":
    path = SAVED / f"format_{gpustats._format.VERSION}.npz"
    if path.exists():
        raise SystemExit(f"{path.name} stands for files that users have; it is never rewritten.")
    gpustats.save(path, specimens())
