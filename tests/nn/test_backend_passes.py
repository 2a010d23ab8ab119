"""The backend's graph passes, on graphs from Dynamo that then run eagerly. No code is generated."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import (
    assert_same_training_step,
    compile_passes,
    create_input,
    create_model,
    create_network,
    run_conv_norm,
)

import convlab
from convlab.autograd import compiled_call
from convlab.autograd.operator import OPERATOR
from convlab.geometry import Arguments, Spec
from convlab.nn import convert, fuse, record_fusion
from convlab.nn.passes import constant_weights
from convlab.runtime.describe import describe_problem
from convlab.tuning import selection


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def upsample(x, factor=2):
    return F.interpolate(x, scale_factor=factor)


def compute_sample_means(x):
    return x.mean((2, 3), keepdim=True)


def mutate_shift_before_activation(m, x):
    shift = compute_sample_means(x)
    y = m.conv(x) + shift
    shift[:, 0] = 7
    return y.relu()


def mutate_input_before_add(m, x):
    x = x + 1
    y = m.conv(x)
    x.mul_(2)
    return y + x


def log_usage(y):
    """As torchvision's `stochastic_depth` does in eval mode."""
    torch._C._log_api_usage_once("convlab.tests")
    return y


def add_into_existing_tensor(m, x):
    total = torch.empty_like(x)
    torch.add(m.conv(x), x, out=total)
    return total


#: The forward function, and the steps that are fused.
PATTERNS = {
    "norm-residual-relu": (lambda m, x: (run_conv_norm(m, x) + x).relu_(), "batch norm, residual, relu"),
    "residual-last": (lambda m, x: x + F.leaky_relu(m.conv(x), 0.2, True), "leaky_relu(0.2), residual"),
    "tanh-gelu": (lambda m, x: F.gelu(m.conv(x), approximate="tanh"), "gelu_tanh"),
    "mish": (lambda m, x: F.mish(run_conv_norm(m, x)), "batch norm, mish"),
    "elu": (lambda m, x: F.elu(m.conv(x), 0.5), "elu(0.5)"),
    "selu": (lambda m, x: F.selu(m.conv(x)), ""),
    "hsigmoid": (lambda m, x: F.hardsigmoid(m.conv(x)).tanh(), "hsigmoid"),
    "clamp": (lambda m, x: m.conv(x).clamp(min=-0.25), "clamp(-0.25, inf)"),
    "clamp-by-tensor": (lambda m, x: m.conv(x).clamp(max=m.gain), ""),
    "prelu": (lambda m, x: F.prelu(run_conv_norm(m, x), m.row), "batch norm, prelu"),
    "scalar-prelu": (lambda m, x: F.prelu(m.conv(x), m.row[:1]), "prelu"),
    "affine-chain": (
        lambda m, x: (m.norm(m.conv(x) + m.gain) * 0.5).sigmoid(),
        "shift, batch norm, scale, sigmoid",
    ),
    "film": (lambda m, x: m.conv(x) * compute_sample_means(x) + m.gain, "scale, shift"),
    "sample-shift": (lambda m, x: torch.add(m.conv(x), x[:, :1, :1, :1], alpha=3), "shift"),
    "scale-along-width": (lambda m, x: m.conv(x[..., :3]) * m.row, ""),
    "padded": (lambda m, x: m.conv(F.pad(x, (2, 0, 0, 1))), "padding"),
    "upsampled": (lambda m, x: run_conv_norm(m, upsample(x)).relu(), "upsampling, batch norm, relu"),
    "upsampled-grouped": (
        lambda m, x: F.conv2d(
            F.pad(upsample(x, (3, 2)), (1, 0, 0, 2)), m.conv.weight[:, :1, :, :2], groups=3
        ),
        "upsampling, padding",
    ),
    "upsampled-1d": (lambda m, x: F.conv1d(upsample(x[:, :, 0], 4), m.conv.weight[:2, :, 0]), "upsampling"),
    "upsampled-fractionally": (lambda m, x: m.conv(upsample(x, 1.5)), ""),
    "upsampled-strided": (lambda m, x: F.conv2d(upsample(x), m.conv.weight, stride=2), ""),
    "upsampled-bilinearly": (lambda m, x: m.conv(F.interpolate(x, scale_factor=2, mode="bilinear")), ""),
    "transposed": (lambda m, x: m.norm(F.conv_transpose2d(x, m.conv.weight, stride=2)), "batch norm"),
    "convlab-conv": (
        lambda m, x: convlab.conv(x, m.conv.weight, padding="causal", flip=True) + x,
        "residual",
    ),
    "out-argument": (add_into_existing_tensor, ""),
    "logged-usage": (lambda m, x: log_usage(m.conv(x)) + x, "residual"),
    "mutated-shift": (mutate_shift_before_activation, "shift"),
    "mutated-input": (mutate_input_before_add, ""),
}


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("front_end", ["compile", "fuse"])
def test_pattern_is_fused_and_matches_eager(front_end, name):
    function, expected_steps = PATTERNS[name]
    model, x = create_model(function), create_input()
    with torch.no_grad(), record_fusion() as report:
        fused, rows = compile_passes(model) if front_end == "compile" else (fuse(model, x), report.rows)
        torch.testing.assert_close(fused(x), model(x), check_stride=True)
    assert [", ".join(row.fused) for row in rows] == [expected_steps]


@pytest.mark.parametrize("name", ["upsampled", "film", "scalar-prelu"])
def test_fused_pattern_survives_pickling_and_other_sizes(name):
    model, x = create_model(PATTERNS[name][0]), create_input(1, 3, 5, 4)
    fused = fuse(model, create_input())
    traced = pickle.loads(pickle.dumps(fused.traced))
    torch.testing.assert_close(traced(create_input())[0], model(create_input()))
    torch.testing.assert_close(fused(x), model(x))


def test_channels_last_upsampling_keeps_layout():
    model = create_model(PATTERNS["upsampled"][0]).to(memory_format=torch.channels_last)
    with torch.no_grad():
        torch.testing.assert_close(
            compile_passes(model)[0](create_input()), model(create_input()), check_stride=True
        )


@pytest.mark.parametrize(
    "prepare", [copy.deepcopy, lambda model: convert(copy.deepcopy(model))], ids=["plain", "converted"]
)
def test_dynamic_sizes_are_fused_in_one_graph(prepare):
    model = nn.Sequential(create_network(), nn.LeakyReLU(0.1)).eval()
    compiled, rows = compile_passes(prepare(model), dynamic=True)
    with torch.no_grad():
        for shape in [(2, 3, 9, 11), (5, 3, 16, 7)]:
            torch.testing.assert_close(compiled(create_input(*shape)), model(create_input(*shape)))
    assert [(row.layer, row.fused) for row in rows] == [
        ("0.stem", ("batch norm", "relu")),
        ("0.depthwise", ("silu",)),
        ("0.mix", ("batch norm", "residual", "relu6")),
        ("0.up", ("batch norm", "leaky_relu(0.1)")),
    ]


def test_autocast_runs_each_convolution_in_its_own_dtype():
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            y = m.conv(x).relu()
        return run_conv_norm(m, y).relu(), y

    model, x = create_model(forward, torch.float32), create_input(dtype=torch.float32)
    compiled, rows = compile_passes(model)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        (low, full), (expected_low, expected_full) = compiled(x), model(x)
    torch.testing.assert_close(full, expected_full)
    torch.testing.assert_close(low, expected_low, atol=0.02, rtol=0.02)
    assert [row.fused for row in rows] == [("relu",), ("batch norm", "relu")]


def test_graph_break_ends_a_group():
    def forward(m, x):
        y = run_conv_norm(m, x)
        torch._dynamo.graph_break()
        return m.conv(y.relu()).relu()

    model = create_model(forward)
    compiled, rows = compile_passes(model)
    with torch.no_grad():
        torch.testing.assert_close(compiled(create_input()), model(create_input()))
    assert [(row.fused, row.stopped_by) for row in rows] == [
        (("batch norm",), "the end of the graph"),
        (("relu",), "the end of the graph"),
    ]


def test_in_place_transpose_disables_fusion():
    model = create_model(lambda m, x: m.conv(x[..., :3]).transpose_(1, 3) * m.gain)
    with torch.no_grad():
        torch.testing.assert_close(compile_passes(model)[0](create_input()), model(create_input()))


def test_linear_over_channels_becomes_a_convolution():
    def forward(m, x):
        return F.gelu(F.linear(m.conv(x).permute(0, 2, 3, 1), m.conv.weight[..., 0, 0], m.row)).sum(1)

    model, x = create_model(forward), create_input().to(memory_format=torch.channels_last)
    compiled, rows = compile_passes(model)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
    assert [row.fused for row in rows] == [(), ("gelu",)]


@pytest.mark.parametrize("name", ["norm-residual-relu", "upsampled", "upsampled-grouped", "transposed"])
def test_training_runs_all_passes_in_convlab(name, convlab_calls):
    model = create_model(PATTERNS[name][0]).train()
    compiled, rows = compile_passes(copy.deepcopy(model))
    assert_same_training_step(compiled, model, create_input())
    assert sorted(convlab_calls) == ["backward_input", "backward_weight", "forward"]
    assert "requires grad" in rows[0].stopped_by


def test_200_training_steps_follow_eager():
    reference, x = create_network(), create_input()
    model, target, histories = copy.deepcopy(reference), create_input(2, 6, 10, 12).tanh(), []
    for each in (reference, compile_passes(model)[0]):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.02, momentum=0.9)
        histories.append(losses := [])
        for _ in range(200):
            optimizer.zero_grad()
            (loss := F.mse_loss(each(x), target)).backward()
            optimizer.step()
            losses.append(loss.item())
    assert histories[0][-1] < 0.5 * histories[0][0]
    torch.testing.assert_close((histories[1], model.state_dict()), (histories[0], reference.state_dict()))


def test_checkpointed_convolution_runs_in_convlab(convlab_calls):
    model = create_model(lambda m, x: checkpoint(lambda x: m.conv(x).sin(), x, use_reentrant=False))
    assert_same_training_step(compile_passes(model)[0], model, create_input())
    assert sorted(convlab_calls) == ["backward_input", "backward_weight", "forward", "forward"]


def test_trainable_residual_of_frozen_layer_has_a_gradient():
    model = create_model(lambda m, x: (run_conv_norm(m, x.detach()) + x).relu()).requires_grad_(False)
    compiled, rows = compile_passes(model)
    x = create_input().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, x.detach()) for f in (compiled, model)))
    assert rows[0].fused == ("batch norm",)


def test_operator_rejects_derivative_of_channel_parameters():
    x, w, scale = create_input(2, 3, 5), create_input(4, 3, 2), create_input(4).requires_grad_()
    settings = [1], [0], [0], [1], 1, False, False, [0], None, 1.0, None
    with pytest.raises(convlab.ConvError, match="no derivative with channel parameters"):
        OPERATOR(x, w, None, None, None, [], [], *settings, scale)


def test_report_gives_reason_for_each_convolution():
    def forward(m, x):
        y = m.conv(x)
        return F.max_pool2d(m.conv(m.conv(y).softmax(1) + y), 2)

    with record_fusion() as report:
        fuse(create_model(forward), create_input())
    assert list(report.to_frame().stopped_by) == [
        "the result has 2 users",
        "no epilogue step matches softmax",
        "max_pool2d changes the shape or dtype",
    ]
    assert "conv   2×3×9×11 by 3×3×3×3" in repr(report)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=["float64", "bfloat16"])
def test_fuse_compiles_the_kernels_of_its_calls_together(dtype, monkeypatch, planned_problems):
    calls = []
    monkeypatch.setattr(constant_weights, "precompile_kernels", calls.extend)
    fuse(create_network(dtype), x := create_input().to(dtype))(x)
    cpu = convlab.devices.find("cpu", "torch")
    assert [
        describe_problem(cpu, "forward", call.arguments, call.specs) for call in calls
    ] == planned_problems


def test_precompilation_builds_each_kernel_once(monkeypatch):
    batches = []
    monkeypatch.setattr(selection, "compile_in_parallel", lambda requests: batches.append(list(requests)))
    monkeypatch.setattr(
        compiled_call.devices, "find", partial(lambda find, *_: find("h100"), convlab.devices.find)
    )

    def describe_layer(size, activation):
        x, w = (
            Spec.packed(shape, "bfloat16", channels_last=True)
            for shape in [(2, 32, size, size), (32, 1, 3, 3)]
        )
        return compiled_call.CallDescription(
            "cuda:0", "forward", Arguments(groups=32, activation=activation), None, (x, w)
        )

    compiled_call.precompile_kernels(
        [describe_layer(64, "relu"), describe_layer(64, "silu"), describe_layer(64, "relu")]
    )
    assert list(map(len, batches)) == [2]
