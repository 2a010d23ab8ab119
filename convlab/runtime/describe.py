"""From a call's arrays, or their shapes, to its `Problem`."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from convlab import devices, settings
from convlab.activations import check_activation
from convlab.devices import Array, Device
from convlab.geometry import (
    Arguments,
    ChannelParameters,
    ConvError,
    Options,
    Problem,
    Spec,
    VectorSpec,
    make_problem,
)
from convlab.geometry.errors import format_bytes
from convlab.geometry.sizes import Padding, Sizes
from convlab.quantised import Packed, is_scalar, unwrap_packed
from convlab.runtime.operands import ConvOperands


def get_operand_device(operands: Sequence[Array], default: Callable[[], Device] | None = None) -> Device:
    """The device that holds all the operands that are arrays; `default()` if they are all specs."""
    arrays = {
        name: unwrap_packed(array)
        for name, array in zip(ConvOperands._fields, operands)
        if not isinstance(array, Spec) and (array is not None or name in ("x", "w"))
    }
    if arrays:
        return devices.get_common_device(arrays)
    if default:
        return default()
    raise ConvError("the operands must be arrays, got only specs.")


def get_operand_spec(device: Device, operand: Array) -> Any:
    """The spec of an array. None and specs are returned unchanged."""
    if operand is None or isinstance(operand, Spec):
        return operand
    return operand.spec if isinstance(operand, Packed) else device.get_spec(device.import_array(operand))


def get_device_options(device: Device) -> Options:
    """The current options, with the defaults of the device's array library."""
    return settings.resolve_options(device.get_default_options(), settings.get_overrides())


def describe_problem(
    device: Device,
    direction: str,
    arguments: Arguments,
    operands: Sequence[Array],
    options: Options | None = None,
    out_dtype: str | None = None,
) -> Problem:
    """`make_problem` for `ConvOperands` on `device`. `options` defaults to the current ones."""
    arguments = arguments.to_hashable()
    check_activation(arguments.activation)
    problem = make_problem(
        direction,
        arguments,
        *(get_operand_spec(device, operand) for operand in operands),
        out_dtype=out_dtype,
        options=options or get_device_options(device),
        device=device.name,
        library=device.library,
    )
    _check_result_fits(problem.result, device)
    return problem


def _check_result_fits(result: Spec, device: Device) -> None:
    if device.total_memory and result.nbytes > device.total_memory:
        error_type = ConvError
        if device.library == "torch":
            from convlab.devices.torch import ConvMemoryError

            error_type = ConvMemoryError
        raise error_type(
            f"the result ({result}, {result.dtype}) needs {format_bytes(result.nbytes)}, "
            f"but {device.name} has {format_bytes(device.total_memory)} in total."
        )


def describe_call(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    residual: Any = None,
    residual_scale: float = 1.0,
    activation: str | None = None,
    channel_scale: Any = None,
    channel_shift: Any = None,
    slope: Any = None,
    residual_after_activation: bool = False,
    flip: bool = False,
    out: Array = None,
    x_scale: float | None = None,
    w_scale: Any = None,
    y_scale: float | None = None,
    transposed: bool = False,
    output_padding: Sizes = 0,
    direction: str = "forward",
    dtype: Any = None,
    channels_last: bool = False,
    lanes: int = 1,
    device: str | None = None,
    library: str | None = None,
) -> Problem:
    """See `Problem.of`. The scales' values are run-time arguments, which do not affect the problem."""
    if not isinstance(x, (tuple, Spec)) and (dtype or channels_last or lanes != 1 or device or library):
        raise ConvError("dtype, channels_last, lanes, device and library require a shape as x, got an array.")
    has_scales = any(scale is not None for scale in (x_scale, w_scale, y_scale))
    is_int8 = has_scales or lanes != 1 or "int8" in str(getattr(x, "dtype", dtype))
    if is_int8 and (direction != "forward" or transposed or flip or out is not None):
        raise ConvError('int8 supports only direction="forward", without transposed, flip or out.')
    ndim = len(w if isinstance(w, tuple) else getattr(w, "shape", ()))
    dtype = dtype or ("int8" if is_int8 else "float32")

    def to_operand(value: Any, dtype: Any, lanes: int = 1) -> Any:
        if not isinstance(value, tuple):
            return None if isinstance(value, bool) else value
        spec = _make_spec(value, _get_dtype_name(dtype), channels_last, ndim)
        return spec if lanes == 1 else VectorSpec.of(spec.shape, lanes)

    def to_channel_operand(value: Any) -> Any:
        if isinstance(value, tuple):
            return _make_spec(value, "float32" if is_int8 else _get_dtype_name(dtype), False, len(value))
        return to_operand(value, dtype)

    per_channel_values = {
        "bias": bias,
        "w_scale": w_scale if w_scale is True or not is_scalar(w_scale) else None,
    }
    per_channel_values |= ChannelParameters(channel_scale, channel_shift, slope).to_keywords()
    operands = ConvOperands(
        x=to_operand(x, dtype, lanes),
        w=to_operand(w, dtype, lanes),
        residual=to_operand(residual, dtype, lanes),
        out=out,
        **{name: to_channel_operand(value) for name, value in per_channel_values.items()},
    )
    target = get_operand_device(operands, default=lambda: devices.find(device or "cpu", library))
    arguments = Arguments(stride, padding, dilation, groups, flip, transposed, output_padding)
    describe = partial(describe_problem, target, direction)

    implied_names = [name for name, value in per_channel_values.items() if value is True]
    if implied_names or residual is True:  # their shapes follow from the result's
        without_parameters = operands._replace(channel_scale=None, channel_shift=None, slope=None)
        result = describe(arguments, without_parameters, out_dtype="int8" if is_int8 else None).result
        per_channel = Spec.packed(result.shape[1:2], "float32" if is_int8 else result.dtype)
        like_result = result if len(operands.x.shape) == ndim else result.without_batch_dim()
        operands = operands._replace(
            residual=like_result if residual is True else operands.residual,
            **dict.fromkeys(implied_names, per_channel),
        )
    arguments = arguments._replace(activation=activation, residual_after_activation=residual_after_activation)
    return describe(
        arguments, operands, out_dtype=("float32" if y_scale is None else "int8") if is_int8 else None
    )


def _make_spec(shape: tuple[Any, ...], dtype: str, channels_last: bool, ndim: int) -> Spec:
    """The spec of a packed array. A shape with `ndim` − 1 dimensions is unbatched."""
    if not all(isinstance(size, Integral) for size in shape):
        raise ConvError(f"a shape must be a tuple of integers, got {shape!r}.")
    if len(shape) == ndim - 1:
        return _make_spec((1, *shape), dtype, channels_last, ndim).without_batch_dim()
    return Spec.packed(tuple(map(int, shape)), dtype, channels_last=channels_last)


def _get_dtype_name(dtype: Any) -> str:
    """From a name, a NumPy dtype or a PyTorch dtype."""
    return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
