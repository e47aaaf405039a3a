import pytest

from tests.mixture.problems import TYPES


@pytest.fixture(params=TYPES)
def kind(request):
    return request.param


@pytest.fixture
def paths_taken(cupy, monkeypatch):
    """The names of the precision paths that the GPU back end is asked to take, in order."""
    from gpustats.mixture import _cuda
    from gpustats.mixture._records import PrecisionPath

    taken, names = (
        [],
        {number: name for name, number in vars(PrecisionPath).items() if name.isupper()},
    )

    def recording(primitive):
        return lambda *a: taken.append(names[a[1].path]) or primitive(*a)

    for name in ("advance", "score"):
        monkeypatch.setattr(_cuda, name, recording(getattr(_cuda, name)))
    return taken


@pytest.fixture
def tensor_cores(cupy, monkeypatch):
    """Call it with False for a card that has none. With True, it skips the test on such a card."""
    from gpustats.mixture._cuda import densities

    def have(wanted):
        card = densities.current_card()
        if wanted and not card.tensor_cores:
            pytest.skip("needs tensor cores")
        card = card._replace(tensor_cores=wanted, fast_float64=wanted)
        monkeypatch.setattr(densities, "current_card", lambda: card)

    return have
