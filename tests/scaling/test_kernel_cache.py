"""CuPy's cache of compiled kernels, when it is shared, read-only or full."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpustats._runtime import kernel_cache, launch
from tests.processes import output_of

pytestmark = pytest.mark.long

IN_MEMORY = "CUPY_CACHE_IN_MEMORY"
WORK = """
import numpy as np
from gpustats import mixture, normal
z = normal.sample(np.zeros(2), 0.0, n_samples=99, rng=0, device="cuda").z
print(mixture.logpdf(z, mixture.Model([1], [[0, 0]], [1], "spherical"), device="cuda").sum())
"""
# With this limit every write to a file fails, as on a full disk.
FILL_THE_DISK = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
"""


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_a_cache_that_can_be_written_is_used(environment, tmp_path):
    environment["CUPY_CACHE_DIR"] = str(tmp_path / "new")
    kernel_cache.probe()
    assert IN_MEMORY not in environment and list((tmp_path / "new").iterdir()) == []


def test_a_cache_that_cannot_be_made_is_done_without(environment, tmp_path):
    (tmp_path / "file").touch()
    environment["CUPY_CACHE_DIR"] = str(tmp_path / "file" / "cache")
    kernel_cache.probe()
    assert environment[IN_MEMORY] == "1" and os.path.isdir(environment["CUPY_CACHE_DIR"])


def test_a_kernel_that_cannot_be_cached_is_compiled_without(cupy, environment):
    def load():
        if IN_MEMORY not in environment:
            raise OSError(errno.ENOSPC, "No space left on device")
        return "compiled"

    assert launch.Kernel(load)._function == "compiled"


def expected():
    return float(output_of("-c", WORK.replace("cuda", "cpu"), GPUSTATS_DEVICE="cpu"))


@pytest.mark.gpu
def test_processes_that_compile_at_once_give_the_serial_answer(tmp_path):
    def answer(_):
        return output_of("-c", WORK, CUPY_CACHE_DIR=str(tmp_path))

    with ThreadPoolExecutor(4) as pool:
        together = set(pool.map(answer, range(4)))
    assert together == {answer(None)} and any(tmp_path.iterdir())
    assert float(together.pop()) == pytest.approx(expected(), rel=1e-10)


@pytest.mark.gpu
@pytest.mark.parametrize("trouble", ["read-only", "full", "fills up"])
def test_a_cache_in_trouble_does_not_stop_the_work(tmp_path, trouble):
    before = {"read-only": "", "full": FILL_THE_DISK, "fills up": f"import gpustats{FILL_THE_DISK}"}
    folder = tmp_path
    if trouble == "read-only":
        # Permissions do not bind root, but nobody can make a folder inside a file.
        (tmp_path / "file").touch()
        folder = tmp_path / "file" / "cache"
    found = output_of("-c", before[trouble] + WORK, CUPY_CACHE_DIR=str(folder))
    assert float(found) == pytest.approx(expected(), rel=1e-10)
