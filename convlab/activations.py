"""The epilogue, the activations and their derivatives, for NumPy and PyTorch.

An activation is written as its name, followed by any constants in parentheses: "relu", "leaky_relu(0.2)".
Every activation must propagate NaN. The GPU kernels have a Triton version, in `convlab.kernels.source`.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from convlab.geometry.epilogue import NO_CHANNEL_PARAMETERS, ChannelParameters
from convlab.geometry.errors import ConvError, make_unknown_name_error

#: GELU's tanh approximation is z·sigmoid(a·z + b·z³), since 1 + tanh(u) = 2·sigmoid(2u).
_GELU_TANH_A = math.sqrt(8 / math.pi)
_GELU_TANH_B = 0.044715 * _GELU_TANH_A


class MathFunctions(NamedTuple):
    """The functions whose names differ between NumPy and PyTorch."""

    exp: Callable[[Any], Any]
    expm1: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    sigmoid: Callable[[Any], Any]
    normal_cdf: Callable[[Any], Any]
    where: Callable[[Any, Any, Any], Any]


class Activation(NamedTuple):
    forward: Callable[..., Any]  #: (the pre-activation z, `MathFunctions`, *constants) → y
    backward: Callable[..., Any]  #: (dy, z, `MathFunctions`, *constants) → dz
    constants: tuple[str, ...] = ()  #: their names
    defaults: tuple[float, ...] = ()  #: their values if the parentheses are omitted


def _sigmoid_backward(dy: Any, z: Any, m: MathFunctions) -> Any:
    gate = m.sigmoid(z)
    return dy * gate * (1 - gate)


def _hard_swish_backward(dy: Any, z: Any, m: MathFunctions) -> Any:
    return m.where(z <= -3, 0, m.where(z >= 3, dy, dy * (z / 3 + 0.5)))


def _silu_backward(dy: Any, z: Any, m: MathFunctions) -> Any:
    gate = m.sigmoid(z)
    return dy * gate * (1 + z * (1 - gate))


def _gelu_backward(dy: Any, z: Any, m: MathFunctions) -> Any:
    return dy * (m.normal_cdf(z) + z * m.exp(-z * z / 2) / math.sqrt(2 * math.pi))


def _compute_gelu_tanh_gate(z: Any, m: MathFunctions) -> Any:
    return m.sigmoid(z * (_GELU_TANH_A + _GELU_TANH_B * z * z))


def _gelu_tanh_backward(dy: Any, z: Any, m: MathFunctions) -> Any:
    gate = _compute_gelu_tanh_gate(z, m)
    return dy * gate * (1 + z * (1 - gate) * (_GELU_TANH_A + 3 * _GELU_TANH_B * z * z))


def _compute_mish_gate(z: Any, m: MathFunctions) -> Any:
    """tanh(log(1 + eᶻ)), as a ratio with no logarithm and no cancellation. From z = 20 it rounds to 1."""
    power = m.exp(z.clip(None, 20))
    numerator = power * (power + 2)
    return numerator / (numerator + 2)


def _mish_backward(dy: Any, z: Any, m: MathFunctions) -> Any:
    gate = _compute_mish_gate(z, m)
    return dy * (gate + z * m.sigmoid(z) * (1 - gate * gate))


def _leaky_relu_backward(dy: Any, z: Any, m: MathFunctions, slope: Any) -> Any:
    return m.where(z > 0, dy, dy * slope)


def _elu(z: Any, m: MathFunctions, alpha: float) -> Any:
    return m.where(z > 0, z, alpha * m.expm1(z.clip(None, 0)))


def _elu_backward(dy: Any, z: Any, m: MathFunctions, alpha: float) -> Any:
    return m.where(z > 0, dy, dy * alpha * m.exp(z.clip(None, 0)))


def _clamp_backward(dy: Any, z: Any, m: MathFunctions, low: float, high: float) -> Any:
    return m.where((z > low) & (z < high), dy, 0)


_CLAMP = Activation(lambda z, m, low, high: z.clip(low, high), _clamp_backward, ("min", "max"))

ACTIVATIONS = {
    "relu": Activation(lambda z, m: z.clip(0, None), lambda dy, z, m: m.where(z <= 0, 0, dy)),
    "relu6": Activation(lambda z, m: z.clip(0, 6), lambda dy, z, m: m.where((z <= 0) | (z >= 6), 0, dy)),
    "sigmoid": Activation(lambda z, m: m.sigmoid(z), _sigmoid_backward),
    "hswish": Activation(lambda z, m: z * ((z + 3).clip(0, 6) / 6), _hard_swish_backward),
    "silu": Activation(lambda z, m: z * m.sigmoid(z), _silu_backward),
    "gelu": Activation(lambda z, m: z * m.normal_cdf(z), _gelu_backward),
    "gelu_tanh": Activation(lambda z, m: z * _compute_gelu_tanh_gate(z, m), _gelu_tanh_backward),
    "mish": Activation(lambda z, m: z * _compute_mish_gate(z, m), _mish_backward),
    "tanh": Activation(lambda z, m: m.tanh(z), lambda dy, z, m: dy * (1 - m.tanh(z) ** 2)),
    "hsigmoid": Activation(
        lambda z, m: (z + 3).clip(0, 6) / 6, lambda dy, z, m: _clamp_backward(dy / 6, z, m, -3, 3)
    ),
    "leaky_relu": Activation(
        lambda z, m, slope: m.where(z > 0, z, z * slope), _leaky_relu_backward, ("slope",), (0.01,)
    ),
    # Its slope is an array: one of the `ChannelParameters`.
    "prelu": Activation(lambda z, m, slope: z * m.where(z > 0, 1, slope), _leaky_relu_backward),
    "elu": Activation(_elu, _elu_backward, ("alpha",), (1.0,)),
    "clamp": _CLAMP,
    "hardtanh": _CLAMP._replace(defaults=(-1.0, 1.0)),
}


def parse_activation(activation: str) -> tuple[str, tuple[float, ...]]:
    """Validate `activation`, and return its name and its constants.

    >>> parse_activation("clamp(0, inf)"), parse_activation("elu")
    (('clamp', (0.0, inf)), ('elu', (1.0,)))
    """
    name, parenthesis, rest = activation.partition("(")
    if name not in ACTIVATIONS:
        raise make_unknown_name_error("activation", name, ACTIVATIONS)
    names, values = ACTIVATIONS[name].constants, ACTIVATIONS[name].defaults
    if parenthesis:
        try:
            values = tuple([float(text) for text in rest.removesuffix(")").split(",")])
        except ValueError:
            values = ()
    if len(values) != len(names) or (parenthesis and not (values and rest.endswith(")"))):
        form = f"'{name}({', '.join(names)})', with numbers" if names else f"{name!r}, with no parentheses"
        raise ConvError(f"activation must have the form {form}, got {activation!r}.")
    if len(values) == 2 and not values[0] <= values[1]:
        raise ConvError(f"activation must have min ≤ max, got {activation!r}.")
    if len(values) == 1 and not abs(values[0]) < math.inf:
        raise ConvError(f"activation must have a finite {names[0]}, got {activation!r}.")
    return name, values


def check_activation(activation: object) -> None:
    if isinstance(activation, str):
        parse_activation(activation)
    elif activation is not None:
        raise make_unknown_name_error("activation", activation, ACTIVATIONS)


@lru_cache(maxsize=256)
def get_activation_gain(activation: str | None) -> float:
    """The factor, at least 1, by which an activation's constant amplifies an error of its input."""
    name, constants = parse_activation(activation) if activation else (None, ())
    return max(abs(constants[0]), 1.0) if name in ("leaky_relu", "elu") else 1.0


def get_math_functions(array: Any) -> MathFunctions:
    """The functions for the library of `array`, a NumPy array or a PyTorch tensor."""
    if hasattr(array, "is_cuda"):
        import torch

        return MathFunctions(
            torch.exp, torch.expm1, torch.tanh, torch.sigmoid, torch.special.ndtr, torch.where
        )
    import numpy as np

    return MathFunctions(np.exp, np.expm1, np.tanh, _sigmoid, _normal_cdf, np.where)


def _sigmoid(z: Any) -> Any:
    import scipy  # deferred: it is slow, and ReLU does not need it

    return scipy.special.expit(z)


def _normal_cdf(z: Any) -> Any:
    """For NumPy. SciPy's function is a scalar loop in float64, so float32 has a vectorized approximation."""
    import numpy as np
    import scipy

    if z.dtype != np.float32:
        return scipy.special.ndtr(z)
    t, survival = 1 / (1 + abs(z) / 4), np.zeros_like(z)
    for coefficient in _fit_survival_function():  # Horner's rule
        survival += coefficient
        survival *= t
    survival *= np.exp(z * z / -2)
    return survival + (z > 0) * (1 - 2 * survival)


@cache
def _fit_survival_function() -> list[float]:
    """The polynomial p in Φ(−|z|) = t·p(t)·exp(−z²/2), with t = 1 / (1 + |z|/4). Highest power first."""
    import numpy as np
    import scipy

    def compute_exact(t: Any) -> Any:
        return scipy.special.erfcx((4 / t - 4) / math.sqrt(2)) / (2 * t)

    series = np.polynomial.Chebyshev.interpolate(compute_exact, 8, domain=(0.2, 1))  # |z| ≤ 16
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef[::-1]))


def apply_activation(activation: str, z: Any, *slope: Any) -> Any:
    """`slope` is PReLU's, in a shape that broadcasts against `z`."""
    name, constants = parse_activation(activation)
    return ACTIVATIONS[name].forward(z, get_math_functions(z), *constants, *slope)


def apply_activation_backward(activation: str, dy: Any, z: Any) -> Any:
    """The gradient of the pre-activation `z`."""
    name, constants = parse_activation(activation)
    return ACTIVATIONS[name].backward(dy, z, get_math_functions(z), *constants)


def apply_epilogue(
    z: Any,
    bias: Any,
    residual: Any,
    scale: float,
    activation: str | Callable[..., Any] | None,
    parameters: ChannelParameters = NO_CHANNEL_PARAMETERS,
    residual_after_activation: bool = False,
) -> Any:
    """The epilogue of `Problem`, out of place. `z` is (N, K, *spatial), and `scale` is the residual's."""
    spatial = (1,) * (z.ndim - 2)
    bias, channel_scale, shift, slope = (
        None if each is None else each.reshape(*each.shape, *spatial) for each in (bias, *parameters)
    )
    if residual is not None and scale != 1:
        residual = scale * residual
    if channel_scale is not None:
        z, bias = channel_scale * (z if bias is None else z + bias), None
    for addend in (None if residual_after_activation else residual, bias, shift):
        z = z if addend is None else z + addend
    if activation:
        activate = partial(apply_activation, activation) if isinstance(activation, str) else activation
        z = activate(z) if slope is None else activate(z, slope)
    return z + residual if residual_after_activation and residual is not None else z
