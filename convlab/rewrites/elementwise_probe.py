"""Verification of the elementwise kernel on first use, against the same op in NumPy."""

from functools import partial

import numpy as np

from convlab import devices
from convlab.activations import get_activation_gain
from convlab.algorithm import attach_parameters
from convlab.devices import Array, Device
from convlab.geometry import Shape
from convlab.kernels import compiler
from convlab.kernels.elementwise import ElementwiseOp, make_elementwise_launch
from convlab.kernels.launch import KernelLaunch
from convlab.rewrites.elementwise_fallback import run_elementwise_fallback
from convlab.verification import results
from convlab.verification.probe import NONFINITE_VALUES, LaunchError, run_on_device
from convlab.verification.reference import UNIT_ROUNDOFF
from convlab.verification.results import VerificationResult
from convlab.verification.shrink import MIN_BATCH, resize_channel_parameters, resize_spec, shrink_sizes

MIN_SIZE = 16

_REPRO = """from convlab import devices
from convlab.geometry import ChannelParameters, Spec
from convlab.kernels.elementwise import ElementwiseOp
from convlab.rewrites.elementwise_probe import probe_elementwise

with (device := devices.find({name!r}, {library!r})).make_current():
    print(probe_elementwise(device, {op!r}))
"""


def verify_elementwise(device: Device, op: ElementwiseOp, launch: KernelLaunch) -> VerificationResult:
    """The cached result for the kernel that `launch` runs for `op`. On a cache miss, run a probe."""
    key = compiler.get_toolchain(), launch.request, _get_min_sizes(op)
    if not (result := results.load_result(path := results.get_path(device, key))):
        result = probe_elementwise(device, op)
        results.save_result(path, result)
        make_repro = partial(_REPRO.format, name=device.name, library=device.library, op=op)
        results.log_result(result, "the elementwise kernel", op, make_repro)
    return result


@np.errstate(all="ignore")  # overrides the caller's settings
def probe_elementwise(device: Device, op: ElementwiseOp) -> VerificationResult:
    """Run the kernel on the smallest arrays that give the same compile request, and check every element."""
    request, cpu = make_elementwise_launch(device, op).request, devices.find("cpu")

    def runs_same_code(shape: Shape) -> bool:
        smaller = _resize_op(op, shape)
        is_empty = min(smaller.source.shape, default=1) <= 0
        return not is_empty and make_elementwise_launch(device, smaller).request == request

    if runs_same_code(shape := shrink_sizes(op.target.shape, _get_min_sizes(op), runs_same_code)):
        op = _resize_op(op, shape)
    specs = op.source, op.bias, op.residual, *op.channel_parameters
    arrays: list[Array] = [spec and cpu.random(spec, seed) for seed, spec in enumerate(specs)]
    source, bias, residual, *parameters = arrays
    # The size condition keeps most elements finite.
    if op.source.dtype in UNIT_ROUNDOFF and source.size > 8 and not op.source.may_overlap_itself:
        source.flat[np.arange(len(NONFINITE_VALUES)) * source.size // 3] = NONFINITE_VALUES
    expected = cpu.random(op.target, seed=0)
    run_elementwise_fallback(cpu, op, source, expected, bias, residual, attach_parameters(0.5, parameters))

    def launch(out: Array, source: Array, bias: Array, residual: Array, *parameters: Array) -> None:
        make_elementwise_launch(device, op).run(
            source, out, bias, residual, attach_parameters(0.5, parameters)
        )

    try:
        actual = run_on_device(device, launch, op.target, specs, arrays)
    except LaunchError as error:
        return error.result
    # Each side rounds once to the target's dtype, after a few operations in float32 or float64.
    dtype = np.float64 if op.target.itemsize == 8 else np.float32
    rtol, atol = 4 * UNIT_ROUNDOFF.get(op.target.dtype, 0), 256 * np.finfo(dtype).eps
    atol *= get_activation_gain(op.activation)
    matches = np.isclose(actual.astype(dtype), expected.astype(dtype), rtol, atol, equal_nan=True)
    wrong_count = matches.size - np.count_nonzero(matches)
    return VerificationResult(f"{wrong_count} of {matches.size} elements are wrong" if wrong_count else None)


def _get_min_sizes(op: ElementwiseOp) -> Shape:
    return tuple(min(size, MIN_SIZE if axis else MIN_BATCH) for axis, size in enumerate(op.target.shape))


def _resize_op(op: ElementwiseOp, shape: Shape) -> ElementwiseOp:
    """`op` with a target of this shape, and the same padding or cropping."""
    source = tuple(size + new - old for size, new, old in zip(op.source.shape, shape, op.target.shape))
    return op._replace(
        source=resize_spec(op.source, source),
        target=resize_spec(op.target, shape),
        bias=op.bias and resize_spec(op.bias, shape[1:2]),
        residual=op.residual and resize_spec(op.residual, shape),
        channel_parameters=resize_channel_parameters(op.channel_parameters, shape),
    )
