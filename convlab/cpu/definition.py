"""The definition: y[n, o, p] = Σ over channels c and taps t of x[n, c, p·stride + t·dilation] · w[o, c, t].

Each filter tap multiplies a shifted, strided view of x, so Python only loops over the taps. The three passes
are the same products, summed over different indices:

    n  batch index     g  group     c  input channel     o  output channel     ...  position
"""

from dataclasses import replace
from typing import Any

import numpy as np

from convlab.cpu.base import NumpyAlgorithm, Passes, convolve
from convlab.cpu.windows import Floats, allocate_dx, get_kernel_size, merge_groups, split_groups, view_windows
from convlab.geometry import Problem
from convlab.geometry.sizes import Sizes


def forward(x: Floats, w: Floats, stride: Sizes = 1, dilation: Sizes = 1, groups: int = 1) -> Floats:
    """Each output is the sum of its window times the filter.

    >>> forward(np.array([[[1, 2, 3, 4]]]), np.array([[[1, 10]]]))
    array([[[21, 32, 43]]])
    """
    kernel = w.shape[2:]
    patches = split_groups(view_windows(x, kernel, stride, dilation), groups)
    w = split_groups(w, groups, axis=0)
    y = sum(np.einsum("ngc...,goc->ngo...", patches[..., *tap], w[..., *tap]) for tap in np.ndindex(kernel))
    return merge_groups(np.asarray(y))


def backward_input(dy: Floats, w: Floats, stride: Sizes = 1, dilation: Sizes = 1, groups: int = 1) -> Floats:
    """Each output's gradient is multiplied by the filter and added to that output's window."""
    kernel, dx = w.shape[2:], allocate_dx(dy, w, stride, dilation, groups)
    patches = view_windows(dx, kernel, stride, dilation, write=True)
    dy, w = split_groups(dy, groups), split_groups(w, groups, axis=0)
    for tap in np.ndindex(kernel):
        patches[..., *tap] += merge_groups(np.einsum("ngo...,goc->ngc...", dy, w[..., *tap]))
    return dx


def backward_weight(x: Floats, dy: Floats, stride: Sizes = 1, dilation: Sizes = 1, groups: int = 1) -> Floats:
    """Each tap's gradient is the sum of the inputs that it multiplied, weighted by dy."""
    kernel = get_kernel_size(x, dy, stride, dilation)
    patches, dy = split_groups(view_windows(x, kernel, stride, dilation), groups), split_groups(dy, groups)
    dw = np.empty((groups, dy.shape[2], patches.shape[2], *kernel), np.result_type(x, dy))
    position = "zyx"[-len(kernel) :]  # einsum sums over named indices, but not over an ellipsis
    for tap in np.ndindex(kernel):
        dw[..., *tap] = np.einsum(f"ngc{position},ngo{position}->goc", patches[..., *tap], dy)
    return merge_groups(dw, axis=0)


class Definition(NumpyAlgorithm):
    name = "definition"
    notes = "a loop over the taps"
    passes = Passes(forward, backward_input, backward_weight)


def compute_reference(
    problem: Problem, a: Floats, b: Floats, bias: Any = None, residual: Any = None, scale: Any = 1.0
) -> Floats:
    """The result of `problem` in float64, by the definition. It takes NumPy arrays, whatever the device."""
    a, b = a.reshape(problem.a.shape), b.reshape(problem.b.shape)  # a batch dimension may be missing
    out = np.empty(problem.result.shape)
    residual = None if residual is None else residual.reshape(out.shape)
    in_float64 = replace(problem, x=replace(problem.x, dtype="float64"))
    convolve(problem, in_float64, Definition().get_function(problem), a, b, out, bias, residual, scale)
    return out
