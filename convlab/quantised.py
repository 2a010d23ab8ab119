"""The int8 epilogue, for both NumPy arrays and PyTorch tensors, and arrays in NCHW4 or NCHW32.

Quantization is symmetric: the int8 value q represents q·scale. With no zero point, padding is plain zeros.
"""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from convlab import devices
from convlab.activations import apply_epilogue
from convlab.algorithm import Scales
from convlab.devices import Array
from convlab.geometry import ConvError, Problem, Shape, Spec, VectorSpec, format_shape


def finish(
    acc: Array, bias: Array, residual: Array, scales: Scales, problem: Problem, xp: ModuleType
) -> Array:
    """Apply the epilogue to the accumulator, in its floating-point dtype. `xp` is numpy or torch.

    The result is rounded and saturated only once, at the end.
    """
    w_scale = scales.w if isinstance(scales.w, float) else xp.asarray(scales.w, dtype=acc.dtype)
    acc_scale = scales.x * w_scale
    if bias is not None:
        bias = xp.asarray(bias, dtype=acc.dtype) * (acc_scale if bias.dtype == xp.int32 else 1)
    steps = problem.activation, scales.channel_parameters, problem.residual_after_activation
    y = apply_epilogue(acc * broadcast_along(acc_scale, 1, acc), bias, residual, scales.residual, *steps)
    return y if scales.y is None else saturate(y / scales.y, xp)


def saturate(values: Array, xp: ModuleType) -> Array:
    """Round to nearest even, and clamp to the int8 range. NaN becomes 0."""
    return xp.asarray(xp.nan_to_num(values).round().clip(-128, 127), dtype=xp.int8)


def is_scalar(scale: Any) -> bool:
    """Whether a scale is per tensor rather than per channel. A 0-D array is a scalar."""
    return type(scale) is float or (not isinstance(scale, (tuple, list)) and not getattr(scale, "shape", ()))


def broadcast_along(scale: Any, axis: int, array: Array) -> Any:
    """Reshape a 1-D `scale` to broadcast along `axis` of `array`. A float is returned unchanged."""
    return scale if isinstance(scale, float) else scale.reshape(-1, *(1,) * (array.ndim - axis - 1))


@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """An int8 array in NCHW4 or NCHW32: vectors of 4 or 32 channels of one pixel are contiguous.

    `data` is contiguous, of shape (N, ⌈channels / lanes⌉, H, W, lanes). The last vector is zero-padded.
    """

    data: Array
    channels: int

    def __post_init__(self) -> None:
        actual = devices.holding(self.data, "data").get_spec(devices.import_array(self.data))
        has_valid_channels = isinstance(self.channels, int) and self.channels > 0
        if not (has_valid_channels and len(actual.shape) == 5 and actual.dtype == "int8"):
            raise ConvError(
                "data must be int8 with five dimensions, and channels a positive integer, "
                f"got {actual.dtype} {format_shape(actual.shape)} and {self.channels!r}."
            )
        expected = VectorSpec.of(self.shape, self.lanes).storage
        if actual.shape != expected.shape or (actual.size and not actual.is_packed(channels_last=False)):
            raise ConvError(f"channels={self.channels} requires contiguous data of {expected}, got {actual}.")

    @classmethod
    def wrap(cls, data: Array, spec: Spec | None) -> Any:
        """Wrap `data` if `spec` is vectorized, else return it. `data` must match `spec.storage`."""
        if not spec or spec.lanes == 1:
            return data
        packed = object.__new__(cls)  # skip __post_init__, whose checks take longer than a launch
        vars(packed).update(data=data, channels=spec.shape[1])
        return packed

    @property
    def shape(self) -> Shape:
        """(N, C, H, W)."""
        return (self.data.shape[0], self.channels, *self.data.shape[2:4])

    @property
    def lanes(self) -> int:
        return int(self.data.shape[-1])

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def spec(self) -> VectorSpec:
        alignment = devices.holding(self.data).get_alignment(devices.import_array(self.data))
        return replace(VectorSpec.of(self.shape, self.lanes), alignment=alignment)

    def __repr__(self) -> str:
        return f"<int8 {self.spec}, stored as {format_shape(self.data.shape)}>"


def unwrap_packed(array: Array) -> Array:
    """The data of a `Packed` array. Any other array is returned unchanged."""
    return array.data if isinstance(array, Packed) else array
