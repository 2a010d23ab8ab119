"""`int8.conv`: validates the scales, and runs the call through the same plan cache as `convlab.conv`."""

from weakref import WeakValueDictionary

from convlab.algorithm import Scales
from convlab.devices import Array, Device
from convlab.geometry import Arguments, ChannelParameters
from convlab.geometry.sizes import Padding, Sizes
from convlab.int8.scales import MAX_SCALE, check_channel_scales, validate_scale
from convlab.quantised import Packed, is_scalar, unwrap_packed
from convlab.runtime import dispatch

#: The per-channel scale arrays on a GPU whose values have been checked, by (id, version).
_checked_scales: WeakValueDictionary[tuple[int, int], Array] = WeakValueDictionary()


def conv(
    x: Array,
    w: Array,
    bias: Array = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    x_scale: float,
    w_scale: float | Array,
    y_scale: float | None = None,
    residual: Array = None,
    residual_scale: float = 1.0,
    activation: str | None = None,
    channel_scale: Array = None,
    channel_shift: Array = None,
    slope: Array = None,
    residual_after_activation: bool = False,
    algorithm: str | None = None,
) -> Array:
    """`activation(x_scale·w_scale·conv(x, w) + bias + residual_scale·residual) / y_scale`, as int8.

    Accumulation is exact, in int32. The result is rounded to nearest even and saturated once, at the end.

    Args:
        x, w: int8, (N, C, *spatial) and (K, C / groups, *kernel). Either may be `Packed`.
        bias: (K,). float32 in real units, or int32 in units of x_scale·w_scale.
        stride, padding, dilation, groups, activation, algorithm: As in `convlab.conv`.
        channel_scale, channel_shift, slope, residual_after_activation: Likewise. The arrays are float32,
            and apply to the dequantized sum.
        x_scale: A positive scalar.
        w_scale: A positive scalar, or a float32 or float64 array of shape (K,) on x's device.
        y_scale: A positive scalar, or None for a float32 result that is not rounded.
        residual, residual_scale: An int8 array of the result's shape, which may be `Packed`, and its scale.

    >>> import numpy as np
    >>> x, w = np.int8([[1, 2, 3, 100]]), np.int8([[[1, 10]]])
    >>> conv(x, w, x_scale=0.5, w_scale=0.25, y_scale=0.25)
    array([[ 10,  16, 127]], dtype=int8)
    """
    is_per_channel = not is_scalar(w_scale)
    scales = Scales(
        validate_scale("x_scale", x_scale),
        w_scale if is_per_channel else validate_scale("w_scale", w_scale),
        None if y_scale is None else validate_scale("y_scale", y_scale),
        validate_scale("residual_scale", residual_scale, minimum=-MAX_SCALE),
    )
    arguments = Arguments(
        stride, padding, dilation, groups, False, False, 0, activation, residual_after_activation
    )
    operands: tuple[Array, ...] = x, w, None, bias, residual, None
    if not (channel_scale is channel_shift is slope is None):
        scales = scales._replace(channel_parameters=ChannelParameters(channel_scale, channel_shift, slope))
        operands += (w_scale if is_per_channel else None, *scales.channel_parameters)
    elif is_per_channel:
        operands += (w_scale,)
    out_dtype = "float32" if y_scale is None else "int8"
    entry = dispatch.get_cache_entry("forward", arguments, algorithm, operands, out_dtype)
    if is_per_channel:
        scales = scales._replace(w=_import_channel_scales(entry.device, w_scale))
    result = entry.function(unwrap_packed(x), unwrap_packed(w), None, bias, unwrap_packed(residual), scales)
    if is_per_channel and scales.w is not w_scale:
        entry.device.synchronize_external_stream(w_scale)
    return Packed.wrap(result, entry.problem.y)


def _import_channel_scales(device: Device, w_scale: Array) -> Array:
    """Import and check the array. Reading from a GPU synchronizes, so there it is read once per version."""
    imported = device.import_array(w_scale)
    key = id(w_scale), 0
    if device.library == "torch" and not w_scale.is_inference():
        from convlab.devices import torch_internals

        key = id(w_scale), torch_internals.get_version(w_scale)
    if key not in _checked_scales:
        with device.make_current():
            if device.is_capturing():
                return imported
            check_channel_scales("w_scale", device.download(imported))
        if device.name != "cpu" and type(w_scale).__weakrefoffset__:
            _checked_scales[key] = w_scale
    return imported
