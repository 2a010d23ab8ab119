"""Each mode of each kernel against float64: on the GPU if there is one, else in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import (
    ACTIVATIONS,
    EXTENDED_EPILOGUE,
    ExpectedResult,
    GuardedArray,
    make_host_operands,
    make_problem,
    upload_guarded,
    with_per_sample_parameters,
)

from convlab import devices
from convlab.geometry import DIRECTIONS, Spec
from convlab.kernels.depthwise import sliding
from convlab.kernels.depthwise.direct import DirectDepthwise
from convlab.kernels.depthwise.tiling import DepthwiseConfig
from convlab.kernels.elementwise import ElementwiseOp, make_elementwise_launch
from convlab.kernels.family import KernelVariant
from convlab.kernels.implicit_gemm.algorithm import ImplicitGemm
from convlab.kernels.implicit_gemm.config import GemmConfig
from convlab.kernels.implicit_gemm.mapping import GemmMapping
from convlab.rewrites.elementwise import plan_elementwise

pytest.importorskip("triton")
HAS_GPU = devices.has_gpu("torch")
pytestmark = [pytest.mark.gpu] if HAS_GPU else []

EPILOGUE = dict(bias=True, residual=True, activation="silu")
CHANNELS_LAST = dict(channels_last=True)


@pytest.fixture
def device():
    return devices.find("cuda" if HAS_GPU else "cpu", "torch")


def run_and_check(family, config, problem, values=None):
    algorithm = KernelVariant(family, config)
    device, values = devices.of(problem), values or make_host_operands(problem)
    a, b, *epilogue = upload_guarded(problem, values)
    out = GuardedArray(device, problem.result)
    assert algorithm.why_not(problem) is None
    with device.make_current():
        algorithm.plan(problem).run(a, b, out.array, *epilogue)
    result, is_intact = out.read()
    mismatch = ExpectedResult(problem, values).find_mismatch(result)
    assert not mismatch, f"{algorithm.name}, {problem}\n{mismatch}"
    assert is_intact
    return result


def make_config(problem, factor=(1, 1, 1), merged_groups=1, copy=None, is_dgrad=None, **fields):
    """A GEMM config whose output block is `factor` times the smallest that the pass allows."""
    is_dgrad = problem.direction == "backward_input" if is_dgrad is None else is_dgrad
    min_block = problem.with_rank(3).stride if is_dgrad else (1, 1, 1)
    mapping = GemmMapping(is_dgrad, tuple(np.multiply(min_block, factor).tolist()), merged_groups, copy)
    return GemmConfig(mapping, (64, 32, 32), num_warps=4, num_stages=2, blocks_per_sm=1)._replace(**fields)


def check_gemm(problem, values=None, **config):
    return run_and_check(ImplicitGemm(), make_config(problem, **config), problem, values)


def get_epilogue(direction):
    return {} if direction == "backward_weight" else EPILOGUE


#: x, w, the layer's arguments, and those of `make_config`.
GEMM_CASES = {
    "basic": ((2, 5, 9, 11), (7, 5, 3, 2), dict(stride=(2, 1), padding=[(1, 2), 0], dilation=(1, 2)), {}),
    "vectorized": ((2, 16, 7, 6), (40, 16, 3, 3), dict(padding=1, channels_last=True, flip=True), {}),
    "tap mask": (
        (2, 8, 4, 7, 5),
        (8, 8, 2, 3, 4),
        dict(stride=(1, 2, 1), dilation=(2, 1, 1), padding=[1, (2, 1), 3], channels_last=True),
        {},
    ),
    "pointwise": ((3, 16, 6, 4), (24, 16, 1, 1), {}, {}),
    "stride phases": (
        (2, 3, 13, 16),
        (8, 3, 4, 3),
        dict(stride=(3, 2), padding=1),
        dict(copy="channels", packs_filter=True),
    ),
    "non-overlapping windows": ((2, 3, 16, 24), (8, 3, 8, 8), dict(stride=8), {}),
    "merged": (
        (2, 12, 7, 5),
        (18, 2, 3, 3),
        dict(groups=6, padding=1, channels_last=True),
        dict(merged_groups=3),
    ),
    "3-D": (
        (1, 4, 5, 6, 7),
        (6, 2, 2, 3, 2),
        dict(groups=2, stride=(1, 2, 1), padding=1),
        dict(copy="channels"),
    ),
    "band": ((3, 2, 75), (2, 1, 21), dict(groups=2, padding="causal"), dict(factor=(1, 1, 16), copy="rows")),
    "2-D band": (
        (1, 1, 13, 21),
        (2, 1, 5, 3),
        dict(stride=(1, 2), dilation=(2, 1), padding=3, flip=True),
        dict(factor=(1, 2, 8), copy="rows", packs_filter=True),
    ),
    "aligned rows": ((2, 2, 5, 24), (4, 1, 3, 5), dict(groups=2, padding=(1, 3)), dict(factor=(1, 2, 8))),
    "C merged into W": ((2, 3, 8, 16), (8, 3, 4, 4), dict(stride=4, padding=(0, 4), channels_last=True), {}),
    "merged band": (
        (2, 8, 7, 5),
        (8, 2, 3, 3),
        dict(groups=4, padding=1, channels_last=True),
        dict(factor=(1, 2, 2), merged_groups=2),
    ),
    "few output channels": (
        (2, 8, 9, 10),
        (3, 8, 3, 3),
        dict(padding=1, channels_last=True),
        dict(factor=(1, 2, 4)),
    ),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", GEMM_CASES)
def test_gemm_matches_float64_in_each_mapping(device, name, direction):
    x, w, arguments, config = GEMM_CASES[name]
    problem = make_problem(
        device, x, w, direction=direction, dtype="float16", **arguments, **get_epilogue(direction)
    )
    check_gemm(problem, **config)


SPLIT_K_CASES = {
    "channels-last": ((1, 40, 5, 7), (40, 40, 3, 1), dict(padding=1, **CHANNELS_LAST), {}),
    "channels-first": ((1, 19, 5, 3), (19, 19, 2, 3), dict(padding=1), dict(packs_filter=True)),
    "merged groups": (
        (1, 12, 6, 5),
        (12, 6, 3, 3),
        dict(groups=2, padding=1, **CHANNELS_LAST),
        dict(merged_groups=2),
    ),
}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("direction", ["forward", "backward_input"])
@pytest.mark.parametrize("name", SPLIT_K_CASES)
def test_split_k_matches_float64_and_nan_stays_in_receptive_field(device, name, direction, dtype):
    x, w, arguments, config = SPLIT_K_CASES[name]
    problem = make_problem(device, x, w, direction=direction, dtype=dtype, **arguments, **EPILOGUE)
    problem, values = problem.with_options(allow_tf32=False), make_host_operands(problem)
    values.a[0, 1, 0, 1] = np.nan
    result = check_gemm(problem, values, split_k=2, **config)
    assert 0 < np.isnan(result).sum() < result.size


@pytest.mark.parametrize("name", ["basic", "few output channels"])
def test_wgrad_with_dy_as_im2col_operand(device, name):
    x, w, arguments, config = GEMM_CASES[name]
    problem = make_problem(device, x, w, direction="backward_weight", **arguments)
    check_gemm(problem, is_dgrad=True, **config)


@pytest.mark.parametrize("name", ["vectorized", "pointwise"])
def test_wgrad_without_split_k_needs_no_workspace(device, name):
    x, w, arguments, _ = GEMM_CASES[name]
    problem = make_problem(device, x, w, direction="backward_weight", dtype="float16", **arguments)
    check_gemm(problem, stores_dw=True)
    assert KernelVariant(ImplicitGemm(), make_config(problem, stores_dw=True)).plan(problem).workspace == 0


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize(
    ("name", "direction"), [("band", "forward"), ("merged", "forward"), ("stride phases", "backward_input")]
)
def test_structural_zeros_do_not_propagate_outlier(device, name, direction, outlier):
    x, w, arguments, config = GEMM_CASES[name]
    problem = make_problem(device, x, w, direction=direction, **arguments)
    values = make_host_operands(problem)
    values.a.flat[values.a.size // 3] = outlier
    assert 0 < (~(abs(check_gemm(problem, values, **config)) < 1e10)).sum() < problem.result.size / 4


@pytest.mark.gpu  # it takes minutes in the interpreter
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_large_filter_is_packed_and_reduced_with_all_taps_per_program(device, direction):
    problem = make_problem(device, (1, 192, 4, 5), (192, 192, 4, 4), direction=direction, dtype="float16")
    check_gemm(problem, copy="channels", packs_filter=True, tile=(64, 64, 64))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_pointwise_layer_merges_pixels_into_the_batch_only_where_strides_allow(device, direction):
    """x has a gap between its images, and the residual is channels-first, so only y is merged."""
    problem = make_problem(device, (3, 8, 5, 7), (16, 8, 1, 1), dtype="float16", **CHANNELS_LAST)
    x = replace(problem.x, strides=(problem.x.strides[0] + 8, *problem.x.strides[1:]))
    problem = replace(problem, direction=direction, x=x)
    residual = None if direction == "backward_weight" else Spec.packed(problem.result.shape, "float16")
    check_gemm(replace(problem, residual=residual))


def test_infinite_channel_scale_with_a_bias_gives_no_nan(device):
    keywords = dict(dtype="float16", bias=True, channel_scale=True, channels_last=True)
    problem = make_problem(device, (2, 8, 5, 7), (16, 8, 1, 1), **keywords)
    values = make_host_operands(problem)
    values.scale.channel_parameters.scale[3] = np.inf
    assert np.isinf(check_gemm(problem, values)[:, 3]).all()


def test_tf32x3_preserves_infinity(device):
    problem = make_problem(device, (2, 5, 9, 11), (7, 5, 3, 2)).with_options(allow_tf32=False)
    values = make_host_operands(problem)
    values.a[1, 2, 4, 5] = np.inf
    assert np.isinf(check_gemm(problem, values, packs_filter=True)).sum() == 7 * 3 * 2


@pytest.mark.parametrize("direction", ["forward", "backward_input"])
@pytest.mark.parametrize(
    "name", ["stride phases", "band", "2-D band", "aligned rows", "C merged into W", "merged band"]
)
def test_nonfinite_fallback_exits_early_only_when_all_outputs_are_nan(device, name, direction):
    x, w, arguments, config = GEMM_CASES[name]
    problem = make_problem(device, x, w, direction=direction, dtype="float16", **arguments)
    values = make_host_operands(problem)
    values.a[...] = np.nan
    check_gemm(problem, values, **config)


def test_all_nan_gradient_gives_all_nan_result(device):
    x, w, arguments, config = GEMM_CASES["band"]
    problem = make_problem(device, x, w, direction="backward_input", **arguments)
    values = make_host_operands(problem)
    values.a[...] = np.nan
    assert np.isnan(check_gemm(problem, values, **config)).all()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_tf32_rounds_to_nearest(device, direction):
    """Truncation would make a sum of positive products 7e-4 too small."""
    if device.gpu and device.gpu.capability < 80:
        pytest.skip("this GPU has no TF32")
    problem = make_problem(device, (2, 16, 9, 7), (16, 16, 3, 3), direction=direction).with_options(
        allow_tf32=True
    )
    values = make_host_operands(problem)
    values = values._replace(a=abs(values.a), b=abs(values.b))
    ratio = check_gemm(problem, values) / ExpectedResult(problem, values).exact
    assert abs(ratio.mean() - 1) < 5e-5
    assert ratio.std() > 1e-6


#: x, w, the layer's arguments, and the fields of a `DepthwiseConfig`.
DIRECT_CASES = {
    "channels-first": ((2, 3, 11, 9), (3, 1, 3, 5), dict(padding=[(1, 2), 2]), (4, 1)),
    "channels-last": ((2, 12, 9, 7), (12, 1, 3, 2), dict(padding=1, channels_last=True, flip=True), (7, 4)),
    "transposed filter": ((2, 8, 9, 7), (8, 1, 3, 2), CHANNELS_LAST, (4, 2, 1, True)),
    "strided": ((1, 4, 12, 11), (4, 1, 3, 3), dict(stride=(2, 3), padding=1, dilation=(1, 2)), (4, 1)),
    "stride of one vector": ((1, 2, 9, 24), (2, 1, 3, 7), dict(stride=4, padding=(1, 3)), (4, 1)),
    "many channels": ((1, 192, 4, 3), (192, 1, 2, 2), dict(stride=2, channels_last=True), (2, 8)),
    "1-D": ((3, 2, 37), (2, 1, 4), dict(padding="causal"), (2, 1)),
    "3-D": ((1, 2, 4, 5, 6), (2, 1, 2, 3, 2), dict(padding=1, stride=(2, 1, 1)), (2, 1)),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", DIRECT_CASES)
def test_direct_depthwise_matches_float64(device, name, direction):
    x, w, arguments, config = DIRECT_CASES[name]
    problem = make_problem(
        device, x, w, groups=x[1], direction=direction, **arguments, **get_epilogue(direction)
    )
    run_and_check(DirectDepthwise(), DepthwiseConfig(*config), problem)


SLIDING_CASES = {
    "channels-first": ((2, 3, 11, 9), (3, 1, 5, 3), dict(padding=[2, (1, 2)]), (2, 1, 4)),
    "channels-last": ((2, 12, 5, 9), (12, 1, 2, 3), dict(padding=1, flip=True, **CHANNELS_LAST), (4, 4)),
    "strided": (
        (1, 4, 7, 23),
        (4, 1, 3, 3),
        dict(stride=(2, 3), padding=4, dilation=(1, 2), **CHANNELS_LAST),
        (2, 2, 2),
    ),
    "gaps between windows": ((1, 2, 14, 7), (2, 1, 2, 2), dict(stride=(3, 2)), (2, 1)),
    "wide padding": ((1, 2, 3, 4), (2, 1, 2, 2), dict(padding=(0, 5), **CHANNELS_LAST), (1, 2, 2)),
    "1-D": ((3, 2, 45), (2, 1, 11), dict(padding="causal", **CHANNELS_LAST), (2, 1, 4)),
    "3-D": ((1, 2, 4, 3, 6), (2, 1, 2, 3, 2), dict(padding=1, stride=(2, 1, 1), **CHANNELS_LAST), (2, 2)),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", SLIDING_CASES)
@pytest.mark.parametrize("length", [2, 99])
def test_sliding_depthwise_matches_float64_for_each_segment_length(
    device, name, direction, length, monkeypatch
):
    monkeypatch.setattr(sliding, "_select_segment_length", lambda *_: (1.0, length))
    x, w, arguments, config = SLIDING_CASES[name]
    problem = make_problem(
        device, x, w, groups=x[1], direction=direction, **arguments, **get_epilogue(direction)
    )
    run_and_check(sliding.SlidingDepthwise(), DepthwiseConfig(*config), problem)


#: The cases of each kernel that take the most different paths through its epilogue.
EPILOGUE_CASES = [
    *(("gemm", name) for name in ("vectorized", "pointwise", "stride phases", "merged band", "band")),
    ("split-K", "channels-last"),
    ("split-K", "channels-first"),
    ("direct", "channels-last"),
    ("direct", "1-D"),
    ("sliding", "channels-first"),
]


def check_kernel_case(device, kernel, name, edit_problem, **keywords):
    cases = {"gemm": GEMM_CASES, "split-K": SPLIT_K_CASES, "direct": DIRECT_CASES, "sliding": SLIDING_CASES}
    x, w, arguments, config = cases[kernel][name]
    x, is_gemm = (3, *x[1:]), kernel in ("gemm", "split-K")
    keywords |= arguments | ({} if is_gemm else {"groups": x[1]})
    direction = "backward_input" if name == "stride phases" else "forward"
    problem = edit_problem(make_problem(device, x, w, direction=direction, dtype="float16", **keywords))
    if is_gemm:
        return check_gemm(problem, **config, split_k=2 if kernel == "split-K" else 1)
    family = DirectDepthwise() if kernel == "direct" else sliding.SlidingDepthwise()
    return run_and_check(family, DepthwiseConfig(*config), problem)


@pytest.mark.parametrize(("kernel", "name"), EPILOGUE_CASES)
def test_extended_epilogue_matches_float64(device, kernel, name):
    check_kernel_case(device, kernel, name, with_per_sample_parameters, **EXTENDED_EPILOGUE)


@pytest.mark.parametrize("kernel", ["split-K", "direct"])
@pytest.mark.parametrize("step", ["channel_scale", "channel_shift"])
def test_one_channel_parameter_is_the_only_step(device, kernel, step):
    check_kernel_case(device, kernel, "channels-last", lambda problem: problem, **{step: True})


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("gemm", "vectorized"),
        ("gemm", "pointwise"),
        ("direct", "channels-last"),
        ("sliding", "channels-first"),
    ],
)
def test_result_is_stored_into_a_channel_slice(device, kernel, name):
    def narrow_result(problem):
        batch, channels, *image = problem.y.shape
        wide = Spec.packed((batch, channels + 24, *image), "float16", channels_last=problem.y.channels_last)
        return replace(problem, y=wide.narrow(1, 8, channels)[0])

    check_kernel_case(device, kernel, name, narrow_result, **EPILOGUE)


def run_elementwise(kernel_device, op):
    """Return the kernel's result, and that of the NumPy fallback."""
    results = []
    for device, plan in [
        (kernel_device, lambda *arguments: make_elementwise_launch(*arguments).run),
        (devices.find("cpu"), lambda *arguments: plan_elementwise(*arguments)[0]),
    ]:
        specs = (op.source, op.bias, op.residual)
        values = [
            spec and 4 * np.random.default_rng(n).standard_normal(spec.shape) for n, spec in enumerate(specs)
        ]
        values[0].flat[1] = np.nan
        source, bias, residual = (
            spec and GuardedArray(device, spec, array).array for spec, array in zip(specs, values)
        )
        out = GuardedArray(device, op.target)
        with device.make_current():
            plan(device, op)(source, out.array, bias, residual, 0.3)
        result, is_intact = out.read()
        assert is_intact
        results.append(result)
    return results


@pytest.mark.parametrize("shift", [(0, 0), (2, -1)])
@pytest.mark.parametrize("channels_last", [(False, True), (True, False), (True, True)])
def test_elementwise_kernel_changes_layout_and_pads(device, channels_last, shift):
    source = Spec.packed((2, 5, 7, 9), "float16", channels_last=channels_last[0])
    target = Spec.packed(
        (2, 5, 10, 6) if any(shift) else source.shape, "float16", channels_last=channels_last[1]
    )
    np.testing.assert_array_equal(*run_elementwise(device, ElementwiseOp(source, target, shift)))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_elementwise_kernel_applies_activation_and_propagates_nan(device, activation, backward):
    spec, bias = Spec.packed((2, 3, 35), "float64"), None if backward else Spec.packed((3,), "float64")
    op = ElementwiseOp(
        spec, spec, (), bias, Spec.packed(spec.shape, "float64", channels_last=True), activation, backward
    )
    np.testing.assert_allclose(*run_elementwise(device, op), rtol=1e-13, atol=1e-14)
