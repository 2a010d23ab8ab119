"""Polyphase decomposition: every pass, at any stride and dilation, from convolutions that have neither.

Winograd, the FFT and the banded product all require adjacent windows to be one element apart.
At stride 2, the even taps read only the even inputs and the odd taps only the odd ones: a sum of two
unit-stride convolutions. At dilation 2, the same holds for even and odd outputs. Each part is a phase.
"""

import itertools
from collections.abc import Callable, Iterator
from math import lcm
from typing import Any, NamedTuple

import numpy as np

from convlab.cpu import windows
from convlab.cpu.base import Passes
from convlab.cpu.windows import Floats, expand_sizes
from convlab.geometry import Problem, Shape
from convlab.geometry.sizes import Sizes

#: f(x, w, groups) → y, or f(x, dy, groups) → dw, at stride 1 and dilation 1.
UnitStridePass = Callable[..., Floats]


def iterate_phases(outputs: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> Iterator[list[Any]]:
    """For each phase, an index into x, one into w and one into y."""
    for phase in itertools.product(*map(_split_axis, outputs, kernel, stride, dilation)):
        yield [(..., *index) for index in zip(*phase)]


def _split_axis(outputs: int, kernel: int, stride: int, dilation: int) -> Iterator[tuple[slice, ...]]:
    step = lcm(stride, dilation)
    output_step, tap_step = step // stride, step // dilation
    for output, tap in itertools.product(range(min(output_step, outputs)), range(min(tap_step, kernel))):
        first = output * stride + tap * dilation
        inputs = len(range(output, outputs, output_step)) + len(range(tap, kernel, tap_step)) - 1
        yield (
            slice(first, first + inputs * step, step),
            slice(tap, None, tap_step),
            slice(output, None, output_step),
        )


def make_passes(correlate: UnitStridePass, weight_gradient: UnitStridePass) -> Passes:
    """The three passes, from an algorithm's two unit-stride functions, which receive any other keywords."""

    def forward(
        x: Floats, w: Floats, stride: Sizes = 1, dilation: Sizes = 1, groups: int = 1, **kwargs: Any
    ) -> Floats:
        steps = expand_sizes(stride, x), expand_sizes(dilation, x)
        if max(map(max, steps)) == 1:  # a single phase, which needs no accumulation
            return correlate(x, w, groups, **kwargs).astype(np.result_type(x, w, 1.0), copy=False)
        outputs = windows.get_output_size(x, w, *steps)
        y = np.zeros((len(x), len(w), *outputs), np.result_type(x, w, 1.0))
        for x_index, w_index, y_index in iterate_phases(outputs, w.shape[2:], *steps):
            y[y_index] += correlate(x[x_index], w[w_index], groups, **kwargs)
        return y

    def backward_input(
        dy: Floats, w: Floats, stride: Sizes = 1, dilation: Sizes = 1, groups: int = 1, **kwargs: Any
    ) -> Floats:
        # This is the forward pass over dy, with the filter flipped and its channel dimensions swapped.
        sizes = dy.shape[2:], w.shape[2:], expand_sizes(stride, dy), expand_sizes(dilation, dy)
        dx = windows.allocate_dx(dy, w, *sizes[2:], groups).astype(np.result_type(dy, w, 1.0), copy=False)
        w = windows.transpose_filter(w, groups)
        for x_index, w_index, y_index in iterate_phases(*sizes):
            taps = windows.flip_filter(w[w_index])
            padded_dy = windows.pad(dy[y_index], [(size - 1, size - 1) for size in taps.shape[2:]])
            dx[x_index] += correlate(padded_dy, taps, groups, **kwargs)
        return dx

    def backward_weight(
        x: Floats, dy: Floats, stride: Sizes = 1, dilation: Sizes = 1, groups: int = 1, **kwargs: Any
    ) -> Floats:
        stride, dilation = expand_sizes(stride, x), expand_sizes(dilation, x)
        kernel = windows.get_kernel_size(x, dy, stride, dilation)
        dw = np.zeros((dy.shape[1], x.shape[1] // groups, *kernel), np.result_type(x, dy, 1.0))
        for x_index, w_index, y_index in iterate_phases(dy.shape[2:], kernel, stride, dilation):
            dw[w_index] += weight_gradient(x[x_index], dy[y_index], groups, **kwargs)
        return dw

    return Passes(forward, backward_input, backward_weight)


class Phase(NamedTuple):
    """The sizes of a unit-stride convolution."""

    in_channels: int  #: per group
    out_channels: int  #: per group
    outputs: Shape
    kernel: Shape

    def count_planes(self, batch: int) -> int:
        """The number of single-channel images in x, y and w together, for one group."""
        return batch * (self.in_channels + self.out_channels) + self.in_channels * self.out_channels

    @property
    def image(self) -> Shape:
        return tuple(size + taps - 1 for size, taps in zip(self.outputs, self.kernel))


def get_largest_phase(problem: Problem) -> Phase:
    """The first phase of `problem`, which is the largest."""
    sizes = problem.y.shape[2:], problem.kernel
    _, w_index, y_index = next(iterate_phases(*sizes, problem.stride, problem.dilation))
    outputs, kernel = (
        tuple(len(range(size)[part]) for size, part in zip(shape, index[1:]))
        for shape, index in zip(sizes, (y_index, w_index))
    )
    phase = Phase(problem.group_in_channels, problem.group_out_channels, outputs, kernel)
    if problem.direction == "backward_input":
        return Phase(phase.out_channels, phase.in_channels, phase.image, kernel)
    return phase
