"""im2col: copy each window into a column, and the convolution is one matrix product.

    y  = w  · columns       (out_channels × taps) · (taps × positions), where taps counts the channels too
    dw = dy · columnsᵀ
    dx = wᵀ · dy, with each column added back to the window that it came from (col2im)

BLAS does the arithmetic, near the processor's peak. The cost is memory: an input is copied once for each
window that contains it. So the image is processed in chunks, which reuse one workspace.
"""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from convlab.cpu.base import NumpyAlgorithm, Passes
from convlab.cpu.tiling import iterate_slices
from convlab.cpu.windows import Floats, allocate_dx, get_kernel_size, split_groups, view_windows
from convlab.cpu.workspace_layout import CACHE_LINE, WorkspaceLayout
from convlab.geometry import Problem, Shape
from convlab.geometry.sizes import Sizes

#: The default workspace size. A larger one only evicts the columns from the cache.
CHUNK_BYTES = 4 << 20


def columns(x: Floats, kernel: Shape, stride: Sizes = 1, dilation: Sizes = 1) -> Floats:
    """The whole matrix: a row for each channel and tap, and a column for each image and position.

    >>> columns(np.arange(5).reshape(1, 1, 5), (3,))
    array([[0, 1, 2],
           [1, 2, 3],
           [2, 3, 4]])
    """
    return _move_taps_first(view_windows(x, kernel, stride, dilation)).reshape(x.shape[1] * prod(kernel), -1)


def forward(
    x: Floats, w: Floats, stride: Sizes = 1, dilation: Sizes = 1, groups: int = 1, limit: int = CHUNK_BYTES
) -> Floats:
    """y = w · columns"""
    patches = view_windows(x, w.shape[2:], stride, dilation)
    y = np.empty((len(x), len(w), *patches.shape[2 : x.ndim]), np.result_type(x, w))
    filters = w.reshape(groups, len(w) // groups, -1)
    for chunk in _iterate_chunks(patches, y.shape, y.dtype, groups, limit):
        chunk.windows[...] = patches[chunk.region]
        np.matmul(filters, chunk.columns, out=chunk.product)
        y[chunk.region] = chunk.outputs
    return y


def backward_input(
    dy: Floats, w: Floats, stride: Sizes = 1, dilation: Sizes = 1, groups: int = 1, limit: int = CHUNK_BYTES
) -> Floats:
    """columns = wᵀ · dy, and then col2im."""
    kernel, dx = w.shape[2:], allocate_dx(dy, w, stride, dilation, groups)
    patches = view_windows(dx, kernel, stride, dilation, write=True)
    filters = w.reshape(groups, len(w) // groups, -1)
    for chunk in _iterate_chunks(patches, dy.shape, dx.dtype, groups, limit):
        chunk.outputs[...] = dy[chunk.region]
        np.matmul(filters.mT, chunk.product, out=chunk.columns)
        for tap in np.ndindex(kernel):  # windows overlap, but no two share an input at the same tap
            patches[chunk.region][..., *tap] += chunk.windows[..., *tap]
    return dx


def backward_weight(
    x: Floats, dy: Floats, stride: Sizes = 1, dilation: Sizes = 1, groups: int = 1, limit: int = CHUNK_BYTES
) -> Floats:
    """dw = dy · columnsᵀ"""
    kernel = get_kernel_size(x, dy, stride, dilation)
    patches = view_windows(x, kernel, stride, dilation)
    dw = np.zeros((dy.shape[1], x.shape[1] // groups, *kernel), np.result_type(x, dy))
    for chunk in _iterate_chunks(patches, dy.shape, dw.dtype, groups, limit):
        chunk.windows[...] = patches[chunk.region]
        chunk.outputs[...] = dy[chunk.region]
        dw += (chunk.product @ chunk.columns.mT).reshape(dw.shape)
    return dw


def get_workspace_layout(y: Shape, taps: int, dtype: npt.DTypeLike, limit: int) -> WorkspaceLayout:
    """The layout for the widest chunk of y that fits in `limit` bytes, or else for a chunk of width 1."""
    slice_size = prod(y) // y[1] // max(y[2:])  # positions in a chunk of width 1
    width = (limit - 3 * CACHE_LINE) // ((taps + y[1]) * slice_size * np.dtype(dtype).itemsize)
    positions = slice_size * min(max(width, 1), max(y[2:]))
    return WorkspaceLayout(dtype, columns=(taps * positions,), product=(y[1] * positions,))


class Chunk(NamedTuple):
    """A range of outputs, and the two workspace arrays for it, each in two views."""

    region: tuple[slice, ...]  #: an index into y
    windows: Floats  #: (batch, channels, *positions, *kernel)
    columns: Floats  #: the same memory as (groups, taps, positions)
    outputs: Floats  #: (batch, channels, *positions)
    product: Floats  #: the same memory as (groups, channels, positions)


def _iterate_chunks(patches: Floats, y: Shape, dtype: np.dtype, groups: int, limit: int) -> Iterator[Chunk]:
    """Split the longest spatial dimension of `y`, which is the output's shape."""
    kernel, axis = patches.shape[len(y) :], 2 + int(np.argmax(y[2:]))
    taps = patches.shape[1] * prod(kernel)
    workspace = get_workspace_layout(y, taps, dtype, limit).allocate()
    # A copy is fast when it moves long contiguous runs. If the windows are far apart, those runs are a
    # window's taps, so the matrix is stored transposed: BLAS accepts either order.
    as_rows = kernel[-1] >= 8 and abs(patches.strides[len(y) - 1]) > abs(patches.strides[-1])
    for part in iterate_slices(y[axis], workspace["product"].size * y[axis] // prod(y)):
        index = (*(slice(None),) * axis, part)
        batch, _, *positions = patches[index].shape[: len(y)]
        count = batch * prod(positions)
        product, matrix = workspace["product"][: y[1] * count], workspace["columns"][: taps * count]
        matrix = matrix.reshape(count, taps).T if as_rows else matrix.reshape(taps, count)
        yield Chunk(
            index,
            _move_taps_first(matrix.reshape(patches.shape[1], *kernel, batch, *positions), inverse=True),
            split_groups(matrix, groups, axis=0),
            product.reshape(y[1], batch, *positions).swapaxes(0, 1),
            product.reshape(groups, -1, count),
        )


def _move_taps_first(patches: Floats, *, inverse: bool = False) -> Floats:
    """(batch, channels, *positions, *kernel) as (channels, *kernel, batch, *positions), or the inverse."""
    middle = 1 + patches.ndim // 2
    order = [1, *range(middle, patches.ndim), 0, *range(2, middle)]
    return patches.transpose(np.argsort(order) if inverse else order)


class Im2col(NumpyAlgorithm):
    name = "im2col"
    notes = "one matrix product"
    passes = Passes(forward, backward_input, backward_weight)

    def count_workspace(self, problem: Problem) -> int:
        taps, limit = problem.in_channels * prod(problem.kernel), self.get_chunk_limit(problem)
        return get_workspace_layout(problem.y.shape, taps, problem.dtype, limit).nbytes

    def get_function(self, problem: Problem) -> Callable[..., Floats]:
        return partial(super().get_function(problem), limit=self.get_chunk_limit(problem))

    def get_chunk_limit(self, problem: Problem) -> int:
        """The workspace limit for one chunk, in bytes."""
        return min(CHUNK_BYTES, problem.options.workspace_limit)
