"""Paths of the state given all the observations."""

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, to_host, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.errors import warn
from gpustats._runtime.philox import Rng
from gpustats._runtime.pieces import ABSENT, Piece
from gpustats._runtime.tabular import tabular
from gpustats.smc import _angles, _diagnosis
from gpustats.smc._arguments import (
    MAX_PARTICLES,
    SERIES,
    AnyModel,
    Covariates,
    as_series,
    settings_for,
    work_of,
)
from gpustats.smc._backend import BACKENDS, Call
from gpustats.smc._filters import Filters
from gpustats.smc._records import Paths, Run, Settings
from gpustats.smc.results import SmoothResult, given

_FEW_ORIGINS = 4


@tabular(SERIES._replace(by_row=dict.fromkeys(SmoothResult._of_steps(), 0)), work_of)
def smooth(
    observations: ArrayLike,
    model: AnyModel,
    *,
    method: Literal["backward", "ancestral"] | None = None,
    n_paths: int = 256,
    n_particles: int = 1024,
    ess_threshold: float = 0.5,
    resampling: str = "systematic",
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> SmoothResult:
    """Filter each series, then draw paths backwards through the particles.

    Parameters
    ----------
    observations : (..., T, E) array
    model : Model or LinearGaussian
    method : "backward", "ancestral" or None
        Backward sampling weighs every particle for every path, by the model's transition density.
        Ancestral paths need no density and cost next to nothing, but merge as they go back.
        None samples backwards if the model allows it.
    n_paths : int
    n_particles, ess_threshold, resampling, lengths, by, covariates
        As for `filter`.
    rng, dtype, device
        The common options; see `gpustats`.

    Returns
    -------
    SmoothResult

    Examples
    --------
    >>> from gpustats.smc import LinearGaussian
    >>> smooth([0.5, np.nan, 1.0], LinearGaussian(1, 1, 1, 1, 0, 0), rng=0).paths.shape
    (3, 256, 1)
    """
    series = as_series(observations, model, lengths, covariates)
    n_paths = checks.as_integer(n_paths, "n_paths", 1, MAX_PARTICLES)
    backward = _samples_backwards(method, model)
    dtype = working_dtype(dtype, series.observations)
    batch = series.batch_under(model)
    settings = settings_for(model, batch, dtype, n_particles, ess_threshold, resampling, rng)
    settings.keep_particles, settings.keep_history = False, True
    with Call(BACKENDS, device, True, series.data) as call:

        def on_piece(
            piece: Piece,
            settings: Settings,
            numbers: Any,
            data: Array,
            step_ranges: Any,
            *rest: Any,
        ) -> tuple[Run, Paths]:
            *cloud, density = rest
            run = filters.advance(piece, settings, numbers, data, step_ranges, *cloud)
            drawn = call.backend.paths(piece, settings, density, data, step_ranges, run, n_paths)
            if angles := settings.structure.angles:
                _angles.set_moments_of_paths(drawn.mean, drawn.variance, angles, drawn.paths)
            return run.without_history(), drawn

        filters = Filters(call, model, series, settings, batch)
        tables = call.backend.density_tables(settings.structure, dtype)
        density = call.derive(model, *tables) if backward else ABSENT
        step_bytes = settings.history_bytes + 8 * n_paths * model.state_size
        run, drawn = filters.map(on_piece, density, step_bytes=step_bytes)
        if call.needs_a_look():
            checks.require_finite(series.observations, "observations", dtype, missing=True)
            _diagnosis.report(filters, run)
        _report_paths(
            filters, to_host(drawn.origins), np.isfinite(to_host(run.log_likelihood)), backward
        )
        fields = given(call, drawn._replace(origins=None), batch, series.lengths is not None)
        del fields["origins"]
        fields["log_likelihood"] = call.give(run.log_likelihood, batch)
        return SmoothResult(**fields, state_names=model.state_names, lengths=series.lengths)


def _samples_backwards(method: str | None, model: AnyModel) -> bool:
    if method is None:
        return model._has_density
    checks.require_choice(method, "method", "backward", "ancestral")
    if method == "backward" and not model._has_density:
        raise ValueError(
            "Backward sampling needs the transition's density: a Model with transition_logpdf, or "
            "a LinearGaussian whose process_covariance is not singular. Pass method='ancestral'."
        )
    return method == "backward"


def _report_paths(filters: Filters, origins: np.ndarray, sound: np.ndarray, backward: bool) -> None:
    lost = sound & (origins < 0).any(axis=1)
    checks.report_failures(
        lost.reshape(filters.batch),
        "Backward sampling found a state that no particle could have led to",
        "Check that transition_logpdf is the density of transition, and never NaN.",
    )
    distinct = 1 + np.count_nonzero(np.diff(np.sort(origins), axis=1), axis=1)
    few = distinct < min(_FEW_ORIGINS, min(origins.shape[1], filters.settings.n_particles) / 16)
    if (merged := few & sound & ~lost & (filters.step_ranges[:, 1] > 0)).any():
        remedy = "" if backward else ", or give the model a transition_logpdf to sample backwards"
        warn(
            f"The paths{checks.for_members(merged.reshape(filters.batch))} descend from fewer "
            f"than {_FEW_ORIGINS} particles, so their early steps understate the uncertainty. "
            f"Raise n_particles{remedy}."
        )
