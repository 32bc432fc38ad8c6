"""The two image data sets of the examples, as float32 rows in [0, 1] with integer labels."""

import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class Images(NamedTuple):
    train_x: np.ndarray
    train_y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray


def load_digits() -> Images:
    """The 8 x 8 handwritten digits of Alpaydin and Kaynak, which ship with scikit-learn."""
    from sklearn import datasets, model_selection

    x, y = datasets.load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = model_selection.train_test_split(
        (x / 16).astype(np.float32), y, test_size=0.2, stratify=y, random_state=0
    )
    return Images(train_x, train_y, test_x, test_y)


def load_fashion_mnist(directory: Path = DEBIAN_FASHION_MNIST) -> Images:
    """Zalando Research's Fashion-MNIST, from a directory with its four IDX files, gzipped or not."""
    parts = []
    for split in ("train", "t10k"):
        images = _read_idx(Path(directory, f"{split}-images-idx3-ubyte"))
        labels = _read_idx(Path(directory, f"{split}-labels-idx1-ubyte"))
        parts += [images.reshape(len(images), -1) / np.float32(255), labels.astype(np.int64)]
    return Images(*parts)


def _read_idx(path: Path) -> np.ndarray:
    compressed_path = path.with_suffix(".gz")
    if not (path.is_file() or compressed_path.is_file()):
        raise FileNotFoundError(
            f"{path.parent} is not a Fashion-MNIST directory: it lacks {compressed_path.name}"
        )
    content = path.read_bytes() if path.is_file() else gzip.decompress(compressed_path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
