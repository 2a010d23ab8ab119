"""`CompiledCall`, which Inductor's code runs in place of the operator, and parallel precompilation."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from convlab import devices, settings
from convlab.algorithm import BuildFunction
from convlab.devices.torch import TorchDevice
from convlab.geometry import Arguments, ConvError, Spec
from convlab.runtime import dispatch
from convlab.runtime.describe import describe_problem
from convlab.runtime.operands import OUT, W, X
from convlab.tuning import autotune, saved, selection

#: The index of the operand that a backward pass does not read. The result has its shape.
UNREAD_INDICES = {"backward_input": X, "backward_weight": W}


class CallDescription(NamedTuple):
    """A call without its data. `specs` are in the order of `ConvOperands`."""

    device: str
    direction: str
    arguments: Arguments
    algorithm: str | None
    specs: tuple[Spec | None, ...]


#: The calls of graphs that are loaded, and have not run yet.
_pending_calls: deque[CallDescription] = deque()


class CompiledCall:
    """One pass in a compiled graph. It bypasses PyTorch's dispatcher, and writes to Inductor's buffer.

    If `is_static`, Inductor guarantees the operands' specs, except for their alignment. So the call keeps its
    entry of the plan cache, and skips the lookup, which would take twice as long as the rest of this class.
    Inductor caches the code that constructs this on disk, so the signature must remain compatible.
    """

    def __init__(self, call: CallDescription, residual_scale: float, is_static: bool) -> None:
        self._call, self._residual_scale, self._is_static = call, residual_scale, is_static
        results = OUT, UNREAD_INDICES.get(call.direction, OUT)
        inputs = [index for index, spec in enumerate(call.specs) if spec and index not in results]
        positions = {index: position for position, index in enumerate(inputs)} | dict.fromkeys(results, -2)
        #: (*inputs, out, None) → `ConvOperands`
        self._arrange_operands = itemgetter(*(positions.get(index, -1) for index in range(len(call.specs))))
        self._last_lookup: tuple[Hashable, dispatch.PlanCacheEntry] | None = None
        _pending_calls.append(call)

    def __call__(self, *inputs: Tensor, out: Tensor) -> None:
        operands, addresses = self._arrange_operands((*inputs, out, None)), out.data_ptr()
        for tensor in inputs:
            addresses |= tensor.data_ptr()
        key = settings.get_overrides(), saved.generation, TorchDevice.get_flags()
        is_cacheable = self._is_static and not addresses & 15
        if is_cacheable and (last := self._last_lookup) and last[0] == key:
            entry = last[1]
        else:
            if _pending_calls:
                precompile_kernels(_pop_pending_calls())
            call = self._call
            entry = dispatch.get_cache_entry(call.direction, call.arguments, call.algorithm, operands)
            if is_cacheable:
                self._last_lookup = key, entry
        entry.run(operands, self._residual_scale)


def _pop_pending_calls() -> Iterable[CallDescription]:
    with suppress(IndexError):  # popping is atomic, unlike a test for emptiness followed by a pop
        while True:
            yield _pending_calls.popleft()


def precompile_kernels(calls: Iterable[CallDescription]) -> None:
    """Compile the kernels that `calls` will run on all CPU cores, with a progress bar if that takes long."""
    requests = {request for call in set(calls) for request in _list_compile_requests(call)}
    if not requests:
        return
    with tqdm(desc="convlab: compiling", total=len(requests), unit="kernel", delay=2, leave=False) as bar:

        def compile_and_count(request: BuildFunction) -> None:
            try:
                request()
            finally:
                bar.update()

        selection.compile_in_parallel(partial(compile_and_count, request) for request in requests)


def _list_compile_requests(call: CallDescription) -> Sequence[BuildFunction]:
    """Errors are left for the call itself to raise."""
    if not call.device.startswith("cuda"):
        return ()
    with suppress(ConvError):
        device = devices.find(call.device, "torch")
        problem = describe_problem(device, call.direction, call.arguments, call.specs)
        return autotune.list_first_call_requests(problem, call.algorithm)
    return ()
