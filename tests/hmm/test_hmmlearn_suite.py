"""The installed hmmlearn's own tests of its five classes, pointed at ours."""

import importlib
import inspect
import re

import numpy as np
import pytest

from gpustats import hmm
from tests.processes import ROOT

pytest.importorskip("hmmlearn")

FILES = [
    "categorical_hmm",
    "gaussian_hmm",
    "gmm_hmm_multisequence",
    "gmm_hmm_new",
    "multinomial_hmm",
    "poisson_hmm",
]
with np.errstate():  # Importing them changes NumPy's setting.
    MODULES = [importlib.import_module(f"hmmlearn.tests.test_{name}") for name in FILES]
PRIVATE_NAME = re.compile(r"\._[a-z]")
# It asks for an error where scaling underflows, and we give the answer.
EXCEPTIONS = {("test_underflow_from_scaling", "scaling")}

pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore::gpustats.NumericalWarning"),
]


def _is_private(test):
    return bool(PRIVATE_NAME.search(inspect.getsource(test)))


for _module in MODULES:
    for _name, _found in vars(_module).items():
        if _name.startswith("Test"):
            _tests = {
                name: getattr(_found, name) for name in dir(_found) if name.startswith("test")
            }
            _hidden = {name: None for name, test in _tests.items() if _is_private(test)}
            globals()[_name] = type(_name, (_found,), _hidden)
        elif _name.startswith("test_") and not _is_private(_found):
            globals()[_name] = _found


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_our_classes(request, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", request.param)
    for module in MODULES:
        for name, ours in (("hmm", hmm), ("GMMHMM", hmm.GMMHMM)):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, ours)
    if request.param == "cpu" and request.node.originalname == "test_criterion":
        request.getfixturevalue("small_races")  # It fits several models with too many states.
    np.random.seed(0)  # noqa: NPY002  (They draw from the global generator.)
    if (
        request.node.originalname,
        request.node.callspec.params.get("implementation"),
    ) in EXCEPTIONS:
        request.applymarker(pytest.mark.xfail(strict=True, reason="see docs/migration.md"))


def test_the_suite_was_found_and_the_migration_page_names_the_exceptions():
    assert sum(name.startswith("Test") for name in globals()) > 10
    page = (ROOT / "docs" / "migration.md").read_text()
    assert all(f"`{name}`" in page for name, _ in EXCEPTIONS)
