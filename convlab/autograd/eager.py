"""Eager calls on PyTorch tensors. This is the hot path: a small call takes more host time than GPU time."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from convlab.activations import check_activation
from convlab.autograd import overflow, rules, snapshots
from convlab.autograd.rules import Operand, get_backward_from_output
from convlab.devices import torch_internals
from convlab.devices.torch import check_storage
from convlab.devices.torch_internals import (
    any_requires_grad,
    are_functorch_transforms_active,
    count_dispatch_modes,
    is_any_autocast_enabled,
    is_forward_ad_active,
    is_full_backward,
    is_jit_tracing,
    is_legacy_batched_tensor,
    is_view,
    is_zero_tensor,
)
from convlab.geometry import Arguments, ConvError, Spec
from convlab.runtime import dispatch

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, Spec})


def call(
    direction: str,
    arguments: Arguments,
    x: Tensor,
    w: Tensor,
    dy: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    scale: float = 1.0,
    algorithm: str | None = None,
) -> Tensor:
    """`dispatch.run_pass` with autograd and autocast. `algorithm` does not apply to the derivatives."""
    if requires_traceable_path(x, w, dy, bias, residual, out) or is_any_autocast_enabled():
        return _call_slow_path(direction, arguments, (x, w, dy, bias, residual), out, scale, algorithm)
    if is_grad_enabled() and (
        any_requires_grad(x, w)
        or (not (dy is bias is residual is None) and any_requires_grad(dy, bias, residual))
    ):
        reject_out(out)
        return _record_pass(direction, arguments, x, w, dy, bias, residual, scale, algorithm)
    return dispatch.run_pass(direction, arguments, x, w, dy, bias, residual, out, scale, algorithm)


def requires_traceable_path(
    a: Tensor, b: Operand, dy: Any = None, bias: Any = None, residual: Any = None, out: Any = None
) -> bool:
    """Whether PyTorch is tracing or transforming operations, or a tensor may have no storage of its own."""
    return bool(
        is_dynamo_compiling()
        or type(a) not in _PLAIN_TYPES
        or type(b) not in _PLAIN_TYPES
        or (bias is not None and type(bias) not in _PLAIN_TYPES)
        or (residual is not None and type(residual) not in _PLAIN_TYPES)
        or (dy is not None and type(dy) not in _PLAIN_TYPES)
        or (out is not None and type(out) not in _PLAIN_TYPES)
        or a.is_meta
        or is_forward_ad_active()
        or are_functorch_transforms_active()
        or count_dispatch_modes()
        or is_jit_tracing()
    )


class Convolve(torch.autograd.Function):
    """One pass with its epilogue. Its backward consists of passes, so it can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, x: Operand, w: Operand, dy: Any, bias: Any, residual: Any, config: Any) -> Tensor:
        direction, arguments, scale, algorithm = config
        arrays = x, w, dy, bias, residual, None
        entry = ctx.entry = dispatch.get_cache_entry(direction, arguments, algorithm, arrays)
        result, ctx.scale = entry.run(arrays, scale), scale
        if is_view(result):  # autograd forbids in-place writes to a returned view
            result = result.detach()
        rules.save_operands(ctx, x, w, dy, result if arguments.activation else None)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        entry = ctx.entry  # it has a copy of the arguments: the caller's lists may have changed since forward
        direction, arguments = entry.direction, entry.arguments
        saved, result = rules.restore_operands(ctx)
        mask = ctx.needs_input_grad
        if not is_full_backward() and sum(mask) > 1:
            mask = _get_requested_gradients(ctx, direction)
        if arguments.activation:
            grad_output = get_backward_from_output(arguments.activation)(grad_output, result)
            arguments = arguments._replace(activation=None)

        dbias = dresidual = None
        if mask[3] or mask[4]:
            rank = len(saved[1].shape) - 2
            dbias, dresidual = rules.compute_epilogue_gradients(grad_output, rank, ctx.scale, mask[3:])
        run = _select_runner(entry, saved, grad_output)
        gradients = *rules.gradients(run, direction, arguments, saved, grad_output, mask), dbias
        return *(map(rules.attach_to_graph, gradients) if is_grad_enabled() else gradients), dresidual, None


# Function.apply first looks for torch.func's transforms, which `requires_traceable_path` has ruled out.
_apply = super(torch.autograd.Function, Convolve).apply
snapshots.remove_hooks(Convolve)


def _record_pass(
    direction: str,
    arguments: Arguments,
    x: Operand,
    w: Operand,
    dy: Tensor | None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    algorithm: str | None = None,
) -> Tensor:
    if dy is not None:
        x, w = rules.replace_unread_with_spec(direction, x, w)
    if (activation := arguments.activation) is not None:
        if not isinstance(activation, str):
            check_activation(activation)
        if not get_backward_from_output(activation):
            config = direction, arguments._replace(activation=None), scale, algorithm
            operands = x, w, dy, bias, residual
            if x.is_cpu:
                check_before_cast(operands)
            return overflow.apply_activation(activation, _apply, operands, config, in_place=True)
    return _apply(x, w, dy, bias, residual, (direction, arguments, scale, algorithm))


def _get_requested_gradients(ctx: Any, direction: str) -> list[bool]:
    """`needs_input_grad`, less the gradients that this call of `autograd.grad` does not request."""
    mask = list(ctx.needs_input_grad)
    read_indices = [index for index, name in enumerate(rules.GRADIENT_PASSES) if name != direction]
    for index, (node, _) in zip([*read_indices, 3], ctx.next_functions):  # 3 is the bias
        with suppress(RuntimeError):  # raised for a leaf that `autograd.grad` requests
            mask[index] = mask[index] and node is not None and torch_internals.will_engine_execute_node(node)
    return mask


def _select_runner(entry: dispatch.PlanCacheEntry, saved: Sequence[Operand], grad: Tensor) -> rules.RunPass:
    """The function that runs backward's passes. It records a graph only under `create_graph=True`."""
    # The gradient may be batched (`is_grads_batched=True`) or a ZeroTensor. Neither has plain storage.
    has_no_storage = is_legacy_batched_tensor(grad) or is_zero_tensor(grad)
    if has_no_storage or requires_traceable_path(grad, grad) or is_any_autocast_enabled():
        from convlab.autograd import traced

        return rules.bind_options(entry.problem.options, traced.run_pass)
    if is_grad_enabled():
        return rules.bind_options(entry.problem.options, _record_pass)
    return entry.get_backward_plans((*saved, grad)).run


def _call_slow_path(
    direction: str, arguments: Arguments, operands: Any, out: Any, scale: float, algorithm: str | None
) -> Tensor:
    """`call` under tracing or autocast. `operands` is (x, w, dy, bias, residual)."""
    x, w, dy, bias, residual = operands
    if not requires_traceable_path(x, w, dy, bias, residual, out):
        check_before_cast(operands)
        x, w, dy, bias, residual = rules.apply_autocast(operands)
        with torch_internals.disable_autocast():
            return call(direction, arguments, x, w, dy, bias, residual, out, scale, algorithm)
    if isinstance(x, torch.fx.Proxy) or isinstance(w, torch.fx.Proxy):  # torch.fx records one node for it
        rest: list[Any] = [*operands, out, scale, algorithm]
        return handle_torch_function(call, (x, w), direction, arguments, *rest)
    optional = (array for array in (dy, bias, residual, out) if array is not None)
    if not all(isinstance(array, Tensor) for array in (x, w, *optional)):
        return dispatch.run_pass(direction, arguments, x, w, dy, bias, residual, out)  # raises the error
    from convlab.autograd import traced  # deferred: it imports PyTorch's compiler, which takes a second

    if is_dynamo_compiling() and x.is_cuda:
        snapshots.guard_on_snapshot()
    if out is not None and torch.is_grad_enabled():
        reject_out(out if any(array is not None and array.requires_grad for array in operands) else None)
    result = traced.call(direction, tuple(arguments), *operands, scale, algorithm)
    return result if out is None else copy_to_out(result, out)


def copy_to_out(result: Tensor, out: Tensor) -> Tensor:
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ConvError(f"out must be {result.dtype} {result.shape}, got {out.dtype} {out.shape}.")
    return out.copy_(result)


def check_before_cast(arrays: Sequence[Any]) -> None:
    """PyTorch's cast would read a freed storage before `dispatch` could reject it."""
    for array in arrays:
        if isinstance(array, Tensor) and array.layout == torch.strided and not array.is_nested:
            check_storage(array)


def reject_out(out: Tensor | None) -> None:
    if out is not None:
        raise ConvError(
            "an argument requires grad, but autograd cannot track a write into `out`.\n"
            "Omit `out`, or call under torch.no_grad()."
        )
