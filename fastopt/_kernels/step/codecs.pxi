# Converts contiguous elements between a storage format and the compute dtype.
#
# Conversion is separate from the sweep, so a new format adds no code to any update rule. Rounding is
# done on the bits, and so is identical at every SIMD level. Stored elements may be unaligned.
# Stochastic rounding adds `noise[i] + dither`, uniform over 32 bits, to the discarded bits.

from libc.stdint cimport int8_t, int16_t, int32_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

from ..common.machine cimport float_bits, float_from_bits, prefetch_bytes
from ..common.plan cimport BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, TILE, Format
from ..common.real cimport real

ctypedef fused stored_real:
    float
    double

cdef enum:
    PREFETCH_GROUP = 64  # elements between prefetches, since a burst of them stalls the processor

cdef const uint32_t SIGN_BIT = 0x80000000u


cdef inline void decode_float(Py_ssize_t n, real* restrict tile, const char* restrict stored,
                              stored_real item) noexcept nogil:
    for i in range(n):
        memcpy(&item, stored + i * sizeof(item), sizeof(item))
        tile[i] = <real> item


cdef inline void encode_float(Py_ssize_t n, const real* restrict tile, char* restrict stored,
                              stored_real item) noexcept nogil:
    for i in range(n):
        item = <stored_real> tile[i]
        memcpy(stored + i * sizeof(item), &item, sizeof(item))


# Both 16-bit formats go through an extended form: the stored 16 bits, followed by 16 more mantissa bits.
# For bfloat16 that is float32. The compensation term holds the extra bits as a signed offset.

cdef inline float decode_extended(uint32_t bits, bint is_float16) noexcept nogil:
    if not is_float16:
        return float_from_bits(bits)
    cdef int32_t magnitude = bits & ~SIGN_BIT
    cdef uint32_t normal = (magnitude >> 3) + ((224 << 23) if magnitude >= 31 << 26 else (112 << 23))
    cdef uint32_t subnormal = float_bits(<float> magnitude * <float> 2.0 ** -40)
    return float_from_bits((subnormal if magnitude < 1 << 26 else normal) | bits & SIGN_BIT)


cdef inline uint32_t encode_extended(float value, bint is_float16) noexcept nogil:
    """`value` must be within the format's range."""
    cdef uint32_t bits = float_bits(value)
    if not is_float16:
        return bits
    cdef int32_t magnitude = bits & ~SIGN_BIT, min_normal = 113 << 23
    cdef int32_t subnormal = <int32_t> (float_from_bits(min(magnitude, min_normal)) * <float> 2.0 ** 40)
    return <uint32_t> (subnormal + (max(magnitude, min_normal) - min_normal << 3)) | bits & SIGN_BIT


cdef inline void decode_16_bit(Py_ssize_t n, real* restrict tile, const char* restrict stored,
                               const int16_t* restrict compensation, bint is_float16) noexcept nogil:
    cdef uint16_t item = 0
    cdef int16_t low_bits = 0, min_low_bits, max_low_bits = 0x7FF8 if is_float16 else 0x7FFF
    for i in range(n):
        memcpy(&item, stored + 2 * i, 2)
        if compensation:
            # The user may have overwritten the element, so limit the term to what rounds back to it.
            min_low_bits = 0 if <uint16_t> (item << 1) == 0 else -max_low_bits
            low_bits = max(min(compensation[i], max_low_bits), min_low_bits)
        tile[i] = decode_extended((<uint32_t> item << 16) + <uint32_t> <int32_t> low_bits, is_float16)


cdef inline void encode_16_bit(Py_ssize_t n, const real* restrict tile, char* restrict stored,
                               int16_t* restrict compensation, const uint32_t* restrict noise,
                               uint32_t dither, bint is_float16) noexcept nogil:
    cdef uint32_t bits
    cdef uint16_t item
    for i in range(n):
        bits = encode_extended(<float> tile[i], is_float16)
        if compensation:
            bits -= (bits & 0x1FFFFu) == 0x8000  # Break a tie towards even.
            item, compensation[i] = (bits + 0x8000u) >> 16, <int16_t> bits
        else:
            item = (bits + ((noise[i] + dither) >> 16)) >> 16
        memcpy(stored + 2 * i, &item, 2)


cdef inline bint saturate(Py_ssize_t n, real* tile, float max_magnitude) noexcept nogil:
    """Saturate finite magnitudes, and return whether any was larger."""
    cdef int32_t max_bits = 0, limit = float_bits(max_magnitude)
    for i in range(n):
        max_bits = max(max_bits, <int32_t> (float_bits(<float> tile[i]) & ~SIGN_BIT))
    for i in range(n if max_bits > limit else 0):
        capped = tile[i] if tile[i] < max_magnitude else max_magnitude  # NaN becomes max_magnitude too.
        tile[i] = -max_magnitude if capped < -max_magnitude else capped
    return max_bits > limit


# An INT8 code is |x| + unit as a float with three mantissa bits, minus the bits of `unit`, a power of two
# that the block shares. The spacing is thus unit / 8 near zero, and at most an eighth of the value above. A
# block with a negative element has a sign bit and 16 binades. One without has 32, as second moments need.
# The block's scale is `unit` as a bfloat16, negated if the block is signed.
#
# After a gradient spike, 32 binades cannot hold both the spike's square and the other elements. The two
# lowest bits of an unsigned block's scale therefore hold `range_shift`: the codes below 128 then have
# 3 - range_shift mantissa bits, and cover 16 << range_shift binades.

cdef enum:
    MAX_RANGE_SHIFT = 2
    LOWER_CODES_END = 128 << 20
    MIN_UNIT_EXPONENT = 4  # biased; unit / 8 must be a normal number


cdef inline void decode_int8(Py_ssize_t n, real* restrict tile, const uint8_t* restrict codes,
                             uint16_t scale) noexcept nogil:
    cdef uint32_t unit = <uint32_t> scale << 16 & 0x7F800000u, range_shift = scale & 3, code, lower
    cdef float offset = float_from_bits(unit)
    if scale >> 15:
        for i in range(n):
            code = <uint32_t> <int32_t> <int8_t> codes[i]
            magnitude = float_from_bits(unit + ((code & 0x7Fu) << 20)) - offset
            tile[i] = float_from_bits(float_bits(magnitude) | code & SIGN_BIT)
    elif range_shift:
        for i in range(n):
            code = <uint32_t> codes[i] << 20
            lower = min(code, <uint32_t> LOWER_CODES_END)
            tile[i] = float_from_bits(unit + (lower << range_shift) + (code - lower)) - offset
    else:
        for i in range(n):
            tile[i] = float_from_bits(unit + (<uint32_t> codes[i] << 20)) - offset


cdef uint16_t widen_scale(Py_ssize_t n, const real* tile, int exponent) noexcept nogil:
    """Return the scale of an unsigned block, widened while a quarter of its nonzeros are below `unit`."""
    cdef int range_shift = 0, nonzero_count, small_count
    cdef int32_t bits
    while range_shift < MAX_RANGE_SHIFT and exponent - (16 << range_shift) >= MIN_UNIT_EXPONENT:
        nonzero_count = small_count = 0
        for i in range(n):
            bits = float_bits(<float> tile[i])
            nonzero_count += bits != 0
            small_count += (bits != 0) & (bits < exponent << 23)
        if 4 * small_count < nonzero_count:
            break
        exponent, range_shift = exponent - (16 << range_shift), range_shift + 1
    return exponent << 7 | range_shift


cdef inline uint16_t compute_scale(Py_ssize_t n, real* tile) noexcept nogil:
    cdef uint32_t bits, max_negative_bits = 0, min_nonzero_bits = 0xFFFFFFFFu
    cdef int32_t max_bits = 0
    for i in range(n):
        bits = float_bits(<float> tile[i])
        max_bits, max_negative_bits = max(max_bits, <int32_t> bits), max(max_negative_bits, bits)
    cdef bint has_signs = max_negative_bits >> 31
    max_bits = max(max_bits, <int32_t> (max_negative_bits & ~SIGN_BIT))
    if max_bits > 0x7F600000:
        max_bits = 0x7F600000
        saturate(n, tile, float_from_bits(max_bits))
    # The largest element, rounded up, must stay within the top binade.
    cdef int max_exponent = (max_bits + 0x180000) >> 23
    cdef int exponent = max(max_exponent - (15 if has_signs else 31), <int> MIN_UNIT_EXPONENT)
    if has_signs:
        return exponent << 7 | 1 << 15
    for i in range(n):  # Zero wraps around, and so is ignored.
        min_nonzero_bits = min(min_nonzero_bits, float_bits(<float> tile[i]) - 1u)
    return widen_scale(n, tile, exponent) if min_nonzero_bits < <uint32_t> exponent << 23 else exponent << 7


cdef inline void encode_int8(Py_ssize_t n, const real* restrict tile, uint8_t* restrict codes, uint16_t scale,
                             const uint32_t* restrict noise, uint32_t dither) noexcept nogil:
    cdef uint32_t unit = <uint32_t> scale << 16 & 0x7F800000u, code_step = 1 << 20, bits, code, min_code
    cdef uint32_t range_shift = scale & 3, lower
    cdef float offset = float_from_bits(unit)
    if scale >> 15:
        for i in range(n):
            bits = float_bits(<float> tile[i])
            code = float_bits(float_from_bits(bits & ~SIGN_BIT) + offset) - unit
            # A numerator below the smallest code is truncated, since rounding up could inflate a step.
            code += (noise[i] + dither) >> 12 & -<uint32_t> (<int32_t> code >= <int32_t> code_step)
            codes[i] = (code << 4 | bits & SIGN_BIT) >> 24
    elif range_shift:
        for i in range(n):
            min_code = min(float_bits(<float> tile[i]), code_step)
            code = float_bits(<float> tile[i] + offset) - unit
            lower = min(code, <uint32_t> LOWER_CODES_END << range_shift)
            code = (lower >> range_shift) + (code - lower) + ((noise[i] + dither) >> 12)
            codes[i] = max(code, min_code) >> 20
    else:
        for i in range(n):
            min_code = min(float_bits(<float> tile[i]), code_step)  # A denominator must stay nonzero.
            code = float_bits(<float> tile[i] + offset) - unit + ((noise[i] + dither) >> 12)
            code = max(code, min_code)
            codes[i] = code >> 20


# Both directions convert one group at a time, and prefetch the group `lookahead` elements ahead. To spread
# the prefetches, decoding issues those for float formats, and encoding those for INT8 and compensation terms.

cdef inline void prefetch_group(const void* stored, size_t start, size_t itemsize) noexcept nogil:
    prefetch_bytes(<size_t> stored + start * itemsize, PREFETCH_GROUP * itemsize)


cdef inline void decode_group(Format format, size_t start, Py_ssize_t n, real* tile, const char* stored,
                              const void* companion, size_t lookahead) noexcept nogil:
    tile += start
    if format == INT8:
        decode_int8(n, tile, <const uint8_t*> stored + start, (<const uint16_t*> companion)[start // TILE])
    elif format == FLOAT32:
        prefetch_group(stored, start + lookahead, 4)
        decode_float[real, float](n, tile, stored + 4 * start, 0)
    elif format == FLOAT64:
        prefetch_group(stored, start + lookahead, 8)
        decode_float[real, double](n, tile, stored + 8 * start, 0)
    else:
        prefetch_group(stored, start + lookahead, 2)
        if companion:
            decode_16_bit(n, tile, stored + 2 * start, <const int16_t*> companion + start, format == FLOAT16)
        else:
            decode_16_bit(n, tile, stored + 2 * start, NULL, format == FLOAT16)


cdef inline void encode_group(Format format, size_t start, Py_ssize_t n, const real* tile, char* stored,
                              void* companion, const uint32_t* noise, uint32_t dither,
                              size_t lookahead) noexcept nogil:
    tile, noise = tile + start, noise + start
    if format == INT8:
        prefetch_group(stored, start + lookahead, 1)
        encode_int8(n, tile, <uint8_t*> stored + start, (<uint16_t*> companion)[start // TILE], noise, dither)
    elif format == FLOAT32:
        encode_float[real, float](n, tile, stored + 4 * start, 0)
    elif format == FLOAT64:
        encode_float[real, double](n, tile, stored + 8 * start, 0)
    elif companion:
        prefetch_group(companion, start + lookahead, 2)
        encode_16_bit(n, tile, stored + 2 * start, <int16_t*> companion + start, noise, dither,
                      format == FLOAT16)
    else:
        encode_16_bit(n, tile, stored + 2 * start, NULL, noise, dither, format == FLOAT16)


cdef inline void decode_groups(Format format, Py_ssize_t n, real* tile, const char* stored,
                               const void* companion, size_t lookahead) noexcept nogil:
    for group in range(n // PREFETCH_GROUP):
        decode_group(format, group * PREFETCH_GROUP, PREFETCH_GROUP, tile, stored, companion, lookahead)
    if n % PREFETCH_GROUP:
        decode_group(format, n - n % PREFETCH_GROUP, n % PREFETCH_GROUP, tile, stored, companion, lookahead)


cdef inline void encode_groups(Format format, Py_ssize_t n, const real* tile, char* stored, void* companion,
                               const uint32_t* noise, uint32_t dither, size_t lookahead) noexcept nogil:
    for group in range(n // PREFETCH_GROUP):
        encode_group(format, group * PREFETCH_GROUP, PREFETCH_GROUP, tile, stored, companion, noise, dither,
                     lookahead)
    if n % PREFETCH_GROUP:
        encode_group(format, n - n % PREFETCH_GROUP, n % PREFETCH_GROUP, tile, stored, companion, noise,
                     dither, lookahead)


cdef void decode(Format format, Py_ssize_t n, real* tile, const char* stored, const void* companion,
                 size_t lookahead) noexcept nogil:
    """`companion` is the scales of INT8, the compensation terms of a 16-bit format, or NULL."""
    # A constant format removes the branches from the inlined loop.
    if format == INT8:
        decode_groups(INT8, n, tile, stored, companion, lookahead)
    elif format == BFLOAT16:
        decode_groups(BFLOAT16, n, tile, stored, companion, lookahead)
    elif format == FLOAT16:
        decode_groups(FLOAT16, n, tile, stored, companion, lookahead)
    elif format == FLOAT32:
        decode_groups(FLOAT32, n, tile, stored, companion, lookahead)
    else:
        decode_groups(FLOAT64, n, tile, stored, companion, lookahead)


cdef bint encode(Format format, Py_ssize_t n, real* tile, char* stored, void* companion,
                 const uint32_t* noise, uint32_t dither, size_t lookahead) noexcept nogil:
    """Return whether an element overflowed float16. It is then stored as the largest finite value."""
    cdef bint overflowed = format == FLOAT16 and saturate(n, tile, 65519.996 if companion else 65504)
    if format == INT8:
        # Computing all scales first overlaps the latencies of their reductions.
        for block in range(n // TILE):
            (<uint16_t*> companion)[block] = compute_scale(TILE, tile + block * TILE)
        if n % TILE:
            (<uint16_t*> companion)[n // TILE] = compute_scale(n % TILE, tile + n // TILE * TILE)
        encode_groups(INT8, n, tile, stored, companion, noise, dither, lookahead)
    elif format == BFLOAT16:
        encode_groups(BFLOAT16, n, tile, stored, companion, noise, dither, lookahead)
    elif format == FLOAT16:
        encode_groups(FLOAT16, n, tile, stored, companion, noise, dither, lookahead)
    elif format == FLOAT32:
        encode_groups(FLOAT32, n, tile, stored, companion, noise, dither, lookahead)
    else:
        encode_groups(FLOAT64, n, tile, stored, companion, noise, dither, lookahead)
    return overflowed
