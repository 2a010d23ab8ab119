"""The public functions. Positional arguments are in the order of `torch.nn.functional`.

Tensors go through `convlab.autograd`, which is imported on first use, and other arrays to `dispatch`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

import convlab
from convlab import devices, settings
from convlab.activations import apply_activation_backward, check_activation
from convlab.devices import Array, Device
from convlab.geometry import FLOAT_ITEM_SIZES, Arguments, ChannelParameters, ConvError, Problem, Spec
from convlab.geometry.sizes import Padding, Shape, Sizes
from convlab.rewrites.elementwise import ElementwiseOp, plan_elementwise_cached
from convlab.runtime import dispatch
from convlab.runtime.bound_plan import BoundPlan
from convlab.runtime.describe import describe_problem, get_operand_device

if TYPE_CHECKING:
    import convlab.autograd

#: The all-ones input of a bias gradient is kept between calls up to this size.
MAX_CACHED_ONES_BYTES = 1 << 20

_new_tuple = tuple.__new__  # for the hot path: a NamedTuple's own constructor takes twice as long


def conv(
    x: Array,
    w: Array,
    bias: Array = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    residual: Array = None,
    residual_scale: float = 1.0,
    activation: str | None = None,
    channel_scale: Array = None,
    channel_shift: Array = None,
    slope: Array = None,
    residual_after_activation: bool = False,
    flip: bool = False,
    algorithm: str | None = None,
    out: Array = None,
) -> Array:
    """`activation(channel_scale·(conv(x, w) + bias) + channel_shift + residual_scale·residual)`.

    Args:
        x: (N, C, *spatial), with 1 to 3 spatial dimensions; N is optional. A NumPy array, a PyTorch tensor
            or a GPU array, with any strides. All arrays must share its library, device and dtype.
        w: (K, C / groups, *kernel).
        bias: (K,).
        stride, dilation: An integer, or one per spatial dimension.
        padding: The same; a (before, after) pair per spatial dimension; "valid", "same" or "causal".
        groups: The number of channel groups, which divides C and K.
        residual, residual_scale: An array of the result's shape, and its scalar factor.
        activation: "relu", "relu6", "sigmoid", "hswish", "silu", "gelu", "gelu_tanh", "mish", "tanh",
            "hsigmoid" or "prelu"; or with constants, such as "leaky_relu(0.2)", "elu(1)", "clamp(0, inf)"
            or "hardtanh(-1, 1)".
        channel_scale, channel_shift: (K,), or (N, K) for a value per sample. They may also be float32.
        slope: The same, for the negative inputs of "prelu".
        residual_after_activation: Add the residual to the activation's output instead of its input.
        flip: Reverse the filter, for true convolution instead of cross-correlation.
        algorithm: A name that `explain` lists. By default it is selected automatically.
        out: An array of the result's shape to write into. It may alias an input. Not with autograd.

    Returns:
        (N, K, *spatial), as `output_size` gives. On tensors it is differentiable to any order.

    >>> conv(np.array([[1.0, 2, 3, 4]]), np.array([[[1.0, 10]]]), padding="same")
    array([[21., 32., 43.,  4.]])
    """
    fields = stride, padding, dilation, groups, flip, False, 0, activation, residual_after_activation
    arguments = _new_tuple(Arguments, fields)
    if residual_after_activation is not False or not (channel_scale is channel_shift is slope is None):
        parameters = ChannelParameters(channel_scale, channel_shift, slope)
        return _run_extended(arguments, (x, w, bias, residual), parameters, out, residual_scale, algorithm)
    run = convlab.autograd.call if hasattr(x, "is_cuda") else dispatch.run_pass  # `_is_tensor`, inlined
    return run("forward", arguments, x, w, None, bias, residual, out, residual_scale, algorithm)


def conv_transpose(
    x: Array,
    w: Array,
    bias: Array = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    residual: Array = None,
    residual_scale: float = 1.0,
    activation: str | None = None,
    channel_scale: Array = None,
    channel_shift: Array = None,
    slope: Array = None,
    residual_after_activation: bool = False,
    flip: bool = False,
    algorithm: str | None = None,
    out: Array = None,
) -> Array:
    """The transpose of `conv`, followed by the same epilogue.

    Args:
        x, w: (N, C, *spatial) and (C, K / groups, *kernel). N is optional.
        padding: As in `conv`, except for "same" and "causal". It is removed from the result.
        output_padding: Added to the result's size. An integer, or one per spatial dimension.
        bias, stride, groups, dilation: As in `conv`, and so are the keyword-only arguments.

    Returns:
        (N, K, *spatial), as `input_size` gives.

    >>> conv_transpose(np.array([[1.0, 2]]), np.array([[[1.0, 10]]]), stride=2)
    array([[ 1., 10.,  2., 20.]])
    """
    is_after = residual_after_activation
    fields = stride, padding, dilation, groups, flip, True, output_padding, activation, is_after
    arguments = _new_tuple(Arguments, fields)
    if residual_after_activation is not False or not (channel_scale is channel_shift is slope is None):
        parameters = ChannelParameters(channel_scale, channel_shift, slope)
        return _run_extended(arguments, (x, w, bias, residual), parameters, out, residual_scale, algorithm)
    run = convlab.autograd.call if hasattr(x, "is_cuda") else dispatch.run_pass  # `_is_tensor`, inlined
    return run("forward", arguments, x, w, None, bias, residual, out, residual_scale, algorithm)


def _run_extended(
    arguments: Arguments,
    operands: Sequence[Array],
    parameters: ChannelParameters,
    out: Array,
    scale: float,
    algorithm: str | None,
) -> Array:
    """The forward pass with the epilogue steps that the hot path omits."""
    x, w, bias, residual = operands
    if _is_tensor(x):
        return convlab.autograd.call_extended(arguments, operands, parameters, out, scale, algorithm)
    return dispatch.run_pass(
        "forward", arguments, x, w, None, bias, residual, out, scale, algorithm, parameters
    )


def conv_backward(
    dy: Array,
    x: Array,
    w: Array,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    flip: bool = False,
    transposed: bool = False,
    output_padding: Sizes = 0,
    mask: Sequence[bool] = (True, True, True),
    algorithm: str | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients (dx, dw, dbias) of a convolution, with shapes x.shape, w.shape and (K,).

    Args:
        dy: The gradient of the result, (N, K, *spatial).
        x, w, stride, padding, dilation, groups, flip, output_padding: Those of the forward call.
        transposed: Whether that call was `conv_transpose` rather than `conv`.
        mask: Which of (dx, dw, dbias) to compute. The others are None.
        algorithm: The algorithm for both dx and dw, as in `conv`.
    """
    if not isinstance(mask, Sequence) or len(mask) != 3:
        raise ConvError(f"mask must have three entries, for (dx, dw, dbias), got {mask!r}.")
    if dy is None:  # raise here: to `dispatch`, dy=None means a forward pass
        devices.holding(dy, "dy")
    run = convlab.autograd.call if _is_tensor(x) else dispatch.run_pass
    arguments = Arguments(stride, padding, dilation, groups, flip, transposed, output_padding)
    dx = run("backward_input", arguments, x, w, dy, algorithm=algorithm) if mask[0] else None
    dw = run("backward_weight", arguments, x, w, dy, algorithm=algorithm) if mask[1] else None
    if mask[2] and not (mask[0] or mask[1]):
        _check_backward(arguments, x, w, dy)
    return dx, dw, _compute_bias_gradient(dy, len(w.shape) - 2) if mask[2] else None


def _check_backward(arguments: Arguments, x: Array, w: Array, dy: Array) -> None:
    """Validate a backward pass without running it."""
    if all(map(_is_tensor, (x, w, dy))) and convlab.autograd.requires_traceable_path(x, w, dy):
        from convlab.autograd import operator

        operator.check_operands("backward_weight", arguments, x, w, dy)
    else:
        describe_problem(get_operand_device((x, w, dy)), "backward_weight", arguments, (x, w, dy))


def _compute_bias_gradient(dy: Array, rank: int) -> Array:
    """The sum of dy over all dimensions except the channels. `rank` is the number of spatial dimensions."""
    if _is_tensor(dy):
        return dy.sum(_get_non_channel_axes(dy, rank))
    device = devices.holding(dy, "dy")
    given, dy = dy, device.import_array(dy)
    if device.library == "numpy":
        return np.asarray(dy).sum(_get_non_channel_axes(dy, rank), dtype=np.float64).astype(dy.dtype)

    # A GPUArray cannot sum along an axis. But a bias is the 1×1 weight of an input channel that is all ones.
    x, w, bias = _make_bias_specs(dy.shape, dy.dtype, rank)
    make_ones = _make_ones_cached if x.nbytes <= MAX_CACHED_ONES_BYTES else _make_ones
    ones = make_ones(device, x, settings.get_stream())
    entry = dispatch.get_cache_entry("backward_weight", Arguments(), None, (ones, w, dy, None, None, None))
    # A plan reads only a GPUArray's address. So `out` has the bias's shape, which saves constructing a view.
    entry.function(ones, dy, out := device.empty(bias), None, None, 1.0)
    device.synchronize_external_stream(given)
    return out


def _make_ones(device: Device, spec: Spec, stream: object) -> Array:
    """`stream`, the current one, is only part of the cache key: no other is ordered after the fill."""
    device.fill(ones := device.empty(spec), 1)
    return ones


_make_ones_cached = lru_cache(maxsize=16)(_make_ones)


def _get_non_channel_axes(array: Array, rank: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(array.ndim) if axis != array.ndim - rank - 1)


@lru_cache(maxsize=256)
def _make_bias_specs(dy_shape: Shape, dtype: "np.dtype[Any]", rank: int) -> list[Spec]:
    """The specs of the all-ones input, its weight, and the bias."""
    *batch, channels = dy_shape[:-rank]
    shapes = (*batch, 1, *dy_shape[-rank:]), (channels, 1, *(1,) * rank), (channels,)
    return [Spec.packed(shape, dtype.name) for shape in shapes]


def activation_backward(dy: Array, before: Array, activation: str | None) -> Array:
    """The gradient of an activation's input, for arrays without autograd.

    Args:
        dy: The gradient of the activation's output, of any shape and floating-point dtype.
        before: The activation's input, with dy's shape, dtype and device.
        activation: As in `conv`, except for "prelu"; or None for the identity.
    """
    check_activation(activation)
    if activation == "prelu":
        raise ConvError(
            'activation_backward takes no slope array, so it does not support "prelu".\nUse autograd.'
        )
    if _is_tensor(dy) and _is_tensor(before) and convlab.autograd.requires_traceable_path(dy, before):
        return _run_differentiable_backward(dy, before, activation)
    device, given = devices.get_common_device({"dy": dy, "before": before}), (dy, before)
    dy, before = map(device.import_array, given)
    if device.library == "numpy":  # a subclass may redefine the operators, as numpy.matrix does `*`
        dy, before = np.asarray(dy), np.asarray(before)
    dy_spec, x_spec = device.get_spec(dy), device.get_spec(before)
    if (dy_spec.shape, dy_spec.dtype) != (x_spec.shape, x_spec.dtype) or x_spec.dtype not in FLOAT_ITEM_SIZES:
        raise ConvError(
            "dy and before must have the same shape and floating-point dtype, "
            f"got {dy_spec.dtype} {dy_spec.shape} and {x_spec.dtype} {x_spec.shape}."
        )
    if _is_tensor(dy) and (dy.requires_grad or before.requires_grad):
        return _run_differentiable_backward(dy, before, activation)
    dx_spec = Spec.packed(dy_spec.shape, dy_spec.dtype, channels_last=dy_spec.channels_last)
    with device.make_current():
        dx = device.empty(dx_spec)
        op = ElementwiseOp(dy_spec, dx_spec, residual=x_spec, activation=activation, backward=True)
        plan_elementwise_cached(device, op)[0](dy, dx, None, before, 1.0)
    for array in given:
        device.synchronize_external_stream(array)
    return dx


def _run_differentiable_backward(dy: Array, x: Array, activation: str | None) -> Array:
    """`activation_backward` in PyTorch operators, which autograd and tracing can follow."""
    return apply_activation_backward(activation, dy, x) if activation else dy.clone()


def plan(problem: Problem, algorithm: str | None = None) -> BoundPlan:
    """Bind `problem` to `algorithm`, a name that `explain` lists; by default the one that `conv` selects.

    >>> x, w = np.ones((1, 1, 4)), np.ones((1, 1, 3))
    >>> plan(Problem.of(x, w), "im2col")(x, w)
    array([[[3., 3.]]])
    """
    return BoundPlan(problem, algorithm)


def _is_tensor(array: Array) -> bool:
    """Whether it is a PyTorch tensor, without importing PyTorch."""
    return hasattr(array, "is_cuda")
