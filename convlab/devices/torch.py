"""PyTorch tensors: they use PyTorch's allocator, current stream and global flags."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np
import numpy.typing as npt
import psutil
import torch

from convlab.devices import base, driver, torch_internals
from convlab.devices.base import NULL_CONTEXT, Array, Device, GpuDevice, Launcher, get_numpy_dtype
from convlab.devices.numpy import get_spec_from_byte_strides, make_strided_view
from convlab.devices.torch_internals import (
    get_cudnn_benchmark,
    get_cudnn_deterministic,
    get_cudnn_enabled,
    get_deterministic_algorithms,
    get_fp32_precision,
)
from convlab.geometry import ConvError, Options, Shape, Spec
from convlab.geometry.spec import ALL_ITEM_SIZES

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ALL_ITEM_SIZES}

# For the hot path: looking a method up on a tensor takes longer.
_get_address = torch.Tensor.data_ptr
_get_offset = torch.Tensor.storage_offset
_get_storage = torch.Tensor.untyped_storage

#: Inside `restore_flags`: the flags to restore, and PyTorch's flags on entry.
_restored_flags: ContextVar[Any] = ContextVar("convlab_restored_flags", default=None)


def _get_flags() -> tuple[Any, ...]:
    flags = (
        get_cudnn_benchmark(),
        get_cudnn_deterministic(),
        get_deterministic_algorithms(),
        get_fp32_precision("cuda", "conv"),
        get_cudnn_enabled(),
    )
    if restored := _restored_flags.get():
        return tuple(saved if flag == initial else flag for flag, saved, initial in zip(flags, *restored))
    return flags


@contextmanager
def restore_flags(saved: tuple[Any, ...]) -> Iterator[None]:
    """A context in which convlab reads the `saved` value of each PyTorch flag, until that flag is changed.

    The flags themselves are shared by all threads, so they are not written.
    """
    token = _restored_flags.set(None)
    try:
        _restored_flags.set((saved, _get_flags()))
        yield
    finally:
        _restored_flags.reset(token)


def get_current_gpu() -> int:
    if not torch.cuda.is_available() or torch.version.hip:
        raise ConvError("it detects no NVIDIA GPU")
    return torch.cuda.current_device()


def as_tensor(array: npt.NDArray[Any]) -> torch.Tensor:
    """`torch.from_numpy`, for bfloat16 too, and for any byte stride along a dimension of size 1."""
    if any(stride % array.itemsize for stride in array.strides):
        array = make_strided_view(array, get_spec_from_byte_strides(array, array.itemsize), 0)
    if array.dtype.type.__name__ == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class ConvMemoryError(ConvError, torch.OutOfMemoryError):
    """A result exceeds the device's memory. Batch-size finders catch it as `torch.OutOfMemoryError`."""


def check_storage(tensor: torch.Tensor) -> None:
    """Raise unless every element lies in the tensor's storage, which `resize_` may have freed or shrunk."""
    required = (_get_offset(tensor) + _get_span(tensor.shape, tensor.stride())) * tensor.itemsize
    available = _get_storage(tensor).nbytes()
    if available < required and tensor.numel() and not torch_internals.is_zero_tensor(tensor):
        raise ConvError(
            f"a tensor of shape {tuple(tensor.shape)} needs {required} bytes of storage, "
            f"but has {available}.\n"
            "Its storage was freed or resized. Under FSDP, use a parameter only while it is unsharded."
        )


@lru_cache(maxsize=1024)
def _get_span(shape: Shape, strides: Shape) -> int:
    """The number of elements from a tensor's first to its last in memory, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


class TorchDevice(Device):
    """The CPU, or any other PyTorch device that is not an NVIDIA GPU."""

    library = "torch"
    out_of_memory_errors = (MemoryError, torch.OutOfMemoryError)

    def __init__(self, name: str) -> None:
        self.name = name
        self._device = torch.device(name.replace("rocm", "cuda"))
        self.total_memory = psutil.virtual_memory().total if name == "cpu" else None

    def get_spec(self, array: Array) -> Spec:
        dtype = str(array.dtype).removeprefix("torch.")
        return Spec(tuple(array.shape), array.stride(), dtype, self.get_alignment(array))

    def get_signature(self, array: Array) -> Hashable:
        shape, strides, dtype = array.shape, array.stride(), array.dtype
        end = (_get_offset(array) + _get_span(shape, strides)) * dtype.itemsize
        is_stored = end <= _get_storage(array).nbytes()  # see `check_storage`
        return shape, strides, dtype, array.device, _get_address(array) & 15, array.is_neg(), is_stored

    def make_guard(self, arrays: Sequence[Array]) -> base.TensorGuard | None:
        select = itemgetter(*(index for index, array in enumerate(arrays) if array is not None))
        examples = select(arrays)
        if not all(isinstance(array, torch.Tensor) for array in examples):
            return None
        # One call compares each tensor's type, dtype, device, sizes, strides and negative bit.
        guards = torch_internals.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check_metadata = guards.check
        spans = [_get_span(tensor.shape, tensor.stride()) * tensor.itemsize for tensor in examples]

        def guard(others: Sequence[Array]) -> bool:
            tensors = select(others)
            if not check_metadata(*tensors):
                return False
            addresses = index = 0
            for tensor in tensors:  # a counter is faster than zip
                available = _get_storage(tensor).nbytes()  # see `check_storage`
                if offset := _get_offset(tensor):
                    available -= offset * tensor.itemsize
                if available < spans[index]:
                    return False
                index += 1  # noqa: SIM113
                addresses |= _get_address(tensor)
            return not addresses & 15

        return guard if guard(arrays) else None  # it fails if a tensor is misaligned or is passed twice

    get_address = staticmethod(_get_address)  # type: ignore[assignment]

    def import_array(self, array: Array) -> Array:
        if array.layout != torch.strided or array.is_nested:
            raise ConvError("sparse and nested tensors cannot be convolved.\nMake the tensor dense first.")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise ConvError(
                f"{type(array).__name__} defines __torch_dispatch__, so its values are not in its storage.\n"
                "Pass a plain tensor, or call conv, conv_transpose or conv_backward."
            )
        if torch_internals.is_zero_tensor(array):  # autograd's ZeroTensor has no storage
            return array.clone()
        check_storage(array)
        return array.resolve_neg()  # a lazily negated tensor stores the opposite signs

    def prepare_output(self, array: Array) -> None:
        if array.requires_grad and torch.is_grad_enabled():
            raise ConvError("out requires grad, but autograd cannot track a write into it.\nOmit `out`.")
        if not array.is_inference():
            # Otherwise a backward pass that saved `array` would silently use the new values.
            torch_internals.increment_version((array,))
        elif not torch.is_inference_mode_enabled():
            raise ConvError("out is an inference tensor, which is read-only outside inference mode.")

    get_flags = staticmethod(_get_flags)

    def get_default_options(self) -> Options:
        return Options(deterministic=_get_flags()[2])

    def empty(self, spec: Spec) -> Array:
        dtype = TORCH_DTYPES[spec.dtype]
        return torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=self._device)

    def allocate_workspace(self, nbytes: int) -> Array:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def view(self, array: Array, spec: Spec, offset: int = 0) -> Array:
        return array.detach().as_strided(spec.shape, spec.strides, array.storage_offset() + offset)

    def upload(self, array: npt.NDArray[Any]) -> Array:
        return as_tensor(array.copy(order="K")).to(self._device)

    def download(self, array: Array) -> npt.NDArray[Any]:
        if array.dtype == torch.bfloat16:
            return self.download(array.detach().view(torch.int16)).view(get_numpy_dtype("bfloat16"))
        return array.numpy(force=True)

    def upload_bits(self, array: npt.NDArray[Any], dtype: str) -> Array:
        return as_tensor(array).view(TORCH_DTYPES[dtype]).to(self._device, copy=True)

    def download_bits(self, array: Array, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        return self.download(array.view(torch.int16) if array.dtype == torch.bfloat16 else array).view(dtype)

    def fill(self, array: Array, value: float) -> None:
        array.fill_(value)

    def synchronize(self) -> None:
        if self._device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(self._device)

    def _generate_random(self, count: int, dtype: str, seed: int) -> Array:
        generator = torch.Generator(self._device).manual_seed(seed)
        sample: Any = partial(torch.randint, -128, 128) if "int" in dtype else torch.randn
        return sample((count,), generator=generator, dtype=TORCH_DTYPES[dtype], device=self._device)


class TorchGpu(TorchDevice, GpuDevice):
    array_module = torch

    def __init__(self, name: str) -> None:
        super().__init__(name)
        get_current_gpu()
        self.index = self._device.index
        if self.index >= torch.cuda.device_count():
            raise ConvError(f"{name} does not exist: the GPU count is {torch.cuda.device_count()}")
        properties: Any = torch.cuda.get_device_properties(self.index)
        self.total_memory = properties.total_memory
        self.gpu = base.GpuProperties(
            properties.name,
            10 * properties.major + properties.minor,
            properties.multi_processor_count,
            properties.shared_memory_per_block_optin,
            properties.L2_cache_size,
        )
        self._get_raw_stream = partial(torch_internals.get_cuda_stream, self.index)
        self._thread = threading.local()

    def get_default_options(self) -> Options:
        benchmark, cudnn_deterministic, all_deterministic, precision, cudnn = _get_flags()
        return Options(benchmark, cudnn_deterministic or all_deterministic, precision == "tf32", cudnn=cudnn)

    def empty(self, spec: Spec) -> Array:
        if torch_internals.get_cuda_device() != self.index:
            return super().empty(spec)
        return torch_internals.empty_strided_cuda(spec.shape, spec.strides, TORCH_DTYPES[spec.dtype])

    def make_allocator(self, spec: Spec) -> Callable[[], Array]:
        return partial(torch_internals.empty_strided_cuda, spec.shape, spec.strides, TORCH_DTYPES[spec.dtype])

    def allocate_workspace(self, nbytes: int) -> Array:
        if torch_internals.get_cuda_device() != self.index:
            return super().allocate_workspace(nbytes)
        return torch_internals.empty_strided_cuda((nbytes,), (1,), torch.uint8)

    def to_compute_array(self, array: Array) -> Array:
        return array.detach()

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def make_current(self) -> AbstractContextManager[Any]:
        if torch_internals.get_cuda_device() == self.index and hasattr(self._thread, "has_context"):
            return NULL_CONTEXT
        return self._switch_device()

    @contextmanager
    def _switch_device(self) -> Iterator[None]:
        with torch.cuda.device(self.index):
            if not hasattr(self._thread, "has_context"):
                driver.bind_primary_context(self.index)
                self._thread.has_context = True
            yield

    def get_stream(self) -> int:
        return self._get_raw_stream()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    @contextmanager
    def isolate_from_capture(self) -> Iterator[None]:
        with driver.relax_capture_mode(), torch.cuda.stream(self._side_stream):
            yield

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        # torch.cuda.Stream() comes from a pool, and may be the stream that is being captured.
        return torch.cuda.ExternalStream(driver.create_stream(), self._device)

    def _load_kernel(self, kernel: base.KernelImage) -> Launcher:
        return driver.make_launcher(self.index, kernel, self.get_address, self._get_raw_stream)

    def _record_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _get_elapsed_ms(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end))
