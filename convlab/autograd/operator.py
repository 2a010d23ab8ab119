"""`torch.ops.convlab.convolve`: one pass with its epilogue, as a node of a compiled or exported graph."""

from importlib import import_module
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from convlab.activations import check_activation
from convlab.autograd.rules import Operand, replace_unread_with_spec, to_spec
from convlab.devices import torch_internals
from convlab.geometry import Arguments, ChannelParameters, ConvError, Options, Spec, make_problem
from convlab.geometry.arguments import is_result_channels_last
from convlab.geometry.epilogue import NO_CHANNEL_PARAMETERS
from convlab.geometry.layouts import innermost_first
from convlab.geometry.sizes import Shape, expand_to_rank, make_axes
from convlab.runtime import dispatch

library = torch.library.Library("convlab", "DEF")

# The operand that a backward pass does not read is None, and `unread_*` give its shape and strides.
library.define(
    "convolve(Tensor? x, Tensor? w, Tensor? dy, Tensor? bias, Tensor? residual, "
    "SymInt[] unread_shape, SymInt[] unread_strides, int[] stride, int[] before, int[] after, "
    "int[] dilation, int groups, bool flip, bool transposed, int[] output_padding, str? activation, "
    "float scale, str? algorithm, Tensor? channel_scale=None, Tensor? channel_shift=None, "
    "Tensor? slope=None, bool residual_after_activation=False) -> Tensor"
)
OPERATOR = torch.ops.convlab.convolve.default
PARAMETERS_INDEX = 18  #: of `channel_scale` in the schema


def convolve(
    direction: str,
    arguments: Arguments,
    operands: Any,
    scale: float,
    algorithm: str | None,
    parameters: ChannelParameters = NO_CHANNEL_PARAMETERS,
) -> Tensor:
    """Call the operator on (x, w, dy, bias, residual)."""
    x, w, *others = operands
    settings = pack_settings(arguments, w.shape, scale, algorithm, parameters)
    x, w = replace_unread_with_spec(direction, x, w)
    unread = next((operand for operand in (x, w) if isinstance(operand, Spec)), Spec((), (), ""))
    tensors = (None if operand is unread else operand for operand in (x, w, *others))
    return OPERATOR(*tensors, unread.shape, unread.strides, *settings)


def pack_settings(
    arguments: Arguments,
    w_shape: Shape,
    scale: float = 1.0,
    algorithm: str | None = None,
    parameters: ChannelParameters = NO_CHANNEL_PARAMETERS,
) -> tuple[Any, ...]:
    """The operator's arguments from `stride` on, each normalized for its schema."""
    axes = make_axes(w_shape[2:], arguments.stride, arguments.padding, arguments.dilation)
    _, stride, dilation, before, after, _ = zip(*axes)
    is_extended = arguments.residual_after_activation or any(each is not None for each in parameters)
    return (
        *(stride, tuple(map(int, before)), tuple(map(int, after)), dilation),
        *(int(arguments.groups), bool(arguments.flip), bool(arguments.transposed)),
        expand_to_rank("output_padding", arguments.output_padding, len(axes), minimum=0),
        *(arguments.activation, float(scale), algorithm),
        *((*parameters, arguments.residual_after_activation) if is_extended else ()),
    )


def unpack_arguments(x: Any, w: Any, dy: Any, bias: Any, residual: Any, *rest: Any) -> tuple[Any, ...]:
    """Returns (direction, arguments, x, w, dy, bias, residual, scale, algorithm, parameters).

    The last is `ChannelParameters` or None. PyTorch omits trailing arguments that have their default values.
    """
    shape, strides, stride, before, after, dilation, groups, flip, transposed, output_padding = rest[:10]
    activation, scale, algorithm = rest[10:13]
    geometry = tuple(stride), tuple(zip(before, after)), tuple(dilation)
    arguments = Arguments(*geometry, groups, flip, transposed, tuple(output_padding), activation, *rest[16:])
    parameters = ChannelParameters(*rest[13:16]) if any(each is not None for each in rest[13:16]) else None
    others = dy, bias, residual, scale, algorithm, parameters
    if dy is None:
        return "forward", arguments, x, w, *others
    unread = Spec(tuple(shape), tuple(strides), str(dy.dtype).removeprefix("torch."))
    if x is None:
        return "backward_input", arguments, unread, w, *others
    return "backward_weight", arguments, x, unread, *others


def check_operands(direction: str, arguments: Arguments, *arrays: Operand) -> None:
    """Validate a call on fake or meta tensors. `arrays` are in the order of `ConvOperands`."""
    check_activation(arguments.activation)
    # Not `get_common_device`: a fake CUDA tensor may be traced on a machine that has no GPU.
    names = {str(array.device) for array in arrays if isinstance(array, Tensor)}
    if len(names) > 1:
        raise ConvError(f"the tensors are on {' and '.join(sorted(names))}.\nMove them to one device.")
    specs = [spec and concretize_spec(spec) for spec in map(to_spec, arrays)]
    make_problem(direction, arguments, *specs, options=Options(), device=names.pop(), library="torch")


def concretize_spec(spec: Spec) -> Spec:
    """`spec` with the hint of each SymInt. Comparing the SymInts themselves would add guards to the graph."""
    map_leaves = torch_internals.pytree.tree_map_only
    shape, strides = map_leaves(torch.SymInt, lambda size: size.node.hint, (spec.shape, spec.strides))
    return Spec(shape, strides, spec.dtype)


def _run_operator(*operator_args: Any) -> Tensor:
    """The operator's kernel for real tensors."""
    *call, scale, algorithm, parameters = unpack_arguments(*operator_args)
    with torch_internals.disable_autocast():
        return dispatch.run_pass(*call, None, scale, algorithm, parameters)  # type: ignore[call-arg]


def make_fake_result(*operator_args: Any) -> Tensor:
    """The operator's kernel for fake and meta tensors."""
    if torch_internals.is_inductor_imported():  # importing it here would take seconds
        import_module("convlab.autograd.lowering")
    direction, arguments, x, w, dy, *_ = unpack_arguments(*operator_args)
    if direction == "forward":
        source, shape = x, arguments.output_shape(x.shape, w.shape)
    else:
        source, shape = dy, x.shape if direction == "backward_input" else w.shape
    channels_last = is_result_channels_last(to_spec(x), to_spec(w), str(source.device))
    order = innermost_first(len(shape), channels_last)[::-1]
    return torch.empty_permuted(shape, order, dtype=source.dtype, device=source.device)


def _count_flops(*operator_args: Any, out_val: Tensor) -> int:
    _, arguments, x, w, dy, *_ = unpack_arguments(*operator_args)
    positions = x if arguments.transposed else out_val if dy is None else dy
    return 2 * prod(positions.shape) * prod(w.shape[1:])


library.impl("convolve", _run_operator, "CompositeExplicitAutograd")
torch.library.register_fake(OPERATOR, make_fake_result, lib=library)
register_flop_formula(OPERATOR.overloadpacket, get_raw=True)(_count_flops)
