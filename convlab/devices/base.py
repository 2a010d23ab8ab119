"""The `Device` interface, and the timers for CPUs and GPUs."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from math import gcd, inf
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from convlab.devices.random import generate_values
from convlab.geometry import Options, Spec
from convlab.geometry.spec import MAX_ALIGNMENT

#: A NumPy array, a PyTorch tensor or a pycuda GPUArray.
Array = Any
#: launch(grid_size, *arguments), on the current stream. An argument is an array or a number; None is skipped.
Launcher = Callable[..., None]
#: guard(arrays) → whether they match the arrays that the guard was made for.
TensorGuard = Callable[[Sequence[Array]], bool]

#: A single time below this may be a stall of the host, so `Device.time` does not rely on it.
MAX_STALL_US = 50_000
NULL_CONTEXT = nullcontext()


@cache
def get_numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":  # ml_dtypes registers it with NumPy, and is slow to import
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def to_kernel_parameters(arguments: Sequence[Array], get_address: Callable[[Array], int]) -> list[float]:
    """A `Launcher`'s arguments, with an address in place of each array."""
    return [arg if type(arg) in (float, int) else get_address(arg) for arg in arguments if arg is not None]


def get_storage_offset(spec: Spec) -> int:
    """The offset of the first element in a new allocation, for the strides and alignment of `spec`."""
    per_load = MAX_ALIGNMENT // spec.itemsize
    return -(spec.extent.start // per_load) * per_load + spec.alignment % MAX_ALIGNMENT // spec.itemsize


def get_storage_size(spec: Spec) -> int:
    """The number of elements in a new allocation for `spec`."""
    return get_storage_offset(spec) + spec.extent.stop


class GpuProperties(NamedTuple):
    name: str
    capability: int  #: compute capability times 10: 90 for an H100
    sm_count: int
    max_shared_memory: int  #: bytes per thread block
    l2_cache_size: int  #: bytes


class KernelImage(NamedTuple):
    """The arguments of `Device.load`."""

    cubin: bytes
    entry: str
    types: str
    threads: int
    shared: int
    last: Sequence[float]
    use_pdl: bool


class Device(ABC):
    """One array library on one processor, such as PyTorch on "cuda:0"."""

    library: str
    name: str
    gpu: GpuProperties | None = None  #: None unless it is an NVIDIA GPU
    total_memory: int | None = None  #: bytes, if known
    out_of_memory_errors: tuple[type[BaseException], ...] = (MemoryError,)
    array_module: Any = np  #: `numpy` or `torch`, whichever accepts the result of `to_compute_array`
    _timer_overhead_us = 1.0  #: per timed call

    @abstractmethod
    def get_spec(self, array: Array) -> Spec:
        """The shape, element strides, dtype and alignment of `array`."""

    @abstractmethod
    def get_signature(self, array: Array) -> Hashable:
        """A cheap cache key, which two arrays share only if they have the same device and spec."""

    def make_guard(self, arrays: Sequence[Array]) -> TensorGuard | None:
        """A check for the signatures of `arrays`, if the library has a faster one than `get_signature`.

        The guard may give false negatives, but no false positives. It ignores indices where `arrays` is None.
        """
        return None

    @abstractmethod
    def get_address(self, array: Array) -> int:
        """The address of the first element."""

    def get_alignment(self, array: Array) -> int:
        return gcd(self.get_address(array), MAX_ALIGNMENT)

    @abstractmethod
    def import_array(self, array: Array) -> Array:
        """`array` as plans accept it: usually unchanged, but a CuPy or JAX array becomes a GPUArray."""

    def synchronize_external_stream(self, array: Array) -> None:  # noqa: B027 (only pycuda needs it)
        """After a call on an imported array, wait until its library may read, modify or free it."""

    @abstractmethod
    def prepare_output(self, array: Array) -> None:
        """Prepare to write into the caller's `out` array. Raises `ConvError` if it is not writable."""

    def get_flags(self) -> Hashable:
        """The library's global settings, as a cheap cache key."""
        return None

    def get_default_options(self) -> Options:
        """The options that those settings imply."""
        return Options()

    @abstractmethod
    def empty(self, spec: Spec) -> Array:
        """An uninitialized, aligned array for a packed `spec`. Use it only on the current stream."""

    def make_allocator(self, spec: Spec) -> Callable[[], Array]:
        """`empty` with its arguments prepared in advance. Call the result only inside `make_current`."""
        return lambda: self.empty(spec)

    @abstractmethod
    def allocate_workspace(self, nbytes: int) -> Array:
        """Like `empty`, for a 1-D uint8 array."""

    @abstractmethod
    def view(self, array: Array, spec: Spec, offset: int = 0) -> Array:
        """A view with the shape and strides of `spec`, which starts `offset` elements after `array`."""

    @abstractmethod
    def upload(self, array: npt.NDArray[Any]) -> Array:
        """A copy of a NumPy array on this device, with the same dimension order in memory."""

    @abstractmethod
    def download(self, array: Array) -> npt.NDArray[Any]:
        """`array` as a NumPy array: a view on a CPU, and otherwise a copy."""

    def upload_bits(self, array: npt.NDArray[Any], dtype: str) -> Array:
        """`upload` for a packed 1-D array that holds the bits of `dtype`, in any dtype of that width."""
        return self.upload(array.view(get_numpy_dtype(dtype)))

    def download_bits(self, array: Array, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        """`download`, with the bits reinterpreted as `dtype`, which has the same width."""
        return self.download(array).view(dtype)

    def to_compute_array(self, array: Array) -> Array:
        """`array` in a form that `array_module` can index and compute with."""
        return self.download(array)

    @abstractmethod
    def fill(self, array: Array, value: float) -> None:
        """Set each element of a packed array."""

    def random(self, spec: Spec, seed: int) -> Array:
        """An array with exactly the strides and alignment of `spec`: standard normal, or uniform int8."""
        memory = self._generate_random(get_storage_size(spec), spec.dtype, seed)
        return self.view(memory, spec, get_storage_offset(spec))

    def _generate_random(self, count: int, dtype: str, seed: int) -> Array:
        return self.upload_bits(generate_values(count, dtype, seed), dtype)

    def empty_cache(self) -> None:  # noqa: B027 (a CPU has no caching allocator)
        """Release the caching allocator's unused memory."""

    def make_current(self) -> AbstractContextManager[Any]:
        """A context manager in which this is the calling thread's current GPU."""
        return NULL_CONTEXT

    def get_stream(self) -> int:
        """The handle of the current CUDA stream."""
        return 0

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, which rules out timing and device-to-host copies."""
        return False

    def isolate_from_capture(self) -> AbstractContextManager[Any]:
        """A context manager whose work runs eagerly, and may be read back, even during graph capture."""
        return NULL_CONTEXT

    def synchronize(self) -> None:  # noqa: B027 (a CPU runs synchronously)
        """Wait for all enqueued work."""

    def load(
        self,
        cubin: bytes,
        entry: str,
        types: str,
        threads: int,
        shared: int,
        last: Sequence[float] = (),
        *,
        use_pdl: bool = False,
    ) -> Launcher:
        """Load the kernel `entry`, for blocks of `threads` threads with `shared` bytes of shared memory.

        `types` has one `struct` format code per parameter. `last` holds constant trailing arguments, which
        the launcher does not take. `use_pdl` permits programmatic dependent launch: the kernel may start
        before the previous one ends, and must itself wait for that one's results.
        """
        return self._load_kernel(KernelImage(cubin, entry, types, threads, shared, last, use_pdl))

    def _load_kernel(self, kernel: KernelImage) -> Launcher:
        raise NotImplementedError(f"{self.name} cannot run a cubin")

    def time(
        self,
        function: Callable[[], object],
        seconds: float = 0.05,
        *,
        warm_up: bool = True,
        early_stop_us: float = inf,
    ) -> float:
        """The median time of `function()` in µs, over about `seconds`. A longer call is timed once or twice.

        `warm_up` adds an untimed call. Timing stops if the first two calls exceed `early_stop_us`.
        """
        if self.name == "cpu":
            _wait_until_idle()
        if warm_up:
            function()
        (first,) = self._times(function, 1)
        if seconds * 1e6 <= first < MAX_STALL_US:
            first = min(first, *self._times(function, 1))
        if early_stop_us < first < seconds * 1e6 and (second := self._times(function, 1)[0]) > early_stop_us:
            return min(first, second)
        repeats = min(int(seconds * 1e6 / (first + self._timer_overhead_us)), 100)
        return statistics.median([first, *self._times(function, max(repeats, 2))]) if repeats else first

    def _times(self, function: Callable[[], object], repeats: int) -> list[float]:
        times_us = []
        for _ in range(repeats):
            self.synchronize()
            start = time.perf_counter()
            function()
            self.synchronize()
            times_us.append((time.perf_counter() - start) * 1e6)
        return times_us

    def __repr__(self) -> str:
        return f"<{self.library} arrays on {self.name}>"


def _wait_until_idle() -> None:
    """After a matrix product, NumPy's BLAS threads spin-wait for a while and compete with PyTorch's."""
    for _ in range(20):
        start = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start < 0.003:
            return


class GpuDevice(Device):
    """An NVIDIA GPU, under PyTorch or pycuda. Both are timed with CUDA events."""

    gpu: GpuProperties
    _timer_overhead_us = 100.0

    @abstractmethod
    def _record_event(self) -> Any:
        """Record a timing event on the current stream, and return it."""

    @abstractmethod
    def _get_elapsed_ms(self, start: Any, end: Any) -> float: ...

    def _times(self, function: Callable[[], object], repeats: int) -> list[float]:
        # Overwriting five times the L2 cache's size flushes it. It also keeps the GPU busy while the host
        # launches the call, so that the events measure device time without launch latency.
        flush = self.empty(Spec.packed((5 * self.gpu.l2_cache_size // 4,), "float32"))
        events = []
        self.fill(flush, 0)
        for _ in range(repeats):
            self.fill(flush, 0)
            start = self._record_event()
            function()
            events.append((start, self._record_event()))
        self.synchronize()
        return [1000 * self._get_elapsed_ms(start, end) for start, end in events]
