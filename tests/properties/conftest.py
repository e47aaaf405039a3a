import pytest

from tests import hardware
from tests.properties.cases import ASKED


@pytest.fixture
def where(device, monkeypatch):
    """The default device. The emulator builds for every shape, so it runs only in a search."""
    if device == "cuda" and not (hardware.REAL_GPU or ASKED):
        pytest.skip("needs a real GPU, or GPUSTATS_EXAMPLES")
    monkeypatch.setenv("GPUSTATS_DEVICE", device)
