"""Fixtures for the tests of examples/pbt."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def pbt_directory():
    return Path(__file__).parents[2] / "examples" / "pbt"


@pytest.fixture
def import_example(pbt_directory, monkeypatch):
    """Return a function that imports an example by name, so that collection needs no optional package."""
    import torch

    monkeypatch.syspath_prepend(pbt_directory)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield importlib.import_module
    torch.set_num_threads(thread_count)


@pytest.fixture
def dictionary_path(tmp_path):
    """Write the sentences of a toy grammar in Ding's format."""
    subjects = {"Der Hund": "The dog", "Die Katze": "The cat", "Das Kind": "The child", "Ein Bär": "A bear"}
    verbs = {"sieht": "sees", "sucht": "seeks", "malt": "paints", "trägt": "carries", "mag": "likes"}
    nouns = {"Brot": "bread", "Holz": "wood", "Obst": "fruit", "Gras": "grass", "Eis": "ice"}
    lines = [
        f"{noun} {{n}} | {subject} {verb} heute {noun}. :: {nouns[noun]} | "
        f"{subjects[subject]} {verbs[verb]} {nouns[noun]} today."
        for subject in subjects
        for verb in verbs
        for noun in nouns
    ]
    path = tmp_path / "de-en"
    path.write_text("\n".join(lines), "utf-8")
    return path


@pytest.fixture
def image_directory(tmp_path, rng):
    """Write images in Fashion-MNIST's format, whose class is the position of a bright stripe."""
    labels = rng.integers(10, size=1500).astype("u1")
    images = rng.integers(30, size=(len(labels), 28, 28)).astype("u1")
    for image, label in zip(images, labels, strict=True):
        image[2 * label : 2 * label + 2] = 255
    for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
        header = bytes([0, 0, 8, array.ndim]) + b"".join(size.to_bytes(4) for size in array.shape)
        for split in ("train", "t10k"):
            (tmp_path / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    return tmp_path
