"""PyTorch's own convolution as an algorithm: oneDNN on most CPUs, and the only choice on MPS, ROCm or XPU.

`pytorch_plan` has the implementation. PyTorch is imported when the algorithm is first considered.
"""

import platform
from functools import cache
from importlib import import_module

from convlab import devices
from convlab.algorithm import ALL_EPILOGUE_STEPS, Algorithm, Plan
from convlab.geometry import Problem


class PyTorch(Algorithm):
    name = "torch"
    notes = "PyTorch's own"
    epilogue_steps = ALL_EPILOGUE_STEPS

    def why_not(self, problem: Problem) -> str | None:
        if reason := _check_pytorch_import():
            return reason
        if _is_winograd_on_arm(problem) and not problem.options.allow_transforms:
            return "on ARM it uses Winograd for depthwise 3×3 filters, which propagates NaN beyond its window"
        return None

    def plan(self, problem: Problem) -> Plan:
        from convlab.cpu.pytorch_plan import make_plan

        return make_plan(problem)


@cache
def _check_pytorch_import() -> str | None:
    if not devices.is_installed("torch"):
        return "PyTorch is not installed"
    try:
        import_module("torch")
    except Exception as error:  # a broken install can raise anything
        return f"PyTorch fails to load, so reinstall it: {error}"
    return None


def _is_winograd_on_arm(problem: Problem) -> bool:
    return (
        platform.machine().lower() in ("arm64", "aarch64")
        and (problem.device, problem.direction, problem.kernel) == ("cpu", "forward", (3, 3))
        and problem.group_in_channels == 1
        and problem.dtype != "float64"
        and not (problem.is_strided or problem.is_dilated)
    )
