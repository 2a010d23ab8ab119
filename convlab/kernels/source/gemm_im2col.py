"""Addressing for the implicit GEMM: a tensor as an im2col matrix, and the filter as the matrix B.

`convlab.kernels.implicit_gemm.descriptor` explains both, and defines LAYOUT and GEMM.
    a row is     (n, d, h, w): an image of the batch, and the index of a window in it
    a column is  (c, d, h, w): a channel of the group, and a position within the window
"""

import triton
import triton.language as tl

from convlab.kernels.source.indexing import (
    compute_scalar_pointers,
    in_bounds,
    load_coalesced,
    udivmod,
    unravel_domain_index,
    unravel_index,
)


@triton.jit
def unravel_column(column: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    if LAYOUT.pixel_size > 1:  # equal to the next case, but Triton can prove that (w, c) is contiguous
        sizes = (LAYOUT.window[0], LAYOUT.window[1], LAYOUT.window[2] * LAYOUT.channels)
        _, d, h, wc = unravel_index(column, sizes)
        w, c = udivmod(wc, LAYOUT.channels)
    elif LAYOUT.channels_last:
        position, c = udivmod(column, LAYOUT.channels)
        _, d, h, w = unravel_index(position, LAYOUT.window)
    else:
        c, d, h, w = unravel_index(column, LAYOUT.window)
    return c, d, h, w


@triton.jit
def ravel_column(c: tl.tensor, position: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The inverse of `unravel_column`, with (d, h, w) as the flat index `position`."""
    return position * LAYOUT.channels + c if LAYOUT.channels_last else c * LAYOUT.window_size + position


@triton.jit
def compute_offsets(
    view: tl.tuple, group: tl.tensor, rows: tl.tensor, cols: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Return the element offsets of a tile of an im2col matrix, and the mask of those inside the tensor."""
    row, column = unravel_domain_index(rows, view.domain), unravel_column(cols, LAYOUT)
    row_offsets = row[0] * view.strides[0] + group * LAYOUT.channels * view.strides[1]
    column_offsets = column[0] * view.strides[1] if LAYOUT.pixel_size == 1 else 0
    mask = rows < view.domain.size
    if (cols.numel - 1) & LAYOUT.columns:  # the column count is not a multiple of the tile's
        mask &= cols < LAYOUT.columns
    for dim in tl.static_range(3):
        start = row[1 + dim] * LAYOUT.stride[dim] - LAYOUT.padding[dim]
        delta = column[1 + dim] * LAYOUT.dilation[dim]
        if dim == 2 and LAYOUT.pixel_size > 1:
            start, delta = start * LAYOUT.pixel_size, udivmod(cols, LAYOUT.window[2] * LAYOUT.pixel_size)[1]
        row_offsets += start * view.strides[2 + dim]
        column_offsets += delta * view.strides[2 + dim]
        if LAYOUT.needs_mask[dim]:
            mask &= in_bounds(start + delta, view.sizes[dim])
    return row_offsets + column_offsets, mask


@triton.jit
def compute_tap_mask(view: tl.tuple, rows: tl.tensor, cols: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The mask of `compute_offsets`, in half as many instructions if `rows` is loop-invariant.

    As in CUTLASS's optimized iterators, a row has one bit for each tap along each dimension, which is set if
    that tap is out of bounds. A column has the bits of its own taps, so one AND tests all dimensions.
    """
    row, column = unravel_domain_index(rows, view.domain), unravel_column(cols, LAYOUT)
    row_bits = tl.where(rows < view.domain.size, 0b10, 0b11)  # the low two bits test the matrix's edges
    column_bits = tl.where(cols < LAYOUT.columns, 0b01, 0b11)
    first_bit = 0b100
    for dim in tl.static_range(3):
        if LAYOUT.needs_mask[dim]:
            start = row[1 + dim] * LAYOUT.stride[dim] - LAYOUT.padding[dim]
            for tap in tl.static_range(LAYOUT.window[dim]):
                is_inside = in_bounds(start + tap * LAYOUT.dilation[dim], view.sizes[dim])
                row_bits |= tl.where(is_inside, 0, first_bit << tap)
            column_bits |= first_bit << column[1 + dim]
            first_bit <<= LAYOUT.window[dim]
    return row_bits & column_bits == 0


@triton.jit
def compute_pointers(
    ptr: tl.tensor, view: tl.tuple, group: tl.tensor, rows: tl.tensor, cols: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tuple:
    offsets, mask = compute_offsets(view, group, rows, cols, LAYOUT)
    return ptr + offsets if LAYOUT.vector_width > 1 else compute_scalar_pointers(ptr, offsets), mask


@triton.jit
def load_im2col(
    ptr: tl.tensor, view: tl.tuple, group: tl.tensor, rows: tl.tensor, cols: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Load a tile, with zeros for the padding. `rows` and `cols` are its two axes, in either order."""
    offsets, mask = compute_offsets(view, group, rows, cols, LAYOUT)
    if LAYOUT.uses_tap_mask:
        mask = compute_tap_mask(view, rows, cols, LAYOUT)
    if LAYOUT.vector_width > 1:  # Triton can prove which axis is contiguous
        tile = tl.load(ptr + offsets, mask, other=0.0)
    else:
        tile = load_coalesced(ptr, offsets, mask, rows if LAYOUT.is_m_major else cols)
    return tile


@triton.jit
def compute_weight_offsets(group: tl.tensor, k: tl.tensor, n: tl.tensor, GEMM: tl.constexpr) -> tl.tuple:
    """Return the offsets in the filter of B[k, n], and a mask that is false at B's structural zeros."""
    a_column, c_column = unravel_column(k, GEMM.a), unravel_column(n, GEMM.c)
    c_in, c_out, group = a_column[0], c_column[0], group * GEMM.merged_groups
    mask = (k < GEMM.a.columns) & (n < GEMM.c.columns)
    if GEMM.a.channels != GEMM.in_channels:  # merged groups, or padded channels
        in_group, c_in = udivmod(c_in, GEMM.in_channels)
        out_group, c_out = udivmod(c_out, GEMM.out_channels)
        mask &= in_group == out_group
        group += out_group
    offsets = GEMM.w_offset + group * GEMM.w_stride_g + c_in * GEMM.w_stride_in + c_out * GEMM.w_stride_out
    for dim in tl.static_range(3):
        delta = a_column[1 + dim] * GEMM.maps[dim].in_coeff + c_column[1 + dim] * GEMM.maps[dim].out_coeff
        tap, remainder = udivmod(delta + GEMM.maps[dim].offset, GEMM.maps[dim].dilation)
        offsets += tap * GEMM.maps[dim].w_stride
        if GEMM.maps[dim].has_zeros:
            mask &= (remainder == 0) & in_bounds(tap, GEMM.maps[dim].kernel_size)
    return offsets, mask
