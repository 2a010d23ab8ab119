"""The algorithm for a batch size of 0, so that no other algorithm has to handle that case."""

from convlab import devices
from convlab.algorithm import ALL_EPILOGUE_STEPS, Algorithm, Plan
from convlab.devices import Array
from convlab.geometry import Problem


class Empty(Algorithm):
    """y and dx have no elements. Each element of dw is an empty sum, and so zero."""

    name = "empty"
    epilogue_steps = ALL_EPILOGUE_STEPS

    def why_not(self, problem: Problem) -> str | None:
        return "it requires a packed result" if problem.result.size and not problem.result.is_dense else None

    def plan(self, problem: Problem) -> Plan:
        device = devices.of(problem)

        def run(a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: float) -> Array:
            device.fill(out, 0)
            return out

        return Plan(run)
