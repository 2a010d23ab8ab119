"""What the algorithms "direct" and "sliding" share: their limits, config pruning and launches."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from convlab import devices
from convlab.algorithm import Plan, Scale
from convlab.devices import Array, GpuProperties
from convlab.geometry import Problem, Shape, Spec
from convlab.kernels.depthwise import tiling
from convlab.kernels.depthwise.tiling import DepthwiseConfig, WgradSplit, make_tile_view
from convlab.kernels.elementwise import ElementwiseOp, make_elementwise_launch
from convlab.kernels.epilogue import get_epilogue_keywords
from convlab.kernels.family import AuxiliaryKernel, KernelFamily, make_plan
from convlab.kernels.implicit_gemm.algorithm import plan_split_k_reduction
from convlab.kernels.implicit_gemm.descriptor import get_tap_strides, make_basic_descriptor
from convlab.kernels.launch import KernelLaunch, RuntimeInt, ceil_div
from convlab.kernels.views import NULL_VIEW

TOP_K_CONFIGS = 4


class DepthwiseFamily(KernelFamily[DepthwiseConfig]):
    def get_unsupported_reason(self, problem: Problem) -> str | None:
        if not problem.is_depthwise:
            return "it supports only depthwise layers (groups = in_channels = out_channels)"
        if (size := max(problem.x.size, problem.y.size)) >= 2**30:
            return f"its 32-bit indices need less than 2³⁰ elements per tensor, got {size:,}"
        return super().get_unsupported_reason(problem) or self.get_exceeded_limit(self.canonicalize(problem))

    def canonicalize(self, problem: Problem) -> Problem:
        return tiling.canonicalize_to_3d(problem)

    def prune_configs(self, problem: Problem, gpu: GpuProperties) -> list[DepthwiseConfig]:
        return _rank_configs(type(self), problem, gpu)[:TOP_K_CONFIGS]

    def find_config(self, problem: Problem, name: str, gpu: GpuProperties) -> DepthwiseConfig | None:
        return next((each for each in _rank_configs(type(self), problem, gpu) if str(each) == name), None)

    @abstractmethod
    def get_exceeded_limit(self, problem: Problem) -> str | None:
        """Why this kernel does not support a depthwise `problem`, or None."""

    @abstractmethod
    def generate_configs(self, problem: Problem) -> Iterable[DepthwiseConfig]: ...


@lru_cache(maxsize=512)
def _rank_configs(
    family_type: type[DepthwiseFamily], problem: Problem, gpu: GpuProperties
) -> list[DepthwiseConfig]:
    family = family_type()
    configs = set(family.generate_configs(problem))
    return sorted(configs, key=lambda each: (family.estimate_us(problem, each, gpu), each))


class FilterStrides(NamedTuple):
    offset: int  #: of the first tap
    c: int
    d: int
    h: int
    w: int


def plan_fprop(
    kernel: str,
    problem: Problem,
    config: DepthwiseConfig,
    shape: Shape,
    *arguments: Any,
    block_c: int,
    segments: int = 1,
    **constants: Any,
) -> Plan:
    """fprop or dgrad: `segments` work items for each register tile of the spatial `shape`."""
    device, w, transpose = devices.of(problem), problem.w, None
    if config.transposes_filter:
        tap_strides = Spec.packed(w.shape, w.dtype).strides[2:]
        w = replace(w, strides=(1, 0, *(problem.groups * stride for stride in tap_strides)), alignment=16)
        transpose = AuxiliaryKernel(w, make_elementwise_launch(device, ElementwiseOp(problem.w, w)))
    w_offset, tap_strides = get_tap_strides(w, problem.flip)
    block_size = tiling.THREADS_PER_BLOCK * config.vector_width
    launch = KernelLaunch(
        device,
        kernel,
        ceil_div(config.count_items(problem, shape), block_size) * segments,
        (problem.a, w, problem.result, problem.bias, problem.residual),
        (
            make_tile_view(problem.a, shape, config),
            make_tile_view(problem.result, shape, config, problem.groups // block_c),
            make_tile_view(problem.residual, shape, config) if problem.residual else NULL_VIEW,
            problem.bias.strides[0] if problem.bias else 0,
            *arguments,
        ),
        scale_count=1,
        W_STRIDES=FilterStrides(w_offset, w.strides[0], *tap_strides),
        BLOCK_SIZE=block_size,
        BLOCK_C=block_c,
        **get_epilogue_keywords(problem),
        **constants,
    )

    def run(a: Array, w: Array, out: Array, bias: Array, residual: Array, scale: Scale) -> Array:
        w = transpose.fill_workspace(w, None, None, 1.0) if transpose else w
        launch.run(a, w, out, bias, residual, scale)
        return out

    return make_plan(run, launch, transpose)


def plan_wgrad(
    kernel: str,
    problem: Problem,
    config: DepthwiseConfig,
    shape: Shape,
    split: WgradSplit,
    *arguments: Any,
    **constants: Any,
) -> Plan:
    """wgrad: partial sums over the register tiles of the spatial `shape`, then the split-K reduction."""
    device = devices.of(problem)
    views = [make_tile_view(spec, shape, config) for spec in (problem.x, problem.y)]
    reduction = plan_split_k_reduction(problem, make_basic_descriptor(problem), split.split_count)
    arrays = (problem.x, problem.y, reduction.workspace)
    arguments = (*views, RuntimeInt(split.iterations), *arguments)
    constants |= {"BLOCK_M": split.block_m, "BLOCK_C": split.block_c}
    launch = KernelLaunch(device, kernel, split.grid_size, arrays, arguments, **constants)

    def run(x: Array, dy: Array, dw: Array, bias: Array, residual: Array, scale: Scale) -> Array:
        partials = device.empty(reduction.workspace)
        launch.run(x, dy, partials)
        reduction.launch.run(partials, dw)
        return dw

    return make_plan(run, launch, reduction)
