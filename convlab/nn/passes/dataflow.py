"""Dataflow analyses of an ATen graph: value numbering and constant propagation."""

import hashlib
import zlib
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from convlab.nn.passes import nodes
from convlab.nn.passes.modes import get_modes, wrap_in_modes
from convlab.nn.passes.nodes import SYMBOLIC_TYPES, aten, get_mutated_storages, get_op, get_storages

#: These return their input if it needs no conversion.
_CONVERSION_OPS = {aten.to, aten.type_as, aten.contiguous}


def compute_checksum(tensor: Tensor) -> int:
    if tensor.is_meta:
        return 0
    flat = tensor.detach().to_dense().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.resolve_conj().view(torch.uint8).numpy())  # type: ignore[arg-type]


def _label_attribute(module: fx.GraphModule, path: str) -> str:
    """Identify a get_attr target across the graphs of one model. Export names constants arbitrarily."""
    if path in module.meta["model_tensors"]:
        return path
    constant = attrgetter(path)(module)
    return f"{constant.shape} {compute_checksum(constant)}" if isinstance(constant, Tensor) else "subgraph"


def compute_signatures(module: fx.GraphModule, input_labels: dict[fx.Node, Any]) -> dict[Any, Any]:
    """Value numbering: nodes have equal signatures if they apply the same operations to the same inputs.

    `input_labels` has the signatures of the placeholders. That of a number is its value in the example.
    `module.meta["model_tensors"]` has the paths of the model's parameters and buffers.
    """
    signatures: dict[Any, Any] = {}
    last_writes: dict[int, str] = {}

    def read_signature(node: fx.Node) -> Any:
        writes = sorted(last_writes[storage] for storage in get_storages(node) & last_writes.keys())
        return f"{signatures[node]} after {writes}" if writes else signatures[node]

    for node in module.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), read_signature)
        is_number = isinstance(value := nodes.get_fake_value(node), SYMBOLIC_TYPES)
        if node.op == "placeholder":
            signatures[node] = input_labels.get(node, "")
        elif node.op == "get_attr":
            signatures[node] = _label_attribute(module, node.target)
        elif is_number and nodes.get_hint(value) is not None:
            signatures[node] = nodes.get_hint(value)
        elif is_number and not any(isinstance(argument, str) for argument in args):
            signatures[node] = args[0] if get_op(node) is aten.item else node.target(*args)
        elif get_op(node) in _CONVERSION_OPS and get_storages(node) == get_storages(node.args[0]):
            signatures[node] = signatures[node.args[0]]
        else:
            if str(node.target).startswith("aten.new_"):  # these read only the dtype and device of `self`
                args = args[1:]
            signatures[node] = hashlib.sha256(f"{node.target} {args} {kwargs}".encode()).hexdigest()
            last_writes |= dict.fromkeys(get_mutated_storages(node), signatures[node])
    return signatures


class ConstantEvaluator:
    """Finds the nodes that depend only on tensors that the graph never mutates, and evaluates them lazily."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        mutated_storages: set[int] = set().union(*map(get_mutated_storages, module.graph.nodes))
        self._nodes: set[fx.Node] = set()
        self._values: dict[fx.Node, Any] = {}
        for node in module.graph.nodes:
            is_pure = get_op(node) and torch.Tag.nondeterministic_seeded not in node.target.tags
            is_foldable = is_pure and self._nodes.issuperset(node.all_input_nodes)
            if (node.op == "get_attr" or is_foldable) and not get_storages(node) & mutated_storages:
                self._nodes.add(node)

    def is_constant(self, *operands: Any) -> bool:
        return all(operand in self._nodes for operand in operands if isinstance(operand, fx.Node))

    def evaluate(self, operand: Any) -> Any:
        if not isinstance(operand, fx.Node):
            return operand
        if operand.op == "get_attr":
            return attrgetter(str(operand.target))(self._module)
        if operand not in self._values:
            args, kwargs = fx.map_arg((operand.args, operand.kwargs), self.evaluate)
            self._values[operand] = wrap_in_modes(operand.target, get_modes(operand))(*args, **kwargs)
        return self._values[operand]
