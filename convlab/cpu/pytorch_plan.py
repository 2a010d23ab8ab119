"""The plan of the "torch" algorithm. ATen has no flip, asymmetric padding or epilogue beyond a bias."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convlab import devices
from convlab.activations import apply_epilogue
from convlab.algorithm import Plan, RunFunction, Scale, map_scale_arrays, slice_scale, to_scales
from convlab.aten import AtenGeometry, get_torch_activation
from convlab.cpu import tiling
from convlab.cpu.pytorch_workspace import estimate_workspace
from convlab.cpu.windows import crop, get_tight_padding, negate_padding
from convlab.devices import Array, torch_internals
from convlab.devices.torch import as_tensor
from convlab.geometry import DIRECTIONS, Problem, Shape, Spec, fix_strides, packed_strides
from convlab.geometry.sizes import PaddingPairs

#: Without oneDNN, PyTorch dispatches batches of this size or more to NNPACK, which uses Winograd and FFTs.
NNPACK_BATCH = 16
#: With more columns of padding, oneDNN's fast channels-first depthwise forward kernel is not used.
MAX_DEPTHWISE_PADDING = 4


def make_plan(problem: Problem) -> Plan:
    limit = problem.options.workspace_limit
    workspace = _count_workspace(problem) if problem.device == "cpu" else 0  # unknown on other devices
    if workspace > limit:
        # Once tiling is needed, a quarter of the limit is as fast as all of it.
        count_workspace = partial(_count_workspace, is_tile=True)
        subproblem = tiling.shrink_to_fit(problem, count_workspace, limit // 4)
        return Plan(_plan_tiles(problem, subproblem), count_workspace(subproblem))

    device, result = devices.of(problem), problem.result
    torch_device, compute = devices.get_device("torch", problem.device), _plan_compute(problem)

    def run(a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: Scale) -> Array:
        acc = compute(a, b, bias, residual, scale)
        if out is None and acc.itemsize == result.itemsize and _has_layout(acc, result):
            if acc.stride() != result.strides or torch_internals.is_view(acc):  # autograd restricts views
                acc = acc.as_strided(result.shape, result.strides).detach()
            return acc if device is torch_device else torch_device.download(acc)
        out = device.empty(result) if out is None else out
        _store(acc, out)
        return out

    return Plan(run, workspace, allocates=True)


def _plan_tiles(problem: Problem, subproblem: Problem) -> RunFunction:
    plan_compute = cache(partial(_plan_compute, is_tile=True))

    def run(a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: Scale) -> Array:
        dw, scale = None, map_scale_arrays(_to_tensor, scale)
        for tile in tiling.iterate_tiles(problem, subproblem):
            compute = plan_compute(tiling.slice_problem(problem, tile))
            a_index, b_index, out_index = (tile.indices[name] for name in DIRECTIONS[problem.direction])
            epilogue = bias, _slice(residual, out_index), slice_scale(scale, out_index)
            acc = compute(_slice(a, a_index), _slice(b, b_index), *epilogue)
            if problem.direction == "backward_weight":
                dw = acc if dw is None else dw.add_(acc)
            else:
                _store(acc, _slice(out, out_index))
            del acc  # otherwise it would stay allocated while the next tile is computed
        if dw is not None:
            _store(dw, out)
        return out

    return run


def _plan_compute(problem: Problem, *, is_tile: bool = False) -> Callable[..., Tensor]:
    """The function (a, b, bias, residual, scale) → a new tensor with the result, possibly in float32."""
    device_type = torch.device(problem.device.replace("rocm", "cuda")).type
    has_autocast = torch.amp.is_autocast_available(device_type)
    convolve, is_half = _plan_convolution(problem), problem.result.itemsize == 2
    native = is_half and _can_keep_half_precision(problem, is_tile)
    may_propagate_nan = native and _may_propagate_nan(problem)
    activate, is_after = _plan_activation(problem.activation), problem.residual_after_activation
    is_extended = problem.has_extended_epilogue

    def compute(a: Array, b: Array, bias: Array, residual: Array, scale: Any) -> Tensor:
        a, b, bias, residual = map(_to_tensor, (a, b, bias, residual))
        upcasts = is_half and not (native and torch.backends.mkldnn.enabled)
        if upcasts or (may_propagate_nan and not a.sum().isfinite()):
            a, b, bias, residual = (x if x is None else x.float() for x in (a, b, bias, residual))
        is_autocasting = has_autocast and torch.is_autocast_enabled(device_type)
        with torch.autocast(device_type, enabled=False) if is_autocasting else nullcontext():
            acc = convolve(_fix_strides(a), _fix_strides(b), bias)
        if is_extended:
            scales = to_scales(map_scale_arrays(_to_tensor, scale))
            steps = activate, scales.channel_parameters, is_after
            return apply_epilogue(acc, None, residual, scales.residual, *steps)
        if residual is not None:
            acc.add_(residual, alpha=scale)  # in place, which saves an allocation
        return activate(acc) if activate else acc

    return compute


def _count_workspace(problem: Problem, *, is_tile: bool = False) -> int:
    is_half = problem.x.itemsize == 2
    upcasts = is_half and (not _can_keep_half_precision(problem, is_tile) or _may_propagate_nan(problem))
    copies = upcasts or is_tile or not _get_native_padding(problem)
    return estimate_workspace(problem, "float32" if upcasts else problem.dtype, copies_operands=copies)


def _slice(array: Array, index: tuple[slice, ...]) -> Array:
    if array is None:
        return None
    return array.detach()[index] if isinstance(array, Tensor) else np.asarray(array)[index]


def _store(acc: Tensor, out: Array) -> None:
    if isinstance(out, Tensor):
        out.detach().copy_(acc)
    elif min(out.strides) >= 0:
        as_tensor(out).copy_(acc)
    else:
        with np.errstate(over="ignore"):
            out[...] = devices.get_device("torch", "cpu").download(acc)


def _plan_convolution(problem: Problem) -> Callable[..., Tensor]:
    """The function (a, b, bias) → the result before the residual and the activation."""
    zeros, spatial_dims = (0,) * problem.rank, tuple(range(2, 2 + problem.rank))
    tight, native = get_tight_padding(problem), _get_native_padding(problem)
    # Padding that ATen cannot apply is a separate step, around a convolution without padding.
    explicit_padding = () if native else tight
    output_padding = tuple(before - after for before, after in tight) if native else zeros
    geometry = AtenGeometry(problem.stride, native or zeros, problem.dilation, False, zeros, problem.groups)
    transposed = geometry._replace(transposed=True, output_padding=output_padding)
    packed = Spec.packed(problem.result.shape, problem.dtype, channels_last=problem.result.channels_last)

    def flip(w: Tensor) -> Tensor:
        return _fix_strides(w.flip(spatial_dims)) if problem.flip else w

    def make_placeholder(like: Tensor) -> Tensor:
        """ATen takes the tensor whose gradient it computes, but reads only its shape and layout."""
        return like.new_empty_strided(packed.shape, packed.strides)

    def forward(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[0] >= NNPACK_BATCH and _may_use_nnpack(x):
            return torch.cat([forward(part, w, bias) for part in x.split(NNPACK_BATCH - 1)])
        return torch.convolution(_pad(x, explicit_padding), flip(w), bias, *geometry)

    def backward_input(dy: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if explicit_padding:
            dx = _pad(torch.convolution(dy, flip(w), None, *transposed), negate_padding(explicit_padding))
            return apply_epilogue(dx, bias, None, 1.0, None)
        if problem.transposed or bias is not None:
            return torch.convolution(dy, flip(w), bias, *transposed)
        # The same result, but with few channels `convolution_backward` is faster.
        return geometry.compute_gradient("backward_input", make_placeholder(dy), flip(w), dy)

    def backward_weight(x: Tensor, dy: Tensor, _: None) -> Tensor:
        x = _pad(x, explicit_padding)
        return flip(geometry.compute_gradient("backward_weight", x, make_placeholder(dy), dy))

    passes: Any = {"forward": forward, "backward_input": backward_input, "backward_weight": backward_weight}
    return passes[problem.direction]


def _get_native_padding(problem: Problem) -> Shape | None:
    """The padding to pass to PyTorch, or None if x is to be padded or cropped as a separate step."""
    symmetric = problem.even_padding
    if not symmetric or min(symmetric) < 0 or not problem.x.size or _is_explicit_padding_faster(problem):
        return None
    # oneDNN needs output_padding < stride, and PyTorch's fallback accumulates in half precision.
    pairs = zip(get_tight_padding(problem), problem.stride)
    return symmetric if all(before - after < stride for (before, after), stride in pairs) else None


def _is_explicit_padding_faster(problem: Problem) -> bool:
    return (
        (problem.device, problem.direction) == ("cpu", "forward")
        and problem.dtype != "float64"
        and problem.is_depthwise
        and problem.groups > 1
        and not problem.result.channels_last
        and problem.padding[-1][0] > MAX_DEPTHWISE_PADDING
    )


def _plan_activation(activation: str | None) -> Any:
    """PyTorch's activations take one pass over memory, where the formulas in `ACTIVATIONS` take several."""
    if activation == "gelu":  # oneDNN's GELU maps +∞ to NaN
        return lambda z: F.gelu(z).masked_fill_(z.isposinf(), torch.inf)
    return get_torch_activation(activation)


def _can_keep_half_precision(problem: Problem, is_tile: bool) -> bool:
    """Whether PyTorch, given half-precision operands, would accumulate in float32 and round only once."""
    inexact_steps = set(problem.epilogue_steps) - {"bias", "relu", "relu6"}
    is_partial_sum = is_tile and problem.direction == "backward_weight"
    adds_bias_in_call = _get_native_padding(problem) or _is_explicit_padding_faster(problem)
    if inexact_steps or is_partial_sum or (problem.bias and not adds_bias_in_call):
        return False
    if problem.device != "cpu":  # there PyTorch may add the bias to a rounded sum, which overflows in float16
        return not (problem.bias and problem.dtype == "float16")
    # PyTorch's fallback kernels, which run where oneDNN cannot, accumulate partly in half precision.
    # So may the float16 kernels of some processors.
    has_onednn = torch.backends.mkldnn.is_available()
    return problem.dtype == "bfloat16" and has_onednn and torch_internals.is_onednn_bfloat16_supported()


def _may_propagate_nan(problem: Problem) -> bool:
    """Whether a NaN or an infinity could reach outputs outside its window, unless the call is in float32.

    A CPU multiplies half-precision channels in pairs. With an odd count, oneDNN pairs the last one with the
    adjacent value in memory and a weight of zero, and 0 · NaN is NaN.
    """
    if problem.device != "cpu" or problem.direction == "backward_weight":
        return False
    summed = problem.group_in_channels if problem.direction == "forward" else problem.group_out_channels
    return summed % 2 == 1 and not (problem.is_depthwise and problem.groups > 1)


def _may_use_nnpack(x: Tensor) -> bool:
    onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return x.is_cpu and x.dtype == torch.float32 and not onednn


def _to_tensor(array: Array) -> Tensor | None:
    """A detached tensor, which shares the memory of `array` unless that is read-only or reversed."""
    if array is None:
        return None
    if isinstance(array, np.ndarray):
        shareable = array.flags.writeable and min(array.strides) >= 0
        array = as_tensor(array if shareable else array.copy(order="K"))
    return array.detach()


def _fix_strides(x: Tensor) -> Tensor:
    """The same tensor, with the strides along its size-1 dimensions that a packed one would have.

    PyTorch wrongly depends on those strides: it silently misreads a grouped channels-last weight that has an
    unusual one, such as `permute` or `unsqueeze` produces.
    """
    strides = 1 in x.shape and _get_fixed_strides(x.shape, x.stride())
    return x.as_strided(x.shape, strides) if strides else x


@lru_cache(maxsize=1024)
def _get_fixed_strides(shape: Shape, strides: Shape) -> Shape | None:
    if any(strides == packed_strides(shape, channels_last=last) for last in (False, True)):
        return None
    spec = Spec(tuple(shape), strides, "float32")
    if spec.channels_last:
        return fix_strides(shape, strides, channels_last=True)
    return spec.with_canonical_strides().strides


def _pad(x: Tensor, padding: PaddingPairs) -> Tensor:
    if not padding:
        return x
    last_first = [max(amount, 0) for pair in reversed(padding) for amount in pair]
    return crop(F.pad(x, last_first), padding)


def _has_layout(acc: Tensor, spec: Spec) -> bool:
    """Whether the strides agree along every dimension that has more than one element."""
    if acc.storage_offset():
        return False
    return acc.stride() == spec.strides or all(
        size == 1 or acc.stride(dim) == spec.strides[dim] for dim, size in enumerate(spec.shape)
    )
