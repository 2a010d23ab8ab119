"""`Executor`: allocates the result, handles an `out` that aliases an input, and runs the plan."""

import logging
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from convlab import devices
from convlab.algorithm import RunFunction, Scale, map_scale_arrays, to_scales
from convlab.devices import Array
from convlab.devices.base import NULL_CONTEXT
from convlab.geometry import DIRECTIONS, ConvError, Problem, Spec
from convlab.geometry.errors import format_bytes
from convlab.quantised import unwrap_packed
from convlab.rewrites.elementwise import ElementwiseOp, RunElementwise, plan_elementwise
from convlab.runtime.aliasing import are_disjoint_channel_slices, get_overlap_range
from convlab.tuning import select_algorithm, select_with_autotuning

logger = logging.getLogger("convlab")


class Executor:
    """Runs one problem on arrays that match its specs. `algorithm` is a name, or None to select one."""

    def __init__(self, problem: Problem, algorithm: str | None) -> None:
        self.problem, self.requested_algorithm, self.device = problem, algorithm, devices.of(problem)
        self.selection = select_with_autotuning(problem, algorithm)
        self.result, self._allocate = problem.result, self.device.make_allocator(problem.result.storage)
        inputs = problem.a, problem.b, problem.bias, problem.residual, *problem.channel_parameters
        self._overlap_ranges = [
            (index, spec, get_overlap_range(spec, self.result)) for index, spec in enumerate(inputs) if spec
        ]

    def run(self, a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: Scale) -> Array:
        """As `Plan.run`, but `out` may be None or alias an input, and any device may be current."""
        device, plan = self.device, self.selection.plan
        if (device_context := device.make_current()) is not NULL_CONTEXT:
            with device_context:
                return self.run(a, b, out, bias, residual, scale)
        if out is not None:
            device.prepare_output(out)
            if self._overlaps_input(out, (a, b, bias, residual, *getattr(scale, "channel_parameters", ()))):
                executor, copy = self._aliased_output_plan
                copy(executor.run(a, b, None, bias, residual, scale), out, None, None, 1.0)
                return out
        elif not plan.allocates:
            out = self._allocate()
        try:
            return plan.run(a, b, out, bias, residual, scale)
        except device.out_of_memory_errors:
            if not self._select_smaller_workspace():
                raise
        return self.run(a, b, out, bias, residual, scale)

    def _overlaps_input(self, out: Array, inputs: tuple[Array, ...]) -> bool:
        get_address = self.device.get_address
        out_address = get_address(out)
        for index, spec, distances in self._overlap_ranges:  # any() with a generator takes twice as long
            distance = get_address(inputs[index]) - out_address
            if distance in distances and not are_disjoint_channel_slices(spec, self.result, distance):
                return True
        return False

    @cached_property
    def _aliased_output_plan(self) -> tuple["Executor", RunElementwise]:
        """An executor that writes to a temporary array, and the copy from there to `out`."""
        result = self.result
        temporary = Spec.packed(result.shape, result.dtype, channels_last=result.channels_last)
        problem = replace(self.problem, **{DIRECTIONS[self.problem.direction][2]: temporary})  # type: ignore[arg-type]
        executor = Executor(problem, self.requested_algorithm)
        return executor, plan_elementwise(self.device, ElementwiseOp(temporary, result))[0]

    def _select_smaller_workspace(self) -> bool:
        """Switch to a plan with at most half the workspace. Returns whether that was possible and allowed."""
        name, workspace = self.selection.algorithm.name, self.selection.plan.workspace
        if not workspace or self.requested_algorithm or self.problem.options.deterministic:
            return False
        try:
            self.selection = select_algorithm(self.problem.with_options(workspace_limit=workspace // 2))
        except ConvError:
            return False
        message = "%s ran out of memory with a workspace of %s, so %s runs %s"
        logger.warning(message, name, format_bytes(workspace), self.selection.algorithm.name, self.problem)
        return True

    def specialize_for(self, operands: Sequence[Array]) -> RunFunction:
        """`run`, wrapped only if one of `operands` is unbatched or is changed by `import_array`."""
        given = [unwrap_packed(array) for array in operands if not (array is None or isinstance(array, Spec))]
        imported = list(map(self.device.import_array, given))
        parameter_count = len(self.problem.channel_parameters.to_keywords())  # they are last, and may be 2-D
        is_unbatched = any(map(self._is_unbatched, imported[: len(imported) - parameter_count]))
        if not is_unbatched and all(map(operator.is_, imported, given)):
            return self.run
        return partial(self._run_adapted, is_unbatched and self.problem.direction != "backward_weight")

    def _run_adapted(
        self, drops_batch: bool, a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: Scale
    ) -> Array:
        device, given = self.device, (a, b, out, bias, residual)
        if out is not None:
            imported = device.import_array(out)
            if imported is not out and device.library != "pycuda":  # a copy: `out` would not be written
                raise ConvError("out is byte-swapped, misaligned or lazily negated.\nPass a plain array.")
            device.prepare_output(imported)
        imported_scale = map_scale_arrays(device.import_array, scale)
        result = self.run(*map(self._adapt_array, given), imported_scale)  # type: ignore[call-arg]
        for array in (*given, *to_scales(scale).channel_parameters):
            if array is not None:
                device.synchronize_external_stream(array)
        if out is not None:
            return out
        return device.view(result, self.result.without_batch_dim()) if drops_batch else result

    def _adapt_array(self, array: Array) -> Array:
        if array is None:
            return None
        array = self.device.import_array(array)
        if self._is_unbatched(array):
            return self.device.view(array, self.device.get_spec(array).with_batch_dim(len(self.result.shape)))
        return array

    def _is_unbatched(self, array: Array) -> bool:
        return len(array.shape) == len(self.result.shape) - 1
