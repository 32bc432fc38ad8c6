import mmap
import re
import tracemalloc
from collections import namedtuple
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import fastopt
from fastopt import split
from fastopt.training import memory_maps

X = np.arange(60.0).reshape(20, 3)
SHUFFLED = np.random.default_rng(0).permutation(20)


def collect_batches(data, transform=lambda batch: batch, **options):
    batches = []

    def record_batch(w, batch):
        batches.append(transform(batch))
        return 0.0, w

    fastopt.fit(record_batch, fastopt.SGD(np.zeros(1)), data, **{"epochs": 1, "batch_size": 8, **options})
    return batches


def create_memory_map(array, directory):
    np.save(directory / "x.npy", array)
    return np.load(directory / "x.npy", mmap_mode="r")


DATA_FACTORIES = {
    "fortran": lambda _: np.asfortranarray(X),
    "strided": lambda _: np.repeat(X, 2, axis=0)[::2],
    "list": lambda _: X.tolist(),
    "matrix": lambda _: X.view(np.matrix),
    "memory map": lambda directory: create_memory_map(X, directory),
    "frame": lambda _: pd.DataFrame(X, index=SHUFFLED),
    "polars frame": lambda _: pl.DataFrame(X),
    "mixed frame": lambda _: pd.DataFrame(X, index=["a"] * 20).astype({0: "Int64", 1: "category", 2: object}),
    **{
        kind.__name__: lambda _, kind=kind: kind(X)
        for kind in (
            sparse.coo_matrix,
            sparse.coo_array,
            sparse.csc_array,
            sparse.csr_matrix,
            sparse.lil_array,
        )
    },
}


@pytest.mark.parametrize("kind", DATA_FACTORIES)
@pytest.mark.parametrize("batch_size", [None, 1, 8])
@pytest.mark.parametrize("prepare", [lambda data: data, lambda data: split(split(data).train).train])
def test_all_data_types_yield_equal_batches(kind, batch_size, prepare, tmp_path):
    data = DATA_FACTORIES[kind](tmp_path), pd.Series(np.arange(20), index=SHUFFLED[::-1])
    expected = collect_batches(prepare((X, np.arange(20))), batch_size=batch_size)
    for (x, y), (expected_x, expected_y) in zip(
        collect_batches(prepare(data), batch_size=batch_size), expected, strict=True
    ):
        assert type(y) is np.ndarray and (type(x) is np.ndarray or x.format == "csr")
        np.testing.assert_array_equal(x.toarray() if sparse.issparse(x) else x, expected_x, strict=True)
        np.testing.assert_array_equal(y, expected_y)
        np.testing.assert_array_equal(expected_x, X[y])


def test_batches_preserve_data_structure():
    Pair = namedtuple("Pair", "x weights")
    batch = collect_batches({"pair": Pair(X, None), "text": pd.Series(list("ab") * 10)}, shuffle=False)[-1]
    assert batch["pair"].x.shape == (4, 3) and batch["pair"].weights is None
    assert batch["text"].tolist() == list("abab")


def test_frame_converts_booleans_and_missing_values_to_float():
    frame = pd.DataFrame({"a": np.float32([0.5, 1]), "b": [True, False], "c": pd.array([True, None])})
    np.testing.assert_array_equal(
        collect_batches(frame, shuffle=False)[0], np.float32([[0.5, 1, 1], [1, 0, np.nan]]), strict=True
    )


@pytest.mark.parametrize(
    "series",
    [
        pd.Series(pd.Categorical([1, None])),
        pd.Series(pd.Categorical([True, None])),
        pd.Series([1, None], dtype="Int8"),
        pd.Series([True, None]),
        pd.Series([1, pd.NA]),
        pl.Series([True, None]),
        pl.Series([1, None]),
        pl.Series([Decimal(1), None]),
    ],
    ids=lambda series: str(series.dtype),
)
@pytest.mark.parametrize("other", [[3, 4], [True, False], [0.5, 1.5]])
def test_missing_values_become_nan(series, other):
    frame = (pd if isinstance(series, pd.Series) else pl).DataFrame({"a": series, "b": other})
    series_batch, frame_batch = collect_batches((series, frame), shuffle=False)[0]
    assert series_batch.dtype.kind == frame_batch.dtype.kind == "f"
    np.testing.assert_array_equal(series_batch, [1, np.nan])
    np.testing.assert_array_equal(frame_batch, np.transpose([[1, np.nan], other]))


def test_split_preserves_polars_columns():
    part = split(pl.DataFrame({"row": range(20), "text": list("ab") * 10})).train
    assert part["row"].to_list() == split(np.arange(20)).train.tolist()
    assert collect_batches(part.to_dict(), shuffle=False)[0]["text"].tolist() == part["text"][:8].to_list()


def test_loss_function_cannot_modify_data():
    data = X.copy()
    collect_batches(data, lambda batch: batch.fill(0), shuffle=False)
    with pytest.raises(ValueError, match="read-only"):
        collect_batches(data, lambda batch: batch.fill(0), batch_size=None)
    assert np.array_equal(data, X) and data.flags.writeable


def test_rows_of_large_memory_map_are_prefetched(monkeypatch):
    class RecordingMmap(mmap.mmap):
        def madvise(self, option, start, length):
            end_offsets.append(start + length)
            super().madvise(option, start, length)

    end_offsets, row_bytes = [], 5000
    data = np.ndarray((20, row_bytes), np.uint8, RecordingMmap(-1, 128 + 20 * row_bytes), offset=128)
    data[...] = np.arange(20)[:, None]
    assert len(collect_batches(data)) == 3 and not end_offsets
    monkeypatch.setattr(memory_maps, "get_page_cache_limit", lambda: 0)
    rows = np.concatenate(collect_batches(memory_maps.RowSubset(data[2:], np.arange(5, 18))))[:, -1].tolist()
    assert sorted(rows) == list(range(7, 20)) and end_offsets == [128 + (row + 1) * row_bytes for row in rows]


@pytest.mark.parametrize("order", "CF")
def test_memory_map_is_not_read_entirely(order, tmp_path):
    data = create_memory_map(np.ones((2000, 1000), order=order), tmp_path)
    tracemalloc.start()
    try:
        train, validation, _ = split(data)
        rows = collect_batches(train, len, validation=validation), collect_batches(data, len, validation=0.5)
        assert train[:, 3].shape == (1600,)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert list(map(sum, rows)) == [1800, 2000] and peak < data.nbytes / 16


@pytest.mark.parametrize(
    "index",
    [3, -1, np.s_[2:9:2], [4, 0], np.s_[:, 1], np.s_[..., :2], np.s_[2, 1], np.s_[[1, 2], [0, 2]]],
    ids=str,
)
def test_row_subset_indexes_like_array(index, tmp_path):
    part, expected = split(create_memory_map(X, tmp_path)).train, split(X).train
    np.testing.assert_array_equal(part[index], expected[index], strict=True)
    np.testing.assert_array_equal(part == 3, expected == 3)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, X[:5]), "data[1] has 5 rows, but data[0] has 20"),
        ([X, X], "pass a tuple such as (x, y)"),
        ({"x": X, "rate": 0.5}, "data['rate'] is a float, which has no rows"),
        (iter([X]), "which has no rows"),
        (([[1], [1, 2]],), "data[0] cannot be read as an array"),
        (X[:0], "data has no rows"),
        (None, "data has no rows"),
        (pd.DataFrame({"age": [1.0], "town": ["7"]}), "data['town'] has dtype"),
        (pl.DataFrame({"age": [1.0], "town": ["7"]}), "data['town'] has dtype"),
        (pl.DataFrame({"age": [1.0], "born": [date(2000, 1, 1)]}), "data['born'] has dtype"),
    ],
)
def test_invalid_data_raises(data, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        collect_batches(data)


def test_self_referential_data_raises():
    data = {}
    data["again"] = data
    with pytest.raises(ValueError, match="nested more than 64"):
        collect_batches(data)


def test_missing_booleans_become_nan():
    def check_batch(params, batch):
        np.testing.assert_array_equal(batch, np.float32([1, np.nan, 0]), strict=True)
        return 0.0, None

    flags = pd.Series([True, None, False], dtype="boolean")
    assert fastopt.fit(check_batch, fastopt.SGD(np.zeros(1)), flags, epochs=1, shuffle=False).epochs == 1
