"""Standard errors from the observed information, for any likelihood that EM climbs.

The information is minus the derivative of the gradient, which an E-step gives exactly. It is taken
by central differences in the local coordinates of `coordinates`, scaled so that the information of
the complete data is the identity. The delta method then gives the parameters' errors.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gpustats._fitting.acceleration import Slopes
from gpustats._runtime import checks, display, pieces
from gpustats._runtime.arrays import Shape, to_host
from gpustats._runtime.batch import Batched
from gpustats._runtime.errors import warn
from gpustats._runtime.joining import joined

LEAST_ROWS = 0.1  # A coordinate with less information than so many rows have is on a boundary.
_STEP = 1e-3  # of a standard error of the complete data
_LEAST_SHARE = 1e-6  # of the complete information, below which the data says nothing
_ENTANGLED = 1e-3  # A parameter is lost with a direction that has this share of its variation.
_DEPENDENT = 1e-5  # an eigenvalue of an information, once its diagonal is 1
_PIECE_BYTES = 2**28


class Reason:
    """Why an error is NaN."""

    HELD, BOUNDARY, UNIDENTIFIED, NO_MAXIMUM, COLLAPSED, KINK, FAILED = range(1, 8)
    NAMES = np.array(
        [
            "",
            "held",
            "on a boundary",
            "not identified",
            "not at a maximum",
            "collapsed",
            "no curvature",
            "failed",
        ]
    )


class Found(NamedTuple):
    """For a flat batch, with all the parameters' entries in a row."""

    errors: np.ndarray
    reasons: np.ndarray
    log_likelihood: np.ndarray


class StandardErrors(dict[str, np.ndarray]):
    """A dict of NumPy arrays by parameter, each shaped like its estimate.

    Attributes
    ----------
    reasons : dict of arrays of str
        Why an error is NaN, and "" where it is not. A parameter may be "held", "on a boundary" or
        "not identified" by the data. A whole member may be "not at a maximum", or have "collapsed"
        or "failed", or have "no curvature", as a Laplace's density has none in its centre.
    log_likelihood : array
        Of each member, on the data that the errors are from.
    """

    def __init__(
        self,
        errors: Mapping[str, np.ndarray],
        reasons: Mapping[str, np.ndarray],
        log_likelihood: np.ndarray,
    ) -> None:
        super().__init__(errors)
        self.reasons, self.log_likelihood = dict(reasons), log_likelihood

    @classmethod
    def of(cls, parts: Sequence[Found], held: Mapping[str, np.ndarray], batch_shape: Shape) -> Self:
        """`held` marks each parameter's entries, in their order."""
        marks = np.concatenate([own.ravel() for own in held.values()])
        nothing = Found(np.zeros((0, len(marks))), np.zeros((0, len(marks)), int), np.zeros(0))
        errors, reasons, totals = pieces.concatenate([*parts] or [nothing])
        reasons = np.where(marks & (reasons != Reason.FAILED), Reason.HELD, reasons)
        edges = np.cumsum([own.size for own in held.values()])[:-1]

        def by_name(rows: np.ndarray) -> dict[str, np.ndarray]:
            each = zip(held.items(), np.split(rows, edges, axis=1), strict=True)
            return {name: own.reshape(batch_shape + like.shape) for (name, like), own in each}

        _report(reasons.reshape(*batch_shape, len(marks)))
        return cls(
            by_name(np.where(reasons, np.nan, errors)),
            by_name(Reason.NAMES[reasons]),
            totals.reshape(batch_shape),
        )

    def mapped(self, change: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]) -> Self:
        return type(self)(change(dict(self)), change(self.reasons), self.log_likelihood)

    def _members(self, index: Any) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        n_axes = self.log_likelihood.ndim
        found = self.mapped(
            lambda own: {
                name: a[(*index, *[slice(None)] * (a.ndim - n_axes))] for name, a in own.items()
            }
        )
        found.log_likelihood = np.asarray(self.log_likelihood[index])
        return found

    def _fields(self) -> dict[str, Any]:
        return {
            "errors": dict(self),
            "reasons": self.reasons,
            "log_likelihood": self.log_likelihood,
        }

    @classmethod
    def _joined(cls, parts: Sequence[Self]) -> Self:
        return cls(**joined([part._fields() for part in parts]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._fields().values())

    def __repr__(self) -> str:
        reasons = {name: own[own != ""] for name, own in self.reasons.items() if (own != "").any()}
        return display.record(type(self), {**self, "reasons": reasons or None})


def _report(reasons: np.ndarray) -> None:
    problems = {
        Reason.UNIDENTIFIED: "the data cannot identify some parameters",
        Reason.NO_MAXIMUM: "the model is not at a maximum of the likelihood",
        Reason.COLLAPSED: "a class has collapsed",
        Reason.KINK: "the density has no curvature at its centre. Use a bootstrap",
    }
    for reason, problem in problems.items():
        if (members := np.asarray((reasons == reason).any(axis=-1))).any():
            warn(f"Standard errors are NaN{checks.for_members(members)}, since {problem}.")


def by_delta_method(
    information: np.ndarray,
    slopes: np.ndarray,
    entries: Sequence[int],
    is_bound: np.ndarray,
    is_flat: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The errors and reasons of (members, K) estimates, from the observed information by F
    coordinates and the estimates' (members, K, F) slopes by those. Each coordinate chiefly moves
    one of the `entries`. One that is bound is held, and one that is flat says nothing."""
    is_flat, diagonal = is_flat & ~is_bound, information.diagonal(0, 1, 2)
    is_kept = ~is_bound & ~is_flat
    scale = np.where(is_kept, abs(diagonal), 1) ** -0.5
    scaled = information * scale[:, None] * scale[..., None]
    scaled = np.where(is_kept[:, None] & is_kept[..., None], scaled, np.eye(len(entries)))
    values, vectors = np.linalg.eigh(scaled)
    along = (slopes * (scale * is_kept)[:, None] @ vectors) ** 2
    is_known = values > _DEPENDENT
    errors = np.sqrt(np.vecdot(along, (is_known / np.where(is_known, values, 1))[:, None]))
    is_lost = np.vecdot(along, ~is_known[:, None]) > _ENTANGLED * along.sum(axis=2)
    is_lost |= np.vecdot(slopes**2, is_flat[:, None]) > _ENTANGLED * (slopes**2).sum(axis=2)
    reasons = np.where(is_lost, Reason.UNIDENTIFIED, 0)
    reasons[:, entries] = np.where(is_bound, Reason.BOUNDARY, reasons[:, entries])
    reasons[(values < -1e3 * _DEPENDENT).any(axis=1)] = Reason.NO_MAXIMUM
    return errors, reasons


def spans(count: int, size: int, other_bytes: int = 0) -> list[slice]:
    """The pieces of a batch whose points have that size."""
    return list(pieces.spans(count, _PIECE_BYTES // (48 * size * size + other_bytes)))


def from_information(
    surface: Slopes,
    points: np.ndarray,
    estimates: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    verdicts: np.ndarray,
    weak: np.ndarray | bool = False,
    owners: np.ndarray | None = None,
) -> Found:
    """`verdicts` are reasons against whole members, and `weak` coordinates are on a boundary."""
    owners = np.arange(len(points)) if owners is None else owners
    here, goal = surface.step(points, owners), surface.goal.at(owners)
    here.value[np.isnan(points).any(axis=1)] = np.nan  # It may have no rows to say so.
    information = np.nan_to_num(here.information)
    weak = weak | ((information > 0) & (information < LEAST_ROWS * goal.row[:, None]))
    is_free = (information > 0) & ~weak
    roots = np.sqrt(np.where(information > 0, information, 1))
    steps = np.minimum(_STEP * np.sqrt(goal.row[:, None]) / roots, 0.1)
    anchors = points if here.anchor is None else here.anchor
    changes, jacobian = _differences(
        surface, anchors, owners, steps, is_free.any(axis=0), estimates
    )
    jacobian /= roots[..., None]

    both = is_free[:, :, None] & is_free[:, None]
    observed = np.where(both, -changes * roots[:, None] / roots[..., None], np.eye(roots.shape[1]))
    is_sound = np.isfinite(here.value) & np.isfinite(observed).all(axis=(1, 2))
    shares, axes = np.linalg.eigh(np.where(is_sound[:, None, None], observed + observed.mT, 0) / 2)
    # What is left of the gradient bends a ridge by about that much.
    direction = np.where(is_free, np.nan_to_num(here.direction), 0)
    least = _LEAST_SHARE + 2 * abs(direction).max(axis=1, keepdims=True)
    is_lost = shares < least
    along = (axes.mT @ np.where(is_free[..., None], jacobian, 0)) ** 2
    variances = (np.where(is_lost, 0, 1 / shares)[:, None] @ along)[:, 0]

    total, squares = along.sum(axis=1), jacobian**2
    is_lost_too = (is_lost[:, None] @ along)[:, 0] > _ENTANGLED * total
    is_lost_too |= np.where((~is_free & ~weak)[..., None], squares, 0).sum(axis=1) > 1e-12 * total
    on_boundary = (
        np.where(np.broadcast_to(weak, roots.shape)[..., None], squares, 0).sum(axis=1) > total
    ) | ~squares.any(axis=1)
    reasons = np.select([on_boundary, is_lost_too], [Reason.BOUNDARY, Reason.UNIDENTIFIED], 0)

    slopes = (axes.mT @ (roots * direction)[..., None])[..., 0]
    gain = (slopes**2 / np.maximum(shares, least)).sum(axis=1) / 2
    is_short = (gain > 5 * goal.promise) | (shares[:, 0] < -10 * least[:, 0]) | (least[:, 0] > 0.05)
    verdicts = np.select(
        [np.isnan(here.value), verdicts > 0, is_short | ~is_sound],
        [Reason.FAILED, verdicts, Reason.NO_MAXIMUM],
        0,
    )
    return Found(
        np.sqrt(variances), np.where(verdicts[:, None], verdicts[:, None], reasons), here.value
    )


def _differences(
    surface: Slopes,
    anchors: np.ndarray,
    owners: np.ndarray,
    steps: np.ndarray,
    is_needed: np.ndarray,
    estimates: Callable[[np.ndarray], Mapping[str, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray]:
    """The derivatives of EM's direction and of the estimates, by each coordinate along axis 1."""
    count, n = steps.shape
    changes, jacobians = np.zeros((count, n, n)), []
    for span in pieces.spans(n, _PIECE_BYTES // (64 * count * anchors.shape[1])):
        own = np.eye(n)[span] * steps[:, None]
        moves = np.stack([own, -own], axis=2)
        each = np.arange(count).repeat(2 * own.shape[1])
        points = surface.move(anchors[each], moves.reshape(-1, n))
        values = np.hstack([a.reshape(len(points), -1) for a in estimates(points).values()])
        values, widths = values.reshape(*moves.shape[:3], -1), 2 * steps[:, span, None]
        rise = np.nan_to_num(values[:, :, 0] - values[:, :, 1])
        jacobians.append(np.where(abs(rise) > 2e-15 * abs(values[:, :, 0]), rise, 0) / widths)
        if (chosen := is_needed[span]).any():
            taken = np.broadcast_to(chosen[:, None], moves.shape[:3]).ravel()
            found = surface.step(points[taken], owners[each[taken]]).direction.reshape(
                count, -1, 2, n
            )
            changes[:, span][:, chosen] = (found[:, :, 0] - found[:, :, 1]) / widths[:, chosen]
    return changes, np.concatenate(jacobians, axis=1)


class Estimated(Batched):
    """A fit that refers to its data, for as long as it is neither saved nor sent elsewhere."""

    model: Any
    log_likelihood: Any
    _errors: Callable[[], StandardErrors] | None = None

    def standard_errors(self) -> StandardErrors:
        """The parameters' standard errors from the observed information, as a dict by their names.

        It reads the fit's data again. A fit that was loaded has none, so pass its model and the
        data to the family's function ``standard_errors``, which says more.
        """
        if self._errors is None:
            raise ValueError(
                "This fit does not hold its data, as one that was loaded or put together from "
                "several does not. Pass the data and fit.model to the function standard_errors."
            )
        return self._errors()

    def __getitem__(self, index: Any) -> Self:
        part, whole = super().__getitem__(index), self._errors
        vars(part)["_errors"] = whole and (lambda: whole()._members(index))
        return part

    def _refer_to(
        self, function: Callable[..., StandardErrors], arguments: Callable[[], dict[str, Any]]
    ) -> None:
        """`arguments` are the fit's, of which the function takes those that it has too."""
        own = functools.partial(_errors_of, function, arguments, self.model, self.log_likelihood)
        vars(self)["_errors"] = _Once(own)


class _Once:
    def __init__(self, compute: Callable[[], StandardErrors]) -> None:
        self._compute, self._found = compute, list[StandardErrors]()

    def __call__(self) -> StandardErrors:
        self._found = self._found or [self._compute()]
        return self._found[0].mapped(
            lambda own: {name: array.copy() for name, array in own.items()}
        )


def _errors_of(
    function: Callable[..., StandardErrors],
    arguments: Callable[[], dict[str, Any]],
    model: Any,
    expected: Any,
) -> StandardErrors:
    given = arguments()
    if any(map(np.any, vars(given["prior"]).values())) if given.get("prior") is not None else False:
        raise ValueError(
            "This fit is a posterior's mode, so the likelihood's curvature is no guide to its "
            "errors. Use a bootstrap."
        )
    names = inspect.signature(function).parameters
    found = function(model=model, **{name: own for name, own in given.items() if name in names})
    expected = to_host(expected)
    if not np.allclose(found.log_likelihood, expected, 1e-4, 1e-3, equal_nan=True):
        raise ValueError(
            "The data has changed since this fit was made. Fit it again, or pass the old data to "
            "the function standard_errors."
        )
    return found
