"""The sources of an epoch's batches: rows gathered from a data set, or batches from a loader."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from contextlib import suppress
from numbers import Real
from statistics import mode
from typing import Any, cast

import numpy as np

from fastopt._core.dtypes import Array
from fastopt._core.validation import check_bool, check_non_negative, make_integer_check, make_optional_check
from fastopt.training.column_order import ColumnOrder
from fastopt.training.dataset import Dataset
from fastopt.training.splitting import split_indices

DEFAULT_BATCH_SIZE = 32

type WeightedBatches = Iterable[tuple[Any, float]]
"""The batches of one epoch, each with its weight in the epoch's mean metrics."""


class ArrayBatches:
    """Gathers batches from the rows `indices` of a data set, or from all rows if `indices` is None.

    Attributes:
        dataset: The data set, whose rows `get_epoch_indices` refers to.
        batch_size: The number of rows in each batch but the last.
        batch_count: The number of batches in an epoch.
        column_order: The order of the data set's named columns.
    """

    def __init__(
        self, dataset: Dataset, indices: Array | None, batch_size: int | None, drop_last: bool = False
    ) -> None:
        self.column_order: ColumnOrder | None = ColumnOrder(dataset.data)
        self.dataset, self._is_full_batch = dataset, batch_size is None
        # Every epoch reuses the full batch, so it is gathered once.
        self._subset = (
            Dataset(dataset.gather(indices), "data") if batch_size is None and indices is not None else None
        )
        self._indices = np.arange(dataset.row_count) if indices is None else indices
        row_count = len(self._indices)
        self.batch_size = stride = batch_size or row_count
        self._offsets = range(0, row_count - stride + 1 if drop_last else row_count, stride)
        if not self._offsets:
            raise ValueError(f"drop_last leaves no batch of batch_size={batch_size:,} in {row_count:,} rows")
        self.batch_count: int | None = len(self._offsets)

    def require_column_order(self, column_order: ColumnOrder) -> None:
        """Reorder the columns of this validation data to the training data's `column_order`."""
        aligned = column_order.align_columns(self.dataset.data, "validation", strict=True)
        if aligned is not self.dataset.data:
            self.dataset = Dataset(aligned, "validation")
        self.column_order = column_order

    def get_epoch_indices(self, shuffle_seed: tuple[int, ...] | None = None) -> Array:
        """Return the rows of one epoch's batches, in order if `shuffle_seed` is None."""
        indices = self._indices
        if shuffle_seed is not None and not self._is_full_batch:
            indices = np.random.default_rng(shuffle_seed).permutation(indices)
        return indices[: len(self._offsets) * self.batch_size]

    def iterate_epoch(self, shuffle_seed: tuple[int, ...] | None = None) -> WeightedBatches:
        """Return one epoch's batches, in row order if `shuffle_seed` is None."""
        if self._is_full_batch:
            return [((self._subset or self.dataset).full_batch, len(self._indices))]
        indices, batch_size, gather = (
            self.get_epoch_indices(shuffle_seed),
            self.batch_size,
            self.dataset.gather,
        )
        return (
            (gather(batch_indices := indices[offset : offset + batch_size]), len(batch_indices))
            for offset in self._offsets
        )


class LoaderBatches:
    """Passes on the batches of an iterable `loader`, or of a function that returns an epoch's batches.

    Attributes:
        batch_count: The number of batches in the latest epoch, or None if the loader has no length.
        column_order: The order into which named columns are put, by default that of the first batch.
    """

    def __init__(self, loader: Iterable[Any] | Callable[[], Iterable[Any]], name: str) -> None:
        self._loader, self._name = loader, name
        self._lists_contain_samples = False
        self.batch_count = _get_length(loader)
        self.column_order: ColumnOrder | None = None
        self._requires_same_columns = False

    def require_column_order(self, column_order: ColumnOrder) -> None:
        """Reorder the columns of these validation batches to the training data's `column_order`."""
        self.column_order, self._requires_same_columns = column_order, True

    def iterate_epoch(self, shuffle_seed: tuple[int, ...] | None = None) -> WeightedBatches:
        """Return one epoch's batches. The loader decides their order, so `shuffle_seed` is ignored."""
        batches = self._loader if isinstance(self._loader, Iterable) else self._loader()
        if not isinstance(batches, Iterable) or isinstance(batches, Mapping):
            raise TypeError(
                f"{self._name} must return an iterator of batches, not a {type(batches).__name__}"
            )
        self.batch_count = _get_length(batches)
        return self._prepare_batches(batches)

    def _prepare_batches(self, batches: Iterable[Any]) -> WeightedBatches:
        row_count = None
        for batch in batches:
            # A list may be [x, y] or a list of samples. The first unambiguous one decides for later ones.
            is_list = isinstance(batch, list)
            self._lists_contain_samples = self._lists_contain_samples or (is_list and _is_sample_list(batch))
            row_count = len(batch) if is_list and self._lists_contain_samples else _count_rows(batch)
            self.column_order = self.column_order or ColumnOrder(batch)
            yield self.column_order.align_columns(batch, self._name, self._requires_same_columns), row_count
        if row_count is None:
            raise ValueError(f"{self._name} yielded no batches; it must restart for each epoch")


type BatchSource = ArrayBatches | LoaderBatches


def _get_length(batches: Any) -> int | None:
    with suppress(TypeError):  # a DataLoader over an IterableDataset has a __len__ that raises
        return len(batches)
    return None


def _is_sample_list(batch: list[Any]) -> bool:
    """Return whether the items have one type, and either different lengths or no shape."""
    leading_shapes = {tuple(getattr(item, "shape", ()))[:1] for item in batch}
    return len(set(map(type, batch))) == 1 and (len(leading_shapes) > 1 or leading_shapes == {()})


def _count_rows(batch: Any) -> int:
    """Return the most common length of the batch's arrays. The last array, usually targets, breaks a tie."""
    if hasattr(batch, "shape"):
        return int(batch.shape[0]) if len(batch.shape) else 1
    if not isinstance(batch, Mapping | tuple | list):
        if isinstance(batch, Sized) and not isinstance(batch, str | bytes):
            return len(batch)
        batch = getattr(batch, "__dict__", {})
    items = list(batch.values() if isinstance(batch, Mapping) else batch)[::-1]
    lengths = [item.shape[0] for item in items if len(getattr(item, "shape", ()))] or [
        _count_rows(item) if isinstance(item, Mapping) else len(item)
        for item in items
        if isinstance(item, Mapping | tuple | list)
    ]
    return int(mode(lengths)) if lengths else 1


def _is_loader(data: object, name: str) -> bool:
    if isinstance(data, Iterator):
        raise TypeError(
            f"{name} is an iterator, which has no rows and is exhausted after one epoch; "
            "pass a function that returns a new one"
        )
    is_stream = isinstance(data, Iterable) and not hasattr(data, "__getitem__") and not isinstance(data, Set)
    return (callable(data) or is_stream) and not hasattr(data, "__array__")


def create_batch_sources(
    data: Any, validation: Any, batch_size: int | None, drop_last: bool, shuffle: bool, seed: int
) -> tuple[BatchSource, BatchSource | None]:
    """Validate these arguments of `fit`, and return the sources of training and validation batches."""
    batch_size = make_optional_check(make_integer_check(1))("batch_size", batch_size)
    drop_last = check_bool("drop_last", drop_last)
    holdout_size = cast(float, validation) if isinstance(validation, Real) else None
    validation_source: BatchSource | None = None
    if _is_loader(validation, "validation"):
        validation_source = LoaderBatches(validation, "validation")
    elif validation is not None and holdout_size is None:
        validation_source = ArrayBatches(Dataset(validation, "validation"), None, batch_size)

    if _is_loader(data, "data"):
        if holdout_size:
            raise ValueError(
                f"validation={validation} cannot hold out rows of a loader; pass separate validation data"
            )
        is_batch_size_unused = not isinstance(validation_source, ArrayBatches)
        if drop_last or (is_batch_size_unused and batch_size not in (None, DEFAULT_BATCH_SIZE)):
            raise ValueError("data is a loader, so set batch_size and drop_last on the loader")
        return LoaderBatches(data, "data"), validation_source
    dataset, training_indices = Dataset(data, "data"), None
    if holdout_size is not None:
        remaining, holdout, _ = split_indices(dataset.row_count, holdout_size, 0, None, shuffle, seed)
        if len(holdout):
            training_indices, validation_source = remaining, ArrayBatches(dataset, holdout, batch_size)
    return ArrayBatches(dataset, training_indices, batch_size, drop_last), validation_source


def match_validation_columns(training: BatchSource, validation: BatchSource | None) -> None:
    """Give `validation` the column order of `training`, which a loader has only after its first batch."""
    if validation and training.column_order and validation.column_order is not training.column_order:
        validation.require_column_order(training.column_order)


def apply_batch_weight(
    batches: WeightedBatches, batch_weight: Callable[[Any], float] | None
) -> WeightedBatches:
    """Replace each batch's weight with `batch_weight(batch)`, unless `batch_weight` is None."""
    if batch_weight is None:
        return batches
    return ((batch, check_non_negative("the batch_weight", batch_weight(batch))) for batch, _ in batches)
