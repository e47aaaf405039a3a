"""The matrices that a model's function returns."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from gpustats._runtime.arrays import ArrayLike


@dataclass(frozen=True, eq=False)
class System:
    """``x[t] = A x[t - 1] + c + N(0, Q)``, observed as ``y[t] = C x[t] + d + N(0, R)``.

    It is what the function of a `Model` returns, for one series. Entries are numbers, or are worked
    out from parameters and covariates. The initial state precedes the first observation by one
    transition. A number stands for a 1 x 1 matrix, and a covariance may be given as its diagonal.

    Parameters
    ----------
    transition_matrix, process_covariance : (D, D) arrays
    observation_matrix : (E, D) array, or (D,) for one channel
    observation_covariance : (E, E) array
        It may be singular, or 0.
    state_intercept : (D,) array
    observation_intercept : (E,) array
    initial_mean : (D,) array, optional
    initial_covariance : (D, D) array, optional
        Without it, the states that are not diffuse start from their stationary distribution.
    diffuse : bool, or the indices of some states
        Nothing is known of these at the start. The observations that it takes to pin them down add
        nothing to the likelihood.
    state_names : list of str, optional

    Examples
    --------
    >>> System(1, 1469.1, 1, 15099, diffuse=True).diffuse
    True
    """

    transition_matrix: ArrayLike
    process_covariance: ArrayLike
    observation_matrix: ArrayLike
    observation_covariance: ArrayLike
    _: KW_ONLY
    state_intercept: ArrayLike = 0.0
    observation_intercept: ArrayLike = 0.0
    initial_mean: ArrayLike | None = None
    initial_covariance: ArrayLike | None = None
    diffuse: bool | Sequence[int] = False
    state_names: Sequence[str] | None = None


class OneShock(NamedTuple):
    """A process covariance that is this vector times its transpose, and does not vary in time. It
    is for our own models, whose stationary states must come last."""

    vector: ArrayLike
