"""A model as the kernels take it: its C++ type, and its numbers in packed arrays."""

import functools
import math
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpustats._runtime.arrays import FLOAT32, Array, upload
from gpustats._runtime.launch import KernelFile, instance, round_up
from gpustats._runtime.records import by_value
from gpustats._statespace.linear_gaussian import LinearGaussian
from gpustats.distributions._gaussian import factors
from gpustats.smc import _angles, linear_gaussian
from gpustats.smc._records import RULES, STEP_RANGE, Settings, Structure
from gpustats.smc._tracing.program import Program
from gpustats.smc.model import Model

_RULES = np.dtype(STEP_RANGE.descr + RULES.descr)
_MAX_SIZE = 2048  # of a state or an observation, which a thread holds in its local memory
_SMALL_OBSERVATION = 8  # kSmallObservation

_FOR_ANY_MODEL = ("filter_in_block", "move", "paths", "simulate")
_LINEAR_FILES = {n: KernelFile(f"smc/{n}.cu", "smc/linear_gaussian.cuh") for n in _FOR_ANY_MODEL}
_TRACED_FILES = {
    n: KernelFile(f"smc/{n}.cu", "smc/traced.cuh") for n in (*_FOR_ANY_MODEL, "prepare")
}


def kernel_file(name: str, structure: Structure | None = None) -> KernelFile:
    """kernels/smc/{name}.cu, with the model's code."""
    if isinstance(structure, Program):
        return _TRACED_FILES[name].followed_by(structure.source)
    return _LINEAR_FILES[name]


class Struct(NamedTuple):
    """What model.cuh describes."""

    name: str
    state_size: int  # with the second parts of the counts, and the angles' unit vectors
    words: int  # the registers of one particle
    is_light: bool
    row_bytes: int  # that prepare_steps writes for a step
    workspace_bytes: int  # of global memory for each block


@functools.lru_cache(maxsize=256)
def struct_of(structure: Structure, dtype: np.dtype) -> Struct:
    size, n_observed = structure.state_size, structure.observation_size
    if isinstance(structure, Program):
        size += len(structure.counts) * (dtype == FLOAT32) + 2 * len(structure.angles)
        row_bytes = sum({"Real": dtype.itemsize, "bool": 1}.get(f, 8) for f in structure.row_fields)
        name = instance("Traced", instance("Functions", dtype))
        words = size * dtype.itemsize // 4
        return Struct(name, size, words, structure.is_light, round_up(row_bytes or 1, 8), 0)
    if max(size, n_observed) > _MAX_SIZE:
        raise ValueError(
            f"On a GPU a state or an observation has at most {_MAX_SIZE} entries, not "
            f"{max(size, n_observed)}. Pass device='cpu'."
        )
    small = n_observed <= _SMALL_OBSERVATION
    words = max(size, n_observed * small) * dtype.itemsize // 4
    name = instance("LinearGaussian", dtype, size, n_observed)
    return Struct(name, size, words, True, 0, 0 if small else 16 * n_observed**2)


def workspace(struct: Struct, blocks: int) -> Array | None:
    size = blocks * struct.workspace_bytes // 8
    return cupy.ndarray(size, np.float64) if size else None


def rules(settings: Settings, first_member: int, n_steps: int) -> np.ndarray:
    """The Rules of model.cuh."""
    return by_value(
        _RULES,
        settings.first_step,
        n_steps,
        settings.n_particles,
        first_member,
        settings.method,
        settings.resample_below,
        settings.collapsed_below,
        settings.structure.resolution(settings.dtype),
    )


def upload_step_ranges(step_ranges: np.ndarray | None) -> Array | None:
    return None if step_ranges is None else upload(step_ranges)


class Packed(NamedTuple):
    parameters: Array  # in the working dtype
    exact: Array  # in float64
    limits: Array


def tables(structure: Structure, dtype: np.dtype) -> tuple[Any, ...]:
    return _packed, dtype


def _packed(model: LinearGaussian | Model, dtype: np.dtype) -> Packed:
    limits = np.full(
        (*model.batch_shape, struct_of(linear_gaussian.structure_of(model), dtype).state_size),
        np.inf,
        dtype,
    )
    with np.errstate(over="ignore"):
        limits[..., : model.state_size] = model._limits(dtype)
        if isinstance(model, Model):
            return Packed(limits[..., :0], model._values, limits)
        factored = model._derive(linear_gaussian.factored)
        constant = factors.log_normaliser(factored.observation_whitener)
        exact = _joined(model, constant, factored.observation_covariance)
        return Packed(_joined(model, *factored[:6]).astype(dtype), exact, limits)


class DensityParameters(NamedTuple):
    parameters: Array


def density_tables(structure: Structure, dtype: np.dtype) -> tuple[Any, ...]:
    return _density_parameters, dtype


def _density_parameters(model: LinearGaussian | Model, dtype: np.dtype) -> DensityParameters:
    if isinstance(model, Model):
        return DensityParameters(model._values)
    return DensityParameters(_joined(model, *model._derive(linear_gaussian.density)).astype(dtype))


def _joined(model: LinearGaussian, *arrays: np.ndarray) -> np.ndarray:
    batch = model.batch_shape
    return np.concatenate([a.reshape(*batch, math.prod(a.shape[len(batch) :])) for a in arrays], -1)


def widened(states: Array | None, structure: Structure, dtype: np.dtype) -> Array | None:
    """States as traced.cuh holds them, from `Structure.state_dtype`."""
    if states is None or (states.dtype == dtype and not structure.angles):
        return states
    parts = [high := states.astype(dtype)]
    if dtype == FLOAT32:
        parts += [
            (states[..., d, None] - high[..., d, None]).astype(dtype) for d in structure.counts
        ]
    if structure.angles:
        parts.append(_angles.unit_vectors(high, structure.angles))
    return cupy.ascontiguousarray(cupy.concatenate(parts, axis=-1))


def narrowed(states: Array | None, structure: Structure) -> Array | None:
    """The inverse of `widened`."""
    if states is None or states.shape[-1] == structure.state_size:
        return states
    own = cupy.ascontiguousarray(
        states[..., : structure.state_size], structure.state_dtype(states.dtype)
    )
    for low, d in enumerate(structure.counts * (states.dtype == FLOAT32), structure.state_size):
        own[..., d] = own[..., d] + states[..., low]
    return own
