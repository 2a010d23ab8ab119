"""The smallest batch size and spatial sizes that run the same machine code as a given problem."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil

from convlab.geometry import ChannelParameters, Problem, Shape, Spec, VectorSpec, packed_strides, span
from convlab.geometry.spec import MAX_ALIGNMENT, Int64IndexSpec

MIN_BATCH = 2
#: Outputs along each spatial dimension, by spatial rank: enough for several tiles and loop iterations.
MIN_OUTPUTS = {1: 256, 2: 16, 3: 8}
#: Receptive fields that fit side by side in the input, so that NaN propagation outside one is detected.
MIN_RECEPTIVE_FIELDS = 4


def get_min_sizes(problem: Problem) -> Shape:
    """The batch size and the spatial sizes of y below which a probe does not shrink the problem."""
    min_sizes = [MIN_BATCH]
    for axis in problem.axes:
        field = ceil(span(axis.kernel, axis.dilation) / axis.stride)
        # backward_weight may propagate NaN anyway, so a dilated filter needs to fit only once.
        repeated = ceil(axis.kernel / axis.stride) if problem.direction == "backward_weight" else field
        min_sizes.append(max(MIN_OUTPUTS[problem.rank], field, MIN_RECEPTIVE_FIELDS * repeated))
    return tuple(map(min, min_sizes, (problem.batch, *problem.y.shape[2:])))


def shrink_problem(problem: Problem, runs_same_code: Callable[[Problem], bool]) -> Problem:
    """The smallest problem that the search finds for which `runs_same_code` holds; else `problem`."""

    def is_valid(sizes: Shape) -> bool:
        smaller = resize_problem(problem, sizes)
        inputs = zip(smaller.x.shape[2:], problem.x.shape[2:], problem.axes)
        fits_kernel = all(new >= min(old, span(axis.kernel, axis.dilation)) for new, old, axis in inputs)
        return fits_kernel and runs_same_code(smaller)

    sizes = shrink_sizes((problem.batch, *problem.y.shape[2:]), get_min_sizes(problem), is_valid)
    return resize_problem(problem, sizes) if is_valid(sizes) else problem


def shrink_sizes(sizes: Shape, min_sizes: Shape, is_valid: Callable[[Shape], bool]) -> Shape:
    """Reduce each size in turn, as far as `is_valid` allows.

    Vector widths and partial tiles depend on a size modulo a power of two, so that is preserved.

    >>> shrink_sizes((64, 56, 65), (2, 16, 16), lambda sizes: sizes[0] > 2)
    (4, 24, 17)
    """
    for axis, min_size in enumerate(min_sizes):
        while 0 < min_size < sizes[axis]:
            period = 1 << (min_size.bit_length() - 1)
            trial = (*sizes[:axis], min_size + (sizes[axis] - min_size) % period, *sizes[axis + 1 :])
            if is_valid(trial):
                sizes = trial
                break
            min_size *= 2
    return sizes


def resize_problem(problem: Problem, sizes: Shape) -> Problem:
    """The same layer with `sizes` as the batch size and the spatial sizes of y."""
    batch, *outputs = sizes
    changes = zip(problem.x.shape[2:], outputs, problem.y.shape[2:], problem.stride)
    inputs = [size + (new - old) * stride for size, new, old, stride in changes]
    resized = replace(
        problem,
        x=resize_spec(problem.x, (batch, problem.in_channels, *inputs)),
        y=resize_spec(problem.y, (batch, problem.out_channels, *outputs)),
        channel_parameters=resize_channel_parameters(
            problem.channel_parameters, (batch, problem.result.shape[1])
        ),
    )
    if problem.residual:
        return replace(resized, residual=resize_spec(problem.residual, resized.result.shape))
    return resized


def resize_channel_parameters(parameters: ChannelParameters, result_shape: Shape) -> ChannelParameters:
    """The specs for a smaller result. The strides stay, since a kernel is specialized on them."""
    return parameters.map(lambda spec: replace(spec, shape=result_shape[2 - len(spec.shape) : 2]))


def resize_spec(spec: Spec, shape: Shape) -> Spec:
    """A smaller array in the same layout. If it is not packed, its gaps shrink too."""
    if spec.lanes > 1:
        return replace(VectorSpec.of(shape, spec.lanes), alignment=spec.alignment)
    strides = spec.strides
    if not spec.is_dense:
        strides = _compact_strides(spec, shape)
    elif shape != spec.shape:
        strides = packed_strides(shape, channels_last=not spec.is_packed(channels_last=False))
    return (Int64IndexSpec if spec.needs_int64_index else Spec)(shape, strides, spec.dtype, spec.alignment)


def _compact_strides(spec: Spec, shape: Shape) -> Shape:
    """Strides for `shape` with small gaps, and the spec's order, signs and values modulo `MAX_ALIGNMENT`.

    >>> _compact_strides(Spec((3, 256, 256), (64_000_000, 8000, 1), "float32"), (3, 16, 16))
    (528, 32, 1)
    """
    strides, old_extent, new_extent = list(spec.strides), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        if spec.shape[axis] == 1 or not (old := abs(strides[axis])):
            continue
        if old > old_extent:
            new = min(new_extent + 1 + (old - new_extent - 1) % MAX_ALIGNMENT, old)
        else:  # no gap, or an overlap
            new = new_extent if old == old_extent else old
        strides[axis] = new if strides[axis] > 0 else -new
        old_extent, new_extent = old * spec.shape[axis], new * shape[axis]
    return tuple(strides)
