import pytest

import gpustats
from gpustats import normal
from gpustats._runtime import detection
from gpustats._runtime.detection import Driver
from tests.processes import output_of, run_python

WITHOUT_CUPY = "import sys; sys.modules['cupy'] = None; import gpustats as g\n"


def test_the_argument_overrides_the_variable_which_overrides_the_default(cupy, monkeypatch):
    def runs_on_gpu(**options):
        normal.sample([0.0], 0.0, **options)
        return bool(launches and launches.pop())

    launches, sample = [], gpustats._reparameterised._cuda.sample
    monkeypatch.setattr(
        gpustats._reparameterised._cuda,
        "sample",
        lambda *a, **k: launches.append(1) or sample(*a, **k),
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


@pytest.mark.parametrize(("driver", "warnings"), [("Driver(12, [(8, 6)])", 1), ("None", 0)])
def test_a_driver_without_cupy_gets_one_warning(driver, warnings):
    script = "from gpustats._runtime.detection import Driver\n"
    script += f"g._runtime.detection.find_driver = lambda: {driver}\n"
    script += "for _ in range(2): g.normal.sample([0.0], 0.0)"
    done = run_python("-W", "always", "-c", WITHOUT_CUPY + script, CUDA_VISIBLE_DEVICES="0")
    assert done.returncode == 0
    assert done.stderr.count("DeviceWarning") == warnings
    assert done.stderr.count('pip install "cupy-cuda12x') == warnings


T4, V100, H100, RTX_5090 = (7, 5), (7, 0), (9, 0), (12, 0)


@pytest.mark.parametrize(
    ("driver", "installed", "ending"),
    [
        (Driver(13, [T4]), [], ': pip install "cupy-cuda13x[ctk]>=14.2"'),
        (Driver(12, [H100]), ["cupy-cuda12x"], ': pip install "cupy-cuda12x[ctk]>=14.2"'),
        (Driver(13, [V100]), [], ': pip install "cupy-cuda12x[ctk]>=14.2"'),
        (Driver(13, [H100, V100]), [], ': pip install "cupy-cuda12x[ctk]>=14.2"'),
        (Driver(13, [V100]), ["cupy-cuda13x"], 'cuda13x; pip install "cupy-cuda12x[ctk]>=14.2"'),
        (Driver(12, [RTX_5090]), [], '12x[ctk]>=14.2" "nvidia-cuda-nvrtc-cu12>=12.8"'),
        (Driver(11, [T4]), [], "update it to one for CUDA 12."),
        (Driver(12, [(3, 7)]), [], "below compute capability 5.0."),
        (Driver(13, []), [], "sees no card either."),
    ],
)
def test_the_remedy_names_a_build_that_compiles_for_the_card(
    monkeypatch, driver, installed, ending
):
    monkeypatch.setattr("importlib.metadata.packages_distributions", lambda: {"cupy": installed})
    assert detection.remedy(driver).endswith(ending)


@pytest.mark.gpu
def test_the_driver_gives_the_capability_that_cupy_does(cupy):
    driver = detection.find_driver()
    assert "{}{}".format(*driver.capabilities[0]) == cupy.cuda.Device(0).compute_capability
    assert driver.cuda == cupy.cuda.runtime.driverGetVersion() // 1000


def _refuse(_):
    raise RuntimeError("invalid value for --gpu-architecture")


@pytest.mark.parametrize(
    ("probe", "problem"),
    [(_refuse, "--gpu-architecture"), (lambda _: lambda *_: None, "wrote nothing")],
    ids=["no compiler", "no result"],
)
def test_a_gpu_on_which_no_kernel_runs_is_not_used(cupy, monkeypatch, probe, problem):
    monkeypatch.setattr(detection, "_PROBE", probe)
    monkeypatch.setattr(detection, "_usable", set())
    monkeypatch.setattr(detection, "_default_is_gpu", detection._default_is_gpu.__wrapped__)
    monkeypatch.setattr(detection, "find_driver", lambda: Driver(13, [V100]))
    with pytest.warns(gpustats.DeviceWarning, match=f"{problem}.*cupy-cuda12x"):
        assert gpustats.default_device() == "cpu"
    with pytest.raises(RuntimeError, match=f"{problem}.*cupy-cuda12x"):
        normal.sample([0.0], 0.0, device="cuda")


def test_the_self_check_says_where_it_ran_and_why():
    printed = output_of("-m", "gpustats", GPUSTATS_DEVICE="cpu")
    assert "Device: cpu, because GPUSTATS_DEVICE" in printed and printed.count(" ok\n") == 7


def test_the_self_check_runs_the_kernels_and_reports_a_wrong_answer(cupy, capsys, monkeypatch):
    from gpustats import __main__

    assert __main__.main() == 0
    assert "Device: cuda (" in capsys.readouterr().out
    monkeypatch.setattr(gpustats.hmm, "log_likelihood", lambda *_: 0.0)
    assert __main__.main() == 1
    assert "hmm      FAILED" in capsys.readouterr().out
