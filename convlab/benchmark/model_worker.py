"""The worker process of the model benchmark. It compiles some variants of a model, and then times them."""

import os
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn
from tqdm import tqdm

import convlab
from convlab import tuning
from convlab.benchmark.harness import RunConfig
from convlab.benchmark.model_cases import GradientPenaltyCase, ModelCase, Step
from convlab.benchmark.results import GRAPH_COLUMNS
from convlab.benchmark.workers import Checkpoint, enable_cudnn_benchmark, format_error
from convlab.devices import Device, torch_internals
from convlab.geometry import Problem
from convlab.nn.profiling.recorder import record_convolutions
from convlab.tuning.autotune import list_compile_requests, list_first_call_requests
from convlab.tuning.selection import compile_in_parallel

#: The variants of one group share a process, and so their kernels and cuDNN's autotuning results.
#: Each has its arguments of torch.compile, or None if it is not compiled.
VARIANT_GROUPS: dict[str, dict[str, Any]] = {
    "pytorch": {"compile": {}, "pytorch": None},
    "convlab": {"convlab_compile": {}, "convlab": None},
    "backend": {
        "backend": {"backend": "convlab"},
        "backend_reduce_overhead": {"backend": "convlab", "mode": "reduce-overhead"},
    },
}

#: The resources that a worker requests while it prepares: a core to compile on, or the device alone.
CORE, DEVICE = "core", "device"

ROUND_COUNT = 7
#: mode="reduce-overhead" records its CUDA graphs in the second call.
WARM_UP_STEP_COUNT = 3
#: Of a larger output, about this many elements are compared.
MAX_SAMPLE_SIZE = 1 << 20

#: PyTorch's autotuning of a double backward can take minutes, and cannot be interrupted. It runs several
#: engines, some very slow, so its duration is estimated as this multiple of one untuned call.
AUTOTUNE_COST_FACTOR = 50

Outputs = list[npt.NDArray[np.float64]]


class Measurement(NamedTuple):
    variant: str
    column: str
    time_us: float | None = None
    outputs: Outputs | None = None
    note: str = ""


def run_worker(
    group: str,
    cases: list[ModelCase],
    config: RunConfig,
    cache_directory: str,
    thread_count: int,
    checkpoint: Checkpoint,
) -> None:
    """The task. Its messages are resource requests, then None, then each case's measurements and None."""
    os.environ["CONVLAB_CACHE"] = cache_directory
    tqdm.set_lock(threading.RLock())  # Inductor uses tqdm, whose default lock leaks when a process is killed
    if cases[0].device.gpu:
        torch.set_num_threads(1)
        torch.cuda.set_device(cases[0].device_name)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    # Dynamo reads `freezing` too, so an option of torch.compile would not suffice.
    torch_internals.inductor_config.freezing = group == "pytorch"
    torch_internals.inductor_config.compile_threads = thread_count
    torch_internals.functorch_config.force_non_lazy_backward_lowering = True  # before the device is acquired
    convlab.set_options(benchmark=False)  # it would follow cudnn.benchmark

    runners = [CaseRunner(case, group, config) for case in cases]
    cases[0].device.empty_cache()
    if any(runner.models for runner in runners):
        enable_cudnn_benchmark(cases[0].device)
    if group == "backend":  # its problems are not known before it runs
        convlab.set_options(benchmark=cases[0].is_autotuned)
    lease = ResourceLease(checkpoint)
    for runner in runners:
        runner.warm_up(lease)
    checkpoint(None)
    for runner in runners:
        for measurement in runner.iterate_measurements():
            checkpoint(measurement)
        checkpoint(None)


class ResourceLease:
    """A worker holds one resource at a time. Requesting another releases it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._resource = checkpoint, ""

    def acquire(self, resource: str) -> None:
        if resource != self._resource:
            self._checkpoint(resource)
            self._resource = resource

    @contextmanager
    def compile_without_device(self) -> Iterator[None]:
        """Hold a core while Dynamo compiles, and then the device, since a graph's first run autotunes."""
        self.acquire(CORE)
        with torch_internals.watch_compilations(lambda: self.acquire(CORE), lambda: self.acquire(DEVICE)):
            yield


class CaseRunner:
    """The variants of one group for one case. A variant that raises gets a note, and the others continue."""

    def __init__(self, case: ModelCase, group: str, config: RunConfig) -> None:
        self.case, self.group, self.config = case, group, config
        self.models: dict[str, Any] = {}
        self.problems: list[Problem] = []
        self.measurements: list[Measurement] = []  #: not sent yet
        variants = {name: each for name, each in VARIANT_GROUPS[group].items() if name in case.variants}
        self.model: Any = None
        with self._record_failure(*variants):
            torch.manual_seed(0)
            self.model = case.build_model()
            if group == "convlab" and variants:
                self.model = case.apply_convlab(self.model)
                self._prepare_kernels()
            for variant, arguments in variants.items():
                with self._record_failure(variant):
                    is_eager = arguments is None
                    self.models[variant] = self.model if is_eager else torch.compile(self.model, **arguments)

    @contextmanager
    def _record_failure(self, *variants: str, suffix: str = "_us") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for variant in variants:
                self.models.pop(variant, None)
                self.measurements.append(Measurement(variant, variant + suffix, note=format_error(error)))

    def _prepare_kernels(self) -> None:
        """Compile and verify convlab's kernels, which the first step would do while it holds the device."""
        with self.case.enable_autocast():
            usages = record_convolutions(self.model, self.case.make_input(), compute=False)
        self.problems = [call.create_problem(each) for call, usage in usages.items() for each in +usage.runs]
        list_requests = list_compile_requests if self.case.is_autotuned else list_first_call_requests
        compile_in_parallel(request for problem in self.problems for request in list_requests(problem))
        if not self.case.is_autotuned:
            for problem in self.problems:
                tuning.select_algorithm(problem)

    def _make_step(self, model: nn.Module) -> Step:
        torch.manual_seed(1)
        return self.case.make_step(model, self.case.make_input())

    def warm_up(self, lease: ResourceLease) -> None:
        """Compile and autotune each variant."""
        if self.problems and self.case.is_autotuned:
            lease.acquire(DEVICE)
            with self._record_failure(*self.models):
                for problem in self.problems:
                    tuning.race(problem, budget=self.config.budget or 0, thorough=False)
        for variant, model in list(self.models.items()):
            with self._record_failure(variant):
                if model is not self.model:
                    with lease.compile_without_device():
                        self._make_step(model)()
                lease.acquire(DEVICE)
                self._autotune(variant, model)
                self.case.device.empty_cache()
        if (
            self.group == "pytorch" and "pytorch" not in self.case.variants
        ):  # the reference of the differences
            lease.acquire(DEVICE)
            with self._record_failure("pytorch"):
                outputs = self._sample_outputs(self._make_step(self.model)())
                self.measurements.append(Measurement("pytorch", "pytorch_us", outputs=outputs))
                self.case.device.empty_cache()

    def _autotune(self, variant: str, model: nn.Module) -> None:
        if variant == "pytorch" and isinstance(self.case, GradientPenaltyCase) and self.case.device.gpu:
            time_us, outputs = self._time_untuned()
            if time_us * AUTOTUNE_COST_FACTOR > self.config.baseline_timeout * 1e6:
                del self.models[variant]
                self.measurements.append(Measurement(variant, "pytorch_us", time_us, outputs, "untuned"))
                return
        step = self._make_step(model)
        for _ in range(WARM_UP_STEP_COUNT):
            step()
        self.case.device.synchronize()

    def _time_untuned(self) -> tuple[float, Outputs]:
        """Return µs and the outputs without autotuning, on a new thread: PyTorch caches plans per thread."""

        def run_twice() -> tuple[float, Outputs]:
            with torch.autograd.set_multithreading_enabled(False), self.case.device.make_current():
                step = self._make_step(self.model)
                outputs = self._sample_outputs(step())
                return _time_steps(self.case.device, step, 1), outputs

        self.case.device.synchronize()  # the new thread uses the default stream
        was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        try:
            with ThreadPoolExecutor(1) as executor:
                return executor.submit(run_twice).result()
        finally:
            torch.backends.cudnn.benchmark = was_enabled

    def iterate_measurements(self) -> Iterator[Measurement]:
        """CUDA graphs are last, because a failed capture may leave the process unusable."""
        for suffix in ("_us", "_graph_us") if self.case.device.gpu else ("_us",):
            for variant in [each for each in self.models if suffix == "_us" or each in GRAPH_COLUMNS]:
                yield from self._pop_measurements()
                with self._record_failure(variant, suffix=suffix):
                    result = self._measure(self.models[variant], as_graph=suffix == "_graph_us")
                    self.measurements.append(Measurement(variant, variant + suffix, *result))
                    self.case.device.empty_cache()
        yield from self._pop_measurements()

    def _pop_measurements(self) -> Iterator[Measurement]:
        while self.measurements:
            yield self.measurements.pop(0)

    def _measure(self, model: nn.Module, as_graph: bool) -> tuple[float, Outputs]:
        step = self._make_step(model)
        step()  # creates the optimizer's state
        run = _capture_graph(step) if as_graph else step
        estimate_us, round_us = _time_steps(self.case.device, run, 1), 1e6 * self.config.timing
        round_count = min(ROUND_COUNT, 1 + int(ROUND_COUNT * round_us / estimate_us))  # fewer of a long step
        repeat_count = max(1, int(round_us / estimate_us))
        times_us = [_time_steps(self.case.device, run, repeat_count) for _ in range(round_count)]
        return statistics.median(times_us), self._sample_outputs(run())

    def _sample_outputs(self, result: Tensor) -> Outputs:
        flattened = [tensor.detach().flatten() for tensor in self.case.list_outputs(self.model, result)]
        # An odd stride reaches every channel, where their count is a power of two.
        return [each[:: len(each) // MAX_SAMPLE_SIZE | 1].double().numpy(force=True) for each in flattened]


def _capture_graph(step: Step) -> Step:
    """The caller must keep `step` alive, because the graph reads the tensors that it owns."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    replay()  # the first replay uploads the graph
    return replay


def _time_steps(device: Device, step: Step, repeat_count: int) -> float:
    """Return the wall-clock µs per step of consecutive steps, including the host's time as in a real loop."""
    device.synchronize()
    start = time.perf_counter()
    for _ in range(repeat_count):
        step()
    device.synchronize()
    return (time.perf_counter() - start) * 1e6 / repeat_count
