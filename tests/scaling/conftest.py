import contextlib
import gc
import pkgutil

import numpy as np
import pytest

from gpustats._runtime import detection, device, launch
from tests.results import assert_same


def forget_plans():
    for name in (
        "_reparameterised.passes._demands",
        "_reparameterised._cuda.plans._plan",
        "_reparameterised._cuda.draws._plan_draws",
        "hmm._plans.plans_for",
        "gp._plans._kept",
        "smc._cuda.filtering._plan",
    ):
        pkgutil.resolve_name(f"gpustats.{name}").cache_clear()


@pytest.fixture
def short_launches(other_card, monkeypatch):
    """Call it to make a few steps, rows or members count as a long launch."""

    def shorten():
        for name, value in {
            "_reparameterised.passes._MOST_PRODUCTS": 300,
            "mixture._cuda.launches.MOST_PRODUCTS": 2000,
            "hmm._opening.MOST_PRODUCTS": 8000,
            "hmm._opening.MOST_IN_TURN": 10**5,
            "gp._plans.MOST_PRODUCTS": 1,
            "smc._filters.SURELY_SHORT": 0,
            "smc._filters._PARTICLES_CARRIED": 200,
            "smc._cuda.filtering.MOST_MOVES": 2**19,
        }.items():
            monkeypatch.setattr(f"gpustats.{name}", value)
        other_card(speed32=1, speed64=1)

    return shorten


@pytest.fixture
def other_card(cupy, monkeypatch):
    """Call it to plan all later work for a card that differs in those fields."""

    def pretend(**fields):
        card = device.current_card()._replace(**fields)
        monkeypatch.setattr(device, "_card", lambda _: card)
        forget_plans()

    yield pretend
    forget_plans()


@pytest.fixture
def leave_free(cupy):
    """Call it to limit CuPy's pool to so many more bytes than are in use."""
    pool, ballast = cupy.get_default_memory_pool(), []

    def limit(n_bytes):
        gc.collect()
        pool.free_all_blocks()
        # Earlier tests leave gaps in blocks that the pool cannot give back.
        pool.set_limit(size=pool.total_bytes())
        for size in 2 ** np.arange(36, 15, -1):
            with contextlib.suppress(MemoryError):
                while pool.free_bytes() >= size:
                    ballast.append(cupy.cuda.alloc(int(size)))
        pool.set_limit(size=pool.total_bytes() + n_bytes)

    yield limit
    pool.set_limit(size=0)
    ballast.clear()


@pytest.fixture
def launches(cupy, monkeypatch):
    """A list that grows by one with each launch."""
    detection.gpu_problem()  # The first question launches a probe.
    made, launch_it = [], launch.Kernel.__call__

    def counted(*arguments, **options):
        made.append(None)
        launch_it(*arguments, **options)

    monkeypatch.setattr(launch.Kernel, "__call__", counted)
    return made


@pytest.fixture
def same_in_slices(small_card, launches):
    """Holds `call(device="cuda")` on a card with that much memory to its answer on a large one."""

    def check(call, free_bytes, dtype=np.float64):
        expected, before = call(device="cuda"), len(launches)
        uploads = small_card(free_bytes)
        found = call(device="cuda")
        assert len(launches) > 2 * before, "it was not cut"
        assert_same(found, expected, dtype)
        return uploads

    return check
