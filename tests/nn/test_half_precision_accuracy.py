"""In half precision a fused batch norm must add no rounding error to the weights or the shift."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_models import compile_passes, create_input, create_network

from convlab.autograd.operator import OPERATOR
from convlab.nn import fuse


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def create_calibrated_network():
    """Its activations have a mean, which turns a weight's rounding error into an offset of the channel."""
    torch.manual_seed(0)
    layers = [
        layer
        for _ in range(3)
        for layer in (nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
    ]
    model = nn.Sequential(*layers)
    for norm in model[1::3]:
        nn.init.uniform_(norm.bias, 1, 2)
    x = create_input(2, 16, 23, 29, dtype=torch.float32) + 1
    torch.optim.swa_utils.update_bn([x], model)
    return model.eval(), x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("front_end", ["compile", "fuse", "fuse-then-convert"])
@torch.no_grad()
def test_pooled_error_is_within_tolerance_of_eager_error(front_end, dtype):
    model, x = create_calibrated_network()
    fused = fuse(model, x).to(dtype) if front_end == "fuse-then-convert" else None
    model, x = model.to(dtype), x.to(dtype)
    fused = fused or (fuse(model, x) if front_end == "fuse" else compile_passes(model)[0])
    expected = copy.deepcopy(model).double()(x.double())
    error, eager_error = ((f(x) - expected).mean((2, 3)).norm() for f in (fused, model))
    assert error <= 1.5 * eager_error


def create_fused_network(dtype):
    return fuse(create_network(dtype), create_input().to(dtype))


def test_state_dict_without_scales_loads_into_half_precision_model():
    """Version 0.1.0 saved such a state dict in each dtype."""
    saved, fused = create_fused_network(torch.float32), create_fused_network(torch.bfloat16)
    fused.load_state_dict({name: x.bfloat16() for name, x in saved.state_dict().items()})
    x = create_input().bfloat16()
    expected = saved(x.float())
    assert (fused(x) - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()


def test_state_dict_with_scales_loads_exactly_before_and_after_conversion():
    saved, x = create_fused_network(torch.bfloat16), create_input().bfloat16()
    saved.traced.fused_stem_weight_scale.mul_(2)
    early, late = create_fused_network(torch.float32), create_fused_network(torch.float32).bfloat16()
    for fused in (early, late):
        fused.load_state_dict(saved.state_dict())
    assert_close(early(x.float()), copy.deepcopy(saved).float()(x.float()), rtol=0, atol=0)
    assert_close((early.bfloat16()(x), late(x)), (saved(x), saved(x)), rtol=0, atol=0)


def test_compiled_fused_model_keeps_its_epilogues_in_the_operator():
    from torch._dynamo.testing import AotEagerAndRecordGraphs

    fused, x = create_fused_network(torch.bfloat16), create_input().bfloat16()
    backend = AotEagerAndRecordGraphs()
    assert_close(torch.compile(fused, backend=backend, fullgraph=True)(x), fused(x), rtol=0, atol=0)
    (module,) = backend.fw_graphs
    assert [node.target for node in module.graph.nodes if node.op == "call_function"] == [OPERATOR] * 4


def test_compiled_fused_model_supports_vmap():
    fused, x = create_fused_network(torch.bfloat16), create_input().bfloat16()
    expected = fused(x)
    layers = torch.compile(torch.vmap(fused.traced), backend="aot_eager", fullgraph=True)
    (y,) = layers(x[None])
    assert (y[0] - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()
