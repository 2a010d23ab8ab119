"""The backend's rewrite of a group norm as per-channel statistics."""

import copy

import pytest
import torch
from torch import nn
from torch_models import create_input

from convlab.nn.passes import group_norm
from convlab.nn.passes.live_weights import fuse_dynamo_graph


@pytest.fixture(autouse=True)
def rewrite_small_inputs(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(group_norm, "MIN_ELEMENT_COUNT", 1)
    monkeypatch.setattr(group_norm, "MIN_POSITION_COUNT", 1)


def create_network(group_count, affine=True, layer_type=nn.Conv2d):
    torch.manual_seed(0)
    model = nn.Sequential(layer_type(3, 12, 1), nn.GroupNorm(group_count, 12, affine=affine)).double()
    for parameter in model[1].parameters():
        nn.init.normal_(parameter)
    return model


def compile_and_record(model, **options):
    """`model` after the passes, and a list that receives the code of each graph."""

    def run_passes(module, example_inputs):
        fuse_dynamo_graph(module, ["cpu"])
        codes.append(module.code)
        return module

    codes = []
    return torch.compile(model, backend=run_passes, **options), codes


@pytest.mark.parametrize(("group_count", "affine"), [(1, False), (3, True), (12, True)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
@torch.no_grad()
def test_rewrite_matches_eager_at_two_sizes(group_count, affine, layout):
    model = create_network(group_count, affine)
    compiled, codes = compile_and_record(model, dynamic=True)
    for shape in [(2, 3, 9, 11), (5, 3, 6, 7)]:
        x = create_input(*shape).to(memory_format=layout)
        torch.testing.assert_close(compiled(x), model(x), check_stride=True)
    assert len(codes) == 1 and "var_mean" in codes[0]


@torch.no_grad()
def test_rewrite_is_accurate_if_mean_is_1000_times_the_deviation():
    model, x = create_network(3, layer_type=nn.Conv1d).float(), create_input(2, 3, 999, dtype=torch.float32)
    model[0].bias.add_(1000)
    expected = copy.deepcopy(model).double()(x.double())
    assert (compile_and_record(model)[0](x) - expected).norm() <= 1.5 * (model(x) - expected).norm()


def test_group_norm_that_requires_grad_is_not_rewritten():
    compiled, codes = compile_and_record(create_network(3))
    compiled(create_input())
    assert "var_mean" not in codes[0]


@pytest.mark.slow
@torch.no_grad()
def test_inductor_compiles_the_rewrite():
    model = create_network(3, affine=False)
    options = {"convlab.cpu": True, "force_layout_optimization": True}
    compiled, x = torch.compile(model, backend="convlab", options=options), create_input()
    torch.testing.assert_close(compiled(x), model(x), check_stride=True)
