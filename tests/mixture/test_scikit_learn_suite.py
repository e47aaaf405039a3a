"""The installed scikit-learn's own tests of GaussianMixture, pointed at ours."""

import inspect
import re
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.mixture.tests import test_gaussian_mixture as suite

from gpustats import NumericalError
from gpustats.mixture import GaussianMixture
from tests.processes import ROOT

# These compare a message word for word. They run with only its class compared.
WORDING = {
    "test_check_means",
    "test_check_precisions",
    "test_check_weights",
    "test_gaussian_mixture_fit_convergence_warning",
    "test_regularisation",
    "test_sample",
}
# It fits a component to one row with reg_covar=0, and counts on rounding to leave a variance.
REFUSED = "test_gaussian_mixture_setting_best_params"
PRIVATE_NAME = re.compile(r"\b_(estimate|compute|n_param|initialize|calculate|array_api)|array_api")

pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore::gpustats.NumericalWarning"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

for _name, _test in vars(suite).items():
    _source = inspect.getsource(_test) if _name.startswith("test_") else ""
    if "GaussianMixture(" in _source and not PRIVATE_NAME.search(_source) and _name != REFUSED:
        globals()[_name] = _test


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_our_class(request, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", request.param)
    monkeypatch.setattr(suite, "GaussianMixture", GaussianMixture)
    if request.function.__name__ in WORDING:
        by_class = SimpleNamespace(
            raises=lambda kind, match: pytest.raises(kind),
            warns=lambda kind, match: pytest.warns(kind),
        )
        monkeypatch.setattr(suite, "pytest", by_class)


@pytest.fixture(params=[np.float32, np.float64])
def global_dtype(request):
    return request.param


@pytest.fixture
def global_random_seed():
    return 42


def test_a_variance_of_zero_is_refused():
    with pytest.raises(NumericalError, match="singular"):
        getattr(suite, REFUSED)()


def test_the_suite_was_found_and_the_migration_page_names_the_exceptions():
    assert sum(name.startswith("test_") for name in globals()) > 25
    page = (ROOT / "docs" / "migration.md").read_text()
    assert all(f"`{name}`" in page for name in (*WORDING, REFUSED))
