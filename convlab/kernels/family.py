"""The kernels as algorithms. As in Triton's autotuner, a performance model prunes a family's configs."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from convlab import devices
from convlab.algorithm import ALL_EPILOGUE_STEPS, Algorithm, Plan, RunFunction
from convlab.devices import Array, GpuProperties
from convlab.geometry import Problem, Spec
from convlab.kernels import compiler
from convlab.kernels.launch import KernelLaunch, get_kernel_unsupported_reason, get_target_gpu


class TritonAlgorithm(Algorithm):
    compiles = True

    def get_toolchain(self) -> str:
        return compiler.get_toolchain()


class KernelFamily[Config](TritonAlgorithm):
    """A kernel with one variant per config. The abstract methods are given the canonicalized problem."""

    epilogue_steps = ALL_EPILOGUE_STEPS

    def variants(self, problem: Problem) -> Sequence[Algorithm]:
        if self.get_unsupported_reason(problem):
            return [self]
        configs = self.prune_configs(self.canonicalize(problem), get_target_gpu(devices.of(problem)))
        return [KernelVariant(self, config) for config in configs] or [self]

    def find_variant(self, problem: Problem, name: str) -> Algorithm | None:
        if self.get_unsupported_reason(problem):
            return None
        gpu, config_name = get_target_gpu(devices.of(problem)), name.partition(":")[2]
        config = self.find_config(self.canonicalize(problem), config_name, gpu)
        return None if config is None else KernelVariant(self, config)

    def why_not(self, problem: Problem) -> str | None:
        return self.get_unsupported_reason(problem)

    def plan(self, problem: Problem) -> Plan:
        return self.variants(problem)[0].plan(problem)

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        """Why no config supports `problem`, or None."""
        return get_kernel_unsupported_reason(problem, devices.of(problem))

    def canonicalize(self, problem: Problem) -> Problem:
        """The same convolution on the same memory, with three spatial dimensions."""
        return problem.with_rank(3)

    @abstractmethod
    def prune_configs(self, problem: Problem, gpu: GpuProperties) -> Sequence[Config]:
        """The top k configs by estimated time, fastest first."""

    @abstractmethod
    def find_config(self, problem: Problem, name: str, gpu: GpuProperties) -> Config | None:
        """The config with the lowest estimate among all those whose `str` is `name`."""

    @abstractmethod
    def estimate_us(self, problem: Problem, config: Config, gpu: GpuProperties) -> float: ...

    @abstractmethod
    def plan_config(self, problem: Problem, config: Config, gpu: GpuProperties) -> Plan: ...


class KernelVariant[Config](TritonAlgorithm):
    def __init__(self, family: KernelFamily[Config], config: Config) -> None:
        self.family, self.config, self.epilogue_steps = family, config, family.epilogue_steps
        self.name, self.notes = f"{family.name}:{config}", family.notes

    def why_not(self, problem: Problem) -> str | None:
        return self.family.get_unsupported_reason(problem)

    def estimate(self, problem: Problem) -> float:
        gpu = get_target_gpu(devices.of(problem))
        return self.family.estimate_us(self.family.canonicalize(problem), self.config, gpu)

    def plan(self, problem: Problem) -> Plan:
        gpu = get_target_gpu(devices.of(problem))
        return self.family.plan_config(self.family.canonicalize(problem), self.config, gpu)


class AuxiliaryKernel(NamedTuple):
    """A workspace array, and the launch that writes it before the main kernel or reads it afterwards."""

    workspace: Spec
    launch: KernelLaunch

    def fill_workspace(self, source: Array, *arguments: Any) -> Array:
        workspace = self.launch.device.empty(self.workspace)
        self.launch.run(source, workspace, *arguments)
        return workspace


def make_plan(run: RunFunction, main: KernelLaunch, *optional_kernels: AuxiliaryKernel | None) -> Plan:
    kernels = list(filter(None, optional_kernels))
    launches = [main, *(kernel.launch for kernel in kernels)]
    builds = tuple(build for launch in launches for build in launch.builds)
    code_key = tuple(launch.request for launch in launches)
    return Plan(run, sum(kernel.workspace.nbytes for kernel in kernels), builds=builds, code_key=code_key)
