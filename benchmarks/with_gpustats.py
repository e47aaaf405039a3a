"""Each job through our public API, with a check of its answer against float64 on the CPU."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter
from typing import Any, NamedTuple

import cupy
import numpy as np
from scipy.special import expit

from benchmarks import workloads
from benchmarks.timing import median_milliseconds
from benchmarks.workloads import Workload
from gpustats import distributions, gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._runtime.arrays import to_host

# Among thousands of filters a few collapse at the first step, where the prior is vague.
warnings.filterwarnings("ignore", "The weights collapsed")
# A few spots have a background of zero, whose logarithm has no maximum.
warnings.filterwarnings("ignore", "The search found no maximum")

CHECKED = 256  # members of a batch
EXACT = {"device": "cpu", "dtype": np.float64}


class Job(NamedTuple):
    call: Callable[..., Any]
    error: Callable[[Any], float]  # of a result, relative to its scale
    rival: tuple[str, Callable[[], Any]] | None = None  # a call of our own, in place of a peer
    tolerance: float = 1e-4


def measure(workload: Workload) -> dict[str, float]:
    """The error, the first call's seconds, and the milliseconds, unchecked too if it is small."""
    job = JOBS[workload.job](workload, *workload.inputs())
    _start_cuda()
    start = perf_counter()
    result = job.call()
    first_call, error = perf_counter() - start, job.error(result)
    if not error <= job.tolerance:
        raise AssertionError(f"{workload.name}: the answer is off by {error:.2g}")
    wait = cupy.cuda.get_current_stream().synchronize

    def time(**options: bool) -> float:
        return median_milliseconds(lambda: (job.call(**options), wait())) / workload.repeats

    found = {"error": error, "first": first_call, "default": time()}
    if workload.is_small:
        found["unchecked"] = time(check=False)
    if job.rival:
        name, call = job.rival
        found[f"ours, {name}"] = median_milliseconds(lambda: (call(), wait())) / workload.repeats
    return found


@cache
def _start_cuda() -> Any:
    """Loads CUDA and its compiler, and returns a kernel that does nothing."""
    empty = cupy.RawKernel('extern "C" __global__ void empty() {}', "empty")
    empty((1,), (32,), ())
    return empty


def measure_ceilings() -> dict[str, float]:
    """Bytes and float32 operations per millisecond, and the milliseconds of an empty launch."""
    wait = cupy.cuda.get_current_stream().synchronize
    source, target = cupy.random.random(2**28, dtype=np.float32), cupy.empty(2**28, np.float32)
    matrix = source[: 8192**2].reshape(8192, 8192)
    empty = _start_cuda()
    return {
        "bytes": 2**31 / median_milliseconds(lambda: (cupy.copyto(target, source), wait())),
        "operations": 2 * 8192**3 / median_milliseconds(lambda: (matrix @ matrix, wait())),
        "launch": median_milliseconds(lambda: (empty((1,), (32,), ()), wait())),
    }


def _error(found: Any, expected: np.ndarray, scale: Any = None) -> float:
    """The scale is each member's largest entry, unless it is given."""
    found = found.get() if isinstance(found, cupy.ndarray) else found
    scale = abs(expected).max(axis=-1, keepdims=True) if scale is None else scale
    return float((abs(found - expected) / scale).max())


def _draws(function: Callable[..., Any], _: Workload, *inputs: np.ndarray) -> Job:
    def error(found: Any) -> float:
        z, log_q, *_ = function(*(array[:CHECKED] for array in inputs), rng=0, **EXACT)
        density_error = _error(found.log_q[:CHECKED], log_q, np.maximum(1, abs(log_q)))
        return np.max([_error(found.z[:CHECKED], z), density_error])

    return Job(partial(function, *map(cupy.asarray, inputs), rng=0), error)


def _gradients(name: str, _: Workload, *inputs: np.ndarray) -> Job:
    forward, backward = getattr(normal, name), getattr(normal, f"{name}_backward")
    names = ["mean", "log_var", "logits"][: 3 if name == "sample_mixture" else 2]

    def both_ways(*arrays: Any, **options: Any) -> tuple[Any, normal.Gradients]:
        parameters, (grad_z, grad_log_q, *loss) = arrays[: len(names)], arrays[len(names) :]
        drawn = forward(*parameters, rng=0, **options)
        options |= {"loss": loss[0]} if loss else {}
        return drawn, backward(grad_z, grad_log_q, *parameters, rng=0, **options)

    def error(found: Any) -> float:
        """The logits are shared by all rows, so their gradient needs a call of its own."""
        few = [array[:CHECKED] for array in inputs]
        expected, again = both_ways(*few, **EXACT)[1], both_ways(*few)[1]
        errors = []
        for key in names:
            ours = getattr(again if key == "logits" else found[1], key)[:CHECKED]
            exact = getattr(expected, key)
            errors.append(_error(ours, exact, abs(exact).max()))
        return np.max(errors)

    return Job(partial(both_ways, *map(cupy.asarray, inputs)), error)


def _em(kind: str, workload: Workload, x: np.ndarray, means: np.ndarray) -> Job:
    start, on_gpu = workloads.unit_mixture(means, kind), cupy.asarray(x)
    options = {"tol": 0, "reg_covar": workloads.REG_COVAR, "progress": False}
    fit = partial(mixture.fit, on_gpu, start.n_components, init=start, **options)

    def error(found: mixture.Fit) -> float:
        """Of the last iteration. Where even that would take the CPU long, the GPU checks it."""
        before, some = fit(max_iter=workload.repeats - 1), np.s_[-CHECKED:] if x.ndim == 3 else ()
        how = EXACT | {"device": "cuda"} if workload.cost()[1] > 5e10 else EXACT
        exact, total = mixture.em_step(
            x[some], before.model[some], reg_covar=workloads.REG_COVAR, **how
        )
        variances = exact.covariances if kind == "diag" else exact.covariances.diagonal(0, -2, -1)
        model = found.model[some]
        errors = (
            _error(before.log_likelihood[some], total, abs(total)),
            _error(model.weights, exact.weights),
            _error(model.means, exact.means, np.sqrt(variances)),
            _error(model.covariances, exact.covariances),
        )
        return np.max(errors)

    return Job(partial(fit, max_iter=workload.repeats), error)


def _em_heavy(workload: Workload, x: np.ndarray, means: np.ndarray) -> Job:
    """With the degrees of freedom fitted too, beside Gaussians on the same float64 rows."""
    normal, on_gpu = workloads.unit_mixture(means, "full"), cupy.asarray(x, np.float64)
    start = mixture.Model(normal.weights, distributions.MultivariateT(8, means, normal.covariances))
    options = {"tol": 0, "reg_covar": workloads.REG_COVAR, "progress": False}
    fit = partial(mixture.fit, on_gpu, len(means), **options)

    def error(_: Any) -> float:
        """Of three iterations on some of the rows."""
        some = partial(
            mixture.fit, x[:50_000].astype(float), len(means), init=start, max_iter=3, **options
        )
        found, exact = (some(device=device).model.parameters for device in ("cuda", "cpu"))
        return max(_error(found[name], exact[name]) for name in exact)

    gaussians = partial(fit, init=normal, max_iter=workload.repeats)
    return Job(
        partial(fit, init=start, max_iter=workload.repeats), error, ("Gaussians", gaussians), 1e-9
    )


def _tracks(_: Workload, moves: np.ndarray, z: np.ndarray, *own: np.ndarray) -> Job:
    emission = distributions.Gamma(*own[:2]), distributions.VonMises(*own[2:4])
    model = hmm.Model(np.full(len(own[0]), 1 / len(own[0])), hmm.Logistic(own[4]), emission)
    slopes = partial(hmm.log_likelihood_and_gradient, model=model)

    def error(found: Any) -> float:
        value, exact = slopes(moves, transition_predictors=z, **EXACT)
        each = (_error(found.gradient[name], exact[name], abs(exact[name]).max()) for name in exact)
        return max(_error(found.value, value, abs(value)), *each)

    return Job(
        partial(slopes, cupy.asarray(moves), transition_predictors=cupy.asarray(z)),
        error,
        None,
        1e-9,
    )


def _chain(initial: np.ndarray, transition: np.ndarray, emission: np.ndarray) -> hmm.Model:
    return hmm.Model(initial, transition, hmm.Categorical(emission))


def _forward(_: Workload, symbols: np.ndarray, *tables: np.ndarray) -> Job:
    model = _chain(*tables)

    def error(found: Any) -> float:
        exact = hmm.log_likelihood(symbols[-CHECKED:], model, **EXACT)
        return _error(found[-CHECKED:], exact, abs(exact))

    return Job(partial(hmm.log_likelihood, cupy.asarray(symbols), model, dtype=np.float32), error)


def _left_to_right(workload: Workload, symbols: np.ndarray, *tables: np.ndarray) -> Job:
    n_states = workload.shape["S"]
    transition = 0.98 * np.eye(n_states) + 0.02 * np.eye(n_states, k=1)
    transition[-1, -1] = 1
    job = _forward(workload, symbols, np.eye(n_states)[0], transition, tables[2])
    return job._replace(rival=("dense", _forward(workload, symbols, *tables).call))


def _ragged(_: Workload, x: np.ndarray, means: np.ndarray, lengths: np.ndarray) -> Job:
    n_states, on_gpu = len(means), cupy.asarray(x)
    emission = hmm.Gaussian(means, np.ones(means.shape))
    model = hmm.Model.from_logits(np.zeros(n_states), 2 * np.eye(n_states), emission)

    def error(found: Any) -> float:
        some = lengths[:CHECKED]
        exact = hmm.log_likelihood(x[: some.sum()], model, lengths=some, **EXACT)
        return _error(found[:CHECKED], exact, abs(exact))

    equal = partial(hmm.log_likelihood, on_gpu.reshape(len(lengths), -1, x.shape[1]), model)
    call = partial(hmm.log_likelihood, on_gpu, model, lengths=lengths)
    return Job(call, error, ("equal lengths", equal))


def _baum_welch(_: Workload, symbols: np.ndarray, *tables: np.ndarray) -> Job:
    step = partial(hmm.em_step, cupy.asarray(symbols), _chain(*tables))

    def error(found: hmm.EMStep) -> float:
        """The sequences are pooled, so the GPU checks them all."""
        (exact, total), model = step(dtype=np.float64), found.model
        errors = (
            _error(found.log_likelihood, total.get(), abs(total.get())),
            _error(model.initial, exact.initial),
            _error(model.transition, exact.transition),
            _error(model.emission.probabilities, exact.emission.probabilities),
        )
        return np.max(errors)

    return Job(partial(step, dtype=np.float32), error)


def _viterbi(_: Workload, symbols: np.ndarray, *tables: np.ndarray) -> Job:
    model, some = _chain(*tables), symbols[-CHECKED:]

    def error(found: hmm.Decoding) -> float:
        """Of the scores that it gives, and of its paths' true scores."""
        best, paths = hmm.viterbi(some, model, **EXACT).log_probability, found.path[-CHECKED:].get()
        scores = model.log_initial[paths[:, 0]] + model.emission.log_probabilities[paths, some].sum(
            1
        )
        scores += model.log_transition[paths[:, :-1], paths[:, 1:]].sum(1)
        return max(_error(own, best, -best) for own in (scores, found.log_probability[-CHECKED:]))

    return Job(partial(hmm.viterbi, cupy.asarray(symbols), model, dtype=np.float32), error)


def _posterior(_: Workload, *inputs: np.ndarray) -> Job:
    options = {"covariance": gp.RBF(1.0, 1.0), "noise": workloads.GP_NOISE}

    def error(found: gp.Prediction) -> float:
        mean, variance = gp.predict(*(array[-CHECKED:] for array in inputs), **options, **EXACT)
        errors = _error(found.mean[-CHECKED:], mean), _error(found.variance[-CHECKED:], variance, 1)
        return np.max(errors)

    return Job(partial(gp.predict, *map(cupy.asarray, inputs), **options), error)


def _evidence(workload: Workload, x: np.ndarray, y: np.ndarray) -> Job:
    kind = gp.Matern if workload.job == "evidence_series" else gp.RBF
    options = {"covariance": kind(np.ones(x.shape[::2]), 1.0), "noise": workloads.GP_NOISE}
    call = gp.log_marginal_likelihood_and_gradient

    def error(found: gp.ValueAndGradient) -> float:
        some = options | {"covariance": options["covariance"][-CHECKED:]}
        value, gradient = call(x[-CHECKED:], y[-CHECKED:], **some, **EXACT)
        ours = np.column_stack([own[-CHECKED:].get() for own in found.gradient.values()])
        errors = (
            _error(found.value[-CHECKED:], value, np.maximum(abs(value), y.shape[1])),
            _error(ours, np.column_stack(list(gradient.values()))),
        )
        return np.max(errors)

    return Job(partial(call, cupy.asarray(x), cupy.asarray(y), **options), error, tolerance=1e-9)


def _filter(
    workload: Workload, observations: np.ndarray, matrix: np.ndarray, traced: bool = False
) -> Job:
    n_observed, n_states = matrix.shape
    decay, process = workloads.SMC_DECAY, workloads.SMC_PROCESS_DEVIATION
    noise = workloads.SMC_OBSERVATION_DEVIATION
    unit = np.eye(n_states)
    model = linear = smc.LinearGaussian(
        decay * unit,
        process**2 * unit,
        matrix,
        noise**2 * np.eye(n_observed),
        np.zeros(n_states),
        unit,
    )
    if traced:
        model = smc.Model(
            lambda rng, p: rng.normal(size=n_states),
            lambda x, rng, p, t: rng.normal(p.decay * x, p.process),
            lambda x, p, t: smc.Normal(matrix @ x, p.noise),
            {"decay": decay, "process": process, "noise": noise},
        )
    options = {"n_particles": workload.shape["P"], "ess_threshold": 1.0, "rng": 0}

    def error(found: smc.FilterResult) -> float:
        """Whole runs must be unbiased. Only the first step can be held to float64's draws."""
        ratios = np.exp(
            found.log_likelihood.get() - smc.kalman_filter(observations, linear).log_likelihood
        )
        allowed = min(4 * ratios.std() / np.sqrt(len(ratios)), 0.2) if len(ratios) > 1 else 0.03
        if not abs(ratios.mean() - 1) < allowed:
            raise AssertionError(f"{workload.name}: the likelihood is {ratios.mean()} of Kalman's")
        first = smc.filter(observations[:CHECKED, :1], linear, keep="none", **options, **EXACT)
        errors = (
            _error(found.mean[:CHECKED, :1], first.mean),
            _error(found.variance[:CHECKED, :1], first.variance),
        )
        return np.max(errors)

    run = partial(smc.filter, cupy.asarray(observations), **options)
    return Job(partial(run, model), error, ("built in", partial(run, linear)) if traced else None)


def _epidemic(workload: Workload, counts: np.ndarray) -> Job:
    model = smc.sir(**workloads.SIR)
    options = {"n_particles": workload.shape["P"], "ess_threshold": 1.0, "rng": 0}

    def error(found: smc.FilterResult) -> float:
        """One rounding can change a draw by a whole case, so this takes the median filter."""
        expected = smc.filter(counts[:32], model, **options, **EXACT)
        if not np.median(abs(found.log_likelihood[:32].get() - expected.log_likelihood)) < 0.3:
            raise AssertionError(f"{workload.name}: the likelihoods are not float64's")
        return np.median(abs(found.mean[:32, 0].get() / expected.mean[:, 0] - 1).max(axis=-1))

    return Job(partial(smc.filter, cupy.asarray(counts), model, **options), error)


def _kalman(workload: Workload, y: np.ndarray, *matrices: np.ndarray) -> Job:
    transition, variances, loading = matrices
    unit, y = np.eye(len(loading)), y[..., None]
    if workload.job == "kalman_seasonal":

        def system(p: Any) -> kalman.System:
            shocks = [*p.variances[:3], *[0] * (len(unit) - 3)]
            return kalman.System(transition, shocks, loading, p.variances[3], initial_covariance=1)

        model: Any = kalman.Model(system, {"variances": variances}, shapes={"variances": 4})
    else:
        process, noise = variances[:, :-1, None] * unit, variances[:, -1:, None]
        model = kalman.LinearGaussian(transition, process, [loading], noise, 0 * loading, unit)
    has_gradient = workload.job in ("kalman_gradient", "kalman_seasonal")
    call: Any = kalman.log_likelihood_and_gradient if has_gradient else kalman.log_likelihood

    def error(found: Any) -> float:
        expected = call(y[:CHECKED], model[:CHECKED], device="cpu")
        if not has_gradient:
            return _error(found[:CHECKED], expected, abs(expected))
        slopes = (
            np.column_stack([to_host(a[:CHECKED]).reshape(CHECKED, -1) for a in own.values()])
            for own in (found.gradient, expected.gradient)
        )
        return max(
            _error(found.value[:CHECKED], expected.value, abs(expected.value)), _error(*slopes)
        )

    return Job(partial(call, cupy.asarray(y), model), error, tolerance=1e-9)


def _spots(workload: Workload, counts: np.ndarray) -> Job:
    def pixel(p: Any) -> distributions.Poisson:
        squares = (p.row - p.down) ** 2 + (p.column - p.across) ** 2
        spot = np.exp(p.height - 0.5 * squares * np.exp(-2 * p.width))
        return distributions.Poisson(spot + np.exp(p.background))

    side, names = round(counts.shape[1] ** 0.5), ("height", "down", "across", "width", "background")
    pixels = dict(zip(("row", "column"), np.divmod(np.arange(side * side), side), strict=True))
    model = infer.Model(pixel, dict(zip(names, workloads.spot_start(side), strict=True)), pixels)
    call = partial(infer.fit, model=model, covariates=pixels, n_init=1, progress=False)

    def error(found: infer.Fit) -> float:
        expected = call(counts[:CHECKED], device="cpu")
        kept, totals = expected.converged, to_host(found.log_likelihood[:CHECKED])
        return _error(totals[kept], expected.log_likelihood[kept], side * side)

    return Job(partial(call, cupy.asarray(counts)), error, tolerance=1e-9)


def _nuts(workload: Workload, x: np.ndarray, y: np.ndarray) -> Job:
    shapes = dict.fromkeys("wx", x.shape[-1])
    model = infer.Model(
        lambda p: distributions.Bernoulli(expit(p.x @ p.w)), {"w": 0 * x[0, 0]}, "x", shapes=shapes
    )
    options = {"prior": {"w": distributions.Normal()}, "progress": False, **workloads.NUTS}
    call = partial(infer.nuts, model=model, **options)

    def error(found: infer.Chains) -> float:
        """Of the means, in posterior deviations, against other chains."""
        expected = call(y[:8], covariates={"x": x[:8]}, rng=1, device="cpu")
        return _error(found.mean["w"][:8], expected.mean["w"], expected.sd["w"])

    on_card = {"y": cupy.asarray(y), "covariates": {"x": cupy.asarray(x)}}
    return Job(partial(call, **on_card, rng=0), error, tolerance=0.15)


JOBS: dict[str, Callable[..., Job]] = {
    "sample": partial(_draws, normal.sample),
    "sample_mixture": partial(_draws, normal.sample_mixture),
    "sample_gradient": partial(_gradients, "sample"),
    "sample_mixture_gradient": partial(_gradients, "sample_mixture"),
    "em": partial(_em, "full"),
    "em_many": partial(_em, "full"),
    "em_diagonal": partial(_em, "diag"),
    "em_diagonal_far": partial(_em, "diag"),
    "em_heavy": _em_heavy,
    "tracks": _tracks,
    "forward": _forward,
    "forward_long": _forward,
    "forward_sparse": _left_to_right,
    "forward_ragged": _ragged,
    "counts": _baum_welch,
    "counts_long": _baum_welch,
    "viterbi": _viterbi,
    "posterior": _posterior,
    "evidence": _evidence,
    "evidence_series": _evidence,
    "filter": _filter,
    "filter_traced": partial(_filter, traced=True),
    "epidemic": _epidemic,
    "spots": _spots,
    "nuts": _nuts,
    **dict.fromkeys(("kalman", "kalman_gradient", "kalman_seasonal", "kalman_long"), _kalman),
}
