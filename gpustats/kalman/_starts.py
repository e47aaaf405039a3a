"""Where a fit begins, and in what units it takes its first steps."""

import numpy as np

from gpustats._statespace.records import Total
from gpustats.kalman._arima import Arima
from gpustats.kalman._forms import Custom, Outline
from gpustats.kalman._ranges import ANY
from gpustats.kalman._summary import Summary
from gpustats.kalman._surface import Surface


def candidates(
    outline: Outline, free: tuple[str, ...], summary: Summary, values: np.ndarray
) -> np.ndarray:
    """(members, candidates, K) points. The last candidate is the `values` that were given."""
    given = outline.variables.split(values)
    starts = outline.form.starts(summary, given) or [{}]
    if outline.coefficients:
        least_squares = summary.coefficients.reshape(len(values), *outline.coefficients)
        starts = [start | {"coefficients": least_squares} for start in starts]
    found = values[:, None].repeat(len(starts) + 1, axis=1)
    for number, start in enumerate(starts):
        for name, own in outline.variables.split(found[:, number]).items():
            own[...] = start[name] if name in start and name in free else own
    for entry, channel in _intercepts(outline, free).items():
        found[:, :-1, entry] = summary.mean[:, channel, None]
    return outline.released(found, free)


def _intercepts(outline: Outline, free: tuple[str, ...]) -> dict[int, int]:
    """The entries of a point that are a channel's intercept as they stand, and those channels."""
    program, labels = Outline(outline.form).program(), outline.variables.labels
    nodes = [program.tape.nodes[index] for index in program.offsets]
    found = {node.detail: e for e, node in enumerate(nodes) if node.operation == "parameter"}
    names = {entry: labels[entry].partition("[")[0] for entry in found}
    return {i: e for i, e in found.items() if names[i] in free and outline.ranges[names[i]] == ANY}


def guessed_columns(outline: Outline, free: tuple[str, ...]) -> list[int]:
    """The columns of a basis for which the data gives no units: most of those of a user's model."""
    places, known = outline.variables.places, _intercepts(outline, free)
    entries = [(name, i) for name in free for i in range(places[name].start, places[name].stop)]
    return [
        column
        for column, (name, entry) in enumerate(entries)
        if isinstance(outline.form, Custom) and name != "coefficients" and entry not in known
    ]


def likeliest(surface: Surface, owners: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    """So many of each member's candidates, best first. The given values, which are often only
    defaults, take the place of another start only if they beat them all."""
    surface.look_at(owners)
    values = [surface.on_host(own, False)[:, Total.VALUE] for own in points.swapaxes(0, 1)]
    scores = np.nan_to_num(values, nan=-np.inf).T
    scores[scores[:, -1] < scores.max(axis=1), -1] = -np.inf
    order = (-scores).argsort(axis=1, kind="stable")
    return np.take_along_axis(points, order[:, :count, None], axis=1)


def basis_for(
    outline: Outline,
    free: tuple[str, ...],
    summary: Summary,
    owners: np.ndarray,
    points: np.ndarray,
) -> np.ndarray:
    """(members, rivals, K, F): about a standard error along each free number of those points."""
    places, errors = outline.variables.places, summary.errors[owners]
    root = np.sqrt(summary.n_values[owners])[:, None, None]
    scales = np.ones_like(points) / root
    for name in free:
        own = abs(points[..., places[name]])
        if outline.ranges[name].has_units:
            scales[..., places[name]] = np.where(own > 0, own / root, errors.mean(1)[:, None, None])
    basis = scales[..., None] * np.eye(points.shape[-1])
    means = _intercepts(outline, free)
    if isinstance(outline.form, Arima) and "mean" in free:
        means = {places["mean"].start: 0}
    for entry, e in means.items():
        basis[..., entry, entry] = errors[:, e, None]
    for e in range(errors.shape[1] * ("coefficients" in free)):
        first = places["coefficients"].start + e * outline.n_predictors
        block = slice(first, first + outline.n_predictors)
        own = summary.whitener[owners, e] * errors[:, e, None, None]
        basis[..., block, block] = own[:, None]
        # A mean follows the coefficients, as if the predictors were centred.
        for entry in (entry for entry, channel in means.items() if channel == e):
            basis[..., entry, block] = -summary.centres[owners, e, None] @ own
    return basis[..., [i for name in free for i in range(points.shape[-1])[places[name]]]]
