import pytest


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
