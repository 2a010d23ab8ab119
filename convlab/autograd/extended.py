"""Calls on tensors with channel parameters, or with the residual after the activation.

The derivatives of those steps need intermediate values that a fused kernel never writes. So if the call is
differentiated, transformed or exported, they run as PyTorch operators after the convolution.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from convlab.activations import apply_epilogue, check_activation
from convlab.aten import get_torch_activation
from convlab.autograd import eager, overflow, rules, snapshots
from convlab.devices import torch_internals
from convlab.geometry import Arguments, ChannelParameters
from convlab.geometry.arguments import check_flags, check_float_dtypes, check_shapes
from convlab.geometry.epilogue import check_channel_parameters
from convlab.runtime import dispatch

_PLAIN_PARAMETER_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def call_extended(
    arguments: Arguments,
    operands: Any,
    parameters: ChannelParameters,
    out: Tensor | None,
    scale: float,
    algorithm: str | None,
) -> Tensor:
    """The forward pass on `operands` = (x, w, bias, residual), with autograd and autocast."""
    x, w, bias, residual = operands
    rest: Any = out, scale, algorithm, parameters
    is_traced = eager.requires_traceable_path(x, w, None, bias, residual, out)
    is_traced = is_traced or not _PLAIN_PARAMETER_TYPES.issuperset(map(type, parameters))
    requires_grad = torch.is_grad_enabled() and any(
        t.requires_grad for t in (*operands, *parameters) if t is not None and isinstance(t, Tensor)
    )
    if not (is_traced or requires_grad or torch_internals.is_any_autocast_enabled()):  # the hot path
        return dispatch.run_pass("forward", arguments, x, w, None, bias, residual, *rest)
    if isinstance(x, torch.fx.Proxy) or isinstance(w, torch.fx.Proxy):  # torch.fx records one node for it
        return handle_torch_function(call_extended, (x, w), arguments, operands, parameters, *rest[:3])
    arrays = [x, w, *[array for array in (bias, residual, *parameters, out) if array is not None]]
    if not all(isinstance(array, Tensor) for array in arrays):
        return dispatch.run_pass("forward", arguments, x, w, None, bias, residual, *rest)  # raises
    if not is_traced:
        eager.check_before_cast(arrays)
    x, w, bias, residual = operands = rules.apply_autocast(operands)
    if not (is_traced or requires_grad):
        with torch_internals.disable_autocast():
            return dispatch.run_pass("forward", arguments, x, w, None, bias, residual, *rest)

    if requires_grad:
        eager.reject_out(out)
    elif torch.compiler.is_dynamo_compiling() and out is None:  # the operator has these steps too
        from convlab.autograd import traced

        if x.is_cuda:
            snapshots.guard_on_snapshot()
        rest = None, bias, residual, scale, algorithm, *parameters
        return traced.call("forward", tuple(arguments), x, w, *rest)
    with torch.autocast(x.device.type, enabled=False) if rules.is_autocasting(x) else nullcontext():
        result = _run_unfused(arguments, operands, parameters, scale, algorithm)
    return result if out is None else eager.copy_to_out(result, out)


def _run_unfused(
    arguments: Arguments, operands: Any, parameters: ChannelParameters, scale: float, algorithm: str | None
) -> Tensor:
    """The steps are validated here, since `make_problem` sees only the convolution and its bias."""
    x, w, bias, residual = operands
    check_activation(activation := arguments.activation)
    check_flags(arguments)
    if residual is not None:
        check_float_dtypes({"x": x, "residual": residual})
    dtype, is_batched, is_after = x.dtype, x.ndim == w.ndim, arguments.residual_after_activation
    if overflow.is_float16(operands):  # a later step may bring the sum back into range
        x, w, bias, residual = [overflow.upcast_to_float32(operand) for operand in operands]

    plain = arguments._replace(activation=None, residual_after_activation=False)
    z = eager.call("forward", plain, x, w, None, bias, algorithm=algorithm)
    leading_shape = tuple(z.shape[: 1 + is_batched])
    check_channel_parameters(parameters, activation, leading_shape, str(dtype).removeprefix("torch."))
    check_shapes("the result's shape", tuple(z.shape), residual=residual)
    scale = scale if isinstance(scale, float) else dispatch.validate_residual_scale(scale)
    activate = get_torch_activation(activation)
    y = apply_epilogue(z if is_batched else z[None], None, residual, scale, activate, parameters, is_after)
    return (y if is_batched else y[0]).to(dtype)
