import numpy as np
import pytest

from gpustats._runtime import executor, memory, pieces, slices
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


def test_a_recursion_carries_its_state_through_segments_and_back(call, rng):
    """The state is each member's number plus the sum of its values so far."""
    counts = np.array([7, 2, 12, 5, 1])
    values, firsts = rng.integers(9, size=counts.sum()), counts.cumsum() - counts
    segments, running = slices.segments(counts, 12, longest=3), np.r_[0, values.cumsum()]

    def state_at(members, steps):
        return members + running[firsts[members] + steps] - running[firsts[members]]

    def advance(segment, rows, state):
        ends = state + np.add.reduceat(call.fetch(rows), segment.counts.cumsum() - segment.counts)
        return ends, call.send(ends)

    recursion = executor.Recursion(
        lambda segment: call.put(values[segment.among(firsts)]), lambda own: own.members, advance
    )
    for own, ends, _ in executor.onwards(call, segments, recursion):
        assert (ends == state_at(own.members, own.start + own.counts)).all()
    back = [*executor.backwards(call, segments, recursion)]
    assert [own.start for own, *_ in back] == [own.start for own in segments[::-1]]
    for own, rows, state, following in back:
        assert (call.fetch(rows) == values[own.among(firsts)]).all()
        assert (state == state_at(own.members, own.start)).all()
        going = state_at(own.members[~own.last], own.start + 3)
        assert following is None if own.last.all() else (following == going).all()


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
