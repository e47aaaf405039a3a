"""Each differentiable function of `normal`, with seeded arguments and gradients for its results."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from gpustats import normal
from tests.accuracy import assert_close

SAMPLERS = ["sample", "sample_mixture", "sample_stratified"]
DENSITIES = ["logpdf", "mixture_logpdf"]


def factors(rng, *shape):
    """Cholesky factors, (*shape, D), that are well conditioned at any size."""
    n_dims = shape[-1]
    below = np.tril(rng.standard_normal((*shape, n_dims)), -1) / n_dims
    return below + np.exp(rng.standard_normal((*shape, 1)) / n_dims**0.5 / 2) * np.eye(n_dims)


def gaussian(rng, shape, full, prefix=""):
    """Near enough to each other that every component has a share of every draw."""
    mean, log_var = rng.standard_normal((2, *shape)) / shape[-1] ** 0.5
    scale = {"cholesky": factors(rng, *shape)} if full else {"log_var": log_var}
    return {prefix + name: array for name, array in {"mean": mean, **scale}.items()}


@dataclass
class Problem:
    name: str
    arrays: dict
    options: dict
    upstream: list = None

    @classmethod
    def of(cls, name, rng, full, rows=(3,), n_components=3, n_dims=5, **options):
        """For a density, `n_samples` is the number of points that share each row's parameters."""
        is_mixture = name not in ("sample", "logpdf")
        arrays = gaussian(rng, (*rows, *[n_components] * is_mixture, n_dims), full)
        if is_mixture:
            arrays["logits"] = rng.standard_normal((*rows, n_components))
        if name in DENSITIES:
            draws = (n,) if (n := options.pop("n_samples", None)) else ()
            arrays["z"] = rng.standard_normal((*draws, *rows, n_dims))
        return cls(name, arrays, options | {"rng": 8} if name in SAMPLERS else {}).fed(rng)

    def fed(self, rng):
        results = self.forward(device="cpu")
        return dataclasses.replace(self, upstream=[rng.standard_normal(r.shape) for r in results])

    def given(self, **arrays):
        return dataclasses.replace(self, arrays=self.arrays | arrays)

    def converted(self, convert):
        arrays = {name: convert(array) for name, array in self.arrays.items()}
        return Problem(self.name, arrays, self.options, [convert(a) for a in self.upstream])

    def forward(self, **options):
        """The results that have a gradient."""
        results = getattr(normal, self.name)(**self.arrays, **self.options, **options)
        results = results if isinstance(results, tuple) else (results,)
        return [result for result in results if result.dtype.kind == "f"]

    def backward(self, **options):
        """Unless a `loss` is given, what a fixed choice of component leaves of the gradient."""
        if self.name == "sample_mixture":
            options.setdefault("loss", np.zeros(self.upstream[1].shape))
        function = getattr(normal, f"{self.name}_backward")
        found = function(*self.upstream, **self.arrays, **self.options, **options)
        return {name: array for name, array in vars(found).items() if array is not None}

    def loss(self):
        pairs = zip(self.upstream, self.forward(device="cpu"), strict=True)
        return sum((gradient * result).sum() for gradient, result in pairs)

    def differences(self, loss=loss):
        """Of the fourth order. The seed leaves no choice of component near a tie."""
        found = {}
        for name, array in self.arrays.items():
            found[name] = np.zeros(np.shape(array))
            for index in np.ndindex(np.shape(array)):
                if name.endswith("cholesky") and index[-1] > index[-2]:
                    continue
                for steps, weight in [(-2, 1), (-1, -8), (1, 8), (2, -1)]:
                    moved = np.array(array)
                    moved[index] += steps * 2e-4
                    found[name][index] += weight * loss(self.given(**{name: moved})) / 24e-4
        return found


def assert_all_close(found, expected, dtype=np.float64):
    assert found.keys() == expected.keys()
    for name, array in found.items():
        assert array.dtype == dtype
        assert_close(array, expected[name], dtype)


def assert_matches_the_reference(problem, dtype, device, **options):
    problem, exact = problem.converted(lambda a: a.astype(dtype)), {"device": "cpu", "dtype": float}
    results = problem.forward(device=device), problem.forward(**exact)
    assert_all_close(*(dict(enumerate(each)) for each in results), dtype)
    expected = problem.backward(**options, **exact)
    assert_all_close(problem.backward(**options, device=device), expected, dtype)
