"""Fits the constants of convlab/kernels/cost_model.py to measured times, and prints them. Runs no kernel.

    convlab bench --candidates candidates.csv
    python scripts/fit_cost_model.py candidates.csv

The fit is a robust least-squares fit of log(estimate / time), which starts at the present constants. Every
fourth layer is held out of it, to show whether the new constants also rank the kernels of other layers well.
"""

import argparse
from collections.abc import Callable
from functools import partial
from math import inf
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pandas as pd
from scipy.optimize import least_squares
from scipy.stats import gmean

from convlab import Problem, devices
from convlab.benchmark.workloads import read_workloads
from convlab.devices import GpuProperties
from convlab.kernels import cost_model
from convlab.tuning import heuristics, registry

type Vector = npt.NDArray[np.float64]

CASE_COLUMNS = ["name", "dtype", "layout", "pass"]
#: Optional columns, for the parameters of a GEMM config that its name omits.
OCCUPANCY_COLUMNS = ["num_warps", "num_stages", "blocks_per_sm", "packs_filter"]
#: The values of the `pass` column that mean a forward pass with an epilogue. `convlab bench` has the first.
EPILOGUES = {
    "fused": {"bias": True, "residual": True, "activation": "silu"},
    "silu": {"bias": True, "activation": "silu"},
    "relu": {"bias": True, "activation": "relu"},
    "residual_relu": {"bias": True, "residual": True, "activation": "relu"},
}
#: The weight of an error relative to the other candidates of the same case, which decides their order.
RANKING_WEIGHT = 2.0
#: The weight of log(new / present) for each constant. It keeps those that the data leave undetermined.
PRIOR_WEIGHT = 0.2
MAX_EVALUATIONS = 8


def get_constants() -> dict[tuple[str, str | None], float]:
    """The fitted constants by (name, key). The key is None unless the constant is an entry of a dict."""
    constants = {}
    for name, value in vars(cost_model).items():
        if name.isupper() and name not in ("NOMINAL", *cost_model.NOMINAL):
            entries = value if isinstance(value, dict) else {None: value}
            constants |= {(name, key): entry for key, entry in entries.items()}
    return constants


def set_constants(log_values: Vector) -> None:
    for (name, key), value in zip(get_constants(), np.exp(log_values).tolist()):
        if key is None:
            setattr(cost_model, name, value)
        else:
            getattr(cost_model, name)[key] = value


def make_estimator(problem: Problem, row: pd.Series) -> Callable[[], float | None] | None:
    """The function that estimates the time of the kernel in `row`. None if it is not one of ours."""
    for family in registry.list_kernel_families(problem):
        if row.algorithm.startswith(f"{family.name}:") and family.variants(problem)[0].estimate(problem):
            variant = family.find_variant(problem, row.algorithm)
            overrides = {name: int(row[name]) for name in OCCUPANCY_COLUMNS if pd.notna(row.get(name))}
            if variant and overrides:
                variant.config = variant.config._replace(**overrides)
            return variant and partial(variant.estimate, problem)
    return None


def load_samples(path: Path, workloads_path: Path | None, gpu: GpuProperties) -> pd.DataFrame:
    """The timed candidates in `path` that have an estimate, each with an `estimator` and `is_held_out`."""
    rows = pd.read_csv(path).query("status in ('winner', 'possible') and dtype != 'int8'")
    workloads = {workload.name: workload for workload in read_workloads(workloads_path)}
    if unknown := set(rows.name) - set(workloads):
        raise SystemExit(f"{path} has layers that are not in --workloads: {sorted(unknown)}")
    devices.find("cpu", "torch").gpu = gpu  # kernels are planned for the `gpu` of the problem's device
    samples = []
    for (name, dtype, layout, pass_name), times in rows.groupby(CASE_COLUMNS):
        keywords = EPILOGUES.get(pass_name, {"direction": pass_name})
        problem = workloads[name].make_problem(
            dtype=dtype, channels_last=layout == "last", device="cpu", library="torch", **keywords
        )
        problem = problem.with_options(allow_tf32="allow_tf32=True" in times.options.iloc[0])
        estimators = {index: make_estimator(problem, row) for index, row in times.iterrows()}
        cudnn_times = times.race_us[times.algorithm.str.contains("graph:")]
        if len(cudnn_times) and heuristics.estimate_cudnn_us(problem, gpu) < inf:
            estimators[cudnn_times.idxmin()] = partial(heuristics.estimate_cudnn_us, problem, gpu)
        samples.append(times.assign(estimator=estimators).dropna(subset="estimator"))
    table = pd.concat(samples, ignore_index=True)
    table["case"] = table.groupby(CASE_COLUMNS).ngroup()
    return table.assign(is_held_out=table.name.isin(list(workloads)[3::4]))


def compute_log_errors(samples: pd.DataFrame) -> pd.Series:
    return np.log([estimate() for estimate in samples.estimator] / samples.race_us)


def fit_constants(samples: pd.DataFrame) -> None:
    """Set the constants of `cost_model` to those that fit `samples` best."""
    initial = np.log(list(get_constants().values()))

    def compute_residuals(log_values: Vector) -> Vector:
        set_constants(log_values)
        errors = compute_log_errors(samples)
        ranking_errors = errors - errors.groupby(samples.case).transform("mean")
        prior = PRIOR_WEIGHT * (log_values - initial)
        return np.concatenate([errors, RANKING_WEIGHT * ranking_errors, prior])

    result = least_squares(compute_residuals, initial, loss="soft_l1", f_scale=0.2, max_nfev=MAX_EVALUATIONS)
    set_constants(result.x)


def score_model(samples: pd.DataFrame) -> dict[str, float]:
    """The estimates' median error, and each case's best time ÷ the time of its best estimate."""
    errors = compute_log_errors(samples)
    selected = (errors + np.log(samples.race_us)).groupby(samples.case).idxmin()
    ratios = samples.groupby("case").race_us.min() / samples.race_us[selected].to_numpy()
    return {
        "samples": len(samples),
        "median error": np.expm1(errors.abs().median()),
        "fastest ÷ selected": gmean(ratios),
        "worst": ratios.min(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("candidates", type=Path)
    parser.add_argument("--workloads", type=Path, help="the file that was benchmarked, if not the default")
    parser.add_argument(
        "--gpu",
        nargs=4,
        type=int,
        metavar=("CAPABILITY", "SM_COUNT", "SHARED_KIB", "L2_MIB"),
        help="the GPU that was measured, if it is not this machine's; an H100 is 90 132 227 50",
    )
    arguments = parser.parse_args()
    if arguments.gpu:
        capability, sm_count, shared_kib, l2_mib = arguments.gpu
        gpu = GpuProperties("", capability, sm_count, shared_kib << 10, l2_mib << 20)
    else:
        gpu = devices.find("cuda").gpu
    samples = load_samples(arguments.candidates, arguments.workloads, gpu)
    parts = {
        "held out" if is_held_out else "fitted": part for is_held_out, part in samples.groupby("is_held_out")
    }

    scores = {(name, "before"): score_model(part) for name, part in parts.items()}
    fit_constants(parts["fitted"])
    scores |= {(name, "after"): score_model(part) for name, part in parts.items()}
    for (name, key), value in get_constants().items():
        print(f"{name}{f'[{key!r}]' if key else ''} = {float(f'{value:.3g}'):g}")
    print(pd.DataFrame(scores).T.sort_index(ascending=False).astype({"samples": int}).round(3))


if __name__ == "__main__":
    main()
