"""A convlab convolution in PyTorch's own operators (ATen).

It serves models that are exported to run without convlab, the benchmark's and the profiler's baseline, and
the "torch" algorithm.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from convlab.activations import apply_epilogue, parse_activation
from convlab.geometry import Arguments, ChannelParameters, Shape
from convlab.geometry.epilogue import NO_CHANNEL_PARAMETERS
from convlab.geometry.sizes import expand_to_rank, make_axes

#: f(z, *constants), in operators that PyTorch can export, and differentiate to any order.
TORCH_ACTIVATIONS: dict[Any, Callable[..., Tensor]] = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "sigmoid": torch.sigmoid,
    "hswish": F.hardswish,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "mish": F.mish,
    "tanh": torch.tanh,
    "hsigmoid": lambda z: (F.hardtanh(z, -3, 3) + 3) / 6,  # F.hardsigmoid has no second derivative
    "leaky_relu": F.leaky_relu,
    "prelu": lambda z, slope: z * torch.where(z > 0, 1, slope),  # F.prelu takes no per-sample slope
    "elu": F.elu,
    "clamp": torch.clamp,
    "hardtanh": F.hardtanh,
}


def get_torch_activation(activation: str | None) -> Any:
    """The function f(z), or for PReLU f(z, slope). None if `activation` is None."""
    if activation is None:
        return None
    name, constants = parse_activation(activation)
    function = TORCH_ACTIVATIONS[name]
    return (lambda z: function(z, *constants)) if constants else function


class AtenGeometry(NamedTuple):
    """The arguments that `torch.convolution` and `aten.convolution_backward` take after the bias."""

    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    def compute_gradient(self, direction: str, x: Tensor, w: Tensor, dy: Tensor) -> Tensor:
        """dx for "backward_input" or dw for "backward_weight", by the call that PyTorch's autograd makes."""
        is_weight = direction == "backward_weight"
        mask = not is_weight, is_weight, False
        return torch.ops.aten.convolution_backward.default(dy, x, w, None, *self, mask)[is_weight]


class AtenConvolution:
    """ATen has only symmetric padding, no flip and no epilogue beyond a bias: the rest are separate calls."""

    def __init__(self, arguments: Arguments, kernel: Sequence[int]) -> None:
        axes = make_axes(kernel, arguments.stride, arguments.padding, arguments.dilation)
        _, stride, dilation, before, after, _ = zip(*axes)
        output_padding = expand_to_rank("output_padding", arguments.output_padding, len(kernel), minimum=0)
        symmetric, transposed, groups = tuple(map(min, before, after)), arguments.transposed, arguments.groups
        self.arguments, self.rank = arguments, len(kernel)
        self.geometry = AtenGeometry(stride, symmetric, dilation, transposed, output_padding, groups)
        self._extra_padding = [side - min(pair) for pair in reversed([*zip(before, after)]) for side in pair]

    def forward(
        self,
        x: Tensor,
        w: Tensor,
        bias: Any,
        residual: Any,
        scale: float = 1.0,
        parameters: ChannelParameters = NO_CHANNEL_PARAMETERS,
    ) -> Tensor:
        stride, padding, dilation, transposed, output_padding, groups = self.geometry
        w = w.flip(list(range(2, self.rank + 2))) if self.arguments.flip else w
        if transposed:
            convolve = getattr(F, f"conv_transpose{self.rank}d")
            y = self._pad(convolve(x, w, bias, stride, padding, output_padding, groups, dilation), sign=-1)
        else:
            y = getattr(F, f"conv{self.rank}d")(self._pad(x), w, bias, stride, padding, dilation, groups)
        activate = get_torch_activation(self.arguments.activation)
        is_after = self.arguments.residual_after_activation
        return apply_epilogue(y, None, residual, scale, activate, parameters, is_after)

    def make_backward_call(self, direction: str, x: Tensor, w: Tensor, dy: Tensor) -> Callable[[], Tensor]:
        """A call of `AtenGeometry.compute_gradient` for timing: its operands are padded in advance."""
        x, dy = (x, self._pad(dy)) if self.arguments.transposed else (self._pad(x), dy)
        return partial(self.geometry.compute_gradient, direction, x, w, dy)

    def _pad(self, x: Tensor, sign: int = 1) -> Tensor:
        """Apply the asymmetric part of the padding, or with `sign=-1` crop by it."""
        return F.pad(x, [sign * side for side in self._extra_padding]) if any(self._extra_padding) else x
