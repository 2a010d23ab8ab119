"""`profile`: autotune each pass of each convolution in a model, and time PyTorch's as the baseline."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from convlab import tuning
from convlab.aten import AtenConvolution
from convlab.devices import torch_internals
from convlab.geometry import DIRECTIONS
from convlab.geometry.errors import make_unknown_name_error
from convlab.nn.profiling.recorder import RecordedConvolution, record_convolutions
from convlab.nn.profiling.report import Profile, ProfileRow
from convlab.tuning.autotune import list_compile_requests
from convlab.tuning.roofline import compute_roofline_bound_us
from convlab.tuning.selection import compile_in_parallel


def profile(
    model: nn.Module,
    example: Any,
    *,
    passes: Sequence[str] = tuple(DIRECTIONS),
    budget: float = 0.5,
    save: bool = True,
) -> Profile:
    """Time each convolution of `model` in PyTorch and in convlab, beside its roofline bound.

    A copy of `model` runs `example` (a tensor, a tuple of args or a dict of kwargs) under the current flags
    and autocast state. Each of `passes` is autotuned for about `budget` seconds per distinct convolution.
    With `save`, the fastest algorithms go into the autotune cache, where the converted model finds them.
    """
    passes = [passes] if isinstance(passes, str) else list(dict.fromkeys(passes))
    for direction in passes:
        if direction not in DIRECTIONS:
            raise make_unknown_name_error("pass", direction, DIRECTIONS)
    usages = record_convolutions(model, example)
    problems = {(conv, name): conv.create_problem(name) for conv, name in product(usages, passes)}
    compile_in_parallel(chain.from_iterable(map(list_compile_requests, problems.values())))

    rows = []
    progress = tqdm(problems.items(), "autotuning", unit="pass", leave=False, disable=None, delay=2)
    with torch.no_grad(), torch_internals.disable_autocast():
        for (conv, direction), problem in progress:
            best = tuning.race(problem, budget=budget, save=save, thorough=False).best
            pytorch_us = conv.device.time(_create_baseline(conv, direction), min(budget / 10, 0.05))
            times_us = pytorch_us, best.time_us or 0, compute_roofline_bound_us(problem)
            rows.append(ProfileRow(conv, usages[conv], direction, best.algorithm, *times_us))
    return Profile(tuple(sorted(rows, key=lambda row: -row.loss_us)))


def _create_baseline(conv: RecordedConvolution, direction: str) -> Callable[[], Tensor]:
    """A function that runs the pass with ATen's operators, on random data."""
    specs: Any = (conv.x, conv.w, conv.bias, conv.residual, conv.create_problem("forward").result)
    x, w, bias, residual, dy = (spec and conv.device.random(spec, seed) for seed, spec in enumerate(specs))
    baseline = AtenConvolution(conv.arguments, list(conv.w.shape[2:]))
    if direction == "forward":
        return partial(baseline.forward, x, w, bias, residual)
    return baseline.make_backward_call(direction, x, w, dy)
