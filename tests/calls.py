"""One small call of everything public that takes an array.

Each is a function of `f`, through which all its arrays pass. The numbers are exact in float16, and
the data is zeros and ones, so that every form of array can hold them.
"""

import functools

import numpy as np

import gpustats
from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._runtime.arrays import to_host

_BITS = np.random.default_rng(3).integers(2, size=(4, 12, 3)).astype(float)
X, OTHER, COLUMN, GRAD = _BITS[0], _BITS[1], _BITS[2, :, 0], _BITS[3]
ONES, LENGTHS, HALVES = np.ones(12), np.array([5, 7]), np.array([0.5, 0.5])
ROWS, EYE, PAIR = np.array([[0.75, 0.25], [0.5, 0.5]]), np.eye(3), np.array([1.0, 2.0])
MEANS, SPREADS, FACTOR = np.array([[0.0, 1, 0], [1, 0, 1]]), np.ones((2, 3)), np.tri(3)

MIXTURE = mixture.Model(HALVES, MEANS, SPREADS, "diag")
CHAIN = hmm.Model(HALVES, ROWS, hmm.Gaussian(MEANS, SPREADS))
COINS = hmm.Model(HALVES, ROWS, hmm.Categorical(ROWS))
SWITCHING = hmm.Model(
    HALVES, hmm.Logistic([ROWS, -ROWS]), distributions.Regression(distributions.Binomial, ROWS, n=1)
)
WALKS = smc.LinearGaussian(EYE / 2, EYE, EYE, EYE, np.zeros(3), EYE)
FEW = {"n_particles": 32, "rng": 0}


def _pushed(x, rng, p, t):
    return rng.normal(p.memory * x + p.push, 1)


@functools.cache
def _driven():
    return smc.Model(
        lambda rng, p: rng.normal(),
        _pushed,
        lambda x, p, t: smc.Normal(x, 1),
        {"memory": 0.5},
        covariates=["push"],
    )


def _pushed_level(p):
    return kalman.System(1, 1, 1, p.noise, state_intercept=p.push, diffuse=True)


@functools.cache
def _drifting():
    return kalman.Model(_pushed_level, {"noise": 1}, covariates="push").replace(coefficients=PAIR)


@functools.cache
def _sloped():
    return infer.Model(lambda p: smc.Normal(p.a * p.push, p.s), {"a": 1, "s": 1}, ["push"])


def _rows(f, weighted=False):
    own = {"lengths": f(LENGTHS), "covariates": {"push": f(X[:, 0])}}
    return own | ({"weights": f(ONES)} if weighted else {})


def _driving(f):
    return {
        "predictors": f(OTHER[:, :2]),
        "lengths": f(LENGTHS),
        "covariates": {"push": f(X[:, 0])},
    }


def _bowl(z):
    z = to_host(z)
    return -0.5 * (z * z).sum(axis=-1), -z


def _doubles(array):
    return to_host(array).astype(float)


def _diagonal(f):
    return f(X), f(OTHER)


def _components(f):
    return f(MEANS), f(SPREADS), f(PAIR)


def _posterior(**options):
    return gp.condition(X, COLUMN, gp.RBF(), noise=1, **options)


def _training(f):
    return {"noise": f(PAIR), "point_noise": f(ONES), "mean": f(PAIR), "lengths": f(LENGTHS)}


def _series(f):
    return {"lengths": f(LENGTHS), "covariates": {"push": f(X[:, 0])}, **FEW}


def _each(family, names, call):
    prefix = family.__name__.removeprefix("gpustats.")
    return {
        f"{prefix}.{name}": functools.partial(call, getattr(family, name)) for name in names.split()
    }


# These also take the common options.
COMPUTED = {
    "normal.sample": lambda f, **o: normal.sample(f(X), cholesky=f(FACTOR), rng=0, **o),
    "normal.sample_backward": lambda f, **o: normal.sample_backward(
        f(GRAD), f(COLUMN), *_diagonal(f), rng=0, **o
    ),
    **_each(
        normal, "sample_mixture sample_stratified", lambda g, f, **o: g(*_components(f), rng=0, **o)
    ),
    "normal.sample_mixture_backward": lambda f, **o: normal.sample_mixture_backward(
        f(GRAD), f(COLUMN), *_components(f), loss=f(X[:, 0]), n_samples=12, rng=0, **o
    ),
    "normal.sample_stratified_backward": lambda f, **o: normal.sample_stratified_backward(
        f(MEANS), f(PAIR), f(PAIR), *_components(f), rng=0, **o
    ),
    "normal.logpdf": lambda f, **o: normal.logpdf(f(GRAD), *_diagonal(f), **o),
    "normal.logpdf_backward": lambda f, **o: normal.logpdf_backward(
        f(COLUMN), f(GRAD), *_diagonal(f), **o
    ),
    "normal.mixture_logpdf": lambda f, **o: normal.mixture_logpdf(f(X), *_components(f), **o),
    "normal.mixture_logpdf_backward": lambda f, **o: normal.mixture_logpdf_backward(
        f(COLUMN), f(X), *_components(f), **o
    ),
    "normal.entropy": lambda f, **o: normal.entropy(f(X), **o),
    "normal.entropy_backward": lambda f, **o: normal.entropy_backward(f(COLUMN), f(X), **o),
    "normal.kl_divergence": lambda f, **o: normal.kl_divergence(
        *_diagonal(f), f(GRAD), prior_cholesky=f(FACTOR), **o
    ),
    "normal.kl_divergence_backward": lambda f, **o: normal.kl_divergence_backward(
        f(COLUMN), *_diagonal(f), f(GRAD), f(X), **o
    ),
    "normal.fit_variational": lambda f, **o: normal.fit_variational(
        _bowl, f(X[0]), n_components=2, scale=f(ONES[:3]), means_init=f(MEANS), max_iter=2,
        n_draws=25, rng=0, **o,
    ),
    **_each(
        mixture, "aic bic icl em_step statistics",
        lambda g, f, **o: g(f(X), MIXTURE, sample_weight=f(ONES), lengths=f(LENGTHS), **o),
    ),
    **_each(
        mixture, "impute logpdf predict responsibilities",
        lambda g, f, **o: g(f(X), MIXTURE, lengths=f(LENGTHS), **o),
    ),
    "mixture.fit": lambda f, **o: [
        mixture.fit(f(X), 2, covariance_type="diag", max_iter=2, reg_covar=0.1, rng=0, **start, **o)
        for start in ({"means_init": f(MEANS)}, {"labels_init": f(COLUMN.astype(int))})
    ],
    "mixture.select": lambda f, **o: mixture.select(
        f(X), f(np.array([1, 2])), covariance_type="diag", max_iter=2, reg_covar=0.1, rng=0, **o
    ),
    **_each(
        hmm, "aic bic em_step filter forecast log_likelihood log_likelihood_and_gradient smooth "
        "statistics viterbi",
        lambda g, f, **o: [g(f(X), CHAIN, lengths=f(LENGTHS), **o), g(f(COLUMN), COINS, **o)],
    ),
    "mixture.standard_errors": lambda f, **o: mixture.standard_errors(
        f(COLUMN), mixture.Model([1], [COLUMN.mean()], [COLUMN.var()], "spherical"),
        sample_weight=f(ONES), **o,
    ),
    "hmm.standard_errors": lambda f, **o: hmm.standard_errors(
        f(COLUMN), hmm.Model([1], [[1]], hmm.Poisson([COLUMN.mean()])), lengths=f(LENGTHS), **o
    ),
    "hmm.residuals": lambda f, **o: hmm.residuals(
        f(COLUMN), SWITCHING, predictors=f(OTHER[:, :1]), transition_predictors=f(GRAD[:, :1]),
        trials=f(ONES), offset=f(X[:, 0]), lengths=f(LENGTHS), rng=0, **o,
    ),
    "hmm.select": lambda f, **o: hmm.select(
        f(X), f(np.array([1])), emission=distributions.Poisson, offset=f(OTHER),
        sample_weight=f(PAIR), lengths=f(LENGTHS), rng=0, **o,
    ),
    "hmm.sample_paths": lambda f, **o: hmm.sample_paths(f(X), CHAIN, rng=0, **o),
    "hmm.fit": lambda f, **o: hmm.fit(f(X), 2, max_iter=2, lengths=f(LENGTHS), rng=0, **o),
    **_each(
        gp, "condition log_marginal_likelihood log_marginal_likelihood_and_gradient",
        lambda g, f, **o: g(f(X), f(COLUMN), gp.RBF(), **_training(f), **o),
    ),
    "gp.fit": lambda f, **o: gp.fit(
        f(X), f(COLUMN), gp.RBF(), max_iter=2, n_init=1, **_training(f), **o
    ),
    "gp.predict": lambda f, **o: gp.predict(
        f(X), f(COLUMN), f(OTHER), gp.RBF(), lengths_new=f(LENGTHS), **_training(f), **o
    ),
    "gp.Posterior": lambda f, **o: [
        (posterior := _posterior(**o)).predict(f(OTHER)),
        posterior.predict_mean(f(OTHER)),
        posterior.predict_covariance(f(OTHER)),
        posterior.predict_gradient(f(OTHER)),
        posterior.sample(f(EYE), rng=0),
        posterior.append(f(OTHER), f(COLUMN)),
        _posterior(predictors=f(OTHER[:, :1]), **o).predict(X, predictors_new=f(OTHER[:, 1:2])),
        gp.condition(
            X, f(ONES), gp.RBF(), likelihood=distributions.Binomial, trials=f(2 * ONES),
            offset=f(COLUMN), **o,
        ).predict_response(f(OTHER)),
    ],
    "smc.filter": lambda f, **o: smc.filter(
        f(COLUMN), _driven(), quantiles=f(ROWS[0]), **_series(f), **o
    ),
    "smc.smooth": lambda f, **o: smc.smooth(f(COLUMN), _driven(), n_paths=2, **_series(f), **o),
    "smc.if2": lambda f, **o: smc.if2(
        f(COLUMN), _driven(), {"memory": (0, 1)}, max_iter=1, **_series(f), **o
    ),
    "smc.pmmh": lambda f, **o: smc.pmmh(
        f(COLUMN), _driven(), {"memory": smc.Uniform()}, n_chains=2, n_draws=4, n_warmup=0,
        **_series(f), **o,
    ),
    "smc.step": lambda f, **o: smc.step(f(X), f(COLUMN), f(X[0]), WALKS, t=0, rng=0, **o),
    "smc.kalman_filter": lambda f, **o: smc.kalman_filter(f(X), WALKS, **o),
    **_each(
        kalman, "filter log_likelihood log_likelihood_and_gradient smooth",
        lambda g, f, **o: g(f(COLUMN), _drifting(), **_driving(f), **o),
    ),
    "kalman.sample_states": lambda f, **o: kalman.sample_states(
        f(COLUMN), _drifting(), **_driving(f), rng=0, **o
    ),
    "kalman.forecast": lambda f, **o: kalman.forecast(
        f(COLUMN), _drifting(), 2, predictors_new=f(EYE[:2, :2]), covariates_new={"push": f(PAIR)},
        **_driving(f), **o,
    ),
    "kalman.fit": lambda f, **o: kalman.fit(
        f(COLUMN), _drifting(), shared=True, n_init=1, max_iter=2, **_driving(f), **o
    ).table,
    "kalman.select": lambda f, **o: kalman.select(
        f(COLUMN), p=f(np.array([0])), q=0, d=0, predictors=f(X[:, :1]), lengths=f(LENGTHS), **o
    ),
    **_each(
        infer, "fit log_likelihood",
        lambda g, f, **o: g(f(COLUMN), _sloped(), **_rows(f, True), **o),
    ),
    "infer.nuts": lambda f, **o: infer.nuts(
        f(COLUMN), _sloped(), {"a": smc.Normal()}, fixed="s", n_chains=1, n_warmup=2, n_draws=4,
        rng=0, **_rows(f, True), **o,
    ),
    "infer.variational": lambda f, **o: infer.variational(
        f(COLUMN), _sloped(), {"a": smc.Normal()}, fixed="s", n_samples=2, max_iter=2, n_draws=30,
        rng=0, **_rows(f, True), **o,
    ),
    "infer.predict": lambda f, **o: infer.predict(_sloped(), **_rows(f), **o),
    "infer.simulate": lambda f, **o: infer.simulate(_sloped(), **_rows(f), rng=0, **o),
    "infer.residuals": lambda f, **o: infer.residuals(f(COLUMN), _sloped(), **_rows(f), **o),
    "smc.resample": lambda f, **o: smc.resample(f(X), rng=0, **o),
    "smc.simulate": lambda f, **o: smc.simulate(
        _driven(), 12, covariates={"push": f(COLUMN)}, rng=0, **o
    ),
}  # fmt: skip

ON_THE_HOST = {
    "pack": lambda f: _doubles(gpustats.pack([f(X), f(OTHER[:2])])[0]),
    "unpack": lambda f: [_doubles(part) for part in gpustats.unpack(f(X), f(LENGTHS))],
    "mixture.Model": lambda f: [
        mixture.Model(f(HALVES), f(MEANS), f(SPREADS), "diag"),
        mixture.Model.from_logits(f(PAIR), f(MEANS), f(SPREADS), "diag"),
    ],
    "mixture.condition": lambda f: mixture.condition(f(X[:, :2]), MIXTURE, f(np.arange(2))),
    "hmm.Model": lambda f: [
        hmm.Model(f(HALVES), f(ROWS), COINS.emission),
        hmm.Model.from_logits(f(PAIR), f(ROWS), f(ROWS)),
    ],
    **_each(hmm, "Categorical Multinomial Poisson", lambda g, f: g(f(ROWS))),
    "hmm.Gaussian": lambda f: hmm.Gaussian(f(MEANS), f(SPREADS)),
    "hmm.Mixture": lambda f: hmm.Mixture(f(ROWS), f(ROWS[..., None]), f(ROWS[..., None])),
    "hmm.TimeVarying": lambda f: hmm.TimeVarying(f(np.stack([ROWS] * 2))),
    "hmm.Logistic": lambda f: hmm.Logistic(f(np.stack([ROWS] * 2))).at(f(PAIR[:1])),
    "mixture.Logistic": lambda f: mixture.Logistic(f(ROWS)).at(f(PAIR[:1])),
    "hmm.Prior": lambda f: hmm.Prior(initial=f(PAIR), transition=f(ROWS), means=f(MEANS)),
    "hmm.simulate": lambda f: hmm.simulate(
        hmm.Model(HALVES, ROWS, hmm.Multinomial(ROWS)), 2, n_trials=f(LENGTHS), rng=0
    ),
    **_each(gp, "RBF Linear Matern Oscillator", lambda g, f: g(f(SPREADS), f(PAIR))),
    **_each(gp, "Constant White", lambda g, f: g(f(PAIR))),
    "gp.Periodic": lambda f: gp.Periodic(period=f(PAIR), columns=f(np.arange(2))),
    "gp.RotatedMatern": lambda f: gp.RotatedMatern(f(PAIR), angle=f(PAIR)),
    "gp.RationalQuadratic": lambda f: gp.RationalQuadratic(alpha=f(PAIR)),
    "gp.Covariance": lambda f: gp.RBF().replace({"variance": f(PAIR)}),
    "smc.Model": lambda f: _driven().replace(memory=f(HALVES)).parameters,
    "smc.LinearGaussian": lambda f: smc.LinearGaussian(*map(f, [EYE] * 4 + [X[0], EYE])),
    "kalman.Model": lambda f: _drifting().replace(noise=f(PAIR), coefficients=f(ROWS)).parameters,
    "infer.Model": lambda f: _sloped().replace(a=f(PAIR)),
    "kalman.arima": lambda f: kalman.arima(f(np.array([1, 1, 0]))).parameters,
    "smc.sir": lambda f: smc.sir(f(LENGTHS), beta=f(PAIR)).parameters,
    "smc.stochastic_volatility": lambda f: smc.stochastic_volatility(f(PAIR)).parameters,
    "smc.bearings_only": lambda f: smc.bearings_only(f(ONES[:4]), f(ONES[:4])).parameters,
    **_each(
        smc, "Bernoulli Exponential Poisson StudentT",
        lambda g, f: g(f(HALVES)).logpdf(f(X[:, :2])),
    ),
    **_each(
        smc, "Beta Gamma LogNormal NegativeBinomial Normal Uniform VonMises",
        lambda g, f: g(f(ONES[:2]), f(PAIR + 1)).logpdf(f(X[:, :2])),
    ),
    "smc.Binomial": lambda f: smc.Binomial(f(PAIR), f(HALVES)).logpdf(f(X[:, :2])),
    "smc.Categorical": lambda f: smc.Categorical(f(ROWS[0])).logpdf(f(COLUMN)),
    "smc.MultivariateNormal": lambda f: smc.MultivariateNormal(f(X[0]), f(EYE)).logpdf(f(X)),
}  # fmt: skip
