"""Winograd's F(2, 3): two outputs of a 3-tap filter from four multiplications instead of six.

    y = Aᵀ · [(G · w) ⊙ (Bᵀ · x)]        for a patch x of 4 inputs

The three matrices only add, subtract and halve, and their cost is shared among all the channels. Applied
along each dimension in turn, they give 2×2 outputs for 16 multiplications, not 36. They also mix the inputs
of a patch, so a huge value's rounding error can reach outputs outside its window.
(Lavin and Gray, 2015, arXiv:1509.09308.)
"""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np

from convlab.cpu import windows
from convlab.cpu.base import NumpyAlgorithm
from convlab.cpu.phases import get_largest_phase, make_passes
from convlab.cpu.windows import Floats, count_tiles, merge_tiles, pad_to_tiles, split_groups
from convlab.geometry import ConvError, Problem, Shape, format_shape


class Transforms(NamedTuple):
    data: Floats  #: Bᵀ
    filter: Floats  #: G
    output: Floats  #: Aᵀ


#: By the number of taps along a dimension. With one tap there is nothing to save.
TRANSFORMS = {
    1: Transforms(np.eye(1), np.eye(1), np.eye(1)),
    3: Transforms(
        data=np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]),
        filter=np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]),
        output=np.array([[1, 1, 1, 0], [0, 1, -1, -1]]),
    ),
}


def correlate(x: Floats, w: Floats, groups: int = 1) -> Floats:
    """The forward pass at stride 1.

    >>> correlate(np.array([[[1.0, 2, 3, 4]]]), np.array([[[1.0, 10, 100]]]))
    array([[[321., 432.]]])
    """
    axes, outputs = _get_transforms(w.shape[2:]), windows.get_output_size(x, w)
    tile, patch = _get_tile_sizes(axes)
    data = _transform_tiles(pad_to_tiles(x, outputs, tile), tile, [t.data for t in axes])
    filters = apply_transform(np.moveaxis(w, (0, 1), (-2, -1)), [t.filter for t in axes])
    # ⊙, summed over the channels: one matrix product for each element of the patch.
    products = split_groups(filters, groups, axis=len(patch)) @ split_groups(data, groups, axis=len(patch))
    tiles = apply_transform(products, [t.output for t in axes])
    tiles = tiles.reshape(*tile, len(w), len(x), *count_tiles(outputs, tile))
    return merge_tiles(np.moveaxis(tiles, range(len(tile)), range(-len(tile), 0)).swapaxes(0, 1), outputs)


def compute_weight_gradient(x: Floats, dy: Floats, groups: int = 1) -> Floats:
    """The transposed formula: dw = Gᵀ · Σ over the tiles of [(A · dy) ⊙ (Bᵀ · x)]."""
    axes, outputs = _get_transforms(windows.get_kernel_size(x, dy)), dy.shape[2:]
    tile, patch = _get_tile_sizes(axes)
    data = _transform_tiles(pad_to_tiles(x, outputs, tile), tile, [t.data for t in axes])
    gradients = _transform_tiles(pad_to_tiles(dy, outputs, tile), tile, [t.output.T for t in axes])
    gradients, data = (split_groups(array, groups, axis=len(patch)) for array in (gradients, data))
    dw = apply_transform(windows.merge_groups(gradients @ data.mT, len(patch)), [t.filter.T for t in axes])
    return np.moveaxis(dw, (-2, -1), (0, 1))


def apply_transform(array: Floats, matrices: Iterable[Floats]) -> Floats:
    """Multiply the array's first dimension by the first matrix, its second by the second, and so on."""
    for axis, matrix in enumerate(matrices):
        outer, inner = array.shape[:axis], array.shape[axis + 1 :]
        array = matrix.astype(np.result_type(array, 1.0)) @ array.reshape(*outer, -1, prod(inner))
        array = array.reshape(*outer, -1, *inner)
    return array


def _transform_tiles(array: Floats, tile: Shape, matrices: list[Floats]) -> Floats:
    """One patch for each tile, transformed, as (*patch, channels, images and tiles)."""
    patch = tuple(matrix.shape[1] for matrix in matrices)
    patches = windows.view_windows(array, patch, tile).swapaxes(0, 1)
    patches = np.moveaxis(patches, range(-len(tile), 0), range(len(tile)))
    return apply_transform(np.ascontiguousarray(patches).reshape(*patch, array.shape[1], -1), matrices)


def _check_kernel_size(kernel: Shape) -> str | None:
    if not set(kernel) <= set(TRANSFORMS):
        return f"it needs 1 or 3 taps along each dimension, but the kernel is {format_shape(kernel)}"
    return None


def _get_transforms(kernel: Shape) -> list[Transforms]:
    if reason := _check_kernel_size(kernel):
        raise ConvError(f"Winograd cannot run: {reason}.")
    return [TRANSFORMS[taps] for taps in kernel]


def _get_tile_sizes(axes: list[Transforms]) -> tuple[Shape, Shape]:
    """The size of a tile of outputs, and of the patch of inputs that it reads."""
    tile, patch = zip(*(axis.output.shape for axis in axes))
    return tile, patch


forward, backward_input, backward_weight = PASSES = make_passes(correlate, compute_weight_gradient)


class Winograd(NumpyAlgorithm):
    name = "winograd"
    notes = "F(2, 3) along each dimension"
    transforms = True
    passes = PASSES

    def why_not(self, problem: Problem) -> str | None:
        if max(problem.kernel) == 1:
            return "a pointwise kernel has no multiplications to save"
        if problem.is_strided:
            return "at a stride above 1, adjacent windows overlap too little"
        return _check_kernel_size(problem.kernel) or super().why_not(problem)

    def count_workspace(self, problem: Problem) -> int:
        phase = get_largest_phase(problem)
        tile, patch = _get_tile_sizes(_get_transforms(phase.kernel))
        tiles = problem.batch * prod(count_tiles(phase.outputs, tile))
        patches = problem.groups * phase.count_planes(tiles)
        return 3 * patches * prod(patch) * problem.x.itemsize  # a transform's input, and two of its stages
