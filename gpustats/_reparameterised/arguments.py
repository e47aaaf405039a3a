"""The arguments that describe Gaussians and their noise, and their checks."""

import numpy as np

from gpustats._reparameterised.records import Noise
from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, as_array, to_host
from gpustats._runtime.philox import Rng, key_from

Arrays = dict[str, Array]
Seed = int | np.random.SeedSequence


def converted(**given: ArrayLike) -> Arrays:
    return {name: as_array(value, name) for name, value in given.items()}


def scale_of(log_var: ArrayLike | None, cholesky: ArrayLike | None, prefix: str = "") -> Arrays:
    if (log_var is None) == (cholesky is None):
        raise TypeError(f"Pass one of {prefix}log_var and {prefix}cholesky.")
    name, value = ("log_var", log_var) if cholesky is None else ("cholesky", cholesky)
    return {prefix + name: as_array(value, prefix + name)}


def gaussian(mean: ArrayLike, log_var: ArrayLike | None, cholesky: ArrayLike | None) -> Arrays:
    return {"mean": as_array(mean, "mean"), **scale_of(log_var, cholesky)}


def mixture(
    mean: ArrayLike, log_var: ArrayLike | None, cholesky: ArrayLike | None, logits: ArrayLike
) -> Arrays:
    return {**gaussian(mean, log_var, cholesky), "logits": as_array(logits, "logits")}


def noise_of(rng: Rng, n_samples: int | None, antithetic: bool, stratified: bool = False) -> Noise:
    if n_samples is not None:
        n_samples = checks.as_integer(n_samples, "n_samples", 1)
    if antithetic and (n_samples is None or n_samples % 2):
        raise ValueError(f"n_samples is {n_samples}; antithetic pairs need an even number.")
    return Noise(key_from(rng), n_samples, bool(antithetic), stratified)


def same_noise(
    rng: Seed, n_samples: int | None, antithetic: bool, stratified: bool = False
) -> Noise:
    if rng is None or isinstance(rng, np.random.Generator):
        raise TypeError(
            f"rng is {'None' if rng is None else 'a Generator'}, which cannot repeat the forward "
            "call's draws. Pass one seed to both calls."
        )
    return noise_of(rng, n_samples, antithetic, stratified)


def require_valid(arrays: Arrays, dtype: np.dtype) -> None:
    for name, array in arrays.items():
        if name == "logits":
            checks.require_logits(array, name)
        if name in ("logits", "totals"):
            continue
        if name == "z" and "cholesky" in arrays:
            remedy = "with full covariances, only gpustats.mixture.logpdf takes missing entries."
            checks.screen(array, np.isnan, name, remedy)
        checks.require_finite(array, name, dtype, missing=name == "z")
        if name.endswith("cholesky"):
            _require_factor(to_host(array), name, dtype)


def _require_factor(factor: np.ndarray, name: str, dtype: np.dtype) -> None:
    checks.reject(
        np.triu(factor, 1) != 0,
        factor,
        name,
        "it must be lower triangular, as np.linalg.cholesky(covariance) is.",
    )
    on_diagonal = np.eye(factor.shape[-1], dtype=bool)
    checks.reject(on_diagonal & (factor <= 0), factor, name, "the diagonal must be positive.")
    too_small = on_diagonal & (factor < np.finfo(dtype).tiny)
    checks.reject(too_small, factor, name, f"that is too small for {dtype}. Rescale the data.")
