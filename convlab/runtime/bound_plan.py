"""`BoundPlan`, the result of `convlab.plan`: the lowest-overhead call that still validates its arrays."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from convlab import devices
from convlab.algorithm import RunFunction, attach_parameters
from convlab.devices import Array
from convlab.geometry import ConvError, Problem, Spec
from convlab.geometry.epilogue import CHANNEL_PARAMETER_NAMES
from convlab.runtime.describe import get_operand_device, get_operand_spec
from convlab.runtime.dispatch import validate_residual_scale
from convlab.runtime.executor import Executor
from convlab.runtime.operands import ConvOperands
from convlab.runtime.plan_cache import PlanCache
from convlab.tuning.selection import check_is_problem


class BoundPlan:
    """A problem bound to one algorithm. Calls are not recorded by autograd."""

    def __init__(self, problem: Problem, algorithm: str | None = None) -> None:
        check_is_problem(problem)
        if problem.dtype == "int8":
            raise ConvError("plan does not support int8.\nCall convlab.int8.conv(..., algorithm=name).")
        executor = Executor(problem, algorithm)
        self.problem = problem
        self.algorithm: str = executor.selection.algorithm.name
        self.workspace: int = executor.selection.plan.workspace
        self._executors = {devices.of(problem): executor}
        self._caches: dict[Hashable, PlanCache[RunFunction]] = defaultdict(PlanCache)
        self._swaps_operands = problem.swaps_operands

    def __call__(
        self,
        a: Array,
        b: Array,
        out: Array = None,
        *,
        bias: Array = None,
        residual: Array = None,
        residual_scale: float = 1.0,
        channel_scale: Array = None,
        channel_shift: Array = None,
        slope: Array = None,
    ) -> Array:
        """(a, b) is (x, w) for forward, (dy, w) for backward_input and (x, dy) for backward_weight.

        The other arguments are as in `conv`. Every array must match its spec in the problem.
        """
        if self._swaps_operands:
            a, b = b, a
        key: tuple[bool, ...] = bias is None, residual is None, out is None
        operands: tuple[Array, ...] = a, b, None, bias, residual, out
        scale = residual_scale if type(residual_scale) is float else validate_residual_scale(residual_scale)
        if not (channel_scale is channel_shift is slope is None):
            key += (channel_scale is None, channel_shift is None, slope is None)
            operands += (None, channel_scale, channel_shift, slope)
            scale = attach_parameters(scale, (channel_scale, channel_shift, slope))
        cache = self._caches[key]
        function = cache.get(operands) or self._validate_and_cache(cache, operands)
        return function(a, b, out, bias, residual, scale)

    def _validate_and_cache(self, cache: PlanCache[RunFunction], operands: tuple[Array, ...]) -> RunFunction:
        problem, device = self.problem, get_operand_device(operands)
        a, b, _, bias, residual, out, _, *parameters = ConvOperands(*operands)
        if device.name != problem.device:
            raise ConvError(f"the plan is for {problem.device}, but was given {device}.")
        for name, array in {"a": a, "b": b, "bias": bias, "residual": residual}.items():
            _check_spec(name, get_operand_spec(device, array), getattr(problem, name))
        for name, array, spec in zip(CHANNEL_PARAMETER_NAMES, parameters, problem.channel_parameters):
            _check_spec(name, get_operand_spec(device, array), spec, may_be_unbatched=False)
        if out is not None:
            _check_spec("out", get_operand_spec(device, out), problem.result)
        elif not problem.result.is_dense:
            raise ConvError(f"the plan requires an `out` that is {problem.result}, got None.")

        if device not in self._executors:  # the same device, but another library's arrays
            self._executors[device] = Executor(replace(problem, library=device.library), self.algorithm)
        return cache.put(operands, device, self._executors[device].specialize_for(operands))

    def __repr__(self) -> str:
        return f"<plan: {self.algorithm} for {self.problem}>"


def _check_spec(
    name: str, actual: Spec | None, expected: Spec | None, *, may_be_unbatched: bool = True
) -> None:
    if not (actual and expected):
        if actual or expected:
            raise ConvError(f"the plan was made {'with' if expected else 'without'} a {name}, got {actual}.")
        return
    if actual.dtype != expected.dtype:
        raise ConvError(f"{name} is {actual.dtype}, but the plan is for {expected.dtype}.")
    actual = actual.with_batch_dim(len(expected.shape)) if may_be_unbatched else actual
    dimensions = zip(actual.shape, actual.strides, expected.strides)
    strides_match = not actual.size or all(size == 1 or stride == other for size, stride, other in dimensions)
    if actual.shape != expected.shape or not strides_match or actual.alignment < expected.alignment:
        raise ConvError(
            f"{name} is {actual}, but the plan is for {expected}.\n"
            "Pass these arrays to Problem.of, and make a plan for that problem."
        )
