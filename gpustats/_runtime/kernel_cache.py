"""Going on without CuPy's cache of compiled kernels, where that cannot be written."""

import os
import tempfile
from pathlib import Path

_PROBE_BYTES = 2**16


def turn_off() -> None:
    """CuPy reads this before it compiles each kernel."""
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"


def probe() -> None:
    """Call it before importing CuPy, which fails if it cannot make the cache's folder."""
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError:
        turn_off()
        if not os.path.isdir(folder):  # Any folder will do, as nothing is read or written there.
            os.environ["CUPY_CACHE_DIR"] = str(Path(__file__).parent)
