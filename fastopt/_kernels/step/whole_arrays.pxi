# Python entry points to the low-precision codecs and the EMA update, on C-contiguous matrices.
#
# Loading state and flushing a lazy EMA use the same code as a step, so they give the same bits.
# Calls codecs.pxi and stages.pxi.

cimport numpy as cnp
from libc.stdint cimport uint32_t
from numpy cimport ndarray

from ..common.plan cimport BFLOAT16, FLOAT16, INT8, TILE, Format, compute_dither

cnp.import_array()

FORMATS = {"bfloat16": BFLOAT16, "float16": FLOAT16, "int8": INT8}
SCALED_BLOCK = TILE


def convert_rows(int format, ndarray values, ndarray stored, ndarray extra, bint encoding):
    """Decode `stored` into the float32 `values` of the same (rows, width) shape, or encode if `encoding`.

    `extra` holds the int8 scale of each block, or the compensation term of each element, or is None.
    Encoding rounds to nearest, and may saturate `values` in place.
    """
    cdef Py_ssize_t width = values.shape[1], row, column, count, offset, block = 0
    cdef uint32_t[TILE] zero_noise
    cdef short* extra_data = NULL
    for column in range(TILE):
        zero_noise[column] = 0
    for row in range(values.shape[0]):
        for column in range(0, width, <Py_ssize_t> SCALED_BLOCK):
            count, offset = min(width - column, <Py_ssize_t> TILE), row * width + column
            tile = <float*> values.data + offset
            stored_data = stored.data + offset * cnp.PyArray_ITEMSIZE(stored)
            if extra is not None:
                extra_data = <short*> extra.data + (block if format == INT8 else offset)
            if encoding:
                encode(<Format> format, count, tile, stored_data, extra_data, zero_noise, 0x80000000u, 0)
            else:
                decode(<Format> format, count, tile, stored_data, extra_data, 0)
            block += 1


def update_ema_rows(ndarray averages, ndarray values, ndarray rates, long long step):
    """Interpolate `averages` (rows, width) towards `values` in place, with the float64 `rates` (rows,)."""
    cdef Py_ssize_t width = averages.shape[1], row
    cdef double noise = -compute_dither(step), rate
    for row in range(averages.shape[0]):
        rate, offset = (<double*> rates.data)[row], row * width
        if cnp.PyArray_TYPE(averages) == cnp.NPY_FLOAT:
            update_ema[float](width, <float*> averages.data + offset, <float*> values.data + offset, rate,
                              noise)
        else:
            update_ema[double](
                width, <double*> averages.data + offset, <double*> values.data + offset, rate, noise
            )
