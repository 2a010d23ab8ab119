"""Implicit GEMM for fprop (forward) and dgrad (backward_input): one matrix product per group.

    C [M, N]  =  A [M, K]  ×  B [K, N]

A is the im2col matrix of the input (x, or dy in dgrad), B the filter matrix, and C the output (y or dx).
A program computes one tile of C. It loops over K, loading tiles of A and B directly from the tensors and
multiplying them on the tensor cores, and then applies the epilogue.

If there are too few tiles to fill the GPU, split-K gives each of SPLIT_K programs a slice of K and its own
float32 partial result. `elementwise_kernel` then adds those in a fixed order, and applies the epilogue.
"""

import triton
import triton.language as tl

from convlab.kernels.source.gemm_im2col import (
    compute_pointers,
    compute_weight_offsets,
    load_im2col,
    unravel_column,
)
from convlab.kernels.source.gemm_nonfinite import compute_store_mask, recompute_without_zeros
from convlab.kernels.source.indexing import align_thread_axis, load_coalesced, udivmod, unravel_domain_index
from convlab.kernels.source.pdl import wait_for_grid_dependency
from convlab.kernels.source.tail import apply_int8_epilogue, finish, round_to_tf32

#: Before 3.9, Triton may overwrite the registers of A while an asynchronous `wgmma` still reads them
#: (triton-lang/triton#9433). A is in registers if the kernel rounds it.
HAS_WGMMA_RACE = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9))


@triton.jit
def implicit_gemm_fprop_kernel(
    a_ptr: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,  # [group, N, K] from `pack_filter_kernel`, or None to gather B from `w_ptr`
    c_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,  # int8's per-channel scales, or None
    scale: tl.tensor,  # of the residual; in int8, a tuple of three
    parameter_ptrs: tl.tuple,  # the epilogue's channel parameters
    a_view: tl.tuple,
    c_view: tl.tuple,
    residual_view: tl.tuple,
    channel_strides: tl.tuple,  # of bias and w_scale
    split_stride: tl.tensor,  # elements between the partial results of split-K
    GEMM: tl.constexpr,
    STORE: tl.constexpr,  # the layout of C after ROW_SPLIT: see `store_output`
    ROW_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    UNROLL: tl.constexpr,
    PRECISION: tl.constexpr,
    ROUND_A: tl.constexpr,  # whether A still has to be rounded to TF32
    EPILOGUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_grid_dependency(USE_PDL)
    NUM_PID_N: tl.constexpr = (GEMM.c.columns - 1) // BLOCK_N + 1
    PADDED_K: tl.constexpr = ((GEMM.a.columns - 1) // BLOCK_K + 1) * BLOCK_K
    K_PER_SPLIT: tl.constexpr = PADDED_K // SPLIT_K
    pid, pid_k = udivmod(tl.program_id(0), SPLIT_K)
    pid, pid_n = udivmod(pid, NUM_PID_N)
    c_ptr += pid_k * split_stride
    if GEMM.a.channels_last:  # concurrent programs should read adjacent memory
        pid_m, group = udivmod(pid, GEMM.groups)
    else:
        group, pid_m = udivmod(pid, (a_view.domain.size - 1) // BLOCK_M + 1)
    offs_m = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]

    ACC_DTYPE: tl.constexpr = tl.int32 if w_ptr.dtype.element_ty == tl.int8 else tl.float32
    PRESPLIT_B: tl.constexpr = PRECISION == "tf32x3" and b_ptr is not None
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACC_DTYPE)
    for k in tl.range(0, K_PER_SPLIT, BLOCK_K, loop_unroll_factor=UNROLL):
        offs_k = pid_k * K_PER_SPLIT + k + tl.arange(0, BLOCK_K)
        a = load_im2col(a_ptr, a_view, group, offs_m, offs_k[None, :], GEMM.a)  # [BLOCK_M, BLOCK_K]
        if ROUND_A:
            a = round_to_tf32(a)
        if b_ptr is not None:
            b_ptrs = b_ptr + (group * NUM_PID_N * BLOCK_N + offs_n) * PADDED_K + offs_k[:, None]
            b = tl.load(b_ptrs)  # [BLOCK_K, BLOCK_N]
        else:
            b = load_weights(w_ptr, group, offs_k[:, None], offs_n, GEMM, PRECISION)
        if PRESPLIT_B:
            acc += dot_tf32x3(a, b, tl.load(b_ptrs + GEMM.groups * NUM_PID_N * BLOCK_N * PADDED_K))
        else:
            acc = tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=ACC_DTYPE)
            if ROUND_A and HAS_WGMMA_RACE:
                acc += 0.0  # reading the accumulator waits for the product

    tile_index = (group, pid_m, pid_n)
    epilogue = (bias_ptr, residual_ptr, w_scale_ptr, scale, parameter_ptrs, residual_view, channel_strides)
    # 0 × NaN is NaN, so B's structural zeros propagate a non-finite input outside its receptive field.
    # And `dot_tf32x3` turns an infinity into NaN, as ∞ − ∞. Either way, the tile is recomputed.
    # The sum times 0 is NaN if any term is not finite.
    # Each branch has its own store, or the fallback would impose its register layout on the common path.
    if (GEMM.has_zeros or PRESPLIT_B) and tl.int32 != ACC_DTYPE and tl.sum(acc) * 0 != 0:
        mask = compute_store_mask(c_view, offs_m * ROW_SPLIT, offs_n, GEMM.c, STORE)
        indices = (group, offs_m, offs_n, pid_k)
        recomputed = recompute_without_zeros(a_ptr, w_ptr, a_view, indices, mask, K_PER_SPLIT, GEMM)
        store_output(recomputed, c_ptr, c_view, tile_index, epilogue, STORE, ROW_SPLIT, EPILOGUE)
    else:
        store_output(acc, c_ptr, c_view, tile_index, epilogue, STORE, ROW_SPLIT, EPILOGUE)


@triton.jit
def dot_tf32x3(a: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """3xTF32: (a_high + a_low)(b_high + b_low) in float32 accuracy, without the negligible a_low·b_low.

    Triton's input_precision="tf32x3" would split B again in every program.
    """
    a_high = round_to_tf32(a)
    acc = tl.dot(a - a_high, b_high, input_precision="tf32")
    acc = tl.dot(a_high, b_low, acc, input_precision="tf32")
    return tl.dot(a_high, b_high, acc, input_precision="tf32")


@triton.jit
def store_output(
    acc: tl.tensor,
    c_ptr: tl.tensor,
    c_view: tl.tuple,
    tile_index: tl.tuple,
    epilogue: tl.tuple,
    STORE: tl.constexpr,
    ROW_SPLIT: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Apply the epilogue to `acc` [BLOCK_M, BLOCK_N], and store the result."""
    group, pid_m, pid_n = tile_index
    bias_ptr, residual_ptr, w_scale_ptr, scale, parameter_ptrs, residual_view, channel_strides = epilogue
    ROWS: tl.constexpr = acc.shape[0] * ROW_SPLIT
    COLUMNS: tl.constexpr = acc.shape[1] // ROW_SPLIT
    if bias_ptr is None and residual_ptr is None and EPILOGUE.is_identity and acc.dtype != tl.int32:
        acc = acc.to(c_ptr.dtype.element_ty)  # fewer bytes in the layout conversion
    if ROW_SPLIT > 1:
        # In a channels-first output, a row's ROW_SPLIT outputs along W are followed in memory by the next
        # row's. Giving each of them its own row makes the tile contiguous along M.
        acc = acc.reshape(ROWS // ROW_SPLIT, COLUMNS, ROW_SPLIT).permute(0, 2, 1).reshape(ROWS, COLUMNS)
    offs_m = pid_m * ROWS + tl.arange(0, ROWS)[:, None]
    offs_n = pid_n * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if STORE.vector_width == 1:
        contiguous = offs_m if STORE.is_m_major else offs_n
        acc = align_thread_axis(acc, contiguous)
        offs_m, offs_n = align_thread_axis(offs_m, contiguous), align_thread_axis(offs_n, contiguous)
    c_ptrs, mask = compute_pointers(c_ptr, c_view, group, offs_m, offs_n, STORE)
    residual_ptrs = None
    if residual_ptr is not None:
        residual_ptrs, _ = compute_pointers(residual_ptr, residual_view, group, offs_m, offs_n, STORE)
    first_channel, offs_c = group * STORE.channels, unravel_column(offs_n, STORE)[0]
    channel = first_channel + tl.minimum(offs_c, STORE.channels - 1)
    parameters = (parameter_ptrs, unravel_domain_index(offs_m, c_view.domain)[0], first_channel + offs_c)
    offs_bias = channel * channel_strides[0]
    if acc.dtype == tl.int32:
        w_scale_ptrs = None if w_scale_ptr is None else w_scale_ptr + channel * channel_strides[1]
        c = apply_int8_epilogue(
            acc,
            w_scale_ptrs,
            bias_ptr,
            offs_bias,
            residual_ptrs,
            mask,
            scale,
            parameters,
            c_ptr.dtype.element_ty,
            EPILOGUE,
        )
    else:
        c = finish(acc, bias_ptr, offs_bias, residual_ptrs, mask, scale, parameters, EPILOGUE)
    tl.store(c_ptrs, c, mask)


@triton.jit
def load_weights(
    w_ptr: tl.tensor, g: tl.tensor, k: tl.tensor, n: tl.tensor, GEMM: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Gather the tile B[k, n] of group `g` from the filter."""
    offsets, mask = compute_weight_offsets(g, k, n, GEMM)
    if GEMM.is_b_vectorizable:
        b = tl.load(w_ptr + offsets, mask, other=0.0)
    else:  # if all offsets were equal, Triton would fold them to a scalar and fail on the contiguity hint
        b = load_coalesced(w_ptr, tl.where(mask, offsets, 0), mask, n if GEMM.is_b_n_major else k)
    return round_to_tf32(b) if PRECISION == "tf32" else b


@triton.jit
def pack_filter_kernel(
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    GEMM: tl.constexpr,
    SHAPE: tl.constexpr,  # (groups, N, K), padded to a multiple of the GEMM's tile
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TAPS: tl.constexpr,  # tiles per program: the same channels at each tap, which are adjacent in the filter
    PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Materialize B, which is faster than gathering it if many programs read it."""
    wait_for_grid_dependency(USE_PDL)
    pid, pid_k = udivmod(tl.program_id(0), SHAPE[2] // TAPS // BLOCK_K)
    group, pid_n = udivmod(pid, SHAPE[1] // BLOCK_N)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    tiles = ()
    for tap in tl.static_range(TAPS):
        offs_k = tap * (SHAPE[2] // TAPS) + pid_k * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        tiles += ((offs_k, load_weights(w_ptr, group, offs_k, offs_n, GEMM, PRECISION)),)
    for tap in tl.static_range(TAPS):  # a second loop, since the compiler moves no load above a store
        offs_k, b = tiles[tap]  # [BLOCK_N, BLOCK_K]
        b_ptrs = b_ptr + (group * SHAPE[1] + offs_n) * SHAPE[2] + offs_k
        if PRECISION == "tf32x3":  # b_low goes into a second matrix
            b_high = round_to_tf32(b)
            tl.store(b_ptrs + SHAPE[0] * SHAPE[1] * SHAPE[2], b - b_high)
            b = b_high
        tl.store(b_ptrs, b)
