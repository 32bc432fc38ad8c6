import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastopt import split

ROWS = np.arange(100)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [80, 10, 10]),
        ({"validation": 0.29, "test": 0.07}, [64, 29, 7]),
        ({"validation": 1, "test": 0}, [99, 1, 0]),
        ({"validation": 0.0, "test": 0.001}, [99, 0, 1]),
    ],
)
def test_parts_partition_rows(options, sizes):
    parts = split(ROWS, **options)
    assert list(map(len, parts)) == sizes and sorted(np.concatenate(parts)) == list(ROWS)


def test_test_set_depends_only_on_seed():
    assert np.array_equal(split(ROWS).test, split(ROWS, validation=0.3).test)
    assert not np.array_equal(split(ROWS).test, split(ROWS, seed=1).test)


def test_unshuffled_parts_are_consecutive():
    assert np.array_equal(np.concatenate(split(ROWS, shuffle=False)), ROWS)


def test_frame_preserves_index_and_dtypes():
    frame = pd.DataFrame({"row": ROWS, "name": ROWS.astype(str)}, index=ROWS[::-1])
    part = split({"frame": frame, "rows": ROWS}).validation
    pd.testing.assert_frame_equal(part["frame"], frame.iloc[part["rows"]])


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(4, 200), min_size=1, max_size=8), st.integers(0, 99))
def test_stratified_parts_preserve_class_proportions(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    parts = split(np.arange(len(labels)), validation=0.2, test=0.25, stratify=labels, seed=seed)
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    for part in parts:
        actual_counts = np.bincount(labels[part], minlength=len(counts))
        assert abs(actual_counts - np.multiply(counts, len(part) / len(labels))).max() <= 2


def test_rare_classes_are_distributed_randomly():
    # With fixed offsets, classes with a single row would never be in the test set.
    labels = np.minimum(ROWS, 30)
    fractions = [np.mean(split(labels, test=0.2, stratify=labels, seed=seed).test < 30) for seed in range(50)]
    assert np.mean(fractions) == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("labels", [pd.Series(["a", None] * 50), np.eye(2)[ROWS % 2], [True, False] * 50])
def test_stratify_accepts_any_label_type(labels):
    assert (split(ROWS, stratify=labels).test % 2).sum() == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": 0.5, "test": 0.5}, "leaves none to train on"),
        ({"test": -1}, "test must be at least 0"),
        ({"test": 20.0}, "test must be in"),
        ({"stratify": ROWS[1:]}, "stratify has shape"),
        ({"stratify": ROWS, "shuffle": False}, "cannot be stratified"),
    ],
)
def test_invalid_split_raises(options, message):
    with pytest.raises(ValueError, match=message):
        split(ROWS, **options)


def test_row_subset_supports_array_methods(tmp_path):
    x = np.arange(60.0).reshape(20, 3)
    np.save(tmp_path / "x.npy", x)
    part, expected = (split(data).train for data in (np.load(tmp_path / "x.npy", mmap_mode="r"), x))
    assert (part.size, part.nbytes) == (expected.size, expected.nbytes)
    np.testing.assert_array_equal(
        part.T @ (part - part.mean(axis=0)), expected.T @ (expected - expected.mean(0))
    )
    with pytest.raises(ValueError, match="read-only"):
        part.fill(0)
