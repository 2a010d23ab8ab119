"""A problem at its full size on seeded data, on which calls are checked against float64 and timed."""

import logging
from collections.abc import Callable
from functools import partial
from math import inf

from convlab import devices
from convlab.algorithm import Algorithm, Plan, to_scales
from convlab.devices import Array
from convlab.geometry import ConvError, Problem, Spec
from convlab.quantised import Packed, unwrap_packed
from convlab.tuning.report import Row
from convlab.tuning.selection import attempt, check_is_problem, find_algorithms, select_algorithm
from convlab.verification import probe_algorithm, reference
from convlab.verification.reference import AccuracyResult, Operands, Sample

logger = logging.getLogger("convlab")

BoundCall = Callable[[], Array]


class AutotuneContext:
    """The operands, output array and float64 reference that all candidates share."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self.problem, self.device, self.operands = problem, devices.of(problem), operands
        self.sample = Sample(problem, operands)
        self.out = self.device.random(problem.result.storage, seed=99)

    def bind_plan(self, plan: Plan) -> BoundCall:
        a, b, *epilogue = self.operands
        out = None if plan.allocates and self.problem.result.is_dense else self.out
        return partial(plan.run, a, b, out, *epilogue)

    def bind_function(self, function: Callable[..., Array]) -> BoundCall:
        """Bind the operands to a user's function, in the calling convention of `race`'s `extra`."""
        problem, (*arrays, scale) = self.problem, self.operands
        scales = to_scales(scale)
        specs = (problem.a, problem.b, problem.bias, problem.residual)
        a, b, bias, residual = map(Packed.wrap, arrays, specs)
        kwargs = {key: array for key, array in [("bias", bias), ("residual", residual)] if array is not None}
        kwargs |= scales.channel_parameters.to_keywords()
        if problem.dtype == "int8":
            kwargs |= {f"{name}_scale": getattr(scales, name) for name in ("x", "w", "y", "residual")}
        return partial(function, *((b, a) if problem.swaps_operands else (a, b)), **kwargs)

    def check_accuracy(self, call: BoundCall, algorithm: Algorithm | None) -> AccuracyResult:
        """Run `call` once. `algorithm` determines the tolerance, and is None for a user's function."""
        # Poison all of the output's memory, or a candidate could pass with the previous candidate's result.
        spec = self.problem.result
        memory = self.device.view(self.out, Spec.packed((len(spec.extent),), spec.dtype), spec.extent.start)
        self.device.fill(memory, reference.get_poison_value(spec))
        result = unwrap_packed(call())
        if tuple(getattr(result, "shape", ())) not in (spec.shape, spec.storage.shape):
            actual = getattr(result, "shape", type(result).__name__)
            raise ConvError(f"it must return an array of shape {spec.shape}, got {actual}")
        return self.sample.judge(result, **reference.get_tolerance_options(algorithm))

    def measure(
        self, row: Row, call: BoundCall, algorithm: Algorithm | None, seconds: float, stop_us: float = inf
    ) -> Row:
        """`row` with the error and time of `call`, or a failure status. `stop_us` is the early-stop time."""
        try:
            accuracy = self.check_accuracy(call, algorithm)
            time_us = self.device.time(call, seconds, warm_up=False, early_stop_us=stop_us)
        except self.device.out_of_memory_errors:
            logger.warning("%s ran out of memory while autotuning %s", row.algorithm, self.problem)
            return row._replace(status="cannot run", note="it ran out of memory")
        except ConvError as error:
            return row._replace(status="cannot run", note=str(error).splitlines()[0])
        row = row._replace(error=accuracy.error, time_us=time_us)
        note = f"its max error is {accuracy.max_error_ratio:.2g} × tolerance"
        return row if accuracy.passed else row._replace(status="wrong", note=note)


def verify(problem: Problem, algorithm: str | None = None) -> AccuracyResult:
    """Run `problem` once on seeded random data, compare sampled outputs with float64, and repeat the probe.

    `algorithm` is a name from `explain`, or None for the default. A full name runs even if its probe failed.
    """
    check_is_problem(problem)
    with devices.of(problem).make_current():
        matches = [each for each in find_algorithms(problem, str(algorithm)) if each.name == algorithm]
        if matches and isinstance(plan := attempt(matches[0], problem), Plan):
            selected = matches[0]
        else:
            selected, plan, _ = select_algorithm(problem, algorithm)
        context = AutotuneContext(problem, reference.random_operands(problem))
        accuracy = context.check_accuracy(context.bind_plan(plan), selected)
        leaves = [leaf for leaf in selected.get_leaves(problem) if leaf[0].get_toolchain()]
        failures = (probe_algorithm(*leaf).failure for leaf in leaves)
        return accuracy._replace(failure=next(filter(None, failures), None))
