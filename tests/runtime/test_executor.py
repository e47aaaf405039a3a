import numpy as np
import pytest

from gpustats._runtime import executor, memory, pieces
from gpustats._runtime.call import Call
from gpustats._runtime.executor import Cost
from gpustats.smc._backend import BACKENDS


@pytest.fixture
def call(device, monkeypatch):
    monkeypatch.setattr(pieces, "CPU_PIECE_BYTES", 1000)
    monkeypatch.setattr(memory, "PIECE_BYTES", 1000)
    with Call(BACKENDS, device, False) as opened:
        yield opened


def sizes(spans):
    return [span.stop - span.start for span in spans]


def test_a_piece_fits_the_memory_and_a_launch(call):
    assert sizes(executor.cut(call, 25, Cost(100))) == [10, 10, 5]
    assert sizes(executor.cut(call, 3, Cost(100, per_launch=1))) == [1, 1, 1]
    assert sizes(executor.cut(call, 3, Cost(10**4), least=2)) == [2, 1]
    assert sizes(executor.cut(call, 0, Cost(100))) == [0]


def test_streamed_members_share_a_slice_unless_one_fills_it(call):
    n_rows = np.array([30, 30, 30, 500, *[1] * 12])
    assert sizes(executor.cut_members(call, n_rows, Cost(100))) == [10, 6]
    assert sizes(executor.cut_members(call, n_rows, Cost(100), most_rows=70)) == [2, 1, 1, 10, 2]


@pytest.mark.parametrize("on_host", [False, True])
def test_parts_are_gathered_in_their_places(call, rng, on_host):
    values, order = rng.random((2, 9, 3)), rng.permutation(9)

    def feed(places):
        return places, call.put(values[:, places])

    def work(part):
        return part[0], (part[1], None)

    parts = executor.fed(call, np.split(order, [2, 7]), feed)
    found, absent = executor.gather(parts, work, 9, np if on_host else call.xp, axis=1)
    assert absent is None and (call.fetch(found) == values).all()
