"""Ahead-of-time compilation of a Triton kernel to a cubin, which needs no GPU, behind a disk cache.

Triton has its own cache, but importing Triton and looking up a key takes over a second.
"""

import hashlib
import json
import logging
import os
import re
import subprocess
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from convlab import devices, settings
from convlab.geometry import ConvError
from convlab.geometry.errors import format_bytes

log = logging.getLogger("convlab")

#: Contract a·b + c to one FMA instruction. Triton has announced that this will cease to be its default.
_FMA_OPTIONS = {"enable_fp_fusion": True}
#: Blackwell keeps accumulators in tensor memory. Triton checks this limit only in its own launcher.
_MAX_TENSOR_MEMORY_COLUMNS = 512
_import_lock = threading.Lock()


class RuntimeArgument(NamedTuple):
    """What the compiler knows of a kernel parameter whose value is given at launch."""

    type: str  #: in Triton's spelling, such as "*bf16" or "i32"
    divisibility: int = 1  #: the value, or the address, is a multiple of this


class Cubin(NamedTuple):
    code: bytes
    entry_point: str
    shared_bytes: int
    spill_bytes: int  #: register spills per thread; measured only if the request has `max_spill_bytes`


@dataclass(frozen=True)
class CompileRequest:
    """Everything that determines a cubin. It is a cache key, and can be pickled for another process."""

    kernel: str  #: "module.function", in `convlab.kernels.source`
    parameters: tuple[Any, ...]  #: positional: `RuntimeArgument`s and constants, in nested tuples
    constants: tuple[tuple[str, Any], ...]  #: the tl.constexpr parameters, by name
    num_warps: int
    num_stages: int
    capability: int
    maxnreg: int | None = None  #: the register limit per thread
    cache_in_l1: bool = False  #: see `extract_cubin`
    prefetches_to_l2: bool = False  #: see `extract_cubin`
    max_spill_bytes: int | None = None
    max_shared_memory: int | None = None

    def __call__(self) -> Cubin:
        """Compile or load from the cache. Raises `ConvError` if that fails or the cubin exceeds a limit."""
        cubin = get_cubin(self)
        for resource, needed, limit in [
            ("shared memory", cubin.shared_bytes, self.max_shared_memory),
            ("local memory for register spills", cubin.spill_bytes, self.max_spill_bytes),
        ]:
            if limit is not None and needed > limit:
                excess = f"{format_bytes(needed)} of {resource}; the limit is {format_bytes(limit)}"
                raise ConvError(f"it needs {excess}")
        return cubin


@cache
def get_triton_version() -> str | None:
    """None if Triton is not installed."""
    return devices.get_package_version("triton") if devices.is_installed("triton") else None


def import_kernel(kernel: str) -> Any:
    module, name = kernel.split(".")
    with _import_lock:  # Triton has circular imports, which are not thread-safe
        return getattr(import_module(f"convlab.kernels.source.{module}"), name)


def compile_with_triton(request: CompileRequest) -> Any:
    """Return Triton's `CompiledKernel`, whose `.asm` has each stage: "ttir", "ttgir", "ptx", "cubin"."""
    function = import_kernel(request.kernel)
    import triton
    from triton.backends.compiler import GPUTarget

    def get_type(value: Any) -> Any:
        if isinstance(value, RuntimeArgument):
            return value.type
        return map_tuple(get_type, value) if isinstance(value, tuple) else "constexpr"

    arguments = dict(zip(function.arg_names, request.parameters)) | dict(request.constants)
    assert arguments.keys() == set(function.arg_names), "Triton would ignore an unknown constant"
    signature = {name: get_type(arguments[name]) for name in function.arg_names}
    constants, hints = {}, {}
    # Triton 3.6 freezes a tuple's type when it sets one of its leaves, so the deepest leaves must go first.
    leaves = _iterate_leaves(tuple(arguments[name] for name in function.arg_names))
    for path, value in sorted(leaves, key=lambda leaf: -len(leaf[0])):
        if not isinstance(value, RuntimeArgument):
            constants[path] = value
        elif value.divisibility > 1:
            hints[path] = [["tt.divisibility", value.divisibility]]
    options = {name: getattr(request, name) for name in ("num_warps", "num_stages", "maxnreg")}
    source = triton.compiler.ASTSource(function, signature, constants, hints)
    return triton.compile(source, GPUTarget("cuda", request.capability, 32), options | _FMA_OPTIONS)


@lru_cache(maxsize=1024)
def get_cubin(request: CompileRequest) -> Cubin:
    """Load from the disk cache, or compile. A failure is a `ConvError`, so the next algorithm is tried."""
    key = hashlib.sha256(repr((request, get_toolchain())).encode()).hexdigest()
    path = settings.get_cache_directory() / "kernels" / f"{key[:32]}.zip"
    # A corrupt archive raises many exception types. It is then compiled again and replaced.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        return Cubin(archive.read("cubin"), **json.loads(archive.read("metadata.json")))
    log.debug("compiling %s", request.kernel)
    try:
        compiled = compile_with_triton(request)
        if (columns := getattr(compiled.metadata, "tmem_size", None) or 0) > _MAX_TENSOR_MEMORY_COLUMNS:
            raise ValueError(f"it needs {columns} columns of tensor memory")
        code = extract_cubin(compiled, request)
        spill_bytes = 0 if request.max_spill_bytes is None else _read_spill_bytes(code)
        cubin = Cubin(code, compiled.metadata.name, compiled.metadata.shared, spill_bytes)
    except Exception as error:  # Triton raises many exception types, and so does a broken installation
        log.warning("Triton could not compile %s: %r", request.kernel, error)
        raise ConvError(f"Triton could not compile it ({type(error).__name__})\n{error}") from error
    with suppress(OSError):  # without the cache, the next process only has to compile again
        _save_cubin(path, cubin)
    return cubin


def extract_cubin(compiled: Any, request: CompileRequest) -> bytes:
    """Return the machine code, with two cache policies that Triton's language cannot express.

    `cache_in_l1`: loads of overlapping windows hit L1, which Triton's 16-byte `cp.async` bypasses (`.cg`).
    `prefetches_to_l2`: a load that misses fetches 256 bytes into L2, for a kernel that reads them next.
    PTX defines both qualifiers as performance hints, so neither edit can change a result.
    """
    ptx = compiled.asm["ptx"]
    if request.cache_in_l1:
        ptx = ptx.replace("cp.async.cg", "cp.async.ca")
    if request.prefetches_to_l2 and request.capability >= 80:
        ptx = ptx.replace("ld.global.", "ld.global.L2::256B.")
    return compiled.asm["cubin"] if ptx == compiled.asm["ptx"] else assemble_ptx(ptx, request.capability)


def assemble_ptx(ptx: str, capability: int) -> bytes:
    """Run Triton's copy of ptxas for a GPU of this compute capability."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend.make_cubin(ptx, {}, backend.parse_options(_FMA_OPTIONS), capability)


def _read_spill_bytes(code: bytes) -> int:
    """Triton reports spills only for a kernel that is loaded on a GPU, but it ships cuobjdump."""
    import triton

    cuobjdump = triton.knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code)
        usage = subprocess.check_output([cuobjdump, "-res-usage", file.name], text=True)
    return int(re.findall(r"STACK:(\d+)", usage)[0])


def _save_cubin(path: Path, cubin: Cubin) -> None:
    """Write a zip file, for its checksum: a corrupt cubin must never reach the GPU."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        archive.writestr("cubin", cubin.code)
        archive.writestr("metadata.json", json.dumps(dict(zip(cubin._fields[1:], cubin[1:]))))
    os.replace(file.name, path)


@cache
def get_toolchain() -> str:
    """What determines a cubin besides its request: Triton's version and a hash of our source."""
    paths = [Path(__file__), *sorted(Path(__file__).parent.glob("source/*.py"))]
    source = b"".join(path.read_bytes() for path in paths)
    return f"Triton {get_triton_version()}, source {hashlib.sha256(source).hexdigest()}"


def map_tuple(function: Any, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """`map` that preserves the type of a named tuple."""
    return getattr(values, "_make", tuple)(map(function, values))  # type: ignore[no-any-return]


def _iterate_leaves(values: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Yield (index path, value) for each leaf of nested tuples, in order."""
    for index, value in enumerate(values):
        if isinstance(value, tuple) and not isinstance(value, RuntimeArgument):
            yield from _iterate_leaves(value, (*path, index))
        else:
            yield (*path, index), value
