import pytest

from gpustats.hmm import _plans
from gpustats.hmm._records import MOST_STATES_CUT


@pytest.fixture
def cut(monkeypatch):
    """Call it to cut sequences of more than a few steps into chunks, or none at all."""

    def set_cutting(longest_whole=5, chunk=3):
        def cutting(lengths, demands):
            return (longest_whole, chunk) if demands.n_states <= MOST_STATES_CUT else (10**9, 0)

        monkeypatch.setattr(_plans, "cutting", cutting)
        monkeypatch.setattr(_plans, "_FAN_IN", 3)
        _plans.plans_for.cache_clear()

    yield set_cutting
    _plans.plans_for.cache_clear()


@pytest.fixture(params=["whole", "cut"])
def regime(request, cut):
    cut(10**9) if request.param == "whole" else cut(3, 2)
    return request.param


@pytest.fixture
def fast_only(monkeypatch, device):
    """Without the recursions in logs, or a fast pass that always gave up would go unnoticed."""
    if device == "cuda":
        for name in ("_FORWARD_IN_LOGS", "_SMOOTH_IN_LOGS"):
            monkeypatch.setattr(f"gpustats.hmm._cuda.kernels.{name}", lambda *_: lambda *_, **__: 0)
    else:
        monkeypatch.setattr("gpustats.hmm._reference.recursions._in_logs", None)
