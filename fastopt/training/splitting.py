"""Splitting of a data set into training, validation and test sets."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastopt._core.dtypes import Array
from fastopt._core.validation import check_bool, check_decay, check_integer, check_seed
from fastopt.training.dataset import map_leaves, validate_data
from fastopt.training.frames import is_frame, take_rows
from fastopt.training.memory_maps import RowSubset


class Split(NamedTuple):
    """The result of [`split`][fastopt.split]. Each part has the structure of the data."""

    train: Any
    validation: Any
    test: Any


Split.__module__ = "fastopt"


def split(
    data: Any,
    *,
    validation: float = 0.1,
    test: float = 0.1,
    stratify: ArrayLike | None = None,
    shuffle: bool = True,
    seed: int = 0,
) -> Split:
    """Divide the rows into three disjoint parts.

    DataFrames and Series keep their type and index, and sparse matrices become CSR. The parts of a memory map
    stay on disk until they are indexed. The test rows do not depend on `validation`.

    Args:
        data: An array-like, or tuples and dicts of them, as for [`fit`][fastopt.fit].
        validation: A float is a fraction of the rows, and an int a number of rows.
        test: The size of the test set, in the same form.
        stratify: A label for each row. Every part gets each label in proportion.
        shuffle: With False the parts are consecutive and in order, as for a time series.
        seed: The seed of the shuffle.

    Examples:
        >>> x, y = np.zeros((100, 3)), np.arange(100) % 2
        >>> train, validation, test = fastopt.split((x, y), validation=0.2, test=10, stratify=y)
        >>> train[0].shape, validation[0].shape, int(test[1].sum())
        ((70, 3), (20, 3), 5)
    """
    data, row_count = validate_data(data, "data")
    parts = split_indices(row_count, validation, test, stratify, check_bool("shuffle", shuffle), seed)
    return Split(*(map_leaves(partial(_select_rows, indices), data, "data") for indices in parts))


def split_indices(
    row_count: int, validation: float, test: float, stratify: ArrayLike | None, shuffle: bool, seed: int
) -> list[Array]:
    """Return the row indices of the training, validation and test sets."""
    validation_count = _to_row_count("validation", validation, row_count)
    test_count = _to_row_count("test", test, row_count)
    holdout_count = validation_count + test_count
    if holdout_count >= row_count:
        raise ValueError(f"holding out {holdout_count:,} of {row_count:,} rows leaves none to train on")
    boundaries = [row_count - holdout_count, row_count - test_count]
    rng = np.random.default_rng(check_seed("seed", seed))
    order = rng.permutation(row_count) if shuffle else np.arange(row_count)
    if stratify is None:
        return np.split(order, boundaries)
    if not shuffle:
        raise ValueError("consecutive parts cannot be stratified; remove stratify or shuffle=False")
    positions = _interleave_labels(_encode_labels(stratify, row_count)[order], rng)
    return [order[np.sort(part)] for part in np.split(positions, boundaries)]


def _to_row_count(name: str, size: float, total_rows: int) -> int:
    if isinstance(size, int | np.integer):
        return check_integer(name, size)
    fraction = check_decay(name, size)
    return max(1, round(fraction * total_rows)) if fraction else 0


def _encode_labels(stratify: ArrayLike, row_count: int) -> Array:
    """Return integer class codes of shape (row_count,), from 0 to the number of classes - 1."""
    labels = np.asarray(stratify)
    if labels.shape[:1] != (row_count,):
        raise ValueError(f"stratify has shape {labels.shape}, but data has {row_count:,} rows")
    # An object array may mix strings with missing values, and then cannot be sorted.
    labels = labels.astype(str) if labels.dtype == object else labels
    return np.unique(labels, return_inverse=True, axis=0 if labels.ndim > 1 else None)[1].ravel()


def _interleave_labels(codes: Array, rng: np.random.Generator) -> Array:
    """Return a permutation that spaces each class evenly, so that every slice of it is stratified."""
    class_sizes = np.bincount(codes)
    class_starts = np.repeat(class_sizes.cumsum() - class_sizes, class_sizes)
    rank_in_class = np.empty(len(codes))
    rank_in_class[np.argsort(codes, kind="stable")] = np.arange(len(codes)) - class_starts
    # Without a random offset for each class, all rare classes would be sorted to the middle.
    offsets = rng.random(len(class_sizes))
    return np.argsort((rank_in_class + offsets[codes]) / class_sizes[codes], kind="stable")


def _select_rows(indices: Array, leaf: Any, path: str) -> Any:
    # Rows that are no larger than their indices, such as labels, are cheaper to read than to reference.
    if isinstance(leaf, RowSubset | np.memmap) and leaf[:1].nbytes > indices.itemsize:
        return RowSubset(leaf, indices)
    return take_rows(leaf, indices) if is_frame(leaf) else leaf[indices]
