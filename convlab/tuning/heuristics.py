"""The heuristic that ranks cuDNN before or after our Triton kernels, from a problem's properties alone."""

from math import inf, prod

from convlab import devices
from convlab.devices import GpuProperties
from convlab.geometry import Problem
from convlab.kernels import cost_model
from convlab.kernels.launch import round_up

#: The compute capabilities that the cost model is fitted to: only an H100's.
FITTED_CAPABILITIES: tuple[int, ...] = (90,)
#: A shorter call is bound by launch overhead, which is lower for our kernels than for cuDNN.
LAUNCH_BOUND_US = 12
#: cuDNN's implicit GEMM pads both channel counts to a multiple of this.
CUDNN_CHANNEL_TILE = 64


def should_prefer_cudnn(problem: Problem, kernel_us: float) -> bool:
    """`kernel_us` is the estimated time of our best kernel, or infinity if none supports the problem."""
    gpu = devices.of(problem).gpu
    if not gpu or kernel_us == inf:
        return True
    if gpu.capability < 80 and problem.groups == 1 and problem.x.itemsize == 2:
        return True  # on these GPUs cuDNN uses tensor cores, and Triton does not
    return kernel_us >= LAUNCH_BOUND_US and estimate_cudnn_us(problem, gpu) < kernel_us


def estimate_cudnn_us(problem: Problem, gpu: GpuProperties) -> float:
    """cuDNN's time on the layers that it is tuned for. Infinity on others, where it is seldom faster."""
    channel_counts = problem.in_channels, problem.out_channels
    if problem.groups > 1 or any(count < 64 or count % 8 for count in channel_counts):
        return inf

    is_wgrad, is_pointwise = problem.direction == "backward_weight", _is_pointwise(problem)
    precision = "half" if problem.x.itemsize == 2 else "tf32" if problem.allows_tf32 else "ieee"
    fma_rate: float = cost_model.CUDNN_FMAS_PER_CYCLE[precision]
    if is_wgrad and precision != "ieee":
        fma_rate = cost_model.CUDNN_WGRAD_FMAS_PER_CYCLE[precision]
    if problem.is_dilated or (problem.direction == "backward_input" and problem.is_strided):
        fma_rate /= cost_model.CUDNN_IRREGULAR_ACCESS_FACTOR
    fma_count = problem.flops / 2
    if not is_pointwise:  # a plain GEMM has tiles of many more sizes
        fma_count *= prod(round_up(count, CUDNN_CHANNEL_TILE) / count for count in channel_counts)
    specs = (problem.x, problem.w, problem.y)
    memory_cycles = cost_model.estimate_dram_cycles(sum(spec.nbytes for spec in specs), gpu)
    cycles = cost_model.combine_overlapped(fma_count / fma_rate / gpu.sm_count, memory_cycles)
    time_us: float = cost_model.CUDNN_POINTWISE_LAUNCH_US if is_pointwise else cost_model.CUDNN_LAUNCH_US
    time_us += cycles / cost_model.CYCLES_PER_US
    if needs_layout_transform(problem):
        time_us += sum(cost_model.estimate_auxiliary_kernel_us(2 * spec.nbytes, gpu) for spec in specs)
    return time_us + _estimate_epilogue_us(problem, gpu) if problem.has_tail else time_us


def needs_layout_transform(problem: Problem) -> bool:
    """cuDNN's tensor-core engines transpose each array to channels-last, except for an aligned plain GEMM."""
    if problem.layout == "channels_last" or not (problem.x.itemsize == 2 or problem.allows_tf32):
        return False
    return not _is_pointwise(problem) or prod(problem.x.shape[2:]) % 8 > 0 or _is_fused(problem)


def _is_pointwise(problem: Problem) -> bool:
    return prod(problem.kernel) == 1 and not problem.is_strided


def _is_fused(problem: Problem) -> bool:
    from convlab.cudnn.support import check_epilogue_support

    return problem.has_tail and not check_epilogue_support(problem)


def _estimate_epilogue_us(problem: Problem, gpu: GpuProperties) -> float:
    nbytes = problem.result.nbytes
    if _is_fused(problem):  # only a residual's read is added
        dram_us = cost_model.estimate_dram_cycles(nbytes, gpu) / cost_model.CYCLES_PER_US
        return dram_us if problem.residual else 0
    if problem.dtype == "float16":  # an unfused epilogue would also need float32 copies
        return inf
    return cost_model.estimate_auxiliary_kernel_us(nbytes * (3 if problem.residual else 2), gpu)
