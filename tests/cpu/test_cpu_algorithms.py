"""Every algorithm on a CPU against the definition in float64, at every output."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace
from math import prod

import numpy as np
import pytest

import convlab
from convlab import ConvError, Problem, cpu, devices, tuning
from convlab.algorithm import map_scale_arrays
from convlab.cpu import banded, definition, fft, im2col, winograd
from convlab.cpu.base import NumpyAlgorithm
from convlab.cpu.workspace_layout import CACHE_LINE, WorkspaceLayout
from convlab.geometry import DIRECTIONS, FLOAT_ITEM_SIZES

NUMPY_ALGORITHMS = ["definition", "im2col", "banded", "winograd", "fft"]
NAMES = [*NUMPY_ALGORITHMS, "torch"] if devices.is_installed("torch") else NUMPY_ALGORITHMS
DIRECT_ALGORITHMS = [name for name in NAMES if name not in ("winograd", "fft")]

CASES = {
    "plain": ((3, 3, 9, 12), (5, 3, 3, 3), {"padding": 1}),
    "1-D": ((2, 2, 37), (3, 2, 3), {"padding": "causal", "dilation": 2, "flip": True}),
    "3-D": ((2, 4, 5, 7, 6), (6, 2, 3, 1, 3), {"padding": ((1, 2), (0, 1), (2, 0)), "groups": 2}),
    "strided": ((2, 3, 17, 14), (4, 3, 5, 4), {"stride": (2, 3), "padding": 2, "channels_last": True}),
    "strided and dilated": ((2, 2, 61), (2, 2, 7), {"stride": 4, "dilation": 6, "padding": ((5, 0),)}),
    "depthwise": ((2, 5, 21, 19), (5, 1, 9, 8), {"groups": 5, "padding": "same", "flip": True}),
    "cropped": ((2, 4, 2, 3), (4, 1, 3, 3), {"transposed": True, "dilation": 2, "output_padding": 1}),
    "long": ((2, 1, 1501), (1, 1, 130), {"padding": 7}),
    "transposed": (
        (2, 4, 5, 3),
        (4, 3, 4, 3),
        {"transposed": True, "stride": 2, "groups": 2, "output_padding": 1},
    ),
}


def make_problem(case, **kwargs):
    x, w, arguments = CASES[case]
    return Problem.of(x, w, **arguments, **kwargs)


def get_algorithm(name, problem):
    return next(algorithm for algorithm in cpu.rank_algorithms(problem) if algorithm.name == name)


def supports_case(name, case):
    return get_algorithm(name, make_problem(case)).why_not(make_problem(case)) is None


SUPPORTED_CASES = [(name, case) for name in NAMES for case in CASES if supports_case(name, case)]


def check_algorithm(name, problem, operands=None):
    """Run into a NaN-filled `out`. It must be within tolerance, and finite exactly where the reference is."""
    device, algorithm = devices.of(problem), get_algorithm(name, problem)
    operands = operands or tuning.random_operands(problem)
    out = device.random(problem.result, seed=9)
    device.download(out)[...] = np.nan
    assert algorithm.plan(problem).run(operands.a, operands.b, out, *operands[2:]) is out

    arrays = [None if array is None else device.download(array).astype(np.float64) for array in operands[:4]]
    exact = cpu.compute_reference(problem, *arrays, operands.scale)
    sizes = (None if array is None else np.abs(array) for array in arrays)
    scale = map_scale_arrays(np.abs, operands.scale)
    magnitude = cpu.compute_reference(replace(problem, activation=None), *sizes, scale)
    terms = cpu.compute_reference(
        problem.without_epilogue(), np.ones(problem.a.shape), np.ones(problem.b.shape)
    )
    tolerance = tuning.tolerance(problem, exact, magnitude, terms, transforms=algorithm.transforms)
    actual, finite = device.download(out).astype(np.float64), np.isfinite(exact)
    np.testing.assert_array_equal(np.isfinite(actual), finite)
    assert (np.abs(actual[finite] - exact[finite]) <= tolerance[finite]).all()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("name", "case"), SUPPORTED_CASES)
def test_every_pass_matches_reference_in_every_dtype(name, case, direction):
    for dtype in FLOAT_ITEM_SIZES:
        check_algorithm(name, make_problem(case, direction=direction, dtype=dtype))


@pytest.mark.parametrize(("name", "case"), SUPPORTED_CASES)
def test_epilogue_matches_reference(name, case, cpu_device):
    epilogue = {"bias": True, "residual": True, "activation": "silu"}
    problem = make_problem(case, dtype="bfloat16", library=cpu_device.library, **epilogue)
    check_algorithm(name, problem, tuning.random_operands(problem)._replace(scale=0.5))


@pytest.mark.parametrize("name", NAMES)
def test_half_precision_rounds_once(name):
    """The sum is 2049, which float16 cannot hold. Rounded before the residual is added, it would leave 0."""
    x, w, residual = (np.array([[values]], np.float16) for values in ([2048, 1, 0], [1, 1, 1], [-2048]))
    assert convlab.conv(x, w, residual=residual, algorithm=name).item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", NAMES)
def test_arbitrary_strides(name, direction):
    problem = make_problem("plain", direction=direction)
    a, b = tuning.random_operands(problem)[:2]
    a, b = np.asfortranarray(a)[..., ::-1], np.broadcast_to(b[:, :1], b.shape)
    first, second, result = DIRECTIONS[direction]
    spec, strides = devices.of(problem).get_spec, problem.result.strides
    reversed_spec = replace(problem.result, strides=tuple(-2 * stride for stride in strides))
    problem = replace(problem, **{first: spec(a), second: spec(b), result: reversed_spec})
    check_algorithm(name, problem, tuning.Operands(a, b))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize("direction", ["forward", "backward_input"])
@pytest.mark.parametrize(("name", "case"), [pair for pair in SUPPORTED_CASES if pair[0] in DIRECT_ALGORITHMS])
def test_nonfinite_or_huge_input_stays_in_receptive_field(name, case, direction, value):
    for dtype in ("float32", "bfloat16"):
        problem = make_problem(case, direction=direction, dtype=dtype)
        operands = tuning.random_operands(problem)
        operands.a[tuple(size // 2 for size in operands.a.shape)] = value
        check_algorithm(name, problem, operands)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", NUMPY_ALGORITHMS)
def test_tiling_over_batch_and_groups(name, direction, monkeypatch):
    epilogue = {"bias": True, "residual": True, "channel_scale": (5, 9), "channel_shift": True}
    epilogue = epilogue if direction == "forward" else {}
    problem = Problem.of((5, 6, 7, 8), (9, 2, 3, 3), groups=3, direction=direction, flip=True, **epilogue)
    for max_tile_bytes, images, groups in [(9000, 5, 2), (2500, 3, 1), (1, 1, 1)]:
        monkeypatch.setattr(type(get_algorithm(name, problem)), "max_tile_bytes", max_tile_bytes)
        subproblem = get_algorithm(name, problem).get_subproblem(problem)
        assert (subproblem.batch, subproblem.groups) == (images, groups)
        check_algorithm(name, problem)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", ["im2col", "banded"])
def test_chunks_respect_a_small_workspace_limit(name, direction):
    problem, limit = make_problem("long", direction=direction), 48 << 10
    assert get_algorithm(name, problem).plan(problem).workspace > limit
    problem = problem.with_options(workspace_limit=limit)
    assert get_algorithm(name, problem).plan(problem).workspace <= limit
    check_algorithm(name, problem)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", NUMPY_ALGORITHMS)
def test_peak_memory_is_bounded_by_workspace_and_tile_copies(name, direction):
    problem = Problem.of((6, 8, 40, 44), (8, 8, 3, 3), padding=1, direction=direction)
    algorithm, (a, b, *epilogue) = get_algorithm(name, problem), tuning.random_operands(problem)
    plan, out = algorithm.plan(problem), devices.of(problem).empty(problem.result)
    tracemalloc.start()
    plan.run(a, b, out, *epilogue)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.workspace / 4 < peak < plan.workspace + 3 * algorithm.get_subproblem(problem).bytes_moved


def test_workspace_arrays_are_aligned_and_disjoint():
    arrays = WorkspaceLayout("float64", first=(3, 5), second=(1,), third=(7, 2)).allocate()
    for number, array in enumerate(arrays.values()):
        assert array.ctypes.data % CACHE_LINE == 0
        array[...] = number
    assert [set(array.flat) for array in arrays.values()] == [{0}, {1}, {2}]


@pytest.mark.parametrize("module", [im2col, banded, winograd, fft])
def test_pass_functions_accept_integer_input(module):
    random = np.random.default_rng(0)
    x, w = random.integers(256, size=(1, 2, 9, 8)), random.standard_normal((3, 2, 3, 3))
    y = definition.forward(x, w)
    np.testing.assert_allclose(module.forward(x, w), y)
    np.testing.assert_allclose(module.backward_input(y, w), definition.backward_input(y, w))
    np.testing.assert_allclose(module.backward_weight(x, y), definition.backward_weight(x, y))


def test_winograd_error_names_supported_kernels():
    with pytest.raises(ConvError, match=r"3 taps .* 5×3"):
        winograd.forward(np.ones((1, 1, 9, 9)), np.ones((1, 1, 5, 3)))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("x", "w"), [((8, 1, 50000), (1, 1, 700)), ((1, 1, 500, 600), (1, 1, 41, 41))])
def test_long_filters_select_banded(x, w, direction):
    problem = Problem.of(x, w, direction=direction)
    assert tuning.select_default(problem).algorithm.name == "banded"
    assert prod(banded.select_tile(1, x[0], problem.y.shape[2:], w[2:])) >= 32


@pytest.mark.parametrize(
    ("x", "w", "keywords", "expected"),
    [
        ((2, 24, 3000), (24, 1, 201), dict(groups=24, direction="backward_weight"), "banded"),
        ((2, 24, 3000), (24, 1, 201), dict(groups=24), "torch"),
        ((2, 12, 5000), (1, 12, 150), {}, "banded"),
        ((1, 1, 700, 500), (1, 1, 5, 5), dict(dtype="float64"), "banded"),
        ((2, 1, 5000), (48, 1, 151), dict(direction="backward_input", channels_last=True), "im2col"),
        ((2, 1, 5000), (48, 1, 151), dict(direction="backward_input"), "torch"),
    ],
)
def test_default_is_pytorch_unless_it_is_much_slower(x, w, keywords, expected):
    pytest.importorskip("torch")
    assert tuning.select_default(Problem.of(x, w, **keywords)).algorithm.name == expected


@pytest.mark.parametrize("padding", [0, 9, ((0, 4), (7, 1))], ids=["none", "beyond the filter", "uneven"])
def test_banded_backward_input_accepts_any_padding(padding):
    keywords = dict(padding=padding, groups=2, dilation=(1, 2), direction="backward_input")
    check_algorithm("banded", Problem.of((2, 4, 11, 13), (6, 2, 5, 3), **keywords))


def test_only_pytorch_supports_other_devices():
    problem = replace(make_problem("plain"), device="mps", library="torch")
    for algorithm in cpu.rank_algorithms(problem):
        assert bool(algorithm.why_not(problem)) == isinstance(algorithm, NumpyAlgorithm)


def test_default_without_pytorch_is_im2col():
    script = """
import sys
sys.modules["torch"] = None
import convlab, numpy as np
x, w = np.ones((2, 8, 9, 9)), np.ones((4, 8, 3, 3))
print(convlab.tuning.select_default(convlab.Problem.of(x, w)).algorithm.name, convlab.conv(x, w).max())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["im2col", "72.0"]


def test_banded_recomputes_nothing_when_every_window_contains_nan(monkeypatch):
    calls, original = [], im2col.forward
    monkeypatch.setattr(im2col, "forward", lambda *arguments: calls.append(1) or original(*arguments))
    assert np.isnan(banded.backward_input(np.full((2, 1, 900), np.nan), np.ones((1, 1, 130)))).all()
    assert len(calls) == 1
