import shutil

import numpy as np
import pytest

from gpustats._runtime import launch
from tests.processes import output_of

PRINT_MODULES = """
from tests import emulator
emulator.install()
import cupy
cupy.RawModule = lambda code, options: print(code)  # which leaves nothing to compile with
import gpustats
"""


def test_importing_loads_every_kernel_file_and_compiles_none():
    loaded = output_of("-c", PRINT_MODULES)
    files = [path.relative_to(launch.KERNELS) for path in launch.KERNELS.glob("*/*.cu*")]
    assert len(files) > 20
    assert [file for file in files if f'#line 1 "{file.as_posix()}"' not in loaded] == []
    assert "#include" not in loaded


def test_a_changed_header_is_never_served_a_stale_binary(cupy, tmp_path, monkeypatch):
    shutil.copytree(launch.KERNELS / "common", tmp_path / "common")
    monkeypatch.setattr(launch, "KERNELS", tmp_path)
    (tmp_path / "outer.cuh").write_text('#include "common/base.cuh"\n#include "inner.cuh"\n')
    kernel = '#include "outer.cuh"\n__global__ void probe(Index* out) { *out = kValue; }\n'
    (tmp_path / "probe.cu").write_text(kernel)
    for value in (1, 2):
        (tmp_path / "inner.cuh").write_text(f"constexpr int kValue = {value};\n")
        out = cupy.empty(1, np.int64)
        launch.KernelFile("probe.cu")("probe")(1, 32, out)
        assert out.get()[0] == value


@pytest.mark.gpu
def test_a_second_process_finds_the_kernels_in_the_disk_cache(tmp_path):
    def cached_after(script):
        output_of("-c", f"import gpustats as g; {script}", CUPY_CACHE_DIR=str(tmp_path))
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    assert not cached_after("")
    first = cached_after("g.normal.sample([0.0], 0.0)")
    assert first and cached_after("g.normal.sample([[0.0]] * 999, 0.0)") == first
