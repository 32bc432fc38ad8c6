from collections import UserDict, namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pytest

import fastopt

X = np.random.default_rng(0).normal(size=(12, 3))
COLUMNS = dict(zip("abc", X.T, strict=True))


def make_structured_array(columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns)).view(np.ndarray)


def make_named_tuple(columns):
    return namedtuple("Columns", columns)(**columns)


def select(names):
    return {name: COLUMNS[name] for name in names}


def to_matrix(batch):
    """Read the columns by position, as a model does."""
    if isinstance(batch, dict | UserDict | tuple):
        return np.column_stack(batch if isinstance(batch, tuple) else list(batch.values()))
    array = np.asarray(batch)
    return array.view(float).reshape(len(array), -1) if array.dtype.names else array


def collect_batches(data, validation, **options):
    """Return the training batches and the validation batches of two epochs."""
    training_batches, validation_batches = [], []
    fastopt.fit(
        lambda w, batch: (training_batches.append(batch) or 0.0, w),
        fastopt.SGD(np.zeros(1)),
        data,
        epochs=2,
        shuffle=False,
        validation=validation,
        evaluate=lambda w, batch: validation_batches.append(batch) or 0.0,
        **options,
    )
    return training_batches, validation_batches


@pytest.mark.parametrize(
    ("make_training", "make_validation"),
    [
        *((make, make) for make in (pd.DataFrame, pl.DataFrame, dict, UserDict)),
        *((make, make) for make in (make_structured_array, make_named_tuple)),
        (pd.DataFrame, pl.DataFrame),
        (pl.DataFrame, pd.DataFrame),
        (dict, pd.DataFrame),
    ],
)
@pytest.mark.parametrize("training_is_loader", [False, True])
@pytest.mark.parametrize("validation_is_loader", [False, True])
@pytest.mark.parametrize("batch_size", [None, 32])
def test_validation_columns_are_matched_by_name(
    make_training, make_validation, training_is_loader, validation_is_loader, batch_size
):
    training = {"x": make_training(COLUMNS)}, X[:, 0]
    validation = {"x": make_validation(select("cab"))}, X[:, 0]
    _, batches = collect_batches(
        (lambda: [list(training)]) if training_is_loader else training,
        (lambda: [list(validation)]) if validation_is_loader else validation,
        batch_size=batch_size,
    )
    np.testing.assert_array_equal([to_matrix(inputs["x"]) for inputs, _ in batches], [X, X])
    np.testing.assert_array_equal(to_matrix(validation[0]["x"]), X[:, [2, 0, 1]])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, UserDict, make_structured_array])
def test_loader_batches_follow_first_batch_and_keep_their_type(make):
    samples = [make(select(names)) for names in ("abc", "cab", "bac")]
    batches, _ = collect_batches(lambda: [samples[:1], samples], lambda: [samples])
    assert batches[0][0] is samples[0]
    assert {type(sample) for sample in batches[1]} == {type(samples[0])}
    np.testing.assert_array_equal([to_matrix(sample) for sample in batches[1]], [X] * 3)


@pytest.mark.parametrize("names", ["ab", "abcd", "abd", "aba"])
@pytest.mark.parametrize("is_loader", [False, True])
def test_frame_with_other_columns_raises(names, is_loader):
    validation = (pd.DataFrame(np.zeros((2, len(names))), columns=list(names)),)
    with pytest.raises(ValueError, match=r"validation\[0\] has the columns .*\['a', 'b', 'c'\]"):
        collect_batches((pd.DataFrame(COLUMNS),), (lambda: [validation]) if is_loader else validation)


@pytest.mark.parametrize("make", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_unnamed_columns_are_matched_by_position(make):
    np.testing.assert_array_equal(collect_batches(pd.DataFrame(COLUMNS), make(X))[1], [X, X])


@pytest.mark.parametrize(
    "labels", [[0, 1, 2], [0.5, np.nan, 2], pd.MultiIndex.from_arrays([[0, 0, 1], [0, 1, 0]])]
)
def test_labels_of_any_type_are_matched(labels):
    frame = pd.DataFrame(X, columns=labels)
    np.testing.assert_array_equal(collect_batches(frame, frame.iloc[:, [2, 0, 1]])[1], [X, X])


def test_validation_dict_may_have_other_keys():
    _, batches = collect_batches(COLUMNS, {"id": X, **select("ca")})
    assert list(batches[0]) == ["a", "c", "id"]


def test_holdout_rows_keep_column_order():
    _, batches = collect_batches(pd.DataFrame(select("cab")), 4, batch_size=None)
    np.testing.assert_array_equal(batches, [X[-4:, [2, 0, 1]]] * 2)
