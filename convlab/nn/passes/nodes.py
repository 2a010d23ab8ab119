"""Queries on one node of an ATen graph: its operator, arguments, fake value, aliasing and pattern."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from convlab.autograd import traced
from convlab.autograd.operator import OPERATOR, check_operands, concretize_spec, unpack_arguments
from convlab.autograd.rules import to_spec
from convlab.devices import torch_internals
from convlab.devices.torch_internals import get_schema_arguments, get_storage_id, pytree
from convlab.geometry import FLOAT_ITEM_SIZES, Arguments, ConvError

aten = torch.ops.aten

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)

ADD_OPS, MUL_OPS = (aten.add, aten.add_), (aten.mul, aten.mul_)
_CONV_OPS = {aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution}
_CONV_TRANSPOSE_OPS = {aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d}


@dataclass
class MatchedConvolution:
    """One call of `conv` or `conv_transpose`. An operand is a node, or a tensor after constant folding."""

    arguments: Arguments
    x: Any
    w: Any
    bias: Any = None
    residual: Any = None
    residual_scale: float = 1.0
    algorithm: str | None = None


def get_op(node: fx.Node) -> Any:
    """The overload packet of the node's operator, such as `aten.add`, or None if it calls no operator."""
    return getattr(node.target, "overloadpacket", None)


def get_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of an operator node by their names in the schema, including defaults."""
    defaults = {argument.name: argument.default_value for argument in get_schema_arguments(node.target)}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def get_fake_value(node: Any) -> Any:
    """The fake tensor or symbol that tracing recorded for `node`. Any other argument is returned as it is."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def get_hint(number: Any) -> Any:
    """The value of a symbol for the example input, or None if it is data-dependent."""
    return number.node.hint if isinstance(number, SYMBOLIC_TYPES) else number


def get_name(node: fx.Node) -> str:
    """The name of the node's operator, function or method, for messages."""
    return getattr(get_op(node) or node.target, "__name__", str(node.target)).removesuffix("_")


def depends_on_dynamic_size(node: fx.Node) -> bool:
    """Whether `node` is a number that is computed from a symbolic integer, such as `1 / x.shape[-1]`."""
    value = get_fake_value(node)
    return isinstance(value, SYMBOLIC_TYPES) and any(each.is_integer for each in value.node.expr.free_symbols)


def specialize_numbers(arguments: Any) -> Any:
    """`arguments` with a number for each node, which adds guards. None for a tensor or unknown number."""
    symbols = [get_fake_value(leaf) for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, fx.Node)]
    if not all(isinstance(symbol, SYMBOLIC_TYPES) and get_hint(symbol) is not None for symbol in symbols):
        return None
    return pytree.tree_map_only(fx.Node, lambda n: type(get_hint(n.meta["val"]))(n.meta["val"]), arguments)


def has_same_shape_and_dtype(node: fx.Node, reference: fx.Node) -> bool:
    """Shapes are compared as strings, since comparing symbols would add guards on the example's sizes."""
    x, y = get_fake_value(node), get_fake_value(reference)
    return isinstance(x, Tensor) and (str(x.shape), x.dtype) == (str(y.shape), y.dtype)


def get_dim_order(node: Any) -> list[int]:
    """The dimensions of size other than 1, by increasing stride, at the example's sizes."""
    spec = concretize_spec(to_spec(get_fake_value(node)))
    return sorted((dim for dim, size in enumerate(spec.shape) if size != 1), key=spec.strides.__getitem__)


def get_memory_format(fake: Tensor) -> torch.memory_format | None:
    """PyTorch's name for the layout of a batch of images, if it has one."""
    spec = concretize_spec(to_spec(fake))
    if None in spec.shape:  # a data-dependent size
        return None
    if spec.channels_last:
        return torch.channels_last if fake.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format if spec.is_packed(channels_last=False) else None


def get_outputs(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def get_storages(*nodes: Any) -> set[int]:
    """The IDs of the storages of the nodes' results. Two results alias if their sets intersect."""
    leaves = pytree.tree_leaves(list(map(get_fake_value, nodes)))
    return {get_storage_id(leaf) for leaf in leaves if isinstance(leaf, Tensor)}


def get_mutated_storages(node: fx.Node) -> set[int]:
    """The IDs of the storages that `node` writes in place."""
    if isinstance(node.target, torch_internals.HigherOrderOperator):  # its subgraph may mutate any input
        return get_storages(*node.all_input_nodes)
    if not get_op(node):
        return set()
    schema, arguments = get_schema_arguments(node.target), get_arguments(node)
    names = [argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write]
    if arguments.get("training") or arguments.get("use_input_stats"):  # the norms' schemas omit this write
        names += ["running_mean", "running_var"]
    return get_storages(*pytree.tree_leaves(list(map(arguments.get, names))))


def may_be_mutated_later(node: fx.Node) -> bool:
    """Whether a later node writes to the result of `node`, or the graph returns it, or a view of it."""
    storages = get_storages(node)
    return any(
        user.op == "output"
        or storages & get_mutated_storages(user)
        or (storages & get_storages(user) and may_be_mutated_later(user))
        for user in node.users
    )


def add_node(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a call of `target`, and compute its fake value from those of its arguments."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), get_fake_value)
    with torch_internals.disable_autocast(), torch_internals.enable_python_dispatcher():
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def is_supported(direction: str, arguments: Arguments, operands: Sequence[Any]) -> bool:
    """Whether convlab can run a pass on the fake (x, w, dy, bias), with sizes that are not data-dependent."""
    sizes = [size for operand in operands if operand is not None for size in operand.shape]
    if None in map(get_hint, sizes):
        return False
    try:
        check_operands(direction, arguments, *operands)
    except ConvError:
        return False
    return True


def match_convolution(node: fx.Node) -> MatchedConvolution | None:
    """The forward convolution that `node` computes, if convlab supports its dtype."""
    if node.meta.get("is_opaque") or get_fake_value(node) is None:
        return None
    if node.target is OPERATOR or node.target is traced.call:  # as export and Dynamo record `conv`
        call: Any = (*node.args[:9], node.args[9:] or None)
        if node.target is OPERATOR:
            call = unpack_arguments(*get_arguments(node).values())
        direction, fields, x, w, _, *epilogue, parameters = call
        is_match = direction == "forward" and parameters is None
        return MatchedConvolution(Arguments(*fields).to_hashable(), x, w, *epilogue) if is_match else None
    if get_op(node) not in _CONV_OPS | _CONV_TRANSPOSE_OPS:
        return None
    if str(get_fake_value(node).dtype).removeprefix("torch.") not in FLOAT_ITEM_SIZES:
        return None
    values = get_arguments(node)
    transposed = values.get("transposed", get_op(node) in _CONV_TRANSPOSE_OPS)
    geometry = {name: values[name] for name in ("stride", "padding", "dilation", "groups")}
    output_padding = values["output_padding"] if transposed else 0
    arguments = Arguments(**geometry, transposed=transposed, output_padding=output_padding)
    return MatchedConvolution(arguments.to_hashable(), values["input"], values["weight"], values["bias"])
