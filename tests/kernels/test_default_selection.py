"""The default algorithm without autotuning, on deviceless GPUs. Nothing is compiled or launched."""

import pickle
from dataclasses import replace
from itertools import product

import pytest

from convlab import ConvError, Problem, devices, verification
from convlab.benchmark import workloads
from convlab.devices.numpy import NumpyDevice
from convlab.geometry import DIRECTIONS, Spec
from convlab.kernels import compiler
from convlab.kernels.depthwise.sliding import SlidingDepthwise
from convlab.kernels.implicit_gemm.algorithm import ImplicitGemm
from convlab.tuning import attempt, saved, select_default, selection
from convlab.tuning.registry import iterate_candidates, iterate_families
from convlab.tuning.selection import needs_top_k_autotuning

pytest.importorskip("triton")

CHANNELS_LAST = dict(channels_last=True)
LAYERS = {
    "dense": ((48, 192, 20, 20), (320, 192, 3, 3), dict(padding=1, **CHANNELS_LAST)),
    "dense, small": ((2, 192, 20, 20), (320, 192, 1, 1), CHANNELS_LAST),
    "few channels": ((48, 3, 200, 200), (24, 3, 3, 3), dict(stride=2, padding=1, **CHANNELS_LAST)),
    "depthwise": ((48, 72, 40, 40), (72, 1, 3, 3), dict(groups=72, padding=1, **CHANNELS_LAST)),
    "depthwise 1-D": ((24, 320, 900), (320, 1, 25), dict(groups=320, padding=12, **CHANNELS_LAST)),
    "long filter": ((12, 1, 90_000), (1, 1, 700), {}),
}


@pytest.fixture
def make_problem(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")

    def make_deviceless_problem(capability, x, w, arguments):
        device, problem = NumpyDevice(), Problem.of(x, w, dtype="float16", **arguments)
        device.gpu = devices.GpuProperties("deviceless", capability, 132, 227 << 10, 50 << 20)
        monkeypatch.setattr(devices, "of", lambda problem: device)
        return replace(problem, device="cuda:0")

    return make_deviceless_problem


@pytest.mark.parametrize(
    ("name", "expected_family"),
    [
        ("dense", "graph"),
        ("dense, small", "gemm"),
        ("few channels", "gemm"),
        ("depthwise", "direct"),
        ("depthwise 1-D", "sliding"),
        ("long filter", "banded"),
    ],
)
def test_default_family_on_h100(make_problem, name, expected_family):
    assert next(iterate_families(make_problem(90, *LAYERS[name]))).name == expected_family


@pytest.mark.parametrize("capability", [75, 80, 89, 100])
@pytest.mark.parametrize(("name", "is_cudnn"), [("dense", True), ("depthwise", False)])
def test_unfitted_gpu_autotunes_top_k_unless_deterministic(make_problem, name, is_cudnn, capability):
    problem = make_problem(capability, *LAYERS[name])
    assert needs_top_k_autotuning(problem)
    assert not needs_top_k_autotuning(problem.with_options(deterministic=True))
    assert (next(iterate_families(problem)).name == "graph") == is_cudnn


def test_split_k_is_chosen_only_for_few_outputs_and_a_long_reduction(make_problem):
    few_outputs = make_problem(90, (1, 512, 14, 14), (48, 512, 5, 5), dict(padding=2, **CHANNELS_LAST))
    assert "splitk" in ImplicitGemm().variants(few_outputs)[0].name
    assert not any(
        "splitk" in each.name for each in ImplicitGemm().variants(make_problem(90, *LAYERS["dense"]))
    )


def test_copy_kernel_transposes_for_cudnn_unless_the_layer_is_a_plain_gemm(make_problem):
    x = (24, 1024, 12, 10)
    assert next(iterate_families(make_problem(90, x, (1024, 1024, 3, 3), {}))).name == "channels_last/graph"
    assert next(iterate_families(make_problem(90, x, (1024, 1024, 1, 1), {}))).name == "graph"


def test_best_config_runs_on_chunks_if_it_exceeds_the_workspace_limit(make_problem):
    problem = make_problem(90, (64, 128, 513, 513), (128, 128, 3, 3), dict(stride=2))
    names = [family.name for family in iterate_families(problem)]
    assert names.index("split/gemm") < names.index("gemm")
    names = [family.name for family in iterate_families(problem.with_options(workspace_limit=5 << 30))]
    assert names.index("gemm") < names.index("split/gemm")


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        ("dense", "gemm:64x32x32"),
        ("long filter", "banded:block16-copy_rows-64x16x32"),
        ("depthwise", "direct:1x2"),
        ("depthwise", "channels_first/direct:1x1"),
    ],
)
def test_config_outside_the_top_k_is_selected_by_name_or_from_the_cache(
    make_problem, monkeypatch, layer, name
):
    monkeypatch.setattr(selection, "check_verification", lambda *_, **__: None)  # there is no GPU to probe on
    problem = make_problem(90, *LAYERS[layer])
    assert name not in [algorithm.name for algorithm in iterate_candidates(problem)]
    assert selection.select_algorithm(problem, name, build=False).algorithm.name == name
    saved.save_entry(problem, name, 10.0)
    assert selection.select_algorithm(problem, build=False).algorithm.name == name
    assert selection.explain(problem).best.algorithm == name
    assert not selection.find_algorithms(problem, name + "9")


def test_fitted_gpu_does_not_autotune(make_problem):
    assert not needs_top_k_autotuning(make_problem(90, *LAYERS["dense"]))


@pytest.mark.gpu
def test_cudnn_fallback_engine_is_not_the_default():
    arguments = dict(padding=12, dilation=12, direction="backward_weight", dtype="float16", device="cuda")
    algorithm = select_default(Problem.of((80, 512, 65, 65), (256, 512, 3, 3), **arguments)).algorithm
    assert algorithm.compiles or "tensor core" in algorithm.notes


def test_sizes_beyond_32_bit_indices_are_rejected(make_problem):
    large_stride_w = Spec((64, 1, 3, 3), (3 << 24, 1 << 24, 1 << 12, 1), "float16")
    for x, w, arguments in [
        ((2, 64, 9, 9), large_stride_w, dict(groups=64)),
        ((1, 1, 9), (1, 1, 5), dict(dilation=1 << 29, padding="causal")),
        ((1, 3, 800_000_000), (1, 3, 8), dict(stride=8, **CHANNELS_LAST)),
    ]:
        problem = make_problem(90, x, w, arguments)
        assert "32-bit" in ImplicitGemm().variants(problem)[0].why_not(problem)


def test_sliding_kernel_with_register_spills_is_rejected(make_problem, monkeypatch):
    problem = make_problem(90, *LAYERS["depthwise 1-D"])
    monkeypatch.setattr(
        compiler, "get_cubin", lambda request: compiler.Cubin(b"", "sliding", 0, spill_bytes=3000)
    )
    assert "register spills" in attempt(SlidingDepthwise().variants(problem)[0], problem)
    monkeypatch.setattr(selection, "check_verification", lambda *_, **__: None)  # there is no GPU to probe on
    assert not select_default(problem).algorithm.name.startswith("sliding")


def test_compile_request_is_picklable_and_checks_shared_memory(make_problem, monkeypatch):
    problem = make_problem(90, *LAYERS["dense"])
    (request,) = ImplicitGemm().variants(problem)[0].plan(problem).builds
    assert pickle.loads(pickle.dumps(request)) in {request}
    monkeypatch.setattr(compiler, "get_cubin", lambda request: compiler.Cubin(b"", "gemm", 228 << 10, 0))
    with pytest.raises(ConvError, match="shared memory"):
        request()


def test_probes_of_the_workloads_run_on_small_problems(make_problem, monkeypatch):
    monkeypatch.setattr(verification, "run_probe", lambda algorithm, problem: problem)
    for layer, channels_last, direction in product(workloads.read_workloads(None), (False, True), DIRECTIONS):
        arguments = dict(
            layer.get_keywords(),
            transposed=layer.transposed,
            channels_last=channels_last,
            direction=direction,
        )
        problem = make_problem(90, layer.input, layer.weight, arguments)
        kernel = next(family for family in iterate_families(problem) if family.compiles).variants(problem)[0]
        smaller = verification.probe_algorithm(*kernel.get_leaves(problem)[0])
        assert smaller.x.size + smaller.y.size < 10**7, (layer.name, channels_last, direction)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_kernel_with_64_bit_offsets_is_probed_on_a_small_problem(
    make_problem, monkeypatch, direction, channels_last
):
    monkeypatch.setattr(verification, "run_probe", lambda algorithm, problem: problem)
    arguments = dict(stride=2, channels_last=channels_last, direction=direction)
    problem = make_problem(90, (64, 128, 513, 513), (128, 128, 3, 3), arguments)
    smaller = verification.probe_algorithm(ImplicitGemm().variants(problem)[0], problem)
    assert smaller.x.needs_int64_index and smaller.x.size < 10**7


def test_signals_of_many_lengths_share_a_few_cubins(make_problem):
    requests = set()
    for length in range(16_000, 160_000, 2_999):
        problem = make_problem(90, (1, 1, length), (256, 1, 10), dict(stride=5))
        plan = next(iterate_families(problem)).variants(problem)[0].plan(problem)
        requests |= set(plan.builds)
    assert len(requests) <= 6
