"""Verification on first use, on a CPU: algorithms with injected defects simulate miscompiled kernels."""

import json
import logging
from uuid import uuid4

import numpy as np
import pytest
from helpers import ExpectedResult, make_random_array

import convlab
from convlab import ConvError, Problem, cpu, devices, settings, tuning
from convlab.algorithm import Algorithm, Plan
from convlab.cpu.im2col import Im2col
from convlab.geometry import DIRECTIONS, Spec
from convlab.runtime import dispatch
from convlab.tuning import autotune
from convlab.verification import VerificationResult, verify_algorithm
from convlab.verification.shrink import shrink_problem


class Generated(Algorithm):
    """im2col, presented as a compiler's output. `defect(run, a, b, out, *epilogue)` replaces its run."""

    name = "generated"

    def __init__(self, defect=None):
        self.defect, self.version, self.shapes = defect, uuid4(), []

    def get_toolchain(self):
        return f"test compiler {self.version}"

    def why_not(self, problem):
        return None

    def plan(self, problem):
        correct = Im2col().plan(problem).run

        def run(a, b, out, *epilogue):
            self.shapes.append(a.shape)
            with np.errstate(all="ignore"):
                return (self.defect or (lambda run, *arguments: run(*arguments)))(
                    correct, a, b, out, *epilogue
                )

        return Plan(run)


def edit_output(edit):
    def defect(run, a, b, out, *epilogue):
        edit(run(a, b, out, *epilogue))
        return out

    return defect


def read_in_pairs(run, a, b, out, *epilogue):
    """What a false contiguity hint does: each odd element is taken from its neighbor's address."""
    return run(np.repeat(a[..., ::2], 2, axis=-1)[..., : a.shape[-1]], b, out, *epilogue)


def skip_last_output(run, a, b, out, *epilogue):
    previous = out.flat[-1]
    run(a, b, out, *epilogue).flat[-1] = previous
    return out


def propagate_to_one_output(y):
    y[-1, 0, -1, 0] += 0 * y.sum()


def drop_one_nan(y):
    y.flat[np.flatnonzero(np.isnan(y))[-1:]] = 0


def fail_to_load(*_):
    raise ConvError("the driver cannot load it")


def crash(*_):
    raise RuntimeError("CUDA error: an illegal memory access")


DEFECTS = {
    "wrong addresses": (read_in_pairs, "relative error"),
    "10% too large": (edit_output(lambda y: np.multiply(y, 1.1, out=y)), "relative error"),
    "unwritten output": (skip_last_output, "1 of"),
    "NaN becomes 0": (edit_output(lambda y: np.putmask(y, np.isnan(y), 0)), "finite number"),
    "-inf becomes 0": (edit_output(lambda y: np.putmask(y, y == -np.inf, 0)), "finite number"),
    "NaN in the next column": (edit_output(lambda y: np.add(y, 0 * np.roll(y, 1, -1), out=y)), "propagates"),
    "NaN in the next group": (edit_output(lambda y: np.add(y, 0 * np.roll(y, 3, 1), out=y)), "propagates"),
    "NaN in one distant output": (edit_output(propagate_to_one_output), "propagates"),
    "one NaN becomes 0": (edit_output(drop_one_nan), "finite number"),
    "load error": (fail_to_load, "cannot load"),
    "crash": (crash, "illegal memory access"),
}

X, W = make_random_array((5, 4, 41, 38)), make_random_array((6, 2, 3, 2), seed=1)
GEOMETRY = dict(groups=2, padding=1)


@pytest.fixture
def set_default(monkeypatch):
    """A function that makes an algorithm the heuristic default, ranked before im2col."""

    def rank_first(algorithm):
        monkeypatch.setattr(cpu, "rank_algorithms", lambda problem: [algorithm, Im2col()])
        dispatch.clear_plan_cache()
        return algorithm

    yield rank_first
    dispatch.clear_plan_cache()


def assert_default_call_is_correct():
    problem = Problem.of(X, W, **GEOMETRY)
    assert not ExpectedResult(problem, tuning.Operands(X, W)).find_mismatch(convlab.conv(X, W, **GEOMETRY))


@pytest.mark.parametrize("name", DEFECTS)
def test_defective_algorithm_falls_back_with_one_warning(name, set_default, caplog):
    defect, expected_reason = DEFECTS[name]
    set_default(Generated(defect))
    for _ in range(2):
        assert_default_call_is_correct()
        dispatch.clear_plan_cache()
    (warning,) = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    assert expected_reason in warning

    chosen, rejected = convlab.explain(Problem.of(X, W, **GEOMETRY)).rows
    assert (chosen.algorithm, rejected.status) == (
        "im2col",
        "cannot run",
    ) and expected_reason in rejected.note
    with pytest.raises(ConvError, match="failed verification"):
        convlab.conv(X, W, **GEOMETRY, algorithm="generated")


@pytest.mark.parametrize("name", ["wrong addresses", "NaN becomes 0"])
def test_warning_has_a_script_that_reproduces_the_defect(name, set_default, caplog, capsys):
    set_default(Generated(DEFECTS[name][0]))
    convlab.conv(X, W, **GEOMETRY)
    exec(caplog.text.partition("This script reproduces it:")[2])
    assert capsys.readouterr().out.startswith("INCORRECT")


def test_defective_algorithm_is_not_selected_by_autotuning(set_default, monkeypatch):
    set_default(Generated(DEFECTS["NaN becomes 0"][0]))
    times = iter([1.0, 2.0])
    monkeypatch.setattr(devices.find("cpu"), "time", lambda *_, **__: next(times))
    report = convlab.race(Problem.of(X, W, **GEOMETRY))
    assert [row[:2] for row in report.rows] == [("generated", "cannot run"), ("im2col", "winner")]


class Family(Generated):
    """Stands for one cuDNN API. All its engines have the same toolchain, as cuDNN's do."""

    def __init__(self, defects, **attributes):
        super().__init__()
        self.engines = [Generated(defect) for defect in defects]
        vars(self).update(attributes)
        for index, engine in enumerate(self.engines):
            vars(engine).update(attributes, name=f"{self.name}:{index}", version=self.version)

    def variants(self, problem):
        return self.engines


def run_top_k(monkeypatch, engine_defects, engine_time_us):
    """Top-k autotuning of a kernel that takes 1 µs and a family of engines. Returns statuses and engines."""
    kernels, family = Family([None], name="kernel", compiles=True), Family(engine_defects, name="engine")
    monkeypatch.setattr(cpu, "rank_algorithms", lambda problem: [family, kernels])
    times = iter([1.0, *[engine_time_us] * len(engine_defects)])
    monkeypatch.setattr(devices.find("cpu"), "time", lambda *_, **__: next(times))
    statuses = {
        row.algorithm: row.status for row in autotune.autotune_top_k(Problem.of(X, W, **GEOMETRY)).rows
    }
    assert statuses["kernel:0"] == "winner"
    return [statuses.get(engine.name) for engine in family.engines], family.engines


def test_top_k_skips_rest_of_much_slower_family_after_one_usable_engine(monkeypatch):
    statuses, engines = run_top_k(monkeypatch, [DEFECTS["NaN becomes 0"][0], None, None], 260.0)
    assert statuses == ["cannot run", "possible", "not timed"]
    assert not engines[2].shapes  # neither probed nor run


def test_top_k_stops_after_three_usable_engines(monkeypatch):
    monkeypatch.setattr(autotune, "TOP_K_BUDGET_SECONDS", float("inf"))
    statuses, engines = run_top_k(monkeypatch, [None, read_in_pairs, None, None, None], 2.0)
    assert statuses == ["possible", "wrong", "possible", "possible", None]
    assert not engines[4].shapes


def test_probe_runs_once_on_a_smaller_problem_and_keeps_the_random_state(set_default):
    algorithm, state = set_default(Generated()), np.random.get_state()[1].copy()  # noqa: NPY002
    assert_default_call_is_correct()
    assert set(algorithm.shapes[:-1]) == {(3, 4, 25, 22)} and algorithm.shapes[-1] == X.shape
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002

    algorithm.shapes.clear()
    dispatch.clear_plan_cache()
    convlab.conv(X[:4, :, 3:].copy(), W, **GEOMETRY)
    assert algorithm.shapes == [(4, 4, 38, 38)]


def test_probe_of_a_tile_does_not_allocate_the_whole_image():
    tile = Spec((1, 3, 256, 256), (3 * 8000**2, 8000**2, -8000, 1), "float32")
    smaller = shrink_problem(Problem.of(tile, (4, 3, 3, 3)), lambda problem: True)
    assert len(smaller.x.extent) < 5000 and not smaller.x.may_overlap_itself and smaller.x.strides[2] < 0


@pytest.mark.parametrize(("direction", "size"), [("forward", 65), ("backward_weight", 33)])
def test_probe_of_a_dilated_layer_is_smaller_for_backward_weight(direction, size):
    problem = Problem.of((8, 2, 65, 65), (3, 2, 3, 3), dilation=12, padding=12, direction=direction)
    algorithm = Generated(DEFECTS["NaN becomes 0"][0])
    assert "finite number" in verify_algorithm(algorithm, problem).failure
    assert set(algorithm.shapes) == {(2, 2, size, size)}


@pytest.mark.parametrize("size", [7, 19, 27])
def test_nonfinite_inputs_are_placed_where_a_strided_gradient_reads_them(size):
    problem = Problem.of((1, 4, size, size), (4, 4, 1, 1), stride=2, direction="backward_input")
    assert "finite number" in verify_algorithm(Generated(DEFECTS["NaN becomes 0"][0]), problem).failure


def test_probe_ignores_the_callers_floating_point_error_settings():
    problem = Problem.of((2, 64, 30, 30), (64, 64, 3, 3), dtype="float16", bias=True)
    with np.errstate(all="raise"):
        assert verify_algorithm(Generated(), problem) == VerificationResult()


def test_another_toolchain_is_verified_again(set_default):
    algorithm = set_default(Generated())
    assert_default_call_is_correct()
    algorithm.defect, algorithm.version = read_in_pairs, uuid4()
    dispatch.clear_plan_cache()
    assert_default_call_is_correct()


@pytest.mark.parametrize("content", ["", "[null, fal", "[]", json.dumps({"failure": None}), "7"])
def test_corrupt_result_is_verified_again(content, set_default):
    directory = settings.get_cache_directory() / "kernels"
    directory.unlink()  # the link to the cache that the tests share
    set_default(Generated(read_in_pairs))
    assert_default_call_is_correct()
    (path,) = directory.glob("*.json")
    path.write_text(content)
    dispatch.clear_plan_cache()
    assert_default_call_is_correct()
    assert "relative error" in path.read_text()


def test_explain_runs_no_probe(set_default):
    algorithm = set_default(Generated())
    assert convlab.explain(Problem.of(X, W, **GEOMETRY)).best.algorithm == "generated"
    assert not algorithm.shapes


def test_declared_nan_propagation_needs_explicit_selection_and_gets_no_wider_tolerance(set_default, caplog):
    set_default(Generated(DEFECTS["NaN in the next column"][0])).may_propagate_nan = True
    problem = Problem.of(X, W, **GEOMETRY)
    assert convlab.plan(problem).algorithm == "im2col"
    assert convlab.explain(problem).rows[1].status == "if pinned"
    assert convlab.plan(problem, "generated").algorithm == "generated"
    assert convlab.plan(problem.with_options(allow_transforms=True)).algorithm == "generated"
    assert not caplog.text

    set_default(Generated(DEFECTS["10% too large"][0])).may_propagate_nan = True
    assert (
        convlab.plan(
            Problem.of(X.shape, W.shape, dtype="bfloat16", **GEOMETRY).with_options(allow_transforms=True)
        ).algorithm
        == "im2col"
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_split_k_in_half_precision_is_rejected(dtype):
    class SplitK(Generated):
        def plan(self, problem):
            def run(x, dy, out, *_):
                parts = [
                    convlab.conv_backward(dy[n::2], x[n::2], out, mask=(False, True, False))[1]
                    for n in (0, 1)
                ]
                out[...] = parts[0] + parts[1]

            return Plan(run)

    problem = Problem.of((8, 16, 30, 30), (16, 16, 3, 3), dtype=dtype, direction="backward_weight")
    assert verify_algorithm(SplitK(), problem).failure == f"it rounds partial sums to {dtype}"


def test_rounding_to_float16_before_the_epilogue_is_rejected():
    def add_bias_later(run, a, b, out, bias, *rest):
        run(a, b, out, np.zeros_like(bias), *rest)
        out += bias[:, None, None]

    problem = Problem.of((8, 64, 30, 30), (16, 64, 3, 3), bias=True, dtype="float16")
    assert verify_algorithm(Generated(add_bias_later), problem).failure == "it rounds partial sums to float16"


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("x", "w", "geometry"),
    [
        ((1, 3, 1, 1), (2, 3, 1, 1), {}),
        ((3, 4, 700), (4, 1, 9), dict(groups=4, stride=3, padding="causal", flip=True)),
        ((2, 6, 2, 35), (4, 3, 1, 2), dict(groups=2, stride=(4, 3), padding=(5, 9), channels_last=True)),
        ((1, 2, 9, 20, 7), (3, 2, 2, 3, 1), dict(dilation=2, padding=2)),
    ],
)
def test_correct_algorithm_passes(x, w, geometry, dtype, direction):
    for activation in [None] if direction == "backward_weight" else [None, "relu", "sigmoid", "gelu"]:
        epilogue = dict(bias=True, residual=True, activation=activation) if activation else {}
        problem = Problem.of(x, w, dtype=dtype, direction=direction, **geometry, **epilogue)
        assert verify_algorithm(Generated(), problem) == VerificationResult(), activation
