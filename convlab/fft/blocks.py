"""Overlap-save: the blocks into which a signal is cut, and the time and workspace that they need.

A product of spectra is a circular convolution, so `kernel − 1` outputs of a block wrap around. Blocks overlap
by that many inputs, and those outputs are dropped. Short blocks waste more on the overlap. Long ones need
more passes over memory for each transform, and larger spectra of the filters.
"""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import scipy  # its parts load on first use

from convlab import devices
from convlab.geometry import DIRECTIONS, Problem, Shape
from convlab.kernels import cost_model
from convlab.kernels.launch import ceil_div, get_target_gpu, next_power_of_two

#: If a group's input or output channels are at most this many, spectra are multiplied elementwise and summed.
#: Otherwise each frequency is one matrix product.
MAX_BROADCAST_CHANNELS = 3

# The constants of the estimate, from the H100 times of the benchmark's torch.fft baseline. A pass reads and
# writes an array once.
SHORT_TRANSFORM_PASSES = 1.3  #: per axis whose transform fits in a thread block's shared memory
LONG_TRANSFORM_PASSES = 2.8
MAX_SHORT_TRANSFORM_SIZE = 8192
STRIDED_COPY_PASSES = 1.5
MATMUL_FMAS_PER_CYCLE = 27  #: of one SM, in a batch of small complex matrix products
HOST_US = 250  #: the minimum to launch the dozen kernels of one call


class AxisBlocks(NamedTuple):
    """The blocks along one spatial dimension."""

    size: int  #: of the transform
    step: int  #: the valid outputs of a block, and so the distance to the next
    block_count: int
    shift: int  #: the zeros before the input; a negative amount crops it
    first_valid: int  #: the index in a block of its first output that is kept

    @property
    def padded_size(self) -> int:
        return (self.block_count - 1) * self.step + self.size


Blocks = tuple[AxisBlocks, ...]


def iterate_axis_blocks(problem: Problem, axis: int) -> Iterator[AxisBlocks]:
    """The candidates: one block for the whole axis, and then blocks whose size is a power of two."""
    kernel, before = problem.kernel[axis], problem.padding[axis][0]
    inputs, outputs = problem.x.shape[2 + axis], problem.y.shape[2 + axis]
    if problem.direction == "backward_input":  # the forward pass over dy, with the filter reversed
        inputs, outputs, before = outputs, inputs, kernel - 1 - before
    first_valid = 0 if problem.direction == "backward_weight" else kernel - 1
    # In a single block, the wraparound lets one run of zeros be the padding of both ends.
    min_size = max(inputs + before, outputs + kernel - 1 - before, outputs, kernel)
    size = scipy.fft.next_fast_len(min_size, real=True)
    wrapped = 0 if problem.direction == "backward_weight" else min(before, kernel - 1)
    yield AxisBlocks(size, outputs, 1, before - wrapped, first_valid - wrapped)

    block_size = next_power_of_two(2 * kernel, minimum=32)
    while block_size < min(size, outputs):
        step = block_size - kernel + 1
        yield AxisBlocks(block_size, step, ceil_div(outputs, step), before, first_valid)
        block_size *= 2


@lru_cache(maxsize=256)
def select_blocks(problem: Problem) -> Blocks:
    """The blocks with the best estimate among those within the workspace limit, or else the smallest."""

    def get_sort_key(blocks: Blocks) -> tuple[float, float]:
        workspace = max(count_workspace(problem, blocks), problem.options.workspace_limit)
        return workspace, estimate_us(problem, blocks)

    candidates = itertools.product(*(iterate_axis_blocks(problem, axis) for axis in range(problem.rank)))
    return min(candidates, key=get_sort_key)


def get_compute_dtype(problem: Problem) -> str:
    """cuFFT's half-precision transforms would overflow, and would round after each stage."""
    return "float64" if problem.dtype == "float64" else "float32"


def uses_matmul(problem: Problem) -> bool:
    return min(problem.group_in_channels, problem.group_out_channels) > MAX_BROADCAST_CHANNELS


def is_single_block(blocks: Blocks) -> bool:
    return all(axis.block_count == 1 for axis in blocks)


def get_merged_size(blocks: Blocks) -> Shape:
    """The spatial size of the valid outputs of all blocks."""
    return tuple(axis.block_count * axis.step for axis in blocks)


def get_normalization(blocks: Blocks) -> float:
    """The factor that the inverse transform omits."""
    return 1 / prod(axis.size for axis in blocks)


def _count_spectrum_bytes(problem: Problem, blocks: Blocks) -> dict[str, int]:
    """For x, w and y. A real signal's spectrum is symmetric, so half of the last axis is stored."""
    bin_count = prod(axis.size for axis in blocks[:-1]) * (blocks[-1].size // 2 + 1)
    nbytes = bin_count * (16 if problem.dtype == "float64" else 8)
    block_count = prod(axis.block_count for axis in blocks)
    block_counts = {"x": block_count, "w": 1, "y": block_count}
    return {
        name: prod(problem.get_spec(name).shape[:2]) * count * nbytes for name, count in block_counts.items()
    }


def count_workspace(problem: Problem, blocks: Blocks) -> int:
    """An upper bound: a transform holds a padded signal, its blocks, cuFFT's work area and the spectrum."""
    copy_count = 6 if uses_matmul(problem) else 5  # a matrix product may need transposed complex128 copies
    return copy_count * sum(_count_spectrum_bytes(problem, blocks).values())


def estimate_us(problem: Problem, blocks: Blocks) -> float:
    """The device time. Every kernel but the matrix product is memory-bound."""
    gpu, nbytes = get_target_gpu(devices.of(problem)), _count_spectrum_bytes(problem, blocks)
    is_short = [axis.size <= MAX_SHORT_TRANSFORM_SIZE for axis in blocks]
    transform_passes = sum(SHORT_TRANSFORM_PASSES if each else LONG_TRANSFORM_PASSES for each in is_short)
    passes = dict.fromkeys(nbytes, 1 + transform_passes)  # with the copy that pads or crops
    passes[DIRECTIONS[problem.direction][2]] += 1  # PyTorch copies the input of an inverse real transform
    passes["y"] += problem.direction == "backward_weight"  # the conjugate
    for name in "" if is_single_block(blocks) else "xy":
        passes[name] += STRIDED_COPY_PASSES

    product_bytes, product_us = sum(nbytes.values()), 0.0
    if uses_matmul(problem):  # the frequency becomes the outermost dimension
        passes = {name: count + STRIDED_COPY_PASSES for name, count in passes.items()}
        fma_count = 4 * problem.group_in_channels * nbytes["y"] / 8
        product_us = fma_count / MATMUL_FMAS_PER_CYCLE / gpu.sm_count / cost_model.CYCLES_PER_US
    elif (terms_bytes := problem.group_in_channels * nbytes["y"]) > nbytes[DIRECTIONS[problem.direction][2]]:
        product_bytes += 2 * terms_bytes  # written, and read by the sum
    product_us = max(product_us, cost_model.estimate_auxiliary_kernel_us(product_bytes, gpu))
    return product_us + sum(
        count * cost_model.estimate_auxiliary_kernel_us(2 * nbytes[name], gpu)
        for name, count in passes.items()
    )
