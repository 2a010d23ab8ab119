"""The int8 epilogue as a separate step, for an algorithm that cannot fuse it."""

from dataclasses import replace

from convlab import devices
from convlab.algorithm import Plan, Scales, map_scale_arrays, slice_scale
from convlab.devices import Array
from convlab.geometry import Problem
from convlab.quantised import finish
from convlab.rewrites.rewrite import Rewrite


class Requantize(Rewrite):
    """Convolve into float32, and apply the epilogue with PyTorch operators, without Triton."""

    prefix = "unfused"

    def check_applicability(self, problem: Problem) -> str | None:
        return None if problem.has_tail else "there is no bias, residual, activation or per-channel scale"

    def why_not(self, problem: Problem) -> str | None:
        if problem.library != "torch":
            return "it applies the epilogue with PyTorch operators, which require tensors"
        if problem.y.lanes > 1 or (problem.residual and problem.residual.lanes > 1):
            return "PyTorch operators do not support NCHW4 or NCHW32"
        return super().why_not(problem)

    def get_inner_problem(self, problem: Problem) -> Problem:
        return replace(problem.without_epilogue(), y=replace(problem.y, dtype="float32"))

    def plan(self, problem: Problem) -> Plan:
        import torch

        device, inner_problem = devices.of(problem), self.get_inner_problem(problem)
        inner, sample_bytes = self.inner.plan(inner_problem), inner_problem.y.nbytes // problem.batch
        chunk_size = min(max(problem.options.workspace_limit // 16 // sample_bytes, 1), problem.batch)

        def run(x: Array, w: Array, out: Array, bias: Array, residual: Array, scales: Scales) -> Array:
            acc = inner.run(x, w, device.empty(inner_problem.y), None, None, Scales())
            bias = None if bias is None else bias.detach()
            scales = map_scale_arrays(torch.Tensor.detach, scales)
            for start in range(0, problem.batch, chunk_size):
                chunk = slice(start, start + chunk_size)
                residual_chunk = None if residual is None else residual[chunk]
                chunk_scales = slice_scale(scales, (chunk, slice(None)))
                out[chunk] = finish(acc[chunk], bias, residual_chunk, chunk_scales, problem, torch)
            return out

        temporary_bytes = 4 * chunk_size * sample_bytes
        return Plan(run, inner.workspace + inner_problem.y.nbytes + temporary_bytes, builds=inner.builds)
