"""A copy into or out of NCHW4 or NCHW32, as strided copies between 5-D views."""

from dataclasses import replace

from convlab.geometry import Spec
from convlab.kernels.elementwise import ElementwiseOp


def split_vectorized_copy(op: ElementwiseOp) -> list[tuple[ElementwiseOp, int, int]]:
    """Return (copy, source offset, target offset) for the full vectors, and for the partial last vector.

    A copy writes zeros beyond the end of its source, which zero-pads the last vector.
    """
    lanes = max(op.source.lanes, op.target.lanes)
    full_count, remainder = divmod(op.source.shape[1], lanes)

    def make_view(spec: Spec, first_vector: int, vector_count: int, used_lanes: int) -> tuple[Spec, int]:
        if spec.lanes > 1:
            return spec.storage.narrow(1, first_vector, vector_count)
        view, offset = spec.narrow(1, first_vector * lanes, vector_count * used_lanes)
        (n, _, h, w), (stride_n, stride_c, stride_h, stride_w) = view.shape, view.strides
        strides = (stride_n, lanes * stride_c, stride_h, stride_w, stride_c)
        return replace(view, shape=(n, vector_count, h, w, used_lanes), strides=strides), offset

    copies, shift = [], (*(op.shift or (0, 0)), 0)
    for part in [(0, full_count, lanes)] * bool(full_count) + [(full_count, 1, remainder)] * bool(remainder):
        source, source_offset = make_view(op.source, *part)
        target, target_offset = make_view(op.target, *part)
        copies.append((ElementwiseOp(source, target, shift), source_offset, target_offset))
    return copies
