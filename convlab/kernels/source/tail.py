"""The fused epilogue, and other elementwise arithmetic: int8 saturation and TF32 rounding.

EPILOGUE    a `kernels.epilogue.EpilogueConfig`
parameters  (the pointers to the `ChannelParameters`, the outputs' batch indices, their channel indices)
"""

import triton
import triton.language as tl

from convlab.kernels.source.activations import apply_activation

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def finish(
    acc: tl.tensor,
    bias_ptr: tl.tensor,
    offs_bias: tl.tensor,
    residual_ptrs: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    parameters: tl.tuple,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """The epilogue of `Problem`, while the accumulator is still in registers. `scale` is the residual's."""
    scale_ptr, shift_ptr, slope_ptr = parameters[0]
    slope = 0.0
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_bias).to(acc.dtype)
    if scale_ptr is not None:
        acc *= load_channel_parameter(parameters, mask, 0, EPILOGUE).to(acc.dtype)
    if shift_ptr is not None:
        acc += load_channel_parameter(parameters, mask, 1, EPILOGUE).to(acc.dtype)
    if residual_ptrs is not None and not EPILOGUE.residual_after_activation:
        acc += scale * tl.load(residual_ptrs, mask).to(acc.dtype)
    if slope_ptr is not None:
        slope = load_channel_parameter(parameters, mask, 2, EPILOGUE).to(acc.dtype)
    acc = apply_activation(acc, slope, EPILOGUE)
    if EPILOGUE.residual_after_activation:
        acc += scale * tl.load(residual_ptrs, mask).to(acc.dtype)
    return acc


@triton.jit
def load_channel_parameter(
    parameters: tl.tuple, mask: tl.tensor, INDEX: tl.constexpr, EPILOGUE: tl.constexpr
) -> tl.tensor:
    """Load one value per channel of the tile, or per output if the parameter varies with the sample."""
    ptrs, n, c = parameters
    LAYOUT: tl.constexpr = EPILOGUE.parameter_layouts[INDEX]
    if LAYOUT.sample_stride == 0:
        values = tl.load(ptrs[INDEX] + c * LAYOUT.channel_stride, c < LAYOUT.channels)
    else:
        offsets = n.to(tl.int64) * LAYOUT.sample_stride + c * LAYOUT.channel_stride
        offsets, mask = tl.broadcast(offsets, mask)
        values = tl.load(ptrs[INDEX] + offsets, mask)
    return values


@triton.jit
def apply_int8_epilogue(
    acc: tl.tensor,  # int32
    w_scale_ptrs: tl.tensor,
    bias_ptr: tl.tensor,
    offs_bias: tl.tensor,
    residual_ptrs: tl.tensor,
    mask: tl.tensor,
    scales: tl.tuple,
    parameters: tl.tuple,
    OUT_DTYPE: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """Dequantize `acc`, apply the epilogue, and requantize if OUT_DTYPE is int8 and not float32."""
    acc_scale, residual_scale, inverse_y_scale = scales
    # ReLU commutes with a positive scale, which can then be applied once per channel instead of per output.
    # A channel shift does not.
    shift_ptr = parameters[0][1]
    COMMUTES: tl.constexpr = (
        EPILOGUE.activation is None or EPILOGUE.activation == "relu"
    ) and shift_ptr is None
    pre_scale, post_scale = (inverse_y_scale, 1.0) if COMMUTES else (1.0, inverse_y_scale)
    acc_scale *= pre_scale
    if w_scale_ptrs is not None:
        acc_scale *= tl.load(w_scale_ptrs).to(tl.float32)
    y = acc.to(tl.float32) * acc_scale
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + offs_bias)
        y += bias.to(tl.float32) * (acc_scale if bias.dtype == tl.int32 else pre_scale)
    y = finish(y, None, 0, residual_ptrs, mask, residual_scale * pre_scale, parameters, EPILOGUE)
    return saturate_to_int8(y * post_scale) if tl.int8 == OUT_DTYPE else y


@triton.jit
def saturate_to_int8(value: tl.tensor) -> tl.tensor:
    """Round to nearest, ties to even, and clamp to [−128, 127]. NaN becomes 0."""
    if INTERPRETED:  # float32 has a spacing of 1 between 2²³ and 2²⁴, so this addition rounds
        value = tl.where(value == value, tl.minimum(tl.maximum(value, -128.0), 127.0), 0.0)
        result = (value + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    else:  # ptxas compiles this to one instruction per two values; the lines above take six per value
        result = tl.inline_asm_elementwise(
            """{
            .reg .s32 low, high, both;
            cvt.rni.s32.f32 low, $1;
            cvt.rni.s32.f32 high, $2;
            cvt.pack.sat.s8.s32.b32 both, high, low, 0;
            cvt.u16.u32 $0, both;
            }""",
            "=h,f,f", [value], tl.int8, is_pure=True, pack=2,
        )  # fmt: skip
    return result


@triton.jit
def round_to_tf32(value: tl.tensor) -> tl.tensor:
    """Round to nearest. Tensor cores truncate the low 13 mantissa bits, which biases a sum toward zero."""
    sign_and_exponent = keep_high_bits(value, 9)
    return keep_high_bits(value + sign_and_exponent * 2.0**-11, 19)


@triton.jit
def keep_high_bits(value: tl.tensor, BIT_COUNT: tl.constexpr) -> tl.tensor:
    return (value.to(tl.int32, bitcast=True) & -(1 << (32 - BIT_COUNT))).to(tl.float32, bitcast=True)
