"""Running a call: operands → problem → algorithm → plan → launch.

Only a cache miss takes all those steps. A hit finds its plan under a key made of the raw arguments, and
builds no `Problem`. `operands` is a plain tuple in the order of `ConvOperands`.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from numbers import Real
from typing import Any

from convlab import settings
from convlab.algorithm import attach_parameters
from convlab.devices import Array
from convlab.geometry import DIRECTIONS, Arguments, ChannelParameters, ConvError, Options, Problem
from convlab.runtime.describe import describe_problem, get_operand_device
from convlab.runtime.executor import Executor
from convlab.runtime.operands import BIAS, CHANNEL_PARAMETERS, DY, OUT, RESIDUAL, W_SCALE, W, X
from convlab.runtime.plan_cache import LOOKUP_ERRORS, PlanCache, flag_getters, register_array_types
from convlab.tuning import saved

MAX_CACHE_KEYS = 1024


def run_pass(
    direction: str,
    arguments: Arguments,
    x: Array,
    w: Array,
    dy: Array = None,
    bias: Array = None,
    residual: Array = None,
    out: Array = None,
    scale: float = 1.0,
    algorithm: str | None = None,
    parameters: ChannelParameters | None = None,
) -> Array:
    """Run one pass of a convolution, without autograd. `scale` multiplies the residual.

    A backward pass does not read the array whose gradient it computes, so that operand may be a `Spec`.
    """
    operands: tuple[Array, ...] = x, w, dy, bias, residual, out
    if parameters is not None:
        operands += (None, *parameters)
    return get_cache_entry(direction, arguments, algorithm, operands, None).run(operands, scale)


def get_cache_entry(
    direction: str,
    arguments: Arguments,
    algorithm: str | None,
    operands: Sequence[Array],
    out_dtype: str | None = None,
) -> "PlanCacheEntry":
    """The cached plan of a call, or a new one. For `out_dtype`, see `make_problem`."""
    try:
        if entry := _get_plan_cache(direction, arguments, algorithm, operands, out_dtype).get(operands):
            return entry  # hit
    except LOOKUP_ERRORS:
        pass  # `describe_problem` reports what is invalid
    arguments = arguments.to_hashable()
    with suppress(*LOOKUP_ERRORS):
        if entry := _get_plan_cache(direction, arguments, algorithm, operands, out_dtype).get(operands):
            return entry  # hit, with a list among the arguments
    # Miss. Compute the key again after planning, since autotuning changes `saved.generation`.
    entry = PlanCacheEntry(direction, arguments, algorithm, operands, out_dtype)
    register_array_types(operands, entry.device)
    cache = _get_plan_cache(direction, arguments, algorithm, operands, out_dtype)
    return cache.put(operands, entry.device, entry)


def _get_plan_cache(
    direction: str,
    arguments: Arguments,
    algorithm: str | None,
    operands: Sequence[Array],
    out_dtype: str | None,
) -> PlanCache["PlanCacheEntry"]:
    """The key and the operands' signatures must determine the problem and the algorithm completely."""
    x, w, dy = operands[X], operands[W], operands[DY]
    return _get_cache_for_key(
        direction,
        arguments,
        algorithm,
        out_dtype,
        settings.get_overrides(),
        saved.generation,
        flag_getters[type(w if dy is None else dy)](),
        # The sizes only separate a model's layers, so that each gets its own guards.
        getattr(x, "nbytes", None),
        getattr(w, "nbytes", None),
        # Which of the optional operands are present. For dy, that follows from `direction`.
        operands[BIAS] is None,
        operands[RESIDUAL] is None,
        operands[OUT] is None,
        len(operands) > W_SCALE and tuple([operand is None for operand in operands[W_SCALE:]]),
    )


@lru_cache(maxsize=MAX_CACHE_KEYS)
def _get_cache_for_key(*key: Hashable) -> PlanCache["PlanCacheEntry"]:
    return PlanCache()


def clear_plan_cache() -> None:
    """Make every later call select its algorithm again."""
    _get_cache_for_key.cache_clear()


class PlanCacheEntry:
    """One call's problem, and the function that runs it. `options` defaults to the current ones."""

    def __init__(
        self,
        direction: str,
        arguments: Arguments,
        algorithm: str | None,
        operands: Sequence[Array],
        out_dtype: str | None = None,
        options: Options | None = None,
    ) -> None:
        self.direction, self.arguments, self.device = direction, arguments, get_operand_device(operands)
        self.problem: Problem = describe_problem(
            self.device, direction, arguments, operands, options, out_dtype
        )
        self.function = Executor(self.problem, algorithm).specialize_for(operands)
        a, b = ({"x": X, "w": W, "y": DY}[name] for name in DIRECTIONS[direction][:2])
        #: The indices in `operands` of the function's first two arguments.
        self.input_indices = (b, a) if self.problem.swaps_operands else (a, b)
        self._has_parameters = any(self.problem.channel_parameters)
        self._backward_cache: PlanCache[BackwardPlans] = PlanCache()

    def run(self, operands: Sequence[Array], scale: Any) -> Array:
        if type(scale) is not float:
            scale = validate_residual_scale(scale)
        if self._has_parameters:
            scale = attach_parameters(scale, operands[CHANNEL_PARAMETERS])
        a, b = self.input_indices
        out, bias, residual = operands[OUT], operands[BIAS], operands[RESIDUAL]
        return self.function(operands[a], operands[b], out, bias, residual, scale)

    def get_backward_plans(self, operands: Sequence[Array]) -> "BackwardPlans":
        """`operands` are the saved (x, w, dy) of this call, and the gradient of its result."""
        cache = self._backward_cache
        return cache.get(operands) or cache.put(operands, self.device, BackwardPlans(self.problem.options))


class BackwardPlans:
    """The passes that differentiate a call. They use that call's options, not the current ones."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._entries: dict[str, PlanCacheEntry] = {}

    def run(self, direction: str, arguments: Arguments, *operands: Array) -> Array:
        """Run one pass on (x, w, dy)."""
        if not (entry := self._entries.get(direction)):
            entry = PlanCacheEntry(direction, arguments, None, operands, options=self._options)
            self._entries[direction] = entry
        a, b = entry.input_indices
        return entry.function(operands[a], operands[b], None, None, None, 1.0)


def validate_residual_scale(scale: Any) -> float:
    if not isinstance(scale, Real):
        raise ConvError(f"residual_scale must be a number, got {type(scale).__name__}.")
    return float(scale)
