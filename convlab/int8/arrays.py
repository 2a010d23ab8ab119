"""Quantization and dequantization, and conversion to and from NCHW4 and NCHW32."""

from typing import Any

import numpy as np

from convlab import devices
from convlab.devices import Array, Device
from convlab.geometry import FLOAT_ITEM_SIZES, ConvError, Spec, VectorSpec, format_shape
from convlab.int8.scales import MIN_SCALE, check_channel_scales, validate_scale
from convlab.quantised import Packed, broadcast_along, is_scalar, saturate, unwrap_packed
from convlab.rewrites.elementwise import ElementwiseOp, plan_elementwise_cached


def scale_for(array: Array, axis: int | None = None) -> Any:
    """The scale that maps the largest magnitude in the floating-point `array` to 127.

    Returns a float, or with `axis` a float32 array of shape (array.shape[axis],): one scale per index.

    >>> scale_for(np.array([[1.0, -254], [0, 0]]), axis=0)
    array([2., 1.], dtype=float32)
    """
    device, xp, values = _read_values(array, tuple(FLOAT_ITEM_SIZES))
    if 0 in values.shape:
        raise ConvError(f"array must not be empty, got shape {tuple(values.shape)}.")
    rows = abs(values)[None] if axis is None else xp.moveaxis(abs(values), _validate_axis(axis, values), 0)
    amax = xp.asarray(xp.amax(rows.reshape(len(rows), -1), 1), dtype=xp.float32)
    if not xp.isfinite(amax).all():
        raise ConvError("array must be finite, but contains a NaN or an infinity.")
    scale = xp.where(amax >= 127 * MIN_SCALE, amax / 127, 1)  # any scale represents zeros exactly
    return scale.item() if axis is None else _to_device(device, scale)


def quantise(array: Array, scale: float | Array, axis: int = 0) -> Array:
    """The floating-point `array` divided by `scale`, rounded to nearest even and saturated to int8.

    `scale` is a positive scalar, or an array of shape (array.shape[axis],) on the same device.

    >>> quantise(np.array([0.25, 0.75, -1.0, 99.0]), 0.5)
    array([  0,   2,  -2, 127], dtype=int8)
    """
    device, xp, values = _read_values(array, tuple(FLOAT_ITEM_SIZES))
    values = xp.asarray(values, dtype=xp.float64 if values.dtype == xp.float64 else xp.float32)
    with np.errstate(all="ignore"):
        return _to_device(device, saturate(values / _broadcast_scale(scale, axis, array, values), xp))


def dequantise(array: Array, scale: float | Array, axis: int = 0) -> Array:
    """The int8 or `Packed` `array` times `scale`, as float32. `scale` and `axis` are as in `quantise`."""
    array = unpack(array) if isinstance(array, Packed) else array
    device, xp, values = _read_values(array, ("int8",))
    values = xp.asarray(values, dtype=xp.float32)
    return _to_device(device, values * _broadcast_scale(scale, axis, array, values))


def pack(array: Array, lanes: int) -> Packed:
    """Copy an int8 `array`, (N, C, H, W) or (K, C, R, S), to NCHW4 or NCHW32, for `lanes` 4 or 32.

    >>> pack(np.int8([[[[1, 2]], [[3, 4]], [[5, 6]]]]), 4).data.ravel()
    array([1, 3, 5, 0, 2, 4, 6, 0], dtype=int8)
    """
    array = unpack(array) if isinstance(array, Packed) else array
    source = _get_checked_spec(array, ("int8",))
    target = VectorSpec.of(source.shape, lanes)
    return Packed(_copy_array(array, source, target), source.shape[1])


def unpack(array: Packed, *, channels_last: bool = False) -> Array:
    """Copy a `Packed` array to an int8 array of shape (N, C, H, W), channels-first or `channels_last`."""
    if not isinstance(array, Packed):
        raise ConvError(f"array must be Packed, got {type(array).__name__}.")
    return _copy_array(array, array.spec, Spec.packed(array.shape, "int8", channels_last=channels_last))


def _copy_array(array: Array, source: Spec, target: Spec) -> Array:
    device = devices.holding(array := unwrap_packed(array))
    with device.make_current():
        result = device.empty(target.storage)
        if target.size:
            copy, _ = plan_elementwise_cached(device, ElementwiseOp(source, target))
            copy(device.import_array(array), result, None, None, 1.0)
            device.synchronize_external_stream(array)
    return result


def _get_checked_spec(array: Array, dtypes: tuple[str, ...], name: str = "array") -> Spec:
    spec = devices.holding(array, name).get_spec(devices.import_array(array))
    if spec.dtype not in dtypes:
        raise ConvError(f"{name} is {spec.dtype}, but must be {' or '.join(dtypes)}.")
    return spec


def _read_values(array: Array, dtypes: tuple[str, ...], name: str = "array") -> tuple[Device, Any, Array]:
    """Return (device, numpy or torch, values for that module). A GPUArray is copied to the host."""
    _get_checked_spec(array, dtypes, name)
    device = devices.holding(array)
    if device.library != "torch":
        return device, np, device.download(device.import_array(array))
    import torch

    return device, torch, device.import_array(array).detach()


def _to_device(device: Device, values: Array) -> Array:
    return device.upload(np.asarray(values)) if device.library == "pycuda" else values


def _validate_axis(axis: int, values: Array) -> int:
    if not isinstance(axis, int) or not -values.ndim <= axis < values.ndim:
        raise ConvError(f"an array of shape {tuple(values.shape)} has no axis {axis!r}.")
    return axis % values.ndim


def _broadcast_scale(scale: Any, axis: int, array: Array, values: Array) -> Any:
    """Validate `scale`, and reshape it to broadcast against `values`, which were read from `array`."""
    if is_scalar(scale):
        return validate_scale("scale", scale)
    axis = _validate_axis(axis, values)
    devices.get_common_device({"array": array, "scale": scale})
    _, xp, scale = _read_values(scale, ("float32", "float64"), "scale")
    if tuple(scale.shape) != (values.shape[axis],):
        raise ConvError(
            f"scale has shape {tuple(scale.shape)}, which does not match axis {axis} of "
            f"{format_shape(values.shape)}.\nUse axis=0 for a weight, and axis=1 for an activation."
        )
    check_channel_scales("scale", scale)
    return broadcast_along(xp.asarray(scale, dtype=values.dtype), axis, values)
