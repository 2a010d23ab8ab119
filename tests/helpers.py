"""Checks every algorithm on a device against float64, so that a test case is one line:

check_convolution(device, (2, 3, 9, 7), (4, 3, 3, 2), stride=2, direction="backward_input", dtype="float16")
"""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from convlab import Problem, cpu, devices, tuning
from convlab.algorithm import Plan, attach_parameters, map_scale_arrays, to_scales
from convlab.devices.base import get_numpy_dtype
from convlab.devices.numpy import make_strided_view
from convlab.geometry import FLOAT_ITEM_SIZES, Spec
from convlab.rewrites import Rewrite
from convlab.tuning.registry import iterate_families
from convlab.tuning.selection import check_verification, compile_in_parallel
from convlab.verification.reference import compute_magnitude, get_tolerance_options

ROOT = Path(__file__).parents[1]
DTYPES = tuple(FLOAT_ITEM_SIZES)
#: The maximum shared memory per block, by compute capability.
SHARED_MEMORY_BYTES = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
#: Each activation except PReLU, as `convlab.conv` takes it and as a function of (torch.nn.functional, z).
ACTIVATIONS = {
    "relu": lambda F, z: F.relu(z),
    "relu6": lambda F, z: F.relu6(z),
    "sigmoid": lambda F, z: F.sigmoid(z),
    "hswish": lambda F, z: F.hardswish(z),
    "silu": lambda F, z: F.silu(z),
    "gelu": lambda F, z: F.gelu(z),
    "gelu_tanh": lambda F, z: F.gelu(z, approximate="tanh"),
    "mish": lambda F, z: F.mish(z),
    "tanh": lambda F, z: F.tanh(z),
    "hsigmoid": lambda F, z: F.hardsigmoid(z),
    "leaky_relu(0.2)": lambda F, z: F.leaky_relu(z, 0.2),
    "leaky_relu(-0.7)": lambda F, z: F.leaky_relu(z, -0.7),
    "elu(1.7)": lambda F, z: F.elu(z, 1.7),
    "clamp(-inf, 0.3)": lambda F, z: z.clamp(max=0.3),
    "hardtanh": lambda F, z: F.hardtanh(z),
}
#: Keywords of `Problem.of` for every step of the epilogue. See also `with_per_sample_parameters`.
EXTENDED_EPILOGUE = dict.fromkeys(["bias", "residual", "channel_scale", "channel_shift", "slope"], True)
EXTENDED_EPILOGUE |= dict(activation="prelu", residual_after_activation=True)
GUARD_BYTES = 256  #: NaN on either side of an array, which reveals out-of-bounds writes and reads

#: On a GPU only the first supported variant of a Triton family or a rewrite runs. With "cudnn", each rewrite
#: wraps all of cuDNN's algorithms, which compiles nothing more. With "1", every Triton variant runs too.
EVERY_VARIANT = os.environ.get("CONVLAB_TEST_EVERY_VARIANT")


def make_random_array(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(get_numpy_dtype(dtype))


def apply_pytorch_activation(activation, z):
    import torch

    return ACTIVATIONS[activation](torch.nn.functional, z) if activation else z


def to_channels_last(array):
    """A copy of a NumPy array with the strides that PyTorch gives a channels-last one."""
    result = devices.find("cpu").empty(Spec.packed(array.shape, array.dtype.name, channels_last=True))
    result[...] = array
    return result


def make_problem(device, x, w, **keywords):
    """`Problem.of` from shapes or specs, for a device's arrays."""
    return Problem.of(x, w, device=device.name, library=device.library, **keywords)


def with_per_sample_parameters(problem):
    """`problem` with a float32 scale and a shift of shape (N, K). The shift is half of a wider array."""
    batch, channels = shape = problem.result.shape[:2]
    scale, shift = Spec.packed(shape, "float32"), Spec((batch, channels), (2 * channels, 1), problem.dtype)
    return replace(problem, channel_parameters=problem.channel_parameters._replace(scale=scale, shift=shift))


def make_host_operands(problem, seed=0):
    """Operands for a problem as NumPy arrays, which a test may edit before `check_problem`."""
    specs = (problem.a, problem.b, problem.bias, problem.residual, *problem.channel_parameters)
    arrays = [
        spec and make_random_array(spec.shape, spec.dtype, 4 * seed + n) for n, spec in enumerate(specs)
    ]
    return tuning.Operands(*arrays[:4], scale=attach_parameters(0.5, arrays[4:]))


class GuardedArray:
    """An array of exactly one spec on a device, with NaN in its gaps and all around it."""

    def __init__(self, device, spec, values=None):
        self.device, self.spec, guard = device, spec, GUARD_BYTES // spec.itemsize
        self.offset = guard * (1 - spec.extent.start // guard) + spec.alignment % 16 // spec.itemsize
        memory = np.full(self.offset + spec.extent.stop + guard, np.nan, get_numpy_dtype(spec.dtype))
        if values is not None:
            make_strided_view(memory, spec, self.offset)[...] = values
        self.memory = device.upload(memory)
        self.array = device.view(self.memory, spec, self.offset)

    def read(self):
        """The values, and whether the gaps and the guards are still NaN."""
        memory = self.device.download(self.memory).astype(np.float64)
        view = make_strided_view(memory, Spec(self.spec.shape, self.spec.strides, "float64"), self.offset)
        values = view.copy()
        view[...] = np.nan
        return values, bool(np.isnan(memory).all())


@contextmanager
def guard_workspace(device):
    """Fill each workspace allocation with NaN, and put guards around it. Yields the list of those guards."""
    guards, empty, byte_dtype = [], type(device).empty, device.allocate_workspace(1).dtype
    if not device.gpu:  # there NumPy allocates, and checks its own bounds
        yield guards
        return

    def allocate_guarded_workspace(nbytes):
        words, guard = -(-nbytes // 4), GUARD_BYTES // 4
        memory = empty(device, Spec.packed((words + 2 * guard,), "float32"))
        device.fill(memory, np.nan)
        guards.extend([memory[:guard], memory[guard + words :]])
        return memory.view(byte_dtype)[GUARD_BYTES : GUARD_BYTES + nbytes]

    def allocate_guarded_array(spec):
        guard = GUARD_BYTES // spec.itemsize
        memory = empty(device, Spec.packed((spec.size + 2 * guard,), spec.dtype))
        device.fill(memory, np.nan)
        guards.extend([memory[:guard], memory[guard + spec.size :]])
        return device.view(memory, spec, guard)

    with (
        patch.object(device, "allocate_workspace", allocate_guarded_workspace),
        patch.object(device, "empty", allocate_guarded_array),
    ):
        yield guards


def list_plans(problem):
    """(algorithm, plan) for each algorithm that supports `problem`, within the limit of `EVERY_VARIANT`."""
    supported = []
    with devices.of(problem).make_current():
        for family in iterate_families(problem):
            is_costly = problem.on_gpu and (family.compiles or isinstance(family, Rewrite))
            is_requested = EVERY_VARIANT == "1" or (EVERY_VARIANT == "cudnn" and not family.compiles)
            for algorithm in family.variants(problem):
                if isinstance(plan := tuning.attempt(algorithm, problem, build=False), Plan):
                    supported.append((algorithm, plan))
                    if is_costly and not is_requested:
                        break
    compile_in_parallel(build for _, plan in supported for build in plan.builds)
    return supported


class ExpectedResult:
    """A problem's result in float64, and each output's tolerance."""

    def __init__(self, problem, values):
        *arrays, scale = values
        arrays = [None if array is None else array.astype(np.float64) for array in arrays]
        magnitudes = [
            None if array is None else np.abs(np.nan_to_num(array, posinf=0, neginf=0)) for array in arrays
        ]
        self.problem = problem
        with np.errstate(all="ignore"):
            self.exact = cpu.compute_reference(problem, *arrays, scale)
        scales = to_scales(map_scale_arrays(np.float64, scale))
        a, b, bias, residual = magnitudes
        sum_magnitude = cpu.compute_reference(problem.without_epilogue(), a, b)
        residual = None if residual is None else scales.residual * residual.reshape(self.exact.shape)
        self.magnitude = compute_magnitude(sum_magnitude, bias, residual, scales.channel_parameters)
        self.terms = cpu.compute_reference(
            problem.without_epilogue(), np.ones(problem.a.shape), np.ones(problem.b.shape)
        )

    def get_tolerance(self, **options):
        exact = np.nan_to_num(self.exact, posinf=0, neginf=0)
        return tuning.tolerance(self.problem, exact, self.magnitude, self.terms, **options)

    def find_mismatch(self, result, **options):
        """A description of the mismatch, or None. `result` must be non-finite exactly where float64 is."""
        result = np.asarray(result, np.float64).reshape(self.exact.shape)
        finite = np.isfinite(self.exact)
        exact = np.where(finite, self.exact, 0)
        tolerance = self.get_tolerance(**options)
        failed = np.where(finite, ~(np.abs(result - exact) <= tolerance), np.isfinite(result))
        if not failed.any():
            return None
        index = tuple(int(i) for i in np.argwhere(failed)[0])
        ratios = np.abs(result - exact)[failed] / np.maximum(tolerance[failed], 1e-300)
        return (
            f"{failed.sum()} of {failed.size} outputs differ ({np.isnan(result[failed]).sum()} are NaN, "
            f"and the max error of the others is {np.nanmax(ratios, initial=0):.3g} × tolerance); "
            f"at {index}, expected {self.exact[index]:.7g}, got {result[index]:.7g}"
        )


def upload_guarded(problem, values):
    """NumPy operands as guarded arrays on the problem's device."""
    device, parameters = devices.of(problem), to_scales(values.scale).channel_parameters
    specs = (problem.a, problem.b, problem.bias, problem.residual, *problem.channel_parameters)
    pairs = zip(specs, (*values[:4], *parameters))
    arrays = [spec and GuardedArray(device, spec, array).array for spec, array in pairs]
    return tuning.Operands(*arrays[:4], attach_parameters(values.scale, arrays[4:]))


def run_guarded(problem, plan, values):
    """Run a plan on NumPy operands. Returns its result in float64, and the buffers that it overran."""
    device = devices.of(problem)
    a, b, *epilogue = upload_guarded(problem, values)
    out = GuardedArray(device, problem.result)
    with device.make_current(), guard_workspace(device) as guards:
        plan.run(a, b, out.array, *epilogue)
    result, is_intact = out.read()
    overrun = [] if is_intact else ["result"]
    if not all(np.isnan(device.download(guard).astype(np.float32)).all() for guard in guards):
        overrun.append("workspace")
    return result, overrun


def is_rejected_by_verification(algorithm, problem, plan):
    """A cuDNN engine may be incorrect if verification rejects it. Our kernels must always be correct."""
    return not algorithm.compiles and bool(check_verification(algorithm, problem, plan))


def check_problem(problem, values=None, *, transforms=True):
    """Check the accuracy and the guards of every algorithm that supports `problem`. Returns their results."""
    values = values or make_host_operands(problem)
    expected, results, failures = ExpectedResult(problem, values), {}, []
    for algorithm, plan in list_plans(problem):
        if algorithm.transforms and not transforms:
            continue
        try:
            results[algorithm.name], overrun = run_guarded(problem, plan, values)
        except Exception as error:
            failures.append(f"{algorithm.name}: raised {type(error).__name__}: {str(error)[:400]}")
            continue
        if mismatch := expected.find_mismatch(results[algorithm.name], **get_tolerance_options(algorithm)):
            if is_rejected_by_verification(algorithm, problem, plan):
                del results[algorithm.name]
            else:
                failures.append(f"{algorithm.name}: {mismatch}")
        failures += [f"{algorithm.name}: wrote outside its {buffer}" for buffer in overrun]
    assert not failures, "\n".join([str(problem), *failures, f"({len(results)} algorithms ran)"])
    assert results, f"no algorithm supports it:\n{tuning.explain(problem)}"
    return results


def check_convolution(device, x, w, **keywords):
    """`check_problem` from shapes or specs, with the keywords of `Problem.of`."""
    return check_problem(make_problem(device, x, w, **keywords))


def assert_matches_reference(device, result, problem, values):
    """Compare a public call's result with float64. `values` are its NumPy operands, in the plan's order."""
    options = get_tolerance_options(
        tuning.select_algorithm(problem).algorithm if problem.allows_tf32 else None
    )
    mismatch = ExpectedResult(problem, tuning.Operands(*values)).find_mismatch(
        device.download(result), **options
    )
    assert not mismatch, f"{problem}\n{mismatch}"


def make_python_command(script, *blocked):
    """The command that runs a script in a new interpreter that cannot import the `blocked` packages."""
    prelude = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); sys.modules.update(dict.fromkeys({blocked!r}))\n"
    )
    return [sys.executable, "-c", prelude + textwrap.dedent(script)]


def run_python(script, *blocked, **environment):
    """Run `script` in a new interpreter, assert that it exits cleanly, and return its standard output."""
    process = subprocess.run(
        make_python_command(script, *blocked),
        capture_output=True,
        text=True,
        timeout=240,
        env=os.environ | environment,
    )
    is_clean = (
        process.returncode == 0
        and "Exception ignored" not in process.stderr
        and "PyCUDA" not in process.stderr
    )
    assert is_clean, f"exit status {process.returncode}\n{process.stdout[-2000:]}\n{process.stderr[-4000:]}"
    return process.stdout
