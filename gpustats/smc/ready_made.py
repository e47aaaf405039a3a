"""Three well-known models, written as a user would write them."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike
from gpustats.distributions import NegativeBinomial, Normal, VonMises
from gpustats.smc.model import Model


class Volatility(NamedTuple):
    log_variance: Any


class Track(NamedTuple):
    x: Any
    y: Any
    velocity_x: Any
    velocity_y: Any


class Epidemic(NamedTuple):
    susceptible: Any
    infected: Any


def stochastic_volatility(
    mu: ArrayLike = 0, rho: ArrayLike = 0.95, sigma: ArrayLike = 0.2
) -> Model:
    """Returns with mean zero, whose log variance is a stationary autoregression.

    The state is ``log_variance[t] = mu + rho (log_variance[t - 1] - mu) + N(0, sigma^2)``.

    Parameters
    ----------
    mu, rho, sigma : numbers or (...) arrays
        Arrays make a batch of models.

    Examples
    --------
    >>> stochastic_volatility(rho=[0.9, 0.99]).batch_shape
    (2,)
    """
    return Model(
        _volatility_initial,
        _volatility_transition,
        _volatility_observe,
        parameters={"mu": mu, "rho": rho, "sigma": sigma},
        transition_logpdf=_volatility_logpdf,
    )


def _volatility_initial(rng: Any, p: Any) -> Volatility:
    return Volatility(rng.normal(p.mu, p.sigma / np.sqrt(1 - p.rho**2)))


def _next_volatility(state: Volatility, p: Any) -> Normal:
    return Normal(p.mu + p.rho * (state.log_variance - p.mu), p.sigma)


def _volatility_transition(state: Volatility, rng: Any, p: Any, t: Any) -> Volatility:
    return Volatility(rng.draw(_next_volatility(state, p)))


def _volatility_logpdf(new: Volatility, state: Volatility, p: Any, t: Any) -> Any:
    return _next_volatility(state, p).logpdf(new.log_variance)


def _volatility_observe(state: Volatility, p: Any, t: Any) -> Normal:
    return Normal(0, np.exp(state.log_variance / 2))


def bearings_only(
    start: ArrayLike,
    start_deviation: ArrayLike,
    *,
    acceleration: ArrayLike = 0.001,
    bearing_deviation: ArrayLike = 0.01,
    moving_observer: bool = False,
) -> Model:
    """A target in the plane that drifts from a steady course, seen only by its direction.

    The state is (x, y, velocity_x, velocity_y). A bearing is in radians, anticlockwise from the
    x axis, with von Mises noise.

    Parameters
    ----------
    start, start_deviation : (..., 4) arrays
        The mean and deviation of the initial state. They become the parameters ``start_x``,
        ``start_x_deviation`` and so on.
    acceleration : number or array
        The deviation of each step's change in velocity.
    bearing_deviation : number or array
    moving_observer : bool
        Whether the covariates ``observer_x`` and ``observer_y`` place the observer. Otherwise it
        is at the origin.

    Examples
    --------
    >>> bearings_only([1, 1, 0, 0], [0.1, 0.1, 0.01, 0.01]).state_names
    ('x', 'y', 'velocity_x', 'velocity_y')
    """
    parameters = {"acceleration": acceleration, "bearing_deviation": bearing_deviation}
    for name, value, suffix in (
        ("start", start, ""),
        ("start_deviation", start_deviation, "_deviation"),
    ):
        entries = checks.finite_parameter(value, name, "4")
        checks.require_trailing(entries, name, (4,), "to match the state")
        parameters |= {f"start_{e}{suffix}": entries[..., d] for d, e in enumerate(Track._fields)}
    covariates = ("observer_x", "observer_y") if moving_observer else ()
    return Model(
        _track_initial, _track_transition, _track_observe, parameters, covariates=covariates
    )


def _track_initial(rng: Any, p: Any) -> Track:
    return Track._make(
        rng.normal(getattr(p, f"start_{entry}"), getattr(p, f"start_{entry}_deviation"))
        for entry in Track._fields
    )


def _track_transition(state: Track, rng: Any, p: Any, t: Any) -> Track:
    position, velocity = np.stack(state[:2]), np.stack(state[2:])
    push = rng.normal(0, p.acceleration, size=2)
    return Track(*(position + velocity + push / 2), *(velocity + push))


def _track_observe(state: Track, p: Any, t: Any) -> VonMises:
    x, y = state.x - getattr(p, "observer_x", 0), state.y - getattr(p, "observer_y", 0)
    return VonMises(np.arctan2(y, x), 1 / p.bearing_deviation**2)


def sir(
    population: ArrayLike,
    *,
    beta: ArrayLike = 2,
    gamma: ArrayLike = 0.5,
    initially_infected: ArrayLike = 1,
    size: ArrayLike = 20,
    n_substeps: int = 4,
) -> Model:
    """A chain-binomial epidemic, seen through noisy counts of those who are infected.

    The state is (susceptible, infected). In a sub-step of length h, each of the susceptible falls
    ill with probability ``1 - exp(-h beta infected / population)``, and each of the infected
    recovers with probability ``1 - exp(-h gamma)``. The count is negative binomial with that `size`
    and mean ``infected + 1e-6``.

    Parameters
    ----------
    population, beta, gamma, initially_infected, size : numbers or (...) arrays
        Arrays make a batch of models.
    n_substeps : int
        Sub-steps from one count to the next: h is its inverse.

    Examples
    --------
    >>> sir(763).state_names
    ('susceptible', 'infected')
    """
    parameters = {"beta": beta, "gamma": gamma, "size": size, "population": population}
    parameters["initially_infected"] = initially_infected
    transition = _Spread(checks.as_integer(n_substeps, "n_substeps", 1))
    return Model(_epidemic_initial, transition, _epidemic_observe, parameters)


def _epidemic_initial(rng: Any, p: Any) -> Epidemic:
    infected = np.rint(p.initially_infected)
    return Epidemic(np.rint(p.population) - infected, infected)


@dataclass(frozen=True)
class _Spread:
    n_substeps: int

    def __call__(self, state: Epidemic, rng: Any, p: Any, t: Any) -> Epidemic:
        (susceptible, infected), h = state, 1 / self.n_substeps
        for _ in range(self.n_substeps):
            cases = rng.binomial(susceptible, 1 - np.exp(-h * p.beta / p.population * infected))
            recoveries = rng.binomial(infected, 1 - np.exp(-h * p.gamma))
            susceptible, infected = susceptible - cases, infected + cases - recoveries
        return Epidemic(susceptible, infected)


def _epidemic_observe(state: Epidemic, p: Any, t: Any) -> NegativeBinomial:
    return NegativeBinomial(state.infected + 1e-6, p.size)


def recipe_of(model: Model) -> dict[str, Any] | None:
    """What `from_recipe` needs to make these functions again, or None if they are not ours."""
    transition = model._structure.functions.transition
    if isinstance(transition, _Spread):
        return {"name": "sir", "n_substeps": transition.n_substeps}
    if transition is _track_transition:
        return {"name": "bearings_only", "moving_observer": bool(model.covariates)}
    return {"name": "stochastic_volatility"} if transition is _volatility_transition else None


def from_recipe(name: str, **options: Any) -> Model:
    """With any values for its parameters."""
    makers: dict[str, Any] = {
        "sir": partial(sir, 1),
        "bearings_only": partial(bearings_only, np.zeros(4), np.ones(4)),
        "stochastic_volatility": stochastic_volatility,
    }
    return makers[name](**options)
