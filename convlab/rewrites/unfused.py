"""The epilogue as a separate elementwise op, for an algorithm that cannot fuse it."""

from convlab import devices
from convlab.algorithm import Plan, Scale
from convlab.devices import Array
from convlab.geometry import Problem
from convlab.rewrites.elementwise import ElementwiseOp, plan_elementwise
from convlab.rewrites.rewrite import Rewrite
from convlab.rewrites.staging import plan_staged, upcast_to_float32


class Unfused(Rewrite):
    """Convolve into the result, then apply the whole epilogue in place with one kernel.

    In float16 the convolution runs on float32 copies instead: see `upcast_to_float32`.
    """

    prefix = "unfused"

    def check_applicability(self, problem: Problem) -> str | None:
        return None if problem.has_tail else "there is no bias, residual or activation to apply"

    def get_inner_problem(self, problem: Problem) -> Problem:
        return upcast_to_float32(problem) if problem.dtype == "float16" else problem.without_epilogue()

    def plan(self, problem: Problem) -> Plan:
        inner = self.inner.plan(inner_problem := self.get_inner_problem(problem))
        if inner_problem.dtype != problem.dtype:
            return plan_staged(problem, inner_problem, inner)
        run_epilogue, builds = plan_elementwise(
            devices.of(problem), ElementwiseOp.for_epilogue(problem, problem.result)
        )

        def run(a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: Scale) -> Array:
            out = inner.run(a, b, out, None, None, 1.0)
            run_epilogue(out, out, bias, residual, scale)
            return out

        return inner._replace(run=run, builds=inner.builds + builds)
