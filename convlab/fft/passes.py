"""The three passes as products of spectra, in torch.fft, which is cuFFT on a GPU.

A spectrum has the dimensions (batch, groups, out_channels, in_channels, blocks, frequencies), with size 1
where it lacks one. The result of each pass is then the product of its operands, summed over what it lacks.
"""

from math import prod

import torch
from torch import Tensor

from convlab.cpu.windows import crop
from convlab.devices import torch_internals
from convlab.fft.blocks import Blocks, get_merged_size, get_normalization, is_single_block, uses_matmul
from convlab.geometry import DIRECTIONS, Problem

#: Batch, groups, out_channels, in_channels, blocks and frequencies; and those that each array has.
DIMENSIONS = "ngkcbf"
SUBSCRIPTS = {"x": "ngcbf", "w": "gkcf", "y": "ngkbf"}


def convolve_blocks(problem: Problem, blocks: Blocks, padded: Tensor, w: Tensor) -> Tensor:
    """Return y from the padded x, or dx from the padded dy. The result is packed, and not yet cropped."""
    # A product of spectra is a true convolution. Scaling the filter saves a pass over the result.
    w = w.to(padded.dtype) * get_normalization(blocks)
    if problem.flip == (problem.direction == "backward_input"):
        w = w.flip(tuple(range(2, w.ndim)))
    a_spectrum = _transform(_view_blocks(padded, blocks, [axis.size for axis in blocks]), blocks)
    result = _multiply_and_invert(problem, blocks, a_spectrum, _transform(w.contiguous(), blocks))
    batch_and_channels = problem.result.shape[:2]
    if is_single_block(blocks):
        return result.reshape(*batch_and_channels, *(axis.size for axis in blocks)).contiguous()
    result = result.reshape(
        *batch_and_channels, *(axis.block_count for axis in blocks), *result.shape[-len(blocks) :]
    )
    valid = crop(result, [(-axis.first_valid, axis.first_valid + axis.step - axis.size) for axis in blocks])
    for index in range(len(blocks)):  # each block index moves next to the index within the block
        valid = valid.movedim(2 + len(blocks) + index, 3 + 2 * index)
    return valid.reshape(*batch_and_channels, *get_merged_size(blocks)).contiguous()


def correlate_blocks(problem: Problem, blocks: Blocks, padded_x: Tensor, padded_dy: Tensor) -> Tensor:
    """Return dw divided by `get_normalization(blocks)`. The blocks of dy do not overlap."""
    x_spectrum = _transform(_view_blocks(padded_x, blocks, [axis.size for axis in blocks]), blocks)
    if not is_single_block(blocks):
        padded_dy = _view_blocks(padded_dy, blocks, [axis.step for axis in blocks])
    dy_spectrum = _transform(padded_dy, blocks)
    result = _multiply_and_invert(problem, blocks, x_spectrum, dy_spectrum.conj_physical_())
    dw = crop(result.flatten(0, 1), [(0, taps - axis.size) for taps, axis in zip(problem.kernel, blocks)])
    return dw.flip(tuple(range(2, dw.ndim))) if problem.flip else dw


def _view_blocks(padded: Tensor, blocks: Blocks, lengths: list[int]) -> Tensor:
    """A view of shape (batch, channels, *block_counts, *lengths)."""
    for index, (axis, length) in enumerate(zip(blocks, lengths)):
        padded = padded.unfold(2 + index, length, axis.step)
    return padded


def _transform(array: Tensor, blocks: Blocks) -> Tensor:
    return torch.fft.rfftn(array, [axis.size for axis in blocks])


def _multiply_and_invert(problem: Problem, blocks: Blocks, a: Tensor, b: Tensor) -> Tensor:
    """Return the unscaled result, with the dimensions of its `SUBSCRIPTS` and the frequencies inverted."""
    counts = problem.batch, problem.groups, problem.group_out_channels, problem.group_in_channels
    bins = a.shape[-len(blocks) :]
    sizes = dict(zip(DIMENSIONS, (*counts, prod(axis.block_count for axis in blocks), prod(bins))))
    a_labels, b_labels, result_labels = (SUBSCRIPTS[name] for name in DIRECTIONS[problem.direction])
    result_shape = [sizes[label] for label in result_labels[:-1]]

    if uses_matmul(problem):
        dtype = a.dtype
        a, b = a.reshape([sizes[each] for each in a_labels]), b.reshape([sizes[each] for each in b_labels])
        # PyTorch's flag for matrix products applies to complex64 too, and is shared by all threads.
        if torch_internals.get_fp32_precision("cuda", "matmul") == "tf32" and not problem.allows_tf32:
            a, b = a.to(torch.complex128), b.to(torch.complex128)
        product = torch.einsum(f"{a_labels},{b_labels}->{result_labels}", a, b).to(dtype)
    else:
        a, b = (
            spectrum.reshape([size if label in labels else 1 for label, size in sizes.items()])
            for spectrum, labels in [(a, a_labels), (b, b_labels)]
        )
        summed = [i for i, label in enumerate(DIMENSIONS) if label not in result_labels and sizes[label] > 1]
        product = (a * b).sum(summed) if summed else a * b
    return torch.fft.irfftn(
        product.reshape(*result_shape, *bins), [axis.size for axis in blocks], norm="forward"
    )
