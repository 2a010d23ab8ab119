"""The algorithms "gemm" and "banded": turns a config into launches of the implicit-GEMM kernels."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from convlab import devices
from convlab.algorithm import Plan, Scale, Scales
from convlab.devices import Array, GpuProperties
from convlab.geometry import DIRECTIONS, Problem, Shape, Spec
from convlab.geometry.spec import MAX_ALIGNMENT
from convlab.kernels.elementwise import ElementwiseOp, get_split_stride, make_elementwise_launch
from convlab.kernels.epilogue import get_epilogue_keywords, is_per_sample
from convlab.kernels.family import AuxiliaryKernel, KernelFamily, make_plan
from convlab.kernels.implicit_gemm import perf_model, search
from convlab.kernels.implicit_gemm.config import GemmConfig, get_input_precision, get_wgrad_split_count
from convlab.kernels.implicit_gemm.descriptor import GemmDescriptor
from convlab.kernels.implicit_gemm.mapping import GemmProblem, make_matrix_view
from convlab.kernels.launch import KernelLaunch, RuntimeInt, ceil_div, next_power_of_two, round_up
from convlab.kernels.views import NULL_VIEW, has_contiguous_channels

_get_gemm_problem = lru_cache(maxsize=16)(GemmProblem)  # the estimate and then the plan use the same one


class ImplicitGemm(KernelFamily[GemmConfig]):
    """The smallest output blocks that the pass allows, or with `banded` larger ones. See `descriptor`."""

    def __init__(self, *, banded: bool = False) -> None:
        self.banded, self.name = banded, "banded" if banded else "gemm"
        self.notes = "Triton kernel: " + ("the filter as a band matrix" if banded else "implicit GEMM")

    def why_not(self, problem: Problem) -> str | None:
        """The family itself is a candidate only if it has no config."""
        reason = "the channels fill a tile without a band" if self.banded else "the filter matrix is too big"
        return self.get_unsupported_reason(problem) or reason

    def prune_configs(self, problem: Problem, gpu: GpuProperties) -> tuple[GemmConfig, ...]:
        return search.select_top_k(search.bucket_problem(problem), gpu, self.banded)

    def find_config(self, problem: Problem, name: str, gpu: GpuProperties) -> GemmConfig | None:
        return search.find_config(search.bucket_problem(problem), name, gpu, self.banded)

    def estimate_us(self, problem: Problem, config: GemmConfig, gpu: GpuProperties) -> float:
        return perf_model.estimate_us(_get_gemm_problem(problem, config.mapping), config, gpu)

    def plan_config(self, problem: Problem, config: GemmConfig, gpu: GpuProperties) -> Plan:
        if config.split_k > 1:
            return _plan_split_k(problem, config, gpu)
        plan_gemm = _plan_wgrad if problem.direction == "backward_weight" else _plan_fprop
        return plan_gemm(problem, _get_gemm_problem(problem, config.mapping), config, gpu)


def _get_launch_options(config: GemmConfig) -> dict[str, Any]:
    options = {name: getattr(config, name) for name in ("num_warps", "num_stages", "maxnreg", "cache_in_l1")}
    return options | dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), config.tile))


def _plan_fprop(problem: Problem, gemm: GemmProblem, config: GemmConfig, gpu: GpuProperties) -> Plan:
    """fprop or dgrad."""
    (block_m, block_n, block_k), precision = config.tile, get_input_precision(problem, gpu)
    descriptor, residual, is_int8 = gemm.descriptor, problem.residual, problem.dtype == "int8"
    copy = _plan_copy(problem, gemm, precision)

    n, k = round_up(descriptor.c.columns, block_n), round_up(descriptor.a.columns, block_k)
    assert k // block_k % config.split_k == 0, "every split must have the same number of iterations"
    b_shape = (descriptor.groups, n, k)
    pack = _plan_pack(problem, descriptor, b_shape, block_k, precision) if config.packs_filter else None

    per_sample = any(map(is_per_sample, problem.channel_parameters))
    row_split, store_layout, store_domain = gemm.get_store_layout(block_n, residual)
    launch = KernelLaunch(
        devices.of(problem),
        "gemm.implicit_gemm_fprop_kernel",
        descriptor.groups * ceil_div(gemm.m, block_m) * n // block_n * config.split_k,
        (gemm.a, problem.w, pack and pack.workspace, gemm.c, problem.bias, residual, problem.w_scale),
        (
            make_matrix_view(gemm.a, descriptor.a, gemm.domain),
            make_matrix_view(gemm.c, store_layout, store_domain, residual or gemm.c, keeps_batch=per_sample),
            make_matrix_view(residual, store_layout, store_domain, gemm.c) if residual else NULL_VIEW,
            tuple(spec.strides[0] if spec else 0 for spec in (problem.bias, problem.w_scale)),
            get_split_stride(gemm.c, config.split_k),
        ),
        scale_count=3 if is_int8 else 1,
        **_get_launch_options(config),
        GEMM=descriptor,
        STORE=store_layout,
        ROW_SPLIT=row_split,
        SPLIT_K=config.split_k,
        UNROLL=k // block_k if config.unrolls_k_loop(descriptor.a) else 1,
        PRECISION=precision,
        ROUND_A=precision == "tf32" and not copy,
        **get_epilogue_keywords(problem),
    )

    def run(a: Array, w: Array, out: Array, bias: Array, residual: Array, scale: Any) -> Array:
        a = copy.fill_workspace(a, None, None, 1.0) if copy else a
        b = pack.fill_workspace(w) if pack else None
        if is_int8:
            launch.run(a, w, b, out, bias, residual, *_unpack_scales(scale))
        else:
            launch.run(a, w, b, out, bias, residual, None, scale)
        return out

    return make_plan(run, launch, copy, pack)


def _plan_split_k(problem: Problem, config: GemmConfig, gpu: GpuProperties) -> Plan:
    """The GEMM into `config.split_k` float32 partial results, then their sum with the epilogue."""
    device, result, split_k = devices.of(problem), problem.result, config.split_k
    partial = Spec.packed(result.shape, "float32", channels_last=has_contiguous_channels(result))
    into_partial = replace(problem, **{DIRECTIONS[problem.direction][2]: partial})  # type: ignore[arg-type]
    gemm = _plan_fprop(problem.without_epilogue(), GemmProblem(into_partial, config.mapping), config, gpu)
    reduction = make_elementwise_launch(device, ElementwiseOp.for_epilogue(problem, partial), split_k=split_k)
    workspace = Spec.packed((split_k * round_up(partial.size, MAX_ALIGNMENT // partial.itemsize),), "float32")

    def run(a: Array, w: Array, out: Array, bias: Array, residual: Array, scale: Scale) -> Array:
        partials = gemm.run(a, w, device.empty(workspace), None, None, 1.0)
        reduction.run(partials, out, bias, residual, scale)
        return out

    builds, code_key = gemm.builds + reduction.builds, (gemm.code_key, reduction.request)
    return Plan(run, gemm.workspace + workspace.nbytes, builds=builds, code_key=code_key)


def _plan_pack(
    problem: Problem, descriptor: GemmDescriptor, shape: Shape, block_k: int, precision: str
) -> AuxiliaryKernel:
    """Materialize B with `shape` = (groups, N, K), for a GEMM whose BLOCK_K is `block_k`."""
    a, b = descriptor.a, Spec.packed((2 if precision == "tf32x3" else 1, *shape), problem.dtype)
    transposes = a.channels_last and a.channels % block_k == 0 and not descriptor.is_b_vectorizable
    taps = a.window_size if transposes and a.window_size <= 16 and problem.w.size > 500_000 else 1
    block_n, block_k = 16, min(block_k, 32) if taps > 1 else block_k
    launch = KernelLaunch(
        devices.of(problem),
        "gemm.pack_filter_kernel",
        prod(shape) // (block_n * block_k * taps),
        (problem.w, b),
        GEMM=descriptor.without_image_layout(),
        SHAPE=shape,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        TAPS=taps,
        PRECISION=precision,
    )
    return AuxiliaryKernel(b, launch)


def _plan_copy(problem: Problem, gemm: GemmProblem, precision: str) -> AuxiliaryKernel | None:
    if not gemm.copy_op:
        return None
    launch = make_elementwise_launch(devices.of(problem), gemm.copy_op, round_to_tf32=precision == "tf32")
    return AuxiliaryKernel(gemm.a, launch)


def _unpack_scales(scales: Scales) -> tuple[Any, ...]:
    """The per-channel scales or None, the three scalars of `apply_int8_epilogue`, and the parameters."""
    w_scale, acc_scale = (None, scales.x * scales.w) if isinstance(scales.w, float) else (scales.w, scales.x)
    return w_scale, acc_scale, scales.residual, 1 / (scales.y or 1.0), *scales.channel_parameters


def _plan_wgrad(problem: Problem, gemm: GemmProblem, config: GemmConfig, gpu: GpuProperties) -> Plan:
    device, descriptor, precision = devices.of(problem), gemm.descriptor, get_input_precision(problem, gpu)
    copy = _plan_copy(problem, gemm, precision)

    m_tiles = ceil_div(gemm.m, config.tile[0])
    tiles_per_split = ceil_div(m_tiles, get_wgrad_split_count(gemm, config, gpu))
    split_count = ceil_div(m_tiles, tiles_per_split)
    reduction = None if config.stores_dw else plan_split_k_reduction(problem, descriptor, split_count)
    a_view = make_matrix_view(gemm.a, descriptor.a, gemm.domain)
    launch = KernelLaunch(
        device,
        "gemm_wgrad.implicit_gemm_wgrad_kernel",
        split_count * gemm.count_b_tiles(config.tile),
        (gemm.a, gemm.c, reduction and reduction.workspace, None if reduction else problem.w),
        (a_view, make_matrix_view(gemm.c, descriptor.c, gemm.domain), RuntimeInt(tiles_per_split)),
        **_get_launch_options(config),
        GEMM=descriptor,
        PRECISION=precision,
    )

    def run(x: Array, dy: Array, dw: Array, bias: Array, residual: Array, scale: Scale) -> Array:
        a, dc = (dy, x) if config.mapping.is_dgrad else (x, dy)
        a = copy.fill_workspace(a, None, None, 1.0) if copy else a
        if reduction:
            partials = device.empty(reduction.workspace)
            launch.run(a, dc, partials, None)
            reduction.launch.run(partials, dw)
        else:
            launch.run(a, dc, None, dw)
        return dw

    return make_plan(run, launch, copy, reduction)


def plan_split_k_reduction(problem: Problem, descriptor: GemmDescriptor, split_count: int) -> AuxiliaryKernel:
    """The partial gradients of B, [split, group, N, K], and the launch that reduces them to dw."""
    shape = (split_count, descriptor.groups, descriptor.c.columns, descriptor.a.columns)
    partials = Spec.packed(shape, "float32")
    # A small filter has many terms per weight, and a large one has few.
    block_weights = next_power_of_two(problem.w.size // 512, minimum=8, maximum=256)
    launch = KernelLaunch(
        devices.of(problem),
        "gemm_wgrad.split_k_reduce_kernel",
        ceil_div(problem.w.size, block_weights),
        (partials, problem.w),
        (RuntimeInt(split_count),),
        GEMM=descriptor.without_image_layout(),
        BLOCK_TERMS=1024 // block_weights,
        BLOCK_WEIGHTS=block_weights,
    )
    return AuxiliaryKernel(partials, launch)
