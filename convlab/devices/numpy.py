"""NumPy arrays on the CPU."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import numpy.typing as npt
import psutil
from numpy.lib.stride_tricks import as_strided

from convlab.devices.base import Array, Device, get_numpy_dtype, get_storage_offset, get_storage_size
from convlab.devices.random import generate_values
from convlab.geometry import ConvError, Shape, Spec


def get_current_gpu() -> int:
    raise ConvError("NumPy arrays are always on the CPU")


def get_byte_strides(spec: Spec) -> Shape:
    return tuple(stride * spec.itemsize for stride in spec.strides)


def get_spec_from_byte_strides(array: Array, alignment: int) -> Spec:
    """The spec of a NumPy array or a GPUArray, whose strides are in bytes."""
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Spec(array.shape, strides, array.dtype.name, alignment)


def make_strided_view(array: npt.NDArray[Any], spec: Spec, offset: int) -> npt.NDArray[Any]:
    """`as_strided`, with an `offset` in elements and with support for bfloat16. It ignores `spec.dtype`."""
    bits = array.view(f"u{array.itemsize}")
    start = as_strided(bits, (2,), (offset * array.itemsize,))[1:]
    strides = [stride * array.itemsize for stride in spec.strides]
    return as_strided(start, spec.shape, strides).view(array.dtype)


def upload_memory(device: Device, spec: Spec, memory: npt.NDArray[Any]) -> Array:
    """An array on `device` with exactly the strides and alignment of `spec`, from its allocation's bits."""
    return device.view(device.upload_bits(memory, spec.dtype), spec, get_storage_offset(spec))


def upload_strided(device: Device, spec: Spec, values: npt.ArrayLike) -> Array:
    """`upload_memory` for an array that is filled with `values`."""
    memory = np.zeros(get_storage_size(spec), get_numpy_dtype(spec.dtype))
    make_strided_view(memory, spec, get_storage_offset(spec))[...] = values
    return upload_memory(device, spec, memory)


def get_memory(array: npt.NDArray[Any], spec: Spec) -> npt.NDArray[Any]:
    """The allocation of an `array` that `generate_encoded`, `upload_strided` or `random` made for `spec`."""
    assert array.strides == get_byte_strides(spec) or not array.size
    return make_strided_view(
        array, Spec.packed((get_storage_size(spec),), spec.dtype), -get_storage_offset(spec)
    )


def generate_encoded(spec: Spec, seed: int, std: float = 1.0) -> npt.NDArray[Any]:
    """`Device.random` for NumPy, but encoded as in `bits`."""
    memory = generate_values(get_storage_size(spec), spec.dtype, seed, std)
    return make_strided_view(memory, spec, get_storage_offset(spec))


class NumpyDevice(Device):
    library = "numpy"
    name = "cpu"

    def __init__(self) -> None:
        self.total_memory = psutil.virtual_memory().total

    def get_spec(self, array: Array) -> Spec:
        return get_spec_from_byte_strides(array, self.get_alignment(array))

    def get_signature(self, array: Array) -> Hashable:
        return array.shape, array.strides, array.dtype, array.flags.aligned

    def get_address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def get_alignment(self, array: Array) -> int:
        return 16  # no CPU algorithm depends on alignment, so it must not vary the cache key

    def import_array(self, array: Array) -> Array:
        if isinstance(array, np.ma.MaskedArray):
            raise ConvError("a masked array's mask would be ignored.\nPass array.filled(numpy.nan).")
        if array.dtype.isnative and array.flags.aligned:
            return array
        return array.astype(array.dtype.newbyteorder("="))  # FITS and netCDF files are big-endian

    def prepare_output(self, array: Array) -> None:
        if not array.flags.writeable:
            raise ConvError("out is read-only.")

    def empty(self, spec: Spec) -> Array:
        memory = self.allocate_workspace(spec.nbytes)
        return np.ndarray(spec.shape, get_numpy_dtype(spec.dtype), memory, strides=get_byte_strides(spec))

    def allocate_workspace(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)

    def view(self, array: Array, spec: Spec, offset: int = 0) -> Array:
        return make_strided_view(array, spec, offset)

    def upload(self, array: npt.NDArray[Any]) -> Array:
        return array.copy(order="K")

    def download(self, array: Array) -> npt.NDArray[Any]:
        return np.asarray(array)

    def fill(self, array: Array, value: float) -> None:
        array.fill(value)
