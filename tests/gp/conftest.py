import pytest

from tests import hardware
from tests.gp.problems import EXPRESSIONS, PARTS


@pytest.fixture(params=["cpu", "auto", "cusolver"])
def where(request):
    """The options for the reference and for each solver."""
    if request.param == "cpu":
        return {"device": "cpu"}
    request.getfixturevalue("cupy")
    return {"device": "cuda", "solver": request.param}


@pytest.fixture(params=[*PARTS, *EXPRESSIONS])
def covariance(request, where):
    """For three columns. The expressions hold every part, so the emulator builds only those."""
    if request.param in PARTS and where["device"] == "cuda" and not hardware.REAL_GPU:
        pytest.skip("needs a real GPU")
    return (PARTS | EXPRESSIONS)[request.param]
