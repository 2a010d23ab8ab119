"""`FusionGroup`: a convolution, and the neighboring nodes that one call can compute with it."""

from typing import Any

import torch
from torch import fx

from convlab.nn.passes import nodes
from convlab.nn.passes.modes import get_modes
from convlab.nn.passes.nodes import get_fake_value, get_mutated_storages, get_storages

_CONVLAB_NAMES = ("conv", "conv_transpose", "convolve")


class FusionGroup:
    """The patterns add to `call` and `nodes`. A subclass prepares the weights, and emits the call.

    Each of `nodes` is the only user of the previous one. The call takes the position of the last.
    """

    def __init__(self, node: fx.Node, call: nodes.MatchedConvolution, input_storages: set[int]) -> None:
        self.nodes, self.call, self._input_storages = [node], call, input_storages
        self.y, self.w_shape = get_fake_value(node), get_fake_value(call.w).shape
        self.rank = len(self.w_shape) - 2
        self.is_batched = self.y.dim() == self.rank + 2
        #: The dtype in which coefficients and weights are computed.
        self.fold_dtype = torch.promote_types(self.y.dtype, torch.float32)
        #: The nodes that scale or shift the result at run time, each with its predecessor.
        self.affine_steps: list[tuple[fx.Node, fx.Node]] = []
        self.slope: fx.Node | None = None  #: of a PReLU
        self.upsampling_factors: tuple[int, ...] = ()

    def fold_affine(self, node: fx.Node) -> bool:
        """Fold the scale and shift that `node` applies into the weights at once, if that is possible."""
        return False

    def accepts_at_run_time(self, node: fx.Node) -> bool:
        """Whether it is worth computing the scale and shift of `node` in each call."""
        return True

    def has_shift(self) -> bool:
        """Whether the call has a `channel_shift` so far."""
        return any(nodes.get_op(node) not in nodes.MUL_OPS for node, _ in self.affine_steps)

    def emit_call(self, graph: fx.Graph) -> fx.Node:
        """Insert the nodes that compute the value of the last of `nodes`, and return the last one."""
        raise NotImplementedError

    def find_stop_reason(self) -> str | None:
        """Why no pattern may fuse the user of the last node, or None."""
        last = self.nodes[-1]
        if len(last.users) != 1:
            return f"the result has {len(last.users)} users"
        (user,) = last.users
        name = nodes.get_name(user)
        if user.op == "output":
            return "the end of the graph"
        if name in _CONVLAB_NAMES or nodes.match_convolution(user):
            return "another convolution reads the result"
        if not nodes.get_op(user) or user.meta.get("is_opaque") or "out" in user.kwargs:
            return f"{name} is not an epilogue step"
        if not nodes.has_same_shape_and_dtype(user, last):
            return f"{name} changes the shape or dtype"
        if get_modes(user).get("grad") != get_modes(last).get("grad"):
            return f"{name} runs in another grad mode"
        if self.is_mutated_between(last, user, self.call.x):
            return f"an operand may be modified before {name}"
        return None

    def is_mutated_between(self, first: fx.Node, last: fx.Node, x: fx.Node) -> bool:
        """Whether a node strictly between `first` and `last` may write to `x` or to another operand."""
        operands: list[Any] = [x, self.call.w, self.call.bias, self.call.residual, self.slope]
        operands += [
            other for node, y in self.affine_steps for other in node.all_input_nodes if other is not y
        ]
        storages = get_storages(*(operand for operand in operands if isinstance(operand, fx.Node)))
        # Inputs may alias at run time: views of one tensor, or a buffer that an earlier call returned.
        if storages & self._input_storages:
            storages |= self._input_storages
        while (first := first.next) is not last:
            if first.meta.get("is_opaque") or storages & get_mutated_storages(first):
                return True
        return False
