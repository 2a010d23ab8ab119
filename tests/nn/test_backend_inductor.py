"""`torch.compile(backend="convlab")` end to end, with the code that Inductor generates."""

import copy
import re
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch_models import assert_same_training_step, create_input, create_model, randomize_norms, run_conv_norm

import convlab
from convlab.nn import convert, record_fusion

compile_on_cpu = {"backend": "convlab", "options": {"convlab.cpu": True}}


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def list_calls(code):
    """The kinds of the calls in generated code, in order."""
    code = re.sub("(?s)'''.*?'''", "", code)  # the kernels' sources
    return re.findall(r"^ +(?:\w+ = )?(convlab|cpp|triton|extern_kernels|torch\.ops)[_.]\S*\(", code, re.M)


def test_entry_point_names_the_registered_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    backend = resolve_name(project["entry-points"]["torch_dynamo_backends"]["convlab"])
    assert torch._dynamo.lookup_backend("convlab") is backend


@pytest.mark.parametrize(
    ("options", "message"), [({"convlab.cpu": 1}, "True or False"), ({"cpu": True}, "Unexpected")]
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(torch.sin, backend="convlab", options=options)(create_input())


def test_cpu_convolution_is_left_to_inductor(convlab_calls):
    x, w = create_input(2, 3, 9), create_input(4, 3, 2)
    with record_fusion() as report:
        y = torch.compile(lambda x, w: F.conv1d(x, w), backend="convlab", mode="reduce-overhead")(x, w)
    torch.testing.assert_close(y, F.conv1d(x, w))
    assert not convlab_calls and report.rows[0].stopped_by == "Inductor compiles convolutions on cpu"


def test_cuda_graph_mode_recompiles_under_other_options():
    options = {"convlab.cpu": True, "triton.cudagraphs": True}
    compiled = torch.compile(lambda x: F.conv1d(x, x), backend="convlab", options=options)
    with record_fusion() as report:
        for limit in (None, 12345, None, 12345):
            with convlab.options(workspace_limit=limit):
                compiled(create_input(2, 3, 9))
    assert len(report.rows) == 2


def test_user_pass_still_runs():
    graphs = []
    options = {"convlab.cpu": True, "post_grad_custom_post_pass": lambda graph: graphs.append(str(graph))}
    torch.compile(lambda x: F.conv1d(x, x), backend="convlab", options=options)(create_input(2, 3, 9))
    assert len(graphs) == 1


def test_concatenation_is_written_in_place():
    def forward(m, x):
        y = m.conv(x).relu()
        return torch.cat([y, F.silu(m.conv(y)) + x], 1)

    model = create_model(forward, conv=nn.Conv2d(4, 4, 1).double()).to(memory_format=torch.channels_last)
    x = create_input(2, 4, 9, 11).to(memory_format=torch.channels_last)
    with torch.no_grad():
        y, (code,) = run_and_get_code(torch.compile(model, **compile_on_cpu), x)
        torch.testing.assert_close(y, model(x), check_stride=True)
    assert list_calls(code) == ["convlab", "convlab"]


def test_scale_and_shift_of_a_batch_norm_share_one_buffer():
    layers = {"conv": nn.Conv2d(3, 4, 1).double(), "norm": randomize_norms(nn.BatchNorm2d(4)).double().eval()}
    model, x = create_model(lambda m, x: F.silu(run_conv_norm(m, x)), **layers), create_input()
    with torch.no_grad():
        y, (code,) = run_and_get_code(torch.compile(model, **compile_on_cpu), x)
        torch.testing.assert_close(y, model(x))
    assert re.findall(r"= empty_strided_cpu\((\(.*?\))", code) == ["(2, 4)", "(2, 4, 9, 11)"]


def test_contiguous_call_before_concatenation_adds_no_copy():
    def forward(m, x):
        y = m.conv(x)
        return F.conv2d(torch.cat([y, m.conv(y).contiguous()], 1), w)

    model = create_model(forward, conv=nn.Conv2d(4, 4, 1).double())
    x, w = (
        create_input(*shape).to(memory_format=torch.channels_last) for shape in [(2, 4, 9, 11), (3, 8, 2, 2)]
    )
    with torch.no_grad():
        options = {"convlab.cpu": True, "force_layout_optimization": True}
        y, (code,) = run_and_get_code(torch.compile(model, backend="convlab", options=options), x)
        torch.testing.assert_close(y, model(x), check_stride=True)
    assert list_calls(code) == ["convlab"] * 3


def test_converted_model_bypasses_the_dispatcher_and_follows_options(planned_problems):
    model = convert(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 1))).double()
    compiled, x = torch.compile(model), create_input()
    with torch.no_grad():
        _, (code,) = run_and_get_code(compiled, x)
        with convlab.options(workspace_limit=12345):
            y = compiled(x)
        limits = [problem.options.workspace_limit for problem in planned_problems]
        torch.testing.assert_close(y, model(x))
    assert list_calls(code) == ["convlab", "convlab"]
    assert limits == [1 << 30, 1 << 30, 12345, 12345]


def test_training_supports_dynamic_sizes(convlab_calls):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, bias=False), nn.ConvTranspose2d(4, 2, 2, bias=False)).double()
    compiled = torch.compile(model, dynamic=True, **compile_on_cpu)
    assert_same_training_step(compiled, model, create_input())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_training_step(compiled, model, create_input(5, 3, 16, 13))
    assert len(convlab_calls) == 12


@pytest.mark.slow
def test_changed_weights_are_used_and_layout_is_restored():
    model, x = create_model(lambda m, x: F.silu(run_conv_norm(m, run_conv_norm(m, x).relu()))), create_input()
    options = {"convlab.cpu": True, "force_layout_optimization": True}
    compiled = torch.compile(model, backend="convlab", options=options)
    with torch.no_grad():
        compiled(x)
        for tensor in (model.conv.weight, model.norm.running_var, model.norm.bias):
            tensor.data.mul_(1.5)  # the version counter does not change
            torch.testing.assert_close(compiled(x), model(x), check_stride=True)


@pytest.mark.slow
def test_distributed_data_parallel_splits_and_trains(convlab_calls):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        layers = nn.Sequential(*(nn.Conv1d(256, 256, 3, bias=False) for _ in range(3))).double()
        model = create_model(lambda m, x: m.conv(x), conv=layers, norm=None, gain=None, row=None)
        parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)
        x = create_input(2, 256, 9)
        for each in (torch.compile(parallel, **compile_on_cpu), model):
            each(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (parallel, model)))
    assert len(convlab_calls) == 8


class GpuNetwork(nn.Module):
    """Few distinct layers, so that few kernels are compiled."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(32) for _ in range(2))

    def forward(self, x):
        y = self.norms[0](self.convs[0](x)).relu()
        return F.leaky_relu(self.norms[1](self.convs[1](y)), 0.1) + x


def create_gpu_network():
    torch.manual_seed(0)
    return randomize_norms(GpuNetwork()).cuda(), create_input(6, 32, 19, 23, dtype=torch.float32).cuda()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=["last", "first"])
def test_inference_in_cuda_graphs_is_accurate_and_never_stale(layout):
    model, x = create_gpu_network()
    model, x = (each.to(dtype=torch.bfloat16, memory_format=layout) for each in (model.eval(), x))
    compiled = torch.compile(model, backend="convlab", mode="reduce-overhead")
    with torch.no_grad():
        _, (code,) = run_and_get_code(compiled, x)
        for _ in range(3):  # the last call is a replay
            model.norms[1].weight.data.mul_(1.25)
            model.convs[0].weight.data.neg_()
            expected = copy.deepcopy(model).double()(x.double())
            assert (compiled(x) - expected).norm() <= 1.5 * (model(x) - expected).norm()
    calls = list_calls(code)
    assert calls.count("convlab") == 2
    if layout == torch.channels_last:  # all coefficients come from one kernel, and nothing is copied
        assert calls == ["triton", "convlab", "convlab"]


@pytest.mark.gpu
def test_training_under_autocast_follows_pytorch():
    reference, x = create_gpu_network()
    models, target = [reference, copy.deepcopy(reference)], x.roll(1, 1).relu()
    losses = [[], []]
    for model, history in zip([reference, torch.compile(models[1], backend="convlab")], losses):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for _ in range(30):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.mse_loss(model(x), target)
            loss.backward()
            optimizer.step()
            history.append(loss.item())
    assert losses[0][-1] < 0.9 * losses[0][0]
    torch.testing.assert_close(losses[1], losses[0], rtol=0.01, atol=0)
    torch.testing.assert_close(list(models[1].buffers()), list(reference.buffers()), rtol=0.02, atol=0.01)


@pytest.mark.gpu
def test_decoder_patterns_are_accurate_with_dynamic_sizes():
    def forward(m, x):
        y = m.convs[0](F.interpolate(x, scale_factor=2)) + x[:, :, :1, :1]
        return torch.cat([y, F.silu(m.convs[1](y))], 1)

    model, x = create_gpu_network()
    model, x = (each.to(dtype=torch.bfloat16, memory_format=torch.channels_last) for each in (model, x))
    compiled = torch.compile(forward, backend="convlab", dynamic=True)
    with torch.no_grad(), record_fusion() as report:
        for images in (x, x[:5, :, :14, :17].clone(memory_format=torch.channels_last)):
            expected = forward(copy.deepcopy(model).double(), images.double())
            assert (compiled(model, images) - expected).norm() <= 1.5 * (
                forward(model, images) - expected
            ).norm()
    assert [row.fused for row in report.rows[:2]] == [("upsampling", "shift"), ("silu",)]
