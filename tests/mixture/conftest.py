import pytest

from tests.mixture.problems import TYPES


@pytest.fixture(params=TYPES)
def kind(request):
    return request.param


@pytest.fixture
def routes_taken(cupy, monkeypatch):
    """The names of the routes that the GPU back end is asked to take, in order."""
    from gpustats.mixture import _cuda
    from gpustats.mixture._records import Route

    taken = []

    def recording(primitive):
        return lambda *a: taken.append(Route(a[1].route).name) or primitive(*a)

    for name in ("advance", "score"):
        monkeypatch.setattr(_cuda, name, recording(getattr(_cuda, name)))
    return taken


@pytest.fixture
def tensor_cores(cupy, monkeypatch):
    """Call it with False for a card that has none. With True, it skips the test on such a card."""
    from gpustats.mixture._cuda import iteration

    def have(wanted):
        card = iteration.current_card()
        if wanted and not card.tensor_cores:
            pytest.skip("needs tensor cores")
        monkeypatch.setattr(iteration, "current_card", lambda: card._replace(tensor_cores=wanted))

    return have
