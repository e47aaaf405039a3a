"""Runs each test that takes `device` on both back ends, and says which layers were left out."""

import os
from concurrent import futures

import numpy as np
import pytest

from tests import hardware, quick

os.environ.pop("GPUSTATS_DEVICE", None)
os.environ["MPLBACKEND"] = "agg"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run one case of each short test")
    parser.addoption("--compilers", help="the folder of environments with CuPy and each NVRTC")
    parser.addoption("--all-layers", action="store_true", help="fail rather than leave a layer out")
    parser.addoption("--sanitizer", action="store_true", help="suit the run to compute-sanitizer")
    parser.addoption("--one-thread", action="store_true", help="have threads take turns")


LEFT_OUT = hardware.NO_KERNELS and (
    f"every test of the CUDA kernels, since there is no GPU and {hardware.NO_KERNELS}"
)


def pytest_configure(config):
    if config.getoption("--quick"):
        config.pluginmanager.register(quick.Plugin())
    if config.getoption("--all-layers") and LEFT_OUT:
        raise pytest.UsageError(f"This run would leave out {LEFT_OUT}.")
    if config.getoption("--sanitizer"):
        import cupy
        import dask

        cupy.cuda.set_allocator(None)  # The pool would hide from memcheck where an array ends.
        dask.config.set(scheduler="sync")
    if config.getoption("--one-thread"):
        _have_threads_take_turns()


def _have_threads_take_turns():
    """Racecheck can lose track of a launch while another thread calls CUDA. The races that it
    looks for are within a block, so it misses none for this."""
    from gpustats._runtime.launch import Kernel

    submit, start_loading = futures.ThreadPoolExecutor.submit, Kernel.__init__

    def submit_and_wait(*arguments, **options):
        futures.wait([future := submit(*arguments, **options)])
        return future

    def load(kernel, *arguments):
        start_loading(kernel, *arguments)
        kernel._loader.join()

    futures.ThreadPoolExecutor.submit, Kernel.__init__ = submit_and_wait, load


def pytest_collection_modifyitems(config, items):
    if config.getoption("--sanitizer"):
        items[:] = filter(_is_a_short_kernel_test, items)


def _is_a_short_kernel_test(item):
    runs_kernels = {"cupy", "device", "where"} & {*item.fixturenames} and "cpu" not in item.name
    return runs_kernels and not any(map(item.get_closest_marker, ("long", "cuda_error")))


def pytest_terminal_summary(terminalreporter):
    if not hardware.NO_KERNELS:
        where = "the GPU" if hardware.REAL_GPU else "the emulator"
        terminalreporter.write_line(f"The CUDA kernels ran on {where}.")
    if LEFT_OUT:
        terminalreporter.write_line(f"Left out: {LEFT_OUT}.", yellow=True, bold=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not hardware.REAL_GPU:
        pytest.skip("needs a real GPU")


@pytest.fixture
def cupy(request):
    """CuPy or its stand-in. A test that runs kernels, and does not take `device`, takes this.

    The emulator and the sanitizers are too slow for a default race.
    """
    if hardware.NO_KERNELS:
        pytest.skip(hardware.NO_KERNELS)
    import cupy

    is_sanitized = request.config.getoption("--sanitizer")
    if not hardware.REAL_GPU or (is_sanitized and not request.node.get_closest_marker("gpu")):
        request.getfixturevalue("small_races")
    return cupy


@pytest.fixture
def small_races(monkeypatch):
    """Races have a few starts and one heat."""
    from gpustats._fitting import racing

    monkeypatch.setattr(racing, "_MOST_STARTS", 4)
    monkeypatch.setattr(racing, "_MOST_HEATS", 1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def real_device(request):
    """For a test of what a whole default search finds."""
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture
def small_pieces(monkeypatch):
    """Call it to cut all later work into pieces of a few members or rows."""
    from gpustats._runtime import memory, pieces

    def shrink(piece_bytes=2000, members=3):
        monkeypatch.setattr(pieces, "CPU_PIECE_BYTES", piece_bytes)
        monkeypatch.setattr(memory, "PIECE_BYTES", piece_bytes)
        monkeypatch.setattr(pieces, "MAX_PIECE_MEMBERS", members)

    return shrink


@pytest.fixture
def small_card(cupy, monkeypatch):
    """Call it with the card's free bytes. It returns a list that gets the size of each upload."""
    from gpustats._runtime import memory, transfers

    def shrink(free_bytes):
        uploads, upload = [], transfers.upload
        monkeypatch.setattr(memory, "free_bytes", lambda: free_bytes)
        monkeypatch.setattr(memory, "TRIFLE", 1)
        monkeypatch.setattr(memory, "_SLICES_IN_MEMORY", 3)

        def recorded(array, dtype=None):
            uploads.append(array.nbytes)
            return upload(array, dtype)

        monkeypatch.setattr(transfers, "upload", recorded)
        return uploads

    return shrink


@pytest.fixture
def cut(monkeypatch):
    """Call it to cut an HMM's sequences of more than a few steps into chunks, or none at all.
    Any `overlap` is tried once."""
    from gpustats.hmm import _plans
    from gpustats.hmm._records import MOST_STATES_CUT

    def set_cutting(longest_whole=5, chunk=3, overlap=0):
        def cutting(lengths, demands):
            if overlap and demands.overlap == _plans.FIRST_OVERLAP:
                return _plans.Cut(longest_whole, chunk, overlap)
            is_cut = demands.n_states <= MOST_STATES_CUT
            return _plans.Cut(longest_whole, chunk) if is_cut else _plans.Cut(10**9, 0)

        monkeypatch.setattr(_plans, "cutting", cutting)
        monkeypatch.setattr(_plans, "_FAN_IN", 3)
        monkeypatch.setattr(_plans, "_WIDE_FAN_IN", 3)
        _plans.plans_for.cache_clear()

    yield set_cutting
    _plans.plans_for.cache_clear()
