import pytest


@pytest.fixture(params=[(1, 1), (32, 1), (32, 3)], ids=["threads", "warps", "spread"])
def plan(request, cupy, monkeypatch):
    """Each way in which the GPU shares out a member's rows, whatever the sizes."""
    from gpustats.infer._cuda.rows import Plan

    monkeypatch.setattr(Plan, "of", lambda *_: Plan(*request.param))
    monkeypatch.setattr(Plan, "passes_a_launch", lambda *_: 3)
