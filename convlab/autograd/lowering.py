"""Inductor's lowering of the operator: it selects the layouts, and generates code that runs a `CompiledCall`.

Without it Inductor would call the operator through the dispatcher, in the layouts of eager mode.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor, fx

from convlab.autograd.compiled_call import UNREAD_INDICES, CallDescription, CompiledCall
from convlab.autograd.concatenation import redirect_to_concatenation, set_concatenation_layout
from convlab.autograd.operator import OPERATOR, PARAMETERS_INDEX, concretize_spec, unpack_arguments
from convlab.autograd.rules import to_spec
from convlab.devices.torch_internals import inductor_config, inductor_ir, inductor_lowering, inductor_state
from convlab.geometry import Arguments, Spec
from convlab.geometry.layouts import innermost_first
from convlab.geometry.spec import MAX_ALIGNMENT
from convlab.runtime.operands import BIAS, CHANNEL_PARAMETERS, OUT, W

#: A dense layer with this many input or output channels runs on tensor cores, which prefer channels-last.
MIN_CHANNELS_FOR_RELAYOUT = 16


class ConvolutionKernel(inductor_ir.ExternKernelOut):
    """The IR node of one pass. `operands` are in the order of `ConvOperands`, with None for the result."""

    def __init__(self, layout: Any, operands: list[Any], call: CallDescription, scale: float) -> None:
        super().__init__(layout, [operand for operand in operands if operand is not None])
        self.input_indices = [index for index, operand in enumerate(operands) if operand is not None]
        self.call, self.scale, self.python_kernel_name = call, scale, f"convlab_{self.get_name()}"

    def codegen(self, wrapper: Any) -> None:
        """Define the `CompiledCall` in the generated module. The layouts are final only now."""
        buffers = dict(zip(self.input_indices, self.inputs))
        buffers[OUT] = buffers[UNREAD_INDICES.get(self.call.direction, OUT)] = self
        specs = tuple(_get_spec(buffers[i]) if i in buffers else None for i in range(len(self.call.specs)))
        extents = [n for buffer in buffers.values() for n in (*buffer.get_size(), *buffer.get_stride())]
        is_static = not any(getattr(extent, "free_symbols", None) for extent in extents)
        for cls in (Arguments, CallDescription, CompiledCall, Spec):
            wrapper.add_import_once(f"from {cls.__module__} import {cls.__name__}")
        arguments = f"{self.call._replace(specs=specs)!r}, float('{self.scale}'), {is_static}"
        wrapper.header.writeline(f"{self.python_kernel_name} = CompiledCall({arguments})")
        super().codegen(wrapper)


def _get_spec(buffer: Any) -> Spec:
    """With symbolic sizes, the spec for the example input."""
    layout, get_hints = buffer.get_layout(), inductor_state.graph.sizevars.optimization_hints
    if isinstance(layout, inductor_ir.NonOwningLayout):  # a slice of a concatenation
        layout = layout.view.get_layout()
    (offset,), dtype = get_hints([layout.offset]), buffer.get_dtype()
    shape, strides = tuple(get_hints(layout.size)), tuple(get_hints(layout.stride))
    return Spec(
        shape, strides, str(dtype).removeprefix("torch."), gcd(offset * dtype.itemsize, MAX_ALIGNMENT)
    )


@inductor_lowering.register_lowering(OPERATOR, type_promotion_kind=None)
def lower_convolution(*operator_args: Any) -> Any:
    graph = inductor_state.graph
    if graph.cpp_wrapper or graph.fx_wrapper:  # these cannot call a Python object
        return inductor_lowering.fallback_handler(OPERATOR)(*operator_args)
    node, result = graph.current_node, graph.current_node.meta["val"]
    direction, arguments, *fakes, scale, algorithm, fake_parameters = unpack_arguments(
        *_get_fake_arguments(node)
    )
    is_relayout = result.dim() in _select_channels_last_ranks(graph)
    # In the order of `ConvOperands`: `out` and `w_scale` precede the channel parameters.
    operands, fakes = [*operator_args[:OUT], None], [*fakes, None]
    if fake_parameters:
        operands += [None, *operator_args[PARAMETERS_INDEX : PARAMETERS_INDEX + 3], None, None]
        fakes += [None, *fake_parameters]
    operands = [
        None if operand is None else _realize_operand(operand, fake, is_relayout)
        for operand, fake in zip(operands, fakes)
    ]
    for operand in (operands[W], operands[BIAS], *operands[CHANNEL_PARAMETERS]):
        if operand is not None:
            _fuse_horizontally(operand)
    sizes = [size.node.expr if isinstance(size, torch.SymInt) else size for size in result.shape]
    order = innermost_first(result.dim(), is_relayout or _is_channels_last(result))
    layout = inductor_ir.FlexibleLayout(result.device, result.dtype, sizes, order)
    if not redirect_to_concatenation(node, order):
        layout = inductor_ir.FixedLayout(layout.device, layout.dtype, layout.size, layout.stride)
    call = CallDescription(str(result.device), direction, arguments, algorithm, (None,) * len(operands))
    return inductor_ir.TensorBox.create(ConvolutionKernel(layout, operands, call, scale))


def _get_fake_arguments(node: fx.Node) -> Any:
    return fx.map_arg(node.args, lambda argument: argument.meta["val"])


def _is_channels_last(fake: Tensor) -> bool:
    """Whether the channels are innermost, for the example's sizes."""
    spec = concretize_spec(to_spec(fake))
    return spec.shape[1] != 1 and spec.strides[1] == 1


def _realize_operand(operand: Any, fake: Tensor, is_relayout: bool) -> Any:
    """Store `operand` in a buffer. An image or a filter is copied only if it is in the other layout."""
    operand = inductor_ir.ExternKernel.realize_input(operand)
    # Fixing the strides of another pass's flexible result would prevent its redirection.
    is_redirectable = isinstance(getattr(operand, "data", None), ConvolutionKernel) and isinstance(
        operand.get_layout(), inductor_ir.FlexibleLayout
    )
    if fake.dim() > 2 and not is_redirectable:
        fill_order = innermost_first(fake.dim(), is_relayout or _is_channels_last(fake))
        stride_order = [fill_order.index(dim) for dim in range(fake.dim())]
        operand = inductor_ir.ExternKernel.require_stride_order(operand, stride_order)
    return operand


def _fuse_horizontally(operand: Any) -> None:
    """If `operand` is a pointwise function of the graph's inputs, compute it in one kernel with the others.

    These are weight casts and batch norm coefficients. A kernel for each would cost as many launches as the
    convolutions do, and caching them would make them stale after a write through `.data`.
    """
    graph = inductor_state.graph
    buffer = graph.try_get_buffer(operand.get_name())
    if not (
        isinstance(buffer, inductor_ir.ComputedBuffer) and isinstance(buffer.data, inductor_ir.Pointwise)
    ):
        return
    reads, name = set(buffer.get_read_names()), buffer.get_operation_name()
    is_independent = reads <= {*graph.graph_inputs, *graph.constants} and not reads & set(
        graph.mutated_inputs
    )
    is_static = not any(getattr(size, "free_symbols", None) for size in buffer.get_size())
    is_supported = graph.has_feature(buffer.get_device(), inductor_ir.BackendFeature.FOREACH)
    if (
        is_independent
        and is_static
        and is_supported
        and not any(name in each for each in graph.lists.values())
    ):
        graph.lists.setdefault(f"convlab_operands_{buffer.get_device()}", []).append(name)


def _select_channels_last_ranks(graph: Any) -> set[int]:
    """The tensor ranks for which all of the graph's passes run channels-last, whatever the eager layout.

    This replaces Inductor's layout optimization, which considers only ATen's convolutions.
    """
    if (ranks := graph.module.meta.get("convlab_channels_last_ranks")) is not None:
        return ranks
    ranks, shapes = set(), set()
    for node in (nodes := graph.module.graph.find_nodes(op="call_function", target=OPERATOR)):
        _, _, x, w, dy, *_ = unpack_arguments(*_get_fake_arguments(node))
        result = node.meta["val"]
        is_static = all(isinstance(size, int) for size in (*x.shape, *w.shape))
        channels = concretize_spec(to_spec(w)).shape[:2]
        is_wide = min(channels) > 1 and max(channels) >= MIN_CHANNELS_FOR_RELAYOUT
        # Inductor can change the layout of a tensor that is saved for backward only if it is static and 4-D.
        can_relayout = graph.is_inference or (is_static and result.dim() == 4)
        uses_tensor_cores = is_wide and result.is_cuda and result.dtype != torch.float64
        if can_relayout and (uses_tensor_cores or inductor_config.force_layout_optimization):
            ranks.add(result.dim())
        shapes |= {str(tuple(each.shape)) for each in (x, w, dy, result) if each is not None}
    ranks = ranks if inductor_config.layout_optimization else set()
    graph.module.meta["convlab_channels_last_ranks"] = ranks
    for node in nodes:
        if (x := node.args[0]) and x.meta["val"].dim() in ranks and not _is_channels_last(x.meta["val"]):
            set_concatenation_layout(x, innermost_first(x.meta["val"].dim(), channels_last=True))
    if 4 in ranks:
        for node in graph.module.graph.nodes:
            if isinstance(value := node.meta.get("val"), Tensor) and str(tuple(value.shape)) in shapes:
                graph.nodes_prefer_channels_last.add(node)
    return ranks
