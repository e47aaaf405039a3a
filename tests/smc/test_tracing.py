"""A traced function gives what it gives on plain numbers, or says why it cannot be traced."""

import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from scipy import special

from gpustats import smc
from gpustats._compiler.operations import COMPOSITES, OPERATIONS
from gpustats._compiler.values import _AS_THEY_ARE
from tests.accuracy import assert_close

MATRIX = np.array([[1.5, 0, -2], [0.25, 1, 3]])
UFUNCS = [
    ufunc
    for name in (*OPERATIONS, *COMPOSITES)
    if isinstance(ufunc := getattr(np, name, getattr(special, name, None)), np.ufunc)
]


def every_ufunc(x, y):
    return [ufunc(*(x, y, 0.25)[: ufunc.nin]) for ufunc in UFUNCS]


def idioms(x, y):
    vector, plain = np.stack([x, y, 2.0]), np.array([x, y, x * y])
    total = x
    for k in range(3):
        total += k * y
    grown = vector * 2
    grown += y
    grown[2] = x
    return [
        *(total, -x, +x, abs(x), x // y, x % y, *divmod(x, 0.75), x**2, x**3, abs(x) ** 0.5, 2**x),
        *(x / 4, 0 * x + 1 * y, 1 - np.exp(x), np.exp(x) - 1, 1 / np.exp(x), np.log(np.exp(x))),
        *(np.log(1 + x), np.log(1 - y), np.log(x + 1), np.round(x), np.round(y, 1)),
        *((x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > y), (x > 0) * y),
        *(np.where(x > y, x, 3), np.where(x > 0, y > 0, y < 1) & (x < 1), np.clip(x, -1, y)),
        *(
            f(*pair)
            for f in (np.maximum, np.minimum, np.fmax)
            for pair in ((np.log(x), y), (x, np.log(y)))
        ),
        *(np.select([x > 1, x > 0], [y, 5], -1), np.choose(np.where(x > 0, 2, 0), [y, 7, 9])),
        *(
            *MATRIX @ vector,
            *MATRIX @ plain,
            *plain @ MATRIX.T,
            *MATRIX @ (x, y, 1),
            *np.sin(plain),
        ),
        *(
            np.dot(vector, vector),
            np.linalg.norm(vector),
            vector.sum(),
            np.prod(vector),
            sum(plain),
        ),
        *(np.mean(vector), np.max(vector), vector.min(), np.any(vector < 0), np.all(vector > 0)),
        *(*np.cumsum(vector), *np.maximum(vector, 0), *np.where(vector > 0, vector, y), *grown),
        *(*np.outer(vector, vector[:2]).sum(axis=0), *np.concatenate([vector[::-1], [1]])),
    ]


@pytest.mark.filterwarnings("ignore:The simulation is not finite", "ignore:.* encountered in")
@pytest.mark.parametrize("function", [every_ufunc, idioms])
def test_what_is_traced_is_what_numpy_computes(device, dtype, function):
    """Once with inputs that differ by particle, and once with inputs that all share."""

    def transition(state, rng, p, t):
        return (*state[:2], *function(*state[:2]), *function(p.x, p.y))

    size = len(function(*np.float64([0.5, 0.5])))
    x, y = np.meshgrid([-2.5, -0.75, 0, 0.375, 1, 1.625], [-1.5, 0.25, 1, 3.5])
    model = smc.Model(
        lambda rng, p: (
            *(np.where(rng.random() < 2, v, rng.random()) for v in (p.x, p.y)),
            *[0] * 2 * size,
        ),
        transition,
        lambda state, p, t: smc.Normal(),
        {"x": x.ravel(), "y": y.ravel()},
    )
    found = smc.simulate(model, 1, dtype=dtype, device=device).states[:, 0, 2:]
    expected = np.array([function(*pair) * 2 for pair in zip(x.flat, y.flat, strict=True)], float)
    np.testing.assert_allclose(
        found, expected, **dict.fromkeys(("rtol", "atol"), 50 * np.finfo(dtype).eps)
    )


ARRAY_FUNCTIONS = {
    **dict.fromkeys(["append", "dot", "inner", "outer"], lambda f, m: f(m, m)),
    **dict.fromkeys(
        ["column_stack", "concatenate", "hstack", "stack", "vstack"], lambda f, m: f([m, -m])
    ),
    **dict.fromkeys(["expand_dims", "repeat", "roll", "take", "tile"], lambda f, m: f(m, 2)),
    "broadcast_to": lambda f, m: f(m, (2, 2, 2)),
    "clip": lambda f, m: f(m, -1, 1),
    "einsum": lambda f, m: f("ij,kj", m, m),
    "moveaxis": lambda f, m: f(m, 0, 1),
    "reshape": lambda f, m: f(m, (4, 1)),
}


def test_each_array_function_that_is_let_through():
    def everything(a, b):
        matrix, results = np.stack([a, b, a * b, 0 * a]).reshape(2, 2), []
        for function in _AS_THEY_ARE:
            name = function.__name__
            results += [*np.ravel(ARRAY_FUNCTIONS.get(name, lambda f, m: f(m))(function, matrix))]
        return [
            *results,
            *matrix.astype(int).flat,
            *matrix.astype(bool).flat,
            (a < 0).astype(float),
        ]

    model = smc.Model(
        lambda rng, p: everything(p.a, p.b),
        lambda x, *_: x,
        lambda *_: smc.Normal(),
        {"a": -1.5, "b": 2.25},
    )
    found = smc.initial_particles(model, 1, device="cpu")[0]
    assert_close(found, everything(*np.float64([-1.5, 2.25])))


def drawing(rng):
    return (
        *(rng.random(), rng.uniform(1, 3), rng.standard_normal(), *rng.normal([0, 5], 2)),
        *(*rng.multivariate_normal([1, 2], [[2, 1], [1, 3]]), rng.lognormal(0, 0.25)),
        *(rng.standard_t(9), rng.exponential(3), rng.gamma(2, 3), rng.beta(2, 3)),
        *(rng.vonmises(3, 2), rng.binomial(9, 0.3), *rng.poisson(4, size=2)),
        *(rng.integers(3), rng.integers(2, 6), rng.choice([-1, 4]), rng.choice(2, p=[0.2, 0.8])),
        *(rng.negative_binomial(3, 0.4), *rng.multinomial(10, [0.2, 0, 0.5, 0.3, 0])),
    )


def test_the_rng_follows_numpys_conventions(rng):
    model = smc.Model(lambda rng, p: drawing(rng), lambda x, *_: x, lambda *_: smc.Normal())
    found = smc.initial_particles(model, 10_000, rng=0, device="cpu")
    expected = np.array([drawing(rng) for _ in range(10_000)])
    scale = expected.std(axis=0) + 1e-9
    assert (abs(found.mean(axis=0) - expected.mean(axis=0)) < 0.06 * scale).all()
    assert (abs(np.cov(found.T) - np.cov(expected.T)) < 0.12 * np.outer(scale, scale)).all()


def model_with(transition=lambda x, rng, p, t: x, initial=lambda rng, p: rng.normal(), **options):
    options.setdefault("observe", lambda x, p, t: smc.Normal())
    return smc.Model(initial, transition, parameters={"a": 1}, **options)


def branches(x, rng, p, t):
    if x > 0:
        return x
    return -x


def fills_an_array(x, rng, p, t):
    vector = np.zeros(1)
    vector[0] = x
    return vector


def adds_in_place(x, rng, p, t):
    vector = np.zeros(1)
    vector += x
    return vector


@pytest.mark.parametrize(
    ("transition", "line", "advice"),
    [
        (branches, "if x > 0:", "np.where"),
        (lambda x, rng, p, t: max(x, 0), "max(x, 0)", "np.maximum"),
        (lambda x, rng, p, t: x if t == 0 else p.a, "t == 0", "np.where"),
        (lambda x, rng, p, t: math.exp(x), "math.exp(x)", "np.exp"),
        (lambda x, rng, p, t: int(x), "int(x)", "np.floor"),
        (lambda x, rng, p, t: np.random.default_rng().normal(x), "normal(x)", "the rng that is"),
        (lambda x, rng, p, t: MATRIX[0][t], "[t]", "covariate"),
        (lambda x, rng, p, t: sum(range(p.a)), "range(p.a)", "length of a loop"),
        (lambda x, rng, p, t: special.jv(1, x), "special.jv", "ufunc jv is not supported"),
        (lambda x, rng, p, t: np.interp(x, [0, 1], [1, 2]), "np.interp", "interp is not"),
        (lambda x, rng, p, t: np.linalg.det(np.array([[x]])), "det(", "not supported"),
        (lambda x, rng, p, t: np.maximum(np.array([x]), 0), "np.maximum(", "np.stack"),
        (lambda x, rng, p, t: x > 0 & x, "0 & x", "each in brackets"),
        (lambda x, rng, p, t: rng.zipf(2), "rng.zipf", "It has beta, binomial"),
        (lambda x, rng, p, t: smc.Normal(x).sample(), "sample()", "rng.draw"),
        (lambda x, rng, p, t: np.nan_to_num(x), "np.nan_to_num", "nan_to_num is not supported"),
        (lambda x, rng, p, t: (v := np.stack([x]))[v > 0], "[v > 0]", "mask with np.where"),
        (lambda x, rng, p, t: p.a[0], "p.a[0]", "one number"),
        (fills_an_array, "vector[0] = x", "np.stack"),
        (adds_in_place, "vector += x", "x = x + y"),
    ],
)
def test_what_cannot_be_traced_is_shown_with_advice(transition, line, advice):
    with pytest.raises(TypeError, match=r'Cannot trace ".*test_tracing.py", line \d+') as caught:
        model_with(transition)
    _, shown, complaint = str(caught.value).split("\n")
    assert line in shown and advice in complaint


class Pair(NamedTuple):
    a: float
    b: float


class Swapped(NamedTuple):
    b: float
    a: float


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"transition": lambda x, rng, p, t: (x, x)}, ValueError, "2 numbers, but initial gave 1"),
        ({"transition": lambda x, rng, p, t: None}, TypeError, "transition returned None"),
        ({"transition": lambda x, rng, p, t: p.b}, AttributeError, "p has no 'b', only a"),
        ({"transition": lambda *_: np.random.default_rng().normal()}, ValueError, "called again"),
        ({"transition": lambda x, rng, p, t: rng.normal(x, -1)}, ValueError, "scale is -1"),
        ({"transition": 3}, TypeError, "transition is 3; pass a function"),
        ({"initial": lambda rng, p: ()}, ValueError, "initial returned 0 numbers"),
        ({"initial": lambda rng, p: (0, "a")}, TypeError, "a tuple of those"),
        (
            {"initial": lambda rng, p: p.rain, "covariates": ["rain"]},
            AttributeError,
            "no covariates",
        ),
        (
            {"initial": lambda *_: Pair(0, 1), "transition": lambda *_: Swapped(0, 1)},
            ValueError,
            "fields",
        ),
        ({"observe": lambda x, p, t: x}, TypeError, "return a distribution"),
        ({"covariates": ["a"]}, ValueError, "'a' cannot name"),
        ({"proposal": lambda *_: smc.Normal()}, ValueError, "needs transition_logpdf"),
    ],
)
def test_mistakes_in_a_model(change, error, message):
    with pytest.raises(error, match=message):
        model_with(**change)


def test_the_source_names_what_the_user_named():
    source = smc.sir(763).source
    assert (
        "// susceptible" in source and "// beta" in source and source.count("draw_binomial") == 16
    )
    assert source == smc.sir([10, 20], beta=3).source


def test_new_parameters_compile_nothing(cupy, monkeypatch):
    smc.filter([2], smc.sir(50), n_particles=64, device="cuda")
    monkeypatch.setattr(cupy, "RawModule", None)
    for model in smc.sir(50).replace(beta=[1, 3]), smc.sir(80, gamma=1):
        assert np.isfinite(
            smc.filter([2], model, n_particles=64, device="cuda").log_likelihood
        ).all()


def test_a_model_is_replaced_indexed_and_pickled():
    model = smc.sir(763).replace(beta=[[1], [2]], gamma=[0.1, 0.2, 0.3])
    copy = pickle.loads(pickle.dumps(model))[1, 2]
    assert (
        repr(copy) == "smc.Model(beta=2, gamma=0.3, size=20, population=763, initially_infected=1)"
    )
    assert_close(*(smc.simulate(m, 5, rng=0, device="cpu").states for m in (copy, model[1][2])))
    with pytest.raises(
        ValueError, match="replace names 'delta', but the model's parameters are beta"
    ):
        model.replace(delta=1)
    with pytest.raises(ValueError, match=r"beta\[1\] is nan"):
        model.replace(beta=[1, np.nan])
