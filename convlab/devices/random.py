"""Seeded random NumPy arrays, from Python's generator: importing numpy.random would delay a first call."""

from math import prod
from random import Random
from typing import Any

import numpy as np
import numpy.typing as npt

from convlab.devices import bits
from convlab.geometry import Shape

#: No stride is a multiple of a prime period. A call's operands have consecutive seeds, and so different
#: periods, so that their products do not repeat.
_PERIODS = (32_749, 32_719, 32_717, 32_713)


def draw_uniform(generator: Random, shape: Shape) -> npt.NDArray[np.float64]:
    """Uniformly distributed values in the open interval (0, 1)."""
    words = np.frombuffer(generator.randbytes(4 * prod(shape)), np.uint32)
    return (words.reshape(shape) + 0.5) / 2**32


def draw_integers(
    generator: Random, stop: int | Shape | npt.NDArray[np.int64], shape: Shape
) -> npt.NDArray[np.int64]:
    """Uniformly distributed integers from 0 to `stop` − 1. `stop` is broadcast to `shape`."""
    return np.asarray(draw_uniform(generator, shape) * stop, np.int64)


def draw_normal(generator: Random, count: int) -> npt.NDArray[np.float64]:
    """Standard normal values, by the Box-Muller transform."""
    u, v = draw_uniform(generator, (2, -(-count // 2)))
    angle = (2 * np.pi * v).astype(np.float32)  # NumPy vectorizes sin and cos only in float32
    return np.ravel(np.sqrt(-2 * np.log(u)) * [np.cos(angle), np.sin(angle)])[:count]


def generate_values(count: int, dtype: str, seed: int, std: float = 1.0) -> npt.NDArray[Any]:
    """Normal or uniform int8 values, encoded as in `bits`. They repeat, which is faster than generating."""
    generator, period = Random(seed), min(count, _PERIODS[seed % 4])
    if "int" in dtype:
        return np.resize(bits.encode(draw_integers(generator, 256, (period,)) - 128, dtype), count)
    return np.resize(bits.encode(std * draw_normal(generator, period), dtype), count)
