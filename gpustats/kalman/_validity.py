"""Checking that parameters are in their ranges, and that the covariances they give are valid."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from gpustats._runtime import checks, pieces, slices
from gpustats._runtime.arrays import to_host
from gpustats._statespace._reference.entries import played
from gpustats._statespace.job import Series
from gpustats._statespace.plans import Runs
from gpustats._statespace.program import Results
from gpustats.kalman._forms import Custom, Outline
from gpustats.kalman._ranges import Between


def variances_of(outline: Outline) -> list[str]:
    """The parameters of which every entry stands, as it is, on a covariance's diagonal."""
    program = outline.program()
    nodes = [program.tape.nodes[i] for own in program.covariances.values() for i in own.diagonal()]
    found = {node.detail for node in nodes if node.operation == "parameter"}
    places = outline.variables.places
    return [name for name, own in places.items() if {*range(own.start, own.stop)} <= found]


def require_valid(outline: Outline, values: np.ndarray, named: Mapping[str, np.ndarray]) -> None:
    for name, own in named.items():
        if isinstance(ends := outline.ranges[name], Between):
            remedy = f"it must be from {ends.low} to {ends.high}."
            checks.reject((own < ends.low) | (own > ends.high), own, name, remedy)
        elif not ends.is_moving_average:
            with np.errstate(all="ignore"):
                index = checks.first_index(~np.isfinite(ends.release(own)).all(axis=-1))
            if index is not None:
                raise ValueError(
                    f"{checks.entry(name, index)} is {own[index]}, which is not stationary. For a "
                    "unit root, raise the order of differencing."
                )
    points = values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
    for name, is_bad in invalid(outline, points):
        _refuse(name, is_bad.reshape(values.shape[:-1]))


def require_valid_steps(outline: Outline, points: np.ndarray, series: Series, runs: Runs) -> None:
    """For the covariances that vary in time."""
    for name, is_bad in invalid(outline, points, series, runs):
        _refuse(f"At some step, {name}", is_bad if len(is_bad) > 1 else is_bad.reshape(()))


def invalid(
    outline: Outline, points: np.ndarray, series: Series | None = None, runs: Runs | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Each of a user's covariances that is fixed, and the points at which it is none. With series,
    each one that varies, and the runs in which it is none at some step."""
    program = outline.program()
    for name, nodes in program.covariances.items() if isinstance(outline.form, Custom) else ():
        if program.varies(nodes) != (series is not None):
            continue
        owners = rows = np.arange(len(points))
        covariates, is_bad = np.empty((len(points), 0)), np.zeros(len(points), bool)
        if series is not None and runs is not None:
            owners = np.arange(len(runs.model)).repeat(runs.n_steps)
            rows, covariates = slices.row_numbers(*runs[:2]), to_host(series.covariates)
            is_bad = np.zeros(len(runs.model), bool)
        results = Results(tuple(range(nodes.size)), tuple(nodes.ravel().tolist()))
        for span in pieces.spans(len(owners), pieces.CPU_PIECE_BYTES // (8 * nodes.size)):
            own = points[owners[span] if runs is None else runs.model[owners[span]]]
            with np.errstate(all="ignore"):
                found = played(
                    program, results, nodes.size, parameter=own, covariate=covariates[rows[span]]
                )
                is_off = _is_no_covariance(found.reshape(-1, *nodes.shape))
            is_bad[owners[span][is_off & ~np.isnan(own).any(axis=1)]] = True
        yield name, is_bad


def _is_no_covariance(matrices: np.ndarray) -> np.ndarray:
    diagonal = matrices.diagonal(0, 1, 2)
    is_bad = ~(diagonal >= 0).all(axis=1) | ~np.isfinite(matrices).all(axis=(1, 2))
    if np.count_nonzero(matrices) == np.count_nonzero(diagonal):
        return is_bad
    scale = np.sqrt(np.where(diagonal > 0, diagonal, np.finfo(float).tiny))
    scaled = np.nan_to_num(matrices / scale[:, None] / scale[..., None]).clip(-2, 2)
    is_bad |= (abs(scaled - scaled.mT) > checks.ROUNDING_TOLERANCE).any(axis=(1, 2))
    return is_bad | (np.linalg.eigvalsh(scaled)[:, 0] < -checks.ROUNDING_TOLERANCE)


def _refuse(name: str, is_bad: np.ndarray) -> None:
    if is_bad.any():
        raise ValueError(
            f"{name} is not symmetric and positive semidefinite{checks.for_members(is_bad)}. Check "
            "the parameters, or write it as a factor times its transpose."
        )
