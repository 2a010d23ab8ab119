"""The nodes after a convolution that its epilogue can compute: scale and shift, residual, activation.

Each pattern is given the user of the group's last node, and returns the name of what it fused.
"""

from collections.abc import Callable
from math import isfinite
from typing import Any

import torch
from torch import Tensor, fx

from convlab.nn.passes import nodes
from convlab.nn.passes.activations import match_activation
from convlab.nn.passes.group import FusionGroup
from convlab.nn.passes.nodes import ADD_OPS, MUL_OPS, aten, get_arguments, get_fake_value, get_op


def fold_affine(group: FusionGroup, node: fx.Node) -> str | None:
    """A batch norm, or a per-channel scale or shift, that can be folded into constant weights."""
    is_match = not group.affine_steps and _is_affine(group, node, allows_per_sample=False)
    return _name_affine(node) if is_match and group.fold_affine(node) else None


def fuse_affine(group: FusionGroup, node: fx.Node) -> str | None:
    """The same with coefficients that are computed at run time, and may differ for each sample."""
    if not (_is_affine(group, node, allows_per_sample=True) and type(group.y.shape[1]) is int):
        return None
    devices = {getattr(get_fake_value(other), "device", None) for other in node.all_input_nodes}
    if devices != {group.y.device} or not group.accepts_at_run_time(node):
        return None
    # y * scale + shift * scale may be NaN if `scale` is infinite, where (y + shift) * scale is not.
    if get_op(node) in MUL_OPS and group.has_shift() and not _has_finite_factor(node):
        return None
    group.affine_steps.append((node, group.nodes[-1]))
    return _name_affine(node)


def fuse_residual(group: FusionGroup, node: fx.Node) -> str | None:
    call, last = group.call, group.nodes[-1]
    other = _get_other_operand(node, last, ADD_OPS)
    if call.residual or not isinstance(other, fx.Node) or not nodes.has_same_shape_and_dtype(other, last):
        return None
    if nodes.get_dim_order(node) != nodes.get_dim_order(last):  # later views depend on the layout of the sum
        return None
    call.residual, call.residual_scale = other, float(get_arguments(node)["alpha"])
    call.arguments = call.arguments._replace(residual_after_activation=bool(call.arguments.activation))
    return "residual"


def fuse_activation(group: FusionGroup, node: fx.Node) -> str | None:
    if group.call.arguments.activation or not (activation := match_activation(node)):
        return None
    group.call.arguments = group.call.arguments._replace(activation=activation)
    return activation


def fuse_prelu(group: FusionGroup, node: fx.Node) -> str | None:
    if group.call.arguments.activation or get_op(node) is not aten.prelu or not group.is_batched:
        return None
    slope = get_arguments(node)["weight"]
    if slope is group.nodes[-1] or type(group.y.shape[1]) is not int:
        return None
    group.call.arguments, group.slope = group.call.arguments._replace(activation="prelu"), slope
    return "prelu"


#: In the order in which they are tried.
EPILOGUE_PATTERNS = (fold_affine, fuse_residual, fuse_affine, fuse_activation, fuse_prelu)


def _is_affine(group: FusionGroup, node: fx.Node, *, allows_per_sample: bool) -> bool:
    """Whether `node` computes `scale * y + shift`, with coefficients that are equal at all positions."""
    y = group.nodes[-1]
    if group.call.residual or group.call.arguments.activation or not group.is_batched:
        return False
    if get_op(node) is aten.batch_norm:
        return node.args[0] is y and not get_arguments(node)["training"]
    other = get_fake_value(_get_other_operand(node, y, ADD_OPS + MUL_OPS))
    if not isinstance(other, Tensor):
        return isinstance(other, (int, float, *nodes.SYMBOLIC_TYPES))
    varying_dims = (group.rank, group.rank + 1) if allows_per_sample else (group.rank,)
    return all(str(size) == "1" for dim, size in enumerate(other.shape[::-1]) if dim not in varying_dims)


def _has_finite_factor(product: fx.Node) -> bool:
    """Whether the second factor of `product` is a finite constant."""
    factor = get_arguments(product)["other"]
    return isinstance(factor, (int, float)) and isfinite(factor)


def _name_affine(node: fx.Node) -> str:
    return (
        "batch norm" if get_op(node) is aten.batch_norm else "shift" if get_op(node) in ADD_OPS else "scale"
    )


def _get_other_operand(node: fx.Node, y: fx.Node, ops: tuple[Any, ...]) -> Any:
    """`other`, if `node` is one of `ops` and computes `y + alpha * other` or `y * other`; else None."""
    if get_op(node) not in ops:
        return None
    values = get_arguments(node)
    if isinstance(alpha := values.get("alpha", 1), fx.Node):
        return None
    if values["self"] is y:
        return None if values["other"] is y else values["other"]
    return None if alpha != 1 or nodes.get_mutated_storages(node) else values["self"]


def get_coefficients(node: fx.Node, y: fx.Node, load: Callable[[fx.Node], Any]) -> tuple[Any, Any]:
    """(scale, shift) of an affine `node` of `y`: None, a number, or of shape (K or 1,) or (N, K or 1).

    `load` gives the value of a node in the dtype of the coefficients: a tensor or an `fx.Proxy`.
    """
    values = get_arguments(node)
    if get_op(node) is aten.batch_norm:
        names = "weight", "bias", "running_mean", "running_var"
        gamma, beta, mean, variance = (values[name] and load(values[name]) for name in names)
        scale = (1 if gamma is None else gamma) / (variance + values["eps"]).sqrt()
        return scale, (0 if beta is None else beta) - mean * scale
    other = _get_other_operand(node, y, ADD_OPS + MUL_OPS)
    if isinstance(other, fx.Node):
        other = load(other).flatten(1) if _is_per_sample(other, y) else load(other).flatten()
    if get_op(node) in MUL_OPS:
        return other, None
    return None, other if values["alpha"] == 1 else other * values["alpha"]


def has_per_sample_step(group: FusionGroup) -> bool:
    steps = group.affine_steps
    return any(
        other is not y and _is_per_sample(other, y) for node, y in steps for other in node.all_input_nodes
    )


def _is_per_sample(operand: fx.Node, y: fx.Node) -> bool:
    shape: Any = getattr(get_fake_value(operand), "shape", ())
    return len(shape) == get_fake_value(y).dim() and str(shape[0]) != "1"


def emit_channel_parameters(
    group: FusionGroup, graph: fx.Graph, scale: Any = None, shift: Any = None
) -> dict[str, fx.Proxy]:
    """Insert the nodes that compute `conv`'s `channel_scale`, `channel_shift` and `slope`, where present.

    `scale` and `shift` are proxies of shape (K,), which precede the group's `affine_steps`.
    """
    tracer, steps = fx.proxy.GraphAppendingTracer(graph), group.affine_steps
    has_arithmetic = len(steps) > 1 or any(
        get_op(node) is aten.batch_norm or get_arguments(node).get("alpha", 1) != 1 for node, _ in steps
    )

    def load(node: fx.Node) -> Any:
        needs_cast = has_arithmetic or get_fake_value(node).dtype != group.y.dtype
        return fx.Proxy(node, tracer).to(group.fold_dtype) if needs_cast else fx.Proxy(node, tracer)

    for node, y in steps:
        factor, addend = get_coefficients(node, y, load)
        if factor is not None:
            scale = factor if scale is None else scale * factor
            shift = None if shift is None else shift * factor
        if addend is not None:
            shift = addend if shift is None else shift + addend

    batch = [fx.Proxy(group.call.x, tracer).size(0)] if has_per_sample_step(group) else []

    def expand_to_channels(value: Any) -> fx.Proxy:
        if not isinstance(value, fx.Proxy):
            options = {"dtype": group.fold_dtype, "device": group.y.device}
            value = tracer.create_proxy("call_function", torch.full, ((1,), value), options)
        is_expanded = value.node.op == "get_attr" and not batch  # a view would cost `fuse` host time
        return value if is_expanded else value.expand(*batch, group.y.shape[1])

    slope = group.slope and load(group.slope).flatten()
    parameters = {"channel_scale": scale, "channel_shift": shift, "slope": slope}
    return {name: expand_to_channels(value) for name, value in parameters.items() if value is not None}
