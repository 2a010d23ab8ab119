"""Plans an elementwise op on any device: a copy between layouts that may pad, crop and apply an epilogue."""

from collections.abc import Callable
from functools import cache, lru_cache, partial

from convlab import devices
from convlab.algorithm import BuildFunction, Scale
from convlab.devices import Array, Device
from convlab.geometry import ConvError, Problem
from convlab.kernels.elementwise import ElementwiseOp, make_elementwise_launch
from convlab.kernels.launch import get_triton_unavailable_reason
from convlab.rewrites.elementwise_fallback import run_elementwise_fallback
from convlab.rewrites.elementwise_probe import verify_elementwise
from convlab.rewrites.vectorized_copy import split_vectorized_copy

__all__ = ["ElementwiseOp", "check_elementwise_support", "plan_elementwise", "plan_elementwise_cached"]

#: run(source, target, bias, residual, scale), the last three as in `Plan.run`.
#: The target may alias the source or the residual.
RunElementwise = Callable[[Array, Array, Array, Array, Scale], None]


def check_elementwise_support(problem: Problem) -> str | None:
    """GPUArray arithmetic does not support arbitrary strides and dtypes, so GPUArrays need our kernel."""
    device = devices.of(problem)
    return get_triton_unavailable_reason(device) if device.library == "pycuda" else None


def plan_elementwise(device: Device, op: ElementwiseOp) -> tuple[RunElementwise, tuple[BuildFunction, ...]]:
    """The function that runs `op`, and its compile requests."""
    if not op.target.size:
        return lambda *args: None, ()
    if op.source.lanes > 1 or op.target.lanes > 1:
        return _plan_vectorized_copy(device, op)
    reason = get_triton_unavailable_reason(device)
    if device.gpu and not reason:
        return _plan_kernel(device, op)
    return _plan_fallback(device, op, reason), ()


#: For an op that is not part of a cached plan.
plan_elementwise_cached = lru_cache(maxsize=256)(plan_elementwise)


def _plan_kernel(device: Device, op: ElementwiseOp) -> tuple[RunElementwise, tuple[BuildFunction, ...]]:
    launch = make_elementwise_launch(device, op)

    @cache  # the kernel is compiled, verified and loaded at the first run
    def select_function() -> RunElementwise:
        result = verify_elementwise(device, op, launch)
        if result.failure:
            return _plan_fallback(device, op, f"it failed verification: {result.failure}")
        return launch.run

    return lambda *args: select_function()(*args), launch.builds


def _plan_fallback(device: Device, op: ElementwiseOp, reason: str | None) -> RunElementwise:
    """`op` in NumPy or PyTorch operations. `reason` says why the Triton kernel cannot run."""
    if device.library == "pycuda":
        raise ConvError(f"a GPUArray copy or epilogue requires the elementwise kernel, but {reason}.")
    if op.backward and op.activation == "silu" and device.library == "torch":
        return _silu_backward
    return partial(run_elementwise_fallback, device, op)


def _silu_backward(source: Array, target: Array, bias: Array, residual: Array, scale: Scale) -> None:
    """One memory pass instead of the formula's six. ATen's GELU backward is faster too, but less accurate."""
    import torch

    torch.ops.aten.silu_backward.grad_input(source, residual, grad_input=target)


def _plan_vectorized_copy(
    device: Device, op: ElementwiseOp
) -> tuple[RunElementwise, tuple[BuildFunction, ...]]:
    parts = split_vectorized_copy(op)
    copies, builds = zip(*(plan_elementwise(device, part) for part, _, _ in parts))

    def run(source: Array, target: Array, bias: Array, residual: Array, scale: Scale) -> None:
        for copy, (part, source_offset, target_offset) in zip(copies, parts):
            source_view = device.view(source, part.source, source_offset)
            copy(source_view, device.view(target, part.target, target_offset), None, None, 1.0)

    return run, sum(builds, ())
