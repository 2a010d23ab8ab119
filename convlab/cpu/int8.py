"""Exact int8 convolution on a CPU: the default there, and the reference for the GPU's algorithms."""

from typing import Any

import numpy as np

from convlab import devices
from convlab.algorithm import ALL_EPILOGUE_STEPS, Algorithm, Plan, Scales, map_scale_arrays, slice_scale
from convlab.cpu import im2col, tiling
from convlab.cpu.windows import Floats, get_tight_padding, pad
from convlab.devices import Array
from convlab.geometry import Problem
from convlab.quantised import finish


@np.errstate(all="ignore")  # an infinity saturates like any other large value
def convolve_tile(problem: Problem, x: Floats, w: Floats, bias: Array, residual: Array, scale: Any) -> Floats:
    """NumPy has a fast matrix product only for floats, but float64 is exact for integers up to 2⁵³."""
    x, w = pad(x, get_tight_padding(problem)).astype(np.float64), w.astype(np.float64)
    limit = im2col.Im2col().get_chunk_limit(problem)
    acc = im2col.forward(x, w, problem.stride, problem.dilation, problem.groups, limit)
    return finish(acc, bias, residual, scale, problem, np)


class ExactInt8(Algorithm):
    name = "exact"
    notes = "exact accumulation, epilogue in float64"
    epilogue_steps = ALL_EPILOGUE_STEPS

    def why_not(self, problem: Problem) -> str | None:
        if problem.device != "cpu":
            return f"NumPy cannot access the memory of {problem.device}"
        if problem.is_vectorized:
            return "NumPy's matrix product does not support NCHW4 or NCHW32"
        return None

    def plan(self, problem: Problem) -> Plan:
        device = devices.of(problem)
        algorithm = im2col.Im2col()
        subproblem = algorithm.get_subproblem(problem)
        tiles = [
            (tile.indices, tiling.slice_problem(problem, tile))
            for tile in tiling.iterate_tiles(problem, subproblem)
        ]

        def run(x: Array, w: Array, out: Array, bias: Array, residual: Array, scales: Scales) -> Array:
            x, w, y = map(device.download, (x, w, out))
            bias, residual = (None if array is None else device.download(array) for array in (bias, residual))
            host_scales = map_scale_arrays(device.download, scales)
            for indices, tile_problem in tiles:
                epilogue = (
                    None if bias is None else bias[indices["w"]],
                    None if residual is None else residual[indices["y"]],
                    slice_scale(host_scales, indices["y"]),
                )
                y[indices["y"]] = convolve_tile(tile_problem, x[indices["x"]], w[indices["w"]], *epilogue)
            return out

        return Plan(run, algorithm.count_total_workspace(subproblem))
