"""Fusion for `fuse`, whose weights are constants: batch norms are folded into new parameters, once."""

import re
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from convlab.autograd.compiled_call import CallDescription, precompile_kernels
from convlab.autograd.operator import OPERATOR, concretize_spec
from convlab.autograd.rules import to_spec
from convlab.functional import conv, conv_transpose
from convlab.geometry import Arguments
from convlab.nn.passes.conv_fusion import fuse_convolutions, remove_identities
from convlab.nn.passes.dataflow import ConstantEvaluator, compute_signatures
from convlab.nn.passes.epilogue_patterns import emit_channel_parameters, get_coefficients
from convlab.nn.passes.group import FusionGroup
from convlab.nn.passes.input_patterns import convert_upsampling
from convlab.nn.passes.linear_to_conv import rewrite_linears
from convlab.nn.passes.modes import get_autocast_state, get_modes
from convlab.nn.passes.nodes import (
    ADD_OPS,
    MUL_OPS,
    MatchedConvolution,
    aten,
    get_fake_value,
    get_op,
    may_be_mutated_later,
)
from convlab.nn.passes.report import FusionRow
from convlab.nn.passes.weight_folding import SCALE_SUFFIX, FoldedKey, WeightKey, fold_affine, needs_float32


def fuse_exported_graph(
    module: fx.GraphModule, stored: dict[WeightKey, Tensor]
) -> tuple[dict[str, WeightKey], list[FusionRow]]:
    """Replace each convolution of `module`, and the nodes that fuse with it, by one call of convlab.

    Reuses the folded weights in `stored`. Returns each folded weight's key by its name, and the report.
    The kernels for the example input are compiled now, since the first call would compile them one by one.
    """
    remove_identities(module.graph)
    rewrite_linears(module.graph, lambda node: True)
    context = _PassContext(module, ConstantEvaluator(module), compute_signatures(module, {}), stored, {}, [])
    rows = fuse_convolutions(module.graph, partial(_ConstantWeightGroup, context))
    precompile_kernels(context.calls)
    return context.keys, rows


class _PassContext(NamedTuple):
    module: fx.GraphModule
    constants: ConstantEvaluator
    signatures: dict[Any, str]
    stored: dict[WeightKey, Tensor]
    keys: dict[str, WeightKey]
    calls: list[CallDescription]


class _ConstantWeightGroup(FusionGroup):
    def __init__(self, context: _PassContext, node: fx.Node, call: MatchedConvolution, *rest: Any) -> None:
        super().__init__(node, call, *rest)
        self.context, self.constants = context, context.constants
        self.transposed_groups = call.arguments.groups if call.arguments.transposed else 0
        self.is_autocast = bool((dict(get_autocast_state()) | get_modes(node)).get(self.y.device.type))
        self.has_constant_weights = self.constants.is_constant(call.w, call.bias)
        if self.has_constant_weights:  # a parametrization such as weight norm is computed once, here
            operands = [self._get_uncast_operand(operand) for operand in (call.w, call.bias)]
            self.weight_signatures = [context.signatures.get(operand) for operand in operands]
            call.w, call.bias = map(self.constants.evaluate, operands)
        self.unscaled_w, self.weight_dtype = call.w, get_fake_value(call.w).dtype
        self.scale: Tensor | None = None  #: the product of the scales that are folded into `call.w`

    def _get_uncast_operand(self, operand: Any) -> Any:
        """A converted layer traces autocast as a cast. Without the cast, all graphs share the weight."""
        if self.is_autocast and self.nodes[0].target is OPERATOR and operand and get_op(operand) is aten.to:
            return operand.args[0] if get_fake_value(operand.args[0]).dtype == torch.float32 else operand
        return operand

    def fold_affine(self, node: fx.Node) -> bool:
        call, last = self.call, self.nodes[-1]
        coefficient_nodes = (other for other in node.all_input_nodes if other is not last)
        if not (self.has_constant_weights and self.constants.is_constant(*coefficient_nodes)):
            return False
        to_tensor = partial(torch.as_tensor, dtype=self.fold_dtype, device=call.w.device)
        affine = get_coefficients(node, last, lambda other: to_tensor(self.constants.evaluate(other)))
        scale, shift = (
            to_tensor(identity if value is None else value).expand(self.y.shape[1])
            for value, identity in zip(affine, (1, 0))
        )
        w, bias = fold_affine(call.w, call.bias, scale, shift, self.transposed_groups)
        if not w.is_meta and not (w.isfinite().all() and bias.isfinite().all()):
            return False  # infinite weights of both signs would sum to NaN
        call.w, call.bias, self.scale = w, bias, scale * (1 if self.scale is None else self.scale)
        inputs = fx.map_arg((node.args, node.kwargs), (self.context.signatures | {last: "y"}).__getitem__)
        self.weight_signatures.append(f"{node.target} {inputs}")
        return True

    def accepts_at_run_time(self, node: fx.Node) -> bool:
        """Without a compiler, a batch norm's coefficients take more launches than the batch norm."""
        return get_op(node) in ADD_OPS or (get_op(node) in MUL_OPS and not self.has_shift())

    def has_shift(self) -> bool:
        return self._is_bias_a_shift() or super().has_shift()

    def _is_bias_a_shift(self) -> bool:
        """Whether the folded bias is passed as `channel_shift`, which may be float32."""
        return self.scale is not None and (self.y.itemsize == 2 or self._has_separate_scale())

    def _has_separate_scale(self) -> bool:
        """Whether the scale stays in the epilogue, since a scaled weight would be rounded a second time."""
        if self.scale is None:
            return False
        key, stored = self._make_key("weight"), self.context.stored
        return key.get_scale_key() in stored if key in stored else self.weight_dtype.itemsize == 2

    def emit_call(self, graph: fx.Graph) -> fx.Node:
        call, modes = self.call, get_modes(self.nodes[0])
        w, bias, scale, is_upcast = self._register_weights(graph)
        bias, shift = (None, bias) if self._is_bias_a_shift() else (bias, None)
        parameters = emit_channel_parameters(self, graph, scale, shift)
        if self.upsampling_factors:  # in each call, so that the stored filter has the model's shape
            dtype = torch.float32 if is_upcast else self.y.dtype
            w, bias = convert_upsampling(self, w, bias, parameters, dtype)
        elif not (is_upcast or self.affine_steps or self.slope):
            self._record_call()
        operands = [call.x, w.node, None if bias is None else bias.node, call.residual]
        if is_upcast:
            operands = [x and graph.call_function(aten.to.dtype, (x, torch.float32)) for x in operands]
            modes = modes | {self.y.device.type: None}
        options = call.arguments._asdict()
        function = conv_transpose if options.pop("transposed") else conv
        options.update(residual=operands.pop(), residual_scale=call.residual_scale, algorithm=call.algorithm)
        defaults = Arguments._field_defaults | {"residual_scale": 1}
        kwargs = {
            name: value for name, value in options.items() if not _equals_all(value, defaults.get(name))
        }
        for name, parameter in parameters.items():
            kwargs[name] = (parameter.float() if is_upcast else parameter).node
        node = graph.call_function(function, tuple(operands), kwargs)
        node.meta = self.nodes[-1].meta | {"modes": modes}
        if is_upcast:
            node = graph.call_function(aten.to.dtype, (node, torch.float16))
        elif self._needs_private_result():
            node = graph.call_function(clone_if_requires_grad, (node,))
        else:
            return node
        node.meta = self.nodes[-1].meta
        return node

    def _needs_private_result(self) -> bool:
        """For backward, a fused ReLU6 or LeakyReLU saves its result, whereas PyTorch's saves its input."""
        arguments = self.call.arguments
        saves_result = (arguments.activation or "").startswith(("relu6", "leaky_relu"))
        return (
            saves_result and not arguments.residual_after_activation and may_be_mutated_later(self.nodes[-1])
        )

    def _record_call(self) -> None:
        """Describe the call for the example input, unless a size is data-dependent."""
        call, dtype, is_shift = self.call, to_spec(self.y).dtype, self._is_bias_a_shift()
        fakes = map(get_fake_value, (call.x, call.w, None, None if is_shift else call.bias, call.residual))
        specs = tuple(spec and replace(concretize_spec(spec), dtype=dtype) for spec in map(to_spec, fakes))
        if is_shift:
            vector = to_spec(call.bias)
            specs += None, None, vector if self._has_separate_scale() else None, vector, None
        if not any(None in spec.shape for spec in specs if spec):
            description = CallDescription(
                str(self.y.device), "forward", call.arguments, call.algorithm, specs
            )
            self.context.calls.append(description)

    def _register_weights(self, graph: fx.Graph) -> tuple[Any, Any, Any, bool]:
        """Proxies of the weight, the bias and the scale, and whether the layer must run in float32."""
        w, bias, scale, is_upcast = self.call.w, self.call.bias, None, False
        if self.has_constant_weights:
            key, has_scale = self._make_key("weight"), self._has_separate_scale()
            w = self._register(self.unscaled_w if has_scale else w, key, self._make_name("weight"))
            if bias is not None:
                bias = self._register(bias, self._make_key("bias"), self._make_name("bias"))
            if has_scale:
                scale = self._register(self.scale, key.get_scale_key(), w.target + SCALE_SUFFIX)
            tensor = getattr(self.context.module, w.target)
            is_upcast = self.y.dtype == torch.float16 and (
                needs_float32(tensor, key, torch.float16)
                if self.is_autocast
                else tensor.dtype != torch.float16
            )
        tracer = fx.proxy.GraphAppendingTracer(graph)
        w, bias, scale = (node and fx.Proxy(node, tracer) for node in (w, bias, scale))
        return w, bias, scale, is_upcast

    def _make_key(self, role: str) -> FoldedKey:
        return FoldedKey(f"{role} {self.weight_signatures}", self.scale is not None, self.transposed_groups)

    def _make_name(self, role: str) -> str:
        layer_path, _ = [("", None), *self.nodes[0].meta.get("nn_module_stack", {}).values()][-1]
        name = re.sub(r"\W", "_", "_".join(filter(None, ["fused", *layer_path.split(".")[1:], role])))
        while hasattr(self.context.module, name):
            name += "_"
        return name

    def _register(self, value: Any, key: FoldedKey, name: str) -> Any:
        """Make the stored tensor for `key`, or else `value`, a parameter. Returns its node."""
        if (tensor := self.context.stored.get(key)) is None:
            dtype = torch.float32 if needs_float32(value, key, self.weight_dtype) else self.weight_dtype
            tensor = nn.Parameter(value.to(dtype, copy=value is self.unscaled_w and key.is_scaled), False)
        self.context.module.register_parameter(name, tensor)  # type: ignore[arg-type]
        self.context.keys[name] = key
        return self.context.module.graph.get_attr(name)


def clone_if_requires_grad(y: Tensor) -> Tensor:
    """Protect a result that backward reads from writes in place. Saved models refer to this function."""
    return y.clone() if y.requires_grad else y


def _equals_all(value: Any, scalar: Any) -> bool:
    return all(_equals_all(item, scalar) for item in value) if isinstance(value, tuple) else value == scalar
