"""Accuracy checks: the tolerance formula, and a float64 reference for a sample of the outputs."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from math import nan, prod, sqrt
from random import Random
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from convlab import devices
from convlab.activations import apply_epilogue, get_activation_gain
from convlab.algorithm import Algorithm, Scales, attach_parameters, to_scales
from convlab.devices import Array, bits
from convlab.devices.numpy import get_spec_from_byte_strides, make_strided_view, upload_strided
from convlab.devices.random import draw_integers, draw_uniform
from convlab.geometry import ChannelParameters, Problem, Shape, Spec

Floats = npt.NDArray[np.float64]
Index = tuple[npt.NDArray[np.int64], ...]

#: The maximum relative error of one rounding.
UNIT_ROUNDOFF = {"float16": 2**-11, "bfloat16": 2**-8, "tf32": 2**-11, "float32": 2**-24, "float64": 2**-53}
_SMALLEST_FLOAT16 = 2.0**-24

MIN_SAMPLES, MAX_SAMPLES = 32, 1024
#: Multiplications in a reference, by array module. Very long reductions get fewer samples.
_MAX_PRODUCTS = {np.__name__: 2**24, "torch": 2**28}
#: Multiplications at a time. NumPy's temporaries then stay in the CPU's cache.
_CHUNK_PRODUCTS = {np.__name__: 2**16, "torch": 2**23}


def tolerance(
    problem: Problem,
    exact: Any,
    magnitude: Any,
    terms: Any,
    *,
    transforms: bool = False,
    truncates_tf32: bool = False,
    strict: bool = False,
) -> Any:
    """The maximum absolute error of each output of `problem`. The three arrays have one value per output.

    Args:
        exact: The float64 value, after the epilogue.
        magnitude: Σ|x||w| over the receptive field, plus |bias| and |scaled residual|: `compute_magnitude`.
        terms: The number of products in that sum.
        transforms, truncates_tf32: The algorithm's attributes of the same names.
        strict: Allow no rounding of partial sums to float16 or bfloat16.
    """
    magnitude = magnitude * (gain := get_activation_gain(problem.activation))
    if problem.dtype == "int8":  # exact accumulation, a float32 epilogue, and rounding to an integer
        return 8 * UNIT_ROUNDOFF["float32"] * magnitude + 0.5 * (problem.y.dtype == "int8")
    output_roundoff = UNIT_ROUNDOFF[problem.dtype]
    operand_roundoff = UNIT_ROUNDOFF["tf32"] if problem.allows_tf32 else output_roundoff
    accumulator_roundoff = min(output_roundoff, UNIT_ROUNDOFF["float32"])
    if strict and problem.x.itemsize == 2:
        operand_roundoff = 0
    if transforms:  # each rounding error reaches all the outputs, and the transform matrices amplify it
        magnitude, terms = 16 * np.max(magnitude, initial=0), np.max(terms, initial=0)
    sqrt_terms = np.sqrt(np.maximum(terms, 1))
    # Rounding the operands, or a partial sum, gives errors of either sign, which mostly cancel. Tensor
    # cores round the accumulator toward zero, so those errors grow with the reduction length.
    sum_error = magnitude * (8 * operand_roundoff / sqrt_terms + accumulator_roundoff * (4 + sqrt_terms))
    if truncates_tf32 and problem.allows_tf32 and problem.direction == "backward_weight":
        sum_error = sum_error + 2 * operand_roundoff * np.abs(exact)  # truncation biases every product to 0
    activation_error = 8 * gain * accumulator_roundoff if problem.activation else 0
    underflow_error = _SMALLEST_FLOAT16 if problem.dtype == "float16" else 0
    return sum_error + 2 * output_roundoff * np.abs(exact) + activation_error + underflow_error


def compute_magnitude(sum_magnitude: Any, bias: Any, residual: Any, parameters: ChannelParameters) -> Any:
    """The epilogue on absolute values, which bounds its intermediate values. `residual` is already scaled."""
    bias, residual = (None if each is None else np.abs(each) for each in (bias, residual))
    gain = None if parameters.slope is None else np.maximum(np.abs(parameters.slope), 1)
    amplify = None if gain is None else np.multiply
    return apply_epilogue(
        sum_magnitude, bias, residual, 1.0, amplify, parameters.map(np.abs)._replace(slope=gain)
    )


def get_tolerance_options(algorithm: Algorithm | None) -> dict[str, bool]:
    """The keyword arguments of `tolerance` that apply to an algorithm; with None, to a user's function."""
    if algorithm is None:  # it may call cuDNN
        return {"truncates_tf32": True}
    return {"transforms": algorithm.transforms, "truncates_tf32": algorithm.truncates_tf32}


def get_poison_value(spec: Spec) -> float:
    """The value that fills an output before a checked run, so that unwritten elements are detected."""
    return -99 if spec.dtype == "int8" else nan


class Operands(NamedTuple):
    """The arguments of `Plan.run`, except for `out`."""

    a: Array
    b: Array
    bias: Array = None
    residual: Array = None
    scale: Any = 1.0  #: a `Scale`


def random_operands(problem: Problem, seed: int = 0) -> Operands:
    """Normally distributed operands from `seed`, on the device of `problem` and with its specs."""
    return generate_operands(problem, devices.of(problem).random, seed)


def generate_operands(problem: Problem, generate: Callable[[Spec, int], Array], seed: int = 0) -> Operands:
    """`random_operands`, with `generate(spec, seed)` in place of `Device.random`."""
    device = devices.of(problem)

    def generate_operand(spec: Spec, seed: int) -> Array:
        if not (used_lanes := spec.lanes > 1 and spec.shape[1] % spec.lanes):
            return generate(spec.storage, seed)
        values = devices.find("cpu").random(spec.storage, seed)
        values[:, -1, ..., used_lanes:] = 0  # the padding lanes of the last vector must hold zeros
        return upload_strided(device, spec.storage, values)

    specs = problem.a, problem.b, problem.bias, problem.residual, *problem.channel_parameters
    a, b, bias, residual, *parameters = (
        spec and generate_operand(spec, 4 * seed + n) for n, spec in enumerate(specs)
    )
    if problem.dtype != "int8":
        return Operands(a, b, bias, residual, attach_parameters(1.0, parameters))
    # Random int8 values have a standard deviation of 74, so dequantized sums are near 1 and rarely saturate.
    channel_scales = 0.25 + 1.75 * draw_uniform(Random(seed), (problem.out_channels,))
    w_scale = upload_strided(device, problem.w_scale, channel_scales) if problem.w_scale else 0.9
    y_scale = 0.0317 if problem.y.dtype == "int8" else None
    x_scale = 74**-2 / sqrt(prod(problem.w.shape[1:]))
    scales = Scales(x_scale, w_scale, y_scale, 0.013, ChannelParameters(*parameters))
    return Operands(a, b, bias, residual, scales)


class AccuracyResult(NamedTuple):
    error: float  #: ‖result − exact‖ / ‖exact‖ over the sample
    max_error_ratio: float  #: the maximum of |result − exact| / tolerance
    failure: str | None = None  #: from `verify`: why the algorithm failed its verification probe

    @property
    def passed(self) -> bool:
        return self.max_error_ratio <= 1 and not self.failure

    def __str__(self) -> str:
        status = "correct" if self.passed else f"INCORRECT ({self.failure})" if self.failure else "INCORRECT"
        return f"{status}: relative error {self.error:.1e}; max error {self.max_error_ratio:.2g} × tolerance"


class Sample:
    """A float64 reference for up to 1,024 outputs of `problem` on `operands`: corners, borders and others.

    `index` selects other outputs: it has one array of coordinates for each dimension of the result.
    """

    @np.errstate(invalid="ignore")  # the operands may hold NaN and infinities
    def __init__(self, problem: Problem, operands: Operands, index: Index | None = None) -> None:
        self.problem, self.device = problem, devices.of(problem)
        module_name = self.device.array_module.__name__
        self.index = index or select_sample_index(problem, _MAX_PRODUCTS[module_name])
        chunk_count = len(self.index[0]) * get_reduction_length(problem) // _CHUNK_PRODUCTS[module_name] + 1

        a, b = self.device.to_compute_array(operands.a), self.device.to_compute_array(operands.b)
        chunks = np.array_split(np.stack(self.index), chunk_count, axis=1)
        sums = [self._compute_sums(a, b, tuple(chunk)) for chunk in chunks if chunk.size]
        acc, self.magnitude, self.terms = np.concatenate(sums, axis=1) if sums else np.zeros((3, 0))

        scales, channels = to_scales(operands.scale), self.index[1:2]
        parameters = scales.channel_parameters
        acc_scale = scales.x * (scales.w if isinstance(scales.w, float) else self._read(scales.w, channels))
        bias_scale = acc_scale if problem.bias and problem.bias.dtype == "int32" else 1
        # Each sampled output becomes one channel of a result without spatial dimensions.
        bias = problem.bias and bias_scale * self._read(operands.bias, channels)
        residual = problem.residual and scales.residual * self._read(operands.residual, self.index)
        parameters = parameters.map(lambda array: self._read(array, self.index[2 - len(array.shape) : 2]))
        steps = problem.activation, parameters, problem.residual_after_activation
        self.exact = apply_epilogue(acc * acc_scale, bias, residual, 1.0, *steps)
        self.magnitude = compute_magnitude(self.magnitude * np.abs(acc_scale), bias, residual, parameters)
        if problem.dtype == "int8":
            # A sigmoid adds an error even at 0, and a clamp's bound may exceed the sum.
            self.magnitude = np.maximum(self.magnitude + bool(problem.activation), np.abs(self.exact))
        if scales.y:  # in quantized units, saturated but not rounded
            self.exact, self.magnitude = (self.exact / scales.y).clip(-128, 127), self.magnitude / scales.y

    def judge(self, result: Array, **options: bool) -> AccuracyResult:
        """Compare the full `result` with the sample. `options` go to `tolerance`. A NaN always fails."""
        errors = np.nan_to_num(np.abs(self.read(result) - self.exact), nan=np.inf, posinf=np.inf)
        max_ratio = np.max(errors / np.maximum(self.get_tolerance(**options), 1e-200), initial=0)
        relative_error = np.linalg.norm(errors) / (np.linalg.norm(self.exact) or 1)
        return AccuracyResult(float(relative_error), float(max_ratio))

    def get_tolerance(self, **options: bool) -> Floats:
        """The `tolerance` of each sampled output. An activation that saturates an infinity must be exact."""
        exact, magnitude = (np.nan_to_num(each, posinf=0, neginf=0) for each in (self.exact, self.magnitude))
        return np.asarray(tolerance(self.problem, exact, magnitude, self.terms, **options))

    def read(self, result: Array) -> Floats:
        """The sampled outputs of a result."""
        return self._read(result, self.index)

    def _read(self, array: Array, index: Index) -> Floats:
        return np.array(self._gather(self.device.to_compute_array(array), index).tolist())

    def _gather(self, array: Array, index: Index) -> Array:
        xp = self.device.array_module
        if array.ndim > len(index):  # NCHW4 or NCHW32
            vector, lane = np.divmod(index[1], array.shape[-1])
            index = (index[0], vector, *index[2:], lane)
        if xp is np:
            values = bits.decode(_take(array, index))
            return np.asarray(values, np.promote_types(values.dtype, np.float32)).astype(np.float64)
        return array[tuple(xp.asarray(i, device=array.device) for i in index)].to(xp.float64)

    def _compute_sums(self, a: Array, b: Array, index: Index) -> Floats:
        """For each output in `index`: the sum, the sum of magnitudes, and the number of terms."""
        shape = _get_reduction_shape(self.problem)
        axes = 0, *np.argsort(shape, stable=True) + 1  # NumPy is fastest if the last axis is the longest
        indices: tuple[Any, ...] = _index_products(self.problem, index)
        a_index, b_index, masks = (tuple(array.transpose(axes) for array in arrays) for arrays in indices)
        products = self._gather(a, a_index)
        products *= self._gather(b, b_index)
        term_count = np.full(len(index[0]), shape[0])
        for mask in masks:
            term_count = term_count * mask.reshape(len(mask), -1).sum(axis=1)
        valid = self.device.array_module.asarray(reduce(np.logical_and, masks), device=a.device)
        products = self.device.array_module.where(valid, products, 0).reshape(len(term_count), -1)
        return np.array([products.sum(1).tolist(), abs(products).sum(1).tolist(), term_count])


def _take(array: npt.NDArray[Any], index: Index) -> npt.NDArray[Any]:
    """`array[index]`, through one array of offsets, which NumPy gathers several times as fast."""
    spec = get_spec_from_byte_strides(array, array.itemsize)
    memory = make_strided_view(array, Spec.packed((len(spec.extent),), spec.dtype), spec.extent.start)
    offsets = sorted((np.asarray(i) * stride for i, stride in zip(index, spec.strides)), key=np.size)
    return memory.take(sum(offsets, np.array(-spec.extent.start)))


def get_reduction_length(problem: Problem) -> int:
    """The number of products in one output's sum, including those with padding."""
    return prod(_get_reduction_shape(problem))


def get_input_coordinates(problem: Problem, outputs: Index) -> npt.NDArray[np.int64]:
    """The elements of `problem.a` that `outputs` read, with one row of coordinates for each."""
    a_index, _, masks = _index_products(problem, outputs)
    mask = np.broadcast_to(reduce(np.logical_and, masks), (len(outputs[0]), *_get_reduction_shape(problem)))
    coordinates = (np.broadcast_to(coordinate, mask.shape) for coordinate in a_index)
    return np.stack([coordinate[mask] for coordinate in coordinates], axis=1)


def get_output_coordinates(problem: Problem, inputs: Index) -> npt.NDArray[np.int64]:
    """The outputs of a forward or backward_input pass that read the elements `inputs` of `problem.a`."""
    direction = "backward_input" if problem.direction == "forward" else "forward"
    return get_input_coordinates(replace(problem.without_epilogue(), direction=direction), inputs)


def _get_reduction_shape(problem: Problem) -> Shape:
    if problem.direction == "backward_weight":
        return (problem.batch, *problem.y.shape[2:])
    is_forward = problem.direction == "forward"
    return (problem.group_in_channels if is_forward else problem.group_out_channels, *problem.kernel)


def _index_products(problem: Problem, index: Index) -> tuple[Index, Index, list[npt.NDArray[np.bool_]]]:
    """The indices into `a` and `b` of each product, and for each spatial dimension a mask that omits padding.

    The arrays broadcast to (outputs in `index`, *reduction shape).
    """
    dim0, dim1, *spatial = (i.reshape(-1, *(1,) * (1 + problem.rank)) for i in index)
    reduced, *reduced_spatial = (i[None] for i in np.indices(_get_reduction_shape(problem), sparse=True))
    inputs, outputs, taps, masks = [], [], [], []
    for axis, result_index, reduced_index, x_size, y_size in zip(
        problem.axes, spatial, reduced_spatial, problem.x.shape[2:], problem.y.shape[2:], strict=True
    ):
        tap = result_index if problem.direction == "backward_weight" else reduced_index
        offset = (axis.kernel - 1 - tap if problem.flip else tap) * axis.dilation - axis.before
        if problem.direction == "backward_input":
            (o, remainder), i = np.divmod(result_index - offset, axis.stride), result_index
            mask = (remainder == 0) & (o >= 0) & (o < y_size)
            o = o * mask  # padding gets index 0, which is in bounds
        else:
            o = result_index if problem.direction == "forward" else reduced_index
            i = o * axis.stride + offset
            mask = (i >= 0) & (i < x_size)
            i = i * mask
        masks.append(mask)
        inputs.append(i)
        outputs.append(o)
        taps.append(tap)

    group_in, group_out = problem.group_in_channels, problem.group_out_channels
    if problem.direction == "forward":
        return (dim0, dim1 // group_out * group_in + reduced, *inputs), (dim1, reduced, *taps), masks
    if problem.direction == "backward_input":
        filters = dim1 // group_in * group_out + reduced
        return (dim0, filters, *outputs), (filters, dim1 % group_in, *taps), masks
    return (reduced, dim0 // group_out * group_in + dim1, *inputs), (reduced, dim0, *outputs), masks


def select_sample_index(problem: Problem, max_products: int) -> Index:
    """The corners and random outputs, many on borders: as many as `max_products` multiplications allow."""
    shape = problem.result.shape
    count = min(max(max_products // max(get_reduction_length(problem), 1), MIN_SAMPLES), MAX_SAMPLES)
    if prod(shape) <= count:
        return tuple(np.indices(shape).reshape(len(shape), -1))
    generator, size = Random(0), (count, len(shape))
    border = draw_integers(generator, 2, size) * (np.array(shape) - 1)
    coordinates = np.where(draw_uniform(generator, size) < 0.1, border, draw_integers(generator, shape, size))
    corners = list(itertools.product(*((0, size - 1) for size in shape)))
    coordinates[: len(corners)] = corners
    return tuple(coordinates.T)
