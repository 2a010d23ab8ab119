"""The rewrites, around a CPU algorithm that has cuDNN's restrictions on layout, padding and epilogue."""

import numpy as np
import pytest
from helpers import (
    EXTENDED_EPILOGUE,
    check_convolution,
    check_problem,
    make_host_operands,
    make_problem,
    with_per_sample_parameters,
)
from test_algorithms import CASES
from test_properties import cases, check_epilogue, check_passes, check_property

import convlab
from convlab import ConvError, cpu
from convlab.algorithm import Algorithm, Plan
from convlab.cpu.definition import Definition
from convlab.geometry import DIRECTIONS
from convlab.rewrites import LayoutTransform, Split, Unfused, split
from convlab.tuning import Operands


class Restricted(Algorithm):
    name = "restricted"

    def why_not(self, problem):
        if not problem.layout or min(spec.alignment for spec in (problem.x, problem.w, problem.y)) < 16:
            return "it requires packed and aligned arrays"
        if not problem.even_padding or problem.has_tail:
            return "it requires symmetric padding and no epilogue"
        return None

    def plan(self, problem):
        return Definition().plan(problem.with_options(workspace_limit=1 << 30))._replace(workspace=0)


@pytest.fixture(autouse=True)
def register_only_restricted(monkeypatch):
    algorithms = [Restricted(), Unfused(Restricted())]
    algorithms += [
        LayoutTransform(layout, inner)
        for layout in ("channels_last", "channels_first")
        for inner in algorithms
    ]
    monkeypatch.setattr(cpu, "rank_algorithms", lambda problem: algorithms)
    convlab.runtime.dispatch.clear_plan_cache()
    yield
    convlab.runtime.dispatch.clear_plan_cache()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", CASES)
def test_layout_transform(case, direction, cpu_device):
    x, w, dtype, layout, arguments = CASES[case]
    check_convolution(cpu_device, x, w, direction=direction, dtype=dtype, **layout, **arguments)


def test_some_rewrite_supports_every_generated_problem(cpu_device):
    def check_case(case):
        check_passes(cpu_device, case)
        check_epilogue(cpu_device, case)

    check_property(cases(may_reverse=cpu_device.library != "torch"), check_case, seed=1000, count=60)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [
        ((7, 4, 9), (3, 4, 2), 1),
        ((1, 14, 15), (21, 2, 2), 7),
        ((1, 47, 9), (3, 47, 2), 1),
        ((1, 3, 9), (47, 3, 2), 1),
    ],
    ids=["batch", "groups", "input channels", "output channels"],
)
def test_split_above_max_elements(x, w, groups, direction, cpu_device, monkeypatch):
    monkeypatch.setattr(split, "MAX_ELEMENTS", 200)
    epilogue = (
        {} if direction == "backward_weight" else {"bias": True, "residual": True, "activation": "silu"}
    )
    for layout in (False, True):
        results = check_convolution(
            cpu_device, x, w, groups=groups, direction=direction, channels_last=layout, **epilogue
        )
        assert any(name.startswith("split/") for name in results)
    if epilogue:
        problem = make_problem(cpu_device, x, w, groups=groups, direction=direction, **EXTENDED_EPILOGUE)
        assert any(name.startswith("split/") for name in check_problem(with_per_sample_parameters(problem)))


@pytest.mark.parametrize(
    ("step", "keywords"),
    [
        ("mish", {"activation": "mish"}),
        ("channel_shift", {"channel_shift": True}),
        (
            "residual_after_activation",
            {"residual": True, "activation": "relu", "residual_after_activation": True},
        ),
    ],
)
def test_algorithm_never_receives_an_epilogue_step_that_it_does_not_list(step, keywords):
    class Permissive(Restricted):
        def why_not(self, problem):
            return None

    problem = convlab.Problem.of((2, 3, 7), (4, 3, 2), **keywords)
    assert convlab.tuning.attempt(Permissive(), problem) == f"its epilogue_steps lack {step}"
    assert Unfused(Permissive()).why_not(problem) is None
    assert Split(Permissive()).why_not(problem.with_options(workspace_limit=320)).endswith(f"lack {step}")
    Permissive.epilogue_steps |= {step}
    assert isinstance(convlab.tuning.attempt(Permissive(), problem), Plan)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("layout", [False, True])
def test_float16_sum_may_overflow_before_the_epilogue(layout, activation, cpu_device):
    epilogue = dict(bias=True, residual=True, activation=activation)
    problem = make_problem(
        cpu_device, (2, 16, 5, 4), (3, 16, 3, 3), dtype="float16", channels_last=layout, **epilogue
    )
    a, b, bias, residual, scale = make_host_operands(problem)
    values = Operands(
        a + 32, b + np.float16([-16, 16, 16])[:, None, None, None], bias - 60_000, residual, scale
    )
    values.bias[0] *= -1
    results = check_problem(problem, values)
    assert len(results) > 1 and all(np.isfinite(result).all() for result in results.values())


@pytest.mark.parametrize(
    "padding", [dict(padding=[(3, 0), (0, 1)]), dict(output_padding=1, dilation=2)], ids=str
)
@pytest.mark.parametrize("layout", [False, True])
def test_float16_epilogue_of_a_transposed_convolution_with_asymmetric_padding(layout, padding, cpu_device):
    epilogue = dict(bias=True, residual=True, activation="relu")
    check_convolution(
        cpu_device,
        (2, 3, 7, 5),
        (3, 4, 4, 2),
        transposed=True,
        dtype="float16",
        channels_last=layout,
        **padding,
        **epilogue,
    )


def test_float16_partial_sums_of_a_split_may_overflow(cpu_device, monkeypatch):
    monkeypatch.setattr(split, "MAX_ELEMENTS", 200)
    problem = make_problem(cpu_device, (6, 4, 9), (3, 4, 2), dtype="float16", direction="backward_weight")
    x, dy, *_ = make_host_operands(problem)
    dy += np.float16([64, 64, 64, -64, -64, -64])[:, None, None]
    results = check_problem(problem, Operands(x + 64, dy))
    assert any(name.startswith("split/") for name in results)
    assert all(np.isfinite(result).all() for result in results.values())


def test_explicit_name_includes_all_rewrites(cpu_device):
    problem = make_problem(cpu_device, (2, 3, 7, 5), (4, 3, 3, 3), bias=True)
    assert convlab.plan(problem).algorithm == "unfused/restricted"
    assert convlab.tuning.verify(problem, "channels_last/restricted").passed
    with pytest.raises(ConvError, match=r"(?s)no epilogue.*try 'unfused/restricted'"):
        convlab.plan(problem, "restricted")


def test_chunk_may_not_use_tf32_if_full_problem_may_not():
    problem = convlab.Problem.of((1, 3, 64, 64), (6, 1, 3, 3), groups=3)
    problem = problem.with_options(allow_tf32=True, workspace_limit=100_000)
    chunk = split.Split(Restricted()).get_inner_problem(problem)
    assert chunk.groups == 1 and not problem.allows_tf32 and not chunk.allows_tf32
