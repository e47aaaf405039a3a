"""Grouping rows by keys of any type, against Python's own stable sort."""

import datetime
import decimal

import numpy as np
import pytest

from gpustats import mixture
from gpustats._runtime import keys

VALUES = {
    "small": np.array([3, -1, 0, 7], np.int8),
    "wide": np.array([2**63 - 1, -(2**63), 2**62 + 1, 2**62, 2**62 + 2]),
    "unsigned": np.array([2**64 - 1, 0, 2**63, 5], np.uint64),
    "floats": np.array([0.0, -0.0, -2.5, -1e-300, 1 + 1e-15, 1.0, np.inf]),
    "bools": np.array([True, False]),
    "text": np.array(["b", "", "ab", "é", "10", "9"]),
    "bytes": np.array([b"b", b"a"]),
    "times": np.array(["2020-01-01", "1960-05-05T01", "2020-01-01T00:00:01"], "M8[ns]"),
    "dates": np.array([datetime.date(2020, 2, 1), datetime.date(1999, 1, 1)]),
    "decimals": np.array([decimal.Decimal("2.5"), decimal.Decimal(-1)]),
    "huge": np.array([10**30, 1, 10**30 + 1], object),
}


def assert_groups(found, items):
    order = sorted(range(len(items)), key=items.__getitem__)
    assert (np.arange(len(items)) if found.order is None else found.order).tolist() == order
    distinct = sorted(set(items))
    assert found.lengths.tolist() == [items.count(item) for item in distinct]
    assert found.codes().tolist() == [distinct.index(item) for item in items]


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_keys_of_any_type(rng, kind, is_sorted):
    by = rng.choice(VALUES[kind], 200)
    by = np.sort(by) if is_sorted else by
    found = keys.grouped(by, "by")
    assert_groups(found, by.tolist())
    assert keys.find(keys.grouped(by[-1:], "by").keys, found.keys) == found.codes()[-1]


def test_several_columns_in_any_form(rng, frame):
    site, year = rng.choice(["x", "b", "k"], 100), rng.integers(1999, 2003, 100)
    pairs = list(zip(site.tolist(), year.tolist(), strict=True))
    table = frame({"site": site, "year": year})
    for by in (table, [table["site"], table["year"]], pairs, (site, year)):
        found = keys.grouped(by, "by")
        assert_groups(found, pairs)
        assert found.keys.tolist() == sorted(set(pairs))
    named = keys.grouped(table, "by").keys
    swapped = keys.grouped(frame({"year": year, "site": site}), "by").keys
    assert named[keys.find(swapped, named)].tolist() == [key[::-1] for key in swapped.tolist()]


def test_categories_sort_by_their_values_in_every_library(pd):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    items = ["m", "z", "a", "m"]
    for by in (
        pd.Series(pd.Categorical(items, ["z", "unused", "m", "a"], ordered=True)),
        pd.Categorical(items),
        pd.Index(items),
        pl.Series(items, dtype=pl.Enum(["z", "unused", "m", "a"])),
        pl.Series(items, dtype=pl.Categorical),
        pa.chunked_array([items]).dictionary_encode(),
        pa.array(items),
    ):
        assert_groups(found := keys.grouped(by, "by"), items)
        assert found.keys.tolist() == ["a", "m", "z"]


def test_keys_that_dlpack_cannot_carry_are_on_the_host():
    class Text(list):
        def __dlpack_device__(self):
            raise TypeError("DataType is not compatible with DLPack spec: string")

    assert keys.grouped(Text("bab"), "by").keys.tolist() == ["a", "b"]


def test_equal_keys_match_across_types():
    assert keys.find(np.array([2.0, 2.5]), np.array([1, 2], np.uint8)).tolist() == [1, -1]
    days = np.array(["2020-01-01", "2020-01-02"], "M8[D]")
    assert keys.find(days[::-1].astype("M8[ns]"), days).tolist() == [1, 0]
    assert keys.find(np.array(["1"]), np.array([1])).tolist() == [-1]


@pytest.mark.parametrize("items", [["a", None, "b"], [1.0, None, 2.0], [1, None, 2]])
def test_a_row_without_a_key_is_named(frame, items):
    with pytest.raises(ValueError, match="by has no key in row 1"):
        keys.grouped(frame({"key": items})["key"], "by")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"by": "key"}, TypeError, "a key for each row"),
        ({"by": [1, 2]}, ValueError, r"x has shape \(4,\), but by has 2 keys"),
        ({"by": [1, "a", 1, "a"]}, TypeError, "cannot be sorted"),
        ({"by": [1] * 4, "lengths": [4]}, ValueError, "only one of them"),
        ({"by": np.ma.array([1] * 4, mask=[0, 0, 1, 0])}, ValueError, "no key in row 2"),
    ],
)
def test_bad_keys(options, error, message):
    with pytest.raises(error, match=message):
        mixture.fit([0.0, 1, 2, 3], 1, **options)
