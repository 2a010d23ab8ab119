"""The algorithm "sliding": plans the kernels of `source/depthwise_sliding.py`."""

from collections.abc import Iterator
from itertools import product
from math import prod

from convlab.algorithm import Plan
from convlab.devices import GpuProperties
from convlab.geometry import Problem, Shape
from convlab.kernels import cost_model as costs
from convlab.kernels.depthwise import tiling
from convlab.kernels.depthwise.algorithm import DepthwiseFamily, plan_fprop, plan_wgrad
from convlab.kernels.depthwise.sliding_schedule import Segments, SlidingSchedule, swap_spatial_axes
from convlab.kernels.depthwise.tiling import THREADS_PER_BLOCK, DepthwiseConfig, WgradSplit
from convlab.kernels.launch import REGISTERS_PER_SM, RuntimeInt, ceil_div, next_power_of_two
from convlab.kernels.views import has_contiguous_channels

MAX_TAPS = 125
#: Near 255 registers, or if accumulators are live for many steps, ptxas spills them to local memory.
MAX_REGISTERS, MAX_DELAY = 245, 10
#: Spills can make a kernel 100 times slower, so one that spills more bytes per thread is rejected.
MAX_SPILL_BYTES = 512
#: Loads and stores per step, to bound the compile time.
MAX_ACCESSES = 32


class SlidingDepthwise(DepthwiseFamily):
    name = "sliding"
    notes = "Triton kernel: depthwise, with the filter in registers"

    def canonicalize(self, problem: Problem) -> Problem:
        return swap_spatial_axes(super().canonicalize(problem))

    def get_exceeded_limit(self, problem: Problem) -> str | None:
        if problem.kernel[2] == 1:
            return "it slides along W, or along H if channels-first, and the kernel size there is 1"
        if has_contiguous_channels(problem.x) != has_contiguous_channels(problem.y):
            return "x and y must be both channels-first or both channels-last"
        if max(problem.stride) > MAX_ACCESSES:
            return f"stride must be at most {MAX_ACCESSES} (the loads of one step), got {max(problem.stride)}"
        if prod(problem.kernel) > MAX_TAPS or not any(self.generate_configs(problem)):
            return "the filter and its accumulators do not fit in a thread's registers"
        return None

    def generate_configs(self, problem: Problem) -> Iterator[DepthwiseConfig]:
        configs = tiling.make_valid_configs(problem, heights=(1, 2, 4, 7), vector_widths=(1, 2, 4))
        for config, step_width in product(configs, (1, 2, 4, 8)):
            schedule = SlidingSchedule(problem, config._replace(step_width=step_width))
            fits = schedule.estimate_registers() <= MAX_REGISTERS and schedule.window.delay <= MAX_DELAY
            if fits and schedule.input_count + schedule.output_count <= MAX_ACCESSES:
                yield schedule.config

    def estimate_us(self, problem: Problem, config: DepthwiseConfig, gpu: GpuProperties) -> float:
        return _select_segment_length(SlidingSchedule(problem, config), gpu)[0]

    def plan_config(self, problem: Problem, config: DepthwiseConfig, gpu: GpuProperties) -> Plan:
        schedule, shape = SlidingSchedule(problem, config), _get_row_shape(problem)
        length = _select_segment_length(schedule, gpu)[1]
        per_row = ceil_div(schedule.step_count, length)
        segments = Segments(RuntimeInt(per_row), RuntimeInt(length), RuntimeInt(schedule.step_count))
        keywords = {"max_spill_bytes": MAX_SPILL_BYTES, "ACCESS": schedule.access, "WINDOW": schedule.window}
        keywords["prefetches_to_l2"] = True  # the next steps read the adjacent columns
        if schedule.is_wgrad:
            return plan_wgrad(
                "depthwise_sliding.depthwise_sliding_wgrad_kernel",
                problem,
                config,
                shape,
                _split_wgrad(schedule, per_row, gpu),
                segments,
                FMAS=tiling.group_by_tap(schedule.list_fmas(), schedule.tap_count),
                BLOCK_TAPS=next_power_of_two(schedule.tap_count),
                **keywords,
            )
        return plan_fprop(
            "depthwise_sliding.depthwise_sliding_fprop_kernel",
            problem,
            config,
            shape,
            segments,
            block_c=problem.groups if has_contiguous_channels(problem.result) else 1,
            segments=per_row,
            FMAS=tiling.group_by_output(schedule.list_fmas(), schedule.live_outputs),
            **keywords,
        )


def _get_row_shape(problem: Problem) -> Shape:
    """(D, H, 1), since one register tile covers all of W."""
    return (*tiling.get_tiled_spec(problem).shape[2:4], 1)


def _get_blocks_per_sm(schedule: SlidingSchedule) -> int:
    return int(REGISTERS_PER_SM / THREADS_PER_BLOCK / schedule.estimate_registers())


def _split_wgrad(schedule: SlidingSchedule, segments: int, gpu: GpuProperties) -> WgradSplit:
    problem, programs = schedule.problem, _get_blocks_per_sm(schedule) * gpu.sm_count
    return tiling.split_wgrad(problem, schedule.config, _get_row_shape(problem), programs, segments=segments)


def _select_segment_length(schedule: SlidingSchedule, gpu: GpuProperties) -> tuple[float, int]:
    """Return (µs, length). Short segments give more programs, but each needs `delay` warm-up steps."""
    problem, config = schedule.problem, schedule.config
    threads = config.count_items(problem, _get_row_shape(problem)) / config.vector_width / gpu.sm_count
    targets = (250, 500, 1000, 3000)  # threads per SM
    lengths = {ceil_div(schedule.step_count, max(round(target / threads), 1)) for target in targets}
    return min((_estimate_us(schedule, length, gpu), length) for length in lengths)


def _estimate_us(schedule: SlidingSchedule, length: int, gpu: GpuProperties) -> float:
    problem, config = schedule.problem, schedule.config
    spec, segments = tiling.get_tiled_spec(problem), ceil_div(schedule.step_count, length)
    width, inputs, outputs = config.vector_width, schedule.input_count, schedule.output_count
    channels_last = has_contiguous_channels(spec)
    steps: float = length + schedule.window.delay * (1 - 0.5 / segments)

    # The cycles of one program: per step, and `fixed` for its prologue or final reduction
    per_item = schedule.fma_count * costs.SLIDING_FMA_CYCLES
    per_item += outputs * costs.SLIDING_EPILOGUE_CYCLES * problem.has_tail
    moves = schedule.live_outputs * costs.SLIDING_REGISTER_MOVE_CYCLES * schedule.is_wgrad
    per_item += inputs * (spec.itemsize == 2) + moves
    per_step = costs.SLIDING_STEP_CYCLES + inputs * costs.SLIDING_INPUT_CYCLES
    per_step = per_step + outputs * costs.SLIDING_OUTPUT_CYCLES + per_item * width
    # The cache lines of a warp's access: its threads are `spacing` elements apart, in runs of `run_length`.
    spacing, run_length = (width, problem.groups) if channels_last else (config.tile_height, spec.shape[3])
    lines: float = 32 * spacing * (spec.itemsize / 128 + 1 / run_length)
    lines *= inputs + outputs * (1 if schedule.is_wgrad else costs.SLIDING_STORE_FACTOR)
    if schedule.is_wgrad:
        split = _split_wgrad(schedule, segments, gpu)
        grid_size, steps = split.grid_size, steps * split.iterations
        per_tap: float = costs.SLIDING_REDUCTION_CYCLES
        auxiliary_bytes = 4 * problem.w.size * split.split_count
    else:
        items = config.count_items(problem, _get_row_shape(problem))
        grid_size, auxiliary_bytes = ceil_div(items, THREADS_PER_BLOCK * width) * segments, 0
        gather = 4 * costs.estimate_weight_gather_cycles(problem.w, width)
        per_tap = gather if channels_last else costs.SLIDING_INPUT_CYCLES
    fixed, per_sm = schedule.tap_count * width * per_tap, ceil_div(grid_size, gpu.sm_count)

    stall = costs.SLIDING_LOAD_LATENCY_CYCLES * (5 if problem.residual else 1)  # a residual is not prefetched
    latency = max(per_sm / _get_blocks_per_sm(schedule), 1) * ((steps + 1) * (stall + per_step) + fixed)
    dram = costs.estimate_dram_cycles(problem.bytes_moved * costs.SLIDING_DRAM_FACTOR, gpu)
    issue, l1 = per_sm * (steps * per_step + fixed), per_sm * steps * lines * costs.SLIDING_LINE_CYCLES
    cycles = costs.combine_overlapped(issue, l1, latency, dram)
    return costs.estimate_kernel_us(cycles) + costs.estimate_auxiliary_kernel_us(auxiliary_bytes, gpu)
