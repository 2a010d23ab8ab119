"""One mapping of a convolution to a GEMM, and how the kernel addresses the tensors under it."""

from functools import cache
from itertools import compress
from math import gcd, prod
from typing import NamedTuple

from convlab.geometry import Problem, Shape, Spec
from convlab.geometry.spec import MAX_ALIGNMENT
from convlab.kernels import views
from convlab.kernels.elementwise import ElementwiseOp
from convlab.kernels.implicit_gemm.descriptor import AxisTiling, Im2colLayout, make_descriptor
from convlab.kernels.launch import ceil_div, next_power_of_two, round_up
from convlab.kernels.views import get_row_vector_width, get_vector_width

Tile = tuple[int, int, int]  #: BLOCK_M, BLOCK_N, BLOCK_K


class GemmMapping(NamedTuple):
    is_dgrad: bool  #: A is read from y and C is x, instead of the reverse
    block: Shape  #: outputs along D, H and W in one row of C
    merged_groups: int
    #: Tensor cores need aligned 16-byte loads to run at full speed, and a copy of A's tensor that enables
    #: them often pays off: "channels" converts it to channels-last, "rows" pads and aligns each row.
    copy: str | None

    def __str__(self) -> str:
        """Its part of the algorithm's name, which is stored in the autotune cache."""
        block = "x".join(str(size) for dim, size in enumerate(self.block) if max(self.block[: dim + 1]) > 1)
        merge = f"merge{self.merged_groups}-" * (self.merged_groups > 1)
        return f"block{block}-" * bool(block) + merge + f"copy_{self.copy}-" * bool(self.copy)


class GemmProblem:
    """A mapping, applied to a 3-D problem. `a` and `c` are the tensors of those matrices; `m` is M."""

    def __init__(self, problem: Problem, mapping: GemmMapping) -> None:
        is_dgrad, block, merged_groups, copy = mapping
        a, c = (problem.y, problem.x) if is_dgrad else (problem.x, problem.y)
        groups, out_shape = problem.groups // merged_groups, c.shape[2:]
        tilings = tuple(AxisTiling.from_axis(axis, size, is_dgrad) for axis, size in zip(problem.axes, block))
        self.domain = tuple(map(AxisTiling.count_blocks, tilings, out_shape))
        self.m = problem.batch * prod(self.domain)

        self.copy_op: ElementwiseOp | None = None  #: if there is one, `a` is its target
        width, w_tiling = MAX_ALIGNMENT // a.itemsize, tilings[2]
        if copy:
            self.copy_op, tilings = _make_aligned_copy(a, tilings, out_shape, copy == "channels", groups > 1)
            a = self.copy_op.target
        elif get_vector_width(a, 4) == width and w_tiling.stride % width == 0 and w_tiling.dilation == 1:
            tilings = (*tilings[:2], w_tiling.pad_window(width, -w_tiling.padding % width))  # no copy needed

        shift = tuple(tiling.shift for tiling in tilings)
        a_layout = Im2colLayout.for_input(a, groups, tilings, out_shape)
        c_layout = Im2colLayout.for_output(c, groups, block, shift)
        a_layout = _vectorize_layout(a, a_layout, self.domain)
        if problem.direction != "backward_weight":  # whose loop is over the rows
            a_layout = a_layout._replace(uses_tap_mask=_can_use_tap_mask(a_layout))
        layouts = a_layout, _vectorize_layout(c, c_layout, self.domain)
        self.problem, self.mapping, self.a, self.c = problem, mapping, a, c
        self.descriptor = make_descriptor(problem, is_dgrad, tilings, merged_groups, *layouts)
        #: Vector loads from the filter can feed the tensor cores. float32 must be rounded first.
        self.can_load_b_directly = self.descriptor.is_b_vectorizable and problem.dtype != "float32"
        self.get_store_layout = cache(self._get_store_layout)  # the search calls it for each config

    def count_b_tiles(self, tile: Tile) -> int:
        """The [BLOCK_K, BLOCK_N] tiles of B in all groups: wgrad's programs per split."""
        k, n = self.descriptor.a.columns, self.descriptor.c.columns
        return self.descriptor.groups * ceil_div(k, tile[2]) * ceil_div(n, tile[1])

    def _get_store_layout(
        self, block_n: int, residual: Spec | None = None
    ) -> tuple[int, Im2colLayout, Shape]:
        """The kernel's ROW_SPLIT, and the layout and iteration domain of C after that split."""
        layout = self.descriptor.c
        row_split = layout.window[2]
        if layout.pixel_size > 1 and residual and residual.strides != self.c.strides:
            layout = layout._replace(pixel_size=1, vector_width=1)
        if layout.channels_last or row_split > block_n or row_split.bit_count() > 1:
            return 1, layout, self.domain
        block, domain = (*layout.window[:2], 1), (*self.domain[:2], self.domain[2] * row_split)
        store = Im2colLayout.for_output(self.c, self.descriptor.groups, block, layout.padding)
        store = _vectorize_layout(self.c, store._replace(needs_mask=layout.needs_mask), domain)
        return row_split, store, domain


def _make_aligned_copy(
    source: Spec, tilings: tuple[AxisTiling, ...], out_shape: Shape, channels_last: bool, is_grouped: bool
) -> tuple[ElementwiseOp, tuple[AxisTiling, ...]]:
    """The op that copies `source` into a layout with aligned vectors, and the tilings of that copy."""
    width, (batch, channels, *image), axes = MAX_ALIGNMENT // source.itemsize, source.shape, list(tilings)
    if channels_last and not is_grouped:  # RGB is padded to four channels
        channels = round_up(channels, min(next_power_of_two(channels), width))
    pixels = width // gcd(width, channels if channels_last else 1)  # per vector
    can_align = axes[2].stride % pixels == 0 and axes[2].dilation == 1 and not (channels_last and is_grouped)
    if pads_window := pixels > 1 and can_align:
        axes[2] = axes[2].pad_window(pixels)
    shift = [0, 0, 0]
    for dim, axis in enumerate(axes):  # materialized padding needs no mask
        padded_size = axis.padding + axis.get_input_end(out_shape[dim])
        if (dim == 2 and pads_window) or padded_size < 1.1 * image[dim]:
            image[dim], shift[dim], axes[dim] = padded_size, axis.padding, axis._replace(padding=0)
    target = source.packed((batch, channels, *image), source.dtype, channels_last=channels_last)
    return ElementwiseOp(source, target, tuple(shift)), tuple(axes)


def _vectorize_layout(spec: Spec, layout: Im2colLayout, domain: Shape) -> Im2colLayout:
    """Set `vector_width`, `pixel_size` and `is_m_major` for the widest accesses that `spec` allows."""
    if not layout.channels_last:
        flat = _is_pointwise(spec, layout, domain) and views.flatten_spatial_dims(spec)
        width = get_row_vector_width(flat or spec, _get_max_row_width(layout))
        return layout._replace(vector_width=width, is_m_major=layout.stride[2] < 8)
    width = gcd(get_vector_width(spec, 1), layout.channels)
    if layout.channels == spec.shape[1] == spec.strides[4]:
        merged = layout._replace(pixel_size=layout.channels)
        merged_width = get_row_vector_width(views.merge_channels_into_width(spec), _get_max_row_width(merged))
        if merged_width > width:
            return merged._replace(vector_width=merged_width)
    is_m_major = width == 1 and layout.columns > 2 * layout.stride[2] * spec.strides[4]
    return layout._replace(vector_width=width, is_m_major=is_m_major)


def _can_use_tap_mask(layout: Im2colLayout) -> bool:
    """Whether each vector lies within one tap, and the taps that need a bounds check fit in an int32."""
    tap_count = sum(compress(layout.window, layout.needs_mask))
    is_channel_vector = layout.channels_last and layout.pixel_size == 1 and layout.vector_width > 1
    return is_channel_vector and 0 < tap_count <= 28


def _is_pointwise(spec: Spec, layout: Im2colLayout, domain: Shape) -> bool:
    """Whether the matrix has exactly one row per pixel of the tensor."""
    is_identity = layout.window_size == 1 and not any(layout.padding) and max(layout.stride) == 1
    return is_identity and domain == spec.shape[2:]


def _get_max_row_width(layout: Im2colLayout) -> int:
    """The widest aligned vector along W that divides every window, or every row of pixels."""
    window, stride, padding = layout.window[2], layout.stride[2], layout.padding[2]
    if window == stride == layout.pixel_size == 1:
        return gcd(8, padding)
    return gcd(8, layout.pixel_size * gcd(window, stride, padding)) if layout.dilation[2] == 1 else 1


def make_matrix_view(
    spec: Spec, layout: Im2colLayout, domain: Shape, *others: Spec, keeps_batch: bool = False
) -> views.TensorView:
    """The view of a tensor as a matrix. `others` are tensors that the kernel indexes with the same domain.

    `keeps_batch`: the kernel needs each row's batch index, so the batch must stay a separate dimension.
    """
    flat = views.flatten_spatial_dims(spec)
    if layout.pixel_size > 1:
        spec = views.merge_channels_into_width(spec)
    elif _is_pointwise(spec, layout, domain) and flat and all(map(views.flatten_spatial_dims, others)):
        spec, domain = flat, flat.shape[2:]  # a 14×14 image has no aligned rows, but 196 pixels are 49 × 4
        if layout.channels_last and not keeps_batch and (matrix := views.merge_pixels_into_batch(spec)):
            spec, domain = matrix, (1, 1, 1)  # a row's address then takes no division
    return views.make_view(spec, domain, max_row_width=_get_max_row_width(layout))
