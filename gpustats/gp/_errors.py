"""Standard errors of hyperparameters, from differences of the gradient by their logarithms."""

import functools
from collections.abc import Callable

import numpy as np

from gpustats._fitting.errors import Found, Reason, StandardErrors, by_delta_method
from gpustats._runtime.arrays import FLOAT64, to_host
from gpustats.gp import _priors, _solvers
from gpustats.gp._backend import Call
from gpustats.gp._likelihoods import likelihoods_of
from gpustats.gp._records import MEAN, SCALE, Priors
from gpustats.gp._scales import Owners
from gpustats.gp._vecchia.sets import Memo
from gpustats.gp.covariances import HALF_TURN
from gpustats.gp.posterior import Posterior

_FIRST_STEP, _STEP = 1e-5, 3e-3  # of a logarithm, to find an error's size; and of that size
_FLAT = 1e-3  # the information by a logarithm, below which the data says nothing of it
_PRESSED = 0.02  # a slope, in standard errors, that only a bound can have stopped

_Gradient = Callable[[np.ndarray], np.ndarray]  # from each owner's row of priors


def standard_errors(
    posterior: Posterior,
    shared: bool | np.ndarray,
    free: tuple[str, ...],
    values: np.ndarray,
    stop_reasons: np.ndarray,
) -> StandardErrors:
    """`values` and `stop_reasons` are those of the fit, in its shape."""
    owners = Owners.of(posterior.batch_shape, shared)
    layout = posterior.covariance._derive(_priors.layout_of, posterior._n_dims)
    has_trend, rows = posterior._settings.n_predictors > 0, posterior._rows().rows[owners.firsts]
    names = [name for name in layout.places if not (has_trend and name == "mean")]
    shown = [place for name in names for place in layout.places[name]]
    places = [place for name in names if name in free for place in layout.places[name]]
    rows[:, layout.angles] += HALF_TURN  # The logarithm of a small angle would seem flat.
    settings = posterior._settings._replace(dtype=FLOAT64, stored=FLOAT64)
    with posterior._call() as call:
        evaluate = _profiled if has_trend else _plain
        gradient = evaluate(call, posterior._changed(_settings=settings), owners, rows)
        slopes, information = _curvature(gradient, rows, places, layout.powers)
        sizes = np.where(layout.powers == 0, 1 / rows[:, SCALE, None], rows**layout.powers)

    diagonal, is_mean = abs(information.diagonal(0, 1, 2)), np.equal(places, MEAN)
    is_flat = np.where(is_mean, diagonal == 0, diagonal < _FLAT)
    is_pressed = abs(slopes) > _PRESSED * np.sqrt(np.maximum(diagonal, _FLAT))
    is_bound = is_pressed | (is_flat & np.isin(places, layout.variances))
    jacobian = np.nan_to_num(sizes[:, shown, None]) * np.equal.outer(shown, places)
    entries = [shown.index(place) for place in places]
    errors, reasons = by_delta_method(information, jacobian, entries, is_bound, is_flat)
    reasons[~np.isin(stop_reasons.ravel(), ("converged", "bounded"))] = Reason.NO_MAXIMUM
    reasons[np.isnan(values).ravel()] = Reason.FAILED
    shapes = {name: own.shape for name, own in layout.split(np.empty(rows.shape[1])).items()}
    held = {name: np.full(shapes[name], name not in free) for name in names}
    found = StandardErrors.of([Found(errors, reasons, values.ravel())], held, values.shape)
    if has_trend:
        own = np.sqrt(posterior._trend().covariance.diagonal(0, 1, 2))
        found["coefficients"] = own = own.reshape(posterior.coefficients.shape)
        found.reasons["coefficients"] = Reason.NAMES[np.isnan(own) * Reason.FAILED]
    return found


def _curvature(
    gradient: _Gradient, rows: np.ndarray, places: list[int], powers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The slopes and the information by those places. The mean counts in prior deviations."""
    units = np.where(powers[places] == 0, 1 / rows[:, SCALE, None], 1)

    def at(place: int, steps: np.ndarray | float) -> np.ndarray:
        moved = rows.copy()
        moved[:, place] *= np.exp(powers[place] * steps)
        moved[:, place] += (place == MEAN) * steps / rows[:, SCALE]
        return gradient(moved)[:, places] * units

    slopes, information = at(SCALE, 0.0), np.zeros((len(rows), len(places), len(places)))
    for j, place in enumerate(places):
        rough = abs(slopes - at(place, _FIRST_STEP))[:, j] / _FIRST_STEP
        steps = _STEP / np.sqrt(np.fmax(rough, 1))
        information[:, j] = (at(place, -steps) - at(place, steps)) / (2 * steps[:, None])
    return np.nan_to_num(slopes), np.nan_to_num(information + information.mT) / 2


def _plain(
    call: Call, posterior: Posterior, owners: Owners, rows: np.ndarray, memo: Memo | None = None
) -> _Gradient:
    likelihoods = likelihoods_of(call, posterior, owners, 1, 1, {} if memo is None else memo)
    likelihoods.follow(np.arange(len(rows)), rows)
    spans = likelihoods.spans(64 * rows.shape[1]) if len(rows) else []

    def gradient(moved: np.ndarray) -> np.ndarray:
        found = np.empty(moved.shape)
        for span in spans:
            objective = likelihoods.objective(np.arange(span.start, span.stop), 1)
            found[span] = to_host(objective.with_gradients(call.send(moved[span])))
        return found

    return gradient


def _profiled(call: Call, posterior: Posterior, owners: Owners, rows: np.ndarray) -> _Gradient:
    """The coefficients follow the hyperparameters, which allows for their being unknown."""
    trend, structure, memo = posterior._trend(), posterior._rows().structure, Memo()
    settings = posterior._settings._replace(n_predictors=0)
    solve = functools.partial(_solvers.solved, call, settings, memo=memo)
    counts = trend.residuals.member_rows()[1]
    y = np.where(trend.basis.is_collinear.repeat(counts), np.nan, trend.residuals.y)
    residuals = trend.residuals._replace(y=y)

    def gradient(moved: np.ndarray) -> np.ndarray:
        step = trend.basis.step(residuals, Priors(moved[owners.of_members], structure), solve, call)
        data = trend.basis.less(residuals, step.change)
        plain = posterior._changed(_data=data, _settings=settings)
        return _plain(call, plain, owners, rows, memo)(moved)

    return gradient
