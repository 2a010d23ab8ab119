"""`GpuFft`: overlap-save as an `Algorithm`. It tiles the problem, pads the operands and crops the result."""

from collections.abc import Callable

from convlab import devices
from convlab.algorithm import Algorithm, BuildFunction, Plan
from convlab.cpu import tiling
from convlab.devices import Array
from convlab.fft import blocks as fft_blocks
from convlab.fft.blocks import get_compute_dtype, select_blocks
from convlab.geometry import DIRECTIONS, Problem, Shape, Spec
from convlab.rewrites.elementwise import ElementwiseOp, plan_elementwise


class GpuFft(Algorithm):
    name = "fft"
    notes = "cuFFT, by overlap-save"
    transforms = True

    def why_not(self, problem: Problem) -> str | None:
        if problem.library not in ("torch", "deviceless"):
            return "it calls torch.fft, so it needs PyTorch tensors"
        if problem.is_strided or problem.is_dilated:
            return "it requires stride=1 and dilation=1"
        return "it has no epilogue" if problem.has_tail else None

    def estimate(self, problem: Problem) -> float | None:
        """None without `allow_transforms`, or autotuning would prune the kernels that can be selected."""
        if self.why_not(problem) or not problem.options.allow_transforms:
            return None
        subproblem = _get_subproblem(problem)
        tile_us = max(fft_blocks.estimate_us(subproblem, select_blocks(subproblem)), fft_blocks.HOST_US)
        return tile_us * problem.y.size / subproblem.y.size

    def plan(self, problem: Problem) -> Plan:
        device, subproblem = devices.of(problem), _get_subproblem(problem)
        tiles = [
            (tile, tiling.slice_problem(problem, tile)) for tile in tiling.iterate_tiles(problem, subproblem)
        ]
        plans = {part: TilePlan(part) for part in dict.fromkeys(part for _, part in tiles)}
        steps = [
            ([tile.indices[name] for name in DIRECTIONS[problem.direction]], plans[part])
            for tile, part in tiles
        ]
        accumulator = _get_accumulator(problem, subproblem)

        def run_tiles(a: Array, b: Array, out: Array) -> None:
            target = out if accumulator is None else device.empty(accumulator).zero_()
            for (a_index, b_index, out_index), plan in steps:
                arrays = (a[a_index], b[b_index], target[out_index]) if len(steps) > 1 else (a, b, target)
                plan.run(*arrays, accumulate=accumulator is not None)
            if accumulator:
                out.copy_(target)

        def run(a: Array, b: Array, out: Array, bias: Array, residual: Array, scale: float) -> Array:
            a, b = a.detach(), b.detach()
            if device.is_capturing():  # cuFFT cannot create a plan during a capture, and PyTorch caches them
                with device.isolate_from_capture():
                    run_tiles(a, b, temporary := device.empty(problem.result))
                    device.download(temporary.flatten()[:1])  # waits for this stream only
            run_tiles(a, b, out.detach())
            return out

        workspace = max(map(_count_workspace, plans)) + (accumulator.nbytes if accumulator else 0)
        return Plan(run, workspace, builds=tuple(build for plan in plans.values() for build in plan.builds))


def _count_workspace(problem: Problem) -> int:
    return fft_blocks.count_workspace(problem, select_blocks(problem))


def _get_subproblem(problem: Problem) -> Problem:
    """The largest tile within the workspace limit. Groups are split first, as they share no spectrum."""
    part, limit = problem, problem.options.workspace_limit
    while _count_workspace(part) > limit and part.groups > 1:
        part = tiling.resize(part, part.batch, -(-part.groups // 2), part.y.shape[2:], part.dtype)
    if _count_workspace(part) > limit and problem.direction == "backward_weight":
        limit -= Spec.packed(problem.w.shape, get_compute_dtype(problem)).nbytes
    return tiling.shrink_to_fit(part, _count_workspace, limit)


def _get_accumulator(problem: Problem, subproblem: Problem) -> Spec | None:
    """The array in which the tiles' partial weight gradients are summed, if there are any."""
    is_unsplit = (subproblem.batch, subproblem.y.shape[2:]) == (problem.batch, problem.y.shape[2:])
    is_summed = problem.direction == "backward_weight" and not is_unsplit
    return Spec.packed(problem.w.shape, get_compute_dtype(problem)) if is_summed else None


class TilePlan:
    """One tile. The elementwise kernel pads or crops, and converts the dtype and layout, in a single pass."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.blocks, self.device = problem, select_blocks(problem), devices.of(problem)
        self.builds: tuple[BuildFunction, ...] = ()
        blocks = self.blocks
        padded_size = tuple(axis.padded_size for axis in blocks)
        self._pad_a = self._plan_padding(problem.a, padded_size, tuple(axis.shift for axis in blocks))
        # A single block is padded or cropped directly. Several are first cut from, or merged into, one array.
        is_single = fft_blocks.is_single_block(blocks)
        y_size = padded_size if is_single else fft_blocks.get_merged_size(blocks)
        if problem.direction == "backward_weight":
            self._pad_dy = self._plan_padding(problem.y, y_size, (0,) * problem.rank)
        else:
            shift = tuple(-axis.first_valid * is_single for axis in blocks)
            self._crop = self._plan_copy(
                ElementwiseOp(self._make_spec(problem.result, y_size), problem.result, shift)
            )

    def _make_spec(self, spec: Spec, spatial_size: Shape) -> Spec:
        return Spec.packed((*spec.shape[:2], *spatial_size), get_compute_dtype(self.problem))

    def _plan_copy(self, op: ElementwiseOp) -> Callable[[Array, Array], None]:
        copy, builds = plan_elementwise(self.device, op)
        self.builds += builds
        return lambda source, target: copy(source, target, None, None, 1.0)

    def _plan_padding(self, source: Spec, spatial_size: Shape, shift: Shape) -> Callable[[Array], Array]:
        spec = self._make_spec(source, spatial_size)
        copy = self._plan_copy(ElementwiseOp(source, spec, shift))

        def pad(array: Array) -> Array:
            copy(array, padded := self.device.empty(spec))
            return padded

        return pad

    def run(self, a: Array, b: Array, out: Array, accumulate: bool) -> None:
        import torch  # a deviceless plan does not need it

        from convlab.fft import passes

        if self.problem.direction != "backward_weight":
            return self._crop(passes.convolve_blocks(self.problem, self.blocks, self._pad_a(a), b), out)
        dw = passes.correlate_blocks(self.problem, self.blocks, self._pad_a(a), self._pad_dy(b))
        if accumulate:
            out.add_(dw, alpha=fft_blocks.get_normalization(self.blocks))
        else:
            torch.mul(dw, fft_blocks.get_normalization(self.blocks), out=out)
