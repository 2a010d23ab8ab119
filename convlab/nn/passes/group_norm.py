"""Compute a group norm from per-channel statistics, for which Inductor's kernels are fast in channels-last.

In that layout a group is a few adjacent values of each pixel, so Inductor's own reduction over a group makes
uncoalesced loads. A reduction for each channel reads whole pixels.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import fx

from convlab.autograd.operator import concretize_spec
from convlab.autograd.rules import to_spec
from convlab.devices.torch_internals import pytree
from convlab.nn.passes.nodes import aten, get_arguments, get_fake_value, get_memory_format, get_op

#: A smaller input is bound by launch overhead, and the rewrite may add a kernel.
MIN_ELEMENT_COUNT = 1 << 22
#: With fewer positions in a channel, the per-channel statistics are a large part of the memory traffic.
MIN_POSITION_COUNT = 256


def rewrite_group_norms(graph: fx.Graph, is_allowed: Callable[[fx.Node], bool]) -> None:
    for node in list(graph.nodes):
        is_group_norm = get_op(node) is aten.group_norm and not node.meta.get("is_opaque")
        if is_group_norm and is_allowed(node) and _is_large(node):
            with graph.inserting_before(node):
                replacement = _emit_group_norm(graph, node)
            replacement.meta = node.meta
            node.replace_all_uses_with(replacement)
            graph.erase_node(node)


def _is_large(node: fx.Node) -> bool:
    y = get_fake_value(node)
    if not get_memory_format(y):
        return False
    shape = concretize_spec(to_spec(y)).shape
    return prod(shape) >= MIN_ELEMENT_COUNT and prod(shape[2:]) >= MIN_POSITION_COUNT


def _emit_group_norm(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """A group's variance is the mean of its channels' variances plus the variance of their means."""
    tracer, y = fx.proxy.GraphAppendingTracer(graph), get_fake_value(node)
    values = pytree.tree_map_only(fx.Node, lambda each: fx.Proxy(each, tracer), get_arguments(node))
    x = values["input"].to(torch.promote_types(y.dtype, torch.float32))
    statistics = torch.var_mean(x, list(range(2, y.dim())), correction=0)
    # Each is (N, groups, channels per group).
    variance, mean = (statistics[index].unflatten(1, (values["num_groups"], -1)) for index in range(2))
    offset = mean - mean.mean(2, keepdim=True)
    inverse_deviation = ((variance + offset * offset).mean(2, keepdim=True) + values["eps"]).rsqrt()

    # Each is (N, C).
    scale, shift = inverse_deviation.expand_as(offset).flatten(1), (offset * inverse_deviation).flatten(1)
    if (weight := values["weight"]) is not None:
        scale, shift = scale * weight, shift * weight
    if values["bias"] is not None:
        shift = shift + values["bias"]

    def store_vector(vector: Any) -> Any:
        """Inductor stores the operand of `as_strided`, but recomputes that of a reshape for each pixel."""
        channel_count, ones = vector.size(1), (1,) * (y.dim() - 2)
        return vector.contiguous().as_strided((x.size(0), channel_count, *ones), (channel_count, 1, *ones))

    result = (x - store_vector(statistics[1])) * store_vector(scale) + store_vector(shift)
    return result.to(y.dtype).contiguous(memory_format=get_memory_format(y)).node
