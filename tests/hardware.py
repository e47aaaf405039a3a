"""What runs the kernels in this test run: a GPU, the emulator, or nothing."""

import sys

from tests import emulator
from tests.emulator import build


def _has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except Exception:
        return False


assert "gpustats" not in sys.modules, "the stand-in for CuPy must be in place first"
REAL_GPU = _has_gpu()
NO_KERNELS = None if REAL_GPU else build.obstacle()  # the reason, if they cannot run
EMULATED = not REAL_GPU and not NO_KERNELS
if EMULATED:
    emulator.install()
