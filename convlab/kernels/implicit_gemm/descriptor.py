"""A convolution as a GEMM, C [M, N] = A [M, K] × B [K, N], and the constants that describe it to the kernels.

Partition the output into blocks. A row of C holds one block's outputs in all channels, and the same row of A,
the im2col matrix, holds the window of inputs that the block reads. B[k, n] is the weight that connects input
k of a window to output n of a block, or a structural zero if none does. The block size selects the method:

- One output: the usual implicit GEMM. B is the filter, reshaped.
- dgrad at stride s, in blocks of s: the s phases become the output channels of a convolution at stride 1.
- Larger blocks: B is a band (Toeplitz) matrix. Its zeros waste FLOPs, but a filter with few channels now
  fills a tensor core tile, and each input is loaded once for the entire block.

Small groups are merged for the same reason, into a block-diagonal B.
"""

from math import prod
from typing import Any, NamedTuple, Self

from convlab.geometry import Problem, Shape, Spec, span
from convlab.geometry.sizes import Axis
from convlab.geometry.spec import MAX_ALIGNMENT
from convlab.kernels.launch import ceil_div, round_up
from convlab.kernels.views import get_vector_width, has_contiguous_channels


class Im2colLayout(NamedTuple):
    """A tensor as a matrix. Per dimension, position t of window q is `q·stride − padding + t·dilation`."""

    channels: int
    window: Shape  #: D, H, W
    stride: Shape
    dilation: Shape
    padding: Shape
    needs_mask: tuple[bool, ...]  #: for each dimension: whether a window can extend past the tensor
    window_size: int  #: prod(window)
    columns: int  #: channels × window_size
    channels_last: bool  #: the columns are ordered (d, h, w, c), not (c, d, h, w)
    vector_width: int = 1  #: elements per load or store instruction
    pixel_size: int = 1  #: if above 1: C is merged into W, which then has this many elements per pixel
    is_m_major: bool = False  #: adjacent elements in memory are in adjacent rows, not adjacent columns
    uses_tap_mask: bool = False  #: see `compute_tap_mask`

    @classmethod
    def for_input(cls, spec: Spec, groups: int, tilings: tuple["AxisTiling", ...], out_shape: Shape) -> Self:
        _, _, window, stride, dilation, padding, _ = zip(*tilings)
        ends = map(AxisTiling.get_input_end, tilings, out_shape)
        masks = tuple(before > 0 or end > size for before, end, size in zip(padding, ends, spec.shape[2:]))
        channels, size, is_last = spec.shape[1] // groups, prod(window), has_contiguous_channels(spec)
        return cls(channels, window, stride, dilation, padding, masks, size, channels * size, is_last)

    @classmethod
    def for_output(cls, spec: Spec, groups: int, block: Shape, shift: Shape) -> Self:
        masks = tuple(start > 0 or size % step > 0 for step, start, size in zip(block, shift, spec.shape[2:]))
        channels, size, is_last = spec.shape[1] // groups, prod(block), has_contiguous_channels(spec)
        return cls(channels, block, block, (1, 1, 1), shift, masks, size, channels * size, is_last)


class FilterIndexMap(NamedTuple):
    """In one dimension, input t and output b use the tap `(t·in_coeff + b·out_coeff + offset) / dilation`."""

    in_coeff: int
    out_coeff: int
    offset: int
    dilation: int
    kernel_size: int
    w_stride: int
    has_zeros: bool  #: for some t and b, the tap is fractional or out of range


class GemmDescriptor(NamedTuple):
    """Here "in" and "out" refer to the tensors of A and C: x and y in fprop, dy and dx in dgrad."""

    a: Im2colLayout
    c: Im2colLayout
    maps: tuple[FilterIndexMap, ...]  #: D, H, W
    groups: int  #: independent GEMMs
    merged_groups: int  #: convolution groups per GEMM
    in_channels: int  #: per convolution group, as is `out_channels`
    out_channels: int
    has_zeros: bool  #: B has structural zeros
    is_b_vectorizable: bool  #: tiles of B can be loaded from the filter in 16-byte vectors
    is_b_n_major: bool  #: the filter's stride along N is smaller than along K
    w_offset: int  #: of the first tap; then the filter's strides per group, "in" channel and "out" channel
    w_stride_g: int
    w_stride_in: int
    w_stride_out: int

    def without_image_layout(self) -> Self:
        """Reset the fields that depend on the images, so that a kernel that reads none is compiled once."""
        reset: dict[str, Any] = {"needs_mask": (True,) * 3, **Im2colLayout._field_defaults}
        return self._replace(a=self.a._replace(**reset), c=self.c._replace(**reset))


class AxisTiling(NamedTuple):
    """The output blocks along one dimension, and their input windows as in `Im2colLayout`."""

    block: int
    shift: int  #: the first block starts this many elements before the output
    window: int
    stride: int
    dilation: int
    padding: int
    coefficients: tuple[int, int, int]  #: `in_coeff`, `out_coeff` and `offset` of the `FilterIndexMap`

    @classmethod
    def from_axis(cls, axis: Axis, block: int, is_dgrad: bool) -> Self:
        """In dgrad, `block` must be a multiple of the stride."""
        dilation, last_tap = axis.dilation if block == 1 else 1, span(axis.kernel, axis.dilation) - 1
        if not is_dgrad:
            window = ((block - 1) * axis.stride + last_tap) // dilation + 1
            coefficients = (dilation, -axis.stride, 0)
            return cls(block, 0, window, block * axis.stride, dilation, axis.before, coefficients)
        # Output o reads input (o + padding − tap·dilation) / stride. The window is smallest if the blocks
        # start where o + padding is a multiple of the stride.
        skipped, shift = divmod(axis.before, axis.stride)
        halo, stride = last_tap // axis.stride, block // axis.stride
        window = (halo + stride - 1) // dilation + 1
        coefficients = (-dilation * axis.stride, 1, halo * axis.stride)
        return cls(block, shift, window, stride, dilation, halo - skipped, coefficients)

    def count_blocks(self, output_size: int) -> int:
        return ceil_div(output_size + self.shift, self.block)

    def get_input_end(self, output_size: int) -> int:
        """One past the last input index that any window reads."""
        last_start = (self.count_blocks(output_size) - 1) * self.stride - self.padding
        return last_start + (self.window - 1) * self.dilation + 1

    def pad_window(self, multiple: int, before: int = 0) -> Self:
        """Start the window `before` inputs earlier, and round its size up to a `multiple`."""
        in_coeff, out_coeff, offset = self.coefficients
        window = round_up(self.window + before, multiple)
        coefficients = (in_coeff, out_coeff, offset - before * in_coeff)
        return self._replace(window=window, padding=self.padding + before, coefficients=coefficients)

    def has_zeros(self, axis: Axis, is_dgrad: bool) -> bool:
        nonzero_count = axis.kernel * (self.block // axis.stride if is_dgrad else self.block)
        return nonzero_count < self.window * self.block


def get_tap_strides(w: Spec, flip: bool) -> tuple[int, Shape]:
    """The offset of the filter's first tap, and its spatial strides. `flip` reads it in reverse."""
    if not flip:
        return 0, w.strides[2:]
    last_offset = sum((size - 1) * stride for size, stride in zip(w.shape[2:], w.strides[2:]))
    return last_offset, tuple(-stride for stride in w.strides[2:])


def make_descriptor(
    problem: Problem,
    is_dgrad: bool,
    tilings: tuple[AxisTiling, ...],
    merged: int,
    a: Im2colLayout,
    c: Im2colLayout,
) -> GemmDescriptor:
    """For a 3-D problem, with `merged` groups per GEMM."""
    w, (w_offset, tap_strides) = problem.w, get_tap_strides(problem.w, problem.flip)
    maps = tuple(
        FilterIndexMap(*t.coefficients, axis.dilation, axis.kernel, stride, t.has_zeros(axis, is_dgrad))
        for t, axis, stride in zip(tilings, problem.axes, tap_strides)
    )
    channels = (problem.group_in_channels, problem.group_out_channels)
    strides = (w.strides[1] if channels[0] > 1 else 0, w.strides[0] if channels[1] > 1 else 0)
    x_layout, in_index, out_index = (c, 1, 0) if is_dgrad else (a, 0, 1)
    matches_w = (x_layout.channels_last or x_layout.window_size == 1) and x_layout.channels == channels[0]
    return GemmDescriptor(
        a,
        c,
        maps,
        groups=problem.groups // merged,
        merged_groups=merged,
        in_channels=channels[in_index],
        out_channels=channels[out_index],
        has_zeros=merged > 1 or any(index_map.has_zeros for index_map in maps),
        is_b_vectorizable=matches_w and get_vector_width(w, 1) * w.itemsize == MAX_ALIGNMENT,
        is_b_n_major=a.channels_last and 0 < strides[out_index] < strides[in_index],
        w_offset=w_offset,
        w_stride_g=w.strides[0] * channels[1],
        w_stride_in=strides[in_index],
        w_stride_out=strides[out_index],
    )


def make_basic_descriptor(problem: Problem) -> GemmDescriptor:
    """The fprop GEMM whose B has exactly one entry per weight, in (c, d, h, w) order."""
    tilings = tuple(AxisTiling.from_axis(axis, 1, is_dgrad=False) for axis in problem.axes)
    a = Im2colLayout.for_input(problem.x, problem.groups, tilings, problem.y.shape[2:])
    c = Im2colLayout.for_output(problem.y, problem.groups, (1, 1, 1), (0, 0, 0))
    a, c = a._replace(channels_last=False), c._replace(channels_last=False)
    return make_descriptor(problem, False, tilings, 1, a, c)
