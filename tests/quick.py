"""What `make test` runs: one case of each test on each back end, without those marked long.

A case is chosen by a checksum of its name, so neighbouring tests get different sizes and dtypes.
Those marked `quick` are always kept. On the emulator, a whole run fails if some kernel never ran.
"""

import zlib

import pytest

from tests import hardware
from tests.emulator import build, kernels
from tests.processes import ROOT


def all_kernels():
    files = (ROOT / "kernels").glob("*/*.cu")
    return {name for path in files for name in build.kernel_names(path.read_text())}


def _back_end(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("device") or parameters.get("where")


def sample(items):
    chosen = {}
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        skipped = item.get_closest_marker("gpu") and not hardware.REAL_GPU
        if not skipped and not item.get_closest_marker("long"):
            chosen.setdefault((item.nodeid.partition("[")[0], _back_end(item)), item)
    kept = set(chosen.values())
    return [item for item in items if item in kept or item.get_closest_marker("quick")]


class Plugin:
    @pytest.hookimpl(tryfirst=True)  # Before -k narrows the choice.
    def pytest_collection_modifyitems(self, items):
        items[:] = sample(items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        kernels.launched.update(getattr(node, "workeroutput", {}).get("launched", ()))

    def pytest_sessionfinish(self, session):
        config = session.config
        if hasattr(config, "workeroutput"):
            config.workeroutput["launched"] = sorted(kernels.launched)
            return
        narrowed = ("file_or_dir", "keyword", "markexpr", "lf", "collectonly")
        whole = hardware.EMULATED and not any(map(config.getoption, narrowed))
        if whole and not session.exitstatus and (missed := all_kernels() - kernels.launched):
            pytest.exit(f"No test ran {sorted(missed)}. Mark a case that does `quick`.", 1)
