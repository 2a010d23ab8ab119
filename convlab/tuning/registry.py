"""The candidate algorithms for a problem, in heuristic order. Register a new algorithm here.

A family is a set of variants of one algorithm: a Triton kernel's configs, or the engines of a cuDNN API.
"""

from collections.abc import Iterator
from itertools import chain
from math import inf, prod

from convlab.algorithm import Algorithm, check_algorithm_support
from convlab.geometry import Problem
from convlab.kernels.depthwise.direct import DirectDepthwise
from convlab.kernels.depthwise.sliding import SlidingDepthwise
from convlab.kernels.implicit_gemm.algorithm import ImplicitGemm
from convlab.rewrites import LayoutTransform, Requantize, Rewrite, Split, Unfused
from convlab.tuning.empty import Empty
from convlab.tuning.heuristics import needs_layout_transform, should_prefer_cudnn

#: On a GPU, the FFT is a candidate only for a filter with at least this many taps.
MIN_FFT_TAPS = 64


def iterate_families(problem: Problem) -> Iterator[Algorithm]:
    """Each family, wrapped in the rewrites that apply. The default is the first that supports the problem.

    The iteration is lazy, because a first call seldom needs more than that one.
    """
    if problem.batch == 0:
        yield Empty()
        return
    is_int8 = problem.dtype == "int8"
    order = (
        _order_int8_families if is_int8 else _order_gpu_families if problem.on_gpu else _order_cpu_families
    )
    for unsplit in order(problem):
        families = [
            family
            for family in (unsplit, Split(unsplit))
            if not isinstance(family, Rewrite) or family.is_applicable(problem)
        ]
        # The best config on chunks is faster than a config that only saves workspace.
        yield from families[::-1] if families[1:] and _exceeds_workspace(unsplit, problem) else families


def _exceeds_workspace(family: Algorithm, problem: Problem) -> bool:
    """Whether `family` is one of our kernels, and its best config needs more than `workspace_limit`."""
    if not family.compiles or check_algorithm_support(best := family.variants(problem)[0], problem):
        return False
    return best.plan(problem).workspace > problem.options.workspace_limit


def iterate_candidates(problem: Problem) -> Iterator[Algorithm]:
    """Every variant of every family, whether it supports the problem or not."""
    for family in iterate_families(problem):
        yield from family.variants(problem)


def _order_int8_families(problem: Problem) -> list[Algorithm]:
    if not problem.on_gpu:
        from convlab.cpu.int8 import ExactInt8

        return [LayoutTransform("channels_first", ExactInt8()) if problem.is_vectorized else ExactInt8()]
    from convlab.cudnn.algorithms import GraphFamily

    kernel = LayoutTransform("channels_last", ImplicitGemm()) if problem.is_vectorized else ImplicitGemm()
    families: list[Algorithm] = [kernel]
    for family in (GraphFamily(), Requantize(GraphFamily())):
        families += [LayoutTransform("channels_last", family), family]  # other layouts are slow on an H100
    return families


def _order_cpu_families(problem: Problem) -> list[Algorithm]:
    from convlab import cpu

    return cpu.rank_algorithms(problem)


def list_kernel_families(problem: Problem) -> list[Algorithm]:
    """The families of our Triton kernels for a floating-point problem, unsorted."""
    direct, banded = DirectDepthwise(), ImplicitGemm(banded=True)
    families: list[Algorithm] = [direct, SlidingDepthwise(), ImplicitGemm(), banded]
    if problem.is_depthwise:
        families += [LayoutTransform("channels_first", family) for family in (direct, banded)]
    return families


def _order_gpu_families(problem: Problem) -> Iterator[Algorithm]:
    kernels = list_kernel_families(problem)
    estimates = {family: family.variants(problem)[0].estimate(problem) or inf for family in kernels}
    kernels.sort(key=estimates.__getitem__)
    kernel_us = estimates[kernels[0]]
    prefers_cudnn = should_prefer_cudnn(problem, kernel_us)
    transposes = prefers_cudnn and kernel_us < inf and needs_layout_transform(problem)
    cudnn = _iterate_cudnn_families(problem, transposes_first=transposes)
    direct = chain(cudnn, kernels) if prefers_cudnn else chain(kernels, cudnn)
    if prod(problem.kernel) < MIN_FFT_TAPS:
        return direct
    from convlab.fft.algorithm import GpuFft

    fft = Unfused(GpuFft()) if problem.has_tail else GpuFft()
    fft_us = fft.estimate(problem) or inf
    prefers_fft = fft_us < kernel_us and not should_prefer_cudnn(problem, fft_us)
    return chain([fft], direct) if prefers_fft else chain(direct, [fft])


def _iterate_cudnn_families(problem: Problem, *, transposes_first: bool) -> Iterator[Algorithm]:
    """`transposes_first`: cuDNN would transpose the arrays itself, which our copy kernel does faster."""
    from convlab.cudnn.algorithms import GraphFamily, LegacyFamily

    apis = [GraphFamily(), LegacyFamily()]
    families = [*apis, *map(Unfused, apis)]
    transposed = [LayoutTransform("channels_last", family) for family in families]
    graph_only = transposed[::2] if transposes_first else []
    yield from dict.fromkeys([*graph_only, *families, *transposed])
    if problem.layout != "channels_last":
        yield from (LayoutTransform("channels_first", family) for family in families)
