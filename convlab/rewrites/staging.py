"""Runs an inner problem on staging copies of the arrays: in another layout, or in float32."""

from dataclasses import replace
from typing import Any

from convlab import devices
from convlab.algorithm import Plan, Scale
from convlab.devices import Array
from convlab.geometry import DIRECTIONS, Problem, Spec
from convlab.rewrites.elementwise import ElementwiseOp, plan_elementwise


def upcast_to_float32(problem: Problem) -> Problem:
    """The convolution of a float16 problem, without its epilogue, on packed float32 arrays.

    A float16 sum overflows at 65,504, although the epilogue or the rest of the sum may bring it back into
    range. So a rewrite that stores a partial sum stores it in float32. float16 is exact in TF32.
    """
    is_last = problem.layout == "channels_last"
    specs: Any = {
        name: Spec.packed(problem.get_spec(name).shape, "float32", channels_last=is_last) for name in "xwy"
    }
    return replace(problem.without_epilogue(), **specs).with_options(allow_tf32=True)


def _get_staged_specs(problem: Problem, rewritten: Problem) -> dict[str, Spec]:
    """The arrays that `rewritten` needs a copy of, by name, each with the copy's spec."""
    specs = {name: getattr(rewritten, name) for name in ("x", "w", "y", "residual")}
    return {
        name: spec
        for name, spec in specs.items()
        if spec and (spec != getattr(problem, name) or (name == "x" and rewritten.padding != problem.padding))
    }


def plan_staged(problem: Problem, rewritten: Problem, inner: Plan) -> Plan:
    """A plan for `problem` from `inner`, a plan for `rewritten`: copy the inputs in, and the result back.

    The copies also materialize the padding that `rewritten` lacks, and apply the epilogue if it has none.
    """
    device, staged = devices.of(problem), _get_staged_specs(problem, rewritten)
    a_name, b_name, result_name = DIRECTIONS[problem.direction]
    extra_padding = tuple(old[0] - new[0] for old, new in zip(problem.padding, rewritten.padding))
    copy_back_problem = problem.without_epilogue() if rewritten.has_tail else problem

    copies, builds = {}, inner.builds
    for name, spec in staged.items():
        shift = extra_padding if name == "x" else ()
        if name == result_name:
            op = ElementwiseOp.for_epilogue(copy_back_problem, spec)._replace(shift=tuple(-n for n in shift))
        else:
            op = ElementwiseOp(getattr(problem, name), spec, shift)
        copies[name], copy_builds = plan_elementwise(device, op)
        builds += copy_builds

    def stage(name: str, array: Array) -> Array:
        if name not in staged:
            return array
        copy = device.empty(staged[name])
        copies[name](array, copy, None, None, 1.0)
        return copy

    is_fused = rewritten.has_tail or problem.dtype == "int8"  # an int8 plan always takes the scales

    def run(a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: Scale) -> Array:
        a, b, residual = stage(a_name, a), stage(b_name, b), stage("residual", residual)
        if result_name not in staged:
            return inner.run(a, b, out, bias, residual, scale)
        epilogue, identity = (bias, residual, scale), (None, None, 1.0)
        result = inner.run(a, b, device.empty(staged[result_name]), *(epilogue if is_fused else identity))
        copies[result_name](result, out, *(identity if is_fused else epilogue))
        return out

    return Plan(run, inner.workspace + sum(spec.nbytes for spec in staged.values()), builds=builds)
