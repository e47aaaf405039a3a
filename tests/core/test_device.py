import pytest

import gpustats
from gpustats import normal
from tests.processes import output_of, run_python

WITHOUT_CUPY = "import sys; sys.modules['cupy'] = None; import gpustats as g\n"


def test_the_argument_overrides_the_variable_which_overrides_the_default(cupy, monkeypatch):
    def runs_on_gpu(**options):
        normal.sample([0.0], 0.0, **options)
        return bool(launches and launches.pop())

    launches, sample = [], gpustats.normal._cuda.sample
    monkeypatch.setattr(
        gpustats.normal._cuda, "sample", lambda *a, **k: launches.append(1) or sample(*a, **k)
    )
    assert runs_on_gpu() and not runs_on_gpu(device="cpu") and gpustats.default_device() == "cuda"
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    assert not runs_on_gpu() and runs_on_gpu(device="cuda") and gpustats.default_device() == "cpu"


def test_an_unknown_device(monkeypatch):
    with pytest.raises(ValueError, match="device is 'gpu'"):
        normal.sample([0.0], 0.0, device="gpu")
    monkeypatch.setenv("GPUSTATS_DEVICE", "tpu")
    with pytest.raises(ValueError, match="GPUSTATS_DEVICE is 'tpu'"):
        normal.sample([0.0], 0.0)


def test_insisting_on_a_gpu_that_is_not_there():
    done = run_python("-c", WITHOUT_CUPY + "g.normal.sample([0.0], 0.0, device='cuda')")
    assert "RuntimeError: device is 'cuda', but CuPy is not installed" in done.stderr


@pytest.mark.parametrize(("driver", "warnings"), [(12, 1), (13, 1), (None, 0)])
def test_a_driver_without_cupy_gets_one_warning(driver, warnings):
    script = f"g._core.device.driver_cuda_major = lambda: {driver}\n"
    script += "for _ in range(2): g.normal.sample([0.0], 0.0)"
    done = run_python("-W", "always", "-c", WITHOUT_CUPY + script, CUDA_VISIBLE_DEVICES="0")
    assert done.returncode == 0
    assert done.stderr.count("DeviceWarning") == warnings
    assert done.stderr.count(f'pip install "cupy-cuda{driver}x') == warnings


def test_the_self_check_says_where_it_ran_and_why():
    printed = output_of("-m", "gpustats", GPUSTATS_DEVICE="cpu")
    assert "Device: cpu, because GPUSTATS_DEVICE" in printed and printed.count(" ok\n") == 5


def test_the_self_check_runs_the_kernels_and_reports_a_wrong_answer(cupy, capsys, monkeypatch):
    from gpustats import __main__

    assert __main__.main() == 0
    assert "Device: cuda (" in capsys.readouterr().out
    monkeypatch.setattr(gpustats.hmm, "log_likelihood", lambda *_: 0.0)
    assert __main__.main() == 1
    assert "hmm      FAILED" in capsys.readouterr().out
