"""Models of every kind, and two oracles: the joint Gaussian of all steps, and statsmodels."""

import functools
from types import SimpleNamespace

import mpmath
import numpy as np
from scipy import linalg
from statsmodels.tsa.statespace.initialization import Initialization
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from gpustats import kalman
from gpustats._statespace.system import OneShock


def covariance(rng, size, rank=None):
    factor = rng.normal(size=(size, rank or size + 1))
    return factor @ factor.T / size


def linear(rng, size, n_channels, correlated=True, sparse=False):
    transition = 0.95 * np.linalg.qr(rng.normal(size=(size, size)))[0]
    if sparse:
        transition = np.eye(size, k=1) * 0.9 + np.diag(rng.uniform(-0.3, 0.3, size))
    noise = covariance(rng, n_channels)
    return kalman.LinearGaussian(
        transition,
        covariance(rng, size),
        rng.normal(size=(n_channels, size)),
        noise if correlated else np.diag(noise.diagonal()),
        rng.normal(size=size),
        covariance(rng, size),
    )


def gappy(rng, *shape):
    return np.where(rng.random(shape) < 0.15, np.nan, rng.normal(size=shape))


def _everything_varies(p):
    return kalman.System(
        [[1, p.gap, 0], [0, np.exp(-p.rate * p.gap), 0], [0, 0, p.memory]],
        [[p.shock * p.gap, 0.1 * p.shock * p.gap, 0], [0.1 * p.shock * p.gap, p.gap, 0], [0, 0, 1]],
        [[1, 0, p.gain * p.x[0]], [p.x[1], p.gain, 1]],
        [p.noise * (1 + p.gap), 0.5],
        state_intercept=[p.push * p.gap, 0, p.push],
        observation_intercept=p.bias * p.x,
        initial_mean=[0, p.push, 1],
        initial_covariance=[0, p.shock, 2],
        diffuse=[0],
    )


def _stationary(p):
    return kalman.System(
        [[1, p.a[0, 0], 0], [0, p.a[0, 0], p.a[0, 1]], [0, p.a[1, 0], p.a[1, 1]]],
        p.shocks,
        [[p.gain, 1, 0], [0, 1, p.gain]],
        [[p.noise, 0.3 * p.noise], [0.3 * p.noise, 1]],
        state_intercept=[0, p.push, 1],
        diffuse=[0],
    )


def _diffuse_rotation(p):
    """The diffuse observations' variances depend on the parameters."""
    cosine, sine = np.cos(p.angle), np.sin(p.angle)
    return kalman.System([[cosine, sine], [-sine, cosine]], p.shock, [p.gain, 1], 1, diffuse=True)


def _regression(p):
    return kalman.System(np.eye(3), 0, p.x, p.noise, diffuse=True)


@functools.cache
def _models():
    numbers = {"shock": 0.7, "gain": 1.3, "noise": 0.4, "push": 0.2}
    varying = numbers | {"rate": 0.5, "memory": 0.6, "bias": [0.3, -0.2]}
    stationary = {"a": [[0.5, 0.3], [-0.4, 0.7]], "shocks": [0.3, 0.5, 0.9], "gain": 1.3}
    seasonal = kalman.arima((1, 1, 1), (1, 1, 1, 4))
    structural = kalman.structural(slope=True, season=5, cycle=True)
    return {
        "varying": kalman.Model(
            _everything_varies, varying, covariates=["gap", "x"], shapes={"bias": 2, "x": 2}
        ),
        "stationary": kalman.Model(
            _stationary, stationary | {"noise": 0.4, "push": 0.2}, shapes={"a": (2, 2), "shocks": 3}
        ),
        "rotation": kalman.Model(_diffuse_rotation, {"angle": 0.7, "shock": 0.2, "gain": 1.5}),
        "regression": kalman.Model(_regression, {"noise": 0.5}, covariates="x", shapes={"x": 3}),
        "arma": kalman.arima((2, 0, 1)).replace(
            ar=[0.5, 0.2], ma=[0.4], mean=1, coefficients=[1, 2]
        ),
        "sarima": seasonal.replace(ar=[0.5], ma=[0.3], seasonal_ar=[-0.3], seasonal_ma=[-0.6]),
        "structural": structural.replace(level=0.3, slope=0.02, season=0.1, period=7.3),
    }


NAMES = "varying", "stationary", "rotation", "regression", "arma", "sarima", "structural"


def case(name, rng, n_steps=30):
    """The series, its model, and the options that go with them."""
    model, options = _models()[name], {}
    shapes = dict(model._outline.form.covariates)
    if shapes:
        options["covariates"] = {n: rng.uniform(0.2, 2, (n_steps, *s)) for n, s in shapes.items()}
    if name == "arma":
        options["predictors"] = rng.normal(size=(n_steps, 2))
    return gappy(rng, n_steps, model.observation_size), model, options


def systems(model, n_steps, covariates=None, predictors=None):
    """Each step's matrices, from running the model's function on plain numbers."""
    if isinstance(model, kalman.LinearGaussian):
        *matrices, mean, spread = model._fields().values()
        own = kalman.System(*matrices, initial_mean=mean, initial_covariance=spread)
        return [_in_full(own)] * n_steps
    found, parameters = [], model.parameters
    for t in range(n_steps):
        now = {name: values[t] for name, values in (covariates or {}).items()}
        found.append(_in_full(model._outline.form.system(SimpleNamespace(**parameters, **now))))
        if predictors is not None:
            found[-1].d = found[-1].d + parameters["coefficients"] @ predictors[t]
    return found


def _in_full(system):
    def square(value, size):
        if isinstance(value, OneShock):
            return np.outer(value.vector, value.vector)
        value = np.array(value, float)
        return value if value.ndim == 2 else np.diag(value + np.zeros(size))

    a = np.atleast_2d(np.array(system.transition_matrix, float))
    z = np.atleast_2d(np.array(system.observation_matrix, float))
    (n_channels, size), diffuse = z.shape, system.diffuse
    own = SimpleNamespace(a=a, z=z, q=square(system.process_covariance, size))
    own.r = square(system.observation_covariance, n_channels)
    own.c = np.array(system.state_intercept, float) + np.zeros(size)
    own.d = np.array(system.observation_intercept, float) + np.zeros(n_channels)
    own.diffuse = list(range(size * diffuse) if isinstance(diffuse, bool) else diffuse)
    own.mean, own.spread = np.zeros(size), np.zeros((size, size))
    if system.initial_covariance is not None:
        own.spread = square(system.initial_covariance, size)
        own.mean += 0 if system.initial_mean is None else np.array(system.initial_mean, float)
    elif rest := [i for i in range(size) if i not in own.diffuse]:
        block = np.ix_(rest, rest)
        own.spread[block] = linalg.solve_discrete_lyapunov(a[block], own.q[block])
        own.mean[rest] = np.linalg.solve(np.eye(len(rest)) - a[block], own.c[rest])
    return own


def joint(steps):
    """The mean and covariance of all the states, then all the observations. None is diffuse."""
    first, size = steps[0], len(steps[0].a)
    shocks = linalg.block_diag(first.spread, *[own.q for own in steps])
    mean, effect, means, effects = first.mean, np.eye(size, len(shocks)), [], []
    for t, own in enumerate(steps, 1):
        mean, effect = own.a @ mean + own.c, own.a @ effect + np.eye(size, len(shocks), t * size)
        means.append(mean), effects.append(effect)
    loading, states = linalg.block_diag(*[own.z for own in steps]), np.vstack(effects)
    both = np.vstack([states, loading @ states])
    noise = linalg.block_diag(np.zeros((len(states),) * 2), *[own.r for own in steps])
    offsets = np.hstack([own.d for own in steps])
    return np.r_[
        np.hstack(means), loading @ np.hstack(means) + offsets
    ], both @ shocks @ both.T + noise


def conditioned(steps, y):
    """The log-likelihood, and the mean and covariance of all the states given y."""
    (mean, spread), n = joint(steps), len(steps) * len(steps[0].a)
    seen = n + np.flatnonzero(~np.isnan(y))
    errors, block = y[~np.isnan(y)] - mean[seen], spread[np.ix_(seen, seen)]
    gain = np.linalg.solve(block, spread[seen, :n]).T
    value = np.linalg.slogdet(2 * np.pi * block)[1] + errors @ np.linalg.solve(block, errors)
    return -value / 2, mean[:n] + gain @ errors, spread[:n, :n] - gain @ spread[seen, :n]


def in_high_precision(steps, y, digits=120):
    """The textbook filter and smoother in mpmath, where a diffuse variance is 1e40."""
    with mpmath.workdps(digits):
        exact = np.vectorize(mpmath.mpf, otypes=[object])
        mean, spread = exact(steps[0].mean), exact(steps[0].spread)
        spread[steps[0].diffuse, steps[0].diffuse] = mpmath.mpf(10) ** 40
        value, trail, innovations = 0, [], np.full(y.shape, np.nan)
        for t, own in enumerate(steps):
            a, seen = exact(own.a), np.flatnonzero(~np.isnan(y[t]))
            mean, spread = a @ mean + exact(own.c), a @ spread @ a.T + exact(own.q)
            z, errors = exact(own.z)[seen], exact(np.nan_to_num(y[t]) - own.d)[seen]
            errors, block = errors - z @ mean, z @ spread @ z.T + exact(own.r)[np.ix_(seen, seen)]
            lower = mpmath.cholesky(mpmath.matrix(block.tolist())) if len(seen) else None
            whitener = np.array((lower**-1).tolist()) if len(seen) else block
            z, errors = whitener @ z, whitener @ errors
            for i in (i for i in range(len(seen)) if lower[i, i] < 1e15):
                value -= (errors[i] ** 2 + mpmath.log(2 * mpmath.pi * lower[i, i] ** 2)) / 2
                innovations[t, seen[i]] = errors[i]
            gain = spread @ z.T
            mean, spread = mean + gain @ errors, spread - gain @ gain.T
            trail.append((a, z, errors, gain, mean, spread))
        score, information, smoothed = 0 * mean, 0 * spread, []
        for a, z, errors, gain, mean, spread in trail[::-1]:
            smoothed.append(
                (mean + spread @ score, (spread - spread @ information @ spread).diagonal())
            )
            kept = np.eye(len(mean), dtype=int) - gain @ z
            score = a.T @ (z.T @ errors + kept.T @ score)
            information = a.T @ (z.T @ z + kept.T @ information @ kept) @ a
        filtered = [(own[4], own[5].diagonal()) for own in trail]
        moments = [np.array(own, float).swapaxes(0, 1) for own in (filtered, smoothed[::-1])]
        for _, variances in moments:
            variances[variances > 1e25] = np.inf
        return SimpleNamespace(
            value=float(value), filtered=moments[0], smoothed=moments[1], innovations=innovations
        )


def by_statsmodels(steps, y):
    """Its state starts at the first observation, and its matrices lead out of a step."""
    first, size = steps[0], len(steps[0].a)
    model = KalmanSmoother(y.shape[1], size, tolerance=0)
    model.bind(y.copy())
    ahead = [*steps[1:], steps[-1]]
    names = {"design": "z", "obs_cov": "r", "obs_intercept": "d"}
    for name, own in names.items():
        model[name] = np.stack([getattr(step, own) for step in steps], axis=-1)
    for name, own in {"transition": "a", "state_cov": "q", "state_intercept": "c"}.items():
        model[name] = np.stack([getattr(step, own) for step in ahead], axis=-1)
    model["selection"] = np.eye(size)
    mean, spread = first.a @ first.mean + first.c, first.a @ first.spread @ first.a.T + first.q
    start, known = Initialization(size), len(first.diffuse)
    if known:
        start.set((0, known), "diffuse")
    if known < size:
        start.set((known, size), "known", mean[known:], stationary_cov=spread[known:, known:])
    model.initialize(start)
    return model.smooth()
