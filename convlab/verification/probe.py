"""The probe: run an algorithm on generated data, and compare it with float64.

NumPy generates the data and the reference. So the GPU runs nothing but the code under test, no library's
random state changes, and a first call does not wait for PyTorch's kernels to load. Nor does it wait
for the import of numpy.random or ml_dtypes: the arrays are encoded as in `devices.bits`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from math import inf, isqrt, nan
from random import Random
from typing import Any

import numpy as np
import numpy.typing as npt

from convlab import devices
from convlab.algorithm import Algorithm, Plan, attach_parameters, to_scales
from convlab.devices import Array, Device, bits
from convlab.devices.base import get_storage_size
from convlab.devices.numpy import generate_encoded, get_memory, upload_memory
from convlab.devices.random import draw_integers
from convlab.geometry import ConvError, Problem, Spec
from convlab.verification import reference
from convlab.verification.reference import Index, Operands, Sample
from convlab.verification.results import VerificationResult

#: Multiplications in the reference for the finite run. This bounds its time to about 10 ms.
MAX_PRODUCTS = 2**19
#: Outputs that are checked around each non-finite input.
MIN_NEIGHBORS, MAX_NEIGHBORS = 4, 24
NONFINITE_VALUES = (-inf, nan, inf)


class LaunchError(Exception):
    """The code under test raised an error. `result` is the probe's outcome."""

    def __init__(self, error: Exception) -> None:
        # A ConvError is a rejection by cuDNN or the driver. Any other is a crash, such as an illegal address.
        failure = f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        self.result = VerificationResult(failure, is_persistent=not isinstance(error, ConvError))


def run_on_device(
    device: Device,
    launch: Callable[..., object],
    result: Spec,
    specs: Sequence[Spec | None],
    arrays: Sequence[Array],
    *,
    encoded: bool = False,
) -> Array:
    """Upload NumPy `arrays`, call `launch(out, *arrays)`, and download `out`.

    Each array must have been allocated for its spec in `specs`, since its memory is uploaded as it is.
    With `encoded`, the result is encoded as in `bits`.
    """
    poison = bits.encode(reference.get_poison_value(result), result.dtype)
    with device.isolate_from_capture():
        uploaded = [
            spec and upload_memory(device, spec.storage, get_memory(array, spec.storage))
            for spec, array in zip(specs, arrays)
        ]
        out = upload_memory(device, result.storage, np.full(get_storage_size(result.storage), poison))
        try:
            launch(out, *uploaded)
            return device.download_bits(out, poison.dtype) if encoded else device.download(out)
        except device.out_of_memory_errors:
            raise
        except Exception as error:
            raise LaunchError(error) from error


@np.errstate(all="ignore")  # overrides the caller's settings
def run_probe(algorithm: Algorithm, problem: Problem) -> VerificationResult:
    """Verify an algorithm on exactly this problem."""
    probe = Probe(algorithm, problem)
    try:
        result = probe.check_finite()
        # A transform may make any output non-finite, so it only needs one run, to check that none is lost.
        for shift in (0,) if algorithm.transforms else (0, 1):
            if result == VerificationResult() and problem.dtype != "int8":
                result = probe.check_nonfinite(shift)
    except LaunchError as error:
        return error.result
    return result


class Probe:
    """One algorithm's plan, and NumPy operands for it."""

    def __init__(self, algorithm: Algorithm, problem: Problem) -> None:
        self.algorithm, self.device = algorithm, devices.of(problem)
        self.plan: Plan = algorithm.plan(problem)
        self.problem = replace(problem, device="cpu", library="numpy")
        self.operands = reference.generate_operands(self.problem, generate_encoded)
        self.tolerance_options = reference.get_tolerance_options(algorithm)
        self.generator = Random(0)
        if problem.has_tail and problem.dtype != "int8":
            # Sums on the scale of the bias reveal rounding before the epilogue, and saturate no activation.
            w = generate_encoded(problem.b, seed=1, std=1 / isqrt(reference.get_reduction_length(problem)))
            scale = attach_parameters(0.5, to_scales(self.operands.scale).channel_parameters)
            self.operands = self.operands._replace(b=w, scale=scale)

    def run(self, operands: Operands) -> Array:
        """The plan's result for NumPy operands, as a NumPy array."""
        problem, scale = self.problem, operands.scale

        def launch(out: Array, a: Array, b: Array, bias: Array, residual: Array, *rest: Array) -> None:
            w_scale, *uploaded = rest
            base = scale if w_scale is None else scale._replace(w=w_scale)
            self.plan.run(a, b, out, bias, residual, attach_parameters(base, uploaded))

        specs = (
            problem.a,
            problem.b,
            problem.bias,
            problem.residual,
            problem.w_scale,
            *problem.channel_parameters,
        )
        arrays = (*operands[:4], getattr(scale, "w", None), *to_scales(scale).channel_parameters)
        return run_on_device(self.device, launch, problem.result, specs, arrays, encoded=True)

    def check_finite(self) -> VerificationResult:
        problem, result = self.problem, self.run(self.operands)
        if invalid_count := np.count_nonzero(bits.find_nonfinite(result)):
            return VerificationResult(f"{invalid_count} of {result.size} outputs are unwritten or not finite")
        sample = Sample(problem, self.operands, reference.select_sample_index(problem, MAX_PRODUCTS))
        if not (accuracy := sample.judge(result, **self.tolerance_options)).passed:
            return VerificationResult(f"its relative error against float64 is {accuracy.error:.1e}")
        # bfloat16 may be rounded before the epilogue. float16 may not, since the sum could overflow there.
        is_strict = problem.dtype == "float16" or (problem.dtype == "bfloat16" and not problem.has_tail)
        if is_strict and not self.algorithm.transforms and not sample.judge(result, strict=True).passed:
            return VerificationResult(f"it rounds partial sums to {problem.dtype}", is_defect=False)
        return VerificationResult()

    def check_nonfinite(self, shift: int) -> VerificationResult:
        """Write −∞, NaN and +∞ into x or dy. `shift` moves them to another phase of the stride."""
        problem, a = self.problem, self.operands.a
        inputs, neighbors = self._select_inputs(shift)
        original = a[inputs]
        a[inputs] = bits.encode(np.roll(NONFINITE_VALUES, shift)[: len(original)], problem.dtype)
        result = self.run(self.operands)
        mismatches = self._select_mismatches(inputs, result, max_count=len(neighbors[0]))
        sample = Sample(problem, self.operands, tuple(map(np.concatenate, zip(neighbors, *mismatches))))
        a[inputs] = original

        actual, expected = sample.read(result), sample.exact
        if (np.isfinite(actual) & ~np.isfinite(expected)).any():
            return VerificationResult("it turns a NaN or an infinity into a finite number")
        finite = np.isfinite(actual)
        tolerance = sample.get_tolerance(**self.tolerance_options)
        if (np.abs(actual[finite] - expected[finite]) > tolerance[finite]).any():
            return VerificationResult("a NaN or an infinity corrupts finite outputs near it")
        # backward_weight may multiply a non-finite value by the zeros of the padding: see docs/numerics.md.
        if not (~finite & np.isfinite(sample.magnitude)).any() or problem.direction == "backward_weight":
            return VerificationResult()
        if self.algorithm.transforms or self.algorithm.may_propagate_nan:
            return VerificationResult(propagates_nan=True)
        return VerificationResult("it propagates NaN outside the receptive field")

    def _select_mismatches(self, inputs: Index, result: Array, max_count: int) -> list[Index]:
        """Up to `max_count` finite outputs that read `inputs`, and as many non-finite ones that do not.

        Only the reference can judge them, since an activation may saturate, and `a` may overlap itself.
        """
        if self.problem.direction == "backward_weight":
            return []
        dependents = tuple(reference.get_output_coordinates(self.problem, inputs).T)
        nonfinite = bits.find_nonfinite(result)
        flat_indices = [np.ravel_multi_index(dependents, result.shape)[~nonfinite[dependents]]]
        nonfinite[dependents] = False
        if nonfinite.any():  # much faster than flatnonzero
            flat_indices.append(np.flatnonzero(nonfinite))
        selections = (
            each[self.generator.sample(range(len(each)), min(len(each), max_count))] for each in flat_indices
        )
        return [np.unravel_index(selection, result.shape) for selection in selections]

    def _move_to_nonempty_phase(self, output: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        """Move `output` in place to a stride phase that reads inputs, and return their coordinates."""
        start = output[2:].copy()
        for offset in product(*map(range, self.problem.stride)):
            output[2:] = (start + offset) % self.problem.result.shape[2:]
            if len(coordinates := reference.get_input_coordinates(self.problem, tuple(output[:, None]))):
                break
        return coordinates

    def _select_inputs(self, shift: int) -> tuple[Index, Index]:
        """Three distant coordinates in x or dy, and those of outputs that read them or lie nearby."""
        shape = np.array(self.problem.result.shape)
        fractions: Any = np.array([[0, 0, 0.2], [0.99, 0.99, 0.5], [0.5, 0.5, 0.8]])
        centers = (shape * fractions[:, [0, 1, *[2] * self.problem.rank]]).astype(np.int64)
        inputs = []
        for phase, center in enumerate(centers):
            coordinates = self._move_to_nonempty_phase(center)
            if len(coordinates):  # empty if the receptive fields there hold only padding
                position = coordinates[(len(coordinates) // 2 + phase) % len(coordinates)]
                position[2:] += shift
                inputs.append(position % self.problem.a.shape)
        radius = np.array([0, 4, *[2] * self.problem.rank])
        count = MAX_PRODUCTS // (16 * reference.get_reduction_length(self.problem))
        count = min(max(count, MIN_NEIGHBORS), MAX_NEIGHBORS)
        offsets = draw_integers(self.generator, 2 * radius + 1, (count, len(centers), len(shape))) - radius
        offsets[0] = 0
        offsets[: count // 2, :, 2:] = 0  # other channels of the same pixel
        neighbors = (centers + offsets).clip(0, shape - 1).reshape(-1, len(shape))
        return tuple(np.array(inputs, np.int64).reshape(-1, len(shape)).T), tuple(neighbors.T)
