"""Autotuning: each candidate is checked against float64, and then timed, on the same seeded data."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, zip_longest
from math import inf
from numbers import Real

from convlab import devices
from convlab.algorithm import Algorithm, BuildFunction, Plan
from convlab.devices import Array
from convlab.geometry import ConvError, Problem
from convlab.tuning import saved, selection
from convlab.tuning.context import AutotuneContext
from convlab.tuning.registry import iterate_families
from convlab.tuning.report import Report, Row
from convlab.tuning.selection import Selection, attempt, select_cached
from convlab.verification.reference import random_operands

logger = logging.getLogger("convlab")

UserFunctions = Mapping[str, Callable[..., Array]]
Candidate = tuple[Algorithm, Algorithm]  #: (family, variant)

#: A kernel is not compiled if its estimated time exceeds this multiple of the best estimate.
PRUNE_RATIO = 1.6
#: With thorough=False, a candidate that is slower than this multiple of the best time is timed only twice.
EARLY_STOP_RATIO = 1.5
#: With thorough=False, the rest of a cuDNN family is skipped once its best is this many times slower.
SKIP_FAMILY_RATIO = 4.0
#: Multiplies the time of a `slow_to_launch` candidate, because CUDA events do not measure launch overhead.
LAUNCH_OVERHEAD_FACTOR = 1.05

#: Triton kernels in top-k autotuning. Each costs a compilation; they compile in parallel.
TOP_K_KERNELS = 2
#: More than one, because cuDNN's ranking is unreliable once its first choices are rejected.
TOP_K_ENGINES = 3
TOP_K_BUDGET_SECONDS = 0.5
#: The maximum time for which one candidate is measured.
MAX_SECONDS_ON_GPU, MAX_SECONDS_ON_CPU = 0.01, 0.2


def race(
    problem: Problem,
    extra: UserFunctions | None = None,
    *,
    budget: float = 2.0,
    save: bool = True,
    thorough: bool = True,
) -> Report:
    """Autotune: check and time every algorithm that supports `problem`, and report them, fastest first.

    Args:
        problem: The result of `Problem.of`.
        extra: Your own functions by name, which are reported but never cached. Each is called like a plan,
            as `f(a, b)`, with the epilogue's arrays and `int8.conv`'s scales as keywords, if it has them.
        budget: The time limit in seconds, excluding compilation. The best-ranked candidates run first.
        save: Whether to store the fastest algorithm in the autotune cache, for later calls.
        thorough: If False, spend little time on candidates that are much slower than the best.
    """
    selection.check_is_problem(problem)
    extra = extra or {}
    if not isinstance(extra, Mapping) or not all(map(callable, extra.values())):
        raise ConvError(f"extra must map names to functions, as in {{'mine': f}}, got {extra!r}.")
    if not isinstance(budget, Real) or not budget >= 0:
        raise ConvError(f"budget must be a number of seconds, 0 or more, got {budget!r}.")
    report = _run_on_random_data(problem, lambda ctx: autotune_candidates(ctx, budget, thorough, extra))
    if save and problem.batch:
        _cache_fastest(report)
    return report


def autotune_candidates(
    context: AutotuneContext, budget: float, thorough: bool, extra: UserFunctions | None = None
) -> Report:
    """`race` on the operands of `context`, without caching the result. The device must be current."""
    problem, extra = context.problem, extra or {}
    prepare(problem)
    # Round-robin: the best-ranked variant of each family, then the second of each, and so on.
    families = [[(family, each) for each in family.variants(problem)] for family in iterate_families(problem)]
    candidates = [candidate for same_rank in zip_longest(*families) for candidate in same_rank if candidate]
    variants = [variant for _, variant in candidates]
    max_seconds = MAX_SECONDS_ON_GPU if problem.on_gpu else MAX_SECONDS_ON_CPU
    seconds = min(budget / 2 / max(len(candidates) + len(extra), 1), max_seconds)
    pruned = _find_pruned(problem, variants)
    rows = list(_measure_candidates(context, candidates, pruned, budget, seconds, thorough=thorough))
    for name, function in extra.items():  # last, because they might overwrite the operands
        rows.append(context.measure(Row(str(name), "yours"), context.bind_function(function), None, seconds))
    return Report(problem, rank_rows(rows, {each.name for each in variants if each.slow_to_launch}))


def autotune_top_k(problem: Problem) -> Report:
    """Time our kernels with the best estimates, and then cuDNN's first usable engines. Nothing is cached."""
    return _run_on_random_data(problem, _measure_top_k)


def _measure_top_k(context: AutotuneContext) -> Report:
    problem = context.problem
    ranked = sorted(_list_kernels(problem), key=lambda kernel: kernel.estimate(problem) or inf)
    plans = ((kernel, attempt(kernel, problem, build=False)) for kernel in ranked)
    kernels = dict(islice(((each, plan) for each, plan in plans if isinstance(plan, Plan)), TOP_K_KERNELS))
    selection.compile_in_parallel(request for plan in kernels.values() for request in plan.builds)
    families = (family for family in iterate_families(problem) if not family.compiles)
    engines = ((f, engine) for f in families for engine in f.variants(problem) if not engine.slow_to_launch)
    candidates, pruned = chain(zip(kernels, kernels), engines), _find_pruned(problem, kernels)
    rows = []
    for row in _measure_candidates(context, candidates, pruned, TOP_K_BUDGET_SECONDS, MAX_SECONDS_ON_GPU):
        rows.append(row)
        if sum(each.status == "possible" for each in rows[len(kernels) :]) == TOP_K_ENGINES:
            break
    return Report(problem, rank_rows(rows, set()))


def select_with_autotuning(problem: Problem, algorithm: str | None = None) -> Selection:
    """`select_algorithm`, after autotuning if the options or the GPU require it and the cache misses."""
    device = devices.of(problem)
    top_k = not _is_benchmark_mode(problem)
    needs_autotuning = algorithm is None and (not top_k or selection.needs_top_k_autotuning(problem))
    if needs_autotuning and not device.is_capturing():
        if cached := select_cached(problem) or (top_k and select_cached(problem, top_k=True)):
            logger.debug("%s, %s, runs %s", cached.algorithm.name, cached.reason, problem)
            return cached
        try:
            if top_k:
                _cache_fastest(autotune_top_k(problem), top_k=True)
            else:
                race(problem, thorough=False)
        except device.out_of_memory_errors:
            logger.warning("autotuning ran out of memory, so the heuristic default runs %s", problem)
    return selection.select_algorithm(problem, algorithm)


def _is_benchmark_mode(problem: Problem) -> bool:
    return problem.options.benchmark and not problem.options.deterministic and problem.batch > 0


def list_first_call_requests(problem: Problem, algorithm: str | None = None) -> list[BuildFunction]:
    """The compilations that `select_with_autotuning` needs, except for top-k autotuning. None is started."""
    if algorithm is None and _is_benchmark_mode(problem) and not saved.winner(problem):
        return list_compile_requests(problem)
    return list(selection.select_algorithm(problem, algorithm, build=False).plan.builds)


def prepare(problem: Problem) -> None:
    """Compile, on all CPU cores, the kernels that `race(problem)` would run."""
    selection.compile_in_parallel(list_compile_requests(problem))


def list_compile_requests(problem: Problem) -> list[BuildFunction]:
    """The compilations that `race(problem)` needs. None is started."""
    with devices.of(problem).make_current():
        pruned = _find_pruned(problem, kernels := _list_kernels(problem))
        algorithms = [kernel for kernel in kernels if kernel.name not in pruned]
        # A rewrite needs the same copy kernels for all the engines that it wraps, so one engine is enough.
        algorithms += [each.variants(problem)[0] for each in iterate_families(problem) if not each.compiles]
        plans = [attempt(algorithm, problem, build=False) for algorithm in algorithms]
    return [request for plan in plans if isinstance(plan, Plan) for request in plan.builds]


def _list_kernels(problem: Problem) -> list[Algorithm]:
    """The variants of our Triton kernels. Unlike `iterate_candidates`, it queries no cuDNN engines."""
    families = [family for family in iterate_families(problem) if family.compiles]
    return [variant for family in families for variant in family.variants(problem)]


def _run_on_random_data(problem: Problem, autotune: Callable[[AutotuneContext], Report]) -> Report:
    device = devices.of(problem)
    try:
        with device.make_current():
            return autotune(AutotuneContext(problem, random_operands(problem)))
    finally:
        device.empty_cache()


def _cache_fastest(report: Report, *, top_k: bool = False) -> None:
    for row in report.rows:
        if row.status == "winner":
            saved.save_entry(report.problem, row.algorithm, row.time_us or 0, top_k=top_k)


def _measure_candidates(
    context: AutotuneContext,
    candidates: Iterable[Candidate],
    pruned: dict[str, str],
    budget: float,
    seconds: float,
    thorough: bool = False,
) -> Iterator[Row]:
    """Yield one row for each candidate, timed for about `seconds`. No plan is made for a skipped one."""
    problem, elapsed = context.problem, 0.0
    best_by_family: dict[str, float] = {}
    best_by_toolchain: dict[str | None, float] = {}  # cuDNN and Triton each get a result within any budget
    for family, algorithm in candidates:
        toolchain, best_us = algorithm.get_toolchain(), min(best_by_toolchain.values(), default=inf)
        skip_reason = pruned.get(algorithm.name)
        if elapsed > budget and toolchain in best_by_toolchain:
            skip_reason = skip_reason or "the time budget was exhausted"
        if not thorough and selection.is_explicit_only(algorithm, problem):
            skip_reason = selection.EXPLICIT_ONLY_REASON
        is_slow_family = best_by_family.get(family.name, 0) > SKIP_FAMILY_RATIO * best_us
        if is_slow_family and not (thorough or family.compiles):
            skip_reason = "the best-ranked variants of its family were much slower than the fastest candidate"
        if skip_reason:
            yield Row(algorithm.name, "not timed", skip_reason)
            continue
        start = time.perf_counter()
        if isinstance(plan := attempt(algorithm, problem), str):
            yield Row(algorithm.name, "cannot run", plan)
            continue
        row = selection.make_row(algorithm, problem, plan)
        row = selection.mark_excluded(row, algorithm, problem, plan, cached_only=True)
        if row.status == "possible" or (row.status == "if pinned" and thorough):
            early_stop_us = inf if thorough else EARLY_STOP_RATIO * best_us
            row = context.measure(row, context.bind_plan(plan), algorithm, seconds, early_stop_us)
        elapsed += time.perf_counter() - start
        score = _compute_score(row, algorithm.slow_to_launch)
        # Only a new best can be selected, so no other candidate needs a verification probe.
        if row.status == "possible" and score < best_by_toolchain.get(toolchain, inf):
            row = selection.mark_excluded(row, algorithm, problem, plan, cached_only=False)
        if row.status == "possible":
            best_by_family[family.name] = min(best_by_family.get(family.name, inf), score)
            best_by_toolchain[toolchain] = min(best_by_toolchain.get(toolchain, inf), score)
        yield row


def rank_rows(rows: list[Row], slow_to_launch: set[str]) -> tuple[Row, ...]:
    """Sort by time, and mark the best selectable row "winner". `slow_to_launch` holds algorithm names."""
    rows = sorted(rows, key=lambda row: (row.time_us or inf, row.status == "cannot run"))
    selectable = (row for row in rows if row.status == "possible")
    best = min(selectable, key=lambda row: _compute_score(row, row.algorithm in slow_to_launch), default=None)
    return tuple(row._replace(status="winner") if row is best else row for row in rows)


def _compute_score(row: Row, is_slow_to_launch: bool) -> float:
    return (row.time_us or inf) * (LAUNCH_OVERHEAD_FACTOR if is_slow_to_launch else 1)


def _find_pruned(problem: Problem, algorithms: Iterable[Algorithm]) -> dict[str, str]:
    """The names of the kernels that the cost model prunes before compilation, each with the reason."""
    estimates = {each.name: time_us for each in algorithms if (time_us := each.estimate(problem))}
    best_us = min(estimates.values(), default=0)
    ratios = {name: us / best_us for name, us in estimates.items() if us > PRUNE_RATIO * best_us}
    return {name: f"estimated at {ratio:.1f} times our best kernel's time" for name, ratio in ratios.items()}
