"""The emulator must catch the faults that it is trusted to catch."""

import numpy as np
import pytest

from tests import hardware
from tests.emulator import arrays, kernels

pytestmark = pytest.mark.skipif(not hardware.EMULATED, reason="the emulator is not in use")


def run(body, threads=64, arguments=None, shared_mem=0):
    code = f"__global__ void probe(float* out, long long n) {{\n{body}\n}}"
    out = arrays.ndarray(64, np.float32)
    kernel = kernels.RawModule(code=code, name_expressions=["probe"]).get_function("probe")
    kernel((1,), (threads,), arguments or (out, 64), shared_mem=shared_mem)
    return out.get()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (threadIdx.x < 40) __syncthreads();", "not all threads reach the barrier"),
        ("if (threadIdx.x < 32) __syncthreads();\nelse __syncthreads();", "different barriers"),
        ("if (threadIdx.x % 2) *out = __shfl_xor_sync(~0u, 1, 1);", "not all threads"),
        ("out[threadIdx.x + 1] = 0;", "write outside argument 0"),
        ("__shared__ float few[32]; few[threadIdx.x] = 1; *out = few[n];", "out of bounds"),
        ("*(double*)(out + 1) = 1;", "misaligned"),
        ("extern __shared__ unsigned char bytes[];\nbytes[n] = 0;", "outside the dynamic shared"),
    ],
)
def test_faults_in_a_kernel(body, message):
    with pytest.raises(kernels.LaunchError, match=message):
        run(body)
    assert (run("out[threadIdx.x] = 1;") == 1).all()


FLOATS = arrays.ndarray(128, np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arguments": (FLOATS,)}, "1 arguments for 2"),
        ({"arguments": (FLOATS, 1.0)}, "must be int64"),
        ({"arguments": (FLOATS, np.int32(1))}, "must be int64"),
        ({"arguments": (arrays.ndarray(64), 1)}, r"must be float32\*"),
        ({"arguments": (np.zeros(64, np.float32), 1)}, r"must be float32\*"),
        ({"arguments": (FLOATS[::2], 1)}, "not contiguous"),
        ({"threads": 2048}, "a block of 2048"),
        ({"threads": 512}, "needs __launch_bounds__"),
        ({"shared_mem": 50_000}, "too much shared memory"),
    ],
)
def test_faults_in_a_launch(options, message):
    with pytest.raises(kernels.LaunchError, match=message):
        run("out[threadIdx.x] = 1;", **options)


def test_fresh_memory_is_poisoned_and_a_missing_barrier_shows():
    assert np.isnan(run("")).all()
    racy = "__shared__ float a[64]; a[threadIdx.x] = 1; {} out[threadIdx.x] = a[63 - threadIdx.x];"
    assert (run(racy.format("__syncthreads();")) == 1).all()
    assert np.isnan(run(racy.format(""))).any()


def test_float32_subnormals_are_flushed_in_kernels_only():
    assert run("*out = 1e-37f / n;")[0] == 0
    assert np.float32(1e-37) / 64 > 0


def test_device_arrays_do_not_mix_with_numpy():
    for attempt in (np.asarray, np.isnan, lambda array: array + np.zeros(128)):
        with pytest.raises(TypeError):
            attempt(FLOATS)
