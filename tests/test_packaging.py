import shutil
import subprocess

import pytest

from tests.processes import ROOT, output_of

FIND_KERNELS = """
import gpustats
from gpustats._runtime.launch import KERNELS
print(KERNELS)
print(*sorted(path.relative_to(KERNELS).as_posix() for path in KERNELS.glob("*/*.cu*")))
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy, so that building leaves nothing behind."""
    copy = tmp_path / "checkout"
    for folder in ("gpustats", "kernels"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


def wheel_by_way_of_an_sdist(checkout):
    output_of("-m", "build", "--no-isolation", cwd=checkout)
    return next(checkout.glob("dist/*.whl"))


def git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run(["git", *command], cwd=checkout, check=True, capture_output=True)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [wheel_by_way_of_an_sdist, git_url])
def test_an_installed_copy_finds_its_kernels(checkout, tmp_path, source):
    site, alone = tmp_path / "site", ("--no-deps", "--no-index", "--no-build-isolation")
    output_of("-m", "pip", "install", *alone, "--target", site, source(checkout), cwd=tmp_path)
    folder, files = output_of("-c", FIND_KERNELS, cwd=tmp_path, path=site).splitlines()
    assert folder == str(site / "gpustats" / "kernels")
    kernels = ROOT / "kernels"
    assert files.split() == sorted(p.relative_to(kernels).as_posix() for p in kernels.glob("*/*"))
    for module in (ROOT / "gpustats").rglob("*.py"):
        assert (site / module.relative_to(ROOT)).exists()
    assert output_of("-m", "gpustats", cwd=tmp_path, path=site).count(" ok\n") == 7
