"""Graphs that resemble a fusion pattern, but whose direct fusion would raise or give a wrong result."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch_models import compile_passes, create_input, create_model, run_conv_norm

import convlab
from convlab.nn import fuse


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def upsample(x):
    return F.interpolate(x, scale_factor=2)


def run_linear(m, x, bias=None):
    return F.linear(x.permute(0, 2, 3, 1).contiguous(), m.conv.weight[..., 0, 0], bias)


FORWARD_FUNCTIONS = {
    "slope-from-size": lambda m, x: F.leaky_relu(m.conv(x), 1 / x.shape[-1]),
    "bound-from-size": lambda m, x: (m.conv(x) * 9).clamp(max=x.shape[-1]),
    "linear-bound-from-size": lambda m, x: run_linear(m, x).clamp(max=1 / x.shape[-1]),
    "linear-float-attribute": lambda m, x: F.leaky_relu(run_linear(m, x), m.negative_slope),
    "linear-broadcast-bias": lambda m, x: run_linear(m, x, m.row[:1]).relu(),
    "upsampled-groups-from-size": lambda m, x: F.conv2d(upsample(x), m.conv.weight[:, :1], groups=x.shape[1]),
    "upsampled-explicit-algorithm": lambda m, x: convlab.conv(
        upsample(x), m.conv.weight, algorithm="winograd"
    ),
}


@pytest.mark.parametrize("name", FORWARD_FUNCTIONS)
@pytest.mark.parametrize("front_end", ["compile", "fuse"])
def test_one_graph_matches_eager_at_two_sizes(front_end, name, caplog):
    model = create_model(FORWARD_FUNCTIONS[name], negative_slope=0.3)
    first, second = create_input(2, 3, 9, 11), create_input(4, 3, 6, 5)
    with torch.no_grad():
        fused = compile_passes(model, dynamic=True)[0] if front_end == "compile" else fuse(model, first)
        torch.testing.assert_close(fused(first), model(first))
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(fused(second), model(second))
    assert "traced again" not in caplog.text


@pytest.mark.parametrize("producer", [upsample, lambda x: F.pad(x, (1, 2))], ids=["upsampled", "padded"])
def test_fuse_accepts_padding_computed_from_size(producer):
    model = create_model(lambda m, x: F.conv2d(producer(x), m.conv.weight, padding=x.shape[-1] // 8))
    fused = fuse(model, create_input())
    for x in (create_input(), create_input(4, 3, 6, 5)):
        torch.testing.assert_close(fused(x), model(x))


def test_fuse_keeps_upsampling_in_its_no_grad_block():
    def forward(m, x):
        with torch.no_grad():
            upsampled = upsample(x)
        return m.conv(upsampled) + upsample(x)

    model, x, dy = create_model(forward), create_input().requires_grad_(), create_input(2, 3, 18, 22)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, dy) for f in (fuse(model, x), model)))


def apply_front_end(front_end, model, example):
    return compile_passes(model)[0] if front_end == "compile" else fuse(model, example)


INFINITE_SCALE_FUNCTIONS = {
    "alone": lambda m, x: m.conv(x) * (m.gain / 0),
    "after-shift": lambda m, x: (m.conv(x) + x.mean((2, 3), keepdim=True)) * (m.gain / 0),
    "after-norm": lambda m, x: run_conv_norm(m, x) * (m.gain / 0),
    "number-after-norm": lambda m, x: run_conv_norm(m, x) * torch.inf,
}


@pytest.mark.parametrize("name", INFINITE_SCALE_FUNCTIONS)
@pytest.mark.parametrize("front_end", ["compile", "fuse"])
def test_infinite_scale_gives_infinities(front_end, name):
    model, x = create_model(INFINITE_SCALE_FUNCTIONS[name]), create_input()
    with torch.no_grad():
        torch.testing.assert_close(apply_front_end(front_end, model, x)(x), model(x))


@pytest.mark.parametrize("is_training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("front_end", ["compile", "fuse"])
def test_summed_taps_of_float16_upsampling_do_not_overflow(front_end, is_training):
    def forward(m, x, w):
        return F.conv2d(upsample(x), w, m.conv.bias, padding=1)

    model, x = create_model(forward, torch.float16), (create_input() / 100).half()
    w = create_input(3, 3, 3, 3).sigmoid() * torch.tensor([6e4, 1, 2e-5]).view(3, 1, 1, 1)
    inputs = x.requires_grad_(is_training), w.half()
    with torch.set_grad_enabled(is_training):
        y = apply_front_end(front_end, model, inputs)(*inputs)
    expected = model.double()(*(each.double() for each in inputs))
    errors, norms = (each.square().sum((0, 2, 3)).sqrt() for each in (y - expected, expected))
    assert (errors <= torch.finfo(torch.float16).eps * norms).all()


FLOAT16_FUNCTIONS = {
    "underflow-then-scale": lambda m, x: m.conv(x * 1000) * 1e-6 * (x[:, :, :1, :1] * 1000),
    "underflow-then-prelu": lambda m, x: F.prelu(m.conv(x * 1000) * 1e-6, m.row) * 1000,
    "summed-taps-overflow": lambda m, x: F.conv2d(upsample(x / 1000), m.conv.weight.abs()) * 3e5,
}


@pytest.mark.parametrize("name", FLOAT16_FUNCTIONS)
def test_fuse_handles_folded_weights_outside_float16_range(name):
    model, x = create_model(FLOAT16_FUNCTIONS[name], torch.float16), create_input(dtype=torch.float16)
    y = fuse(model, x)(x)
    expected = model.double()(x.double())
    assert y.dtype == torch.float16
    assert (y - expected).norm() <= 2 * torch.finfo(torch.float16).eps * expected.norm()


def test_backend_keeps_batching_rule_under_vmap():
    model = create_model(lambda m, x: torch.vmap(lambda x: convlab.conv(x, m.conv.weight))(x[:, None]))
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(compile_passes(model)[0](create_input()), model(create_input()))
    assert not [warning for warning in caught if "batching rule" in str(warning.message)]


def concatenate_and_mutate_result(x, w):
    y = convlab.conv(x, w)
    result = torch.cat([y, convlab.conv(y, w)], 1)
    result[:, torch.tensor([0, 5])] = 7
    return result, convlab.conv(y, w)


def concatenate_and_mutate_input(x, w):
    y = convlab.conv(x, w)
    result = torch.cat([y, convlab.conv(y, w)], 1)
    y[:, torch.tensor([0, 2])] = 7
    return result, convlab.conv(y, w)


def concatenate_and_return_view(x, w):
    y = convlab.conv(x, w)
    return torch.cat([y, convlab.conv(y, w)], 1), y.transpose(2, 3)


@pytest.mark.parametrize(
    "function", [concatenate_and_mutate_result, concatenate_and_mutate_input, concatenate_and_return_view]
)
def test_compiled_concatenation_does_not_alias_its_input(function):
    x, w = create_input(2, 4, 5, 7), create_input(4, 4, 1, 1)
    (result, other), (expected, expected_other) = torch.compile(function)(x, w), function(x, w)
    torch.testing.assert_close(result, expected)
    result.neg_()
    torch.testing.assert_close(other, expected_other)


@pytest.mark.parametrize("front_end", ["compile", "fuse"])
def test_float16_shift_times_alpha_does_not_overflow(front_end):
    model = create_model(lambda m, x: torch.add(m.conv(x), x[:, :, :1, :1] + 4e4, alpha=2), torch.float16)
    x = create_input(dtype=torch.float16)
    with torch.no_grad():
        model.conv.bias.fill_(-6e4)
        y = apply_front_end(front_end, model, x)(x)
        torch.testing.assert_close(y, model.float()(x.float()).half(), rtol=4e-3, atol=0)


@pytest.mark.parametrize("front_end", ["compile", "fuse"])
def test_same_padding_of_dynamic_filter_follows_explicit_padding(front_end):
    model = create_model(lambda m, x, w: F.conv2d(F.pad(x, (1, 0)), w, padding="same"))
    x, filters = create_input(), [create_input(4, 3, 5, 7), create_input(4, 3, 7, 5)]
    fused = compile_passes(model, dynamic=True)[0] if front_end == "compile" else fuse(model, (x, filters[0]))
    for w in filters:
        torch.testing.assert_close(fused(x, w), model(x, w))


def double_first_row(y):
    y[:, :, 0].mul_(2)
    return y.sin()


@pytest.mark.parametrize(
    "activation",
    [F.leaky_relu, F.relu6, torch.nn.ReLU6(inplace=True)],
    ids=["leaky_relu", "relu6", "in-place-relu6"],
)
@pytest.mark.parametrize("is_mutated_by_caller", [False, True])
def test_fused_model_is_differentiable_if_activation_result_is_mutated(activation, is_mutated_by_caller):
    inner, outer = (torch.flatten, double_first_row)[:: 1 if is_mutated_by_caller else -1]
    model = create_model(lambda m, x: inner(activation(m.conv(x) * 9)).view(x.shape))
    x, dy = create_input().requires_grad_(), create_input().flip(0)
    fused = fuse(model, x)
    outputs = (outer(f(x)).view(x.shape) for f in (fused, model))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in outputs))
    assert "1 with an activation" in repr(fused)
