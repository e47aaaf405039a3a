"""Real CuPy and real NVRTC compile the kernels, from the first release of CUDA 12 to the newest.

`instances.txt` lists each kernel's files, and under them some instances, among which every template
argument takes each of its kinds and its extreme sizes. Compiled models are listed here.
"""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpustats import gp, mixture, smc
from gpustats._runtime.launch import KernelFile, instance
from gpustats.kalman._arguments import source_of
from tests import quick
from tests.compiler.test_derivatives import SPECIAL_SLOPES
from tests.distributions.test_families import EVERY_FAMILY
from tests.distributions.test_tails import EVERY_TAIL, truncated_model
from tests.gp.problems import EXPRESSIONS, PARTS
from tests.gp.test_series import COVARIANCES as SERIES
from tests.infer.problems import CASES as ROWS
from tests.infer.problems import HYPERPRIORS, grouped
from tests.kalman.problems import case, linear
from tests.latent.problems import CASES, WEIGHTS
from tests.processes import ROOT
from tests.smc.problems import level_model
from tests.smc.test_shapes import LOOKING
from tests.smc.test_tracing import every_ufunc, idioms

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
# Every instance is compiled for the first, and those with code for tensor cores for the others too.
ARCHITECTURES = {
    "12.0": ["70", "80", "90"],
    "12.8": ["120", "86"],
    "12.9": ["50", "100"],
    "13": ["75", "90"],
}


def listed():
    """(files, instance) for each line."""
    for line in (HERE / "instances.txt").read_text().splitlines():
        if not line.startswith(" "):
            files = line.split()
        else:
            yield files, line.strip()


def of_folder(folder):
    return [(KernelFile(*files), name) for files, name in listed() if files[0].startswith(folder)]


def _computing(function):
    """A model that runs `function` on what differs by particle, and on what all particles share."""
    with np.errstate(invalid="ignore"):
        size = len(function(*np.float64([0.5, 0.5])))
    return smc.Model(
        lambda rng, p: tuple(rng.random() for _ in range(2 * size)),
        lambda state, rng, p, t: (*function(*state[:2]), *function(p.x, p.y)),
        lambda state, p, t: smc.Normal(),
        {"x": 0.5, "y": 0.5},
    )


def traced():
    """Every operation and every distribution, and each kernel that takes a model."""
    from gpustats.smc._cuda.models import kernel_file

    for real in ("float", "double"):
        functions = instance("Functions", real)
        struct = instance("Traced", functions)
        models = _computing(every_ufunc), _computing(idioms), EVERY_FAMILY, EVERY_TAIL, LOOKING
        for model in (*models, SPECIAL_SLOPES, truncated_model("gamma")):
            yield kernel_file("simulate", model._structure), instance("simulate", struct)
            yield kernel_file("prepare", model._structure), instance("prepare_steps", struct)
        for model in (EVERY_FAMILY, smc.sir(763), level_model(guided=True)):
            name = instance("filter_in_block", struct, 1, 512, 1, real == "double")
            yield kernel_file("filter_in_block", model._structure), name
        structure = level_model()._structure
        yield kernel_file("move", structure), instance("start", struct)
        yield kernel_file("move", structure), instance("move", struct, 8, 4)
        yield (
            kernel_file("paths", structure),
            instance("draw_paths", instance("TracedDensity", functions)),
        )


def covariances():
    """Each kernel that takes a covariance, with its extreme sizes."""
    from gpustats.gp._cuda.expressions import spelled
    from gpustats.gp._priors import layout_of

    first, second, users = EXPRESSIONS.values()
    for file, template, real, n_dims, covariance, *further in [
        ("contract", "contract", "d", 3, second),
        ("contract", "contract", "d", 50, gp.RBF(np.ones(50))),
        ("contract", "contract", "f", 3, first + users),
        ("matrices", "cross_matrices", "d", 3, users, False),
        ("matrices", "cross_matrices", "f", 3, first + second + users, True),
        ("matrices", "cross_matrices", "f", 900, gp.RBF(), False),
        ("matrices", "training_matrices", "d", 1, gp.RBF() * gp.Periodic() + gp.Matern()),
        ("matrices", "training_matrices", "f", 3, first + second),
        ("matrices", "training_matrices", "f", 900, gp.RBF()),
        ("on_chip", "on_chip", "d", 3, PARTS["rational"], 16),
        ("on_chip", "on_chip", "f", 17, gp.RBF(np.ones(17)), 32),
        ("on_chip", "on_chip", "f", 2, gp.RBF(), 128),
        ("on_chip", "on_chip", "f", 3, first, 16),
        ("sweep", "sweep", "d", 3, PARTS["rational"], 32),
        ("sweep", "sweep", "d", 3, gp.RBF(), 208),
        ("sweep", "sweep", "d", 50, gp.RBF(np.ones(50)), 48),
        ("sweep", "sweep", "f", 3, first, 32),
    ]:
        dtype = np.dtype(real)
        name, source = spelled(layout_of(covariance, n_dims).structure, dtype, dtype)
        yield (
            KernelFile(f"gp/{file}.cu").followed_by(source),
            instance(template, dtype, dtype, n_dims, name, *further),
        )


def formulas():
    """Each kernel that takes a distribution, with every kind of input."""
    from gpustats._latent._cuda.source import source_of as formula_source
    from gpustats._latent.structure import structure_of

    for name in "tracks", "binomial glm", "truncated", "round":
        outline = mixture.Model(WEIGHTS, CASES[name].part).outline
        outline = replace(outline, has_trials=name == "binomial glm", has_offset=name != "round")
        for term in (structure := structure_of(outline)).of_columns:
            sizes = term.width, term.n_predictors, outline.has_offset
            source = formula_source(structure.formulas[term.number], *sizes)
            for file, *arguments in (
                ("prepare_formulas", "Compiled"),
                ("weigh_formulas", "Compiled"),
                (
                    "accumulate",
                    instance("FormulaScore", "Compiled", name != "round"),
                    2,
                    name != "round",
                ),
            ):
                yield (
                    KernelFile(f"latent/{file}.cu").followed_by(source),
                    instance(file, *arguments),
                )


def layouts():
    """Each kernel that takes a state-space model, for a thread, part of a warp, and a block."""
    from gpustats._statespace._cuda.source import layout_source, program_source

    rng = np.random.default_rng(0)
    varying, seasonal = (case(name, rng)[1] for name in ("varying", "sarima"))
    for model, threads, on_chip, option in [
        (varying, 1, True, True),
        (varying, 1, True, False),
        (seasonal, 16, True, True),
        (linear(rng, 33, 5, correlated=False), 64, False, False),
    ]:
        source = layout_source(source_of(model).layout)
        for file, name in (("forward", "filter_series"), ("backward", "smooth_series")):
            arguments = "Layout", threads, on_chip, option
            yield (
                KernelFile(f"statespace/{file}.cu").followed_by(source),
                instance(name, *arguments),
            )
    for name in ("fixed_entries", "varying_entries", "through_entries"):
        source = program_source(varying._outline.program(), name == "through_entries")
        yield KernelFile("statespace/entries.cu").followed_by(source), instance(name, "Compiled")


def series():
    """The series solver's kernels, with every kind of term."""
    from gpustats.gp._cuda.series import kernel_file
    from gpustats.gp._priors import layout_of
    from gpustats.gp._series.terms import expansion_of

    for stored, covariance in zip(("float", "double", "double"), SERIES.values(), strict=True):
        structure = layout_of(covariance, 1).structure
        for name in ("condense_segments", "filter_segments"):
            yield (
                kernel_file(expansion_of(structure, 1), structure),
                instance(name, stored, "Model"),
            )


def densities():
    """Each kernel that takes a user's model of rows: narrow and wide, with a thread and a warp."""
    from gpustats.infer._cuda.source import model_source, stage_source
    from gpustats.infer._problem import Problem

    def of(model, prior=None):
        return Problem.of(model._outline, prior, None, (), True).density

    narrow, counts = (
        of(ROWS["hill"].model(), {"a": smc.Gamma(2)}),
        of(ROWS["overdispersed"].model()),
    )
    wide = of(grouped(40), HYPERPRIORS | {"effect": lambda p: smc.Normal(p.mu, p.tau)})
    for file, source, *arguments in [
        ("climb", model_source(narrow), 1),
        ("climb", model_source(counts), 32),
        ("sum_rows", stage_source(narrow.survey), 1),
        ("sum_rows", stage_source(wide.newton), 32),
        ("map_rows", stage_source(counts.draws)),
        ("map_rows", stage_source(counts.residuals)),
        ("nuts", stage_source(narrow.slopes), 1, True, True),
        ("nuts", stage_source(narrow.slopes), 32, True, False),
        ("nuts", stage_source(wide.slopes), 32, False, True),
    ]:
        yield (
            KernelFile(f"infer/{file}.cu").followed_by(source),
            instance(file, "Compiled", *arguments),
        )


COMPILED = {
    "densities": densities,
    "traced": traced,
    "covariances": covariances,
    "formulas": formulas,
    "layouts": layouts,
    "series": series,
}
FOLDERS = (
    "common",
    "fitting",
    "latent",
    "statespace",
    "normal",
    "mixture",
    "hmm",
    "gp",
    "smc",
    "infer",
)


@pytest.fixture(params=ARCHITECTURES)
def version(request):
    return request.param


@pytest.fixture
def compile_all(version, pytestconfig, monkeypatch):
    """It takes [code, options, instance, architecture] for each job, and returns their errors."""
    if not (folder := pytestconfig.getoption("--compilers")):
        pytest.skip("needs --compilers, which `make test-all` passes")
    monkeypatch.setenv("CUPY_CACHE_DIR", str(ROOT / ".cache" / "cupy"))

    def run(jobs):
        command = Path(folder) / version / "bin" / "python", "-I", HERE / "compile.py"
        done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        answer = json.loads(done.stdout)
        assert "{}.{}.".format(*answer["nvrtc"]).startswith(f"{version}.")
        return answer["errors"]

    return run


@pytest.mark.parametrize("folder", [*FOLDERS, *COMPILED])
def test_the_kernels_compile(cupy, compile_all, version, folder):
    jobs, seen = [], set()
    for file, name in COMPILED[folder]() if folder in COMPILED else of_folder(folder):
        code, options = file._module.code, file._module.options
        if "<" not in name and code in seen:  # Any job compiles all of a file's plain kernels.
            continue
        seen.add(code)
        count = None if "__CUDA_ARCH__ >=" in code else 1
        jobs += [[code, options, name, own] for own in ARCHITECTURES[version][:count]]
    errors = [
        (*job[2:], error) for job, error in zip(jobs, compile_all(jobs), strict=True) if error
    ]
    assert jobs and not errors


def test_what_the_compilers_refuse(compile_all, version):
    """The first shows that errors are seen. The package's options and advice rest on the others."""
    host_code, twice, v100 = compile_all(
        [
            ["__global__ void f() { throw 1; }", [], "f", "75"],
            ["__global__ void f() {}", ["--device-as-default-execution-space"], "f", "75"],
            ["__global__ void f() {}", [], "f", "70"],
        ]
    )
    assert "exception" in host_code
    assert bool(twice) == (version in ("12.0", "12.8")) and bool(v100) == (version == "13")


@pytest.mark.quick
def test_every_kernel_is_listed(cupy):
    names = [name for kernels in (listed, *COMPILED.values()) for _, name in kernels()]
    assert {name.partition("<")[0] for name in names} == quick.all_kernels()
