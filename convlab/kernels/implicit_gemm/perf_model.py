"""Estimates a config's time from the clock cycles of one SM.

An iteration of the main loop uses four resources: tensor cores, shared memory, the L2 cache and instruction
issue. The busiest is the bottleneck, unless the occupancy is too low to hide the load latency. The model only
has to rank a nearly optimal config first, and the optimal one in the top k.
"""

from math import gcd, prod
from typing import NamedTuple

from convlab.devices import GpuProperties
from convlab.geometry import Problem, Spec
from convlab.kernels import cost_model as costs
from convlab.kernels.implicit_gemm.config import GemmConfig, get_input_precision, get_wgrad_split_count
from convlab.kernels.implicit_gemm.descriptor import Im2colLayout
from convlab.kernels.implicit_gemm.mapping import GemmProblem
from convlab.kernels.launch import ceil_div

LINE_BYTES = 128


class Cycles(NamedTuple):
    tensor: float = 0
    shared: float = 0
    l2: float = 0
    issue: float = 0

    def add(self, other: "Cycles") -> "Cycles":
        return Cycles(*map(sum, zip(self, other)))

    def scale(self, factor: float) -> "Cycles":
        return Cycles(*(factor * cycles for cycles in self))


class KernelCost(NamedTuple):
    """A kernel's work, apart from the tensor core instructions."""

    grid_size: int
    iterations: int
    loads: Cycles  #: per iteration
    is_pipelined: bool  #: Triton pipelines only loads of at least four bytes per thread
    a_read_count: float  #: how many times A's tensor is read from DRAM
    epilogue: Cycles
    auxiliary_us: float  #: the kernels that pack the filter and reduce split-K


def estimate_us(gemm: GemmProblem, config: GemmConfig, gpu: GpuProperties) -> float:
    problem = gemm.problem
    cost = (_estimate_wgrad if problem.direction == "backward_weight" else _estimate_fprop)(gemm, config, gpu)
    iteration = cost.loads.add(_estimate_mma(problem, config, gpu))
    programs_per_sm = ceil_div(cost.grid_size, gpu.sm_count)
    busy = iteration.scale(cost.iterations).add(cost.epilogue).scale(programs_per_sm)

    # The latency of one program, which waits for each load and then issues its instructions.
    stall = costs.GEMM_LOAD_LATENCY_CYCLES / max(config.num_stages - 1, 1)
    stall += costs.GEMM_UNPIPELINED_LOAD_CYCLES * (not cost.is_pipelined)
    latency = cost.iterations * (stall + iteration.issue + sum(iteration) * costs.GEMM_LOOP_STALL_FRACTION)
    latency += sum(cost.epilogue) * costs.GEMM_EPILOGUE_STALL_FRACTION
    waves = ceil_div(programs_per_sm, config.blocks_per_sm)

    c_bytes = gemm.c.nbytes * (2 if problem.residual else 1)
    dram = costs.estimate_dram_cycles(gemm.a.nbytes * cost.a_read_count + c_bytes + problem.w.nbytes, gpu)
    copy_bytes = gemm.copy_op.source.nbytes + gemm.a.nbytes if gemm.copy_op else 0
    kernel_us = costs.estimate_kernel_us(costs.combine_overlapped(*busy, waves * latency, dram))
    return kernel_us + cost.auxiliary_us + costs.estimate_auxiliary_kernel_us(copy_bytes, gpu)


def _estimate_fprop(gemm: GemmProblem, config: GemmConfig, gpu: GpuProperties) -> KernelCost:
    problem, descriptor, (m, n, k) = gemm.problem, gemm.descriptor, config.tile
    precision = get_input_precision(problem, gpu)
    a, c, itemsize, split_k = descriptor.a, descriptor.c, problem.x.itemsize, config.split_k
    loads = _estimate_access(m, k, gemm.a, a)
    if a.vector_width == 1 and a.is_m_major and not config.unrolls_k_loop(a):
        loads = loads.add(Cycles(issue=m * k * costs.GEMM_COLUMN_INDEX_CYCLES))
    if precision == "tf32x3" or (precision == "tf32" and not gemm.copy_op):
        loads = loads.add(Cycles(issue=m * k * costs.GEMM_TF32_ROUND_CYCLES))

    if is_b_vectorized := config.packs_filter or gemm.can_load_b_directly:
        nbytes = k * n * itemsize * (2 if precision == "tf32x3" else 1)
        run_bytes = itemsize * (n if config.mapping.is_dgrad and not config.packs_filter else k)
        pitch = 0 if config.packs_filter else itemsize * max(descriptor.w_stride_in, descriptor.w_stride_out)
        b_loads = _estimate_transfer(nbytes, run_bytes, pitch)
        b_loads = b_loads.add(Cycles(issue=nbytes / 16 * costs.GEMM_ACCESS_CYCLES))
    elif descriptor.is_b_vectorizable:
        stride_factor = 2 if descriptor.w_stride_in > 1 else 1
        b_loads = Cycles(issue=k * n * costs.GEMM_WEIGHT_ROUND_CYCLES * stride_factor)
    else:
        gather = costs.GEMM_FLOAT32_GATHER_CYCLES if itemsize == 4 else costs.GEMM_WEIGHT_GATHER_CYCLES
        b_loads = Cycles(issue=k * n * gather)

    row_split, store_layout, _ = gemm.get_store_layout(n)
    stores = _estimate_access(m * row_split, n // row_split, gemm.c, store_layout)
    stores = stores.scale(costs.GEMM_STORE_FACTOR + bool(problem.residual))
    per_output = costs.GEMM_BANDED_OUTPUT_CYCLES * descriptor.has_zeros
    per_output += costs.GEMM_EPILOGUE_CYCLES * problem.has_tail
    rows_in_flight = m * config.blocks_per_sm / ceil_div(c.columns, n) * gpu.sm_count
    b_bytes = descriptor.groups * c.columns * a.columns * itemsize * config.packs_filter
    pack_us = costs.estimate_auxiliary_kernel_us(b_bytes * costs.GEMM_FILTER_PACK_FACTOR, gpu)
    partial_bytes = 2 * 4 * gemm.c.size * split_k * (split_k > 1)  # written, and read again
    return KernelCost(
        grid_size=descriptor.groups * ceil_div(gemm.m, m) * ceil_div(c.columns, n) * split_k,
        iterations=ceil_div(a.columns, k) // split_k,
        loads=loads.add(b_loads),
        is_pipelined=is_b_vectorized and a.vector_width * itemsize >= 4,
        a_read_count=_estimate_read_count(a, rows_in_flight * itemsize / gpu.l2_cache_size),
        epilogue=stores.add(Cycles(issue=m * n * per_output)),
        auxiliary_us=pack_us + costs.estimate_auxiliary_kernel_us(partial_bytes, gpu),
    )


def _estimate_wgrad(gemm: GemmProblem, config: GemmConfig, gpu: GpuProperties) -> KernelCost:
    (m, n, k), a, c, itemsize = config.tile, gemm.descriptor.a, gemm.descriptor.c, gemm.problem.x.itemsize
    loads = _estimate_access(m, k, gemm.a, a).add(_estimate_access(m, n, gemm.c, c))
    for layout, columns in ((a, k), (c, n)):
        if not _is_coalesced_along_m(layout):
            loads = loads.add(Cycles(issue=m * columns / layout.vector_width * costs.GEMM_ROW_INDEX_CYCLES))
    if itemsize == 4:  # for TF32, dC is rounded and written back to shared memory, contiguous along M
        transpose = m * n * costs.GEMM_TRANSPOSE_CYCLES * (not _is_coalesced_along_m(c))
        transpose += m * n * costs.GEMM_SCALAR_TRANSPOSE_CYCLES * (c.vector_width == 1)
        loads = loads.add(Cycles(shared=transpose, issue=m * (k + 2 * n) * costs.GEMM_TF32_ROUND_CYCLES))

    split_count = get_wgrad_split_count(gemm, config, gpu)
    partial_bytes = split_count * gemm.descriptor.groups * a.columns * c.columns * 4
    reduce_bytes = partial_bytes * costs.GEMM_SPLIT_K_REDUCE_FACTOR + gemm.problem.w.nbytes
    return KernelCost(
        grid_size=split_count * gemm.count_b_tiles(config.tile),
        iterations=ceil_div(gemm.m, m * split_count),
        loads=loads,
        is_pipelined=min(a.vector_width, c.vector_width) * itemsize >= 4,
        a_read_count=1,
        epilogue=Cycles(0, 8 * k * n / costs.SHARED_BYTES_PER_CYCLE, 4 * k * n / costs.L2_BYTES_PER_CYCLE),
        auxiliary_us=0 if config.stores_dw else costs.estimate_auxiliary_kernel_us(reduce_bytes, gpu),
    )


def _estimate_mma(problem: Problem, config: GemmConfig, gpu: GpuProperties) -> Cycles:
    """One iteration's `tl.dot`. `wgmma` takes 64 rows at a time, and reads A and B from shared memory."""
    itemsize, kind, fmas = problem.x.itemsize, get_input_precision(problem, gpu), prod(config.tile)
    if gpu.capability >= 80:
        kind = {1: "int8", 2: "half"}.get(itemsize, kind)
    shared_bytes = fmas * (1 / 64 + 1 / config.tile[1]) * itemsize * (3 if kind == "tf32x3" else 1)
    issue = costs.GEMM_ITERATION_CYCLES * config.num_warps
    return Cycles(fmas / costs.FMAS_PER_CYCLE[kind], shared_bytes / costs.SHARED_BYTES_PER_CYCLE, 0, issue)


def _estimate_access(rows: int, columns: int, spec: Spec, layout: Im2colLayout) -> Cycles:
    """The load or store of one tile of an im2col matrix."""
    accesses, access_bytes = rows * columns / layout.vector_width, layout.vector_width * spec.itemsize
    length, pitch = _get_contiguous_length(spec, layout, columns), spec.strides[1]
    if not _is_coalesced_along_m(layout):
        length = min(length, columns)
        pitch = spec.strides[4] * (1 if layout.channels_last and layout.window[2] > 1 else layout.stride[2])
    transfer = _estimate_transfer(*(count * spec.itemsize for count in (rows * columns, length, pitch)))
    narrow_penalty = accesses * costs.GEMM_NARROW_ACCESS_CYCLES * (4 <= access_bytes < 16)
    check_count = 1 if layout.uses_tap_mask else sum(layout.needs_mask)
    issue = accesses * (costs.GEMM_ACCESS_CYCLES + costs.GEMM_MASK_CYCLES * check_count)
    return transfer.add(Cycles(shared=narrow_penalty, issue=issue))


def _estimate_transfer(nbytes: int, run_bytes: int, pitch: int) -> Cycles:
    """The caches' cycles for contiguous runs that start at multiples of `pitch` bytes."""
    # A run that is not aligned to a line may straddle one more.
    misalignment = min(run_bytes, LINE_BYTES) - gcd(run_bytes, pitch, LINE_BYTES)
    lines = nbytes / min(run_bytes, LINE_BYTES)
    lines += nbytes / run_bytes * misalignment / LINE_BYTES * costs.GEMM_MISALIGNMENT_FACTOR
    l2 = lines * costs.GEMM_L2_LINE_CYCLES + nbytes / costs.L2_BYTES_PER_CYCLE
    return Cycles(shared=lines * costs.GEMM_L1_LINE_CYCLES, l2=l2)


def _get_contiguous_length(spec: Spec, layout: Im2colLayout, columns: int) -> int:
    """How many of the elements that consecutive threads access are contiguous in memory."""
    along_w, stride = layout.window[2] if layout.dilation[2] == 1 else 1, layout.stride[2]
    if _is_coalesced_along_m(layout):
        return max(64 // stride // abs(spec.strides[4] or 1), 1)
    if layout.channels_last:
        return layout.channels * (along_w if layout.channels == spec.shape[1] else 1)
    rows_per_warp = max(32 * layout.vector_width // columns, 1) if stride <= along_w else 1
    return along_w + (rows_per_warp - 1) * stride


def _is_coalesced_along_m(layout: Im2colLayout) -> bool:
    return layout.is_m_major and (layout.vector_width == 1 or layout.window[2] == 1)


def _estimate_read_count(layout: Im2colLayout, l2_fraction_per_column: float) -> float:
    """Overlapping windows read an input in different iterations. A large working set evicts it in between."""
    if not layout.channels_last:
        return 1
    ratio = l2_fraction_per_column * layout.channels * prod(layout.stride)  # working set / L2 cache size
    rereads = prod(max(window / stride, 1) for window, stride in zip(layout.window, layout.stride)) - 1
    return 1 + rereads * ratio**2 / (ratio**2 + costs.GEMM_L2_HALF_MISS_RATIO**2)
