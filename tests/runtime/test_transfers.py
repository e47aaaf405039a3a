"""Large arrays on their way to the card and back."""

import threading

import numpy as np
import pytest

from gpustats._runtime import slices, transfers

FORMS = {
    "plain": lambda x: x,
    "fortran": np.asfortranarray,
    "backwards": lambda x: x[::-1, :, ::-2],
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "integers": lambda x: (100 * x).astype(np.int16),
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "long rows": lambda x: x.reshape(2, -1)[:, 1:],
}


@pytest.fixture
def x(cupy, rng, monkeypatch):
    """An array of a few hundred blocks, and several stretches."""
    monkeypatch.setattr(transfers, "WORTH_STAGING", 1)
    monkeypatch.setattr(transfers, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(transfers, "LOCKED_BYTES", 2**18)
    monkeypatch.setattr(transfers, "_lanes", threading.local())
    return rng.standard_normal((202, 61, 13))


def is_pinned(cupy, array):
    runtime = cupy.cuda.runtime
    return runtime.pointerGetAttributes(array.ctypes.data).type == runtime.memoryTypeHost


@pytest.mark.parametrize("form", FORMS)
def test_any_array_arrives_whole_and_cast(x, dtype, form):
    given = FORMS[form](x)
    found = transfers.upload(given, np.dtype(dtype))
    assert found.dtype == dtype and found.flags.c_contiguous
    np.testing.assert_array_equal(found.get(), given.astype(dtype))


def test_a_download_fills_its_place_and_no_more(cupy, x):
    out = np.zeros((202, 70, 13))
    transfers.download(cupy.asarray(x), out[:, 4:65])
    np.testing.assert_array_equal(out, np.pad(x, [(0, 0), (4, 5), (0, 0)]))
    np.testing.assert_array_equal(transfers.download(cupy.asarray(x).T), x.T)


@pytest.mark.cuda_error
def test_a_locked_array_goes_without_a_copy_and_is_released(cupy, x, monkeypatch):
    with pytest.raises(KeyboardInterrupt), transfers.locked(x), transfers.locked(x):
        assert is_pinned(cupy, x) and is_pinned(cupy, x[-1])
        monkeypatch.setattr(transfers, "_share_out", None)
        np.testing.assert_array_equal(transfers.upload(x[3:]).get(), x[3:])
        raise KeyboardInterrupt
    assert not is_pinned(cupy, x) and not is_pinned(cupy, x[-1])


@pytest.mark.cuda_error
def test_an_array_that_is_locked_in_part_still_arrives(x):
    with transfers.locked(x[:10]):
        np.testing.assert_array_equal(transfers.upload(x).get(), x)


def test_a_file_is_not_locked(cupy, x, tmp_path):
    np.save(tmp_path / "x.npy", x)
    mapped = np.asarray(np.load(tmp_path / "x.npy", "r"))
    with transfers.locked(mapped):
        assert not is_pinned(cupy, mapped)
        np.testing.assert_array_equal(transfers.upload(mapped).get(), x)


def test_the_next_uploads_begin_while_a_result_is_in_use_and_errors_come_in_turn(x):
    begun = [threading.Event() for _ in range(6)]

    def upload(i):
        begun[i].set()
        return transfers.upload(x[[0, 1, 2, 3, 4][i]])

    results = transfers.ahead(upload, range(6))
    for i in range(5):
        np.testing.assert_array_equal(next(results).get(), x[i])
        assert begun[i + 1].wait(60) and not any(later.is_set() for later in begun[i + 3 :])
    with pytest.raises(IndexError):
        next(results)


@pytest.mark.gpu
def test_a_download_waits_for_the_kernels_of_its_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        values = cupy.zeros(2**25, np.float32)
        for _ in range(200):
            values += 1
        assert (transfers.download(values) == 200).all()


@pytest.mark.parametrize(("most_rows", "longest"), [(1, 9), (7, 3), (20, 100), (1000, 4)])
def test_segments_cover_every_row_once_and_in_order(rng, most_rows, longest):
    counts, done = rng.choice([0, 1, 4, 8, 45], 30), np.zeros(30, int)
    segments = slices.segments(counts, most_rows, longest)
    for segment in segments:
        assert segment.counts.sum() <= most_rows and segment.counts.max() <= longest
        assert (done[segment.members] == segment.start).all()
        done[segment.members] += segment.counts
        assert (segment.last == (done == counts)[segment.members]).all()
    assert (done == counts).all()
    assert np.concatenate([segment.members[segment.last] for segment in segments]).size == 30


@pytest.mark.parametrize("firsts", [[0, 3, 5], [5, 5, 5], [40, 0, 17]])
def test_runs_are_taken_without_the_rows_between(firsts):
    firsts, counts = np.array(firsts), np.array([3, 2, 4])
    index, starts = slices.covering(firsts, counts)
    rows = np.arange(50)[index]
    assert len(rows) <= 9
    assert rows[slices.row_numbers(starts, counts)].tolist() == [
        first + i for first, count in zip(firsts, counts, strict=True) for i in range(count)
    ]
