"""Convolutions on a CPU: five algorithms in NumPy and SciPy, and PyTorch's own (ATen)."""

from math import inf, prod

from convlab.algorithm import Algorithm
from convlab.cpu.banded import Banded
from convlab.cpu.definition import Definition, compute_reference
from convlab.cpu.fft import Fft, is_fft_faster
from convlab.cpu.im2col import Im2col
from convlab.cpu.phases import get_largest_phase
from convlab.cpu.pytorch import PyTorch
from convlab.cpu.winograd import Winograd
from convlab.geometry import Problem

__all__ = ["compute_reference", "rank_algorithms"]

#: With fewer multiplications than this, building the band matrix takes longer than it saves.
MIN_BANDED_MULTIPLICATIONS = 1 << 22


def rank_algorithms(problem: Problem) -> list[Algorithm]:
    """The algorithms for arrays that are not on an NVIDIA GPU, in order of preference for this problem."""
    direct = [*_rank_direct_algorithms(problem), Definition(), Winograd()]
    prefers_fft = problem.options.allow_transforms and is_fft_faster(problem)
    return [Fft(), *direct] if prefers_fft else [*direct, Fft()]


def _rank_direct_algorithms(problem: Problem) -> list[Algorithm]:
    phase = get_largest_phase(problem)
    taps, channels = prod(phase.kernel), phase.in_channels * phase.out_channels
    multiplications = problem.batch * problem.groups * channels * taps * prod(phase.outputs)
    # With few channels, im2col copies each window for very few outputs. A band matrix reuses the copy.
    has_few_channels = channels <= 4 or problem.group_out_channels <= 2
    is_band_candidate = has_few_channels and taps >= 16 and multiplications >= MIN_BANDED_MULTIPLICATIONS

    if is_band_candidate and taps >= _get_min_banded_taps(problem):
        return [Banded(), PyTorch(), Im2col()]
    # oneDNN is very slow when it reduces a channels-last dy into a single channel.
    is_dgrad = problem.direction == "backward_input"
    reduces_to_one_channel = is_dgrad and problem.in_channels == 1 and phase.in_channels >= 8
    if reduces_to_one_channel and taps >= 100 and problem.y.is_packed(channels_last=True):
        return [Im2col(), PyTorch(), Banded()]
    # With one channel to reduce over, col2im only copies, and has no matrix product.
    if is_band_candidate or (is_dgrad and phase.in_channels == 1):
        return [PyTorch(), Banded(), Im2col()]
    return [PyTorch(), Im2col(), Banded()]


def _get_min_banded_taps(problem: Problem) -> float:
    """The filter size from which `Banded` is preferred to PyTorch.

    oneDNN vectorizes over channels or groups, so with few of them most SIMD lanes are idle. But it uses every
    core, so `Banded` is preferred only where it is much faster.
    """
    if problem.dtype == "float64":  # oneDNN does not support it
        return 16 if problem.groups == 1 else 64
    if problem.in_channels == problem.out_channels == 1:
        return 64
    if problem.direction == "backward_weight":  # here a long filter is slow with any number of groups
        return 128
    return 128 * problem.groups if problem.groups <= 4 else inf
