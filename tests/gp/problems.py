"""Data, covariances, and an oracle made of scikit-learn's kernels and SciPy."""

import numpy as np
import scipy.linalg
import statsmodels.api as sm
from scipy import stats
from sklearn.gaussian_process import kernels

from gpustats import gp


class Wendland(gp.Covariance):
    """Zero beyond one length scale."""

    lengthscale: float = 1.0

    def correlation(self, a, b):
        r = np.linalg.norm((a - b) / self.lengthscale)
        return np.maximum(1 - r, 0) ** 4 * (4 * r + 1)


class Damped(gp.Covariance):
    """A product over the columns, with a hyperparameter that has no unit."""

    period: float = 1.0
    quality: float = 1.0

    def correlation(self, a, b):
        turns = (a - b) / self.period
        return np.prod(np.cos(2 * np.pi * turns) * np.exp(-(turns**2) / self.quality))


class Warped(gp.Covariance):
    """It is not stationary, and treats its two columns differently."""

    lengthscale: float = 1.0

    def correlation(self, a, b):
        height = np.arcsinh(a[0]) * np.arcsinh(b[0])
        return (1 + height) * np.exp(-0.5 * ((a[-1] - b[-1]) / self.lengthscale) ** 2)


PARTS = {
    "rbf": gp.RBF([1.5, 2, 3], 0.7),
    "matern1": gp.Matern(2.5, 1.3, nu=0.5),
    "matern3": gp.Matern([2, 1.5], 0.8, columns=[2, 0]),
    "matern5": gp.Matern(3, 2, nu=2.5),
    "rational": gp.RationalQuadratic([2, 3, 4], 1.5, alpha=0.7),
    "periodic": gp.Periodic(2, 0.9, period=[3, 5, 7]),
    "seasonal": gp.Periodic([1.5, 3], 0.6, period=2.2, columns=[0, 1]),
    "linear": gp.Linear([3, 4, 5], 0.5),
    "trend": gp.Linear(6, 0.4, columns=1),
    "wendland": Wendland([9, 12, 7], variance=1.2),
    "damped": Damped([7, 9], 0.8, columns=[1, 2]),
    "warped": Warped(2.5, variance=0.4, columns=[2, 0]),
    "oscillator": gp.Oscillator([5, 8], 0.9, quality=2.5, columns=[0, 2]),
    "rotated": gp.RotatedMatern([4, 1.5], 1.1, angle=35, columns=[2, 1]),
    "constant": gp.Constant(0.3),
    "white": gp.White(0.2),
}
_ = PARTS
EXPRESSIONS = {
    "first": _["rbf"] + _["matern1"] * _["periodic"] + _["white"] * _["trend"],
    "second": (_["matern3"] + _["constant"]) * (_["rational"] + _["linear"])
    + _["seasonal"] * _["matern5"],
    "users": _["wendland"] + _["damped"] * _["warped"] + _["oscillator"] + _["rotated"],
}


def random_data(rng, batch, n_points, n_new, n_dims, dtype=np.float64, offset=3000):
    x, x_new = (2 * rng.standard_normal((*batch, n, n_dims)) for n in (n_points, n_new))
    y = np.sin(x).sum(axis=-1) + 0.3 * rng.standard_normal(x.shape[:-1])
    return (x + offset).astype(dtype), y.astype(dtype), (x_new + offset).astype(dtype)


def co2():
    """Monthly means less their mean, and Rasmussen and Williams's model of them with its noise."""
    months = sm.datasets.co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    covariance = (
        gp.RBF(67, 66**2)
        + gp.RBF(90, 2.4**2) * gp.Periodic(1.3, period=1)
        + gp.RationalQuadratic(1.2, 0.66**2, alpha=0.78)
        + gp.RBF(0.134, 0.18**2)
    )
    x = (months.index.year + months.index.month / 12).to_numpy()
    return x, (months - months.mean()).to_numpy(), covariance, 0.19**2


def matrix(covariance, a, b=None):
    """Without b, of a with itself."""
    if isinstance(covariance, gp.Sum | gp.Product):
        combine = np.add if isinstance(covariance, gp.Sum) else np.multiply
        return combine(matrix(covariance.left, a, b), matrix(covariance.right, a, b))
    if isinstance(covariance, gp.Constant | gp.White):
        kind = kernels.WhiteKernel if isinstance(covariance, gp.White) else kernels.ConstantKernel
        return kind(float(covariance.variance))(a, b)
    a, b = (p[:, covariance.columns or slice(None)] for p in (a, a if b is None else b))
    if isinstance(covariance, Wendland | Damped | Warped):  # The method itself, on plain numbers.
        found = [[np.squeeze(covariance.correlation(one, other)) for other in b] for one in a]
        return covariance.variance * np.array(found)
    if isinstance(covariance, gp.Periodic):
        each = np.broadcast(covariance.lengthscale, covariance.period, range(a.shape[1]))
        factors = [kernels.ExpSineSquared(*own)(a[:, [d]], b[:, [d]]) for *own, d in each]
        return covariance.variance * np.prod(factors, axis=0)
    if isinstance(covariance, gp.Oscillator):  # The free motion, by a matrix exponential.
        times = 2 * np.pi * abs(a[:, None] - b) / covariance.period
        drift = np.array([[0, 1], [-1, -1 / float(covariance.quality)]])
        motions = scipy.linalg.expm(times[..., None, None] * drift)
        return covariance.variance * motions[..., 0, 0].prod(axis=-1)
    if isinstance(covariance, gp.RotatedMatern):
        turns = np.exp(-1j * np.radians(covariance.angle))
        a, b = (((p @ [1, 1j]) * turns)[:, None].view(float) for p in (a, b))
    scale = covariance.lengthscale
    if isinstance(covariance, gp.Linear):
        return covariance.variance * kernels.DotProduct(0)(a / scale, b / scale)
    kernel = kernels.Matern(nu=getattr(covariance, "nu", np.inf))
    if isinstance(covariance, gp.RationalQuadratic):
        kernel = kernels.RationalQuadratic(alpha=float(covariance.alpha))
    steps = ((a[:, None] - b) / scale).reshape(-1, a.shape[1])
    return covariance.variance * kernel(steps, np.zeros((1, a.shape[1]))).reshape(len(a), len(b))


def _rows(x):
    x = np.asarray(x, float)
    return x[:, None] if x.ndim == 1 else x


class Oracle:
    """One GP with one output."""

    def __init__(self, x, y, covariance, noise=0.01, point_noise=0.0, mean=0.0):
        seen = ~np.isnan(y)
        self._x, self._y = _rows(x)[seen], np.asarray(y, float)[seen] - mean
        self._covariance, self._mean = covariance, mean
        noise = np.broadcast_to(noise + point_noise, seen.shape)[seen]
        self._factor = scipy.linalg.cholesky(matrix(covariance, self._x) + np.diag(noise), True)
        self.total = 0.0
        if seen.any():
            normal = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(self._factor))
            self.total = normal.logpdf(self._y)

    def joint(self, x_new):
        cross = matrix(self._covariance, self._x, _rows(x_new))
        solved = scipy.linalg.cho_solve((self._factor, True), cross)
        prior = matrix(self._covariance, _rows(x_new))
        return self._mean + self._y @ solved, prior - cross.T @ solved

    def predict(self, x_new):
        mean, covariance = self.joint(x_new)
        return np.array([mean, covariance.diagonal()])


def slope(function, step=1e-3):
    """At zero, by a central difference of the fourth order."""
    near, far = (function(n * step) - function(-n * step) for n in (1, 2))
    return (8 * near - far) / (12 * step)


def assert_near(found, expected, tolerance=1e-9):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    assert abs(found - expected).max() <= tolerance * max(abs(expected).max(), 1)


def flat(found):
    """A value and its gradient, as a row for each member."""
    return np.column_stack(
        [
            np.reshape(own, (np.size(found.value), -1))
            for own in (found.value, *found.gradient.values())
        ]
    )
