"""The usual covariance functions. Each is written as one of the user's would be."""

import numbers
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from gpustats._compiler.values import apply
from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike
from gpustats.gp._correlation import Correlation
from gpustats.gp._oscillation import waves
from gpustats.gp.model import Columns, Covariance

HALF_TURN = 180.0  # degrees


class RBF(Covariance):
    """``variance * exp(-r**2 / 2)``, where r is the distance in length scales.

    Examples
    --------
    >>> RBF(lengthscale=[[0.5], [2.0]], variance=3.0).batch_shape
    (2,)
    """

    lengthscale: ArrayLike = 1.0
    variance: ArrayLike = 1.0
    _: KW_ONLY
    columns: Columns = None

    def correlation(self, a: Any, b: Any) -> Any:
        return np.exp(-0.5 * np.sum(((a - b) / self.lengthscale) ** 2))


class Matern(Covariance):
    """``variance * exp(-s)`` times 1, ``1 + s`` or ``1 + s + s**2 / 3``, for `nu` of 0.5, 1.5 or
    2.5, where s is ``sqrt(2 * nu)`` times the distance in length scales.

    Its functions can be differentiated 0, 1 or 2 times.
    """

    _SETTINGS = ("nu",)
    lengthscale: ArrayLike = 1.0
    variance: ArrayLike = 1.0
    _: KW_ONLY
    nu: float = 1.5
    columns: Columns = None

    def __post_init__(self) -> None:
        if not isinstance(self.nu, numbers.Real) or self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(
                f"nu is {self.nu!r}; it must be 0.5, 1.5 or 2.5. For infinity, use RBF."
            )
        vars(self)["nu"] = float(self.nu)
        super().__post_init__()

    def correlation(self, a: Any, b: Any) -> Any:
        s = np.sqrt(2 * self.nu) * self.distance(a, b)
        return {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s * s * (1 / 3)}[self.nu] * np.exp(-s)


def upright(angle: np.ndarray) -> np.ndarray:
    """The same axis, as an angle above 0 and up to a half turn."""
    return np.where((angle > 0) & (angle <= HALF_TURN), angle, HALF_TURN - -angle % HALF_TURN)


class RotatedMatern(Matern):
    """A `Matern` over two columns whose two length scales are along and across a turned axis.

    `angle` is in degrees from the first column towards the second, and is kept between 0 and 180.

    Examples
    --------
    >>> ridges = RotatedMatern([10.0, 1.0], angle=45)
    >>> ridges([[0, 0]], [[2, 2], [2, -2]]).round(2)
    array([[0.91, 0.04]])
    """

    _LABEL = "rotated_matern"
    lengthscale: ArrayLike = (1.0, 1.0)
    _: KW_ONLY
    angle: ArrayLike = HALF_TURN

    def __post_init__(self) -> None:
        vars(self)["angle"] = upright(checks.finite_parameter(self.angle, "angle"))
        super().__post_init__()

    def _traced(self, n_dims: int) -> Correlation:
        if len(self.columns or range(n_dims)) != 2 or np.shape(self.lengthscale)[-1] != 2:  # type: ignore[arg-type]
            raise ValueError("A RotatedMatern sees two columns, and has two length scales.")
        return super()._traced(n_dims)

    def distance(self, a: Any, b: Any) -> Any:
        own: Any = vars(self)
        step, angle, scales = a - b, np.radians(own["angle"]), 1 / own["lengthscale"]
        along = (step[0] * np.cos(angle) + step[1] * np.sin(angle)) * scales[0]
        across = (step[1] * np.cos(angle) - step[0] * np.sin(angle)) * scales[1]
        return np.sqrt(apply("capped", along**2 + across**2))


class Oscillator(Covariance):
    """A damped harmonic oscillator that noise drives, as celerite's ``SHOTerm(sigma=variance**0.5,
    rho=period, Q=quality)``.

    It rings for about `quality` cycles. Below a quality of 0.5 it is overdamped, and at 0.5 it is a
    Matern 3/2. `period` is that without damping. Several columns multiply.

    Examples
    --------
    >>> Oscillator(period=2.0, quality=50.0)([0.0], [1.0, 2.0]).round(2)
    array([[-0.97,  0.94]])
    """

    period: ArrayLike = 1.0
    variance: ArrayLike = 1.0
    _: KW_ONLY
    quality: ArrayLike = 1.0
    columns: Columns = None

    def correlation(self, a: Any, b: Any) -> Any:
        damping = np.divide(0.5, self.quality)
        cosine, sine = waves(2 * np.pi * abs(a - b) / self.period, damping)
        return np.prod(cosine + damping * sine)


class RationalQuadratic(Covariance):
    """``variance * (1 + r**2 / (2 * alpha))**-alpha``, where r is the distance in length scales."""

    lengthscale: ArrayLike = 1.0
    variance: ArrayLike = 1.0
    _: KW_ONLY
    alpha: ArrayLike = 1.0
    columns: Columns = None

    def correlation(self, a: Any, b: Any) -> Any:
        return np.exp(-self.alpha * np.log1p(self.distance(a, b) ** 2 * (0.5 / self.alpha)))


class Periodic(Covariance):
    """``variance * exp(-2 * sum((sin(pi * (a - b) / period) / lengthscale)**2))``.

    The sum is over the columns, which keeps it positive definite in any dimension. The length scale
    has no unit: at 1 the functions are close to sine waves, and below it they grow more detailed.
    """

    lengthscale: ArrayLike = 1.0
    variance: ArrayLike = 1.0
    _: KW_ONLY
    period: ArrayLike = 1.0
    columns: Columns = None

    def correlation(self, a: Any, b: Any) -> Any:
        sines = np.sin(np.pi * (a - b) / self.period)
        return np.exp(-2 * np.sum((sines / self.lengthscale) ** 2))


class Linear(Covariance):
    """``variance * sum(a * b / lengthscale**2)``: lines through zero. Add a `Constant` to free
    their intercept."""

    lengthscale: ArrayLike = 1.0
    variance: ArrayLike = 1.0
    _: KW_ONLY
    columns: Columns = None

    def correlation(self, a: Any, b: Any) -> Any:
        return (a / self.lengthscale) @ (b / self.lengthscale)


class White(Covariance):
    """`variance` for a point with itself, and 0 for any other, even at the same place.

    Unlike `noise` it is part of the function, so predicted variances include it.
    """

    _IMPLIED: ClassVar[dict[str, Any]] = {}
    variance: ArrayLike = 1.0

    def correlation(self, a: Any, b: Any) -> Any:
        return vars(self)["_same"]
