"""A tensor's sizes and strides as kernel arguments.

A thread can access 16 bytes with one instruction, but only if the compiler can prove that they are contiguous
and aligned. For that it needs only the divisibility of each size and stride, and not their values.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple

from convlab.geometry import Spec
from convlab.geometry.spec import MAX_ALIGNMENT
from convlab.kernels.launch import RuntimeInt, ceil_div

IntArgument = RuntimeInt | int


class IterationDomain(NamedTuple):
    """The number of GEMM rows, or of depthwise register tiles, along each spatial dimension."""

    d: IntArgument
    h: IntArgument
    w: IntArgument
    size: IntArgument  #: the total over the batch
    magic_numbers: tuple[tuple[RuntimeInt, RuntimeInt] | None, ...] = (None,) * 3  #: to divide by d, h and w


class TensorView(NamedTuple):
    strides: tuple[IntArgument, ...]  #: N, C, D, H, W
    sizes: tuple[IntArgument, ...]  #: D, H, W
    domain: IterationDomain


#: The view of an absent tensor.
NULL_VIEW = TensorView((0,) * 5, (1,) * 3, IterationDomain(1, 1, 1, 0))


def has_contiguous_channels(spec: Spec) -> bool:
    return spec.shape[1] > 1 and spec.strides[1] == 1


def get_vector_width(spec: Spec, dim: int) -> int:
    """The largest number of elements along dimension `dim` that are always contiguous and aligned."""
    if spec.strides[dim] != 1:
        return 1
    other_strides = [stride for d, stride in enumerate(spec.strides) if d != dim and spec.shape[d] > 1]
    return gcd(max(spec.alignment // spec.itemsize, 1), spec.shape[dim], *other_strides)


def get_row_vector_width(spec: Spec, max_width: int) -> int:
    """The vector width along W, for a kernel that can use at most `max_width` elements."""
    width = gcd(get_vector_width(spec, 4), max_width)
    is_long_signal = max(spec.shape[2:4]) == 1 and spec.shape[4] > 1024
    # 1-D signals have arbitrary lengths, and each partial vector width would be another compilation.
    return 1 if is_long_signal and width < min(max_width, MAX_ALIGNMENT // spec.itemsize) else width


def make_stride_argument(stride: int, vector_width: int, is_int64: bool) -> IntArgument:
    return stride if stride in (0, 1) else RuntimeInt(stride, vector_width, is_int64)


def make_size_argument(size: int, vector_width: int = 1) -> IntArgument:
    return 1 if size == 1 else RuntimeInt(size, gcd(size, vector_width))


def make_view(spec: Spec, domain: Sequence[int], *, max_row_width: int = 1, batch: int = 0) -> TensorView:
    """A kernel's view of `spec` over the index space (`batch` or N, *`domain`), where `domain` is (D, H, W).

    `max_row_width` limits the vector width along W.
    """
    channels_last, is_int64 = has_contiguous_channels(spec), spec.needs_int64_index
    width = get_vector_width(spec, 1) if channels_last else get_row_vector_width(spec, max_row_width)
    values = [stride if size > 1 else 0 for size, stride in zip(spec.shape, spec.strides)]
    strides = [make_stride_argument(stride, width, is_int64) for stride in values]
    if not values[0]:  # batch size 1 uses the same cubin as any other
        strides[0] = RuntimeInt(0, width, is_int64)
    if channels_last and values[4] == spec.shape[1] and not is_int64:
        strides[4] = values[4]  # fixed for the layer, so it can be an immediate operand
    row_width = 1 if channels_last else width
    sizes = tuple(map(make_size_argument, spec.shape[2:], (1, 1, row_width)))
    row_width = row_width if domain[2] >= spec.shape[4] else 1
    size = RuntimeInt((batch or spec.shape[0]) * prod(domain), gcd(domain[2], row_width))
    d, h, w = map(make_size_argument, domain, (1, 1, row_width))
    magic_numbers = tuple(map(_compute_magic_number, (d, h, w)))
    return TensorView(tuple(strides), sizes, IterationDomain(d, h, w, size, magic_numbers))


def _compute_magic_number(size: IntArgument) -> tuple[RuntimeInt, RuntimeInt] | None:
    """For i < 2³¹, `i // size` is `i·multiplier >> shift`: two instructions, where a division takes ten.

    Triton cannot infer contiguity through that, so a vectorized dimension uses plain division.
    """
    if not isinstance(size, RuntimeInt) or size.divisibility > 1:
        return None
    shift = 31 + (size.value - 1).bit_length()
    multiplier = ceil_div(1 << shift, size.value) - (1 << 32)  # the same bits as a signed int32
    return RuntimeInt(multiplier), RuntimeInt(shift)


def flatten_spatial_dims(spec: Spec) -> Spec | None:
    """View (N, C, D, H, W) as (N, C, 1, 1, D·H·W), or return None if the strides do not allow that."""
    dims = [(size, stride) for size, stride in zip(spec.shape[2:], spec.strides[2:]) if size > 1] or [(1, 1)]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in pairwise(dims)):
        return None
    shape = (*spec.shape[:2], 1, 1, prod(spec.shape[2:]))
    return replace(spec, shape=shape, strides=(*spec.strides[:2], 0, 0, dims[-1][1]))


def merge_pixels_into_batch(spec: Spec) -> Spec | None:
    """View (N, C, 1, 1, W) as (N·W, C, 1, 1, 1), or return None if the strides do not allow that."""
    batch, channels, _, _, width = spec.shape
    if width == 1 or (batch > 1 and spec.strides[0] != width * spec.strides[4]):
        return None
    strides = (spec.strides[4], spec.strides[1], 0, 0, 0)
    return replace(spec, shape=(batch * width, channels, 1, 1, 1), strides=strides)


def merge_channels_into_width(spec: Spec) -> Spec:
    """View a channels-last (N, C, D, H, W) as (N, 1, D, H, W·C)."""
    batch, channels, depth, height, width = spec.shape
    return replace(spec, shape=(batch, 1, depth, height, width * channels), strides=(*spec.strides[:4], 1))
