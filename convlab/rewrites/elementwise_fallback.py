"""An elementwise op in NumPy or PyTorch operations: the fallback without Triton, and the reference."""

from typing import Any

import numpy as np

from convlab.activations import apply_activation_backward, apply_epilogue
from convlab.algorithm import to_scales
from convlab.devices import Array, Device
from convlab.geometry import Spec
from convlab.kernels.elementwise import ElementwiseOp

CHUNK_SIZE = 1 << 16  #: in elements


def run_elementwise_fallback(device: Device, op: ElementwiseOp, *args: Any) -> None:
    source, target, bias, residual, scale = args
    if any(op.shift) or op.source.shape != op.target.shape:
        source = _pad_or_crop(device, op, source)
    scales = to_scales(scale)
    if op.bias or op.residual or op.activation or any(op.channel_parameters):
        source, bias, residual = map(_upcast_half, (source, bias, residual))
    with np.errstate(all="ignore"):  # NaN and infinity propagate without a warning
        if op.backward and op.activation == "gelu" and device.library == "numpy":
            _run_gelu_backward_in_chunks(source, residual, target)
        elif op.backward and op.activation:
            target[...] = apply_activation_backward(op.activation, source, residual)
        else:
            steps = op.activation, scales.channel_parameters.map(_upcast_half), op.residual_after_activation
            target[...] = apply_epilogue(source, bias, residual, scales.residual, *steps)


def _run_gelu_backward_in_chunks(dy: Array, z: Array, dz: Array) -> None:
    """It takes dozens of NumPy operations. On one chunk, their temporary arrays stay in the CPU's cache."""
    with np.nditer(
        [dy, z, dz],
        flags=["external_loop", "buffered"],
        op_flags=[["readonly"], ["readonly"], ["writeonly"]],
        op_dtypes=[dy.dtype] * 3,
        casting="unsafe",
        buffersize=CHUNK_SIZE,
    ) as chunks:
        for dy_chunk, z_chunk, dz_chunk in chunks:
            dz_chunk[...] = apply_activation_backward("gelu", dy_chunk, z_chunk)


def _pad_or_crop(device: Device, op: ElementwiseOp, source: Array) -> Array:
    target_slices, source_slices = [], []
    for shift, old, new in zip(op.shift, op.source.shape[2:], op.target.shape[2:], strict=True):
        start = max(shift, 0)
        stop = max(min(new, old + shift), start)
        target_slices.append(slice(start, stop))
        source_slices.append(slice(start - shift, stop - shift))
    shifted = device.empty(Spec.packed(op.target.shape, op.source.dtype))
    device.fill(shifted, 0)
    shifted[..., *target_slices] = source[..., *source_slices]
    return shifted


def _upcast_half(array: Array) -> Array:
    """float16 and bfloat16 are computed in float32."""
    if array is None or array.itemsize >= 4:
        return array
    return array.astype(np.float32) if isinstance(array, np.ndarray) else array.float()
