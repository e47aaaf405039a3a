"""A batch in Dask's chunks gives what it gives whole, draws included, and is never gathered."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest

from gpustats import NumericalError, NumericalWarning, gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._runtime import spreading
from gpustats.distributions import Binomial, Normal
from tests.infer.problems import line
from tests.results import assert_same
from tests.smc.test_shapes import REGRESSION

_RNG = np.random.default_rng(5)
X = _RNG.normal(size=(5, 30, 2)) + 4 * (np.arange(30) // 5 % 2)[:, None]
Y, WEIGHTS = np.sin(X[..., 0]) + 0.3 * _RNG.normal(size=(5, 30)), _RNG.uniform(1, 2, (5, 30))
SYMBOLS = (X[..., 0] > 2) + (X[..., 1] > 2) * (np.arange(5)[:, None] == 4) * 2
ROWS, TARGETS, LENGTHS = X.reshape(-1, 2), Y.ravel(), np.array([20, 45, 15, 30, 40])
EACH, FEW = np.linspace(0.5, 1.5, 5), {"n_particles": 64, "rng": 3}

MEANS = np.array([[0.0, 0], [4, 4]])
MIXTURE = mixture.Model([0.5, 0.5], MEANS * EACH[:, None, None], np.ones((2, 2)), "diag")
CHAIN = hmm.Model(
    [0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]], hmm.Gaussian(MIXTURE.means, np.ones((2, 2)))
)
WALK = smc.LinearGaussian(np.eye(2), 4 * np.eye(2), np.eye(2), 4 * np.eye(2), [0, 0], np.eye(2))
LEVELS = kalman.structural().replace(level=EACH, coefficients=[0.1, 0.2])
LINES, BRIEF = line(a=EACH), {"prior": {"a": Normal()}, "fixed": ["b", "sigma"], "rng": 1}
SMOOTH = gp.RBF(EACH[:, None]) + gp.White(0.1)
PARTS, LOGITS = X[:, :3], Y[:, :3]


def of_mixtures(function):
    return lambda f, **o: [
        function(f(X), MIXTURE, **o),
        function(f(ROWS), MIXTURE[0], lengths=LENGTHS, **o),
    ]


def of_chains(function):
    return lambda f, **o: [
        function(f(X), CHAIN, **o),
        function(f(ROWS), CHAIN, lengths=LENGTHS, **o),
    ]


def of_gps(function):
    return lambda f, **o: [
        function(X[:1], f(Y), SMOOTH, noise=EACH, point_noise=WEIGHTS, mean=0.5, **o),
        function(f(ROWS), f(TARGETS), SMOOTH, mean=EACH, lengths=LENGTHS, **o),
    ]


def of_series(function):
    return lambda f, **o: [
        function(f(X), WALK, **o),
        function(f(TARGETS), LEVELS, predictors=f(ROWS), lengths=LENGTHS, **o),
    ]


def _each(make, family, names):
    return {f"{family.__name__[9:]}.{name}": make(getattr(family, name)) for name in names.split()}


def _filters_and_goes_on(f, **o):
    first = smc.filter(f(ROWS), WALK, lengths=LENGTHS, quantiles=[0.5], **FEW, **o)
    return first, smc.filter(f(X[:, :4]), WALK, after=first, keep="all", rng=3, **o)


# Each is a function of `f`, which may put an array in chunks along an axis.
CALLS = {
    "normal.sample": lambda f, **o: normal.sample(f(X), X[0] / 9, n_samples=2, rng=1, **o),
    "normal.sample_backward": lambda f, **o: normal.sample_backward(
        f(np.stack([X, -X]), 1), Y, X, X[0] / 9, n_samples=2, rng=1, **o
    ),
    "normal.sample_mixture": lambda f, **o: normal.sample_mixture(PARTS, 0, f(LOGITS), rng=1, **o),
    "normal.sample_mixture_backward": lambda f, **o: normal.sample_mixture_backward(
        X[:, 0], 1, f(PARTS), 0, LOGITS[0], loss=EACH, rng=1, **o
    ),
    "normal.sample_stratified": lambda f, **o: normal.sample_stratified(
        f(PARTS), 0, LOGITS, n_samples=4, rng=1, **o
    ),
    "normal.sample_stratified_backward": lambda f, **o: normal.sample_stratified_backward(
        1, LOGITS.T, 1, f(PARTS), 0, LOGITS, rng=1, **o
    ),
    "normal.logpdf": lambda f, **o: normal.logpdf(f(X), X[0], cholesky=np.tri(2), **o),
    "normal.logpdf_backward": lambda f, **o: normal.logpdf_backward(Y, f(X), X[:1], 0.5, **o),
    "normal.mixture_logpdf": lambda f, **o: normal.mixture_logpdf(f(ROWS), MEANS, 0, [0, 1], **o),
    "normal.mixture_logpdf_backward": lambda f, **o: normal.mixture_logpdf_backward(
        TARGETS, f(ROWS), MEANS, 0, [0, 1], **o
    ),
    "normal.entropy": lambda f, **o: normal.entropy(f(X), **o),
    "normal.entropy_backward": lambda f, **o: normal.entropy_backward(Y, f(X), **o),
    "normal.kl_divergence": lambda f, **o: normal.kl_divergence(f(X), 0, f(X[:1]), 1, **o),
    "normal.kl_divergence_backward": lambda f, **o: normal.kl_divergence_backward(
        1, f(X), 0, X[0], 1, **o
    ),
    **_each(of_mixtures, mixture, "aic bic icl em_step statistics"),
    **_each(of_mixtures, mixture, "impute logpdf predict responsibilities"),
    "mixture.fit": lambda f, **o: [
        mixture.fit(f(X), 2, sample_weight=WEIGHTS, rng=2, **o),
        mixture.fit(f(ROWS), 3, lengths=LENGTHS, max_iter=1, tol=0, rng=2, **o),
        mixture.fit(f(X), 3, init="random", n_init=2, max_iter=1, tol=0, rng=2, **o),
        mixture.fit(f(X), 2, means_init=MIXTURE.means, tol=1e-3, **o),
    ],
    "mixture.select": lambda f, **o: mixture.select(
        f(X), [1, 2], covariance_type="tied", rng=2, **o
    ),
    **_each(of_chains, hmm, "aic bic em_step forecast log_likelihood smooth statistics viterbi"),
    "hmm.log_likelihood_and_gradient": of_chains(hmm.log_likelihood_and_gradient),
    "hmm, pooled": lambda f, **o: [
        function(f(X), CHAIN[0], **o) for function in (hmm.bic, hmm.log_likelihood_and_gradient)
    ],
    "hmm.filter": lambda f, **o: hmm.filter(
        f(X), CHAIN[0], after=hmm.filter(f(X), CHAIN, **o), **o
    ),
    "hmm.sample_paths": lambda f, **o: hmm.sample_paths(f(X / 2), CHAIN, 3, rng=1, **o),
    "hmm.fit": lambda f, **o: [
        hmm.fit(f(ROWS), 3, shared=False, lengths=LENGTHS, max_iter=2, tol=0, rng=2, **o),
        hmm.fit(f(SYMBOLS), 2, emission=hmm.Categorical, shared=False, max_iter=2, rng=2, **o),
        hmm.fit(f(X), 2, init=CHAIN, tol=1e-3, **o),
    ],
    **_each(of_gps, gp, "condition log_marginal_likelihood log_marginal_likelihood_and_gradient"),
    "gp.predict": lambda f, **o: [
        gp.predict(f(X), Y, X[0], SMOOTH, **o),
        gp.predict(f(ROWS), TARGETS, ROWS, SMOOTH, lengths=LENGTHS, lengths_new=LENGTHS[::-1], **o),
    ],
    "gp.fit": lambda f, **o: [
        gp.fit(
            X, f(Y), gp.RBF(), bounds={"lengthscale": (EACH[:, None], 3), "noise": (0.1, EACH)}, **o
        ),
        gp.fit(f(X[..., :1]), np.stack([Y, 9 * Y**2], -1), gp.RBF(), n_init=1, max_iter=3, **o),
        gp.fit(
            X, f(Y), gp.Matern(columns=0), predictors=f(X[..., 1:]), solver="series", n_init=1, **o
        ),
        gp.fit(
            X, f(1.0 * (Y > 0)), gp.RBF(), likelihood=Binomial, trials=2, n_init=1, max_iter=3, **o
        ),
    ],
    "smc.filter": _filters_and_goes_on,
    "smc.filter with covariates": lambda f, **o: smc.filter(
        Y[0], REGRESSION, covariates={"x": f(X)}, **FEW, **o
    ),
    "smc.smooth": lambda f, **o: smc.smooth(f(X), WALK, n_paths=3, **FEW, **o),
    "smc.step": lambda f, **o: smc.step(f(X), Y, X[0, 0], WALK, t=4, rng=1, **o),
    "smc.resample": lambda f, **o: smc.resample(f(Y), method="stratified", rng=1, **o),
    "smc.kalman_filter": lambda f, **o: smc.kalman_filter(f(X), WALK, **o),
    **_each(of_series, kalman, "log_likelihood log_likelihood_and_gradient smooth"),
    "kalman.filter": lambda f, **o: kalman.filter(
        f(X), WALK, after=kalman.filter(f(ROWS), WALK, lengths=LENGTHS, **o), **o
    ),
    "kalman.sample_states": lambda f, **o: kalman.sample_states(f(X), WALK, 2, rng=1, **o),
    "kalman.forecast": lambda f, **o: kalman.forecast(
        f(Y[..., None]), LEVELS, 4, predictors=X, predictors_new=X[:, :4], **o
    ),
    "kalman.fit": lambda f, **o: kalman.fit(
        f(TARGETS), kalman.arima((1, 0, 0)), lengths=LENGTHS, **o
    ),
    "kalman.select": lambda f, **o: kalman.select(f(Y[..., None]), p=(0, 1), q=0, d=0, **o),
    "infer.fit": lambda f, **o: [
        infer.fit(f(Y), LINES, covariates={"x": f(X[..., 0])}, weights=WEIGHTS, **o).table,
        infer.fit(f(TARGETS), line(), covariates={"x": ROWS[:, 0]}, lengths=LENGTHS, **o),
    ],
    "infer.nuts": lambda f, **o: infer.nuts(
        f(Y), LINES, covariates={"x": EACH[0] * Y[0]}, n_warmup=3, n_draws=4, **BRIEF, **o
    ),
    "infer.variational": lambda f, **o: infer.variational(
        f(Y), LINES, covariates={"x": Y[0]}, n_samples=2, max_iter=3, n_draws=30, **BRIEF, **o
    ),
    "infer.simulate": lambda f, **o: [
        infer.simulate(LINES, covariates={"x": f(TARGETS)}, lengths=LENGTHS, rng=1, **o),
        infer.predict(LINES, covariates={"x": f(Y)}, **o),
        infer.residuals(f(Y), LINES, covariates={"x": Y[0]}, **o),
        infer.log_likelihood(f(Y), LINES, covariates={"x": Y[0]}, **o),
    ],
}


def chunked(array, axis=0):
    """Uneven, with an empty chunk, and cut along its other axes too."""
    n = array.shape[axis]
    sizes = (2 * n // 5, 0, n // 5, n - 2 * n // 5 - n // 5)
    return da.from_array(array, [sizes if i == axis else 16 for i in range(array.ndim)])


@pytest.fixture(autouse=True)
def shares(monkeypatch):
    """A list of the shares that have been worked on. No Dask array may be computed whole."""
    seen, work = [], spreading._on_share

    def recorded(function, arguments, axes, share, *blocks):
        seen.append((share.start, share.stop))
        return work(function, arguments, axes, share, *blocks)

    monkeypatch.setattr(spreading, "_on_share", recorded)
    monkeypatch.delattr(da.Array, "__array__")
    with dask.config.set(scheduler="sync"):
        yield seen


@pytest.mark.filterwarnings("ignore::gpustats.NumericalWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", CALLS)
def test_chunks_change_nothing(name, device, shares):
    expected = CALLS[name](lambda array, axis=0: array, device=device)
    assert not shares
    assert_same(CALLS[name](chunked, device=device), expected)
    assert len({*shares}) >= 3


def test_threads_keep_their_shares_apart():
    with dask.config.set(scheduler="threads"):
        found = smc.filter(chunked(X), WALK, device="cpu", **FEW)
    assert_same(found, smc.filter(X, WALK, device="cpu", **FEW))


def test_a_generator_advances_once():
    ours, theirs = (np.random.default_rng(1) for _ in range(2))
    assert_same(normal.sample(chunked(X), 0, rng=ours), normal.sample(X, 0, rng=theirs))
    assert ours.random() == theirs.random()


@pytest.mark.filterwarnings("ignore::gpustats.ConvergenceWarning")
def test_the_searches_of_smc_draw_independently_in_each_chunk():
    y, options = chunked(np.tile(Y[:1, :, None], (5, 1, 1))), {"covariates": {"x": X[0]}, "rng": 0}
    best = np.linalg.lstsq(X[0], Y[0])[0]
    chains = smc.pmmh(
        y,
        REGRESSION,
        {"w": smc.Normal(0, 9)},
        n_particles=1,
        n_chains=8,
        n_draws=200,
        n_warmup=200,
        device="cpu",
        **options,
    )
    means = chains.draws["w"].mean(axis=(1, 2))
    assert len({*means[:, 0]}) == 5 and abs(means - best).max() < 0.05
    found = smc.if2(
        y, REGRESSION, {"w": (-9, 9)}, max_iter=10, n_particles=200, device="cpu", **options
    )
    assert found.batch_shape == (5,) and abs(found.model.parameters["w"] - best).max() < 0.05


def test_failures_are_named_by_their_place_in_the_whole_batch():
    x, options = np.tile([0.0, 1, 2], (5, 1))[..., None], {"noise": 0, "jitter": False}
    x[[2, 4], 1] = 0  # Member 2 is all of its chunk.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = gp.log_marginal_likelihood(chunked(x), Y[:, :3], gp.RBF(), **options)
    assert np.isnan(found).tolist() == [False, False, True, False, True]
    (warning,) = caught
    assert warning.category is NumericalWarning and warning.filename == __file__
    assert "for member 2, whose" in str(warning.message) and "in 1 more" in str(warning.message)
    with pytest.raises(NumericalError, match="for every member"):
        gp.log_marginal_likelihood(chunked(0 * x), Y[:, :3], gp.RBF(), **options)


def test_bad_input_names_its_chunk_or_is_refused_at_once(shares):
    with pytest.raises(ValueError, match=r"do not broadcast: model \(4,\), x \(5,\)"):
        mixture.logpdf(chunked(X), MIXTURE[:4])
    with pytest.raises(ValueError, match="lengths sums to 145"):
        hmm.viterbi(chunked(ROWS), CHAIN, lengths=LENGTHS - 1)
    assert not shares
    x = X.copy()
    x[4, 7, 1] = np.inf
    with pytest.raises(ValueError, match=r"chunk \[3:5\] of the batch, x\[1, 7, 1\] is inf"):
        mixture.logpdf(chunked(x), MIXTURE)


def test_members_with_no_rows():
    lengths = [0, 60, 0, 0, 90, 0]
    found = hmm.smooth(chunked(ROWS), CHAIN[0], lengths=chunked(np.array(lengths)))
    assert_same(found, hmm.smooth(ROWS, CHAIN[0], lengths=lengths))
