"""Validation of a call's arguments, and construction of its `Problem`."""

from typing import Any, NamedTuple

from convlab.geometry.epilogue import ChannelParameters, check_channel_parameters
from convlab.geometry.errors import ConvError, make_unknown_name_error
from convlab.geometry.int8 import VectorSpec, check_int8_operands
from convlab.geometry.options import Options
from convlab.geometry.problem import DIRECTIONS, Problem
from convlab.geometry.sizes import (
    Padding,
    Shape,
    Sizes,
    expand_to_rank,
    input_size,
    make_axes,
    output_size,
    to_builtin,
)
from convlab.geometry.spec import FLOAT_ITEM_SIZES, Spec

#: A transposed convolution is a regular one with these two passes swapped.
_TRANSPOSED_DIRECTIONS = {"forward": "backward_input", "backward_input": "forward"}


class Arguments(NamedTuple):
    """The non-array arguments of a call, unvalidated. See `convlab.conv`."""

    stride: Sizes = 1
    padding: Padding = 0
    dilation: Sizes = 1
    groups: int = 1
    flip: bool = False
    transposed: bool = False
    output_padding: Sizes = 0
    activation: str | None = None
    residual_after_activation: bool = False

    def to_hashable(self) -> "Arguments":
        """A copy with tuples for lists and arrays, and Python numbers for NumPy scalars."""
        return Arguments(*map(to_builtin, self))

    def output_shape(self, input_shape: Shape, weight_shape: Shape) -> Shape:
        """The result shape of `conv`, or of `conv_transpose` if `transposed`."""
        keywords = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}
        if self.transposed:
            if self.padding in ("same", "causal"):
                raise ConvError(f"conv_transpose has no padding={self.padding!r}.\nPass integer padding.")
            return input_size(input_shape, weight_shape, **keywords, output_padding=self.output_padding)
        if any(expand_to_rank("output_padding", self.output_padding, len(weight_shape[2:]) or 1, minimum=0)):
            raise ConvError(f"output_padding={self.output_padding} requires transposed=True.")
        return output_size(input_shape, weight_shape, **keywords)


def make_problem(
    direction: str,
    arguments: Arguments,
    x: Spec,
    w: Spec,
    dy: Spec | None = None,
    bias: Spec | None = None,
    residual: Spec | None = None,
    out: Spec | None = None,
    w_scale: Spec | None = None,
    *channel_parameters: Spec | None,
    out_dtype: str | None = None,
    options: Options,
    device: str,
    library: str,
) -> Problem:
    """Validate a call, and return its problem.

    `direction` and the operands have the caller's meaning: for a transposed convolution, x is its input.
    `out_dtype` is "int8" or "float32" for an int8 convolution, and None for a floating-point one.
    """
    if direction not in DIRECTIONS:
        raise make_unknown_name_error("pass", direction, DIRECTIONS)
    check_flags(arguments)
    operands = {"x": x, "w": w, "dy": dy, "bias": bias, "residual": residual, "out": out, "w_scale": w_scale}
    check_operands = check_int8_operands if out_dtype else check_float_dtypes
    check_operands({name: spec for name, spec in operands.items() if spec})

    ndim, result_name = len(w.shape), DIRECTIONS[direction][2]
    y_shape = arguments.output_shape(x.shape, w.shape)
    result_shape = {"x": x.shape, "w": w.shape, "y": y_shape}[result_name]
    check_shapes("the output's shape", y_shape, dy=dy)
    check_shapes("the result's shape", result_shape, residual=residual, out=out)
    check_shapes("shape (out_channels,) =", (result_shape[1 - ndim],), bias=bias, w_scale=w_scale)
    parameters = ChannelParameters(*channel_parameters)
    if result_name == "w" and (bias or residual or arguments.activation or any(parameters)):
        raise ConvError("backward_weight takes no bias, residual or activation, and no channel parameters.")
    parameter_dtype = "float32" if out_dtype else x.dtype
    check_channel_parameters(parameters, arguments.activation, result_shape[: 2 - ndim], parameter_dtype)
    if out and out.may_overlap_itself:
        raise ConvError(f"out overlaps itself: its shape is {out.shape} and its strides are {out.strides}.")

    def canonicalize(spec: Spec) -> Spec:
        return spec.with_batch_dim(ndim).with_canonical_strides()

    channels_last = is_result_channels_last(x.with_batch_dim(ndim), w, device)

    def make_result_spec(shape: Shape) -> Spec:
        """Not canonicalized: a new array has PyTorch's strides in its size-1 dimensions."""
        if x.lanes > 1 and out_dtype == "int8":
            return VectorSpec.of(shape, x.lanes)
        batched_shape = (1, *shape)[-ndim:]
        return Spec.packed(batched_shape, out_dtype or x.dtype, channels_last=channels_last and x.lanes == 1)

    specs = {"x": canonicalize(x), "w": canonicalize(w), "y": canonicalize(dy or make_result_spec(y_shape))}
    specs[result_name] = canonicalize(out) if out else make_result_spec(result_shape)
    if arguments.transposed:
        specs["x"], specs["y"] = specs["y"], specs["x"]
        direction = _TRANSPOSED_DIRECTIONS.get(direction, direction)

    axes = make_axes(w.shape[2:], arguments.stride, arguments.padding, arguments.dilation)
    output_padding = expand_to_rank("output_padding", arguments.output_padding, len(axes), minimum=0)
    # An output_padding of at least the stride would add a window, so it is subtracted from the padding.
    crops = [extra if extra >= axis.stride else 0 for axis, extra in zip(axes, output_padding, strict=True)]
    return Problem(
        direction,
        specs["x"],
        specs["w"],
        specs["y"],
        stride=tuple(axis.stride for axis in axes),
        padding=tuple((axis.before, axis.after - crop) for axis, crop in zip(axes, crops, strict=True)),
        dilation=tuple(axis.dilation for axis in axes),
        groups=int(arguments.groups),
        flip=bool(arguments.flip),
        bias=bias and bias.with_canonical_strides(),
        residual=residual and canonicalize(residual),
        activation=arguments.activation,
        options=options,
        device=device,
        library=library,
        transposed=bool(arguments.transposed),
        w_scale=w_scale,
        channel_parameters=parameters.map(Spec.with_canonical_strides),
        residual_after_activation=bool(
            arguments.residual_after_activation and residual and arguments.activation
        ),
    )


def is_result_channels_last(x: Spec, w: Spec, device: str) -> bool:
    """PyTorch's rule for all three passes: channels-last if x or w is, except in float64 and 1-D."""
    if x.dtype == "float64" and (device != "cpu" or len(w.shape) == 5):
        return False
    if len(w.shape) == 3:  # PyTorch makes a 1-D input contiguous, so only the weight's layout counts
        return w.with_rank(2).channels_last
    return x.channels_last or w.channels_last


def check_flags(arguments: Arguments) -> None:
    for name in ("flip", "transposed", "residual_after_activation"):
        if getattr(arguments, name) not in (True, False):
            raise ConvError(f"{name} must be True or False, got {getattr(arguments, name)!r}.")


def check_float_dtypes(operands: dict[str, Any]) -> None:
    """`operands` are specs or tensors, by name. One of them is "x"."""
    dtypes = {name: str(operand.dtype).removeprefix("torch.") for name, operand in operands.items()}
    for name, dtype in dtypes.items():
        if dtype not in FLOAT_ITEM_SIZES:
            hint = "Convert it, or call convlab.int8.conv." if dtype == "int8" else "Convert it first."
            raise ConvError(f"{name} is {dtype}, but must be one of {', '.join(FLOAT_ITEM_SIZES)}.\n{hint}")
        if dtype != dtypes["x"]:
            raise ConvError(f"x is {dtypes['x']}, but {name} is {dtype}.\nUse one dtype for both.")


def check_shapes(description: str, expected: Shape, **operands: Any) -> None:
    """Each of `operands` is a spec, a tensor or None."""
    for name, operand in operands.items():
        if operand is not None and (shape := tuple(operand.shape)) != expected:
            raise ConvError(f"{name} has shape {shape}, but must have {description} {expected}.")
