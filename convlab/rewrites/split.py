"""Splits a problem into chunks: for arrays over 2³¹ elements, or copies that exceed the workspace limit.

The split axis is the batch, the groups, or the input or output channels. Each is a dimension of two or all
three of x, w and y. If the result has it, each chunk writes its own slice; if not, each gives a partial sum.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from convlab import devices
from convlab.algorithm import Algorithm, Plan, Scale, attach_parameters, check_algorithm_support, to_scales
from convlab.devices import Array
from convlab.geometry import DIRECTIONS, ChannelParameters, ConvError, Problem, Spec
from convlab.rewrites.elementwise import ElementwiseOp, plan_elementwise
from convlab.rewrites.rewrite import Rewrite
from convlab.rewrites.staging import plan_staged, upcast_to_float32

#: cuDNN's legacy API counts elements in a 32-bit int.
MAX_ELEMENTS = 2**31 - 1


class SplitAxis(NamedTuple):
    size: int  #: in images, groups or channels
    dimensions: dict[str, int]  #: the arrays that have this axis, each with its dimension
    chunk_size: int = 1


class Chunk(NamedTuple):
    problem: Problem
    offsets: dict[str, int]  #: in elements, of each sliced array within the full one
    parameter_offsets: ChannelParameters  #: the same for the channel parameters


class Split(Rewrite):
    prefix = "split"

    def check_applicability(self, problem: Problem) -> str | None:
        return None if _select_axis(problem) else "the problem is small enough, or has no axis to split"

    def get_inner_problem(self, problem: Problem) -> Problem:
        return _upcast_chunk(next(_iterate_chunks(problem)).problem)

    def get_leaves(self, problem: Problem) -> list[tuple[Algorithm, Problem]]:
        subproblems = dict.fromkeys(_upcast_chunk(chunk.problem) for chunk in _iterate_chunks(problem))
        return [leaf for subproblem in subproblems for leaf in self.inner.get_leaves(subproblem)]

    def estimate(self, problem: Problem) -> float | None:
        chunk_us = super().estimate(problem)
        return chunk_us and chunk_us * problem.flops / self.get_inner_problem(problem).flops

    def plan(self, problem: Problem) -> Plan:
        device, chunks = devices.of(problem), list(_iterate_chunks(problem))
        plans = {each: self._plan_chunk(each) for each in dict.fromkeys(chunk.problem for chunk in chunks)}
        workspace = max(plan.workspace for plan in plans.values())
        builds = tuple(build for plan in plans.values() for build in plan.builds)
        names = DIRECTIONS[problem.direction]

        def run_chunk(chunk: Chunk, *arrays: Array, scale: Scale) -> None:
            subproblem, views = chunk.problem, []
            for name, array in zip((*names, "bias", "residual"), arrays, strict=True):
                if array is not None and name in chunk.offsets:
                    array = device.view(array, getattr(subproblem, name).storage, chunk.offsets[name])
                views.append(array)
            a, b, out, bias, residual = views
            parameters = to_scales(scale).channel_parameters
            slices = zip(parameters, subproblem.channel_parameters, chunk.parameter_offsets)
            parameter_views = [spec and device.view(array, spec, offset) for array, spec, offset in slices]
            plans[subproblem].run(a, b, out, bias, residual, attach_parameters(scale, parameter_views))

        def run_slices(a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: Scale) -> Array:
            for chunk in chunks:
                run_chunk(chunk, a, b, out, bias, residual, scale=scale)
            return out

        if names[2] in chunks[0].offsets:
            return Plan(run_slices, workspace, builds=builds)

        partial_spec = chunks[0].problem.result
        acc_spec = replace(partial_spec, dtype="float64" if problem.dtype == "float64" else "float32")
        add, add_builds = plan_elementwise(device, ElementwiseOp(partial_spec, acc_spec, residual=acc_spec))
        epilogue, epilogue_builds = plan_elementwise(device, ElementwiseOp.for_epilogue(problem, acc_spec))

        def run_and_sum(a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: Scale) -> Array:
            partial_sum, acc = device.empty(partial_spec), device.empty(acc_spec)
            device.fill(acc, 0)
            for chunk in chunks:
                run_chunk(chunk, a, b, partial_sum, None, None, scale=1.0)
                add(partial_sum, acc, None, acc, 1.0)
            epilogue(acc, out, bias, residual, scale)
            return out

        workspace += partial_spec.nbytes + acc_spec.nbytes
        return Plan(run_and_sum, workspace, builds=builds + add_builds + epilogue_builds)

    def _plan_chunk(self, subproblem: Problem) -> Plan:
        inner_problem = _upcast_chunk(subproblem)
        # `why_not` checked only the first chunk, and the last may be smaller.
        if reason := check_algorithm_support(self.inner, inner_problem):
            raise ConvError(reason)
        inner = self.inner.plan(inner_problem)
        return inner if inner_problem is subproblem else plan_staged(subproblem, inner_problem, inner)


def _upcast_chunk(subproblem: Problem) -> Problem:
    """A float16 chunk that gives a partial sum has a float32 result, and so runs on float32 copies."""
    is_mixed = (subproblem.a.dtype, subproblem.result.dtype) == ("float16", "float32")
    return upcast_to_float32(subproblem) if is_mixed else subproblem


def _select_axis(problem: Problem) -> SplitAxis | None:
    """The first axis whose chunks fit in the workspace, or else the first that brings them under 2³¹."""
    axes = [SplitAxis(problem.batch, {"x": 0, "y": 0}), SplitAxis(problem.groups, {"x": 1, "y": 1, "w": 0})]
    if problem.groups == 1:
        axes.append(SplitAxis(problem.in_channels, {"x": 1, "w": 1}))
        axes.append(SplitAxis(problem.out_channels, {"y": 1, "w": 0}))
    itemsize = problem.x.itemsize
    if problem.dtype == "int8":
        del axes[1:]  # its scales, vectors and int32 accumulators all run along the channels
        itemsize = 8  # a residual and float32 accumulators may be in the workspace too
    elif problem.dtype == "float16":
        itemsize = 6  # float32 copies may be in the workspace too
    workspace_elements = min(problem.options.workspace_limit * 3 // 4 // itemsize, MAX_ELEMENTS)
    total_size = problem.x.size + problem.y.size
    for limit in (workspace_elements, MAX_ELEMENTS):
        if total_size <= limit:
            return None
        for axis in axes:
            sliced_size = sum(problem.get_spec(name).size for name in "xy" if name in axis.dimensions)
            max_chunk_size = (limit - (total_size - sliced_size)) // (sliced_size // axis.size)
            if max_chunk_size >= 1:
                count = -(-axis.size // max_chunk_size)
                return axis._replace(chunk_size=-(-axis.size // count))
    return None


def _iterate_chunks(problem: Problem) -> Iterator[Chunk]:
    axis = _select_axis(problem)
    assert axis
    problem = problem.with_options(allow_tf32=problem.allows_tf32)  # one group alone would look ungrouped
    result_name, dimensions = DIRECTIONS[problem.direction][2], dict(axis.dimensions)
    if result_name not in dimensions:
        dtype = "float32" if problem.dtype == "float16" else problem.dtype
        result = Spec.packed(problem.result.shape, dtype, channels_last=problem.result.channels_last)
        problem = replace(problem.without_epilogue(), **{result_name: result})  # type: ignore[arg-type]
    if problem.residual:
        dimensions["residual"] = dimensions[result_name]
    if problem.bias and dimensions[result_name] == 1:
        dimensions["bias"] = 0

    for start in range(0, axis.size, axis.chunk_size):
        length = min(axis.chunk_size, axis.size - start)
        specs, offsets = {}, {}
        for name, dimension in dimensions.items():
            spec: Spec = getattr(problem, name)
            unit_size = spec.shape[dimension] // axis.size
            specs[name], offsets[name] = spec.narrow(dimension, start * unit_size, length * unit_size)
        groups = length if len(axis.dimensions) == 3 else problem.groups
        chunk = replace(problem, groups=groups, **specs)  # type: ignore[arg-type]
        dimension = dimensions.get(result_name, 0)
        first = start * problem.result.shape[dimension] // axis.size
        narrow = partial(_narrow_parameter, dimension, first, chunk.result.shape[dimension])
        slices = problem.channel_parameters.map(narrow)
        chunk = replace(chunk, channel_parameters=slices.map(itemgetter(0)))
        yield Chunk(chunk, offsets, slices.map(itemgetter(1)))


def _narrow_parameter(dimension: int, start: int, length: int, spec: Spec) -> tuple[Spec, int]:
    """`Spec.narrow` for a channel parameter, along the result's `dimension`: 0 or 1."""
    dimension -= 2 - len(spec.shape)
    return spec.narrow(dimension, start, length) if dimension >= 0 else (spec, 0)
