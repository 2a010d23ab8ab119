"""The activations of `convlab.activations` and their derivatives, in few instructions.

EPILOGUE is a `kernels.epilogue.EpilogueConfig`, which has the activation's name and constants.
"""

from math import factorial

import triton
import triton.language as tl

#: The Taylor coefficients of (eᶻ − 1) / z.
EXPM1_COEFFICIENTS = tl.constexpr(tuple(1 / factorial(k) for k in range(1, 15)))
LOG2_E = tl.constexpr(1.4426950408889634)
#: GELU's tanh approximation is z·sigmoid(a·z + b·z³).
GELU_TANH_A, GELU_TANH_B = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)


@triton.jit
def relu(z: tl.tensor) -> tl.tensor:
    """ptxas merges this into the conversion to a half type. By default the maximum of NaN and 0 is 0."""
    return tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def relu6(z: tl.tensor) -> tl.tensor:
    """A comparison with NaN is false, so this propagates NaN."""
    return tl.where(z < 0, 0, tl.where(z > 6, 6, z))


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    """For `value` > 0. `rsqrt` and `exp2` are one instruction each; a division and `exp` take a dozen."""
    root = tl.rsqrt(value)
    return root * root


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    return reciprocal(1 + tl.exp2(z * -LOG2_E))


@triton.jit
def normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def expm1(z: tl.tensor) -> tl.tensor:
    """eᶻ − 1 for z ≤ 0. Near 0 the subtraction would cancel, so there it is a Taylor polynomial."""
    TERMS: tl.constexpr = 14 if z.dtype == tl.float64 else 7
    series = z * EXPM1_COEFFICIENTS[TERMS - 1]
    for k in tl.static_range(TERMS - 2, -1, -1):
        series = (series + EXPM1_COEFFICIENTS[k]) * z
    return tl.where(z > -0.45, series, tl.exp2(z * LOG2_E) - 1)


@triton.jit
def tanh(z: tl.tensor) -> tl.tensor:
    """The hardware's `tanh.approx` has only 11 correct bits."""
    difference = expm1(-2 * tl.abs(z))
    return tl.where(z < 0, difference, -difference) * reciprocal(difference + 2)


@triton.jit
def gelu_tanh_gate(z: tl.tensor) -> tl.tensor:
    return sigmoid(z * (z * z * GELU_TANH_B + GELU_TANH_A))


@triton.jit
def mish_gate(z: tl.tensor) -> tl.tuple:
    """g = tanh(log(1 + eᶻ)) and 1 − g, with no logarithm and no cancellation. From z = 20, g rounds to 1."""
    power = tl.exp2(z * LOG2_E)
    numerator = power * (power + 2)
    inverse = reciprocal(numerator + 2)
    return tl.where(z > 20, 1, numerator * inverse), 2 * inverse


@triton.jit
def apply_activation(z: tl.tensor, slope: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    """`slope` is PReLU's."""
    NAME: tl.constexpr = EPILOGUE.activation
    if NAME == "relu":
        z = relu(z)
    elif NAME == "relu6":
        z = relu6(z)
    elif NAME == "sigmoid":
        z = sigmoid(z)
    elif NAME == "hswish":
        z = z * (relu6(z + 3) * (1 / 6))
    elif NAME == "silu":
        z = z * sigmoid(z)
    elif NAME == "gelu":
        z = z * normal_cdf(z)
    elif NAME == "gelu_tanh":
        z = z * gelu_tanh_gate(z)
    elif NAME == "mish":
        z = z * mish_gate(z)[0]
    elif NAME == "tanh":
        z = tanh(z)
    elif NAME == "hsigmoid":
        z = relu6(z + 3) * (1 / 6)
    elif NAME == "leaky_relu":
        z = tl.where(z > 0, z, z * EPILOGUE.alpha)
    elif NAME == "prelu":
        z = tl.where(z > 0, z, z * slope)
    elif NAME == "elu":
        z = tl.where(z > 0, z, expm1(z) * EPILOGUE.alpha)
    elif NAME == "clamp" or NAME == "hardtanh":
        low, high = tl.full((), EPILOGUE.alpha, z.dtype), tl.full((), EPILOGUE.beta, z.dtype)
        z = tl.where(z < low, low, tl.where(z > high, high, z))
    else:
        tl.static_assert(NAME is None)
    return z


@triton.jit
def apply_activation_backward(dy: tl.tensor, z: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    NAME: tl.constexpr = EPILOGUE.activation
    if NAME == "relu":
        dy = tl.where(z <= 0, 0, dy)
    elif NAME == "relu6":
        dy = tl.where((z <= 0) | (z >= 6), 0, dy)
    elif NAME == "sigmoid":
        dy = dy * sigmoid(z) * (1 - sigmoid(z))
    elif NAME == "hswish":
        dy = tl.where(z <= -3, 0, tl.where(z >= 3, dy, dy * (z / 3 + 0.5)))
    elif NAME == "silu":
        dy = dy * sigmoid(z) * (1 + z * (1 - sigmoid(z)))
    elif NAME == "gelu":
        dy = dy * (normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    elif NAME == "gelu_tanh":
        gate, complement = gelu_tanh_gate(z), gelu_tanh_gate(-z)  # 1 − gate would cancel
        dy = dy * gate * (1 + z * complement * (z * z * (3 * GELU_TANH_B) + GELU_TANH_A))
    elif NAME == "mish":
        gate, complement = mish_gate(z)
        dy = dy * (gate + z * sigmoid(z) * complement * (1 + gate))
    elif NAME == "tanh":
        dy = dy * 4 * sigmoid(2 * z) * sigmoid(-2 * z)
    elif NAME == "hsigmoid":
        dy = tl.where((z > -3) & (z < 3), dy * (1 / 6), 0)
    elif NAME == "leaky_relu":
        dy = tl.where(z > 0, dy, dy * EPILOGUE.alpha)
    elif NAME == "elu":
        dy = tl.where(z > 0, dy, dy * tl.exp2(z * LOG2_E) * EPILOGUE.alpha)
    elif NAME == "clamp" or NAME == "hardtanh":
        low, high = tl.full((), EPILOGUE.alpha, z.dtype), tl.full((), EPILOGUE.beta, z.dtype)
        dy = tl.where((z > low) & (z < high), dy, 0)
    else:
        tl.static_assert(NAME is None)
    return dy
