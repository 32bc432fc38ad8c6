from types import SimpleNamespace

import numpy as np
import pytest

import fastopt
from fastopt import fit

X = np.random.default_rng(0).normal(size=(50, 3))
Y = X @ [1, -2, 3]


def loss_and_grad(w, batch):
    x, y = map(np.asarray, batch)
    loss, output_grad = fastopt.losses.mean_squared_error(x @ w, y)
    return loss, x.T @ output_grad


def generate_batches():
    for start in range(0, 50, 16):
        yield X[start : start + 16], Y[start : start + 16]


def make_data_loader(has_length):
    import torch
    from torch.utils.data import DataLoader, IterableDataset, TensorDataset

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    dataset = TensorDataset(torch.tensor(X), torch.tensor(Y)) if has_length else Stream()
    return DataLoader(dataset, batch_size=16)


@pytest.mark.parametrize(
    "make_loader",
    [
        pytest.param(lambda: make_data_loader(True), id="DataLoader", marks=pytest.mark.peers),
        pytest.param(lambda: make_data_loader(False), id="unsized DataLoader", marks=pytest.mark.peers),
        pytest.param(lambda: generate_batches, id="generator function"),
        pytest.param(lambda: lambda: list(generate_batches()), id="function returning a list"),
    ],
)
def test_loader_matches_array_batches(make_loader, capsys):
    loader = make_loader()
    loader_optimizer, array_optimizer = (fastopt.Adam(np.zeros(3), lr=0.1) for _ in range(2))
    history = fit(loss_and_grad, loader_optimizer, loader, epochs=3, validation=loader, progress=True)
    expected = fit(
        loss_and_grad, array_optimizer, (X, Y), epochs=3, validation=(X, Y), batch_size=16, shuffle=False
    )
    np.testing.assert_allclose(loader_optimizer.params, array_optimizer.params, rtol=1e-13)
    for name in ("loss", "val_loss"):
        np.testing.assert_allclose(history[name], expected[name], rtol=1e-13)
    assert "12/12" in capsys.readouterr().err


def make_tensor(*shape):
    import torch

    return torch.zeros(shape)


def make_sequences(row_count):
    return [np.zeros(7 + index) for index in range(row_count)]


@pytest.mark.parametrize(
    "make_batch",
    [
        make_sequences,
        lambda row_count: np.zeros((row_count, 9 - row_count)),
        pytest.param(lambda row_count: [make_tensor(row_count, 5)], marks=pytest.mark.peers),
        pytest.param(
            lambda row_count: [make_tensor(row_count, 5), ("name",) * row_count], marks=pytest.mark.peers
        ),
        lambda row_count: [(sequence, 0) for sequence in make_sequences(row_count)],
        lambda row_count: ["text"] * row_count,
        lambda row_count: (make_sequences(row_count), np.zeros(row_count)),
        lambda row_count: (make_sequences(row_count), [0] * row_count),
        lambda row_count: (np.concatenate(make_sequences(row_count)), np.zeros(row_count)),
        lambda row_count: (np.zeros(row_count), np.zeros(row_count), np.ones(10), 0.5),
        lambda row_count: {"inputs": {"tokens": make_sequences(row_count)}},
        lambda row_count: SimpleNamespace(x=np.zeros((row_count, 2)), name="text"),
    ],
)
def test_ragged_batches_are_passed_unchanged_and_weighted_by_row_count(make_batch):
    batches = [make_batch(3), make_batch(1)]
    losses = {id(batches[0]): 1.0, id(batches[1]): 5.0}
    history = fit(lambda w, batch: (losses[id(batch)], w), fastopt.SGD(np.ones(1)), lambda: batches, epochs=2)
    assert history["loss"] == [2, 2]


def test_custom_batch_weight():
    def load_tokens():
        return iter([np.full((1, 6), 1.0), np.full((1, 0), np.nan), np.full((1, 2), 5.0)])

    def compute_loss(w, batch):
        return batch.max(initial=0) or np.nan, w

    history = fit(
        compute_loss,
        fastopt.SGD(np.ones(1)),
        load_tokens,
        epochs=1,
        validation=load_tokens,
        batch_weight=np.size,
    )
    assert history["loss"] == history["val_loss"] == [2]


def test_exhausted_iterator_raises():
    exhausted = generate_batches()
    with pytest.raises(ValueError, match="restart for each epoch"):
        fit(loss_and_grad, fastopt.SGD(np.zeros(3)), lambda: exhausted, epochs=2)
