"""FFT: a convolution of signals is a product of their spectra, one frequency at a time.

The cost hardly depends on the size of the filter, so it is fastest for long ones. But every frequency
depends on every input: one NaN, or one huge value's rounding error, propagates to the whole image.
"""

from math import log2, prod

import numpy as np
import scipy  # its parts load on first use

from convlab.cpu.base import NumpyAlgorithm
from convlab.cpu.phases import get_largest_phase, make_passes
from convlab.cpu.windows import Floats, crop_to_size, get_output_size, merge_groups, split_groups
from convlab.geometry import Problem, Shape

#: Direct algorithms run near peak FLOP/s, so the FFT is faster only with this many times fewer operations.
MIN_OPERATION_RATIO = 8


def correlate(x: Floats, w: Floats, groups: int = 1) -> Floats:
    """The forward pass at stride 1.

    >>> correlate(np.array([[[1.0, 2, 3, 4]]]), np.array([[[1.0, 10]]])).round(9)
    array([[[21., 32., 43.]]])
    """
    # A product of spectra is a circular convolution, but only windows outside the image wrap around.
    size, image = _get_fast_size(x.shape[2:]), tuple(range(2, x.ndim))
    x_spectrum = split_groups(scipy.fft.rfftn(x, size, image), groups)
    w_spectrum = split_groups(scipy.fft.rfftn(w, size, image), groups, axis=0)
    np.conjugate(w_spectrum, out=w_spectrum)  # without this the filter would be flipped
    y_spectrum = np.einsum("ngc...,goc...->ngo...", x_spectrum, w_spectrum)
    return crop_to_size(scipy.fft.irfftn(merge_groups(y_spectrum), size, image), get_output_size(x, w))


def compute_weight_gradient(x: Floats, dy: Floats, groups: int = 1) -> Floats:
    """dw is x filtered by dy, summed over the batch: the batch acts as the channel dimension."""
    images_as_channels = merge_groups(split_groups(x, groups).swapaxes(0, 2))
    return correlate(images_as_channels, dy.swapaxes(0, 1), groups).swapaxes(0, 1)


def _get_fast_size(image: Shape) -> Shape:
    """The next size with only small prime factors."""
    return tuple(scipy.fft.next_fast_len(size, real=True) for size in image)


forward, backward_input, backward_weight = PASSES = make_passes(correlate, compute_weight_gradient)


def is_fft_faster(problem: Problem) -> bool:
    """Whether the FFT is expected to be faster than the direct algorithms, by their multiply-add counts."""
    phase = get_largest_phase(problem)
    filter_count, bin_count = phase.in_channels * phase.out_channels, prod(phase.image)
    direct = problem.batch * filter_count * prod(phase.kernel) * prod(phase.outputs)
    per_bin = phase.count_planes(problem.batch) * log2(bin_count) + 2 * problem.batch * filter_count
    return direct >= MIN_OPERATION_RATIO * (bin_count * per_bin)


class Fft(NumpyAlgorithm):
    name = "fft"
    notes = "a product of spectra"
    transforms = True
    passes = PASSES
    max_tile_bytes = 32 << 20  # each tile transforms the filters again

    def count_workspace(self, problem: Problem) -> int:
        """Each filter is padded to the size of the image, which makes this workspace large."""
        phase = get_largest_phase(problem)
        *outer, last = _get_fast_size(phase.image)
        spectra = problem.groups * phase.count_planes(problem.batch)
        spectrum = prod(outer) * (last // 2 + 1) * 2 * problem.x.itemsize
        return 2 * spectra * spectrum  # a transform's zero-padded input, or its output, is as large again
