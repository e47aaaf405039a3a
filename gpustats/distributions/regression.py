"""A distribution whose location depends on predictors, and the parameters of a family by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import special

from gpustats._runtime import checks, display
from gpustats._runtime.arrays import ArrayLike, as_array, as_parameter, to_host
from gpustats.distributions._ranges import Range
from gpustats.distributions.base import WRAPPED, Distribution, Family, ranges_of
from gpustats.distributions.discrete import Categorical

Kinds = tuple[type[Distribution], ...]  # as in a Family

LINKS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda x: x,
    "log": np.log,
    "logit": special.logit,
}
INVERSE_LINKS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda x: x,
    "log": np.exp,
    "logit": special.expit,
}


class Regression:
    """A distribution whose location is linear in some predictors, through its usual link.

    It is a mixture's component or an HMM's emission, with the classes along its last batch axis.

    Parameters
    ----------
    family : class, or what its `given` returns
    coefficients : (..., 1 + P) array
        The intercept, and a slope for each predictor. They give a location as it is, a positive
        mean or scale by its logarithm, and a probability by its logit. For the multivariate normal
        and t they are (..., 1 + P, D), and for `Categorical` the logits (..., 1 + P, V).
    **others
        The other parameters. As is usual in regression, `Gamma` has its mean and `shape`, and
        `Beta` and `BetaBinomial` their mean and a `precision` of ``a + b``.

    Examples
    --------
    >>> from gpustats.distributions import Normal
    >>> Regression(Normal, [1, 2], scale=0.5).at([3])
    Normal(loc=7.0, scale=0.5)
    """

    def __init__(
        self, family: type[Distribution] | Family, coefficients: ArrayLike, **others: ArrayLike
    ) -> None:
        self.family = Family.of(family, "family")
        kinds, self._is_checked = self.family.kinds, True
        axes = ("1 + P", "D") if has_wide_link(kinds) else ("1 + P",)
        self.coefficients = checks.finite_parameter(coefficients, "coefficients", *axes)
        wanted = [name for name in parameters_of(kinds, True) if name != linked_name(kinds, True)]
        given = defaults_of(kinds) | self.family.held | others
        if unknown := (self.family.held | others).keys() - {*wanted} or {*wanted} - given.keys():
            raise TypeError(
                f"Beside its coefficients, a regression of {kinds[-1].__name__} has the parameters "
                f"{wanted}; {min(unknown)!r} is {'missing' if min(unknown) in wanted else 'none'}."
            )
        self.others = {name: as_parameter(given[name], name) for name in wanted}
        vars(self).update(self.others)
        self.batch_shape = self._with(0 * self._intercepts()).batch_shape

    @classmethod
    def _unchecked(cls, family: Family, coefficients: np.ndarray, **others: Any) -> "Regression":
        found = object.__new__(cls)
        vars(found).update(others, family=family, coefficients=coefficients, others=others)
        found._is_checked = False
        found.batch_shape = found._with(found._intercepts()).batch_shape
        return found

    @property
    def n_predictors(self) -> int:
        return self.coefficients.shape[-1 - has_wide_link(self.family.kinds)] - 1

    def at(self, predictors: ArrayLike) -> Distribution:
        """The distribution at some (..., P) predictors, which broadcast with the batch."""
        z = to_host(as_array(predictors, "predictors"))
        checks.require_trailing(z, "predictors", (self.n_predictors,), "to match the coefficients")
        if has_wide_link(self.family.kinds):
            rise = (z[..., None] * self.coefficients[..., 1:, :]).sum(axis=-2)
        else:
            rise = (z * self.coefficients[..., 1:]).sum(axis=-1)
        return self._with(self._intercepts() + rise)

    def _intercepts(self) -> np.ndarray:
        return self.coefficients.take(0, axis=-1 - has_wide_link(self.family.kinds))

    def _with(self, linear: np.ndarray) -> Distribution:
        kinds = self.family.kinds
        values = self.others | {linked_name(kinds, True): from_link_scale(kinds, True, linear)}
        with np.errstate(all="ignore"):
            return build(kinds, True, values, self._is_checked)

    def __repr__(self) -> str:
        shown = {"family": Family(self.family.kinds, {}), "coefficients": self.coefficients}
        return display.record(type(self), shown | self.others)


def _maker(kind: Any, regressed: bool) -> Any:
    """A class may have other parameters in a regression, and a method that converts them."""
    return getattr(kind, "_by_mean", kind) if regressed else kind


def parameters_of(kinds: Kinds, regressed: bool) -> dict[str, Range]:
    """All of a family's, the innermost class's first. One that is never fitted has no link."""
    found: dict[str, Range] = {}
    for kind in kinds[::-1]:
        for name, own in ranges_of(_maker(kind, regressed)).items():
            if name in found:
                raise TypeError(f"{kind.__name__} and the class it wraps both have a {name!r}.")
            if name != WRAPPED:
                found[name] = own._replace(link="") if name in kind._never_fitted else own
    return found


def defaults_of(kinds: Kinds) -> dict[str, Any]:
    every = (own for kind in kinds for own in inspect.signature(kind).parameters.values())
    return {own.name: own.default for own in every if own.default is not own.empty}


def linked_name(kinds: Kinds, regressed: bool) -> str:
    """The parameter on which predictors and offsets act, or "" if none is ever fitted."""
    fitted = [name for name, own in parameters_of(kinds[-1:], regressed).items() if own.link]
    return kinds[-1]._linked if kinds[-1]._linked in fitted else next(iter(fitted), "")


def has_wide_link(kinds: Kinds) -> bool:
    """Whether the linked parameter is a vector."""
    return kinds[-1] is Categorical or kinds[-1]._is_elliptical


def from_link_scale(kinds: Kinds, regressed: bool, linear: Any) -> Any:
    if kinds[-1] is Categorical:
        return special.softmax(linear, axis=-1)
    if not (name := linked_name(kinds, regressed)):
        raise TypeError(f"{kinds[-1].__name__} has no parameter on which predictors could act.")
    return INVERSE_LINKS[parameters_of(kinds, regressed)[name].link](linear)


def build(kinds: Kinds, regressed: bool, values: Mapping[str, Any], check: bool) -> Distribution:
    """The distribution that has those values of `parameters_of`."""
    values, found = dict(values), None
    for kind in kinds[::-1]:
        maker = _maker(kind, regressed)
        own = {name: (values | {WRAPPED: found})[name] for name in ranges_of(maker)}
        own = own if maker is kind else maker(**own)
        found = kind(**own) if check else kind._unchecked(**own)
    assert found is not None
    return found


def taken_apart(distribution: Distribution) -> tuple[Kinds, dict[str, Any]]:
    """The inverse of `build`."""
    values = distribution._parameters()
    if WRAPPED not in values:
        return (type(distribution),), values
    kinds, rest = taken_apart(values.pop(WRAPPED))
    return (type(distribution), *kinds), rest | values
