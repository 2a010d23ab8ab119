"""The constants of the time estimates that rank our kernels and cuDNN, for one SM of an H100.

scripts/fit_cost_model.py fits them to measured times, except for those in `NOMINAL`. Cycles are those of
one SM, and a line is a 128-byte cache line.
"""

from convlab.devices import GpuProperties
from convlab.geometry import Spec

NOMINAL = ("CYCLES_PER_US", "FMAS_PER_CYCLE", "SHARED_BYTES_PER_CYCLE", "AUXILIARY_LAUNCH_US")
CYCLES_PER_US = 1750
FMAS_PER_CYCLE = {"int8": 4096, "half": 2048, "tf32": 1024, "tf32x3": 220, "ieee": 100}
SHARED_BYTES_PER_CYCLE = 128
AUXILIARY_LAUNCH_US = 3  #: about twice the device's time, because each launch also costs host time

DRAM_BYTES_PER_CYCLE = 13.3
L2_BYTES_PER_CYCLE = 170
LAUNCH_LATENCY_US = 4.3
OVERLAP_NORM_ORDER = 2.2  #: see `combine_overlapped`
WEIGHT_GATHER_LINE_CYCLES = 0.36  #: per line that a warp touches to load depthwise weights

GEMM_LOAD_LATENCY_CYCLES = 860
GEMM_UNPIPELINED_LOAD_CYCLES = 730  #: added for a load that is not prefetched
GEMM_ACCESS_CYCLES = 0.063  #: per load or store instruction
GEMM_MASK_CYCLES = 0.043  #: added per dimension that needs a bounds check
GEMM_NARROW_ACCESS_CYCLES = 0.019  #: added if the instruction moves 4 or 8 bytes
GEMM_ROW_INDEX_CYCLES = 0.078  #: added in wgrad, to compute the row's address
GEMM_L1_LINE_CYCLES = 0.064
GEMM_L2_LINE_CYCLES = 1.2
GEMM_ITERATION_CYCLES = 0.64  #: per warp and main-loop iteration
# Per tile element:
GEMM_COLUMN_INDEX_CYCLES = 0.14
GEMM_TF32_ROUND_CYCLES = 0.051
GEMM_TRANSPOSE_CYCLES = 0.42  #: TF32 only, from the loaded layout to that of the tensor cores
GEMM_SCALAR_TRANSPOSE_CYCLES = 0.97  #: added if the elements were loaded one at a time
GEMM_WEIGHT_ROUND_CYCLES = 0.055  #: this and the next two apply to a filter that was not packed
GEMM_WEIGHT_GATHER_CYCLES = 0.11
GEMM_FLOAT32_GATHER_CYCLES = 1.7
GEMM_BANDED_OUTPUT_CYCLES = 0.18  #: the non-finite check, and reordering an output block
GEMM_EPILOGUE_CYCLES = 0.17
# Dimensionless:
GEMM_LOOP_STALL_FRACTION = 0.046  #: of an iteration's cycles, during which its program only waits
GEMM_EPILOGUE_STALL_FRACTION = 0.9  #: of a program's epilogue
GEMM_MISALIGNMENT_FACTOR = 2  #: on the additional lines that unaligned rows touch
GEMM_STORE_FACTOR = 2  #: relative to a load
GEMM_FILTER_PACK_FACTOR = 1.7  #: relative to one DRAM transfer of the packed filter
GEMM_SPLIT_K_REDUCE_FACTOR = 2.1  #: relative to one DRAM transfer of the partial sums
GEMM_L2_HALF_MISS_RATIO = 1.5  #: working set ÷ L2 size at which half of the reused inputs miss

DIRECT_INSTRUCTIONS_PER_CYCLE = 130  #: summed over all threads
# Instructions of one thread per register tile, output, input, weight and half-precision value:
DIRECT_TILE_INSTRUCTIONS = 72
DIRECT_OUTPUT_INSTRUCTIONS = 3.3
DIRECT_EPILOGUE_INSTRUCTIONS = 10
DIRECT_INPUT_INSTRUCTIONS = 2.6
DIRECT_WEIGHT_INSTRUCTIONS = 3.8
DIRECT_UPCAST_INSTRUCTIONS = 2.1
DIRECT_ROLLED_LOOP_FACTOR = 1.2  #: on the instruction count, if the loop is not unrolled
DIRECT_WGRAD_FACTOR = 1.4  #: on the instruction count
DIRECT_REDUCTION_CYCLES = 97  #: to reduce one tap's accumulators across a program
DIRECT_FULL_OCCUPANCY_REGISTERS = 120  #: per thread; more lower the occupancy
DIRECT_L1_BYTES_PER_CYCLE = 81
DIRECT_L2_BYTES_PER_CYCLE = 25
DIRECT_WGRAD_LATENCY_CYCLES = 1900  #: per tile that a program loads
DIRECT_EVICTION_BYTES = 410  #: a thread's loads per filter column that evict the next column's inputs

# Per program:
SLIDING_FMA_CYCLES = 0.61
SLIDING_INPUT_CYCLES = 6.9
SLIDING_OUTPUT_CYCLES = 20
SLIDING_EPILOGUE_CYCLES = 19  #: added per output of a work item
SLIDING_STEP_CYCLES = 3.2
SLIDING_REGISTER_MOVE_CYCLES = 2.9  #: per gradient value that is carried to the next step
SLIDING_LINE_CYCLES = 1.5  #: per line that the loads touch
SLIDING_LOAD_LATENCY_CYCLES = 560
SLIDING_REDUCTION_CYCLES = 170  #: to reduce one tap's accumulators across a program
SLIDING_STORE_FACTOR = 2.9  #: on the lines of a store
SLIDING_DRAM_FACTOR = 1.2  #: on the bytes of the arrays

CUDNN_FMAS_PER_CYCLE = {"half": 1400, "tf32": 620, "ieee": 90}
CUDNN_WGRAD_FMAS_PER_CYCLE = {"half": 1100, "tf32": 340}
CUDNN_LAUNCH_US = 9.9
CUDNN_POINTWISE_LAUNCH_US = 6.3  #: instead, for a 1×1 filter at stride 1
CUDNN_IRREGULAR_ACCESS_FACTOR = 1.5  #: for dilation, or a strided backward_input


def combine_overlapped(*times: float) -> float:
    """The total of concurrent activities: a p-norm, which exceeds their maximum if they are close."""
    return float(sum(time**OVERLAP_NORM_ORDER for time in times) ** (1 / OVERLAP_NORM_ORDER))


def estimate_dram_cycles(nbytes: float, gpu: GpuProperties) -> float:
    """The cycles in which all SMs together move `nbytes` to or from global memory."""
    return nbytes / DRAM_BYTES_PER_CYCLE / gpu.sm_count


def estimate_kernel_us(cycles: float) -> float:
    return LAUNCH_LATENCY_US + cycles / CYCLES_PER_US


def estimate_auxiliary_kernel_us(nbytes: float, gpu: GpuProperties) -> float:
    """The time of an additional, memory-bound kernel that moves `nbytes`. With 0 bytes none is launched."""
    return nbytes and AUXILIARY_LAUNCH_US + estimate_dram_cycles(nbytes, gpu) / CYCLES_PER_US


def estimate_weight_gather_cycles(w: Spec, vector_width: int) -> float:
    """A warp's cycles to load one tap of a depthwise filter, with `vector_width` channels per thread."""
    return WEIGHT_GATHER_LINE_CYCLES * min(32 * vector_width * abs(w.strides[0]) * w.itemsize / 128, 32)
