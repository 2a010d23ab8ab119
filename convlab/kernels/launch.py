"""A kernel launch, prepared ahead of time so that a call supplies only the arrays and the scales."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from convlab.devices import Array, Device, DevicelessGpu, GpuProperties
from convlab.geometry import ChannelParameters, ConvError, Problem, Spec
from convlab.kernels.compiler import CompileRequest, RuntimeArgument, get_triton_version, map_tuple

REGISTERS_PER_SM = 1 << 16
_TRITON_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
_TRITON_TYPES |= {"int8": "i8", "int32": "i32"}

#: An H100 with only two SMs, so that even the interpreter's small problems are split among programs.
_INTERPRETER_GPU = GpuProperties("interpreter", 90, 2, max_shared_memory=227 << 10, l2_cache_size=50 << 20)

#: A driver that rejects one cubin (it is older than Triton's ptxas) rejects all, so no more are compiled.
_load_errors: dict[Device, str] = {}


@dataclass(frozen=True)
class RuntimeInt:
    """An integer argument that is passed at launch, so that one cubin serves every batch and image size.

    The kernel is specialized on the plain ints among a launch's arguments.
    """

    value: int
    divisibility: int = 1  #: a hint that lets Triton vectorize an access by this many elements
    is_int64: bool = False  #: for the strides of an array that spans more than 2³¹ elements

    def __post_init__(self) -> None:
        assert self.value % self.divisibility == 0, f"{self} would be a false hint to the compiler"


def get_target_gpu(device: Device) -> GpuProperties:
    """The GPU for which kernels are planned. On a CPU, it is a nominal one for Triton's interpreter."""
    return device.gpu or _INTERPRETER_GPU


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def get_triton_unavailable_reason(device: Device) -> str | None:
    """Why no Triton kernel can run on `device`, or None."""
    if isinstance(device, DevicelessGpu):  # planning needs no Triton
        return None
    if not get_triton_version():
        return "it needs Triton (pip install triton; Linux only)"
    if not device.gpu:
        return None if is_interpreting() and device.name == "cpu" else "it needs an NVIDIA GPU"
    if is_interpreting():
        return "TRITON_INTERPRET=1 disables Triton's compiler"
    if device.gpu.capability < 75:
        return "Triton needs a GPU of compute capability 7.5 or more"
    return _load_errors.get(device)


def get_kernel_unsupported_reason(problem: Problem, device: Device) -> str | None:
    """Why none of the Triton convolution kernels supports `problem` on `device`, or None."""
    if problem.dtype == "float64":
        return "it accumulates in float32, so it does not support float64"
    if problem.is_vectorized:
        return "it needs one stride per dimension, which NCHW4 and NCHW32 do not have"
    if problem.dtype == "int8" and device.gpu and device.gpu.capability < 80:
        return "Triton needs compute capability 8.0 or more for int8 on tensor cores"
    images = (problem.x, problem.y)
    for name, count in {
        "pixels per batch": max(spec.size // spec.shape[1] for spec in images),
        "elements per image row": max(spec.shape[1] * spec.shape[-1] for spec in images),
        "for padding + kernel size × dilation": max(a.before + a.kernel * a.dilation for a in problem.axes),
        "elements in the extent of w": len(problem.w.extent),
    }.items():
        if count >= 2**30:
            return f"its 32-bit indices need less than 2³⁰ {name}, got {count:,}"
    if problem.dtype == "bfloat16" and not device.gpu and is_interpreting():
        return "Triton's interpreter gives wrong results in bfloat16"
    return get_triton_unavailable_reason(device)


class KernelLaunch:
    """A kernel on a 1-D grid of `grid_size` programs, with all arguments bound but the arrays and scales.

    The kernel's parameters are, in order: a pointer for each of `arrays` (None if absent); the scale, or a
    tuple if `scale_count` > 1; a tuple of pointers if `channel_parameters` is not None; `arguments`;
    `constants` by name; USE_PDL, for `wait_for_grid_dependency`.
    `kernel` and the other keywords are those of `CompileRequest`.
    """

    def __init__(
        self,
        device: Device,
        kernel: str,
        grid_size: int,
        arrays: tuple[Spec | None, ...],
        arguments: tuple[Any, ...] = (),
        *,
        scale_count: int = 0,
        channel_parameters: ChannelParameters | None = None,
        num_warps: int = 4,
        num_stages: int = 1,
        maxnreg: int | None = None,
        cache_in_l1: bool = False,
        prefetches_to_l2: bool = False,
        max_spill_bytes: int | None = None,
        **constants: Any,
    ) -> None:
        self.device, self.grid_size, self._arrays, self._arguments = device, grid_size, arrays, arguments
        self._runtime_ints: list[RuntimeInt] = []
        is_float64 = any(spec and spec.dtype == "float64" for spec in arrays)
        self._scale_format = ("d" if is_float64 else "f") * scale_count
        scales = (RuntimeArgument("fp64" if is_float64 else "fp32"),) * scale_count
        self._channel_parameters = tuple(channel_parameters or ())
        pointers, parameter_ptrs = (
            tuple(map(_declare_pointer, each)) for each in (arrays, self._channel_parameters)
        )
        parameters = (*_group_arguments(pointers, scales, parameter_ptrs), *self._declare(arguments))
        gpu = get_target_gpu(device)
        self._use_pdl = constants["USE_PDL"] = bool(device.gpu) and gpu.capability >= 90
        options = (num_warps, num_stages, gpu.capability, maxnreg, cache_in_l1, prefetches_to_l2)
        limits = (max_spill_bytes, gpu.max_shared_memory)
        self.request = CompileRequest(kernel, parameters, tuple(constants.items()), *options, *limits)
        self.builds = (self.request,) if device.gpu else ()  #: for `Plan.builds`; the interpreter needs none

    def _declare(self, value: Any) -> Any:
        """Replace each `RuntimeInt` in `value` with its type, and record it, in order, for the launch."""
        if isinstance(value, RuntimeInt):
            self._runtime_ints.append(value)
            return RuntimeArgument("i64" if value.is_int64 else "i32", value.divisibility)
        return map_tuple(self._declare, value) if isinstance(value, tuple) else value

    @cached_property
    def run(self) -> Callable[..., None]:
        """`run(*arrays, *scales, *channel_parameters)` launches the kernel on the device's current stream.

        With scale_count=1 it is `run(*arrays, scale)`, where `scale` is that of `Plan.run`.
        """
        launch = self._load() if self.device.gpu else self._interpret
        if len(self._scale_format) != 1 or not any(self._channel_parameters):
            return launch
        return lambda *args: launch(*args[:-1], args[-1].residual, *args[-1].channel_parameters)

    def _load(self) -> Callable[..., None]:
        cubin, threads = self.request(), 32 * self.request.num_warps
        int_format = "".join("q" if each.is_int64 else "i" for each in self._runtime_ints)
        # Triton appends two scratch memory pointers to every kernel's parameters. These kernels use neither.
        array_format, parameter_format = (
            "P" * sum(map(bool, each)) for each in (self._arrays, self._channel_parameters)
        )
        types = array_format + self._scale_format + parameter_format + int_format + "PP"
        bound_arguments = [*(each.value for each in self._runtime_ints), 0, 0]
        try:
            launch = self.device.load(
                cubin.code,
                cubin.entry_point,
                types,
                threads,
                cubin.shared_bytes,
                bound_arguments,
                use_pdl=self._use_pdl,
            )
        except Exception as error:  # pycuda has its own exception classes
            reason = f"the driver cannot load the cubins of Triton {get_triton_version()} ({error})"
            if "out of memory" not in str(error):
                _load_errors[self.device] = reason
            raise ConvError(reason) from error
        return partial(launch, self.grid_size)

    def _interpret(self, *operands: Array | float) -> None:
        from convlab.kernels.interpreter import interpret_kernel

        start, stop = len(self._arrays), len(self._arrays) + len(self._scale_format)
        arrays, scales, parameters = (
            operands[:start],
            operands[start:stop],
            operands[stop:] or self._channel_parameters,
        )
        # The GPU launcher relies on these two conditions.
        pairs = zip(self._arrays + self._channel_parameters, arrays + parameters, strict=True)
        assert all((spec is None) == (array is None) for spec, array in pairs)
        assert all(type(scale) is float for scale in scales)
        arguments = (*_group_arguments(arrays, scales, parameters), *self._arguments)
        interpret_kernel(self.device, self.request, self.grid_size, arguments)


def _declare_pointer(spec: Spec | None) -> RuntimeArgument | None:
    return RuntimeArgument(f"*{_TRITON_TYPES[spec.dtype]}", spec.alignment) if spec else None


def _group_arguments(arrays: Any, scales: Any, channel_parameters: Any) -> tuple[Any, ...]:
    """A kernel's leading arguments, nested as `KernelLaunch` describes."""
    grouped = (*arrays, *([scales] if len(scales) > 1 else scales))
    return (*grouped, channel_parameters) if channel_parameters else grouped


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def next_power_of_two(count: int, minimum: int = 1, maximum: int = 1 << 62) -> int:
    """The smallest power of two ≥ `count`, clamped to [`minimum`, `maximum`]."""
    return max(min(1 << (count - 1).bit_length(), maximum), minimum)
