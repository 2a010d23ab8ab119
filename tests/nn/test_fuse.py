"""`fuse`: which patterns it fuses into a convolution, and which inputs one graph accepts."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_models import ConfigurableModel, create_input, create_network, list_operators, randomize_norms

import convlab
from convlab import ConvError
from convlab.nn import convert, fuse


@pytest.fixture(scope="module")
def fused_network():
    return fuse(create_network(), create_input(1, 3, 9, 11))


@pytest.mark.parametrize("prepare", [lambda model: model, convert])
def test_fuses_to_convolutions_only_with_dynamic_sizes(prepare, caplog):
    model = prepare(create_network())
    before = copy.deepcopy(model.state_dict())
    fused = fuse(model, create_input(1, 3, 9, 11)).eval()
    assert list_operators(fused) == ["conv", "conv", "conv", "conv_transpose"]
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for shape in [(1, 3, 9, 11), (5, 3, 16, 7), (2, 3, 4, 30)]:
        torch.testing.assert_close(fused(create_input(*shape)), model.eval()(create_input(*shape)))
    assert "traced again" not in caplog.text


def test_pooling_does_not_specialize_size_parity(caplog):
    model = nn.Sequential(create_network(), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)).eval()
    fused = fuse(model, create_input(1, 3, 16, 16))
    for size in range(17, 25):
        x = create_input(2, 3, size, 41 - size)
        torch.testing.assert_close(fused(x), model(x))
    assert "traced again" not in caplog.text


def mutate_input_before_add(m, x):
    x = x + 1
    y = m.conv(x)
    x[:, 0].zero_()
    return y + x


def add_into_view(m, x):
    concatenated = torch.cat([x, x], 1)
    concatenated[:, :3] += m.conv(x)
    return concatenated


def read_output_twice(m, x):
    y = m.conv(x)
    return m.norm(y).relu() * y


FUSED_PATTERNS = {
    "gelu": lambda m, x: F.gelu(m.norm(m.conv(x))),
    "hswish": lambda m, x: F.hardswish(m.conv(x), inplace=True),
    "sigmoid": lambda m, x: (x + m.conv(x)).sigmoid(),
    "hardtanh": lambda m, x: F.hardtanh(m.conv(x), 0, 6),
    "tanh-gelu": lambda m, x: F.gelu(m.conv(x), approximate="tanh"),
    "other-hardtanh": lambda m, x: F.hardtanh(m.conv(x)),
    "frozen-norm": lambda m, x: m.conv(x) * m.gain.exp() + m.gain,
    "scaled-residual": lambda m, x: torch.add(0.5 * m.conv(x), x, alpha=2),
    "dropout": lambda m, x: F.dropout(m.conv(x), training=m.training) + x,
    "padded": lambda m, x: m.conv(F.pad(x, (2, 0, 0, 1))),
    "functional": lambda m, x: m.norm(F.conv2d(x, m.conv.weight.flip(2), padding="same")),
    "convlab-conv": lambda m, x: m.norm(convlab.conv(x, m.conv.weight, padding="causal", flip=True)),
}
UNFUSED_PATTERNS = {
    "norm-after-activation": lambda m, x: m.norm(m.conv(x).relu()),
    "norm-after-residual": lambda m, x: m.norm(m.conv(x) + x),
    "two-activations": lambda m, x: m.conv(x).sigmoid().relu(),
    "two-residuals": lambda m, x: m.conv(x) + x + x,
    "batch-statistics": lambda m, x: F.batch_norm(m.conv(x), None, None, training=True),
    "broadcast-residual": lambda m, x: m.conv(x) + x.mean((2, 3), keepdim=True),
    "scale-along-width": lambda m, x: m.conv(x[..., :3]) * m.row,
    "scaled-result": lambda m, x: torch.add(x, m.conv(x), alpha=2),
    "sum-with-itself": lambda m, x: (y := m.conv(x)) + y,
    "reflected": lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1), mode="reflect")),
    "padded-with-ones": lambda m, x: m.conv(F.pad(x, (1, 1), value=1)),
    "data-dependent-weight": lambda m, x: m.norm(F.conv2d(x, m.conv.weight * x.mean())),
    "other-layout": lambda m, x: (
        (x.to(memory_format=torch.channels_last) + m.conv(x)).permute(0, 2, 3, 1).view(-1)
    ),
    "mutated-input": mutate_input_before_add,
    "into-a-view": add_into_view,
    "two-users": read_output_twice,
}


@pytest.mark.parametrize("name", FUSED_PATTERNS | UNFUSED_PATTERNS)
def test_pattern_matches_eager(name):
    model = randomize_norms(ConfigurableModel((FUSED_PATTERNS | UNFUSED_PATTERNS)[name])).double().eval()
    fused = fuse(model, create_input())
    assert "conv" in list_operators(fused)
    is_fused = list_operators(fused) in (["conv"], ["conv", "clone_if_requires_grad"])
    assert is_fused == (name in FUSED_PATTERNS)
    torch.testing.assert_close(fused(create_input(3, 3, 7, 5)), model(create_input(3, 3, 7, 5)))


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_is_constant_folded(norm):
    model = randomize_norms(nn.Sequential(norm(nn.Conv1d(3, 4, 5)), nn.BatchNorm1d(4))).double().eval()
    fused = fuse(model, create_input(1, 3, 20))
    assert list_operators(fused) == ["conv"]
    torch.testing.assert_close(fused(create_input(2, 3, 33)), model(create_input(2, 3, 33)))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1, dtype=torch.float64)

    def forward(self, x, skip, double=False):
        return {"sum": self.conv(x) + (2 * skip if double else skip)}


def test_example_may_be_tuple_or_dict_with_repeated_tensor():
    model, x = TwoInputs(), create_input()
    a, b = create_input(3, 3, 4, 5), create_input(3, 3, 4, 5).cos()
    torch.testing.assert_close(fuse(model, (x, x))(a, b), model(a, b))
    fused = fuse(model, {"skip": x, "x": x, "double": False})
    torch.testing.assert_close(fused(x=a, double=False, skip=b), model(a, b))
    torch.testing.assert_close(fused(a, b[:1], True), model(a, b[:1], True))


def test_other_control_flow_path_is_retraced(caplog):
    model = ConfigurableModel(
        lambda m, x: m.conv(x).relu() if x.shape[2] % 2 and x.shape[0] == 1 else -m.conv(x)
    ).double()
    fused = fuse(model, create_input(1, 3, 5, 5))
    for shape in [(1, 3, 7, 6), (1, 3, 6, 6), (2, 3, 7, 6), (1, 3, 8, 4)]:
        torch.testing.assert_close(fused(create_input(*shape)), model(create_input(*shape)))
    assert caplog.text.count("traced again") == 2


def test_mutated_buffer_is_not_constant_folded():
    def forward(m, x):
        y = m.conv(x) + m.count
        m.count += 1
        return y

    model = ConfigurableModel(forward).double()
    model.register_buffer("count", torch.zeros((), dtype=torch.float64))
    fused = fuse(model, create_input())
    for _ in range(2):
        torch.testing.assert_close(fused(create_input()), model(create_input()))


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_fused_model_can_be_copied_and_cast(fused_network, copy_model):
    duplicate, x = copy_model(fused_network), create_input()
    torch.testing.assert_close(duplicate(x), fused_network(x))
    torch.testing.assert_close(duplicate.float()(x.float()), fused_network(x).float())
    assert {parameter.dtype for parameter in duplicate.parameters()} == {torch.float32}


def test_loaded_weights_persist_after_retracing(fused_network):
    other = fuse(randomize_norms(create_network()), create_input())
    other.load_state_dict(fused_network.state_dict())
    torch.testing.assert_close(other(create_input()), fused_network(create_input()))
    torch.testing.assert_close(
        other(create_input().to(memory_format=torch.channels_last)), fused_network(create_input())
    )


def test_fused_model_compiles(fused_network, convlab_calls):
    compiled = torch.compile(fused_network, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(create_input()), create_network().eval()(create_input()))
    assert len(convlab_calls) == 4


class ConvNextBlock(nn.Module):
    """The block of a ConvNeXt."""

    def __init__(self, activation):
        super().__init__()
        self.conv, self.scale = nn.Conv2d(3, 3, 3, padding=1, groups=3), nn.Parameter(torch.randn(3, 1, 1))
        self.layers = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 7), activation, nn.Linear(7, 3, bias=False))

    def forward(self, x):
        return self.scale * self.layers(self.conv(x).permute(0, 2, 3, 1)).permute(0, -1, 1, 2) + x


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("activation", "middle_operators"),
    [(nn.GELU(), ["permute", "conv"]), (nn.ReLU(True), ["permute", "conv"]), (nn.Softplus(), None)],
)
def test_pointwise_linear_fuses_its_epilogue(activation, middle_operators, layout):
    model = ConvNextBlock(activation).double().to(memory_format=layout)
    fused = fuse(model, create_input().to(memory_format=layout))
    middle_operators = middle_operators or ["linear", "softplus", "permute"]
    assert list_operators(fused) == ["conv", "permute", "layer_norm", *middle_operators, "conv"]
    x = create_input(3, 3, 6, 5).to(memory_format=layout)
    torch.testing.assert_close(fused(x), model(x), check_stride=True)


def test_channels_last_weights_keep_their_layout():
    model = create_network().to(memory_format=torch.channels_last).eval()
    assert fuse(model, create_input())(create_input()).stride() == model(create_input()).stride()


def test_data_dependent_branch_error_suggests_convert():
    model = ConfigurableModel(lambda m, x: m.conv(x) if x.sum() > 0 else x).double()
    with pytest.raises(ConvError, match=r"cannot trace this call of ConfigurableModel.*\n.*use convert"):
        fuse(model, create_input())
