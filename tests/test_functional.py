"""The public functions: they match PyTorch, and an invalid call raises a `ConvError` with its cause."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import ACTIVATIONS, DTYPES, apply_pytorch_activation, make_random_array, to_channels_last

import convlab
from convlab import ConvError, Problem
from convlab.aten import TORCH_ACTIVATIONS
from convlab.cpu.base import NumpyAlgorithm
from convlab.devices.torch import as_tensor
from convlab.geometry import Spec
from convlab.runtime import executor
from convlab.runtime.aliasing import are_disjoint_channel_slices

F = torch.nn.functional

X, W = make_random_array((2, 4, 7, 5)), make_random_array((6, 4, 3, 3), seed=1)
Y = make_random_array((2, 6, 5, 3), seed=2)


@pytest.mark.parametrize("transposed", [False, True], ids=["conv", "conv_transpose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("batch", [(2,), ()], ids=["batched", "unbatched"])
def test_positional_arguments_and_gradients_match_pytorch(batch, rank, transposed):
    shapes = (*batch, 6, *(9, 7, 8)[:rank]), (6, 3, *(3, 2, 4)[:rank]), 6
    x, w, bias = arrays = [make_random_array(shape, "float64", seed) for seed, shape in enumerate(shapes)]
    tensors = [torch.from_numpy(array).requires_grad_() for array in arrays]
    keywords = {"stride": 3, "padding": 1}
    keywords |= (
        {"output_padding": 1, "groups": 2, "dilation": 2} if transposed else {"dilation": 2, "groups": 2}
    )
    name = "conv_transpose" if transposed else "conv"

    expected = getattr(F, f"{name}{rank}d")(*tensors, *keywords.values())
    np.testing.assert_allclose(getattr(convlab, name)(x, w, bias, *keywords.values()), expected.detach())
    dy = make_random_array(expected.shape, "float64", seed=3)
    gradients = convlab.conv_backward(dy, x, w, transposed=transposed, **keywords)
    for actual, gradient in zip(gradients, torch.autograd.grad(expected, tensors, torch.from_numpy(dy))):
        np.testing.assert_allclose(actual, gradient, atol=1e-12, strict=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_derivatives_match_pytorch(activation, device):
    """One shape serves all the checks, since on a GPU each other one is a compilation."""
    before, dy = 4 * make_random_array((1, 1, 301)), make_random_array((1, 1, 301), seed=1)
    tiny = np.logspace(-30, -1, 30)
    special_values = [np.nan, np.inf, -np.inf, 100, -100, 0, 1, -1, 3, -3, 6, *tiny, *-tiny]
    before[0, 0, : len(special_values)] = special_values
    tensor = torch.from_numpy(before).double().requires_grad_()
    expected = apply_pytorch_activation(activation, tensor)
    expected.backward(torch.from_numpy(dy))
    expected = expected.detach().numpy()
    is_finite, is_small = np.isfinite(before), abs(before) < 1
    before, dy, one = map(device.upload, (before, dy, np.ones((1, 1, 1), np.float32)))
    with convlab.options(allow_tf32=False):
        after = device.download(convlab.conv(before, one, activation=activation))
    np.testing.assert_allclose(after, expected, rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(after[is_small], expected[is_small], rtol=2e-6)
    gradient = device.download(convlab.activation_backward(dy, before, activation))
    np.testing.assert_allclose(gradient[is_finite], tensor.grad.numpy()[is_finite], atol=1e-5)


def test_numpy_gelu_gradient_in_float32_is_accurate_far_from_zero():
    before = np.linspace(-12, 12, 100_001, dtype=np.float32)[::-1]  # two chunks
    dy = make_random_array(before.shape)
    expected = convlab.activation_backward(dy.astype(float), before.astype(float), "gelu")
    actual = convlab.activation_backward(dy, before, "gelu")
    assert (abs(actual - expected) <= 4e-7 * abs(dy)).all()
    np.testing.assert_allclose(actual[before < -2], expected[before < -2], rtol=1e-5)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("x_start", "out_start", "is_copied"), [(0, 4, False), (7, 1, False), (0, 3, True), (6, 1, True)]
)
def test_out_is_copied_only_if_it_shares_channels_with_x(x_start, out_start, is_copied, channels_last):
    concatenation = make_random_array((2, 11, 7, 5))
    concatenation = to_channels_last(concatenation) if channels_last else concatenation
    x, out = concatenation[:, x_start : x_start + 4], concatenation[:, out_start : out_start + 6]
    expected = concatenation.copy()
    expected[:, out_start : out_start + 6] = convlab.conv(x, W, padding=1)
    with patch.object(executor, "plan_elementwise", wraps=executor.plan_elementwise) as plan_copy:
        convlab.plan(Problem.of(x, W, padding=1, out=out), "im2col")(x, W, out)
    assert plan_copy.called == is_copied
    np.testing.assert_allclose(concatenation, expected, atol=1e-5)


def test_slices_that_are_one_pixel_apart_are_not_disjoint():
    spec = Spec.packed((2, 11, 7, 5), "float32", channels_last=True).narrow(1, 0, 4)[0]
    disjoint = [n for n in range(-30, 30) if are_disjoint_channel_slices(spec, spec, 4 * n)]
    assert disjoint == [-7, -6, -5, -4, 4, 5, 6, 7]


def test_every_activation_is_tested_and_has_a_pytorch_form():
    names = {activation.partition("(")[0] for activation in ACTIVATIONS} | {"prelu"}
    assert names == set(convlab.activations.ACTIVATIONS) == set(TORCH_ACTIVATIONS)


@pytest.mark.parametrize("is_after", [False, True], ids=["residual before", "residual after"])
@pytest.mark.parametrize("batch", [(3,), ()], ids=["batched", "unbatched"])
def test_extended_epilogue_matches_pytorch(batch, is_after, device):
    shapes = dict(x=(*batch, 4, 9), w=(5, 4, 3), bias=5, residual=(*batch, 5, 7))
    shapes |= dict(channel_scale=(*batch, 5), channel_shift=5, slope=5)
    arrays = {name: make_random_array(shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    x, w, bias, residual, scale, shift, slope = (torch.from_numpy(a).double() for a in arrays.values())
    z = scale[..., None] * F.conv1d(x, w, bias) + shift[:, None] + (0 if is_after else 0.5 * residual)
    expected = F.prelu(z.reshape(-1, 5, 7), slope).reshape(z.shape) + (0.5 * residual if is_after else 0)

    arrays = {name: device.upload(array) for name, array in arrays.items()}
    steps = dict(activation="prelu", residual_after_activation=is_after)
    with convlab.options(allow_tf32=False):
        results = [convlab.conv(**arrays, **steps, residual_scale=0.5) for _ in range(3)]  # a miss, then hits
        plan = convlab.plan(Problem.of(**arrays, **steps))
    results.append(plan(arrays.pop("x"), arrays.pop("w"), **arrays, residual_scale=0.5))
    for result in results:
        np.testing.assert_allclose(device.download(result), expected, atol=2e-5)


def test_plan_cache_distinguishes_channel_parameters_of_one_shape():
    plain, values = convlab.conv(X, W), make_random_array(6)
    for _ in range(2):
        scaled, shifted = convlab.conv(X, W, channel_scale=values), convlab.conv(X, W, channel_shift=values)
        np.testing.assert_allclose(scaled, plain * values[:, None, None], atol=1e-5)
        np.testing.assert_allclose(shifted, plain + values[:, None, None], atol=1e-5)


def test_out_may_alias_a_channel_parameter():
    out = Y.copy()
    expected = convlab.conv(X, W, channel_scale=Y[0, :, 0, 0])
    with patch.object(NumpyAlgorithm, "max_tile_bytes", 1):  # the second image is a later tile
        convlab.conv(X, W, channel_scale=out[0, :, 0, 0], out=out, algorithm="im2col")
    np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_silu_gradient_matches_across_libraries_and_preserves_nan(dtype):
    before, dy = (
        to_channels_last(make_random_array((2, 3, 7, 5), dtype)),
        make_random_array((2, 3, 7, 5), dtype, seed=1),
    )
    before[1, 2, 3, 4] = np.nan
    expected = as_tensor(convlab.activation_backward(dy, before, "silu"))
    actual = convlab.activation_backward(as_tensor(dy), as_tensor(before), "silu")
    assert actual[1, 2, 3, 4].isnan()
    torch.testing.assert_close(actual, expected, equal_nan=True, check_stride=True)


def test_residual_scale_is_a_run_time_argument():
    unscaled = convlab.conv(X, W)
    for scale in (0.5, 2, np.float32(-1), 0):
        scaled = convlab.conv(X, W, residual=Y, residual_scale=scale)
        np.testing.assert_allclose(scaled, unscaled + scale * Y, atol=1e-5)


INVALID_CONV_CALLS = {
    "x has type list": {"x": X.tolist()},
    "w has type NoneType": {"w": None},
    "bias has type float": {"bias": 1.0},
    "x is int32": {"x": X.astype(np.int32)},
    "x is complex64": {"x": X.astype(np.complex64)},
    "x is object": {"x": X.astype(object)},
    "x is float32, but w is float64": {"w": W.astype(np.float64)},
    "x is float32, but bias is float16": {"bias": make_random_array(6, "float16")},
    "mask would be ignored": {"x": np.ma.masked_less(X, 0)},
    "one kind, on one device": {"w": torch.from_numpy(W)},
    "has 3 channels, but the weight .* requires 4": {"x": X[:, :3]},
    "if unbatched, got 2": {"x": X[0, 0]},
    "if unbatched, got 0": {"x": np.array(1, np.float32)},
    "the weight has 2 dimensions": {"w": W[0, 0]},
    "spatial sizes must be at least 1": {"x": X[..., :0]},
    "every size of the weight must be at least 1": {"w": W[:0]},
    r"\(6\) must be divisible by groups=4": {"groups": 4},
    "groups must be an integer": {"groups": 0},
    r"bias has shape \(5,\)": {"bias": make_random_array(5)},
    r"residual has shape \(6, 5, 3\)": {"residual": Y[0]},
    r"out has shape \(2, 4, 7, 5\), but must have .* \(2, 6, 5, 3\)": {"out": X.copy()},
    "out is float64": {"out": Y.astype(np.float64)},
    "out is byte-swapped": {"out": Y.astype(">f4")},
    "stride must be .* got 0": {"stride": 0},
    "stride must be .* got 1.5": {"stride": 1.5},
    "stride must be .* got nan": {"stride": float("nan")},
    "stride must be .* got None": {"stride": None},
    "stride has 3 entries": {"stride": [1, 1, 1]},
    "dilation must be .* got 1000000": {"dilation": 10**400},
    "padding must be .* got -1": {"padding": -1},
    "padding must be .* got {}": {"padding": {}},
    r"an integer or a \(before, after\) pair": {"padding": [(1, 2, 3), 1]},
    "Did you mean 'same'": {"padding": "Same"},
    r"requires stride 1, got \(2, 2\)": {"padding": "same", "stride": 2},
    "flip must be True or False": {"flip": "no"},
    "Did you mean 'relu'": {"activation": "ReLU"},
    "there is no activation called <function": {"activation": F.relu},
    r"form 'clamp\(min, max\)', with numbers, got 'clamp'": {"activation": "clamp"},
    r"form 'leaky_relu\(slope\)'": {"activation": "leaky_relu(0.2"},
    r"form 'elu\(alpha\)'": {"activation": "elu(alpha=1)"},
    "with no parentheses": {"activation": "relu()"},
    "min ≤ max": {"activation": "clamp(1, nan)"},
    "a finite slope": {"activation": "leaky_relu(inf)"},
    "requires `slope`": {"activation": "prelu"},
    'slope requires activation="prelu"': {"activation": "leaky_relu", "slope": make_random_array(6)},
    "slope has type float": {"activation": "prelu", "slope": 0.2},
    r"channel_scale must have shape .* \(2, 6\), got \(1, 6\)": {"channel_scale": make_random_array((1, 6))},
    "channel_shift must be float32, got float64": {"channel_shift": make_random_array(6, "float64")},
    "residual_after_activation must be True or False": {"residual_after_activation": "no"},
    "Did you mean 'im2col'": {"algorithm": "im2cols"},
    r"explain lists, or None, got \['fft'\]": {"algorithm": ["fft"]},
    "(?s)winograd cannot run.*needs 1 or 3 taps": {"algorithm": "winograd", "w": W[..., :2, :1]},
    "residual_scale must be a number": {"residual": Y, "residual_scale": "half"},
    "needs .* GiB, but cpu has": {"padding": 1_000_000},
}


@pytest.mark.parametrize("message", INVALID_CONV_CALLS)
def test_invalid_conv_call_raises_and_next_call_succeeds(message):
    expected = convlab.conv(X, W)
    with pytest.raises(ConvError, match=message):
        convlab.conv(**{"x": X, "w": W} | INVALID_CONV_CALLS[message])
    np.testing.assert_array_equal(convlab.conv(X, W), expected)


OTHER_INVALID_CALLS = {
    "dy has shape": lambda: convlab.conv_backward(X, X, W),
    "dy has type NoneType": lambda: convlab.conv_backward(None, X, W),
    "requires transposed=True": lambda: convlab.conv_backward(Y, X, W, output_padding=1),
    "must be less than stride=1": lambda: convlab.conv_transpose(Y, W, output_padding=1),
    "Total padding must be less than 5": lambda: convlab.conv_transpose(Y, W, padding=3),
    "no padding='same'": lambda: convlab.conv_transpose(Y, W, padding="same"),
    "sparse": lambda: convlab.conv(torch.from_numpy(X).to_sparse(), torch.from_numpy(W)),
    "no kernel size maps 5 samples to 9": lambda: convlab.weight_size((1, 1, 5), (1, 1, 9)),
    "there are 3 strides": lambda: convlab.fix_strides((1, 2), (1, 2, 3)),
    "Did you mean 'backward_input'": lambda: Problem.of(X, W, direction="backward"),
    'does not support "prelu"': lambda: convlab.activation_backward(Y, Y, "prelu"),
    "made with a channel_shift": lambda: convlab.plan(Problem.of(X, W, channel_shift=True))(X, W),
    "takes no bias": lambda: Problem.of(X, W, True, direction="backward_weight"),
    "require a shape as x": lambda: Problem.of(X, W, dtype="float16"),
    "tuple of integers": lambda: Problem.of((1, 4, 7.5), (6, 4, 3)),
    "there is no device called 'gpu'": lambda: Problem.of(X.shape, W.shape, device="gpu"),
    "there is no device called 'cuda:x'": lambda: Problem.of(X.shape, W.shape, device="cuda:x"),
    "no NVIDIA GPU can be reached": lambda: Problem.of(X.shape, W.shape, device="cuda:99"),
    "GPUArrays live on a GPU": lambda: Problem.of(X.shape, W.shape, library="pycuda"),
    "expected a Problem": lambda: convlab.explain(X),
    "budget must be a number of seconds": lambda: convlab.race(Problem.of(X, W), budget="short"),
    "extra must map names to functions": lambda: convlab.race(Problem.of(X, W), extra=[convlab.conv]),
    "to_gpu takes a NumPy array": lambda: convlab.to_gpu([1.0]),
    "Did you mean 'deterministic'": lambda: convlab.set_options(determinstic=True),
    "benchmark must be True or False": lambda: convlab.set_options(benchmark="yes"),
    "number of bytes": lambda: convlab.set_options(workspace_limit=-1),
    "Did you mean 'legacy'": lambda: convlab.set_options(cudnn_api="legacyy"),
    "pycuda.driver.Stream": lambda: convlab.set_options(stream=0),
}


@pytest.mark.parametrize("message", OTHER_INVALID_CALLS)
def test_invalid_call_of_other_functions_raises(message):
    with pytest.raises(ConvError, match=message):
        OTHER_INVALID_CALLS[message]()


def test_result_larger_than_device_memory_is_rejected(device):
    with pytest.raises(ConvError, match=r"needs .* GiB, but .* has"):
        convlab.conv(device.upload(X), device.upload(W), padding=100_000)


class TestPlan:
    def test_backward_passes_match_conv_backward(self, cpu_device):
        x, w, y = map(cpu_device.upload, (X, W, Y))
        for transposed, (inputs, outputs) in [(False, (x, y)), (True, (y, x))]:
            dx, dw, _ = convlab.conv_backward(outputs, inputs, w, transposed=transposed)
            passes = {"backward_input": (outputs, w, dx), "backward_weight": (inputs, outputs, dw)}
            for direction, (a, b, expected) in passes.items():
                plan = convlab.plan(Problem.of(inputs, w, direction=direction, transposed=transposed))
                np.testing.assert_array_equal(plan(a, b), expected)

    def test_writes_into_out_with_epilogue(self):
        plan, out = convlab.plan(Problem.of(X, W, True, residual=Y), "im2col"), np.empty_like(Y)
        epilogue = {"bias": make_random_array(6), "residual": Y, "residual_scale": 2}
        assert plan(X, W, out, **epilogue) is out
        np.testing.assert_array_equal(out, convlab.conv(X, W, algorithm="im2col", **epilogue))

    def test_plan_from_shapes_accepts_tensors(self):
        y = convlab.plan(Problem.of(X.shape, W.shape), "im2col")(torch.from_numpy(X), torch.from_numpy(W))
        assert torch.equal(y, torch.from_numpy(convlab.conv(X, W, algorithm="im2col")))

    @pytest.mark.parametrize(
        ("arrays", "keywords", "message"),
        [
            ((X[:1], W), {}, "a is 1×4×7×5, but the plan is for 2×4×7×5"),
            ((np.asfortranarray(X), W), {}, "a is 2×4×7×5 with strides"),
            ((X, W.astype(np.float64)), {}, "b is float64"),
            ((X, W.astype(np.int8)), {}, "b is int8"),
            ((X, W, X), {}, "out is 2×4×7×5"),
            ((X, W), {"bias": make_random_array(6)}, "made without a bias"),
            ((X.tolist(), W), {}, "has type list"),
        ],
    )
    def test_mismatched_arrays_are_rejected(self, arrays, keywords, message):
        plan = convlab.plan(Problem.of(X, W))
        plan(X, W)
        with pytest.raises(ConvError, match=message):
            plan(*arrays, **keywords)


class TestOptions:
    def get_options(self):
        return Problem.of(X, W).options

    def test_context_overrides_global_options_until_an_exception_exits_it(self, monkeypatch):
        monkeypatch.setattr(convlab.settings, "_global_overrides", ())
        convlab.set_options(allow_tf32=True, workspace_limit=1e6)
        with (
            pytest.raises(KeyError),
            convlab.options(allow_tf32=False),
            convlab.options(workspace_limit=None),
        ):
            assert self.get_options().format_non_defaults() == ""
            raise KeyError
        assert self.get_options().format_non_defaults() == "allow_tf32=True, workspace_limit=1000000"

    def test_environment_variables_set_defaults(self, monkeypatch):
        monkeypatch.setenv("CONVLAB_HEURISTIC", "B")
        assert self.get_options().heuristic == "b"
        with convlab.options(heuristic="fallback"):
            assert self.get_options().heuristic == "fallback"
        monkeypatch.setenv("CONVLAB_CUDNN_API", "v7")
        with pytest.raises(ConvError, match="CONVLAB_CUDNN_API"):
            self.get_options()

    def test_options_apply_to_a_cached_call(self):
        convlab.conv(X, W, algorithm="im2col")
        with convlab.options(workspace_limit=0), pytest.raises(ConvError, match="workspace"):
            convlab.conv(X, W, algorithm="im2col")


def test_invalid_argument_is_not_cached_for_an_equal_valid_one():
    x, w = np.ones((1, 1, 19)), np.ones((1, 1, 3))
    with pytest.raises(ConvError, match="stride"):
        convlab.conv(x, w, stride=2 + 0j)
    assert convlab.conv(x, w, stride=2).shape == (1, 1, 9)
