"""The installed scikit-learn's own tests of GaussianProcessRegressor, pointed at ours."""

from types import SimpleNamespace

import pytest
from sklearn.gaussian_process.tests import test_gpr as suite

from gpustats.gp import GaussianProcessRegressor
from tests.processes import ROOT

# These compare a message word for word. They run with only its class compared.
WORDING = {"test_gpr_correct_error_message", "test_gpr_fit_error", "test_n_targets_error"}

pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore::gpustats.NumericalWarning", "ignore:gpustats cannot"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn"),
]

globals().update({name: test for name, test in vars(suite).items() if name.startswith("test_")})


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_our_class(request, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", request.param)
    monkeypatch.setattr(suite, "GaussianProcessRegressor", GaussianProcessRegressor)
    if request.function.__name__ in WORDING:
        by_class = SimpleNamespace(raises=lambda kind, match: pytest.raises(kind))
        monkeypatch.setattr(suite, "pytest", by_class)


def test_the_suite_was_found_and_the_migration_page_names_the_exceptions():
    assert sum(name.startswith("test_") for name in globals()) > 25
    page = (ROOT / "docs" / "migration.md").read_text()
    assert all(f"`{name}`" in page for name in WORDING)
