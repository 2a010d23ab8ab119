"""Fusion for the compile backend, whose weights are inputs of the graph and may change between calls."""

from collections.abc import Collection
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from convlab.autograd import operator
from convlab.autograd.rules import to_spec
from convlab.geometry import Arguments, ChannelParameters
from convlab.geometry.spec import MAX_ALIGNMENT
from convlab.nn.passes import nodes
from convlab.nn.passes.conv_fusion import fuse_convolutions, remove_identities
from convlab.nn.passes.dynamo_graph import convert_to_aten
from convlab.nn.passes.epilogue_patterns import emit_channel_parameters, has_per_sample_step
from convlab.nn.passes.group import FusionGroup
from convlab.nn.passes.group_norm import rewrite_group_norms
from convlab.nn.passes.input_patterns import convert_upsampling
from convlab.nn.passes.linear_to_conv import rewrite_linears
from convlab.nn.passes.nodes import MatchedConvolution, get_fake_value
from convlab.nn.passes.report import FusionRow


def fuse_dynamo_graph(module: fx.GraphModule, device_types: Collection[str]) -> list[FusionRow]:
    """Fuse the convolutions on `device_types` with their neighbors. Returns the report."""

    def is_rewritable(node: fx.Node) -> bool:
        return get_fake_value(node).device.type in device_types and not get_fake_value(node).requires_grad

    values = (node.meta.get("example_value") for node in module.graph.nodes)
    if not any(isinstance(value, Tensor) and value.device.type in device_types for value in values):
        module = fx.GraphModule(module, deepcopy(module.graph))  # Inductor receives the graph unchanged
    with convert_to_aten(module.graph):
        remove_identities(module.graph)
        rewrite_linears(module.graph, is_rewritable)
        rows = fuse_convolutions(module.graph, partial(_create_group, device_types))
        if rows:  # the convolutions make the graph channels-last
            rewrite_group_norms(module.graph, is_rewritable)
    module.recompile()
    return rows


def _create_group(
    device_types: Collection[str], node: fx.Node, call: MatchedConvolution, *rest: Any
) -> FusionGroup | str:
    y = get_fake_value(node)
    if y.device.type not in device_types:
        return f"Inductor compiles convolutions on {y.device.type}"
    if y.dim() != get_fake_value(call.w).dim():
        return "the input has no batch dimension"
    numbers = nodes.specialize_numbers((tuple(call.arguments), call.residual_scale))
    operands = [x and get_fake_value(x).to(y.dtype) for x in (call.x, call.w, None, call.bias, call.residual)]
    if numbers is not None:
        call.arguments, call.residual_scale = Arguments(*numbers[0]), numbers[1]
    if numbers is None or not nodes.is_supported("forward", call.arguments, operands):
        return "convlab does not support the convolution, so Inductor compiles it"
    return _LiveWeightGroup(node, call, *rest)


class _LiveWeightGroup(FusionGroup):
    """Coefficients and filters are computed in the graph. The lowering puts all of that in a few kernels."""

    def find_stop_reason(self) -> str | None:
        values = map(get_fake_value, (self.nodes[-1], *self.nodes[-1].users))
        if any(isinstance(value, Tensor) and value.requires_grad for value in values):
            return "the result requires grad, so Inductor compiles the epilogue"
        return super().find_stop_reason()

    def emit_call(self, graph: fx.Graph) -> fx.Node:
        if self.y.requires_grad and self.call.x in self.nodes[0].all_input_nodes:
            return graph.node_copy(self.nodes[0])  # nothing is fused, so PyTorch's derivative can stay
        call, dtype, tracer = self.call, self.y.dtype, fx.proxy.GraphAppendingTracer(graph)
        x, w, bias, residual = (n and fx.Proxy(n, tracer) for n in (call.x, call.w, call.bias, call.residual))
        parameters: dict[str, Any] = emit_channel_parameters(self, graph)
        if "channel_scale" in parameters and self._should_fold():
            scale, shift = parameters.pop("channel_scale"), parameters.pop("channel_shift", None)
            w = w * scale.reshape(-1, *(1,) * (self.rank + 1))
            terms = [term for term in (shift, bias if bias is None else bias * scale) if term is not None]
            bias = sum(terms[1:], terms[0]) if terms else None
        elif "channel_scale" in parameters and "channel_shift" in parameters:
            self._pack_coefficients(parameters)
        if self.upsampling_factors:
            w, bias = convert_upsampling(self, w, bias, parameters, dtype)
        # The casts are autocast's, which does not apply to the operator.
        operands = [_cast_operand(each, dtype) for each in (x, w, None, bias, residual)]
        vectors = ChannelParameters(*map(parameters.get, ("channel_scale", "channel_shift", "slope")))
        settings = operator.pack_settings(
            call.arguments, self.w_shape, call.residual_scale, call.algorithm, vectors
        )
        y = tracer.create_proxy("call_function", operator.OPERATOR, (*operands, (), (), *settings), {})
        y.node.meta = dict(self.nodes[-1].meta)
        if memory_format := nodes.get_memory_format(get_fake_value(self.nodes[-1])):
            y = y.contiguous(memory_format=memory_format)  # later views depend on it; usually a no-op
            y.node.meta = dict(self.nodes[-1].meta)
        return y.node

    def _pack_coefficients(self, parameters: dict[str, Any]) -> None:
        """Make the scale and the shift the rows of one buffer, if the second row is then aligned.

        The kernel that computes all layers' coefficients takes a time proportional to its number of buffers.
        `torch.stack` may be lowered as one buffer for each row.
        """
        if has_per_sample_step(self) or self.y.shape[1] * self.fold_dtype.itemsize % MAX_ALIGNMENT:
            return
        scale, shift = parameters["channel_scale"], parameters["channel_shift"]
        row = scale.tracer.create_proxy("call_function", torch.arange, (2,), {"device": self.y.device})
        packed = torch.where(row.unsqueeze(1) == 0, scale, shift)
        parameters.update(channel_scale=packed[0], channel_shift=packed[1])

    def _should_fold(self) -> bool:
        """Whether to scale the filter instead of the result, so that cuDNN can fuse the epilogue too.

        Never in half precision: the rounding errors of a folded filter and bias do not average out over an
        image. Only a batch norm is folded, since another scale may be infinite, and the products sum to NaN.
        """
        if self.y.itemsize < 4 or any(nodes.get_op(node) in nodes.MUL_OPS for node, _ in self.affine_steps):
            return False
        arguments, get_size = self.call.arguments, lambda x: operator.concretize_spec(to_spec(x)).size
        is_dense = arguments.groups == 1 and not arguments.transposed
        is_fused_by_cudnn = arguments.activation in (None, "relu") and not arguments.residual_after_activation
        is_cheaper = get_size(get_fake_value(self.call.w)) < get_size(self.y)  # each is one pass over memory
        return is_dense and is_fused_by_cudnn and is_cheaper and not has_per_sample_step(self)


def _cast_operand(operand: fx.Proxy | None, dtype: torch.dtype) -> fx.Proxy | None:
    if operand is None or getattr(get_fake_value(operand.node), "dtype", None) == dtype:
        return operand
    return operand.to(dtype)
