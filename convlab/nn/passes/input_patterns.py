"""The nodes before a convolution that it can absorb. Each pattern returns the name of what it fused."""

from math import prod
from typing import Any

import torch
from torch import fx

from convlab.autograd.overflow import MAX_FLOAT16
from convlab.devices.torch_internals import pytree
from convlab.geometry.sizes import make_axes
from convlab.nn.passes.group import FusionGroup
from convlab.nn.passes.modes import get_modes
from convlab.nn.passes.nodes import aten, get_arguments, get_fake_value, get_memory_format, get_op

_NEAREST_OPS = {aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d}
#: PyTorch computes source indices with a rounded 1 / factor, which is not exact for all larger factors.
MAX_UPSAMPLING_FACTOR = 8


def fuse_padding(group: FusionGroup) -> str | None:
    """A zero `F.pad` of the input, which causal and TensorFlow-style layers apply."""
    call = group.call
    if not (values := _match_producer(group, {aten.pad, aten.constant_pad_nd})):
        return None
    widths = [*values["pad"], *[0] * (2 * group.rank - len(values["pad"]))]
    is_zero = values.get("mode", "constant") == "constant" and not values["value"]
    if not (is_zero and len(widths) == 2 * group.rank and all(isinstance(n, int) and n >= 0 for n in widths)):
        return None
    axes = make_axes(group.w_shape[2:], *call.arguments[:3])
    pairs = zip(axes, widths[-2::-2], widths[::-2])  # F.pad lists the last dimension first
    padding = tuple((axis.before + before, axis.after + after) for axis, before, after in pairs)
    call.x, call.arguments = call.x.args[0], call.arguments._replace(padding=padding)
    return "padding"


def fuse_upsampling(group: FusionGroup) -> str | None:
    """Nearest upsampling by integer factors. See `convert_upsampling`."""
    call = group.call
    if not (values := _match_producer(group, _NEAREST_OPS)) or call.arguments.flip:
        return None
    if call.algorithm:  # an explicitly selected algorithm may not support a transposed convolution
        return None
    if group.y.dtype == torch.float16 and group.y.requires_grad:
        return None  # the summed taps need a `channel_scale`, for which the operator has no derivative
    source = call.x.args[0]
    sizes = zip(get_fake_value(call.x).shape[2:], get_fake_value(source).shape[2:])
    factors = values.get("scale_factors") or [
        new / old for new, old in sizes if type(old) is type(new) is int
    ]
    is_integral = all(type(n) is float and n.is_integer() and n <= MAX_UPSAMPLING_FACTOR for n in factors)
    is_static = all(type(size) is int for size in (*group.w_shape, call.arguments.groups))
    if not (is_integral and is_static and len(factors) == group.rank and get_memory_format(group.y)):
        return None
    axes = make_axes(group.w_shape[2:], *call.arguments[:3])
    if any(
        max(axis.stride, axis.dilation) > 1 or max(axis.before, axis.after) >= axis.kernel for axis in axes
    ):
        return None
    call.x, group.upsampling_factors = source, tuple(map(int, factors))
    return "upsampling"


def _match_producer(group: FusionGroup, ops: set[Any]) -> dict[str, Any] | None:
    """The arguments of the node that computes x, if it is one of `ops` and the convolution can replace it."""
    node = group.call.x
    if get_op(node) not in ops or group.call.arguments.transposed or len(node.users) > 1:
        return None
    geometry = pytree.tree_leaves((*group.call.arguments[:3], *group.w_shape[2:]))
    if any(isinstance(number, (fx.Node, torch.SymInt)) for number in geometry):
        return None  # the stride, padding, dilation or kernel size is known only at run time
    if get_modes(node) != get_modes(group.nodes[0]):  # its block may change the dtype, or stop the gradient
        return None
    return None if group.is_mutated_between(node, group.nodes[0], node.args[0]) else get_arguments(node)


def convert_upsampling(
    group: FusionGroup, w: Any, bias: Any, parameters: dict[str, Any], dtype: torch.dtype
) -> tuple[Any, Any]:
    """Make the call a transposed convolution of the input before upsampling. Returns its filter and bias.

    With a factor s, an input is repeated under s consecutive taps. So its weight is their sum: a filter of
    k taps becomes the k + s − 1 box sums of the reversed filter, at stride s. For a 3×3 filter and s = 2,
    that is 4 products for each output instead of 9.

    The operands are of type `fx.Proxy`. An output channel whose sums would overflow float16 is divided by a
    power of two, which is multiplied into the `channel_scale` of `parameters`.
    """
    call, factors, rank = group.call, group.upsampling_factors, group.rank
    axes = make_axes(group.w_shape[2:], *call.arguments[:3])
    padding = tuple((axis.kernel - 1 - axis.before, axis.kernel - 1 - axis.after) for axis in axes)
    call.arguments = call.arguments._replace(transposed=True, stride=factors, padding=padding)

    widths = [factor - 1 for factor in reversed(factors) for _ in range(2)]
    w = torch.constant_pad_nd(w.to(group.fold_dtype).flip(list(range(2, rank + 2))), widths)
    for dim, (axis, factor) in enumerate(zip(axes, factors), start=2):
        first, *others = (w.narrow(dim, start, axis.kernel + factor - 1) for start in range(factor))
        w = sum(others, first)
    if dtype == torch.float16:
        overflows = w.flatten(1).abs().amax(1) > MAX_FLOAT16
        divisor = torch.where(overflows, 1 << (prod(factors) - 1).bit_length(), 1).float()
        w, bias = (
            w / divisor.reshape(-1, *(1,) * (rank + 1)),
            bias if bias is None else (bias / divisor).half(),
        )
        parameters["channel_scale"] = divisor * parameters.get("channel_scale", 1)
    w = w.unflatten(0, (call.arguments.groups, -1)).transpose(1, 2).flatten(0, 1)
    return w.to(dtype, copy=True, memory_format=get_memory_format(group.y)), bias  # w sets y's layout


#: In the order in which they are tried, which is the reverse of the graph's.
INPUT_PATTERNS = (fuse_padding, fuse_upsampling)
