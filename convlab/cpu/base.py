"""The base class of the NumPy algorithms, so that each module contains only its own formula.

An algorithm is three functions on float32 or float64 arrays. Around them, this module tiles the problem,
upcasts half precision, pads, flips, applies the epilogue, and rounds once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from convlab import devices
from convlab.activations import apply_epilogue
from convlab.algorithm import ALL_EPILOGUE_STEPS, Algorithm, Plan, map_scale_arrays, slice_scale, to_scales
from convlab.cpu import tiling
from convlab.cpu.windows import Floats, flip_filter, negate_padding, pad
from convlab.devices import Array
from convlab.geometry import DIRECTIONS, Problem

#: The maximum number of copies of a subproblem's arrays that exist at once.
COPY_COUNT = 6


class Passes(NamedTuple):
    """Each is called as f(a, b, stride, dilation, groups), with x already padded."""

    forward: Callable[..., Floats]
    backward_input: Callable[..., Floats]
    backward_weight: Callable[..., Floats]


class NumpyAlgorithm(Algorithm):
    """An algorithm made of NumPy functions. It takes NumPy arrays, and CPU tensors."""

    epilogue_steps = ALL_EPILOGUE_STEPS
    passes: Passes
    #: Maximum bytes of x and y in a subproblem, unless one group of one image is larger.
    max_tile_bytes = 4 << 20

    def why_not(self, problem: Problem) -> str | None:
        return None if problem.device == "cpu" else f"NumPy cannot access the memory of {problem.device}"

    def count_workspace(self, subproblem: Problem) -> int:
        """Workspace bytes for one subproblem, excluding copies of its operands and result."""
        return 0

    def get_function(self, subproblem: Problem) -> Callable[..., Floats]:
        """The function in `passes` for the subproblem's direction."""
        return getattr(self.passes, subproblem.direction)

    def count_total_workspace(self, subproblem: Problem) -> int:
        """`count_workspace`, plus the upcast, padded and epilogue copies unless the subproblem is small."""
        nbytes = tiling.count_bytes(subproblem)
        copies = COPY_COUNT * (nbytes + subproblem.w.nbytes) if nbytes > tiling.SMALL_TILE_BYTES else 0
        return self.count_workspace(subproblem) + copies

    def get_subproblem(self, problem: Problem) -> Problem:
        """The subproblem of the largest tile, in the dtype that it is computed in.

        Groups are split before the batch, so that each filter is transformed as few times as possible.
        """
        dtype = "float64" if problem.dtype in ("float64", "int8") else "float32"
        outputs, limit = problem.y.shape[2:], problem.options.workspace_limit
        resize = partial(tiling.resize, outputs=outputs, dtype=dtype)
        part = resize(problem.without_epilogue(), problem.batch, problem.groups)
        while part.x.nbytes + part.y.nbytes > self.max_tile_bytes or self.count_total_workspace(part) > limit:
            if part.groups > 1:
                part = resize(part, part.batch, -(-part.groups // 2))
            elif part.batch > 1:
                part = resize(part, -(-part.batch // 2), 1)
            else:
                break
        return tiling.shrink_to_fit(part, self.count_total_workspace, limit)

    def plan(self, problem: Problem) -> Plan:
        device, subproblem = devices.of(problem), self.get_subproblem(problem)
        compute = partial(convolve, problem, subproblem, self.get_function(subproblem))

        def run(a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: Any) -> Array:
            bias, residual = (None if array is None else device.download(array) for array in (bias, residual))
            scale = map_scale_arrays(device.download, scale)
            compute(device.download(a), device.download(b), device.download(out), bias, residual, scale)
            return out

        return Plan(run, self.count_total_workspace(subproblem))


@np.errstate(all="ignore")  # NaN and infinity propagate without warnings
def convolve(problem: Problem, subproblem: Problem, function: Callable[..., Array], *operands: Array) -> None:
    """Run `function` on tiles of the size and dtype of `subproblem`. `operands` are as for `Plan.run`."""
    a, b, out, bias, residual, scale = operands
    first, second, result = DIRECTIONS[problem.direction]
    steps = problem.stride, problem.dilation

    def load_tile(array: Floats, index: tuple[slice, ...]) -> Floats:
        return array[index].astype(subproblem.dtype, copy=False)

    def load_operand(name: str, array: Floats, tile: tiling.Tile) -> Floats:
        part = load_tile(array, tile.indices[name])
        if name == "x":
            return pad(part, tile.padding)
        return flip_filter(part) if name == "w" and problem.flip else part

    dw = np.zeros(out.shape, subproblem.dtype) if result == "w" else None
    for tile in tiling.iterate_tiles(problem, subproblem):
        groups, indices, padding = tile
        acc = function(load_operand(first, a, tile), load_operand(second, b, tile), *steps, groups)
        if dw is not None:
            dw[indices["w"]] += acc
            continue
        scales = to_scales(slice_scale(scale, indices[result]))
        out[indices[result]] = apply_epilogue(
            pad(acc, negate_padding(padding)) if result == "x" else acc,
            None if bias is None else load_tile(bias, indices[result][1:2]),
            None if residual is None else load_tile(residual, indices[result]),
            scales.residual,
            problem.activation,
            scales.channel_parameters.map(lambda array: array.astype(subproblem.dtype)),
            problem.residual_after_activation,
        )
        del acc  # otherwise it would stay allocated while the next tile is computed
    if dw is not None:
        out[...] = flip_filter(dw) if problem.flip else dw
