"""Matrices, memory layouts and shapes for the matmul tests."""

import numpy as np


def create_exact_matrix(rng, shape, dtype="float32"):
    """Return random multiples of 1/8, whose dot products are exact in any order of summation."""
    return (rng.integers(-4, 5, shape) / 8).astype(dtype)


def copy_unaligned(values):
    view = np.ndarray(values.shape, values.dtype, np.zeros(values.nbytes + 1, np.uint8), 1)
    view[...] = values
    return view


def embed_in_nans(values, step=1):
    """Return a view of `values` surrounded by NaN, which exposes any out-of-bounds read."""
    padded = np.full([step * length + 3 for length in values.shape], np.nan, values.dtype)
    view = padded[(slice(1, None, step),) * values.ndim][tuple(map(slice, values.shape))]
    view[...] = values
    return view


LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "corner": embed_in_nans,
    "corner of Fortran": lambda matrix: embed_in_nans(matrix.T).T,
    "every other": lambda matrix: embed_in_nans(matrix, 2),
    "reversed": lambda matrix: np.flip(np.flip(matrix).copy()),
    "unaligned": copy_unaligned,
    "swapped": lambda matrix: matrix.astype(matrix.dtype.newbyteorder()),
}

# (rows, inputs, outputs) just below and above each size at which the tiling changes.
SHAPES = [
    *((rows, 37, 70) for rows in (1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 18, 19, 33, 49, 55)),
    *((7, inputs, outputs) for inputs in (1, 2, 9, 33) for outputs in (1, 2, 8, 15, 16, 17, 64, 65)),
    (1, 3, 20000),
    (2, 20000, 3),
    (18, 70, 4200),
    (20, 1100, 1030),
    (255, 300, 300),
    (256, 100, 600),
    (257, 530, 530),
    (600, 2100, 70),
    (1000, 5, 1100),
    (1023, 20, 20),
    (1024, 20, 20),
]


def create_random_shapes(rng, count):
    return [tuple(shape) for shape in np.exp(rng.uniform(0, 6, (count, 3))).astype(int).tolist()]
