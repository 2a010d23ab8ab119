"""A long filter as a product with a band matrix.

With few output channels, im2col copies a whole window to make a single output, and BLAS has nothing to reuse.
So compute a tile of adjacent outputs at once. Together they read one patch, little longer than a window, and
each has its own copy of the filter, shifted by one. The copies form a banded (Toeplitz) matrix:

    y0       a b c · ·       x0
    y1   =   · a b c ·   ·   ⋮
    y2       · · a b c       x4

That is a convolution with more output channels and a stride of one tile, which im2col does well. The longer
the filter, the smaller the fraction of the work that is wasted on zeros.
"""

from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np
import scipy  # its parts load on first use
from numpy.lib.stride_tricks import as_strided

from convlab import devices
from convlab.algorithm import Plan
from convlab.cpu import im2col, windows
from convlab.cpu.phases import get_largest_phase, make_passes
from convlab.cpu.windows import Floats, count_tiles, crop_to_size, pad_to_tiles, split_groups
from convlab.devices import Array
from convlab.geometry import Problem, Shape, Spec, span
from convlab.geometry.sizes import Sizes

#: The cost of copying one element into the im2col matrix, in BLAS multiplications.
COPY_COST = 24


def make_band_matrix(w: Floats, tile: Sizes) -> Floats:
    """The filters of all the outputs of a tile, as a weight of shape (out_channels · tile, channels, *patch).

    >>> make_band_matrix(np.array([[[1, 2, 3]]]), 3)[:, 0]
    array([[1, 2, 3, 0, 0],
           [0, 1, 2, 3, 0],
           [0, 0, 1, 2, 3]])
    """
    tile = windows.expand_sizes(tile, w)
    matrix = np.zeros((len(w) * prod(tile), w.shape[1], *_get_patch_size(tile, w.shape[2:])), w.dtype)
    _view_diagonals(matrix, tile)[...] = w
    return matrix


def correlate(x: Floats, w: Floats, groups: int = 1, limit: int = im2col.CHUNK_BYTES) -> Floats:
    """The forward pass at stride 1."""
    outputs = windows.get_output_size(x, w)
    tile = select_tile(len(w) // groups, len(x), outputs, w.shape[2:])
    y = im2col.forward(pad_to_tiles(x, outputs, tile), make_band_matrix(w, tile), tile, 1, groups, limit)
    y = y.reshape(len(x), len(w), *tile, *y.shape[2:])
    y = windows.merge_tiles(np.moveaxis(y, range(2, x.ndim), range(-len(tile), 0)), outputs)
    if not np.isfinite(y).all():
        _recompute_nonfinite(x, w, y, groups, limit)
    return y


def compute_weight_gradient(x: Floats, dy: Floats, groups: int, limit: int = im2col.CHUNK_BYTES) -> Floats:
    """Each tap fills a diagonal of the band matrix, so dw sums that matrix's gradient along its diagonals."""
    outputs = dy.shape[2:]
    tile = select_tile(dy.shape[1] // groups, len(x), outputs, windows.get_kernel_size(x, dy))
    tiles = windows.view_windows(pad_to_tiles(dy, outputs, tile), tile, tile)
    tiles = np.moveaxis(tiles, range(-len(tile), 0), range(2, x.ndim))
    as_channels = tiles.reshape(len(dy), -1, *count_tiles(outputs, tile))
    matrix = im2col.backward_weight(pad_to_tiles(x, outputs, tile), as_channels, tile, 1, groups, limit)
    return _view_diagonals(matrix, tile).sum(axis=tuple(range(len(tile))))


@lru_cache(maxsize=256)
def select_tile(channels: int, images: int, outputs: Shape, kernel: Shape) -> Shape:
    """Double the tile's sides while that saves more in copies than it costs in multiplications by zero."""

    def get_cost(tile: Shape) -> int:
        tiles, rows = images * prod(count_tiles(outputs, tile)), channels * prod(tile)
        return prod(_get_patch_size(tile, kernel)) * (tiles * rows + COPY_COST * (tiles + rows))

    tile = (1,) * len(kernel)
    while True:
        doubled = [(*tile[:axis], 2 * side, *tile[axis + 1 :]) for axis, side in enumerate(tile)]
        best = min(tile, *reversed(doubled), key=get_cost)
        if best == tile:
            return tile
        tile = best


def _get_patch_size(tile: Shape, kernel: Shape) -> Shape:
    return tuple(side + taps - 1 for side, taps in zip(tile, kernel))


def _view_diagonals(matrix: Floats, tile: Shape) -> Floats:
    """The copies of the weight within a band, as a view of shape (*tile, out_channels, channels, *kernel)."""
    matrix, rank = matrix.reshape(-1, *tile, *matrix.shape[1:]), len(tile)
    kernel = np.subtract(matrix.shape[-rank:], tile) + 1
    filter_stride, *tile_strides, channel_stride = matrix.strides[:-rank]
    tap_strides = matrix.strides[-rank:]
    shape = (*tile, len(matrix), matrix.shape[1 + rank], *kernel)
    strides = *np.add(tile_strides, tap_strides), filter_stride, channel_stride, *tap_strides
    return as_strided(matrix, shape, strides)


def _recompute_nonfinite(x: Floats, w: Floats, y: Floats, groups: int, limit: int) -> None:
    """0 · NaN is NaN, so the zeros of the band propagate a NaN or an infinity to its whole tile.

    Those outputs are recomputed by im2col, unless their own window contains a NaN, which makes them correct.
    So an all-NaN gradient, which is routine under loss scaling, needs no recomputation.
    """
    kernel = w.shape[2:]
    is_nan = split_groups(np.isnan(x), groups).any(axis=2)
    origin = (0, 0, *(-(taps // 2) for taps in kernel))
    window_has_nan = scipy.ndimage.maximum_filter(is_nan, (1, 1, *kernel), origin=origin)
    is_wrong = split_groups(~np.isfinite(y), groups).any(axis=2) & ~crop_to_size(window_has_nan, y.shape[2:])
    for image in range(len(y)):
        if (mask := is_wrong[image].any(axis=0)).any():
            box = [slice(index.min(), index.max() + 1) for index in np.nonzero(mask)]
            input_box = [slice(side.start, side.stop + taps - 1) for side, taps in zip(box, kernel)]
            y[image, None, :, *box] = im2col.forward(x[image, None, :, *input_box], w, 1, 1, groups, limit)


forward, backward_input, backward_weight = PASSES = make_passes(correlate, compute_weight_gradient)


class Banded(im2col.Im2col):
    name = "banded"
    notes = "a matrix product with a Toeplitz band"
    passes = PASSES

    def why_not(self, problem: Problem) -> str | None:
        if max(get_largest_phase(problem).kernel) == 1:
            return "its windows do not overlap, so a band would be nearly all zeros"
        return super().why_not(problem)

    def plan(self, problem: Problem) -> Plan:
        if problem.direction != "backward_input" or problem.is_strided:
            return super().plan(problem)
        # `backward_input` also computes the padding's gradient, which is much of the work for a long filter.
        device, inner = devices.of(problem), super().plan(_to_forward_problem(problem))

        def run(dy: Array, w: Array, *rest: Array) -> Array:
            w = windows.transpose_filter(device.download(w), problem.groups)
            return inner.run(dy, device.upload(w), *rest)

        return inner._replace(run=run)

    def count_workspace(self, problem: Problem) -> int:
        """The band matrix, and one im2col chunk: of tiles, or of recomputed outputs."""
        in_channels, out_channels, outputs, kernel = get_largest_phase(problem)
        tile, rows, taps = _get_band_shape(problem)
        tiled = (problem.batch, rows, *count_tiles(outputs, tile)), problem.groups * taps
        recomputed = (1, problem.groups * out_channels, *outputs), problem.groups * in_channels * prod(kernel)
        dtype, limit = problem.dtype, self.get_chunk_limit(problem)
        layouts = (im2col.get_workspace_layout(*sizes, dtype, limit) for sizes in (tiled, recomputed))
        return _count_band_bytes(problem) + max(layout.nbytes for layout in layouts)

    def get_chunk_limit(self, problem: Problem) -> int:
        return min(im2col.CHUNK_BYTES, problem.options.workspace_limit - _count_band_bytes(problem))


def _to_forward_problem(problem: Problem) -> Problem:
    """A backward_input of stride 1 as a forward pass over dy, with the transposed filter flipped."""
    halos = (span(taps, step) - 1 for taps, step in zip(problem.kernel, problem.dilation))
    return replace(
        problem,
        direction="forward",
        x=problem.y,
        w=Spec.packed((problem.in_channels, problem.group_out_channels, *problem.kernel), problem.dtype),
        y=problem.x,
        padding=tuple((halo - a, halo - b) for halo, (a, b) in zip(halos, problem.padding)),
        flip=not problem.flip,
    )


def _get_band_shape(problem: Problem) -> tuple[Shape, int, int]:
    """The tile, and the band matrix's row and column counts."""
    in_channels, out_channels, outputs, kernel = get_largest_phase(problem)
    tile = select_tile(out_channels, problem.batch, outputs, kernel)
    return tile, problem.groups * out_channels * prod(tile), in_channels * prod(_get_patch_size(tile, kernel))


def _count_band_bytes(problem: Problem) -> int:
    copies = 2 if problem.direction == "backward_weight" else 1  # the accumulator, and a chunk's partial sum
    return copies * prod(_get_band_shape(problem)[1:]) * problem.x.itemsize
