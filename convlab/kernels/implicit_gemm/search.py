"""Enumerates the configs of the implicit GEMM, often hundreds, and keeps the top k by `perf_model`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice, product
from math import log, prod

from convlab.devices import GpuProperties
from convlab.geometry import Problem, Spec
from convlab.geometry.spec import MAX_ALIGNMENT
from convlab.kernels.implicit_gemm.config import GemmConfig, get_input_precision
from convlab.kernels.implicit_gemm.mapping import GemmMapping, GemmProblem, Tile
from convlab.kernels.implicit_gemm.perf_model import estimate_us
from convlab.kernels.launch import REGISTERS_PER_SM, ceil_div, next_power_of_two
from convlab.kernels.views import get_vector_width, has_contiguous_channels

#: A family's variants are the best tiles of its best mappings. TOP_K_CONFIGS is divided equally among those.
TOP_K_MAPPINGS, TOP_K_CONFIGS = 3, 6
#: Each mapping is first estimated with one tile, and only this many with all their tiles.
MAX_SEARCHED_MAPPINGS = 6
MAX_STAGES = 5
#: The kernel that adds the partial results has one unrolled load for each.
MAX_SPLIT_K = 32


@lru_cache(maxsize=16)  # one algorithm selection calls it several times
def bucket_problem(problem: Problem) -> Problem:
    """The problem to search on. 1-D signals of similar length share their configs, and so their cubins."""
    *image, length = problem.y.shape[2:]
    if max(image) > 1 or length < 64:
        return problem
    base = 2 if length <= 1024 else 4
    length = base ** round(log(length, base))

    def resize(spec: Spec, length: int) -> Spec:
        channels_last = has_contiguous_channels(spec)
        is_unaligned = not channels_last and get_vector_width(spec, 4) * spec.itemsize < MAX_ALIGNMENT
        shape = (next_power_of_two(problem.batch), *spec.shape[1:4], length + is_unaligned)
        return Spec.packed(shape, spec.dtype, channels_last=channels_last)

    bucket = replace(problem, x=resize(problem.x, length * problem.stride[2]), y=resize(problem.y, length))
    return replace(bucket, residual=bucket.result) if problem.residual else bucket


@lru_cache(maxsize=2048)
def select_top_k(problem: Problem, gpu: GpuProperties, banded: bool) -> tuple[GemmConfig, ...]:
    mappings = _list_mappings(problem, banded)
    samples = _sort_by_time(
        chain(*(islice(_generate_best_configs(problem, each, gpu), 1) for each in mappings))
    )
    mappings = [sample.mapping for sample in samples[:MAX_SEARCHED_MAPPINGS]]
    by_mapping = [_sort_by_time(_generate_best_configs(problem, each, gpu)) for each in mappings]
    by_mapping = sorted(by_mapping, key=lambda configs: configs[0].estimated_us)[:TOP_K_MAPPINGS]
    return tuple(_sort_by_time(chain(*(each[: TOP_K_CONFIGS // len(by_mapping)] for each in by_mapping))))


def find_config(problem: Problem, name: str, gpu: GpuProperties, banded: bool) -> GemmConfig | None:
    """A name gives the mapping, the tile and the split. The best estimate decides the other parameters."""
    mappings = [each for each in _list_mappings(problem, banded) if name.startswith(str(each))]
    by_tile = (configs for each in mappings for configs in _generate_configs(problem, each, gpu))
    return next(iter(_sort_by_time(config for config in chain(*by_tile) if str(config) == name)), None)


def _sort_by_time(configs: Iterable[GemmConfig]) -> list[GemmConfig]:
    return sorted(configs, key=lambda config: config.estimated_us)


def _list_mappings(problem: Problem, banded: bool) -> list[GemmMapping]:
    mappings = list(_generate_mappings(problem, problem.direction == "backward_input", banded))
    reduces_channels = problem.group_out_channels < min(problem.group_in_channels, 16)
    if problem.direction == "backward_weight" and reduces_channels:
        mappings += _generate_mappings(problem, True, banded)  # A should be the tensor with fewer channels
    return mappings


def _generate_mappings(problem: Problem, is_dgrad: bool, banded: bool) -> Iterator[GemmMapping]:
    a, c = (problem.y, problem.x) if is_dgrad else (problem.x, problem.y)
    in_channels, out_channels = a.shape[1] // problem.groups, c.shape[1] // problem.groups
    width, min_block = MAX_ALIGNMENT // a.itemsize, problem.stride if is_dgrad else (1, 1, 1)
    channel_copies = [None] if get_vector_width(a, 1) == width or a.shape[1] == 1 else [None, "channels"]
    row_copies = [None, "rows"] if get_vector_width(a, 4) == width else ["rows"]
    merges = [1] + [m for m in range(2, 17) if problem.groups % m == 0 and m * in_channels in (8, 16, 32)]
    if not banded:
        yield from (GemmMapping(is_dgrad, min_block, m, copy) for m in merges for copy in channel_copies)
        return

    for factors in product(*map(_list_block_factors, min_block, c.shape[2:])):
        block = tuple(factor * size for factor, size in zip(factors, min_block))
        n, stride = prod(block) * out_channels, factors[2] * (1 if is_dgrad else problem.stride[2])
        # Vectorized along the channels:
        for merged in merges if 1 < prod(factors) <= 32 else ():
            if merged * in_channels >= 3 and 16 <= merged * n <= 128:
                yield GemmMapping(is_dgrad, block, merged, channel_copies[-1])
        # Vectorized along W, for which each window must start at a multiple of the vector width:
        is_minimal = stride <= 8 * problem.stride[2] and prod(factors[:2]) == 1
        if stride % width == 0 and block[2] > 1 and n >= 16 and (n <= 128 or is_minimal):
            yield from (GemmMapping(is_dgrad, block, 1, copy) for copy in row_copies)


def _list_block_factors(block_size: int, image_size: int) -> list[int]:
    """Factors for one dimension of an output block that keep it below twice the image's size."""
    return [1, *(factor for factor in (2, 4, 8, 16, 32, 64) if factor * block_size < 2 * image_size)]


def _generate_best_configs(
    problem: Problem, mapping: GemmMapping, gpu: GpuProperties
) -> Iterator[GemmConfig]:
    """The best config for each tile."""
    return (_sort_by_time(configs)[0] for configs in _generate_configs(problem, mapping, gpu) if configs)


def _generate_configs(
    problem: Problem, mapping: GemmMapping, gpu: GpuProperties
) -> Iterator[list[GemmConfig]]:
    """The configs of each tile, with their estimates. Tiles closest to 128 in each dimension are first."""
    gemm, is_wgrad = GemmProblem(problem, mapping), problem.direction == "backward_weight"
    descriptor = gemm.descriptor
    if descriptor.groups * descriptor.a.columns * descriptor.c.columns >= 2**28:
        return
    can_pack = not is_wgrad and not gemm.can_load_b_directly
    can_store_dw = is_wgrad and descriptor.is_b_vectorizable and descriptor.c.window_size == 1
    tiles = _list_tiles(problem, descriptor.c.columns, descriptor.a.columns, gpu)
    for tile in sorted(tiles, key=lambda tile: [abs(size - 128) for size in tile]):
        configs = [each for warps in (4, 8) for each in _list_occupancies(gemm, tile, warps, gpu)]
        configs += [config._replace(packs_filter=True) for config in configs if can_pack]
        configs += [config._replace(stores_dw=True) for config in configs if can_store_dw]
        factors = _list_split_k_factors(problem, gemm, tile, gpu)
        configs += [config._replace(split_k=factor) for config in configs for factor in factors]
        yield [config._replace(estimated_us=estimate_us(gemm, config, gpu)) for config in configs]


def _list_split_k_factors(problem: Problem, gemm: GemmProblem, tile: Tile, gpu: GpuProperties) -> set[int]:
    """The factors that give each SM up to one or two programs. Each divides the K loop's trip count."""
    if problem.direction == "backward_weight" or problem.dtype == "int8":
        return set()
    descriptor, (block_m, block_n, block_k) = gemm.descriptor, tile
    grid_size = descriptor.groups * ceil_div(gemm.m, block_m) * ceil_div(descriptor.c.columns, block_n)
    k_tiles = ceil_div(descriptor.a.columns, block_k)
    limits = (min(per_sm * gpu.sm_count // grid_size, k_tiles // 2, MAX_SPLIT_K) for per_sm in (1, 2))
    return {max((f for f in range(2, limit + 1) if k_tiles % f == 0), default=1) for limit in limits} - {1}


def _list_tiles(problem: Problem, n: int, k: int, gpu: GpuProperties) -> list[Tile]:
    row = 128 // problem.x.itemsize  # tile rows of 128 bytes suit shared memory best
    mma_k = 32 if problem.dtype == "int8" else 16  # the K of one tensor core instruction
    n_sizes = {next_power_of_two(n, 16, maximum) for maximum in (32, 64, 128, 256)}
    if problem.direction == "backward_weight":
        k_sizes = {next_power_of_two(k, 16, maximum) for maximum in (64, 128, 256)}
        tiles = {(row * (2 if bn * bk <= 64 * 32 else 1), bn, bk) for bn in n_sizes for bk in k_sizes}
    else:
        choices = [(maximum, maximum // 2, mma_k) for maximum in (row, max(row // 2, 32))]
        k_sizes = {min(sizes, key=lambda bk: ceil_div(k, bk) * (bk + 8)) for sizes in choices}  # min padding
        tiles = set(product((64, 128, 256), n_sizes, k_sizes))
        tiles |= {(64, bn, 2 * row) for bn in n_sizes if bn <= 64 and k >= 8 * row}  # for small M and large K
    if gpu.capability < 80:  # Triton then uses no tensor cores, and the code size grows with the tile
        tiles = {(min(bm, 64), min(bn, 32), min(bk, mma_k)) for bm, bn, bk in tiles}
    return sorted(tiles)


def _list_occupancies(gemm: GemmProblem, tile: Tile, num_warps: int, gpu: GpuProperties) -> list[GemmConfig]:
    """The trade-offs of `blocks_per_sm` and `num_stages` that fit an SM's registers and shared memory."""
    problem, (block_m, block_n, block_k), a, c = gemm.problem, tile, gemm.descriptor.a, gemm.descriptor.c
    if is_wgrad := problem.direction == "backward_weight":  # the accumulator is [K, N]; the loop is over M
        acc_rows, loop_block, iterations = block_k, block_m, MAX_STAGES
        pointers = block_m * (block_k / a.vector_width + block_n / c.vector_width)
    else:
        acc_rows, loop_block, iterations = block_m, block_k, ceil_div(a.columns, block_k)
        store_width = gemm.get_store_layout(block_n)[1].vector_width
        pointers = block_m * max(block_k / a.vector_width, block_n / store_width / 2)

    if acc_rows < 16 * num_warps and num_warps > 4:  # a warp takes 16 rows of the accumulator
        return []
    # float32 operands are rounded, or split in two, in registers.
    copies = {"ieee": 0, "tf32": 1, "tf32x3": 2}[get_input_precision(problem, gpu)]
    words = acc_rows * block_n * max(copies, 1) + acc_rows * loop_block * copies + 2 * pointers
    if (registers := 44 + words / (32 * num_warps)) > 255:
        return []

    b_count = 2 if copies == 2 and not is_wgrad else 1  # b_high and b_low
    stage_bytes = (acc_rows + block_n * b_count) * loop_block * problem.x.itemsize
    # The second operand returns to shared memory after it is rounded.
    extra_bytes = 2048 + 8 * block_n * loop_block * (copies + is_wgrad > 1)
    max_stages = {}
    for stages in range(min(2, iterations), min(MAX_STAGES, iterations) + 1):
        shared_limit = gpu.max_shared_memory // (stages * stage_bytes + extra_bytes)
        max_stages[int(min(REGISTERS_PER_SM // (32 * num_warps * registers), shared_limit, 8))] = stages
    return [
        GemmConfig(gemm.mapping, tile, num_warps, stages, per_sm, cache_in_l1=_has_l1_reuse(gemm, per_sm))
        for per_sm, stages in max_stages.items()
        if per_sm
    ]


def _has_l1_reuse(gemm: GemmProblem, blocks_per_sm: int) -> bool:
    """The L1 cache is small, so it helps only if a tile's overlapping windows start close together."""
    a, spec = gemm.descriptor.a, gemm.a
    overlaps = a.window[2] > a.stride[2] and a.vector_width * spec.itemsize == MAX_ALIGNMENT
    distance = a.stride[2] * spec.strides[4] * spec.itemsize
    if gemm.problem.direction == "backward_weight":
        return overlaps and distance <= (64 if blocks_per_sm > 1 else 128)
    # A channels-last tile holds one tap, so its overlap is with later iterations, and L1 only slows it.
    return overlaps and distance <= 32 and not a.channels_last
