"""Conversion of pandas and polars DataFrames and Series to NumPy arrays."""

import sys
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from fastopt._core.dtypes import Array


def _is_library_frame(library: str, value: object) -> bool:
    """Return whether `value` is a DataFrame or Series of `library`, without importing it."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, module.DataFrame | module.Series)


def is_frame(value: object) -> bool:
    return _is_library_frame("pandas", value) or _is_library_frame("polars", value)


def take_rows(frame: Any, indices: Array) -> Any:
    return frame.take(indices) if _is_library_frame("pandas", frame) else frame[indices]


def get_column_names(value: Any) -> list[str] | None:
    """Return a DataFrame's column labels as strings, or None for any other `value`."""
    return [str(label) for label in value.columns] if is_frame(value) and len(value.shape) == 2 else None


def select_columns(frame: Any, indices: list[int]) -> Any:
    return frame.take(indices, axis=1) if _is_library_frame("pandas", frame) else frame[:, indices]


def frame_to_array(frame: Any, path: str) -> Array:
    """Return a C-ordered array of shape (rows,) or (rows, columns), with NaN for missing values."""
    if len(frame.shape) == 1:
        return np.ascontiguousarray(_series_to_array(frame))
    if _is_library_frame("pandas", frame):
        is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes)
        series, dict_expression = (column for _, column in frame.items()), "dict(frame)"
    else:
        is_numeric = all(dtype.is_integer() or dtype.is_float() for dtype in frame.dtypes)
        series, dict_expression = frame.iter_columns(), "frame.to_dict()"
    if is_numeric:
        return np.ascontiguousarray(frame)
    # The libraries' own conversion gives objects, or casts a missing category to an integer.
    columns = [(column, _series_to_array(column)) for column in series]
    kinds = {values.dtype.kind for _, values in columns}
    for column, values in columns:
        if values.dtype.kind not in "biufc" and kinds not in ({"M"}, {"m"}):
            raise TypeError(
                f"{path}[{column.name!r}] has dtype {column.dtype}, which has no common dtype with "
                f"numbers; encode or drop that column, or pass {dict_expression} to get batches by column"
            )
    return np.column_stack([values for _, values in columns])


def _series_to_array(series: Any) -> Array:
    """Return shape (rows,), in a numeric dtype if every value that is not missing is a number."""
    values = np.asarray(series)
    if values.dtype != object:
        return values
    is_missing = np.asarray(series.isna() if _is_library_frame("pandas", series) else series.is_null())
    present_values = values[~is_missing].tolist()
    types = set(map(type, present_values))
    if not all(issubclass(value_type, Real | Decimal | np.bool_) for value_type in types):
        return values
    numbers = np.array(present_values, float if Decimal in types else None)
    if not is_missing.any():
        return numbers
    filled = np.full(len(values), np.nan, np.result_type(numbers, np.float32))
    filled[~is_missing] = numbers
    return filled
