"""First and second derivatives against mpmath's, differences and statsmodels."""

import mpmath as mp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special

from gpustats import distributions as dist
from gpustats._compiler.derivatives import gradient, hessian, indices_of
from gpustats._compiler.operations import OPERATIONS, TypeRule
from gpustats._compiler.partials import _PARTIALS
from gpustats._compiler.playback import Playback
from gpustats._compiler.tape import Kind, Node, Tape
from gpustats._compiler.values import apply, as_traced_array, traced
from tests.compiler.running import computing, run
from tests.distributions.test_families import FAMILIES, PARAMETERS, padded, points


def inputs_on(tape, count, name="input", on_axis=False):
    return [
        traced(tape, tape.add(Node(name, (), i, Kind.REAL, True, on_axis))) for i in range(count)
    ]


def evaluated(tape, results, values, vectors=()):
    def read(node, span):
        return np.float64(values[node.detail]) if span is None else vectors[node.detail][span]

    with np.errstate(all="ignore"):
        playback = Playback(tape, read, ())
        return np.array([playback[index] for index in indices_of(tape, results)], float)


def derivatives_at(function, *values):
    """The value, the gradient and the whole Hessian."""
    inputs = inputs_on(tape := Tape(), count := len(values))
    with np.errstate(all="ignore"):
        result = function(*inputs)
    rows = hessian(result, inputs)
    square = [rows[max(i, j)][min(i, j)] for i in range(count) for j in range(count)]
    found = evaluated(tape, [result, *gradient(result, inputs), *square], values)
    return found[0], found[1 : 1 + count], found[1 + count :].reshape(count, count)


def assert_as_mpmath(function, exact, *values, tolerance=1e-9):
    orders = np.eye(len(values), dtype=int)
    with mp.workdps(40):
        at = [mp.mpf(value) for value in values]
        slopes = [float(mp.diff(exact, at, tuple(map(int, i)))) for i in orders]
        curvatures = [
            [float(mp.diff(exact, at, tuple(map(int, i + j)))) for j in orders] for i in orders
        ]
    _, *found = derivatives_at(function, *values)
    for own, expected, loosening in zip(found, (slopes, curvatures), (1, 100), strict=True):
        scale = tolerance * loosening
        np.testing.assert_allclose(
            own, expected, scale, 1e-3 * scale * np.max(np.abs(expected)) + 1e-30
        )


def _beta_binomial_cdf(a, b):
    return sum(mp.binomial(9, k) * mp.beta(k + a, 9 - k + b) for k in range(4)) / mp.beta(a, b)


SAME_IN_MPMATH = "exp expm1 log log10 log1p sqrt cbrt sin cos tan sinh cosh tanh erf erfc"
# operation: (its twin in mpmath, the points at which they are compared)
EXACT = {
    **{name: (getattr(mp, name), [(0.3,), (2.5,)]) for name in SAME_IN_MPMATH.split()},
    **{f"arc{n}": (getattr(mp, f"a{n}"), [(0.3,)]) for n in ("sin", "cos", "tan", "sinh", "tanh")},
    "arccosh": (mp.acosh, [(1.5,)]),
    "exp2": (lambda x: 2**x, [(1.5,)]),
    "log2": (lambda x: mp.log(x, 2), [(1.5,)]),
    "reciprocal": (lambda x: 1 / x, [(-1.5,)]),
    "negative": (lambda x: -x, [(2,)]),
    "absolute": (abs, [(-2,), (3,)]),
    **dict.fromkeys(["capped", "widen"], (lambda x: x, [(2,)])),
    "arctan2": (mp.atan2, [(1, -2)]),
    "hypot": (mp.hypot, [(1, -2)]),
    "copysign": (lambda a, b: abs(a) * mp.sign(b), [(1, -2), (-1, -2)]),
    "add": (lambda a, b: a + b, [(1, 2)]),
    "subtract": (lambda a, b: a - b, [(1, 2)]),
    **dict.fromkeys(["multiply", "chain"], (lambda a, b: a * b, [(3, 2), (0, 2)])),
    "divide": (lambda a, b: a / b, [(3, 2)]),
    "power": (lambda a, b: a**b, [(3, 2.5)]),
    "remainder": (lambda a, b: a - b * mp.floor(a / b), [(-7, 3)]),
    "fmod": (lambda a, b: a - b * mp.ceil(a / b), [(-7, 3)]),
    "floor_divide": (lambda a, b: mp.floor(a / b), [(-7, 3)]),
    "maximum": (max, [(1, 2), (2, 1)]),
    "minimum": (min, [(1, 2), (2, 1)]),
    "logaddexp": (lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), [(1, 2), (800, 790)]),
    "gammaln": (lambda x: mp.log(abs(mp.gamma(x))), [(1e-5,), (0.5,), (7,), (1e9,), (-2.25,)]),
    "expit": (mp.sigmoid, [(0.5,), (40,), (-40,)]),
    "log_expit": (lambda x: -mp.log1p(mp.exp(-x)), [(0.5,), (40,), (-40,)]),
    "ndtr": (mp.ncdf, [(0.5,), (-20,)]),
    "log_ndtr": (lambda x: mp.log(mp.ncdf(x)), [(0.5,), (-9,), (-11,), (-3000,)]),
    "ndtri_exp": (lambda y: mp.sqrt(2) * mp.erfinv(2 * mp.exp(y) - 1), [(-0.1,), (-9,)]),
    "gammainc": (lambda a, x: mp.gammainc(a, 0, x, True), [(0.25, 0.5), (3, 2), (400, 390)]),
    "gammaincc": (lambda a, x: mp.gammainc(a, x, mp.inf, True), [(0.25, 0.5), (3, 20)]),
    "betainc": (lambda a, b, x: mp.betainc(a, b, 0, x, True), [(0.5, 3, 0.2), (40, 60, 0.45)]),
    "stirling_rest": (lambda n: mp.loggamma(n + 1) - n * mp.log(n) + n, [(0.01,), (9,), (1e8,)]),
    "log_scaled_bessel": (lambda x: mp.log(mp.besseli(0, x)) - x, [(0,), (2,), (30,), (1e5,)]),
    "bessel_slope": (lambda x: mp.besseli(1, x) / mp.besseli(0, x) - 1, [(2,), (30,)]),
}


@pytest.mark.parametrize("name", EXACT)
def test_each_rule(name):
    exact, cases = EXACT[name]
    for values in cases:
        assert_as_mpmath(lambda *x: apply(name, *x), exact, *values, tolerance=1e-8)


def test_the_rules_that_tie_their_arguments():
    for k, mean in (3, 2), (1e6, 1e6 + 300), (1e-9, 5):
        assert_as_mpmath(
            lambda k, mean: apply("deviance", k, mean, k - mean),
            lambda k, mean: k * mp.log(k / mean) - k + mean,
            *(k, mean),
        )
    assert_as_mpmath(
        lambda a, b: apply("beta_binomial_cdf", 3, 9, a, b),
        _beta_binomial_cdf,
        2,
        3,
        tolerance=1e-8,
    )


def test_every_operation_has_a_rule_and_a_test():
    flat = TypeRule.WHOLE, TypeRule.COMPARISON, TypeRule.LOGIC
    smooth = {name for name, operation in OPERATIONS.items() if operation.rule not in flat}
    assert smooth - {"table", "look_up", "midway"} == {*_PARTIALS}
    assert {*_PARTIALS} - {*EXACT} == {"where", "deviance", "beta_binomial_cdf"}


@pytest.mark.parametrize("method", ["logpdf", "logcdf"])
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "categorical"])
def test_each_distribution_against_differences(name, method):
    given = (3,) if name == "poisson" else PARAMETERS[name][0]
    values = np.array(padded(given), float)
    x, free = points(name, given)[2], slice(int(name.endswith("binomial")), None)  # n is whole

    def function(*own):
        return getattr(FAMILIES[name][0](*values[: free.start], *own), method)(x)

    _, slopes, curvatures = derivatives_at(function, *values[free])
    for i, step in enumerate(1e-5 * np.eye(len(slopes))):
        above, below = (derivatives_at(function, *values[free] + s) for s in (step, -step))
        assert slopes[i] == pytest.approx((above[0] - below[0]) / 2e-5, rel=1e-6, abs=1e-8)
        assert curvatures[i] == pytest.approx((above[1] - below[1]) / 2e-5, rel=1e-4, abs=1e-6)


def _materns(gap, lengthscale):
    r = np.sqrt((gap / lengthscale) ** 2)
    return np.exp(-r) + (1 + r) * np.exp(-r) + (1 + r + r * r / 3) * np.exp(-r)


# function, point, gradient, Hessian
EDGES = [
    (lambda x: np.where(x > 0, np.sqrt(x) * np.log(x), x * x), (-2,), [-4], [[2]]),
    (lambda x: np.where(x == 0, 1 + x, np.sin(x) / x), (0,), [1], [[0]]),
    (lambda x: np.where(x < 5, np.exp(np.exp(x)), x**3), (10,), [300], [[60]]),
    (lambda x: np.maximum(np.log(x), 1) + x, (0,), [1], [[0]]),
    (lambda x: np.exp(-np.exp(x)), (800,), [0], [[0]]),
    (lambda x: special.xlogy(0, x) + x, (0,), [1], [[0]]),
    (lambda x: dist.Poisson(x).logpdf(0), (0,), [-1], [[0]]),
    (lambda x: dist.StudentT(1, x).cdf(0), (0,), [-1 / np.pi], [[0]]),
    (lambda x: dist.Bernoulli(special.expit(x)).logpdf(0), (800,), [-1], [[0]]),
    (lambda x: _materns(0 * x + np.floor(x / 9), x), (2,), [0], [[0]]),
    (lambda gap, x: _materns(gap, x), (0, 2), [0, 0], None),
]


@pytest.mark.parametrize(("function", "point", "slopes", "curvatures"), EDGES)
def test_derivatives_are_finite_where_the_true_ones_are(function, point, slopes, curvatures):
    _, *found = derivatives_at(function, *point)
    np.testing.assert_allclose(found[0], slopes, atol=1e-12)
    assert np.isfinite(found[1]).all()
    np.testing.assert_allclose(
        found[1][-1, -1], 0 if curvatures is None else curvatures[0][0], atol=1e-12
    )


def test_an_infinite_slope_stays_infinite():
    assert derivatives_at(np.sqrt, 0)[1] == np.inf


def _special_slopes(x, y):
    results = [
        special.gammaln(x) + special.log_ndtr(-9 * y),
        special.gammainc(x, y) + special.betainc(x, y, 0.25),
        apply("log_scaled_bessel", 9 * x) * apply("stirling_rest", y),
        np.where(x > 2, np.sqrt(x - 2), x * y),
    ]
    return [
        own for result in results for own in (*gradient(result, [x, y]), hessian(result, [y])[0][0])
    ]


SPECIAL_SLOPES = computing(_special_slopes, 2)


def test_derivatives_compile(cupy, dtype):
    x, y = [0.5, 1.25, 4], [2.5, 0.75, 3]
    found = run(SPECIAL_SLOPES, x, y, dtype=dtype, device="cuda")
    tolerance = 1e-3 if dtype == np.float32 else 1e-7
    np.testing.assert_allclose(found, run(SPECIAL_SLOPES, x, y), tolerance, tolerance, False)


def test_sums_over_rows_give_a_regression_its_score_and_information(rng):
    x, coefficients = rng.normal(size=(50_000, 3)), np.array([0.5, -1, 2])
    y = 1.0 * (rng.random(len(x)) < special.expit(x @ coefficients))
    w = inputs_on(tape := Tape(len(x)), 3)
    *row, outcome = inputs_on(tape, 4, "row", on_axis=True)
    linear = sum(entry * own for entry, own in zip(row, w, strict=True))
    total = np.sum(dist.Bernoulli(special.expit(linear)).logpdf(outcome))
    results = [total, *gradient(total, w), *(own for line in hessian(total, w) for own in line)]
    assert len(tape.nodes) < 300
    theirs = sm.Logit(y, x)
    expected = theirs.loglike(coefficients), *theirs.score(coefficients)
    expected += tuple(theirs.hessian(coefficients)[np.tril_indices(3)])
    np.testing.assert_allclose(evaluated(tape, results, coefficients, [*x.T, y]), expected, 1e-9)


def test_nested_sums_and_single_entries(rng):
    def function(scale, power, v):
        return np.sum((v / np.linalg.norm(v * scale + 1)) ** power) * v[1] + np.prod(v + scale)

    v, values = rng.uniform(1, 2, 4), np.array([0.7, 1.3])
    inputs, (vector,) = inputs_on(tape := Tape(4), 2), inputs_on(tape, 1, "row", on_axis=True)
    result = function(*inputs, vector)
    for by_logarithm in (False, True):
        *slopes, along = gradient(result, [*inputs, vector], by_logarithm=by_logarithm)
        found, at = evaluated(tape, [*slopes, *along], values, [v]), np.r_[values, v]
        steps = 1e-30j * np.diag(at if by_logarithm else np.ones(6))

        def analytic(scale, power, *v):
            v = np.array(v)
            return np.sum((v / np.sqrt(np.sum((v * scale + 1) ** 2))) ** power) * v[1] + np.prod(
                v + scale
            )

        np.testing.assert_allclose(found, [analytic(*at + s).imag * 1e30 for s in steps], 1e-12)


@pytest.mark.parametrize("size", [3, 12])
def test_a_table_has_derivatives_by_its_entries(size):
    tape = Tape()
    nodes = [Node("input", (), i, Kind.REAL, False) for i in range(size + 1)]
    *entries, index = (traced(tape, tape.add(node)) for node in nodes)
    result = as_traced_array(entries)[index] ** 2
    found = evaluated(tape, gradient(result, entries), [*range(5, 5 + size), 2])
    assert found.tolist() == (14 * np.eye(size)[2]).tolist()
