"""Calls that PyTorch traces or transforms: torch.compile, torch.export, torch.func, forward-mode AD, ONNX.

No single PyTorch mechanism supports them all. A custom operator can be traced, but `torch.func` cannot
differentiate it; an `autograd.Function` can be transformed, but Dynamo rejects one that has a `jvp`.
So the operator is called inside a Function, and the Function inside `allow_in_graph`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convlab.activations import apply_epilogue
from convlab.aten import AtenConvolution, get_torch_activation
from convlab.autograd import operator, overflow, rules
from convlab.autograd.extended import call_extended
from convlab.autograd.rules import GRADIENT_PASSES, Operand
from convlab.devices import torch_internals
from convlab.geometry import Arguments, ChannelParameters, ConvError, Spec
from convlab.runtime import dispatch


@torch.compiler.allow_in_graph
def call(direction: str, fields: tuple[Any, ...], *rest: Any) -> Tensor:
    """One pass, from the fields of `Arguments` and (x, w, dy, bias, residual, scale, algorithm).

    For a call of `call_extended` that Dynamo traces, the three channel parameters follow.
    """
    arrays, (scale, algorithm), parameters = rest[:5], rest[5:7], rest[7:]
    # With dynamic=True even `stride` may be a SymInt. Converting it to int specializes the graph on it.
    arguments = Arguments(*torch_internals.pytree.tree_map_only(torch.SymInt, int, fields)).to_hashable()
    is_symbolic = isinstance(scale, torch.SymFloat | torch.SymInt)
    scale = float(scale) if is_symbolic else dispatch.validate_residual_scale(scale)
    x, w, dy, bias, residual = operands = rules.apply_autocast(arrays)
    is_exported = torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()
    if parameters:
        vectors = ChannelParameters(*parameters)
        if is_exported or x.dim() != w.dim() or _may_be_differentiated(*operands, *vectors):
            return call_extended(arguments, (x, w, bias, residual), vectors, None, scale, algorithm)
        operator.check_operands(direction, arguments, *operands, None, None, *vectors)
        return operator.convolve(direction, arguments, operands, scale, algorithm, vectors)
    if is_exported:
        # The exported file must run without convlab, so it gets PyTorch's own convolution.
        if direction != "forward":
            raise ConvError("conv_backward has no ONNX or TorchScript form.\nUse conv_transpose for dx.")
        aten = AtenConvolution(arguments, [int(size) for size in w.shape[2:]])
        may_overflow = residual is not None or not overflow.accepts_infinity(arguments.activation)
        if may_overflow and overflow.is_float16((x, w, bias, residual)):
            x, w, bias, residual = map(overflow.upcast_to_float32, (x, w, bias, residual))
            return aten.forward(x, w, bias, residual, scale).half()
        return aten.forward(x, w, bias, residual, scale)
    operator.check_operands(direction, arguments, x, w, dy, bias, residual)
    return run_pass(direction, arguments, x, w, dy, bias, residual, scale, algorithm)


def run_pass(
    direction: str,
    arguments: Arguments,
    x: Operand,
    w: Operand,
    dy: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    algorithm: str | None = None,
) -> Tensor:
    """A validated call. In a graph that may be differentiated, the epilogue is left to PyTorch's compiler.

    In float16 the bias and the residual stay in the operator, since the convolution alone may overflow.
    """
    if len(x.shape) == len(w.shape) - 1:
        x, dy, residual = map(_add_batch_dim, (x, dy, residual))
        result = run_pass(direction, arguments, x, w, dy, bias, residual, scale, algorithm)
        return result if direction == "backward_weight" else result.squeeze(0)
    if not _may_be_differentiated(x, w, dy, bias, residual):
        return operator.convolve(direction, arguments, (x, w, dy, bias, residual), scale, algorithm)
    is_transformed = torch_internals.are_functorch_transforms_active()
    config = PassConfig(direction, arguments._replace(activation=None), scale, algorithm, is_transformed)
    operands = *rules.replace_unread_with_spec(direction, x, w), dy, bias, residual
    if (is_transformed or torch_internals.is_fake(x)) and not overflow.is_float16(operands):
        z = Bilinear.apply(*operands[:3], None, None, config)
        return apply_epilogue(z, bias, residual, scale, get_torch_activation(arguments.activation))
    if arguments.activation is None:
        return Bilinear.apply(*operands, config)
    return overflow.apply_activation(arguments.activation, Bilinear.apply, operands, config)


@dataclass(frozen=True)
class PassConfig:
    """A call's non-tensor arguments. Not a tuple, which torch.func would search for tensors."""

    direction: str
    arguments: Arguments
    scale: float
    algorithm: str | None
    is_transformed: bool  #: whether forward ran inside a transform of torch.func


class Bilinear(torch.autograd.Function):
    """A pass plus its bias and residual, in the form that `torch.func` can transform."""

    @staticmethod
    def forward(x: Operand, w: Operand, dy: Any, bias: Any, residual: Any, config: PassConfig) -> Tensor:
        operands = x, w, dy, bias, residual
        return operator.convolve(config.direction, config.arguments, operands, config.scale, config.algorithm)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *operands, _, _, ctx.config = inputs
        ctx.shape = output.shape
        ctx.unread = [None if isinstance(operand, Tensor) else operand for operand in operands]
        ctx.set_materialize_grads(False)
        rules.save_operands(ctx, *operands)
        tensors = (operand if isinstance(operand, Tensor) else None for operand in operands)
        ctx.save_for_forward(*tensors, None)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> Any:
        if grad_output is None:
            return (None,) * 6
        saved, _ = rules.restore_operands(ctx)
        config, mask, rank = ctx.config, ctx.needs_input_grad, len(ctx.shape) - 2
        dbias, dresidual = rules.compute_epilogue_gradients(grad_output, rank, config.scale, mask[3:])
        gradients = rules.gradients(run_pass, config.direction, config.arguments, saved, grad_output, mask)
        gradients.append(dbias)
        if torch.is_grad_enabled() and not config.is_transformed:
            gradients = list(map(rules.attach_to_graph, gradients))
        return *gradients, dresidual, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        """The product rule: a sum of passes, each with one operand replaced by its tangent."""
        run: rules.RunPass = partial(run_pass, ctx.config.direction, ctx.config.arguments)
        first, *others = (tangent for tangent in tangents if tangent is not None)
        # PyTorch disables forward-mode AD here, which would make a jvp of this jvp zero.
        with torch_internals.set_forward_grad_enabled(True):
            operands = [
                unread if saved is None else forward_ad.unpack_dual(saved).primal
                for saved, unread in zip(ctx.saved_tensors, ctx.unread)
            ]
            if others and first.dtype == torch.float16:  # a term may overflow where the sum does not
                operands = list(map(overflow.upcast_to_float32, operands))
                tangents = tuple(map(overflow.upcast_to_float32, tangents))
            term, *terms = [
                run(*operands[:index], tangent, *operands[index + 1 :])
                for index, tangent in enumerate(tangents[:3])
                if tangent is not None
            ] or [first.new_zeros(ctx.shape)]
            dbias, dresidual = tangents[3:5]
            return apply_epilogue(sum(terms, term), dbias, dresidual, ctx.config.scale, None).to(first.dtype)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, int]:
        """Fold the vmapped dimension into the batch if w is not vmapped, and otherwise into the groups."""
        *operands, config = inputs
        count, arguments = info.batch_size, config.arguments
        shares_filter = in_dims[1] is in_dims[3] is None and config.direction != "backward_weight"
        if shares_filter:
            target_dims: Sequence[int | None] = (0, None, 0, None, 0)
        else:
            target_dims, arguments = (1, 0, 1, 0, 1), arguments._replace(groups=arguments.groups * count)
        merged = map(partial(_merge_mapped_dim, count), operands, in_dims, target_dims)
        axis = target_dims[GRADIENT_PASSES.index(config.direction)] or 0
        result = run_pass(config.direction, arguments, *merged, config.scale, config.algorithm)  # type: ignore
        return result.unflatten(axis, (count, result.shape[axis] // count)), axis


def _merge_mapped_dim(count: int, operand: Operand, in_dim: int | None, target_dim: int | None) -> Operand:
    """Merge the mapped dimension `in_dim`, of size `count`, into dimension `target_dim`."""
    if operand is None or target_dim is None:
        return operand
    if isinstance(operand, Spec):
        shape = tuple(size * (count if dim == target_dim else 1) for dim, size in enumerate(operand.shape))
        return Spec.packed(shape, operand.dtype)
    if in_dim is None:
        operand, in_dim = operand.expand(count, *operand.shape), 0
    return operand.movedim(in_dim, target_dim).flatten(target_dim, target_dim + 1)


def _add_batch_dim(operand: Operand) -> Operand:
    if isinstance(operand, Spec):
        return operand.with_batch_dim(len(operand.shape) + 1)
    return None if operand is None else operand.unsqueeze(0)


def _may_be_differentiated(*operands: Operand) -> bool:
    if torch_internals.are_functorch_transforms_active() or torch_internals.is_forward_ad_active():
        return True
    return torch.is_grad_enabled() and any(getattr(operand, "requires_grad", False) for operand in operands)


def _run_with_autograd(*operator_args: Any) -> Tensor:
    """An exported graph calls the operator itself, and must still be differentiable."""
    is_enabled = torch.is_grad_enabled() or torch_internals.is_forward_grad_enabled()
    if is_enabled and _may_be_differentiated(*operator_args):
        *call, parameters = operator.unpack_arguments(*operator_args)
        if parameters or call[1].residual_after_activation:
            raise ConvError(
                "the operator has no derivative with channel parameters or residual_after_activation.\n"
                "Call convlab.conv, which has."
            )
        return run_pass(*call)
    with torch_internals.dispatch_below_autograd():
        return operator.OPERATOR(*operator_args)


operator.library.impl("convolve", _run_with_autograd, "Autograd")
