"""Algorithm selection without timing: by explicit name, else from the autotune cache, else by heuristic."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from convlab import devices
from convlab.algorithm import Algorithm, BuildFunction, Plan, check_algorithm_support
from convlab.geometry import ConvError, Problem
from convlab.geometry.errors import format_bytes, make_unknown_name_error
from convlab.kernels.launch import get_kernel_unsupported_reason, get_triton_unavailable_reason
from convlab.tuning import deviceless, heuristics, saved
from convlab.tuning.registry import iterate_candidates, iterate_families
from convlab.tuning.report import Report, Row
from convlab.verification import verify_algorithm

logger = logging.getLogger("convlab")

HEURISTIC_REASON = "the heuristic default"
EXPLICIT_ONLY_REASON = (
    "it propagates NaN outside the receptive field, so it requires its full name or allow_transforms=True"
)


class Selection(NamedTuple):
    algorithm: Algorithm
    plan: Plan
    reason: str


def attempt(algorithm: Algorithm, problem: Problem, *, build: bool = True) -> Plan | str:
    """The plan of `algorithm` for `problem`, or the reason why it is unsupported under `problem.options`.

    With `build=False` the plan's kernels are not compiled.
    """
    if problem.options.deterministic and not algorithm.deterministic:
        return "its summation order is nondeterministic, and deterministic=True"
    try:
        with devices.of(problem).make_current():
            if reason := check_algorithm_support(algorithm, problem):
                return reason
            plan = algorithm.plan(problem)
        if plan.workspace > (limit := problem.options.workspace_limit):
            return f"its workspace is {format_bytes(plan.workspace)}; the limit is {format_bytes(limit)}"
        if build:
            compile_in_parallel(plan.builds)
            for request in plan.builds:
                request()  # a cache hit, unless compilation failed: then it raises the error
    except ConvError as error:
        return str(error).splitlines()[0]
    return plan


def compile_in_parallel(requests: Iterable[BuildFunction]) -> None:
    """Compile on all CPU cores. Compilation errors are left for `attempt` to report."""

    def try_compile(request: BuildFunction) -> None:
        with suppress(ConvError):
            request()

    if len(distinct := dict.fromkeys(requests)) > 1:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(try_compile, distinct))


def is_explicit_only(algorithm: Algorithm, problem: Problem) -> bool:
    """Whether `algorithm` is an FFT or Winograd transform that runs only if selected by its full name."""
    return algorithm.transforms and not problem.options.allow_transforms


def check_verification(
    algorithm: Algorithm, problem: Problem, plan: Plan, *, explicit: bool = False, cached_only: bool = False
) -> str | None:
    """The reason why verification rejects `plan`, or None. `explicit`: it was selected by its full name."""
    if problem.is_deviceless:
        return None
    with devices.of(problem).make_current():
        result = verify_algorithm(algorithm, problem, plan, cached_only=cached_only)
    if result.failure:
        return f"it failed verification on this machine: {result.failure}"
    if result.propagates_nan and not (explicit or problem.options.allow_transforms):
        return EXPLICIT_ONLY_REASON
    return None


def make_verified_plan(
    algorithm: Algorithm, problem: Problem, *, build: bool = True, explicit: bool = False
) -> Plan | str:
    """`attempt`, and then verification. With `build=False` no probe runs, and only cached results count."""
    if is_explicit_only(algorithm, problem) and not explicit:
        return EXPLICIT_ONLY_REASON
    if isinstance(plan := attempt(algorithm, problem, build=build), str):
        return plan
    return check_verification(algorithm, problem, plan, explicit=explicit, cached_only=not build) or plan


def select_algorithm(problem: Problem, algorithm: str | None = None, *, build: bool = True) -> Selection:
    """Select the algorithm for `problem`. `algorithm` is a variant's or a family's name, or None for any."""
    if not isinstance(algorithm, str | None):
        raise ConvError(f"algorithm must be a name that convlab.explain lists, or None, got {algorithm!r}.")
    if algorithm is not None and problem.batch:
        selection = _select_by_name(problem, algorithm, build)
    else:
        selection = (
            select_cached(problem, build=build)
            or select_cached(problem, build=build, top_k=True)
            or select_default(problem, build=build)
        )
    logger.debug("%s, %s, runs %s", selection.algorithm.name, selection.reason, problem)
    return selection


def select_cached(problem: Problem, *, build: bool = True, top_k: bool = False) -> Selection | None:
    """The cached result of `race`, or with `top_k` of a first call. `deterministic=True` ignores both."""
    if (
        problem.is_deviceless
        or problem.options.deterministic
        or (top_k and not needs_top_k_autotuning(problem))
    ):
        return None
    name = saved.winner(problem, top_k=top_k)
    for algorithm in find_algorithms(problem, name) if name else []:
        plan = make_verified_plan(algorithm, problem, build=build)
        if isinstance(plan, Plan):
            reason = "the fastest candidate that a first call timed" if top_k else "from the autotune cache"
            return Selection(algorithm, plan, reason)
        logger.debug("the autotune cache entry %s is ignored: %s", name, plan)
    return None


def needs_top_k_autotuning(problem: Problem) -> bool:
    """Whether a first call times the best-ranked candidates, as the cost model is not fitted to its GPU."""
    device = devices.of(problem)
    if not device.gpu or device.gpu.capability in heuristics.FITTED_CAPABILITIES:
        return False
    has_alternatives = problem.batch > 0 and problem.dtype != "float64"
    return has_alternatives and not (problem.options.deterministic or get_triton_unavailable_reason(device))


def select_default(problem: Problem, *, build: bool = True) -> Selection:
    """The first candidate in heuristic order that supports `problem` and passes verification."""
    reasons = {}
    with devices.of(problem).make_current():
        for algorithm in _iterate_in_default_order(problem):
            plan = make_verified_plan(algorithm, problem, build=build)
            if isinstance(plan, Plan):
                return Selection(algorithm, plan, HEURISTIC_REASON)
            reasons[algorithm.name] = plan
    raise ConvError(f"no algorithm can run {problem}\n{_format_reasons(reasons)}")


def _iterate_in_default_order(problem: Problem) -> Iterator[Algorithm]:
    """The registry's order, except that our kernels precede cuDNN's far slower non-tensor-core engines."""
    uses_tensor_cores = problem.x.itemsize == 2 or problem.allows_tf32
    should_defer = uses_tensor_cores and not get_kernel_unsupported_reason(problem, devices.of(problem))
    deferred = []
    for algorithm in iterate_candidates(problem):
        if should_defer and algorithm.lacks_tensor_cores:
            deferred.append(algorithm)
        else:
            yield algorithm
    yield from deferred


def explain(problem: Problem) -> Report:
    """List every algorithm for `problem` (from `Problem.of`), with its status, workspace and reason.

    Nothing is run or compiled by Triton, so code that has not been verified yet is listed as if it passed.
    For a deviceless GPU the report also has estimated times and the roofline bound.
    """
    check_is_problem(problem, must_run=False)
    selected, reason = None, ""
    with suppress(ConvError):
        selected, _, reason = select_algorithm(problem, build=False)
    if reason == HEURISTIC_REASON and needs_top_k_autotuning(problem):
        reason += ", until a first call has timed the best candidates"
    rows = []
    with devices.of(problem).make_current():
        candidates = list(iterate_candidates(problem))
        if selected and all(each.name != selected.name for each in candidates):
            candidates.append(selected)  # an autotune cache entry outside the top k
        for algorithm in candidates:
            if isinstance(plan := attempt(algorithm, problem, build=False), str):
                rows.append(Row(algorithm.name, "cannot run", plan))
                continue
            row = make_row(algorithm, problem, plan)
            if selected and algorithm.name == selected.name:
                row = row._replace(status="chosen", note="; ".join(filter(None, [reason, row.note])))
            if problem.is_deviceless:
                row = deviceless.add_estimate(row, algorithm, problem)
            rows.append(mark_excluded(row, algorithm, problem, plan, cached_only=True))
    order = ["chosen", "possible", "if pinned", "cannot run"]
    footer = deviceless.format_footer(problem, rows) if problem.is_deviceless else ""
    return Report(problem, tuple(sorted(rows, key=lambda row: order.index(row.status))), footer)


def make_row(algorithm: Algorithm, problem: Problem, plan: Plan) -> Row:
    """The report row of a supported algorithm. On a GPU its note says whether the epilogue is fused."""
    notes = [algorithm.notes]
    if problem.has_tail and problem.on_gpu:
        notes.append("fused epilogue" if algorithm.fuses_epilogue(problem) else "unfused epilogue")
    return Row(algorithm.name, "possible", "; ".join(filter(None, notes)), plan.workspace)


def mark_excluded(row: Row, algorithm: Algorithm, problem: Problem, plan: Plan, *, cached_only: bool) -> Row:
    """`row`, with another status and the reason if `algorithm` cannot be selected by default."""
    reason = check_verification(algorithm, problem, plan, cached_only=cached_only)
    if reason and reason != EXPLICIT_ONLY_REASON:
        return row._replace(status="cannot run", note=reason)
    if reason or is_explicit_only(algorithm, problem):
        return row._replace(status="if pinned", note=EXPLICIT_ONLY_REASON)
    return row


def check_is_problem(problem: object, *, must_run: bool = True) -> None:
    if not isinstance(problem, Problem):
        raise ConvError(f"expected a Problem, got {type(problem).__name__}.\nMake one with Problem.of(x, w).")
    if must_run and problem.is_deviceless:
        raise ConvError(
            f"nothing can run on the deviceless {problem.device}.\nUse explain, or device='cuda'."
        )


def find_algorithms(problem: Problem, name: str) -> list[Algorithm]:
    """The algorithm called `name`, or all the variants of the family called `name`.

    A stored name stays valid if a newer cost model no longer ranks its config in the top k.
    """
    with devices.of(problem).make_current():
        family_name = name.partition(":")[0]
        families = [each for each in iterate_families(problem) if each.name.partition(":")[0] == family_name]
        return [
            algorithm
            for family in families
            for algorithm in family.variants(problem)
            if name in (algorithm.name, family.name)
            or (algorithm.name == family.name and algorithm.why_not(problem))
        ] or [variant for family in families if (variant := family.find_variant(problem, name))]


def _select_by_name(problem: Problem, name: str, build: bool) -> Selection:
    reasons = {}
    for algorithm in find_algorithms(problem, name):
        # A family's name does not opt in to its FFT or Winograd variants.
        plan = make_verified_plan(algorithm, problem, build=build, explicit=algorithm.name == name)
        if isinstance(plan, Plan):
            return Selection(algorithm, plan, "selected explicitly")
        reasons[algorithm.name] = plan
    with devices.of(problem).make_current():
        names = [algorithm.name for algorithm in iterate_candidates(problem)]
    if not reasons:
        raise make_unknown_name_error("algorithm for this problem", name, names)
    rewritten = next((other for other in names if other.endswith(f"/{name}")), None)
    hint = f"With a rewrite it may: try {rewritten!r}." if rewritten else "See convlab.explain(problem)."
    raise ConvError(f"{name} cannot run {problem}\n{_format_reasons(reasons)}\n{hint}")


def _format_reasons(reasons: dict[str, str]) -> str:
    """One line for each distinct reason, with the name of the first algorithm that gave it."""
    first_names = {reason: name for name, reason in reversed(reasons.items())}
    return "\n".join(f"{name}: {reason}." for reason, name in reversed(first_names.items()))
