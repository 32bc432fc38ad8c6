# Packing: copying blocks of A and B into contiguous micro-panels, in the order that the micro-kernel reads.
#
# Strided operands would miss the TLB and collide in cache sets. Unlike in BLIS, packing is optional: the
# macro-kernel reads an operand in place where a copy would cost more than it saves.

from libc.string cimport memcpy, memset

from ..common.plan cimport Product
from ..common.real cimport real


cdef extern from *:
    enum:
        TRANSPOSE_WIDTH "(FASTOPT_VECTOR == 16 ? 4 : 8)"  # columns of a column-major B that are read together


cdef inline Py_ssize_t get_packed_ps_b(Py_ssize_t kc, Py_ssize_t nr) noexcept nogil:
    """Return the stride between packed micro-panels of B. A spare row maps them to different cache sets."""
    return (kc + 1) * nr


cdef inline void pack_b_columns(real* restrict packed, const real* restrict b, const Product* product,
                                Py_ssize_t kc, Py_ssize_t column_count) noexcept nogil:
    cdef Py_ssize_t nr = NR_BYTES // sizeof(real)
    cdef Py_ssize_t rs_b = product.rs_b, cs_b = product.cs_b
    for p in range(kc):
        for column in range(column_count):
            packed[p * nr + column] = b[p * rs_b + column * cs_b]


cdef void pack_b(real* restrict packed, const real* restrict b, const Product* product, Py_ssize_t kc,
                 Py_ssize_t nc) noexcept nogil:
    """Pack a kc x nc block into kc x nr micro-panels, the last of which is padded to nr columns."""
    cdef Py_ssize_t nr = NR_BYTES // sizeof(real), rs_b = product.rs_b, p, panel
    cdef Py_ssize_t full_panel_count = nc // nr, ps_b = get_packed_ps_b(kc, nr)
    cdef Py_ssize_t column = full_panel_count * nr if product.cs_b == 1 else 0
    for p in range(kc if column else 0):
        for panel in range(full_panel_count):
            memcpy(packed + panel * ps_b + p * nr, b + p * rs_b + panel * nr, NR_BYTES)
    if nc % nr:
        # A whole row of the last panel is copied wherever it ends inside the block. Its surplus columns only
        # reach columns of C that are discarded.
        p = 0
        if product.cs_b == 1 and rs_b > 0:
            while p * rs_b + nr <= (kc - 1) * rs_b + nc % nr:
                memcpy(packed + full_panel_count * ps_b + p * nr, b + p * rs_b + column, NR_BYTES)
                p += 1
        packed, b, kc = packed + p * nr, b + p * rs_b, kc - p
        memset(packed + full_panel_count * ps_b, 0, kc * NR_BYTES)
    while column < nc:
        target = packed + column // nr * ps_b + column % nr
        source = b + column * product.cs_b
        if column + TRANSPOSE_WIDTH <= nc:
            pack_b_columns(target, source, product, kc, TRANSPOSE_WIDTH)
            column += TRANSPOSE_WIDTH
        else:
            pack_b_columns(target, source, product, kc, 1)
            column += 1


cdef inline void pack_a(real* restrict packed, const real* restrict a, const Product* product,
                        Py_ssize_t panel_count, Py_ssize_t mr, Py_ssize_t kc) noexcept nogil:
    """Pack `panel_count` micro-panels of mr x kc elements, each column-major with a stride of MR."""
    cdef Py_ssize_t rs_a = product.rs_a, cs_a = product.cs_a, p, panel, row
    if mr == MR and rs_a == 1:
        for p in range(kc):
            for panel in range(panel_count):
                memcpy(packed + (panel * kc + p) * MR, a + p * cs_a + panel * MR, MR * sizeof(real))
        return
    for panel in range(panel_count):
        for p in range(kc):
            for row in range(mr):
                packed[(panel * kc + p) * MR + row] = a[p * cs_a + (panel * MR + row) * rs_a]
